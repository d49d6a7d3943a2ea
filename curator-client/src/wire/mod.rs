//! The default driver: ZooKeeper's client protocol on tokio.
//!
//! `dialer` picks a server and `handshake` opens the session on it. `connection` then moves bytes
//! between the socket and `pipeline`, which matches replies to requests. `window` limits the
//! requests in flight, `watches` tracks the session's watches, `heartbeat` times the pings, and
//! `features` remembers what old servers lack.

mod connection;
mod dialer;
mod features;
mod handshake;
mod heartbeat;
#[cfg(test)]
mod model;
mod pipeline;
#[cfg(feature = "sasl")]
mod sasl;
mod tls_probe;
mod watches;
mod window;

use std::future::poll_fn;
use std::time::Duration;

use async_trait::async_trait;
use connection::Connection;
use dialer::{CLOSE_TIMEOUT, Dialer, Expired};
use features::Lacks;
use futures::future::join;
use handshake::{GrantedSession, Ready};
use parking_lot::Mutex;
use pipeline::{Break, Pipeline};
use tokio::sync::oneshot;
use watches::Watches;

use crate::clock::Moment;
use crate::link::{Driver, Link};
use crate::{Deadline, Error, ErrorKind, Outcome, SessionEnd};

/// The default [`Driver`]. It speaks to ZooKeeper 3.5 and later, and supports all that the server does.
///
/// A value serves one client. A clone shares no state with the original, and can serve another
/// client.
///
/// # How it works
///
/// The driver runs one session at a time, in a loop of two states.
///
/// - **Looking for a server.** It tries the servers in random order until one opens or resumes the
///   session. Requests wait in the session's queue meanwhile.
/// - **Connected.** It sets the session's watches again, sends the queued requests without waiting
///   for earlier replies, and pings. If the connection breaks, the requests in flight fail with an
///   unknown outcome, and it looks for a server again.
///
/// The session ends when a server says that it has expired, when the client is closed, or when no
/// server has been heard from for a whole session timeout. In the last case the servers may still
/// count the session as alive, so the driver closes it as soon as the next session connects.
///
/// # Invariants
///
/// - No request is sent twice.
/// - Within a session, no server is used that is behind what the client has already seen.
/// - On each connection, TLS, SASL and credentials come before any of the user's requests.
#[derive(Default)]
pub struct WireDriver {
    /// The last session that was given up. The servers may still count it as alive.
    abandoned: Mutex<Option<GrantedSession>>,
    lacks: Mutex<Lacks>,
}

impl Clone for WireDriver {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl std::fmt::Debug for WireDriver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WireDriver").finish_non_exhaustive()
    }
}

#[async_trait]
impl Driver for WireDriver {
    fn supports_tls(&self) -> bool {
        true
    }

    fn supports_sasl(&self) -> bool {
        true
    }

    fn supports_leases(&self) -> bool {
        true
    }

    async fn run(&self, link: &Link) {
        let (dialer, watches) = (Dialer::new(link), Watches::default());
        let mut run = SessionRun { link, dialer, watches, lacks: &self.lacks };
        let (connected, has_connected) = oneshot::channel();
        let serve = async {
            let end = run.serve(connected).await;
            link.end(end);
            // Remember an abandoned session, to close it later. If it never had a writable
            // connection, it has no ephemeral nodes and need not be closed.
            if end == SessionEnd::Abandoned
                && let Some(session) = run.dialer.session.take_if(|held| held.is_caught_up)
            {
                *self.abandoned.lock() = Some(session);
            }
        };
        // After an outage of all servers, they give every session a full timeout again, including
        // the one that we gave up. Closing that session frees its locks at once. That is safe,
        // because its leases ended when we gave it up.
        let close_predecessor = async {
            if has_connected.await.is_ok() || link.ended().await == SessionEnd::Closed {
                let abandoned = self.abandoned.lock().take();
                if let Some(session) = abandoned {
                    close_session(link, session).await;
                }
            }
        };
        let give_up_closing = async {
            link.ended().await;
            tokio::time::sleep(CLOSE_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            _ = join(serve, close_predecessor) => {}
            () = give_up_closing => tracing::warn!("could not close a session; it will expire"),
        }
    }
}

/// Makes one round of attempts to close a session that has no connection.
async fn close_session(link: &Link, session: GrantedSession) {
    if let Ok(Some(mut ready)) = Dialer::unreported(link, session).round(false).await {
        let closed = Deadline::after(CLOSE_TIMEOUT).run(ready.channel.close_session()).await;
        if !matches!(closed, Some(Ok(()))) {
            tracing::debug!(session = %ready.established.id, "could not close the session");
        }
    }
}

/// One session across its connections.
struct SessionRun<'a> {
    link: &'a Link,
    dialer: Dialer<'a>,
    watches: Watches,
    lacks: &'a Mutex<Lacks>,
}

