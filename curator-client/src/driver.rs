//! The seam between a [`Client`](crate::Client) and whatever talks to the servers.

use std::fmt::{self, Debug, Display};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

#[cfg(feature = "zookeeper-async")]
pub use ::zookeeper_async;
use async_trait::async_trait;
use bytes::Bytes;

use crate::lease::LeaseClock;
pub use crate::request::{Request, Response};
pub use crate::session::{Call, Work};
pub use crate::watch::{WatchId, WatchSender};
pub use crate::wire::WireDriver;
#[cfg(feature = "zookeeper-async")]
pub use crate::zookeeper_async::ZooKeeperAsyncDriver;
use crate::{
    Auth, EnsembleProvider, Error, Session, SessionEnd, SessionId, WatchEvent, ZPath, Zxid,
    telemetry,
};

/// Runs sessions, one at a time. The default is [`WireDriver`].
///
/// A driver answers what it cannot do safely with [`Unsupported`](crate::ErrorKind::Unsupported).
#[doc(alias = "ZookeeperFactory")]
#[async_trait]
pub trait Driver: Debug + Send + Sync + 'static {
    /// Opens a session and serves `link` until the session is over.
    ///
    /// The driver keeps trying to connect, reports each change to the link, and takes work from it
    /// only while connected. When the link has ended because the client was closed, it closes the
    /// session on the server, within a short time. After it returns it is called again, with a new
    /// link, unless the client is closed.
    async fn run(&self, link: &Link);

    /// Whether the driver honours the TLS of the [`Settings`] on every connection. Unless it says
    /// so, a client with TLS refuses to start, and the driver is never run.
    fn supports_tls(&self) -> bool {
        false
    }

    /// Likewise for SASL.
    fn supports_sasl(&self) -> bool {
        false
    }

    /// Whether the driver can prove that a session is alive, as [`Session::lease`] needs.
    fn supports_leases(&self) -> bool {
        false
    }
}

/// The client's settings that concern a driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where the servers are.
    pub ensemble: Arc<dyn EnsembleProvider>,
    /// The chroot. It is already part of every path that a driver gets.
    pub chroot: ZPath,
    /// The session timeout to ask for.
    pub session_timeout: Duration,
    /// How long one round of attempts over all servers may take.
    pub connection_timeout: Duration,
    /// Whether a server without a quorum will do.
    pub allow_read_only: bool,
    /// The largest request that a driver is given.
    pub max_request_bytes: usize,
    /// The largest reply to accept.
    pub max_reply_bytes: usize,
    /// The TLS that every connection must use.
    #[cfg(feature = "tls")]
    pub tls: Option<crate::security::Tls>,
    /// The SASL credentials that every connection must prove.
    #[cfg(feature = "sasl")]
    pub sasl: Option<crate::security::Sasl>,
}

/// The facts of a connection that is ready for work.
#[derive(Clone)]
pub struct Established {
    /// The session's id; 0 if the driver cannot know it.
    pub id: SessionId,
    /// The session's password; empty if the driver cannot know it.
    pub password: Bytes,
    /// The timeout that the server granted; zero if the driver cannot know it.
    pub timeout: Duration,
    /// Whether the server takes no writes.
    pub read_only: bool,
    /// Whether the ensemble is behind what the client saw in an earlier session.
    pub history_went_backwards: bool,
}

impl Debug for Established {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Established")
            .field("id", &self.id)
            .field("timeout", &self.timeout)
            .field("read_only", &self.read_only)
            .finish_non_exhaustive()
    }
}

/// A driver's side of one session.
#[derive(Debug)]
pub struct Link(pub(crate) Session);

impl Link {
    /// The client's settings.
    pub fn settings(&self) -> &Settings {
        &self.0.shared.settings
    }

    /// The credentials to present on each connection.
    pub fn credentials(&self) -> Vec<Auth> {
        self.0.shared.auth.lock().clone()
    }

    /// Adds credentials that a server has accepted to those of later connections.
    pub fn keep_credentials(&self, auth: &Auth) {
        let mut kept = self.0.shared.auth.lock();
        if !kept.contains(auth) {
            kept.push(auth.clone());
        }
    }

    /// The next piece of work; `None` once the session has ended.
    pub fn poll_work(&self, cx: &mut Context<'_>) -> Poll<Option<Work>> {
        self.0.core.outbox.poll_work(cx)
    }

    /// Reports that `server` could not be reached. Timeouts will say so.
    pub fn attempt_failed(&self, server: impl Display, failure: impl Display) {
        tracing::debug!(%server, %failure, "could not connect");
        telemetry::attempt_failed();
        self.0.shared.attempt_failed(server.to_string(), failure.to_string());
    }

    /// Reports that a server refused the credentials. Whoever waits for a connection gets `error`.
    pub fn rejected(&self, error: Error) {
        tracing::warn!(%error, "the server refused the client");
        self.0.shared.rejected(error);
    }

    /// Reports a connection that is ready for work.
    pub fn connected(&self, established: Established) {
        // A log formatter appends each value that is recorded, so it would grow with every reconnect.
        if self.0.id() != Some(established.id) && established.id.0 != 0 {
            tracing::Span::current().record("session", tracing::field::display(established.id));
        }
        self.0.shared.connected(&self.0.core, established);
    }

    /// Reports that the connection broke.
    pub fn suspended(&self) {
        self.0.shared.suspended(&self.0.core);
    }

    /// Reports an event to the client's listeners. Its watches are told through their senders.
    pub fn watch_fired(&self, event: &WatchEvent) {
        telemetry::watch_fired();
        self.0.shared.watch_events.publish(|| event.clone());
    }

    /// Reports that the session is over. Do so before dropping its watches.
    pub fn end(&self, end: SessionEnd) {
        self.0.shared.replace(&self.0.core, end);
    }

    /// Waits until the session has ended, as it does when the client is closed.
    pub async fn ended(&self) -> SessionEnd {
        self.0.ended().await
    }

    pub(crate) fn attempt_started(&self, server: &str) {
        self.0.shared.attempt_started(server);
    }

    pub(crate) fn lease(&self) -> &LeaseClock {
        &self.0.core.lease
    }

    pub(crate) fn last_zxid(&self) -> Zxid {
        self.0.shared.last_zxid()
    }

    pub(crate) fn set_last_zxid(&self, zxid: Zxid) {
        self.0.shared.set_last_zxid(zxid);
    }
}
