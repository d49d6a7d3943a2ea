//! Runs a block of calls again after a transient failure.

use std::sync::Arc;

use super::{Retries, RetryPolicy};
use crate::{Deadline, Error, ErrorKind, Outcome, Result, Session};

/// Runs a block of calls again from its start until it succeeds, fails with an error that is not
/// transient, or runs out of retries.
///
/// ```
/// # use std::time::Duration;
/// # use curator_client::Client;
/// # async fn run(client: Client) -> curator_client::Result<()> {
/// let path = "/config".parse()?;
/// let retry = client.retry().deadline(Duration::from_secs(10));
/// let node = retry.run(|session| session.get(&path)).await?;
/// # Ok(())
/// # }
/// # let nodes = [("/config", "")];
/// # curator_test::run_example(&nodes, async |at| run(Client::builder(at).connect().await?).await);
/// ```
#[derive(Clone, Debug)]
#[must_use = "a retry loop does nothing until `run`"]
pub struct RetryLoop {
    session: Session,
    follows_client: bool,
    policy: Arc<dyn RetryPolicy>,
    deadline: Deadline,
    idempotent: bool,
}

impl RetryLoop {
    pub(crate) fn bound_to(session: Session) -> Self {
        let policy = session.shared.retry_policy.clone();
        Self {
            session,
            follows_client: false,
            policy,
            deadline: Deadline::Never,
            idempotent: false,
        }
    }

    pub(crate) fn following(session: Session) -> Self {
        Self { follows_client: true, ..Self::bound_to(session) }
    }

    /// Uses `policy` in place of the client's.
    pub fn policy(self, policy: impl RetryPolicy) -> Self {
        Self { policy: Arc::new(policy), ..self }
    }

    /// Ends the loop at `deadline`, even in the middle of an attempt. By default there is none.
    pub fn deadline(self, deadline: impl Into<Deadline>) -> Self {
        Self { deadline: deadline.into(), ..self }
    }

    /// Declares that the block is harmless to run twice. The loop then also retries after a write
    /// whose outcome is unknown.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Runs the loop. Writes that succeeded in an attempt are not undone when a later call fails.
    ///
    /// # Errors
    /// The error of the last attempt, [`ErrorKind::Closed`] or [`ErrorKind::Timeout`]. The outcome
    /// is unknown if the deadline interrupted an attempt, or if any attempt may have written.
    pub async fn run<T, F>(self, mut attempt: impl FnMut(Session) -> F) -> Result<T>
    where
        F: IntoFuture<Output = Result<T>>,
    {
        let mut retries = Retries::new(self.policy, self.deadline);
        let shared = &self.session.shared;
        let mut last = None;
        loop {
            let session = match self.follows_client {
                true => shared.session(self.session.root.clone()),
                false => self.session.clone(),
            };
            let block = retries.enclose(|| attempt(session).into_future());
            let error = match self.deadline.run(block).await {
                Some(Ok(value)) => return Ok(value),
                Some(Err(error)) => error.after(&last),
                None => {
                    let timeout = Error::new(ErrorKind::Timeout, Outcome::Unknown);
                    return Err(shared.explain(timeout).in_doubt());
                }
            };
            let is_stranded = !self.follows_client && error.kind() == ErrorKind::SessionLost;
            if is_stranded || error.may_have_written() && !self.idempotent {
                return Err(error);
            }
            last = Some(error.clone());
            retries.pause(&self.session, error).await?;
        }
    }
}
