//! Trying each ZooKeeper server by itself.
//!
//! The test is a session and a request that the quorum must commit. It needs no four-letter word.

use std::io;
use std::time::Duration;

use curator_framework::{ConnectionState, Curator, CuratorBuilder, Deadline, ErrorKind, Outcome};
use curator_framework::{ServerAddress, Version, host};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Finding;

/// A session on a server that takes writes, or what keeps it from that.
pub(super) async fn try_server(
    server: ServerAddress,
    builder: CuratorBuilder,
    timeout: Duration,
) -> Result<Curator, Finding> {
    // A client would keep trying a closed port until its timeout.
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
    // A server that was cut off a moment ago still opens local sessions. Even a refusal of this
    // transaction, which changes nothing, has passed through the quorum.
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

/// Tells a server without a quorum from one that hangs, and from another program. ZooKeeper answers
/// `ruok` with `imok`, or with a refusal that starts with the word; a TLS port hangs up.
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

/// A reset can come so soon that the call to connect reports it.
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
