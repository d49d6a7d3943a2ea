//! Counting the copies of one ledger's entries.
//!
//! The copies are read from each bookie, and their digests are checked. The answers are compared
//! with the ledger's metadata, and give two kinds of result. A [`Hole`] is a run of entries that one
//! bookie lacks. A [`Void`] is a run of entries that no bookie gave.
//!
//! The protocol has a request for the list of a ledger's entries, but we must never send it. A bookie
//! on `SortedLedgerStorage` never frees the index pages that it reads for that list, and hangs once
//! it has no others. One on `DbLedgerStorage` does not answer the request at all.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Admin;
use super::place::Place;
use crate::bookie::Request;
use crate::metadata::Versioned;
use crate::model::entry::Seal;
use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieError, BookieId, EntryId, Error, LedgerMetadata, Result};

/// How many entries are checked at a time.
const CHUNK: i64 = 4096;
/// How many reads are in flight. Their bytes are limited by each bookie's budget.
const READS_AT_ONCE: usize = 128;
/// After a timeout, a bookie is skipped for this long. Otherwise every ledger would wait for it
/// again.
const SILENCE_MEMORY: Duration = Duration::from_secs(30);

/// A glance reads whole ledgers for as long as their copies fit in this many bytes.
const GLANCE_BYTES: u64 = 256 << 20;
/// Against that limit, each copy counts for its size plus this, for the cost of its request.
const COPY_COST: u64 = 4 << 10;
/// The size assumed for an entry of an open ledger, whose length is not known.
const OPEN_ENTRY_BYTES: u64 = 64 << 10;
/// At how many evenly spaced points a ledger is sampled.
const SAMPLES: i64 = 8;

/// How thoroughly copies are checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Depth {
    /// Read every copy of the ledgers that fit in [`GLANCE_BYTES`], and a sample of the others.
    Glance,
    /// Read every copy.
    Full,
}

/// Counts copies. It remembers across ledgers which bookies do not answer.
pub(super) struct Census {
    admin: Admin,
    depth: Depth,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    silent: BTreeMap<BookieId, (Instant, BookieError)>,
    /// How much of [`GLANCE_BYTES`] is used.
    glanced_bytes: u64,
    /// How many ledgers were only sampled.
    sampled: u64,
}

/// What one ledger lacks.
pub(super) struct Shortfall {
    pub(super) ledger: Versioned,
    /// The last entry that was counted: the ledger's end, or its last confirmed entry.
    pub(super) last: i64,
    pub(super) holes: Vec<Hole>,
    /// Runs of entries of which no copy was found, by rising id.
    pub(super) voids: Vec<Void>,
}

/// Consecutive entries of one place that its bookie lacks, all for the same cause.
pub(super) struct Hole {
    pub(super) place: Place,
    pub(super) bookie: BookieId,
    pub(super) cause: BookieError,
    /// The first and the last entry. It is `None` for a place that has no entries but is a problem
    /// anyway: its bookie has left the cluster, or does not answer while the ledger is open.
    pub(super) entries: Option<RangeInclusive<i64>>,
    pub(super) count: u64,
}

/// Consecutive entries of which no bookie gave a copy.
pub(super) struct Void {
    pub(super) entries: RangeInclusive<i64>,
    /// Whether the entries are lost for good. If not, a bookie that did not answer may have them.
    pub(super) is_lost: bool,
}

impl Shortfall {
    /// The error that a recovery would get, if too few bookies of an open ledger answer to find its
    /// end.
    pub(super) fn hidden_end(&self) -> Option<Error> {
        let ledger = &self.ledger.metadata;
        let without = |is_out: fn(&BookieError) -> bool| {
            let holes = self.holes.iter().filter(|it| it.place.end.is_none() && is_out(&it.cause));
            let out: BTreeMap<_, _> = holes.map(|hole| (hole.place.position, hole)).collect();
            let failures = out.values().map(|it| (it.bookie.clone(), it.cause.clone())).collect();
            (!ledger.quorum.is_covered(|position| !out.contains_key(&position)))
                .then_some(Error::TooFewAnswers { ledger: ledger.id, failures })
        };
        without(|cause| *cause == BookieError::Gone)
            .or_else(|| without(|cause| *cause == BookieError::Gone || cause.is_outage()))
    }

    pub(super) fn void_at(&self, entry: i64) -> Option<&Void> {
        let index = self.voids.partition_point(|void| *void.entries.end() < entry);
        self.voids.get(index).filter(|void| void.entries.contains(&entry))
    }
}

impl Census {
    pub(super) async fn new(admin: &Admin, depth: Depth) -> Result<Self> {
        admin.cluster.registry.refresh().await?;
        Ok(Self { admin: admin.clone(), depth, memory: Mutex::default() })
    }

    /// How many ledgers were only sampled.
    pub(super) fn sampled(&self) -> u64 {
        self.memory.lock().sampled
    }

