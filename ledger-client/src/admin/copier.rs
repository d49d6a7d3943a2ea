//! Copying the entries of a place to a bookie, at a bounded rate.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::census::Shortfall;
use super::inspect::READS_IN_FLIGHT;
use super::ledgers::LEDGERS_AT_ONCE;
use super::place::Place;
use super::progress::Meter;
use super::{Admin, Report};
use crate::bookie::{AddKind, Request};
use crate::metadata::{Versioned, ZooKeeperStore};
use crate::{
    BookieError, BookieId, EntryId, EntryRange, Error, LedgerMetadata, LedgerReader, Result,
};

const ADDS_IN_FLIGHT: usize = 256;

/// What the ledgers of one re-replication or repair share.
pub(super) struct Copier {
    admin: Admin,
    rate: Option<NonZeroU64>,
    pub(super) meter: Meter,
    tally: Mutex<Tally>,
}

struct Tally {
    entries: u64,
    bytes: u64,
    /// The earliest time at which the rate limit allows the next entry.
    next_turn: Instant,
}

impl Copier {
    pub(super) fn new(admin: &Admin, rate: Option<NonZeroU64>, meter: Meter) -> Self {
        let tally = Mutex::new(Tally { entries: 0, bytes: 0, next_turn: Instant::now() });
        Self { admin: admin.clone(), rate, meter, tally }
    }

    /// Adds what was copied to the report. It is an error if any ledger has failed.
    pub(super) fn finish(&self, report: Report) -> Result<Report> {
        let Tally { entries, bytes, .. } = *self.tally.lock();
        Report { entries, bytes, ..report }.into_result()
    }

