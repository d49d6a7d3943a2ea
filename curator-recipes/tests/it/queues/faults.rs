use std::time::Duration;

use curator_recipes::guard::Lost;
use curator_recipes::queues::SimpleQueue;
use curator_recipes::{Acl, Curator, ErrorKind, Identity, Permissions};
use curator_test::{Frame, Match, Op, Proxy, eventually, within};
use futures::FutureExt;
use futures::future::join3;
use tokio::task::JoinSet;

use super::{assert_no_claims, drain, fifo, take, text};
use crate::support::{Site, commit_to, drop_at, on_simulated_time};

/// A transaction that is cut off before or after the server, and whether its session then expires.
#[derive(Clone, Copy, Debug)]
struct Fault {
    is_applied: bool,
    expires: bool,
}

impl Fault {
    fn all() -> impl Iterator<Item = Self> {
        (0..4).map(|bits| Self { is_applied: bits & 1 == 0, expires: bits & 2 != 0 })
    }

    /// Lets the fault strike the first transaction of `call` that has `part` in a path.
    async fn strike<F: IntoFuture>(
        self,
        on: (&Site, &Curator, &Proxy),
        part: &str,
        call: F,
    ) -> F::Output {
        self.strike_after(0, on, part, call).await
    }

    /// Spares that many such transactions first.
    async fn strike_after<F: IntoFuture>(
        self,
        spared: usize,
        (site, zk, proxy): (&Site, &Curator, &Proxy),
        part: &str,
        call: F,
    ) -> F::Output {
        let request = Match::request(Op::Multi).path_contains(part);
        let rule =
            proxy.on(if self.is_applied { commit_to(part) } else { request }).skip(spared).cut();
        proxy.refuse();
        let recover = async {
            rule.fired().await;
            if self.expires {
                site.expire(zk).await;
            }
            proxy.accept();
        };
        tokio::join!(within("the call", call), recover).0
    }
}

#[tokio::test]
async fn a_put_that_is_cut_off_adds_its_items_once() {
    for fault in Fault::all() {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let queue = fifo(&zk).bounded(3);
        queue.put("a").await.unwrap();
        fault.strike((&site, &zk, &proxy), "queue-", queue.put_all(["b", "c"])).await.unwrap();
        let mut names = zk.children("/q").await.unwrap().names;
        names.sort();
        assert_eq!(names, ["queue-0000000000", "queue-0000000001", "queue-0000000002"]);
        assert_eq!(drain(&mut queue.consumer()).await, ["a", "b", "c"], "{fault:?}");
    }
}

#[tokio::test]
async fn a_put_that_cannot_be_looked_up_says_so() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    fifo(&zk).put("a").await.unwrap();
    let _lost = proxy.on(commit_to("queue-")).cut();
    proxy.refuse();
    // On a busy machine the time may be up before the write has left.
    let hasty = async || fifo(&zk).put("b").deadline(Duration::from_millis(500)).await;
    eventually("a put is in doubt", async || hasty().await.unwrap_err().may_have_written()).await;
}

#[tokio::test]
async fn a_claim_that_is_cut_off_keeps_the_items_turn() {
    for fault in Fault::all() {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let queue = fifo(&zk).lock_path("/locks").unwrap();
        queue.put_all(["a", "b"]).await.unwrap();
        let mut consumer = queue.consumer();
        let item = fault.strike((&site, &zk, &proxy), "/claim", consumer.take()).await.unwrap();
        assert_eq!(text(&item), "a", "{fault:?}");
        item.ack().await.unwrap();
        assert_eq!(drain(&mut consumer).await, ["b"]);
        assert_no_claims(&site).await;
    }
}

#[tokio::test]
async fn an_ack_that_is_cut_off_tells_what_became_of_the_item() {
    for fault in Fault::all() {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        fifo(&zk).put("a").await.unwrap();
        let mut consumer = fifo(&zk).consumer();
        let item = take(&mut consumer).await;
        let acked = fault.strike((&site, &zk, &proxy), "queue-", item.ack()).await;
        if fault.expires && !fault.is_applied {
            let error = acked.unwrap_err();
            assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::GuardLost, false));
            assert_eq!(drain(&mut consumer).await, ["a"]);
        } else {
            acked.unwrap();
            assert!(fifo(&zk).is_empty().await.unwrap(), "{fault:?}");
        }
    }
}

