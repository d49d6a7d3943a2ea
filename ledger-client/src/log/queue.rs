//! The records that a writer has accepted and that are not acknowledged yet. No I/O.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::Shared;
use tokio::sync::oneshot;

use super::format::{self, BatchBuilder};
use crate::{Error, Result};

/// A batch that is not full leaves only while fewer entries than this are unacknowledged. So an
/// idle writer sends at once, and a busy one gathers what arrives while it has to wait anyway.
const EAGER_ENTRIES: usize = 4;

/// How a batch ends, for all of its records.
type Outcome = Shared<oneshot::Receiver<Result<()>>>;

/// What an accepted record's caller holds: its position, and its batch's outcome to come.
pub(super) struct Receipt {
    pub(super) position: u64,
    pub(super) outcome: Outcome,
}

pub(super) enum Admission {
    Accepted(Receipt),
    /// With the key by which the record can be withdrawn.
    Waiting(u64, oneshot::Receiver<Result<Receipt>>),
}

/// An entry that holds its own positions, so that it can be sent to any ledger as it is.
pub(super) struct Batch<E = Bytes> {
    entry: E,
    end: u64,
    pub(super) time: u64,
    pub(super) done: oneshot::Sender<Result<()>>,
}

pub(super) struct Queue {
    batch_bytes: usize,
    max_bytes: usize,
    /// The position of the next record to be accepted.
    next: u64,
    /// The position after the last acknowledged record.
    acknowledged: u64,
    /// The size of all batches, which `max_bytes` and one record bound.
    bytes: usize,
    batches: VecDeque<Batch>,
    /// How many of the batches the current ledger has been given.
    sent: usize,
    filling: Option<(Batch<BatchBuilder>, Outcome)>,
    /// Records without room. Callers withdraw what they no longer wait for, so their own futures
    /// bound this.
    waiting: BTreeMap<u64, (Bytes, oneshot::Sender<Result<Receipt>>)>,
    next_key: u64,
}

impl Queue {
    pub(super) fn new(position: u64, batch_bytes: usize, max_bytes: usize) -> Self {
        Self {
            batch_bytes,
            max_bytes,
            next: position,
            acknowledged: position,
            bytes: 0,
            batches: VecDeque::new(),
            sent: 0,
            filling: None,
            waiting: BTreeMap::new(),
            next_key: 0,
        }
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The position after the last record that has been sent.
    pub(super) fn sent_end(&self) -> u64 {
        self.sent.checked_sub(1).map_or(self.acknowledged, |last| self.batches[last].end)
    }

    /// Records wait only while there is no room, so none does then.
    pub(super) fn is_empty(&self) -> bool {
        self.acknowledged == self.next
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < self.max_bytes
    }

    /// The key of the next record that will have to wait.
    pub(super) fn next_key(&self) -> u64 {
        self.next_key
    }

    pub(super) fn has_waiting_before(&self, key: u64) -> bool {
        self.waiting.range(..key).next().is_some()
    }

    /// Whether [`send`](Self::send) has an entry.
    pub(super) fn can_send(&self) -> bool {
        self.sent < self.batches.len() || (self.filling.is_some() && self.sent < EAGER_ENTRIES)
    }

    pub(super) fn push(&mut self, record: Bytes) -> Admission {
        if self.has_room() {
            return Admission::Accepted(self.accept(&record));
        }
        let (key, (ticket, receipt)) = (self.next_key, oneshot::channel());
        self.next_key += 1;
        self.waiting.insert(key, (record, ticket));
        Admission::Waiting(key, receipt)
    }

    pub(super) fn withdraw(&mut self, key: u64) {
        self.waiting.remove(&key);
    }

    fn accept(&mut self, record: &[u8]) -> Receipt {
        let (position, cost) = (self.next, BatchBuilder::cost(record));
        if self.filling.as_ref().is_some_and(|(b, _)| b.entry.len() + cost > self.batch_bytes) {
            self.end_batch();
        }
        let (batch, outcome) = self.filling.get_or_insert_with(|| {
            let (time, (done, outcome)) = (format::now(), oneshot::channel());
            let entry = BatchBuilder::new(position, time, record.len());
            self.bytes += entry.len();
            (Batch { entry, end: position, time, done }, outcome.shared())
        });
        batch.entry.push(record);
        batch.end += 1;
        self.next += 1;
        self.bytes += cost;
        let receipt = Receipt { position, outcome: outcome.clone() };
        if batch.entry.len() >= self.batch_bytes {
            self.end_batch();
        }
        receipt
    }

    /// Makes the next record begin a new entry.
    pub(super) fn end_batch(&mut self) {
        if let Some((Batch { entry, end, time, done }, _)) = self.filling.take() {
            self.batches.push_back(Batch { entry: entry.finish(), end, time, done });
        }
    }

    /// The next entry to append to the ledger.
    pub(super) fn send(&mut self) -> Option<Bytes> {
        if !self.can_send() {
            return None;
        }
        if self.sent == self.batches.len() {
            self.end_batch();
        }
        self.sent += 1;
        Some(self.batches[self.sent - 1].entry.clone())
    }

    /// Takes out the oldest batch that was sent, now that it is certain to be in the log.
    pub(super) fn acknowledge(&mut self) -> Batch {
        let batch = self.batches.pop_front().expect("only what was sent is acknowledged");
        self.sent -= 1;
        self.acknowledged = batch.end;
        self.bytes -= batch.entry.len();
        while self.has_room()
            && let Some((_, (record, ticket))) = self.waiting.pop_first()
        {
            // The caller may be dropping its future just now.
            let _ = ticket.send(Ok(self.accept(&record)));
        }
        batch
    }

    /// Notes that the ledger has been closed without the batches that are still here.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
    }

    /// Ends every append: with `unknown` those that a ledger may hold, the rest with `unwritten`.
    pub(super) fn fail(&mut self, unknown: &Error, unwritten: &Error) {
        self.end_batch();
        let (sent, unknown) = (std::mem::take(&mut self.sent), &unknown.clone().in_doubt());
        // Callers may have dropped their futures.
        for (index, batch) in self.batches.drain(..).enumerate() {
            let _ = batch.done.send(Err(if index < sent { unknown } else { unwritten }.clone()));
        }
        for (_, ticket) in std::mem::take(&mut self.waiting).into_values() {
            let _ = ticket.send(Err(unwritten.clone()));
        }
    }
}
