//! Standing for election in the background.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Leadership, Term};
use crate::guard::Lost;
use crate::locks::{Contender, NodeKind};
use crate::{Curator, Deadline, Error, ErrorKind, Outcome, Result};

/// A [`LeaderLatch`](super::LeaderLatch) that stands by itself, term after term.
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
/// To hand over and stand again at the back, [`release`](Leadership::release) the present term.
/// Dropping the candidacy ends the term and withdraws.
#[derive(Debug)]
#[must_use = "dropping a candidacy withdraws it"]
pub struct Candidacy {
    zk: Curator,
    /// The latest term, which may be over, or why there will be no more.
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
                    // The node may still be there, and the work of this term still under way.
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
    /// What has ended the candidacy, such as [`ErrorKind::Closed`] or [`ErrorKind::NoAuth`].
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

    /// Ends any term and withdraws, and waits until the candidate's node is deleted. A node that
    /// is just being created is deleted in the background.
    ///
    /// # Errors
    /// If the connection breaks, or no server answers within [five seconds](Curator::brief_deadline).
    /// The deletion goes on.
    pub async fn close(mut self) -> Result<()> {
        self.task.abort();
        _ = (&mut self.task).await;
        // Dropping the task has queued the deletion, and a write is answered after earlier ones.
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
        // The task is dropped only when the runtime gets to it.
        if let Some(term) = self.leadership() {
            term.abandon();
        }
    }
}