    /// Returns the ledger's missing copies, or `None` if it has them all, and its number of
    /// entries.
    ///
    /// A writer or a repair may change the ledger's bookies during the count. So if copies are
    /// missing, the metadata is read again, and the count is repeated if it has changed.
    pub(super) async fn take(&self, seen: &LedgerMetadata) -> Result<(Option<Shortfall>, u64)> {
        let cluster = &self.admin.cluster;
        let last = self.last_entry(seen).await;
        let stride = self.stride(seen, last);
        let (mut holes, mut voids) = self.count(seen, last, stride).await;
        let (mut counted, mut may_be_early) = (seen.clone(), !seen.is_closed());
        let entries = (last + 1).cast_unsigned();
        while !holes.is_empty() {
            let ledger = cluster.store.load(seen.id).await?;
            let is_awaited = |hole: &Hole| {
                hole.place.end.is_none()
                    && hole.cause == BookieError::Absent
                    && seen.quorum.ack_quorum() < seen.quorum.write_quorum()
            };
            if std::mem::take(&mut may_be_early) && holes.iter().any(is_awaited) {
                // The copies beyond the ack quorum may still be on their way.
                sleep(cluster.settings.patience().min(Duration::from_secs(1))).await;
            } else if *ledger.metadata == counted {
                return Ok((Some(Shortfall { ledger, last, holes, voids }), entries));
            }
            counted = LedgerMetadata::clone(&ledger.metadata);
            (holes, voids) = self.count(&counted, last, stride).await;
        }
        Ok((None, entries))
    }

    /// The end of a closed ledger, or the last entry that any bookie knows to be confirmed.
    async fn last_entry(&self, ledger: &LedgerMetadata) -> i64 {
        if let Some(end) = ledger.end() {
            return end;
        }
        let ask = async |bookie| {
            self.obstacle(bookie).map_or(Some(()), |_| None)?;
            let answer = self
                .admin
                .cluster
                .ask(bookie, ledger.id, Request::Read { entry: -1 })
                .await
                .inspect_err(|error| self.note_silence(bookie, error))
                .ok()?;
            let published = answer.confirmed.filter(|confirmed| *confirmed < MAX_ENTRY_ID);
            let newest = answer.into_entry().and_then(|stored| ledger.seal().verify_any(stored));
            published.max(newest.ok().map(|entry| entry.confirmed()))
        };
        let answers = join_all(ledger.last_fragment().ensemble.iter().map(ask)).await;
        answers.into_iter().flatten().fold(ledger.confirmed(), i64::max)
    }

    /// The distance between the points at which a ledger is read. It is 1 if every entry is read.
    fn stride(&self, ledger: &LedgerMetadata, last: i64) -> i64 {
        let stride = (last + 1) / SAMPLES;
        if self.depth == Depth::Full || stride <= ledger.quorum.ensemble_size() as i64 {
            return 1;
        }
        let entries = (last + 1).cast_unsigned();
        let length = ledger.length().unwrap_or(entries.saturating_mul(OPEN_ENTRY_BYTES));
        let cost = (length.saturating_add(entries.saturating_mul(COPY_COST)))
            .saturating_mul(ledger.quorum.write_quorum() as u64);
        let mut memory = self.memory.lock();
        if cost <= GLANCE_BYTES - memory.glanced_bytes {
            memory.glanced_bytes += cost;
            return 1;
        }
        memory.sampled += 1;
        stride
    }

    async fn count(
        &self,
        ledger: &LedgerMetadata,
        last: i64,
        stride: i64,
    ) -> (Vec<Hole>, Vec<Void>) {
        // Each point has one entry for each write set, so that every bookie is asked.
        let is_sampled = |entry| entry % stride < ledger.quorum.ensemble_size() as i64;
        let (seal, mut tally) = (ledger.seal(), Tally::default());
        for places in ledger.places().chunks(ledger.quorum.ensemble_size()) {
            let ensemble = &ledger.fragments[places[0].fragment].ensemble;
            let end = places[0].end.map_or(last, |end| end.min(last));
            let members = Vec::from_iter(places.iter().zip(ensemble).map(|(&place, bookie)| {
                let mut entries = place.entries_up_to(end);
                let edges = [entries.next(), entries.next_back()];
                Member { place, bookie, obstacle: self.obstacle(bookie), edges }
            }));
            for first in (places[0].start..=end).step_by(CHUNK as usize) {
                let entries = first..=end.min(first + CHUNK - 1);
                let read = self.read(ledger, &seal, &members, entries.clone(), &is_sampled).await;
                entries.for_each(|entry| tally.add(ledger, &members, entry, &read));
                tokio::task::yield_now().await;
            }
            tally.end_fragment(&members);
        }
        (tally.holes, tally.voids)
    }