#[tokio::test]
async fn a_release_that_is_cut_off_succeeds_and_spares_the_next_claim() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&zk).put("a").await.unwrap();
    let item = take(&mut fifo(&zk).consumer()).await;
    let lost = proxy.on(commit_to("/claim")).cut();
    proxy.refuse();
    let take_over = async {
        lost.fired().await;
        let successor = take(&mut fifo(&other).consumer()).await;
        proxy.accept();
        successor
    };
    let (released, successor) = tokio::join!(within("the release", item.release()), take_over);
    released.unwrap();
    successor.ack().await.unwrap();
}

/// As when a paused observer or a virtual address delivers a request long after its connection broke.
#[tokio::test]
async fn a_late_copy_of_a_claim_or_a_release_is_refused() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&zk).put("a").await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    let lose = || proxy.on(Match::request(Op::Multi).path_contains("/claim")).cut();
    // Another request of ours makes way for the copy.
    let deliver = async |copy: Frame| {
        let swap = move |body: &mut Vec<u8>| *body = [&body[..4], &copy.body[4..]].concat();
        let _swap = proxy.on(Match::request(Op::Multi).path_contains("/carrier")).rewrite(swap);
        zk.transaction().delete("/carrier").commit().await.unwrap_err().kind()
    };

    let lost = lose();
    take(&mut consumer).await.release().await.unwrap();
    assert_eq!(deliver(lost.fired().await).await, ErrorKind::BadVersion);
    assert_no_claims(&site).await;

    let item = take(&mut consumer).await;
    let lost = lose();
    item.release().await.unwrap();
    let successor = take(&mut fifo(&other).consumer()).await;
    assert_eq!(deliver(lost.fired().await).await, ErrorKind::BadVersion);
    successor.ack().await.unwrap();
}

/// A queue with one item, whose clients may make no slot.
async fn without_slots(site: &Site) -> (Curator, Proxy, Curator) {
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&other).put("a").await.unwrap();
    for closed in ["/_receipts", "/"] {
        other.set_acl(closed, vec![Acl::new(Permissions::READ, Identity::ANYONE)]).await.unwrap();
    }
    (zk, proxy, other)
}

/// Has the server judge a transaction that was lost. One with two operations makes way for it.
async fn deliver_late(zk: &Curator, proxy: &Proxy, lost: Frame) -> Result<(), ErrorKind> {
    let swap = move |body: &mut Vec<u8>| *body = [&body[..4], &lost.body[4..]].concat();
    let _swap = proxy.on(Match::request(Op::Multi).path_contains("/carrier")).rewrite(swap);
    let carrier = zk.transaction().check("/carrier", 0).create("/carrier/x", "");
    carrier.commit().await.map(drop).map_err(|error| error.kind())
}

#[tokio::test]
async fn a_late_claim_that_had_no_slot_is_given_back() {
    let site = Site::new().await;
    let (zk, proxy, other) = without_slots(&site).await;
    let lost = proxy.on(Match::request(Op::Multi).path_contains("/claim")).cut();
    take(&mut fifo(&zk).consumer()).await.release().await.unwrap();
    deliver_late(&zk, &proxy, lost.fired().await).await.unwrap();
    assert_eq!(text(&take(&mut fifo(&other).consumer()).await), "a");
}

#[tokio::test]
async fn a_late_release_that_had_no_slot_spares_the_next_claim() {
    let site = Site::new().await;
    let (zk, proxy, other) = without_slots(&site).await;
    let item = take(&mut fifo(&zk).consumer()).await;
    let lost = proxy.on(Match::request(Op::Multi).path_contains("/claim")).cut();
    item.release().await.unwrap();
    let next = take(&mut fifo(&other).consumer()).await;
    deliver_late(&zk, &proxy, lost.fired().await).await.unwrap_err();
    next.ack().await.unwrap();
}

