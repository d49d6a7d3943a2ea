//! Lists of migrations that all clients apply, one list after the other. Each migration makes a
//! sequential node, so one that is applied twice shows.

use curator_recipes::CreateMode::PersistentSequential;
use curator_recipes::migrations::Migrations;

use super::prelude::*;

const MIGRATE: Work = Work("Migrate");

/// Each migration of a list is applied once, and in order.
const MIGRATIONS: Rule = Rule("Migrations");

const STEPS: [&str; 3] = ["first", "second", "third"];

/// The nodes that a list had created when `apply` succeeded, in the order of their creation.
#[derive(Serialize, Deserialize)]
struct Made(Vec<String>);

#[derive(Debug)]
pub(super) struct Migrate;

#[async_trait(?Send)]
impl Workload for Migrate {
    fn works(&self) -> Vec<Work> {
        vec![MIGRATE]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make("/chaos/migrated").await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let migrating = async {
            loop {
                sleep_about(1000).await;
                let operation = worker.begin(MIGRATE);
                operation.end(migrate(worker).await).inspect(|made| worker.history.note(made));
            }
        };
        worker.until_rest(migrating).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        for (Record { at, by, .. }, Made(made)) in notes(index.records) {
            if made != STEPS {
                findings.add(MIGRATIONS, format!("at {at} {by} found {made:?}"));
            }
        }
    }
}

/// The clients race for a new list every few seconds.
async fn migrate(worker: &Worker) -> curator_recipes::Result<Made> {
    let (zk, id) = (&worker.zk, (history::now() / 3_000_000).to_string());
    let folder = format!("/chaos/migrated/{id}");
    let root = folder.clone();
    let mut list = Migrations::new(zk, "/chaos/migrations/locks", "/chaos/migrations/done", &id)?
        .then(move |tree| tree.create(&root, ""));
    for step in STEPS {
        let path = format!("{folder}/{step}-");
        list = list.then(move |tree| tree.create_as(&path, "", PersistentSequential));
    }
    list.apply().await?;
    let names = zk.children(folder).await?.names;
    let mut made: Vec<_> = names.iter().filter_map(|name| name.split_once('-')).collect();
    made.sort_by_key(|&(_, number)| number);
    Ok(Made(made.into_iter().map(|(step, _)| step.to_owned()).collect()))
}

#[test]
fn a_migration_that_is_repeated_fails() {
    let made = Made(["first", "first", "second", "third"].map(Into::into).into());
    crate::trial::check::tests::check(&[MIGRATIONS], |history| history.note(10, "a", &made));
}
