//! Reads a ledger from some entry on, following its metadata and, when tailing, its writer.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::fetcher::Fetcher;
use super::{Event, Machine, World, earliest};
use crate::bookie::{Reply, Request, Tag};
use crate::metadata::{Version, Versioned};
use crate::model::backoff::Backoff;
use crate::model::entry::Seal;
use crate::model::ids::MAX_ENTRY_ID;
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, Entry, EntryId, Error, Result};

/// How long a bookie holds a poll when nothing is confirmed.
const LONG_POLL: Duration = Duration::from_secs(5);
/// The longest time between polls of a bookie that answers at once with no news. It does so when
/// the ledger is fenced, and when this client has too many long polls open.
const MAX_POLL_PAUSE: Duration = Duration::from_millis(250);
/// The longest time between polls of a bookie that is down or has no entry of the ledger. Our
/// writers announce a late first entry through the metadata, which ends this pause early. Java's do
/// not.
const MAX_FAILED_POLL_PAUSE: Duration = Duration::from_secs(1);
/// How often an idle tail asks a bookie for the last add confirmed that it has on disk.
const DISK_RECHECK: Duration = Duration::from_secs(60);

/// Where a reader stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Until {
    /// After this entry, whether or not it is confirmed.
    Entry(i64),
    /// Before the first entry that no replica has.
    Absent,
    /// At the end of the ledger, once it is closed. Only confirmed entries are read, and outages
    /// are waited out.
    Closed,
}

/// One stream of entries from a ledger.
///
/// A [`Fetcher`] reads the entries. This type tells it how far it may go, and deals with entries that
/// no replica returns. It then reads the metadata again, as the entry may have moved, and gives every
/// replica one more try. A tail keeps trying for as long as one of the replicas is out of reach.
///
/// A tail of an open ledger also long-polls the bookies for a higher last add confirmed, and never
/// reads past it. No reader returns an entry past the end of a closed ledger.
pub(crate) struct Reader {
    ledger: Versioned,
    confirmed: i64,
    until: Until,
    fetcher: Fetcher,
    pollers: Vec<Poller>,
    refresh: Refresh,
    refresh_backoff: Backoff,
    /// When a tail asks again for an entry whose bookies are away.
    retry_at: Option<Instant>,
    retry_backoff: Backoff,
    /// The last entry that every replica failed and that was requested again, with the version of
    /// the metadata at that time. If it fails again under the same version, the read fails.
    retried: Option<(i64, Version)>,
    failure: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Refresh {
    Idle,
    Loading,
    Due(Instant),
}

/// Long-polls one bookie for a higher last add confirmed. Every bookie of the ensemble is polled,
/// because the writer sends each new value only to one write set.
struct Poller {
    bookie: BookieId,
    in_flight: bool,
    sent_at: Instant,
    pause: Duration,
    backoff: Backoff,
    /// Whether the bookie said at its last poll that it has no entry of the ledger.
    lacks_ledger: bool,
    /// Whether the last poll succeeded. If not, the next is a short poll. The bookie may have
    /// restarted, and a long poll would delay the question about its disk by its whole length.
    has_answered: bool,
    /// Whether its last poll failed in TLS or SASL.
    is_refused: bool,
    /// When the bookie was last asked what it has on disk, and the last add confirmed that we knew
    /// then.
    asked_disk: Option<(i64, Instant)>,
}

impl Poller {
    fn hurry(&mut self) {
        self.pause = Duration::ZERO;
        self.backoff.reset();
    }
}

impl Reader {
    pub(crate) fn start(
        ledger: Versioned,
        seal: Seal,
        confirmed: i64,
        (first, until): (i64, Until),
        settings: &Settings,
        world: &mut dyn World,
    ) -> Self {
        let mut reader = Self {
            confirmed: confirmed.max(ledger.metadata.confirmed()),
            ledger,
            until,
            fetcher: Fetcher::new(seal, first, settings),
            pollers: Vec::new(),
            refresh: Refresh::Idle,
            refresh_backoff: Backoff::default(),
            retry_at: None,
            retry_backoff: Backoff::default(),
            retried: None,
            failure: None,
        };
        reader.progress(world);
        reader
    }

    pub(crate) fn ledger(&self) -> &Versioned {
        &self.ledger
    }

    pub(crate) fn confirmed(&self) -> i64 {
        self.confirmed
    }

    /// Reads the metadata again, because it may have changed.
    pub(crate) fn refresh(&mut self, world: &mut dyn World) {
        world.load();
        self.refresh = Refresh::Loading;
    }

