//! Trying each ZooKeeper server by itself.
//!
//! The test opens a session, and sends a request that has to go through the quorum. So it works on
//! servers that do not allow four-letter commands.

use std::io;
use std::time::Duration;

use curator_framework::{ConnectionState, Curator, CuratorBuilder, Deadline, ErrorKind, Outcome};
use curator_framework::{ServerAddress, Version, host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Finding;

/// Returns a session on the server if it takes writes, and otherwise a finding that says why not.
pub(super) async fn try_server(
    server: ServerAddress,
    builder: CuratorBuilder,
    timeout: Duration,
) -> Result<Curator, Finding> {
    // Try a plain connection first, because a client would keep retrying a closed port until its
    // timeout.
    if let Err(error) = within(timeout, connect(&server)).await
        && !is_hang_up(&error)
    {
        return Err(Finding::ServerUnreachable { server, cause: error.to_string() });
    }
    let builder = builder.namespace("").allow_read_only();
    let zk = match builder.connection_timeout(timeout).operation_timeout(timeout).connect().await {
        Ok(zk) => zk,
        Err(error) if error.kind() == ErrorKind::Timeout => {
            return Err(explain(server, timeout).await);
        }
        Err(error) => return Err(Finding::ServerRejects { server, cause: error.to_string() }),
    };
    let is_read_only = zk.connection_state() == Some(ConnectionState::ReadOnly);
    // A session proves little: a server that has just lost its quorum still opens local sessions.
    // This transaction changes nothing, but any answer to it, even a refusal, has gone through the
    // quorum.
    let finding = match zk.transaction().check("/", Version::Any).commit().await {
        Err(error) if is_read_only || error.kind() == ErrorKind::ReadOnly => {
            Finding::ServerReadOnly { server }
        }
        Err(error) if error.kind() == ErrorKind::Authentication => {
            Finding::ServerRejects { server, cause: error.to_string() }
        }
        Err(error) if error.outcome() != Outcome::Refused => Finding::ServerNotServing { server },
        Ok(_) | Err(_) => return Ok(zk),
    };
    zk.close().await;
    Err(finding)
}

/// Finds out why a server gave no session: it has no quorum, it hangs, or another program has its
/// port. ZooKeeper answers `ruok` with `imok`, or with a refusal that starts with `ruok`. A TLS
/// port hangs up.
async fn explain(server: ServerAddress, timeout: Duration) -> Finding {
    // Only a server at its limit of connections hangs up on a client that has sent nothing yet.
    let listen = async { connect(&server).await?.read_u8().await };
    if within(timeout / 2, listen).await.is_err_and(|error| is_hang_up(&error)) {
        return Finding::ServerFull { server };
    }
    let ask = async {
        let mut socket = connect(&server).await?;
        let mut reply = [0; 4];
        let exchange = socket.write_all(b"ruok\n").await.and(socket.read_exact(&mut reply).await);
        Ok(exchange.is_ok().then_some(reply))
    };
    let cause = match within(timeout, ask).await {
        Ok(Some(reply))
            if reply.is_ascii()
                && reply[0].is_ascii_graphic()
                && ![*b"imok", *b"ruok"].contains(&reply) =>
        {
            "another kind of server has this port".into()
        }
        Ok(_) => return Finding::ServerNotServing { server },
        Err(error) => error.to_string(),
    };
    Finding::ServerUnreachable { server, cause }
}

/// Whether the server closed the connection. It can do that so early that `connect` itself reports
/// the error.
fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof)
}

async fn connect(server: &ServerAddress) -> io::Result<Box<dyn host::Stream>> {
    host::connect_by_name(&server.host, server.port).await
}

async fn within<T>(timeout: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = || Err(io::Error::other(format!("nothing came in {timeout:?}")));
    Deadline::after(timeout).run(work).await.unwrap_or_else(late)
}
