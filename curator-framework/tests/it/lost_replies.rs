//! What each write makes of a lost request or a lost reply.

use std::time::Duration;

use crate::support::*;

on_both_drivers!(
    reads_are_repeated,
    a_plain_write_is_never_repeated,
    a_write_that_names_a_version_is_repeated,
    a_versioned_set_is_not_repeated_on_a_later_node,
    a_change_of_acl_is_applied_once,
    a_protected_ephemeral_create_finds_its_node,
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

async fn a_plain_write_is_never_repeated(site: Site) {
    let zk = site.client().await;
    zk.create("/q/old").with_parents().await.unwrap();
    for (lose, applied) in [(Site::lose_request as fn(&_, _) -> _, 0), (Site::lose_reply, 1)] {
        let _lost = lose(&site, Frame::Create);
        unknown(zk.create("/q/n-").mode(CreateMode::PersistentSequential).await);
        let _lost = lose(&site, Frame::SetData);
        unknown(zk.set("/q", "").await);
        let _lost = lose(&site, Frame::Delete);
        unknown(zk.delete("/q/old").version(0).await);
        let _lost = lose(&site, Frame::SetAcl);
        unknown(zk.set_acl("/q", anyone(Permissions::ALL)).await);
        let Children { names, stat } = zk.children("/q").await.unwrap();
        assert_eq!(names, [if applied == 1 { "n-0000000001" } else { "old" }]);
        assert_eq!((stat.version, stat.aversion), (applied, applied));
    }
}

async fn a_write_that_names_a_version_is_repeated(site: Site) {
    let zk = site.client().await;
    zk.create("/a").await.unwrap();
    let lost = [site.lose_request(Frame::SetData), site.lose_request(Frame::SetAcl)];
    zk.set("/a", "1").version(0).await.unwrap();
    zk.set_acl("/a", Acl::open()).version(0).await.unwrap();
    assert!(lost.iter().all(Rule::has_fired));
    // The repeat is refused because the first copy was applied, so that must not read as a refusal.
    let _lost = site.lose_reply(Frame::SetData);
    unknown(zk.set("/a", "2").version(1).await);
    assert_eq!(state(&zk, "/a").await, ("2".into(), 2));
}

async fn a_versioned_set_is_not_repeated_on_a_later_node(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a").await.unwrap();
    let replace = async {
        _ = rival.transaction().delete("/a").create("/a", "later").commit().await.unwrap()
    };
    let set = zk.set("/a", "ours").version(0);
    unknown(site.with_outage(site.lose_reply(Frame::SetData), set, replace).await);
    assert_eq!(state(&zk, "/a").await, ("later".into(), 0));
}

async fn a_change_of_acl_is_applied_once(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/a").await.unwrap();
    let ours = anyone(Permissions::READ | Permissions::ADMIN);
    for (lose, version) in [(Site::lose_request as fn(&_, _) -> _, 1), (Site::lose_reply, 2)] {
        let lost = lose(&site, Frame::SetAcl);
        assert_eq!(zk.set_acl("/a", ours.clone()).once().await.unwrap().aversion, version);
        assert!(lost.has_fired());
    }
    let theirs = async { _ = rival.set_acl("/a", Acl::open()).await.unwrap() };
    let change = zk.set_acl("/a", ours).once();
    unknown(site.with_outage(site.lose_request(Frame::SetAcl), change, theirs).await);
    assert_eq!(zk.get_acl("/a").await.unwrap().0, Acl::open());
}

async fn a_protected_ephemeral_create_finds_its_node(site: Site) {
    let zk = site.client().await;
    for mode in [CreateMode::Ephemeral, CreateMode::EphemeralSequential] {
        for lose in [Site::lose_reply, Site::lose_request] {
            let lost = lose(&site, Frame::Create);
            let created = zk.create("/n-").mode(mode).protected().await.unwrap();
            assert!(lost.has_fired());
            assert_eq!(created.stat.ephemeral_owner, Some(site.session().id));
            let is_alone = async || names(&zk, "/").await == [created.path.name()];
            eventually("it is alone", is_alone).await;
            zk.delete(created.path).await.unwrap();
        }
    }
}

/// CURATOR-45, CURATOR-79, CURATOR-264.
async fn the_orphan_of_a_protected_create_is_deleted(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    zk.create("/p").await.unwrap();
    zk.set("/p", "").once().await.unwrap();
    let persistent = if site.is_wire { Frame::Multi } else { Frame::Create };
    for (mode, frame) in [
        (CreateMode::PersistentSequential, persistent),
        (CreateMode::EphemeralSequential, Frame::Create),
    ] {
        // That driver's session does not outlast a refused connection.
        for gives_up in [true, false].into_iter().filter(|_| site.is_wire || !mode.is_ephemeral()) {
            zk.set("/p", "").once().await.unwrap();
            site.proxy.refuse();
            let lost = site.lose_reply(frame);
            let create = zk.create("/p/n-").mode(mode).protected();
            if gives_up {
                // The request leaves whatever the load: the deadline is noticed only when awaited.
                let create = create.timeout(Duration::from_secs(1)).send();
                lost.fired().await;
                unknown(create.await);
            } else {
                let _cancelled = create.send();
                lost.fired().await;
            }
            assert_eq!(names(&rival, "/p").await.len(), 1);
            site.proxy.accept();
            eventually("the orphan is deleted", async || names(&rival, "/p").await.is_empty())
                .await;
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
    let create = pinned.create("/a").mode(CreateMode::Ephemeral).protected();
    let lost = site.lose_request(Frame::Create);
    let error = site.with_outage(lost, create, site.expire()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SessionLost);
    not_sent(pinned.with_namespace("other").unwrap().get("/").await, ErrorKind::SessionLost);
    assert!(names(&pinned.unpinned(), "/").await.is_empty());
}

/// CURATOR-498. The proxy forges the reply that the session has expired, so the session lives on at
/// the server.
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
    }
}
