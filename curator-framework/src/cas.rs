//! The parts of a compare-and-set loop, as typed nodes, values and queues use them.

use std::time::Duration;

pub use crate::once::Receipts;
use crate::{Bytes, Transaction, ZPath};

/// Adds a set of `path` that is refused unless the node has `version`.
pub fn set_at(tx: Transaction, path: &ZPath, data: Bytes, version: i32) -> Transaction {
    match version {
        // Servers without ZOOKEEPER-4743 count through -1, which the wire reads as "any"
        // (CURATOR-688). A set leads to version 0 from that version alone.
        -1 => tx.set(path, data).check(path, 0),
        _ => tx.set_if(path, data, version),
    }
}

/// Pauses after `conflicts` lost races in a row, for a random time so that the rivals drift apart.
pub async fn back_off(conflicts: u32) {
    let most_millis = 1 << conflicts.min(8);
    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..most_millis))).await;
}
