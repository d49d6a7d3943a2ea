//! Combines the additions that the tasks of one process make at the same time into one write.
//!
//! Each addition joins a [`Line`]. The line's [`Writer`] reads the counter, adds every amount that
//! is in line by then, and writes the sum. It then tells each caller the values before and after
//! that caller's own amount.
//!
//! The writer runs for as long as any addition is waiting. It runs on the client's task, so a
//! caller that gives up does not affect the others.
//!
//! All handles that share a line have the same timeout, so the first addition in line has the
//! earliest deadline.

use std::mem;
use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::updater::Updater;
use super::{Change, Integer};
use crate::{Deadline, Error, ErrorKind, Outcome, Result};

/// The additions that wait for the next write; `None` while the line has no writer. Each waiting
/// caller has one addition in it, which bounds its length.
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

impl<T: Integer> Line<T> {
    /// Joins the line, starts its writer if it has none, and waits for the result of this addition.
    pub(super) async fn add(self: &Arc<Self>, updater: &Updater, amount: T) -> Result<Change<T>> {
        let (answer, answered) = oneshot::channel();
        let needs_writer = {
            let mut line = self.0.lock();
            let needs_writer = line.is_none();
            let addition = Addition { amount, deadline: updater.deadline(), answer };
            line.get_or_insert_default().push(addition);
            needs_writer
        };
        if needs_writer {
            // The writer runs on the client's task, because the caller's runtime may stop as soon as
            // the caller's own addition is done.
            let writer = Writer(Some(Counter { updater: updater.clone(), line: self.clone() }));
            drop(updater.node.zk.in_background(|_| writer.run().map(Ok)));
        }
        // The task ends without an answer only if the client stops.
        answered
            .await
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Closed, Outcome::Unknown).in_doubt()))
    }
}

struct Counter<T> {
    updater: Updater,
    line: Arc<Line<T>>,
}

/// The task that writes a line's additions. It holds `None` once it has emptied the line and ended.
struct Writer<T>(Option<Counter<T>>);

impl<T: Integer> Writer<T> {
    async fn run(mut self) {
        // `in_background` polls this once on the caller's runtime. Yielding first keeps our timers
        // off that runtime.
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

/// If the writer is dropped before its end, as at the runtime's shutdown, it fails the waiting
/// additions. It leaves the line without a writer, so the next caller starts one.
impl<T> Drop for Writer<T> {
    fn drop(&mut self) {
        let waiting = self.0.as_ref().and_then(|counter| counter.line.0.lock().take());
        for addition in waiting.into_iter().flatten() {
            _ = addition.answer.send(Err(Error::new(ErrorKind::Closed, Outcome::NotSent)));
        }
    }
}

/// Writes the sum of `batch` and of the additions that join the line meanwhile. If `deadline`
/// passes and nothing was written, the additions with a later deadline stay in `batch` for another
/// try.
async fn write<T: Integer>(counter: &Counter<T>, batch: &mut Vec<Addition<T>>, deadline: Deadline) {
    let plus = |value: T, amount: T| T::wrapping_from(value.into().wrapping_add(amount.into()));
    let sum = |value: &T| {
        counter.line.gather(batch);
        (!batch.is_empty()).then(|| batch.iter().fold(*value, |sum, it| plus(sum, it.amount)))
    };
    match counter.updater.modify(sum, deadline).await {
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