    /// The next entry. After an error or the last entry, it returns `None`.
    pub(crate) fn poll_entry(&mut self, world: &mut dyn World) -> Poll<Option<Result<Entry>>> {
        let next = self.fetcher.next();
        if self.end().is_some_and(|end| end < next) {
            // The ledger may have been closed, short of the range, since the read began.
            let until = std::mem::replace(&mut self.until, Until::Entry(-1));
            let is_short = matches!(until, Until::Entry(last) if next <= last);
            let (ledger, entry) = (self.ledger.metadata.id, EntryId::at(next));
            return Poll::Ready(is_short.then_some(Err(Error::NoSuchEntry { ledger, entry })));
        }
        if let Some(entry) = self.fetcher.pop() {
            if !self.fetcher.is_mid_batch() {
                self.retry_backoff.reset();
                self.progress(world);
            }
            return Poll::Ready(Some(Ok(entry)));
        }
        let Some(error) = self.failure.take() else { return Poll::Pending };
        let is_end = self.until == Until::Absent && matches!(error, Error::NoSuchEntry { .. });
        self.stop();
        Poll::Ready((!is_end).then_some(Err(error)))
    }

    /// Ends the stream, so that the next poll returns `None`.
    pub(crate) fn stop(&mut self) {
        self.until = Until::Entry(-1);
    }

    /// The last entry to deliver, if that is known. Bookies may hold entries beyond the end of a
    /// closed ledger, which are not part of it.
    fn end(&self) -> Option<i64> {
        let closed_at = self.ledger.metadata.end();
        match self.until {
            Until::Entry(last) => Some(closed_at.map_or(last, |end| end.min(last))),
            Until::Absent | Until::Closed => closed_at,
        }
    }

    fn is_following(&self) -> bool {
        self.until == Until::Closed && !self.ledger.metadata.is_closed()
    }

    fn progress(&mut self, world: &mut dyn World) {
        if self.failure.is_some() {
            return;
        }
        let limit = if self.is_following() { Some(self.confirmed) } else { self.end() };
        self.fetcher.fill(limit.unwrap_or(MAX_ENTRY_ID), &self.ledger.metadata, world);
        if self.retry_at.take_if(|at| *at <= world.now()).is_some() {
            self.fetcher.retry(&self.ledger.metadata, world);
        }
        let is_new_dead_end = self.retry_at.is_none() && self.fetcher.dead_end().is_some();
        // The retry does not wait for the metadata to be read again, as ZooKeeper may be away too.
        if is_new_dead_end && self.is_in_outage() {
            self.retry_at = Some(world.now() + self.retry_backoff.pause());
        }
        let must_refresh = match self.refresh {
            // The entry may have moved, or lie in a fragment that is newer than the metadata.
            Refresh::Idle => is_new_dead_end,
            Refresh::Loading => false,
            Refresh::Due(at) => at <= world.now(),
        };
        if must_refresh {
            self.refresh(world);
        }
        if self.wants_news() {
            self.poll_bookies(world);
        }
    }

    /// Whether this is a tail whose next entry may be on a bookie that is away.
    fn is_in_outage(&self) -> bool {
        let mut failures = self.fetcher.dead_end().into_iter().flatten();
        self.until == Until::Closed && failures.any(|(_, error)| error.is_outage())
    }

    fn wants_news(&self) -> bool {
        self.is_following() && self.confirmed < self.fetcher.unrequested()
    }

    fn poll_bookies(&mut self, world: &mut dyn World) {
        let (now, ensemble) = (world.now(), &self.ledger.metadata.last_fragment().ensemble);
        self.pollers.retain(|poller| poller.in_flight || ensemble.contains(&poller.bookie));
        for bookie in ensemble {
            if !self.pollers.iter().any(|poller| poller.bookie == *bookie) {
                self.pollers.push(Poller {
                    bookie: bookie.clone(),
                    in_flight: false,
                    sent_at: now,
                    pause: Duration::ZERO,
                    backoff: Backoff::default(),
                    lacks_ledger: false,
                    has_answered: false,
                    is_refused: false,
                    asked_disk: None,
                });
            }
        }
        for poller in &mut self.pollers {
            if !poller.in_flight && poller.sent_at + poller.pause <= now {
                (poller.in_flight, poller.sent_at) = (true, now);
                let wait = poller.has_answered.then_some(LONG_POLL);
                world.send(&poller.bookie, Request::Poll { previous: self.confirmed, wait });
            }
        }
    }

