//! One run of a scheduled job.

use std::fmt::Display;
use std::ops::Deref;
use std::time::SystemTime;

use tokio::time::Instant;

use super::state::State;
use super::timetable::Millis;
use super::{LastRun, RunOutcome};
use crate::guard::ExclusiveGuard;
use crate::{Result, ZPath};

/// The right to run the job for one time slot. It derefs to an [`ExclusiveGuard`], which has a
/// fencing token.
///
/// Dropping it without [`finish`](Self::finish) counts as a crash.
#[derive(Debug)]
#[must_use = "dropping a run counts as a crash"]
pub struct Run {
    /// The schedule's path.
    path: ZPath,
    guard: ExclusiveGuard,
    record: LastRun,
    since: Instant,
}

impl Run {
    pub(super) fn new(
        path: ZPath,
        guard: ExclusiveGuard,
        slot: Millis,
        attempt: u32,
        started: Millis,
    ) -> Self {
        let node = guard.nodes().next().map(|node| node.name().to_owned()).unwrap_or_default();
        let record =
            LastRun { slot, attempt, started, took: None, outcome: RunOutcome::Running, node };
        Self { path, guard, record, since: Instant::now() }
    }

    /// The time at which the job was due. Use it, not the clock, to say which period a run covers.
    pub fn slot(&self) -> SystemTime {
        self.record.slot()
    }

    /// 1 for the first run of a slot, and more for each [repeat](super::AfterCrash::Repeat).
    pub fn attempt(&self) -> u32 {
        self.record.attempt
    }

    /// Records how the job ended, and releases the lock to the next process. Only the first 1,000
    /// characters of an error are stored.
    ///
    /// # Errors
    /// [`GuardLost`](crate::ErrorKind::GuardLost), or those of any write. The run then counts as a crash.
    pub async fn finish<E: Display>(self, outcome: Result<(), E>) -> Result<()> {
        self.record(outcome_of(outcome)).await
    }

    pub(super) async fn record(&self, outcome: RunOutcome) -> Result<()> {
        self.store(outcome).await?;
        // The outcome is stored, so the run has succeeded. If the release fails, it continues in
        // the background.
        _ = self.guard.release_shared().await;
        Ok(())
    }

    pub(super) async fn store(&self, outcome: RunOutcome) -> Result<()> {
        let took = u64::try_from(self.since.elapsed().as_millis()).ok();
        let took = took.filter(|_| outcome != RunOutcome::Running);
        let last = LastRun { outcome, took, ..self.record.clone() };
        State { handled: last.slot, last: Some(last) }.store(&self.guard, &self.path).await
    }

    /// Returns a value that releases the guard when dropped, even if other references to the run
    /// remain.
    pub(super) fn end_on_drop(&self) -> impl Send {
        struct End<'a>(&'a Run);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.guard.abandon();
            }
        }
        End(self)
    }
}

pub(super) fn outcome_of<E: Display>(result: Result<(), E>) -> RunOutcome {
    match result {
        Ok(()) => RunOutcome::Succeeded,
        Err(error) => RunOutcome::Failed(error.to_string().chars().take(1000).collect()),
    }
}

impl Deref for Run {
    type Target = ExclusiveGuard;

    fn deref(&self) -> &ExclusiveGuard {
        &self.guard
    }
}
