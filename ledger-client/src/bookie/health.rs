//! The failures and delays that this client has seen of each bookie. They influence which bookies
//! are chosen, and safety never rests on them.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{BookieError, BookieId};

/// How long after a failure a bookie is the last choice, for reads and for new ensembles.
const FAILURE_MEMORY: Duration = Duration::from_secs(30);
/// How long readers avoid a bookie that was slow, or sent a corrupt entry.
const DEMOTION: Duration = Duration::from_secs(5);

/// When a bookie that keeps failing is kept out of new ensembles.
///
/// A quarantined bookie is still used if there are too few others. Nothing is quarantined while
/// the cluster has a `disableHealthCheck` node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quarantine {
    /// The number of failures that starts a quarantine. A lost connection counts once, however many
    /// requests were open on it.
    pub failures: u32,
    /// The time within which those failures must happen.
    pub window: Duration,
    /// How long a quarantine lasts.
    pub duration: Duration,
}

impl Default for Quarantine {
    /// 100 failures within a minute keep a bookie out for half an hour.
    fn default() -> Self {
        Self { failures: 100, window: Duration::from_secs(60), duration: Duration::from_secs(1800) }
    }
}

pub(crate) struct Health {
    bookie: BookieId,
    policy: Option<Quarantine>,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    failed_at: Option<Instant>,
    demoted_at: Option<Instant>,
    quarantined_at: Option<Instant>,
    /// When the current window began, and the failures in it.
    window: Option<(Instant, u32)>,
}

fn is_within(at: Option<Instant>, duration: Duration, now: Instant) -> bool {
    at.is_some_and(|at| now - at < duration)
}

impl Health {
    pub(super) fn new(bookie: BookieId, policy: Option<Quarantine>) -> Self {
        Self { bookie, policy, record: Mutex::default() }
    }

    #[warn(clippy::wildcard_enum_match_arm)]
    pub(super) fn record(&self, error: &BookieError, now: Instant) {
        match error {
            // A healthy bookie gives these answers too.
            BookieError::Absent
            | BookieError::Fenced
            | BookieError::Unauthorized
            | BookieError::ReadOnly
            | BookieError::Unsupported => return,
            BookieError::Overloaded => return self.demote(now),
            BookieError::Failed(_)
            | BookieError::Corrupt
            | BookieError::Gone
            | BookieError::Timeout
            | BookieError::Unreachable(_)
            | BookieError::Handshake(_)
            | BookieError::Disconnected(_)
            | BookieError::ReplyTooLarge { .. } => {}
        }
        metrics::counter!("ledger_bookie_failures_total", "bookie" => self.bookie.to_string())
            .increment(1);
        let mut record = self.record.lock();
        record.failed_at = Some(now);
        let Some(policy) = self.policy else { return };
        record.window.take_if(|(start, _)| now - *start >= policy.window);
        let (_, failures) = record.window.get_or_insert((now, 0));
        *failures += 1;
        if *failures >= policy.failures {
            tracing::info!(bookie = %self.bookie, duration = ?policy.duration, "quarantined");
            (record.window, record.quarantined_at) = (None, Some(now));
        }
    }

    pub(crate) fn demote(&self, now: Instant) {
        self.record.lock().demoted_at = Some(now);
    }

    pub(crate) fn is_demoted(&self, now: Instant) -> bool {
        is_within(self.record.lock().demoted_at, DEMOTION, now)
    }

    pub(crate) fn has_failed(&self, now: Instant) -> bool {
        is_within(self.record.lock().failed_at, FAILURE_MEMORY, now)
    }

    pub(crate) fn is_quarantined(&self, now: Instant) -> bool {
        let since = self.record.lock().quarantined_at;
        self.policy.is_some_and(|policy| is_within(since, policy.duration, now))
    }
}

/// How long reads take. It is one estimate for all bookies, because a slow bookie would look normal
/// if it were compared only with itself.
#[derive(Default)]
pub(crate) struct Latency(Mutex<Option<(Duration, Duration)>>);

impl Latency {
    const FIRST_PATIENCE: Duration = Duration::from_millis(200);
    /// With less, an ordinary scheduling delay would make readers ask a second bookie, and double
    /// the load.
    const MIN_PATIENCE: Duration = Duration::from_millis(10);
    const MAX_PATIENCE: Duration = Duration::from_secs(2);

    /// Keeps a smoothed mean and deviation, as TCP does for its retransmission timer.
    pub(super) fn record(&self, sample: Duration) {
        let sample = sample.min(Self::MAX_PATIENCE);
        let mut estimate = self.0.lock();
        let (mean, deviation) = estimate.unwrap_or((sample, sample / 2));
        *estimate = Some(((mean * 7 + sample) / 8, (deviation * 3 + mean.abs_diff(sample)) / 4));
    }

    /// The time after which a read is unusually late.
    pub(crate) fn patience(&self) -> Duration {
        self.0.lock().map_or(Self::FIRST_PATIENCE, |(mean, deviation)| {
            (mean * 2 + deviation * 4).clamp(Self::MIN_PATIENCE, Self::MAX_PATIENCE)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_real_failures_within_the_window_quarantine() {
        let policy = Quarantine { failures: 2, window: 10 * SECOND, duration: 100 * SECOND };
        let (health, start) = (Health::new("a".parse().unwrap(), Some(policy)), Instant::now());
        health.record(&BookieError::Timeout, start);
        health.record(&BookieError::Absent, start);
        health.record(&BookieError::Timeout, start + 11 * SECOND);
        assert!(!health.is_quarantined(start + 11 * SECOND));
        health.record(&BookieError::Failed(501), start + 12 * SECOND);
        assert!(health.is_quarantined(start + 111 * SECOND));
        assert!(!health.is_quarantined(start + 112 * SECOND));
    }

    #[test]
    fn patience_follows_the_observed_latency() {
        let latency = Latency::default();
        let patience_after = |millis| {
            (0..100).for_each(|_| latency.record(Duration::from_millis(millis)));
            latency.patience().as_millis()
        };
        assert_eq!(patience_after(1), 10);
        assert!((195..=205).contains(&patience_after(100)));
        assert_eq!(patience_after(60_000), 2000);
    }
}
