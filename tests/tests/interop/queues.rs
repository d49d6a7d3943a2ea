//! Queues, each on one path with Java Curator.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use curator_recipes::ErrorKind;
use curator_recipes::queues::{
    Consumer, DelayQueue, FifoQueue, IdQueue, Item, PriorityQueue, SimpleQueue,
};
use curator_test::{ZooKeeper, eventually, within};
use tests::JavaPeer;

use crate::values::pair;

async fn take(consumer: &mut Consumer, expected: &str) -> Item {
    let item = within(expected, consumer.take()).await.unwrap();
    assert_eq!(item.data(), expected);
    item
}

async fn we_get(mut consumer: Consumer, expected: &[&str]) {
    for expected in expected {
        take(&mut consumer, expected).await.ack().await.unwrap();
    }
    assert!(consumer.try_take().await.unwrap().is_none());
}

async fn java_gets(java: &mut JavaPeer, expected: &[&str]) {
    for expected in expected {
        assert_eq!(java.call(&["next"]).await, *expected);
    }
}

#[tokio::test]
async fn each_side_gets_the_others_items_in_order() {
    let (zk, mut java) = pair("QueuePeer").await;

    let simple = SimpleQueue::new(&zk, "/simple").unwrap();
    java.call(&["offer", "/simple", "a"]).await;
    simple.put_all(["b", "c"]).await.unwrap();
    assert_eq!(simple.consumer().pop().await.unwrap(), "a");
    assert_eq!(java.call(&["take", "/simple"]).await, "b");
    let held = take(&mut simple.consumer(), "c").await;
    assert_eq!(java.call(&["take", "/simple"]).await, "c");
    assert_eq!(held.ack().await.unwrap_err().kind(), ErrorKind::GuardLost);

    let fifo = FifoQueue::new(&zk, "/fifo").unwrap();
    java.call(&["open", "fifo", "/fifo", "producer"]).await;
    java.call(&["put", "", "a", "", "ü"]).await;
    fifo.put("b").await.unwrap();
    we_get(fifo.consumer(), &["a", "", "ü", "b"]).await;
    java.call(&["put", "", "c", "d", "e"]).await;
    fifo.put_all(["", "f"]).await.unwrap();
    // Java gets what is left of the envelope that we split.
    assert_eq!(fifo.consumer().pop().await.unwrap(), "c");
    java.call(&["open", "fifo", "/fifo", "consumer"]).await;
    java_gets(&mut java, &["d", "e", "", "f"]).await;

    let priorities = PriorityQueue::new(&zk, "/priority").unwrap();
    let delays = DelayQueue::new(&zk, "/delay").unwrap();
    let ids = IdQueue::new(&zk, "/id").unwrap();
    for java_consumes in [false, true] {
        let check = async |java: &mut JavaPeer, kind, consumer, expected: &[&str]| {
            if java_consumes {
                java.call(&["open", kind, &format!("/{kind}"), "consumer"]).await;
                java_gets(java, expected).await;
            } else {
                we_get(consumer, expected).await;
            }
        };
        java.call(&["open", "priority", "/priority", "producer"]).await;
        priorities.put("d", 255).await.unwrap();
        java.call(&["put", "255", "e", "f"]).await;
        java.call(&["put", "-2", "b"]).await;
        priorities.put("c", -1).await.unwrap();
        priorities.put("a", i32::MIN).await.unwrap();
        check(&mut java, "priority", priorities.consumer(), &["a", "b", "c", "d", "e", "f"]).await;

        java.call(&["open", "delay", "/delay", "producer"]).await;
        let soon = SystemTime::now() + Duration::from_millis(300);
        let millis = soon.duration_since(UNIX_EPOCH).unwrap().as_millis();
        delays.put("c", soon + Duration::from_millis(50)).await.unwrap();
        java.call(&["put", &millis.to_string(), "b"]).await;
        delays.put("a", UNIX_EPOCH).await.unwrap();
        delays.put_after("never", Duration::MAX).await.unwrap();
        check(&mut java, "delay", delays.consumer(), &["a", "b", "c"]).await;
        assert!(SystemTime::now() >= soon);

        java.call(&["open", "id", "/id", "producer"]).await;
        java.call(&["put", "z", "a"]).await;
        java.call(&["put", "x/y", "removed by us"]).await;
        ids.put("removed by Java", "w").await.unwrap();
        ids.put("b", "v").await.unwrap();
        assert_eq!(ids.remove("x_y").await.unwrap(), 1);
        assert_eq!(java.call(&["remove", "w"]).await, "1");
        check(&mut java, "id", ids.consumer(), &["a", "b"]).await;
    }
    assert_eq!(java.call(&["poll"]).await, "null");
    assert!(!java.log().contains("Foreign node"), "{}", java.log());
}

