//! The parts of a compare-and-set loop, as typed nodes, values and queues use them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::{Bytes, ErrorKind, Result, Transaction, ZPath};

/// Commits a recipe's transactions exactly once, and knows where their receipts go.
///
/// The framework's folder at the root of the namespace is out of the way of every peer that lists
/// or caches nodes. If an ACL closes it, `_receipts` beside the recipe's node takes its place.
#[derive(Clone, Debug)]
pub struct Receipts {
    folder: ZPath,
    uses_folder: Arc<AtomicBool>,
}

impl Receipts {
    /// The default for a recipe at `path`.
    pub fn near(path: &ZPath) -> Result<Self> {
        let folder = path.parent().unwrap_or_else(ZPath::root).child("_receipts")?;
        Ok(Self { folder, uses_folder: Arc::default() })
    }

    /// Keeps all receipts in `folder`.
    pub fn in_folder(folder: impl AsRef<str>) -> Result<Self> {
        Ok(Self { folder: ZPath::new(folder.as_ref())?, uses_folder: Arc::new(true.into()) })
    }

    /// Runs [`commit_once`](Transaction::commit_once), with its receipt in the right place.
    pub async fn commit(&self, transaction: Transaction) -> Result<()> {
        loop {
            let uses_folder = self.uses_folder.load(Ordering::Relaxed);
            let attempt = match uses_folder {
                true => transaction.clone().receipts_in(&self.folder),
                false => transaction.clone(),
            };
            let Err(error) = attempt.commit_once().await else { return Ok(()) };
            // The receipt is the one operation that has no position.
            let is_closed = error.kind() == ErrorKind::NoAuth && error.operation().is_none();
            if !is_closed || error.may_have_written() {
                return Err(error);
            }
            if uses_folder {
                return Err(error.with_detail("name a folder for receipts with `receipts_in`"));
            }
            self.uses_folder.store(true, Ordering::Relaxed);
        }
    }
}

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
