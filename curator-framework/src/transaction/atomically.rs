//! A transaction that reads, decides and writes, and starts again after a conflict.
//!
//! The closure works on a [`Draft`], which notes the version of each node that it reads and collects
//! its writes. The commit checks all those versions and applies the writes in one exactly-once
//! transaction. ZooKeeper has no check that a node is *missing*, so for that the transaction creates
//! the node and deletes it again.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Transaction;
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, IntoData, Result, ZPath, pause_after_conflict,
    unless,
};

impl Transaction {
    /// Runs `change`, which reads and writes any nodes through a [`Draft`], and commits its writes
    /// exactly once, provided that nothing which it read has changed. Otherwise `change` runs again.
    ///
    /// ```
    /// # use curator_framework::{Curator, Error};
    /// # async fn run(zk: Curator) -> curator_framework::Result<()> {
    /// let moved = zk.transaction().atomically(|draft| async move {
    ///     let Some(job) = draft.get("/waiting/17").await? else { return Ok(false) };
    ///     draft.delete("/waiting/17").await?;
    ///     draft.set("/running/17", job)?;
    ///     Ok::<_, Error>(true)
    /// });
    /// assert!(moved.await?);
    /// # Ok(())
    /// # }
    /// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
    /// # curator_test::run_example(&[("/waiting/17", "job")], start);
    /// ```
    ///
    /// The transaction's guards and deadline apply. Operations that were added before are committed
    /// too, but the draft's reads do not show their effects.
    ///
    /// The draft reads nodes one by one, so a run of `change` can see a mix of older and newer
    /// data. Such a run is thrown away, so `change` should have no effects outside the draft. Its
    /// value or error is returned only if everything that it read was true at one moment. As in any
    /// ZooKeeper transaction, a node that was deleted and created again with the same version
    /// counts as unchanged.
    ///
    /// To check that a node is still missing, the commit creates and deletes it. That needs both
    /// permissions on its parent, and wakes its watchers.
    ///
    /// # Errors
    /// The error of `change`, in which case nothing is written, or the error of the commit.
    ///
    /// # Cancel safety
    /// A commit that has been sent may still be applied.
    #[doc(alias = "STM")]
    pub async fn atomically<T, E, F>(self, mut change: impl FnMut(Draft) -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let zk = self.options.zk.clone();
        let deadline = self.options.deadline.unwrap_or_else(|| zk.default_deadline());
        let (this, mut conflicts) = (self.deadline(deadline), 0);
        loop {
            let notes = Arc::<Mutex<Notes>>::default();
            let draft = Draft {
                zk: zk.clone(),
                deadline,
                compressed: this.compressed,
                notes: notes.clone(),
            };
            let outcome = change(draft).await;
            let mut notes = std::mem::take(&mut *notes.lock());
            let mut commit = this.clone();
            (commit.ops, commit.upserts) = (Ok(Vec::new()), Vec::new());
            if outcome.is_err() {
                notes.writes.clear();
            }
            // The checks go first. If they came after an earlier operation that changes a node
            // which was read, they would fail in every run.
            let mut commit = notes.add_checks(commit);
            let checks = 0..commit.ops()?.len();
            if outcome.is_ok() {
                commit.upserts.extend(this.upserts.iter().map(|index| index + checks.end));
                commit = this.ops()?.iter().cloned().fold(commit, Transaction::op);
            }
            let is_conflict = |error: &Error| {
                use ErrorKind::{BadVersion, NoNode, NodeExists};
                matches!(error.kind(), BadVersion | NoNode | NodeExists)
                    && error.operation().is_some_and(|index| checks.contains(&index))
            };
            match notes.add_writes(commit).apply_once().await {
                Ok(()) => return outcome,
                Err(error) if is_conflict(&error) => {}
                // This commit held only checks, so it wrote nothing. The closure's own error is the
                // more useful one.
                Err(_) if outcome.is_err() => return outcome,
                Err(error) => return Err(error.with_operation(None).into()),
            }
            conflicts += 1;
            deadline.run(pause_after_conflict(conflicts)).await;
        }
    }
}

