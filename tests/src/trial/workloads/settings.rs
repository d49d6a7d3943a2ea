//! Settings whose two fields every client edits together, and follows.

use curator_recipes::ErrorKind;
use curator_recipes::settings::Settings;

use super::prelude::*;

const EDIT: Work = Work("SettingsEdit");
const SYNC: Work = Work("SettingsSync");

/// A client never sees half of an edit, an invalid edit, or a value older than one that it knows
/// of.
const SETTINGS: Rule = Rule("Settings");

const PATH: &str = "/chaos/settings";
const FIELDS: [&str; 2] = ["/chaos/settings/first", "/chaos/settings/last"];

/// An edit sets both fields to the version that their nodes get from it, so valid values only rise.
/// Every fifth edit makes one field invalid.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Edition {
    first: i32,
    last: i32,
}

const fn is_spoilt(version: i32) -> bool {
    version % 5 == 4
}

/// What a client's settings showed, and the newest good edit that they had to show by then.
#[derive(Serialize, Deserialize)]
struct Shown(Edition, i32);

#[derive(Debug)]
pub(super) struct EditedSettings;

#[async_trait(?Send)]
impl Workload for EditedSettings {
    fn works(&self) -> Vec<Work> {
        vec![EDIT, SYNC]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        for field in FIELDS {
            auditor.zk.create(field).data("0").with_parents().await?;
        }
        Ok(())
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(try_join(edit(worker), follow(worker)).map_ok(drop)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        let mut newest = BTreeMap::new();
        for (Record { at, by, .. }, Shown(Edition { first, last }, due)) in notes(index.records) {
            let least = newest.insert(by, first).unwrap_or_default().max(due);
            if first != last || is_spoilt(first) || first < least {
                findings
                    .add(SETTINGS, format!("at {at} {by} saw {first} and {last} after {least}"));
            }
        }
    }
}

async fn edit(worker: &Worker) -> Result<()> {
    loop {
        sleep_about(1000).await;
        let operation = worker.begin(EDIT);
        let edited = async {
            let version = worker.zk.get(FIELDS[0]).await?.stat.version;
            let next = (version + 1).to_string();
            let last = if is_spoilt(version + 1) { "typo" } else { &next };
            let both =
                worker.zk.transaction().set_if(FIELDS[0], &next, version).set(FIELDS[1], last);
            both.commit_once().await
        };
        operation.end(edited.await);
    }
}

async fn follow(worker: &Worker) -> Result<()> {
    let settings = loop {
        match Settings::<Edition>::tree(&worker.zk, PATH).await {
            Ok(settings) => break settings,
            Err(_) => sleep_about(500).await,
        }
    };
    loop {
        sleep_about(300).await;
        worker.history.note(&Shown(*settings.get(), 0));
        let operation = worker.begin(SYNC);
        let synced = async {
            let due = worker.zk.get(FIELDS[0]).await?.stat.version;
            match settings.sync().await {
                Ok(value) => worker.history.note(&Shown(*value, due)),
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => return Err(error),
            }
            Ok(())
        };
        operation.end(synced.await);
    }
}

#[test]
fn a_torn_a_bad_or_an_old_value_fails() {
    let check = |broken, shown: &[(i32, i32, i32)]| {
        crate::trial::check::tests::check(broken, |history| {
            for (second, &(first, last, due)) in (10..).zip(shown) {
                history.note(second, "a", &Shown(Edition { first, last }, due));
            }
        });
    };
    check(&[], &[(1, 1, 0), (3, 3, 2)]);
    check(&[SETTINGS], &[(2, 1, 0)]);
    check(&[SETTINGS], &[(4, 4, 0)]);
    check(&[SETTINGS], &[(2, 2, 0), (1, 1, 0)]);
    check(&[SETTINGS], &[(2, 2, 3)]);
}
