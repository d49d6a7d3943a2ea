//! Where the slots of exactly-once writes live, and that they go again.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn closing_deletes_the_slots_and_their_folder() {
    let site = Site::new().await;
    let zk = site.client().await;
    for _ in 0..3 {
        zk.set("/", "").once().await.unwrap();
    }
    assert_eq!(names(&zk, "/_receipts").await.len(), 1);
    zk.close().await;
    assert!(names(&site.rival().await, "/").await.is_empty());
}

/// Runs a program that writes once and ends with its runtime, without closing its client.
fn short_program(site: &Site, timeout: Duration) {
    let builder = site.builder().session_timeout(timeout).operation_timeout(timeout);
    let program = async { builder.connect().await?.set("/", "").once().await };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::scope(|scope| scope.spawn(|| runtime().block_on(program)).join())
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn the_next_client_sweeps_the_slots_of_dead_ones_however_briefly_it_runs() {
    let site = Site::new().await;
    let zk = site.client().await;
    short_program(&site, Duration::from_secs(600));
    let young = names(&zk, "/_receipts").await;
    zk.create("/_receipts/unrelated").await.unwrap();
    (0..3).for_each(|_| short_program(&site, Duration::from_secs(2)));
    let (old, last) = (names(&zk, "/_receipts").await, state(&zk, "/").await);
    assert!(old.len() > 2 && last.1 == 4);
    let written = zk.get("/").await.unwrap().stat.mtime;
    let is_over = async || zk.set("/_receipts/unrelated", "").await.unwrap().mtime > written + 5000;
    eventually("their time is over", is_over).await;

    short_program(&site, Duration::from_secs(2));
    let mut left = names(&zk, "/_receipts").await;
    left.retain(|name| old.contains(name));
    assert_eq!(left, [&young[0], "unrelated"]);
}

#[tokio::test]
async fn a_burst_of_first_writes_lists_the_slots_once() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/_receipts").await.unwrap();
    let sets = (0..100).map(|_| zk.set("/", "").once().send());
    futures::future::try_join_all(sets).await.unwrap();
    assert_eq!(site.proxy.count(site.requests(Frame::GetChildren)), 1);
}

#[tokio::test]
async fn a_slot_whose_time_is_too_short_for_the_call_is_renewed_first() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.set("/", "").once().await.unwrap();
    let slot = format!("/_receipts/{}", names(&zk, "/_receipts").await[0]);
    let lost = site.proxy.on(site.requests(Frame::Multi)).skip(1).hold();
    let set = zk.set("/", "").once().timeout(Duration::from_secs(7200)).send();
    lost.fired().await;
    let seconds: u32 = state(&site.rival().await, &slot).await.0.parse().unwrap();
    assert!((7200..7300).contains(&seconds), "{seconds}");
    lost.release();
    assert_eq!(set.await.unwrap().version, 2);
}

async fn tenant(site: &Site, name: &str) -> Curator {
    let builder = site.builder().auth(Auth::digest(name, "secret"));
    site.connect(builder.acl_provider(Acl::creator_only())).await
}

async fn assert_settles(site: &Site, zk: &Curator, node: &str) {
    let before = zk.set(node, "").once().await.unwrap().version;
    let lost = site.lose_reply(Frame::Multi);
    assert_eq!(zk.set(node, "").once().await.unwrap().version, before + 1);
    assert!(lost.has_fired());
}

#[tokio::test]
async fn one_tenants_folder_locks_no_other_out() {
    let site = Site::new().await;
    for name in ["a", "b", "c"] {
        let (zk, node) = (tenant(&site, name).await, format!("/{name}"));
        zk.create(&node).await.unwrap();
        let doomed = zk.transaction().set_if(&node, "", 9).commit_once();
        refused(doomed.await, ErrorKind::BadVersion);
        assert_settles(&site, &zk, &node).await;
        std::mem::forget(zk);
    }
    let expected = ["_receipts", "_receipts-2", "_receipts-3", "a", "b", "c"];
    assert_eq!(names(&site.rival().await, "/").await, expected);
}

