//! The [`Driver`] trait, and the [`Link`] through which a driver serves one session.

use std::fmt::{Debug, Display};
use std::task::{Context, Poll};

use async_trait::async_trait;

use crate::lease::LeaseClock;
use crate::session::Work;
use crate::settings::Settings;
use crate::state::Established;
use crate::{Auth, Error, Session, SessionEnd, WatchEvent, Zxid, telemetry};

/// Runs sessions, one at a time. The default is [`WireDriver`](crate::driver::WireDriver).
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
