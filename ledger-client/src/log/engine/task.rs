//! The task behind a writer. It ends when the writer has been closed or has stopped.

use std::collections::VecDeque;
use std::future::pending;
use std::iter::Peekable;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use curator_framework::Outage;
use futures::future::{OptionFuture, join};
use tokio::time::{Instant, sleep};

use super::writer::Shared;
use super::{Catalogue, Limits, Segment};
use crate::error::log::LogError;
use crate::ledger::acknowledged::Tally;
use crate::{Append, EntryId, Error, LedgerMetadata, LedgerWriter, Result};

pub(super) fn run<C: Catalogue>(
    shared: Arc<Shared<C::Segment>>,
    limits: Limits,
    mut catalogue: C,
    first: Option<(LedgerWriter, C::Segment)>,
    deposed: impl Future<Output = Error> + Send,
) -> impl Future<Output = ()> + Send {
    let outage = shared.cluster.zk.outage();
    let mut task = Task { shared: shared.clone(), limits, outage, failing_since: None };
    async move {
        let write = async {
            match task.write(&mut catalogue, first).await {
                Ok(()) => Ok(()),
                Err(error) => Err(catalogue.explain(error).await),
            }
        };
        let listen = async {
            let cause = deposed.await;
            shared.state.lock().deposed = Some(cause);
            shared.work.notify_one();
            pending().await
        };
        let patience = shared.cluster.settings.operation_timeout.saturating_add(limits.retry_for);
        let mut outcome = tokio::select! {
            biased;
            outcome = write => outcome,
            never = listen => never,
            error = stall(&shared, patience) => Err(error),
        };
        if outcome.is_ok() {
            catalogue.close().await;
            outcome = shared.state.lock().ending.clone().unwrap_or(Ok(()));
        }
        if let Err(error) = &outcome {
            tracing::warn!(path = shared.path, %error, "the log's writer has stopped");
        }
        shared.end(outcome);
    }
}

/// Ends once somebody has waited for `patience` without any progress, whatever the task is doing.
async fn stall<S: Segment>(shared: &Shared<S>, patience: Duration) -> Error {
    loop {
        let since = shared.state.lock().waiting_since;
        let after = since.map_or(Duration::ZERO, |since| Instant::now() - since);
        if after >= patience {
            let waiting_for = match shared.lacks_zookeeper() {
                true => "ZooKeeper, which cannot be reached",
                false => "a ledger that works",
            };
            let timeout =
                Error::Log(LogError::Timeout { path: shared.path.clone(), waiting_for, after });
            return shared.state.lock().deposed.clone().unwrap_or(timeout);
        }
        sleep(patience - after).await;
    }
}

struct Task<S: Segment> {
    shared: Arc<Shared<S>>,
    limits: Limits,
    outage: Outage,
    /// The first failure that somebody has waited through since the last progress.
    failing_since: Option<Instant>,
}

/// The ledger that is being written.
struct Current<S: Segment> {
    ledger: Held,
    segment: S,
    /// What is left of the batch that is being sent.
    unsent: Option<(Peekable<S::Entries>, S::Receipt)>,
    /// What has been sent and not acknowledged, in order. It never starts with the end of a batch.
    in_flight: VecDeque<Step<S::Receipt>>,
    /// The entries that have been sent, and their length.
    sent: u64,
    bytes: u64,
    acknowledged: u64,
    /// Tells this client's readers how many entries are acknowledged.
    tally: Tally,
}

/// A ledger's writer that does not outlive the task. It would otherwise go on trying to write
/// entries whose callers have been told that their appends are over.
struct Held(LedgerWriter);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.abort();
    }
}

enum Step<R> {
    Entry(Append),
    EndOfBatch(R),
}

impl<S: Segment> Current<S> {
    fn send(&mut self, entry: Bytes) {
        (self.sent, self.bytes) = (self.sent + 1, self.bytes + entry.len() as u64);
        self.in_flight.push_back(Step::Entry(self.ledger.0.append(entry)));
    }

