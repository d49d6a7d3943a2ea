//! `cron` and `last-run`.

use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use curator_recipes::schedule::{self, AfterCrash, Missed, Run, RunOutcome, Schedule};
use curator_recipes::{Curator, ZPath};
use serde_json::Value;

use super::lock::LockedCommand;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::{plain, time_json};
use crate::parse;
use crate::signals::Claim;
use crate::supervise::supervise;

#[derive(Args)]
#[command(group(ArgGroup::new("times").required(true)))]
pub(crate) struct Cron {
    /// Run at each multiple of this time since 1970, so 1h runs on the hour
    #[arg(long, group = "times", value_name = "D", value_parser = parse::duration)]
    every: Option<Duration>,

    /// Run at the times of a cron expression, such as '30 2 * * MON-FRI' or @daily
    #[arg(long, group = "times", value_name = "EXPRESSION")]
    at: Option<String>,

    /// The time zone of --at, such as Europe/Berlin
    #[arg(long, default_value = "UTC", conflicts_with = "every")]
    zone: String,

    /// Which missed times to run late. A time is missed if it passes during a run, or while no host
    /// is waiting
    #[arg(long, value_name = "WHICH", default_value = "latest")]
    missed: CatchUp,

    /// Repeat a run that a crash, a lost lock or a signal cut short. CMD must be harmless to repeat
    #[arg(long)]
    repeat_interrupted: bool,

    #[command(flatten)]
    holder: LockedCommand,
}

#[derive(Clone, Copy, ValueEnum)]
enum CatchUp {
    Latest,
    All,
    None,
}

impl Cron {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let zk = self.holder.connect(context).await?;
        let schedule = self.schedule(&zk)?;
        // Signals stay claimed between runs too, so that a signal cannot end the program after a
        // run but before its outcome is recorded.
        let mut signals = context.signals.claim_all()?;
        loop {
            let run = tokio::select! {
                biased;
                signal = signals.first() => return Err(Failure::signalled(signal)),
                run = schedule.next() => run?,
            };
            self.perform(context, &zk, run, &mut signals).await?;
        }
    }

    fn schedule(&self, zk: &Curator) -> Result<Schedule> {
        let path = &self.holder.path;
        let schedule = match &self.at {
            Some(expression) => Schedule::cron(zk, path, expression, &self.zone)?,
            None => Schedule::every(zk, path, self.every.unwrap_or_default())?,
        };
        let missed = match self.missed {
            CatchUp::Latest => Missed::RunLatest,
            CatchUp::All => Missed::RunAll,
            CatchUp::None => Missed::Skip,
        };
        let after_crash =
            if self.repeat_interrupted { AfterCrash::Repeat } else { AfterCrash::Skip };
        Ok(schedule.missed(missed).after_crash(after_crash))
    }

    /// Runs the command for one time slot. Returning without `run.finish` records the run as
    /// interrupted.
    async fn perform(
        &self,
        context: &Context,
        zk: &Curator,
        run: Run,
        signals: &mut Claim,
    ) -> Result {
        let slot = plain(&time_json(run.slot()));
        let about = format!("{}: the run for {slot}", self.holder.path);
        let mut job = self.holder.job(context, zk, Some(run.fencing_token()));
        job.variables.push(("CURATOR_SLOT", Some(slot)));
        job.variables.push(("CURATOR_ATTEMPT", Some(run.attempt().to_string())));
        let outcome = match supervise(context, &run, job, signals).await {
            Ok(Exit::Status(0)) => Ok(()),
            Ok(_) if signals.has_signal() => return Ok(()),
            Ok(Exit::Signal(number)) => Err(format!("killed by signal {number}")),
            Ok(exit) => Err(format!("exit code {}", exit.code())),
            Err(failure) if failure.exit == Exit::Lost => {
                failure.about(about).report();
                return Ok(());
            }
            Err(failure) => return Err(failure.about(about)),
        };
        if let Err(cause) = &outcome {
            context.out.note(format_args!("{about} failed: {cause}"));
        }
        if let Err(error) = run.finish(outcome).await {
            context.out.note(format_args!("{about} has ended, but may not be on record: {error}"));
        }
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct LastRun {
    #[arg(value_parser = parse::path)]
    path: ZPath,
}

impl LastRun {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let last = schedule::last_run(&context.zookeeper().await?, &self.path).await?;
        let none = || Failure::new(Exit::NotFound, "no run is on record").about(&self.path);
        let last = last.ok_or_else(none)?;
        let (outcome, error) = match last.outcome() {
            RunOutcome::Running => ("running", None),
            RunOutcome::Succeeded => ("succeeded", None),
            RunOutcome::Failed(error) => ("failed", Some(error.as_str())),
            RunOutcome::Interrupted => ("interrupted", None),
            _ => ("other", None),
        };
        context.out.fields([
            ("slot", time_json(last.slot())),
            ("attempt", last.attempt().into()),
            ("started", time_json(last.started())),
            ("seconds", last.duration().map_or(Value::Null, |took| took.as_secs_f64().into())),
            ("outcome", outcome.into()),
            ("error", error.into()),
        ])
    }
}
