//! What one consumer knows about its queue during one session.
//!
//! The backlog lists the queue once, and then follows a persistent watch on the queue and on its
//! lock path. So taking an item costs the same however long the queue is. If the watch may have
//! missed events, the backlog lists the queue again.
//!
//! Each item that it knows is in one of three states:
//!
//! - *Free:* worth claiming. An item becomes free when it is created, when its data changes, and
//!   when a claim on it is deleted.
//! - *Held:* somebody has a claim on it, as far as we know.
//! - *Unusable:* it does not parse, or an ACL closes it to us. It stays so until its data changes.
//!
//! These states are only hints. The server decides who gets an item, when the claim is made. An
//! item that wrongly counts as free costs one failed claim.
//!
//! The watch sends no event for a node that we may not read at the moment when it changes. So an
//! idle consumer also lists the queue from time to time.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::layout::Place;
use super::spread::Spread;
use super::store::{CLAIM_CHILD, Store};
use crate::{Deadline, Error, ErrorKind, EventKind, Notice, Outcome, Result, WatchEvent, unless};

/// The longest sleep while waiting for an item to fall due. The due time is on the wall clock, and
/// a timer does not notice when that clock is changed.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

/// An idle consumer waits at least this long for each item in the queue before it lists the queue
/// again, so that long queues are listed less often.
const LISTING_COST: Duration = Duration::from_millis(10);

/// How many items [`Backlog::skip_held_items`] checks in one go.
const LOOK_AHEAD: usize = 96;

pub(super) struct Backlog {
    /// Its client is pinned to the session that has the watches.
    pub(super) store: Store,
    /// Yields `None` when one of the watches ends.
    notices: BoxStream<'static, Option<Notice>>,
    has_ended: bool,
    needs_listing: bool,
    next_listing: Deadline,
    /// The names of all items, in any state.
    present: HashSet<String>,
    /// The items that are worth claiming. An item that somebody holds is taken out, and is put back
    /// when the watch reports that the claim has been deleted.
    free: BTreeSet<Place>,
    /// The item that the deletion of a claim has made free most recently. An acknowledgement deletes
    /// the claim and then the item, so the event for this item's own deletion may be on its way.
    last_freed: Option<String>,
    unusable: BTreeSet<String>,
    spread: Spread,
    length: metrics::Gauge,
}

impl Backlog {
    pub(super) async fn new(store: Store) -> Result<Self> {
        let mut watchers = Vec::new();
        for path in [&store.path].into_iter().chain(&store.lock_path) {
            let watcher = store.zk.watcher(path).recursive().await?;
            watchers.push(watcher.map(Some).chain(stream::iter([None])));
        }
        Ok(Self {
            length: store.gauge(),
            store,
            notices: stream::select_all(watchers).boxed(),
            has_ended: false,
            needs_listing: true,
            next_listing: Deadline::Never,
            present: HashSet::new(),
            free: BTreeSet::new(),
            last_freed: None,
            unusable: BTreeSet::new(),
            spread: Spread::new(),
        })
    }

