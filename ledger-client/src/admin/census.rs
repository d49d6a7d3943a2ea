//! Counting the copies of one ledger's entries.
//!
//! Each bookie is asked for a list of the entries that it has, or its entries are read one by one.
//! The answers are compared with the ledger's metadata, and give two kinds of result. A [`Hole`] is
//! a run of entries that one bookie lacks. A [`Void`] is a run of entries that no bookie gave.

use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Admin;
use super::place::Place;
use crate::bookie::{Listing, Request};
use crate::metadata::Versioned;
use crate::model::entry::Seal;
use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieError, BookieId, EntryId, Error, LedgerId, LedgerMetadata, Result};

/// How many entries are checked at a time.
const CHUNK: i64 = 4096;
/// How many reads are in flight. Their bytes are limited by each bookie's budget.
const READS_AT_ONCE: usize = 128;
/// After a timeout, a bookie is skipped for this long. Otherwise every ledger would wait for it
/// again.
const SILENCE_MEMORY: Duration = Duration::from_secs(30);

/// How thoroughly copies are checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Depth {
    /// Trust the bookie's list of entries. If it gives none, read only the first and last entry of
    /// each place.
    Glance,
    /// Trust the bookie's list of entries. If it gives none, read every entry.
    Lists,
    /// Read every entry, and check its digest.
    Digests,
}

/// Counts copies. It remembers across ledgers which bookies do not answer, and which give no lists.
pub(super) struct Census {
    admin: Admin,
    depth: Depth,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    silent: BTreeMap<BookieId, (Instant, BookieError)>,
    /// Whether each bookie can send lists. A bookie is missing here until that is known.
    lists: BTreeMap<BookieId, bool>,
    /// The bookies that gave no list for some ledger.
    unlisted: BTreeSet<BookieId>,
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

enum Source {
    Listed(Listing),
    Read,
    Edges,
    Failed(BookieError),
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

    pub(super) fn unlisted(&self) -> Vec<BookieId> {
        self.memory.lock().unlisted.iter().cloned().collect()
    }

    /// Returns the ledger's missing copies, or `None` if it has them all, and its number of
    /// entries.
    ///
    /// A writer or a repair may change the ledger's bookies during the count. So if copies are
    /// missing, the metadata is read again, and the count is repeated if it has changed.
    pub(super) async fn take(&self, seen: &LedgerMetadata) -> Result<(Option<Shortfall>, u64)> {
        let cluster = &self.admin.cluster;
        let last = self.last_entry(seen).await;
        let (mut holes, mut voids) = self.count(seen, last).await;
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
            (holes, voids) = self.count(&counted, last).await;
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
                .ok()?;
            let published = answer.confirmed.filter(|confirmed| *confirmed < MAX_ENTRY_ID);
            let newest = answer.into_entry().and_then(|stored| ledger.seal().verify_any(stored));
            published.max(newest.ok().map(|entry| entry.confirmed()))
        };
        let answers = join_all(ledger.last_fragment().ensemble.iter().map(ask)).await;
        answers.into_iter().flatten().fold(ledger.confirmed(), i64::max)
    }

    async fn count(&self, ledger: &LedgerMetadata, last: i64) -> (Vec<Hole>, Vec<Void>) {
        let members = ledger.fragments.iter().flat_map(|fragment| &fragment.ensemble);
        let bookies: BTreeSet<_> = members.collect();
        let sources =
            join_all(bookies.iter().map(|bookie| self.source(bookie, ledger, last))).await;
        let sources: BTreeMap<_, _> = bookies.into_iter().zip(sources).collect();
        let (seal, mut tally) = (ledger.seal(), Tally::default());
        for places in ledger.places().chunks(ledger.quorum.ensemble_size()) {
            let ensemble = &ledger.fragments[places[0].fragment].ensemble;
            let end = places[0].end.map_or(last, |end| end.min(last));
            let members = Vec::from_iter(places.iter().zip(ensemble).map(|(&place, bookie)| {
                let mut entries = place.entries_up_to(end);
                let edges = [entries.next(), entries.next_back()];
                Member { place, bookie, source: &sources[bookie], edges }
            }));
            for first in (places[0].start..=end).step_by(CHUNK as usize) {
                let entries = first..=end.min(first + CHUNK - 1);
                let read = self.read(ledger, &seal, &members, entries.clone()).await;
                entries.for_each(|entry| tally.add(ledger, &members, entry, &read));
                tokio::task::yield_now().await;
            }
            tally.end_fragment(&members);
        }
        (tally.holes, tally.voids)
    }

