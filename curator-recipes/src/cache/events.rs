//! A subscriber's events. They are computed as the differences between one snapshot and the next.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::Stream;
use parking_lot::Mutex;

use super::inbox::Inbox;
use super::tree::{Record, identity, revision};
use super::{Cache, Entry, Snapshot, Status};
use crate::{Bytes, Error};

/// A change to a cache.
///
/// A parent is created before its children and deleted after them. Writes in quick succession may
/// show as one event or, if they cancel out, as none.
#[doc(alias = "CuratorCacheListener")]
#[non_exhaustive]
pub enum CacheEvent<T = Bytes> {
    /// A node entered the cache.
    Created(Entry<T>),
    /// A node's data was written. If a node was deleted and created again, the events are `Deleted`
    /// and `Created` instead.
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
/// A stream that is not polled delays neither the cache nor other streams. It buffers a few
/// megabytes of changes. After that it merges further changes and reports [`CacheEvent::Lagged`],
/// so it keeps only the old values of the nodes that it has yet to report.
#[must_use = "a stream does nothing unless it is polled"]
pub struct CacheEvents<T = Bytes> {
    _cache: Cache<T>,
    inbox: Arc<Mutex<Inbox<T>>>,
    /// The snapshot that the subscriber has reached once it has had all of `ready_events`.
    seen: Snapshot<T>,
    ready_events: VecDeque<CacheEvent<T>>,
}

impl<T> Cache<T> {
    /// The present contents and status as events, and then every change.
    pub fn subscribe(&self) -> CacheEvents<T> {
        self.changes().1.with_contents()
    }

    /// The present snapshot, and every change after it.
    pub fn changes(&self) -> (Snapshot<T>, CacheEvents<T>) {
        CacheEvents::new(self.clone())
    }
}

impl<T> CacheEvents<T> {
    /// The events after the cache's present snapshot.
    fn new(cache: Cache<T>) -> (Snapshot<T>, Self) {
        let (seen, inbox) = cache.publisher().subscribe();
        (seen.clone(), Self { _cache: cache, inbox, seen, ready_events: VecDeque::new() })
    }

    /// Starts the stream with events that describe the contents of its first snapshot.
    fn with_contents(self) -> Self {
        Self {
            ready_events: difference(&Snapshot::loading(self.seen.root.clone()), &self.seen),
            ..self
        }
    }
}

impl<T> Stream for CacheEvents<T> {
    type Item = CacheEvent<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<CacheEvent<T>>> {
        while self.ready_events.is_empty() && self.seen.status != Status::Closed {
            self.ready_events = VecDeque::new();
            let step = ready!(self.inbox.lock().poll_step(cx));
            self.ready_events = difference(&self.seen, &step.snapshot);
            if step.is_merged {
                self.ready_events.push_front(CacheEvent::Lagged);
            }
            self.seen = step.snapshot;
        }
        Poll::Ready(self.ready_events.pop_front())
    }
}

/// The stream never pins a `T`, so it can be moved whatever `T` is.
impl<T> Unpin for CacheEvents<T> {}

impl<T> fmt::Debug for CacheEvents<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheEvents").field("seen", &self.seen).finish_non_exhaustive()
    }
}

/// The events that turn `from` into `to`. Deletions come first, children before parents. Creations
/// and changes follow, parents before children. A change of status is last.
fn difference<T>(from: &Snapshot<T>, to: &Snapshot<T>) -> VecDeque<CacheEvent<T>> {
    let mut events = VecDeque::new();
    for (old_record, new_record) in from.tree.diff(&to.tree) {
        match (old_record.and_then(Record::entry), new_record.and_then(Record::entry)) {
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
        let error = new_record.and_then(|new| new.new_error(old_record));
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