    /// Reads the sampled copies, and the first and last of each place. Returns the failures, by entry
    /// and by position in the ensemble.
    async fn read(
        &self,
        ledger: &LedgerMetadata,
        seal: &Seal,
        members: &[Member<'_>],
        entries: RangeInclusive<i64>,
        is_sampled: &(impl Fn(i64) -> bool + Sync),
    ) -> BTreeMap<(i64, usize), BookieError> {
        let mut wanted = Vec::new();
        for entry in entries {
            let positions = ledger.quorum.write_set(entry);
            let reads = |member: &Member<'_>| {
                member.obstacle.is_none()
                    && (is_sampled(entry) || member.edges.contains(&Some(entry)))
            };
            wanted.extend(positions.filter(|at| reads(&members[*at])).map(|at| (entry, at)));
        }
        let read = |(entry, position): (i64, usize)| async move {
            let bookie = members[position].bookie;
            let error = match self.obstacle(bookie) {
                Some(error) => error,
                None => self.admin.cluster.read_copy(bookie, ledger.id, seal, entry).await.err()?,
            };
            self.note_silence(bookie, &error);
            Some(((entry, position), error))
        };
        let failures = stream::iter(wanted).map(read).buffer_unordered(READS_AT_ONCE);
        failures.filter_map(std::future::ready).collect().await
    }

    /// The error to assume without asking, if the bookie is gone, stopped, or has timed out
    /// recently.
    fn obstacle(&self, bookie: &BookieId) -> Option<BookieError> {
        let cluster = &self.admin.cluster;
        if cluster.registry.is_gone(bookie) {
            return Some(BookieError::Gone);
        }
        if cluster.registry.is_read_only(bookie).is_none() {
            return Some(BookieError::Unreachable("it is not running".into()));
        }
        let memory = self.memory.lock();
        let (since, error) = memory.silent.get(bookie)?;
        (since.elapsed() < SILENCE_MEMORY).then(|| error.clone())
    }

    fn note_silence(&self, bookie: &BookieId, error: &BookieError) {
        if *error == BookieError::Timeout && self.obstacle(bookie).is_none() {
            self.memory.lock().silent.insert(bookie.clone(), (Instant::now(), error.clone()));
        }
    }
}

struct Member<'a> {
    place: Place,
    bookie: &'a BookieId,
    /// Why the bookie is not asked at all.
    obstacle: Option<BookieError>,
    /// The first and the last entry of the place.
    edges: [Option<i64>; 2],
}

impl Member<'_> {
    fn hole(&self, cause: &BookieError, entry: Option<i64>) -> Hole {
        let (place, bookie, cause) = (self.place, self.bookie.clone(), cause.clone());
        let (entries, count) = (entry.map(|entry| entry..=entry), entry.is_some().into());
        Hole { place, bookie, cause, entries, count }
    }
}

/// Joins the findings about single entries into runs.
#[derive(Default)]
struct Tally {
    holes: Vec<Hole>,
    voids: Vec<Void>,
    /// For each position in the ensemble, the hole that the next entry may extend.
    growing: BTreeMap<usize, Hole>,
}

impl Tally {
    fn add(
        &mut self,
        ledger: &LedgerMetadata,
        members: &[Member<'_>],
        entry: i64,
        read: &BTreeMap<(i64, usize), BookieError>,
    ) {
        let (mut has_copy, mut is_lost) = (false, true);
        for position in ledger.quorum.write_set(entry) {
            let member = &members[position];
            let cause = member.obstacle.as_ref().or_else(|| read.get(&(entry, position)));
            has_copy |= cause.is_none();
            is_lost &= cause.is_some_and(BookieError::is_loss);
            match (self.growing.entry(position), cause) {
                (Slot::Occupied(mut hole), Some(cause)) if hole.get().cause == *cause => {
                    let hole = hole.get_mut();
                    hole.entries = hole.entries.take().map(|so_far| *so_far.start()..=entry);
                    hole.count += 1;
                }
                (Slot::Occupied(mut hole), Some(cause)) => {
                    self.holes.push(hole.insert(member.hole(cause, Some(entry))));
                }
                (Slot::Occupied(hole), None) => self.holes.push(hole.remove()),
                (Slot::Vacant(slot), Some(cause)) => {
                    _ = slot.insert(member.hole(cause, Some(entry)))
                }
                (Slot::Vacant(_), None) => {}
            }
        }
        match self.voids.last_mut() {
            _ if has_copy => {}
            Some(void) if *void.entries.end() + 1 == entry && void.is_lost == is_lost => {
                void.entries = *void.entries.start()..=entry;
            }
            _ => self.voids.push(Void { entries: entry..=entry, is_lost }),
        }
    }

    fn end_fragment(&mut self, members: &[Member<'_>]) {
        self.holes.extend(std::mem::take(&mut self.growing).into_values());
        for member in members.iter().filter(|member| member.edges[0].is_none()) {
            if let Some(cause) = &member.obstacle
                && (*cause == BookieError::Gone || member.place.end.is_none())
            {
                self.holes.push(member.hole(cause, None));
            }
        }
    }
}

pub(super) fn ids(entries: &RangeInclusive<i64>) -> RangeInclusive<EntryId> {
    EntryId::at(*entries.start())..=EntryId::at(*entries.end())
}
