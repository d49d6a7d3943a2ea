//! What a cache holds and reports while its connection is sound.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use curator_recipes::cache::{Cache, CacheEvent, Status};
use curator_recipes::{CreateMode, ErrorKind};
use curator_test::{Match, Op, PATIENCE, eventually, within};
use futures::StreamExt;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use super::{Replay, expect, paths, put, text, waiting};
use crate::support::Site;

#[tokio::test]
async fn a_tree_reports_its_contents_and_then_each_change() {
    let zk = Site::new().await.client().await;
    put(&zk, "/t/a/x", "1").await;
    put(&zk, "/t-beside", "0").await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    let (before, mut events) = (cache.snapshot(), cache.subscribe());
    expect(&mut events, &["+/t=", "+/t/a=", "+/t/a/x=1", "InSync"]).await;

    put(&zk, "/t/b", "2").await;
    expect(&mut events, &["+/t/b=2"]).await;
    assert_eq!(*cache.get("/t").unwrap().stat(), zk.get("/t").await.unwrap().stat);
    for value in ["3", "4"] {
        zk.set("/t/b", value).await.unwrap();
        assert_eq!(text(cache.catch_up().await.unwrap().get("/t/b").unwrap()), value);
    }
    expect(&mut events, &["/t/b=2>3", "/t/b=3>4"]).await;
    zk.transaction().delete("/t/a/x").delete("/t/a").commit().await.unwrap();
    expect(&mut events, &["-/t/a/x=1", "-/t/a="]).await;

    assert_eq!(paths(&cache.snapshot()), ["/t", "/t/b"]);
    assert_eq!(paths(&before), ["/t", "/t/a", "/t/a/x"]);
    assert_eq!((before.children("/t").count(), before.descendants("/t").count()), (1, 2));
    cache.close().await;
    expect(&mut events, &["Closed"]).await;
    assert!(events.next().await.is_none());
    assert_eq!(cache.snapshot().len(), 2);
    assert_eq!(cache.catch_up().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn scopes_and_filters_hold_at_loading_and_afterwards() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    let start = async || {
        [
            Cache::node(&zk, "/t").await.unwrap(),
            Cache::children(&zk, "/t").await.unwrap(),
            Cache::tree(&zk, "/")
                .max_depth(1)
                .filter(|path| path.name() != "_receipts")
                .await
                .unwrap(),
            Cache::tree(&zk, "/t").filter(|path| path.name() != "skip").await.unwrap(),
        ]
    };
    let early = start().await;
    put(&writer, "/t/a/x", "").await;
    put(&writer, "/t/a/skip/y", "").await;
    for caches in [early, start().await] {
        let expected: [&[&str]; 4] = [&["/t"], &["/t/a"], &["/", "/t"], &["/t", "/t/a", "/t/a/x"]];
        for (cache, expected) in caches.iter().zip(expected) {
            assert_eq!(paths(&cache.sync().await.unwrap()), expected);
        }
    }
    assert!(proxy.count(Match::requests().path_contains("/t/a/x")) > 0);
    assert_eq!(proxy.count(Match::requests().path_contains("skip")), 0);
}

#[tokio::test]
async fn stats_only_keeps_the_stats() {
    let zk = Site::new().await.client().await;
    put(&zk, "/n", "four").await;
    let cache: Cache<()> = Cache::node(&zk, "/n").stats_only().await.unwrap();
    assert_eq!(cache.get("/n").unwrap().stat().data_length, 4);
    let stat = zk.set("/n", "seven..").await.unwrap();
    assert_eq!(*cache.catch_up().await.unwrap().get("/n").unwrap().stat(), stat);
}

/// CURATOR-308, CURATOR-319 and CURATOR-388.
#[tokio::test]
async fn the_root_may_be_missing_reaped_and_made_again() {
    let site = Site::new().await;
    let zk = site.client().await;
    let cache = Cache::children(&zk, "/pool").await.unwrap();
    let whole = Cache::tree(&zk, "/").await.unwrap();
    assert!(cache.snapshot().is_empty() && whole.snapshot().is_empty());
    assert_eq!(site.server.probe().await.data(&site.namespace).await.unwrap(), None);

    let (_, mut events) = cache.changes();
    for _ in 0..2 {
        let create = zk.create("/pool/a").mode(CreateMode::Ephemeral);
        create.with_container_parents().await.unwrap();
        expect(&mut events, &["+/pool/a="]).await;
        zk.delete("/pool/a").await.unwrap();
        expect(&mut events, &["-/pool/a="]).await;
        whole.wait_until(PATIENCE, |now| now.get("/pool").is_none()).await.unwrap();
    }
}

#[tokio::test]
async fn a_tree_that_is_replaced_between_two_reads_is_deleted_and_created() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    put(&writer, "/t/a/x", "old").await;
    let (_, mut events) = Cache::tree(&zk, "/t").await.unwrap().changes();

    let read = proxy.on(Match::request(Op::MultiRead)).hold();
    put(&writer, "/t/a/x", "unseen").await;
    read.fired().await;
    writer.delete("/t/a").recursive().await.unwrap();
    put(&writer, "/t/a/x", "new").await;
    read.release();
    expect(&mut events, &["-/t/a/x=old", "-/t/a=", "+/t/a=", "+/t/a/x=new"]).await;
}

