//! Tells bookies the last add confirmed, where the writer's entries do not carry it in time.

use std::time::{Duration, Instant};

use crate::bookie::Request;
use crate::model::backoff::Backoff;
use crate::model::entry::Seal;
use crate::replication::World;
use crate::{BookieId, Quorum};

/// A caller that awaits each append sends the next within this time, and that entry carries the news.
const MOMENT: Duration = Duration::from_millis(1);

pub(super) struct Publisher {
    quorum: Quorum,
    delay: Option<Duration>,
    /// The highest value that has left, by itself or in an entry.
    sent: i64,
    /// The highest value that a bookie has accepted by itself.
    stored: i64,
    /// When to publish, unless an entry has carried this value by then.
    due: Option<(Instant, i64)>,
    backoff: Backoff,
}

impl Publisher {
    /// Without a delay it publishes nothing.
    pub(super) fn new(quorum: Quorum, delay: Option<Duration>) -> Self {
        Self { quorum, delay, sent: -1, stored: -1, due: None, backoff: Backoff::default() }
    }

    /// Notes that an entry has left with this last add confirmed in it.
    pub(super) fn carried(&mut self, confirmed: i64) {
        self.sent = self.sent.max(confirmed);
        self.due.take_if(|(_, awaited)| *awaited <= confirmed);
    }

    /// Publishes `confirmed` after a moment, not after the delay, unless an entry carries it first.
    pub(super) fn hurry(&mut self, confirmed: i64, now: Instant) {
        if self.delay.is_some() && self.sent < confirmed {
            let at = self.deadline().map_or(now + MOMENT, |at| at.min(now + MOMENT));
            self.due = Some((at, confirmed));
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

    pub(super) fn progress(
        &mut self,
        confirmed: i64,
        seal: &Seal,
        ensemble: &[BookieId],
        world: &mut dyn World,
    ) {
        let (Some(delay), now) = (self.delay, world.now()) else { return };
        if self.sent < confirmed && self.due.is_none_or(|(at, _)| now + delay < at) {
            self.due = Some((now + delay, confirmed));
        }
        if self.due.take_if(|(at, _)| *at <= now).is_some() && self.stored < confirmed {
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
        self.due.map(|(at, _)| at)
    }
}
