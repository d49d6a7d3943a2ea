//! A write quorum of three means three copies, and no bookie is asked for more than it can take.

use std::time::Duration;

use curator_test::{BookKeeper, BookieSettings, Counts, Direction, Match, ZooKeeper};
use curator_test::{eventually, within};
use futures::future::join_all;
use ledger_client::admin::AuditCheck;
use ledger_client::{EntryId, LedgerClient, LedgerMetadata};

use crate::support::{BATCH_READ, Rig, append, assert_entries, patient, payload, v2};

/// Counts the copies that a closed ledger's metadata names and its bookies lack.
pub(crate) async fn missing_copies(cluster: &BookKeeper, ledger: &LedgerMetadata) -> usize {
    let mut missing = 0;
    for bookie in cluster.bookies() {
        let is_its =
            |entry: &u64| ledger.bookies_of(EntryId(*entry)).any(|id| id.as_str() == bookie.id());
        let last = ledger.last_entry().expect("it has entries").0;
        let owed: Vec<_> = (0..=last).filter(is_its).collect();
        if !owed.is_empty() {
            let held = bookie.entries(ledger.id().0).await;
            missing += owed.iter().filter(|entry| held.binary_search(entry).is_err()).count();
        }
    }
    missing
}

/// These need a cluster with no spare, and share one.
#[tokio::test]
async fn three_bookies_keep_three_copies() {
    let builder = BookKeeper::builder().real_or_embedded().bookies(3).proxied();
    let builder = builder.property("maxPendingAddRequestsPerThread", 200);
    let cluster = builder.start(ZooKeeper::shared().await).await;
    unpaced_writers_of_two_clients_lose_no_copy(&cluster).await;
    // With room for few entries, a gap opens at once.
    let bk = patient().max_pending_bytes(5000).connect(&cluster.uri()).await.unwrap();
    the_writer_fills_the_gap_of_a_bookie_that_restarted(&cluster, &bk).await;
    autorecovery_finds_the_gap_that_a_dead_writer_leaves(&cluster, &bk).await;
}

async fn unpaced_writers_of_two_clients_lose_no_copy(cluster: &BookKeeper) {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let write = async |_| {
        let bk = patient().connect(&cluster.uri()).await.expect("a client");
        let writer = bk.create_ledger().quorum(3, 3, 2).await.expect("a ledger");
        for _ in 0..6000 {
            writer.ready().await.expect("room");
            drop(writer.append("entry"));
        }
        writer.close().await.expect("a close")
    };
    for closed in join_all([0, 1].map(write)).await {
        assert_eq!(closed.last_entry(), Some(EntryId(5999)));
        assert_eq!(missing_copies(cluster, &closed).await, 0);
    }
    assert!(counts.get("ledger_bookie_refusals_total") > Some(0), "no bookie pushed back");
}

async fn the_writer_fills_the_gap_of_a_bookie_that_restarted(
    cluster: &BookKeeper,
    bk: &LedgerClient,
) {
    let writer = bk.create_ledger().quorum(3, 3, 2).await.expect("a ledger");
    append(&writer, 0..50).await.expect("appends");
    cluster.bookie(0).kill();
    append(&writer, 50..400).await.expect("appends");
    eventually("the edge is stored", async || writer.metadata().fragments().len() > 1).await;
    cluster.bookie(0).start().await;
    append(&writer, 400..450).await.expect("appends");
    assert_eq!(missing_copies(cluster, &writer.close().await.expect("a close")).await, 0);
}

async fn autorecovery_finds_the_gap_that_a_dead_writer_leaves(
    cluster: &BookKeeper,
    bk: &LedgerClient,
) {
    let writer = bk.create_ledger().quorum(3, 3, 2).await.expect("a ledger");
    append(&writer, 0..50).await.expect("appends");
    let bookie = cluster.bookie(0);
    // Recovery's adds are in v3, and get through.
    let cut = bookie.proxy().on(v2(Match::requests(), crate::support::ADD)).always().cut();
    append(&writer, 50..300).await.expect("appends");
    eventually("the edge is stored", async || writer.metadata().fragments().len() > 1).await;
    append(&writer, 300..350).await.expect("appends");
    let recovered = bk.open_ledger(writer.id()).recover().await.expect("recovery").metadata();
    assert!(writer.append("late").await.is_err_and(|error| error.is_fenced()));
    assert!(cluster.bookie(0).entries(writer.id().0).await.contains(&349));
    assert!(missing_copies(cluster, &recovered).await > 200);

    drop(cut);
    cluster.add_bookie(BookieSettings::default()).await;
    bk.admin().force_audit_check(AuditCheck::AllLedgers).await.expect("a forced check");
    let _java = cluster.auto_recovery().await;
    eventually("Java restores every copy", async || {
        let ledger = bk.ledger_metadata(writer.id()).await.expect("metadata");
        missing_copies(cluster, &ledger).await == 0
    })
    .await;
}

#[tokio::test]
async fn a_hung_replica_does_not_hold_the_writer_up_until_its_requests_time_out() {
    let rig = Rig::take().await;
    let (never, timeout) = (Duration::from_secs(3600), Duration::from_secs(20));
    let builder = patient().request_timeout(never).operation_timeout(timeout);
    let bk = rig.client_with(builder.max_pending_bytes(5000)).await;
    let writer = bk.create_ledger().quorum(4, 4, 3).await.unwrap();
    append(&writer, 0..10).await.unwrap();
    rig.bookie(0).proxy().silence();
    append(&writer, 10..200).await.unwrap();
    rig.bookie(0).proxy().cut();
    rig.bookie(0).proxy().heal();
    let has_all = async || rig.bookie(0).entries(writer.id().0).await.len() == 200;
    eventually("the bookie has every entry", has_all).await;
    assert_eq!(missing_copies(&rig, &writer.close().await.unwrap()).await, 0);
}

#[tokio::test]
async fn many_readers_share_one_budget_for_each_bookie() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().publish_delay(None)).await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..300).await.unwrap();
    let bookie = rig.member(&writer.close().await.unwrap(), 0);
    bookie.proxy().clear_frames();
    let reads = (0..200).map(|_| assert_entries(writer.reader().read(..), 0..300));
    let newcomer = async { writer.reader().read_entry(7).await.unwrap().into_payload() };
    let (_, entry) = within("all read", async { tokio::join!(join_all(reads), newcomer) }).await;
    assert_eq!(entry, payload(7));

    let (mut open, mut most) = ([0; 2], [0; 2]);
    for frame in bookie.proxy().frames() {
        let kind = usize::from(frame.body.starts_with(&[2, BATCH_READ]));
        open[kind] += if frame.direction == Direction::ToServer { 1 } else { -1 };
        most[kind] = most[kind].max(open[kind]);
    }
    assert!((1..=512).contains(&most[0]) && (1..=32).contains(&most[1]), "{most:?}");
}
