//! The options of `create` and `ensure_path`, and namespaces.

use std::time::Duration;

use crate::support::*;

on_both_drivers!(
    every_mode_makes_its_kind_of_node,
    ttl_nodes_expire,
    containers_are_reaped,
    data_and_acl_default_to_the_clients,
    parents_are_made_only_on_request,
    parents_are_made_below_a_closed_ancestor,
    ensure_path_makes_what_is_missing,
    protection_marks_the_name,
    idempotent_accepts_only_what_it_would_have_made,
    or_set_changes_only_the_data,
    mistakes_are_refused_before_anything_is_sent,
    views_share_a_session_and_show_the_callers_paths,
    a_namespace_is_made_whenever_it_is_needed,
    a_missing_chroot_is_named,
);

async fn every_mode_makes_its_kind_of_node(site: Site) {
    let zk = site.client().await;
    let hour = Duration::from_secs(3600);
    for (mode, made, is_ephemeral) in [
        (CreateMode::PersistentSequential, "/a0000000000", false),
        (CreateMode::EphemeralSequential, "/a0000000001", true),
        (CreateMode::PersistentSequentialWithTtl(hour), "/a0000000002", false),
        (CreateMode::Persistent, "/b", false),
        (CreateMode::Ephemeral, "/c", true),
        (CreateMode::PersistentWithTtl(hour), "/d", false),
    ] {
        let created = zk.create(&made[..2]).mode(mode).data("xy").await.unwrap();
        assert_eq!((created.path.as_str(), created.stat.data_length), (made, 2));
        assert_eq!(Some(created.stat), zk.exists(made).await.unwrap());
        let owner = is_ephemeral.then(|| site.session().id);
        assert_eq!(created.stat.ephemeral_owner, owner, "{mode:?}");
    }
    refused(zk.create("/b").await, ErrorKind::NodeExists);
    refused(zk.create("/c/child").await, ErrorKind::NoChildrenForEphemerals);
    let nameless = zk.create("/b/").mode(CreateMode::PersistentSequential).await;
    if let Some(created) = site.if_supported(nameless) {
        assert_eq!(created.path, "/b/0000000000");
    }
}

async fn ttl_nodes_expire(site: Site) {
    let zk = site.client().await;
    zk.create("/a").mode(CreateMode::PersistentWithTtl(Duration::from_millis(1))).await.unwrap();
    until_gone(&zk, "/a").await;
}

async fn containers_are_reaped(site: Site) {
    let zk = site.client().await;
    let made = [
        site.if_supported(zk.create("/a").mode(CreateMode::Container).await.map(drop)),
        site.if_supported(zk.ensure_path("/b/c").containers().await),
        site.if_supported(zk.create("/d/e/f").with_container_parents().await.map(drop)),
    ];
    if made.iter().all(Option::is_some) {
        zk.transaction().create("/a/x", "").create("/b/c/x", "").commit().await.unwrap();
        zk.transaction().delete("/a/x").delete("/b/c/x").delete("/d/e/f").commit().await.unwrap();
    }
    eventually("nothing is left", async || names(&zk, "/").await.is_empty()).await;
}

/// Leaves out `ADMIN` at every path but those that end in `open`.
#[derive(Debug)]
struct Provider(String);

const NO_ADMIN: Permissions = Permissions::ALL.difference(Permissions::ADMIN);

impl AclProvider for Provider {
    fn acl_for(&self, path: &ZPath) -> Vec<Acl> {
        assert!(path.starts_with(&self.0), "{path} lacks the namespace");
        anyone(if path.ends_with("open") { Permissions::ALL } else { NO_ADMIN })
    }
}

async fn data_and_acl_default_to_the_clients(site: Site) {
    let plain = site.client().await;
    plain.create("/plain").await.unwrap();
    assert_eq!(state(&plain, "/plain").await.0, "");
    assert_eq!(plain.get_acl("/plain").await.unwrap().0, Acl::open());

    let builder =
        site.builder().default_data("host").acl_provider(Provider(site.namespace.clone()));
    let zk = builder.connect().await.unwrap();
    assert_eq!(
        (&zk.default_data()[..], zk.default_acl(&path("/a"))),
        (&b"host"[..], anyone(NO_ADMIN))
    );
    zk.create("/open/a").with_parents().await.unwrap();
    let (own, parents) =
        (anyone(Permissions::READ), anyone(Permissions::READ | Permissions::CREATE));
    zk.create("/b/c")
        .data("")
        .acl(own.clone())
        .with_parents()
        .parent_acl(parents.clone())
        .await
        .unwrap();
    for (path, data, acl) in [
        ("/open", "", Acl::open()),
        ("/open/a", "host", anyone(NO_ADMIN)),
        ("/b", "", parents),
        ("/b/c", "", own),
    ] {
        assert_eq!(
            (state(&zk, path).await.0.as_str(), zk.get_acl(path).await.unwrap().0),
            (data, acl)
        );
    }
}

