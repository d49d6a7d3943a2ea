//! `bookie`, `cluster` and `doctor`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use curator_test::{BookKeeper, Port, ScratchDir, ZooKeeper};
use ledger_client::LedgerClient;
use serde_json::{Value, json};

use crate::support::{BINARY, Ctl, Finished};

impl Ctl {
    /// Runs a command line whose arguments have no spaces.
    pub(crate) async fn words(&self, line: &str) -> Finished {
        self.run(&line.split(' ').collect::<Vec<_>>()).await
    }

    pub(crate) async fn text(&self, line: &str) -> String {
        self.words(line).await.ok().text()
    }

    pub(crate) async fn objects(&self, line: &str) -> Vec<Value> {
        self.words(&format!("--json {line}")).await.ok().json()
    }
}

/// The codes of the findings of a doctor that must fail.
async fn findings(ctl: &Ctl, arguments: &str) -> Vec<String> {
    let objects = ctl.words(format!("--json doctor {arguments}").trim()).await.fails(1, "").json();
    objects.iter().filter_map(|object| Some(object["code"].as_str()?.into())).collect()
}

/// A root that does not exist yet.
async fn unformatted() -> (Ctl, String) {
    let zookeeper = ZooKeeper::shared().await;
    let root = zookeeper.unique_path();
    let uri = format!("zk+longhierarchical://{}{root}", zookeeper.connect_string());
    (Ctl::bare().env("CURATOR_LEDGER_URI", uri), root)
}

#[tokio::test]
async fn a_cluster_is_made_formatted_and_removed_only_when_confirmed() {
    let (ctl, _) = unformatted().await;
    for line in
        ["cluster id", "cluster info", "cluster format -y", "cluster nuke -y", "bookie list"]
    {
        ctl.words(line).await.fails(3, "not a formatted");
    }
    let text = ctl.words("doctor").await.fails(1, "").text();
    assert!(
        text.contains("error: there is no BookKeeper cluster") && !text.contains("cluster init"),
        "{text}"
    );

    let first = ctl.text("cluster init").await;
    ctl.words("cluster init").await.fails(4, "in use");
    let info = &ctl.objects("cluster info").await[0];
    assert_eq!(
        (&info["instance_id"], &info["layout"]),
        (&json!(first.trim()), &json!("longhierarchical"))
    );
    assert_eq!(findings(&ctl, "").await, ["too-few-bookies", "no-auditor"]);
    ctl.words("cluster test").await.fails(5, "not enough bookies");
    for command in ["format", "nuke"] {
        ctl.words(&format!("cluster {command}")).await.fails(8, first.trim());
        ctl.words(&format!("cluster {command} --yes --instance-id other"))
            .await
            .fails(4, "not other");
    }
    assert_eq!(ctl.text("cluster id").await, first);

    let mut asked = ctl.on_terminal(BINARY, &["cluster", "format"]);
    asked.until("[y/N]").await;
    asked.write("y\n");
    let screen = asked.wait().await.ok().text();
    let second = ctl.text("cluster id").await;
    assert!(first != second && screen.contains(second.trim()), "{screen}");
    ctl.text(&format!("cluster nuke --yes --instance-id {}", second.trim())).await;
    ctl.words("cluster id").await.fails(3, "not a formatted");
}

