//! An ephemeral node that does not outlive its owner.

use std::fmt;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::poll;

use super::next_event;
use crate::crowd::Membership;
use crate::{Bytes, CreateMode, Curator, ErrorKind, IntoData, Result, ZPath, Zxid};

/// An ephemeral node with a name that nobody else can have. Dropping this deletes it.
#[must_use = "dropping it deletes the node"]
pub struct OwnedNode {
    zk: Curator,
    path: ZPath,
    czxid: Zxid,
    /// The node's data, if the node may serve as a write slot, which sets that data again.
    data: Option<Bytes>,
    /// Whether the node has been deleted, or a background job is deleting it.
    is_settled: AtomicBool,
    /// The owner's membership of its crowd. It keeps what the crowd knows of the queue for as long
    /// as this node holds.
    membership: Option<Membership>,
}

impl OwnedNode {
    /// Creates an ephemeral sequential node. For a `prefix` of `<parent>/<name>`, its path is
    /// `<parent>/_c_<uuid>-<name><sequence number>`. The request is queued at once. Missing parents
    /// are made as [temporary parents](crate::ops::Create::with_temporary_parents), and are deleted
    /// after the node.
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
        let data = data.into_data();
        let create = zk.create(prefix).data(data.clone()).mode(CreateMode::EphemeralSequential);
        let created = create.protected().with_temporary_parents().patient().send();
        async move {
            let created = created.await?;
            Ok(Self::adopt(zk, created.path, created.stat.czxid, data))
        }
    }

    /// Takes charge of a node in the session that `zk` is pinned to.
    pub(crate) fn adopt(zk: Curator, path: ZPath, czxid: Zxid, data: Bytes) -> Self {
        Self { zk, path, czxid, data: Some(data), is_settled: false.into(), membership: None }
    }

    pub(crate) fn with_membership(mut self, membership: Membership) -> Self {
        self.membership = Some(membership);
        self
    }

    /// Keeps guarded transactions from setting the node's data again.
    pub(crate) fn never_a_write_slot(mut self) -> Self {
        self.data = None;
        self
    }

    /// The data as it is stored, if the node may be set to it again.
    pub(super) fn stored_data(&self) -> Option<Bytes> {
        let data = self.data.clone()?;
        if self.zk.compresses_all() { self.zk.compress(&self.path, data).ok() } else { Some(data) }
    }

    pub(crate) fn membership(&self) -> Option<&Membership> {
        self.membership.as_ref()
    }

    /// The node's path.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// The zxid of the write that created the node.
    pub fn czxid(&self) -> Zxid {
        self.czxid
    }

    pub(crate) fn zk(&self) -> &Curator {
        &self.zk
    }

    /// Waits until the node is deleted or its session has ended.
    ///
    /// # Errors
    /// If the server refuses, or cannot be reached within [five seconds](Curator::brief_deadline).
    /// Dropping the node then tries again, in the background.
    pub async fn delete(&self) -> Result<()> {
        let deadline = self.zk.brief_deadline();
        if let Err(error) = self.zk.delete(&self.path).unique().deadline(deadline).await
            && !matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::Closed)
        {
            return Err(error);
        }
        self.is_settled.store(true, Ordering::Relaxed);
        let mut swept = pin!(tidy_above(&self.zk, &self.path));
        // Only a client's first release has to wait here. The box keeps the timer out of the others.
        if poll!(&mut swept).is_pending() {
            Box::pin(deadline.run(swept)).await;
        }
        Ok(())
    }

    /// Waits until somebody else has deleted the node.
    pub(crate) async fn gone(&self) -> Result<()> {
        while let (Some(_), changed) = self.zk.exists(&self.path).watched().patient().await? {
            next_event(&self.zk, changed).await;
        }
        Ok(())
    }

    pub(super) fn delete_in_background(&self) {
        if !self.is_settled.swap(true, Ordering::Relaxed) {
            let path = self.path.clone();
            drop(self.zk.in_background(|zk| delete_for_good(zk, path)));
        }
    }
}

/// Deletes a node whose name is never used again, and then its temporary parents. `zk` is the view
/// of a background job.
pub(super) async fn delete_for_good(zk: Curator, node: ZPath) -> Result<()> {
    let deleted = zk.delete(&node).unique().await;
    drop(tidy_above(&zk, &node));
    deleted
}

fn tidy_above(zk: &Curator, node: &ZPath) -> impl Future<Output = ()> + use<> {
    zk.tidy(&node.parent().expect("the root is not ephemeral"))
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
