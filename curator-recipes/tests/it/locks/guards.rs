//! What a holder is told, and what it can still do.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use curator_recipes::guard::{ExclusiveGuard, Guard, Lost};
use curator_recipes::leader::{Candidacy, Leadership};
use curator_recipes::locks::{MultiGuard, Mutex, WriteGuard, revoke};
use curator_recipes::{Acl, ErrorKind, Outcome, Permissions, SessionEnd};
use futures::{FutureExt, StreamExt};

use super::mutex::{is_free, lock};
use super::*;

const _: () = {
    const fn can_be_shared<T: Send + Sync + 'static>() {}
    const fn can_be_stored<T: serde::Serialize + serde::de::DeserializeOwned>() {}
    can_be_stored::<curator_recipes::guard::FencingToken>();
    can_be_shared::<(Guard, ExclusiveGuard, WriteGuard, MultiGuard, Leadership, Candidacy)>();
};

/// python-zk/kazoo#555
#[tokio::test]
async fn a_holder_that_never_polls_learns_that_its_node_is_gone() {
    let counts = curator_test::Counts::default();
    let _recording = counts.record_this_thread();
    let site = Site::new().await;
    let (zk, operator) = (site.client().await, site.client().await);
    let guard = lock(&zk).await.unwrap();
    // A change of its data must not use up the watch.
    until_watches(&site, 1).await;
    operator.set(node_of(&guard), "a note").await.unwrap();
    until_watches(&site, 1).await;
    assert!(guard.is_held());
    operator.delete(node_of(&guard)).await.unwrap();
    eventually("the holder knows", async || !guard.is_held()).await;
    assert_eq!(guard.lost().now_or_never(), Some(Lost::NodeDeleted));
    guard.release().await.unwrap();
    lock(&zk).await.unwrap().release().await.unwrap();
    assert_eq!(counts.get("curator_guards_lost_total"), Some(1), "a release is no loss");
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_deletion_is_noticed_even_if_the_watch_was_lost_on_its_way() {
    let site = Site::new().await;
    let ((zk, proxy), operator) = (site.proxied_client().await, site.client().await);
    let watch = proxy.on(Match::request(Op::Exists)).hold();
    let guard = lock(&zk).await.unwrap();
    watch.fired().await;
    operator.delete(node_of(&guard)).await.unwrap();
    proxy.cut();
    drop(watch);
    eventually("the holder knows", async || guard.time_left() == Err(Lost::NodeDeleted)).await;
}

#[tokio::test]
async fn a_guard_whose_node_cannot_be_watched_is_lost() {
    let site = Site::new().await;
    let ((zk, proxy), operator) = (site.proxied_client().await, site.client().await);
    let mut errors = zk.background_errors();
    let watch = proxy.on(Match::request(Op::Exists)).hold();
    let guard = lock(&zk).await.unwrap();
    let mut unreadable = Acl::open();
    unreadable[0].permissions = Permissions::ADMIN;
    operator.set_acl(node_of(&guard), unreadable).await.unwrap();
    watch.release();
    if !site.server.hides_unreadable_nodes().await {
        // An older server lets the holder watch a node that it may not read.
        operator.delete(node_of(&guard)).await.unwrap();
        return assert_eq!(within("the holder is told", guard.lost()).await, Lost::NodeDeleted);
    }
    assert_eq!(within("the holder is told", guard.lost()).await, Lost::Unwatchable);
    assert_eq!(errors.next().await.unwrap().unwrap().kind(), ErrorKind::NoAuth);
}

/// CURATOR-604
#[tokio::test]
async fn an_expired_holder_is_told_and_can_neither_write_nor_enter_again() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    zk.create("/data").data("old").await.unwrap();
    let mutex = Mutex::new(&zk, PATH).unwrap();
    let guard = Arc::new(mutex.lock().await.unwrap());
    let listeners =
        [guard.clone(), guard.clone()].map(|guard| tokio::spawn(async move { guard.lost().await }));
    let rival = enqueue(&zk, lock(&other)).await;
    site.expire(&zk).await;
    let rival = granted(rival).await;
    for listener in listeners {
        let lost = within("every listener is told", listener).await.unwrap();
        assert!(matches!(lost, Lost::SessionEnded(SessionEnd::Expired) | Lost::NodeDeleted));
    }
    let refused = guard.transaction().set("/data", "stale").commit().await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::GuardLost);
    assert!(mutex.try_lock().await.unwrap().is_none());
    rival.transaction().set("/data", "new").commit().await.unwrap();
    assert_eq!(zk.get("/data").await.unwrap().data, "new");
}

#[tokio::test]
async fn the_server_refuses_a_guarded_write_that_arrives_after_the_loss() {
    let site = Site::new().await;
    let ((zk, proxy), operator) = (site.proxied_client().await, site.client().await);
    let guard = lock(&zk).await.unwrap();
    let delayed = proxy.on(Match::request(Op::Multi).path_contains("/late")).hold();
    let write = guard.transaction().create("/late", "").commit();
    delayed.fired().await;
    operator.delete(node_of(&guard)).await.unwrap();
    delayed.release();
    let error = write.await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::GuardLost, Outcome::Refused));
    assert_eq!(operator.exists("/late").await.unwrap(), None);
}

