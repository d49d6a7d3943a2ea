//! The parts of a compare-and-set loop, as typed nodes, values and queues use them.

use std::time::Duration;

pub use crate::once::Receipts;
use crate::{Bytes, CreateMode, Result, Stat, Transaction, ZPath};

/// Adds a set of `path` that is refused unless the node has `version`.
pub fn set_at(tx: Transaction, path: &ZPath, data: Bytes, version: i32) -> Transaction {
    match version {
        // Servers without ZOOKEEPER-4743 count through -1, which the wire reads as "any"
        // (CURATOR-688). A set leads to version 0 from that version alone.
        -1 => tx.set(path, data).check(path, 0),
        _ => tx.set_if(path, data, version),
    }
}

/// Adds two operations that fail with `NoNode` if `path` has had a new child since it was read as
/// `stat`. They create a numbered child, and delete it under the number that it should have got.
pub fn check_no_new_child(tx: Transaction, path: &ZPath, stat: &Stat) -> Result<Transaction> {
    let (prefix, expected) = probe(path, stat)?;
    Ok(tx.create_as(prefix, [], CreateMode::PersistentSequential).delete(expected))
}

/// The path to create for [`check_no_new_child`], and the one to delete.
pub(crate) fn probe(path: &ZPath, stat: &Stat) -> Result<(ZPath, ZPath)> {
    const NAME: &str = "_probe-";
    // A child counts once when it comes, and once more when it goes.
    let number = stat.cversion.cast_unsigned().wrapping_add(stat.num_children) / 2;
    Ok((path.child(NAME)?, path.child(&format!("{NAME}{number:010}"))?))
}

/// Pauses after `conflicts` lost races in a row, for a random time so that the rivals drift apart.
pub async fn back_off(conflicts: u32) {
    let most_millis = 1 << conflicts.min(8);
    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..most_millis))).await;
}
