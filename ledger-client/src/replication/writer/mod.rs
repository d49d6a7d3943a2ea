//! The one writer of a ledger.

mod admission;
mod backlog;
mod closing;
mod idle;
mod mender;
mod publisher;
mod syncer;
mod trust;
mod updates;

use std::collections::VecDeque;
use std::time::Instant;

use self::backlog::{Backlog, Waiting};
use self::closing::Phase;
use self::mender::Mender;
use self::publisher::Publisher;
use self::syncer::{Mark, Syncer};
use self::trust::Trust;
use super::gaps::{self, Gap};
use super::replicator::{Place, Replicator};
use super::update::Update;
use super::{Event, Machine, Refusals, World, earliest};
use crate::bookie::{AddKind, Reply, Tag};
use crate::metadata::Versioned;
use crate::model::entry::{Seal, Sealed};
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, Error, LedgerId, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// A bookie acknowledges an entry once its journal is synced.
    Synced,
    /// A bookie acknowledges at once, and only a force confirms entries.
    Deferred,
}

impl Durability {
    pub(crate) fn add_kind(self) -> AddKind {
        match self {
            Self::Synced => AddKind::Synced,
            Self::Deferred => AddKind::Deferred,
        }
    }
}

/// The writer of one ledger. It takes appends, acknowledges them in order, sees to it that every
/// copy is stored, and closes the ledger. Callers pass a ticket `T` with each append and force, and
/// get it back with the result from [`Self::poll_completed`].
///
/// # How it works
///
/// 1. An append waits in the [`Backlog`] until there is room for it.
/// 2. It gets its id and digest, and the [`Replicator`] sends it to its bookies.
/// 3. It is acknowledged when an ack quorum has stored it and all earlier entries are acknowledged.
///    [`Trust`] decides whose answers count.
/// 4. The [`Publisher`] tells the bookies, and so the readers, that it is confirmed.
/// 5. If a bookie was out and has missed the entry, the [`Mender`] copies it there later.
///
/// `updates.rs` decides when the ledger's metadata is read or changed, for example to replace a
/// bookie.
///
/// # States
///
/// A writer goes through the [`Phase`]s *open*, *draining* (a close waits for appends and copies),
/// *closing* (the ledger's end is being stored) and *closed*. It can also end early in two ways,
/// and its close then returns the cause:
///
/// - A *stopped* writer takes no more appends, but still writes those that it has taken.
/// - A *failed* writer sends no more entries. The outcome of those that were on their way is
///   unknown.
///
/// # Invariants
///
/// - An append that was taken is written, or the writer fails. No entry is ever skipped.
/// - One update of the metadata runs at a time. Acknowledgements wait for it if it replaces a
///   bookie, or if [`Trust`] needs it to believe enough bookies.
/// - If a copy is missing and Java's auditor cannot find that yet (see [`gaps`]), new entries carry
///   a last add confirmed that lies before the copy. Any recovery, Java's too, writes back all
///   entries after that point, and so sends the copy again.
pub(crate) struct Writer<T> {
    ledger: Versioned,
    seal: Seal,
    settings: Settings,
    durability: Durability,
    backlog: Backlog<T>,
    refusals: Refusals,
    calls: i64,
    /// The time from which the timeout of the most recently sent entry runs.
    last_called_at: Instant,
    /// Since when the first waiting append has been waiting for the caller to append an earlier id.
    stranded_since: Option<Instant>,
    /// The entries that are sent and not acknowledged, in order, each with the start of its timeout.
    sent: VecDeque<(Instant, T)>,
    sent_length: u64,
    confirmed: Mark,
    /// The last add confirmed that the latest entry carried.
    carried: i64,
    /// The forces that are waiting, each with the last entry that it must cover and the time of its
    /// call.
    forces: VecDeque<(i64, Instant, T)>,
    replicator: Replicator,
    trust: Trust,
    /// The latest entry. It is kept only while some bookie has stored no entry at all (see
    /// `idle.rs`).
    sample: Option<Sealed>,
    syncer: Syncer,
    publisher: Publisher,
    mender: Mender,
    update: Option<Update>,
    /// Whether the metadata is too large for any further edge.
    is_metadata_full: bool,
    /// Set while a change of ensemble waits for the entries that are on their way. No new entry is
    /// sent meanwhile.
    settling_until: Option<Instant>,
    /// A bookie that has no entry of a ledger answers polls at once, so tails of an empty ledger
    /// poll less and less often. If the first entry is acknowledged after this time, the writer
    /// wakes those tails by storing the metadata again.
    announce_after: Option<Instant>,
    stopped: Option<Error>,
    failure: Option<Error>,
    phase: Phase,
    completed: VecDeque<(T, Result<i64>)>,
    latency: metrics::Histogram,
}

