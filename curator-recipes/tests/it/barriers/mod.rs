mod barrier;
mod countdown;
mod double;

use curator_recipes::barriers::{Barrier, CountDownLatch};
use curator_test::{Direction, Match, Op, Proxy, eventually, pending_until, within};

use crate::support::Site;

/// Waits until `sessions` sessions watch `path`.
async fn watched_by(site: &Site, path: &str, sessions: usize) {
    let path = [&site.namespace, path].concat();
    let watches = async || site.server.watches_under(&path).await.len();
    eventually("the waiters wait", async || watches().await == sessions).await;
}

/// Runs `call`, and checks that it sends its read before it has had any reply.
async fn in_one_round_trip<T>(proxy: &Proxy, call: impl Future<Output = T>) -> T {
    let (read, mut call) = (proxy.on(Match::request(Op::Exists)).observe(), Box::pin(call));
    proxy.silence_only(Direction::ToClient);
    pending_until("the read is sent", &mut call, read.fired()).await;
    proxy.heal();
    within("the call ends", call).await
}

#[tokio::test]
async fn a_read_shares_its_round_trip_with_the_sync() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let barrier = Barrier::new(&zk, "/barrier").unwrap();
    assert!(!in_one_round_trip(&proxy, barrier.is_set()).await.unwrap());
    in_one_round_trip(&proxy, barrier.wait()).await.unwrap();
    let latch = CountDownLatch::new(&zk, "/latch", 1).unwrap();
    latch.count_down().await.unwrap();
    assert_eq!(in_one_round_trip(&proxy, latch.remaining()).await.unwrap(), 0);
    in_one_round_trip(&proxy, latch.wait()).await.unwrap();
}
