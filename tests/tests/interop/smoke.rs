//! The Java clients work on the test servers, before any client of ours is involved.

use curator_test::{BookKeeper, ZooKeeper, eventually};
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
