//! A scheduled job that all clients compete to run. It runs for every time slot, and is repeated
//! until one run has finished.

use std::time::SystemTime;

use curator_recipes::schedule::{AfterCrash, Missed, Schedule};

use super::prelude::*;

const RUN: Work = Work("ScheduledRun");

/// No slot is left out, and none starts again unless its run was cut short.
const SCHEDULE: Rule = Rule("Schedule");

const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum Note {
    Started { slot: u64, attempt: u32 },
    Finished { slot: u64, attempt: u32 },
}

#[derive(Debug)]
pub(super) struct Job;

#[async_trait(?Send)]
impl Workload for Job {
    fn works(&self) -> Vec<Work> {
        vec![RUN]
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let schedule = Schedule::every(&worker.zk, "/chaos/job", INTERVAL)?;
        let schedule = schedule.missed(Missed::RunAll).after_crash(AfterCrash::Repeat);
        let running = async {
            loop {
                let operation = worker.begin(RUN);
                let run = schedule.next().await?;
                let time = run.slot().duration_since(SystemTime::UNIX_EPOCH)?;
                let (slot, attempt) = (time.as_secs() / INTERVAL.as_secs(), run.attempt());
                worker.history.note(&Note::Started { slot, attempt });
                sleep_about(200).await;
                if operation.end(run.finish(Ok::<_, String>(())).await).is_some() {
                    worker.history.note(&Note::Finished { slot, attempt });
                }
            }
        };
        worker.until_rest(running).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        let (mut started, mut finished) = (BTreeSet::new(), BTreeSet::new());
        for (_, note) in notes(index.records) {
            match note {
                Note::Started { slot, attempt } if !started.insert((slot, attempt)) => {
                    findings.add(SCHEDULE, format!("attempt {attempt} at {slot} started twice"));
                }
                Note::Started { .. } => {}
                Note::Finished { slot, attempt } => _ = finished.insert((slot, attempt)),
            }
        }
        for (run, next) in started.iter().zip(started.iter().skip(1)) {
            if next.0 > run.0 + 1 || (next.0 == run.0 && finished.contains(run)) {
                findings.add(SCHEDULE, format!("{run:?} is followed by {next:?}"));
            }
        }
    }
}

#[test]
fn a_slot_that_is_repeated_or_left_out_fails() {
    let check = |broken, runs: &[(u64, u32, bool)]| {
        crate::trial::check::tests::check(broken, |history| {
            for &(slot, attempt, is_finished) in runs {
                history.note(10, "a", &Note::Started { slot, attempt });
                if is_finished {
                    history.note(10, "a", &Note::Finished { slot, attempt });
                }
            }
        });
    };
    check(&[], &[(1, 1, false), (1, 2, true), (2, 1, true)]);
    check(&[SCHEDULE], &[(1, 1, false), (1, 1, true)]);
    check(&[SCHEDULE], &[(1, 1, true), (1, 2, true)]);
    check(&[SCHEDULE], &[(1, 1, true), (3, 1, true)]);
}
