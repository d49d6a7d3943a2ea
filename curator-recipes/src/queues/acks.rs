//! Acknowledges several items in one transaction, while their consumer goes on.
//!
//! Each acknowledgement joins its consumer's list. One background job, the *writer*, runs for as long
//! as the list is not empty. It takes the oldest acknowledgements, up to [`MAX_BATCH`], and removes
//! their items in one transaction. Those that are made during that round trip form the next batch.
//!
//! If a batch is refused, because one claim is lost or the request is too large, each of its items is
//! tried alone. So one item's failure does not fail the others.
//!
//! Invariants:
//!
//! - An acknowledgement is answered as soon as its own result is known. It never waits for a later
//!   batch.
//! - An unanswered acknowledgement holds a claim. So the client's limit on ephemeral nodes bounds how
//!   many there are: at that limit, takes fail.
//! - An error goes to the [`PendingAck`] or, if that was dropped, to the client's background errors.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::claim::Claim;
use crate::{Deadline, Error, ErrorKind, Outcome, Result};

/// The most items that one transaction removes. It is well above what a consumer can claim in one
/// round trip, so that acknowledgements keep up with takes.
const MAX_BATCH: usize = 128;

/// An acknowledgement that is under way, from [`Item::ack_in_background`](super::Item::ack_in_background).
///
/// Awaiting it gives the result of [`Item::ack`](super::Item::ack). Dropping it does not stop the
/// acknowledgement.
pub struct PendingAck(BoxFuture<'static, Result<()>>);

/// The background acknowledgements of one consumer in one session.
#[derive(Default)]
pub(super) struct Acks {
    /// Oldest first; `None` while there is no writer.
    unsent: Mutex<Option<Vec<Ack>>>,
}

struct Ack {
    claim: Claim,
    deadline: Deadline,
    answer: oneshot::Sender<Result<()>>,
}

impl Acks {
    /// Starts to remove the item of `claim`.
    pub(super) fn send(self: Arc<Self>, mut claim: Claim) -> PendingAck {
        let (zk, (answer, answered)) = (claim.store.zk.clone(), oneshot::channel());
        let deadline = zk.default_deadline();
        drop(zk.in_background(move |zk| {
            claim.store.zk = zk;
            let needs_writer = self.push(Ack { claim, deadline, answer });
            async move {
                if needs_writer {
                    self.write_all().await;
                }
                Ok(())
            }
        }));
        // There is no answer only if the writer was dropped, as when the runtime shuts down.
        let stopped = |_| Err(Error::new(ErrorKind::Closed, Outcome::Unknown).in_doubt());
        let answered = answered.map(move |answer| answer.unwrap_or_else(stopped));
        // This job reports the error if the caller has gone. On a pinned view it would not report
        // `Closed`, although the item will then be delivered again.
        PendingAck(zk.unpinned().in_background(|_| answered).boxed())
    }

    /// Adds `ack` to the list. Returns `true` if the caller must start the writer.
    fn push(&self, ack: Ack) -> bool {
        let mut unsent = self.unsent.lock();
        let needs_writer = unsent.is_none();
        unsent.get_or_insert_default().push(ack);
        needs_writer
    }

    /// The oldest acknowledgements. `None` if there are none, and the writer must then end.
    fn next_batch(&self) -> Option<Vec<Ack>> {
        let mut unsent = self.unsent.lock();
        unsent.take_if(|list| list.is_empty());
        unsent.as_mut().map(|list| list.drain(..list.len().min(MAX_BATCH)).collect())
    }

    /// The writer.
    async fn write_all(&self) {
        // `in_background` polls this once on the caller's runtime. Yielding first keeps our timers
        // off that runtime.
        tokio::task::yield_now().await;
        while let Some(batch) = self.next_batch() {
            let valid = join_all(batch.into_iter().map(Ack::check)).await;
            write(valid.into_iter().flatten().collect()).await;
        }
    }
}

impl Ack {
    /// Answers with an error, and returns `None`, if the item or its claim is no longer ours.
    async fn check(mut self) -> Option<Self> {
        let Err(error) = self.claim.check_still_ours(self.deadline).await else {
            return Some(self);
        };
        _ = self.answer.send(Err(error));
        None
    }

    async fn write_alone(mut self) {
        _ = self.answer.send(self.claim.finish(|tx| tx.deadline(self.deadline)).await);
    }
}

/// Removes the items of `batch` and answers each caller. A claim that is left is given back.
async fn write(batch: Vec<Ack>) {
    // The oldest acknowledgement has the earliest deadline.
    let Some(oldest) = batch.first() else { return };
    let store = oldest.claim.store.clone();
    let empty = store.transaction(oldest.deadline);
    let removals = batch.iter().fold(empty, |tx, ack| ack.claim.add_removal(tx));
    let result = store.receipts.commit(removals).await;
    if batch.len() > 1 && result.as_ref().is_err_and(|error| !error.may_have_written()) {
        // Nothing was removed. The cause may be one lost claim, one passed deadline or the size of
        // the request, so each item is now tried alone.
        join_all(batch.into_iter().map(Ack::write_alone)).await;
        return;
    }
    for Ack { mut claim, answer, .. } in batch {
        _ = answer.send(claim.note_removal(result.clone()));
    }
}

impl Future for PendingAck {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_unpin(cx)
    }
}

impl fmt::Debug for PendingAck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingAck").finish_non_exhaustive()
    }
}