async fn parents_are_made_only_on_request(site: Site) {
    let zk = site.client().await;
    let error = refused(zk.create("/a/b/c").await, ErrorKind::NoNode);
    assert_eq!(error.path().unwrap(), "/a/b/c");
    assert!(!is_there(&zk, "/a").await);
    zk.create("/a/b/c").mode(CreateMode::Ephemeral).with_parents().await.unwrap();
    assert_eq!(zk.exists("/a/b").await.unwrap().unwrap().ephemeral_owner, None);
}

/// CURATOR-58, CURATOR-665, CURATOR-715, CURATOR-728.
async fn parents_are_made_below_a_closed_ancestor(site: Site) {
    let zk = site.connect(site.builder().acl_provider(anyone(NO_ADMIN))).await;
    let admin = site.rival().await;
    admin
        .create("/closed/ours")
        .with_parents()
        .parent_acl(anyone(Permissions::ADMIN))
        .await
        .unwrap();

    zk.create("/closed/ours/a/b/c").with_parents().await.unwrap();
    zk.ensure_path("/closed/ours/d/e").await.unwrap();
    zk.ensure_path("/closed").await.unwrap();
    let view = zk.with_namespace(format!("{}/closed/ours/f/g", site.namespace)).unwrap();
    view.create("/h").await.unwrap();
    for made in ["/closed/ours/a", "/closed/ours/d/e", "/closed/ours/f"] {
        assert_eq!(admin.get_acl(made).await.unwrap().0, anyone(NO_ADMIN));
    }
    let error = refused(zk.create("/closed/theirs/a").with_parents().await, ErrorKind::NoAuth);
    assert_eq!(error.path().unwrap(), "/closed/theirs");
}

async fn ensure_path_makes_what_is_missing(site: Site) {
    let zk = site.client().await;
    zk.create("/a").data("kept").await.unwrap();
    for _ in 0..2 {
        zk.ensure_path("/a/b/c").acl(anyone(NO_ADMIN)).await.unwrap();
    }
    assert_eq!(state(&zk, "/a").await, ("kept".into(), 0));
    assert_eq!(zk.get_acl("/a/b").await.unwrap().0, anyone(NO_ADMIN));
    assert_eq!(names(&zk, "/a/b").await, ["c"]);
}

async fn protection_marks_the_name(site: Site) {
    let zk = site.client().await;
    let create = zk.create("/a/lock-").data("me").mode(CreateMode::EphemeralSequential).protected();
    let error = refused(create.clone().await, ErrorKind::NoNode);
    assert_eq!(error.path().unwrap(), "/a/lock-");
    let created = create.with_parents().await.unwrap();
    let name = created.path.name();
    assert_eq!((&name[..3], &name[40..]), ("_c_", "lock-0000000000"));
    assert_eq!(ops::unprotected_name(name), "lock-0000000000");
    assert_eq!(state(&zk, &created.path).await.0, "me");
}

async fn idempotent_accepts_only_what_it_would_have_made(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    for (path, mode) in [("/a", CreateMode::Persistent), ("/b", CreateMode::Ephemeral)] {
        let create = zk.create(path).mode(mode).data("1").idempotent();
        assert_eq!(create.clone().await.unwrap(), create.clone().await.unwrap());
        refused(create.clone().data("2").await, ErrorKind::NodeExists);
        zk.set(path, "1").await.unwrap();
        refused(create.await, ErrorKind::NodeExists);
    }
    rival.create("/theirs").mode(CreateMode::Ephemeral).await.unwrap();
    rival.create("/lasting").await.unwrap();
    let fresh = site.client().await;
    for (path, mode) in [
        ("/theirs", CreateMode::Ephemeral),
        ("/theirs", CreateMode::Persistent),
        ("/lasting", CreateMode::Ephemeral),
    ] {
        refused(fresh.create(path).mode(mode).idempotent().await, ErrorKind::NodeExists);
    }
}

async fn or_set_changes_only_the_data(site: Site) {
    let (zk, rival) = (site.client().await, site.rival().await);
    assert_eq!(zk.create("/a").data("1").or_set().await.unwrap().stat.version, 0);
    let set = zk.create("/a").data("2").acl(anyone(Permissions::READ)).or_set().await.unwrap();
    assert_eq!((set.path.as_str(), set.stat.version), ("/a", 1));
    assert_eq!(zk.get_acl("/a").await.unwrap().0, Acl::open());
    refused(zk.create("/a").data("3").or_set_version(0).await, ErrorKind::BadVersion);
    zk.create("/a").data("4").or_set_version(1).await.unwrap();
    assert_eq!(state(&zk, "/a").await, ("4".into(), 2));

    let ephemeral = |zk: &Curator| zk.create("/b").mode(CreateMode::Ephemeral).or_set();
    ephemeral(&zk).await.unwrap();
    assert_eq!(ephemeral(&zk).await.unwrap().stat.version, 1);
    refused(ephemeral(&rival).await, ErrorKind::NodeExists);
}

