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
/// The layout is that of a [`Mutex`](crate::locks::Mutex) whose nodes hold the candidates' ids, as
/// with Java's `LeaderSelector`.
///
/// # Suspension and expiry
/// The future keeps running through a short outage. It is dropped before the session can expire,
/// when the leader's node is deleted, and when the term is released. A waiting candidate whose
/// session expires joins the queue again.
///
/// # Cancel safety
/// If a call is dropped or panics, its term ends or its candidate leaves the queue. The selector
/// can be used again.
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

    /// Sets the id that others see for this candidate. The default is `<process id>@<host>`. Java
    /// reads the id as UTF-8.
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

    /// Runs `lead` once in each term, until it returns [`ControlFlow::Break`]. If it returns
    /// [`ControlFlow::Continue`], or the term is lost or released first, this candidate joins the
    /// back of the queue again.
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

    /// Waits to lead, runs `lead`, and ends the term.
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
    /// The error of `lead`, and the errors of `run_once`.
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
        // Dropping the term queues the deletion of its node, so that deletion is sent before the
        // create of the next term's node.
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
