//! Count-down latches. The clients that come within one span of time count down the same latch.

use curator_recipes::barriers::CountDownLatch;

use super::prelude::*;
use crate::trial::history::Time;

const COUNT: Work = Work("CountDown");
const WAIT: Work = Work("CountDownWait");

/// Nobody passes a latch too soon, and no count is lost or made twice.
const LATCH: Rule = Rule("CountDownLatch");

const QUOTA: u32 = 2;
const ROUND: Time = 4_000_000;

/// What has happened at the latch of that round.
#[derive(Serialize, Deserialize)]
struct Note(Step, u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Step {
    /// A client is about to count, which it does once in a round.
    Counting,
    Counted,
    Passed,
    /// The counts that the servers hold in the end.
    Stored(u32),
}

fn latch(zk: &curator_recipes::Curator, round: u64, count: u32) -> Result<CountDownLatch> {
    Ok(CountDownLatch::new(zk, format!("{}/latches/{round}", paths::ROOT), count)?)
}

#[derive(Debug)]
pub(super) struct CountDowns;

#[async_trait(?Send)]
impl Workload for CountDowns {
    fn works(&self) -> Vec<Work> {
        vec![COUNT, WAIT]
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(count_and_wait(worker)).await
    }

    async fn conclude(&self, auditor: &Auditor<'_>, history: &[Record]) -> Result<()> {
        let rounds: BTreeSet<_> = notes(history).map(|(_, Note(_, round))| round).collect();
        for round in rounds {
            let most = CountDownLatch::MAX_COUNT;
            let stored = most - latch(&auditor.zk, round, most)?.remaining().await?;
            auditor.history.note(&Note(Step::Stored(stored), round));
        }
        Ok(())
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        let mut rounds = BTreeMap::<u64, (u32, u32)>::new();
        for (Record { at, by, .. }, Note(step, round)) in notes(index.records) {
            let (begun, confirmed) = rounds.entry(round).or_default();
            match step {
                Step::Counting => *begun += 1,
                Step::Counted => *confirmed += 1,
                Step::Passed if *begun < QUOTA => {
                    findings
                        .add(LATCH, format!("at {at} {by} passed {round} after {begun} counts"));
                }
                Step::Stored(stored) if !(*confirmed..=*begun).contains(&stored) => {
                    let expected = format!("{confirmed} to {begun}");
                    findings.add(LATCH, format!("{round} has {stored} counts, not {expected}"));
                }
                Step::Passed | Step::Stored(_) => {}
            }
        }
    }
}

async fn count_and_wait(worker: &Worker) -> Result<()> {
    let mut round = 0;
    loop {
        sleep(Duration::from_micros(ROUND - history::now() % ROUND) + about(500)).await;
        // A client whose clock is fast must not come to the same round twice.
        round = (history::now() / ROUND).max(round + 1);
        let latch = latch(&worker.zk, round, QUOTA)?;
        let note = |step| worker.history.note(&Note(step, round));
        note(Step::Counting);
        let operation = worker.begin(COUNT);
        let counted = if fastrand::bool() {
            latch.count_down().await
        } else {
            // A named job counts only once, so the call may be repeated whatever became of the
            // first.
            _ = timeout(about(200), latch.count_down_for(&operation.name)).await;
            latch.count_down_for(&operation.name).await.map(drop)
        };
        if operation.end(counted).is_some() {
            note(Step::Counted);
        }
        if worker.begin(WAIT).end(latch.wait_until(about(3000)).await).is_some() {
            note(Step::Passed);
        }
    }
}

#[test]
fn passing_too_soon_and_a_lost_or_doubled_count_fail() {
    use Step::*;
    let check = |broken, steps: &[Step]| {
        crate::trial::check::tests::check(broken, |history| {
            for (second, &step) in (10..).zip(steps) {
                history.note(second, "a", &Note(step, 7));
            }
        });
    };
    check(&[], &[Counting, Counted, Counting, Passed, Stored(2)]);
    check(&[LATCH], &[Counting, Counted, Passed, Counting]);
    check(&[LATCH], &[Counting, Counted, Stored(0)]);
    check(&[LATCH], &[Counting, Counted, Stored(2)]);
}
