//! The clock of a simulated process, which drifts from the true time.

use std::time::{Duration, SystemTime};

/// Converts between the simulation's true time and what tokio's clock shows in one process.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub(super) born: Duration,
    max_drift: f64,
    rate: f64,
    /// How long the machine has slept, during which tokio's clock stands still.
    pub(super) slept: Duration,
    /// The true time up to which the process has run.
    pub(super) reached: Duration,
    /// Set after a pause. The clock then jumps to the present, so that all overdue timers fire at
    /// once.
    pub(super) must_jump: bool,
}

impl Clock {
    pub(super) fn new(born: Duration, max_drift: f64) -> Self {
        let rate = 1.0 + max_drift * (2.0 * fastrand::f64() - 1.0);
        Self { born, max_drift, rate, slept: Duration::ZERO, reached: born, must_jump: false }
    }

    pub(super) fn restarted(self, born: Duration) -> Self {
        Self::new(born, self.max_drift)
    }

    /// What the process's clock shows at the true `time`. It rounds up, so that the process never
    /// sees a packet before it was sent.
    pub(super) fn shown(&self, time: Duration) -> Duration {
        let micros = time.saturating_sub(self.born + self.slept).as_micros() as f64;
        Duration::from_millis((micros * self.rate / 1000.0).ceil() as u64)
    }

    pub(super) fn true_time(&self, shown: Duration) -> Duration {
        self.born
            + self.slept
            + Duration::from_micros((shown.as_micros() as f64 / self.rate) as u64)
    }
}

/// The time of day at which every simulation starts: the first second of 2030.
pub(super) fn start_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000)
}
