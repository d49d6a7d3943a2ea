//! A lock with one holder.

use super::{Contender, ExclusiveGuard, NodeKind, Participant, participants};
use crate::{Curator, Deadline, IntoData, Result};

/// A fair lock with one holder at a time, across processes.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::Mutex};
/// # async fn send_invoices() -> Result<()> { Ok(()) }
/// # async fn run(zk: Curator) -> Result<()> {
/// let guard = Mutex::new(&zk, "/locks/invoice")?.lock().await?;
/// guard.run_fallible(send_invoices()).await?;
/// guard.release().await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// Each contender is an ephemeral node `<path>/_c_<uuid>-lock-<sequence number>` under temporary
/// parents, as with Java's `InterProcessMutex`. The lowest number holds, and each waiter watches
/// the node before its own. A free lock costs one round trip, and so does a release.
///
/// Handing the lock to a waiter takes two round trips: the release, and a read by which the waiter
/// checks that its own node still exists and is first.
///
/// # Suspension and expiry
/// A holder keeps the lock through a short outage, and [loses](super::Guard::lost) it before its
/// session can expire. A waiter whose session expires queues again. Java's mutex differs in that it
/// tells its holder nothing, and is re-entrant.
///
/// The [module](super) lists the errors, and what dropping a future does.
#[doc(alias = "InterProcessMutex")]
#[derive(Clone, Debug)]
pub struct Mutex(pub(super) Contender);

impl Mutex {
    /// The mutex at `path`. Nothing is sent yet.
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

    /// Waits for the lock, for as long as it takes.
    #[doc(alias = "acquire")]
    pub async fn lock(&self) -> Result<ExclusiveGuard> {
        self.lock_until(Deadline::Never).await
    }

    /// Waits for the lock until `deadline`, which may be a `Duration` from now.
    pub async fn lock_until(&self, deadline: impl Into<Deadline>) -> Result<ExclusiveGuard> {
        self.0.lock(NodeKind::Mutex, deadline.into()).await.map(ExclusiveGuard)
    }

    /// Takes the lock if nobody holds it or waits for it. In an outage it gives up after
    /// [five seconds](Curator::brief_deadline).
    pub async fn try_lock(&self) -> Result<Option<ExclusiveGuard>> {
        Ok(self.0.try_lock(NodeKind::Mutex).await?.map(ExclusiveGuard))
    }

    /// The holder and the waiters, in their order.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(&self.0.zk, &self.0.path).await
    }
}
