//! Consumers that claim items ahead, and acknowledgements in the background.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use curator_recipes::queues::{Consumer, FifoQueue, Item, PriorityQueue, ShardedConsumer};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Frame, Match, Op, Proxy, eventually, within};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt};

use super::{assert_no_claims, drain, fifo, numbers, take, text};
use crate::support::{Site, commit_to};

/// Each way. It is long enough that a busy machine does not make a consumer look slow.
const DELAY: Duration = Duration::from_millis(10);

fn locked(zk: &Curator) -> FifoQueue {
    fifo(zk).lock_path("/locks").unwrap()
}

/// The longest chain of requests in which each was sent after the reply to the one before.
/// `Proxy::round_trips` counts bursts, which is too many when requests overlap.
fn round_trips_in_sequence(proxy: &Proxy) -> usize {
    let (mut depths, mut answered) = (HashMap::new(), 0);
    for frame in proxy.frames().iter().filter(|it| !matches!(it.op, Op::Ping | Op::WatchEvent)) {
        if Match::requests().matches(frame) {
            depths.insert(frame.xid, answered + 1);
        } else {
            answered = answered.max(depths.get(&frame.xid).copied().unwrap_or(0));
        }
    }
    answered
}

/// How many different items the client has tried to claim.
fn claimed(proxy: &Proxy) -> usize {
    let frames = proxy.frames();
    let paths = frames.iter().flat_map(|frame| frame.paths.iter());
    BTreeSet::from_iter(paths.filter(|path| path.ends_with("/claim"))).len()
}

/// Finishes items until at least four more are claimed ahead, and returns how many it has finished.
async fn speed_up(consumer: &mut Consumer, proxy: &Proxy) -> usize {
    proxy.delay(DELAY);
    let mut acks = Vec::new();
    while claimed(proxy) < acks.len() + 4 {
        acks.push(take(consumer).await.ack_in_background());
    }
    try_join_all(acks).await.unwrap().len()
}

/// Puts `count` items, and takes them all with one consumer.
async fn hold_all(queue: &FifoQueue, count: usize) -> Vec<Item> {
    queue.put_all(numbers(0..count)).await.unwrap();
    let (mut consumer, mut items) = (queue.consumer(), Vec::new());
    for _ in 0..count {
        items.push(take(&mut consumer).await);
    }
    items
}

/// Java's consumer with a lock path needs four round trips for each item.
#[tokio::test]
async fn a_busy_loop_takes_one_round_trip_for_an_item_and_far_less_with_background_acks() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    locked(&zk).put_all(numbers(0..700)).await.unwrap();
    let (mut consumer, mut seen) = (locked(&zk).consumer(), Vec::new());
    proxy.delay(DELAY);
    for turn in 0..60 {
        if turn == 20 {
            proxy.clear_frames();
        }
        let item = take(&mut consumer).await;
        seen.push(text(&item));
        item.ack().await.unwrap();
    }
    let awaited = round_trips_in_sequence(&proxy);
    assert!((40..=56).contains(&awaited), "{awaited} round trips for 40 items");

    proxy.clear_frames();
    let mut acks = Vec::new();
    for _ in 60..700 {
        let item = take(&mut consumer).await;
        seen.push(text(&item));
        acks.push(item.ack_in_background());
    }
    try_join_all(acks).await.unwrap();
    let in_background = round_trips_in_sequence(&proxy);
    let writes = proxy.count(Match::request(Op::Multi).path_contains("/claim"));
    println!("round trips: {awaited} for 40 items, {in_background} for 640; {writes} writes");
    assert!(in_background <= 640 / 4, "{in_background} round trips for 640 items");
    assert!(writes <= 640 + 640 / 3, "{writes} claims and acknowledgements");
    assert_eq!(seen, numbers(0..700));
    assert!(locked(&zk).is_empty().await.unwrap());
    assert_no_claims(&site).await;
}

