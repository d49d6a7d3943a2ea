//! Consumers that claim items ahead, and acknowledgements in the background.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use curator_recipes::queues::{Consumer, FifoQueue, PriorityQueue};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Match, Op, Proxy, eventually, within};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};

use super::{assert_no_claims, drain, fifo, take, text};
use crate::support::{Site, commit_to};

/// Each way. It is long enough that a busy machine does not make a consumer look slow.
const DELAY: Duration = Duration::from_millis(10);

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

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
    fifo(&other).put_all(numbers(0..8)).await.unwrap();
    let (mut consumer, mut items) = (fifo(&zk).consumer(), Vec::new());
    for _ in 0..8 {
        items.push(take(&mut consumer).await);
    }
    // The first acknowledgement travels alone, and the next three together.
    let lost = proxy.on(commit_to("queue-0000000003")).cut();
    let acks = items.drain(..4).map(|item| item.ack_in_background());
    within("the acknowledgements", try_join_all(Vec::from_iter(acks))).await.unwrap();
    assert!(lost.fired().await.paths.iter().any(|path| path.ends_with("queue-0000000001")));

    items.into_iter().for_each(|item| drop(item.ack_in_background()));
    zk.close().await;
    assert!(fifo(&other).is_empty().await.unwrap());
}