#[tokio::test]
async fn autorecovery_is_shown_and_switched() {
    let (ctl, root) = unformatted().await;
    ctl.text("cluster init").await;
    assert_eq!(ctl.text("cluster recovery-delay").await, "not set\n");
    assert_eq!(ctl.text("cluster recovery-delay 2m").await, "120s\n");
    ctl.words("cluster recovery-delay 1.5s").await.fails(2, "whole seconds");
    assert_eq!(ctl.text("cluster autorecovery disable").await, "disabled\n");
    assert_eq!(ctl.objects("cluster autorecovery").await, [json!({ "enabled": false })]);
    ctl.words("cluster audit").await.fails(5, "disabled");
    assert_eq!(findings(&ctl, "--ensemble 0").await, ["autorecovery-disabled"]);
    assert!(
        ctl.text("doctor --ensemble 0 --allow-warnings").await.contains("warning: autorecovery")
    );
    assert_eq!(ctl.text("cluster autorecovery enable").await, "enabled\n");
    ctl.words("cluster audit").await.fails(5, "no auditor");
    ctl.words("cluster auditor").await.fails(3, "no auditor");

    // The library's tests show that Java's autorecovery writes these nodes.
    let (mut probe, base) =
        (ZooKeeper::shared().await.probe().await, format!("{root}/underreplication"));
    for (node, data) in [
        ("auditorelection/V_0000000011", "bookieId: \"second:1\""),
        ("auditorelection/V_0000000002", "bookieId: \"first:1\""),
        ("ledgers/0000/0000/0000/0007/urL0000000007", "replica: \"a:1\"\nctime: 5"),
        ("ledgers/0000/0000/0001/0000/urL0000065536", "replica: \"a:1\"\nreplica: \"b:1\""),
        ("locks/urL0000000007", "bookieId: \"worker\""),
    ] {
        let path = format!("{base}/{node}");
        probe.create_parents(&path).await.unwrap();
        probe.create(&path, data.as_bytes()).await.unwrap();
    }
    assert_eq!(ctl.text("cluster auditor").await, "first:1\n");
    assert_eq!(ctl.objects("cluster audit").await, [json!({ "triggered": true })]);
    assert_eq!(ctl.text("cluster under-replicated").await, "7\ta:1\tworker\n65536\ta:1,b:1\t-\n");
    assert_eq!(ctl.text("cluster under-replicated --missing b:1").await, "65536\ta:1,b:1\t-\n");
    assert_eq!(
        ctl.objects("cluster under-replicated --in-repair").await,
        [
            json!({ "ledger": 7, "missing": ["a:1"], "since": "1970-01-01T00:00:00.005Z", "worker": "worker" })
        ]
    );
    ctl.text("cluster force-checks ledgers replicas").await;
    let nodes = probe.children(&base).await.unwrap();
    assert_eq!(nodes.iter().filter(|node| node.ends_with("ctime")).count(), 2, "{nodes:?}");
}

#[tokio::test]
async fn cookies_go_between_files_and_zookeeper() {
    let ((ctl, _), dir) = (unformatted().await, ScratchDir::new().unwrap());
    let (id, file) =
        (ctl.text("cluster init").await, dir.path().join("VERSION").display().to_string());
    let generate = "bookie cookie generate b:1 --journal-dirs /j --ledger-dirs /l1,/l2";
    let ours = ctl.text(generate).await;
    fs::write(&file, &ours).unwrap();
    let shown = &Ctl::bare().objects(&format!("bookie cookie show {file}")).await[0];
    assert_eq!(
        (&shown["ledger_dirs"], &shown["instance_id"]),
        (&json!(["/l1", "/l2"]), &json!(id.trim()))
    );

    ctl.words("bookie cookie get b:1").await.fails(3, "no cookie");
    ctl.text(&format!("bookie cookie create {file}")).await;
    assert_eq!(ctl.text("bookie cookie get b:1").await, ours);
    assert_eq!(ctl.text("bookie list --state stopped").await, "b:1\tstopped\n");

    fs::write(&file, Ctl::bare().text(&format!("{generate} --instance-id old")).await).unwrap();
    ctl.words(&format!("bookie cookie update {file}")).await.fails(4, "not old");
    let arguments = format!("--ensemble 0 --cookie {file}");
    assert_eq!(
        findings(&ctl, &arguments).await,
        ["bookie-stopped", "no-auditor", "instance-id-differs"]
    );
    fs::write(&file, ours.replace(&format!("instanceId: \"{}\"\n", id.trim()), "")).unwrap();
    ctl.text(&format!("bookie cookie update {file} --force")).await;
    assert_eq!(
        findings(&ctl, &arguments).await,
        ["instance-id-missing", "bookie-stopped", "no-auditor", "instance-id-missing"]
    );
    assert_eq!(findings(&Ctl::bare(), &arguments).await, ["instance-id-missing"]);

    ctl.words("bookie cookie delete b:1 --force").await.fails(8, "--yes");
    ctl.text("bookie cookie delete b:1").await;
    assert_eq!(ctl.text("bookie list").await, "");
    fs::write(&file, "nonsense").unwrap();
    ctl.words(&format!("bookie cookie create {file}")).await.fails(2, "layout version");
}

