use std::time::Duration;

use curator_recipes::ErrorKind;
use curator_test::{Match, Op, eventually, pending_until, within};
use futures::future::join_all;

use super::{drain, fifo, take, text};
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