#[tokio::test]
async fn run_returns_the_output_and_never_polls_after_the_loss() {
    let site = Site::new().await;
    let zk = site.client().await;
    let guard = lock(&zk).await.unwrap();
    assert_eq!(guard.run(async { 7 }).await, Ok(7));
    let work = async {
        zk.delete(node_of(&guard)).await.unwrap();
        pending::<()>().await;
    };
    assert_eq!(within("the work is dropped", guard.run(work)).await, Err(Lost::NodeDeleted));
    let polls = AtomicUsize::new(0);
    let late = guard.run(async { polls.fetch_add(1, Ordering::Relaxed) }).await;
    assert_eq!((late, polls.into_inner()), (Err(Lost::NodeDeleted), 0));
}

#[tokio::test]
async fn work_that_blocks_the_runtime_past_the_lease_is_reported() {
    let site = Site::new().await;
    let (zk, _proxy) = hasty_client(&site).await;
    let guard = lock(&zk).await.unwrap();
    let blocking = async { std::thread::sleep(guard.time_left().unwrap_or_default()) };
    assert_eq!(guard.run(blocking).await, Err(Lost::Lapsed));
}

#[tokio::test]
async fn work_on_an_item_that_blocks_the_runtime_past_the_lease_is_reported() {
    let site = Site::new().await;
    let (zk, _proxy) = hasty_client(&site).await;
    let queue = curator_recipes::queues::FifoQueue::new(&zk, "/q").unwrap();
    queue.put("a").await.unwrap();
    let item = queue.consumer().take().await.unwrap();
    let blocking = async { std::thread::sleep(item.time_left().unwrap_or_default()) };
    assert_eq!(item.run(blocking).await, Err(Lost::Lapsed));
}

#[tokio::test]
async fn a_reconnect_within_the_lease_costs_nothing() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let guard = lock(&zk).await.unwrap();
    proxy.cut();
    eventually("the client is back", async || proxy.accepted() == 2).await;
    guard.transaction().create("/written", "").commit_once().await.unwrap();
    assert!(guard.time_left().unwrap() <= zk.session().timeout().unwrap() / 2);
    assert!(!is_free(&zk).await);
}

#[tokio::test]
async fn a_lapsed_guard_makes_way_even_if_its_session_lives_and_it_is_never_dropped() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (hasty_client(&site).await, site.client().await);
    let (guard, session) = (lock(&zk).await.unwrap(), zk.session());
    let rival = enqueue(&other, lock(&other)).await;
    // Every handshake renews the session, but no heartbeat is confirmed.
    let heartbeats = proxy.on(Match::request(Op::Multi)).always().discard();
    assert_eq!(within("the lease lapses", guard.lost()).await, Lost::Lapsed);
    assert!(!rival.is_finished());
    drop(heartbeats);
    let _rival = granted(rival).await;
    let was_deleted = proxy.count(Match::request(Op::Delete)) > 0;
    assert!(was_deleted || session.barrier().await.is_err(), "neither deleted nor expired");
    assert_eq!(guard.time_left(), Err(Lost::Lapsed));
}

#[tokio::test]
async fn a_revocation_is_heard_and_forces_nothing() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let guard = lock(&zk).await.unwrap();
    let node = participants(&other, PATH).await.unwrap().remove(0).node;
    let read = proxy.on(Match::reply(Op::GetData)).observe();
    other.set(&node, "__REVOKE__ me not").await.unwrap();
    let has_read = async {
        read.fired().await;
        zk.sync("/").await.unwrap();
    };
    pending_until("the holder has read the data", guard.revocation_requested(), has_read).await;
    assert!(revoke(&other, &node).await.unwrap());
    within("the holder hears", guard.revocation_requested()).await.unwrap();
    assert!(guard.is_held() && !is_free(&other).await);

    // A request to a waiter is there when it holds.
    let waiter = enqueue(&zk, lock(&zk)).await;
    assert!(revoke(&other, &participants(&other, PATH).await.unwrap()[1].node).await.unwrap());
    guard.release().await.unwrap();
    within("the next holder hears", granted(waiter).await.revocation_requested()).await.unwrap();
    assert!(!revoke(&other, &node).await.unwrap());
}

#[tokio::test]
async fn closing_the_client_tells_holders_and_ends_waits() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let guard = lock(&zk).await.unwrap();
    let waiter = enqueue(&zk, lock(&zk)).await;
    zk.close().await;
    assert_eq!(guard.time_left(), Err(Lost::SessionEnded(SessionEnd::Closed)));
    let ended = within("the wait ends", waiter).await.unwrap();
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(lock(&zk).await.unwrap_err().kind(), ErrorKind::Closed);
    guard.release().await.unwrap();
    within("the lock is free", lock(&other)).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_guard_keeps_its_client_open_and_can_be_dropped_on_any_thread() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let guard = lock(&zk).await.unwrap();
    drop(zk);
    guard.transaction().create("/written", "").commit().await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    eventually("the client closes", async || proxy.open() == 0).await;
    assert_eq!(proxy.count(Match::request(Op::Delete).path_contains(PATH)), 1);
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_guard_that_nobody_awaits_still_notices_the_deletion_of_its_node() {
    let site = Site::new().await;
    let zk = site.client().await;
    let guard = lock(&zk).await.unwrap();
    zk.delete(node_of(&guard)).await.unwrap();
    eventually("it is lost", async || guard.time_left() == Err(Lost::NodeDeleted)).await;
}
