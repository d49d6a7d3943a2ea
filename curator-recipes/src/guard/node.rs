//! An ephemeral node that does not outlive its owner.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::outage::{delete_unique, patiently};
use crate::{CreateMode, Curator, ErrorKind, IntoData, Result, ZPath, Zxid};

/// An ephemeral node with a name that nobody else can have. Dropping this deletes it.
#[must_use = "dropping it deletes the node"]
pub struct OwnedNode {
    zk: Curator,
    path: ZPath,
    czxid: Zxid,
    /// Whether the node is gone, or the client's task is seeing to that.
    is_settled: AtomicBool,
}

impl OwnedNode {
    /// Queues the creation of `<parent>/_c_<uuid>-<name><sequence number>` now, for a `prefix` of
    /// `<parent>/<name>`. Missing parents are made as containers.
    ///
    /// It keeps trying for as long as the view's present session lives.
    ///
    /// # Errors
    /// [`ErrorKind::SessionLost`], [`ErrorKind::Closed`], or the server's refusal.
    ///
    /// # Cancel safety
    /// Dropping the future leaves no node.
    pub fn create<D: IntoData>(
        zk: &Curator,
        prefix: &ZPath,
        data: D,
    ) -> impl Future<Output = Result<Self>> + Send + use<D> {
        let zk = if zk.is_pinned() { zk.clone() } else { zk.pinned() };
        let create = zk.create(prefix).data(data).mode(CreateMode::EphemeralSequential);
        let created = patiently!(create.protected().with_container_parents()).send();
        async move {
            let created = created.await?;
            Ok(Self::adopt(zk, created.path, created.stat.czxid))
        }
    }

    /// Takes charge of a node in the session that `zk` is pinned to. It need not exist yet.
    pub(crate) fn adopt(zk: Curator, path: ZPath, czxid: Zxid) -> Self {
        Self { zk, path, czxid, is_settled: false.into() }
    }

    /// The node's path.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// When the node took its place among its siblings.
    pub fn czxid(&self) -> Zxid {
        self.czxid
    }

    pub(crate) fn zk(&self) -> &Curator {
        &self.zk
    }

    /// Waits until the node is deleted or its session has ended.
    ///
    /// # Errors
    /// If the server refuses, or cannot be reached within the client's operation timeout. Dropping
    /// the node then tries again, in the background.
    pub async fn delete(&self) -> Result<()> {
        match self.zk.delete(&self.path).unique().await {
            Err(error) if !matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::Closed) => {
                Err(error)
            }
            _ => {
                self.note_deleted();
                Ok(())
            }
        }
    }

    /// Waits until somebody else has deleted the node.
    pub(crate) async fn gone(&self) -> Result<()> {
        while let (Some(_), changed) = patiently!(self.zk.exists(&self.path).watched()).await? {
            // If the watch has failed, the next read says why.
            _ = changed.await;
        }
        Ok(())
    }

    pub(crate) fn note_deleted(&self) {
        self.is_settled.store(true, Ordering::Relaxed);
    }

    pub(super) fn delete_in_background(&self) {
        if !self.is_settled.swap(true, Ordering::Relaxed) {
            let path = self.path.clone();
            drop(self.zk.in_background(|zk| async move { delete_unique(&zk, &path).await }));
        }
    }
}

impl Drop for OwnedNode {
    fn drop(&mut self) {
        self.delete_in_background();
    }
}

impl fmt::Debug for OwnedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedNode").field(&self.path).finish()
    }
}