#[tokio::test]
async fn a_transaction_shows_whole_even_if_its_events_come_apart() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    put(&writer, "/t/a", "1").await;
    put(&writer, "/t/b", "1").await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();

    let second_event = proxy.on(Match::reply(Op::WatchEvent)).skip(1).hold();
    let first_read = proxy.on(Match::request(Op::MultiRead)).observe();
    writer.transaction().set("/t/a", "2").set("/t/b", "2").commit().await.unwrap();
    first_read.fired().await;
    let second_read = proxy.on(Match::request(Op::MultiRead).path_contains("/t/b")).hold();
    second_event.release();
    second_read.fired().await;
    assert_eq!(text(&cache.get("/t/a").unwrap()), "1");
    second_read.release();
    let now = cache.catch_up().await.unwrap();
    assert!(now.is_point_in_time());
    assert_eq!(Vec::from_iter(now.children("/t").map(text)), ["2", "2"]);
}

#[tokio::test]
async fn writes_that_overtake_every_read_do_not_starve_readers() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    put(&writer, "/n", "0").await;
    let cache = Cache::node(&zk, "/n").await.unwrap();
    let mut read = proxy.on(Match::request(Op::MultiRead)).hold();
    put(&writer, "/n", "1").await;
    for round in 2..6 {
        read.fired().await;
        put(&writer, "/n", &round.to_string()).await;
        read = proxy.on(Match::request(Op::MultiRead)).hold();
    }
    read.fired().await;
    let now = cache.snapshot();
    assert_eq!((text(now.get("/n").unwrap()).as_str(), now.is_point_in_time()), ("5", false));
    read.release();
    cache.wait_until(PATIENCE, |now| now.is_point_in_time()).await.unwrap();
}

#[tokio::test]
async fn a_lagging_subscriber_is_told_and_brought_up_to_date() {
    for compresses in [false, true] {
        let zk = Site::new().await.client().await;
        put(&zk, "/t/gone", "").await;
        let cache = Cache::tree(&zk, "/t");
        let cache = if compresses { cache.decompressed() } else { cache }.await.unwrap();
        let (mut slow, (_, mut quick)) = (cache.subscribe(), cache.changes());
        for round in 0..40 {
            let write = zk.create("/t/big").data(format!("{round:02}").repeat(250_000)).or_set();
            if compresses { write.compressed() } else { write }.await.unwrap();
            cache.catch_up().await.unwrap();
            assert_eq!(waiting(&mut quick).len(), 1);
        }
        zk.delete("/t/gone").await.unwrap();
        let now = cache.catch_up().await.unwrap();

        let events = waiting(&mut slow);
        assert_eq!(events.iter().filter(|event| matches!(event, CacheEvent::Lagged)).count(), 1);
        assert!(events.len() < 20, "{events:?}");
        let mut replay = Replay::default();
        events.into_iter().for_each(|event| replay.apply(event, "/t"));
        replay.assert_shows(&now);
    }
}

