//! The callers' side of a writer: appending, waiting and closing.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use tokio::time::Instant;

use super::queue::{Failure, Outcome};
use super::state::{WriterCore, WriterState};
use super::{Batch, Catalogue, Limits, Segment, task};
use crate::error::log::LogError;
use crate::ledger::cluster::Cluster;
use crate::{Error, LedgerWriter, Result};

/// Appends to a log until it is closed or stops. Dropping it closes it in the background.
///
/// # How it works
///
/// An append only puts its item into a queue, under a mutex, and returns a future. One task per
/// writer takes batches from that queue and writes them to the current ledger (`feeder.rs`). When
/// the ledger is full, too old, or has failed, the task closes it and has the [`Catalogue`] list a
/// new one (`task.rs`). `retry.rs` decides how long to keep trying after a failure.
///
/// # States
///
/// - *Open*: appends are accepted.
/// - *Ending* (`ending` is set): new appends are refused, and the earlier ones are still written. A
///   close leads here, and so does too large a backlog. So does going on after an append was
///   refused, for example as too large, without having awaited its error.
/// - *Ended* (`outcome` is set): every append has its result, and the task is gone. The writer
///   comes here straight from *open* if it loses the log, meets a failure that retrying cannot
///   cure, or makes no progress in time.
///
/// # Invariants
///
/// - Appends are written in the order of the calls, and none is skipped. If one cannot be written,
///   the writer stops and writes no later one.
/// - A batch lies within one ledger, and is acknowledged once all its entries are.
/// - A ledger is closed before the next one gets an entry.
/// - No batch is written twice. After a ledger fails, its final length decides about each batch in
///   flight: a batch that it holds completely is acknowledged, and any other is sent again to the
///   next ledger. So a ledger can end with the first entries of a batch, which readers must ignore.
/// - When the writer stops, appends that were sent fail as [`Failure::InDoubt`], and all others as
///   [`Failure::Unwritten`].
pub(crate) struct Writer<S: Segment>(Arc<WriterCore<S>>);

impl<S: Segment> Writer<S> {
    /// Starts a writer that already owns the log. `first` is its first ledger, if that has been
    /// begun.
    ///
    /// `ownership_lost` must finish when the writer no longer owns the log. The task polls it all
    /// the time, so it can also do background work such as retention.
    pub(crate) fn start<C: Catalogue<Segment = S>>(
        cluster: Arc<Cluster>,
        path: String,
        limits: Limits,
        catalogue: C,
        first: Option<(LedgerWriter, S)>,
        ownership_lost: impl Future<Output = Error> + Send + 'static,
    ) -> Self {
        let core = Arc::new(WriterCore::new(cluster, path, limits));
        core.cluster.runtime.spawn(task::run(core.clone(), catalogue, first, ownership_lost));
        Self(core)
    }

    /// Queues `item`, which is then written unless the writer stops.
    ///
    /// If `item` is an error, the append is refused with that error. The writer then continues only
    /// if the caller polls the returned future before it appends again.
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
        let look = |state: &WriterState<S>| match self.0.check_open(state) {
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

    /// Asks for a roll after the appends so far. A ledger without appends is not rolled. The future
    /// waits until the ledger's end is stored in ZooKeeper.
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

    /// Writes the pending appends, and ends the writer. If they are all acknowledged but ZooKeeper
    /// is out of reach, this fails after a brief wait. The task then goes on closing in the
    /// background.
    pub(crate) async fn close(&self) -> Result<()> {
        self.0.close();
        self.0.wait_until(WriterState::is_finished).await?;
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

/// An append that is under way. It resolves to the receipt of its batch, and its index in that
/// batch.
pub(crate) struct Append<S: Segment>(Progress<S>);

enum Progress<S: Segment> {
    /// The append was not queued. The `Option` holds the writer until the first poll, which tells
    /// the writer that the caller has seen the error.
    Refused(Error, Option<Arc<WriterCore<S>>>),
    Accepted {
        outcome: Outcome<S::Receipt>,
        index: usize,
        /// Set if the queue was over its limit: the writer, and the append's number and size.
        /// Dropping the future then counts the append as abandoned.
        waiting: Option<(Arc<WriterCore<S>>, u64, usize)>,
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
                writer.stop_accepting(&mut state, Err(Error::Backlog { limit }));
            }
        }
    }
}
