//! Whether a guard is still valid, and the background job that keeps watch over it.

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
    /// The quorum confirmed nothing in time: the link, the server or this process stood still.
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

/// Waits for about as long as an expiry leaves between the end of a lease and the successor's start.
pub(super) async fn time_to_stop(zk: &Curator) {
    let session = zk.session();
    Deadline::after(session.timeout().unwrap_or_default() / 2).run(session.ended()).await;
}

pub(super) struct Hold {
    lease: Lease,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The first reason, which is final.
    lost: Option<Lost>,
    is_revocation_requested: bool,
    /// Whether the guard has taken the deletion of its nodes upon itself.
    has_ended: bool,
    /// Counts the guard in the metrics until it is lost.
    held: Option<Held>,
}

impl Hold {
    /// `zk` is pinned to the session of `lease` and `nodes`.
    pub(super) fn start(zk: &Curator, nodes: Vec<ZPath>, lease: Lease, held: Held) -> Arc<Self> {
        let state = Mutex::new(State { held: Some(held), ..State::default() });
        let hold = Arc::new(Self { lease, state, changed: Notify::new() });
        drop(zk.in_background(|zk| hold.clone().keep(zk, nodes)));
        hold
    }

    pub(super) fn time_left(&self) -> Result<Duration, Lost> {
        let known = self.state.lock().lost;
        match known {
            Some(lost) => Err(lost),
            None => self.lease.time_left().map_err(|loss| self.lose(loss.into())),
        }
    }

    pub(super) async fn lost(&self) -> Lost {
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

    /// Returns the reason that counts, which may be an earlier one.
    pub(super) fn lose(&self, reason: Lost) -> Lost {
        let (was_held, reason) =
            self.change(|state| (state.held.take().is_some(), *state.lost.get_or_insert(reason)));
        if was_held && !matches!(reason, Lost::Released | Lost::SessionEnded(SessionEnd::Closed)) {
            metrics::counter!("curator_guards_lost_total").increment(1);
        }
        reason
    }

    pub(super) fn end(&self) {
        self.change(|state| {
            state.lost.get_or_insert(Lost::Released);
            (state.held, state.has_ended) = (None, true);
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

    /// Runs on the client's task until the guard is dropped or the client closes, so that neither
    /// noticing a loss nor making way for others depends on the holder.
    async fn keep(self: Arc<Self>, zk: Curator, nodes: Vec<ZPath>) -> Result<()> {
        // The first poll is on the caller's task. A guard that is released before the client's task
        // gets to it never pays for a watch.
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
            result = Box::pin(self.watch_and_make_way(&zk, &nodes)) => result,
        }
    }

    async fn watch_and_make_way(&self, zk: &Curator, nodes: &[ZPath]) -> Result<()> {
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