    /// Copies the entries of `place` to another bookie, and puts that bookie into the ledger's
    /// metadata. Returns the new metadata.
    ///
    /// The new bookie is none of `leaving` or `failed`. If it fails, it is added to `failed` and
    /// another is tried. Entries of which `without` found no copy are skipped.
    pub(super) async fn replace(
        &self,
        (store, ledger): (&ZooKeeperStore, &Versioned),
        place: Place,
        leaving: &[BookieId],
        failed: &mut Vec<(BookieId, BookieError)>,
        without: Option<&Shortfall>,
    ) -> Result<Versioned> {
        let cluster = &self.admin.cluster;
        let members = &ledger.metadata.fragments[place.fragment].ensemble;
        let mut kept: Vec<_> = members.iter().cloned().map(Some).collect();
        kept[place.position] = None;
        loop {
            let gone = leaving.iter().map(|bookie| (bookie.clone(), BookieError::Absent));
            let excluded: Vec<_> = gone.chain(failed.iter().cloned()).collect();
            let newcomer = match cluster.fill(ledger.metadata.quorum, &kept, &excluded) {
                Ok(mut ensemble) => ensemble.swap_remove(place.position),
                Err(mut shortage) => {
                    let running = cluster.bookies().into_iter();
                    let staying = running.filter(|b| !b.is_read_only && !leaving.contains(&b.id));
                    shortage.writable = staying.count();
                    shortage.left_out.retain(|(bookie, _)| !leaving.contains(bookie));
                    return Err(shortage.into());
                }
            };
            match self.copy(ledger, place, &newcomer, without).await {
                Ok(()) => return swap(store, ledger.clone(), place, &newcomer).await,
                Err(Error::Bookie { bookie, source, .. }) if bookie == newcomer => {
                    failed.push((bookie, source))
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Copies the entries of `place` to the bookie `to`. The place must have an end, and its
    /// entries must be confirmed up to there. Entries of which `without` found no copy are skipped.
    pub(super) async fn copy(
        &self,
        ledger: &Versioned,
        place: Place,
        to: &BookieId,
        without: Option<&Shortfall>,
    ) -> Result<()> {
        let (admin, metadata) = (&self.admin, &ledger.metadata);
        let Some((first, last)) = place.entries().next().zip(place.entries().next_back()) else {
            return Ok(());
        };
        let reader = &LedgerReader::new(admin.cluster.clone(), ledger.clone(), last);
        let is_wanted = move |entry: &i64| {
            place.holds(*entry) && without.is_none_or(|count| count.void_at(*entry).is_none())
        };
        let one_by_one = move |first| {
            let read = move |entry| reader.read_entry(EntryId::at(entry));
            let entries = stream::iter((first..=last).filter(is_wanted));
            entries.map(read).buffered(READS_IN_FLIGHT).boxed()
        };
        let mut entries = reader.read(EntryRange { first, last: Some(last) }).boxed();
        let (key, window) =
            (metadata.seal().key, admin.cluster.settings.max_pending_bytes / LEDGERS_AT_ONCE);
        let (mut pending, mut pending_bytes) = (VecDeque::new(), 0);
        loop {
            let next = match entries.try_next().await {
                // Reading the whole fragment is quickest, but it has failed on an entry that this
                // place does not need. Read the needed entries one by one instead.
                Err(Error::Unreadable { entry, .. }) if !is_wanted(&entry.wire()) => {
                    entries = one_by_one(entry.wire());
                    continue;
                }
                next => next?,
            };
            while next.is_none() || pending.len() >= ADDS_IN_FLIGHT || pending_bytes >= window {
                let Some((added, size)) = pending.pop_front() else { break };
                let added: Result<_, BookieError> = added.await;
                added.map_err(|source| Error::Bookie {
                    ledger: metadata.id,
                    bookie: to.clone(),
                    source,
                })?;
                pending_bytes -= size;
                self.count(size as u64);
            }
            let Some(entry) = next else { return Ok(()) };
            if place.holds(entry.number()) {
                let size = entry.payload().len();
                self.pace(size).await;
                // The ledger may be fenced on this bookie, if the bookie is in another of its
                // fragments. It would then refuse an ordinary add (BookKeeper #4163).
                let add = Request::Add { key, entry: entry.into_sealed(), kind: AddKind::Repair };
                pending.push_back((admin.cluster.ask(to, metadata.id, add), size));
                pending_bytes += size;
            }
        }
    }

    fn count(&self, bytes: u64) {
        let mut tally = self.tally.lock();
        tally.entries += 1;
        tally.bytes += bytes;
        self.meter.advance(0, bytes);
    }

    async fn pace(&self, bytes: usize) {
        /// Timers are coarse, so a little unused time is carried over.
        const CREDIT: Duration = Duration::from_millis(100);
        let Some(rate) = self.rate else { return };
        let now = Instant::now();
        let turn = {
            let next_turn = &mut self.tally.lock().next_turn;
            let turn = (*next_turn).max(now.checked_sub(CREDIT).unwrap_or(now));
            *next_turn = turn + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
            turn
        };
        if turn > now {
            tokio::time::sleep_until(turn).await;
        }
    }
}

/// Puts `newcomer` into `place` in the metadata, keeping any other change that the writer has made
/// meanwhile (BOOKKEEPER-667). If the place's own fragment has changed, nothing is written and the
/// current metadata is returned.
async fn swap(
    store: &ZooKeeperStore,
    mut ledger: Versioned,
    place: Place,
    newcomer: &BookieId,
) -> Result<Versioned> {
    let copied = ledger.metadata.fragments[place.fragment].clone();
    while ledger.metadata.fragments.get(place.fragment) == Some(&copied)
        && ledger.metadata.places_of(&copied.ensemble).contains(&place)
    {
        let mut next = LedgerMetadata::clone(&ledger.metadata);
        next.fragments[place.fragment].ensemble[place.position] = newcomer.clone();
        match store.store(&next, ledger.version).await? {
            Some(version) => return Ok(Versioned { metadata: Arc::new(next), version }),
            None => ledger = ledger.same_ledger(store.load(next.id).await?)?,
        }
    }
    Ok(ledger)
}