impl<T> Writer<T> {
    /// `open_at` is a time such that the ledger was known to be open at some later moment.
    pub(crate) fn new(
        ledger: Versioned,
        open_at: Instant,
        durability: Durability,
        settings: Settings,
        now: Instant,
    ) -> Self {
        let (seal, quorum) = (ledger.metadata.seal(), ledger.metadata.quorum);
        let kind = durability.add_kind();
        Self {
            replicator: Replicator::new(&ledger.metadata, seal.key, kind, -1, &settings),
            trust: Trust::new(quorum.ensemble_size(), open_at, &settings),
            publisher: Publisher::new(quorum, settings.publish_delay),
            mender: Mender::new(seal.clone(), settings),
            is_metadata_full: gaps::is_full(&ledger.metadata),
            ledger,
            seal,
            settings,
            durability,
            backlog: Backlog::new(),
            refusals: Refusals::default(),
            calls: 0,
            last_called_at: now,
            stranded_since: None,
            sent: VecDeque::new(),
            sent_length: 0,
            confirmed: Mark { entry: -1, length: 0 },
            carried: -1,
            forces: VecDeque::new(),
            sample: None,
            syncer: Syncer::default(),
            update: None,
            settling_until: None,
            announce_after: Some(now + settings.patience() / 10),
            stopped: None,
            failure: None,
            phase: Phase::Open,
            completed: VecDeque::new(),
            latency: metrics::histogram!("ledger_append_seconds"),
        }
    }

    pub(crate) fn ledger(&self) -> &Versioned {
        &self.ledger
    }

    /// The last add confirmed.
    pub(crate) fn confirmed(&self) -> i64 {
        self.confirmed.entry
    }

    /// The payload bytes up to the last add confirmed.
    pub(crate) fn length(&self) -> u64 {
        self.confirmed.length
    }

    /// How many appends have been taken and have not ended.
    pub(crate) fn pending(&self) -> usize {
        self.backlog.len() + self.sent.len()
    }

    /// The next ticket whose call has ended, with the entry that it wrote or confirmed.
    pub(crate) fn poll_completed(&mut self) -> Option<(T, Result<i64>)> {
        self.completed.pop_front()
    }

    /// Notes that time has passed which [`World::now`] has not counted, as in a suspended machine.
    pub(crate) fn lost_time(&mut self, world: &mut dyn World) {
        self.trust.doubt_all(world.now());
    }

    fn id(&self) -> LedgerId {
        self.ledger.metadata.id
    }

    /// The gaps that are not filled yet.
    fn gaps(&self) -> impl Iterator<Item = &Gap> + Clone {
        self.replicator.gaps.iter().chain(self.mender.gaps())
    }

    fn send(&mut self, append: Waiting<T>, world: &mut dyn World) {
        if self.sent.is_empty() && self.trust.idle_at() < world.now() {
            self.ask_bookies(world);
        }
        self.sent_length += append.payload.len() as u64;
        // If no edge will come, waiting for one would hold up Java's tails for the whole outage.
        let hidden = gaps::hidden_from(self.gaps(), &self.ledger.metadata);
        let hidden = hidden.filter(|_| !self.is_metadata_full);
        let settled = hidden.unwrap_or(i64::MAX).min(self.replicator.first_queued()) - 1;
        self.carried = self.carried.max(self.confirmed.entry.min(settled));
        let id = self.replicator.next();
        let entry = self.seal.entry(id, self.carried, self.sent_length, append.payload);
        if self.durability == Durability::Synced && self.trust.without_entry().next().is_some() {
            self.sample = Some(entry.clone());
        }
        self.replicator.push(entry, world);
        // If the entry had to wait for an earlier id, its timeout runs from the call that supplied
        // that id.
        self.last_called_at = self.last_called_at.max(append.called_at);
        self.sent.push_back((self.last_called_at, append.ticket));
        self.publisher.carried(self.carried, world.now());
        self.stranded_since = None;
    }

