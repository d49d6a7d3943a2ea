//! What a consumer knows of its queue in one session.
//!
//! It lists the queue once and then follows a persistent watch, so an item costs the same however
//! long the queue is. What it knows is only a hint: the claim decides who gets an item.
//!
//! The watch says nothing about a node that is unreadable when it changes, so a consumer with
//! nothing to do lists the queue again from time to time.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::layout::Place;
use super::spread::Spread;
use super::store::{PIN, Store};
use crate::{Deadline, Error, ErrorKind, EventKind, Notice, Outcome, Result, WatchEvent, unless};

/// The longest sleep for an item that is not due. Timers do not follow changes of the wall clock.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

/// How much later an idle consumer lists the queue again, for each item in it.
const LISTING_COST: Duration = Duration::from_millis(10);

/// How many items are checked for a claim at a time.
const PROBE: usize = 96;

pub(super) struct Backlog {
    /// Pinned to the session of the watches.
    pub(super) store: Store,
    /// Yields `None` when one of the watches ends.
    notices: BoxStream<'static, Option<Notice>>,
    has_ended: bool,
    needs_listing: bool,
    next_listing: Deadline,
    present: HashSet<String>,
    /// The items that are worth a claim. One that is taken out because somebody holds it comes back
    /// with the event for the end of that claim.
    free: BTreeSet<Place>,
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
            unusable: BTreeSet::new(),
            spread: Spread::new(),
        })
    }

    /// Whether it has stopped following the queue for good.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended || self.store.zk.session().end_reason().is_some()
    }

    /// Takes in all that this session has been told.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        loop {
            self.note_waiting();
            if self.has_ended {
                // The next round sets new watches, or finds that the session or the client is over.
                return Err(Error::new(ErrorKind::ConnectionLoss, Outcome::NotSent));
            }
            if !self.needs_listing {
                self.length.set(self.present.len() as f64);
                return Ok(());
            }
            self.list().await?;
        }
    }

    /// Events from before the listing are replayed on it, which ends in the same state.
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

    /// Notes that a claim has succeeded. Its own event takes the item out of those that are free.
    pub(super) fn note_won(&mut self, round_trip: Duration) {
        self.spread.note_claim(true, round_trip);
    }

    /// Passes over an item that turned out to be held or gone.
    pub(super) async fn note_lost(&mut self, place: &Place, round_trip: Duration) -> Result<()> {
        self.free.remove(place);
        // The event of a rival's claim comes before the reply to ours.
        let mut was_race = false;
        while let Some(notice) = self.waiting_notice() {
            if let Some(Notice::Event(event)) = &notice {
                was_race |= event.path.rsplit('/').take(2).any(|name| name == place.name);
            }
            self.note(notice);
        }
        if was_race {
            self.spread.note_claim(false, round_trip);
        } else if self.store.pins_items() {
            self.pass_over_pinned().await?;
        }
        Ok(())
    }

    /// A listing does not show which items are held. Where one is, the next ones often are too, and
    /// one look at them all costs less than a claim on each.
    async fn pass_over_pinned(&mut self) -> Result<()> {
        let next = Vec::from_iter(self.free.iter().take(PROBE).cloned());
        let paths = next.iter().map(|place| self.store.path.child(&place.name));
        let lists = self.store.zk.children_many(paths.collect::<Result<Vec<_>>>()?).await?;
        for (place, names) in next.iter().zip(lists) {
            if names.is_ok_and(|names| names.iter().any(|name| name == PIN)) {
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
