//! The state that a writer's callers and its task share.

use std::sync::Arc;

use curator_framework::ConnectionState;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::queue::{Failure, Queue};
use super::{Limits, Segment};
use crate::ledger::cluster::Cluster;
use crate::replication::Refusals;
use crate::{Error, Result};

/// Everything that a [`Writer`](super::Writer), the futures of its appends and its task share.
pub(super) struct WriterCore<S: Segment> {
    pub(super) cluster: Arc<Cluster>,
    /// Names the log in errors.
    pub(super) path: String,
    pub(super) limits: Limits,
    pub(super) state: Mutex<WriterState<S>>,
    /// Wakes the task after a caller has changed the state.
    pub(super) work: Notify,
    /// Wakes waiting callers after the state has changed.
    pub(super) changed: Notify,
}

/// The part of a writer that changes. Appends are numbered from 0, in the order of their calls.
pub(super) struct WriterState<S: Segment> {
    pub(super) queue: Queue<S::Batch, S::Receipt>,
    /// The refused appends whose errors the caller has not seen yet.
    pub(super) refusals: Refusals,
    /// The receipt of the last batch that was acknowledged.
    pub(super) last: Option<S::Receipt>,
    /// All appends before this number are in closed ledgers whose end is stored in ZooKeeper.
    pub(super) rolled_at: u64,
    /// A caller has asked for a roll after the appends before this number. The roll is pending
    /// until `rolled_at` reaches it.
    pub(super) roll_at: u64,
    /// Set once the writer takes no more appends. It still writes the earlier ones, and then ends
    /// with this result.
    pub(super) ending: Option<Result<()>>,
    /// Set once the writer learns that it no longer owns the log, to the reason.
    pub(super) ownership_lost: Option<Error>,
    /// Since when a caller has been waiting without any progress.
    pub(super) waiting_since: Option<Instant>,
    /// Set once the writer has ended, to its final result.
    pub(super) outcome: Option<Result<()>>,
}

impl<S: Segment> WriterState<S> {
    /// Whether an append, a close or a roll is pending.
    pub(super) fn is_awaited(&self) -> bool {
        !self.queue.is_empty() || self.ending.is_some() || self.rolled_at < self.roll_at
    }

    /// Whether the writer takes no more appends and has written all others.
    pub(super) fn is_finished(&self) -> bool {
        self.ending.is_some() && self.queue.is_empty()
    }

    pub(super) fn note_progress(&mut self) {
        self.waiting_since = self.is_awaited().then(Instant::now);
    }

    pub(super) fn note_waiting(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }
}

impl<S: Segment> WriterCore<S> {
    pub(super) fn new(cluster: Arc<Cluster>, path: String, limits: Limits) -> Self {
        let state = Mutex::new(WriterState {
            queue: Queue::new(limits),
            refusals: Refusals::default(),
            last: None,
            rolled_at: 0,
            roll_at: 0,
            ending: None,
            ownership_lost: None,
            waiting_since: None,
            outcome: None,
        });
        let (work, changed) = (Notify::new(), Notify::new());
        Self { cluster, path, limits, state, work, changed }
    }

    /// Ends the writer: fails the pending appends if `outcome` is an error, and wakes all waiting
    /// callers. Later calls do nothing.
    pub(super) fn end(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        if state.outcome.is_none() {
            let outcome = outcome.map_err(|error| without_doubt(&error));
            if let Err(cause) = &outcome {
                let unwritten = Failure::Unwritten(self.stopped(cause));
                state.queue.fail(&Failure::InDoubt(cause.clone()), &unwritten);
            }
            state.outcome = Some(outcome);
            self.changed.notify_waiters();
        }
    }

    /// Whether ZooKeeper cannot take writes just now. This is false for a closed client, so that
    /// callers go on and get its error instead of waiting.
    pub(super) fn lacks_zookeeper(&self) -> bool {
        let state = self.cluster.zk.connection_state();
        state.is_some_and(|state| !state.is_connected() || state == ConnectionState::ReadOnly)
    }

    fn stopped(&self, cause: &Error) -> Error {
        Error::LogWriterStopped { path: self.path.clone(), cause: Box::new(cause.clone()) }
    }

    /// Fails if no more appends are taken.
    pub(super) fn check_open(&self, state: &WriterState<S>) -> Result<()> {
        match (&state.outcome, &state.ending) {
            (Some(Err(cause)), _) | (_, Some(Err(cause))) => Err(self.stopped(cause)),
            (_, Some(Ok(()))) => Err(Error::LogWriterClosed { path: self.path.clone() }),
            _ => Ok(()),
        }
    }

    /// Makes the writer refuse further appends, and end with `ending` once it has written the
    /// earlier ones. Later calls do nothing.
    pub(super) fn stop_accepting(&self, state: &mut WriterState<S>, ending: Result<()>) {
        if state.ending.is_none() {
            state.ending = Some(ending);
            state.note_waiting();
            self.work.notify_one();
            self.changed.notify_waiters();
        }
    }

    /// Stops the writer if an append was refused and its caller has not seen the error. Later
    /// appends may depend on the refused one, so they must not be written.
    pub(super) fn check_refusals(&self, state: &mut WriterState<S>) {
        if let Err(refusal) = state.refusals.check() {
            self.stop_accepting(state, Err(refusal));
        }
    }

    pub(super) async fn wait_for<T>(&self, look: impl Fn(&WriterState<S>) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until `holds` is true, or returns the writer's result if it ends first. If the writer
    /// is already ending with an error, this waits for that error.
    pub(super) async fn wait_until(&self, holds: impl Fn(&WriterState<S>) -> bool) -> Result<()> {
        let look = |state: &WriterState<S>| match (&state.outcome, &state.ending) {
            (Some(outcome), _) => Some(outcome.clone()),
            (None, Some(Err(_))) => None,
            (None, _) => holds(state).then_some(Ok(())),
        };
        self.wait_for(look).await
    }

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        self.check_refusals(&mut state);
        self.stop_accepting(&mut state, Ok(()));
    }
}

/// Removes "outcome unknown" from the error that stops a writer. That doubt is about a change to
/// the log's metadata, but a caller would read it as doubt about its own record.
fn without_doubt(error: &Error) -> Error {
    match error.reason() {
        Error::ZooKeeper(error) => Error::ZooKeeper(error.clone().settled()),
        other => other.clone(),
    }
}
