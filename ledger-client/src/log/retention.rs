//! How much of a log is kept.

use std::time::Duration;

use super::changes::Claim;
use super::format::{self, Mark};
use super::index::Index;
use crate::Result;

/// Which old records a log may forget. The default is none.
///
/// Only whole closed ledgers are deleted, so more is kept than the limits say. With both limits,
/// a ledger goes as soon as either lets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    age: Option<Duration>,
    bytes: Option<u64>,
}

impl Retention {
    /// Deletes a ledger once its last record is older than this.
    pub fn age(self, age: Duration) -> Self {
        Self { age: Some(age), ..self }
    }

    /// Deletes a ledger once the closed ledgers after it hold this many bytes.
    pub fn bytes(self, bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// How often a writer looks for ledgers that have grown too old.
    pub(super) fn period(self) -> Duration {
        let bounded = |age: Duration| age.clamp(Duration::from_secs(1), Duration::from_secs(600));
        self.age.map_or(Duration::MAX, |age| bounded(age) / 10)
    }

    pub(super) async fn apply(self, index: &mut Index, claim: Option<&Claim>) -> Result<()> {
        let oldest = self.age.map_or(0, |age| format::now().saturating_sub(format::millis(age)));
        let total = index.head.end().bytes;
        let keep = |end: Mark| {
            end.time >= oldest
                && self.bytes.is_none_or(|bytes| total.saturating_sub(end.bytes) < bytes)
        };
        index.trim(claim, keep).await
    }
}
