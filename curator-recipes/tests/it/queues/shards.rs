use std::collections::BTreeSet;
use std::time::Duration;

use curator_recipes::queues::{ShardedQueue, kind};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Counts, Match, Op, eventually, within};
use futures::future::join_all;

use super::{assert_no_claims, fifo, take, text};
use crate::support::Site;

async fn sharded(zk: &Curator) -> ShardedQueue<kind::Fifo> {
    let builder = fifo(zk).sharded().threshold(4).max_shards(3);
    builder.check_interval(Duration::from_millis(50)).await.unwrap()
}

async fn lengths(queue: &ShardedQueue<kind::Fifo>) -> Vec<usize> {
    let mut lengths = join_all(queue.shards().iter().map(async |it| it.len().await.unwrap())).await;
    lengths.sort_unstable();
    lengths
}

#[tokio::test]
async fn one_shard_is_added_when_all_are_full_and_consumers_drain_them_all() {
    let site = Site::new().await;
    let clients = join_all((0..4).map(|_| site.client())).await;
    let rivals = join_all(clients.iter().map(sharded)).await;
    let (zk, proxy) = site.proxied_client().await;
    let (queue, mut consumer) = (&rivals[0], fifo(&zk).sharded().await.unwrap().consumer());
    let early = consumer.take_until(Duration::from_millis(50)).await;
    assert_eq!(early.unwrap_err().kind(), ErrorKind::Timeout);

    for (round, shards) in [1, 2, 3].into_iter().enumerate() {
        eventually("a new shard", async || queue.shards().len() == shards).await;
        queue.queue().put_all((0..4).map(|n| (4 * round + n).to_string())).await.unwrap();
    }
    assert_eq!(lengths(queue).await, [4, 4, 4]);
    // A start checks the lengths, and finds that no more shards may be added.
    assert_eq!(sharded(&zk).await.shards().len(), 3);
    queue.queue().put("12").await.unwrap();

    let mut seen = BTreeSet::new();
    for _ in 0..12 {
        let item = within("an item", consumer.take()).await.unwrap();
        seen.insert(text(&item));
        item.ack().await.unwrap();
    }
    seen.insert(
        String::from_utf8(within("an item", consumer.pop()).await.unwrap().into()).unwrap(),
    );
    assert_eq!((seen.len(), lengths(queue).await), (13, vec![0, 0, 0]));
    // One claim and one removal for each item, and none that is given back.
    assert_eq!(proxy.count(Match::request(Op::Multi).path_contains("/claim")), 2 * 13);
    drop((consumer, rivals));
    assert_no_claims(&site).await;
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_full_shard_is_avoided_until_it_is_down_to_half() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let queue = sharded(&zk).await;
    let first = queue.queue();
    first.put_all(["x"; 4]).await.unwrap();
    eventually("a second shard", async || queue.shards().len() == 2).await;
    let choices = || BTreeSet::from_iter((0..100).map(|_| format!("{:?}", queue.queue()))).len();

    first.consumer().pop().await.unwrap();
    proxy.clear_frames();
    eventually("another check", async || proxy.count(Match::request(Op::Exists)) > 4).await;
    assert_eq!(choices(), 1);
    site.expire(&zk).await;
    first.consumer().pop().await.unwrap();
    eventually("it is used again", async || choices() == 2).await;

    let zero = fifo(&zk).sharded().threshold(0).await;
    assert_eq!(zero.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[tokio::test]
async fn a_consumer_reports_the_length_of_its_queue() {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let site = Site::new().await;
    let zk = site.client().await;
    let name = format!("curator_queue_items queue={}/q", site.namespace);
    let length = || counts.get(&name).map(f64::from_bits);
    fifo(&zk).put_all(["a", "b", "c"]).await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    take(&mut consumer).await.ack().await.unwrap();
    assert_eq!(length(), Some(3.0));
    take(&mut consumer).await.ack().await.unwrap();
    assert_eq!(length(), Some(2.0));
    fifo(&zk).len().await.unwrap();
    assert_eq!(length(), Some(1.0));
}
