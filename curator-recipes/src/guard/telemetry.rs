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

/// The metric `$name` with the label `kind` of a purpose. With literal labels, looking up a metric
/// needs no allocation.
macro_rules! of_kind {
    ($purpose:expr, $metric:ident, $name:literal $(, $key:literal => $value:literal)?) => {
        match $purpose {
            Purpose::Mutex => $metric!($name, "kind" => "mutex" $(, $key => $value)?),
            Purpose::Read => $metric!($name, "kind" => "read" $(, $key => $value)?),
            Purpose::Write => $metric!($name, "kind" => "write" $(, $key => $value)?),
            Purpose::Semaphore => $metric!($name, "kind" => "semaphore" $(, $key => $value)?),
            Purpose::Multi => $metric!($name, "kind" => "multi" $(, $key => $value)?),
            Purpose::Leader(_) => $metric!($name, "kind" => "leader" $(, $key => $value)?),
            Purpose::Other => $metric!($name, "kind" => "other" $(, $key => $value)?),
        }
    };
}

impl Purpose {
    /// Counts a guard until the result is dropped.
    pub(super) fn held(&self) -> Held {
        Held {
            _guard: Counted::new(of_kind!(self, gauge, "curator_guards_held")),
            _leader: self.leader().map(Counted::new),
        }
    }

    /// Counts a contender until the result is dropped.
    pub(crate) fn waiting(&self) -> Waiting<'_> {
        // A candidate that has never led shows 0, not nothing.
        self.leader().inspect(|leader| leader.increment(0));
        let _waiter = Counted::new(of_kind!(self, gauge, "curator_guard_waiters"));
        Waiting { purpose: self, since: Instant::now(), has_acquired: false, _waiter }
    }

    fn leader(&self) -> Option<Gauge> {
        let Self::Leader(election) = self else { return None };
        Some(gauge!("curator_leader", "election" => election.to_string()))
    }
}

pub(super) struct Held {
    _guard: Counted,
    _leader: Option<Counted>,
}

/// Records the time waited when it is dropped, so that cancelled waits count too.
pub(crate) struct Waiting<'a> {
    purpose: &'a Purpose,
    since: Instant,
    has_acquired: bool,
    _waiter: Counted,
}

impl Waiting<'_> {
    pub(crate) fn acquired(mut self) {
        self.has_acquired = true;
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let waits = if self.has_acquired {
            of_kind!(self.purpose, histogram, "curator_guard_wait_seconds", "outcome" => "acquired")
        } else {
            of_kind!(self.purpose, histogram, "curator_guard_wait_seconds", "outcome" => "gave_up")
        };
        waits.record(self.since.elapsed());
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
