//! What the pool promises its callers, where only a caller inside the crate can fix the order.

use std::time::Duration;

use curator_test::{BookKeeper, Match, ZooKeeper, within};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::bookie::Request;
use crate::bookie::tests::add;
use crate::{BookieError, BookieId, LedgerClient, LedgerId};

async fn one_bookie(zookeeper: &ZooKeeper) -> (BookKeeper, BookieId) {
    let cluster = BookKeeper::builder().embedded().bookies(1).proxied().start(zookeeper).await;
    let id = cluster.bookie(0).id().parse().unwrap();
    (cluster, id)
}

#[tokio::test]
async fn a_new_connection_takes_no_add_that_passes_over_lost_ones() {
    let zookeeper = ZooKeeper::embedded();
    let (cluster, id) = one_bookie(&zookeeper).await;
    let bk = LedgerClient::builder().request_timeout(curator_test::PATIENCE);
    let bk = bk.connect(&cluster.uri()).await.unwrap();
    let is_stored = async |writer: u64, entry| {
        let ((reply_to, mut replies), ledger) = (mpsc::unbounded_channel(), LedgerId(writer));
        let request = add(ledger, entry);
        bk.cluster.pool.send_for(writer, &id, ledger, request, &reply_to, Instant::now());
        within("a reply", replies.recv()).await.unwrap().result.is_ok()
    };
    assert!(is_stored(1, 0).await);
    let _cut = cluster.bookie(0).proxy().on(Match::requests()).cut();
    assert!(!is_stored(1, 1).await);
    assert!(!is_stored(1, 2).await && !is_stored(1, 3).await);
    assert_eq!(cluster.bookie(0).entries(1).await, [0]);
    assert!(is_stored(2, 5).await, "another writer has lost nothing");
    for entry in 1..5 {
        assert!(is_stored(1, entry).await);
    }
}

/// As with a bookie whose disk hangs, and which still answers from memory.
#[tokio::test]
async fn requests_do_not_wait_their_turn_to_time_out() {
    let zookeeper = ZooKeeper::embedded();
    let (cluster, id) = one_bookie(&zookeeper).await;
    let bk = LedgerClient::builder().request_timeout(Duration::from_secs(1));
    let bk = bk.connect(&cluster.uri()).await.unwrap();
    // The header of a read in protocol v3.
    let reads = Match::requests().when(|frame| frame.body[2..].starts_with(&[0x08, 3, 0x10, 1]));
    let _ignored = cluster.bookie(0).proxy().on(reads.clone()).always().discard();
    let (reply_to, mut replies) = mpsc::unbounded_channel();
    let (pool, now) = (&bk.cluster.pool, Instant::now());
    (0..2000)
        .for_each(|entry| pool.send(&id, LedgerId(0), Request::Read { entry }, &reply_to, now));
    pool.send(&id, LedgerId(0), Request::Force, &reply_to, now);
    drop(reply_to);
    let mut timeouts = 0;
    within("all end", async {
        while let Some(reply) = replies.recv().await {
            timeouts += usize::from(matches!(reply.result, Err(BookieError::Timeout)));
        }
    })
    .await;
    assert!(timeouts >= 2000);
    assert!(cluster.bookie(0).proxy().count(reads) <= 128, "more than one window was sent");
}
