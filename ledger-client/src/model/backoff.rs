//! The framework's pauses during an outage, for code that sets its own timers.

use std::time::Duration;

use curator_framework::Outage;
use curator_framework::retry::RetryPolicy;

/// Counts the failures in a row of something that is tried again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    /// Notes a failure, and says how long to wait before the next try.
    pub(crate) fn pause(&mut self) -> Duration {
        let pause = Outage::BACKOFF.delay(self.0, Duration::ZERO);
        self.0 = self.0.saturating_add(1);
        pause.unwrap_or(Outage::BACKOFF.cap)
    }

    pub(crate) fn reset(&mut self) {
        self.0 = 0;
    }
}