    fn handle_reply(&mut self, reply: Reply, world: &mut dyn World) -> Result<()> {
        let (ledger, now) = (self.id(), world.now());
        let broken = |source| Error::Bookie { ledger, bookie: reply.bookie.clone(), source };
        if let (Durability::Deferred, Ok(answer)) = (self.durability, &reply.result) {
            let (connection, confirmed) = (answer.connection, self.confirmed.entry);
            (self.syncer.check_continuity(&reply.bookie, reply.tag, connection, confirmed))
                .map_err(broken)?;
        }
        match (reply.tag, &reply.result) {
            (Tag::Add(entry), result) => {
                if let Ok(answer) = result {
                    for position in positions(self.replicator.ensemble(), &reply.bookie) {
                        self.trust.stored(position, answer.connected_at, now);
                    }
                    self.phase.note_progress(now);
                }
                self.mender.handle_add(&reply.bookie, entry, result.is_ok());
                let result = result.as_ref().map(drop).map_err(Clone::clone);
                self.replicator.handle_reply(&reply.bookie, entry, result, world)?;
            }
            (Tag::Read(-1), result) => {
                let positions: Vec<_> =
                    positions(self.replicator.ensemble(), &reply.bookie).collect();
                // Do not wait for the add to time out as well.
                if matches!(result, Err(BookieError::Timeout)) && !positions.is_empty() {
                    self.replicator.fail(&reply.bookie, BookieError::Timeout, now)?;
                }
                for position in positions {
                    self.trust.answered(position, result.as_ref().err(), now);
                    self.replicator.resume(position, world);
                }
            }
            (Tag::Read(first) | Tag::Batch(first), _) => {
                self.mender.handle_read(first, reply, &self.ledger.metadata, world);
            }
            (Tag::Force, Err(source)) => return Err(broken(source.clone())),
            (Tag::Force, Ok(_)) => self.confirmed = self.syncer.forced().unwrap_or(self.confirmed),
            (Tag::WriteLac(entry), result) => {
                let positions = positions(self.replicator.ensemble(), &reply.bookie);
                positions.filter(|_| result.is_ok()).for_each(|at| self.trust.wrote(at, now));
                self.publisher.handle_reply(entry, result.is_ok(), now);
            }
            _ => {}
        }
        Ok(())
    }

    /// Does all that the state and the time allow.
    fn progress(&mut self, world: &mut dyn World) {
        if self.is_writing()
            && let Err(error) = self.replicate(world)
        {
            self.fail(error);
        }
        self.progress_close(world);
    }

    fn replicate(&mut self, world: &mut dyn World) -> Result<()> {
        loop {
            let has_updated = self.finish_update(world)?;
            if !self.is_changing_ensemble() {
                self.acknowledge(world.now());
            }
            self.replicator.release(world.now());
            self.admit(world);
            if self.update.is_some() {
                break;
            }
            let was_settling = self.settling_until.is_some();
            let Some(intent) = self.next_update(has_updated, world) else {
                if was_settling {
                    self.admit(world);
                }
                break;
            };
            // The update has no timeout. If its reply is lost, a change of ensemble may still be
            // stored later, so the writer could never safely go back to the old ensemble. Appends
            // still end at their own deadline.
            self.update = Some(Update::start(intent, self.ledger.clone(), None, world));
        }
        // If the lack of a spare blocks the writer, bookies that failed earlier may be tried again.
        // That is not allowed while an update runs. Otherwise two dead spares would replace each
        // other in a tight loop, each change making the other one eligible again.
        if self.update.is_none()
            && let Some(shortage) = self.replicator.blocking_shortage()
        {
            // If no entry was ever stored and every bookie refuses our TLS or SASL, the credentials
            // are wrong, so fail now. If they worked before, they may just be getting renewed, so
            // keep trying.
            if self.replicator.acked() < 0 && shortage.is_due_to_handshakes() {
                return Err(shortage.clone().into());
            }
            self.replicator.allow_failed_spares();
        }
        self.mend(world);
        self.send_sample(world);
        self.progress_forces(world);
        if self.pending() == 0 {
            self.publisher.note_idle(world.now());
        }
        let ensemble = self.replicator.ensemble();
        self.publisher.progress(self.confirmed.entry, &self.seal, ensemble, world);
        match self.call_deadline() {
            Some(deadline) if deadline <= world.now() => Err(self.overdue()),
            _ => Ok(()),
        }
    }

    fn mend(&mut self, world: &mut dyn World) {
        let (metadata, mut gaps) =
            (&self.ledger.metadata, std::mem::take(&mut self.replicator.gaps));
        let place = |gap: &Gap| self.replicator.place(gap);
        let is_over = |gap: &Gap| place(gap) != Place::Out;
        self.mender.extend(gaps.take_ready(metadata, self.is_metadata_full, is_over));
        self.mender.progress(metadata, place, world);
        self.replicator.gaps = gaps;
    }

    fn acknowledge(&mut self, now: Instant) {
        let first = self.replicator.acked() + 1;
        let Some(sent) = self.replicator.advance(|position| self.trust.believes(position)) else {
            return;
        };
        self.trust.acknowledged(sent, now);
        self.announce_after.take_if(|after| now <= *after);
        for entry in first..=self.replicator.acked() {
            let (called_at, ticket) = self.sent.pop_front().expect("every sent entry has a ticket");
            self.latency.record(now - called_at);
            self.completed.push_back((ticket, Ok(entry)));
        }
        if self.durability == Durability::Synced {
            self.confirmed = self.acked();
        }
    }

