use std::time::{Duration, SystemTime, UNIX_EPOCH};

use curator_recipes::queues::{
    Consumer, DelayQueue, FifoQueue, IdQueue, PriorityQueue, SimpleQueue, envelope,
};
use curator_recipes::{Acl, Auth, Bytes, CreateMode, Curator, ErrorKind, Permissions};
use curator_test::{Match, Op, eventually, within};
use futures::StreamExt;

use super::{assert_no_claims, drain, fifo, requests, take, text};
use crate::support::Site;

async fn put_raw(zk: &Curator, stem: &str, node: Bytes) -> String {
    let create = zk.create(stem).data(node).mode(CreateMode::PersistentSequential);
    create.with_parents().await.unwrap().path.to_string()
}

#[tokio::test]
async fn an_item_is_held_by_one_and_returns_to_its_place() {
    let site = Site::new().await;
    let zk = site.client().await;
    let simple = SimpleQueue::new(&zk, "/simple").unwrap();
    let (plain, locked) =
        (fifo(&zk), FifoQueue::new(&zk, "/l").unwrap().lock_path("/l/l").unwrap());
    simple.put_all(["a", "", "c"]).await.unwrap();
    plain.put_all(["a", "", "c"]).await.unwrap();
    locked.put_all(["a", "", "c"]).await.unwrap();
    assert_eq!(
        (simple.peek().await.unwrap().unwrap(), locked.len().await.unwrap()),
        ("a".into(), 3)
    );

    let check = async |mut one: Consumer, mut other: Consumer| {
        let (first, second) = (take(&mut one).await, take(&mut other).await);
        assert_eq!([text(&first), text(&second)], ["a", ""]);
        assert!(first.is_held());
        first.release().await.unwrap();
        assert_eq!(drain(&mut other).await, ["a", "c"]);
        drop(second);
        assert_eq!(within("the dropped item", one.pop()).await.unwrap(), "");
        let late = one.take_until(Duration::from_millis(20)).await;
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Timeout);
    };
    check(simple.consumer(), simple.consumer()).await;
    check(plain.consumer(), plain.consumer()).await;
    check(locked.consumer(), locked.consumer()).await;
    assert!(plain.is_empty().await.unwrap() && plain.peek().await.unwrap().is_none());
    assert_no_claims(&site).await;
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_more_urgent_item_overtakes_those_already_listed() {
    let zk = Site::new().await.client().await;
    let queue = PriorityQueue::new(&zk, "/q").unwrap();
    for (item, priority) in [("max", i32::MAX), ("5a", 5), ("-1", -1), ("5b", 5), ("0", 0)] {
        queue.put(item, priority).await.unwrap();
    }
    let mut consumer = queue.consumer();
    assert_eq!(consumer.pop().await.unwrap(), "-1");
    queue.put("min", i32::MIN).await.unwrap();
    assert_eq!(drain(&mut consumer).await, ["min", "0", "5a", "5b", "max"]);
}

#[tokio::test]
async fn a_delayed_item_is_never_early_and_holds_up_no_earlier_one() {
    let zk = Site::new().await.client().await;
    let queue = DelayQueue::new(&zk, "/q").unwrap();
    queue.put_after("never", Duration::MAX).await.unwrap();
    // These have fewer digits than a present time, and more than each other.
    queue.put("b", UNIX_EPOCH + Duration::from_millis(0x1_0000_0000)).await.unwrap();
    queue.put_all(["a1", "a2"], UNIX_EPOCH + Duration::from_millis(0xF000_0000)).await.unwrap();
    let mut consumer = queue.consumer();
    assert_eq!(drain(&mut consumer).await, ["a1", "a2", "b"]);

    let due = SystemTime::now() + Duration::from_millis(300);
    let (item, put) = tokio::join!(take(&mut consumer), queue.put("soon", due).into_future());
    put.unwrap();
    assert!(SystemTime::now() >= due && item.due().unwrap() >= due);
    assert_eq!(text(&item), "soon");
}

