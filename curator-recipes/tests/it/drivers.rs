//! Recipes that the `zookeeper-async` driver cannot run safely.

use curator_recipes::cache::Cache;
use curator_recipes::driver::ZooKeeperAsyncDriver;
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{Mutex, RwLock, Semaphore};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Match, Op, PATIENCE, ZooKeeper};

#[tokio::test]
async fn locks_elections_and_caches_are_refused_before_anything_is_written() {
    let server = ZooKeeper::shared().await;
    let (proxy, path) = (server.proxy(), server.unique_path());
    let builder = Curator::builder(proxy.connect_string()).connection_timeout(PATIENCE);
    let zk = builder.driver(ZooKeeperAsyncDriver::default()).connect().await.unwrap();
    // The parents exist, so the only thing that can stop a create is that the driver gives no
    // lease.
    for child in ["locks", "leases"] {
        zk.ensure_path(format!("{path}/{child}")).await.unwrap();
    }
    proxy.clear_frames();
    for result in [
        Mutex::new(&zk, &path).unwrap().lock().await.map(drop),
        RwLock::new(&zk, &path).unwrap().read().await.map(drop),
        Semaphore::new(&zk, &path, 2).unwrap().acquire(1).await.map(drop),
        LeaderLatch::new(&zk, &path).unwrap().lead().await.map(drop),
        Cache::tree(&zk, &path).await.map(drop),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    zk.close().await;
    assert_eq!(proxy.count(Match::request(Op::Create).path_contains(path)), 0);
}
