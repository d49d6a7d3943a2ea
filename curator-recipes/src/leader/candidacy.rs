//! Runs for election in the background.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Leadership, Term};
use crate::guard::Lost;
use crate::locks::{Contender, NodeKind};
use crate::{Curator, Deadline, Error, ErrorKind, Outcome, Result};

/// A [`LeaderLatch`](super::LeaderLatch) that runs for election in the background, and joins the
/// queue again after each term.
///
/// ```no_run
/// # use curator_recipes::{Curator, Result, leader::LeaderLatch};
/// # async fn run(zk: Curator) -> Result<()> {
/// let candidacy = LeaderLatch::new(&zk, "/leaders/scheduler")?.start();
/// loop {
///     let term = candidacy.elected().await?;
///     println!("leading, with token {}", term.fencing_token());
///     println!("no longer leading: {}", term.lost().await);
/// }
/// # }
/// ```
///
/// To let the next candidate lead, [`release`](Leadership::release) the present term. This
/// candidate then joins the back of the queue. Dropping the candidacy ends its term and leaves the
/// election.
#[derive(Debug)]
#[must_use = "dropping a candidacy withdraws it"]
pub struct Candidacy {
    zk: Curator,
    /// The latest term, which may already be over. An error means that the candidacy has ended.
    latest: watch::Receiver<Result<Option<Arc<Leadership>>>>,
    task: AbortOnDropHandle<()>,
}

impl Candidacy {
    pub(super) fn start(candidate: Contender) -> Self {
        let (sender, latest) = watch::channel(Ok(None));
        let zk = candidate.zk.clone();
        let stand = async move {
            let error = loop {
                let term = match candidate.lock(NodeKind::Latch, Deadline::Never).await {
                    Ok(guard) => Term::new(guard, &candidate),
                    Err(error) => break error,
                };
                _ = sender.send_replace(Ok(Some(term.0.clone())));
                let lost = term.0.lost().await;
                _ = sender.send_replace(Ok(None));
                if lost == Lost::Lapsed {
                    // The lease has run out, but our node may still exist. The work of this term
                    // gets time to stop before the node is deleted and a successor starts.
                    term.0.time_to_stop().await;
                }
            };
            if error.kind() != ErrorKind::Closed {
                candidate.zk.report_background_error(error.clone());
            }
            _ = sender.send_replace(Err(error));
        };
        Self { zk, latest, task: AbortOnDropHandle::new(tokio::spawn(stand)) }
    }

    /// The present term, if this candidate leads now.
    pub fn leadership(&self) -> Option<Arc<Leadership>> {
        self.latest.borrow().clone().ok()?.filter(|term| term.is_held())
    }

    /// Whether this candidate leads now.
    #[doc(alias = "hasLeadership")]
    pub fn is_leader(&self) -> bool {
        self.leadership().is_some()
    }

    /// Waits until this candidate leads, and returns the term.
    ///
    /// # Errors
    /// The error that ended the candidacy, such as [`ErrorKind::Closed`] or [`ErrorKind::NoAuth`].
    ///
    /// # Cancel safety
    /// Dropping the future has no effect: the candidate keeps its place.
    #[doc(alias = "await", alias = "LeaderLatchListener")]
    pub async fn elected(&self) -> Result<Arc<Leadership>> {
        let mut latest = self.latest.clone();
        loop {
            let term = latest.borrow_and_update().clone()?;
            if let Some(term) = term.filter(|term| term.is_held()) {
                return Ok(term);
            }
            latest.changed().await.map_err(|_| Error::new(ErrorKind::Closed, Outcome::NotSent))?;
        }
    }

    /// Ends the present term, if there is one, and leaves the election. It waits until the
    /// candidate's node is deleted. If the node's create is still unanswered, the node is deleted
    /// in the background instead.
    ///
    /// # Errors
    /// If the connection breaks, or no server answers within [five
    /// seconds](Curator::brief_deadline). The deletion then continues in the background.
    pub async fn close(mut self) -> Result<()> {
        self.task.abort();
        _ = (&mut self.task).await;
        // Dropping the task has queued the deletion. The server answers a session's requests in
        // order, so the reply to this quorum sync shows that the deletion is done.
        match self.zk.session().barrier().until(self.zk.brief_deadline()).await {
            Err(error) if !matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::Closed) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Candidacy {
    fn drop(&mut self) {
        // The runtime drops an aborted task only later, so the term is ended here to end it at
        // once.
        if let Some(term) = self.leadership() {
            term.abandon();
        }
    }
}
