//! Tells bookies the last add confirmed when no later entry is about to carry it.

use std::time::{Duration, Instant};

use crate::bookie::Request;
use crate::model::backoff::Backoff;
use crate::model::entry::Seal;
use crate::replication::World;
use crate::{BookieId, Quorum};

/// The shortest wait. A caller that awaits each append sends the next within this time.
const MIN_WAIT: Duration = Duration::from_millis(1);

/// Readers may read only up to the last add confirmed that bookies know. Each entry carries that
/// value for the entries before it, so the last entry of a burst needs a request of its own.
///
/// Sending that request at once would double the load of a busy writer, and waiting long would
/// delay tails. So the wait follows the writer's habits. A writer that has lately paused only briefly
/// between appends waits for twice such a pause, as its next entry will probably do the job. Any
/// other idle writer waits for [`MIN_WAIT`]. No wait is longer than the client's `publish_delay`.
pub(super) struct Publisher {
    quorum: Quorum,
    delay: Option<Duration>,
    /// The highest last add confirmed that has been sent, by itself or in an entry.
    sent: i64,
    /// The highest last add confirmed that a bookie has accepted by itself.
    stored: i64,
    /// When to publish, and the value that makes publishing needless if an entry carries it first.
    due: Option<(Instant, i64)>,
    /// Since when the writer has had no append to work on.
    idle_since: Option<Instant>,
    /// The longest of the writer's recent short pauses. It is zero after a long pause.
    usual_pause: Duration,
    backoff: Backoff,
}

impl Publisher {
    /// Without a delay it publishes nothing.
    pub(super) fn new(quorum: Quorum, delay: Option<Duration>) -> Self {
        let (due, idle_since, usual_pause, backoff) = Default::default();
        Self { quorum, delay, sent: -1, stored: -1, due, idle_since, usual_pause, backoff }
    }

    /// Notes that an entry has been sent with this last add confirmed in it.
    pub(super) fn carried(&mut self, confirmed: i64, now: Instant) {
        self.sent = self.sent.max(confirmed);
        self.due.take_if(|(_, awaited)| *awaited <= confirmed);
        if let Some((since, delay)) = self.idle_since.take().zip(self.delay) {
            self.usual_pause = match now - since {
                pause if pause < delay / 2 => pause.max(self.usual_pause * 3 / 4),
                _ => Duration::ZERO,
            };
        }
    }

    pub(super) fn handle_reply(&mut self, confirmed: i64, is_stored: bool, now: Instant) {
        if is_stored {
            self.stored = self.stored.max(confirmed);
            self.backoff.reset();
        } else if confirmed == self.sent && self.due.is_none() {
            self.due = Some((now + self.backoff.pause(), confirmed));
        }
    }

    /// Notes that the writer has no append to work on.
    pub(super) fn note_idle(&mut self, now: Instant) {
        self.idle_since.get_or_insert(now);
    }

    pub(super) fn progress(
        &mut self,
        confirmed: i64,
        seal: &Seal,
        ensemble: &[BookieId],
        world: &mut dyn World,
    ) {
        let (Some(delay), now) = (self.delay, world.now()) else { return };
        let wait = match self.idle_since {
            Some(_) => (self.usual_pause * 2).max(MIN_WAIT).min(delay),
            None => delay,
        };
        if self.sent < confirmed && self.due.is_none_or(|(at, _)| now + wait < at) {
            self.due = Some((now + wait, confirmed));
        }
        if self.due.take_if(|(at, _)| *at <= now).is_some() && self.stored < confirmed {
            self.sent = confirmed;
            let body = seal.explicit_lac(confirmed);
            // Only the entry's own bookies get it. A bookie that had this value and no entry of the
            // ledger would answer Java's queries with an error.
            for position in self.quorum.write_set(confirmed) {
                let request = Request::WriteLac { key: seal.key, confirmed, body: body.clone() };
                world.send(&ensemble[position], request);
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due.map(|(at, _)| at)
    }
}
