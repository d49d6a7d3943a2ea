//! Commands that refuse to do damage, and those that find and mend it.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use curator_test::{BookKeeper, ScratchDir, ZooKeeper};
use serde_json::json;

use crate::support::Ctl;

/// Embedded bookies that no other test uses.
struct Site {
    zk: ZooKeeper,
    cluster: BookKeeper,
    ctl: Ctl,
}

impl Site {
    async fn new(bookies: usize) -> Self {
        let zk = ZooKeeper::embedded();
        let cluster = BookKeeper::embedded(&zk, bookies).await;
        let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", cluster.uri());
        let ctl = ctl.env("CURATOR_CONNECT", zk.connect_string()).env("CURATOR_QUORUM", "2,2,2");
        Self { zk, cluster, ctl }
    }

    /// A log with two records in each of three ledgers, whose ids are returned.
    async fn log(&self, path: &str) -> Vec<String> {
        for lines in ["a\nb\n", "c\nd\n", "e\nf\n"] {
            self.ctl.feed(&["log", "append", path], lines).await.ok();
        }
        let ledgers = self.ctl.objects(&format!("log ledgers {path}")).await;
        ledgers.iter().map(|ledger| ledger["ledger"].to_string()).collect()
    }

    /// Runs the commands in the doctor's advice for the finding `code`.
    async fn follow_advice(&self, ctl: &Ctl, code: &str) {
        let findings = ctl.words("doctor --json --ensemble 1").await.fails(1, "").json();
        let finding = findings.iter().find(|finding| finding["code"] == code).unwrap();
        let quotes = finding["advice"].as_str().unwrap().split('`');
        for command in quotes.filter_map(|quote| quote.strip_prefix("curatorctl ")) {
            ctl.shell(&format!("\"$0\" {command} --yes")).finish().await.ok();
        }
        let after = ctl.text("doctor --json --ensemble 1 --allow-warnings").await;
        assert!(!after.contains(code), "{after} on {}", self.zk.connect_string());
    }
}

/// The scenario `deletelog`.
#[tokio::test]
async fn a_logs_ledger_is_not_deleted_and_a_log_that_has_lost_one_can_be_read_and_deleted() {
    let site = Site::new(2).await;
    let (ctl, ledgers) = (&site.ctl, site.log("/logs/a").await);
    site.log("/other").await;
    assert_eq!(ctl.text("log list").await, "/logs/a\n/other\n");
    assert_eq!(ctl.objects("log list --namespace logs").await, [json!({ "path": "/a" })]);
    ctl.words("log list /typo").await.fails(3, "/typo");
    assert!(ctl.text("log ledgers /logs/a").await.contains(&format!("\n{}\t2\t4\t", ledgers[1])));
    assert_eq!(ctl.text("log read /logs/a --from 1 --to 3").await, "b\nc\nd\n");
    assert_eq!(ctl.text("log read /logs/a --to 1 --follow").await, "a\nb\n");
    ctl.words("log read /logs/a --from 2 --to 1").await.fails(2, "--to");
    assert_eq!(ctl.words("log read /logs/a --from 5 --to 6").await.fails(3, "end").text(), "f\n");
    for force in ["", " --force"] {
        let refused = ctl.words(&format!("ledger delete {}{force}", ledgers[1])).await;
        refused.fails(4, "part of the log /logs/a; `curatorctl log truncate`");
    }

    let record = format!("{}/00/0000/L{:0>4}", site.cluster.root(), ledgers[1]);
    ctl.text(&format!("rm {record} --despite-ledgers")).await;
    let read = ctl.words("log read /logs/a --json").await.fails(9, "log /logs/a at position 2");
    let last = read.json().pop().unwrap();
    assert_eq!(
        [&last["log"], &last["position"], &last["lost"]],
        [&json!("/logs/a"), &json!(2), &json!(true)]
    );
    let read =
        ctl.words("log read /logs/a --skip-lost").await.fails(0, "positions 2 to 3 are lost");
    assert_eq!(read.text(), "a\nb\ne\nf\n");
    let gap = json!({ "gap": { "first": 2, "end": 4 } });
    assert_eq!(ctl.objects("log read /logs/a --skip-lost").await[2], gap);
    let found = &ctl.words("cluster verify --json").await.fails(9, "").json()[0];
    assert_eq!([&found["damage"], &found["log"]], ["deleted", "/logs/a"]);
    assert_eq!([&found["first"], &found["end"]], [2, 4]);
    ctl.text("cluster verify --log /other").await;
    assert_eq!(ctl.feed(&["log", "append", "/logs/a"], "g\n").await.ok().text(), "6\n");
    ctl.text("log delete /logs/a").await;
    assert_eq!(ctl.text("ledger list").await.lines().count(), 3);
}

