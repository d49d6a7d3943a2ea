//! Knowing without a request that a ledger's record is still as this client last saw it.

use std::collections::BTreeMap;

use curator_framework::{ConnectionState, Curator, Watch};
use futures::FutureExt;
use parking_lot::Mutex;

use super::Version;
use crate::LedgerId;

/// At most so many records are watched. A change to any other costs a round trip more.
const MAX_WATCHES: usize = 4096;

/// Watches on the open ledgers that this client is writing or recovering.
///
/// Each ends with the next change to its record, which is the close at the latest.
#[derive(Default)]
pub(super) struct Unchanged(Mutex<BTreeMap<LedgerId, (Version, Watch)>>);

impl Unchanged {
    pub(super) fn insert(&self, ledger: LedgerId, version: Version, watch: Watch) {
        let mut watches = self.0.lock();
        if watches.len() >= MAX_WATCHES {
            watches.pop_first();
        }
        watches.insert(ledger, (version, watch));
    }

    /// The record's watch, if that shows it to be at `version` still. Keep it until the change has
    /// been made: a watch that has fired needs no request to remove it.
    pub(super) fn take(&self, zk: &Curator, ledger: LedgerId, version: Version) -> Option<Watch> {
        let mut watches = self.0.lock();
        watches.get(&ledger).filter(|(seen, _)| *seen == version)?;
        let (_, mut watch) = watches.remove(&ledger)?;
        let is_connected = zk.connection_state().is_some_and(ConnectionState::is_connected);
        let has_fired = tokio::task::coop::unconstrained(&mut watch).now_or_never().is_some();
        (is_connected && !has_fired).then_some(watch)
    }
}
