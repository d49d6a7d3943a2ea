//! What each write makes of a lost request or a lost reply.

use std::time::Duration;

use crate::support::*;

on_both_drivers!(
    reads_are_repeated,
    a_plain_write_that_was_applied_is_unknown_and_not_repeated,
    a_plain_write_that_never_arrived_is_repeated_only_in_its_session,
    idempotent_writes_are_applied_once,
    another_writers_change_is_still_a_conflict,
    a_versioned_set_is_not_repeated_on_a_later_node,
    or_set_does_not_take_an_older_node_for_its_own,
    a_protected_create_finds_its_node,
    the_orphan_of_a_protected_create_is_deleted,
    parents_that_may_have_been_made_are_not_called_unsent,
    a_pinned_view_never_goes_on_in_the_next_session,
);

async fn reads_are_repeated(site: Site) {
    let zk = site.client().await;
    let lost = site.lose_reply(Frame::GetData);
    zk.get("/").await.unwrap();
    assert!(lost.has_fired());
    let _lost = site.lose_reply(Frame::GetData);
    let error = zk.get("/").retry_policy(retry::NTimes::never()).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::ConnectionLoss, false));
}

/// Each kind of write that has no way to recognise its own work.
fn plain_writes(zk: &Curator) -> [(Frame, futures::future::BoxFuture<'static, Result<()>>); 4] {
    use futures::{FutureExt, TryFutureExt};
    let create = zk.create("/q/n-").mode(CreateMode::PersistentSequential).into_future();
    let acl = zk.set_acl("/q", anyone(Permissions::READ)).version(0).into_future();
    [
        (Frame::Create, create.map_ok(drop).boxed()),
        (Frame::SetData, zk.set("/q", "").into_future().map_ok(drop).boxed()),
        (Frame::Delete, zk.delete("/q/old").into_future().boxed()),
        (Frame::SetAcl, acl.map_ok(drop).boxed()),
    ]
}

async fn assert_each_applied_once(zk: &Curator) {
    let Children { names, stat } = zk.children("/q").await.unwrap();
    assert_eq!((names, stat.version, stat.aversion), (vec!["n-0000000001".to_owned()], 1, 1));
}

async fn a_plain_write_that_was_applied_is_unknown_and_not_repeated(site: Site) {
    let zk = site.client().await;
    zk.create("/q/old").with_parents().await.unwrap();
    for (frame, write) in plain_writes(&zk) {
        let _lost = site.lose_reply(frame);
        unknown(write.await);
    }
    assert_each_applied_once(&zk).await;
}

async fn a_plain_write_that_never_arrived_is_repeated_only_in_its_session(site: Site) {
    let zk = site.client().await;
    zk.create("/q/old").with_parents().await.unwrap();
    for (frame, write) in plain_writes(&zk).into_iter().take(3) {
        unknown(site.with_outage(site.lose_request(frame), write, site.expire()).await);
    }
    assert_eq!((names(&zk, "/q").await, state(&zk, "/q").await.1), (vec!["old".to_owned()], 0));
    if !site.is_wire {
        return;
    }
    for (frame, write) in plain_writes(&zk) {
        let lost = site.lose_request(frame);
        write.await.unwrap();
        assert!(lost.has_fired());
    }
    assert_each_applied_once(&zk).await;
    let _lost = site.lose_request(Frame::Create);
    not_sent(zk.create("/a").retry_policy(retry::NTimes::never()).await, ErrorKind::ConnectionLoss);
    let _lost = site.lose_reply(Frame::Delete);
    refused(zk.delete("/a").await, ErrorKind::NoNode);
    let _lost = site.lose_reply(Frame::SetData);
    refused(zk.set("/a", "").await, ErrorKind::NoNode);
}

/// CURATOR-584.
async fn idempotent_writes_are_applied_once(site: Site) {
    let zk = site.client().await;
    for lose in [Site::lose_reply, Site::lose_request] {
        let lost = [Frame::Create, Frame::SetData, Frame::Delete].map(|frame| lose(&site, frame));
        assert_eq!(zk.create("/a").data("0").idempotent().await.unwrap().stat.version, 0);
        assert_eq!(zk.set("/a", "1").version(0).idempotent().await.unwrap().version, 1);
        let again = lose(&site, Frame::SetData);
        assert_eq!(zk.set("/a", "2").idempotent().await.unwrap().version, 2);
        assert_eq!(state(&zk, "/a").await, ("2".into(), 2));
        zk.delete("/a").version(2).quiet().await.unwrap();
        assert!(!is_there(&zk, "/a").await);
        assert!(lost.iter().all(Rule::has_fired) && again.has_fired());
    }
}

/// CURATOR-584.
async fn another_writers_change_is_still_a_conflict(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    let create = zk.create("/a").data("ours").idempotent();
    let theirs = async { _ = rival.create("/a").data("theirs").await.unwrap() };
    let error =
        site.with_outage(site.lose_request(Frame::Create), create, theirs).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NodeExists);

    let theirs = async || _ = rival.set("/a", "theirs").await.unwrap();
    let set = zk.set("/a", "ours").version(0).idempotent();
    let error =
        site.with_outage(site.lose_request(Frame::SetData), set, theirs()).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::BadVersion, !site.is_wire));

    let delete = zk.delete("/a").version(1).quiet();
    let error =
        site.with_outage(site.lose_request(Frame::Delete), delete, theirs()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadVersion);

    // Ours was applied here, so the conflict must not read as a refusal.
    let set = zk.set("/a", "ours").version(2).idempotent();
    unknown(site.with_outage(site.lose_reply(Frame::SetData), set, theirs()).await);
    assert_eq!(state(&zk, "/a").await, ("theirs".into(), 4));
}