#[tokio::test]
async fn under_a_closed_root_the_slot_goes_further_down_or_the_write_goes_without() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    for node in ["/top", "/apps/billing/config"] {
        zk.create(node).with_parents().await.unwrap();
    }
    for node in ["/", "/apps"] {
        rival.set_acl(node, anyone(Permissions::READ)).await.unwrap();
    }
    assert_settles(&site, &zk, "/apps/billing/config").await;
    assert_eq!(names(&zk, "/apps/billing").await, ["_receipts", "config"]);

    zk.set("/top", "").once().await.unwrap();
    let _lost = site.lose_request(Frame::SetData);
    unknown(zk.set("/top", "").once().await);
    let named = zk.transaction().set("/top", "").receipts_in("/mine").commit_once().await;
    assert_eq!(refused(named, ErrorKind::NoAuth).path().unwrap(), "/mine");
    assert_eq!(state(&zk, "/top").await.1, 1);
}

#[tokio::test]
async fn slots_are_closed_to_those_who_may_create_nothing_beside_them() {
    let all_to = |name| Acl::new(Permissions::ALL, Identity::digest(name, "secret"));
    let limited = Acl::new(Permissions::ALL - Permissions::ADMIN, all_to("app").identity);
    let readers = Acl::new(Permissions::READ, Identity::ANYONE);
    for (root, folder) in [
        (vec![all_to("app"), readers.clone()], "/_receipts"),
        (vec![all_to("admin"), readers], "/app/_receipts"),
    ] {
        let site = Site::new().await;
        let zk = site.connect(site.builder().auth(Auth::digest("app", "secret"))).await;
        let nobody = site.client().await;
        nobody.create("/app/config").with_parents().await.unwrap();
        nobody.set_acl("/app", vec![all_to("admin"), limited.clone()]).await.unwrap();
        nobody.set_acl("/", root).await.unwrap();
        assert_settles(&site, &zk, "/app/config").await;
        let slot = format!("{folder}/{}", names(&zk, folder).await[0]);
        for node in [folder, &slot] {
            refused(nobody.set(node, "").await, ErrorKind::NoAuth);
            refused(nobody.get(node).await, ErrorKind::NoAuth);
        }
    }
}

#[tokio::test]
async fn the_slots_in_a_folder_that_takes_no_more_are_still_used() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/value").once().await.unwrap();
    for node in ["/", "/_receipts"] {
        rival.set_acl(node, anyone(Permissions::READ)).await.unwrap();
    }
    let set = || zk.set("/value", "").once();
    tokio::try_join!(set(), set()).unwrap();
    assert_settles(&site, &zk, "/value").await;
}

#[tokio::test]
async fn a_tree_that_holds_the_slots_can_be_deleted() {
    let site = Site::new().await;
    let zk = site.client().await;
    for tree in ["/_receipts", "/"] {
        zk.create("/a/b").with_parents().idempotent().await.unwrap();
        zk.delete(tree).recursive().await.unwrap();
        assert!(!is_there(&zk, tree).await);
    }
}

#[tokio::test]
async fn a_full_quota_stops_no_set_and_no_delete() {
    let server = ZooKeeper::builder().property("enforceQuota", true).start().await;
    let connect = async || {
        let builder = Curator::builder(server.connect_string()).connection_timeout(PATIENCE);
        builder.namespace("app").connect().await.unwrap()
    };
    let (early, late) = (connect().await, connect().await);
    early.create("/value").data("0").await.unwrap();
    let whole = early.with_namespace("").unwrap();
    let limits = "count=-1,bytes=-1=;countHardLimit=6;byteHardLimit=-1";
    let quota = "/zookeeper/quota/app/zookeeper";
    whole.create(format!("{quota}_limits")).data(limits).with_parents().await.unwrap();
    whole.create(format!("{quota}_stats")).data("count=0,bytes=0").await.unwrap();
    let fill = || early.create("/item-").mode(CreateMode::PersistentSequential).once();
    let mut items = vec![fill().await.unwrap().path];
    let error = loop {
        match fill().await {
            Ok(item) => items.push(item.path),
            // Hard quotas came with ZooKeeper 3.7.
            Err(error) => break error,
        }
        if items.len() > 10 {
            return assert!(curator_test::java::zookeeper_version().starts_with("3.6"));
        }
    };
    assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
    for zk in [&early, &late] {
        zk.set("/value", "1").once().await.unwrap();
    }
    late.delete(&items[0]).once().await.unwrap();
    fill().await.unwrap();
}
