//! How many caches are stale, and for how long.

use metrics::{gauge, histogram};
use tokio::time::Instant;

use super::Status;

/// Counts one cache under its status, until it is closed.
pub(super) struct StatusMeter {
    status: Status,
    since: Instant,
}

impl StatusMeter {
    pub(super) fn start() -> Self {
        count(Status::Loading, 1.0);
        Self { status: Status::Loading, since: Instant::now() }
    }

    pub(super) fn note(&mut self, status: Status) {
        if status == self.status {
            return;
        }
        let now = Instant::now();
        if self.status == Status::Stale {
            histogram!("curator_cache_stale_seconds").record(now - self.since);
        }
        count(self.status, -1.0);
        count(status, 1.0);
        *self = Self { status, since: now };
    }
}

fn count(status: Status, change: f64) {
    let label = match status {
        Status::Loading => "loading",
        Status::InSync => "in_sync",
        Status::Stale => "stale",
        Status::Closed => return,
    };
    gauge!("curator_caches", "status" => label).increment(change);
}
