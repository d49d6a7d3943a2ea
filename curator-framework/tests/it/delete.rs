//! The options of `delete`.

use std::time::Duration;

use crate::support::*;

on_both_drivers!(
    a_delete_is_refused_unless_it_fits,
    a_recursive_delete_takes_the_tree_and_nothing_else,
    a_recursive_delete_stops_at_what_it_may_not_delete,
    a_guaranteed_delete_outlasts_its_call_and_an_outage,
    a_guaranteed_delete_stops_at_a_final_error,
    a_delete_of_a_unique_name_is_repeated_without_a_slot,
);

async fn a_delete_is_refused_unless_it_fits(site: Site) {
    let zk = site.client().await;
    zk.create("/a/b").with_parents().await.unwrap();
    refused(zk.delete("/a").await, ErrorKind::NotEmpty);
    refused(zk.delete("/a/b").version(1).await, ErrorKind::BadVersion);
    zk.delete("/a/b").version(0).await.unwrap();
    refused(zk.delete("/a/b").await, ErrorKind::NoNode);
    zk.delete("/a/b").quiet().await.unwrap();
}

async fn a_recursive_delete_takes_the_tree_and_nothing_else(site: Site) {
    let zk = site.client().await;
    for path in ["/a/b/c/d", "/a/b/e", "/a/f", "/ab"] {
        zk.create(path).with_parents().await.unwrap();
    }
    zk.create("/a/unreadable").acl(anyone(Permissions::ADMIN)).await.unwrap();
    refused(zk.delete("/a").recursive().version(1).await, ErrorKind::BadVersion);
    assert!(is_there(&zk, "/a/b/c/d").await);
    zk.delete("/a").recursive().version(0).await.unwrap();
    zk.close().await;
    assert_eq!(names(&site.rival().await, "/").await, ["ab"]);
}

#[tokio::test]
async fn a_recursive_delete_succeeds_if_the_server_reaps_the_emptied_container_first() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a/b").with_container_parents().await.unwrap();
    let repeat = site.proxy.on(site.writes_of("/a")).skip(2).hold();
    let reaped = async {
        until_gone(&rival, "/a").await;
        repeat.release();
    };
    tokio::join!(zk.delete("/a").recursive().into_future(), reaped).0.unwrap();
}

async fn a_recursive_delete_stops_at_what_it_may_not_delete(site: Site) {
    let zk = site.client().await;
    let keeps = anyone(Permissions::READ | Permissions::CREATE);
    zk.create("/a").await.unwrap();
    zk.create("/a/b/c").with_parents().parent_acl(keeps).await.unwrap();
    let error = refused(zk.delete("/a").recursive().await, ErrorKind::NoAuth);
    assert_eq!(error.path().unwrap(), "/a/b/c");
}

async fn a_guaranteed_delete_outlasts_its_call_and_an_outage(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    for path in ["/timed-out/child", "/dropped", "/plain"] {
        zk.create(path).with_parents().await.unwrap();
    }
    site.proxy.sever();
    until_disconnected(&zk).await;
    let brief = Duration::from_millis(20);
    unknown(zk.delete("/timed-out").recursive().guaranteed().timeout(brief).await);
    not_sent(zk.delete("/plain").timeout(brief).await, ErrorKind::Timeout);
    let in_drop = zk.clone();
    std::thread::spawn(move || drop(in_drop.delete("/dropped").guaranteed().send()))
        .join()
        .unwrap();
    site.proxy.heal();
    until_gone(&rival, "/timed-out").await;
    until_gone(&rival, "/dropped").await;
    assert!(is_there(&rival, "/plain").await);
}

/// CURATOR-42.
async fn a_guaranteed_delete_stops_at_a_final_error(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    let mut errors = zk.background_errors();
    refused(zk.delete("/a").guaranteed().await, ErrorKind::NoNode);
    drop(zk.delete("/a").guaranteed().send());
    let error = within("the failure is reported", errors.next()).await.unwrap().unwrap();
    assert_eq!((error.kind(), error.path()), (ErrorKind::NoNode, Some(&path("/a"))));

    // This one is applied, and another node takes the path before the client learns of that.
    zk.create("/a").await.unwrap();
    let replace = async { _ = rival.create("/a").data("later").await.unwrap() };
    let lost = site.proxy.on(site.writes_of("/a")).lose_reply();
    match site.with_outage(lost, zk.delete("/a").guaranteed(), replace).await {
        result if site.is_wire => result.unwrap(),
        result => unknown(result),
    }
    zk.close().await;
    assert_eq!(state(&rival, "/a").await.0, "later");
}

async fn a_delete_of_a_unique_name_is_repeated_without_a_slot(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a").await.unwrap();
    let first = site.lose_request(Frame::Delete);
    let second = site.proxy.on(site.requests(Frame::Delete)).hold();
    let overtake = async {
        second.fired().await;
        rival.delete("/a").await.unwrap();
        second.release();
    };
    let delete = site.with_outage(first, zk.delete("/a").unique(), site.expire());
    tokio::join!(delete, overtake).0.unwrap();
    assert!(names(&rival, "/").await.is_empty());
}

#[tokio::test]
async fn a_recursive_delete_of_100_000_nodes_takes_few_requests() {
    // The shared server's heap is small, and a full one would fail every other test.
    let server = ZooKeeper::builder().jvm_flag("-Xmx256m").start().await;
    let proxy = server.proxy();
    let builder = Curator::builder(proxy.connect_string()).connection_timeout(PATIENCE);
    let zk = builder.operation_timeout(10 * PATIENCE).connect().await.unwrap();
    zk.ensure_path("/tree/wide").await.unwrap();
    for batch in 0..100 {
        let parent = if batch < 90 { "/tree/wide".to_owned() } else { format!("/tree/{batch}") };
        zk.ensure_path(&parent).await.unwrap();
        let nodes = (0..1000).map(|node| format!("{parent}/node-{batch}-{node}"));
        nodes.fold(zk.transaction(), |all, path| all.create(path, "")).commit().await.unwrap();
    }
    assert_eq!(zk.session().count_descendants(&path("/tree")).await.unwrap(), 100_011);
    proxy.clear_frames();
    zk.delete("/tree").recursive().await.unwrap();
    assert!(
        proxy.count(Match::requests().when(|frame| frame.op != Frame::Ping)) < 100_000 / 32 + 200
    );
    assert!(!is_there(&zk, "/tree").await);
}