#[tokio::test]
async fn missing_copies_are_repaired_and_lost_entries_have_their_own_exit_code() {
    let site = Site::new(3).await;
    let (ctl, bookie) = (&site.ctl, site.cluster.bookie(0));
    let write = async |quorum| {
        let written = ctl.feed(&["ledger", "write", "--quorum", quorum], "a\nb\nc\n").await;
        written.ok().text().trim().to_owned()
    };
    let (safe, risky) = (write("3,3,3").await, write("3,1,1").await);
    bookie.stop().await;
    ctl.words(&format!("ledger read {risky}")).await.fails(5, "cannot read entry");
    ctl.words("cluster verify").await.fails(5, "");
    bookie.wipe();
    ctl.text(&format!("bookie cookie delete {} --force --yes", bookie.id())).await;
    ctl.words(&format!("ledger read {risky}")).await.fails(9, "no longer exists");
    bookie.start().await;
    ctl.words(&format!("ledger read {risky}")).await.fails(9, "no such entry");

    let found = ctl.words(&format!("cluster verify --ledger {safe}")).await.fails(1, "").text();
    let missing =
        format!("missing: ledger {safe}, 3 entries from 0 to 2: not on bookie {}\n", bookie.id());
    assert!(found.starts_with(&missing), "{found}");
    let report = &ctl.words("cluster repair --json").await.fails(9, "lost").json()[0];
    assert_eq!([&report["changed"], &report["entries"]], [1, 3]);
    let failure = &report["failures"][0];
    assert_eq!((failure["ledger"].to_string(), &failure["lost"]), (risky.clone(), &json!(true)));
    ctl.text(&format!("ledger delete {risky}")).await;
    ctl.text(&format!("cluster verify --bookie {}", bookie.id())).await;
    for line in ["bookie ledgers", "cluster verify --bookie", "cluster repair --bookie"] {
        ctl.words(&format!("{line} typo:1")).await.fails(3, "no bookie typo:1");
    }
    ctl.words("cluster verify --ledger 999").await.fails(3, "does not exist");
    ctl.words("cluster verify --log /typo").await.fails(3, "no log");
    ctl.words("cluster repair --accept-loss").await.fails(8, "--yes");
}

#[tokio::test]
async fn the_doctors_commands_cure_what_it_finds() {
    let site = Site::new(2).await;
    site.log("/logs/a").await;
    let spare = site.cluster.add_bookie(Default::default()).await;
    let forget = async |bookie: &curator_test::Bookie| {
        bookie.wipe();
        bookie.unregister().await;
        site.ctl.text(&format!("bookie cookie delete {} --force --yes", bookie.id())).await;
    };
    forget(&site.cluster.bookie(0)).await;
    site.follow_advice(&site.ctl, "bookie-gone").await;
    forget(&spare).await;
    spare.start().await;
    site.follow_advice(&site.ctl, "copies-missing").await;
    site.cluster.bookie(0).start().await;
    site.cluster.bookie(1).stop().await;
    site.follow_advice(&site.ctl, "bookie-stopped").await;

    let (alice, root) = (site.ctl.user("alice"), site.cluster.root());
    for node in [root, "/logs"] {
        alice.text(&format!("acl set {node} auth::cdrwa")).await;
    }
    let open = alice.text("cluster open-nodes").await;
    assert!(open.starts_with(&format!("{root}/00\t{root}\tclosable\n")), "{open}");
    alice.words("cluster close-nodes").await.fails(8, "--yes");
    site.follow_advice(&alice, "open-nodes").await;
    site.ctl.words("get /logs/a/_log").await.fails(6, "");
    assert_eq!(alice.text("log read /logs/a").await, "a\nb\nc\nd\ne\nf\n");
}

#[tokio::test]
async fn a_mistyped_root_leads_to_the_right_one_and_to_no_command() {
    let (site, dir) = (Site::new(0).await, ScratchDir::new().unwrap());
    let cookie =
        site.ctl.text("bookie cookie generate b:1 --journal-dirs /j --ledger-dirs /l").await;
    std::fs::write(dir.path().join("VERSION"), cookie).unwrap();
    let typo = site.ctl.env("CURATOR_LEDGER_URI", format!("{}x", site.cluster.uri()));
    let doctor = format!("doctor --cookie {}", dir.path().display());
    let said = typo.words(&doctor).await.fails(1, "").text();
    assert!(said.contains(&format!("has a cluster at {}.", site.cluster.root())), "{said}");
    assert!(!said.contains("curatorctl"), "{said}");

    typo.text("cluster init").await;
    let said = typo.words(&doctor).await.fails(1, "").text();
    assert!(said.contains("may belong to another cluster. Keep its directories"), "{said}");
    assert!(!said.contains("curatorctl"), "{said}");
}

#[tokio::test]
async fn another_ledgers_file_is_not_restored() {
    let (site, dir) = (Site::new(2).await, ScratchDir::new().unwrap());
    let (ledgers, file) = (site.log("/log").await, dir.path().join("record").display().to_string());
    site.ctl.text(&format!("cluster export-ledger {} {file}", ledgers[0])).await;
    for target in [format!("{} {file} --force --yes", ledgers[1]), format!("999 {file}")] {
        let refused = site.ctl.words(&format!("cluster restore-ledger {target}")).await;
        refused.fails(4, &format!("exported from ledger {} of", ledgers[0]));
    }
}
