//! Tells bookies the last add confirmed of an idle writer. A busy one's entries carry it.

use std::time::{Duration, Instant};

use super::{World, earliest};
use crate::bookie::Request;
use crate::model::entry::Seal;
use crate::{BookieId, Quorum};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Publisher {
    quorum: Quorum,
    delay: Option<Duration>,
    /// The highest value that has left, by itself or in an entry.
    sent: i64,
    /// The highest value that a bookie has accepted by itself.
    stored: i64,
    due: Option<Instant>,
}

impl Publisher {
    /// Without a delay it publishes nothing.
    pub(super) fn new(quorum: Quorum, delay: Option<Duration>) -> Self {
        Self { quorum, delay, sent: -1, stored: -1, due: None }
    }

    /// Notes that an entry has left with this last add confirmed in it.
    pub(super) fn carried(&mut self, confirmed: i64) {
        (self.sent, self.due) = (confirmed, None);
    }

    pub(super) fn handle_reply(&mut self, confirmed: i64, is_stored: bool, now: Instant) {
        if is_stored {
            self.stored = self.stored.max(confirmed);
        } else if confirmed == self.sent {
            self.due = Some(now + RETRY_DELAY);
        }
    }

    pub(super) fn progress(
        &mut self,
        confirmed: i64,
        seal: &Seal,
        ensemble: &[BookieId],
        world: &mut dyn World,
    ) {
        let Some(delay) = self.delay else { return };
        if self.sent < confirmed {
            self.due = earliest([self.due, Some(world.now() + delay)]);
        }
        if self.due.take_if(|due| *due <= world.now()).is_some() && self.stored < confirmed {
            self.sent = confirmed;
            let body = seal.explicit_lac(confirmed);
            // Only to the entry's write set: a bookie that has this and no entry answers
            // Java's queries with an error.
            for position in self.quorum.write_set(confirmed) {
                let request = Request::WriteLac { key: seal.key, confirmed, body: body.clone() };
                world.send(&ensemble[position], request);
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }
}
