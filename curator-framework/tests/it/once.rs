//! Exactly-once writes whose request or reply is lost.

use std::time::Duration;

use futures::future::join_all;

use crate::support::*;

const LOSSES: [fn(&Site, Frame) -> Rule; 2] = [Site::lose_request, Site::lose_reply];

/// A client that has a slot, so that its next transaction on the wire is the write under test.
async fn ready(site: &Site) -> Curator {
    let zk = site.client().await;
    zk.create("/q").once().await.unwrap();
    zk
}

#[tokio::test]
async fn each_builder_applies_its_write_once_and_has_its_result() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    use CreateMode::{Container, Ephemeral, EphemeralSequential, Persistent, PersistentSequential};
    for lose in LOSSES {
        for mode in [Persistent, PersistentSequential, Ephemeral, EphemeralSequential, Container] {
            let lost = lose(&site, Frame::Multi);
            let created = zk.create("/q/n-").data("0").mode(mode).once().await.unwrap();
            let node = &created.path;
            assert_eq!(Some(created.stat), zk.exists(node).await.unwrap());
            assert_eq!(names(&zk, "/q").await, [node.name()]);

            let lost_set = lose(&site, Frame::Multi);
            let stat = zk.set(node, "1").once().await.unwrap();
            assert_eq!((stat.version, Some(stat)), (1, zk.exists(node).await.unwrap()));

            let lost_delete = lose(&site, Frame::Multi);
            zk.delete(node).once().await.unwrap();
            assert!(names(&zk, "/q").await.is_empty());
            assert!([lost, lost_set, lost_delete].iter().all(Rule::has_fired));
        }
    }
}

/// CURATOR-584.
#[tokio::test]
async fn the_forms_that_forgive_are_exactly_once_too() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    for lose in LOSSES {
        let mut lost = vec![lose(&site, Frame::Multi)];
        assert_eq!(zk.create("/a").data("0").idempotent().await.unwrap().stat.version, 0);
        lost.push(lose(&site, Frame::Multi));
        assert_eq!(zk.set("/a", "1").idempotent().await.unwrap().version, 1);
        lost.push(lose(&site, Frame::Multi));
        assert_eq!(zk.create("/a").data("2").or_set().await.unwrap().stat.version, 2);
        lost.push(lose(&site, Frame::Multi));
        let create = zk.create("/a/n-").mode(CreateMode::PersistentSequential).protected();
        let created = create.await.unwrap();
        assert_eq!(names(&zk, "/a").await, [created.path.name()]);
        lost.push(lose(&site, Frame::Multi));
        zk.delete("/a").recursive().await.unwrap();
        assert!(!is_there(&zk, "/a").await && lost.iter().all(Rule::has_fired));
    }
}

#[tokio::test]
async fn another_writer_hides_nothing() {
    let site = Site::new().await;
    let (zk, rival) = (ready(&site).await, site.rival().await);
    let theirs = async || _ = rival.set("/q", "theirs").await.unwrap();

    let set = zk.set("/q", "theirs").version(0).once();
    refused(
        site.with_outage(site.lose_request(Frame::Multi), set, theirs()).await,
        ErrorKind::BadVersion,
    );

    // The stat of a write that has been overwritten must not let the caller overwrite in turn.
    let set = zk.set("/q", "ours").once();
    let stat = site.with_outage(site.lose_reply(Frame::Multi), set, theirs()).await.unwrap();
    assert_eq!(state(&zk, "/q").await, ("theirs".into(), 3));
    refused(zk.set("/q", "").version(stat.version).await, ErrorKind::BadVersion);

    // CURATOR-42.
    let replace = async { _ = rival.create("/q").data("later").await.unwrap() };
    site.with_outage(site.lose_reply(Frame::Multi), zk.delete("/q").quiet(), replace)
        .await
        .unwrap();
    assert_eq!(state(&zk, "/q").await.0, "later");
}

