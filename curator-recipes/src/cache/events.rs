//! A subscriber's events, which are the differences between the snapshots that it is handed.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures::Stream;
use parking_lot::Mutex;

use super::tree::{Slot, identity, revision};
use super::{Cache, Entry, Snapshot, Status};
use crate::{Bytes, Error};

/// About how much memory the snapshots that wait for one subscriber may take before they are merged.
const BACKLOG_BYTES: usize = 4 << 20;

/// About what a snapshot takes for the parts of the map that it does not share.
const SNAPSHOT_BYTES: usize = 2 << 10;

/// A change to a cache.
///
/// A parent is created before its children and deleted after them. Writes in quick succession may
/// show as one event or, if they cancel out, as none.
#[doc(alias = "CuratorCacheListener")]
#[non_exhaustive]
pub enum CacheEvent<T = Bytes> {
    /// A node entered the cache.
    Created(Entry<T>),
    /// A node's data was written. One that was replaced by another is deleted and created instead.
    Changed {
        /// What it was.
        old: Entry<T>,
        /// What it is.
        new: Entry<T>,
    },
    /// A node left the cache: it was deleted, or can no longer be read.
    Deleted(Entry<T>),
    /// The node at the error's path cannot be read, or its data cannot be decoded. In the second case
    /// it keeps its last good value, if it had one. An error about the root may also say that the
    /// whole cache has failed, as it does past its limit in bytes.
    Failed(Error),
    /// The status changed. [`Status::InSync`] follows the events that brought the cache up to date.
    Status(Status),
    /// The subscriber fell behind. The next events lead straight to a later state of the cache.
    Lagged,
}

impl<T> Clone for CacheEvent<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Created(entry) => Self::Created(entry.clone()),
            Self::Changed { old, new } => Self::Changed { old: old.clone(), new: new.clone() },
            Self::Deleted(entry) => Self::Deleted(entry.clone()),
            Self::Failed(error) => Self::Failed(error.clone()),
            Self::Status(status) => Self::Status(*status),
            Self::Lagged => Self::Lagged,
        }
    }
}

impl<T> fmt::Debug for CacheEvent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Created(entry) => f.debug_tuple("Created").field(entry).finish(),
            Self::Changed { old, new } => f.debug_tuple("Changed").field(old).field(new).finish(),
            Self::Deleted(entry) => f.debug_tuple("Deleted").field(entry).finish(),
            Self::Failed(error) => f.debug_tuple("Failed").field(error).finish(),
            Self::Status(status) => f.debug_tuple("Status").field(status).finish(),
            Self::Lagged => f.write_str("Lagged"),
        }
    }
}

/// The stream of a cache's events, with no gap. It keeps the cache running, and ends after
/// [`Status::Closed`].
///
/// A stream that is not polled delays nobody. It holds a few megabytes of changes, and beyond those
/// the old values of the nodes that it has yet to report on.
#[must_use = "a stream does nothing unless it is polled"]
pub struct CacheEvents<T = Bytes> {
    _cache: Cache<T>,
    backlog: Arc<Mutex<Backlog<T>>>,
    /// Where the events in `due` lead.
    seen: Snapshot<T>,
    due: VecDeque<CacheEvent<T>>,
}

/// The snapshots that a subscriber has yet to see.
pub(super) struct Backlog<T> {
    steps: VecDeque<Step<T>>,
    bytes: usize,
    waker: Option<Waker>,
}

struct Step<T> {
    snapshot: Snapshot<T>,
    bytes: usize,
    is_merged: bool,
}

impl<T> Backlog<T> {
    pub(super) fn new() -> Self {
        Self { steps: VecDeque::new(), bytes: 0, waker: None }
    }

