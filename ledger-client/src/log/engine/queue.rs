//! The appends that a writer has accepted and that are not acknowledged yet. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::Shared;
use tokio::sync::oneshot;

use super::{Batch, Limits};
use crate::Error;

/// A batch that is not full is sent only while fewer than this many batches are in flight. So an
/// idle writer sends each append at once, and a busy writer gathers appends into larger batches.
const EAGER_BATCHES: usize = 4;

/// Why an append has failed.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The append is not in the log. The caller gets this error.
    Unwritten(Error),
    /// The append was sent before the writer stopped with this error, so it may be in the log.
    InDoubt(Error),
}

/// The result of a batch. All of the batch's appends wait on clones of this future.
pub(super) type Outcome<R> = Shared<oneshot::Receiver<Result<R, Failure>>>;

/// A batch and its bookkeeping. `C` is the batch itself while it fills, and an `Arc` of it once it
/// is sealed.
pub(super) struct Queued<C, R> {
    pub(super) content: C,
    pub(super) done: oneshot::Sender<Result<R, Failure>>,
    /// The number of its first append, and of the one after its last.
    start: u64,
    end: u64,
    bytes: usize,
    /// How much of the queue's `abandoned` is in this batch.
    abandoned: usize,
}

/// Appends in the order of their calls, numbered from 0.
///
/// ```text
/// acknowledged │ sent to the current ledger │ sealed, and waiting │ filling
/// ```
///
/// New appends join the *filling* batch. A batch is *sealed* when it is full or about to be sent,
/// and then takes no more appends.
///
/// The queue itself never refuses an append. Beyond `max_pending_bytes`, an append whose caller
/// still holds the future is bounded by that caller. An append whose future is dropped counts as
/// *abandoned*, and the writer stops when too many bytes are abandoned.
pub(super) struct Queue<B, R> {
    limits: Limits,
    /// The number of the next append.
    next: u64,
    /// The number of the first append that is not acknowledged.
    acknowledged: u64,
    /// The size of all batches.
    bytes: usize,
    sealed: VecDeque<Queued<Arc<B>, R>>,
    filling: Option<(Queued<B, R>, Outcome<R>)>,
    /// How many of the sealed batches the current ledger has been given, and their size.
    sent: usize,
    sent_bytes: usize,
    /// The size of the appends that found no room, and whose futures have been dropped.
    abandoned: usize,
}

impl<B: Batch, R: Clone> Queue<B, R> {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            next: 0,
            acknowledged: 0,
            bytes: 0,
            sealed: VecDeque::new(),
            filling: None,
            sent: 0,
            sent_bytes: 0,
            abandoned: 0,
        }
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The number of the first append that has not been sent.
    pub(super) fn sent_end(&self) -> u64 {
        self.sent.checked_sub(1).map_or(self.acknowledged, |last| self.sealed[last].end)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.acknowledged == self.next
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < self.limits.max_pending_bytes
    }

    /// Whether [`peek`](Self::peek) has a batch.
    pub(super) fn can_send(&self) -> bool {
        let is_due =
            self.sent < self.sealed.len() || (self.filling.is_some() && self.sent < EAGER_BATCHES);
        is_due && self.sent_bytes < self.limits.max_pending_bytes
    }

    /// Queues `item`. Returns the future of its batch, and its index in that batch.
    pub(super) fn push(&mut self, item: B::Item, cost: usize) -> (Outcome<R>, usize) {
        let (limit, start) = (self.limits.batch_bytes, self.next);
        if let Some((batch, _)) = &self.filling
            && (batch.bytes + cost > limit || !batch.content.admits(&item))
        {
            self.seal();
        }
        let (batch, outcome) = self.filling.get_or_insert_with(|| {
            let (content, (done, outcome)) = (B::default(), oneshot::channel());
            (Queued { content, done, start, end: start, bytes: 0, abandoned: 0 }, outcome.shared())
        });
        batch.content.push(item);
        let place = (outcome.clone(), (batch.end - batch.start) as usize);
        (batch.end, batch.bytes) = (batch.end + 1, batch.bytes + cost);
        (self.next, self.bytes) = (self.next + 1, self.bytes + cost);
        if batch.bytes >= limit {
            self.seal();
        }
        place
    }

    /// Records that the future of append `number` was dropped. Returns the total of abandoned
    /// bytes.
    pub(super) fn abandon(&mut self, number: u64, cost: usize) -> usize {
        let at = self.sealed.partition_point(|batch| batch.end <= number);
        let share = match self.sealed.get_mut(at) {
            Some(batch) => Some(&mut batch.abandoned),
            None => self.filling.as_mut().map(|(batch, _)| &mut batch.abandoned),
        };
        if let Some(share) = share.filter(|_| number >= self.acknowledged) {
            *share += cost;
            self.abandoned += cost;
        }
        self.abandoned
    }

    /// Makes the next append begin a new batch.
    pub(super) fn seal(&mut self) {
        if let Some((Queued { content, done, start, end, bytes, abandoned }, _)) =
            self.filling.take()
        {
            let content = Arc::new(content);
            self.sealed.push_back(Queued { content, done, start, end, bytes, abandoned });
        }
    }

    /// The batch to send next, if one is due.
    pub(super) fn peek(&mut self) -> Option<Arc<B>> {
        if !self.can_send() {
            return None;
        }
        if self.sent == self.sealed.len() {
            self.seal();
        }
        Some(self.sealed[self.sent].content.clone())
    }

    /// Marks the batch from [`peek`](Self::peek) as sent to the current ledger.
    pub(super) fn send(&mut self) {
        self.sent_bytes += self.sealed[self.sent].bytes;
        self.sent += 1;
    }

    /// Takes out the oldest batch that was sent, now that it is certain to be in the log.
    pub(super) fn acknowledge(&mut self) -> Queued<Arc<B>, R> {
        let batch = self.sealed.pop_front().expect("only what was sent is acknowledged");
        (self.sent, self.sent_bytes) = (self.sent - 1, self.sent_bytes - batch.bytes);
        (self.acknowledged, self.bytes) = (batch.end, self.bytes - batch.bytes);
        self.abandoned -= batch.abandoned;
        batch
    }

    /// Marks all remaining batches as unsent, because the ledger was closed without them.
    pub(super) fn rewind(&mut self) {
        (self.sent, self.sent_bytes) = (0, 0);
    }

    /// Fails every append. Those that were sent get `unknown`, and the others get `unwritten`.
    pub(super) fn fail(&mut self, unknown: &Failure, unwritten: &Failure) {
        self.seal();
        for (index, batch) in self.sealed.drain(..).enumerate() {
            let failure = if index < self.sent { unknown } else { unwritten };
            // The callers may have dropped their futures.
            let _ = batch.done.send(Err(failure.clone()));
        }
        self.rewind();
    }
}
