//! Opens one connection to one address, up to the point where it can take requests.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::Framed;

use crate::clock::Moment;
pub(super) use crate::host::Stream;
use crate::link::Link;
use crate::protocol::decode::Header;
use crate::protocol::encode::{opcode, xid};
use crate::protocol::frame::{Framer, write_frame};
use crate::protocol::jute::{Encode, Malformed, Sink, take};
use crate::protocol::{Hello, Ticket, Welcome};
use crate::request::Request;
use crate::state::Established;
use crate::{Error, ErrorKind, ZPath, Zxid};

/// Why an attempt gave no connection.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Another attempt may work.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The server refused our credentials, we refused the server's, or the server is too old.
    #[error(transparent)]
    Rejected(Error),
    #[error("the session has expired")]
    Expired,
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        Self::Io(malformed.into())
    }
}

/// A session that a server has granted, with all that is needed to resume it on a new connection.
#[derive(Clone)]
pub(super) struct GrantedSession {
    pub(super) ticket: Ticket,
    /// The shortest timeout that any server has granted. A later connection may be granted a longer
    /// one, but we cannot rely on that: a new leader uses the timeout that the session was created
    /// with.
    pub(super) timeout: Duration,
    /// When a server last sent us anything in this session.
    pub(super) last_contact: Moment,
    /// Whether this session has compared the servers' newest zxid with the newest that the client
    /// saw before. From then on each connect request carries our newest zxid, so that a server
    /// which is behind refuses us. Until then it carries zero.
    pub(super) is_caught_up: bool,
    /// The xid (request number) of the next request. It must not restart on a new connection. A
    /// follower matches a commit to a waiting write by session and xid alone. With a repeated xid,
    /// it could give a new write the result of an old one that went through another server.
    pub(super) next_xid: i32,
    /// The address of the last connection that took requests.
    pub(super) address: SocketAddr,
}

/// The first xid for ordinary requests. Lower ones are reserved for a [`Channel`].
pub(super) const FIRST_XID: i32 = 3;

/// A connection during its handshake, when we wait for each reply before going on.
pub(super) struct Channel(pub(super) Framed<Box<dyn Stream>, Framer>);

impl Channel {
    #[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS checks the host"))]
    async fn open(host: &str, address: SocketAddr, link: &Link) -> io::Result<Self> {
        const READ_BUFFER_BYTES: usize = 32 << 10;
        let socket = crate::host::connect(address).await?;
        let framer = Framer::new(link.settings().max_reply_bytes);
        let channel = |stream| Self(Framed::with_capacity(stream, framer, READ_BUFFER_BYTES));
        #[cfg(feature = "tls")]
        if let Some(tls) = &link.settings().tls {
            return Ok(channel(Box::new(tls.connect(host, socket).await?)));
        }
        Ok(channel(socket))
    }

    /// Buffers a message. It is written together with the next one that is sent.
    fn queue(&mut self, message: impl FnOnce(&mut BytesMut)) {
        write_frame(self.0.write_buffer_mut(), message);
    }

    async fn send(&mut self, message: impl FnOnce(&mut BytesMut)) {
        self.queue(message);
        let out = self.0.write_buffer_mut().split();
        let stream = self.0.get_mut();
        // A write error is ignored. It means that the connection is dead, so the next read fails
        // too. That read gives a better error, as the server may have sent a TLS alert before it
        // hung up.
        _ = stream.write_all(&out).await.and(stream.flush().await);
    }

    async fn exchange(&mut self, message: impl FnOnce(&mut BytesMut)) -> io::Result<Bytes> {
        self.send(message).await;
        self.receive().await
    }

    async fn receive(&mut self) -> io::Result<Bytes> {
        Ok(self.0.next().await.ok_or_else(hung_up)??.body)
    }

    /// Sends `request` and returns the header and body of its reply. An error in the reply is a
    /// `Failure`.
    pub(super) async fn ask(
        &mut self,
        xid: i32,
        request: &(impl Encode + Sync),
    ) -> Result<(Header, Bytes), Failure> {
        self.send(|out| _ = out.put(&xid).put(request)).await;
        self.success(xid).await
    }

    async fn success(&mut self, xid: i32) -> Result<(Header, Bytes), Failure> {
        let mut reply = self.receive().await?;
        let header: Header = take(&mut reply)?;
        if header.xid != xid {
            return Err(Malformed("a reply has the wrong xid").into());
        }
        if header.code == 0 {
            return Ok((header, reply));
        }
        let error = Error::from_code(header.code);
        Err(match error.kind() {
            // `history` asks about a watch that we have not set, so this answer is expected.
            ErrorKind::NoWatch => return Ok((header, reply)),
            ErrorKind::Unsupported => {
                let detail = "the server runs ZooKeeper 3.4 or older, and the client needs 3.5";
                Failure::Rejected(Error::not_sent(ErrorKind::Unsupported, detail))
            }
            ErrorKind::Authentication => Failure::Rejected(error),
            ErrorKind::SessionLost => Failure::Expired,
            _ => io::Error::other(error).into(),
        })
    }

