//! Caches across cuts, expiries and a wiped server.

use std::time::Duration;

use curator_recipes::cache::{Cache, CacheEvent, Status};
use curator_recipes::{ConnectionState, Curator, ErrorKind, ZPath};
use curator_test::{Match, Op, PATIENCE, Role, ZooKeeper, eventually};

use super::{describe, expect, put, text, waiting};
use crate::support::Site;

/// CURATOR-391: the node that is made again has the same version, and so has its parent's list.
#[tokio::test]
async fn after_an_outage_exactly_the_difference_is_reported() {
    for expires in [false, true] {
        let site = Site::new().await;
        let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
        for path in ["/t/same/x", "/t/set", "/t/gone/x", "/t/again/x"] {
            put(&writer, path, "1").await;
        }
        let cache = Cache::tree(&zk, "/t").await.unwrap();
        let ((_, mut events), session) = (cache.changes(), zk.session());

        proxy.sever();
        expect(&mut events, &["Stale"]).await;
        if expires {
            site.expire(&zk).await;
        }
        for path in ["/t/gone", "/t/again"] {
            writer.delete(path).recursive().await.unwrap();
        }
        for path in ["/t/set", "/t/again/x", "/t/new"] {
            put(&writer, path, "2").await;
        }
        assert_eq!(text(&cache.get("/t/set").unwrap()), "1");
        proxy.accept();

        let deleted = ["-/t/gone/x=1", "-/t/gone=", "-/t/again/x=1", "-/t/again="];
        let rest = ["+/t/again=", "+/t/again/x=2", "+/t/new=2", "/t/set=1>2", "InSync"];
        expect(&mut events, &[&deleted[..], &rest].concat()).await;
        assert_eq!(zk.session().is_same(&session), !expires);
        put(&writer, "/t/set", "3").await;
        expect(&mut events, &["/t/set=2>3"]).await;
    }
}

#[tokio::test]
async fn a_load_that_is_cut_shows_nothing_until_it_is_whole() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    put(&zk, "/t/a/x", "1").await;
    let cut = proxy.on(Match::request(Op::MultiRead).path_contains("/x")).lose_reply();
    let mut events = Cache::tree(&zk, "/t").start().unwrap().subscribe();
    expect(&mut events, &["+/t=", "+/t/a=", "+/t/a/x=1", "InSync"]).await;
    assert!(cut.has_fired());
}

#[tokio::test]
async fn a_watch_that_somebody_removes_is_set_again() {
    let zk = Site::new().await.client().await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    zk.session().remove_watches(&ZPath::new("/t").unwrap()).await.unwrap();
    for path in ["/t/a", "/t/b"] {
        put(&zk, path, "").await;
        assert!(cache.catch_up().await.unwrap().get(path).is_some());
    }
}

#[tokio::test]
async fn a_node_with_the_same_zxids_in_another_history_is_another_node() {
    let server = ZooKeeper::standalone().await;
    let proxy = server.proxy();
    let write = async |paths: &[&str], data| {
        let writer = Curator::builder(server.connect_string()).connect().await.unwrap();
        for path in paths {
            put(&writer, path, data).await;
        }
        writer.close().await;
    };
    write(&["/t/a", "/t/b"], "old").await;
    // A server that is behind turns the client away until that gives up its session.
    let zk = Curator::builder(proxy.connect_string()).session_timeout(Duration::from_secs(2));
    let cache = Cache::children(&zk.start().unwrap(), "/t").await.unwrap();
    let (before, mut events) = cache.changes();

    proxy.sever();
    server.server(0).wipe();
    server.server(0).start().await;
    write(&["/t/a"], "new").await;
    proxy.accept();

    let after = cache.wait_until(PATIENCE, |now| now.len() == 1).await.unwrap();
    let mut events = waiting(&mut events);
    events.retain(|event| !matches!(event, CacheEvent::Status(_)));
    let events: Vec<_> = events.into_iter().map(describe).collect();
    assert_eq!(events, ["-/t/b=old", "-/t/a=old", "+/t/a=new"]);
    assert_eq!(after.get("/t/a").unwrap().stat().mzxid, before.get("/t/a").unwrap().stat().mzxid);
}

#[tokio::test]
async fn on_a_read_only_server_it_is_loaded_but_stale() {
    let ensemble = ZooKeeper::builder().servers(2).read_only_mode().start().await;
    let address = ensemble.server(0).connect_string();
    let writer = Curator::builder(&address).connect().await.unwrap();
    put(&writer, "/t/a", "1").await;
    writer.close().await;
    ensemble.server(1).kill();
    let is_read_only = async || ensemble.server(0).role().await == Some(Role::ReadOnly);
    eventually("the server is read-only", is_read_only).await;

    let zk = Curator::builder(&address).allow_read_only().connect().await.unwrap();
    let cache = Cache::children(&zk, "/t").await.unwrap();
    expect(&mut cache.subscribe(), &["+/t/a=1", "Stale"]).await;
    assert_eq!(cache.sync().await.unwrap_err().kind(), ErrorKind::ReadOnly);

    ensemble.server(1).start().await;
    cache.wait_until(PATIENCE, |now| now.status() == Status::InSync).await.unwrap();
}

#[tokio::test]
async fn a_read_only_server_that_is_behind_does_not_take_it_back_in_time() {
    let ensemble = ZooKeeper::builder().servers(3).read_only_mode().start().await;
    ensemble.server(2).kill();
    let zk = Curator::builder(ensemble.connect_string()).session_timeout(Duration::from_secs(2));
    let zk = zk.allow_read_only().connect().await.unwrap();
    let write = async || zk.create("/t/a").with_parents().or_set().await.is_ok();
    eventually("the other two have a quorum", write).await;
    let cache = Cache::children(&zk, "/t").await.unwrap();
    let (before, mut events) = cache.changes();
    assert_eq!(before.len(), 1);

    ensemble.server(0).kill();
    ensemble.server(1).kill();
    ensemble.server(2).start().await;
    let is_in_the_past = async || matches!(zk.exists("/t").await, Ok(None));
    eventually("the client reads from the server that is behind", is_in_the_past).await;
    assert_eq!(zk.connection_state(), Some(ConnectionState::ReadOnly));

    ensemble.server(1).start().await;
    cache.wait_until(PATIENCE, |now| now.status() == Status::InSync).await.unwrap();
    let mut events = waiting(&mut events);
    events.retain(|event| !matches!(event, CacheEvent::Status(_)));
    assert!(events.is_empty(), "{events:?}");
}

#[tokio::test]
async fn metrics_show_which_caches_are_stale() {
    let counts = curator_test::Counts::default();
    let _recording = counts.record_this_thread();
    let gauge = |status| counts.get(format!("curator_caches status={status}")).map(f64::from_bits);
    let all = || ["loading", "in_sync", "stale"].map(|status| gauge(status).unwrap_or_default());
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    assert_eq!(all(), [0.0, 1.0, 0.0]);
    proxy.sever();
    cache.wait_until(PATIENCE, |now| now.status() == Status::Stale).await.unwrap();
    assert_eq!(all(), [0.0, 0.0, 1.0]);
    proxy.accept();
    cache.catch_up().await.unwrap();
    cache.close().await;
    assert_eq!((all(), counts.get("curator_cache_stale_seconds")), ([0.0; 3], Some(1)));
}