#[tokio::test]
async fn calls_that_promise_not_to_wait_give_up_in_an_outage() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let queue = fifo(&zk).bounded(5);
    queue.put("a").await.unwrap();
    let mut consumer = queue.consumer();
    let item = take(&mut consumer).await;
    proxy.sever();
    eventually("the outage", async || !zk.connection_state().unwrap().is_connected()).await;
    let patience = zk.default_deadline();
    let (taken, put, released) =
        on_simulated_time(join3(consumer.try_take(), queue.put("b").unless_full(), item.release()))
            .await;
    assert!(!patience.has_passed());
    for error in [taken.unwrap_err(), put.unwrap_err(), released.unwrap_err()] {
        assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::Timeout, false));
    }
    proxy.accept();
    assert_eq!(text(&take(&mut consumer).await), "a");
}

#[tokio::test]
async fn a_pop_that_is_cut_off_returns_its_item() {
    for fault in Fault::all() {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let queue = SimpleQueue::new(&zk, "/q").unwrap();
        queue.put_all(["a", "b"]).await.unwrap();
        let mut consumer = queue.consumer();
        // With its folder in place, the claim is one transaction, and the removal is the next.
        zk.ensure_path("/q-claims").await.unwrap();
        let popped = fault.strike_after(1, (&site, &zk, &proxy), "qn-", consumer.pop()).await;
        assert_eq!(popped.unwrap(), "a", "{fault:?}");
        assert_eq!(drain(&mut consumer).await, ["b"]);
    }
}

/// CURATOR-623 and CURATOR-605.
#[tokio::test]
async fn an_expiry_voids_the_claim_and_an_idle_consumer_takes_over() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&other).put("a").await.unwrap();
    let (mut doomed, mut idle) = (fifo(&zk).consumer(), fifo(&other).consumer());
    let void = take(&mut doomed).await;
    assert!(idle.try_take().await.unwrap().is_none());

    proxy.sever();
    let (taken_over, ()) = tokio::join!(take(&mut idle), site.expire(&zk));
    proxy.accept();
    let work = within("the loss", void.run(std::future::pending::<()>())).await;
    assert!(matches!(work, Err(Lost::SessionEnded(_))) && !void.is_held());
    assert_eq!(void.ack().await.unwrap_err().kind(), ErrorKind::GuardLost);
    taken_over.ack().await.unwrap();

    fifo(&other).put("b").await.unwrap();
    assert_eq!(text(&take(&mut doomed).await), "b");
}

#[tokio::test]
async fn a_holder_whose_link_goes_silent_is_told_before_its_successor_starts() {
    let site = Site::new().await;
    let (proxy, other) = (site.server.proxy(), site.client().await);
    let builder = Curator::builder(proxy.connect_string()).namespace(&site.namespace);
    let zk = builder.session_timeout(Duration::from_secs(3)).connect().await.unwrap();
    fifo(&other).put("a").await.unwrap();
    let item = take(&mut fifo(&zk).consumer()).await;
    proxy.silence();
    let _taken_over = take(&mut fifo(&other).consumer()).await;
    assert!(!item.is_held() && item.lost().now_or_never().is_some());
}

#[tokio::test]
async fn a_holder_whose_claim_is_deleted_is_told_and_leaves_the_next_claim_alone() {
    let site = Site::new().await;
    let zk = site.client().await;
    fifo(&zk).put("a").await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    let void = take(&mut consumer).await;
    zk.delete(format!("{}/claim", void.path())).await.unwrap();
    assert_eq!(within("the loss", void.lost()).await, Lost::NodeDeleted);
    assert!(!void.is_held());
    let successor = take(&mut consumer).await;
    void.release().await.unwrap();
    assert!(consumer.try_take().await.unwrap().is_none());
    successor.ack().await.unwrap();
}

