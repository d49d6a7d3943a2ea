//! What a turn costs among many contenders, and that sharing listings never admits two.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use curator_recipes::locks::{Mutex, RwLock, Semaphore};
use curator_recipes::{CreateMode, ErrorKind};
use futures::future::join_all;
use tokio::sync::Barrier;
use tokio::task::JoinSet;

use super::mutex::lock;
use super::*;

fn bytes_received(proxy: &Proxy) -> usize {
    let replies = proxy.frames().into_iter().filter(|frame| Match::replies().matches(frame));
    replies.map(|frame| frame.body.len()).sum()
}

/// Checks that one `turn`, with its joining, costs about as much in either crowd.
async fn check_flat<F>(crowds: [usize; 2], turn: impl Fn(Curator, Arc<Barrier>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut costs = Vec::new();
    for tasks in crowds {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let all = Arc::new(Barrier::new(tasks));
        let mut turns: JoinSet<_> = (0..tasks).map(|_| turn(zk.clone(), all.clone())).collect();
        // However slow the machine is, some turn ends before the test's patience does.
        while within("a task has its turn", turns.join_next()).await.transpose().unwrap().is_some()
        {
        }
        assert_clean(&site).await;
        costs.push((bytes_received(&proxy) / tasks, proxy.count(Match::requests()) / tasks));
    }
    let [(small, few), (large, many)] = costs[..] else { unreachable!() };
    println!("bytes and requests for a turn among {crowds:?}: {costs:?}");
    assert!(large <= 2 * small && many <= 2 * few && large < 3000, "{costs:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_turn_at_a_mutex_costs_the_same_in_a_crowd() {
    check_flat([200, 2000], async |zk, _| drop(lock(&zk).await.unwrap())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_read_lock_costs_the_same_in_a_crowd() {
    check_flat([200, 2000], async |zk, all| {
        let _guard = RwLock::new(&zk, PATH).unwrap().read().await.unwrap();
        all.wait().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_permit_costs_the_same_in_a_crowd() {
    check_flat([100, 1000], async |zk, _| {
        drop(Semaphore::new(&zk, PATH, 5).unwrap().acquire(1).await.unwrap());
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_downgrade_costs_the_same_in_a_crowd() {
    check_flat([30, 300], async |zk, _| {
        let writing = RwLock::new(&zk, PATH).unwrap().write().await.unwrap();
        drop(writing.downgrade().await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn the_crowds_of_two_sessions_take_turns_in_order_and_list_seldom() {
    let site = Site::new().await;
    let clients = [site.proxied_client().await, site.proxied_client().await];
    let (holders, tokens) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    let turns = async |task: usize| {
        for _ in 0..3 {
            let guard = lock(&clients[task % 2].0).await.unwrap();
            assert_eq!(holders.fetch_add(1, Ordering::Relaxed), 0);
            tokens.lock().push(guard.fencing_token());
            clients[0].0.exists("/").await.unwrap();
            holders.fetch_sub(1, Ordering::Relaxed);
        }
    };
    join_all((0..200).map(turns)).await;
    assert!(tokens.lock().is_sorted());
    let listings = |(_, proxy): &(_, Proxy)| proxy.count(Match::request(Op::GetChildren));
    let listings: usize = clients.iter().map(listings).sum();
    assert!(listings < 100, "{listings} listings for 600 turns");
}

#[tokio::test]
async fn five_thousand_waiters_queue_in_their_order_and_leave_room_for_other_calls() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let unrelated = Mutex::new(&zk, "/unrelated").unwrap().lock().await.unwrap();
    // Unlike a guard, this node does not lapse on a slow machine.
    let holder = other.create("/lock/lock-").mode(CreateMode::EphemeralSequential);
    holder.with_parents().await.unwrap();
    proxy.clear_frames();
    let mutex = Mutex::new(&zk, PATH).unwrap();
    let wait = |id: usize| {
        let mutex = mutex.clone().data(id.to_string());
        tokio::spawn(async move { mutex.lock().await })
    };
    let waiters: Vec<_> = (0..5000).map(wait).collect();
    eventually("the first have come", async || proxy.count(Match::request(Op::Create)) > 0).await;
    let size = async || zk.exists(PATH).await.unwrap().unwrap().num_children;
    // A heartbeat is a commit like this one. Neither it nor a release waits for those still to come.
    let (before, confirmed) = (zk.exists(PATH).send(), zk.session().barrier());
    let node = node_of(&unrelated);
    drop(unrelated);
    confirmed.await.unwrap();
    assert!(zk.exists(node).await.unwrap().is_none());
    let came = size().await - before.await.unwrap().unwrap().num_children;
    assert!(came < 1000, "{came} waiters went first");
    while let queued @ ..5001 = size().await {
        eventually("more queue", async || size().await > queued).await;
    }

    // A read waits for the requests that are ahead of it, and for their replies.
    let (mut ahead, mut most_ahead) = (0_i32, 0);
    for frame in proxy.frames().iter().filter(|frame| !frame.paths.is_empty()) {
        ahead += if Match::requests().matches(frame) { 1 } else { -1 };
        most_ahead = most_ahead.max(ahead);
    }
    let bytes = bytes_received(&proxy);
    assert!(most_ahead <= 300 && bytes < 5000 * 1000, "{most_ahead} requests, {bytes} bytes");
    println!("{came} went first; at most {most_ahead} requests were under way; {bytes} bytes");
    let ids: Vec<usize> = line_up(&other).await[1..].iter().map(|id| id.parse().unwrap()).collect();
    assert!(ids.is_sorted());
    zk.close().await;
    drop(waiters);
}

/// CURATOR-621. Java's read node has a prefix of its own, and no earlier listing shows it.
#[tokio::test]
async fn a_crowd_waits_for_the_read_node_that_another_sessions_writer_has_left() {
    let site = Site::new().await;
    let ((zk, proxy), java) = (site.proxied_client().await, site.client().await);
    let create = java.create("/lock/_c_1-__WRIT__").mode(CreateMode::EphemeralSequential);
    let write = create.with_parents().await.unwrap().path;
    let rwlock = RwLock::new(&zk, PATH).unwrap();
    let mut writers = Vec::new();
    for _ in 0..3 {
        let rwlock = rwlock.clone();
        writers.push(enqueue(&zk, async move { rwlock.write().await }).await);
    }
    until_watches(&site, 3).await;
    let read = write.replace("_c_1-__WRIT__", "_c_2-__READ__");
    java.create(&read).mode(CreateMode::Ephemeral).await.unwrap();
    java.delete(write).await.unwrap();
    let session = zk.session().id().unwrap().0;
    let watches = async |node: &str| {
        site.server.watches_of(session).await.iter().any(|(_, path)| path.ends_with(node))
    };
    eventually("the first writer watches the read node", async || watches(&read).await).await;
    java.delete(read).await.unwrap();

    // The same for a writer of the crowd's own session.
    let writing = granted(writers.remove(0)).await;
    let watch = proxy.on(Match::reply(Op::GetData).path_contains("__READ__")).observe();
    let reading = writing.downgrade().await.unwrap();
    pending_until("the next writer watches the read node", &mut writers[0], watch.fired()).await;
    drop(reading);
    assert!(granted(writers.remove(0)).await.is_held());
}

#[tokio::test]
async fn a_reader_in_a_crowd_sees_the_writer_that_came_between_two_of_its_nodes() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let (ours, theirs) = (RwLock::new(&zk, PATH).unwrap(), RwLock::new(&other, PATH).unwrap());
    let _readers = join_all((0..10).map(|_| ours.read())).await;
    let _writer = enqueue(&zk, async move { theirs.write().await }).await;
    assert!(ours.try_read().await.unwrap().is_none());
    assert_eq!(ours.read_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn what_a_crowd_knew_of_a_deleted_path_says_nothing_of_the_new_one() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    other.ensure_path(PATH).await.unwrap();
    let lost = lock(&zk).await.unwrap();
    other.delete(PATH).recursive().await.unwrap();
    // The rival gets the number 0 again, so our next node has the number that follows our last.
    let rival = lock(&other).await.unwrap();
    assert!(node_of(&lost).ends_with("0000000000") && node_of(&rival).ends_with("0000000000"));
    assert!(Mutex::new(&zk, PATH).unwrap().try_lock().await.unwrap().is_none());
}

/// ZooKeeper 3.5 has no opcode from 22 on, but for authentication (100), setWatches (101) and SASL.
#[tokio::test]
async fn locks_and_elections_use_only_what_zookeeper_3_5_has() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let foreign = zk.create("/lock/x-").mode(CreateMode::EphemeralSequential).with_parents();
    let foreign = foreign.await.unwrap().path;
    let latch = curator_recipes::leader::LeaderLatch::new(&zk, PATH).unwrap();
    let mut leaders = curator_recipes::leader::LeaderObserver::new(&zk, PATH).unwrap().changes();
    futures::StreamExt::next(&mut leaders).await.unwrap().unwrap();
    let leader = enqueue(&zk, async move { latch.lead().await }).await;
    zk.delete(foreign).await.unwrap();
    granted(leader).await.transaction().create("/written", "").commit().await.unwrap();
    let semaphore = Semaphore::new(&zk, "/s", 2).unwrap();
    let permit = semaphore.acquire(1).await.unwrap();
    assert_eq!(semaphore.participants().await.unwrap().len(), 1);
    drop(permit);
    zk.close().await;
    let is_newer = |frame: &curator_test::Frame| matches!(frame.opcode, Some(22..100 | 103..));
    assert_eq!(proxy.count(Match::requests().when(is_newer)), 0);
}
