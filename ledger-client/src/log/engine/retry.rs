//! Decides whether a writer tries again after a failure, and when it gives up.

use curator_framework::Outage;
use tokio::time::Instant;

use super::Segment;
use super::state::WriterCore;
use crate::{Error, Result};

/// A writer's retries since it last made progress.
pub(super) struct Retry {
    backoff: Outage,
    /// The time of the first failure that happened while a caller was waiting. The writer's
    /// `retry_for` counts from here, so an idle writer retries without limit.
    failing_since: Option<Instant>,
}

impl Retry {
    pub(super) fn new(backoff: Outage) -> Self {
        Self { backoff, failing_since: None }
    }

    /// Waits until it is time to try again, or returns the error with which the writer must stop.
    pub(super) async fn wait<S: Segment>(
        &mut self,
        core: &WriterCore<S>,
        error: Error,
    ) -> Result<()> {
        if !is_recoverable(&error) {
            return Err(error);
        }
        let is_awaited = {
            let state = core.state.lock();
            state.ownership_lost.clone().map_or(Ok(()), Err)?;
            state.is_awaited()
        };
        tracing::warn!(path = core.path, %error, "the log needs a new ledger");
        let now = Instant::now();
        match self.failing_since {
            // A caller is waiting, so the first retry comes at once.
            None if is_awaited => self.failing_since = Some(now),
            Some(since) if now - since >= core.limits.retry_for => return Err(error),
            _ => self.pause().await?,
        }
        Ok(())
    }

    /// Waits for the next step of the backoff.
    pub(super) async fn pause(&mut self) -> Result<()> {
        Ok(self.backoff.pause().await?)
    }

    /// Gives the next failure the whole of `retry_for` again.
    pub(super) fn reset_time_limit(&mut self) {
        self.failing_since = None;
    }

    /// Resets both the time limit and the backoff.
    pub(super) fn reset(&mut self) {
        self.reset_time_limit();
        self.backoff.reset();
    }
}

/// Whether waiting, or starting a new ledger, may cure the failure.
///
/// A fenced ledger does not prove that the log was taken over, because autorecovery also fences
/// ledgers that have lost a bookie. After a real takeover, the catalogue refuses the new ledger.
fn is_recoverable(error: &Error) -> bool {
    match error.reason() {
        _ if error.is_lost() => false,
        Error::Fenced { .. }
        | Error::NotEnoughBookies(_)
        | Error::TooFewAnswers { .. }
        | Error::Unreadable { .. } => true,
        other => other.is_transient(),
    }
}
