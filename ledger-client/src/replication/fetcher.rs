//! Reads consecutive entries before their consumer needs them, from any replica that has them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::World;
use crate::bookie::{Reply, Request, Tag};
use crate::model::entry::Seal;
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, Entry, EntryId, LedgerMetadata};

const MAX_SPANS: usize = 256;
/// The window before the size of entries is known. It grows with each entry that arrives.
const FIRST_WINDOW: usize = 4;
/// The window is split into this many batches, so that the bookies work while the consumer does.
const BATCHES: usize = 8;
/// Roughly the most bytes that one batch should return.
const BATCH_BYTES: usize = 512 << 10;
/// Shorter runs are read one entry at a time. A batch costs a bookie about as much as ten single
/// reads, plus a third of a single read for each entry.
const MIN_BATCH: usize = 16;
/// A run of this many bytes is read as a batch however few entries it has. To answer a single read,
/// a bookie copies the entry to its heap, which doubles its work for a large entry.
const MIN_BATCH_BYTES: usize = 32 << 10;
/// What an entry costs to hold, beyond its bytes.
const ENTRY_OVERHEAD: usize = 64;

/// Keeps a window of requests open ahead of the consumer, and hands entries out in order.
///
/// The window is divided into *spans*, each of which is one request: a single entry, or a batch where
/// a bookie holds a long enough run. A span asks one replica. It asks the next if the first fails or
/// is unusually slow. A span that all replicas have failed is a *dead end*, and the owner decides
/// whether to [retry](Self::retry).
///
/// Every entry is verified before it is kept. No span crosses the end of a fragment.
pub(super) struct Fetcher {
    pub(super) seal: Seal,
    /// A bookie that probably lacks the entries, and so is asked last.
    pub(super) last_resort: Option<BookieId>,
    read_ahead_bytes: usize,
    max_batch_bytes: usize,
    batch_reads: bool,
    /// The entry that the consumer gets next.
    next: i64,
    /// The first entry that belongs to no span.
    unrequested: i64,
    /// By first entry. With `ready` and `remainders` they cover all from `next` to `unrequested`.
    spans: BTreeMap<i64, Span>,
    /// The runs that are left over from replies that held only the start of their span, as first
    /// and last entry. They are requested only when there is room, because the entries may be far
    /// larger than the earlier ones by which the span was sized.
    remainders: BTreeMap<i64, i64>,
    ready: VecDeque<Entry>,
    held_bytes: usize,
    received: usize,
    /// The size of the largest recent entries.
    entry_size: usize,
    /// Bookies that closed the connection on a batch read, as versions before 4.17 do.
    without_batches: Vec<BookieId>,
    batches_sent: usize,
    /// When the span that the consumer needs next stops waiting for its bookie, and asks another
    /// too.
    patient_until: Option<Instant>,
}

enum Span {
    Wanted(Wanted),
    Fetched(Vec<Entry>),
}

#[derive(Default)]
struct Wanted {
    last: i64,
    asked: Vec<BookieId>,
    failures: Vec<(BookieId, BookieError)>,
}

impl Wanted {
    fn is_waiting(&self) -> bool {
        self.failures.len() < self.asked.len()
    }
}

impl Fetcher {
    pub(super) fn new(seal: Seal, first: i64, settings: &Settings) -> Self {
        Self {
            seal,
            last_resort: None,
            read_ahead_bytes: settings.read_ahead_bytes,
            max_batch_bytes: (settings.read_ahead_bytes / BATCHES * 2)
                .min(settings.max_entry_size()),
            batch_reads: settings.batch_reads,
            next: first,
            unrequested: first,
            spans: BTreeMap::new(),
            remainders: BTreeMap::new(),
            ready: VecDeque::new(),
            held_bytes: 0,
            received: 0,
            entry_size: 0,
            without_batches: Vec::new(),
            batches_sent: 0,
            patient_until: None,
        }
    }

    pub(super) fn next(&self) -> i64 {
        self.next
    }

    pub(super) fn unrequested(&self) -> i64 {
        self.unrequested
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.patient_until
    }

    pub(super) fn pop(&mut self) -> Option<Entry> {
        if self.ready.is_empty()
            && let Some(mut first) = self.spans.first_entry()
            && *first.key() == self.next
            && let Span::Fetched(entries) = first.get_mut()
        {
            self.ready = std::mem::take(entries).into();
            first.remove();
        }
        let entry = self.ready.pop_front()?;
        self.next += 1;
        self.held_bytes -= entry.stored_len();
        Some(entry)
    }

