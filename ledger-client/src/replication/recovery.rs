//! Closes another writer's ledger without losing an entry that the writer has acknowledged or ever
//! will. The writer may be dead, or may only seem so.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::replicator::Replicator;
use super::survey::Survey;
use super::update::{Intent, Update};
use super::{Event, Machine, Operation, World, earliest, gaps};
use crate::bookie::{AddKind, Answer, Reply, Request, Tag};
use crate::metadata::{Replacement, Versioned};
use crate::model::entry::Seal;
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, Entry, EntryId, Error, LedgerMetadata, LedgerState, Result};

/// The most entries that are being read at once.
const MAX_READS: usize = 512;
/// How many entries are read ahead when no bookie has said that it has more.
const BLIND_READS: i64 = 4;

/// The recovery of one ledger.
///
/// # How it works
///
/// Each step is a [`Phase`]. *Enough* bookies of a write set means `write quorum - ack quorum + 1`
/// ([`Quorum::veto`](crate::Quorum::veto)), as the rest then cannot make an ack quorum.
///
/// 1. Mark the ledger as in recovery in its metadata, which stops changes of ensemble.
/// 2. Fence the last ensemble, until enough bookies of every write set have answered. The writer can
///    then get no further entry acknowledged. The answers also give the last add confirmed.
/// 3. Read the entries after that one. An entry is kept if any bookie has a sound copy. The ledger
///    ends before the first entry that enough bookies say they lack. Errors and timeouts count as
///    neither.
/// 4. Write the kept entries back to their bookies, replacing bookies that fail.
/// 5. Store the end, those replacements and the [edges](gaps) for missing copies in one update.
///
/// # Invariants
///
/// - An entry is left out only if enough bookies have said that they lack it, after being fenced.
/// - Nothing but the mark is stored before the last step. So several clients may recover at once,
///   and one that fails or crashes loses nothing. The first to store an end decides for all.
pub(crate) struct Recovery {
    /// The metadata as it was when recovery began. All reads use its ensemble, because a spare that
    /// joins during the write-back has none of the entries that are still to be read
    /// (BOOKKEEPER-581).
    ledger: Versioned,
    seal: Seal,
    settings: Settings,
    hints: Hints,
    phase: Phase,
}

enum Phase {
    /// Marks the ledger as in recovery. The writer can then no longer change its ensemble, and so
    /// cannot escape to bookies that we do not fence.
    Marking(Update),
    Fencing(Survey),
    Copying(Box<Copying>),
    /// There was no entry past the last add confirmed. That entry is read, as it holds the ledger's
    /// length.
    Measuring(Probe),
    Closing(Update),
    Done(Result<Versioned>),
}

/// What the replies to the fence say about each bookie's entries. This only chooses which reads to
/// send, and safety never rests on it.
#[derive(Default)]
struct Hints {
    last_entries: Vec<(BookieId, i64)>,
    largest_entry: usize,
}

/// Reads the entries past the last add confirmed, and writes back those that exist.
struct Copying {
    confirmed: i64,
    /// The reads of the entries that follow the last one handed to the replicator.
    probes: VecDeque<Probe>,
    found_end: bool,
    replicator: Replicator,
    replacements: Vec<Replacement>,
    /// When the first of the `probes` stops waiting for the one bookie that it has asked, and asks
    /// all.
    patient_until: Option<Instant>,
    /// The metadata with the replacements in it.
    layout: LedgerMetadata,
    /// The bookies that may lack entries up to `confirmed`, which Java's writer allows. Each is
    /// listed with the last such entry that it should have, until it has returned that entry.
    ///
    /// Writing later entries to such a bookie would hide its gap from the auditor, so it needs an
    /// edge after `confirmed`. The list is `None` until an entry is written back.
    laggards: Option<Vec<(BookieId, i64)>>,
    unanswered_laggards: usize,
    /// When all else is done, bookies beyond the ack quorum are waited for until this time. The
    /// wait starts again with each entry that one of them stores.
    stragglers_until: Option<Instant>,
}

/// The read of one entry.
struct Probe {
    entry: i64,
    request: Request,
    unasked: Vec<BookieId>,
    unanswered: usize,
    failures: Vec<(BookieId, BookieError)>,
    found: Option<Entry>,
}

impl Probe {
    /// Asks `likely` alone if given, and otherwise the whole write set.
    fn start(
        metadata: &LedgerMetadata,
        entry: i64,
        request: Request,
        likely: Option<&BookieId>,
        world: &mut dyn World,
    ) -> Self {
        let unasked = metadata.bookies_of(EntryId::at(entry)).cloned().collect();
        let mut probe =
            Self { entry, request, unasked, unanswered: 0, failures: Vec::new(), found: None };
        probe.ask(|bookie| likely.is_none_or(|likely| likely == bookie), world);
        probe
    }