#[tokio::test]
async fn ids_leave_the_order_alone_and_remove_what_is_not_held() {
    let zk = Site::new().await.client().await;
    for (path, lock_path) in [("/a", None), ("/b", Some("/locks"))] {
        let queue = IdQueue::new(&zk, path).unwrap();
        let queue = lock_path.iter().try_fold(queue, IdQueue::lock_path).unwrap();
        for (item, id) in [("1", "z"), ("2", "y"), ("3", "z"), ("4", "x ü"), ("5", "z")] {
            queue.put(item, id).await.unwrap();
        }
        let mut consumer = queue.consumer();
        let held = take(&mut consumer).await;
        assert_eq!(held.id(), Some("z"));
        assert_eq!(queue.remove("z").await.unwrap(), 2);
        held.release().await.unwrap();
        assert_eq!(drain(&mut consumer).await, ["1", "2", "4"]);
        for id in ["", "a/b", "a|b"] {
            assert_eq!(queue.put("", id).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    }
}

/// CURATOR-56 and CURATOR-224.
#[tokio::test]
async fn requeueing_keeps_an_items_labels_and_the_length_of_its_name() {
    let zk = Site::new().await.client().await;
    let check = async |mut consumer: Consumer| {
        let mut seen = Vec::new();
        for turn in 0..8 {
            let item = take(&mut consumer).await;
            assert_eq!(text(&item), ["a", "b"][turn % 2]);
            seen.push((
                item.path().len(),
                item.id().map(String::from),
                item.priority(),
                item.due(),
            ));
            item.requeue().await.unwrap();
        }
        seen.dedup();
        assert_eq!(seen.len(), 1, "{seen:?}");
        assert_eq!(drain(&mut consumer).await, ["a", "b"]);
        seen.remove(0)
    };
    let simple = SimpleQueue::new(&zk, "/s").unwrap();
    simple.put_all(["a", "b"]).await.unwrap();
    check(simple.consumer()).await;
    fifo(&zk).put_all(["a", "b"]).await.unwrap();
    check(fifo(&zk).consumer()).await;
    let ids = IdQueue::new(&zk, "/i").unwrap();
    ids.put_all(["a", "b"], "x").await.unwrap();
    assert_eq!(check(ids.consumer()).await.1.unwrap(), "x");
    let priorities = PriorityQueue::new(&zk, "/p").unwrap();
    priorities.put_all(["a", "b"], -7).await.unwrap();
    assert_eq!(check(priorities.consumer()).await.2, Some(-7));
    let (delays, due) = (DelayQueue::new(&zk, "/d").unwrap(), UNIX_EPOCH + Duration::from_secs(9));
    delays.put_all(["a", "b"], due).await.unwrap();
    assert_eq!(check(delays.consumer()).await.3, Some(due));
}

#[tokio::test]
async fn an_envelope_of_many_items_yields_each_in_its_place() {
    let zk = Site::new().await.client().await;
    let mut texts: Vec<_> = (0..150).map(|n| n.to_string()).collect();
    let items: Vec<_> = texts.iter().cloned().map(Bytes::from).collect();
    put_raw(&zk, "/q/queue-", envelope::encode(&[]).unwrap()).await;
    put_raw(&zk, "/q/queue-", envelope::encode(&items).unwrap()).await;
    fifo(&zk).put("last").await.unwrap();
    texts.push("last".into());
    assert_eq!(fifo(&zk).peek().await.unwrap().unwrap(), "0");
    assert_eq!(drain(&mut fifo(&zk).consumer()).await, texts);
    assert!(fifo(&zk).is_empty().await.unwrap());

    // This leaves no room for 64 more names in one request.
    let large = vec![Bytes::from(vec![7; 16_350]); 64];
    put_raw(&zk, "/q/queue-", envelope::encode(&large).unwrap()).await;
    assert_eq!(drain(&mut fifo(&zk).consumer()).await.len(), 64);
}

#[tokio::test]
async fn an_item_that_does_not_parse_is_reported_and_kept_until_it_is_mended() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut errors = zk.background_errors();
    let bad = put_raw(&zk, "/q/queue-", "typed by hand".into()).await;
    zk.create("/q/README").await.unwrap();
    fifo(&zk).put("good").await.unwrap();
    assert_eq!(fifo(&zk).peek().await.unwrap().unwrap(), "good");

    let mut consumer = fifo(&zk).consumer();
    assert_eq!(drain(&mut consumer).await, ["good"]);
    let error = within("the report", errors.next()).await.unwrap().unwrap();
    assert_eq!((error.kind(), error.path().unwrap().as_str()), (ErrorKind::InvalidData, &*bad));
    assert_no_claims(&site).await;
    assert!(consumer.try_take().await.unwrap().is_none());
    assert_eq!(consumer.unusable(), [bad.as_str()]);
    assert_eq!(zk.get(&bad).await.unwrap().data, "typed by hand");

    zk.set(&bad, envelope::encode(&["mended".into()]).unwrap()).await.unwrap();
    assert_eq!(drain(&mut consumer).await, ["mended"]);
    zk.close().await;
    assert_eq!(errors.count().await, 0);
}

#[tokio::test]
async fn an_item_that_is_closed_to_us_fails_one_take() {
    let zk = Site::new().await.client().await;
    fifo(&zk).put_all(["closed", "open"]).await.unwrap();
    let mut acl = Acl::open();
    acl[0].permissions = Permissions::ADMIN;
    zk.set_acl("/q/queue-0000000000", acl).await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    assert_eq!(consumer.take().await.unwrap_err().kind(), ErrorKind::NoAuth);
    assert_eq!(drain(&mut consumer).await, ["open"]);
}

#[tokio::test]
async fn writes_with_an_ack_happen_with_it_or_not_at_all() {
    let zk = Site::new().await.client().await;
    fifo(&zk).put("job").await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    let refused = take(&mut consumer).await.ack_with(|tx| tx.set("/result", "1")).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::NoNode);
    take(&mut consumer).await.ack_with(|tx| tx.create("/result", "1")).await.unwrap();
    assert_eq!(zk.get("/result").await.unwrap().data, "1");
    assert!(fifo(&zk).is_empty().await.unwrap());
}

