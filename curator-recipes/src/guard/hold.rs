//! Whether a guard is still valid, and the background job that watches its lease and its nodes.
//!
//! The job starts up to 10 ms after the guard, so that a short hold needs no watch. [`Hold`]
//! describes the states.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{select_all, try_join_all};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::next_event;
use super::node::delete_for_good;
use super::telemetry::Held;
use crate::{
    Curator, Deadline, Error, ErrorKind, EventKind, Lease, LeaseLoss, Outcome, Result, SessionEnd,
    ZPath,
};

/// The data with which Java's `Revoker` asks a holder to let go.
pub(crate) const REVOKE_MESSAGE: &str = "__REVOKE__";

/// Why a guard is no longer valid. `?` turns it into an [`Error`] of kind [`ErrorKind::GuardLost`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Lost {
    /// The lease ran out before the quorum confirmed the session. The network, the server or this
    /// process stalled.
    #[error("the quorum did not confirm the session in time")]
    Lapsed,
    /// The session has ended.
    #[error(transparent)]
    SessionEnded(SessionEnd),
    /// The server said that the guard's node is gone.
    #[error("the holder's node was deleted")]
    NodeDeleted,
    /// The server refused to watch the guard's node, as an ACL may make it. The cause is among the
    /// client's [background errors](Curator::background_errors).
    #[error("the holder's node cannot be watched")]
    Unwatchable,
    /// The guard was shared, and its owner has released it.
    #[error("the guard was released")]
    Released,
}

impl From<LeaseLoss> for Lost {
    fn from(loss: LeaseLoss) -> Self {
        match loss {
            LeaseLoss::SessionEnded(end) => Self::SessionEnded(end),
            _ => Self::Lapsed,
        }
    }
}

impl From<Lost> for Error {
    fn from(lost: Lost) -> Self {
        // Whatever work the loss has cut short may have had its effects.
        Self::new(ErrorKind::GuardLost, Outcome::Unknown).with_detail(lost.to_string()).in_doubt()
    }
}

impl From<Lost> for std::io::Error {
    fn from(lost: Lost) -> Self {
        Self::other(lost)
    }
}

/// Gives the holder of a lost guard time to stop. It waits half a session timeout, which is about
/// the time that the holder would have if its session expired.
pub(super) async fn time_to_stop(zk: &Curator) {
    let session = zk.session();
    Deadline::after(session.timeout().unwrap_or_default() / 2).run(session.ended()).await;
}

/// The state of one guard, which the guard shares with its background job.
///
/// # States
/// 1. **Held.** The lease is valid, and no loss is known.
/// 2. **Lost**, for a reason that never changes. The job waits for [`time_to_stop`] and then
///    deletes the nodes, so that a forgotten guard does not block others.
/// 3. **Ended.** The guard was released or dropped, and deletes its nodes itself. The job stops.
///
/// The job watches the nodes and the lease. It starts when somebody waits for a loss, or else after
/// a [short delay](Curator::defer). An expired lease is noticed without the job, because
/// [`time_left`](Self::time_left) reads the clock.
pub(super) struct Hold {
    lease: Lease,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Why the guard was lost. Only the first reason is kept.
    lost: Option<Lost>,
    is_revocation_requested: bool,
    /// Whether the guard was released or dropped, and so deletes its nodes itself.
    has_ended: bool,
    /// Counts the guard in the metrics until it is lost.
    held: Option<Held>,
    /// The view and the nodes for the background job, until it is started or no longer needed.
    unwatched: Option<(Curator, Vec<ZPath>)>,
}

impl Hold {
    /// `zk` is pinned to the session of `lease` and `nodes`.
    pub(super) fn start(zk: &Curator, nodes: Vec<ZPath>, lease: Lease, held: Held) -> Arc<Self> {
        let unwatched = Some((zk.clone(), nodes));
        let state = Mutex::new(State { held: Some(held), unwatched, ..State::default() });
        let hold = Arc::new(Self { lease, state, changed: Notify::new() });
        let weak = Arc::downgrade(&hold);
        zk.defer(move || weak.upgrade().iter().for_each(Self::start_watching));
        hold
    }

