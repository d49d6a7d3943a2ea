//! Sends consecutive entries to their bookies and counts the answers. The writer and recovery both
//! use it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::gaps::{Gap, Gaps};
use super::{World, earliest};
use crate::bookie::{AddKind, Request};
use crate::metadata::Replacement;
use crate::model::backoff::Backoff;
use crate::model::digest::MasterKey;
use crate::model::entry::Sealed;
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, EntryId, Error, LedgerId, LedgerMetadata, Quorum};
use crate::{Result, Shortage};

/// Limits the queue when entries are so small that `max_pending_bytes` would allow too many.
const MAX_PENDING_ENTRIES: usize = 8192;
/// A bookie with this many unanswered adds is not sent the newest entry. See [`Replicator`].
const MAX_UNCERTAIN: usize = 256;
/// How long a bookie that failed is not taken as a spare, unless there is no other spare.
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

/// Sends each entry to its whole write set, and acknowledges entries in order once an ack quorum
/// has them.
///
/// Each bookie of the ensemble is *up* or *out*. An entry stays in the queue until all of its
/// bookies that are up have stored it, so the slowest of them sets the pace. A bookie goes out when
/// it fails an add, or when it is silent for [`Settings::patience`] while the queue is full. It is
/// then sent no new entries, and any of three things can follow:
///
/// - A spare takes its place, from the first entry that is not acknowledged.
/// - It stores the *probe*, which is one entry that we keep sending to it, with pauses. It is then
///   up again, and is sent all the entries in the queue that it lacks.
/// - The queue fills up, or an acknowledged entry has waited for the bookie for the patience.
///   Entries then leave the queue without that bookie's copy, which is recorded in [`Gaps`].
///
/// # Invariants
///
/// - Every copy of an acknowledged entry is stored, or is still in the queue, or is recorded as a
///   gap.
/// - Only the bookie that has a position now counts for it. An answer from a replaced bookie is
///   ignored.
///
/// # The withheld entry
///
/// If a bookie falls silent, it may have stored any subset of the entries that it was sent. Showing
/// such a gap to the auditor takes many edges, unless it ends with an entry that the bookie
/// certainly lacks (see [`super::gaps`]). So while a bookie has [`MAX_UNCERTAIN`] unanswered adds, a
/// writer *withholds* the newest entry for that bookie. The entry is sent as soon as there is a newer
/// one to withhold, or the bookie has fewer unanswered adds. If the ack quorum is the whole write
/// quorum, there are no gaps and nothing is withheld.
pub(super) struct Replicator {
    ledger: LedgerId,
    quorum: Quorum,
    key: MasterKey,
    kind: AddKind,
    max_bytes: usize,
    patience: Duration,
    /// Other clients can store an ensemble that names one bookie twice (BookKeeper #207), so
    /// nothing here may assume that the bookies differ.
    ensemble: Vec<BookieId>,
    /// By position in the ensemble.
    members: Vec<Member>,
    queue: VecDeque<Pending>,
    queued_bytes: usize,
    next: i64,
    acked: i64,
    acked_length: u64,
    released_length: u64,
    failures: Vec<(BookieId, BookieError, Instant)>,
    shortage: Option<Shortage>,
    pub(super) gaps: Gaps,
}

/// What has become of the bookie of a gap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Up,
    Out,
    Replaced,
}

#[derive(Default)]
struct Member {
    out: Option<Out>,
    /// Whether [`Replicator::hold`] has paused the sending of entries to this bookie.
    is_held: bool,
    /// How many entries of the queue are on their way to the bookie.
    open_adds: usize,
    /// The bookie's newest entry, if it has not been sent because of [`MAX_UNCERTAIN`].
    withheld: Option<i64>,
    /// When the bookie last stored an entry.
    heard_at: Option<Instant>,
    /// The pauses between probes. A spare inherits them, and they are reset only when an entry is
    /// stored. So a series of dead spares is tried more and more slowly.
    backoff: Backoff,
}

