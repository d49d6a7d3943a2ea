//! The paths that recipes make: they keep what is stored in them, and otherwise go.

use curator_recipes::barriers::{Barrier, DoubleBarrier};
use curator_recipes::locks::{MultiLock, Mutex, Semaphore};
use curator_recipes::nodes::GroupMember;
use curator_recipes::ops::is_temporary;
use curator_recipes::queues::SimpleQueue;
use curator_recipes::{Acl, CreateMode, Permissions};

use super::*;

async fn lock_and_release(zk: &Curator, path: &str) {
    Mutex::new(zk, path).unwrap().lock().await.unwrap().release().await.unwrap();
}

async fn until_gone(zk: &Curator, path: &str) {
    eventually(&format!("{path} goes"), async || zk.exists(path).await.unwrap().is_none()).await;
}

/// The names below `path`, in order.
async fn names(zk: &Curator, path: &str) -> Vec<String> {
    let mut names = zk.children(path).await.unwrap().names;
    names.sort();
    names
}

/// Leaves the paths as a holder that crashed does.
async fn crash_holding(site: &Site, paths: impl Iterator<Item = String>) {
    let zk = site.client().await;
    let locks = paths.map(|path| Mutex::new(&zk, path).unwrap());
    let guards = futures::future::join_all(locks.map(async |mutex| mutex.lock().await.unwrap()));
    let guards = guards.await;
    // The client is gone before its guards could tidy up.
    zk.client().close().await;
    zk.close().await;
    drop(guards);
}

#[tokio::test]
async fn what_is_stored_on_the_paths_of_a_lock_a_group_or_a_queue_stays() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let lock = async |path| Mutex::new(&zk, path).unwrap().lock().await.unwrap();
    let guards = [
        lock("/partitions/7/lock").await,
        lock("/own").await,
        lock("/a/lock").await,
        lock("/b/lock").await,
        lock("/c/lock").await,
    ];
    let member = GroupMember::join(&zk, "/group", "me", "").await.unwrap();
    guards[0].transaction().set("/partitions/7", "checkpoint").commit().await.unwrap();
    let queue = SimpleQueue::new(&zk, "/jobs/queue").unwrap();
    queue.put("job").await.unwrap();
    zk.transaction()
        .receipts_in("/app/receipts")
        .create("/written", "")
        .commit_once()
        .await
        .unwrap();
    for path in ["/own", "/group", "/jobs/queue", "/app", "/"] {
        other.set(path, "checkpoint").await.unwrap();
    }
    other.create("/c").idempotent().await.unwrap();
    other.set_acl("/a", Acl::open()).await.unwrap();
    other.ensure_path("/b").await.unwrap();
    member.leave().await.unwrap();
    queue.consumer().pop().await.unwrap();
    drop((guards, queue));
    // Closing finishes the tidying.
    zk.close().await;
    for path in ["/partitions/7", "/own", "/group", "/"] {
        assert_eq!(other.get(path).await.unwrap().data, "checkpoint", "{path}");
    }
    assert!(names(&other, "/partitions/7").await.is_empty());
    // Nor are they containers, which the server would have taken by the time that it takes this one.
    let child = other.create("/container/child").with_container_parents().await.unwrap();
    other.delete(child.path).await.unwrap();
    until_gone(&other, "/container").await;
    for path in ["/partitions/7", "/own", "/group", "/jobs/queue", "/app", "/a", "/b", "/c"] {
        assert!(other.exists(path).await.unwrap().is_some(), "{path}");
    }
}

#[tokio::test]
async fn what_is_stored_at_the_root_of_a_namespace_stays() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.set("/", "schema=7").await.unwrap();
    lock_and_release(&zk, PATH).await;
    let child = zk.create("/container/child").with_container_parents().await.unwrap();
    zk.delete(child.path).await.unwrap();
    until_gone(&zk, PATH).await;
    until_gone(&zk, "/container").await;
    assert_eq!(zk.get("/").await.unwrap().data, "schema=7");
}

#[tokio::test]
async fn every_recipe_leaves_nothing_of_the_paths_that_it_made() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    other.create("/top").await.unwrap();
    drop(Mutex::new(&zk, "/top/a/b/lock").unwrap().lock().await.unwrap());
    drop(Semaphore::new(&zk, "/top/s/permits", 2).unwrap().acquire(2).await.unwrap());
    let barrier = Barrier::new(&zk, "/top/barriers/one").unwrap();
    barrier.set().await.unwrap();
    barrier.remove().await.unwrap();
    let double = DoubleBarrier::new(&zk, "/top/rounds/17", 1).unwrap();
    double.enter().await.unwrap().leave().await.unwrap();
    GroupMember::join(&zk, "/top/groups/g", "me", "").await.unwrap().leave().await.unwrap();
    let queue = SimpleQueue::new(&zk, "/top/queues/q").unwrap();
    queue.put("job").await.unwrap();
    queue.consumer().take().await.unwrap().ack().await.unwrap();
    drop(queue);
    eventually("only the user's node is left", async || names(&other, "/top").await.is_empty())
        .await;
}

