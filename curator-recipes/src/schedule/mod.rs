//! Runs a job once for each interval or cron time, across all processes that share it.
//!
//! ```
//! # use std::time::Duration;
//! # use curator_recipes::{Curator, Result, schedule::Schedule};
//! # async fn send_report(_: std::time::SystemTime) -> std::io::Result<()> { Ok(()) }
//! # async fn run(zk: Curator) -> Result<()> {
//! # let shutdown = tokio::time::sleep(Duration::from_millis(50));
//! let hourly = Schedule::every(&zk, "/jobs/report", Duration::from_secs(3600))?;
//! hourly.run_until(shutdown, |run| send_report(run.slot())).await
//! # }
//! # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
//! ```
//!
//! # How it works
//! Each time at which the job is due is a *time slot*, or *slot* for short. The processes queue for
//! a lock, and its holder takes these steps:
//!
//! 1. It waits until the next slot. It uses the clock of ZooKeeper's leader, so the clocks of the
//!    processes do not matter.
//! 2. It records that it has taken the slot, in a write that the lock guards.
//! 3. It runs the job, records the outcome, and releases the lock.
//!
//! The record only moves forward, so a clock that is set back cannot make a slot run twice. The
//! lock is held during the job, so runs never overlap. The processes take turns in the order of the
//! lock's queue.
//!
//! # Layout
//! `<path>/lock` is a [`Mutex`], `<path>/state` holds the record as JSON, and `<path>/clock` is written
//! to learn the leader's time.

mod run;
mod state;
mod timetable;

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub use run::Run;
use state::State;
pub use state::{LastRun, RunOutcome};
pub use timetable::Missed;
use timetable::{Millis, Timetable};

use crate::guard::ExclusiveGuard;
use crate::locks::Mutex;
use crate::{Curator, Error, ErrorKind, OpResult, Result, ZPath};

/// A job's times, and what to do when a run is missed or cut short.
///
/// The schedule starts when the first process waits on its path, and earlier slots never run. All
/// processes should have the same settings. If they differ, the settings of the process that holds
/// the lock apply.
#[doc(alias = "ShedLock")]
#[derive(Clone, Debug)]
pub struct Schedule {
    zk: Curator,
    path: ZPath,
    timetable: Timetable,
    missed: Missed,
    after_crash: AfterCrash,
}

/// What becomes of a slot whose run never finished, because its process died or lost its guard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AfterCrash {
    /// It is not run again, so each slot starts at most once.
    #[default]
    Skip,
    /// It is run again, until a run finishes. The job must be harmless to repeat.
    Repeat,
}

impl Schedule {
    /// A job that is due at each multiple of `interval` since 1970, so an hourly one runs on the hour.
    /// Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for an interval under 1 ms.
    pub fn every(zk: &Curator, path: impl AsRef<str>, interval: Duration) -> Result<Self> {
        Self::new(zk, path.as_ref(), Timetable::every(interval)?)
    }

    /// A job that is due at the times of a cron `expression`, such as `30 2 * * MON-FRI` or `@daily`,
    /// in a time `zone` such as `Europe/Berlin` or `UTC`. A sixth field in front gives the second.
    ///
    /// When the clocks go forward, a fixed time that is skipped runs right after the gap. When they go
    /// back, a fixed time runs once, and a pattern with `*` for the hour or minute runs in both passes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] with the cause.
    #[cfg(feature = "cron")]
    pub fn cron(
        zk: &Curator,
        path: impl AsRef<str>,
        expression: impl AsRef<str>,
        zone: impl AsRef<str>,
    ) -> Result<Self> {
        Self::new(zk, path.as_ref(), Timetable::cron(expression.as_ref(), zone.as_ref())?)
    }

    fn new(zk: &Curator, path: &str, timetable: Timetable) -> Result<Self> {
        let (missed, after_crash) = Default::default();
        Ok(Self { zk: zk.unpinned(), path: ZPath::new(path)?, timetable, missed, after_crash })
    }

    /// Chooses what becomes of missed slots.
    #[must_use]
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Chooses what becomes of a slot whose run never finished.
    #[must_use]
    pub fn after_crash(self, after_crash: AfterCrash) -> Self {
        Self { after_crash, ..self }
    }

