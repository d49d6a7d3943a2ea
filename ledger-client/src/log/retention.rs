//! How much of a log is kept.

use std::time::Duration;

use super::changes::Claim;
use super::format::{self, Mark};
use super::index::Index;
use crate::Result;

/// Which old records a log deletes. By default it deletes none.
///
/// Only whole closed ledgers are deleted, so the log keeps somewhat more than the limits say. With
/// both `age` and `bytes`, a ledger is deleted as soon as either limit allows it. A ledger that a
/// [cursor](super::Cursor) has not passed is kept anyway, up to
/// [`unread_bytes`](Self::unread_bytes).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    age: Option<Duration>,
    bytes: Option<u64>,
    unread_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: None, bytes: None, unread_bytes: 16 << 30 }
    }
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

    /// Stops keeping a ledger for a cursor once the closed ledgers after it hold this many bytes,
    /// so that a forgotten cursor cannot fill the bookies. The default is 16 GiB.
    pub fn unread_bytes(self, bytes: u64) -> Self {
        Self { unread_bytes: bytes, ..self }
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
        index.trim(claim, self.unread_bytes, keep).await
    }
}
