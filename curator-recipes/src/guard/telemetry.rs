//! What is held, who leads, and how long contenders wait. `docs/metrics.md` lists the metrics.

use metrics::{Gauge, gauge, histogram};
use tokio::time::Instant;

use crate::ZPath;

/// What a guard is for, as the metrics tell guards apart.
#[derive(Clone, Debug)]
pub(crate) enum Purpose {
    Mutex,
    Read,
    Write,
    Semaphore,
    Multi,
    /// Leading the election at this path, which includes the namespace.
    Leader(ZPath),
    /// A recipe that has made its guard by itself.
    Other,
}

impl Purpose {
    /// Counts a guard until the result is dropped.
    pub(super) fn held(&self) -> Held {
        Held {
            _guard: Counted::new(gauge!("curator_guards_held", "kind" => self.label())),
            _leader: self.leader().map(Counted::new),
        }
    }

    /// Counts a contender until the result is dropped.
    pub(crate) fn waiting(&self) -> Waiting {
        // A candidate that has never led shows 0, not nothing.
        self.leader().inspect(|leader| leader.increment(0));
        let kind = self.label();
        let _waiter = Counted::new(gauge!("curator_guard_waiters", "kind" => kind));
        Waiting { kind, since: Instant::now(), outcome: "gave_up", _waiter }
    }

    fn leader(&self) -> Option<Gauge> {
        let Self::Leader(election) = self else { return None };
        Some(gauge!("curator_leader", "election" => election.to_string()))
    }

    fn label(&self) -> &'static str {
        match self {
            Self::Mutex => "mutex",
            Self::Read => "read",
            Self::Write => "write",
            Self::Semaphore => "semaphore",
            Self::Multi => "multi",
            Self::Leader(_) => "leader",
            Self::Other => "other",
        }
    }
}

pub(super) struct Held {
    _guard: Counted,
    _leader: Option<Counted>,
}

/// Records the time waited when it is dropped, so that cancelled waits count too.
pub(crate) struct Waiting {
    kind: &'static str,
    since: Instant,
    outcome: &'static str,
    _waiter: Counted,
}

impl Waiting {
    pub(crate) fn acquired(mut self) {
        self.outcome = "acquired";
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        histogram!("curator_guard_wait_seconds", "kind" => self.kind, "outcome" => self.outcome)
            .record(self.since.elapsed());
    }
}

/// Adds one to a gauge for as long as it lives.
struct Counted(Gauge);

impl Counted {
    fn new(gauge: Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