#[tokio::test]
async fn work_that_fails_is_not_mistaken_for_success() {
    let zk = Site::new().await.client().await;
    fifo(&zk).put("job").await.unwrap();
    let item = take(&mut fifo(&zk).consumer()).await;
    assert_eq!(item.run_fallible(zk.get("/none")).await.unwrap_err().kind(), ErrorKind::NoNode);
    assert_eq!(item.run_fallible(fifo(&zk).len()).await.unwrap(), 1);
    zk.delete(item.path()).recursive().await.unwrap();
    let endless = item.run_fallible(std::future::pending::<curator_recipes::Result<()>>());
    assert_eq!(within("the loss", endless).await.unwrap_err().kind(), ErrorKind::GuardLost);
}

#[tokio::test]
async fn an_item_that_an_acl_hid_from_the_watch_is_found() {
    let site = Site::new().await;
    let builder = || Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let admin = builder().auth(Auth::digest("admin", "pw")).connect().await.unwrap();
    let zk = builder().session_timeout(Duration::from_secs(4)).connect().await.unwrap();
    let mut consumer = fifo(&zk).consumer();
    assert!(consumer.try_take().await.unwrap().is_none());
    let node = envelope::encode(&["hidden".into()]).unwrap();
    admin.ensure_path("/q").await.unwrap();
    admin.create("/q/queue-0000000000").data(node).acl(Acl::creator_only()).await.unwrap();
    admin.set_acl("/q/queue-0000000000", Acl::open()).await.unwrap();
    assert_eq!(within("the item", consumer.pop()).await.unwrap(), "hidden");
}

#[tokio::test]
async fn every_call_can_run_on_a_task_of_its_own() {
    let queue = IdQueue::new(&Site::new().await.client().await, "/q").unwrap();
    let task = tokio::spawn(async move {
        queue.put_all(["a", "b", "c"], "x").unless_full().await?;
        let mut consumer = queue.consumer();
        let item = consumer.try_take().await?.unwrap();
        assert_eq!(item.run(queue.peek()).await??.unwrap(), "a");
        item.ack().await?;
        consumer.pop_until(curator_test::PATIENCE).await?;
        queue.remove("x").await
    });
    assert_eq!(task.await.unwrap().unwrap(), 1);
}

#[tokio::test]
async fn a_compressing_client_reads_its_own_items() {
    let site = Site::new().await;
    let builder = Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let zk = builder.compress_all().connect().await.unwrap();
    let queue = fifo(&zk).bounded(2);
    queue.put("a").await.unwrap();
    queue.put("b").await.unwrap();
    let mut consumer = queue.consumer();
    take(&mut consumer).await.release().await.unwrap();
    assert_eq!(drain(&mut consumer).await, ["a", "b"]);
}

#[tokio::test]
async fn draining_lists_the_queue_once_while_more_items_arrive() {
    const ITEMS: usize = 1000;
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let producer = PriorityQueue::new(&other, "/q").unwrap();
    producer.put_all(vec!["item"; ITEMS - 100], 1).await.unwrap();
    let mut items = PriorityQueue::new(&zk, "/q").unwrap().consumer().into_stream();
    for turn in 0..ITEMS {
        within("an item", items.next()).await.unwrap().unwrap().ack().await.unwrap();
        if turn < 100 {
            producer.put("urgent", 0).await.unwrap();
        }
    }
    eventually("the queue is empty", async || producer.is_empty().await.unwrap()).await;
    assert_eq!(proxy.count(Match::request(Op::GetChildren).path_contains("/q")), 1);
    // A claim, a read and an acknowledgement, and a few claims that are made ahead and given back.
    assert!(requests(&proxy) < ITEMS * 7 / 2, "{}", requests(&proxy));
    zk.close().await;
    assert!(within("the end", items.next()).await.is_none());
}
