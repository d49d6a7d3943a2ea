//! What puts and takes cost, in requests and round trips.

use std::pin::pin;
use std::time::Duration;

use curator_recipes::queues::{IdQueue, Item};
use curator_test::{Match, Op, eventually, pending_until, within};
use futures::future::{join_all, try_join_all};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{drain, fifo, numbers, requests, take, text};
use crate::support::{Site, commit_to, skip_a_pause};

#[tokio::test]
async fn after_a_pause_a_put_takes_one_round_trip_and_an_acknowledged_item_two() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let (queue, mut consumer) = (fifo(&zk), fifo(&zk).consumer());
    queue.put("first").await.unwrap();
    take(&mut consumer).await.ack().await.unwrap();
    proxy.delay(Duration::from_millis(50));

    skip_a_pause(&zk).await;
    proxy.clear_frames();
    queue.put("second").await.unwrap();
    assert_eq!((requests(&proxy), proxy.round_trips()), (1, 1));

    skip_a_pause(&zk).await;
    proxy.clear_frames();
    take(&mut consumer).await.ack().await.unwrap();
    assert_eq!(proxy.round_trips(), 2);
    let mut frames = proxy.frames();
    frames.retain(|frame| {
        frame.op != Op::WatchEvent && frame.paths.iter().any(|it| it.contains("/q/"))
    });
    let sent = Vec::from_iter(frames.iter().map(|frame| Match::requests().matches(frame)));
    assert_eq!(sent, [true, true, false, false, true, false]);
}

#[tokio::test]
async fn a_lost_connection_costs_a_few_requests_for_each_put_whatever_the_backlog() {
    const PUTS: usize = 100;
    for is_applied in [true, false] {
        let (zk, proxy) = Site::new().await.proxied_client().await;
        let queue = fifo(&zk);
        queue.put_all(["old"; 2000]).await.unwrap();
        let puts = || try_join_all((0..PUTS).map(|n| queue.put(n.to_string()).into_future()));
        let sent = Match::request(Op::Multi).path_contains("queue-");
        let held = proxy.on(if is_applied { commit_to("queue-") } else { sent.clone() }).hold();
        // Slots that are made on the way would wait behind the held frame.
        let slots = (0..PUTS).map(|_| zk.set("/q", "").once().send());
        try_join_all(Vec::from_iter(slots)).await.unwrap();
        proxy.clear_frames();
        let cut = async {
            held.fired().await;
            proxy.cut();
            held.release();
        };
        tokio::join!(within("the puts", puts()), cut).0.unwrap();
        assert!(requests(&proxy) <= 8 * PUTS, "{}", requests(&proxy));
        assert_eq!(proxy.count(Match::request(Op::GetChildren).path_contains("/q")), 0);
        assert_eq!(queue.len().await.unwrap(), 2000 + PUTS);
    }
}

#[tokio::test]
async fn the_items_with_an_id_are_removed_together_except_those_that_are_held() {
    for has_lock_path in [false, true] {
        let (zk, proxy) = Site::new().await.proxied_client().await;
        let queue = IdQueue::new(&zk, "/q").unwrap();
        let queue = if has_lock_path { queue.lock_path("/locks").unwrap() } else { queue };
        queue.put_all(numbers(0..200), "gone").await.unwrap();
        queue.put("last", "kept").await.unwrap();
        let mut consumer = queue.consumer();
        let held = [take(&mut consumer).await, take(&mut consumer).await];
        let removal = || Match::request(Op::Multi).path_contains("|gone|");
        proxy.clear_frames();
        let lost = proxy.on(removal()).skip(1).lose_reply();
        assert_eq!(queue.remove("gone").await.unwrap(), 198);
        assert!(lost.has_fired());
        // Four batches, and at most one more for each held item and for the lost reply.
        let writes = proxy.count(removal());
        assert!((4..=7).contains(&writes), "{writes} writes for 200 items");
        try_join_all(held.map(Item::release)).await.unwrap();
        assert_eq!(drain(&mut queue.consumer()).await, ["0", "1", "last"]);
    }
}

