//! Sequence numbers that come twice: at the counter's end, and after the path was made again.

use curator_recipes::guard::Lost;
use curator_recipes::queues::{DelayQueue, IdQueue, PriorityQueue, SimpleQueue, envelope};
use curator_recipes::{Bytes, Curator, ErrorKind};
use curator_test::{eventually, within};

use super::{drain, fifo, take};
use crate::support::{Site, commit_to};

async fn plant(zk: &Curator, path: &str, items: &[&'static str]) {
    let items: Vec<_> = items.iter().copied().map(Bytes::from).collect();
    zk.create(path).data(envelope::encode(&items).unwrap()).with_parents().await.unwrap();
}

#[tokio::test]
async fn items_with_overflowed_numbers_are_delivered() {
    let zk = Site::new().await.client().await;
    let consumers = [
        ("queue-", fifo(&zk).consumer()),
        ("queue-100000005", PriorityQueue::new(&zk, "/q").unwrap().consumer()),
        ("queue-|00000001|", DelayQueue::new(&zk, "/q").unwrap().consumer()),
        ("queue-|id|", IdQueue::new(&zk, "/q").unwrap().consumer()),
    ];
    let numbers = ["-000000001", "-2147483648", "2147483647"];
    for (stem, mut consumer) in consumers {
        for number in numbers {
            plant(&zk, &format!("/q/{stem}{number}"), &[number]).await;
        }
        assert_eq!(drain(&mut consumer).await, numbers, "{stem}");
    }
}

#[tokio::test]
async fn a_number_that_is_taken_is_a_clear_error_and_loses_nothing() {
    let zk = Site::new().await.client().await;
    // As at the counter's end, the next number is that of an item.
    plant(&zk, "/q/queue-0000000001", &["a"]).await;
    let mut consumer = fifo(&zk).consumer();
    let put = fifo(&zk).put_all(["b", "c"]).await;
    for refused in [put, take(&mut consumer).await.requeue().await] {
        let error = refused.unwrap_err();
        assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::NodeExists, false));
        assert!(error.to_string().contains("used up"), "{error}");
    }
    assert_eq!(within("the item", consumer.pop()).await.unwrap(), "a");
    assert!(fifo(&zk).is_empty().await.unwrap());
}

#[tokio::test]
async fn an_envelope_is_split_beside_the_parts_of_an_earlier_one_with_its_number() {
    let zk = Site::new().await.client().await;
    plant(&zk, "/q/queue-2147483647.01", &["a"]).await;
    plant(&zk, "/q/queue-2147483647", &["b", "c"]).await;
    assert_eq!(drain(&mut fifo(&zk).consumer()).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_dropped_pop_puts_its_item_back_even_if_its_name_is_taken() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    fifo(&other).put("a").await.unwrap();
    let removal = proxy.on(commit_to("queue-")).skip(1).hold();
    let mut consumer = fifo(&zk).consumer();
    tokio::select! {
        _ = removal.fired() => {}
        popped = consumer.pop() => panic!("the reply was held, but got {popped:?}"),
    }
    plant(&other, "/q/queue-0000000000", &["b"]).await;
    removal.release();
    eventually("the item is back", async || fifo(&other).len().await.unwrap() == 2).await;
    assert_eq!(drain(&mut fifo(&other).consumer()).await, ["b", "a"]);
}

#[tokio::test]
async fn an_ack_from_before_a_purge_leaves_another_consumers_item_alone() {
    let zk = Site::new().await.client().await;
    fifo(&zk).put("a").await.unwrap();
    let old = take(&mut fifo(&zk).consumer()).await;
    zk.delete("/q").recursive().await.unwrap();
    fifo(&zk).put("b").await.unwrap();
    let new = take(&mut fifo(&zk).consumer()).await;
    assert_eq!(old.path(), new.path());

    assert_eq!(old.ack().await.unwrap_err().kind(), ErrorKind::GuardLost);
    new.ack().await.unwrap();
}

#[tokio::test]
async fn an_ack_leaves_a_later_item_with_the_same_name_alone() {
    let zk = Site::new().await.client().await;
    let queue = SimpleQueue::new(&zk, "/q").unwrap();
    queue.put("a").await.unwrap();
    let mut consumer = queue.consumer();
    let item = take(&mut consumer).await;
    // Java takes the item, and the empty folder is deleted.
    zk.delete("/q").recursive().quiet().await.unwrap();
    queue.put("b").await.unwrap();
    assert_eq!(zk.get(item.path()).await.unwrap().data, "b");

    assert_eq!(within("the loss", item.lost()).await, Lost::NodeDeleted);
    assert_eq!(item.ack().await.unwrap_err().kind(), ErrorKind::GuardLost);
    assert_eq!(within("the later item", consumer.pop()).await.unwrap(), "b");
}
