//! What a writer does about idle times, during which a bookie could forget the ledger and its fence.
//! [`Trust`](super::Trust) explains why.

use std::time::Instant;

use super::Writer;
use crate::EntryId;
use crate::bookie::{AddKind, Request};
use crate::replication::World;

impl<T> Writer<T> {
    /// Asks each bookie whether it still has the ledger, and sends it nothing until it answers.
    pub(super) fn ask_bookies(&mut self, world: &mut dyn World) {
        for position in 0..self.replicator.ensemble().len() {
            if self.replicator.is_up(position) && self.trust.ask(position, world.now()) {
                self.replicator.hold(position);
                world.send(&self.replicator.ensemble()[position], Request::Read { entry: -1 });
            }
        }
    }

    /// Once the writer is idle, sends a copy of the last entry to each bookie that has no entry
    /// yet. Such a bookie can then be asked for an entry, and holds the long polls of tails.
    /// Readers never look for this extra copy.
    pub(super) fn send_sample(&mut self, world: &mut dyn World) {
        if self.sample.is_some() && self.trust.without_entry().next().is_none() {
            self.sample = None;
        }
        if self.sample_due_at().is_some_and(|at| at <= world.now())
            && let Some(entry) = self.sample.take()
        {
            for position in self.trust.without_entry().filter(|&at| self.replicator.is_up(at)) {
                let bookie = &self.replicator.ensemble()[position];
                // A copy that belongs on the bookie is left to the replicator, which may withhold it.
                if !self
                    .ledger
                    .metadata
                    .bookies_of(EntryId::at(entry.number()))
                    .any(|it| it == bookie)
                {
                    let (key, entry, kind) = (self.seal.key, entry.clone(), AddKind::Synced);
                    world.send(bookie, Request::Add { key, entry, kind });
                }
            }
        }
    }

    pub(super) fn sample_due_at(&self) -> Option<Instant> {
        (self.sample.is_some() && self.sent.is_empty()).then(|| self.trust.idle_at())
    }
}