#[tokio::test]
async fn bookies_are_examined_recovered_and_decommissioned() {
    let cluster = BookKeeper::builder().bookies(2).start(ZooKeeper::shared().await).await;
    let (ctl, dir) =
        (Ctl::bare().env("CURATOR_LEDGER_URI", cluster.uri()), ScratchDir::new().unwrap());
    let builder = LedgerClient::builder().request_timeout(curator_test::PATIENCE);
    let writer = builder
        .connect(&cluster.uri())
        .await
        .unwrap()
        .create_ledger()
        .quorum(1, 1, 1)
        .await
        .unwrap();
    for payload in [&b"one"[..], b"two", b"\xff"] {
        writer.append(payload).await.unwrap();
    }
    let (ledger, first) = (writer.id(), writer.metadata().fragments()[0].ensemble[0].to_string());
    let second =
        cluster.bookies().into_iter().find(|bookie| bookie.id() != first).unwrap().id().to_owned();

    assert_eq!(ctl.text("bookie list --state writable").await.matches("\twritable\n").count(), 2);
    assert_eq!(
        ctl.objects(&format!("bookie info {first}")).await[0]["endpoints"][0]["address"],
        first
    );
    let disks = ctl.objects("bookie disks").await;
    assert!(
        disks.len() == 2 && disks.iter().all(|disk| disk["free"].as_u64() < disk["total"].as_u64())
    );
    assert_eq!(ctl.objects(&format!("bookie test {second}")).await[0]["entries"], 10);
    let screen =
        ctl.on_terminal(BINARY, &["cluster", "test", "--ensemble", "2"]).wait().await.ok().text();
    assert!(
        screen.contains("/1,000 writing entries") && screen.contains("entries: 1000"),
        "{screen}"
    );
    assert_eq!(findings(&ctl, "--ensemble 2").await, ["no-auditor"]);
    assert_eq!(ctl.text("cluster ledgers").await, format!("{ledger}\topen\t1/1/1\t{first}\n"));
    assert_eq!(ctl.text(&format!("bookie ledgers {second}")).await, "");
    assert_eq!(ctl.text(&format!("bookie read {first} {ledger} --to 1")).await, "0\tone\n1\ttwo\n");

    let file = dir.path().join("record").display().to_string();
    ctl.text(&format!("cluster export-ledger {ledger} {file}")).await;
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
    ctl.words(&format!("cluster export-ledger {ledger} {file}")).await.fails(1, "exists");
    ctl.words(&format!("cluster restore-ledger {ledger} {file}")).await.fails(4, "already exists");
    ctl.text(&format!("cluster restore-ledger {ledger} {file} --force --yes")).await;

    for line in
        [format!("bookie decommission {first}"), "cluster format".into(), "cluster nuke".into()]
    {
        ctl.words(&format!("{line} --yes")).await.fails(4, "still registered");
    }
    ctl.words("bookie recover typo:1 --yes").await.fails(3, "no bookie typo:1");
    ctl.words(&format!("bookie recover {first}")).await.fails(8, "fence");
    assert_eq!(
        ctl.objects(&format!("bookie recover {first} --skip-open -y")).await[0]["skipped"],
        1
    );
    assert_eq!(
        ctl.objects(&format!("bookie recover {first} --ledger {ledger} --rate 1000000 -y")).await,
        [
            json!({ "changed": 1, "skipped": 0, "failed": 0, "entries": 3, "bytes": 7, "failures": [] })
        ]
    );
    assert_eq!(
        ctl.objects(&format!("bookie read {second} {ledger} --from 2")).await,
        [json!({ "entry": 2, "data": { "base64": "/w==" } })]
    );

    // The second bookie now has the only copy that the metadata knows.
    let lost = cluster.bookie_with_id(&second);
    lost.kill();
    let disks = ctl.words("bookie disks --json").await.fails(5, &second).json();
    assert!(disks.iter().any(|disk| disk["bookie"] == second && disk["error"].is_string()));
    lost.unregister().await;
    ctl.words(&format!("bookie info {second}")).await.fails(5, "not running");
    assert_eq!(
        findings(&ctl, "--ensemble 2").await,
        ["bookie-stopped", "too-few-bookies", "no-auditor", "entries-unavailable"]
    );
    ctl.words(&format!("bookie cookie delete {second}")).await.fails(4, "still names");
    ctl.words(&format!("bookie decommission {second} -y --by-autorecovery 1m"))
        .await
        .fails(5, "no auditor");
    let failed = ctl
        .words(&format!("bookie decommission {second} -y"))
        .await
        .fails(1, "cannot read entry 0");
    assert!(failed.text().contains("failed: 1"));
    assert_eq!(ctl.objects(&format!("bookie rename {second} {first} -y")).await[0]["changed"], 1);
    ctl.text(&format!("bookie decommission {second} -y")).await;
    assert_eq!(ctl.text("bookie list").await, format!("{first}\twritable\n"));
}