#[tokio::test]
async fn a_void_whose_reply_is_lost_is_not_taken_for_the_write() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    let (write, void) = (site.lose_request(Frame::Multi), site.lose_reply(Frame::Multi));
    assert_eq!(zk.set("/q", "").once().await.unwrap().version, 1);
    assert!(write.has_fired() && void.has_fired());
    assert_eq!(state(&zk, "/q").await.1, 1);
}

#[tokio::test]
async fn a_write_is_settled_in_the_next_session_and_repeated_there_unless_it_is_pinned() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    let set = zk.pinned().set("/q", "").once();
    let result = site.with_outage(site.lose_request(Frame::Multi), set, site.expire()).await;
    not_sent(result, ErrorKind::SessionLost);
    for (lose, version) in LOSSES.into_iter().zip(1..) {
        zk.sync("/").await.unwrap();
        let set = zk.set("/q", "").once();
        site.with_outage(lose(&site, Frame::Multi), set, site.expire()).await.unwrap();
        assert_eq!(state(&zk, "/q").await.1, version);
    }
    let create = zk.create("/e").mode(CreateMode::Ephemeral).once();
    let created = site.with_outage(site.lose_reply(Frame::Multi), create, site.expire()).await;
    assert_eq!(zk.exists("/e").await.unwrap(), Some(created.unwrap().stat));
}

#[tokio::test]
async fn a_slot_that_was_swept_settles_nothing_and_is_replaced() {
    let site = Site::new().await;
    let (zk, rival) = (ready(&site).await, site.rival().await);
    let sweep = async || rival.delete("/_receipts").recursive().await.unwrap();
    sweep().await;
    assert_eq!(zk.set("/q", "").once().await.unwrap().version, 1);
    unknown(
        site.with_outage(site.lose_reply(Frame::Multi), zk.set("/q", "").once(), sweep()).await,
    );
    assert_eq!(zk.set("/q", "").once().await.unwrap().version, 3);
}

#[tokio::test]
async fn a_lost_slot_is_not_the_callers_write() {
    let site = Site::new().await;
    let zk = site.client().await;
    let _lost = site.lose_reply(Frame::Multi);
    let set = zk.set("/", "").once().retry_policy(retry::NTimes::never());
    not_sent(set.await, ErrorKind::ConnectionLoss);
    site.proxy.sever();
    until_disconnected(&zk).await;
    not_sent(zk.set("/", "").once().timeout(Duration::from_millis(50)).await, ErrorKind::Timeout);
    site.proxy.accept();
    assert_eq!(zk.set("/", "").once().await.unwrap().version, 1);
}

#[tokio::test]
async fn a_write_costs_one_request_and_a_lost_one_three_more() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    let receipts = Receipts::near(&path("/q")).unwrap();
    let put = || {
        receipts.commit(zk.transaction().create_as("/q/n-", "", CreateMode::PersistentSequential))
    };
    let requests = || site.proxy.count(Match::requests().path_contains(&site.namespace));
    site.proxy.clear_frames();
    for _ in 0..100 {
        put().await.unwrap();
    }
    assert_eq!(requests(), 100);

    join_all((0..100).map(|_| put())).await.into_iter().for_each(Result::unwrap);
    site.proxy.clear_frames();
    let lost = site.proxy.on(site.requests(Frame::Multi)).skip(50).lose_reply();
    join_all((0..100).map(|_| put())).await.into_iter().for_each(Result::unwrap);
    assert!(lost.has_fired() && requests() <= 400, "{}", requests());
    assert_eq!(names(&zk, "/q").await.len(), 300);
}

#[tokio::test]
async fn writes_that_wait_for_slots_keep_their_order_however_they_are_awaited() {
    let site = Site::new().await;
    let zk = site.client().await;
    for round in 0..2 {
        let count = 20 << round;
        let sets: Vec<_> = (0..count).map(|_| zk.set("/", "").once().send()).collect();
        for (index, set) in (0..count).zip(sets).collect::<Vec<_>>().into_iter().rev() {
            assert_eq!(set.await.unwrap().version, 20 * round + index + 1);
        }
    }
}

