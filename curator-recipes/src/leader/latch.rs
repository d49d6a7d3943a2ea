//! An election whose winner leads until it releases its leadership.

use super::{Candidacy, LeaderObserver, Leadership, Participant};
use crate::locks::{Contender, NodeKind, Role};
use crate::{Curator, Deadline, IntoData, Result};

/// An election whose winner leads until it releases or loses its [`Leadership`].
///
/// ```
/// # use curator_recipes::{Curator, Result, leader::LeaderLatch};
/// # async fn schedule_jobs() -> Result<()> { Ok(()) }
/// # async fn run(zk: Curator) -> Result<()> {
/// let latch = LeaderLatch::new(&zk, "/leaders/scheduler")?.id("10.0.0.7:8080");
/// let leadership = latch.lead().await?;
/// leadership.run_fallible(schedule_jobs()).await?;
/// leadership.release().await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// Each candidate is an ephemeral node `<path>/_c_<uuid>-latch-<sequence number>` that holds its id,
/// under temporary parents, as with Java's `LeaderLatch`. The lowest number leads, and each other
/// candidate watches the node before its own.
///
/// # Suspension and expiry
/// The leader keeps leading through a short outage, such as a rolling restart of the servers.
/// Java's latch steps down in that case. The leader [loses](crate::guard::Guard::lost) its
/// leadership before its session can expire, and when its node is deleted. A waiting candidate
/// whose session expires joins the queue again, with a new node.
#[derive(Clone, Debug)]
pub struct LeaderLatch(Contender);

impl LeaderLatch {
    /// The election at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self(Contender::new(zk, path.as_ref())?.with_role(Role::Candidate)))
    }

    /// Sets the id that others see for this candidate. The default is `<process id>@<host>`. Java
    /// reads the id as UTF-8.
    #[must_use]
    pub fn id(self, id: impl IntoData) -> Self {
        Self(self.0.with_data(id))
    }

    /// Lets this candidate [publish](Leadership::publish) a new id while it leads.
    ///
    /// **No Java `LeaderLatch` may take part in the same election.** When the leader's id changes,
    /// Java's latch stops watching the leader, and so misses its own turn. To publish among Java
    /// candidates, use a [`LeaderSelector`](super::LeaderSelector::publishing) on both sides.
    #[must_use]
    pub fn publishing(self) -> Self {
        Self(self.0.with_role(Role::Publisher))
    }

    /// Joins the election, and waits without a time limit until this candidate leads. Dropping the
    /// future leaves the election.
    #[doc(alias = "await")]
    pub async fn lead(&self) -> Result<Leadership> {
        self.lead_until(Deadline::Never).await
    }

    /// As [`lead`](Self::lead), until `deadline`, which may be a `Duration` from now.
    pub async fn lead_until(&self, deadline: impl Into<Deadline>) -> Result<Leadership> {
        self.0
            .lock(NodeKind::Latch, deadline.into())
            .await
            .map(|guard| Leadership::new(guard, &self.0))
    }

    /// Leads if there is no other candidate.
    pub async fn try_lead(&self) -> Result<Option<Leadership>> {
        Ok(self.0.try_lock(NodeKind::Latch).await?.map(|guard| Leadership::new(guard, &self.0)))
    }

    /// Joins the election in the background, and again after every term, until the [`Candidacy`] is
    /// dropped.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn start(&self) -> Candidacy {
        Candidacy::start(self.0.clone())
    }

    /// See [`LeaderObserver::leader`].
    #[doc(alias = "getLeader")]
    pub async fn leader(&self) -> Result<Option<Participant>> {
        LeaderObserver::of(&self.0).leader().await
    }

    /// See [`LeaderObserver::participants`].
    #[doc(alias = "getParticipants")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        LeaderObserver::of(&self.0).participants().await
    }
}
