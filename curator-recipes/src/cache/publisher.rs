//! Hands the snapshots of a cache's task to the cache's handles and subscribers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::inbox::Inbox;
use super::telemetry::StatusMeter;
use super::{Snapshot, Status};
use crate::{Error, ZPath};

/// How many times the handles have asked the task for an up-to-date snapshot. A handle raises the
/// counts, and then waits for a snapshot that was published with counts at least as high.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Requests {
    pub(super) all: u64,
    /// How many of the requests want everything read again.
    pub(super) refreshes: u64,
}

/// A snapshot, and the requests that it answers.
pub(super) struct Published<T> {
    pub(super) snapshot: Snapshot<T>,
    /// The requests that were made before the work on this snapshot began.
    pub(super) served: Requests,
}

impl<T> Clone for Published<T> {
    fn clone(&self) -> Self {
        Self { snapshot: self.snapshot.clone(), served: self.served }
    }
}

/// Holds the latest snapshot for the handles, and the inbox of each subscriber.
pub(super) struct Publisher<T> {
    pub(super) published: watch::Sender<Published<T>>,
    /// Locked while publishing, so that a new subscriber misses no snapshot.
    subscribers: Mutex<Vec<Weak<Mutex<Inbox<T>>>>>,
    meter: Mutex<StatusMeter>,
}

impl<T> Publisher<T> {
    pub(super) fn new(root: ZPath) -> Self {
        let served = Requests::default();
        let published = Published { snapshot: Snapshot::loading(root), served };
        Self {
            published: watch::Sender::new(published),
            subscribers: Mutex::default(),
            meter: StatusMeter::start().into(),
        }
    }

    pub(super) fn snapshot(&self) -> Snapshot<T> {
        self.published.borrow().snapshot.clone()
    }

    pub(super) fn subscribe(&self) -> (Snapshot<T>, Arc<Mutex<Inbox<T>>>) {
        let inbox = Arc::new(Mutex::new(Inbox::new()));
        let mut subscribers = self.subscribers.lock();
        if subscribers.len() == subscribers.capacity() {
            subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        }
        subscribers.push(Arc::downgrade(&inbox));
        (self.snapshot(), inbox)
    }

    /// Publishes a snapshot that differs from the one before by about `bytes`.
    pub(super) fn publish(&self, published: Published<T>, bytes: usize) {
        let snapshot = published.snapshot.clone();
        self.meter.lock().note(snapshot.status);
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        let state = |it: &Snapshot<T>| (it.status, it.failure.is_some());
        let is_news = bytes > 0 || state(&snapshot) != state(&self.published.borrow().snapshot);
        let told = Vec::from_iter(subscribers.iter().filter(|_| is_news).filter_map(Weak::upgrade));
        // The inboxes stay locked while the snapshot is replaced. So a subscriber that sees an
        // event also finds the change in the cache, and one that sees the change also finds its
        // event.
        let inboxes = Vec::from_iter(told.iter().map(|inbox| inbox.lock()));
        let old = self.published.send_replace(published);
        inboxes.into_iter().for_each(|mut inbox| inbox.push(snapshot.clone(), bytes));
        drop(subscribers);
        // Freeing a large tree is slow, so it happens after the locks are released.
        drop(old);
    }

    /// Publishes the same contents under another status.
    pub(super) fn change_status(&self, status: Status, failure: Option<Error>) {
        let served = self.published.borrow().served;
        let snapshot = Snapshot { status, failure, ..self.snapshot() };
        self.publish(Published { snapshot, served }, 0);
    }
}