    /// Whether it has stopped following the queue for good.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended || self.store.zk.session().end_reason().is_some()
    }

    /// Applies every watch event that has arrived, and lists the queue if that is needed.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        loop {
            self.note_waiting();
            if self.has_ended {
                // This looks like an outage to the consumer, which therefore tries again. It then
                // sets new watches, or finds that the client has closed.
                return Err(Error::new(ErrorKind::ConnectionLoss, Outcome::NotSent));
            }
            if !self.needs_listing {
                self.length.set(self.present.len() as f64);
                return Ok(());
            }
            self.list().await?;
        }
    }

    /// Rebuilds the state from a listing. Events that arrived during the listing are applied
    /// afterwards, although the listing may already include them. That is harmless, because the
    /// last event for each node decides its state.
    async fn list(&mut self) -> Result<()> {
        let Store { zk, lock_path, .. } = &self.store;
        let locks = lock_path.as_ref().map(|folder| zk.children(folder).send());
        let places = self.store.list().await?;
        let mut locked = HashSet::new();
        if let Some(locks) = locks {
            let listed = unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, locks.await))?;
            locked.extend(listed.flatten().into_iter().flat_map(|listed| listed.names));
        }
        self.present = places.iter().map(|place| place.name.clone()).collect();
        self.unusable.retain(|name| self.present.contains(name));
        let is_free = |it: &Place| !locked.contains(&it.name) && !self.unusable.contains(&it.name);
        self.free = places.into_iter().filter(is_free).collect();
        let by_size = Deadline::after(LISTING_COST * self.present.len() as u32);
        (self.needs_listing, self.next_listing) = (false, zk.watch_deadline().max(by_size));
        Ok(())
    }

    /// The number of free and due items among which the consumer chooses.
    fn choices(&self) -> usize {
        self.free.iter().take(self.spread.width()).take_while(|it| it.delay().is_none()).count()
    }

    /// The item to claim now, if any is free and due.
    pub(super) fn choose(&mut self) -> Option<Place> {
        let choices = self.choices();
        let first = self.free.first().filter(|_| choices > 0)?;
        self.free.iter().nth(self.spread.choose(choices, &first.name)).cloned()
    }

    /// The first item that is free and due, if it comes before `place`.
    pub(super) fn first_before(&self, place: &Place) -> Option<Place> {
        self.free.first().filter(|first| *first < place && first.delay().is_none()).cloned()
    }

    /// The items that may be claimed ahead: those after `taken` that are free and due. There are none
    /// while the consumer is losing races, because other consumers then want the same items.
    pub(super) fn prefetchable(&mut self, taken: &Place) -> impl Iterator<Item = &Place> {
        self.note_waiting();
        let is_allowed = self.spread.width() == 1 && !self.needs_listing;
        let later = self.free.range((Bound::Excluded(taken), Bound::Unbounded));
        later.take_while(move |place| is_allowed && place.delay().is_none())
    }

    /// Waits until there is an item to [`choose`](Self::choose) and it is this consumer's turn.
    pub(super) async fn wait(&mut self) -> Result<()> {
        loop {
            self.catch_up().await?;
            let wake = match self.spread.start(self.choices()) {
                Some(start) if start <= Instant::now() => return Ok(()),
                Some(start) => start.into(),
                None => {
                    let delay = self.free.first().map(|first| first.delay().unwrap_or_default());
                    let due = delay.map(|delay| Deadline::after(delay.min(CLOCK_CHECK)));
                    due.unwrap_or(Deadline::Never).min(self.next_listing)
                }
            };
            match wake.run(self.notices.next()).await {
                Some(notice) => self.note(notice.flatten()),
                None => self.needs_listing = self.next_listing.has_passed(),
            }
        }
    }

    /// Notes that our claim has succeeded. The watch event for that claim removes the item from
    /// `free`.
    pub(super) fn note_won(&mut self, round_trip: Duration) {
        self.spread.note_claim(true, round_trip);
    }

    /// Passes over an item that turned out to be held or gone. Returns `false` if that is no sign of
    /// a rival, because the item only looked free in the middle of an acknowledgement's events.
    pub(super) async fn note_lost(&mut self, place: &Place, round_trip: Duration) -> Result<bool> {
        self.free.remove(place);
        let was_just_freed = self.last_freed.as_ref() == Some(&place.name);
        // If a rival has just beaten us, the event for its claim arrived before the reply to ours.
        // Without such an event, the item was held before we listed the queue.
        let (mut was_race, mut was_claimed) = (false, false);
        while let Some(notice) = self.waiting_notice() {
            if let Some(Notice::Event(event)) = &notice
                && event.path.rsplit('/').take(2).any(|name| name == place.name)
            {
                was_race = true;
                was_claimed |= event.kind == EventKind::Created;
            }
            self.note(notice);
        }
        if was_just_freed && !was_claimed {
            return Ok(false);
        }
        if was_race {
            self.spread.note_claim(false, round_trip);
        } else if self.store.claims_with_child() {
            self.skip_held_items().await?;
        }
        Ok(true)
    }

    /// Checks the next free items for claims, with one batched read. A listing of the queue does
    /// not show which items are held. If one item is held, the next ones often are too, and reading
    /// them together is cheaper than a failed claim on each.
    async fn skip_held_items(&mut self) -> Result<()> {
        let next = Vec::from_iter(self.free.iter().take(LOOK_AHEAD).cloned());
        let lists = self.store.children_of(&next)?.await?;
        for (place, names) in next.iter().zip(lists) {
            if names.is_ok_and(|names| names.iter().any(|name| name == CLAIM_CHILD)) {
                self.free.remove(place);
            }
        }
        Ok(())
    }

    /// Passes over an item until its data changes.
    pub(super) fn set_aside(&mut self, place: Place) {
        self.free.remove(&place);
        self.unusable.insert(place.name);
    }

    pub(super) fn unusable(&self) -> impl Iterator<Item = &str> {
        self.unusable.iter().map(String::as_str)
    }

    /// A notice that has arrived; the inner `None` is the end of a watch.
    fn waiting_notice(&mut self) -> Option<Option<Notice>> {
        if self.has_ended {
            return None;
        }
        self.notices.next().now_or_never().map(Option::flatten)
    }

    fn note_waiting(&mut self) {
        while let Some(notice) = self.waiting_notice() {
            self.note(notice);
        }
    }

    fn note(&mut self, notice: Option<Notice>) {
        match notice {
            Some(Notice::Event(event)) => _ = self.apply(&event),
            Some(Notice::Missed(_)) => {
                self.needs_listing = true;
                self.unusable.clear();
            }
            None => self.has_ended = true,
        }
    }

    /// Updates the state of the item that the event is about. `None` if it is about no item.
    fn apply(&mut self, WatchEvent { kind, path, .. }: &WatchEvent) -> Option<()> {
        let Store { path: queue, lock_path, layout, .. } = &self.store;
        let parent = path.parent()?;
        let is_item = parent == *queue;
        let name = if is_item || lock_path.as_ref() == Some(&parent) {
            path.name()
        } else {
            (path.name() == CLAIM_CHILD && parent.parent()? == *queue).then(|| parent.name())?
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
        if is_free && !is_item {
            self.last_freed = Some(name.into());
        }
        match is_free {
            true => self.free.insert(place),
            false => self.free.remove(&place),
        };
        Some(())
    }
}
