//! A lock with one writer or any number of readers.

use super::{Contender, Guard, NodeKind, Participant, participants};
use crate::guard::{Lost, OwnedNode, guard_wrapper};
use crate::outage::RETRY_PAUSE;
use crate::{Bytes, CreateMode, Curator, Deadline, ErrorKind, IntoData, Result};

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
/// A reader waits for writers that came before it, even if those still wait, so writers do not
/// starve. There is no upgrade: a reader that asks to write waits for itself.
///
/// # Layout
/// Ephemeral nodes `<path>/_c_<uuid>-__READ__<sequence number>` and `…-__WRIT__<sequence number>`
/// under container parents, as with Java's `InterProcessReadWriteLock`. A writer watches the node
/// before its own, and a reader the nearest writer before it. A free lock costs one round trip.
///
/// # Suspension and expiry
/// As for a [`Mutex`](super::Mutex): readers and writers are told before their session can expire,
/// and waiters queue again.
#[doc(alias = "InterProcessReadWriteLock")]
#[derive(Clone, Debug)]
pub struct RwLock(Contender);

impl RwLock {
    /// The lock at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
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
    /// One transaction replaces the write node by a read node with the same sequence number. A
    /// pending request for revocation is not carried over.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`], or the server's refusal.
    ///
    /// # Cancel safety
    /// If the future fails or is dropped, neither lock is held.
    pub async fn downgrade(self) -> Result<Guard> {
        let Self(writing, data) = self;
        let write = &writing.owned_nodes()[0];
        let zk = write.zk();
        let (before, sequence) = (write.path().rsplit_once(NodeKind::Write.marker()))
            .expect("a write node has its marker");
        let read = [before, NodeKind::Read.marker(), sequence].concat().parse()?;
        let read = OwnedNode::adopt(zk.clone(), read, write.czxid());

        let lease = writing.run(zk.session().lease()).await??;
        // The write guard would take the swap for a loss. From here on the new lease bounds the wait.
        writing.give_up();
        let swap = async {
            loop {
                let swap =
                    zk.transaction().create_as(read.path(), data.clone(), CreateMode::Ephemeral);
                let Err(error) = swap.delete(write.path()).commit().await else { return Ok(()) };
                match error.kind() {
                    // Nobody else makes that name, so a swap whose reply was lost has committed.
                    ErrorKind::NodeExists => return Ok(()),
                    ErrorKind::NoNode => return Err(Lost::NodeDeleted.into()),
                    kind if kind.is_transient() => tokio::time::sleep(RETRY_PAUSE).await,
                    _ => return Err(error),
                }
            }
        };
        tokio::select! {
            biased;
            loss = lease.lost() => return Err(Lost::from(loss).into()),
            swapped = swap => swapped?,
        }
        write.note_deleted();
        Ok(Guard::new(read, lease))
    }
}