    /// Whether entries can be popped without looking at the spans.
    pub(super) fn is_mid_batch(&self) -> bool {
        !self.ready.is_empty()
    }

    /// What each replica said, if all have failed the entry that the consumer needs next.
    pub(super) fn dead_end(&self) -> Option<&[(BookieId, BookieError)]> {
        match self.spans.get(&self.next)? {
            Span::Wanted(wanted) if !wanted.is_waiting() => Some(&wanted.failures),
            Span::Wanted(_) | Span::Fetched(_) => None,
        }
    }

    /// Gives the spans that every replica has failed a fresh start.
    pub(super) fn retry(&mut self, metadata: &LedgerMetadata, world: &mut dyn World) {
        // In an outage every bookie hangs up, whether or not it knows batches.
        self.without_batches.clear();
        self.revisit(metadata, world, |wanted| {
            let failed = !wanted.is_waiting();
            if failed {
                *wanted = Wanted { last: wanted.last, ..Wanted::default() };
            }
            failed
        });
    }

    /// Takes an entry that came with the answer to a poll, if it is the next one to be requested.
    pub(super) fn offer(&mut self, stored: bytes::Bytes) {
        if self.spans.len() < MAX_SPANS
            && self.held_bytes < self.read_ahead_bytes
            && let Ok(entry) = self.seal.verify(self.unrequested, stored)
        {
            self.keep(self.unrequested, vec![entry]);
            self.unrequested += 1;
        }
    }

    /// Requests entries up to `limit`, as far as the window reaches.
    pub(super) fn fill(&mut self, limit: i64, metadata: &LedgerMetadata, world: &mut dyn World) {
        while let Some(remainder) = self.remainders.first_entry()
            && (self.held_bytes < self.read_ahead_bytes && self.spans.len() < MAX_SPANS
                || *remainder.key() == self.next)
        {
            let (first, last) = remainder.remove_entry();
            let mut wanted = Wanted { last, ..Wanted::default() };
            wanted.last = self.ask(first, &mut wanted, metadata, world).unwrap_or(first);
            self.remainders.extend((wanted.last < last).then_some((wanted.last + 1, last)));
            self.spans.insert(first, Span::Wanted(wanted));
        }
        let window = self.read_ahead_bytes / (self.entry_size + ENTRY_OVERHEAD);
        let window = window.min(FIRST_WINDOW + 4 * self.received).max(1);
        let largest_batch = BATCH_BYTES.div_ceil(self.entry_size + ENTRY_OVERHEAD);
        let batch = window.div_ceil(BATCHES).min(largest_batch);
        while self.unrequested <= limit
            && self.spans.len() < MAX_SPANS
            && self.held_bytes < self.read_ahead_bytes
            && (self.unrequested - self.next) as usize + batch <= window
        {
            let first = self.unrequested;
            // A bookie knows neither where a fragment ends nor what is confirmed.
            let fragment_end = metadata.fragment_end(EntryId::at(first)).unwrap_or(limit);
            let last = (first + batch as i64 - 1).min(limit).min(fragment_end);
            let mut wanted = Wanted { last, ..Wanted::default() };
            wanted.last = self.ask(first, &mut wanted, metadata, world).unwrap_or(first);
            self.unrequested = wanted.last + 1;
            self.spans.insert(first, Span::Wanted(wanted));
        }
        if self.patient_until.is_none()
            && let Some(Span::Wanted(wanted)) = self.spans.get(&self.next)
            && wanted.is_waiting()
            && metadata.bookies_of(EntryId::at(self.next)).any(|it| !wanted.asked.contains(it))
        {
            self.patient_until = Some(world.now() + world.read_patience());
        }
    }

    pub(super) fn handle_reply(
        &mut self,
        first: i64,
        reply: Reply,
        metadata: &LedgerMetadata,
        world: &mut dyn World,
    ) {
        let Some(mut wanted) = self.take_wanted(first) else { return };
        if first == self.next {
            self.patient_until = None;
        }
        // A batch can be damaged partway (BookKeeper #4789). The entries before the damage are
        // kept, and the rest is requested again.
        let mut entries = Vec::new();
        let mut failure = reply.result.as_ref().err().cloned();
        for (id, stored) in
            (first..=wanted.last).zip(reply.result.into_iter().flat_map(|a| a.entries))
        {
            match self.seal.verify(id, stored) {
                Ok(entry) => entries.push(entry),
                Err(error) => {
                    tracing::warn!(ledger = %metadata.id, entry = id, bookie = %reply.bookie, "corrupt entry");
                    metrics::counter!("ledger_corrupt_entries_total").increment(1);
                    world.demote(&reply.bookie);
                    failure = Some(error);
                    break;
                }
            }
        }
        let rest = first + entries.len() as i64;
        if rest > first {
            self.keep(first, entries);
            self.remainders.extend((rest <= wanted.last).then_some((rest, wanted.last)));
            return;
        }
        if matches!(reply.tag, Tag::Batch(_))
            && matches!(failure, Some(BookieError::Disconnected(_) | BookieError::Unsupported))
        {
            wanted.asked.retain(|asked| *asked != reply.bookie);
            if !self.without_batches.contains(&reply.bookie) {
                self.without_batches.push(reply.bookie);
            }
        } else {
            wanted.failures.push((reply.bookie, failure.unwrap_or(BookieError::Corrupt)));
        }
        self.ask(first, &mut wanted, metadata, world);
        self.spans.insert(first, Span::Wanted(wanted));
    }

