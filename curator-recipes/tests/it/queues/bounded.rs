use std::time::Duration;

use curator_recipes::ErrorKind;
use curator_recipes::queues::FifoQueue;
use curator_test::{Match, Op, eventually, pending_until, within};
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::task::coop::consume_budget;

use super::{drain, fifo, numbers, take, text};
use crate::support::{Site, on_simulated_time};

#[tokio::test]
async fn a_put_waits_for_room_through_an_expiry() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let queue = fifo(&zk).bounded(2);
    let too_many = queue.put_all(["a", "b", "c"]).await;
    assert_eq!(too_many.unwrap_err().kind(), ErrorKind::InvalidArgument);
    queue.put_all(["a", "b"]).await.unwrap();
    let is_waiting = async || site.server.watches_under(&site.namespace).await.len() == 1;
    let mut late = queue.put("late").timeout(Duration::from_secs(20)).into_future();
    pending_until("the put waits", &mut late, eventually("the put waits", is_waiting)).await;
    assert_eq!(on_simulated_time(late).await.unwrap_err().kind(), ErrorKind::Timeout);
    site.assert_no_watches().await;

    let waiting = tokio::spawn(queue.put("c").into_future());
    eventually("the next put waits", is_waiting).await;
    assert!(!queue.put("no").unless_full().await.unwrap());
    proxy.sever();
    site.expire(&zk).await;
    proxy.accept();
    eventually("the put waits again", is_waiting).await;
    let mut consumer = fifo(&other).consumer();
    assert_eq!(consumer.pop().await.unwrap(), "a");
    within("the put", waiting).await.unwrap().unwrap();
    assert_eq!(drain(&mut consumer).await, ["b", "c"]);
    assert!(queue.put("yes").unless_full().await.unwrap());
    assert_eq!(proxy.count(Match::request(Op::GetChildren).path_contains("/q")), 0);
    drop(consumer);
    site.assert_no_watches().await;
}

#[tokio::test]
async fn racing_producers_never_pass_the_bound() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut queues = Vec::new();
    for _ in 0..6 {
        queues.push(fifo(&site.client().await).bounded(3));
    }
    let tries = join_all(queues.iter().map(|queue| queue.put("try").unless_full())).await;
    assert_eq!(tries.into_iter().filter(|added| *added.as_ref().unwrap()).count(), 3);
    let mut consumer = fifo(&zk).consumer();
    assert_eq!(drain(&mut consumer).await.len(), 3);

    let puts = (0..60).map(|n| queues[n % 6].put(n.to_string()).into_future());
    let puts = tokio::spawn(join_all(puts));
    let mut seen = Vec::new();
    for _ in 0..60 {
        let item = take(&mut consumer).await;
        assert!(fifo(&zk).len().await.unwrap() <= 3);
        seen.push(text(&item).parse::<usize>().unwrap());
        item.ack().await.unwrap();
    }
    puts.await.unwrap().into_iter().for_each(Result::unwrap);
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..60));
}

/// A write that adds items.
fn puts() -> Match {
    Match::request(Op::Multi).path_contains("/q/queue-")
}

#[tokio::test]
async fn puts_that_wait_together_share_a_write_and_keep_their_order_and_the_bound() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let queue = fifo(&zk).bounded(300);
    zk.ensure_path("/q").await.unwrap();
    let all = numbers(0..400).into_iter().map(|item| queue.put(item).into_future());
    let mut all = FuturesOrdered::from_iter(all);
    // The order must hold even if tokio wants the task to yield just as the puts begin.
    while consume_budget().now_or_never().is_some() {}
    assert!(futures::poll!(all.next()).is_pending());
    let first: Vec<_> = within("300 puts", all.by_ref().take(300).try_collect()).await.unwrap();
    assert_eq!((first.len(), fifo(&other).len().await.unwrap()), (300, 300));
    let writes = proxy.count(puts());
    assert!(writes <= 10, "{writes} writes for 300 puts");

    let mut consumer = fifo(&other).consumer();
    let consume = async {
        let mut seen = Vec::new();
        for _ in 0..400 {
            let item = take(&mut consumer).await;
            assert!(fifo(&other).len().await.unwrap() <= 300);
            seen.push(text(&item));
            item.ack().await.unwrap();
        }
        seen
    };
    let (rest, seen) = tokio::join!(all.try_collect::<Vec<_>>(), consume);
    assert_eq!((rest.unwrap().len(), seen), (100, numbers(0..400)));
}

#[tokio::test]
async fn a_shared_write_outlasts_a_broken_link_and_the_put_that_began_it() {
    for fault in ["lost reply", "lost request", "dropped put"] {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let queue = fifo(&zk).bounded(10);
        queue.put("0").await.unwrap();
        let count = proxy.on(Match::request(Op::GetData).path_contains("/q")).hold();
        let rule = match fault {
            "lost reply" => proxy.on(puts()).lose_reply(),
            "lost request" => proxy.on(puts()).cut(),
            _ => proxy.on(puts()).hold(),
        };
        let mut all = ["1", "2", "given up", "3"].map(|item| queue.put(item).into_future());
        pending_until("the queue is counted", join_all(&mut all), count.fired()).await;
        let [mut first, second, given_up, third] = all;
        drop((given_up, count));
        if fault == "dropped put" {
            pending_until("the write is sent", &mut first, rule.fired()).await;
            drop(first);
        } else {
            within("the first put", first).await.unwrap();
        }
        let items = rule.fired().await.paths;
        assert_eq!(items.iter().filter(|path| path.contains("/q/queue-")).count(), 3, "{fault}");
        rule.release();
        within("the other puts", try_join_all([second, third])).await.unwrap();
        assert_eq!(drain(&mut queue.consumer()).await, numbers(0..4), "{fault}");
    }
}

#[tokio::test]
async fn a_shared_write_is_not_sent_again_once_all_its_puts_are_dropped() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let queue = fifo(&zk).bounded(10);
    queue.put("0").await.unwrap();
    let held = proxy.on(puts()).hold();
    let dropped = join_all(["a", "b"].map(|item| queue.put(item).into_future()));
    pending_until("the write is sent", dropped, held.fired()).await;
    proxy.cut();
    within("the next put", queue.put("1")).await.unwrap();
    assert_eq!(drain(&mut queue.consumer()).await, numbers(0..2));
}

#[tokio::test]
async fn puts_that_do_not_fit_into_one_request_together_all_succeed() {
    let zk = Site::new().await.client().await;
    let queue = FifoQueue::new(&zk, format!("/{}", "q".repeat(100_000))).unwrap().bounded(100);
    let all = numbers(0..15).into_iter().map(|item| queue.put(item).into_future());
    within("the puts", try_join_all(all)).await.unwrap();
    assert_eq!(drain(&mut queue.consumer()).await, numbers(0..15));
}