struct Out {
    probe: Sealed,
    /// `None` while the probe is on its way.
    probe_at: Option<Instant>,
    probe_failed_at: Option<Instant>,
    wants_spare: bool,
    /// Whether an entry has left the queue without this bookie's copy. If so, later entries do not
    /// wait for the bookie either.
    has_gap: bool,
}

/// An entry in the queue. The three masks have one bit for each replica. A bit describes the bookie
/// that has the replica's position now, and is cleared when that bookie is replaced.
struct Pending {
    entry: Sealed,
    since: Instant,
    /// The bookie has been sent the entry at some time.
    tried: u64,
    /// An add is on its way.
    sent: u64,
    acks: u64,
}

impl Pending {
    /// The positions that have not stored the entry, each with its bit.
    fn lacking(&self, quorum: Quorum) -> impl Iterator<Item = (usize, u64)> + Clone + use<> {
        let (acks, positions) = (self.acks, quorum.write_set(self.entry.number()).enumerate());
        positions.map(|(replica, at)| (at, 1 << replica)).filter(move |(_, bit)| acks & bit == 0)
    }

    /// The bit of `position`, or 0 if the entry does not belong there.
    fn bit(&self, quorum: Quorum, position: usize) -> u64 {
        quorum.replica(self.entry.number(), position).map_or(0, |replica| 1 << replica)
    }
}

impl Replicator {
    /// Continues the ledger's last fragment with the entry that follows `acked`.
    pub(super) fn new(
        metadata: &LedgerMetadata,
        key: MasterKey,
        kind: AddKind,
        acked: i64,
        settings: &Settings,
    ) -> Self {
        let ensemble = metadata.last_fragment().ensemble.clone();
        Self {
            ledger: metadata.id,
            quorum: metadata.quorum,
            key,
            kind,
            max_bytes: settings.max_pending_bytes,
            patience: settings.patience(),
            members: ensemble.iter().map(|_| Member::default()).collect(),
            ensemble,
            queue: VecDeque::new(),
            queued_bytes: 0,
            next: acked + 1,
            acked,
            acked_length: 0,
            released_length: 0,
            failures: Vec::new(),
            shortage: None,
            gaps: Gaps::default(),
        }
    }

    pub(super) fn ensemble(&self) -> &[BookieId] {
        &self.ensemble
    }

    pub(super) fn is_up(&self, position: usize) -> bool {
        self.members[position].out.is_none()
    }

    pub(super) fn place(&self, gap: &Gap) -> Place {
        match self.is_up(gap.position) {
            _ if self.ensemble[gap.position] != gap.bookie => Place::Replaced,
            true => Place::Up,
            false => Place::Out,
        }
    }

    /// The id that the next entry must have.
    pub(super) fn next(&self) -> i64 {
        self.next
    }

    /// The highest entry that has reached its ack quorum, together with all entries before it.
    pub(super) fn acked(&self) -> i64 {
        self.acked
    }

    /// The ledger's length at [`Self::acked`]. It is 0 until this replicator has acknowledged an
    /// entry.
    pub(super) fn acked_length(&self) -> u64 {
        self.acked_length
    }

    /// The last entry that has left the queue, and the ledger's length there.
    pub(super) fn released(&self) -> (i64, u64) {
        (self.first_queued() - 1, self.released_length)
    }

    /// Whether a bookie that is up has yet to store an entry.
    pub(super) fn awaits_copies(&self) -> bool {
        let mut lacking = self.queue.iter().rev().flat_map(|pending| pending.lacking(self.quorum));
        lacking.any(|(position, _)| self.is_up(position))
    }

    /// Whether every entry is acknowledged, and stored by all of its bookies that are up.
    pub(super) fn is_settled(&self) -> bool {
        self.acked + 1 == self.next && !self.awaits_copies()
    }

