//! Where one queue's nodes are.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::layout::{Layout, Place};
use crate::{Curator, Deadline, Error, ErrorKind, Receipts, Result, Transaction, ZPath, unless};

/// The name of the ephemeral child that keeps everybody else from deleting an item.
pub(super) const PIN: &str = "claim";

#[derive(Clone, Debug)]
pub(super) struct Store {
    pub(super) zk: Curator,
    pub(super) path: ZPath,
    pub(super) layout: Layout,
    pub(super) lock_path: Option<ZPath>,
    pub(super) receipts: Receipts,
    /// Keeps thousands of items that are dropped together from each taking a slot at once.
    pub(super) releases: Arc<Semaphore>,
    /// Shared by a simple queue's handles and consumers. Background jobs go without, since it keeps
    /// the client open.
    pub(super) in_use: Option<Arc<InUse>>,
}

/// Has a simple queue's temporary folders deleted, if they are empty, once it is dropped. Doing so
/// after each item would have a quiet queue make them again for the next.
#[derive(Debug)]
pub(super) struct InUse(Curator, Vec<ZPath>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.1.iter().for_each(|folder| drop(self.0.tidy(folder)));
    }
}

impl Store {
    pub(super) fn new(zk: &Curator, path: ZPath, layout: Layout) -> Result<Self> {
        let (receipts, releases) = (Receipts::near(&path)?, Arc::new(Semaphore::new(64)));
        Ok(Self { zk: zk.clone(), path, layout, lock_path: None, receipts, releases, in_use: None })
    }

    /// Has the queue's folders tidied after the last clone of this.
    pub(super) fn tidy_after_use(&mut self) {
        let folders = self.lock_path.iter().chain([&self.path]).cloned().collect();
        self.in_use = Some(Arc::new(InUse(self.zk.clone(), folders)));
    }

    /// The same queue through another view of the client.
    pub(super) fn on(&self, zk: Curator) -> Self {
        Self { zk, in_use: None, ..self.clone() }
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

    /// Java's consumers without a lock path skip an item that they cannot delete, but its simple
    /// queue throws.
    pub(super) fn pins_items(&self) -> bool {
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

    /// A transaction that tries until `deadline` to learn its outcome, whatever the client's policy.
    pub(super) fn transaction(&self, deadline: Deadline) -> Transaction {
        self.zk.transaction().patient().deadline(deadline)
    }

    /// Makes the queue's path or its lock path. Java makes both once, at its start, so the server
    /// must not reap them; its simple queue makes its path whenever that is missing.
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
/// A counter that has reached its end gives the same numbers again and again, and that of a path
/// that was made again starts from zero.
pub(super) fn is_name_taken(error: &Error) -> bool {
    error.kind() == ErrorKind::NodeExists
        && error.operation().is_some()
        && !error.may_have_written()
}

/// Says what it means that the server could not number a new item.
pub(super) fn explain_numbering(error: Error) -> Error {
    if !is_name_taken(&error) {
        return error;
    }
    error.with_detail(
        "an item has the queue's next sequence number already, as happens once the numbers are \
         used up; drain the queue and delete its path",
    )
}
