//! Makes one change to a ledger's metadata, and retries it after conflicts and lost replies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::gaps::insert_edges;
use super::{Event, World, earliest};
use crate::metadata::{Replacement, Versioned};
use crate::model::backoff::Backoff;
use crate::{Error, LedgerMetadata, LedgerState, Result};

/// The change that an update makes.
///
/// After a conflict or a lost reply, the metadata is read again and the intent is applied to it
/// again. The first attempt may have been stored after all, so applying an intent twice must change
/// nothing.
pub(super) enum Intent {
    /// Changes nothing, and fails unless a fresh reading shows the ledger open.
    ConfirmOpen,
    /// Starts a fragment with other bookies, and stores these edges.
    ChangeEnsemble(Replacement, Vec<i64>),
    /// Starts fragments at these entries, each with the ensemble of the one before.
    AddEdges(Vec<i64>),
    /// Stores the metadata unchanged, which wakes all readers that watch it.
    Announce,
    /// Closes the ledger at this end, and stores these edges.
    Close(LedgerState, Vec<i64>),
    StartRecovery,
    /// Closes a recovered ledger at this end, and stores these replacements and edges.
    ///
    /// The replacements must not be stored before the end. If this recovery then failed, the next
    /// would ask a spare that has received nothing yet, and take its denials to mean that entries
    /// do not exist (BOOKKEEPER-355).
    FinishRecovery(LedgerState, Vec<Replacement>, Vec<i64>),
}

impl Intent {
    fn apply(&self, found: &LedgerMetadata) -> Result<LedgerMetadata> {
        let mut next = found.clone();
        match (self, found.state) {
            (Self::ConfirmOpen | Self::Announce, LedgerState::Open) => {}
            (Self::ChangeEnsemble(replacement, edges), LedgerState::Open) => {
                next.replace(replacement);
                insert_edges(&mut next, edges);
            }
            (Self::AddEdges(edges), LedgerState::Open) => insert_edges(&mut next, edges),
            (Self::Close(end, edges), LedgerState::Open) => close(&mut next, *end, edges),
            (Self::Close(end, _), state) if *end == state => {}
            (
                Self::ConfirmOpen
                | Self::Announce
                | Self::ChangeEnsemble(..)
                | Self::AddEdges(_)
                | Self::Close(..),
                _,
            ) => {
                return Err(Error::Fenced { ledger: found.id });
            }
            (Self::StartRecovery, LedgerState::Open) => next.state = LedgerState::InRecovery,
            (Self::StartRecovery, _) | (Self::FinishRecovery(..), LedgerState::Closed { .. }) => {}
            (Self::FinishRecovery(end, replacements, edges), LedgerState::InRecovery) => {
                replacements.iter().for_each(|replacement| next.replace(replacement));
                close(&mut next, *end, edges);
            }
            // No client opens a ledger again, so somebody has overwritten the record by hand.
            (Self::FinishRecovery(..), LedgerState::Open) => {
                let (path, reason) =
                    (format!("ledger {}", found.id), "it was reopened during recovery".into());
                return Err(Error::BadMetadata { path, reason });
            }
        }
        Ok(next)
    }
}

fn close(metadata: &mut LedgerMetadata, end: LedgerState, edges: &[i64]) {
    metadata.state = end;
    insert_edges(metadata, edges);
    // An edge after the last entry would only start an empty fragment.
    if let [.., before, last] = &metadata.fragments[..]
        && before.ensemble == last.ensemble
        && Some(last.first_entry) > metadata.last_entry()
    {
        metadata.fragments.pop();
    }
}

pub(super) struct Update {
    intent: Intent,
    known: Versioned,
    step: Step,
    started: Instant,
    timeout: Option<Duration>,
    /// Whether a store has been sent and not refused.
    may_have_stored: bool,
    backoff: Backoff,
}

enum Step {
    Storing(Arc<LedgerMetadata>),
    Loading,
    Pausing(Instant),
    Done(Result<Versioned>),
}

impl Update {
    pub(super) fn start(
        intent: Intent,
        known: Versioned,
        timeout: Option<Duration>,
        world: &mut dyn World,
    ) -> Self {
        let mut update = Self {
            intent,
            known,
            step: Step::Loading,
            started: world.now(),
            timeout,
            may_have_stored: false,
            backoff: Backoff::default(),
        };
        match update.intent {
            Intent::ConfirmOpen => world.load(),
            Intent::Announce => update.step = update.store(update.known.metadata.clone(), world),
            _ => update.step = update.attempt(world),
        }
        update
    }

    pub(super) fn intent(&self) -> &Intent {
        &self.intent
    }

    pub(super) fn started(&self) -> Instant {
        self.started
    }

    pub(super) fn handle(&mut self, event: Event, world: &mut dyn World) {
        let now = world.now();
        self.may_have_stored |=
            matches!(&event, Event::Stored(Err(error)) if error.may_have_written());
        self.step = match (&self.step, event) {
            (Step::Done(_), _) => return,
            (Step::Storing(metadata), Event::Stored(Ok(Some(version)))) => {
                Step::Done(Ok(Versioned { metadata: metadata.clone(), version }))
            }
            (Step::Storing(_), Event::Stored(Ok(None))) => {
                world.load();
                Step::Loading
            }
            (Step::Loading, Event::Loaded(Ok(fresh))) => match self.known.same_ledger(fresh) {
                Ok(fresh) => {
                    self.known = fresh;
                    self.attempt(world)
                }
                Err(error) => Step::Done(Err(error)),
            },
            (Step::Storing(_), Event::Stored(Err(error)))
            | (Step::Loading, Event::Loaded(Err(error))) => {
                if error.is_transient() {
                    tracing::debug!(ledger = %self.known.metadata.id, %error, "will retry an update");
                    Step::Pausing(now + self.backoff.pause())
                } else {
                    Step::Done(Err(error))
                }
            }
            (_, Event::Tick) if self.gives_up_at().is_some_and(|at| at <= now) => {
                let error = Error::Timeout {
                    ledger: self.known.metadata.id,
                    waiting_for: "an update of its metadata",
                    after: now - self.started,
                };
                let is_in_doubt = self.may_have_stored || matches!(self.step, Step::Storing(_));
                Step::Done(Err(if is_in_doubt { error.in_doubt() } else { error }))
            }
            (Step::Pausing(until), Event::Tick) if *until <= now => {
                world.load();
                Step::Loading
            }
            _ => return,
        };
    }

    fn attempt(&self, world: &mut dyn World) -> Step {
        match self.intent.apply(&self.known.metadata) {
            Ok(next) if next == *self.known.metadata => Step::Done(Ok(self.known.clone())),
            Ok(next) => self.store(Arc::new(next), world),
            Err(error) => Step::Done(Err(error)),
        }
    }

    fn store(&self, next: Arc<LedgerMetadata>, world: &mut dyn World) -> Step {
        world.store(next.clone(), self.known.version);
        Step::Storing(next)
    }

    /// The metadata with the change in it, once the update has ended.
    pub(super) fn outcome(&self) -> Option<Result<Versioned>> {
        if let Step::Done(outcome) = &self.step { Some(outcome.clone()) } else { None }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.step {
            Step::Pausing(until) => earliest([Some(until), self.gives_up_at()]),
            Step::Storing(_) | Step::Loading => self.gives_up_at(),
            Step::Done(_) => None,
        }
    }

    fn gives_up_at(&self) -> Option<Instant> {
        self.timeout.map(|timeout| self.started + timeout)
    }
}