#[tokio::test]
async fn a_guarded_commit_settles_a_lost_reply() {
    let site = Site::new().await;
    let zk = ready(&site).await.pinned();
    let lock = zk.create("/q/lock").mode(CreateMode::Ephemeral).await.unwrap().path;
    for (lose, name) in LOSSES.into_iter().zip(["/a", "/b"]) {
        let lost = lose(&site, Frame::Multi);
        let write = zk.transaction().guarded_by(lock.clone(), || true).create(name, "").commit();
        assert_eq!(write.await.unwrap(), [OpResult::Created(path(name))]);
        assert!(lost.has_fired());
    }
}

#[tokio::test]
async fn a_guard_that_may_create_nothing_settles_on_its_own_node() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await.pinned(), site.rival().await);
    zk.create("/data").await.unwrap();
    let create = zk.create("/lock/mine").data("me").mode(CreateMode::Ephemeral).with_parents();
    let lock = create.await.unwrap().path;
    rival.set_acl("/", anyone(Permissions::READ)).await.unwrap();
    let write = || {
        let guarded = zk.transaction().guarded_by(lock.clone(), || true);
        guarded.spare_slot(lock.clone(), "me".into()).set("/data", "").commit()
    };
    join_all((0..5).map(|_| write())).await.into_iter().for_each(|it| _ = it.unwrap());
    write().await.unwrap();
    for lose in LOSSES {
        let lost = lose(&site, Frame::Multi);
        write().await.unwrap();
        assert!(lost.has_fired());
    }
    assert_eq!(state(&zk, "/data").await.1, 8);
    assert_eq!((state(&zk, &lock).await.0, names(&zk, "/lock").await.len()), ("me".into(), 1));

    // What somebody else writes to the node is neither overwritten nor taken for our write.
    let revoke = async { _ = rival.set(&lock, "go").await.unwrap() };
    unknown(
        site.with_outage(site.lose_request(Frame::Multi), async { write().await }, revoke).await,
    );
    write().await.unwrap();
    assert_eq!((state(&zk, &lock).await.0, state(&zk, "/data").await.1), ("go".into(), 9));
}

/// Two commits of one guard share its node. The rival sends what the second of them would.
#[tokio::test]
async fn a_step_of_another_commit_on_the_same_guard_is_not_taken_for_ours() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await.pinned(), site.rival().await);
    zk.create("/data").await.unwrap();
    let lock = zk.create("/lock").data("me").mode(CreateMode::Ephemeral).await.unwrap().path;
    rival.set_acl("/", anyone(Permissions::READ)).await.unwrap();
    let guarded = zk.transaction().guarded_by(lock.clone(), || true);
    let write = guarded.spare_slot(lock.clone(), "me".into()).set("/data", "");

    let [first, second] = [(); 2].map(|()| site.proxy.on(site.writes_of("/data")).hold());
    let other_commit = async {
        first.fired().await;
        rival.transaction().set(&lock, "me").set(&lock, "me").commit().await.unwrap();
        let voided = state(&rival, &lock).await.1;
        site.proxy.cut();
        second.fired().await;
        refused(rival.set(&lock, "me").version(voided).await, ErrorKind::BadVersion);
        site.proxy.cut();
    };
    tokio::join!(write.commit(), other_commit).0.unwrap();
    assert_eq!(state(&zk, "/data").await.1, 1);
}

/// Otherwise a late copy of the abandoned write could overwrite the later one.
#[tokio::test]
async fn a_write_is_not_sent_until_an_abandoned_one_can_no_longer_land() {
    let site = Site::new().await;
    let zk = ready(&site).await;
    let set = |data| zk.set("/q", data).once();
    tokio::try_join!(set("one slot"), set("another")).unwrap();
    let held = site.proxy.on(site.requests(Frame::Multi)).hold();
    let abandoned = set("old").send();
    held.fired().await;
    drop(abandoned);
    not_sent(set("new").timeout(Duration::from_millis(100)).await, ErrorKind::Timeout);
    held.release();
    set("new").await.unwrap();
    assert_eq!(state(&zk, "/q").await, ("new".into(), 4));
}
