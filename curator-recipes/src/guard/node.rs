//! An ephemeral node that does not outlive its owner.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::next_event;
use crate::locks::Seat;
use crate::{Bytes, CreateMode, Curator, ErrorKind, IntoData, Result, ZPath, Zxid};

/// An ephemeral node with a name that nobody else can have. Dropping this deletes it.
#[must_use = "dropping it deletes the node"]
pub struct OwnedNode {
    zk: Curator,
    path: ZPath,
    czxid: Zxid,
    /// The node's data, unless setting it again would disturb a peer.
    data: Option<Bytes>,
    /// Whether the node is gone, or the client's task is seeing to that.
    is_settled: AtomicBool,
    /// Keeps what a lock's contenders have learnt of their queue, for as long as one of them holds.
    seat: Option<Seat>,
}

impl OwnedNode {
    /// Queues the creation of `<parent>/_c_<uuid>-<name><sequence number>` now, for a `prefix` of
    /// `<parent>/<name>`. Missing parents are made as [temporary](crate::ops::Create::with_temporary_parents)
    /// ones, and go after the node.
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
        Self { zk, path, czxid, data: Some(data), is_settled: false.into(), seat: None }
    }

    pub(crate) fn seated(mut self, seat: Seat) -> Self {
        self.seat = Some(seat);
        self
    }

    /// Keeps guarded transactions from setting the node's data again.
    pub(crate) fn never_a_slot(mut self) -> Self {
        self.data = None;
        self
    }

    /// The data as it is stored, if the node may be set to it again.
    pub(super) fn stored_data(&self) -> Option<Bytes> {
        let data = self.data.clone()?;
        if self.zk.compresses_all() { self.zk.compress(&self.path, data).ok() } else { Some(data) }
    }

    pub(crate) fn seat(&self) -> Option<&Seat> {
        self.seat.as_ref()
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
        deadline.run(tidy_above(&self.zk, &self.path)).await;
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

/// Deletes a node whose name nobody uses again, and then its temporary parents. `zk` is for clean-up.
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