/// A consumer of `shards` shards, each of which has `each` items. They are numbered throughout.
async fn full_shards(zk: &Curator, shards: usize, each: usize) -> ShardedConsumer {
    for shard in 0..shards {
        let path = format!("/q/queue-00000000-0000-4000-8000-{shard:012}");
        let queue = FifoQueue::new(zk, path).unwrap();
        queue.put_all(numbers(shard * each..(shard + 1) * each)).await.unwrap();
    }
    let queue = fifo(zk).sharded().await.unwrap();
    assert_eq!(queue.shards().len(), shards);
    queue.consumer()
}

#[tokio::test]
async fn a_sharded_consumer_claims_ahead_and_keeps_the_order_of_each_shard() {
    const EACH: usize = 100;
    for shards in [1, 8] {
        let site = Site::new().await;
        let (zk, proxy) = site.proxied_client().await;
        let mut consumer = full_shards(&zk, shards, EACH).await;
        proxy.delay(DELAY);
        let (mut seen, mut acks, mut most_ahead) = (vec![Vec::new(); shards], Vec::new(), 0);
        while acks.len() < shards * EACH {
            let item = within("an item", consumer.take()).await.unwrap();
            let number: usize = text(&item).parse().unwrap();
            seen[number / EACH].push(number % EACH);
            acks.push(item.ack_in_background());
            if acks.len() % 10 == 0 {
                most_ahead = most_ahead.max(claimed(&proxy) - acks.len());
            }
        }
        try_join_all(acks).await.unwrap();
        assert!((4..=32).contains(&most_ahead), "{most_ahead} ahead in {shards} shards");
        assert_eq!(seen, vec![Vec::from_iter(0..EACH); shards]);
        assert_no_claims(&site).await;
    }
}

#[tokio::test]
async fn a_sharded_consumer_that_stalls_gives_back_what_it_claimed_ahead() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let (mut consumer, mut acks) = (full_shards(&zk, 3, 100).await, Vec::new());
    proxy.delay(DELAY);
    while claimed(&proxy) < acks.len() + 4 {
        acks.push(within("an item", consumer.take()).await.unwrap().ack_in_background());
    }
    let finished = try_join_all(acks).await.unwrap().len();
    proxy.heal();
    assert_no_claims(&site).await;
    proxy.clear_frames();
    let mut rest = BTreeSet::new();
    for _ in finished..300 {
        assert!(rest.insert(within("an item", consumer.pop()).await.unwrap()));
        if rest.len() == 50 {
            assert_eq!(claimed(&proxy), 50, "a pop claims nothing ahead");
        }
    }
    for shard in fifo(&zk).sharded().await.unwrap().shards() {
        assert!(shard.is_empty().await.unwrap());
    }
}

#[tokio::test]
async fn items_that_are_claimed_ahead_in_vain_return_unchanged_and_in_order() {
    for ending in ["stall", "drop", "resume", "expiry"] {
        let site = Site::new().await;
        let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
        locked(&other).put_all(numbers(0..100)).await.unwrap();
        let mut consumer = locked(&zk).consumer();
        let finished = speed_up(&mut consumer, &proxy).await;
        proxy.heal();
        let (mut _stalled, mut next) = (None, locked(&other).consumer());
        match ending {
            "stall" => _stalled = Some(consumer),
            "drop" => drop(consumer),
            _ => next = consumer,
        }
        if ending == "expiry" {
            proxy.sever();
            eventually("the outage", async || !zk.connection_state().unwrap().is_connected()).await;
            site.expire(&zk).await;
            proxy.accept();
        }
        assert_no_claims(&site).await;
        let first = other.get(format!("/q/queue-{finished:010}")).await.unwrap();
        assert_eq!(first.stat.version, 0);
        assert_eq!(drain(&mut next).await, numbers(finished..100), "{ending}");
    }
}