    /// Runs `job` for each slot that this process takes, until `shutdown` completes. A run that has
    /// started is finished first. A job that fails is recorded as failed, and is not run again for
    /// its slot.
    ///
    /// The job is dropped if its guard is lost.
    ///
    /// # Errors
    /// Those of [`next`](Self::next).
    pub async fn run_until<F, E>(
        &self,
        shutdown: impl Future,
        mut job: impl FnMut(Arc<Run>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<(), E>>,
        E: Display,
    {
        let mut shutdown = pin!(shutdown);
        loop {
            let due = tokio::select! {
                biased;
                _ = &mut shutdown => return Ok(()),
                due = self.wait_for_slot() => due?,
            };
            let Some(run) = self.claim(due).await?.map(Arc::new) else { continue };
            // The job may spawn a task that keeps the `Arc<Run>`. The lock is released at the end
            // of this iteration anyway, so that such a task cannot block the next run.
            let _ends = run.end_on_drop();
            let Ok(outcome) = run.run(job(run.clone())).await.map(run::outcome_of) else {
                continue;
            };
            if let Err(error) = run.record(outcome).await {
                self.zk.report_background_error(error);
            }
        }
    }

    /// Waits, through any outage, until this process has taken a slot. [Finish](Run::finish) the
    /// run when the job has ended.
    ///
    /// # Errors
    /// [`ErrorKind::Closed`], a refusal such as [`ErrorKind::NoAuth`], or [`ErrorKind::InvalidData`] if
    /// the path holds something else.
    ///
    /// # Cancel safety
    /// If the future is dropped just as it records that it has taken a slot, that run counts as
    /// crashed.
    pub async fn next(&self) -> Result<Run> {
        loop {
            if let Some(run) = self.claim(self.wait_for_slot().await?).await? {
                return Ok(run);
            }
        }
    }

    /// The run that is under way or that ended last, in any process.
    ///
    /// # Errors
    /// Those of any read, or [`ErrorKind::InvalidData`].
    pub async fn last_run(&self) -> Result<Option<LastRun>> {
        last_run(&self.zk, &self.path).await
    }

    /// Takes the lock, and waits until a slot is due. It does not record the slot as taken, so it
    /// is safe to drop.
    async fn wait_for_slot(&self) -> Result<Due> {
        let (lock, mut outage) =
            (Mutex::new(&self.zk, self.path.child("lock")?)?, self.zk.outage());
        loop {
            let guard = lock.lock().await?;
            let waited = guard.run_fallible(self.wait_until_due(&guard)).await;
            match waited {
                Ok((slot, attempt, now)) => return Ok(Due { guard, slot, attempt, now }),
                Err(error) if error.kind() == ErrorKind::GuardLost => drop(guard),
                Err(error) => {
                    drop(guard);
                    outage.wait(error).await?;
                }
            }
        }
    }

    /// Waits until a slot is due. Returns the slot, the number of this attempt at it, and the time
    /// on the clock of ZooKeeper's leader.
    async fn wait_until_due(&self, guard: &ExclusiveGuard) -> Result<(Millis, u32, Millis)> {
        /// The leader's clock is read at least this often, because it may be adjusted, and our own
        /// clock may drift or stop while the machine sleeps.
        const LONGEST_SLEEP: Millis = 60_000;
        let mut now = self.now(guard).await?;
        let state = match State::load(&self.zk, &self.path).await? {
            Some(state) => state,
            None => {
                let state = State { handled: now, last: None };
                state.store(guard, &self.path).await.map(|()| state)?
            }
        };
        if let (Some(last), AfterCrash::Repeat) = (&state.last, self.after_crash)
            && last.outcome == RunOutcome::Running
        {
            return Ok((last.slot, last.attempt.saturating_add(1), now));
        }
        let slot = self.timetable.choose(state.handled, now, self.missed)?;
        while now < slot {
            tokio::time::sleep(Duration::from_millis((slot - now).min(LONGEST_SLEEP))).await;
            now = self.now(guard).await?;
        }
        Ok((slot, 1, now))
    }

    /// Reads the clock of ZooKeeper's leader, by writing to a node and reading the write's `mtime`.
    /// The first write creates the node instead, and is followed by a second.
    async fn now(&self, guard: &ExclusiveGuard) -> Result<Millis> {
        loop {
            let write = guard.transaction().create_or_set(self.path.child("clock")?, "");
            if let [OpResult::Set(stat)] = write.commit().await?[..] {
                return Ok(stat.mtime.try_into().unwrap_or(0));
            }
        }
    }

    /// Records that the slot is taken. `None` means that the lock was lost first.
    async fn claim(&self, Due { guard, slot, attempt, now }: Due) -> Result<Option<Run>> {
        let run = Run::new(self.path.clone(), guard, slot, attempt, now);
        let is_temporary = |it: &Error| it.kind() == ErrorKind::GuardLost || it.kind().is_outage();
        match run.store(RunOutcome::Running).await {
            Ok(()) => Ok(Some(run)),
            Err(error) if is_temporary(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// As [`Schedule::last_run`], for a process that knows the job's path but not its timetable.
///
/// # Errors
/// Those of any read, or [`ErrorKind::InvalidData`].
pub async fn last_run(zk: &Curator, path: impl AsRef<str>) -> Result<Option<LastRun>> {
    let path = ZPath::new(path.as_ref())?;
    let mut last = State::load(zk, &path).await?.and_then(|state| state.last);
    // A record that says "running" may be left from a runner that died, so we check its lock node.
    // If that is gone, the runner may just have finished. It records its outcome before it releases
    // the lock, so the run was interrupted only if a second read shows the same record.
    while let Some(run) = last.as_mut().filter(|run| run.outcome == RunOutcome::Running)
        && zk.exists(path.child("lock")?.child(&run.node)?).await?.is_none()
    {
        let now = State::load(zk, &path).await?.and_then(|state| state.last);
        if now.as_ref() == Some(run) {
            run.outcome = RunOutcome::Interrupted;
        } else {
            last = now;
        }
    }
    Ok(last)
}

/// A slot that is due, and the lock under which it can be taken.
struct Due {
    guard: ExclusiveGuard,
    slot: Millis,
    attempt: u32,
    now: Millis,
}