    fn handle_poll(&mut self, previous: i64, reply: Reply, world: &mut dyn World) {
        if matches!(reply.result, Err(BookieError::Unauthorized)) {
            let ledger = self.ledger.metadata.id;
            self.failure = Some(Error::Unauthorized { ledger, bookie: reply.bookie });
            return;
        }
        let is_refused = matches!(reply.result, Err(BookieError::Handshake(_)));
        let lacks_ledger = matches!(reply.result, Err(BookieError::Absent));
        let mut others = self.pollers.iter().filter(|poller| poller.bookie != reply.bookie);
        let answer = match reply.result {
            Err(source) if is_refused && others.all(|poller| poller.is_refused) => {
                let ledger = self.ledger.metadata.id;
                self.failure = Some(Error::Bookie { ledger, bookie: reply.bookie, source });
                return;
            }
            result => result.ok(),
        };
        let confirmed = answer.as_ref().and_then(|answer| answer.confirmed);
        let news = confirmed.filter(|confirmed| (previous + 1..MAX_ENTRY_ID).contains(confirmed));
        if let Some(poller) = self.pollers.iter_mut().find(|poller| poller.bookie == reply.bookie) {
            // A bookie answers polls from memory. After a restart or a long idle time, its memory
            // lacks the value that the writer has published. `ReadLac` makes it look on its disk.
            let now = world.now();
            poller.asked_disk.take_if(|(known, at)| {
                answer.is_none() || *known != previous || now >= *at + DISK_RECHECK
            });
            if answer.is_some() && news.is_none() && poller.asked_disk.is_none() {
                poller.asked_disk = Some((previous, now));
                world.send(&reply.bookie, Request::ReadLac);
            }
            let was_probe = !std::mem::replace(&mut poller.has_answered, answer.is_some());
            (poller.in_flight, poller.is_refused) = (false, is_refused);
            poller.lacks_ledger = lacks_ledger;
            let longest = if answer.is_some() { MAX_POLL_PAUSE } else { MAX_FAILED_POLL_PAUSE };
            if news.is_some() || (was_probe && answer.is_some()) {
                poller.hurry();
            } else {
                poller.pause = poller.backoff.pause().min(longest);
            }
        }
        if let Some(news) = news.filter(|_| self.is_following()) {
            // The writer is at work, so the bookies that had no entry may have one now.
            self.pollers.iter_mut().filter(|poller| poller.lacks_ledger).for_each(Poller::hurry);
            self.confirmed = self.confirmed.max(news);
            if self.fetcher.unrequested() == previous + 1
                && let Some(stored) = answer.and_then(|answer| answer.into_entry().ok())
            {
                self.fetcher.offer(stored);
            }
        }
    }

    fn handle_published(&mut self, reply: Reply) {
        if let Some(body) = reply.result.ok().and_then(|answer| answer.explicit_lac)
            && let Ok(published) = self.fetcher.seal.verify_explicit_lac(&body)
            && self.is_following()
        {
            self.confirmed = self.confirmed.max(published);
        }
    }

    fn handle_loaded(&mut self, loaded: Result<Versioned>, world: &mut dyn World) {
        self.refresh = Refresh::Idle;
        match loaded.and_then(|fresh| self.ledger.same_ledger(fresh)) {
            Ok(fresh) if fresh.version > self.ledger.version => {
                let floor = fresh.metadata.confirmed();
                self.confirmed = fresh.metadata.end().unwrap_or(self.confirmed.max(floor));
                self.ledger = fresh;
                self.pollers.iter_mut().for_each(Poller::hurry);
                self.retry_at = self.retry_at.map(|_| world.now());
            }
            Ok(_) => {}
            Err(error) if error.is_transient() && self.until == Until::Closed => {
                self.refresh = Refresh::Due(world.now() + self.refresh_backoff.pause());
                return;
            }
            Err(error) => {
                self.failure = Some(error);
                return;
            }
        }
        self.refresh_backoff.reset();
        let Some(failures) = self.fetcher.dead_end().filter(|_| !self.is_in_outage()) else {
            return;
        };
        let round = (self.fetcher.next(), self.ledger.version);
        if self.retried.replace(round) != Some(round) {
            self.fetcher.retry(&self.ledger.metadata, world);
            return;
        }
        let (ledger, entry) = (self.ledger.metadata.id, EntryId::at(round.0));
        let all_deny = failures.iter().all(|(_, error)| *error == BookieError::Absent);
        self.failure = Some(if all_deny && round.0 > self.confirmed {
            Error::NoSuchEntry { ledger, entry }
        } else {
            Error::Unreadable { ledger, entry, failures: failures.to_vec() }
        });
    }
}

impl Machine for Reader {
    fn handle(&mut self, event: Event, world: &mut dyn World) {
        match event {
            Event::Reply(reply) => match reply.tag {
                Tag::Read(first) | Tag::Batch(first) => {
                    self.fetcher.handle_reply(first, reply, &self.ledger.metadata, world);
                }
                Tag::Poll(previous) => self.handle_poll(previous, reply, world),
                Tag::ReadLac => self.handle_published(reply),
                _ => {}
            },
            Event::Loaded(loaded) => self.handle_loaded(loaded, world),
            // Only a tick is sure to come after all replies that have arrived. If lateness were
            // judged at other events, a busy consumer would make the bookies seem slow.
            Event::Tick => self.fetcher.speculate(&self.ledger.metadata, world),
            Event::Stored(_) => {}
        }
        self.progress(world);
    }

    fn deadline(&self) -> Option<Instant> {
        if self.failure.is_some() {
            return None;
        }
        let refresh = if let Refresh::Due(at) = self.refresh { Some(at) } else { None };
        let idle = self.pollers.iter().filter(|poller| !poller.in_flight && self.wants_news());
        let poll = idle.map(|poller| poller.sent_at + poller.pause).min();
        earliest([self.fetcher.deadline(), refresh, self.retry_at, poll])
    }
}
