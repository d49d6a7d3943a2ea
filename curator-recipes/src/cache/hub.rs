//! Where a cache's task meets its handles and subscribers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::events::Backlog;
use super::telemetry::Meter;
use super::{Snapshot, Status};
use crate::{Error, ZPath};

/// Counts of what the handles have asked of the task.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Requests {
    pub(super) all: u64,
    /// Those that want everything read again.
    pub(super) refreshes: u64,
}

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

pub(super) struct Hub<T> {
    pub(super) published: watch::Sender<Published<T>>,
    pub(super) requests: watch::Sender<Requests>,
    /// Locked while publishing, so that a new subscriber misses no snapshot.
    subscribers: Mutex<Vec<Weak<Mutex<Backlog<T>>>>>,
    meter: Mutex<Meter>,
}

impl<T> Hub<T> {
    pub(super) fn new(root: ZPath) -> Self {
        let served = Requests::default();
        let published = Published { snapshot: Snapshot::loading(root), served };
        Self {
            published: watch::Sender::new(published),
            requests: watch::Sender::new(served),
            subscribers: Mutex::default(),
            meter: Meter::start().into(),
        }
    }

    pub(super) fn snapshot(&self) -> Snapshot<T> {
        self.published.borrow().snapshot.clone()
    }

    pub(super) fn subscribe(&self) -> (Snapshot<T>, Arc<Mutex<Backlog<T>>>) {
        let backlog = Arc::new(Mutex::new(Backlog::new()));
        let mut subscribers = self.subscribers.lock();
        if subscribers.len() == subscribers.capacity() {
            subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        }
        subscribers.push(Arc::downgrade(&backlog));
        (self.snapshot(), backlog)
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
        // With the backlogs locked, whoever sees an event finds its snapshot, and the reverse.
        let backlogs = Vec::from_iter(told.iter().map(|backlog| backlog.lock()));
        let old = self.published.send_replace(published);
        backlogs.into_iter().for_each(|mut backlog| backlog.push(snapshot.clone(), bytes));
        drop(subscribers);
        // Freeing a large tree takes long, so no lock is held over it.
        drop(old);
    }

    /// Publishes the same contents under another status.
    pub(super) fn change_status(&self, status: Status, failure: Option<Error>) {
        let served = self.published.borrow().served;
        let snapshot = Snapshot { status, failure, ..self.snapshot() };
        self.publish(Published { snapshot, served }, 0);
    }
}
