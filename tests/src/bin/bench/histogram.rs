//! Latencies in buckets that are 1% wide, so that a client's memory does not grow as it counts.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::Duration;

/// Bucket `n` counts latencies of about e^(n / 100) nanoseconds, so the last is for three hours.
/// `BenchPeer.java` uses the same buckets.
const BUCKETS: usize = 3000;
const BUCKETS_PER_E: f64 = 100.0;

#[derive(Debug)]
pub(crate) struct Histogram(Vec<u64>);

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; BUCKETS])
    }
}

impl Histogram {
    pub(crate) fn record(&mut self, latency: Duration, operations: u64) {
        let bucket = ((latency.as_secs_f64() * 1e9).ln() * BUCKETS_PER_E).round() as usize;
        self.0[bucket.min(BUCKETS - 1)] += operations;
    }

    pub(crate) fn operations(&self) -> u64 {
        self.0.iter().sum()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours += theirs);
    }

    /// The microseconds within which `share` of the operations ended.
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        let (wanted, mut seen) = (self.operations() as f64 * share, 0);
        let before = self.0.iter().take_while(|&count| {
            seen += count;
            (seen as f64) < wanted
        });
        (before.count() as f64 / BUCKETS_PER_E).exp() / 1e3
    }
}

impl fmt::Display for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|count| write!(f, "{count} "))
    }
}

impl FromStr for Histogram {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.split_whitespace().map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_within_a_percent_after_a_trip_through_text() {
        let mut sent = Histogram::default();
        (1..=1000).for_each(|micros| sent.record(Duration::from_micros(micros), 2));
        let received: Histogram = sent.to_string().parse().unwrap();
        assert_eq!(received.operations(), 2000);
        assert!((received.quantile(0.5) - 500.0).abs() < 5.0);
        assert!((received.quantile(0.99) - 990.0).abs() < 9.9);
    }
}
