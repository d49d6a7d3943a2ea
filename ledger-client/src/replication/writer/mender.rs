//! Fills a writer's gaps, by copying entries from the bookies that have them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::bookie::{AddKind, Reply, Request};
use crate::model::backoff::Backoff;
use crate::model::entry::Seal;
use crate::model::settings::Settings;
use crate::replication::fetcher::Fetcher;
use crate::replication::gaps::Gap;
use crate::replication::replicator::Place;
use crate::replication::{World, earliest};
use crate::{BookieId, Entry, LedgerMetadata};

/// The most adds that are open at once.
const MAX_ADDS: usize = 1024;

/// Fills one gap at a time, from its first entry to its last, while the writer goes on appending.
///
/// The last entry of a gap or of a fragment is sent only when the bookie has stored all entries
/// before it. Until then that entry is missing, so the auditor can still find the gap if the writer
/// dies.
///
/// After a failure the mender pauses, and then goes on where it stopped. A bookie that has been
/// replaced gets only one try, because it is probably gone and autorecovery will move its entries.
pub(super) struct Mender {
    seal: Seal,
    settings: Settings,
    waiting: VecDeque<Gap>,
    job: Option<Box<Job>>,
    backoff: Backoff,
    paused_until: Option<Instant>,
}

struct Job {
    gap: Gap,
    fetcher: Fetcher,
    /// The entry that is sent next, if it has been fetched.
    held: Option<Entry>,
    /// The size of each entry that the bookie has been sent and has not stored.
    open: BTreeMap<i64, usize>,
    open_bytes: usize,
    has_failed: bool,
}

impl Mender {
    pub(super) fn new(seal: Seal, settings: Settings) -> Self {
        let (waiting, backoff) = Default::default();
        Self { seal, settings, waiting, job: None, backoff, paused_until: None }
    }

    pub(super) fn extend(&mut self, gaps: impl Iterator<Item = Gap>) {
        self.waiting.extend(gaps);
    }

    /// The gaps that are still to be filled.
    pub(super) fn gaps(&self) -> impl Iterator<Item = &Gap> + Clone {
        self.job.iter().map(|job| &job.gap).chain(&self.waiting)
    }

    pub(super) fn handle_read(
        &mut self,
        first: i64,
        reply: Reply,
        metadata: &LedgerMetadata,
        world: &mut dyn World,
    ) {
        if let Some(job) = &mut self.job {
            job.fetcher.handle_reply(first, reply, metadata, world);
        }
    }

    pub(super) fn handle_add(&mut self, bookie: &BookieId, entry: i64, is_stored: bool) {
        let Some(job) = self.job.as_mut().filter(|job| job.gap.bookie == *bookie) else { return };
        if !is_stored {
            job.has_failed |= job.open.contains_key(&entry);
        } else if let Some(size) = job.open.remove(&entry) {
            job.open_bytes -= size;
            self.backoff.reset();
            metrics::counter!("ledger_mended_copies_total").increment(1);
        }
    }

    pub(super) fn tick(&mut self, metadata: &LedgerMetadata, world: &mut dyn World) {
        self.paused_until.take_if(|until| *until <= world.now());
        if let Some(job) = &mut self.job {
            job.fetcher.speculate(metadata, world);
        }
    }

    pub(super) fn progress(
        &mut self,
        metadata: &LedgerMetadata,
        place: impl Fn(&Gap) -> Place,
        world: &mut dyn World,
    ) {
        while self.paused_until.is_none() {
            let Some(mut job) = self.job.take().or_else(|| self.next_job(&place)) else { return };
            job.copy(metadata, self.settings.max_pending_bytes / 4, world);
            job.gap.first = job.first_missing();
            if job.gap.first > job.gap.last {
                tracing::info!(ledger = %metadata.id, bookie = %job.gap.bookie, "filled a gap");
            } else if !job.has_failed && job.fetcher.dead_end().is_none() {
                self.job = Some(job);
                return;
            } else if place(&job.gap) != Place::Replaced {
                self.waiting.push_back(job.gap);
                self.paused_until = Some(world.now() + self.backoff.pause());
            }
        }
    }

    fn next_job(&mut self, place: impl Fn(&Gap) -> Place) -> Option<Box<Job>> {
        let index = self.waiting.iter().position(|gap| place(gap) != Place::Out)?;
        let gap = self.waiting.remove(index)?;
        let mut fetcher = Fetcher::new(self.seal.clone(), gap.first, &self.settings);
        fetcher.last_resort = Some(gap.bookie.clone());
        let open = BTreeMap::new();
        Some(Box::new(Job { gap, fetcher, held: None, open, open_bytes: 0, has_failed: false }))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.paused_until, self.job.as_ref().and_then(|job| job.fetcher.deadline())])
    }

    /// Drops the work that is under way. The gaps are kept, as a close may have to store edges.
    pub(super) fn stop(&mut self) {
        self.waiting.extend(self.job.take().map(|job| job.gap));
        self.paused_until = None;
    }
}

impl Job {
    fn copy(&mut self, metadata: &LedgerMetadata, max_bytes: usize, world: &mut dyn World) {
        if self.has_failed {
            return;
        }
        while self.open.len() < MAX_ADDS
            && self.open_bytes <= max_bytes
            && let Some(entry) = self.held.take().or_else(|| self.fetcher.pop())
        {
            let number = entry.number();
            if metadata.quorum.replica(number, self.gap.position).is_none() {
                continue;
            }
            let is_last = number == self.gap.last || self.gap.ends_fragment(number, metadata);
            if is_last && !self.open.is_empty() {
                self.held = Some(entry);
                break;
            }
            self.gap.mark_sent(number);
            self.open.insert(number, entry.stored_len());
            self.open_bytes += entry.stored_len();
            let (key, entry) = (self.fetcher.seal.key, entry.into_sealed());
            world.send(&self.gap.bookie, Request::Add { key, entry, kind: AddKind::Synced });
        }
        self.fetcher.fill(self.gap.last, metadata, world);
    }

    /// The bookie has stored all of the gap before this entry.
    fn first_missing(&self) -> i64 {
        let unsent = self.held.as_ref().map_or(self.fetcher.next(), Entry::number);
        self.open.keys().next().copied().unwrap_or(unsent)
    }
}
