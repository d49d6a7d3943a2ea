//! Knowing without a request that a ledger's record is still as this client last saw it.

use std::collections::BTreeMap;

use curator_framework::{ConnectionState, Curator, Watch};
use futures::FutureExt;
use parking_lot::Mutex;

use super::Version;
use crate::LedgerId;

/// At most this many records are watched. Changing any other record takes one more round trip.
const MAX_WATCHES: usize = 4096;

/// Watches on the open ledgers that this client is writing or recovering.
///
/// Each watch ends with the next change to its record, so at the latest when the ledger is closed.
#[derive(Default)]
pub(super) struct RecordWatches(Mutex<BTreeMap<LedgerId, (Version, Watch)>>);

impl RecordWatches {
    pub(super) fn insert(&self, ledger: LedgerId, version: Version, watch: Watch) {
        let mut watches = self.0.lock();
        if watches.len() >= MAX_WATCHES {
            watches.pop_first();
        }
        watches.insert(ledger, (version, watch));
    }

    /// Returns the record's watch if it has not fired, which shows that the record is still at
    /// `version`.
    ///
    /// Keep the watch until your change is made. The change fires it, and dropping a watch that has
    /// fired costs no request.
    pub(super) fn take(&self, zk: &Curator, ledger: LedgerId, version: Version) -> Option<Watch> {
        let mut watches = self.0.lock();
        watches.get(&ledger).filter(|(seen, _)| *seen == version)?;
        let (_, mut watch) = watches.remove(&ledger)?;
        let is_connected = zk.connection_state().is_some_and(ConnectionState::is_connected);
        let has_fired = tokio::task::coop::unconstrained(&mut watch).now_or_never().is_some();
        (is_connected && !has_fired).then_some(watch)
    }
}
