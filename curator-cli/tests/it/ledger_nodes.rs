//! Commands for plain znodes leave alone those that ledgers depend on.

use curator_test::BookKeeper;

use crate::support::Ctl;

#[tokio::test]
async fn a_cluster_is_not_deleted_or_copied_whole_or_in_part() {
    let ctl = Ctl::zookeeper().await;
    let connect = ctl.variable("CURATOR_CONNECT");
    ctl.ok(&["cluster", "init", "--ledger-uri", &format!("zk://{connect}/site/ledgers")]).await;
    ctl.ok(&["create", "-p", "/site/ledgers/00/0000/L0001"]).await;
    ctl.ok(&["create", "/site/ledgers/notes"]).await;
    let before = ctl.ok(&["tree", "/site"]).await;
    for path in ["/site", "/site/ledgers", "/site/ledgers/00", "/site/ledgers/available"] {
        ctl.run(&["rm", "-rf", "--yes", path]).await.fails(4, "cluster nuke");
    }
    ctl.run(&["rm", "/site/ledgers/00/0000/L0001"]).await.fails(4, "ledger delete");
    ctl.run(&["rm", "-r", "/0000", "--namespace", "site/ledgers/00"])
        .await
        .fails(4, "cluster nuke");
    let inside = ctl.env("CURATOR_CONNECT", format!("{connect}/site/ledgers/00"));
    inside.run(&["rm", "-r", "/0000"]).await.fails(4, "cluster nuke");
    ctl.run(&["cp", "-r", "/site", "/copy"]).await.fails(4, "share the ledgers");
    let backup = ctl.ok(&["export", "/site"]).await;
    ctl.feed(&["import", "/site", "--overwrite"], backup).await.fails(4, "older metadata");
    assert_eq!(ctl.ok(&["tree", "/site"]).await, before);

    ctl.ok(&["rm", "/site/ledgers/notes"]).await;
    // Pulsar's clusters have no such node.
    ctl.ok(&["rm", "/site/ledgers/LAYOUT", "--despite-ledgers"]).await;
    ctl.run(&["rm", "-r", "/site"]).await.fails(4, "cluster nuke");
    ctl.ok(&["rm", "-r", "/site", "--despite-ledgers"]).await;
}

#[tokio::test]
async fn a_log_is_deleted_only_by_the_command_that_is_named() {
    let uri = BookKeeper::shared().await.uri();
    let hosts = uri.split('/').nth(2).unwrap();
    let top = BookKeeper::shared().await.root().to_owned() + "-logs-that-stay";
    let ctl = Ctl::bookkeeper().await.env("CURATOR_CONNECT", hosts);
    let log = format!("{top}/deep/events");
    ctl.feed(&["log", "append", &log], "kept\n").await.ok();
    for path in [&top, &log, &format!("{log}/_log")] {
        ctl.run(&["rm", "-r", path])
            .await
            .fails(4, &format!("log at {log}; `curatorctl log delete`"));
    }
    assert_eq!(ctl.ok(&["log", "read", &log]).await, "kept\n");
    ctl.ok(&["log", "delete", &log]).await;
    ctl.ok(&["rm", "-rf", &top]).await;
}

#[tokio::test]
async fn a_stream_is_kept_and_nodes_that_only_look_alike_are_not() {
    let ctl = Ctl::zookeeper().await;
    for path in ["/ns/s/<default>/ledgers", "/t/_log/1", "/t/LAYOUT", "/t/00/1", "/t/<default>/a"] {
        ctl.ok(&["create", "-p", path]).await;
    }
    ctl.run(&["rm", "-r", "/ns"]).await.fails(4, "DistributedLog stream");
    ctl.ok(&["rm", "-r", "/t/00"]).await;
    ctl.ok(&["rm", "-r", "/t"]).await;
}
