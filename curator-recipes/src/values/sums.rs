//! Makes one write of the additions that the tasks of a process make at the same time.
//!
//! Each addition joins a line. One task reads the counter, adds up everything that is in line by
//! then, writes the sum, and tells each caller its own step. It runs for as long as anybody waits,
//! and belongs to no caller, so a caller that gives up harms no other.
//!
//! All who share a line have the same timeout, so the first in line has the earliest deadline.

use std::mem;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Atomic, Change, Integer};
use crate::{Deadline, Error, ErrorKind, Outcome, Result};

/// The additions that wait for the next write; `None` while no task serves them. Each caller has one
/// at most, which bounds it.
pub(super) struct Line<T>(Mutex<Option<Vec<Addition<T>>>>);

struct Addition<T> {
    amount: T,
    deadline: Deadline,
    answer: oneshot::Sender<Result<Change<T>>>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Line<T> {
    /// Moves those that wait to the end of `batch`, and forgets any whose caller has gone.
    fn gather(&self, batch: &mut Vec<Addition<T>>) {
        batch.extend(self.0.lock().iter_mut().flat_map(mem::take));
        batch.retain(|addition| !addition.answer.is_closed());
    }
}

pub(super) async fn add<T: Integer>(counter: &Atomic<T>, amount: T) -> Result<Change<T>> {
    let (answer, answered) = oneshot::channel();
    let is_unserved = {
        let mut line = counter.line.0.lock();
        let is_unserved = line.is_none();
        let addition = Addition { amount, deadline: counter.deadline(), answer };
        line.get_or_insert_default().push(addition);
        is_unserved
    };
    if is_unserved {
        // The caller's runtime may stop running once its own addition is over. The client's goes on.
        let server = Server(Some(counter.clone()));
        drop(counter.cell().zk.in_background(|_| server.run().map(Ok)));
    }
    // The task ends without an answer only if the client stops.
    answered
        .await
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Closed, Outcome::Unknown).in_doubt()))
}

/// The task of a line, with its counter until it has ended in order.
struct Server<T>(Option<Atomic<T>>);

impl<T: Integer> Server<T> {
    async fn run(mut self) {
        // The first poll is the caller's, and would tie a timer to its runtime.
        tokio::task::yield_now().await;
        let mut batch = Vec::new();
        while let Some(counter) = &self.0 {
            counter.line.gather(&mut batch);
            if let Some(first) = batch.first() {
                let deadline = first.deadline;
                write(counter, &mut batch, deadline).await;
            } else if counter.line.0.lock().take_if(|waiting| waiting.is_empty()).is_some() {
                self.0 = None;
            }
        }
    }
}

/// If the task is dropped with its runtime, the next caller starts another.
impl<T> Drop for Server<T> {
    fn drop(&mut self) {
        let waiting = self.0.as_ref().and_then(|counter| counter.line.0.lock().take());
        for addition in waiting.into_iter().flatten() {
            _ = addition.answer.send(Err(Error::new(ErrorKind::Closed, Outcome::NotSent)));
        }
    }
}

/// Applies `batch` and all that joins it meanwhile. Those that should be tried again stay in it.
async fn write<T: Integer>(counter: &Atomic<T>, batch: &mut Vec<Addition<T>>, deadline: Deadline) {
    let plus = |value: T, amount: T| T::wrapping_from(value.into().wrapping_add(amount.into()));
    let sum = |value: &T| {
        counter.line.gather(batch);
        (!batch.is_empty()).then(|| batch.iter().fold(*value, |sum, it| plus(sum, it.amount)))
    };
    match counter.modify(sum, deadline).await {
        Ok(None) => {}
        Ok(Some(Change { mut before, .. })) => {
            for Addition { amount, answer, .. } in batch.drain(..) {
                let after = plus(before, amount);
                _ = answer.send(Ok(Change { before: mem::replace(&mut before, after), after }));
            }
        }
        Err(error) => {
            let is_merely_late = error.kind() == ErrorKind::Timeout && !error.may_have_written();
            let has_failed = |it: &mut Addition<T>| !is_merely_late || it.deadline <= deadline;
            for failed in batch.extract_if(.., has_failed) {
                _ = failed.answer.send(Err(error.clone()));
            }
        }
    }
}
