//! A lock with one writer or any number of readers.

use super::participants::receipts_outside_queue;
use super::{Contender, Guard, NodeKind, Participant, participants};
use crate::crowd::names::downgraded;
use crate::guard::{OwnedNode, Purpose, guard_wrapper};
use crate::{Bytes, CreateMode, Curator, Deadline, IntoData, Result, ZPath};

/// A fair lock that one writer or any number of readers hold at a time, across processes.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::RwLock};
/// # async fn rebuild_index() {}
/// # async fn serve_queries() {}
/// # async fn run(zk: Curator) -> Result<()> {
/// let writing = RwLock::new(&zk, "/locks/index")?.write().await?;
/// writing.run(rebuild_index()).await?;
/// let reading = writing.downgrade().await?;
/// reading.run(serve_queries()).await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// A reader waits for writers that came before it, even if those are still waiting, so writers do
/// not starve. A read lock cannot be upgraded: a reader that asks for the write lock waits for
/// ever.
///
/// # Layout
/// Ephemeral nodes `<path>/_c_<uuid>-__READ__<sequence number>` and `…-__WRIT__<sequence number>`
/// under temporary parents, as with Java's `InterProcessReadWriteLock`. A writer watches the node
/// before its own, and a reader the nearest writer before it. A free lock costs one round trip.
///
/// # Suspension and expiry
/// As for a [`Mutex`](super::Mutex): readers and writers are told before their session can expire,
/// and waiters queue again.
#[doc(alias = "InterProcessReadWriteLock")]
#[derive(Clone, Debug)]
pub struct RwLock(pub(super) Contender);

impl RwLock {
    /// The lock at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Contender::new(zk, path.as_ref()).map(Self)
    }

    /// What this contender's nodes say, in place of `<process id>@<host>`.
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self(self.0.with_data(data))
    }

    /// Waits for the read lock, for as long as it takes.
    #[doc(alias = "readLock")]
    pub async fn read(&self) -> Result<Guard> {
        self.read_until(Deadline::Never).await
    }

    /// Waits for the read lock until `deadline`, which may be a `Duration` from now.
    pub async fn read_until(&self, deadline: impl Into<Deadline>) -> Result<Guard> {
        self.0.lock(NodeKind::Read, deadline.into()).await
    }

    /// Takes the read lock if no writer holds or waits.
    pub async fn try_read(&self) -> Result<Option<Guard>> {
        self.0.try_lock(NodeKind::Read).await
    }

    /// Waits for the write lock, for as long as it takes.
    #[doc(alias = "writeLock")]
    pub async fn write(&self) -> Result<WriteGuard> {
        self.write_until(Deadline::Never).await
    }

    /// Waits for the write lock until `deadline`, which may be a `Duration` from now.
    pub async fn write_until(&self, deadline: impl Into<Deadline>) -> Result<WriteGuard> {
        let guard = self.0.lock(NodeKind::Write, deadline.into()).await?;
        Ok(WriteGuard(guard, self.0.data.clone()))
    }

    /// Takes the write lock if nobody holds or waits.
    pub async fn try_write(&self) -> Result<Option<WriteGuard>> {
        let guard = self.0.try_lock(NodeKind::Write).await?;
        Ok(guard.map(|guard| WriteGuard(guard, self.0.data.clone())))
    }

    /// The holders and the waiters, in their order.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(&self.0.zk, &self.0.path).await
    }
}

/// The [`Guard`] of an [`RwLock`]'s writer.
#[derive(Debug)]
#[must_use = "dropping a guard releases it"]
pub struct WriteGuard(Guard, Bytes);

guard_wrapper!(exclusive WriteGuard);

impl WriteGuard {
    /// Turns the write lock into a read lock, with no writer in between (CURATOR-621).
    ///
    /// It creates a read node with the write node's sequence number, and then releases the write
    /// node. A pending request for revocation is not carried over.
    ///
    /// # Errors
    /// [`GuardLost`](crate::ErrorKind::GuardLost), or the server's refusal.
    ///
    /// # Cancel safety
    /// If the future fails or is dropped, neither lock is held.
    pub async fn downgrade(self) -> Result<Guard> {
        let Self(writing, data) = self;
        let write = &writing.owned_nodes()[0];
        let (zk, read) = (write.zk(), ZPath::new(downgraded(write.path()))?);
        let lease = writing.run_fallible(zk.session().lease()).await?;
        write.membership().inspect(|membership| membership.announce_downgrade());
        let mut pending = PendingReadNode { write, read: Some(read.clone()) };
        let create = writing.transaction().create_as(&read, data.clone(), CreateMode::Ephemeral);
        writing.run_fallible(create.receipts(&receipts_outside_queue(&read)?).commit()).await?;
        pending.read = None;
        drop(pending);
        let node = OwnedNode::adopt(zk.clone(), read, write.czxid(), data);
        let reading = Guard::start(vec![node], lease, &Purpose::Read);
        // If this fails, the release goes on in the background, and we hold the read lock all the same.
        _ = writing.release().await;
        Ok(reading)
    }
}

/// Deletes the read node of a downgrade that has failed or was dropped, in case it was created.
struct PendingReadNode<'a> {
    write: &'a OwnedNode,
    read: Option<ZPath>,
}

impl Drop for PendingReadNode<'_> {
    fn drop(&mut self) {
        let Some(read) = self.read.take() else { return };
        let write = self.write.path().clone();
        drop(self.write.zk().in_background(|zk| async move {
            // Once the write node is gone, the server refuses a late copy of the create.
            zk.delete(write).unique().await?;
            zk.delete(read).unique().await
        }));
    }
}