    fn take_wanted(&mut self, first: i64) -> Option<Wanted> {
        let Span::Wanted(wanted) = self.spans.get_mut(&first)? else { return None };
        Some(std::mem::take(wanted))
    }

    fn keep(&mut self, first: i64, entries: Vec<Entry>) {
        let sizes = entries.iter().map(Entry::stored_len);
        self.held_bytes += sizes.clone().sum::<usize>();
        self.entry_size = sizes.max().unwrap_or(0).max(self.entry_size - self.entry_size / 8);
        self.received += entries.len();
        self.spans.insert(first, Span::Fetched(entries));
    }

    /// If a bookie keeps the consumer waiting too long, asks another replica for every span that is
    /// waiting for that bookie.
    pub(super) fn speculate(&mut self, metadata: &LedgerMetadata, world: &mut dyn World) {
        if self.patient_until.take_if(|until| *until <= world.now()).is_some()
            && let Some(Span::Wanted(wanted)) = self.spans.get(&self.next)
            && let Some(slow) = wanted.asked.last().cloned()
        {
            metrics::counter!("ledger_speculative_reads_total").increment(1);
            world.demote(&slow);
            self.revisit(metadata, world, |wanted| wanted.asked.last() == Some(&slow));
        }
    }

    /// Asks one more replica for each wanted span that `pick` selects.
    fn revisit(
        &mut self,
        metadata: &LedgerMetadata,
        world: &mut dyn World,
        pick: impl Fn(&mut Wanted) -> bool,
    ) {
        let mut spans = std::mem::take(&mut self.spans);
        for (&first, span) in &mut spans {
            if let Span::Wanted(wanted) = span
                && pick(wanted)
            {
                self.ask(first, wanted, metadata, world);
            }
        }
        self.spans = spans;
    }

    /// Asks the best replica that has not been asked yet. Returns the last entry that the request
    /// covers.
    fn ask(
        &mut self,
        first: i64,
        wanted: &mut Wanted,
        metadata: &LedgerMetadata,
        world: &mut dyn World,
    ) -> Option<i64> {
        let count = (wanted.last - first + 1) as usize;
        let copies = metadata.quorum.write_quorum();
        let (_, Reverse(batch), _, bookie) = (metadata.bookies_of(EntryId::at(first)).enumerate())
            .filter(|(_, bookie)| !wanted.asked.contains(bookie))
            .map(|(replica, bookie)| {
                let batches = self.batch_reads && !self.without_batches.contains(bookie);
                let run = count.min(metadata.quorum.run(replica));
                let is_worth_it = run >= MIN_BATCH || run * self.entry_size >= MIN_BATCH_BYTES;
                // Whole runs could always fall on the same bookies, such as two of four at a write
                // quorum of 2. An occasional shorter run shifts the load to the others.
                let shifts = (2..count).contains(&run) && self.batches_sent % 8 == 7;
                let batch = (batches && is_worth_it).then_some(run - usize::from(shifts));
                // Batches rotate among equally good bookies. Single reads go to the first replica,
                // which the striping already rotates.
                let position = first as usize + replica;
                let turn =
                    if batch.is_some() { (position + self.batches_sent) % copies } else { replica };
                (
                    (self.last_resort.as_ref() == Some(bookie), world.read_rank(bookie)),
                    Reverse(batch),
                    turn,
                    bookie,
                )
            })
            .min()?;
        wanted.asked.push(bookie.clone());
        let request = match batch {
            None => Request::Read { entry: first },
            Some(count) => {
                self.batches_sent += 1;
                Request::BatchRead { first, count, max_bytes: self.max_batch_bytes }
            }
        };
        world.send(bookie, request);
        Some(first + batch.unwrap_or(1) as i64 - 1)
    }
}