#[tokio::test]
async fn an_urgent_item_and_a_released_one_overtake_those_that_are_claimed_ahead() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let producer = PriorityQueue::new(&other, "/q").unwrap();
    producer.put_all(numbers(0..100), 5).await.unwrap();
    let mut consumer = PriorityQueue::new(&zk, "/q").unwrap().consumer();
    let finished = speed_up(&mut consumer, &proxy).await;
    proxy.heal();
    producer.put("urgent", 1).await.unwrap();
    zk.sync("/q").await.unwrap();
    for _ in 0..2 {
        let item = take(&mut consumer).await;
        assert_eq!(text(&item), "urgent");
        item.release().await.unwrap();
    }
    assert_eq!(
        drain(&mut consumer).await,
        [vec!["urgent".into()], numbers(finished..100)].concat()
    );
}

#[tokio::test]
async fn fast_consumers_never_share_an_item_even_if_their_links_break() {
    const ITEMS: usize = 600;
    let site = Site::new().await;
    let (first, second) = (site.proxied_client().await, site.proxied_client().await);
    locked(&first.0).put_all(numbers(0..ITEMS)).await.unwrap();
    let consume = |(zk, _): &(Curator, Proxy)| locked(zk).consumer().into_stream();
    let mut items = futures::stream::select(consume(&first), consume(&second));
    let (mut seen, mut acks) = (BTreeSet::new(), Vec::new());
    for turn in 1..=ITEMS {
        let item = within("an item", items.next()).await.unwrap().unwrap();
        assert!(seen.insert(text(&item)), "{item:?} came twice");
        acks.push(item.ack_in_background());
        if turn % 100 == 0 {
            [&first, &second][turn / 100 % 2].1.cut();
        }
    }
    within("the acknowledgements", try_join_all(acks)).await.unwrap();
    assert!(locked(&first.0).is_empty().await.unwrap());
    assert_no_claims(&site).await;
}

#[tokio::test]
async fn one_void_claim_fails_only_its_own_acknowledgement() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut errors = zk.background_errors();
    fifo(&zk).put_all(numbers(0..5)).await.unwrap();
    let (mut consumer, mut items) = (fifo(&zk).consumer(), Vec::new());
    for _ in 0..5 {
        items.push(take(&mut consumer).await);
    }
    for void in &items[3..] {
        zk.delete(format!("{}/claim", void.path())).await.unwrap();
    }
    let mut acks = Vec::from_iter(items.into_iter().map(|item| item.ack_in_background()));
    drop(acks.pop());
    let kinds = join_all(acks).await.into_iter().map(|acked| acked.err().map(|it| it.kind()));
    assert_eq!(Vec::from_iter(kinds), [None, None, None, Some(ErrorKind::GuardLost)]);
    let unheard = within("the report", errors.next()).await.unwrap().unwrap();
    assert_eq!(unheard.kind(), ErrorKind::GuardLost);
    assert_eq!(drain(&mut consumer).await, ["3", "4"]);
}

#[tokio::test]
async fn background_acks_survive_a_lost_reply_and_closing_waits_for_them() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let mut items = hold_all(&fifo(&zk), 8).await;
    let lost = proxy.on(commit_to("queue-0000000003")).cut();
    let acks = items.drain(..4).map(|item| item.ack_in_background());
    within("the acknowledgements", try_join_all(Vec::from_iter(acks))).await.unwrap();
    assert!(lost.fired().await.paths.iter().any(|path| path.ends_with("queue-0000000001")));

    items.into_iter().for_each(|item| drop(item.ack_in_background()));
    zk.close().await;
    assert!(fifo(&other).is_empty().await.unwrap());
}

/// Between the events for the claim's deletion and the item's, the item looks free. Failing to claim
/// it must not count as a lost race, after which the consumer would choose items at random.
#[tokio::test]
async fn the_order_holds_if_the_events_of_an_acknowledgement_arrive_apart() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    fifo(&zk).put_all(numbers(0..40)).await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    let mut item = take(&mut consumer).await;
    for next in numbers(1..20) {
        let name = item.path().name().to_owned();
        let claim_tried = Match::request(Op::GetData).path_contains(&name);
        let is_about_item = move |it: &Frame| it.path().is_some_and(|path| path.ends_with(&name));
        let item_deleted = proxy.on(Match::reply(Op::WatchEvent).when(is_about_item)).hold();
        let claim = zk.exists(format!("{}/claim", item.path())).watched();
        let (claim_deleted, acked) = (claim.await.unwrap().1, item.ack_in_background());
        claim_deleted.await.unwrap();
        let claim_tried = proxy.on(claim_tried).observe();
        let release = async {
            within("a claim on the removed item", claim_tried.fired()).await;
            item_deleted.release();
        };
        (item, ()) = tokio::join!(take(&mut consumer), release);
        assert_eq!(text(&item), next);
        acked.await.unwrap();
    }
}

