//! The monotonic clock that sessions and leases run on.

use std::ops::Add;
use std::time::Duration;

/// A reading of a monotonic clock that also runs while the machine sleeps.
///
/// On Linux and macOS, `Instant` stops while the machine sleeps. The servers go on counting a
/// session's timeout meanwhile, so a lease cannot be timed with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    nanos: u64,
}

impl Moment {
    pub(crate) fn now() -> Self {
        #[cfg(feature = "sim")]
        if let Some(machine) = crate::host::simulated::current() {
            return Self::default() + machine.uptime();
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
        let time = clock_gettime(CLOCK);
        // A monotonic clock is never negative, and 64 bits of nanoseconds last for 584 years.
        Self { nanos: time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64 }
    }

    #[cfg(not(unix))]
    fn of_system() -> Self {
        use std::{sync::LazyLock, time::Instant};
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self::default() + START.elapsed()
    }

    /// The time from `earlier` to this moment; zero if it is not earlier.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos.saturating_sub(earlier.nanos))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let nanos = duration.as_nanos().try_into().unwrap_or(u64::MAX);
        Self { nanos: self.nanos.saturating_add(nanos) }
    }
}