async fn mistakes_are_refused_before_anything_is_sent(site: Site) {
    let zk = site.client().await;
    site.proxy.clear_frames();
    let sequential = zk.create("/a").mode(CreateMode::PersistentSequential);
    not_sent(sequential.clone().idempotent().await, ErrorKind::InvalidArgument);
    not_sent(sequential.or_set().await, ErrorKind::InvalidArgument);
    let no_time = CreateMode::PersistentWithTtl(Duration::ZERO);
    not_sent(zk.create("/a").mode(no_time).await, ErrorKind::InvalidArgument);
    not_sent(zk.set("/a", "").version(-1).await, ErrorKind::InvalidArgument);
    not_sent(zk.create("/").protected().await, ErrorKind::InvalidPath);
    for path in ["", "a", "/a/", "/a//b", "/a/../b", "/a\0"] {
        not_sent(zk.create(path).await, ErrorKind::InvalidPath);
        not_sent(zk.get(path).await, ErrorKind::InvalidPath);
        not_sent(zk.delete(path).await, ErrorKind::InvalidPath);
    }
    not_sent(zk.with_namespace("a/../b"), ErrorKind::InvalidPath);
    not_sent(site.builder().namespace("..").start(), ErrorKind::InvalidPath);
    assert_eq!(site.proxy.count(Match::requests().path_contains(&site.namespace)), 0);
}

async fn views_share_a_session_and_show_the_callers_paths(site: Site) {
    let zk = site.client().await;
    let inner = zk.with_namespace(format!(" {}/in/ ", site.namespace)).unwrap();
    assert!(inner.session().is_same(&zk.session()));
    let (_, watch) = inner.exists("/a").watched().await.unwrap();
    assert_eq!(inner.create("/a").await.unwrap().path, "/a");
    assert_eq!(watch.await.unwrap().path, "/a");
    assert_eq!(names(&zk, "/in").await, ["a"]);
    assert!(is_there(&zk.with_namespace("").unwrap(), &format!("{}/in/a", site.namespace)).await);
    let error = refused(inner.get("/b").await, ErrorKind::NoNode);
    assert_eq!(error.to_string(), "/b: no such node");
}

async fn a_namespace_is_made_whenever_it_is_needed(site: Site) {
    let zk = site.client().await;
    let inner = zk.with_namespace(format!("{}/x/y", site.namespace)).unwrap();
    let remove = async || zk.delete("/x").recursive().quiet().await.unwrap();
    assert!(names(&inner, "/").await.is_empty());
    remove().await;
    inner.set("/", "root").await.unwrap();
    assert_eq!(state(&zk, "/x/y").await.0, "root");
    remove().await;
    inner.create("/a").await.unwrap();
    inner.delete("/a").await.unwrap();
    if site.is_wire {
        // A namespace outlasts the containers in it, since data may be stored at its root.
        inner.create("/b/c").with_container_parents().await.unwrap();
        inner.delete("/b/c").await.unwrap();
        until_gone(&zk, "/x/y/b").await;
        assert!(zk.exists("/x/y").await.unwrap().is_some());
        remove().await;
        inner.transaction().create("/a", "").commit().await.unwrap();
        assert_eq!(names(&zk, "/x/y").await, ["a"]);
    }
}

async fn a_missing_chroot_is_named(site: Site) {
    let builder = site.builder().chroot(path(&site.namespace)).namespace("app");
    let error = not_sent(builder.clone().connect().await, ErrorKind::ChrootMissing);
    assert_eq!(error.path().unwrap(), &site.namespace);
    let zk = builder.start().unwrap();
    not_sent(zk.create("/a/b").with_parents().await, ErrorKind::ChrootMissing);
    let outside = site.client().await;
    assert_eq!(zk.create("/a").await.unwrap().path, "/a");
    assert_eq!(names(&outside, "/app").await, ["a"]);
}

#[tokio::test]
async fn ensure_path_keeps_a_node_that_a_recipe_makes_in_the_same_moment() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    let held = site.proxy.on(site.writes_of("/jobs")).hold();
    let overtake = async {
        held.fired().await;
        rival.ensure_path("/jobs").temporary().await.unwrap();
        held.release();
    };
    tokio::join!(zk.ensure_path("/jobs").send(), overtake).0.unwrap();
    drop(rival.tidy(&path("/jobs")));
    // Closing finishes the tidying.
    rival.close().await;
    assert!(is_there(&zk, "/jobs").await);
}

const _: () = {
    use curator_framework::ops::{Create, Delete, EnsurePath};
    const fn is_builder<B: Clone + IntoFuture + Send>() {}
    is_builder::<Create>();
    is_builder::<Delete>();
    is_builder::<EnsurePath>();
};
