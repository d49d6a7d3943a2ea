//! The callers' side of a writer: appending, waiting and closing.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use curator_framework::ConnectionState;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::queue::{Outcome, Queue};
use super::{Batch, Catalogue, Limits, Segment, task};
use crate::error::log::LogError;
use crate::ledger::cluster::Cluster;
use crate::replication::Refusals;
use crate::{Error, LedgerWriter, Result};

/// Appends to a log until it is closed or stops. Dropping it closes it in the background.
pub(crate) struct Writer<S: Segment>(Arc<Shared<S>>);

/// What the callers and the task tell each other.
pub(super) struct Shared<S: Segment> {
    pub(super) cluster: Arc<Cluster>,
    /// Names the log in errors.
    pub(super) path: String,
    pub(super) state: Mutex<State<S>>,
    /// Tells the task to look at the state.
    pub(super) work: Notify,
    /// Tells callers who wait to look at the state.
    pub(super) changed: Notify,
}

pub(super) struct State<S: Segment> {
    pub(super) queue: Queue<S::Batch, S::Receipt>,
    refusals: Refusals,
    /// The receipt of the last batch that was acknowledged.
    pub(super) last: Option<S::Receipt>,
    /// The appends before this number are in ledgers whose end is on record.
    pub(super) rolled_at: u64,
    /// The appends before this number have been asked to be.
    pub(super) roll_at: u64,
    /// Set once no further appends are taken. The earlier ones are still written, and the writer
    /// then ends with this.
    pub(super) ending: Option<Result<()>>,
    /// Why this writer no longer has the log, once it has heard.
    pub(super) deposed: Option<Error>,
    /// Since when somebody has been waiting without any progress.
    pub(super) waiting_since: Option<Instant>,
    /// How the task has ended.
    outcome: Option<Result<()>>,
}

/// Why an append has failed.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// It is not in the log. This is the error for its caller.
    Unwritten(Error),
    /// It was sent, and the writer then stopped for this cause. It may be in the log.
    InDoubt(Error),
}

impl<S: Segment> State<S> {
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

    fn note_waiting(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }
}

impl<S: Segment> Shared<S> {
    /// Ends all appends and waits. The first call counts.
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

    /// Whether ZooKeeper is out of reach just now. A client that is closed is not waited for.
    pub(super) fn lacks_zookeeper(&self) -> bool {
        let state = self.cluster.zk.connection_state();
        state.is_some_and(|state| !state.is_connected() || state == ConnectionState::ReadOnly)
    }

    fn stopped(&self, cause: &Error) -> Error {
        Error::LogWriterStopped { path: self.path.clone(), cause: Box::new(cause.clone()) }
    }

    /// Fails if no more appends are taken.
    fn check_open(&self, state: &State<S>) -> Result<()> {
        match (&state.outcome, &state.ending) {
            (Some(Err(cause)), _) | (_, Some(Err(cause))) => Err(self.stopped(cause)),
            (_, Some(Ok(()))) => Err(Error::LogWriterClosed { path: self.path.clone() }),
            _ => Ok(()),
        }
    }

    /// Takes no more appends. The first call counts.
    fn begin_to_end(&self, state: &mut State<S>, ending: Result<()>) {
        if state.ending.is_none() {
            state.ending = Some(ending);
            state.note_waiting();
            self.work.notify_one();
            self.changed.notify_waiters();
        }
    }

    /// Stops the writer if a caller goes on without having seen that an append was refused.
    fn check_refusals(&self, state: &mut State<S>) {
        if let Err(refusal) = state.refusals.check() {
            self.begin_to_end(state, Err(refusal));
        }
    }

    async fn wait_for<T>(&self, look: impl Fn(&State<S>) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits for something that only a running task can bring about, unless the writer fails.
    async fn wait_until(&self, holds: impl Fn(&State<S>) -> bool) -> Result<()> {
        let look = |state: &State<S>| match (&state.outcome, &state.ending) {
            (Some(outcome), _) => Some(outcome.clone()),
            (None, Some(Err(_))) => None,
            (None, _) => holds(state).then_some(Ok(())),
        };
        self.wait_for(look).await
    }

    fn close(&self) {
        let mut state = self.state.lock();
        self.check_refusals(&mut state);
        self.begin_to_end(&mut state, Ok(()));
    }
}

/// A writer's error is about its log. Whether a change to some znode was applied would be taken
/// for a statement about the caller's record.
fn without_doubt(error: &Error) -> Error {
    match error.reason() {
        Error::ZooKeeper(error) => Error::ZooKeeper(error.clone().settled()),
        other => other.clone(),
    }
}

impl<S: Segment> Writer<S> {
    /// Starts the task of a writer that has the log, with its first ledger if that has been begun.
    ///
    /// `deposed` runs beside the task, and ends when the writer no longer has the log. It is the
    /// place for any other background work, too.
    pub(crate) fn start<C: Catalogue<Segment = S>>(
        cluster: Arc<Cluster>,
        path: String,
        limits: Limits,
        catalogue: C,
        first: Option<(LedgerWriter, S)>,
        deposed: impl Future<Output = Error> + Send + 'static,
    ) -> Self {
        let state = Mutex::new(State {
            queue: Queue::new(limits),
            refusals: Refusals::default(),
            last: None,
            rolled_at: 0,
            roll_at: 0,
            ending: None,
            deposed: None,
            waiting_since: None,
            outcome: None,
        });
        let (work, changed) = (Notify::new(), Notify::new());
        let shared = Arc::new(Shared { cluster, path, state, work, changed });
        shared.cluster.runtime.spawn(task::run(shared.clone(), limits, catalogue, first, deposed));
        Self(shared)
    }

