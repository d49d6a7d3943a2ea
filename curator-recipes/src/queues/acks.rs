//! Acknowledges several items in one transaction, while their consumer goes on.
//!
//! Each acknowledgement joins a list and starts a background job. The jobs of one consumer take
//! turns. In its turn a job writes whatever is on the list, which may be nothing because an earlier
//! job has written it all. So the first acknowledgement leaves at once, and those that are made
//! during its round trip leave together. There are as many jobs as acknowledgements, and each job
//! writes the oldest ones, so none is left on the list.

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
    /// Oldest first. Each has a claim, so the client's limit on ephemeral nodes bounds the list.
    unsent: Mutex<Vec<Ack>>,
    /// Held by the job that is writing.
    turn: tokio::sync::Mutex<()>,
}

struct Ack {
    claim: Claim,
    deadline: Deadline,
    answer: oneshot::Sender<Result<()>>,
}

impl Acks {
    /// Starts to remove the item of `claim`.
    pub(super) fn send(self: Arc<Self>, mut claim: Claim) -> PendingAck {
        let deadline = claim.store.zk.default_deadline();
        let acked = claim.store.zk.clone().in_background(move |zk| async move {
            claim.store.zk = zk;
            let (answer, answered) = oneshot::channel();
            self.unsent.lock().push(Ack { claim, deadline, answer });
            self.write_in_turn().await;
            // Only a job that is dropped in the middle of its write leaves no answer.
            let stopped = |_| Err(Error::new(ErrorKind::Closed, Outcome::Unknown).in_doubt());
            answered.await.unwrap_or_else(stopped)
        });
        PendingAck(acked.boxed())
    }

    async fn write_in_turn(&self) {
        let _turn = self.turn.lock().await;
        let batch = {
            let mut unsent = self.unsent.lock();
            let count = unsent.len().min(MAX_BATCH);
            Vec::from_iter(unsent.drain(..count))
        };
        let valid = join_all(batch.into_iter().map(Ack::check)).await;
        write(valid.into_iter().flatten().collect()).await;
    }
}

impl Ack {
    /// Answers with an error, and returns `None`, if the claimed item is no longer there.
    async fn check(mut self) -> Option<Self> {
        let Err(error) = self.claim.check_item(self.deadline).await else { return Some(self) };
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
        // Nothing was removed. One lost claim or one passed deadline fails the whole transaction,
        // so each item is now tried alone.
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