#[tokio::test]
async fn the_next_client_sweeps_what_a_crash_left_and_spares_the_users_nodes() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/keys/empty").with_parents().await.unwrap();
    zk.create("/keys/full").data("kept").await.unwrap();
    zk.create("/keys/emptied").data("x").await.unwrap();
    zk.set("/keys/emptied", "").await.unwrap();
    let keys = (0..300).map(|key| format!("/keys/{key}{}", ["", "/deep/lock"][key % 2]));
    crash_holding(&site, keys).await;
    zk.set("/keys/0", "kept").await.unwrap();
    assert_eq!(names(&zk, "/keys").await.len(), 303);

    lock_and_release(&zk, "/keys/new").await;
    let is_swept = async || names(&zk, "/keys").await == ["0", "emptied", "empty", "full"];
    eventually("only the user's nodes are left", is_swept).await;
}

#[tokio::test]
async fn a_program_that_exits_after_its_release_removes_what_its_last_run_left() {
    let site = Site::new().await;
    let other = site.client().await;
    other.create("/keys").await.unwrap();
    for run in 0..5 {
        let zk = site.client().await;
        lock_and_release(&zk, &format!("/keys/{run}")).await;
        zk.client().close().await;
    }
    let left = names(&other, "/keys").await;
    assert!(left.len() <= 2, "{left:?}");
}

#[tokio::test]
async fn a_late_deletion_spares_data_and_a_node_that_a_user_has_made_since() {
    for is_made_again in [false, true] {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        let deletion = proxy.on(Match::request(Op::Multi).path_contains("_probe-")).hold();
        lock_and_release(&zk, PATH).await;
        deletion.fired().await;
        if is_made_again {
            other.delete(PATH).await.unwrap();
            other.create(PATH).await.unwrap();
        }
        other.set(PATH, "kept").await.unwrap();
        deletion.release();
        zk.close().await;
        assert_eq!(other.get(PATH).await.unwrap().data, "kept");
    }
}

#[tokio::test]
async fn paths_whose_acl_forbids_the_mark_go_too() {
    let site = Site::new().await;
    let mut acl = Acl::open();
    acl[0].permissions = Permissions::READ | Permissions::CREATE | Permissions::DELETE;
    let builder = Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let zk = builder.acl_provider(acl).connect().await.unwrap();
    let guard = Mutex::new(&zk, "/a/lock").unwrap().lock().await.unwrap();
    assert!(zk.set("/a", "refused").await.is_err());
    guard.release().await.unwrap();
    until_gone(&zk, "/a").await;
}

#[tokio::test]
async fn a_lock_outlives_the_deletion_of_a_path_that_its_client_knew() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    other.ensure_path("/a/lock").await.unwrap();
    lock_and_release(&zk, "/a/lock").await;
    other.delete("/a").recursive().await.unwrap();
    let _guard = Mutex::new(&zk, "/a/lock").unwrap().lock().await.unwrap();
    assert!(is_temporary(&zk.exists("/a").await.unwrap().unwrap()));
}

#[tokio::test]
async fn new_paths_cost_no_more_round_trips() {
    // Each call has a client of its own, so that no earlier path is tidied while it is counted.
    let cost = async |call: &dyn Fn(Curator) -> JoinHandle<Guard>| {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let _lease = zk.session().lease().await.unwrap();
        proxy.delay(Duration::from_millis(50));
        proxy.clear_frames();
        let _guard = call(zk.clone()).await.unwrap();
        round_trips_to_hold(&proxy)
    };
    let mutex = |zk| {
        tokio::spawn(async move {
            Mutex::new(&zk, "/three/new/levels").unwrap().lock().await.unwrap().into()
        })
    };
    let permit = |zk| {
        tokio::spawn(async move { Semaphore::new(&zk, "/s", 5).unwrap().acquire(1).await.unwrap() })
    };
    let multi = |zk| {
        let add = |multi: MultiLock, key| multi.mutex(format!("/keys/{key}")).unwrap();
        let multi = (0..10).fold(MultiLock::new(&zk), add);
        tokio::spawn(async move { multi.lock().await.unwrap().into() })
    };
    // A slow machine can split a burst of requests and so add a round trip, but it cannot save one.
    eventually("a mutex takes one round trip", async || cost(&mutex).await == 1).await;
    eventually("a permit takes two", async || cost(&permit).await == 2).await;
    eventually("a multi-lock takes one", async || cost(&multi).await == 1).await;
}

/// The round trips up to the answer to the last listing. Those that follow set the guard's watches,
/// or confirm a multi-lock.
fn round_trips_to_hold(proxy: &Proxy) -> usize {
    let mut frames = proxy.frames();
    frames.retain(|frame| !frame.paths.is_empty() && frame.path() != Some("/"));
    let is_listing = |frame: &curator_test::Frame| frame.op == Op::GetChildren;
    let last_create = frames.iter().rposition(|frame| frame.op == Op::Create).unwrap();
    frames.truncate(last_create + frames[last_create..].iter().position(is_listing).unwrap() + 1);
    frames.dedup_by_key(|frame| frame.direction);
    frames.iter().filter(|frame| Match::requests().matches(frame)).count()
}

#[tokio::test]
async fn a_busy_path_is_made_once() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    zk.create("/elsewhere").mode(CreateMode::Ephemeral).await.unwrap();
    let mut guard = super::mutex::lock(&zk).await.unwrap();
    proxy.clear_frames();
    for _ in 0..20 {
        drop(guard);
        guard = super::mutex::lock(&zk).await.unwrap();
    }
    let count = |op| proxy.count(Match::request(op).path_contains(PATH));
    assert_eq!([Op::Create, Op::Delete, Op::Multi].map(count), [20, 20, 0]);
}
