//! Writes with no recipe around them, plain and exactly-once. None may land twice, or late.

use curator_recipes::CreateMode;

use super::prelude::*;

const CREATE: Work = Work("Create");
const SET: Work = Work("Set");

/// No write lands after its call has said that it was applied, or that it had no effect.
const LATE_WRITE: Rule = Rule("LateWrite");

#[derive(Debug)]
pub(super) struct Writes;

/// What a client read from a node of its own, some time after a confirmed `set`.
#[derive(Serialize, Deserialize)]
struct Reread {
    set: String,
    found: String,
}

#[async_trait(?Send)]
impl Workload for Writes {
    fn works(&self) -> Vec<Work> {
        vec![CREATE, SET]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(&paths::journal(CREATE)).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(try_join(create(worker), set(worker)).map_ok(drop)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        for (Record { at, .. }, Reread { set, found }) in notes(index.records) {
            let verdict = index.operations.get(found.as_str()).map(|write| write.verdict);
            if found != set && verdict != Some(Verdict::Unknown) {
                findings.add(LATE_WRITE, format!("at {at} {found} had overwritten {set}"));
            }
        }
    }
}

async fn create(worker: &Worker) -> Result<()> {
    let journal = paths::journal(CREATE);
    let (path, mode) = (format!("{journal}/write-"), CreateMode::PersistentSequential);
    loop {
        sleep_about(500).await;
        let write = worker.begin_write(CREATE, Some(&journal), None);
        let create = worker.zk.create(&path).data(&write.name).mode(mode);
        write.end(if fastrand::bool() { create.await } else { create.once().await });
    }
}

async fn set(worker: &Worker) -> Result<()> {
    let (zk, path) = (&worker.zk, format!("{}/registers/{}", paths::ROOT, worker.history.name));
    while zk.ensure_path(&path).await.is_err() {}
    loop {
        let write = worker.begin(SET);
        let set = zk.set(&path, &write.name);
        let result = if fastrand::bool() { set.await } else { set.once().await };
        let is_confirmed = write.end(result).is_some();
        sleep_about(700).await;
        if is_confirmed && let Ok(node) = zk.get(&path).await {
            worker.history.note(&Reread { set: write.name, found: value_of(&node.data) });
        }
    }
}

#[test]
fn only_a_write_of_unknown_outcome_may_land_late() {
    use Verdict::{Confirmed, Failed, Unknown};
    for (verdict, broken) in
        [(Confirmed, &[LATE_WRITE][..]), (Failed, &[LATE_WRITE]), (Unknown, &[])]
    {
        crate::trial::check::tests::check(broken, |history| {
            history.operation(5, "old", SET, None, verdict, None);
            history.note(7, "rust-0.1", &Reread { set: "new".into(), found: "old".into() });
        });
    }
}