    /// Adds a snapshot that differs from the one before by about `bytes`.
    pub(super) fn push(&mut self, snapshot: Snapshot<T>, bytes: usize) {
        match self.steps.back_mut() {
            // A merged step can hold a whole tree, so none is begun behind it.
            Some(last) if last.is_merged || self.bytes > BACKLOG_BYTES => {
                (last.snapshot, last.is_merged) = (snapshot, true);
            }
            last => {
                // A step that is next in line is no sign of a slow subscriber, however large.
                let bytes = last.map_or(0, |_| SNAPSHOT_BYTES + bytes);
                self.bytes += bytes;
                self.steps.push_back(Step { snapshot, bytes, is_merged: false });
            }
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn poll_step(&mut self, cx: &Context<'_>) -> Poll<Step<T>> {
        let Some(step) = self.steps.pop_front() else {
            self.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        self.bytes -= step.bytes;
        Poll::Ready(step)
    }
}

impl<T> CacheEvents<T> {
    /// The events after the cache's present snapshot.
    pub(super) fn new(cache: Cache<T>) -> (Snapshot<T>, Self) {
        let (seen, backlog) = cache.hub().subscribe();
        (seen.clone(), Self { _cache: cache, backlog, seen, due: VecDeque::new() })
    }

    /// Puts the events that lead to the first snapshot before the others.
    pub(super) fn with_contents(self) -> Self {
        Self { due: difference(&Snapshot::loading(self.seen.root.clone()), &self.seen), ..self }
    }
}

impl<T> Stream for CacheEvents<T> {
    type Item = CacheEvent<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<CacheEvent<T>>> {
        while self.due.is_empty() && self.seen.status != Status::Closed {
            self.due = VecDeque::new();
            let step = ready!(self.backlog.lock().poll_step(cx));
            self.due = difference(&self.seen, &step.snapshot);
            if step.is_merged {
                self.due.push_front(CacheEvent::Lagged);
            }
            self.seen = step.snapshot;
        }
        Poll::Ready(self.due.pop_front())
    }
}

/// Nothing in it is pinned.
impl<T> Unpin for CacheEvents<T> {}

impl<T> fmt::Debug for CacheEvents<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheEvents").field("seen", &self.seen).finish_non_exhaustive()
    }
}

/// Deletions from the leaves up, then the rest from the root down, then the status.
fn difference<T>(from: &Snapshot<T>, to: &Snapshot<T>) -> VecDeque<CacheEvent<T>> {
    let mut events = VecDeque::new();
    for (old_slot, new_slot) in from.tree.diff(&to.tree) {
        match (old_slot.and_then(Slot::entry), new_slot.and_then(Slot::entry)) {
            (Some(old), Some(new)) if identity(old.stat()) == identity(new.stat()) => {
                if revision(old.stat()) != revision(new.stat()) {
                    events.push_back(CacheEvent::Changed { old: old.clone(), new: new.clone() });
                }
            }
            (old, new) => {
                old.into_iter().for_each(|old| events.push_front(CacheEvent::Deleted(old.clone())));
                events.extend(new.cloned().map(CacheEvent::Created));
            }
        }
        let error = new_slot.and_then(|new| new.new_error(old_slot));
        events.extend(error.cloned().map(CacheEvent::Failed));
    }
    if from.failure.is_none() {
        events.extend(to.failure.clone().map(CacheEvent::Failed));
    }
    if from.status != to.status {
        events.push_back(CacheEvent::Status(to.status));
    }
    events
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_that_reads_too_slowly_reaches_the_present() {
        let (mut backlog, cx) = (Backlog::<()>::new(), Context::from_waker(Waker::noop()));
        let snapshot = || Snapshot::loading(crate::ZPath::root());
        let most_steps = BACKLOG_BYTES / SNAPSHOT_BYTES + 2;
        (0..2 * most_steps).for_each(|_| backlog.push(snapshot(), 1));
        let has_caught_up = (0..most_steps).any(|_| {
            backlog.push(snapshot(), 1);
            backlog.push(snapshot(), BACKLOG_BYTES);
            assert!(backlog.steps.iter().filter(|step| step.is_merged).count() <= 1);
            backlog.poll_step(&cx).is_ready() && backlog.steps.is_empty()
        });
        assert!(has_caught_up);
    }
}
