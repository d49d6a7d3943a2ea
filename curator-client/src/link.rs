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
    /// The driver keeps trying to connect, and reports each change to the link. It takes work from
    /// the link only while it is connected. If the link ends because the client was closed, the
    /// driver closes the session on the server, and gives up on that after a short time.
    ///
    /// When this method returns, it is called again with the link of a new session, unless the
    /// client is closed.
    async fn run(&self, link: &Link);

    /// Whether the driver uses the TLS of the [`Settings`] on every connection. If this is `false`,
    /// a client with TLS refuses to start, so that nothing is sent unencrypted.
    fn supports_tls(&self) -> bool {
        false
    }

    /// Whether the driver uses the SASL of the [`Settings`] on every connection. If this is
    /// `false`, a client with SASL refuses to start.
    fn supports_sasl(&self) -> bool {
        false
    }

    /// Whether the driver can prove that a session is alive, as [`Session::lease`] needs.
    fn supports_leases(&self) -> bool {
        false
    }
}

/// A driver's side of one session. The driver takes requests from it, and reports connections,
/// watch events and the session's end to it.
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

    /// Remembers credentials that a server has accepted, so that later connections present them
    /// too.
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

    /// Reports that `server` could not be reached. The reason appears in the client's timeout
    /// errors.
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
        // The id is recorded only when it changes. Log formatters append each recorded value, so
        // the span would otherwise grow with every reconnect.
        if self.0.id() != Some(established.id) && established.id.0 != 0 {
            tracing::Span::current().record("session", tracing::field::display(established.id));
        }
        self.0.shared.connected(&self.0.core, established);
    }

    /// Reports that the connection broke.
    pub fn suspended(&self) {
        self.0.shared.suspended(&self.0.core);
    }

    /// Reports an event to [`Client::watch_events`](crate::Client::watch_events). The driver must
    /// also send it to each matching watch, through its
    /// [`WatchSender`](crate::driver::WatchSender).
    pub fn watch_fired(&self, event: &WatchEvent) {
        telemetry::watch_fired();
        self.0.shared.watch_events.publish(|| event.clone());
    }

    /// Reports that the session is over. Call this before dropping the session's watches, so that
    /// their owners can see why they ended.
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
