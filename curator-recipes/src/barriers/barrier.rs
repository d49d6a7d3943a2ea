//! A barrier that makes processes wait while its node exists.

use crate::guard::next_event;
use crate::outage::until;
use crate::{Curator, Deadline, ErrorKind, EventKind, Result, Stat, ZPath, Zxid, unless};

/// Makes any number of processes wait while it is set. Any process can set it or remove it.
///
/// ```
/// use curator_recipes::barriers::Barrier;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let migrating = Barrier::new(&zk, "/barriers/migration")?;
/// // In the process that migrates:
/// migrating.set().await?;
/// migrating.remove().await?;
/// // In every other:
/// migrating.wait().await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// The barrier is set while its path exists: a persistent node under temporary parents.
///
/// # Suspension and expiry
/// The barrier belongs to no session, so it stays set if the process that set it dies. A wait
/// continues through outages and expiries. A removal ends the wait even if the barrier is set again
/// at once.
#[doc(alias = "DistributedBarrier")]
#[derive(Clone, Debug)]
pub struct Barrier {
    zk: Curator,
    path: ZPath,
}

impl Barrier {
    /// The barrier at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self { zk: zk.clone(), path: ZPath::new(path.as_ref())? })
    }

    /// Sets the barrier. It is no error if the barrier is already set.
    ///
    /// # Cancel safety
    /// If the future is dropped, the barrier may still be set.
    #[doc(alias = "setBarrier")]
    pub async fn set(&self) -> Result<()> {
        let create = self.zk.create(&self.path).with_temporary_parents().idempotent();
        unless(ErrorKind::NodeExists, create.await).map(drop)
    }

    /// Removes the barrier, if it is set.
    ///
    /// # Cancel safety
    /// If the future is dropped, the barrier may still be removed.
    #[doc(alias = "removeBarrier")]
    pub async fn remove(&self) -> Result<()> {
        self.zk.delete(&self.path).quiet().await?;
        if let Some(parent) = self.path.parent() {
            self.zk.tidy(&parent).await;
        }
        Ok(())
    }

    /// Whether the barrier is set.
    pub async fn is_set(&self) -> Result<bool> {
        Ok(self.fresh_stat().await?.is_some())
    }

    /// Waits until the barrier is not set.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    #[doc(alias = "waitOnBarrier")]
    pub async fn wait(&self) -> Result<()> {
        self.wait_until(Deadline::Never).await
    }

    /// As [`wait`](Self::wait), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn wait_until(&self, deadline: impl Into<Deadline>) -> Result<()> {
        until(deadline.into(), &self.path, async {
            let (mut created_at, mut outage) = (None, self.zk.outage());
            while let Err(error) = self.wait_for_removal(&mut created_at).await {
                outage.wait(error).await?;
            }
            Ok(())
        })
        .await
    }

    /// Reads the node after a quorum sync. Otherwise a server that lags could let us pass a barrier
    /// that was set before this call.
    async fn fresh_stat(&self) -> Result<Option<Stat>> {
        self.zk.after_sync(|| self.zk.exists(&self.path)).await
    }

    /// Waits until the barrier's node is deleted.
    ///
    /// `created_at` remembers, across retries, the zxid that created the node. A node with another
    /// zxid means that the barrier was removed and set again, which also ends the wait.
    async fn wait_for_removal(&self, created_at: &mut Option<Zxid>) -> Result<()> {
        let mut now = self.fresh_stat().await?;
        while now.is_some_and(|stat| stat.czxid == *created_at.get_or_insert(stat.czxid)) {
            let (stat, change) = self.zk.exists(&self.path).watched().await?;
            now = stat;
            if stat.map(|stat| stat.czxid) == *created_at
                && next_event(&self.zk, change).await == Some(EventKind::Deleted)
            {
                break;
            }
        }
        Ok(())
    }
}