async fn a_versioned_set_is_not_repeated_on_a_later_node(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a").await.unwrap();
    let replace = async {
        _ = rival.transaction().delete("/a").create("/a", "later").commit().await.unwrap()
    };
    let set = zk.set("/a", "ours").version(0).idempotent();
    unknown(site.with_outage(site.lose_reply(Frame::SetData), set, replace).await);
    assert_eq!(state(&zk, "/a").await, ("later".into(), 0));
}

async fn or_set_does_not_take_an_older_node_for_its_own(site: Site) {
    let zk = site.client().await;
    zk.create("/a").data("same").await.unwrap();
    let _lost = site.lose_reply(Frame::Create);
    let error = zk.create("/a").data("same").or_set_version(5).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadVersion);
}

async fn a_protected_create_finds_its_node(site: Site) {
    let zk = site.client().await;
    use CreateMode::{Ephemeral, EphemeralSequential, Persistent, PersistentSequential};
    for mode in [Persistent, PersistentSequential, Ephemeral, EphemeralSequential] {
        let lost = site.lose_reply(Frame::Create);
        let created = zk.create("/n-").mode(mode).protected().await.unwrap();
        assert!(lost.has_fired());
        let owner = mode.is_ephemeral().then(|| site.session().id);
        assert_eq!(created.stat.ephemeral_owner, owner);
        eventually("it is alone", async || names(&zk, "/").await == [created.path.name()]).await;
        zk.delete(created.path).await.unwrap();
    }
}

/// CURATOR-45, CURATOR-79, CURATOR-264.
async fn the_orphan_of_a_protected_create_is_deleted(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    let bare = zk.with_namespace("").unwrap();
    for (view, path) in [(&zk, "/n-".to_owned()), (&bare, format!("{}/n-", site.namespace))] {
        for gives_up in [true, false] {
            zk.sync("/").await.unwrap();
            site.proxy.refuse();
            let lost = site.lose_reply(Frame::Create);
            let create = view.create(&path).mode(CreateMode::PersistentSequential).protected();
            if gives_up {
                // The request leaves whatever the load: the deadline is noticed only when awaited.
                let create = create.timeout(Duration::from_secs(1)).send();
                lost.fired().await;
                unknown(create.await);
            } else {
                let _cancelled = create.send();
                lost.fired().await;
            }
            assert_eq!(names(&rival, "/").await.len(), 1);
            site.proxy.accept();
            eventually("the orphan is deleted", async || names(&rival, "/").await.is_empty()).await;
        }
    }
}

