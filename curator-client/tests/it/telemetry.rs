//! Metrics and spans.

use std::fs::{self, File};

use curator_client::{Version, ZPath};
use curator_test::{Counts, Match, Op, Port, ScratchDir, ZooKeeper, eventually};

use crate::support::{Rig, builder, connect, failure, log_to, path, persistent};

#[tokio::test]
async fn requests_states_events_retries_and_failures_are_counted_and_documented() {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let zk = ZooKeeper::shared().await;
    let (proxy, at) = (zk.proxy(), path(&zk.unique_path()));
    let client = connect(proxy.connect_string()).await;
    let session = client.session();
    failure(session.get(&at)).await;
    let _watch = session.exists_watched(&at).await.unwrap();
    session.create(persistent(&at)).await.unwrap();
    let _lost = proxy.on(Match::request(Op::GetData)).lose_reply();
    client.retry().run(|session| session.get(&at)).await.unwrap();
    for (name, count) in [
        ("curator_requests_total operation=get", 3),
        ("curator_request_errors_total operation=get", 2),
        ("curator_request_seconds operation=get", 3),
        ("curator_requests_total operation=create", 1),
        ("curator_request_errors_total operation=create", 0),
        ("curator_connection_states_total state=connected", 1),
        ("curator_connection_states_total state=suspended", 1),
        ("curator_connection_states_total state=reconnected", 1),
        ("curator_watch_events_total", 1),
        ("curator_retries_total", 1),
    ] {
        assert_eq!(counts.get(name), Some(count), "{name}");
    }

    let dead = Port::reserve().unwrap();
    let _stranded = builder(dead.address().to_string()).start().unwrap();
    eventually("an attempt fails", async || counts.get("curator_connect_failures_total") > Some(0))
        .await;
    let clients = |state| counts.get(format!("curator_clients state={state}")).map(f64::from_bits);
    assert_eq!(["connecting", "connected", "suspended"].map(clients), [1.0, 1.0, 0.0].map(Some));
    proxy.sever();
    eventually("the outage shows", async || clients("suspended") == Some(1.0)).await;
    assert_eq!(clients("connected"), Some(0.0));
    proxy.heal();
    client.close().await;
    assert_eq!(["connected", "suspended"].map(clients), [Some(0.0); 2]);
    let manual = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/metrics.md"));
    let manual = manual.unwrap();
    for word in counts.names().iter().flat_map(|key| key.split([' ', '='])) {
        assert!(manual.contains(&format!("`{word}`")), "{word} is not documented");
    }
}

#[tokio::test]
async fn the_log_names_the_session_its_states_and_its_paths_but_no_data() {
    let dir = ScratchDir::new().unwrap();
    let file = dir.path().join("log");
    let _logging = log_to(File::create(&file).unwrap());
    let rig = Rig::new().await;
    rig.during_outage(async {}).await;
    rig.session.set(&ZPath::root(), "confidential", Version::Any).await.unwrap();
    rig.expire().await;

    let log = fs::read_to_string(file).unwrap();
    let has_line = |session: &curator_client::Session, parts: &[&str]| {
        let span = format!("zookeeper{{session={}}}", session.id().unwrap());
        let mut lines = log.lines().filter(|line| line.contains(&span));
        lines.any(|line| parts.iter().all(|part| line.contains(part)))
    };
    assert!(has_line(&rig.session, &["TRACE", "operation=\"set\"", &rig.chroot]), "{log}");
    assert!(has_line(&rig.session, &["INFO", "state=Lost"]), "{log}");
    assert!(has_line(&rig.client.session(), &["INFO", "state=Reconnected(NewSession)"]), "{log}");
    assert!(!log.contains("confidential"));
}
