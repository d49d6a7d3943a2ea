//! The retry policies. Their arithmetic saturates, so that a long run of retries cannot overflow a
//! pause (CURATOR-262).

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

/// Decides whether a failed call is tried again, and after what pause.
pub trait RetryPolicy: Debug + Send + Sync + 'static {
    /// The pause before the next attempt, or `None` to give up, given the number of retries made so
    /// far and the time since the first attempt.
    fn delay(&self, retries: u32, elapsed: Duration) -> Option<Duration>;
}

impl RetryPolicy for Arc<dyn RetryPolicy> {
    fn delay(&self, retries: u32, elapsed: Duration) -> Option<Duration> {
        (**self).delay(retries, elapsed)
    }
}

/// Doubles the pause after each retry, up to a cap. Each pause is then shortened at random by up to
/// a half, so that clients do not all retry at once.
///
/// The default starts at 50 ms, is capped at 5 s and makes 10 retries.
#[doc(alias = "ExponentialBackoffRetry", alias = "BoundedExponentialBackoffRetry")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExponentialBackoff {
    /// The longest first pause.
    pub base: Duration,
    /// The longest pause of all.
    pub cap: Duration,
    /// How many retries to make.
    pub max_retries: u32,
}

impl Default for ExponentialBackoff {
    fn default() -> Self {
        Self { base: Duration::from_millis(50), cap: Duration::from_secs(5), max_retries: 10 }
    }
}

impl RetryPolicy for ExponentialBackoff {
    fn delay(&self, retries: u32, _: Duration) -> Option<Duration> {
        (retries < self.max_retries).then(|| {
            let factor = 2u128.saturating_pow(retries);
            let longest = self.base.as_nanos().saturating_mul(factor).min(self.cap.as_nanos());
            Duration::from_nanos_u128(fastrand::u128(longest.div_ceil(2)..=longest))
        })
    }
}

/// Makes a fixed number of retries.
#[doc(alias = "RetryNTimes")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NTimes {
    /// How many retries to make.
    pub retries: u32,
    /// The pause before each.
    pub pause: Duration,
}

impl NTimes {
    /// Makes one retry.
    #[doc(alias = "RetryOneTime")]
    pub fn once(pause: Duration) -> Self {
        Self { retries: 1, pause }
    }

    /// Makes no retry.
    pub fn never() -> Self {
        Self { retries: 0, pause: Duration::ZERO }
    }
}

impl RetryPolicy for NTimes {
    fn delay(&self, retries: u32, _: Duration) -> Option<Duration> {
        (retries < self.retries).then_some(self.pause)
    }
}

/// Retries as long as the next attempt would start within a time limit.
#[doc(alias = "RetryUntilElapsed")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UntilElapsed {
    /// The limit, counted from the first attempt.
    pub limit: Duration,
    /// The pause before each retry.
    pub pause: Duration,
}

impl RetryPolicy for UntilElapsed {
    fn delay(&self, _: u32, elapsed: Duration) -> Option<Duration> {
        (elapsed.saturating_add(self.pause) < self.limit).then_some(self.pause)
    }
}

/// Retries until the call's deadline, or until the client is closed.
#[doc(alias = "RetryForever")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forever {
    /// The pause before each retry.
    pub pause: Duration,
}

impl RetryPolicy for Forever {
    fn delay(&self, _: u32, _: Duration) -> Option<Duration> {
        Some(self.pause)
    }
}
