//! The queue between a session's users and its driver.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::ephemerals::Admission;
use super::{Call, SessionEnd};
use crate::watch::WatchId;
use crate::{Error, ErrorKind, Outcome, ZPath};

/// How many bytes of requests may wait for a connection, or for room on it.
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// Something for a driver to do.
#[derive(Debug)]
pub enum Work {
    /// Send this request. From now on it counts as sent.
    Call(Call),
    /// The owner of this watch has dropped it.
    Unwatch(ZPath, WatchId),
}

/// The requests of one session that its driver has not taken yet, in the order in which they were
/// made.
///
/// Callers [`submit`](Self::submit) calls, and the driver takes them with
/// [`poll_work`](Self::poll_work). A call counts as sent from the moment that the driver takes it.
/// A call that is cancelled before then stays in the queue for a while, but is skipped.
///
/// When the session [ends](Self::end), every queued call fails as not sent, and so does every later
/// call.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    queue: Mutex<Queue>,
}

#[derive(Debug, Default)]
struct Queue {
    /// `bytes` and `cancelled_bytes` bound the calls in here. Each watch adds at most one removal.
    work: VecDeque<Work>,
    /// The memory taken by the calls that are still wanted.
    bytes: usize,
    /// The memory taken by calls that were cancelled since the queue was last swept of them.
    cancelled_bytes: usize,
    driver: Option<Waker>,
    ended: Option<SessionEnd>,
}

impl Outbox {
    /// Queues `call`, or fails it.
    pub(super) fn submit(&self, call: Call) {
        let mut queue = self.queue.lock();
        let refusal = match queue.ended {
            Some(end) => Error::new(end.error_kind(), Outcome::NotSent),
            None if queue.bytes >= MAX_QUEUED_BYTES => Error::not_sent(
                ErrorKind::Overloaded,
                format!("the client queues {MAX_QUEUED_BYTES} bytes at most"),
            ),
            None => {
                queue.bytes += call.weight();
                return Self::push(queue, Work::Call(call));
            }
        };
        drop(queue);
        call.finish(Err(refusal));
    }

    pub(crate) fn unwatch(&self, path: ZPath, id: WatchId) {
        let queue = self.queue.lock();
        if queue.ended.is_none() {
            Self::push(queue, Work::Unwatch(path, id));
        }
    }

    fn push(mut queue: parking_lot::MutexGuard<'_, Queue>, work: Work) {
        queue.work.push_back(work);
        let driver = queue.driver.take();
        drop(queue);
        driver.into_iter().for_each(Waker::wake);
    }

    /// Wakes the driver, so that it looks for work again.
    pub(super) fn wake(&self) {
        let driver = self.queue.lock().driver.take();
        driver.into_iter().for_each(Waker::wake);
    }

    /// Gives back the room of a call that was cancelled while it was queued.
    pub(super) fn cancelled(&self, weight: usize) {
        /// Sweeping out cancelled calls goes through the whole queue, so it is put off until they
        /// take this much memory, and more than the other calls do.
        const MIN_SWEEP_BYTES: usize = 1 << 20;
        let mut queue = self.queue.lock();
        if queue.ended.is_some() {
            return;
        }
        queue.bytes -= weight;
        queue.cancelled_bytes += weight;
        if queue.cancelled_bytes > queue.bytes.max(MIN_SWEEP_BYTES) {
            queue.cancelled_bytes = 0;
            queue.work.retain(|work| !matches!(work, Work::Call(call) if call.is_cancelled()));
        }
    }

    /// The next piece of work, skipping cancelled calls; `None` once the session has ended.
    pub(crate) fn poll_work(&self, cx: &mut Context<'_>) -> Poll<Option<Work>> {
        let mut queue = self.queue.lock();
        while let Some(work) = queue.work.pop_front() {
            let mut call = match work {
                Work::Call(call) if call.is_cancelled() => continue,
                Work::Call(call) => call,
                Work::Unwatch(..) => return Poll::Ready(Some(work)),
            };
            let refusal = match call.admit() {
                Admission::Send => None,
                Admission::Refuse(error) => Some(error),
                Admission::CountFirst => {
                    let count = call.count_ephemerals();
                    queue.work.push_front(Work::Call(call));
                    return Poll::Ready(Some(Work::Call(count)));
                }
                // Later calls wait too, as they must not overtake this one.
                Admission::AwaitCount => {
                    queue.work.push_front(Work::Call(call));
                    break;
                }
            };
            if !call.start() {
                call.finish(Err(Error::not_sent(ErrorKind::Closed, "the call was cancelled")));
                continue;
            }
            queue.bytes -= call.weight();
            match refusal {
                None => return Poll::Ready(Some(Work::Call(call))),
                Some(error) => call.finish(Err(error)),
            }
        }
        if queue.ended.is_some() {
            return Poll::Ready(None);
        }
        if queue.driver.as_ref().is_none_or(|driver| !driver.will_wake(cx.waker())) {
            queue.driver = Some(cx.waker().clone());
        }
        Poll::Pending
    }

    pub(super) fn end_reason(&self) -> Option<SessionEnd> {
        self.queue.lock().ended
    }

    pub(super) fn end(&self, end: SessionEnd) {
        let mut queue = self.queue.lock();
        let ended = Some(queue.ended.unwrap_or(end));
        let Queue { work, driver, .. } =
            std::mem::replace(&mut *queue, Queue { ended, ..Queue::default() });
        drop(queue);
        for work in work {
            if let Work::Call(call) = work {
                call.finish(Err(Error::new(end.error_kind(), Outcome::NotSent)));
            }
        }
        driver.into_iter().for_each(Waker::wake);
    }
}
