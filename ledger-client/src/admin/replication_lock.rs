//! The lock that Java's replication workers take on a ledger.
//!
//! Bookies respect the lock too. A bookie erases a closed ledger whose metadata does not name it,
//! unless the ledger is locked. So without the lock, a bookie could erase a new copy just before
//! the metadata is changed to name that bookie.

use curator_framework::{CreateMode, Curator, Deadline, ErrorKind, unless};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::{Admin, AdminError, under_replication};
use crate::metadata::ZooKeeperStore;
use crate::metadata::text::Printer;
use crate::{LedgerId, Result};

/// One attempt at the lock. Dropping it releases the lock, if the attempt gets it.
struct ReplicationLock {
    zk: Curator,
    path: String,
    /// The node's data, which distinguishes this holder from others in the same session. `None`
    /// once there is nothing to release.
    data: Option<String>,
    /// The result of the create. It runs to its end in the background even if the caller is
    /// dropped, so that the release can wait for it.
    created: Shared<BoxFuture<'static, curator_framework::Result<()>>>,
}

impl Admin {
    pub(super) fn lock_path(&self, ledger: LedgerId) -> String {
        self.path(format_args!("underreplication/locks/{}", under_replication::node_name(ledger)))
    }

    /// Runs `work` under the ledger's lock. `work` gets a store that is pinned to the lock's
    /// session, so its writes fail if that session ends.
    pub(super) async fn locked<T, F: Future<Output = Result<T>>>(
        &self,
        ledger: LedgerId,
        work: impl FnOnce(ZooKeeperStore) -> F,
    ) -> Result<T> {
        let lock = self.lock(ledger).await?;
        let outcome = work(self.store_on(lock.zk.clone())).await;
        lock.release().await;
        outcome
    }

    /// Waits for the lock, for the operation timeout at most.
    async fn lock(&self, ledger: LedgerId) -> Result<ReplicationLock> {
        let mut text = Printer::default();
        text.quoted("bookieId", format!("ledger-client-{:016x}", fastrand::u64(..)));
        let (zk, path, data) = (self.cluster.zk.pinned(), self.lock_path(ledger), text.finish());
        let create = self.create_on(&zk, &path, data.clone()).await?;
        let create = create.mode(CreateMode::Ephemeral).once();
        let deadline = Deadline::after(self.cluster.settings.operation_timeout);
        loop {
            let attempt = create.clone().into_future();
            let created = zk.in_background(|_| attempt.map(|node| node.map(drop)));
            let (created, data) = (created.boxed().shared(), Some(data.clone()));
            let mut lock = ReplicationLock { zk: zk.clone(), path: path.clone(), data, created };
            if unless(ErrorKind::NodeExists, lock.created.clone().await)?.is_some() {
                return Ok(lock);
            }
            lock.data = None;
            if let (Some(_), changed) = zk.exists(&path).watched().await? {
                deadline.min(zk.watch_deadline()).run(changed).await.transpose()?;
                if deadline.has_passed() {
                    return Err(AdminError::LedgerBusy { ledger }.into());
                }
            }
        }
    }
}

impl ReplicationLock {
    /// Releases the lock. If ZooKeeper does not answer soon, the release continues in the
    /// background.
    async fn release(mut self) {
        let deadline = self.zk.brief_deadline();
        if let Some(released) = self.start_release() {
            deadline.run(released).await;
        }
    }

    fn start_release(&mut self) -> Option<impl Future + Send + use<>> {
        let (path, data, created) = (self.path.clone(), self.data.take()?, self.created.clone());
        Some(self.zk.in_background(|zk| async move {
            if created.await.is_err() {
                // The create may have been applied by a server that is ahead of this one.
                zk.sync(&path).await?;
            }
            match unless(ErrorKind::NoNode, zk.get(&path).uncompressed().await)? {
                Some(node) if node.data == data => zk.delete(path).quiet().await,
                _ => Ok(()),
            }
        }))
    }
}

impl Drop for ReplicationLock {
    fn drop(&mut self) {
        drop(self.start_release());
    }
}
