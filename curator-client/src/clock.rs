//! The monotonic clock that sessions and leases run on.

use std::ops::Add;
use std::time::Duration;

/// A reading of a monotonic clock that also runs while the machine sleeps.
///
/// `Instant` stands still then on Linux and macOS, while the servers go on counting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(Duration);

impl Moment {
    pub(crate) fn now() -> Self {
        #[cfg(feature = "sim")]
        if let Some(machine) = crate::host::simulated::current() {
            return Self(machine.uptime());
        }
        Self::of_system()
    }

    #[cfg(unix)]
    fn of_system() -> Self {
        use rustix::time::{ClockId, clock_gettime};
        #[cfg(any(target_os = "linux", target_os = "android"))]
        const CLOCK: ClockId = ClockId::Boottime;
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        const CLOCK: ClockId = ClockId::Monotonic;
        Self(clock_gettime(CLOCK).try_into().expect("a monotonic clock is not negative"))
    }

    #[cfg(not(unix))]
    fn of_system() -> Self {
        use std::{sync::LazyLock, time::Instant};
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(START.elapsed())
    }

    /// The time from `earlier` to this moment; zero if it is not earlier.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}