    /// Sends the next entry of the batch in hand, if it has one. The end of the batch is noted
    /// together with its last entry: if the ledger keeps that, the batch must not be sent again.
    fn send_next(&mut self) {
        let Some((mut entries, receipt)) = self.unsent.take() else { return };
        if let Some(entry) = entries.next() {
            self.send(entry);
        }
        match entries.peek() {
            Some(_) => self.unsent = Some((entries, receipt)),
            None => self.in_flight.push_back(Step::EndOfBatch(receipt)),
        }
    }
}

impl<S: Segment> Task<S> {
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
                let mut state = self.shared.state.lock();
                state.deposed.clone().map_or(Ok(()), Err)?;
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
                    self.endure(error).await?;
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

    /// Writes one ledger, up to its close.
    async fn fill<C: Catalogue<Segment = S>>(
        &mut self,
        catalogue: &mut C,
        ledger: LedgerWriter,
        segment: S,
    ) -> Result<()> {
        let mut current = Current {
            tally: self.shared.cluster.acknowledged.start(ledger.id()),
            ledger: Held(ledger),
            segment,
            unsent: None,
            in_flight: VecDeque::new(),
            sent: 0,
            bytes: 0,
            acknowledged: 0,
        };
        let failure = self.feed(&mut current).await.err();
        let goes_on = {
            let state = self.shared.state.lock();
            !state.is_finished() && state.deposed.is_none()
        };
        let settle = async {
            loop {
                match self.settle(&mut current).await {
                    Ok(closed) => return Ok::<_, Error>(closed),
                    Err(error) => self.endure(error).await?,
                }
            }
        };
        // After a failure the preparation could hold up the error, and nobody counts round trips.
        let prepare = (goes_on && failure.is_none()).then(|| catalogue.prepare());
        let closed = join(settle, OptionFuture::from(prepare)).await.0?;
        current.tally.finish();
        catalogue.ended(current.segment, &closed);
        match failure {
            Some(error) => self.endure(error).await,
            None => Ok(()),
        }
    }

    /// Appends to a ledger until it fails, or should end and has acknowledged everything.
    async fn feed(&mut self, current: &mut Current<S>) -> Result<()> {
        let Limits { roll_bytes, roll_age, .. } = self.limits;
        // An empty ledger does not age, or an idle log would grow for ever.
        let (mut aged, mut is_old) = (pin!(OptionFuture::from(None)), false);
        loop {
            // A roll needs ZooKeeper and an append does not, so a roll that can wait does.
            let is_full = current.bytes >= roll_bytes || is_old;
            let is_postponed = is_full && self.shared.lacks_zookeeper();
            let should_end = match current.unsent {
                Some(_) => false,
                None => self.take_batch(current, is_full && !is_postponed),
            };
            if current.unsent.is_some() && current.sent == 0 {
                aged.set(Some(sleep(roll_age)).into());
            }
            if current.unsent.is_none() && current.in_flight.is_empty() {
                match current.segment.filler() {
                    Some(entry) => current.send(entry),
                    None if should_end => return Ok(()),
                    None => {}
                }
            }
            let oldest = current.in_flight.front_mut().and_then(|step| match step {
                Step::Entry(append) => Some(append),
                Step::EndOfBatch(_) => None,
            });
            tokio::select! {
                biased;
                Some(appended) = OptionFuture::from(oldest) => {
                    appended?;
                    self.acknowledge_entry(current);
                }
                Some(()) = &mut aged, if !is_old => is_old = true,
                ready = current.ledger.0.ready(), if current.unsent.is_some() => {
                    ready?;
                    current.send_next();
                    self.acknowledge_batches(current);
                }
                _ = self.outage.pause(), if is_postponed => {}
                () = self.shared.work.notified() => {}
            }
        }
    }

    /// Starts to send the next batch, if one is due. Returns whether the ledger should end instead.
    fn take_batch(&self, current: &mut Current<S>, is_full: bool) -> bool {
        let mut state = self.shared.state.lock();
        let is_asked = state.rolled_at < state.roll_at && state.roll_at <= state.queue.sent_end();
        if is_full || is_asked || state.deposed.is_some() || state.is_finished() {
            return true;
        }
        let Some(batch) = state.queue.peek() else { return false };
        if !current.segment.takes(&batch) {
            return true;
        }
        state.queue.send();
        drop(state);
        let (entries, receipt) = current.segment.encode(&batch, EntryId(current.sent));
        current.unsent = Some((entries.peekable(), receipt));
        false
    }

