//! The lock that Java's replication workers take on a ledger.
//!
//! Bookies honour it too: they erase closed ledgers whose metadata does not name them, unless the
//! ledger is locked. Without it a new copy could be erased just before the metadata points to it.

use curator_framework::{CreateMode, Curator, Deadline, ErrorKind};

use super::{Admin, AdminError, marks};
use crate::metadata::ZooKeeperStore;
use crate::metadata::text::Printer;
use crate::{LedgerId, Result};

struct ReplicationLock {
    zk: Curator,
    path: String,
    /// Tells this holder from others in the same session. It is taken by the release.
    data: Option<String>,
}

impl Admin {
    pub(super) fn lock_path(&self, ledger: LedgerId) -> String {
        self.path(format_args!("underreplication/locks/{}", marks::node_name(ledger)))
    }

    /// Runs `work` under the ledger's lock. The store that it gets writes only in the session that
    /// holds the lock.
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
        let create = zk.create(&path).data(&data).uncompressed().mode(CreateMode::Ephemeral);
        let lock = ReplicationLock { zk, path, data: Some(data) };
        let deadline = Deadline::after(self.cluster.settings.operation_timeout);
        loop {
            match create.clone().with_parents().idempotent().await {
                Ok(_) => return Ok(lock),
                Err(error) if error.kind() == ErrorKind::NodeExists => {}
                Err(error) => return Err(error.into()),
            }
            if let (Some(_), changed) = lock.zk.exists(&lock.path).watched().await? {
                deadline.run(changed).await.ok_or(AdminError::LedgerBusy { ledger })??;
            }
        }
    }
}

impl ReplicationLock {
    async fn release(mut self) {
        let deadline = self.zk.default_deadline();
        if let Some(released) = self.start_release() {
            deadline.run(released).await;
        }
    }

    fn start_release(&mut self) -> Option<impl Future + Send + use<>> {
        let (path, data) = (self.path.clone(), self.data.take()?);
        Some(self.zk.in_background(|zk| async move {
            // A create whose reply never came may have gone to a server that is ahead of this one.
            zk.sync(&path).await?;
            match zk.get(&path).uncompressed().await {
                Ok(node) if node.data == data => zk.delete(path).quiet().await,
                Err(error) if error.kind() != ErrorKind::NoNode => Err(error),
                Ok(_) | Err(_) => Ok(()),
            }
        }))
    }
}

impl Drop for ReplicationLock {
    fn drop(&mut self) {
        drop(self.start_release());
    }
}