/// Otherwise a consumer that never pauses would pile up unanswered acknowledgements without limit.
#[tokio::test]
async fn a_background_ack_is_answered_without_waiting_for_later_ones() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let mut items = hold_all(&fifo(&zk), 4).await;
    let earlier = proxy.on(commit_to("queue-0000000001")).hold();
    let acks = Vec::from_iter(items.drain(..3).map(Item::ack_in_background));
    within("the earlier write", earlier.fired()).await;
    let later = proxy.on(commit_to("queue-0000000003")).hold();
    let mut last = items.remove(0).ack_in_background();
    earlier.release();
    within("the earlier acknowledgements", try_join_all(acks)).await.unwrap();
    assert!((&mut last).now_or_never().is_none(), "they have waited for the later write");
    within("the later write", later.fired()).await;
    later.release();
    last.await.unwrap();
}

#[tokio::test]
async fn a_background_ack_that_closing_cuts_short_is_reported() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let (mut items, mut errors) = (hold_all(&fifo(&zk), 1).await, zk.background_errors());
    proxy.sever();
    eventually("the outage", async || !zk.connection_state().unwrap().is_connected()).await;
    drop(items.remove(0).ack_in_background());
    // Closing the underlying client does not wait for the outage to end.
    zk.client().close().await;
    let report = within("the report", errors.next()).await.expect("the failure is reported");
    assert_eq!(report.unwrap().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn acks_that_do_not_fit_into_one_request_all_succeed() {
    let site = Site::new().await;
    let zk = site.client().await;
    let queue = FifoQueue::new(&zk, format!("/{}", "q".repeat(20_000))).unwrap();
    queue.put("first").await.unwrap();
    let (mut consumer, mut items) = (queue.consumer(), Vec::new());
    // The limit on ephemeral nodes ends this loop. It also bounds the pending acknowledgements.
    loop {
        match consumer.take().await {
            Ok(item) => items.push(item),
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge { .. }) => break,
            Err(error) => panic!("{error}"),
        }
        queue.put("next").await.unwrap();
    }
    // A removal names the path twice, and a request holds 1 MiB.
    assert!(items.len() * 40_000 > 1 << 20, "{} items", items.len());
    try_join_all(Vec::from_iter(items.into_iter().map(Item::ack_in_background))).await.unwrap();
    assert_eq!(queue.len().await.unwrap(), 1);
}

/// An operator frees the items of a consumer that seems stuck, and then that consumer wakes up.
#[tokio::test]
async fn a_late_ack_leaves_the_item_to_the_consumer_that_has_claimed_it_since() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let mut stuck = hold_all(&fifo(&zk), 3).await;
    let (mut consumer, mut successors) = (fifo(&other).consumer(), Vec::new());
    for item in &stuck {
        other.delete(format!("{}/claim", item.path())).await.unwrap();
    }
    for _ in 0..3 {
        successors.push(take(&mut consumer).await);
    }
    let warned = stuck.remove(0);
    within("the loss", warned.lost()).await;
    assert_eq!(warned.ack().await.unwrap_err().kind(), ErrorKind::GuardLost);

    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1)).await;
    tokio::time::resume();
    for acked in [stuck.remove(0).ack().await, stuck.remove(0).ack_in_background().await] {
        assert_eq!(acked.unwrap_err().kind(), ErrorKind::GuardLost);
    }
    try_join_all(successors.into_iter().map(Item::ack)).await.unwrap();
}
