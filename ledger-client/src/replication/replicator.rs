//! Brings consecutive entries to an ack quorum each, for the writer and for recovery alike.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{World, earliest};
use crate::bookie::{AddKind, Request};
use crate::metadata::Replacement;
use crate::model::digest::MasterKey;
use crate::model::entry::Sealed;
use crate::{BookieError, BookieId, EntryId, Error, LedgerId, LedgerMetadata, Quorum};
use crate::{Result, Shortage};

/// Below the 10,000 requests that a bookie thread queues before it refuses more.
const MAX_PENDING_ENTRIES: usize = 8192;
/// How long a bookie that could not be replaced is left alone.
const PROBE_DELAY: Duration = Duration::from_millis(500);
/// How long a bookie that failed is not taken as a spare, unless nothing else helps.
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

pub(super) struct Replicator {
    ledger: LedgerId,
    quorum: Quorum,
    key: MasterKey,
    kind: AddKind,
    ensemble: Vec<BookieId>,
    /// By position in the ensemble.
    health: Vec<Health>,
    /// An entry stays until it is acknowledged and every request for it has ended, so that what
    /// waits in the queue of a slow bookie still counts against the limit.
    queue: VecDeque<Pending>,
    queued_bytes: usize,
    /// The unanswered adds to bookies that are thought to be down. They keep no entry in the
    /// queue, or a silent bookie would stall the writer for a request timeout with each of them.
    probes: Vec<(BookieId, i64)>,
    next: i64,
    acked: i64,
    acked_length: u64,
    failures: Vec<(BookieId, BookieError, Instant)>,
    shortage: Option<Shortage>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Up,
    /// It has just failed, and a spare must be looked for.
    Failed,
    /// There was no spare. It gets nothing until then.
    Down(Instant),
    /// It gets one entry, to see whether it is back.
    Probing {
        sent: bool,
    },
}

struct Pending {
    entry: Sealed,
    since: Instant,
    /// A bit for each replica that was sent and has not failed.
    sent: u64,
    /// A bit for each replica that the bookie now at its position has stored.
    acks: u64,
    unanswered: usize,
}

impl Replicator {
    /// Continues the last fragment after the entry `acked`.
    pub(super) fn new(
        metadata: &LedgerMetadata,
        key: MasterKey,
        kind: AddKind,
        acked: i64,
    ) -> Self {
        let ensemble = metadata.last_fragment().ensemble.clone();
        Self {
            ledger: metadata.id,
            quorum: metadata.quorum,
            key,
            kind,
            health: vec![Health::Up; ensemble.len()],
            ensemble,
            queue: VecDeque::new(),
            queued_bytes: 0,
            probes: Vec::new(),
            next: acked + 1,
            acked,
            acked_length: 0,
            failures: Vec::new(),
            shortage: None,
        }
    }

    pub(super) fn ensemble(&self) -> &[BookieId] {
        &self.ensemble
    }

    /// The id that the next entry must have.
    pub(super) fn next(&self) -> i64 {
        self.next
    }

    /// The entry up to which all have reached an ack quorum.
    pub(super) fn acked(&self) -> i64 {
        self.acked
    }

    /// The ledger's length at [`Self::acked`], if that entry went through here.
    pub(super) fn acked_length(&self) -> u64 {
        self.acked_length
    }

    /// Whether bookies beyond the ack quorum have answered too.
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether another entry may follow. The last one may overshoot, so any size gets through.
    pub(super) fn has_room(&self, max_bytes: usize) -> bool {
        self.queued_bytes < max_bytes && self.queue.len() < MAX_PENDING_ENTRIES
    }

