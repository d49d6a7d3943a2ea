//! The budget of one call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::time::Instant;

use super::RetryPolicy;
use crate::{Deadline, Error, ErrorKind, Outcome, Result, Session, telemetry};

tokio::task_local! {
    /// The budget of the retry loop that the current code runs in.
    static ENCLOSING: Arc<Spent>;
}

#[derive(Debug)]
struct Spent {
    since: Instant,
    retries: AtomicU32,
}

/// Counts the retries of one call, for code that writes its own loop.
///
/// Inside a [`RetryLoop`](super::RetryLoop) it draws on that loop's budget, so that nested loops
/// do not multiply their attempts (CURATOR-559).
#[derive(Debug)]
pub struct Retries {
    policy: Arc<dyn RetryPolicy>,
    deadline: Deadline,
    since: Instant,
    made: u32,
    enclosing: Option<Arc<Spent>>,
}

impl Retries {
    /// A budget that starts now.
    pub fn new(policy: Arc<dyn RetryPolicy>, deadline: Deadline) -> Self {
        let enclosing = ENCLOSING.try_with(Arc::clone).ok();
        let (since, made) = match &enclosing {
            Some(spent) => (spent.since, spent.retries.load(Ordering::Relaxed)),
            None => (Instant::now(), 0),
        };
        Self { policy, deadline, since, made, enclosing }
    }

    /// Waits until the next attempt is due, after one in `session` failed with `error`.
    ///
    /// Whether the attempt is safe to repeat is for the caller to know.
    ///
    /// # Errors
    /// `error`, if it is not transient or the policy gives up. [`ErrorKind::Timeout`] or
    /// [`ErrorKind::Closed`] if that comes first, with `error` as the source.
    pub async fn pause(&mut self, session: &Session, error: Error) -> Result<()> {
        if !error.kind().is_transient() {
            return Err(error);
        }
        let Some(delay) = self.policy.delay(self.made, self.since.elapsed()) else {
            return Err(error);
        };
        self.made = self.made.saturating_add(1);
        if let Some(spent) = &self.enclosing {
            // Calls that run side by side and fail together spend one retry, not one each.
            spent.retries.fetch_max(self.made, Ordering::Relaxed);
        }
        tracing::debug!(%error, ?delay, retry = self.made, "retrying");
        telemetry::retried();
        // This lets other tasks run even if the delay is zero, and it keeps the first poll of a
        // call, which may come from a `Drop` outside any runtime, away from the timer.
        tokio::task::yield_now().await;
        let wake = Deadline::after(delay).min(self.deadline);
        match wake.run(session.shared.closed.cancelled()).await {
            Some(()) => Err(interrupted(ErrorKind::Closed, error)),
            None if self.deadline.has_passed() => Err(interrupted(ErrorKind::Timeout, error)),
            None => Ok(()),
        }
    }

    /// Runs `attempt` so that the loops within it draw on this budget.
    pub(super) async fn enclose<F: Future>(&mut self, attempt: impl FnOnce() -> F) -> F::Output {
        let own = || Arc::new(Spent { since: self.since, retries: self.made.into() });
        let spent = self.enclosing.get_or_insert_with(own).clone();
        let output = ENCLOSING.scope(spent.clone(), async { attempt().await }).await;
        self.made = self.made.max(spent.retries.load(Ordering::Relaxed));
        output
    }
}

/// An error of `kind` that keeps what `last` says about the request.
fn interrupted(kind: ErrorKind, last: Error) -> Error {
    match last.outcome() {
        Outcome::Unknown | Outcome::NotSent => last.recast(kind),
        // The refusal was a passing one, so it is not the answer to the call.
        Outcome::Refused => {
            let error = Error::new(kind, Outcome::NotSent);
            last.path().cloned().into_iter().fold(error, Error::with_path).with_source(last)
        }
    }
}