    fn ask(&mut self, wanted: impl Fn(&BookieId) -> bool, world: &mut dyn World) {
        if self.found.is_none() {
            for bookie in self.unasked.extract_if(.., |bookie| wanted(bookie)) {
                world.send(&bookie, self.request.clone());
                self.unanswered += 1;
            }
        }
    }

    fn record(&mut self, reply: Reply, seal: &Seal, world: &mut dyn World) {
        self.unanswered -= 1;
        if self.found.is_some() {
            return;
        }
        match reply
            .result
            .and_then(Answer::into_entry)
            .and_then(|body| seal.verify(self.entry, body))
        {
            Ok(entry) => self.found = Some(entry),
            Err(error) => {
                self.failures.push((reply.bookie, error));
                self.ask(|_| true, world);
            }
        }
    }

    fn denials(&self) -> usize {
        self.failures.iter().filter(|(_, error)| *error == BookieError::Absent).count()
    }

    /// Fails once every bookie has replied and none had a sound copy.
    fn check(&self, metadata: &LedgerMetadata) -> Result<()> {
        if self.unanswered > 0 {
            return Ok(());
        }
        let (entry, failures) = (EntryId::at(self.entry), self.failures.clone());
        Err(Error::Unreadable { ledger: metadata.id, entry, failures })
    }
}

impl Recovery {
    pub(crate) fn start(
        ledger: Versioned,
        seal: Seal,
        settings: Settings,
        world: &mut dyn World,
    ) -> Self {
        let timeout = Some(settings.operation_timeout);
        let update = Update::start(Intent::StartRecovery, ledger.clone(), timeout, world);
        let phase = Phase::Marking(update);
        let mut recovery = Self { ledger, seal, settings, hints: Hints::default(), phase };
        recovery.progress(world);
        recovery
    }