    /// When the oldest entry that lacks its acknowledgement was sent.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        Some(self.queue.get(self.index(self.acked + 1)?)?.since)
    }

    pub(super) fn push(&mut self, entry: Sealed, world: &mut dyn World) {
        debug_assert_eq!(entry.number(), self.next);
        self.queued_bytes += entry.stored_len();
        self.queue.push_back(Pending {
            entry,
            since: world.now(),
            sent: 0,
            acks: 0,
            unanswered: 0,
        });
        self.next += 1;
        for position in self.quorum.write_set(self.next - 1) {
            self.send(self.next - 1, position, world);
        }
    }

    /// Takes a bookie's reply to an add. An error ends the writing.
    pub(super) fn handle_reply(
        &mut self,
        bookie: BookieId,
        entry: i64,
        result: Result<(), BookieError>,
        world: &mut dyn World,
    ) -> Result<()> {
        let ledger = self.ledger;
        let mut pending = self.index(entry).and_then(|index| self.queue.get_mut(index));
        match (self.probes.iter().position(|(to, of)| *of == entry && *to == bookie), &mut pending)
        {
            (Some(probe), _) => drop(self.probes.swap_remove(probe)),
            (None, Some(pending)) => pending.unanswered -= 1,
            (None, None) => return Ok(()),
        }
        // A bookie that has been replaced is not where readers will look, so its ack is void.
        let position = self.ensemble.iter().position(|member| *member == bookie);
        let replica = position.and_then(|position| self.quorum.replica(entry, position));
        match (result, position.zip(replica)) {
            (Err(BookieError::Fenced), _) => return Err(Error::Fenced { ledger }),
            (Err(BookieError::Unauthorized), _) => {
                return Err(Error::Unauthorized { ledger, bookie });
            }
            (_, None) => {}
            (Ok(()), Some((position, replica))) => {
                if let Some(pending) = pending {
                    pending.acks |= 1 << replica;
                }
                if matches!(self.health[position], Health::Probing { .. }) {
                    self.health[position] = Health::Up;
                    self.resend(position, world);
                }
            }
            // A newcomer could not be given the entries that the failed bookie never synced.
            (Err(source), Some(_)) if self.kind == AddKind::Deferred => {
                return Err(Error::Bookie { ledger, bookie, source });
            }
            (Err(error), Some((position, replica))) => {
                if let Some(pending) = pending {
                    pending.sent &= !(1 << replica);
                }
                if matches!(self.health[position], Health::Up | Health::Probing { .. }) {
                    tracing::debug!(%ledger, %bookie, %error, "a bookie failed an add");
                    self.health[position] = Health::Failed;
                    self.failures.retain(|(earlier, ..)| *earlier != bookie);
                    self.failures.push((bookie, error, world.now()));
                }
            }
        }
        Ok(())
    }

    /// Acknowledges what has reached its quorum, in order. It must not be called between
    /// [`Self::plan_replacement`] and [`Self::adopt`]: the new fragment's start is fixed by then.
    pub(super) fn advance(&mut self) {
        while let Some(pending) = self.index(self.acked + 1).and_then(|index| self.queue.get(index))
            && pending.acks.count_ones() as usize >= self.quorum.ack_quorum()
        {
            self.acked += 1;
            self.acked_length = pending.entry.ledger_length();
        }
        let acked = self.acked;
        let is_done =
            |pending: &mut Pending| pending.unanswered == 0 && pending.entry.number() <= acked;
        while let Some(done) = self.queue.pop_front_if(is_done) {
            self.queued_bytes -= done.entry.stored_len();
        }
    }

    /// Looks for spares for the bookies that have failed. Those without one keep their place:
    /// the others may still make an ack quorum, and the bookie may come back.
    pub(super) fn plan_replacement(&mut self, world: &mut dyn World) -> Option<Replacement> {
        let now = world.now();
        let is_due = |health: Health| match health {
            Health::Failed => true,
            Health::Down(until) => until <= now,
            Health::Up | Health::Probing { .. } => false,
        };
        if !self.health.iter().copied().any(is_due) {
            return None;
        }
        // A member's failure is kept while it is a member, so that it is never its own spare.
        self.failures
            .retain(|(bookie, _, at)| now < *at + FAILURE_MEMORY || self.ensemble.contains(bookie));
        let failed: Vec<_> = self
            .failures
            .iter()
            .map(|(bookie, error, _)| (bookie.clone(), error.clone()))
            .collect();
        let mut ensemble = self.ensemble.clone();
        let mut swaps: Vec<(BookieId, BookieId)> = Vec::new();
        for position in 0..ensemble.len() {
            if !is_due(self.health[position]) {
                continue;
            }
            match world.find_spare(self.quorum, &ensemble, position, &failed) {
                Ok(spare) => {
                    swaps.push((std::mem::replace(&mut ensemble[position], spare.clone()), spare));
                }
                Err(shortage) if self.health[position] == Health::Failed => {
                    self.shortage = Some(shortage);
                    self.health[position] = Health::Down(now + PROBE_DELAY);
                }
                Err(_) => {
                    self.health[position] = Health::Probing { sent: false };
                    self.resend(position, world);
                }
            }
        }
        (!swaps.is_empty()).then(|| Replacement { first_entry: EntryId::at(self.acked + 1), swaps })
    }

    /// Moves to the ensemble of a fragment that starts after the last acknowledged entry.
    pub(super) fn adopt(&mut self, ensemble: &[BookieId], world: &mut dyn World) {
        for (position, bookie) in ensemble.iter().enumerate() {
            if self.ensemble[position] == *bookie {
                continue;
            }
            let old = std::mem::replace(&mut self.ensemble[position], bookie.clone());
            tracing::info!(ledger = %self.ledger, %old, new = %bookie, from = self.acked + 1, "replaced a bookie");
            self.health[position] = Health::Up;
            for pending in &mut self.queue {
                if let Some(replica) = self.quorum.replica(pending.entry.number(), position) {
                    pending.sent &= !(1 << replica);
                    pending.acks &= !(1 << replica);
                }
            }
            self.resend(position, world);
        }
    }

    /// Why the oldest waiting entry cannot reach its quorum, if bookies without a spare stop it.
    pub(super) fn obstacle(&self) -> Option<&Shortage> {
        let shortage = self.shortage.as_ref()?;
        let pending = self.queue.get(self.index(self.acked + 1)?)?;
        let hopeful =
            self.quorum.write_set(self.acked + 1).enumerate().filter(|&(replica, position)| {
                self.health[position] == Health::Up || pending.acks & (1 << replica) != 0
            });
        (hopeful.count() < self.quorum.ack_quorum()).then_some(shortage)
    }

    /// Lets bookies that failed earlier be spares again.
    pub(super) fn forgive(&mut self) {
        self.failures.retain(|(bookie, ..)| self.ensemble.contains(bookie));
    }

    /// When [`Self::plan_replacement`] has something to try again.
    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.health.iter().map(|health| match health {
            Health::Down(until) => Some(*until),
            Health::Up | Health::Failed | Health::Probing { .. } => None,
        }))
    }

    /// Frees the entries of a writer that has failed.
    pub(super) fn abandon(&mut self) {
        self.queue = VecDeque::new();
        self.queued_bytes = 0;
        self.next = self.acked + 1;
    }

    fn index(&self, entry: i64) -> Option<usize> {
        usize::try_from(entry - (self.next - self.queue.len() as i64)).ok()
    }

    fn resend(&mut self, position: usize, world: &mut dyn World) {
        for entry in self.acked + 1..self.next {
            self.send(entry, position, world);
        }
    }

    /// Sends `entry` to the bookie at `position`, if it belongs there and is not on its way.
    fn send(&mut self, entry: i64, position: usize, world: &mut dyn World) {
        let Some((index, replica)) = self.index(entry).zip(self.quorum.replica(entry, position))
        else {
            return;
        };
        let pending = &mut self.queue[index];
        if (pending.sent | pending.acks) & (1 << replica) != 0 {
            return;
        }
        match &mut self.health[position] {
            Health::Up => pending.unanswered += 1,
            Health::Probing { sent: sent @ false } => {
                *sent = true;
                self.probes.push((self.ensemble[position].clone(), entry));
            }
            Health::Probing { .. } | Health::Failed | Health::Down(_) => return,
        }
        pending.sent |= 1 << replica;
        let request = Request::Add { key: self.key, entry: pending.entry.clone(), kind: self.kind };
        world.send(&self.ensemble[position], request);
    }
}
