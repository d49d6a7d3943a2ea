//! Waiting until the servers are back.

use std::time::Duration;

use tokio::time::Instant;

use crate::retry::{ExponentialBackoff, RetryPolicy};
use crate::{Curator, Deadline, Error, ErrorKind, Outcome, Result};

impl Curator {
    /// An [`Outage`] to pace one loop that keeps trying until the servers are back.
    pub fn outage(&self) -> Outage {
        let zk = self.for_background();
        Outage { zk, deadline: Deadline::Never, rounds: 0, resumed: None, last: None }
    }
}

/// Pauses between the attempts of a loop that keeps trying until the servers are back. The recipes
/// use it for their own loops.
///
/// ```
/// # use curator_framework::{Curator, Node, Result};
/// async fn read_at_last(zk: &Curator) -> Result<Node> {
///     let mut outage = zk.outage();
///     loop {
///         match zk.get("/").await {
///             Ok(node) => return Ok(node),
///             Err(error) => outage.wait(error).await?,
///         }
///     }
/// }
/// # curator_test::run_example(&[], async |at| read_at_last(&Curator::builder(at).connect().await?).await);
/// ```
///
/// The pauses double from 20 ms to 2 s. Each is shortened at random by up to a half, so that the
/// clients of a server that comes back do not all ask at once. They start again from 20 ms once the
/// loop has run for 10 s without a pause.
///
/// It decides only *when* to try again. The loop itself must decide whether a write is safe to
/// repeat. An `Outage` does not keep its client open.
#[derive(Debug)]
#[must_use = "it does nothing until `wait` or `pause`"]
pub struct Outage {
    zk: Curator,
    deadline: Deadline,
    /// The pauses in a row so far.
    rounds: u32,
    /// When the last pause ended.
    resumed: Option<Instant>,
    /// The error of the last round. It is marked as in doubt if any earlier round may have written.
    last: Option<Error>,
}

impl Outage {
    /// The policy behind the pauses, for code that sets its own timers.
    pub const BACKOFF: ExponentialBackoff = ExponentialBackoff {
        base: Duration::from_millis(20),
        cap: Duration::from_secs(2),
        max_retries: u32::MAX,
    };

    /// Gives up at `deadline`. By default there is none.
    pub fn deadline(self, deadline: impl Into<Deadline>) -> Self {
        Self { deadline: deadline.into(), ..self }
    }

    /// Pauses before the next round, if `error` [comes from an outage](ErrorKind::is_outage).
    ///
    /// # Errors
    /// `error`, if waiting cannot help, as when the view is pinned to a session that has ended.
    /// [`ErrorKind::Timeout`] at the deadline, or [`ErrorKind::Closed`]. If any round since the
    /// last [`reset`](Self::reset) [may have written](Error::may_have_written), the returned error
    /// says so too.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        let error = error.after(&self.last);
        let is_stranded = error.kind() == ErrorKind::SessionLost && self.zk.is_pinned();
        if is_stranded || !error.kind().is_outage() {
            return Err(error);
        }
        tracing::debug!(%error, "waiting out an outage");
        self.last = Some(error.clone());
        self.pause().await.map_err(|end| match end.kind() == error.kind() {
            true => error,
            false => error.recast(end.kind()),
        })
    }

    /// Pauses before the next round, whatever the cause of the failure was.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`] at the deadline, or [`ErrorKind::Closed`].
    pub async fn pause(&mut self) -> Result<()> {
        const CALM: Duration = Duration::from_secs(10);
        // Yield before setting a timer. Clean-up may first be polled by a `Drop` outside any
        // runtime, where setting a timer would panic.
        tokio::task::yield_now().await;
        if self.resumed.is_some_and(|resumed| resumed.elapsed() > CALM) {
            self.rounds = 0;
        }
        let delay = Self::BACKOFF.delay(self.rounds, Duration::ZERO).unwrap_or(Self::BACKOFF.cap);
        self.rounds = self.rounds.saturating_add(1);
        let wake = Deadline::after(delay).min(self.deadline);
        let end = match wake.run(self.zk.client().closed()).await {
            Some(()) => ErrorKind::Closed,
            None if self.deadline.has_passed() => ErrorKind::Timeout,
            None => {
                self.resumed = Some(Instant::now());
                return Ok(());
            }
        };
        Err(Error::new(end, Outcome::NotSent).after(&self.last))
    }

    /// Notes that the loop has made progress. The next pause is short again, and later errors no
    /// longer say that an earlier round may have written.
    pub fn reset(&mut self) {
        (self.rounds, self.last) = (0, None);
    }
}