    /// Queues `item`, which is then written unless the writer stops. An error in its place is a
    /// refusal: the writer goes on only if the caller sees that before it appends again.
    pub(crate) fn append(&self, item: Result<<S::Batch as Batch>::Item>) -> Append<S> {
        let mut state = self.0.state.lock();
        self.0.check_refusals(&mut state);
        let item = match (self.0.check_open(&state), item) {
            (Ok(()), Ok(item)) => item,
            (Ok(()), Err(refusal)) => {
                state.refusals.note(&refusal);
                return Append(Progress::Refused(refusal, Some(self.0.clone())));
            }
            (Err(error), _) => return Append(Progress::Refused(error, None)),
        };
        let (cost, could_send) = (S::Batch::cost(&item), state.queue.can_send());
        let waiting = (!state.queue.has_room()).then(|| (self.0.clone(), state.queue.next(), cost));
        let (outcome, index) = state.queue.push(item, cost);
        state.note_waiting();
        let is_news = !could_send && state.queue.can_send();
        drop(state);
        if is_news {
            self.0.work.notify_one();
        }
        Append(Progress::Accepted { outcome, index, waiting })
    }

    /// Waits until an append would not have to wait for room.
    pub(crate) async fn ready(&self) -> Result<()> {
        let look = |state: &State<S>| match self.0.check_open(state) {
            Ok(()) => state.queue.has_room().then_some(Ok(())),
            refusal => Some(refusal),
        };
        self.0.wait_for(look).await
    }

    /// Waits until every append so far is acknowledged.
    pub(crate) async fn flush(&self) -> Result<()> {
        let end = {
            let mut state = self.0.state.lock();
            self.0.check_refusals(&mut state);
            state.queue.next()
        };
        self.0.wait_until(|state| state.queue.acknowledged() >= end).await
    }

    /// Ends the current ledger after the appends so far, unless it has none. The future waits until
    /// its end is on record.
    pub(crate) fn roll(&self) -> impl Future<Output = Result<()>> + Send {
        let mut state = self.0.state.lock();
        self.0.check_refusals(&mut state);
        state.queue.seal();
        let end = state.queue.next();
        state.roll_at = end;
        if state.is_awaited() {
            state.note_waiting();
        }
        self.0.work.notify_one();
        self.0.wait_until(move |state| state.rolled_at >= end)
    }

    /// Writes what is pending, and ends the writer. Once everything is acknowledged, it waits only
    /// briefly for a ZooKeeper that is out of reach. The task goes on after that.
    pub(crate) async fn close(&self) -> Result<()> {
        self.0.close();
        self.0.wait_until(State::is_finished).await?;
        let started = Instant::now();
        loop {
            if let Some(outcome) = self.0.cluster.zk.brief_deadline().run(self.closed()).await {
                return outcome;
            }
            if self.0.lacks_zookeeper() {
                return Err(Error::Log(LogError::Timeout {
                    path: self.0.path.clone(),
                    waiting_for: "ZooKeeper, with all its records written",
                    after: Instant::now() - started,
                }));
            }
        }
    }

    /// Waits until the writer has ended, without ending it.
    pub(crate) async fn closed(&self) -> Result<()> {
        self.0.wait_for(|state| state.outcome.clone()).await
    }

    /// The receipt of the last batch that was acknowledged.
    pub(crate) fn last_receipt(&self) -> Option<S::Receipt> {
        self.0.state.lock().last.clone()
    }
}

impl<S: Segment> Drop for Writer<S> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// An append that is under way. It resolves to the receipt of its batch, and its index in there.
pub(crate) struct Append<S: Segment>(Progress<S>);

enum Progress<S: Segment> {
    /// With the writer, until that has been told that the caller has seen the error.
    Refused(Error, Option<Arc<Shared<S>>>),
    Accepted {
        outcome: Outcome<S::Receipt>,
        index: usize,
        /// The writer, and the append's number and size, if it found no room.
        waiting: Option<(Arc<Shared<S>>, u64, usize)>,
    },
}

impl<S: Segment> Append<S> {
    /// Whether the writer has queued it.
    pub(crate) fn is_accepted(&self) -> bool {
        matches!(self.0, Progress::Accepted { .. })
    }
}

impl<S: Segment> Future for Append<S> {
    type Output = Result<(S::Receipt, usize), Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match &mut self.0 {
            Progress::Refused(error, writer) => {
                if let Some(writer) = writer.take() {
                    writer.state.lock().refusals.seen();
                }
                Err(Failure::Unwritten(error.clone()))
            }
            Progress::Accepted { outcome, index, waiting } => {
                let outcome = ready!(outcome.poll_unpin(cx));
                *waiting = None;
                let outcome = outcome.unwrap_or(Err(Failure::InDoubt(Error::Shutdown)));
                outcome.map(|receipt| (receipt, *index))
            }
        })
    }
}

impl<S: Segment> Drop for Append<S> {
    fn drop(&mut self) {
        if let Progress::Accepted { waiting: Some((writer, number, cost)), .. } = &self.0 {
            let (mut state, limit) =
                (writer.state.lock(), writer.cluster.settings.max_backlog_bytes);
            if state.queue.abandon(*number, *cost) > limit {
                writer.begin_to_end(&mut state, Err(Error::Backlog { limit }));
            }
        }
    }
}