#[tokio::test]
async fn items_that_vanish_during_a_removal_cost_one_write_for_each_batch() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let [queue, rival] = [&zk, &other].map(|zk| IdQueue::new(zk, "/q").unwrap());
    queue.put_all(numbers(0..200), "gone").await.unwrap();
    let removal = || Match::request(Op::Multi).path_contains("|gone|");
    proxy.clear_frames();
    let held = proxy.on(removal()).hold();
    let mut remove = pin!(queue.remove("gone"));
    pending_until("the first write", &mut remove, held.fired()).await;
    assert_eq!(rival.remove("gone").await.unwrap(), 200);
    held.release();
    assert_eq!((remove.await.unwrap(), proxy.count(removal())), (0, 4));
}

#[tokio::test]
async fn removals_that_do_not_fit_into_one_request_all_succeed() {
    let zk = Site::new().await.client().await;
    let queue = IdQueue::new(&zk, format!("/{}", "q".repeat(100_000))).unwrap();
    for item in numbers(0..15) {
        queue.put(item, "gone").await.unwrap();
    }
    assert_eq!((queue.remove("gone").await.unwrap(), queue.len().await.unwrap()), (15, 0));
}

#[tokio::test]
async fn a_new_consumer_does_not_try_each_item_that_is_held() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&other).put_all((0..=90).map(|n| n.to_string())).await.unwrap();
    let (mut holder, mut held) = (fifo(&other).consumer(), Vec::new());
    for _ in 0..90 {
        held.push(take(&mut holder).await);
    }
    assert_eq!(text(&take(&mut fifo(&zk).consumer()).await), "90");
    assert!(requests(&proxy) < 25, "{}", requests(&proxy));
}

/// The requests for each item, first while a backlog is drained, and then while the consumers wait
/// and each item comes alone. All that the consumers send counts, from their first call.
async fn cost_of_an_item(consumers: usize) -> [f64; 2] {
    const ITEMS: [usize; 2] = [500, 100];
    let site = Site::new().await;
    let (producer, proxy) = (fifo(&site.client().await), site.server.proxy());
    let connect = || {
        curator_recipes::Curator::builder(proxy.connect_string())
            .namespace(&site.namespace)
            .connect()
    };
    let clients = try_join_all((0..consumers.min(16)).map(|_| connect())).await.unwrap();
    producer.put_all((0..ITEMS[0]).map(|n| n.to_string())).await.unwrap();
    let ((done, mut finished), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
    for zk in clients.iter().cycle().take(consumers) {
        let (mut consumer, done) = (fifo(zk).consumer(), done.clone());
        tasks.spawn(async move {
            loop {
                let item = consumer.take().await.unwrap();
                let number = text(&item).parse::<usize>().unwrap();
                item.ack().await.unwrap();
                done.send(number).unwrap();
            }
        });
    }
    let mut numbers = Vec::new();
    for _ in 0..ITEMS[0] {
        numbers.push(within("an item", finished.recv()).await.unwrap());
    }
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..ITEMS[0]));
    let for_backlog = requests(&proxy);
    proxy.clear_frames();
    for number in 0..ITEMS[1] {
        producer.put(number.to_string()).await.unwrap();
        assert_eq!(within("an item", finished.recv()).await, Some(number));
    }
    let for_trickle = requests(&proxy);
    tasks.shutdown().await;
    join_all(clients.iter().map(|zk| zk.close())).await;
    eventually("the queue is empty", async || producer.is_empty().await.unwrap()).await;
    [for_backlog as f64 / ITEMS[0] as f64, for_trickle as f64 / ITEMS[1] as f64]
}

#[tokio::test]
async fn an_item_costs_about_the_same_among_4_consumers_and_64() {
    let (few, many) = (cost_of_an_item(4).await, cost_of_an_item(64).await);
    println!(
        "requests for an item, with a backlog and without: {few:?} among 4, {many:?} among 64"
    );
    assert!(many[0] < 2.0 * few[0] && many[1] < 2.0 * few[1], "{few:?} {many:?}");
}
