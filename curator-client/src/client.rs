//! The handle that keeps a session alive, and the task behind it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::client_core::ClientCore;
use crate::link::{Driver, Link};
use crate::retry::{RetryLoop, RetryPolicy};
use crate::settings::Settings;
use crate::{
    ClientBuilder, ConnectionState, Deadline, Error, ErrorKind, Listener, Outcome, Result, Session,
    SessionEnd, WatchEvent, ZPath, Zxid,
};

/// A connection to a ZooKeeper cluster. It moves to another server when one fails, and opens a new
/// session when the old one ends.
///
/// Clones share the session. Dropping the last clone closes the session in the background;
/// [`close`](Self::close) closes it and waits.
///
/// # How it works
///
/// The client always has one current [`Session`], even before it has reached a server. A request is
/// put in that session's queue. One background task runs the [`Driver`], which connects to a
/// server, sends the queued requests and delivers the replies. When the session ends, the client
/// puts a new session in its place, and runs the driver again.
///
/// # States
///
/// [`connection_states`](Self::connection_states) reports each of these changes:
///
/// | Event | New [`ConnectionState`] |
/// |---|---|
/// | The first connection that takes writes | `Connected` |
/// | The connection breaks | `Suspended` |
/// | The session expires, or no server is reached for a whole session timeout | `Lost` |
/// | Any later connection that takes writes | `Reconnected` |
/// | A connection to a server without a quorum, if that is allowed | `ReadOnly` |
///
/// # Invariants
///
/// - A request belongs to one session. It is never sent in another, and never sent twice.
/// - The next session is in place before anybody is told that the previous one has ended.
/// - A session's leases are lost before its calls fail, and before the client asks a server to
///   close it. So the holder of a lock is told before its ephemeral node is deleted.
/// - A slow listener never delays the session. It loses events instead, and is told so.
#[doc(alias = "CuratorZookeeperClient")]
#[derive(Clone)]
pub struct Client {
    owner: Arc<Owner>,
    /// The server's path for what this handle calls `/`.
    root: ZPath,
}

/// Closes the client when it is dropped. All handles share one `Owner`, and the task has another.
struct Owner {
    shared: Arc<ClientCore>,
    /// Set when the client's task has ended.
    stopped: CancellationToken,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Client {
    /// A builder for the servers of a [`ConnectString`](crate::ConnectString).
    pub fn builder(connect_string: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new(connect_string.as_ref())
    }

    pub(crate) fn start(mut shared: ClientCore, driver: Arc<dyn Driver>) -> Self {
        shared.has_leases = driver.supports_leases();
        let (shared, stopped) = (Arc::new(shared), CancellationToken::new());
        // The task gets a separate `Owner`. The client then also closes if the task ends early,
        // because its runtime shuts down or the driver panics.
        let task_owner = Owner { shared: shared.clone(), stopped: stopped.clone() };
        let on_stop = stopped.clone().drop_guard();
        tokio::spawn(async move {
            let _on_stop = on_stop;
            run_sessions(task_owner, driver).await;
        });
        Self { root: shared.settings.chroot.clone(), owner: Arc::new(Owner { shared, stopped }) }
    }

    /// The current session, which may not have connected yet.
    pub fn session(&self) -> Session {
        self.owner.shared.session(self.root.clone())
    }

    /// A handle to the same client that puts every path below `namespace`. The namespace is
    /// relative to the chroot, and replaces any namespace of this handle.
    pub fn with_namespace(&self, namespace: &ZPath) -> Self {
        Self { owner: self.owner.clone(), root: self.settings().chroot.join(namespace) }
    }

    /// The client's settings.
    pub fn settings(&self) -> &Settings {
        &self.owner.shared.settings
    }

    /// The client's retry policy.
    pub fn retry_policy(&self) -> &Arc<dyn RetryPolicy> {
        &self.owner.shared.retry_policy
    }

    /// A retry loop that goes on across sessions: each attempt gets the client's current session.
    pub fn retry(&self) -> RetryLoop {
        RetryLoop::following(self.session())
    }

    /// The newest [`Zxid`] that any reply has carried. It is at least as new as every write of this
    /// client that has returned.
    pub fn last_zxid(&self) -> Zxid {
        self.owner.shared.last_zxid()
    }

    /// The latest connection state; `None` before the first connection and after closing.
    pub fn connection_state(&self) -> Option<ConnectionState> {
        self.owner.shared.state()
    }

    /// The latest connection state, if any, and then every change until the client closes.
    #[doc(alias = "ConnectionStateListener")]
    pub fn connection_states(&self) -> Listener<ConnectionState> {
        self.owner.shared.states()
    }

    /// Every watch event within this handle's paths, whoever set the watch.
    pub fn watch_events(&self) -> Listener<WatchEvent> {
        let root = self.root.clone();
        self.owner.shared.watch_events.subscribe(None, move |event| event.relative_to(&root))
    }

    /// Waits until the client has a connection.
    ///
    /// # Errors
    /// - [`ErrorKind::Timeout`], with the reason why each server failed.
    /// - [`ErrorKind::Authentication`] if a server refused the client's credentials, or the client
    ///   refused a server's, and no other server could be used.
    /// - [`ErrorKind::Unsupported`] if the server runs ZooKeeper 3.4 or older.
    /// - [`ErrorKind::Closed`].
    #[doc(alias = "blockUntilConnected")]
    pub async fn wait_until_connected(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let shared = &self.owner.shared;
        deadline.into().run(shared.connection()).await.unwrap_or_else(|| {
            let error = Error::new(ErrorKind::Timeout, Outcome::NotSent);
            Err(shared.explain(error.with_detail("no ZooKeeper server could be reached")))
        })
    }

    /// Whether the client has been closed.
    pub fn is_closed(&self) -> bool {
        self.owner.shared.closed.is_cancelled()
    }

    /// Waits until the client is closed.
    pub async fn closed(&self) {
        self.owner.shared.closed.cancelled().await;
    }

    /// Closes the client for every handle: leases are lost, calls and streams end, and the server
    /// deletes the session's ephemeral nodes.
    ///
    /// It waits five seconds at most for the server. A session that cannot be closed in that time
    /// is left to expire.
    ///
    /// # Cancel safety
    /// Once polled, the client closes whether or not the future is dropped.
    pub async fn close(&self) {
        self.owner.shared.close();
        self.owner.stopped.cancelled().await;
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client")
            .field("session", &self.session())
            .field("state", &self.connection_state())
            .finish_non_exhaustive()
    }
}

/// Runs one session after another until the client is closed.
async fn run_sessions(owner: Owner, driver: Arc<dyn Driver>) {
    /// Keeps a server that ends each session at once from causing a busy loop.
    const MIN_SESSION_SPACING: Duration = Duration::from_millis(50);
    let shared = &owner.shared;
    while !shared.closed.is_cancelled() {
        let next_start = Deadline::after(MIN_SESSION_SPACING);
        let link = Link(shared.session(ZPath::root()));
        let span = tracing::info_span!("zookeeper", session = tracing::field::Empty);
        driver.run(&link).instrument(span).await;
        link.end(SessionEnd::Abandoned);
        next_start.run(shared.closed.cancelled()).await;
    }
}
