//! Counts the retries of one call, and pauses between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::time::Instant;

use super::RetryPolicy;
use crate::{Deadline, Error, ErrorKind, Outcome, Result, Session, telemetry};

tokio::task_local! {
    /// The retries spent so far by the `RetryLoop` that the current code runs in, if there is one.
    static ENCLOSING: Arc<Spent>;
}

#[derive(Debug)]
struct Spent {
    since: Instant,
    retries: AtomicU32,
}

/// Counts the retries of one call, for code that writes its own loop.
///
/// Inside a [`RetryLoop`](super::RetryLoop), it shares that loop's count of retries. Otherwise two
/// nested loops of 10 retries would make 100 (CURATOR-559).
#[derive(Debug)]
pub struct Retries {
    policy: Arc<dyn RetryPolicy>,
    deadline: Deadline,
    since: Instant,
    made: u32,
    enclosing: Option<Arc<Spent>>,
}

impl Retries {
    /// Starts counting. Inside a retry loop, it goes on from that loop's count and start time.
    pub fn new(policy: Arc<dyn RetryPolicy>, deadline: Deadline) -> Self {
        let enclosing = ENCLOSING.try_with(Arc::clone).ok();
        let (since, made) = match &enclosing {
            Some(spent) => (spent.since, spent.retries.load(Ordering::Relaxed)),
            None => (Instant::now(), 0),
        };
        Self { policy, deadline, since, made, enclosing }
    }

    /// Waits until the next attempt is due. `error` is the failure of the last attempt, made in
    /// `session`.
    ///
    /// This does not check that the attempt is safe to repeat. The caller must.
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
            // A maximum, not a sum: concurrent calls that fail together then cost the loop one
            // retry.
            spent.retries.fetch_max(self.made, Ordering::Relaxed);
        }
        tracing::debug!(%error, ?delay, retry = self.made, "retrying");
        telemetry::retried();
        // Yielding has two purposes. Other tasks get to run even if the delay is zero. And a call's
        // first poll may come from a `Drop` outside any runtime, where setting a timer would panic.
        tokio::task::yield_now().await;
        let wake = Deadline::after(delay).min(self.deadline);
        match wake.run(session.shared.closed.cancelled()).await {
            Some(()) => Err(interrupted(ErrorKind::Closed, error)),
            None if self.deadline.has_passed() => Err(interrupted(ErrorKind::Timeout, error)),
            None => Ok(()),
        }
    }

    /// Runs `attempt`. Any retry loop inside it shares this count of retries.
    pub(super) async fn enclose<F: Future>(&mut self, attempt: impl FnOnce() -> F) -> F::Output {
        let own = || Arc::new(Spent { since: self.since, retries: self.made.into() });
        let spent = self.enclosing.get_or_insert_with(own).clone();
        let output = ENCLOSING.scope(spent.clone(), async { attempt().await }).await;
        self.made = self.made.max(spent.retries.load(Ordering::Relaxed));
        output
    }
}

/// The error for a call that timed out or was closed during a pause. `last` is the failure of the
/// attempt before the pause.
fn interrupted(kind: ErrorKind, last: Error) -> Error {
    match last.outcome() {
        Outcome::Unknown | Outcome::NotSent => last.recast(kind),
        // The server refused only for the moment, as when it is overloaded. `Refused` would wrongly
        // tell the caller that the server's answer is final.
        Outcome::Refused => {
            let error = Error::new(kind, Outcome::NotSent);
            last.path().cloned().into_iter().fold(error, Error::with_path).with_source(last)
        }
    }
}
