//! Finds out whether a server hangs up because only one side uses TLS.
//!
//! In that case ZooKeeper closes the connection with no error, just as it does while it has no
//! quorum. To tell the two apart, the client probes the port once in plain text and once with TLS.
//! Both probes are fixed bytes, so they reveal no credentials.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::settings::Settings;
use crate::{Deadline, Error, ErrorKind};

const PATIENCE: Duration = Duration::from_secs(2);

/// The type of the TLS record that holds an alert.
const ALERT: u8 = 21;

/// An error that names the mismatch, if the probes prove that one caused `failure`.
#[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "TLS cannot be set"))]
pub(super) async fn mismatch(
    failure: &io::Error,
    address: SocketAddr,
    settings: &Settings,
) -> Option<Error> {
    if !matches!(failure.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
        return None;
    }
    let uses_tls = cfg_select! {
        feature = "tls" => settings.tls.is_some(),
        _ => false,
    };
    // A plain port answers a four-letter word with text even if it is not on the whitelist.
    let is_plain = first_byte(address, b"ruok\n").await?.is_some_and(|b| b.is_ascii_alphabetic());
    if is_plain != uses_tls {
        return None;
    }
    let is_secure = first_byte(address, &hopeless_hello()).await? == Some(ALERT);
    let cause = match (is_plain, is_secure) {
        (true, false) => "the port does not speak TLS; name the server's `secureClientPort`",
        (false, true) => "the port expects TLS, and the client has none set",
        _ => return None,
    };
    Some(Error::not_sent(ErrorKind::Authentication, cause))
}

/// A TLS hello whose only cipher suite is the null one. Every TLS server declines it with an alert.
fn hopeless_hello() -> Vec<u8> {
    let (record, handshake, version) = ([22, 3, 1, 0, 45], [1, 0, 0, 41], [3, 3]);
    let (random, session, suites, compression) = ([0; 32], [0], [0, 2, 0, 0], [1, 0]);
    [&record[..], &handshake, &version, &random, &session, &suites, &compression].concat()
}

/// Sends `question` on a new connection, and returns the first byte of the answer. `Some(None)`
/// means that the server hung up, and `None` that it could not be reached or stayed silent.
async fn first_byte(address: SocketAddr, question: &[u8]) -> Option<Option<u8>> {
    let ask = async {
        let mut socket = crate::host::connect(address).await.ok()?;
        socket.write_all(question).await.ok()?;
        Some(socket.read_u8().await.ok())
    };
    Deadline::after(PATIENCE).run(ask).await?
}