#[tokio::test]
async fn consumers_of_both_sides_never_get_the_same_item() {
    let (zk, mut java) = pair("QueuePeer").await;
    for (path, lock_path) in [("/plain", None), ("/locked", Some("/locks"))] {
        let queue = FifoQueue::new(&zk, path).unwrap();
        let queue = lock_path.iter().try_fold(queue, FifoQueue::lock_path).unwrap();
        let mut consumer = queue.consumer();

        // Java passes over what we hold, and gets it when we let go, without any new put.
        queue.put_all(["held", "free"]).await.unwrap();
        let held = take(&mut consumer, "held").await;
        let open = ["open", "fifo", path, "consumer"].into_iter().chain(lock_path);
        java.call(&open.collect::<Vec<_>>()).await;
        java_gets(&mut java, &["free"]).await;
        eventually("Java has finished", async || queue.len().await.unwrap() == 1).await;
        assert_eq!(java.call(&["poll"]).await, "null");
        drop(held);
        java_gets(&mut java, &["held"]).await;

        // We pass over what Java holds. It works on one item at a time, so the next is ours.
        queue.put("slow").await.unwrap();
        java_gets(&mut java, &["slow"]).await;
        queue.put("ours").await.unwrap();
        we_get(queue.consumer(), &["ours"]).await;
        java.call(&["finish"]).await;

        let items: Vec<_> = (100..300).map(|n| n.to_string()).collect();
        queue.put_all(&items).await.unwrap();
        let mut got = Vec::new();
        // This loop is fast enough to claim ahead. Whatever it leaves when it stops is Java's.
        let mut acks = Vec::new();
        while let Ok(item) = consumer.take_until(std::time::Duration::from_millis(300)).await {
            got.push(String::from_utf8(item.data().to_vec()).unwrap());
            acks.push(item.ack_in_background());
        }
        futures::future::try_join_all(acks).await.unwrap();
        while got.len() < items.len() {
            got.push(java.call(&["next"]).await);
        }
        got.sort();
        assert_eq!(got, items);
        eventually("the queue is empty", async || queue.is_empty().await.unwrap()).await;
        assert_eq!(java.call(&["poll"]).await, "null");
    }

    // An item whose Java consumer is killed is ours, without any new put.
    let queue = FifoQueue::new(&zk, "/locked").unwrap().lock_path("/locks").unwrap();
    queue.put("slow").await.unwrap();
    java_gets(&mut java, &["slow"]).await;
    let mut consumer = queue.consumer();
    assert!(consumer.try_take().await.unwrap().is_none());
    let session = java.call(&["session-id"]).await.parse().unwrap();
    let password = java.call(&["session-password"]).await;
    let bytes = password.trim_matches(['[', ']']).split(", ");
    let password: Vec<_> = bytes.map(|byte| byte.parse::<i8>().unwrap().cast_unsigned()).collect();
    java.process().kill();
    ZooKeeper::shared().await.expire_session(session, &password).await;
    take(&mut consumer, "slow").await.ack().await.unwrap();
}

#[tokio::test]
async fn each_side_uses_the_shards_that_the_other_has_added() {
    let (zk, mut java) = pair("QueuePeer").await;
    java.call(&["shard", "/q", "producer"]).await;
    let ours = FifoQueue::new(&zk, "/q").unwrap().sharded().await.unwrap();
    java.call(&["put", "", "a"]).await;
    java.call(&["put", "", "b"]).await;
    eventually("Java's second shard", async || ours.shards().len() == 2).await;
    let mut consumer = ours.consumer();
    for expected in ["a", "b"] {
        assert_eq!(within(expected, consumer.pop()).await.unwrap(), expected);
    }

    let start = async || FifoQueue::new(&zk, "/r").unwrap().sharded().threshold(1).await.unwrap();
    start().await.queue().put("c").await.unwrap();
    start().await.queue().put("d").await.unwrap();
    assert_eq!(zk.children("/r").await.unwrap().names.len(), 2);
    java.call(&["shard", "/r", "consumer"]).await;
    let mut got = [java.call(&["next"]).await, java.call(&["next"]).await];
    got.sort();
    assert_eq!(got, ["c", "d"]);
}
