//! The snapshots that wait for one subscriber.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use super::Snapshot;

/// About how much memory the snapshots that wait for one subscriber may take before they are merged.
const INBOX_BYTES: usize = 4 << 20;

/// Roughly how much memory a snapshot takes for the blocks of the map that it does not share.
const SNAPSHOT_BYTES: usize = 2 << 10;

/// The snapshots that a subscriber has yet to see.
pub(super) struct Inbox<T> {
    steps: VecDeque<Step<T>>,
    bytes: usize,
    waker: Option<Waker>,
}

pub(super) struct Step<T> {
    pub(super) snapshot: Snapshot<T>,
    bytes: usize,
    /// Whether later snapshots have replaced the one that this step began with.
    pub(super) is_merged: bool,
}

impl<T> Inbox<T> {
    pub(super) fn new() -> Self {
        Self { steps: VecDeque::new(), bytes: 0, waker: None }
    }

    /// Adds a snapshot that differs from the one before by about `bytes`.
    pub(super) fn push(&mut self, snapshot: Snapshot<T>, bytes: usize) {
        match self.steps.back_mut() {
            // A merged step can keep a whole tree in memory. So once there is one, later snapshots
            // are merged into it too, and there is never a second.
            Some(last) if last.is_merged || self.bytes > INBOX_BYTES => {
                (last.snapshot, last.is_merged) = (snapshot, true);
            }
            last => {
                // The first step in an empty inbox is not counted. It may be large, as after a
                // load, but it does not show that the subscriber is slow.
                let bytes = last.map_or(0, |_| SNAPSHOT_BYTES + bytes);
                self.bytes += bytes;
                self.steps.push_back(Step { snapshot, bytes, is_merged: false });
            }
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub(super) fn poll_step(&mut self, cx: &Context<'_>) -> Poll<Step<T>> {
        let Some(step) = self.steps.pop_front() else {
            self.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        self.bytes -= step.bytes;
        Poll::Ready(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_that_reads_too_slowly_reaches_the_present() {
        let (mut inbox, cx) = (Inbox::<()>::new(), Context::from_waker(Waker::noop()));
        let snapshot = || Snapshot::loading(crate::ZPath::root());
        let most_steps = INBOX_BYTES / SNAPSHOT_BYTES + 2;
        (0..2 * most_steps).for_each(|_| inbox.push(snapshot(), 1));
        let has_caught_up = (0..most_steps).any(|_| {
            inbox.push(snapshot(), 1);
            inbox.push(snapshot(), INBOX_BYTES);
            assert!(inbox.steps.iter().filter(|step| step.is_merged).count() <= 1);
            inbox.poll_step(&cx).is_ready() && inbox.steps.is_empty()
        });
        assert!(has_caught_up);
    }
}
