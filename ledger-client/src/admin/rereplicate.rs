//! Giving a lost bookie's places in all ledgers to other bookies, with the entries.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::inspect::READS_IN_FLIGHT;
use super::ledgers::{LEDGERS_AT_ONCE, Outcome};
use super::place::Place;
use super::progress::Meter;
use super::{Admin, Report};
use crate::Result;
use crate::bookie::{AddKind, Request};
use crate::ledger::open;
use crate::metadata::{Versioned, ZooKeeperStore};
use crate::{
    BookieError, BookieId, EntryId, EntryRange, Error, LedgerId, LedgerMetadata, LedgerReader,
};

const ADDS_IN_FLIGHT: usize = 256;

/// A re-replication to be run. Awaiting it gives its [`Report`].
///
/// Each place of a lost bookie goes to a writable one. The metadata changes only once the newcomer
/// has stored every entry of that place, so the last copy of an entry is never given up. The lost
/// bookie may still run, and is then read from like any other.
///
/// A ledger that is still being written to the lost bookie is **fenced and closed** first, since
/// its end must be known (BOOKKEEPER-112). A writer that has moved on to others is not disturbed.
///
/// # Errors
///
/// [`Incomplete`](super::AdminError::Incomplete) if some ledgers failed; all others are repaired.
/// [`UnknownBookie`](super::AdminError::UnknownBookie) for a name that nothing knows.
///
/// # Cancel safety
///
/// What is repaired stays so, and the next run does the rest.
#[derive(Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct Rereplicate {
    admin: Admin,
    lost: Vec<BookieId>,
    only: Option<LedgerId>,
    skip_open: bool,
    rate: Option<NonZeroU64>,
}

impl Admin {
    /// Copies what `lost` held to other bookies, through this client.
    #[doc(alias = "recover", alias = "recoverBookieData")]
    pub fn rereplicate(&self, lost: impl IntoIterator<Item = BookieId>) -> Rereplicate {
        let (admin, lost) = (self.clone(), lost.into_iter().collect());
        Rereplicate { admin, lost, only: None, skip_open: false, rate: None }
    }
}

impl Rereplicate {
    /// Repairs this ledger alone.
    pub fn ledger(self, ledger: impl Into<LedgerId>) -> Self {
        Self { only: Some(ledger.into()), ..self }
    }

    /// Fences no writer. The last fragment of an open ledger is then left as it is.
    pub fn skip_open(self) -> Self {
        Self { skip_open: true, ..self }
    }

    /// Copies so many bytes a second at most.
    pub fn rate(self, bytes_per_second: NonZeroU64) -> Self {
        Self { rate: Some(bytes_per_second), ..self }
    }

    async fn run(self) -> Result<Report> {
        const STAGE: &str = "re-replicating ledgers";
        let admin = &self.admin;
        for bookie in &self.lost {
            admin.require_known(bookie).await?;
        }
        let (ledgers, meter) = match self.only {
            Some(ledger) => (admin.scan_one(ledger).await?, admin.observer.begin(STAGE, 1)),
            None => (admin.scan(), admin.begin(STAGE).await?),
        };
        let tally = Mutex::new(Tally { entries: 0, bytes: 0, next_turn: Instant::now() });
        let job = Job { options: &self, meter, tally };
        let repair = |id| {
            let job = &job;
            admin.locked(id, move |store| job.repair(id, store))
        };
        let report = admin.change_ledgers(ledgers, &self.lost, &job.meter, repair).await?;
        let Tally { entries, bytes, .. } = job.tally.into_inner();
        Report { entries, bytes, ..report }.into_result()
    }
}

impl IntoFuture for Rereplicate {
    type Output = Result<Report>;
    type IntoFuture = BoxFuture<'static, Result<Report>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

struct Job<'a> {
    options: &'a Rereplicate,
    meter: Meter,
    tally: Mutex<Tally>,
}

struct Tally {
    entries: u64,
    bytes: u64,
    /// When the rate allows the next entry.
    next_turn: Instant,
}

