//! Jobs that run once for each slot.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use curator_recipes::schedule::{AfterCrash, Missed, RunOutcome, Schedule};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{eventually, within};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::support::Site;

const INTERVAL: Duration = Duration::from_millis(100);

fn job(zk: &Curator) -> Schedule {
    Schedule::every(zk, "/job", INTERVAL).unwrap()
}

async fn outcome(zk: &Curator) -> RunOutcome {
    job(zk).last_run().await.unwrap().unwrap().outcome().clone()
}

#[tokio::test]
async fn three_processes_run_each_slot_once_and_none_early() {
    let (site, slots) = (Site::new().await, Arc::new(Mutex::new(Vec::new())));
    let stop = CancellationToken::new();
    let mut processes = tokio::task::JoinSet::new();
    for process in 0..3 {
        let (schedule, slots, stop) =
            (job(&site.client().await).missed(Missed::RunAll), slots.clone(), stop.clone());
        processes.spawn(async move {
            let note = |run: Arc<curator_recipes::schedule::Run>| {
                assert!(run.slot() <= SystemTime::now());
                slots.lock().push((run.slot(), run.fencing_token(), process));
                async { Err("a failure is no reason to repeat") }
            };
            schedule.run_until(stop.cancelled(), note).await.unwrap();
        });
    }
    let has_each_run = || (0..3).all(|process| slots.lock().iter().any(|it| it.2 == process));
    eventually("ten slots run", async || slots.lock().len() >= 10 && has_each_run()).await;
    stop.cancel();
    within("they stop", processes.join_all()).await;
    for pair in slots.lock().windows(2) {
        assert!(pair[1].0 == pair[0].0 + INTERVAL && pair[1].1 > pair[0].1, "{pair:?}");
    }
    let failed = RunOutcome::Failed("a failure is no reason to repeat".into());
    assert_eq!(outcome(&site.client().await).await, failed);
}

#[tokio::test]
async fn a_crashed_run_is_repeated_only_if_that_was_chosen() {
    let site = Site::new().await;
    let (zk, doomed) = (site.client().await, site.client().await);
    assert_eq!(job(&zk).last_run().await.unwrap(), None);
    let run = job(&doomed).next().await.unwrap();
    assert_eq!(outcome(&zk).await, RunOutcome::Running);
    site.expire(&doomed).await;
    assert_eq!(outcome(&zk).await, RunOutcome::Interrupted);

    let again = job(&zk).after_crash(AfterCrash::Repeat).next().await.unwrap();
    assert_eq!((again.slot(), again.attempt()), (run.slot(), 2));
    let slot = run.slot();
    assert_eq!(run.finish(Ok::<_, String>(())).await.unwrap_err().kind(), ErrorKind::GuardLost);
    drop(again);

    let next = job(&zk).next().await.unwrap();
    assert!(next.slot() > slot && next.attempt() == 1);
    let slot = next.slot();
    next.finish(Ok::<_, String>(())).await.unwrap();
    let last = job(&zk).last_run().await.unwrap().unwrap();
    assert_eq!((last.slot(), last.outcome()), (slot, &RunOutcome::Succeeded));
    assert!(last.started() >= slot && last.duration().is_some());
}

#[tokio::test]
async fn missed_slots_are_run_or_skipped_as_chosen() {
    let zk = Site::new().await.client().await;
    let run = async |missed| {
        let run = job(&zk).missed(missed).next().await.unwrap();
        let slot = run.slot();
        run.finish(Ok::<_, String>(())).await.unwrap();
        eventually("slots pass", async || SystemTime::now() > slot + 3 * INTERVAL).await;
        slot
    };
    let first = run(Missed::Skip).await;
    assert_eq!(run(Missed::RunAll).await, first + INTERVAL);
    let before = SystemTime::now();
    assert!(run(Missed::RunLatest).await >= before - INTERVAL);
    let before = SystemTime::now() - Duration::from_millis(1);
    assert!(run(Missed::Skip).await > before);
}

#[tokio::test]
async fn a_job_is_dropped_with_its_guard_and_finished_before_a_shutdown() {
    let site = Site::new().await;
    let (zk, stop, mut runs) = (site.client().await, CancellationToken::new(), 0);
    let schedule = job(&zk);
    let running = schedule.run_until(stop.cancelled(), |_| {
        runs += 1;
        let (is_first, site, zk, stop) = (runs == 1, &site, &zk, &stop);
        async move {
            if is_first {
                site.expire(zk).await;
                return std::future::pending().await;
            }
            stop.cancel();
            zk.sync("/").await
        }
    });
    within("the second run ends", running).await.unwrap();
    assert_eq!((runs, outcome(&zk).await), (2, RunOutcome::Succeeded));

    zk.set("/job/state", "nonsense").await.unwrap();
    assert_eq!(schedule.next().await.unwrap_err().kind(), ErrorKind::InvalidData);
}
