//! What a consumer knows of its queue in one session.
//!
//! It lists the queue once and then follows a persistent watch, so an item costs the same however
//! long the queue is. What it knows is only a hint: the claim decides who gets an item.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};

use super::layout::Place;
use super::store::{PIN, Store};
use crate::{Deadline, Error, ErrorKind, EventKind, Notice, Outcome, Result, WatchEvent};

/// The longest sleep for an item that is not due. Timers do not follow changes of the wall clock.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

pub(super) struct Backlog {
    /// Pinned to the session of the watches.
    pub(super) store: Store,
    /// Yields `None` when one of the watches ends.
    notices: BoxStream<'static, Option<Notice>>,
    has_ended: bool,
    needs_listing: bool,
    present: HashSet<String>,
    /// The items that are worth a claim. One that is taken out because somebody holds it comes back
    /// with the event for the end of that claim.
    free: BTreeSet<Place>,
    unusable: BTreeSet<String>,
}

impl Backlog {
    pub(super) async fn new(store: Store) -> Result<Self> {
        let mut watchers = Vec::new();
        for path in [&store.path].into_iter().chain(&store.lock_path) {
            let watcher = store.zk.watcher(path).recursive().await?;
            watchers.push(watcher.map(Some).chain(stream::iter([None])));
        }
        Ok(Self {
            store,
            notices: stream::select_all(watchers).boxed(),
            has_ended: false,
            needs_listing: true,
            present: HashSet::new(),
            free: BTreeSet::new(),
            unusable: BTreeSet::new(),
        })
    }

    /// Whether it has stopped following the queue for good.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended || self.store.zk.session().end_reason().is_some()
    }

    /// The first item that is free and due, by all that this session has been told.
    pub(super) async fn first(&mut self) -> Result<Option<Place>> {
        loop {
            while !self.has_ended
                && let Some(notice) = self.notices.next().now_or_never()
            {
                self.note(notice.flatten());
            }
            if self.has_ended {
                // The next round sets new watches, or finds that the session or the client is over.
                return Err(Error::new(ErrorKind::ConnectionLoss, Outcome::NotSent));
            }
            if !self.needs_listing {
                return Ok(self.free.first().filter(|first| first.delay().is_none()).cloned());
            }
            // Events from before the listing are replayed on it, which ends in the same state.
            self.free = self.store.list().await?.into_iter().collect();
            self.present = self.free.iter().map(|place| place.name.clone()).collect();
            self.unusable.clear();
            self.needs_listing = false;
        }
    }

    /// Waits until [`first`](Self::first) may have another answer.
    pub(super) async fn change(&mut self) {
        let due = self.free.first().map_or(Deadline::Never, |first| {
            Deadline::after(first.delay().unwrap_or_default().min(CLOCK_CHECK))
        });
        if let Some(notice) = due.run(self.notices.next()).await {
            self.note(notice.flatten());
        }
    }

    /// Passes over an item that is held or gone.
    pub(super) fn skip(&mut self, place: &Place) {
        self.free.remove(place);
    }

    /// Passes over an item until its data changes.
    pub(super) fn set_aside(&mut self, place: Place) {
        self.skip(&place);
        self.unusable.insert(place.name);
    }

    pub(super) fn unusable(&self) -> impl Iterator<Item = &str> {
        self.unusable.iter().map(String::as_str)
    }

    fn note(&mut self, notice: Option<Notice>) {
        match notice {
            Some(Notice::Event(event)) => _ = self.apply(&event),
            Some(Notice::Missed(_)) => self.needs_listing = true,
            None => self.has_ended = true,
        }
    }

    /// `None` if the event concerns no item.
    fn apply(&mut self, WatchEvent { kind, path, .. }: &WatchEvent) -> Option<()> {
        let Store { path: queue, lock_path, layout, .. } = &self.store;
        let parent = path.parent()?;
        let is_item = parent == *queue;
        let name = if is_item || lock_path.as_ref() == Some(&parent) {
            path.name()
        } else {
            (path.name() == PIN && parent.parent()? == *queue).then(|| parent.name())?
        };
        let place = layout.place(name)?;
        let is_free = match (is_item, kind) {
            (true, EventKind::Deleted) => {
                self.present.remove(name);
                self.unusable.remove(name);
                false
            }
            (true, _) => {
                self.present.insert(name.into());
                self.unusable.remove(name);
                true
            }
            (false, EventKind::Deleted) => {
                self.present.contains(name) && !self.unusable.contains(name)
            }
            (false, _) => false,
        };
        match is_free {
            true => self.free.insert(place),
            false => self.free.remove(&place),
        };
        Some(())
    }
}