impl Job<'_> {
    async fn repair(&self, id: LedgerId, store: ZooKeeperStore) -> Result<Outcome> {
        let Rereplicate { admin, lost, skip_open, .. } = self.options;
        let is_written_to_lost = |ledger: &LedgerMetadata| {
            ledger.places_of(lost).iter().any(|place| place.end.is_none())
        };
        let mut ledger = store.load(id).await?;
        let (mut has_changed, mut failed) = (false, Vec::new());
        // A place that cannot be repaired must not cost the others their new copies.
        let (mut hopeless, mut first_error) = (Vec::new(), None);
        loop {
            if !skip_open && first_error.is_none() && is_written_to_lost(&ledger.metadata) {
                match open::recover(&admin.cluster, ledger.clone()).await {
                    Ok(closed) => ledger = closed,
                    Err(error) => first_error = Some(error),
                }
            }
            let is_due = |place: &Place| place.end.is_some() && !hopeless.contains(place);
            let Some(place) = ledger.metadata.places_of(lost).into_iter().find(is_due) else {
                break;
            };
            match self.refill(&ledger, place, &mut failed).await {
                Ok(newcomer) => {
                    ledger = swap(&store, ledger, place, &newcomer).await?;
                    has_changed = true;
                }
                Err(error) => {
                    hopeless.push(place);
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(()), Err)?;
        if is_written_to_lost(&ledger.metadata) {
            return Ok(Outcome::Skipped);
        }
        admin.unmark(id, lost).await?;
        Ok(if has_changed { Outcome::Changed } else { Outcome::Unchanged })
    }

    /// Finds a bookie that stores all entries of `place`. Those that fail join `failed`.
    async fn refill(
        &self,
        ledger: &Versioned,
        place: Place,
        failed: &mut Vec<(BookieId, BookieError)>,
    ) -> Result<BookieId> {
        let Rereplicate { admin, lost, .. } = self.options;
        let members = &ledger.metadata.fragments[place.fragment].ensemble;
        let mut kept: Vec<_> = members.iter().cloned().map(Some).collect();
        kept[place.position] = None;
        loop {
            let leaving = lost.iter().map(|bookie| (bookie.clone(), BookieError::Absent));
            let excluded: Vec<_> = leaving.chain(failed.iter().cloned()).collect();
            let newcomer = match admin.cluster.fill(ledger.metadata.quorum, &kept, &excluded) {
                Ok(mut ensemble) => ensemble.swap_remove(place.position),
                Err(mut shortage) => {
                    let running = admin.cluster.bookies().into_iter();
                    let staying = running.filter(|b| !b.is_read_only && !lost.contains(&b.id));
                    shortage.writable = staying.count();
                    shortage.left_out.retain(|(bookie, _)| !lost.contains(bookie));
                    return Err(shortage.into());
                }
            };
            match self.copy(ledger, place, &newcomer).await {
                Err(Error::Bookie { bookie, source, .. }) if bookie == newcomer => {
                    failed.push((bookie, source))
                }
                copied => return copied.map(|()| newcomer),
            }
        }
    }

    async fn copy(&self, ledger: &Versioned, place: Place, to: &BookieId) -> Result<()> {
        let (admin, metadata) = (&self.options.admin, &ledger.metadata);
        let Some((first, last)) = place.entries().next().zip(place.entries().next_back()) else {
            return Ok(());
        };
        let reader = &LedgerReader::new(admin.cluster.clone(), ledger.clone(), -1);
        let mut entries = reader.read(EntryRange { first, last: Some(last) }).boxed();
        let (key, window) =
            (metadata.seal().key, admin.cluster.settings.max_pending_bytes / LEDGERS_AT_ONCE);
        let (mut pending, mut pending_bytes) = (VecDeque::new(), 0);
        loop {
            let next = match entries.try_next().await {
                // Reading the whole fragment is quickest, but what other places have lost must
                // not cost this one its new copy.
                Err(Error::Unreadable { entry, .. }) if !place.holds(entry.wire()) => {
                    let rest = (entry.wire()..=last).filter(move |entry| place.holds(*entry));
                    let read = move |entry| reader.read_entry(EntryId::at(entry));
                    entries = stream::iter(rest).map(read).buffered(READS_IN_FLIGHT).boxed();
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
                // The newcomer may have been fenced for this ledger, in another fragment. Only a
                // recovery add passes that (BookKeeper #4163).
                let add = Request::Add { key, entry: entry.into_sealed(), kind: AddKind::Recovery };
                pending.push_back((admin.ask(to, metadata.id, add), size));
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
        let Some(rate) = self.options.rate else { return };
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

/// Gives `place` to `newcomer`, and keeps what the writer has changed meanwhile (BOOKKEEPER-667).
/// If the fragment itself has changed, the fresh record is returned as it is.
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