#[tokio::test]
async fn the_doctor_needs_only_a_connect_string() {
    let (ctl, nobody) = (Ctl::zookeeper().await, Port::reserve().unwrap());
    assert!(ctl.text("doctor").await.starts_with("ok: ZooKeeper server"));
    let servers = ZooKeeper::shared().await.connect_string();
    assert_eq!(
        findings(&ctl, &format!("--connect {servers},{}", nobody.address())).await,
        ["server-unreachable"]
    );
    Ctl::bare().words("doctor").await.fails(2, "nothing to examine");
    ctl.words("doctor --connect a:b").await.fails(2, "connect string");
}

#[tokio::test]
async fn bad_arguments_and_unreachable_servers_are_reported() {
    let (nobody, dir) = (Port::reserve().unwrap(), ScratchDir::new().unwrap());
    let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", format!("zk://{}/ledgers", nobody.address()));
    let (ctl, file) = (ctl.env("CURATOR_CONNECTION_TIMEOUT", "200ms"), dir.path().join("VERSION"));
    fs::write(&file, "3\nb:1\n/j\n1\t/l\n").unwrap();
    let lines = format!(
        "bookie list|bookie info b|bookie disks|bookie ledgers b|bookie read b 1|bookie test b|\
         bookie recover b|bookie decommission b|bookie rename a b|bookie cookie get b|\
         bookie cookie generate b --journal-dirs /j --ledger-dirs /l|bookie cookie create {0}|\
         bookie cookie update {0}|bookie cookie delete b|cluster init|cluster format|cluster nuke|\
         cluster id|cluster info|cluster test|cluster ledgers|cluster export-ledger 1 {0}|\
         cluster restore-ledger 1 {0}|cluster under-replicated|cluster auditor|cluster audit|\
         cluster force-checks placement|cluster autorecovery|cluster recovery-delay|\
         cluster verify|cluster repair|cluster open-nodes|cluster close-nodes",
        file.display()
    );
    let check = async |line| {
        ctl.words(line).await.fails(5, "no ZooKeeper server");
        Ctl::bare().words(line).await.fails(2, "--ledger-uri");
        ctl.words(&format!("{line} --nonsense")).await.fails(2, "--nonsense");
    };
    futures::future::join_all(lines.split('|').map(check)).await;
    assert_eq!(findings(&ctl, "").await, ["server-unreachable", "no-server"]);
    for (line, cause) in [
        ("bookie info a/b", "not a bookie id"),
        ("bookie recover", "BOOKIE"),
        ("bookie recover b --rate 0", "--rate"),
        ("bookie read b x", "LEDGER"),
        ("bookie list --state asleep", "possible values"),
        ("bookie cookie show /no/such/file", "/no/such/file"),
        ("cluster test --ensemble 1 --write-quorum 2", "impossible quorum"),
        ("cluster test --entries 0", "--entries"),
        ("cluster recovery-delay 10", "unit"),
        ("cluster restore-ledger 1 /no/such/file", "/no/such/file"),
        ("doctor --ledger-uri ledgers", "no scheme"),
    ] {
        ctl.words(line).await.fails(2, cause);
    }
}