    fn acked(&self) -> Mark {
        Mark { entry: self.replicator.acked(), length: self.replicator.acked_length() }
    }

    fn progress_forces(&mut self, world: &mut dyn World) {
        let confirmed = self.confirmed.entry;
        while let Some((.., ticket)) = self.forces.pop_front_if(|(entry, ..)| *entry <= confirmed) {
            self.completed.push_back((ticket, Ok(confirmed)));
        }
        // A close also forces. Otherwise the ledger would end before entries whose appends have
        // succeeded.
        let wanted = match (self.forces.front(), &self.phase) {
            (Some((entry, ..)), _) => *entry,
            (None, Phase::Draining { .. }) => self.replicator.next() - 1,
            (None, _) => return,
        };
        // A force covers only entries that all of their bookies have answered for. It travels on
        // another connection and could overtake an add, whose copy a restart would then lose
        // unnoticed. Under deferred sync those are exactly the entries that have left the queue, as
        // no bookie is given up.
        let (entry, length) = self.replicator.released();
        if confirmed < wanted && wanted <= entry {
            self.syncer.force(Mark { entry, length }, self.replicator.ensemble(), world);
        }
    }

    /// When the oldest append or force will have taken too long.
    fn call_deadline(&self) -> Option<Instant> {
        let append = self.sent.front().map(|(called_at, _)| *called_at).or_else(|| {
            let next = self.backlog.first().filter(|it| it.may_be(self.replicator.next()))?;
            Some(next.called_at.max(self.last_called_at))
        });
        let force = self.forces.front().map(|(_, called_at, _)| *called_at);
        Some(earliest([append, force])? + self.settings.operation_timeout)
    }

    fn overdue(&self) -> Error {
        let waiting_for = match self.replicator.blocking_shortage() {
            _ if self.is_changing_ensemble() => "storing a new ensemble in its metadata",
            Some(shortage) => return shortage.clone().into(),
            None if self.trust.needs_metadata() => {
                "its metadata, which must show that no bookie has lost a fence"
            }
            None => "its bookies",
        };
        Error::Timeout { ledger: self.id(), waiting_for, after: self.settings.operation_timeout }
    }

    fn fail(&mut self, error: Error) {
        tracing::warn!(ledger = %self.id(), %error, "the writer has stopped");
        let forces = self.forces.drain(..).map(|(.., ticket)| ticket);
        let unknown = self.sent.drain(..).map(|(_, ticket)| ticket).chain(forces);
        self.completed.extend(unknown.map(|ticket| (ticket, Err(error.clone().in_doubt()))));
        let cause = Box::new(error.clone());
        self.refuse_waiting(&Error::WriterStopped { ledger: self.id(), cause });
        self.stop_writing();
        self.failure = Some(error);
    }

    fn stop_writing(&mut self) {
        self.replicator.finish();
        self.mender.stop();
        (self.update, self.sample, self.settling_until) = (None, None, None);
    }

    fn is_writing(&self) -> bool {
        self.failure.is_none() && matches!(self.phase, Phase::Open | Phase::Draining { .. })
    }

    fn handle_while_writing(&mut self, event: Event, world: &mut dyn World) -> Result<()> {
        match event {
            Event::Reply(reply) => return self.handle_reply(reply, world),
            Event::Tick => {
                self.replicator.tick(world)?;
                self.mender.tick(&self.ledger.metadata, world);
            }
            Event::Loaded(_) | Event::Stored(_) => {}
        }
        if let Some(update) = &mut self.update {
            update.handle(event, world);
        }
        Ok(())
    }
}

fn positions(ensemble: &[BookieId], bookie: &BookieId) -> impl Iterator<Item = usize> {
    (0..ensemble.len()).filter(move |&position| ensemble[position] == *bookie)
}

impl<T> Machine for Writer<T> {
    fn handle(&mut self, event: Event, world: &mut dyn World) {
        if let Phase::Closing(update) = &mut self.phase {
            update.handle(event, world);
        } else if self.is_writing()
            && let Err(error) = self.handle_while_writing(event, world)
        {
            self.fail(error);
        }
        self.progress(world);
    }

    fn deadline(&self) -> Option<Instant> {
        if !self.is_writing() {
            return self.close_deadline();
        }
        earliest([
            self.update.as_ref().and_then(Update::deadline),
            self.settling_until,
            self.replicator.deadline(),
            self.call_deadline(),
            self.stranded_since.map(|since| since + self.settings.operation_timeout),
            self.publisher.deadline(),
            self.mender.deadline(),
            self.sample_due_at(),
            self.close_deadline(),
        ])
    }
}
