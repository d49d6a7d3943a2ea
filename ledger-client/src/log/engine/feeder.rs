//! Writes queued batches to one ledger, and closes that ledger.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::OptionFuture;
use tokio::time::sleep;

use super::ledgers::recovered;
use super::retry::Retry;
use super::state::WriterCore;
use super::{Limits, Segment};
use crate::ledger::acknowledged::Tally;
use crate::{Append, EntryId, Error, LedgerMetadata, LedgerWriter, Result};

/// The writer's work on its current ledger.
pub(super) struct Feeder<'a, S: Segment> {
    core: &'a WriterCore<S>,
    ledger: AbortOnDrop,
    segment: S,
    /// The entries of the current batch that have not been sent yet, and the batch's receipt.
    unsent: Option<(Peekable<S::Entries>, S::Receipt)>,
    /// The unacknowledged entries in order, with a marker after each batch. A marker that reaches
    /// the front is removed at once, and its batch is acknowledged.
    in_flight: VecDeque<Step<S::Receipt>>,
    /// How many entries have been sent, and their total length.
    sent: u64,
    bytes: u64,
    acknowledged: u64,
    /// Tells this client's readers how many entries are acknowledged.
    tally: Tally,
}

/// Aborts the ledger's writer when it is dropped. Otherwise that writer would go on retrying
/// entries after their callers have been told that the appends failed.
struct AbortOnDrop(LedgerWriter);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

enum Step<R> {
    Entry(Append),
    EndOfBatch(R),
}

impl<'a, S: Segment> Feeder<'a, S> {
    pub(super) fn new(core: &'a WriterCore<S>, ledger: LedgerWriter, segment: S) -> Self {
        Self {
            core,
            tally: core.cluster.acknowledged.start(ledger.id()),
            ledger: AbortOnDrop(ledger),
            segment,
            unsent: None,
            in_flight: VecDeque::new(),
            sent: 0,
            bytes: 0,
            acknowledged: 0,
        }
    }

    /// Sends batches to the ledger. Returns `Ok` when the ledger should be closed and all its
    /// entries are acknowledged, or the error if the ledger fails.
    pub(super) async fn feed(&mut self, retry: &mut Retry) -> Result<()> {
        let Limits { roll_bytes, roll_age, .. } = self.core.limits;
        // The age counts from the first batch. Otherwise an idle log would pile up empty ledgers.
        let (mut aged, mut is_old) = (pin!(OptionFuture::from(None)), false);
        loop {
            // A roll needs ZooKeeper, and an append does not. So while ZooKeeper is out of reach, a
            // full ledger keeps taking appends.
            let is_full = self.bytes >= roll_bytes || is_old;
            let is_postponed = is_full && self.core.lacks_zookeeper();
            let should_end = match self.unsent {
                Some(_) => false,
                None => self.take_batch(is_full && !is_postponed),
            };
            if self.unsent.is_some() && self.sent == 0 {
                aged.set(Some(sleep(roll_age)).into());
            }
            if self.unsent.is_none() && self.in_flight.is_empty() {
                match self.segment.filler() {
                    Some(entry) => self.send(entry),
                    None if should_end => return Ok(()),
                    None => {}
                }
            }
            let oldest = self.in_flight.front_mut().and_then(|step| match step {
                Step::Entry(append) => Some(append),
                Step::EndOfBatch(_) => None,
            });
            tokio::select! {
                biased;
                Some(appended) = OptionFuture::from(oldest) => {
                    appended?;
                    self.acknowledge_entry(retry);
                }
                Some(()) = &mut aged, if !is_old => is_old = true,
                ready = self.ledger.0.ready(), if self.unsent.is_some() => {
                    ready?;
                    self.send_next();
                    self.acknowledge_batches();
                }
                _ = retry.pause(), if is_postponed => {}
                () = self.core.work.notified() => {}
            }
        }
    }

    /// Takes the next batch from the queue and encodes it, if one is due. Returns true if the
    /// ledger should be closed instead.
    fn take_batch(&mut self, is_full: bool) -> bool {
        let mut state = self.core.state.lock();
        let is_asked = state.rolled_at < state.roll_at && state.roll_at <= state.queue.sent_end();
        if is_full || is_asked || state.ownership_lost.is_some() || state.is_finished() {
            return true;
        }
        let Some(batch) = state.queue.peek() else { return false };
        if !self.segment.takes(&batch) {
            return true;
        }
        state.queue.send();
        drop(state);
        let (entries, receipt) = self.segment.encode(&batch, EntryId(self.sent));
        self.unsent = Some((entries.peekable(), receipt));
        false
    }

    fn acknowledge_entry(&mut self, retry: &mut Retry) {
        self.in_flight.pop_front();
        self.acknowledged += 1;
        self.tally.set(self.acknowledged);
        retry.reset();
        self.core.state.lock().note_progress();
        self.acknowledge_batches();
    }

    /// Completes the appends of each batch whose entries are all acknowledged.
    fn acknowledge_batches(&mut self) {
        let is_end = |step: &mut Step<_>| matches!(step, Step::EndOfBatch(_));
        while let Some(Step::EndOfBatch(receipt)) = self.in_flight.pop_front_if(is_end) {
            let batch = {
                let mut state = self.core.state.lock();
                state.last = Some(receipt.clone());
                let batch = state.queue.acknowledge();
                state.note_progress();
                batch
            };
            self.segment.stored(&batch.content, &receipt);
            // The callers may have dropped their futures.
            let _ = batch.done.send(Ok(receipt));
            self.core.changed.notify_waiters();
        }
    }

    /// Closes the ledger, or recovers it if the close fails. The ledger's final length then decides
    /// about each entry in flight. An entry within it is acknowledged. An entry beyond it is not in
    /// the log, so its batch can go to the next ledger without making a duplicate.
    pub(super) async fn close(&mut self, retry: &mut Retry) -> Result<Arc<LedgerMetadata>> {
        let (id, cluster) = (self.ledger.0.id(), &self.core.cluster);
        let closed = match self.ledger.0.close().await {
            Ok(closed) => closed,
            Err(_) => {
                let found = cluster.store.load_to_change(id).await?;
                recovered(cluster, found).await?.metadata()
            }
        };
        let entries = closed.last_entry().map_or(0, |last| last.0 + 1);
        if !(self.acknowledged..=self.sent).contains(&entries) {
            let reason = format!(
                "it was closed with {entries} entries, but {} were acknowledged and {} sent",
                self.acknowledged, self.sent
            );
            return Err(Error::BadMetadata { path: format!("ledger {id}"), reason });
        }
        while self.acknowledged < entries {
            self.acknowledge_entry(retry);
        }
        self.core.state.lock().queue.rewind();
        Ok(closed)
    }

    /// Gives the segment back, once the ledger is closed.
    pub(super) fn finish(self) -> S {
        self.tally.finish();
        self.segment
    }

    fn send(&mut self, entry: Bytes) {
        (self.sent, self.bytes) = (self.sent + 1, self.bytes + entry.len() as u64);
        self.in_flight.push_back(Step::Entry(self.ledger.0.append(entry)));
    }

    /// Sends the next entry of the current batch, if there is one.
    ///
    /// The marker for the end of the batch is queued in the same step as its last entry. If the
    /// ledger failed between the two and kept that entry, the batch would be written twice.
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
