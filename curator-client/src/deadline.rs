//! The moment at which a whole call gives up.

use std::time::Duration;

use tokio::time::Instant;

/// When a call, with all its steps and retries, must have ended.
///
/// A `Duration` converts into the deadline that far from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Deadline {
    /// At this moment.
    At(Instant),
    /// The call waits for as long as it takes.
    Never,
}

impl Deadline {
    /// The deadline `timeout` from now. Thirty years or more count as never.
    pub fn after(timeout: Duration) -> Self {
        const FOR_EVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
        if timeout < FOR_EVER { Self::At(Instant::now() + timeout) } else { Self::Never }
    }

    /// Whether the deadline has passed.
    pub fn has_passed(self) -> bool {
        matches!(self, Self::At(at) if at <= Instant::now())
    }

    /// Runs `future` until the deadline; `None` if that came first.
    pub async fn run<F: IntoFuture>(self, future: F) -> Option<F::Output> {
        match self {
            Self::At(at) => tokio::time::timeout_at(at, future).await.ok(),
            Self::Never => Some(future.await),
        }
    }
}

impl From<Duration> for Deadline {
    fn from(timeout: Duration) -> Self {
        Self::after(timeout)
    }
}

impl From<Instant> for Deadline {
    fn from(at: Instant) -> Self {
        Self::At(at)
    }
}

impl From<std::time::Instant> for Deadline {
    fn from(at: std::time::Instant) -> Self {
        Self::At(at.into())
    }
}
