//! The Java clients work on the test servers, before any client of ours is involved.

use curator_test::{BookKeeper, PATIENCE, Process, ScratchDir, ZooKeeper, eventually, java};
use tests::JavaPeer;

#[tokio::test]
async fn java_curator_works_on_the_test_server() {
    let zk = ZooKeeper::shared().await;
    let (path, mut probe) = (zk.unique_path(), zk.probe().await);
    let mut java = JavaPeer::start("CuratorSmoke", &[&zk.connect_string()]).await;

    let awkward = "tab\t, lines\r\n, %0A and ünïcödé";
    java.call(&["create", &path, awkward]).await;
    assert_eq!(probe.data(&path).await.unwrap().unwrap(), awkward.as_bytes());
    assert_eq!(java.call(&["get", &path]).await, awkward);

    let lock = format!("{path}/lock");
    let rival = format!("{lock}/rival-lock--000000001");
    probe.create_parents(&rival).await.unwrap();
    probe.create_ephemeral(&rival, b"").await.unwrap();
    java.send(&["lock", &lock]);
    eventually("Java waits", async || !zk.watches_under(&rival).await.is_empty()).await;
    probe.delete(&rival).await.unwrap();
    java.answer().await;
    java.call(&["unlock"]).await;
    probe.delete(&lock).await.unwrap();

    java.call(&["lock", &lock]).await;
    java.call(&["unlock"]).await;
    java.call(&["create-ttl", &format!("{path}/brief")]).await;
    eventually("container and TTL node go", async || {
        probe.children(&path).await.unwrap().is_empty()
    })
    .await;

    java.call(&["forbid", &path]).await;
    assert!(java.try_call(&["set", &path, ""]).await.unwrap_err().contains("NoAuth"));
    java.call(&["auth", ZooKeeper::SUPER_USER]).await;
    java.call(&["set", &path, ""]).await;
}

#[tokio::test]
async fn java_reconfigures_a_stock_ensemble_over_tls() {
    let dir = ScratchDir::new().unwrap();
    let [key, certificate] = ["key.p12", "certificate.pem"].map(|name| dir.path().join(name));
    for step in [
        "-genkeypair -keyalg EC -dname CN=localhost -ext SAN=IP:127.0.0.1,DNS:localhost",
        "-exportcert -rfc -file certificate.pem",
    ] {
        let mut keytool = java::tool("keytool");
        keytool.current_dir(dir.path()).args(step.split(' '));
        keytool.args(["-keystore", "key.p12", "-storepass", "changeit"]);
        assert!(Process::run(keytool, PATIENCE).await.unwrap().status.success());
    }

    let mut builder =
        ZooKeeper::builder().servers(3).stock_timing().secure_port().data_in(dir.path());
    let mut flags = vec![
        "-Dzookeeper.client.secure=true".to_owned(),
        "-Dzookeeper.clientCnxnSocket=org.apache.zookeeper.ClientCnxnSocketNetty".to_owned(),
    ];
    for (name, value) in [
        ("ssl.keyStore.location", key.to_str().unwrap()),
        ("ssl.keyStore.password", "changeit"),
        ("ssl.trustStore.location", certificate.to_str().unwrap()),
    ] {
        builder = builder.property(name, value);
        flags.push(format!("-Dzookeeper.{name}={value}"));
    }
    let zk = builder.start().await;
    let leader = zk.leader().await;
    let settings = leader.command("conf").await.unwrap();
    for line in
        ["tickTime=2000", "syncLimit=5", "minSessionTimeout=4000", "maxSessionTimeout=40000"]
    {
        assert!(settings.lines().any(|setting| setting == line), "{settings}");
    }
    assert!(leader.dir().starts_with(dir.path()));

    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let address = leader.secure_address().to_string();
    let mut java = JavaPeer::start_with_flags("CuratorSmoke", &[&address], &flags).await;
    java.call(&["auth", ZooKeeper::SUPER_USER]).await;
    let leaving = (zk.follower().await.index() + 1).to_string();
    let members = java.call(&["remove-server", &leaving]).await;
    assert_eq!(members.matches("server.").count(), 2, "{members}");
}

#[tokio::test]
async fn the_java_client_writes_and_reads_a_ledger_on_the_test_bookies() {
    let mut java = JavaPeer::start("BookKeeperSmoke", &[&BookKeeper::shared().await.uri()]).await;
    let ledger = java.call(&["write", "a", "b", "c"]).await;
    // Entries alone would confirm no more than entry 1.
    eventually("the explicit LAC arrives", async || java.call(&["explicit-lac"]).await == "2")
        .await;
    java.call(&["close"]).await;
    assert_eq!(java.call(&["read", &ledger]).await, "a,b,c");
    assert_eq!(java.call(&["batch-read", &ledger]).await, "a,b,c");
}

#[tokio::test]
#[should_panic(expected = "Could not find or load main class Missing")]
async fn a_peer_that_dies_shows_its_log() {
    JavaPeer::start("Missing", &[]).await;
}
