//! When a writer reads or changes its ledger's metadata, and what it does with the result.

use super::Writer;
use super::closing::Phase;
use crate::replication::World;
use crate::replication::gaps::{self, Gap};
use crate::replication::replicator::Place;
use crate::replication::update::{Intent, Update};
use crate::{LedgerMetadata, Result};

impl<T> Writer<T> {
    pub(super) fn is_changing_ensemble(&self) -> bool {
        self.update.as_ref().is_some_and(|it| matches!(it.intent(), Intent::ChangeEnsemble(..)))
    }

    /// Applies the result of the update if it has ended, and returns whether it succeeded.
    pub(super) fn finish_update(&mut self, world: &mut dyn World) -> Result<bool> {
        let Some(outcome) = self.update.as_ref().and_then(Update::outcome) else {
            return Ok(false);
        };
        let update = self.update.take().expect("it has an outcome");
        self.ledger = match (outcome, update.intent()) {
            // A failed announcement does no harm: tails just see the first entry a little later.
            (Err(_), Intent::Announce) => return Ok(false),
            (outcome, _) => outcome?,
        };
        self.is_metadata_full = gaps::is_full(&self.ledger.metadata);
        match update.intent() {
            Intent::ConfirmOpen => self.trust.confirm(update.started()),
            Intent::ChangeEnsemble(..) => {
                let ensemble = &self.ledger.metadata.last_fragment().ensemble;
                let pairs = ensemble.iter().zip(self.replicator.ensemble()).enumerate();
                pairs
                    .filter(|(_, (new, old))| new != old)
                    .for_each(|(at, _)| self.trust.replace(at));
                self.replicator.adopt(ensemble, world);
                metrics::counter!("ledger_ensemble_changes_total").increment(1);
            }
            _ => {}
        }
        Ok(true)
    }

    /// The most urgent update that is needed. `has_updated` says that an update has just succeeded.
    pub(super) fn next_update(
        &mut self,
        has_updated: bool,
        world: &mut dyn World,
    ) -> Option<Intent> {
        let will_write = matches!(self.phase, Phase::Open) || self.pending() > 0;
        let settling_until = self.settling_until.take();
        if will_write && let Some(replacement) = self.replicator.plan_replacement(world) {
            if !self.replicator.is_blocked() {
                // Once begun, a change holds up all acknowledgements until ZooKeeper has answered.
                // The other bookies can carry on, so it begins only if ZooKeeper has just answered.
                if !has_updated && settling_until.is_none() {
                    return Some(Intent::ConfirmOpen);
                }
                // Copies that are still on their way would be uncertain and need many edges.
                let until = settling_until.unwrap_or(world.now() + self.settings.patience());
                if self.ledger.metadata.quorum.allows_gaps()
                    && world.now() < until
                    && !self.replicator.is_settled()
                {
                    self.settling_until = Some(until);
                    return None;
                }
            }
            // Recovery reads only the last fragment. So every copy that is missing before the new
            // fragment must be made visible to the auditor by the same update.
            self.replicator.cut();
            let mut changed = LedgerMetadata::clone(&self.ledger.metadata);
            changed.replace(&replacement);
            let edges = gaps::edges(self.gaps(), &changed);
            return Some(Intent::ChangeEnsemble(replacement, edges));
        }
        if will_write && self.trust.needs_metadata() {
            return Some(Intent::ConfirmOpen);
        }
        if !self.is_metadata_full {
            let is_over = |gap: &Gap| self.replicator.place(gap) != Place::Out;
            let edges = gaps::due_edges(self.gaps(), &self.ledger.metadata, is_over);
            if !edges.is_empty() {
                return Some(Intent::AddEdges(edges));
            }
        }
        let is_late = self.announce_after.take_if(|_| self.replicator.acked() >= 0).is_some();
        (is_late && matches!(self.phase, Phase::Open)).then_some(Intent::Announce)
    }
}