impl SessionRun<'_> {
    async fn serve(&mut self, connected: oneshot::Sender<()>) -> SessionEnd {
        let mut connected = Some(connected);
        let mut next = None;
        loop {
            let ready = match next.take() {
                Some(ready) => ready,
                None => match self.find_server().await {
                    Ok(ready) => ready,
                    Err(end) => return end,
                },
            };
            if !ready.established.read_only {
                connected.take().map(|connected| connected.send(()));
            }
            match self.use_connection(ready).await {
                Ok(better) => next = better,
                Err(end) => return end,
            }
        }
    }

    /// Connects, unless the session turns out to be over first.
    async fn find_server(&mut self) -> Result<Ready, SessionEnd> {
        let link = self.link;
        let time_left = self.dialer.session.as_ref().map_or(Duration::MAX, |session| {
            (session.last_contact + session.timeout).since(Moment::now())
        });
        let search = self.dialer.connect(link.settings().allow_read_only);
        tokio::select! {
            biased;
            end = link.ended() => {
                if let Some(session) = self.dialer.session.take() {
                    close_session(link, session).await;
                }
                Err(end)
            }
            found = Deadline::after(time_left).run(search) => match found {
                Some(found) => found.map_err(|Expired| SessionEnd::Expired),
                None => Err(SessionEnd::Abandoned),
            },
        }
    }

    /// Serves the link on one connection. Returns `None` if the connection broke, or a writable
    /// connection that is to replace this read-only one.
    async fn use_connection(&mut self, ready: Ready) -> Result<Option<Ready>, SessionEnd> {
        /// If a connection breaks sooner than this and did no work, the pauses between attempts
        /// keep growing. That stops a busy loop against a server that accepts and hangs up.
        const STABLE: Duration = Duration::from_secs(1);
        let Ready { channel, address, hello_sent, established, history } = ready;
        let (link, read_only) = (self.link, established.read_only);
        let session = self.dialer.session.as_mut().expect("a connection has a session");
        session.address = address;
        history.into_iter().for_each(|zxid| link.set_last_zxid(zxid));
        link.lease().connected(hello_sent, established.timeout);
        let pipeline = Pipeline::new(
            link,
            &mut self.watches,
            self.lacks,
            &established,
            hello_sent,
            session.next_xid,
        );
        let mut connection = Connection::new(link, pipeline, channel);
        tracing::info!(server = %address, timeout = ?established.timeout, read_only, "connected");
        link.connected(established);

        // While we are on a read-only server, this dialer looks for a server with a quorum. If the
        // session was opened on the read-only server, the other server does not know it and reports
        // it as expired. The client then opens a new session.
        let mut scout = Dialer::unreported(link, session.clone());
        let outcome = tokio::select! {
            biased;
            broken = poll_fn(|cx| connection.poll(cx)) => Err(broken),
            found = scout.connect(false), if read_only => found.map_err(|Expired| Break::Expired),
        };
        let pipeline = &mut connection.pipeline;
        session.last_contact = pipeline.heartbeats.last_received;
        session.next_xid = pipeline.next_xid;
        // A read-only server never applies a write, so there even an unanswered write is known to
        // have failed.
        let unanswered = if read_only { Outcome::Refused } else { Outcome::Unknown };
        let lost = |kind| Error::new(kind, unanswered);
        let (error, result) = match outcome {
            Ok(writable) => (lost(ErrorKind::ConnectionLoss), Ok(Some(writable))),
            Err(Break::Closed) => (lost(ErrorKind::Closed), Err(SessionEnd::Closed)),
            Err(Break::Expired) => {
                link.end(SessionEnd::Expired);
                (lost(ErrorKind::SessionLost), Err(SessionEnd::Expired))
            }
            Err(Break::Failed(cause)) => {
                tracing::info!(server = %address, %cause, "the connection broke");
                link.suspended();
                if pipeline.was_useful || Moment::now().since(hello_sent) > STABLE {
                    self.dialer.rounds = 0;
                }
                (lost(ErrorKind::ConnectionLoss).with_source(cause), Ok(None))
            }
        };
        pipeline.fail(&error);
        result
    }
}