    fn handle_reply(&mut self, reply: Reply, world: &mut dyn World) -> Result<()> {
        match (reply.tag, &mut self.phase) {
            (Tag::Read(-1), phase) => {
                let last = reply.result.and_then(Answer::into_entry);
                let last = last.and_then(|stored| self.seal.verify_any(stored));
                if let Ok(last) = &last {
                    self.hints.last_entries.push((reply.bookie.clone(), last.number()));
                    self.hints.largest_entry = self.hints.largest_entry.max(last.stored_len());
                }
                if let Phase::Fencing(survey) = phase {
                    survey.record(&reply.bookie, last.map(|last| last.confirmed()));
                }
            }
            (Tag::Read(entry), Phase::Copying(copying)) if entry <= copying.confirmed => {
                let copy = reply.result.and_then(Answer::into_entry);
                if copy.and_then(|stored| self.seal.verify(entry, stored)).is_ok()
                    && let Some(laggards) = &mut copying.laggards
                {
                    laggards.retain(|(bookie, last)| (bookie, *last) != (&reply.bookie, entry));
                }
                copying.unanswered_laggards -= 1;
            }
            (Tag::Read(entry), Phase::Copying(copying)) => {
                let index = usize::try_from(entry - copying.replicator.next()).ok();
                if let Some(probe) = index.and_then(|index| copying.probes.get_mut(index)) {
                    probe.record(reply, &self.seal, world);
                    let size = probe.found.as_ref().map_or(0, Entry::stored_len);
                    self.hints.largest_entry = self.hints.largest_entry.max(size);
                }
            }
            (Tag::Read(entry), Phase::Measuring(probe)) if entry == probe.entry => {
                probe.record(reply, &self.seal, world);
            }
            (Tag::Add(entry), Phase::Copying(copying)) => {
                copying.stragglers_until.take_if(|_| reply.result.is_ok());
                copying.replicator.handle_reply(
                    &reply.bookie,
                    entry,
                    reply.result.map(drop),
                    world,
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    fn progress(&mut self, world: &mut dyn World) {
        while let Some(next) = self.step(world).transpose() {
            self.phase = next.unwrap_or_else(|error| Phase::Done(Err(error)));
        }
    }

    /// The next phase, if this one is over.
    fn step(&mut self, world: &mut dyn World) -> Result<Option<Phase>> {
        let metadata = &self.ledger.metadata;
        Ok(Some(match &mut self.phase {
            Phase::Marking(update) => {
                let Some(marked) = update.outcome().transpose()? else { return Ok(None) };
                if marked.metadata.is_closed() {
                    return Ok(Some(Phase::Done(Ok(marked))));
                }
                self.ledger = marked;
                let fence = Request::FencingRead { key: self.seal.key, entry: -1 };
                Phase::Fencing(Survey::start(&self.ledger.metadata, &fence, world))
            }
            Phase::Fencing(survey) => {
                let Some(confirmed) = survey.outcome().transpose()? else { return Ok(None) };
                tracing::info!(ledger = %metadata.id, confirmed, "fenced");
                Phase::Copying(Box::new(Copying {
                    confirmed,
                    probes: VecDeque::new(),
                    found_end: false,
                    replicator: Replicator::new(
                        metadata,
                        self.seal.key,
                        AddKind::Recovery,
                        confirmed,
                        &self.settings,
                    ),
                    replacements: Vec::new(),
                    patient_until: None,
                    layout: LedgerMetadata::clone(metadata),
                    laggards: None,
                    unanswered_laggards: 0,
                    stragglers_until: None,
                }))
            }
            Phase::Copying(copying) => {
                copying.write_back(metadata, self.settings.operation_timeout, world)?;
                copying.decide(metadata, world)?;
                copying.read_ahead(metadata, &self.seal, &mut self.hints, &self.settings, world);
                let last = copying.replicator.acked();
                if !copying.found_end || last + 1 < copying.replicator.next() {
                    return Ok(None);
                }
                if last == copying.confirmed && last >= 0 {
                    let read = Request::Read { entry: last };
                    Phase::Measuring(Probe::start(metadata, last, read, None, world))
                } else {
                    let Some(intent) = copying.finish(world) else { return Ok(None) };
                    self.close(intent, world)
                }
            }
            Phase::Measuring(probe) => {
                let Some(last) = probe.found.take() else {
                    return probe.check(metadata).map(|()| None);
                };
                let (last_entry, length) = (Some(last.id()), last.ledger_length());
                let end = LedgerState::Closed { last_entry, length };
                self.close(Intent::FinishRecovery(end, Vec::new(), Vec::new()), world)
            }
            Phase::Closing(update) => {
                let Some(outcome) = update.outcome() else { return Ok(None) };
                Phase::Done(outcome)
            }
            Phase::Done(_) => return Ok(None),
        }))
    }

    fn close(&self, intent: Intent, world: &mut dyn World) -> Phase {
        let timeout = Some(self.settings.operation_timeout);
        Phase::Closing(Update::start(intent, self.ledger.clone(), timeout, world))
    }
}

impl Copying {
    /// Hands the entries that were found to the replicator, in order. The first entry that the
    /// writer cannot have acknowledged marks the end of the ledger.
    fn decide(&mut self, metadata: &LedgerMetadata, world: &mut dyn World) -> Result<()> {
        while let Some(probe) = self.probes.front_mut() {
            if probe.found.is_some() && !self.replicator.has_room() {
                break;
            }
            if let Some(entry) = probe.found.take() {
                // One copy is enough to keep it: the others may be on bookies that are down.
                self.replicator.push(entry.into_sealed(), world);
                self.replicator.release(world.now());
                self.probes.pop_front();
                self.patient_until = None;
                self.look_for_laggards(metadata, world);
            } else if probe.denials() >= metadata.quorum.veto() {
                // Each of these bookies was fenced by the same read that it denied, so none of them
                // will store the entry later. The other bookies are too few to make an ack quorum.
                self.found_end = true;
                self.probes.clear();
            } else {
                return probe.check(metadata);
            }
        }
        Ok(())
    }

    fn look_for_laggards(&mut self, metadata: &LedgerMetadata, world: &mut dyn World) {
        let (quorum, fragment) = (metadata.quorum, metadata.last_fragment());
        if self.laggards.is_some() || !quorum.allows_gaps() {
            return;
        }
        let laggards = self.laggards.insert(Vec::new());
        for (position, bookie) in fragment.ensemble.iter().enumerate() {
            let mut entries = (fragment.first_entry.wire()..=self.confirmed).rev();
            if let Some(entry) = entries.find(|&entry| quorum.replica(entry, position).is_some()) {
                world.send(bookie, Request::Read { entry });
                laggards.push((bookie.clone(), entry));
            }
        }
        self.unanswered_laggards = laggards.len();
    }

    /// The update that closes the ledger. It is `None` while bookies beyond the ack quorum are
    /// waited for.
    fn finish(&mut self, world: &mut dyn World) -> Option<Intent> {
        let until = *self.stragglers_until.get_or_insert(world.now() + world.read_patience());
        if world.now() < until && (self.unanswered_laggards > 0 || self.replicator.awaits_copies())
        {
            return None;
        }
        self.replicator.finish();
        let (last, length) = (self.replicator.acked(), self.replicator.acked_length());
        self.layout.state = LedgerState::Closed { last_entry: EntryId::from_wire(last), length };
        let mut edges = gaps::edges(self.replicator.gaps.iter(), &self.layout);
        edges.extend(self.laggards.iter().flatten().next().map(|_| self.confirmed + 1));
        let mut replacements = std::mem::take(&mut self.replacements);
        replacements.retain(|replacement| replacement.first_entry.wire() <= last);
        Some(Intent::FinishRecovery(self.layout.state, replacements, edges))
    }

    fn read_ahead(
        &mut self,
        metadata: &LedgerMetadata,
        seal: &Seal,
        hints: &mut Hints,
        settings: &Settings,
        world: &mut dyn World,
    ) {
        if self.patient_until.take_if(|until| *until <= world.now()).is_some() {
            hints.last_entries.clear();
            self.probes.iter_mut().for_each(|probe| probe.ask(|_| true, world));
        }
        let window = (settings.read_ahead_bytes / hints.largest_entry.max(1)).clamp(1, MAX_READS);
        let first = self.replicator.next();
        // Without a hint, we read as far ahead as we have already found entries, so few reads are
        // wasted.
        let reach = hints.last_entries.iter().map(|(_, last)| last + 1);
        let reach =
            reach.max().unwrap_or(first + (first - self.confirmed)).max(first + BLIND_READS);
        while let entry = first + self.probes.len() as i64
            && !self.found_end
            && self.probes.len() < window
            && entry <= reach
        {
            let likely = metadata.bookies_of(EntryId::at(entry)).find(|bookie| {
                hints.last_entries.iter().any(|(hinted, last)| hinted == *bookie && entry <= *last)
            });
            // Every read fences. The first fence may have missed a bookie, which could otherwise
            // deny an entry now and acknowledge it to the writer afterwards (BookKeeper #2614).
            let request = Request::FencingRead { key: seal.key, entry };
            self.probes.push_back(Probe::start(metadata, entry, request, likely, world));
        }
        if self
            .probes
            .front()
            .is_some_and(|probe| probe.found.is_none() && !probe.unasked.is_empty())
        {
            self.patient_until.get_or_insert_with(|| world.now() + world.read_patience());
        }
    }

    fn write_back(
        &mut self,
        metadata: &LedgerMetadata,
        timeout: Duration,
        world: &mut dyn World,
    ) -> Result<()> {
        self.replicator.advance(|_| true);
        self.replicator.release(world.now());
        while let Some(replacement) = self.replicator.plan_replacement(world) {
            self.layout.replace(&replacement);
            self.replicator.adopt(&self.layout.last_fragment().ensemble, world);
            self.replacements.push(replacement);
        }
        if let Some(shortage) = self.replicator.blocking_shortage() {
            return Err(shortage.clone().into());
        }
        if self.replicator.waiting_since().is_some_and(|since| since + timeout <= world.now()) {
            let waiting_for = "writing back recovered entries";
            return Err(Error::Timeout { ledger: metadata.id, waiting_for, after: timeout });
        }
        Ok(())
    }
}

impl Machine for Recovery {
    fn handle(&mut self, event: Event, world: &mut dyn World) {
        match (event, &mut self.phase) {
            (Event::Reply(reply), _) => {
                if let Err(error) = self.handle_reply(reply, world) {
                    self.phase = Phase::Done(Err(error));
                }
            }
            (event, Phase::Marking(update) | Phase::Closing(update)) => update.handle(event, world),
            (Event::Tick, Phase::Copying(copying)) => {
                if let Err(error) = copying.replicator.tick(world) {
                    self.phase = Phase::Done(Err(error));
                }
            }
            _ => {}
        }
        self.progress(world);
    }

    fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Marking(update) | Phase::Closing(update) => update.deadline(),
            Phase::Copying(copying) => earliest([
                copying.patient_until,
                copying.stragglers_until,
                copying.replicator.deadline(),
                copying.replicator.waiting_since().map(|at| at + self.settings.operation_timeout),
            ]),
            Phase::Fencing(_) | Phase::Measuring(_) | Phase::Done(_) => None,
        }
    }
}

impl Operation for Recovery {
    type Output = Versioned;

    fn take_outcome(&mut self) -> Option<Result<Versioned>> {
        if let Phase::Done(outcome) = &self.phase { Some(outcome.clone()) } else { None }
    }
}
