//! Conditions that ZooKeeper has no single operation for.

use super::Transaction;
use crate::{CreateMode, IntoData, Result, Stat, ZPath};

impl Transaction {
    /// Sets the data of a node that still has `version`, the version that a read returned.
    ///
    /// Unlike [`set_if`](Self::set_if), this also works once the node's version has wrapped around
    /// to -1. It then adds two operations instead of one.
    pub fn compare_and_set(self, path: impl AsRef<str>, data: impl IntoData, version: i32) -> Self {
        match version {
            // Servers without ZOOKEEPER-4743 count through -1, which in a request means "any
            // version" (CURATOR-688). So we set the node unconditionally, and then require it to
            // have version 0, which it has only if it had -1 before.
            -1 => self.set(&path, data).check(path, 0),
            _ => self.set_if(path, data, version),
        }
    }

    /// Fails the transaction with [`NoNode`](crate::ErrorKind::NoNode) if a child has been created
    /// under `path` since `stat` was read from it.
    ///
    /// This adds two operations. The first creates a sequential child. The second deletes that
    /// child under the number that it gets only if no other child was created before it.
    pub fn check_no_new_child(self, path: impl AsRef<str>, stat: &Stat) -> Self {
        match ZPath::new(path).and_then(|path| new_child_probe(&path, stat)) {
            Ok((prefix, expected)) => {
                self.create_as(prefix, [], CreateMode::PersistentSequential).delete(expected)
            }
            Err(error) => self.push(Err(error)),
        }
    }
}

/// The path that [`Transaction::check_no_new_child`] creates, and the path that it deletes.
pub(crate) fn new_child_probe(path: &ZPath, stat: &Stat) -> Result<(ZPath, ZPath)> {
    const NAME: &str = "_probe-";
    let number = next_sequence_number(stat);
    Ok((path.child(NAME)?, path.child(format!("{NAME}{number:010}"))?))
}

/// The number that the server gives to the next sequential child of the node with this `stat`.
///
/// That number is the count of children ever created. `cversion` is creates plus deletes, and
/// `num_children` is creates minus deletes, so half their sum is the creates.
pub(crate) fn next_sequence_number(stat: &Stat) -> u32 {
    stat.cversion.cast_unsigned().wrapping_add(stat.num_children) / 2
}
