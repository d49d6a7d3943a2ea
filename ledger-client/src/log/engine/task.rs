//! The task behind a writer. It goes from one ledger to the next, until the writer is closed or
//! stops.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join};
use tokio::time::{Instant, sleep};

use super::feeder::Feeder;
use super::retry::Retry;
use super::state::WriterCore;
use super::{Catalogue, Segment};
use crate::error::log::LogError;
use crate::{Error, LedgerWriter, Result};

/// The future of the task. Besides writing, it watches for the loss of the log and for a stall.
pub(super) fn run<C: Catalogue>(
    core: Arc<WriterCore<C::Segment>>,
    mut catalogue: C,
    first: Option<(LedgerWriter, C::Segment)>,
    ownership_lost: impl Future<Output = Error> + Send,
) -> impl Future<Output = ()> + Send {
    let mut task = Task { core: core.clone(), retry: Retry::new(core.cluster.zk.outage()) };
    async move {
        let write = async {
            match task.write(&mut catalogue, first).await {
                Ok(()) => Ok(()),
                Err(error) => Err(catalogue.explain_failure(error).await),
            }
        };
        let listen = async {
            let cause = ownership_lost.await;
            core.state.lock().ownership_lost = Some(cause);
            core.work.notify_one();
            pending().await
        };
        let patience =
            core.cluster.settings.operation_timeout.saturating_add(core.limits.retry_for);
        let mut outcome = tokio::select! {
            biased;
            outcome = write => outcome,
            never = listen => never,
            error = detect_stall(&core, patience) => Err(error),
        };
        if outcome.is_ok() {
            catalogue.close().await;
            outcome = core.state.lock().ending.clone().unwrap_or(Ok(()));
        }
        if let Err(error) = &outcome {
            tracing::warn!(path = core.path, %error, "the log's writer has stopped");
        }
        core.end(outcome);
    }
}

/// Returns an error once a caller has waited for `patience` without any progress. This bounds the
/// wait wherever the task hangs.
async fn detect_stall<S: Segment>(core: &WriterCore<S>, patience: Duration) -> Error {
    loop {
        let since = core.state.lock().waiting_since;
        let after = since.map_or(Duration::ZERO, |since| Instant::now() - since);
        if after >= patience {
            let waiting_for = match core.lacks_zookeeper() {
                true => "ZooKeeper, which cannot be reached",
                false => "a ledger that works",
            };
            let timeout =
                Error::Log(LogError::Timeout { path: core.path.clone(), waiting_for, after });
            return core.state.lock().ownership_lost.clone().unwrap_or(timeout);
        }
        sleep(patience - after).await;
    }
}

struct Task<S: Segment> {
    core: Arc<WriterCore<S>>,
    retry: Retry,
}

impl<S: Segment> Task<S> {
    /// Writes one ledger after another, until the writer is closed and everything is written.
    async fn write<C: Catalogue<Segment = S>>(
        &mut self,
        catalogue: &mut C,
        mut next: Option<(LedgerWriter, S)>,
    ) -> Result<()> {
        loop {
            if let Some((ledger, segment)) = next.take() {
                self.fill(catalogue, ledger, segment).await?;
            }
            let (is_finished, batch) = {
                let mut state = self.core.state.lock();
                state.ownership_lost.clone().map_or(Ok(()), Err)?;
                (state.is_finished(), state.queue.peek())
            };
            let attempt = match !is_finished && (C::BEGINS_AHEAD || batch.is_some()) {
                true => catalogue.begin(batch.as_deref()).await.map(Some),
                false => catalogue.complete().await.map(|()| None),
            };
            drop(batch);
            match attempt {
                Ok(begun) => next = begun,
                Err(error) => {
                    self.retry.wait(&self.core, error).await?;
                    continue;
                }
            }
            self.note_rolled();
            match &next {
                Some(_) => metrics::counter!("ledger_log_rolls_total").increment(1),
                None if is_finished => return Ok(()),
                None => self.wait_for_work().await,
            }
        }
    }

    /// Writes one ledger and closes it. After a failure it also waits until a retry is due.
    async fn fill<C: Catalogue<Segment = S>>(
        &mut self,
        catalogue: &mut C,
        ledger: LedgerWriter,
        segment: S,
    ) -> Result<()> {
        let mut feeder = Feeder::new(&self.core, ledger, segment);
        let failure = feeder.feed(&mut self.retry).await.err();
        let goes_on = {
            let state = self.core.state.lock();
            !state.is_finished() && state.ownership_lost.is_none()
        };
        let close = async {
            loop {
                match feeder.close(&mut self.retry).await {
                    Ok(closed) => return Ok::<_, Error>(closed),
                    Err(error) => self.retry.wait(&self.core, error).await?,
                }
            }
        };
        // Preparing the next ledger during the close saves a round trip. After a failure that is
        // skipped, because a preparation that hangs would delay the error.
        let prepare = (goes_on && failure.is_none()).then(|| catalogue.prepare());
        let closed = join(close, OptionFuture::from(prepare)).await.0?;
        catalogue.ended(feeder.finish(), &closed);
        match failure {
            Some(error) => self.retry.wait(&self.core, error).await,
            None => Ok(()),
        }
    }

    /// Records that the end of every closed ledger is stored in ZooKeeper, and wakes the callers of
    /// `roll`.
    fn note_rolled(&mut self) {
        let mut state = self.core.state.lock();
        state.rolled_at = state.queue.acknowledged();
        // While appends are waiting, a new ledger does not count as progress. Otherwise ledgers
        // that keep failing would keep the writer retrying for ever.
        if state.queue.is_empty() {
            state.note_progress();
            self.retry.reset_time_limit();
        }
        self.core.changed.notify_waiters();
    }

    async fn wait_for_work(&self) {
        let has_work = || {
            let state = self.core.state.lock();
            state.is_awaited() || state.ownership_lost.is_some()
        };
        while !has_work() {
            self.core.work.notified().await;
        }
    }
}

impl<S: Segment> Drop for Task<S> {
    /// Fails the pending calls if the runtime drops the task, so that none waits for ever.
    fn drop(&mut self) {
        self.core.end(Err(Error::Shutdown));
    }
}
