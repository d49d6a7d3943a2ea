//! The semaphore and the semaphore mutex.

use curator_recipes::guard::{Guard, Lost};
use curator_recipes::locks::{Mutex, Semaphore, SemaphoreMutex};
use curator_recipes::values::SharedCount;
use curator_recipes::{Acl, ErrorKind, Permissions, Result};
use futures::future::join_all;

use super::*;

fn semaphore(zk: &Curator, limit: usize) -> Semaphore {
    Semaphore::new(zk, PATH, limit).unwrap()
}

async fn acquire(semaphore: Semaphore, id: &str, permits: usize) -> Result<Guard> {
    semaphore.data(id).acquire(permits).await
}

#[tokio::test]
async fn permits_are_limited_and_granted_in_order() {
    let site = Site::new().await;
    let zk = site.client().await;
    let three = semaphore(&zk, 3);
    let two = acquire(three.clone(), "a", 2).await.unwrap();
    assert!(three.try_acquire(2).await.unwrap().is_none());
    assert_eq!(line_up(&zk).await, ["*a", "*a"]);
    let big = enqueue(&zk, acquire(three.clone(), "b", 2)).await;
    let small = tokio::spawn(acquire(three.clone(), "c", 1));
    until_line_up(&zk, &["*a", "*a", "b", "b", "c"]).await;
    assert!(three.try_acquire(1).await.unwrap().is_none(), "a try overtook a waiter");
    assert_eq!(three.acquire_until(1, BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert!(!big.is_finished() && !small.is_finished());
    drop(two);
    let guards = (granted(big).await, granted(small).await);
    until_line_up(&zk, &["*b", "*b", "*c"]).await;
    drop(guards);
    assert_clean(&site).await;
}

#[tokio::test]
async fn holders_are_told_from_a_waiter_of_their_session_that_queued_with_them() {
    let site = Site::new().await;
    let zk = site.client().await;
    let gate = Mutex::new(&zk, "/lock/locks").unwrap().lock().await.unwrap();
    let mut callers = Vec::new();
    for (id, permits) in [("a", 2), ("b", 1), ("c", 2)] {
        callers.push(tokio::spawn(acquire(semaphore(&zk, 4), id, permits)));
        until_queued(&zk, "/lock/locks", callers.len() + 1).await;
    }
    drop(gate);
    until_line_up(&zk, &["*a", "*a", "*b", "c", "c"]).await;
}

/// Starts a waiter for one permit behind a proxy, and returns once it watches the node ahead of it.
async fn at_the_gate(site: &Site) -> (Proxy, JoinHandle<Result<Guard>>) {
    let (zk, proxy) = site.proxied_client().await;
    zk.ensure_path("/lock/leases").await.unwrap();
    let watch = proxy.on(Match::reply(Op::GetData)).observe();
    let waiter = tokio::spawn(acquire(semaphore(&zk, 4), "waiter", 1));
    watch.fired().await;
    (proxy, waiter)
}

#[tokio::test]
async fn a_waiter_creates_its_permit_together_with_its_last_read_of_the_gate() {
    let site = Site::new().await;
    let zk = site.client().await;
    let gate = Mutex::new(&zk, "/lock/locks").unwrap().lock().await.unwrap();
    let (proxy, mut waiter) = at_the_gate(&site).await;
    let read = proxy.on(Match::reply(Op::Exists)).hold();
    gate.release().await.unwrap();
    read.fired().await;
    let has_permit = async || zk.children("/lock/leases").await.unwrap().names.len() == 1;
    let created = eventually("the permit's node exists", has_permit);
    curator_test::pending_until("the waiter", &mut waiter, created).await;
    drop(read);
    granted(waiter).await.release().await.unwrap();
}

#[tokio::test]
async fn a_waiter_that_is_not_first_at_the_gate_gives_its_permit_back() {
    let site = Site::new().await;
    let zk = site.client().await;
    let gate = Mutex::new(&zk, "/lock/locks").unwrap().lock().await.unwrap();
    let ((_first_proxy, leaver), (proxy, mut waiter)) =
        (at_the_gate(&site).await, at_the_gate(&site).await);
    let created = proxy.on(Match::requests().path_contains("lease-")).observe();
    let waits_again = proxy.on(Match::reply(Op::GetData)).observe();
    leaver.abort();
    let both = async { tokio::join!(created.fired(), waits_again.fired()) };
    curator_test::pending_until("the waiter", &mut waiter, both).await;
    let is_deleted = async || zk.children("/lock/leases").await.unwrap().names.is_empty();
    curator_test::pending_until("the waiter", &mut waiter, eventually("it is unused", is_deleted))
        .await;
    gate.release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
    assert_clean(&site).await;
}

#[tokio::test]
async fn callers_that_each_want_most_of_the_permits_do_not_deadlock() {
    let site = Site::new().await;
    // A dropped guard's permits go one by one, and the first to go lets the next caller in.
    let returned = parking_lot::Mutex::new(Vec::new());
    let turns = async |_| {
        let semaphore = semaphore(&site.client().await, 3);
        for _ in 0..5 {
            let guard = semaphore.acquire(2).await.unwrap();
            let leaving: Vec<ZPath> = returned.lock().clone();
            let mut holders = semaphore.participants().await.unwrap();
            holders.retain(|one| one.is_holder && !leaving.contains(&one.node));
            assert!(holders.iter().map(|one| &one.node).eq(guard.nodes()), "{holders:?}");
            returned.lock().extend(guard.nodes().cloned());
        }
    };
    within("all have had their turns", join_all((0..4).map(turns))).await;
}

#[tokio::test]
async fn tries_that_meet_at_the_gate_get_exactly_the_free_permits() {
    let site = Site::new().await;
    let semaphore = semaphore(&site.client().await, 4);
    let tries = join_all((0..7).map(|_| semaphore.try_acquire(1))).await;
    assert_eq!(tries.iter().filter(|tried| tried.as_ref().unwrap().is_some()).count(), 4);
    drop(tries);
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_try_does_not_wait_for_a_contender_that_is_stuck_at_the_gate() {
    let site = Site::new().await;
    let ((zk, _proxy), other) = (hasty_client(&site).await, site.client().await);
    let _stuck = Mutex::new(&other, "/lock/locks").unwrap().lock().await.unwrap();
    assert!(within("it gives up", semaphore(&zk, 2).try_acquire(1)).await.unwrap().is_none());
    until_queued(&other, "/lock/locks", 1).await;
}

#[tokio::test]
async fn impossible_requests_are_refused_at_once() {
    let zk = Site::new().await.client().await;
    assert_eq!(Semaphore::new(&zk, PATH, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    for (limit, permits) in [(3, 0), (3, 4), (usize::MAX, Semaphore::MAX_AT_ONCE + 1)] {
        let error = semaphore(&zk, limit).acquire(permits).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

#[tokio::test]
async fn a_shared_limit_is_followed_up_and_down() {
    let site = Site::new().await;
    let zk = site.client().await;
    let remote = SharedCount::start(&site.client().await, "/limit", 1).await.unwrap();
    let local = SharedCount::start(&zk, "/limit", 0).await.unwrap();
    let semaphore = Semaphore::with_shared_limit(&zk, PATH, local.clone()).unwrap();
    // A call for more than there are holds nobody up.
    let too_many = tokio::spawn(acquire(semaphore.clone(), "big", 3));
    let first = within("a permit is free", semaphore.acquire(1)).await.unwrap();
    let second = enqueue(&zk, acquire(semaphore.clone(), "second", 1)).await;
    remote.set(2).await.unwrap();
    let second = granted(second).await;

    local.set(-1).await.unwrap();
    assert!(first.is_held() && second.is_held());
    drop((first, second));
    assert!(semaphore.try_acquire(1).await.unwrap().is_none());
    remote.set(3).await.unwrap();
    let all = granted(too_many).await;
    assert_eq!(all.nodes().len(), 3);

    let waiter = enqueue(&zk, acquire(semaphore.clone(), "last", 1)).await;
    zk.delete("/limit").await.unwrap();
    assert_eq!(within("it fails", waiter).await.unwrap().unwrap_err().kind(), ErrorKind::NoNode);
}

#[tokio::test]
async fn free_permits_cost_two_round_trips_and_a_return_wakes_one_waiter() {
    let site = Site::new().await;
    let clients = join_all([(); 3].map(|()| site.proxied_client())).await;
    let (zk, proxy) = &clients[0];
    zk.ensure_path("/lock/locks").await.unwrap();
    zk.ensure_path("/lock/leases").await.unwrap();
    proxy.delay(Duration::from_millis(20));
    proxy.clear_frames();
    let holder = semaphore(zk, 2).acquire(2).await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    proxy.heal();

    let first = enqueue(zk, acquire(semaphore(&clients[1].0, 2), "first", 2)).await;
    let _second = tokio::spawn(acquire(semaphore(&clients[2].0, 2), "second", 2));
    until_queued(zk, PATH, 5).await;
    // The holder watches its two permits, and both waiters the node at the gate.
    until_watches(&site, 4).await;
    clients[2].1.clear_frames();
    let leaving_the_gate = clients[1].1.on(Match::request(Op::Delete)).hold();
    holder.release().await.unwrap();
    let _first = granted(first).await;
    assert_eq!(events(&clients[2]).await, 0);
    leaving_the_gate.release();
}

/// CURATOR-335
#[tokio::test]
async fn a_failure_after_the_permit_is_made_removes_it_and_leaves_the_gate() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut unlistable = Acl::open();
    unlistable[0].permissions = Permissions::CREATE | Permissions::DELETE;
    zk.create("/lock/leases").acl(unlistable).with_parents().await.unwrap();
    assert_eq!(semaphore(&zk, 2).acquire(2).await.unwrap_err().kind(), ErrorKind::NoAuth);
    assert_clean(&site).await;
}

#[tokio::test]
async fn losing_one_permit_loses_the_guard() {
    let site = Site::new().await;
    let zk = site.client().await;
    let guard = semaphore(&zk, 2).acquire(2).await.unwrap();
    zk.delete(guard.nodes().last().unwrap()).await.unwrap();
    assert_eq!(within("the holder is told", guard.lost()).await, Lost::NodeDeleted);
    drop(guard);
    assert_clean(&site).await;
}

#[tokio::test]
async fn waiters_do_not_deadlock_when_the_node_at_the_gate_is_deleted() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = acquire(semaphore(&zk, 1), "holder", 1).await.unwrap();
    let first = enqueue(&zk, acquire(semaphore(&zk, 1), "first", 1)).await;
    let second = tokio::spawn(acquire(semaphore(&zk, 1), "second", 1));
    until_line_up(&zk, &["*holder", "first", "second"]).await;
    zk.delete(&participants(&zk, "/lock/locks").await.unwrap()[0].node).await.unwrap();
    until_line_up(&zk, &["*holder", "second", "first"]).await;
    drop(holder);
    drop(granted(second).await);
    drop(granted(first).await);
}

#[tokio::test]
async fn a_semaphore_mutex_has_one_holder_and_rising_tokens() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mutex = SemaphoreMutex::new(&zk, PATH).unwrap().data("me");
    let first = mutex.try_lock().await.unwrap().unwrap();
    assert!(node_of(&first).starts_with("/lock/leases/_c_"));
    assert!(mutex.try_lock().await.unwrap().is_none());
    assert_eq!(mutex.lock_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    until_line_up(&zk, &["*me"]).await;
    let token = first.fencing_token();
    first.release().await.unwrap();
    assert!(mutex.lock().await.unwrap().fencing_token() > token);
}