/// CURATOR-308 and CURATOR-388.
#[tokio::test]
async fn a_blocked_take_outlives_its_path_an_outage_and_an_expiry() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let producer = SimpleQueue::new(&other, "/a/q").unwrap();
    let mut consumer = SimpleQueue::new(&zk, "/a/q").unwrap().consumer();
    let (sender, mut popped) = tokio::sync::mpsc::unbounded_channel();
    let blocked = tokio::spawn(async move {
        loop {
            match consumer.pop().await {
                Ok(item) => sender.send(item).unwrap(),
                Err(error) => return error.kind(),
            }
        }
    });
    for step in ["missing", "reaped", "deleted", "outage", "expiry"] {
        match step {
            "reaped" => {
                drop(SimpleQueue::new(&other, "/a/q").unwrap());
                let is_gone = async || other.exists("/a").await.unwrap().is_none();
                eventually("the empty folders are deleted", is_gone).await;
            }
            "deleted" => other.delete("/a").recursive().quiet().await.unwrap(),
            "outage" | "expiry" => proxy.sever(),
            _ => {}
        }
        if step == "expiry" {
            site.expire(&zk).await;
        }
        producer.put(step).await.unwrap();
        proxy.accept();
        assert_eq!(within(step, popped.recv()).await.unwrap(), step);
    }
    zk.close().await;
    assert_eq!(within("the end", blocked).await.unwrap(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_call_that_is_dropped_at_any_await_loses_no_item_and_leaves_nothing() {
    let site = Site::new().await;
    let zk = site.client().await;
    let queue = fifo(&zk).lock_path("/locks").unwrap();
    for call in ["take", "pop", "requeue"] {
        for polls in 0.. {
            queue.put("a").await.unwrap();
            let mut consumer = queue.consumer();
            let done = drop_at(polls, async {
                match call {
                    "take" => consumer.take().await?.release().await,
                    "requeue" => consumer.take().await?.requeue().await,
                    _ => consumer.pop().await.map(drop),
                }
            });
            let done = done.await;
            if !(call == "pop" && done.is_some()) {
                assert_eq!(within("the item", consumer.pop()).await.unwrap(), "a");
            }
            assert_no_claims(&site).await;
            assert!(queue.is_empty().await.unwrap(), "{call} at {polls}");
            if let Some(result) = done {
                result.unwrap();
                break;
            }
        }
    }
    site.assert_no_watches().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_random_faults_each_item_is_put_once_and_finished_once() {
    const ITEMS: usize = 300;
    let site = Site::new().await;
    let observer = site.client().await;
    observer.ensure_path("/done").await.unwrap();
    let (mut clients, mut tasks) = (Vec::new(), JoinSet::new());
    for seed in 0..3 {
        let (zk, proxy) = site.proxied_client().await;
        let queue = fifo(&zk).lock_path("/locks").unwrap().bounded(20);
        let (mut consumer, mut random) = (queue.consumer(), fastrand::Rng::with_seed(seed));
        tasks.spawn(async move {
            for item in (seed as usize..ITEMS).step_by(3) {
                queue.put(item.to_string()).await.unwrap();
            }
        });
        tasks.spawn(async move {
            loop {
                let Some(item) = drop_at(random.usize(1..12), consumer.take()).await else {
                    continue;
                };
                let item = item.unwrap();
                let result = format!("/done/{}", text(&item));
                // An item that was doubled fails here with `NodeExists`.
                let ended = match random.u8(0..8) {
                    0 => item.release().await,
                    1 => item.requeue().await,
                    _ => item.ack_with(|tx| tx.create(result, [])).await,
                };
                assert!(
                    ended.as_ref().err().is_none_or(|e| e.kind() == ErrorKind::GuardLost),
                    "{ended:?}"
                );
            }
        });
        clients.push((zk, proxy));
    }

    let mut random = fastrand::Rng::with_seed(7);
    let done = async || observer.exists("/done").await.unwrap().unwrap().num_children as usize;
    for milestone in (0..=ITEMS).step_by(15) {
        let (zk, proxy) = &clients[random.usize(..clients.len())];
        zk.sync("/").await.unwrap();
        proxy.sever();
        if random.bool() {
            site.expire(zk).await;
        }
        proxy.accept();
        eventually("more items are finished", async || {
            while let Some(ended) = tasks.try_join_next() {
                ended.unwrap();
            }
            done().await >= milestone
        })
        .await;
    }
    assert!(fifo(&observer).is_empty().await.unwrap());
    tasks.shutdown().await;
    assert_no_claims(&site).await;
    site.assert_no_watches().await;
}
