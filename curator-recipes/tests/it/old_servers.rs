//! Recipes on servers that have no persistent watches.

use curator_recipes::cache::{Cache, Status};
use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::Mutex;
use curator_recipes::queues::FifoQueue;
use curator_recipes::values::{AtomicLong, SharedCount};
use curator_recipes::{Curator, Error, ErrorKind};
use curator_test::{Match, Op, ZooKeeper, eventually, within};
use futures::{StreamExt, TryStreamExt};

async fn waiters_survive_a_reconnect(server: &ZooKeeper) {
    let proxy = server.proxy();
    let holder = Curator::builder(server.connect_string()).connect().await.unwrap();
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    let session = zk.session().id();

    let guard = Mutex::new(&holder, "/lock").unwrap().lock().await.unwrap();
    let term = LeaderLatch::new(&holder, "/leader").unwrap().lead().await.unwrap();
    let (mutex, latch) =
        (Mutex::new(&zk, "/lock").unwrap(), LeaderLatch::new(&zk, "/leader").unwrap());
    let waiters = tokio::spawn(async move { tokio::try_join!(mutex.lock(), latch.lead()) });
    let is_waiting = |path| proxy.count(Match::reply(Op::GetData).path_contains(path)) > 0;
    eventually("both wait", async || is_waiting("/lock/") && is_waiting("/leader/")).await;
    proxy.cut();
    eventually("the watches are back", async || proxy.count(Match::reply(Op::SetWatches)) > 0)
        .await;

    guard.release().await.unwrap();
    term.release().await.unwrap();
    let (guard, term) = within("both are granted", waiters).await.unwrap().unwrap();
    assert!(guard.is_held() && term.is_held() && zk.session().id() == session);
}

/// `cause` is what each refusal must name. The server may hang up `hang_ups` times, as the client
/// learns what it lacks.
async fn check(server: ZooKeeper, cause: &str, hang_ups: usize) {
    let proxy = server.proxy();
    let zk = Curator::builder(proxy.connect_string()).connect().await.unwrap();
    let (session, errors) = (zk.session().id(), zk.background_errors());
    let assert_named = |error: Error| {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    };

    let cache = Cache::children(&zk, "/services").start().unwrap();
    assert_named(cache.ready().await.unwrap_err());
    assert_eq!(cache.status(), Status::Closed);
    assert_eq!(proxy.count(Match::request(Op::AddWatch)), 1);

    let discovery = ServiceDiscovery::new(&zk, "/services").unwrap();
    let instance = ServiceInstance::new("billing", "host", 80);
    let registration = discovery.register(instance.clone()).await.unwrap();
    assert_eq!(discovery.instances("billing").await.unwrap(), [instance]);
    assert_named(discovery.provider("billing").await.unwrap_err());

    let nodes = zk.get_many(["/missing", "/services"]).await.unwrap();
    assert_eq!(nodes[0].as_ref().unwrap_err().kind(), ErrorKind::NoNode);
    assert_eq!(nodes[1].as_ref().unwrap().stat.num_children, 1);
    let visits: Vec<_> = zk.walk("/services").into_stream().try_collect().await.unwrap();
    assert_eq!(visits.len(), 3);
    registration.unregister().await.unwrap();

    assert_eq!(AtomicLong::new(&zk, "/visits").unwrap().increment().await.unwrap().after, 1);
    let limit = SharedCount::start(&zk, "/limit", 1).await.unwrap();
    zk.set("/limit", 2_i32.to_be_bytes()).await.unwrap();
    eventually("the copy follows", async || limit.get().unwrap().value == 2).await;

    let queue = FifoQueue::new(&zk, "/q").unwrap().bounded(1);
    queue.put("a").await.unwrap();
    assert_eq!(queue.peek().await.unwrap().unwrap(), "a");
    assert_named(within("the put", queue.put("b")).await.unwrap_err());
    let mut taken: Vec<_> = within("the end", queue.consumer().into_stream().collect()).await;
    assert_named(taken.pop().unwrap().unwrap_err());
    assert!(taken.is_empty());

    assert_eq!(zk.session().id(), session);
    assert!(proxy.accepted() <= 1 + hang_ups, "{}", proxy.accepted());
    zk.close().await;
    assert_eq!(errors.count().await, 2, "one report for each cache");

    waiters_survive_a_reconnect(&server).await;
}

#[tokio::test]
async fn with_the_optimized_watch_manager_only_persistent_watches_fail() {
    let manager = "org.apache.zookeeper.server.watch.WatchManagerOptimized";
    let server = ZooKeeper::builder().property("watchManagerName", manager).start().await;
    check(server, "WatchManagerOptimized", 0).await;
}

#[tokio::test]
async fn on_zookeeper_3_5_only_persistent_watches_fail() {
    check(ZooKeeper::builder().version("3.5.10").start().await, "3.5", 1).await;
}
