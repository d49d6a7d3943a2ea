//! One ZooKeeper session, from before its first connection to its end.

mod call;
mod ephemerals;
mod exchange;
mod operations;
mod outbox;
mod record;
mod reply;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
pub use call::Call;
use ephemerals::Ephemerals;
pub(crate) use outbox::Outbox;
pub use outbox::Work;
use parking_lot::Mutex;
pub use reply::Reply;
use tokio_util::sync::CancellationToken;

use crate::client_core::ClientCore;
use crate::lease::{LeaseClock, heartbeat_interval};
use crate::retry::RetryLoop;
use crate::state::Established;
use crate::watch::WatchId;
use crate::{Deadline, Error, ErrorKind, Lease, Outcome, Result, SessionId, ZPath};

/// A handle to one session. A request that is made through it never runs in another session.
///
/// Each operation queues its request at once, and returns a [`Reply`] to await. Requests are sent
/// in the order in which they were queued. While there is no connection they wait, and they fail
/// when the session ends. No request is ever sent twice; use [`retry`](Self::retry) to repeat one.
///
/// The handle is cheap to clone, and does not keep its [`Client`](crate::Client) open.
#[derive(Clone)]
pub struct Session {
    pub(crate) shared: Arc<ClientCore>,
    pub(crate) core: Arc<SessionCore>,
    /// The server's path for what this handle calls `/`.
    pub(crate) root: ZPath,
}

/// Why a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum SessionEnd {
    /// A server said that the session has expired. If the servers have `localSessionsEnabled`, a
    /// write that was on its way may still be applied.
    #[error("the session expired")]
    Expired,
    /// The client reached no server for a whole timeout, and gave the session up. The servers may
    /// keep it, and its ephemeral nodes, a little longer.
    #[error("the session was given up, as no server could be reached")]
    Abandoned,
    /// The client was closed.
    #[error("the client was closed")]
    Closed,
}

impl SessionEnd {
    /// The kind of error that the session's calls fail with.
    pub fn error_kind(self) -> ErrorKind {
        match self {
            Self::Expired | Self::Abandoned => ErrorKind::SessionLost,
            Self::Closed => ErrorKind::Closed,
        }
    }
}

impl Session {
    /// The server's name for the session; `None` until it first connects.
    pub fn id(&self) -> Option<SessionId> {
        Some(self.core.established.lock().as_ref()?.id).filter(|id| id.0 != 0)
    }

    /// The timeout that the server granted; `None` until the session first connects.
    pub fn timeout(&self) -> Option<Duration> {
        Some(self.core.established.lock().as_ref()?.timeout).filter(|time| !time.is_zero())
    }

    /// The session's secret. Anyone who has it can take over or close the session, as tests do to
    /// simulate an expiry.
    pub fn password(&self) -> Option<Bytes> {
        let password = self.core.established.lock().as_ref()?.password.clone();
        Some(password).filter(|password| !password.is_empty())
    }

    /// Why the session ended, if it has.
    pub fn end_reason(&self) -> Option<SessionEnd> {
        self.core.outbox.end_reason()
    }

    /// Waits until the session ends.
    pub async fn ended(&self) -> SessionEnd {
        self.core.ended.cancelled().await;
        self.end_reason().expect("the reason is stored before the end is announced")
    }

    /// Whether both handles are to the same session.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core)
    }

    /// A handle whose paths are below `namespace`, which itself is below the chroot.
    pub fn with_namespace(&self, namespace: &ZPath) -> Self {
        Self { root: self.shared.settings.chroot.join(namespace), ..self.clone() }
    }

    /// A handle that ignores the chroot and the namespace, for paths such as `/zookeeper/config`.
    pub fn without_chroot(&self) -> Self {
        Self { root: ZPath::root(), ..self.clone() }
    }

    /// A retry loop that stays in this session, and fails when it ends.
    #[doc(alias = "SessionFailRetryLoop")]
    pub fn retry(&self) -> RetryLoop {
        RetryLoop::bound_to(self.clone())
    }

    /// Checks that the driver supports leases, without asking a server. A lock calls this before it
    /// creates a node.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`].
    pub fn check_leases(&self) -> Result<()> {
        let detail =
            "the driver cannot prove that a session is alive, so it has no leases or locks";
        self.shared
            .has_leases
            .then_some(())
            .ok_or_else(|| Error::not_sent(ErrorKind::Unsupported, detail))
    }

    /// Takes a [`Lease`] on the session.
    ///
    /// No request is needed shortly after a write, or while another lease is held. Otherwise it
    /// takes one [quorum sync](Self::barrier), however long the session was idle. The call waits
    /// through outages for as long as the session lives. After the process was paused, it can take
    /// up to half a session timeout.
    ///
    /// # Errors
    /// [`ErrorKind::SessionLost`], [`ErrorKind::Closed`], [`ErrorKind::ReadOnly`], or
    /// [`ErrorKind::Unsupported`] if the driver cannot prove that a session is alive.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    pub async fn lease(&self) -> Result<Lease> {
        self.check_leases()?;
        let mut asked = false;
        loop {
            if let Some(lease) = self.core.lease.grant() {
                return Ok(lease);
            }
            if asked {
                // One quorum sync was not enough. After a pause or an outage, it takes a while until we
                // can prove that the leader has heard of us again.
                let timeout = self.timeout().unwrap_or(self.shared.settings.session_timeout);
                let pause = (heartbeat_interval(timeout) / 4).min(Duration::from_millis(250));
                Deadline::after(pause).run(self.ended()).await;
            }
            asked = true;
            match self.barrier().await {
                Err(error) if !error.kind().is_transient() => return Err(error),
                Ok(()) | Err(_) => {}
            }
            if let Some(end) = self.end_reason() {
                return Err(Error::new(end.error_kind(), Outcome::NotSent));
            }
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("id", &self.id())
            .field("root", &self.root)
            .finish_non_exhaustive()
    }
}

/// What all handles to a session share with its driver.
#[derive(Debug, Default)]
pub(crate) struct SessionCore {
    pub(crate) outbox: Outbox,
    pub(crate) lease: Arc<LeaseClock>,
    pub(crate) established: Mutex<Option<Established>>,
    pub(crate) ended: CancellationToken,
    ephemerals: Mutex<Ephemerals>,
    watches: AtomicU64,
}

impl SessionCore {
    pub(crate) fn next_watch_id(&self) -> WatchId {
        WatchId(self.watches.fetch_add(1, Ordering::Relaxed))
    }

    /// Ends the session within this process. Leases are lost first and calls fail next. The driver
    /// closes the session on the server only after that, so every holder has been told before its
    /// nodes are deleted.
    pub(crate) fn end(&self, end: SessionEnd) {
        self.lease.end(end);
        self.outbox.end(end);
        self.ended.cancel();
    }
}
