//! A waiter whose node was deleted must not hold, even if no event has told it of the deletion.
//!
//! These tests show why a waiter reads its own node after the node ahead has gone. A watch on its
//! own node would save that round trip, but a silent watch does not prove that the node exists.

use curator_recipes::locks::{ExclusiveGuard, Mutex};
use curator_recipes::{Acl, CreateMode, Identity, Permissions, Result};

use super::*;

/// The only waiter of a mutex, behind a proxy. It has every reason to take a short cut: its last
/// wait was short, its link is slow, and it can get a lease without a request.
struct NextInLine {
    site: Site,
    zk: Curator,
    proxy: Proxy,
    /// The client that owns `holder`.
    operator: Curator,
    holder: ZPath,
    /// The node of `waiter`.
    own: ZPath,
    waiter: JoinHandle<Result<ExclusiveGuard>>,
}

impl NextInLine {
    async fn new() -> Self {
        let site = Site::new().await;
        let ((zk, proxy), operator) = (site.proxied_client().await, site.client().await);
        proxy.delay(Duration::from_millis(1));
        let mutex = Mutex::new(&zk, PATH).unwrap();
        let queue_behind_holder = async || {
            let create = operator.create("/lock/lock-").mode(CreateMode::EphemeralSequential);
            let holder = create.with_parents().await.unwrap().path;
            let (mutex, watch) = (mutex.clone(), proxy.on(Match::reply(Op::GetData)).observe());
            let waiter = tokio::spawn(async move { mutex.lock().await });
            watch.fired().await;
            (holder, waiter)
        };
        let (holder, waiter) = queue_behind_holder().await;
        operator.delete(holder).await.unwrap();
        granted(waiter).await.release().await.unwrap();

        let (holder, waiter) = queue_behind_holder().await;
        zk.sync("/").await.unwrap();
        let own = participants(&operator, PATH).await.unwrap().remove(1).node;
        Self { site, zk, proxy, operator, holder, own, waiter }
    }

    async fn assert_queues_again(self) {
        let guard = granted(self.waiter).await;
        assert_ne!(node_of(&guard), self.own, "the waiter holds with a deleted node");
        guard.release().await.unwrap();
        assert_clean(&self.site).await;
        self.zk.close().await;
    }
}

/// A recursive delete does this. The server sends one event for each node, in separate messages.
#[tokio::test]
async fn a_waiter_queues_again_if_one_transaction_deletes_the_holder_and_the_waiter() {
    let next = NextInLine::new().await;
    let own_event = Match::reply(Op::WatchEvent).path_contains(next.own.name());
    let _late = next.proxy.on(own_event).hold();
    let both = next.operator.transaction().delete(&next.holder).delete(&next.own);
    both.commit().await.unwrap();
    next.assert_queues_again().await;
}

/// The server sends no event for a node that the client may not read.
#[tokio::test]
async fn a_waiter_queues_again_if_an_acl_hides_the_deletion_of_its_node() {
    let next = NextInLine::new().await;
    let unreadable = vec![Acl::new(Permissions::ADMIN, Identity::ANYONE)];
    next.operator.set_acl(&next.own, unreadable).await.unwrap();
    next.operator.delete(&next.own).await.unwrap();
    next.operator.delete(&next.holder).await.unwrap();
    next.assert_queues_again().await;
}
