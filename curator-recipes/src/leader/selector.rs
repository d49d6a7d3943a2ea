//! An election whose winner leads for as long as a future runs.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::{LeaderObserver, Leadership, Participant, Term};
use crate::guard::Lost;
use crate::locks::{Contender, NodeKind, Role};
use crate::{Curator, Deadline, Error, IntoData, Result};

/// An election that runs a future while this process leads, and hands over when that ends.
///
/// ```
/// # use std::ops::ControlFlow;
/// # use curator_recipes::{Curator, Result, leader::LeaderSelector};
/// # async fn compact_one_table(token: i64) -> bool { false }
/// # async fn run(zk: Curator) -> Result<()> {
/// let selector = LeaderSelector::new(&zk, "/leaders/compactor")?;
/// selector
///     .run(async |term| match compact_one_table(term.fencing_token().get()).await {
///         true => ControlFlow::Continue(()),
///         false => ControlFlow::Break(()),
///     })
///     .await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// That of a [`Mutex`](crate::locks::Mutex) whose nodes hold the candidates' ids, as with Java's
/// `LeaderSelector`.
///
/// # Suspension and expiry
/// The future goes on through a short outage. It is dropped before the session can expire, and when
/// the leader's node is deleted or the term is resigned. A candidate whose session expires stands again.
///
/// # Cancel safety
/// Dropping a call ends its term or withdraws, as does a panic. The selector can be used again.
#[derive(Clone, Debug)]
pub struct LeaderSelector(Contender);

impl LeaderSelector {
    /// The election at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self(Contender::new(zk, path.as_ref())?.with_role(Role::Candidate)))
    }

    /// What others see of this candidate, in place of `<process id>@<host>`. Java reads it as UTF-8.
    #[doc(alias = "setId")]
    #[must_use]
    pub fn id(self, id: impl IntoData) -> Self {
        Self(self.0.with_data(id))
    }

    /// Lets this candidate [publish](Leadership::publish) a new id while it leads. Java's
    /// `LeaderSelector` can share such an election.
    #[must_use]
    pub fn publishing(self) -> Self {
        Self(self.0.with_role(Role::Publisher))
    }

    /// Runs `lead` in each term, until it breaks. After a term that continues, or is lost or
    /// resigned, this candidate queues again at the back.
    ///
    /// # Errors
    /// Those of [`locks`](crate::locks).
    #[doc(alias = "autoRequeue", alias = "takeLeadership")]
    pub async fn run<T, F>(&self, mut lead: impl FnMut(Arc<Leadership>) -> F) -> Result<T>
    where
        F: Future<Output = ControlFlow<T>>,
    {
        loop {
            if let Ok(ControlFlow::Break(output)) = self.run_one_term(&mut lead).await? {
                return Ok(output);
            }
        }
    }

    /// Waits to lead, runs `lead`, and resigns.
    ///
    /// # Errors
    /// [`GuardLost`](crate::ErrorKind::GuardLost) if the term ended before `lead` did, and those of
    /// [`locks`](crate::locks).
    pub async fn run_once<F: Future>(
        &self,
        lead: impl FnOnce(Arc<Leadership>) -> F,
    ) -> Result<F::Output> {
        Ok(self.run_one_term(lead).await??)
    }

    /// As [`run_once`](Self::run_once), for work that can fail. The result is `Ok` only if `lead`
    /// has succeeded within its term.
    ///
    /// # Errors
    /// That of `lead`, and those of `run_once`.
    pub async fn run_once_fallible<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        lead: impl FnOnce(Arc<Leadership>) -> F,
    ) -> Result<T, E> {
        self.run_once(lead).await?
    }

    async fn run_one_term<F: Future>(
        &self,
        lead: impl FnOnce(Arc<Leadership>) -> F,
    ) -> Result<Result<F::Output, Lost>> {
        let term = Term::new(self.0.lock(NodeKind::Mutex, Deadline::Never).await?, &self.0);
        // Dropping the term queues the deletion of its node ahead of the next create.
        Ok(term.0.run(async { lead(term.0.clone()).await }).await)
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