#[tokio::test]
async fn the_cache_shows_a_change_before_a_subscriber_hears_of_it() {
    /// Looks at the earliest moment at which a subscriber on another thread could.
    struct Look(Cache, mpsc::UnboundedSender<usize>);
    impl Wake for Look {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.snapshot().len()).unwrap();
        }
    }
    let zk = Site::new().await.client().await;
    let cache = Cache::node(&zk, "/n").await.unwrap();
    let ((_, mut events), (sender, mut seen)) = (cache.changes(), mpsc::unbounded_channel());
    let waker = Waker::from(Arc::new(Look(cache, sender)));
    assert!(events.poll_next_unpin(&mut Context::from_waker(&waker)).is_pending());
    put(&zk, "/n", "").await;
    assert_eq!(within("the subscriber is woken", seen.recv()).await, Some(1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_wait_ends_at_its_deadline_though_snapshots_keep_coming() {
    let zk = Site::new().await.client().await;
    let cache = Cache::node(&zk, "/n").await.unwrap();
    let mut looks = 0;
    let overtaken = |_: &_| {
        block_in_place(|| Handle::current().block_on(cache.catch_up())).unwrap();
        looks += 1;
        looks > 1
    };
    let waited = cache.wait_until(Duration::ZERO, overtaken).await;
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
}

/// CURATOR-491 and CURATOR-710.
#[tokio::test]
async fn caches_that_stop_at_any_step_leave_no_watch_and_no_task() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    put(&zk, "/t/a/x", "").await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let tasks_before = tasks();
    for round in 0..28 {
        // Loading takes a watch, a sync, three reads and two listings.
        let reply =
            Match::replies().when(|frame| !matches!(frame.op, Op::Ping | Op::RemoveWatches));
        let held = proxy.on(reply).skip(round % 7).hold();
        let cache = Cache::tree(&zk, "/t").start().unwrap();
        held.fired().await;
        assert_eq!(cache.status(), Status::Loading);
        if round % 2 == 0 {
            within("the cache closes", cache.close()).await;
        }
        drop((cache, held));
        eventually("the task ends", async || tasks() <= tasks_before).await;
        zk.exists("/").await.unwrap();
    }
    site.assert_no_watches().await;
}

#[tokio::test]
async fn closing_the_client_closes_the_cache() {
    let zk = Site::new().await.client().await;
    let (_, mut events) = Cache::tree(&zk, "/t").await.unwrap().changes();
    zk.close().await;
    expect(&mut events, &["Closed"]).await;
    assert_eq!(Cache::tree(&zk, "/t").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(Cache::tree(&zk, "t/").await.unwrap_err().kind(), ErrorKind::InvalidPath);
}

#[tokio::test]
async fn paths_may_be_spelt_loosely() {
    let zk = Site::new().await.client().await;
    for path in ["/cfg/db/url", "/cfg/spaced ", "/cfg/spaced"] {
        put(&zk, path, "").await;
    }
    let cache = Cache::tree(&zk, "/cfg").await.unwrap();
    let now = cache.snapshot();
    let found = |path: &str| cache.get(path).map(|entry| entry.path().to_string());
    for loose in ["cfg", "/cfg/", "cfg/", "//cfg", " /cfg\r\n", "./cfg", "/cfg/db/..", ""] {
        assert_eq!(found(loose).as_deref(), Some("/cfg"), "{loose:?}");
        assert_eq!((now.children(loose).count(), now.descendants(loose).count()), (3, 4));
    }
    for loose in ["cfg/db/url", "/cfg//db/url/", "db/url"] {
        assert_eq!(found(loose).as_deref(), Some("/cfg/db/url"), "{loose:?}");
    }
    assert_eq!(found("/cfg/spaced ").as_deref(), Some("/cfg/spaced "));
    assert_eq!((found("/db/url"), found("missing")), (None, None));
}