/// What one run of [`Transaction::atomically`] reads and writes through. A read returns the draft's
/// own earlier write, if there is one. Otherwise each read of a node returns the same data.
#[derive(Clone)]
pub struct Draft {
    zk: Curator,
    deadline: Deadline,
    compressed: Option<bool>,
    notes: Arc<Mutex<Notes>>,
}

#[derive(Default)]
struct Notes {
    reads: BTreeMap<ZPath, Read>,
    /// `None` deletes the node.
    writes: BTreeMap<ZPath, Option<Bytes>>,
}

enum Read {
    Found {
        data: Bytes,
        version: i32,
    },
    /// The node is missing. The path is that of its highest missing ancestor, or its own if its
    /// parent exists.
    Missing(ZPath),
}

impl Draft {
    /// A node's data, or `None` if it is missing. Reads that are awaited together share a round trip.
    pub async fn get(&self, path: impl AsRef<str>) -> Result<Option<Bytes>> {
        let path = ZPath::new(path)?;
        let written = self.notes.lock().writes.get(&path).cloned();
        match written {
            Some(data) => Ok(data),
            None => self.stored(path).await,
        }
    }

    /// Sets a node's data, or creates the node with any missing parents.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn set(&self, path: impl AsRef<str>, data: impl IntoData) -> Result<()> {
        self.notes.lock().writes.insert(ZPath::new(path)?, Some(data.into_data()));
        Ok(())
    }

    /// Deletes a node that has no children, if it exists. That counts as a read of it.
    pub async fn delete(&self, path: impl AsRef<str>) -> Result<()> {
        let path = ZPath::new(path)?;
        match self.stored(path.clone()).await? {
            Some(_) => self.notes.lock().writes.insert(path, None),
            None => self.notes.lock().writes.remove(&path),
        };
        Ok(())
    }

    /// The node's data before this draft's writes.
    async fn stored(&self, path: ZPath) -> Result<Option<Bytes>> {
        let data = |read: &Read| match read {
            Read::Found { data, .. } => Some(data.clone()),
            Read::Missing(_) => None,
        };
        if let Some(read) = self.notes.lock().reads.get(&path) {
            return Ok(data(read));
        }
        let get = self.zk.get(&path).uncompressed().deadline(self.deadline);
        let read = match unless(ErrorKind::NoNode, get.await)? {
            Some(node) => {
                let node = self.zk.unpack(&path, node, self.compressed)?;
                Read::Found { data: node.data, version: node.stat.version }
            }
            None => Read::Missing(self.highest_missing(path.clone()).await?),
        };
        Ok(data(self.notes.lock().reads.entry(path).or_insert(read)))
    }

    async fn highest_missing(&self, mut missing: ZPath) -> Result<ZPath> {
        while let Some(parent) = missing.parent().filter(|parent| !parent.is_root()) {
            let found = self.zk.exists(&parent).deadline(self.deadline).await;
            if unless(ErrorKind::NoAuth, found)? != Some(None) {
                break;
            }
            missing = parent;
        }
        Ok(missing)
    }
}

impl Notes {
    fn add_checks(&mut self, mut commit: Transaction) -> Transaction {
        let mut missing = BTreeSet::new();
        for (path, read) in &self.reads {
            match read {
                Read::Found { version, .. } => commit = commit.check(path, *version),
                Read::Missing(highest) => _ = missing.insert(highest),
            }
        }
        for path in missing {
            commit = match self.writes.remove(path) {
                // A create checks for itself that its node is missing.
                Some(Some(data)) => commit.create(path, data),
                _ => commit.create(path, Bytes::new()).delete(path),
            };
        }
        commit
    }

    /// Adds the sets with parents before children, and then the deletes with children before
    /// parents.
    fn add_writes(&self, commit: Transaction) -> Transaction {
        let sets = self.writes.iter().filter_map(|(path, data)| Some((path, data.clone()?)));
        let commit = sets.fold(commit, |commit, (path, data)| commit.create_or_set(path, data));
        let deletes = self.writes.iter().rev().filter(|(_, data)| data.is_none());
        deletes.fold(commit, |commit, (path, _)| commit.delete(path))
    }
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft").finish_non_exhaustive()
    }
}