    /// Whether some bookie is out and has not failed a probe after `since`, so that it may yet be
    /// back.
    pub(super) fn awaits_probe(&self, since: Instant) -> bool {
        self.outs().any(|out| out.probe_failed_at < Some(since))
    }

    /// Whether the queue can take another entry. The limit is checked before the entry is added, so
    /// an entry that is larger than the limit still gets through.
    pub(super) fn has_room(&self) -> bool {
        self.queued_bytes < self.max_bytes && self.queue.len() < MAX_PENDING_ENTRIES
    }

    /// When the oldest entry that lacks its acknowledgement was sent.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        Some(self.pending(self.acked + 1)?.since)
    }

    pub(super) fn push(&mut self, entry: Sealed, world: &mut dyn World) {
        debug_assert_eq!(entry.number(), self.next);
        self.queued_bytes += entry.stored_len();
        self.queue.push_back(Pending { entry, since: world.now(), tried: 0, sent: 0, acks: 0 });
        self.next += 1;
        for (replica, position) in self.quorum.write_set(self.next - 1).enumerate() {
            self.send_withheld(position, world);
            self.send(self.queue.len() - 1, position, 1 << replica, world);
        }
    }

    /// Keeps entries back from the bookie at `position`, until [`Self::resume`].
    pub(super) fn hold(&mut self, position: usize) {
        self.members[position].is_held = true;
    }

    pub(super) fn resume(&mut self, position: usize, world: &mut dyn World) {
        self.members[position].is_held = false;
        self.resend(position, world);
    }

    /// Takes a bookie's reply to any add, the mender's too. After an error the caller must stop
    /// writing.
    pub(super) fn handle_reply(
        &mut self,
        bookie: &BookieId,
        entry: i64,
        result: Result<(), BookieError>,
        world: &mut dyn World,
    ) -> Result<()> {
        let (ledger, now) = (self.ledger, world.now());
        if result == Err(BookieError::Fenced) {
            return Err(Error::Fenced { ledger });
        }
        let mut was_needed = false;
        // Readers will not look for the entry on a bookie that has been replaced. Such a bookie has
        // no position any more, so its answer counts for nothing.
        for position in 0..self.ensemble.len() {
            if self.ensemble[position] != *bookie {
                continue;
            }
            if let Some(pending) = self.index(entry).and_then(|index| self.queue.get_mut(index)) {
                let bit = pending.bit(self.quorum, position);
                was_needed |= bit & !pending.acks != 0;
                self.members[position].open_adds -= usize::from(pending.sent & bit != 0);
                pending.sent &= !bit;
                pending.acks |= if result.is_ok() { bit } else { 0 };
            }
            let member = &mut self.members[position];
            let is_probe = |out: &&mut Out| out.probe_at.is_none() && out.probe.number() == entry;
            match (member.out.as_mut().filter(is_probe), &result) {
                (Some(_), Ok(())) => {
                    tracing::info!(%ledger, %bookie, "a bookie is back");
                    (member.out, member.heard_at) = (None, Some(now));
                    self.resend(position, world);
                }
                (Some(out), Err(_)) => {
                    out.probe_at = Some(now + member.backoff.pause());
                    out.probe_failed_at = Some(now);
                    was_needed = true;
                }
                (None, Ok(())) => {
                    member.heard_at = Some(now);
                    member.backoff.reset();
                    self.send_withheld(position, world);
                }
                (None, Err(_)) => {}
            }
        }
        match result.err().filter(|_| was_needed) {
            Some(error) => self.fail(bookie, error, now),
            None => Ok(()),
        }
    }

    /// Marks a bookie as out. After an error the caller must stop writing.
    pub(super) fn fail(
        &mut self,
        bookie: &BookieId,
        error: BookieError,
        now: Instant,
    ) -> Result<()> {
        let ledger = self.ledger;
        if error == BookieError::Unauthorized {
            return Err(Error::Unauthorized { ledger, bookie: bookie.clone() });
        }
        // Under deferred sync no bookie can be replaced. The failed bookie may lose entries that it
        // has acknowledged without syncing, and those have left the queue, so a spare could not get
        // them.
        if self.kind == AddKind::Deferred {
            return Err(Error::Bookie { ledger, bookie: bookie.clone(), source: error });
        }
        for (position, member) in self.members.iter_mut().enumerate() {
            if self.ensemble[position] != *bookie || member.out.is_some() {
                continue;
            }
            // The probe is the oldest entry that the bookie lacks, so storing it leaves no hole
            // before it.
            let lacks = |pending: &Pending| pending.bit(self.quorum, position) & !pending.acks != 0;
            let index = self.queue.iter().position(lacks).unwrap_or(0);
            let Some(pending) = self.queue.get_mut(index) else { continue };
            tracing::info!(%ledger, %bookie, %error, "a bookie is out");
            pending.tried |= pending.bit(self.quorum, position);
            member.out = Some(Out {
                probe: pending.entry.clone(),
                probe_at: Some(now + member.backoff.pause()),
                probe_failed_at: None,
                wants_spare: true,
                has_gap: false,
            });
        }
        self.failures.retain(|(earlier, ..)| earlier != bookie);
        self.failures.push((bookie.clone(), error, now));
        Ok(())
    }

    /// Acknowledges, in order, the entries that an ack quorum has stored. Only the positions for
    /// which `counts` is true are counted. Returns when the last of those entries was sent.
    ///
    /// This must not be called while a replacement is being stored. The new fragment's first entry
    /// is fixed by then, and the entries from there on need their ack quorum in the new ensemble.
    pub(super) fn advance(&mut self, counts: impl Fn(usize) -> bool) -> Option<Instant> {
        let mut sent = None;
        while let Some(pending) = self.pending(self.acked + 1)
            && pending.acks.count_ones() as usize >= self.quorum.ack_quorum()
        {
            let positions = self.quorum.write_set(self.acked + 1).enumerate();
            let acks = positions.filter(|&(bit, at)| pending.acks >> bit & 1 != 0 && counts(at));
            if acks.count() < self.quorum.ack_quorum() {
                break;
            }
            sent = Some(pending.since);
            self.acked_length = pending.entry.ledger_length();
            self.acked += 1;
        }
        sent
    }

    /// Removes acknowledged entries from the front of the queue, as long as each of their copies is
    /// either stored or given up.
    pub(super) fn release(&mut self, now: Instant) {
        while let Some(front) = self.acked_front() {
            let is_overdue = !self.has_room() || front.since + self.patience <= now;
            let is_given_up = |(position, _): (usize, u64)| {
                self.members[position].out.as_ref().is_some_and(|out| out.has_gap || is_overdue)
            };
            if !front.lacking(self.quorum).all(is_given_up) {
                break;
            }
            self.pop();
        }
    }

    /// Takes all acknowledged entries out of the queue, and records the copies that they still lack.
    pub(super) fn cut(&mut self) {
        while self.acked_front().is_some() {
            self.pop();
        }
    }

    /// Like [`Self::cut`], and also drops the unacknowledged entries and the probes.
    pub(super) fn finish(&mut self) {
        self.cut();
        (self.queue, self.queued_bytes, self.next) = (VecDeque::new(), 0, self.acked + 1);
        self.members.fill_with(Member::default);
    }

    fn pop(&mut self) {
        let Some(front) = self.queue.pop_front() else { return };
        self.queued_bytes -= front.entry.stored_len();
        self.released_length = front.entry.ledger_length();
        for (position, bit) in front.lacking(self.quorum) {
            // In a recovery every copy is uncertain, because the ledger's writer may have sent it.
            let was_sent = front.tried & bit != 0 || self.kind == AddKind::Recovery;
            let place = (position, &self.ensemble[position]);
            self.gaps.record(self.quorum, place, front.entry.number(), was_sent);
            let member = &mut self.members[position];
            member.open_adds -= usize::from(front.sent & bit != 0);
            if let Some(out) = &mut member.out {
                out.has_gap = true;
            }
        }
    }

    /// Sends the probes that are due, and marks a bookie as out if a full queue has waited for it
    /// too long.
    ///
    /// Call this only on a tick. A tick comes after all replies that have arrived, so a bookie is
    /// not blamed for a pause of this process.
    pub(super) fn tick(&mut self, world: &mut dyn World) -> Result<()> {
        let now = world.now();
        for (bookie, member) in self.ensemble.iter().zip(&mut self.members) {
            if let Some(out) = &mut member.out
                && out.probe_at.take_if(|at| *at <= now).is_some()
            {
                out.wants_spare = true;
                let entry = out.probe.clone();
                world.send(bookie, Request::Add { key: self.key, entry, kind: self.kind });
            }
        }
        match self.stall().filter(|(at, _)| *at <= now) {
            Some((_, at)) => self.fail(&self.ensemble[at].clone(), BookieError::Timeout, now),
            None => Ok(()),
        }
    }

    /// Makes every probe due now, except those that are on their way.
    pub(super) fn probe_now(&mut self, now: Instant) {
        let outs = self.members.iter_mut().filter_map(|member| member.out.as_mut());
        outs.for_each(|out| out.probe_at = out.probe_at.map(|_| now));
    }

    /// If the queue is full: when a bookie that it waits for will have been silent too long, and
    /// that bookie's position.
    fn stall(&self) -> Option<(Instant, usize)> {
        let front = self.acked_front();
        let front = front.filter(|_| !self.has_room() && self.kind != AddKind::Deferred)?;
        let awaited = front.lacking(self.quorum).filter(|&(position, _)| self.is_up(position));
        let heard = |at: usize| self.members[at].heard_at.unwrap_or(front.since).max(front.since);
        awaited.map(|(position, _)| (heard(position) + self.patience, position)).min()
    }

    /// Looks for spares for the bookies that are out. If a bookie has no spare, it keeps its place,
    /// since the others may still make an ack quorum. The search is repeated with each probe.
    pub(super) fn plan_replacement(&mut self, world: &mut dyn World) -> Option<Replacement> {
        if !self.outs().any(|out| out.wants_spare) {
            return None;
        }
        let now = world.now();
        // A bookie's failure is remembered for as long as it is in the ensemble, so that it is
        // never chosen as its own spare.
        self.failures
            .retain(|(bookie, _, at)| now < *at + FAILURE_MEMORY || self.ensemble.contains(bookie));
        let failed: Vec<_> = self
            .failures
            .iter()
            .map(|(bookie, error, _)| (bookie.clone(), error.clone()))
            .collect();
        let mut ensemble = self.ensemble.clone();
        let mut swaps: Vec<(BookieId, BookieId)> = Vec::new();
        for (position, member) in self.members.iter_mut().enumerate() {
            let Some(out) = member.out.as_mut().filter(|out| out.wants_spare) else { continue };
            match world.find_spare(self.quorum, &ensemble, position, &failed) {
                Ok(spare) => {
                    swaps.push((std::mem::replace(&mut ensemble[position], spare.clone()), spare));
                }
                Err(shortage) => (self.shortage, out.wants_spare) = (Some(shortage), false),
            }
        }
        (!swaps.is_empty()).then(|| Replacement { first_entry: EntryId::at(self.acked + 1), swaps })
    }

    /// Moves to the ensemble of a fragment that starts after the last acknowledged entry.
    pub(super) fn adopt(&mut self, ensemble: &[BookieId], world: &mut dyn World) {
        self.cut();
        for (position, bookie) in ensemble.iter().enumerate() {
            if self.ensemble[position] == *bookie {
                continue;
            }
            for pending in &mut self.queue {
                let others = !pending.bit(self.quorum, position);
                pending.tried &= others;
                pending.sent &= others;
                pending.acks &= others;
            }
            let old = std::mem::replace(&mut self.ensemble[position], bookie.clone());
            tracing::info!(ledger = %self.ledger, %old, new = %bookie, from = self.acked + 1, "replaced a bookie");
            let (backoff, heard_at) = (self.members[position].backoff, Some(world.now()));
            self.members[position] = Member { backoff, heard_at, ..Member::default() };
            self.resend(position, world);
        }
    }

    /// Whether bookies that are out keep the oldest waiting entry from its ack quorum.
    pub(super) fn is_blocked(&self) -> bool {
        self.pending(self.acked + 1).is_some_and(|pending| {
            let lost = pending.lacking(self.quorum).filter(|&(at, _)| !self.is_up(at));
            lost.count() >= self.quorum.veto()
        })
    }

    /// Why no spare was found, if the oldest waiting entry cannot be acknowledged without one.
    pub(super) fn blocking_shortage(&self) -> Option<&Shortage> {
        self.shortage.as_ref().filter(|_| self.is_blocked())
    }

    /// Lets bookies that failed earlier be spares again.
    pub(super) fn allow_failed_spares(&mut self) {
        self.failures.retain(|(bookie, ..)| self.ensemble.contains(bookie));
    }

    /// When [`Self::tick`] or [`Self::release`] has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let is_kept = |front: &&Pending| front.lacking(self.quorum).all(|(at, _)| !self.is_up(at));
        let kept = self.acked_front().filter(is_kept).map(|front| front.since + self.patience);
        let probe = earliest(self.outs().map(|out| out.probe_at));
        earliest([probe, kept, self.stall().map(|(at, _)| at)])
    }

    fn outs(&self) -> impl Iterator<Item = &Out> {
        self.members.iter().filter_map(|member| member.out.as_ref())
    }

    /// Every copy of the entries before this one is stored, or recorded as a gap.
    pub(super) fn first_queued(&self) -> i64 {
        self.next - self.queue.len() as i64
    }

    fn acked_front(&self) -> Option<&Pending> {
        self.queue.front().filter(|_| self.first_queued() <= self.acked)
    }

    fn index(&self, entry: i64) -> Option<usize> {
        usize::try_from(entry - self.first_queued()).ok()
    }

    fn pending(&self, entry: i64) -> Option<&Pending> {
        self.queue.get(self.index(entry)?)
    }

    fn resend(&mut self, position: usize, world: &mut dyn World) {
        for index in 0..self.queue.len() {
            self.send(index, position, self.queue[index].bit(self.quorum, position), world);
        }
    }

    fn send_withheld(&mut self, position: usize, world: &mut dyn World) {
        if let Some(index) = self.members[position].withheld.take().and_then(|it| self.index(it)) {
            self.send(index, position, self.queue[index].bit(self.quorum, position), world);
        }
    }

    /// Sends a queued entry to the bookie at `position`, unless it is there or on its way.
    fn send(&mut self, index: usize, position: usize, bit: u64, world: &mut dyn World) {
        let withholds = self.kind == AddKind::Synced && self.quorum.allows_gaps();
        let (pending, member) = (&mut self.queue[index], &mut self.members[position]);
        if bit & !(pending.sent | pending.acks) == 0 || member.out.is_some() || member.is_held {
            return;
        }
        let number = pending.entry.number();
        if withholds
            && member.open_adds >= MAX_UNCERTAIN
            && self.quorum.first_at(position, number + 1) >= self.next
        {
            member.withheld = Some(number);
            return;
        }
        member.open_adds += 1;
        pending.sent |= bit;
        pending.tried |= bit;
        let request = Request::Add { key: self.key, entry: pending.entry.clone(), kind: self.kind };
        world.send(&self.ensemble[position], request);
    }
}