    /// Reads the copies on bookies that gave no list. Returns the failures, by entry and by
    /// position in the ensemble.
    async fn read(
        &self,
        ledger: &LedgerMetadata,
        seal: &Seal,
        members: &[Member<'_>],
        entries: RangeInclusive<i64>,
    ) -> BTreeMap<(i64, usize), BookieError> {
        let mut wanted = Vec::new();
        for entry in entries {
            let positions = ledger.quorum.write_set(entry);
            wanted.extend(positions.filter(|at| members[*at].reads(entry)).map(|at| (entry, at)));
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

    async fn source(&self, bookie: &BookieId, ledger: &LedgerMetadata, last: i64) -> Source {
        if let Some(error) = self.obstacle(bookie) {
            return Source::Failed(error);
        }
        if self.depth == Depth::Digests || last < 0 {
            return Source::Read;
        }
        let (quorum, limit) = (ledger.quorum, self.admin.cluster.settings.max_entry_size());
        let is_striped = quorum.write_quorum() < quorum.ensemble_size();
        let runs =
            if is_striped { last.cast_unsigned() / quorum.ensemble_size() as u64 } else { 1 };
        // A reply that exceeds the frame limit would end the connection.
        if Listing::size(runs) < limit as u64
            && self.memory.lock().lists.get(bookie) != Some(&false)
            && let Some(source) = self.list(bookie, ledger.id).await
        {
            return source;
        }
        self.memory.lock().unlisted.insert(bookie.clone());
        if self.depth == Depth::Glance { Source::Edges } else { Source::Read }
    }

    /// Asks the bookie for its list of entries. `None` means that it gave none, but answers other
    /// requests.
    async fn list(&self, bookie: &BookieId, ledger: LedgerId) -> Option<Source> {
        let answer = self.admin.cluster.ask(bookie, ledger, Request::List).await;
        match answer.and_then(|answer| Listing::decode(&answer.into_entry()?)) {
            Ok(listing) => {
                self.memory.lock().lists.insert(bookie.clone(), true);
                Some(Source::Listed(listing))
            }
            Err(BookieError::Absent) => Some(Source::Listed(Listing::default())),
            // `DbLedgerStorage` fails on this request without a reply (BookKeeper #2078).
            Err(error) => match self.admin.cluster.ask(bookie, ledger, Request::Disks).await {
                Ok(_) => {
                    if matches!(error, BookieError::Timeout | BookieError::Unsupported) {
                        self.memory.lock().lists.entry(bookie.clone()).or_insert(false);
                    }
                    None
                }
                Err(error) => {
                    self.note_silence(bookie, &error);
                    Some(Source::Failed(error))
                }
            },
        }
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
    source: &'a Source,
    /// The first and the last entry of the place.
    edges: [Option<i64>; 2],
}

impl Member<'_> {
    fn reads(&self, entry: i64) -> bool {
        match self.source {
            Source::Read => true,
            Source::Edges => self.edges.contains(&Some(entry)),
            Source::Listed(_) | Source::Failed(_) => false,
        }
    }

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
            let cause = match member.source {
                Source::Listed(list) => (!list.contains(entry)).then_some(&BookieError::Absent),
                Source::Failed(error) => Some(error),
                Source::Read | Source::Edges => read.get(&(entry, position)),
            };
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
            if let Source::Failed(cause) = member.source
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
