//! `dlog`.

use curator_test::ZooKeeper;
use rustix::process::Signal;
use serde_json::json;

use crate::ledgers::UNTIDY;
use crate::support::Ctl;

async fn new_uri() -> (Ctl, String) {
    let server = ZooKeeper::shared().await;
    let uri = format!("distributedlog://{}{}", server.connect_string(), server.unique_path());
    (Ctl::bookkeeper().await, uri)
}

#[tokio::test]
async fn lines_come_back_byte_for_byte_from_a_dlsn_or_a_txid() {
    let (ctl, uri) = new_uri().await;
    ctl.run(&["dlog", "list", &uri]).await.fails(3, "no DistributedLog namespace");
    ctl.ok(&["dlog", "init", &uri]).await;
    ctl.run(&["dlog", "read", &uri, "a/b"]).await.fails(3, "a/b");
    let first = ctl.feed(&["dlog", "append", &uri, "a/b"], UNTIDY).await.ok();
    assert_eq!(first.text().lines().count(), 4);
    let second =
        ctl.feed(&["dlog", "append", &uri, "a/b", "--json", "--txid", "50"], "more\n").await;
    assert_eq!(second.ok().json(), [json!({ "dlsn": "2:0:0", "txid": 50 })]);
    let low = ctl.feed(&["dlog", "append", &uri, "a/b", "--txid", "49"], "x\ny\nz\n").await;
    low.fails(4, "below 50");

    let all = ctl.run(&["dlog", "read", &uri, "a/b"]).await.ok();
    assert_eq!(all.stdout, [UNTIDY, b"\nmore\n"].concat());
    assert_eq!(ctl.ok(&["dlog", "read", "--from-txid", "4", &uri, "a/b"]).await, "last\nmore\n");
    let last = ctl.run(&["dlog", "read", "--json", "--from", "2:0:0", &uri, "a/b"]).await.ok();
    assert_eq!(last.json(), [json!({ "dlsn": "2:0:0", "txid": 50, "data": "more" })]);
    ctl.run(&["dlog", "read", "--from", "9:0:0", &uri, "a/b"]).await.fails(3, "past the end");
    assert_eq!(ctl.ok(&["dlog", "list", &uri]).await, "a/b\n");
    let info = ctl.ok(&["dlog", "info", &uri, "a/b"]).await;
    assert!(info.contains("\nfirst: 1:0:0\nend: 2:0:1\nlast_txid: 50\nrecords: 5\n"), "{info}");

    let secret = uri.replace("//", "//me:hunter2@");
    let refusal = ctl.run(&["dlog", "list", &secret]).await.fails(2, "credentials");
    assert!(!refusal.stderr.contains("hunter2"));
}

#[tokio::test]
async fn a_follower_goes_on_when_a_waiting_writer_replaces_a_killed_one() {
    let (ctl, uri) = new_uri().await;
    ctl.ok(&["dlog", "init", &uri]).await;
    let mut follower = ctl.spawn(&["dlog", "read", "--follow", &uri, "s"]);
    follower.says("waiting for it").await;
    let mut first = ctl.spawn(&["dlog", "append", &uri, "s"]);
    first.write("a\n");
    assert_eq!([first.line().await, follower.line().await], ["1:0:0", "a"]);
    ctl.feed(&["dlog", "append", "--timeout", "0s", &uri, "s"], "x\n")
        .await
        .fails(124, "is held by");

    let mut second = ctl.spawn(&["dlog", "append", "--timeout", "2m", &uri, "s"]);
    second.says("waiting for the lock").await;
    second.write("b\n");
    first.signal(Signal::KILL);
    // Deleting the dead writer's node saves the wait for its session to end.
    let (server, path) = (ZooKeeper::shared().await, uri.splitn(4, '/').last().unwrap());
    let zk = curator_recipes::Curator::builder(server.connect_string()).connect().await.unwrap();
    let lock = format!("/{path}/s/<default>/lock");
    let names = zk.children(&lock).await.unwrap().names;
    let holder = names.iter().min_by_key(|name| name.rsplit('_').next()).unwrap();
    zk.delete(format!("{lock}/{holder}")).await.unwrap();
    assert_eq!([second.line().await, follower.line().await], ["2:0:0", "b"]);
    second.finish().await.ok();
}