    fn acknowledge_entry(&mut self, current: &mut Current<S>) {
        current.in_flight.pop_front();
        current.acknowledged += 1;
        current.tally.set(current.acknowledged);
        self.failing_since = None;
        self.outage.reset();
        self.shared.state.lock().note_progress();
        self.acknowledge_batches(current);
    }

    /// Ends the appends of the batches whose entries have all been acknowledged.
    fn acknowledge_batches(&self, current: &mut Current<S>) {
        let is_end = |step: &mut Step<_>| matches!(step, Step::EndOfBatch(_));
        while let Some(Step::EndOfBatch(receipt)) = current.in_flight.pop_front_if(is_end) {
            let batch = {
                let mut state = self.shared.state.lock();
                state.last = Some(receipt.clone());
                let batch = state.queue.acknowledge();
                state.note_progress();
                batch
            };
            current.segment.stored(&batch.content, &receipt);
            // The callers may have dropped their futures.
            let _ = batch.done.send(Ok(receipt));
            self.shared.changed.notify_waiters();
        }
    }

    /// Closes the ledger, or learns where another client has closed it. That end decides the fate
    /// of each entry whose append failed: it is in the log, or can be sent again with no duplicate.
    async fn settle(&mut self, current: &mut Current<S>) -> Result<Arc<LedgerMetadata>> {
        let (id, cluster) = (current.ledger.0.id(), &self.shared.cluster);
        let closed = match current.ledger.0.close().await {
            Ok(closed) => closed,
            Err(_) => {
                let found = cluster.store.load_to_change(id).await?;
                super::ledgers::recovered(cluster, found).await?.metadata()
            }
        };
        let entries = closed.last_entry().map_or(0, |last| last.0 + 1);
        if !(current.acknowledged..=current.sent).contains(&entries) {
            let reason = format!(
                "it was closed with {entries} entries, but {} were acknowledged and {} sent",
                current.acknowledged, current.sent
            );
            return Err(Error::BadMetadata { path: format!("ledger {id}"), reason });
        }
        while current.acknowledged < entries {
            self.acknowledge_entry(current);
        }
        self.shared.state.lock().queue.rewind();
        Ok(closed)
    }

    /// Notes that the end of every ledger so far is on record.
    fn note_rolled(&mut self) {
        let mut state = self.shared.state.lock();
        state.rolled_at = state.queue.acknowledged();
        // For appends that wait, a new ledger is no progress: it may fail as the last one did.
        if state.queue.is_empty() {
            state.note_progress();
            self.failing_since = None;
        }
        self.shared.changed.notify_waiters();
    }

    async fn wait_for_work(&self) {
        let has_work = || {
            let state = self.shared.state.lock();
            state.is_awaited() || state.deposed.is_some()
        };
        while !has_work() {
            self.shared.work.notified().await;
        }
    }

    /// Returns when it is time to try again, or with the error if the writer has to stop.
    async fn endure(&mut self, error: Error) -> Result<()> {
        if !may_pass(&error) {
            return Err(error);
        }
        let is_awaited = {
            let state = self.shared.state.lock();
            state.deposed.clone().map_or(Ok(()), Err)?;
            state.is_awaited()
        };
        tracing::warn!(path = self.shared.path, %error, "the log needs a new ledger");
        let now = Instant::now();
        match self.failing_since {
            None if is_awaited => self.failing_since = Some(now),
            Some(since) if now - since >= self.limits.retry_for => return Err(error),
            _ => self.outage.pause().await?,
        }
        Ok(())
    }
}

impl<S: Segment> Drop for Task<S> {
    /// Nobody must be left waiting if the runtime drops the task.
    fn drop(&mut self) {
        self.shared.end(Err(Error::Shutdown));
    }
}

/// Whether time or another ledger may cure a failure. A fence alone is no takeover: autorecovery
/// also fences ledgers that have lost a bookie. The catalogue tells the two apart.
fn may_pass(error: &Error) -> bool {
    match error.reason() {
        _ if error.is_lost() => false,
        Error::Fenced { .. }
        | Error::NotEnoughBookies(_)
        | Error::TooFewAnswers { .. }
        | Error::Unreadable { .. } => true,
        other => other.is_transient(),
    }
}
