//! A semaphore with one permit, used as a lock.

use super::{ExclusiveGuard, Participant, Semaphore};
use crate::{Curator, Deadline, IntoData, Result};

/// A lock for sharing a path with Java's `InterProcessSemaphoreMutex`.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::SemaphoreMutex};
/// # async fn run(zk: Curator) -> Result<()> {
/// if let Some(guard) = SemaphoreMutex::new(&zk, "/locks/report")?.try_lock().await? {
///     guard.transaction().set("/report", "done").commit().await?;
/// }
/// # Ok(())
/// # }
/// # let nodes = [("/report", "")];
/// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
/// # curator_test::run_example(&nodes, start);
/// ```
///
/// Java programs use it when they need a lock that is not re-entrant and that any thread may
/// release. Our [`Mutex`](super::Mutex) already behaves so, and takes one round trip less. Prefer
/// it unless you share the path with Java.
///
/// # Layout
/// That of a [`Semaphore`] with one permit. It does not exclude a `Mutex` on the same path.
///
/// # Suspension and expiry
/// As for a `Mutex`: the holder is told before its session can expire, and waiters queue again.
#[doc(alias = "InterProcessSemaphoreMutex")]
#[derive(Clone, Debug)]
pub struct SemaphoreMutex(Semaphore);

impl SemaphoreMutex {
    /// The lock at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Semaphore::new(zk, path, 1).map(Self)
    }

    /// What this contender's nodes say, in place of `<process id>@<host>`.
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self(self.0.data(data))
    }

    /// Waits for the lock, for as long as it takes.
    #[doc(alias = "acquire")]
    pub async fn lock(&self) -> Result<ExclusiveGuard> {
        self.lock_until(Deadline::Never).await
    }

    /// Waits for the lock until `deadline`, which may be a `Duration` from now.
    pub async fn lock_until(&self, deadline: impl Into<Deadline>) -> Result<ExclusiveGuard> {
        self.0.acquire_until(1, deadline).await.map(ExclusiveGuard)
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub async fn try_lock(&self) -> Result<Option<ExclusiveGuard>> {
        Ok(self.0.try_acquire(1).await?.map(ExclusiveGuard))
    }

    /// The holder and the waiters, in their order.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        self.0.participants().await
    }
}
