//! The state of a client that outlives any one session.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::listener::Feed;
use crate::retry::RetryPolicy;
use crate::session::SessionCore;
use crate::settings::Settings;
use crate::state::Established;
use crate::{
    Auth, ConnectionState, Continuity, Error, ErrorKind, Listener, Outcome, Result, Session,
    SessionEnd, SessionId, WatchEvent, ZPath, Zxid, telemetry,
};

/// How many servers' failures are remembered for error messages.
const MAX_FAILURES: usize = 32;

/// What a client's handles, its sessions and its driver all share: the settings, the credentials,
/// the connection state and the current session.
///
/// The driver reports each change through its `Link`, which calls `connected`, `suspended` or
/// `replace` here. These take the `status` lock and ignore a session that has ended. So listeners
/// see states in the order in which they happened, and never a late report about an old session.
#[derive(Debug)]
pub(crate) struct ClientCore {
    pub(crate) settings: Settings,
    pub(crate) retry_policy: Arc<dyn RetryPolicy>,
    /// The credentials to present on each connection.
    pub(crate) auth: Mutex<Vec<Auth>>,
    /// Everything in `auth`, plus credentials that have been queued for a server but not yet
    /// accepted.
    pub(crate) offered_auth: Mutex<Vec<Auth>>,
    pub(crate) watch_events: Feed<WatchEvent>,
    pub(crate) closed: CancellationToken,
    pub(crate) has_leases: bool,
    last_zxid: AtomicI64,
    current: RwLock<Arc<SessionCore>>,
    /// This lock is also held while a session is ended or a state is published, to keep those in
    /// order.
    status: Mutex<Status>,
    status_changed: Notify,
    states: Feed<ConnectionState>,
}

#[derive(Debug, Default)]
struct Status {
    state: Option<ConnectionState>,
    /// Counts this client in the metric of its state. `None` once the client is closed.
    gauge: Option<telemetry::StateGauge>,
    /// The session of the last connection that took writes.
    last_writable: Option<SessionId>,
    /// Why each server could not be reached since the last connection.
    failures: BTreeMap<String, String>,
    /// A refusal of our credentials since the last connection.
    rejection: Option<Error>,
}

impl ClientCore {
    pub(crate) fn new(settings: Settings, retry: Arc<dyn RetryPolicy>, auth: Vec<Auth>) -> Self {
        Self {
            settings,
            retry_policy: retry,
            offered_auth: Mutex::new(auth.clone()),
            auth: Mutex::new(auth),
            watch_events: Feed::default(),
            closed: CancellationToken::new(),
            has_leases: false,
            last_zxid: AtomicI64::new(0),
            current: RwLock::default(),
            status: Mutex::new(Status {
                gauge: Some(telemetry::StateGauge::new(None)),
                ..Status::default()
            }),
            status_changed: Notify::new(),
            states: Feed::default(),
        }
    }

    pub(crate) fn session(self: &Arc<Self>, root: ZPath) -> Session {
        Session { shared: self.clone(), core: self.current.read().clone(), root }
    }

    pub(crate) fn last_zxid(&self) -> Zxid {
        Zxid(self.last_zxid.load(Ordering::Acquire))
    }

    pub(crate) fn set_last_zxid(&self, zxid: Zxid) {
        self.last_zxid.store(zxid.0, Ordering::Release);
    }

    pub(crate) fn state(&self) -> Option<ConnectionState> {
        self.status.lock().state
    }

    pub(crate) fn states(&self) -> Listener<ConnectionState> {
        let status = self.status.lock();
        self.states.subscribe(status.state, |state| Some(*state))
    }

    /// Waits for a connection. Fails if the client is closed, or the servers have rejected it.
    pub(crate) async fn connection(&self) -> Result<()> {
        loop {
            let changed = self.status_changed.notified();
            {
                let status = self.status.lock();
                if self.closed.is_cancelled() {
                    return Err(Error::new(ErrorKind::Closed, Outcome::NotSent));
                }
                if status.state.is_some_and(ConnectionState::is_connected) {
                    return Ok(());
                }
                if let Some(rejection) = &status.rejection {
                    return Err(rejection.clone());
                }
            }
            changed.await;
        }
    }

    /// Adds to `error` the reason why each server could not be reached.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let status = self.status.lock();
        status.failures.iter().fold(error, |error, (server, failure)| {
            error.with_detail(format!("{server}: {failure}"))
        })
    }

    pub(crate) fn attempt_failed(&self, server: String, failure: String) {
        let mut status = self.status.lock();
        status.failures.insert(server, failure);
        if status.failures.len() > MAX_FAILURES {
            status.failures.pop_first();
        }
    }

    /// Records "no answer" for `server` in advance, so that a timeout during the attempt can name
    /// it.
    pub(crate) fn attempt_started(&self, server: &str) {
        if !self.status.lock().failures.contains_key(server) {
            self.attempt_failed(server.to_owned(), "no answer".to_owned());
        }
    }

    pub(crate) fn rejected(&self, error: Error) {
        self.status.lock().rejection = Some(error);
        self.status_changed.notify_waiters();
    }

    pub(crate) fn connected(&self, core: &SessionCore, established: Established) {
        let Some(mut status) = self.status_while_alive(core) else { return };
        let state = match status.last_writable {
            _ if established.read_only => ConnectionState::ReadOnly,
            None => ConnectionState::Connected,
            Some(_) if established.history_went_backwards => {
                ConnectionState::Reconnected(Continuity::HistoryWentBackwards)
            }
            Some(last) if last == established.id && last.0 != 0 => {
                ConnectionState::Reconnected(Continuity::SameSession)
            }
            Some(_) => ConnectionState::Reconnected(Continuity::NewSession),
        };
        if !established.read_only {
            status.last_writable = Some(established.id);
        }
        status.failures.clear();
        status.rejection = None;
        *core.established.lock() = Some(established);
        self.publish(&mut status, state);
    }

    pub(crate) fn suspended(&self, core: &SessionCore) {
        if let Some(mut status) = self.status_while_alive(core)
            && status.state.is_some_and(ConnectionState::is_connected)
        {
            self.publish(&mut status, ConnectionState::Suspended);
        }
    }

    /// Ends the session `core` and makes a new session current. Does nothing if `core` has ended
    /// already.
    pub(crate) fn replace(&self, core: &SessionCore, end: SessionEnd) {
        let Some(mut status) = self.status_while_alive(core) else { return };
        // The new session is installed first, so that a caller who retries at once gets the new
        // one.
        *self.current.write() = Arc::default();
        core.end(end);
        if core.established.lock().is_some() {
            self.publish(&mut status, ConnectionState::Lost);
        }
    }

    pub(crate) fn close(&self) {
        let mut status = self.status.lock();
        self.current.read().end(SessionEnd::Closed);
        self.closed.cancel();
        (status.state, status.gauge) = (None, None);
        self.states.close();
        self.watch_events.close();
        self.status_changed.notify_waiters();
    }

    /// Locks the status, unless the session `core` has ended. A late report from an ended session
    /// must not change the state (CURATOR-525).
    fn status_while_alive(
        &self,
        core: &SessionCore,
    ) -> Option<parking_lot::MutexGuard<'_, Status>> {
        let status = self.status.lock();
        (!core.ended.is_cancelled()).then_some(status)
    }

    fn publish(&self, status: &mut Status, state: ConnectionState) {
        if status.state.replace(state) != Some(state) {
            telemetry::state_changed(state);
            status.gauge = Some(telemetry::StateGauge::new(Some(state)));
            self.states.publish(|| state);
            self.status_changed.notify_waiters();
        }
    }
}
