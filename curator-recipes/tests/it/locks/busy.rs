//! A waiter that looks ahead: it holds without a further request, and only when that is safe.

use curator_recipes::locks::{ExclusiveGuard, Mutex};
use curator_recipes::{CreateMode, Result};
use curator_test::Direction;

use super::mutex::lock;
use super::*;

/// A waiter behind a proxy that has looked ahead, and now watches its own node and the one before.
struct NextInLine {
    site: Site,
    zk: Curator,
    proxy: Proxy,
    /// The client that owns the nodes ahead.
    other: Curator,
    /// The nodes that are still ahead, in their order.
    ahead: Vec<ZPath>,
    waiter: JoinHandle<Result<ExclusiveGuard>>,
}

impl NextInLine {
    /// Queues behind `count` nodes, of which the second nearest then goes.
    async fn behind(count: usize) -> Self {
        // On a slow machine the first wait may be too long for the mutex to count as busy.
        eventually_some("the waiter looks ahead", async || Self::attempt(count).await).await
    }

    async fn attempt(count: usize) -> Option<Self> {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        proxy.delay(Duration::from_millis(1));
        let mutex = Mutex::new(&zk, PATH).unwrap();
        let queue_behind = async |count| {
            let mut ahead = Vec::new();
            for _ in 0..count {
                // These names sort before ours, so after a reconnect their events come first.
                let create = other.create("/lock/A-lock-").mode(CreateMode::EphemeralSequential);
                ahead.push(create.with_parents().await.unwrap().path);
            }
            let (mutex, watch) = (mutex.clone(), proxy.on(Match::reply(Op::GetData)).observe());
            let waiter = tokio::spawn(async move { mutex.lock().await });
            watch.fired().await;
            (ahead, waiter)
        };
        let (ahead, waiter) = queue_behind(1).await;
        other.delete(&ahead[0]).await.unwrap();
        granted(waiter).await.release().await.unwrap();

        let (mut ahead, waiter) = queue_behind(count).await;
        let watched = async || {
            zk.exists(PATH).await.unwrap();
            site.server.watches_of(zk.session().id().unwrap().0).await
        };
        if count > 1 {
            let second = ahead.remove(count - 2);
            watched().await.iter().find(|(_, path)| path.ends_with(second.name()))?;
            let next_watch = proxy.on(Match::reply(Op::GetData)).observe();
            other.delete(second).await.unwrap();
            next_watch.fired().await;
        }
        let has_looked_ahead = watched().await.len() == 2;
        // A recent commit makes a lease available without a request.
        zk.sync("/").await.unwrap();
        has_looked_ahead.then_some(Self { site, zk, proxy, other, ahead, waiter })
    }
}

#[tokio::test]
async fn a_busy_mutex_is_handed_over_without_a_request() {
    for count in [1, 2] {
        let NextInLine { site, zk, proxy, other, ahead, waiter } = NextInLine::behind(count).await;
        // A lease that is held stays available, however slow the machine is.
        let _lease = zk.session().lease().await.unwrap();
        let reads = |frame: &curator_test::Frame| matches!(frame.op, Op::GetChildren | Op::Exists);
        let unanswered = proxy.on(Match::requests().when(reads)).hold();
        other.delete(&ahead[0]).await.unwrap();
        let guard = granted(waiter).await;
        drop(unanswered);
        guard.release().await.unwrap();
        assert_clean(&site).await;
    }
}

#[tokio::test]
async fn a_waiter_that_looks_ahead_does_not_take_the_leaving_of_two_others_for_the_lock() {
    let NextInLine { site, zk: _zk, proxy, other, ahead, mut waiter } = NextInLine::behind(3).await;
    let watch = proxy.on(Match::reply(Op::GetData).path_contains(ahead[0].name())).observe();
    other.delete(&ahead[1]).await.unwrap();
    pending_until("it watches the holder", &mut waiter, watch.fired()).await;
    other.delete(&ahead[0]).await.unwrap();
    drop(granted(waiter).await);
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_waiter_that_looks_ahead_queues_again_if_its_node_was_deleted() {
    for is_cut_off in [false, true] {
        let NextInLine { site, zk, proxy, other, ahead, mut waiter } = NextInLine::behind(1).await;
        let _lease = zk.session().lease().await.unwrap();
        let own = participants(&other, PATH).await.unwrap().remove(1).node;
        if is_cut_off {
            proxy.silence_only(Direction::ToClient);
        }
        other.delete(&own).await.unwrap();
        other.delete(&ahead[0]).await.unwrap();
        if is_cut_off {
            // The event for the node ahead arrives alone, and that for the waiter's node does not.
            let late = proxy.on(Match::reply(Op::WatchEvent).path_contains(own.name())).hold();
            let read = proxy.on(Match::request(Op::GetChildren)).observe();
            proxy.cut();
            proxy.heal();
            pending_until("it reads the queue", &mut waiter, read.fired()).await;
            drop(late);
        }
        let guard = granted(waiter).await;
        assert_ne!(node_of(&guard), own);
        drop(guard);
        drop(lock(&other).await.unwrap());
        assert_clean(&site).await;
    }
}
