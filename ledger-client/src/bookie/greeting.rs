//! StartTLS and SASL, which precede all requests on a connection.
//!
//! Both use protocol v3, whatever the connection is for. The connection stays secured and
//! authenticated when v2 frames follow.

use std::io;

#[cfg(feature = "sasl")]
use curator_framework::internal::{Service, Step};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::check_status;
use super::dial::{Security, Stream};
use super::v3::Header;
use crate::BookieError;
#[cfg(feature = "sasl")]
use crate::security::Sasl;

#[cfg(feature = "sasl")]
const AUTH: i32 = 5;
const BOOKIE_INFO: i32 = 8;
#[cfg(feature = "tls")]
const START_TLS: i32 = 9;

/// Far more than any SASL token from a server.
const MAX_REPLY_BYTES: u32 = 64 << 10;

#[derive(Message)]
struct Request {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(message, optional, tag = "102")]
    auth: Option<Auth>,
    #[prost(message, optional, tag = "105")]
    bookie_info: Option<()>,
    #[prost(message, optional, tag = "106")]
    start_tls: Option<()>,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(int32, optional, tag = "2")]
    status: Option<i32>,
    #[prost(message, optional, tag = "102")]
    auth: Option<Auth>,
}

#[derive(Message)]
struct Auth {
    #[prost(string, required, tag = "1")]
    plugin: String,
    #[prost(bytes = "vec", required, tag = "2")]
    token: Vec<u8>,
}

impl Request {
    fn new(operation: i32) -> Self {
        Self { header: Header::new(0, operation, None), ..Self::default() }
    }
}

/// Why a greeting failed.
enum Failure {
    Io(io::Error),
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<curator_framework::Error> for Failure {
    fn from(error: curator_framework::Error) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Secures a new connection to `host` as `security` demands.
pub(super) async fn greet(
    stream: Stream,
    host: &str,
    security: &Security,
) -> Result<Stream, BookieError> {
    let greeted = secure(stream, host, security).await;
    #[cfg(feature = "tls")]
    let greeted = greeted.map_err(|failure| match (&failure, &security.tls) {
        (Failure::Io(error), Some(tls)) => tls.explain(error).map_or(failure, Failure::from),
        _ => failure,
    });
    greeted.map_err(|failure| match failure {
        Failure::Io(error) => BookieError::Unreachable(format!("in the handshake: {error}").into()),
        Failure::Refused(cause) => BookieError::Handshake(cause.into()),
    })
}

async fn secure(mut stream: Stream, host: &str, security: &Security) -> Result<Stream, Failure> {
    #[cfg(feature = "tls")]
    if let Some(tls) = &security.tls {
        send(&mut stream, &[Request { start_tls: Some(()), ..Request::new(START_TLS) }]).await;
        if receive(&mut stream).await?.status != Some(0) {
            return Err(Failure::Refused("the bookie does not offer TLS".into()));
        }
        stream = Box::pin(tls.connect(host, stream).await?);
    }
    #[cfg(feature = "sasl")]
    if let Some(sasl) = &security.sasl {
        authenticate(&mut stream, host, sasl, security.allow_bookies_without_sasl).await?;
        return Ok(stream);
    }
    // In TLS 1.3 only a reply shows that the bookie has accepted the client's certificate.
    #[cfg(feature = "tls")]
    if security.tls.is_some() && !exchange(&mut stream, None).await?.is_admitted {
        let cause = "the bookie demands SASL, or a certificate with one of its `authorizedRoles`";
        return Err(Failure::Refused(cause.into()));
    }
    Ok(stream)
}

#[cfg(feature = "sasl")]
async fn authenticate(
    stream: &mut Stream,
    host: &str,
    sasl: &Sasl,
    is_optional: bool,
) -> Result<(), Failure> {
    let (mut conversation, mut token) = sasl.start(Service::Bookie, host).await?;
    let mut say = async |token| {
        let auth = Some(Auth { plugin: "sasl".into(), token });
        exchange(stream, Some(Request { auth, ..Request::new(AUTH) })).await
    };
    let is_admitted = loop {
        let outcome = say(token).await?;
        match outcome.answer {
            None => break false,
            Some(Auth { plugin, .. }) if plugin == "AuthDisabledPlugin" => {
                let cause = "the bookie does not offer SASL";
                return if is_optional { Ok(()) } else { Err(Failure::Refused(cause.into())) };
            }
            Some(answer) => match conversation.step(&answer.token)? {
                Step::Send(next) => token = next,
                Step::SendLast(last) => break say(last).await?.is_admitted,
                Step::Done => break outcome.is_admitted,
            },
        }
    };
    if is_admitted {
        return Ok(());
    }
    let hint = "a bookie also refuses names that do not match `saslJaasClientAllowedIds`";
    Err(conversation.refused().with_detail(hint).into())
}

struct Outcome {
    #[cfg_attr(not(feature = "sasl"), expect(dead_code, reason = "only SASL sends tokens"))]
    answer: Option<Auth>,
    is_admitted: bool,
}

/// Sends `first`, followed by a harmless request that a bookie denies to unauthenticated clients.
///
/// A bookie sends no answer to a SASL token that it refuses, nor to the last token of Kerberos. But
/// it handles a token before it looks at the next frame. So the reply to the second request tells
/// us that the token has been handled, and whether we are authenticated.
async fn exchange(stream: &mut Stream, first: Option<Request>) -> io::Result<Outcome> {
    let probe = Request { bookie_info: Some(()), ..Request::new(BOOKIE_INFO) };
    send(stream, &first.into_iter().chain([probe]).collect::<Vec<_>>()).await;
    let mut answer = None;
    loop {
        // This also skips the error that a bookie sends after TLS if SASL is still to come.
        let Response { header, status, auth } = receive(stream).await?;
        if header.is_some_and(|header| header.operation == BOOKIE_INFO) {
            let is_denied = status.map(check_status) == Some(Err(BookieError::Unauthorized));
            return Ok(Outcome { answer, is_admitted: !is_denied });
        }
        answer = answer.or(auth);
    }
}

/// Errors are ignored here. A write fails only on a dead connection, and the next read then fails
/// too, with a better message: the bookie may have sent a TLS alert before it closed the
/// connection.
async fn send(stream: &mut Stream, requests: &[Request]) {
    let frames = requests.iter().map(Message::encode_to_vec).flat_map(|body| {
        let length = u32::try_from(body.len()).expect("a token is far below 4 GiB");
        length.to_be_bytes().into_iter().chain(body)
    });
    _ = stream.write_all(&frames.collect::<Vec<_>>()).await.and(stream.flush().await);
}

/// Reads one frame and not a byte more. So no bytes that arrived unencrypted can be mistaken for
/// part of the TLS stream that follows.
async fn receive(stream: &mut Stream) -> io::Result<Response> {
    let length = stream.read_u32().await?;
    if length > MAX_REPLY_BYTES {
        return Err(io::Error::other(format!("a reply of {length} bytes is not a bookie's")));
    }
    let mut frame = vec![0; length as usize];
    stream.read_exact(&mut frame).await?;
    Response::decode(&*frame).map_err(io::Error::other)
}
