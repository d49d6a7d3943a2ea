//! Where one queue's nodes are, and the client through which they are reached.

use std::sync::Arc;

use curator_framework::ops::ChildrenMany;
use tokio::sync::Semaphore;

use super::layout::{Layout, Place};
use crate::{Curator, Deadline, Error, ErrorKind, Receipts, Result, Transaction, ZPath, unless};

/// The name of the ephemeral child that keeps everybody else from deleting an item.
pub(super) const CLAIM_CHILD: &str = "claim";

#[derive(Clone, Debug)]
pub(super) struct Store {
    pub(super) zk: Curator,
    pub(super) path: ZPath,
    pub(super) layout: Layout,
    pub(super) lock_path: Option<ZPath>,
    pub(super) receipts: Receipts,
    /// Limits how many claims are given back at a time. Each needs a write slot, and thousands of
    /// items can be dropped together.
    pub(super) releases: Arc<Semaphore>,
    /// Shared by a simple queue's handles and consumers. Background jobs have `None`, because this
    /// would keep the client open.
    pub(super) tidy_on_drop: Option<Arc<TidyOnDrop>>,
}

/// When this is dropped, a simple queue's folders are deleted if they are empty. Deleting them
/// after each item would make a quiet queue create them again for every put.
#[derive(Debug)]
pub(super) struct TidyOnDrop(Curator, Vec<ZPath>);

impl Drop for TidyOnDrop {
    fn drop(&mut self) {
        self.1.iter().for_each(|folder| drop(self.0.tidy(folder)));
    }
}

impl Store {
    pub(super) fn new(zk: &Curator, path: ZPath, layout: Layout) -> Result<Self> {
        let (receipts, releases) = (Receipts::near(&path)?, Arc::new(Semaphore::new(64)));
        Ok(Self {
            zk: zk.clone(),
            path,
            layout,
            lock_path: None,
            receipts,
            releases,
            tidy_on_drop: None,
        })
    }

    /// Arranges for the queue's folders to be deleted, if empty, once this store and its clones are
    /// dropped.
    pub(super) fn tidy_after_use(&mut self) {
        let folders = self.lock_path.iter().chain([&self.path]).cloned().collect();
        self.tidy_on_drop = Some(Arc::new(TidyOnDrop(self.zk.clone(), folders)));
    }

    /// The same queue through another view of the client.
    pub(super) fn on(&self, zk: Curator) -> Self {
        Self { zk, tidy_on_drop: None, ..self.clone() }
    }

    /// The queue with the same settings at another path.
    pub(super) fn at(&self, path: &ZPath) -> Self {
        Self { path: path.clone(), ..self.clone() }
    }

    /// The gauge of the queue's length.
    pub(super) fn gauge(&self) -> metrics::Gauge {
        let path = self.zk.namespace().join(&self.path).to_string();
        metrics::gauge!("curator_queue_items", "queue" => path)
    }

    /// Whether a claim includes a child of the item, which keeps others from deleting the item.
    /// Java's consumers without a lock path skip such an item. Java's simple queue throws an
    /// exception instead, so the items of a simple queue get no child.
    pub(super) fn claims_with_child(&self) -> bool {
        self.layout != Layout::Simple
    }

    /// The lock that Java's consumers take for the item `name`, if they have a lock path.
    pub(super) fn lock(&self, name: &str) -> Result<Option<ZPath>> {
        self.lock_path.as_ref().map(|folder| folder.child(name)).transpose()
    }

    /// The items, in no order.
    pub(super) async fn list(&self) -> Result<Vec<Place>> {
        let listed = unless(ErrorKind::NoNode, self.zk.children(&self.path).await)?;
        let names = listed.iter().flat_map(|listed| &listed.names);
        let places = Vec::from_iter(names.filter_map(|name| self.layout.place(name)));
        self.gauge().set(places.len() as f64);
        Ok(places)
    }

    /// One batched read of the children of each item. It shows which of them are claimed or gone.
    pub(super) fn children_of(&self, places: &[Place]) -> Result<ChildrenMany> {
        let paths = places.iter().map(|place| self.path.child(&place.name));
        Ok(self.zk.children_many(paths.collect::<Result<Vec<_>>>()?))
    }

    /// A transaction that retries until `deadline` to learn its outcome, whatever the client's
    /// retry policy.
    pub(super) fn transaction(&self, deadline: Deadline) -> Transaction {
        self.zk.transaction().patient().deadline(deadline)
    }

    /// Creates the queue's path or its lock path. Java creates both only once, at its start, so
    /// they must be persistent. Java's simple queue creates its path whenever it is missing, so
    /// there they can be temporary.
    pub(super) async fn make(&self, folder: &ZPath) -> Result<()> {
        if self.layout == Layout::Simple {
            return self.zk.ensure_path(folder).temporary().await;
        }
        let create = self.zk.create(folder).with_temporary_parents().idempotent();
        unless(ErrorKind::NodeExists, create.await).map(drop)
    }
}

/// Whether a transaction was refused because a node has the name of an item that it would add.
///
/// This happens in two cases. A path that has used up its sequence numbers repeats them. A path
/// that was deleted and created again counts from zero.
pub(super) fn is_name_taken(error: &Error) -> bool {
    error.kind() == ErrorKind::NodeExists
        && error.operation().is_some()
        && !error.may_have_written()
}

/// Adds the cause and the remedy to an error that says that a new item's name is taken.
pub(super) fn explain_exhausted_numbers(error: Error) -> Error {
    if !is_name_taken(&error) {
        return error;
    }
    error.with_detail(
        "an item has the queue's next sequence number already, as happens once the numbers are \
         used up; drain the queue and delete its path",
    )
}
