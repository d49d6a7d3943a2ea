//! How a writer ends: it finishes its appends, waits for the remaining copies, and stores the end.

use std::time::Instant;

use super::Writer;
use crate::metadata::Versioned;
use crate::replication::replicator::Place;
use crate::replication::update::{Intent, Update};
use crate::replication::{World, gaps};
use crate::{EntryId, Error, LedgerMetadata, LedgerState, Result};

pub(super) enum Phase {
    Open,
    /// The close has been called. It waits for the appends, and then for their copies beyond the
    /// ack quorum.
    Draining {
        called_at: Instant,
        /// When a bookie last stored an entry, or else the time of the call.
        progress_at: Instant,
    },
    Closing(Update),
    Closed(Result<Versioned>),
}

impl Phase {
    pub(super) fn note_progress(&mut self, now: Instant) {
        if let Self::Draining { progress_at, .. } = self {
            *progress_at = now;
        }
    }
}

impl<T> Writer<T> {
    pub(crate) fn close(&mut self, world: &mut dyn World) {
        if matches!(self.phase, Phase::Open) {
            self.stop_after_unseen_refusal();
            let now = world.now();
            self.phase = Phase::Draining { called_at: now, progress_at: now };
            self.replicator.probe_now(now);
            self.progress(world);
        }
    }

    /// How the close ended, once it has.
    pub(crate) fn closed(&self) -> Option<&Result<Versioned>> {
        if let Phase::Closed(outcome) = &self.phase { Some(outcome) } else { None }
    }

    /// Ends everything at once, because no more events will come.
    pub(crate) fn abort(&mut self, error: Error) {
        if self.closed().is_none() {
            self.fail(error.clone());
            self.phase = Phase::Closed(Err(error));
        }
    }

    fn is_all_confirmed(&self) -> bool {
        self.backlog.first().is_none() && self.confirmed.entry + 1 == self.replicator.next()
    }

    /// Whether waiting may yet bring a missing copy to its bookie.
    fn expects_copies(&self, called_at: Instant) -> bool {
        self.replicator.awaits_copies()
            || self.replicator.awaits_probe(called_at)
            || self.gaps().any(|gap| self.replicator.place(gap) != Place::Out)
    }

    /// When the current step of the close times out.
    pub(super) fn close_deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Open | Phase::Closed(_) => None,
            Phase::Closing(update) => update.deadline(),
            Phase::Draining { called_at, progress_at } => {
                let timeout = self.settings.operation_timeout;
                Some(match self.is_all_confirmed() {
                    false => *called_at + timeout,
                    // Copies get at most half of the time, so that the rest is left for ZooKeeper.
                    true => (*progress_at + self.settings.patience()).min(*called_at + timeout / 2),
                })
            }
        }
    }

    pub(super) fn progress_close(&mut self, world: &mut dyn World) {
        if let Phase::Draining { called_at, .. } = self.phase {
            if self.failure.is_none() {
                let is_overdue = self.close_deadline() <= Some(world.now());
                match self.is_all_confirmed() {
                    false if is_overdue => self.fail(self.overdue()),
                    false => return,
                    true if !is_overdue && self.expects_copies(called_at) => return,
                    true => {}
                }
            }
            self.store_end(called_at, world);
        }
        if let Phase::Closing(update) = &self.phase
            && let Some(outcome) = update.outcome()
        {
            if let Ok(closed) = &outcome {
                tracing::info!(ledger = %self.id(), last_entry = self.confirmed.entry, "closed");
                self.ledger = closed.clone();
            }
            let is_in_doubt = outcome.as_ref().is_err_and(Error::may_have_written);
            let cause = self.failure.clone().or(self.stopped.clone());
            let cause = cause.map(|cause| if is_in_doubt { cause.in_doubt() } else { cause });
            self.phase = Phase::Closed(cause.map_or(outcome, Err));
        }
    }

    fn store_end(&mut self, called_at: Instant, world: &mut dyn World) {
        // This drops any change of ensemble that is under way. No entry has been acknowledged in
        // the new fragment, so it does not matter whether that change was stored.
        self.stop_writing();
        let last_entry = EntryId::from_wire(self.confirmed.entry);
        let state = LedgerState::Closed { last_entry, length: self.confirmed.length };
        let closed = LedgerMetadata { state, ..LedgerMetadata::clone(&self.ledger.metadata) };
        let intent = Intent::Close(state, gaps::edges(self.gaps(), &closed));
        // Even if the appends have used up the timeout, the close gets the patience to store the
        // end.
        let left = self.settings.operation_timeout.saturating_sub(world.now() - called_at);
        let timeout = Some(left.max(self.settings.patience()));
        self.phase = Phase::Closing(Update::start(intent, self.ledger.clone(), timeout, world));
    }
}
