//! Keeps a writer's adds in order from one connection to the next.

use std::time::Duration;

use hashbrown::HashMap;
use tokio::time::Instant;

use super::connection::Outgoing;
use super::{Lane, Tag};
use crate::BookieError;

/// The writers whose adds a connection has lost. Later adds of such a writer fail too, until it
/// sends one of the lost entries again.
///
/// A writer goes on appending until it has heard of the loss. If the next connection took those
/// adds, the bookie would store entries beyond the lost ones, and so have a hole in the middle.
pub(super) struct Losses {
    by_operation: HashMap<u64, Loss>,
    /// How long a loss is remembered. After this time the writer has surely heard of it.
    memory: Duration,
}

struct Loss {
    highest: i64,
    until: Instant,
    error: BookieError,
}

/// The entry, if a writer is adding one.
fn added_entry(outgoing: &Outgoing) -> Option<i64> {
    match (outgoing.request.lane(), outgoing.request.tag()) {
        (Lane::Adds, Tag::Add(entry)) => Some(entry),
        _ => None,
    }
}

impl Losses {
    pub(super) fn new(memory: Duration) -> Self {
        Self { by_operation: HashMap::new(), memory }
    }

    /// Notes the requests that have failed with no answer from the bookie.
    pub(super) fn note(&mut self, failed: &[Outgoing], error: &BookieError, now: Instant) {
        self.by_operation.retain(|_, loss| now < loss.until);
        for outgoing in failed {
            let Some(entry) = added_entry(outgoing) else { continue };
            let earlier = self.by_operation.get(&outgoing.operation);
            let highest = earlier.map_or(entry, |loss| loss.highest.max(entry));
            let loss = Loss { highest, until: now + self.memory, error: error.clone() };
            self.by_operation.insert(outgoing.operation, loss);
        }
    }

    /// Fails an add that would overtake lost adds, with the same error that they got.
    pub(super) fn check(&mut self, outgoing: &Outgoing) -> Result<(), BookieError> {
        if let Some(loss) = self.by_operation.get_mut(&outgoing.operation)
            && let Some(entry) = added_entry(outgoing)
        {
            if loss.highest < entry && outgoing.at < loss.until {
                loss.highest = entry;
                return Err(loss.error.clone());
            }
            self.by_operation.remove(&outgoing.operation);
        }
        Ok(())
    }
}