    /// The servers' newest zxid. `seen` is the newest that this client has seen before.
    ///
    /// A `sync` is enough if it shows `seen` or more. If it shows less, we confirm with a write
    /// that the quorum must commit. With local sessions, a leader that is cut off from the others
    /// still opens sessions and answers `sync`, and its old zxid would make the data look wiped.
    async fn history(&mut self, seen: Zxid) -> Result<Zxid, Failure> {
        // `CheckWatches` is new in ZooKeeper 3.5. Sending it here detects an older server, which we
        // cannot use, at no extra round trip.
        self.queue(|out| _ = out.put(&2).put(&Request::CheckWatches { path: ZPath::root() }));
        self.send(|out| _ = out.put(&1).put(&Request::Sync { path: ZPath::root() })).await;
        self.success(2).await?;
        let synced = self.success(1).await?.0.zxid;
        Ok(if synced >= seen { synced } else { self.ask(2, &Request::Barrier).await?.0.zxid })
    }

    pub(super) async fn close_session(&mut self) -> Result<(), Failure> {
        self.ask(1, &opcode::CLOSE_SESSION).await.map(drop)
    }
}

pub(super) fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection")
}

/// A connection that is ready for work.
pub(super) struct Ready {
    pub(super) channel: Channel,
    pub(super) address: SocketAddr,
    pub(super) hello_sent: Moment,
    pub(super) established: Established,
    /// The servers' newest zxid, if this is the session's first writable connection.
    pub(super) history: Option<Zxid>,
}

/// Connects to `address`, and resumes `session` or, if that is `None`, opens a new one.
///
/// `session` is updated as soon as the server grants it, so the next attempt resumes it even if a
/// later step fails here. With TLS or Kerberos, the server must prove that it is `host`.
pub(super) async fn connect(
    host: &str,
    address: SocketAddr,
    link: &Link,
    session: &mut Option<GrantedSession>,
    allow_read_only: bool,
) -> Result<Ready, Failure> {
    let mut ready = open(host, address, link, session, allow_read_only).await?;
    if let Some(session) = session
        && !session.is_caught_up
        && !ready.established.read_only
    {
        let history = ready.channel.history(link.last_zxid()).await?;
        ready.established.history_went_backwards = history < link.last_zxid();
        (ready.history, session.is_caught_up) = (Some(history), true);
    }
    Ok(ready)
}

/// The part of [`connect`] before the check of the servers' newest zxid.
async fn open(
    host: &str,
    address: SocketAddr,
    link: &Link,
    session: &mut Option<GrantedSession>,
    allow_read_only: bool,
) -> Result<Ready, Failure> {
    let outcome = greet(host, address, link, session, allow_read_only).await;
    #[cfg(feature = "tls")]
    if let (Err(Failure::Io(error)), Some(tls)) = (&outcome, &link.settings().tls)
        && let Some(refusal) = tls.explain(error)
    {
        return Err(Failure::Rejected(refusal));
    }
    outcome
}

async fn greet(
    host: &str,
    address: SocketAddr,
    link: &Link,
    session: &mut Option<GrantedSession>,
    allow_read_only: bool,
) -> Result<Ready, Failure> {
    let mut channel = Channel::open(host, address, link).await?;
    let is_caught_up = session.as_ref().is_some_and(|session| session.is_caught_up);
    let hello = Hello {
        resume: session.as_ref().map(|session| session.ticket.clone()),
        // A server refuses a client that has seen a newer zxid than its own. After the servers'
        // data was wiped, they would refuse us for ever. So a new session sends zero, and compares
        // the zxids itself in `connect`.
        last_zxid: if is_caught_up { link.last_zxid() } else { Zxid::default() },
        timeout: link.settings().session_timeout,
        allow_read_only,
    };
    let hello_sent = Moment::now();
    let Welcome { ticket, timeout, read_only } =
        Welcome::read(channel.exchange(|out| hello.encode(out)).await?)?;
    match hello.resume {
        Some(asked) if timeout.is_zero() || asked.id != ticket.id => return Err(Failure::Expired),
        None if timeout.is_zero() => return Err(Malformed("a new session has no timeout").into()),
        _ => {}
    }
    let (Ticket { id, password }, last_contact) = (ticket.clone(), Moment::now());
    let session = session.get_or_insert_with(|| GrantedSession {
        ticket,
        timeout,
        last_contact,
        is_caught_up,
        next_xid: FIRST_XID,
        address,
    });
    let timeout = session.timeout.min(timeout);
    (session.timeout, session.last_contact) = (timeout, last_contact);

    // SASL comes first, so that other credentials go only to a server that has proven itself.
    #[cfg(feature = "sasl")]
    if let Some(sasl) = &link.settings().sasl {
        super::sasl::authenticate(&mut channel, sasl, host).await?;
    }
    for auth in link.credentials() {
        let scheme = format!("the server refused the {:?} credentials", auth.scheme());
        channel.ask(xid::AUTH, &Request::AddAuth(auth)).await.map_err(|failure| match failure {
            Failure::Rejected(error) => Failure::Rejected(error.with_detail(scheme)),
            other => other,
        })?;
    }
    let established =
        Established { id, password, timeout, read_only, history_went_backwards: false };
    Ok(Ready { channel, address, hello_sent, established, history: None })
}
