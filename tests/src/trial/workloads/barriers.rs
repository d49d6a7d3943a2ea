//! Barriers and double barriers. Each round has a path of its own.

use curator_recipes::barriers::{Barrier, DoubleBarrier};

use super::prelude::*;
use crate::trial::history::Time;

const RAISE: Work = Work("BarrierSet");
const WAIT: Work = Work("BarrierWait");
const MEET: Work = Work("DoubleBarrier");

/// Nobody passes a barrier that is set, enters before the quota is met, or leaves before the others.
const BARRIER: Rule = Rule("Barrier");

/// Holds the path of the barrier that was set last.
const LATEST: &str = "/chaos/latest-barrier";

const QUOTA: usize = 2;

/// The clients that arrive within one such span of time meet at the same double barrier.
const ROUND: Time = 4_000_000;

/// What a client is about to do at the barrier of that path, or has just done.
#[derive(Serialize, Deserialize)]
struct Passage(Step, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Step {
    Removing,
    Passed,
    Entering,
    Entered,
    Leaving,
    Left,
}

#[derive(Debug)]
pub(super) struct Barriers;

#[async_trait(?Send)]
impl Workload for Barriers {
    fn works(&self) -> Vec<Work> {
        vec![RAISE, WAIT]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(LATEST).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(try_join(raise(worker), wait(worker)).map_ok(drop)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        let mut removed = BTreeSet::new();
        for (Record { at, by, .. }, Passage(step, path)) in notes(index.records) {
            if step == Step::Removing {
                removed.insert(path);
            } else if step == Step::Passed && !removed.contains(&path) {
                findings.add(BARRIER, format!("at {at} {by} passed {path}, which was set"));
            }
        }
    }
}

async fn raise(worker: &Worker) -> Result<()> {
    loop {
        sleep_about(2000).await;
        let operation = worker.begin(RAISE);
        let path = format!("{}/barriers/{}", paths::ROOT, operation.name.replace('/', "-"));
        let barrier = Barrier::new(&worker.zk, &path)?;
        if operation.end(barrier.set().await).is_some() {
            // If this write fails, the other clients keep waiting at an older barrier.
            _ = worker.zk.set(LATEST, &path).await;
            sleep_about(1500).await;
        }
        worker.history.note(&Passage(Step::Removing, path));
        while barrier.remove().await.is_err() {}
    }
}

async fn wait(worker: &Worker) -> Result<()> {
    loop {
        sleep_about(1000).await;
        let Ok(latest) = worker.zk.get(LATEST).await else { continue };
        let path = value_of(&latest.data);
        let Ok(barrier) = Barrier::new(&worker.zk, &path) else { continue };
        // The wait has a limit, because the client that set the barrier may have been killed.
        if worker.begin(WAIT).end(barrier.wait_until(about(8000)).await).is_some() {
            worker.history.note(&Passage(Step::Passed, path));
        }
    }
}

#[derive(Debug)]
pub(super) struct DoubleBarriers;

#[async_trait(?Send)]
impl Workload for DoubleBarriers {
    fn works(&self) -> Vec<Work> {
        vec![MEET]
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(meet(worker)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        let mut rounds = BTreeMap::<String, BTreeMap<&str, BTreeMap<Step, Time>>>::new();
        for (Record { at, by, .. }, Passage(step, path)) in notes(index.records) {
            rounds.entry(path).or_default().entry(by).or_default().insert(step, *at);
        }
        for (path, members) in &rounds {
            for (name, steps) in members {
                if let Some(at) = steps.get(&Step::Entered)
                    && members.values().filter(|it| it[&Step::Entering] <= *at).count() < QUOTA
                {
                    findings.add(BARRIER, format!("at {at} {name} entered {path} alone"));
                }
                let Some(at) = steps.get(&Step::Left) else { continue };
                // Only members whose own leave succeeded count. Any other may have lost its node
                // with its session, and then nobody has to wait for it.
                for (other, theirs) in members.iter().filter(|it| it.1.contains_key(&Step::Left)) {
                    if theirs[&Step::Entered] < steps[&Step::Leaving]
                        && theirs[&Step::Leaving] > *at
                    {
                        findings.add(BARRIER, format!("at {at} {name} left {path} before {other}"));
                    }
                }
            }
        }
    }
}

async fn meet(worker: &Worker) -> Result<()> {
    loop {
        sleep(Duration::from_micros(ROUND - history::now() % ROUND) + about(500) + ROUND_SLACK)
            .await;
        let path = format!("{}/rounds/{}", paths::ROOT, history::now() / ROUND);
        let barrier = DoubleBarrier::new(&worker.zk, &path, QUOTA)?;
        let note = |step| worker.history.note(&Passage(step, path.clone()));
        let operation = worker.begin(MEET);
        let met = async {
            note(Step::Entering);
            let member = barrier.enter_until(about(4000)).await?;
            note(Step::Entered);
            sleep_about(1000).await;
            note(Step::Leaving);
            member.leave_until(about(8000)).await.map(|()| note(Step::Left))
        };
        operation.end(met.await);
    }
}

/// Keeps a client whose clock is fast from coming to the same round twice.
const ROUND_SLACK: Duration = Duration::from_millis(200);

#[test]
fn passing_entering_or_leaving_too_soon_fails() {
    use Step::*;
    let check = |broken, steps: &[(&str, Step)]| {
        crate::trial::check::tests::check(broken, |history| {
            for (second, &(by, step)) in (10..).zip(steps) {
                history.note(second, by, &Passage(step, "/round".into()));
            }
        });
    };
    check(&[], &[("a", Removing), ("b", Passed)]);
    check(&[BARRIER], &[("b", Passed), ("a", Removing)]);
    check(&[BARRIER], &[("a", Entering), ("a", Entered), ("b", Entering)]);
    let inside = [("a", Entering), ("b", Entering), ("a", Entered), ("b", Entered), ("a", Leaving)];
    check(&[], &[&inside[..], &[("b", Leaving), ("a", Left), ("b", Left)]].concat());
    check(&[BARRIER], &[&inside[..], &[("a", Left), ("b", Leaving), ("b", Left)]].concat());
}
