mod bounded;
mod costs;
mod faults;
mod kills;
mod limits;
mod numbering;
mod order;
mod prefetch;
mod shards;

use curator_recipes::Curator;
use curator_recipes::queues::{Consumer, FifoQueue, Item};
use curator_test::{Match, Op, Proxy, eventually, within};

use crate::support::Site;

fn fifo(zk: &Curator) -> FifoQueue {
    FifoQueue::new(zk, "/q").unwrap()
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

async fn take(consumer: &mut Consumer) -> Item {
    within("an item", consumer.take()).await.unwrap()
}

fn text(item: &Item) -> String {
    String::from_utf8(item.data().to_vec()).unwrap()
}

/// Acknowledges every item that is free and due.
async fn drain(consumer: &mut Consumer) -> Vec<String> {
    let mut texts = Vec::new();
    while let Some(item) = consumer.try_take().await.unwrap() {
        texts.push(text(&item));
        item.ack().await.unwrap();
    }
    texts
}

async fn assert_no_claims(site: &Site) {
    let claims = async || site.server.server(0).ephemerals().await;
    let is_ours = |(_, path): &(i64, String)| path.starts_with(&format!("{}/", site.namespace));
    eventually("no claim is left", async || !claims().await.iter().any(is_ours)).await;
}

/// The requests that a client has sent, apart from those that keep its session alive.
fn requests(proxy: &Proxy) -> usize {
    proxy.count(Match::requests().when(|frame| frame.op != Op::Ping && !frame.paths.is_empty()))
}

/// The compiler does the checking.
#[tokio::test]
async fn builders_are_clone_and_can_be_awaited_and_text_may_be_a_string() {
    fn check(_: impl Clone + IntoFuture<IntoFuture: Send>) {}
    let zk = Site::new().await.client().await;
    let queue = curator_recipes::queues::IdQueue::new(&zk, String::from("/q")).unwrap();
    check(queue.put("item", String::from("id")));
    check(queue.sharded());
    check(curator_recipes::cache::Cache::tree(&zk, String::from("/t")).typed::<u8>());
}