    /// Starts the background job, unless it has been started or the guard has ended.
    fn start_watching(self: &Arc<Self>) {
        let unwatched = self.state.lock().unwatched.take();
        if let Some((zk, nodes)) = unwatched {
            drop(zk.in_background(|zk| self.clone().supervise(zk, nodes)));
        }
    }

    pub(super) fn time_left(&self) -> Result<Duration, Lost> {
        let known = self.state.lock().lost;
        match known {
            Some(lost) => Err(lost),
            None => self.lease.time_left().map_err(|loss| self.lose(loss.into())),
        }
    }

    pub(super) async fn lost(self: &Arc<Self>) -> Lost {
        self.start_watching();
        tokio::select! {
            biased;
            lost = self.until(|state| state.lost) => lost,
            loss = self.lease.lost() => self.lose(loss.into()),
        }
    }

    pub(super) async fn revocation_requested(&self) {
        self.until(|state| state.is_revocation_requested.then_some(())).await;
    }

    /// Takes in what a read of one of the guard's nodes has shown.
    pub(super) fn note_data(&self, data: &[u8]) {
        if data == REVOKE_MESSAGE.as_bytes() {
            self.change(|state| state.is_revocation_requested = true);
        }
    }

    /// Marks the guard as lost. If it was lost already, the earlier reason stays and is returned.
    pub(super) fn lose(&self, reason: Lost) -> Lost {
        let (was_held, reason) =
            self.change(|state| (state.held.take().is_some(), *state.lost.get_or_insert(reason)));
        if was_held && !matches!(reason, Lost::Released | Lost::SessionEnded(SessionEnd::Closed)) {
            metrics::counter!("curator_guards_lost_total").increment(1);
        }
        reason
    }

    pub(super) fn end(&self) {
        let _unwatched = self.change(|state| {
            state.lost.get_or_insert(Lost::Released);
            (state.held, state.has_ended) = (None, true);
            state.unwatched.take()
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_waiters();
        result
    }

    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(found) = look(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// The background job. It runs on the client's own task until the guard ends or the client
    /// closes. So a loss is noticed, and the nodes are deleted, even if the holder's task is stuck.
    async fn supervise(self: Arc<Self>, zk: Curator, nodes: Vec<ZPath>) -> Result<()> {
        // The first poll may be on the holder's task. Yielding saves the watch if the guard is
        // released before the client's task gets to this job.
        tokio::task::yield_now().await;
        if self.state.lock().lost == Some(Lost::Released) {
            return Ok(());
        }
        tokio::select! {
            biased;
            () = self.until(|state| state.has_ended.then_some(())) => Ok(()),
            () = zk.closing() => {
                self.lose(Lost::SessionEnded(SessionEnd::Closed));
                Ok(())
            }
            result = Box::pin(self.delete_once_lost(&zk, &nodes)) => result,
        }
    }

    async fn delete_once_lost(&self, zk: &Curator, nodes: &[ZPath]) -> Result<()> {
        let watches = nodes.iter().map(|node| Box::pin(self.watch(zk, node)));
        let reason = tokio::select! {
            biased;
            loss = self.lease.lost() => loss.into(),
            (result, ..) = select_all(watches) => match (result, zk.session().end_reason()) {
                (_, Some(end)) => Lost::SessionEnded(end),
                (Ok(()), None) => Lost::NodeDeleted,
                (Err(error), None) => {
                    zk.report_background_error(error);
                    Lost::Unwatchable
                }
            },
        };
        let reason = self.lose(reason);
        if reason != Lost::Released {
            tracing::info!(node = %nodes[0], %reason, "a guard was lost");
        }
        // The session may live on, and must not block others for ever.
        time_to_stop(zk).await;
        try_join_all(nodes.iter().map(|node| delete_for_good(zk.clone(), node.clone())))
            .await
            .map(drop)
    }

    /// Returns once `node` is gone.
    async fn watch(&self, zk: &Curator, node: &ZPath) -> Result<()> {
        loop {
            let (Some(stat), changed) = zk.exists(node).watched().await? else { return Ok(()) };
            if stat.mzxid != stat.czxid
                && let Ok(found) = zk.get(node).await
            {
                self.note_data(&found.data);
            }
            if next_event(zk, changed).await == Some(EventKind::Deleted) {
                return Ok(());
            }
        }
    }
}