async fn parents_that_may_have_been_made_are_not_called_unsent(site: Site) {
    let zk = site.client().await;
    let ensure = zk.pinned().ensure_path("/a");
    unknown(site.with_outage(site.lose_reply(Frame::Create), ensure, site.expire()).await);
    assert!(is_there(&site.rival().await, "/a").await);
}

async fn a_pinned_view_never_goes_on_in_the_next_session(site: Site) {
    let zk = site.client().await;
    let pinned = zk.pinned();
    let create = pinned.create("/a").mode(CreateMode::Ephemeral);
    let error = site
        .with_outage(site.lose_request(Frame::Create), create, site.expire())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SessionLost);
    not_sent(pinned.with_namespace("other").unwrap().get("/").await, ErrorKind::SessionLost);
    assert!(!is_there(&pinned.unpinned(), "/a").await);
}

/// CURATOR-498. The server's word that the session has expired is forged, so it lives on there.
#[tokio::test]
async fn a_node_of_the_previous_session_is_not_adopted() {
    let site = Site::new().await;
    let zk = site.client().await;
    for mode in [CreateMode::EphemeralSequential, CreateMode::Ephemeral] {
        let first = zk.session().id().unwrap();
        let _lost = site.lose_reply(Frame::Create);
        let expired =
            site.proxy.on(Match::reply(Frame::Connect)).rewrite(|reply| reply[4..16].fill(0));
        let created = zk.create("/n-").mode(mode).protected().await.unwrap();
        assert!(expired.has_fired());
        assert_eq!(site.server.server(0).knows(first.0).await, Some(true));
        assert_ne!(zk.session().id(), Some(first));
        assert_eq!(created.stat.ephemeral_owner, zk.session().id());
        eventually("it is alone", async || names(&zk, "/").await == [created.path.name()]).await;
        zk.delete(created.path).await.unwrap();
    }
}

/// With local sessions, a server calls another's session expired while that one still serves it.
#[tokio::test]
async fn a_write_that_arrives_after_its_session_expired_is_not_applied_twice() {
    let ensemble =
        ZooKeeper::builder().servers(2).property("localSessionsEnabled", true).start().await;
    let (own, other) = (ensemble.follower().await.proxy(), ensemble.leader().await.address());
    // The client loses the outer link, while its request waits on the inner one.
    let outer = Proxy::start(own.address(), curator_test::Framing::ZooKeeper);
    let zk = Curator::builder(outer.connect_string())
        .connection_timeout(PATIENCE)
        .connect()
        .await
        .unwrap();
    for node in ["/plain", "/once", "/_receipts"] {
        zk.create(node).await.unwrap();
    }
    let first = zk.session();
    let late = own.on(Match::request(Frame::SetData)).hold();
    let plain = zk.set("/plain", "").send();
    let sent = outer.on(Match::request(Frame::Multi)).observe();
    let once = zk.transaction().set("/once", "").commit_once();
    tokio::join!(late.fired(), sent.fired());
    outer.retarget(other);
    outer.cut();
    assert_eq!(first.ended().await, SessionEnd::Expired);
    unknown(plain.await);
    once.await.unwrap();

    late.release();
    eventually("the late write arrives", async || state(&zk, "/plain").await.1 == 1).await;
    zk.sync("/").await.unwrap();
    assert_eq!(state(&zk, "/once").await.1, 1);
}
