//! Lets a client's log readers see at once what its own log writers have had acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::LedgerId;

/// Beyond this many ledgers, the oldest whose writer has stopped is forgotten.
const MAX_LEDGERS: usize = 4096;

type Counts = Arc<Mutex<BTreeMap<LedgerId, Arc<AtomicU64>>>>;

/// The number of acknowledged entries in each ledger that a log's writer has not closed.
///
/// Bookies learn that number a little later than the writer, and never if the writer stops.
#[derive(Default)]
pub(crate) struct Acknowledged(Counts);

/// A writer's count for one ledger. If it is dropped, the count stays as it is.
pub(crate) struct Tally {
    ledger: LedgerId,
    count: Arc<AtomicU64>,
    counts: Counts,
}

impl Acknowledged {
    pub(crate) fn start(&self, ledger: LedgerId) -> Tally {
        let (mut counts, count) = (self.0.lock(), Arc::<AtomicU64>::default());
        if counts.len() >= MAX_LEDGERS {
            counts.extract_if(.., |_, count| !has_writer(count)).next();
        }
        counts.insert(ledger, count.clone());
        Tally { ledger, count, counts: self.0.clone() }
    }

    /// The last entry that is known to be acknowledged, or -1.
    pub(crate) fn last_entry(&self, ledger: LedgerId) -> i64 {
        let count = self.0.lock().get(&ledger).map_or(0, |count| count.load(Ordering::Acquire));
        count.cast_signed() - 1
    }

    /// Whether this client is still writing the ledger.
    pub(crate) fn is_writing(&self, ledger: LedgerId) -> bool {
        self.0.lock().get(&ledger).is_some_and(has_writer)
    }
}

fn has_writer(count: &Arc<AtomicU64>) -> bool {
    Arc::strong_count(count) > 1
}

impl Tally {
    pub(crate) fn set(&self, entries: u64) {
        self.count.store(entries, Ordering::Release);
    }

    /// Forgets a ledger that is closed, as its record now says where it ends.
    pub(crate) fn finish(self) {
        self.counts.lock().remove(&self.ledger);
    }
}
