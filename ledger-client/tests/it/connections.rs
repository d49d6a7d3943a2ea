//! Connections that drop, go silent or talk nonsense.

use std::time::Duration;

use curator_test::{Match, eventually, within};
use ledger_client::{Error, LedgerClient, LedgerReader};

use crate::support::{ADD, BATCH_READ, Rig, SHORT, append, assert_entries, assert_recovers};
use crate::support::{patient, v2};

/// A request timeout that a read must outlast once, and that its only retry must then meet.
const ONE_TRY: Duration = SHORT.saturating_mul(2);

/// A closed ledger of 300 entries on one bookie, and that bookie.
async fn lone_ledger(rig: &Rig, bk: &LedgerClient) -> (LedgerReader, curator_test::Bookie) {
    // Nothing waits for a published confirmation, so it could use up a rule that is armed later.
    let quiet = rig.client_with(patient().publish_delay(None)).await;
    let writer = quiet.create_ledger().quorum(1, 1, 1).await.expect("a ledger");
    append(&writer, 0..300).await.expect("appends");
    let bookie = rig.member(&writer.close().await.expect("a close"), 0);
    (bk.open_ledger(writer.id()).await.expect("a reader"), bookie)
}

/// BOOKKEEPER-668.
#[tokio::test]
async fn a_connection_that_drops_at_once_fails_its_requests_and_the_next_one_reconnects() {
    let rig = Rig::take().await;
    let (reader, bookie) = lone_ledger(&rig, &rig.client().await).await;
    bookie.proxy().refuse();
    assert!(matches!(reader.read_entry(0).await, Err(Error::Unreadable { .. })));
    bookie.proxy().accept();
    let cutting = bookie.proxy().on(Match::requests()).always().cut();
    assert!(matches!(reader.read_entry(0).await, Err(Error::Unreadable { .. })));
    drop(cutting);
    assert_entries(reader.read(..), 0..300).await;
}

/// BOOKKEEPER-602.
#[tokio::test]
async fn an_ignored_request_times_out_by_itself() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().request_timeout(ONE_TRY)).await;
    let (reader, bookie) = lone_ledger(&rig, &bk).await;
    let ignoring = bookie.proxy().on(Match::requests()).discard();
    let others = async {
        ignoring.fired().await;
        reader.read_entry(1).await
    };
    let (ignored, other) =
        within("both end", async { tokio::join!(reader.read_entry(0), others) }).await;
    assert_eq!((ignored.unwrap().id().0, other.unwrap().id().0), (0, 1));
}

/// BookKeeper #2382 and #2482: the old connection stays open and never says a word again.
#[tokio::test]
async fn a_silent_connection_is_replaced() {
    let rig = Rig::take().await;
    let bk = rig.client_with(patient().request_timeout(ONE_TRY)).await;
    let (reader, bookie) = lone_ledger(&rig, &bk).await;
    reader.read_entry(0).await.unwrap();
    let accepted = bookie.proxy().accepted();
    let _black_hole = bookie.proxy().on(Match::requests()).hold();
    within("the read ends", reader.read_entry(1)).await.unwrap();
    assert!(bookie.proxy().accepted() > accepted);
}

/// BookKeeper commit a32a7f0eab.
#[tokio::test]
async fn equal_v2_reads_on_one_connection_all_complete() {
    let rig = Rig::take().await;
    let (reader, bookie) = lone_ledger(&rig, &rig.client().await).await;
    let batches = v2(Match::requests(), BATCH_READ);
    let held = bookie.proxy().on(v2(Match::replies(), BATCH_READ)).hold();
    let release = async {
        eventually("two reads of the same entries are in flight", async || {
            let frames = bookie.proxy().frames();
            let sent: Vec<_> = frames.iter().filter(|frame| batches.matches(frame)).collect();
            // The ledger and the first entry lie in these bytes.
            let is_twin =
                |at: usize| sent[..at].iter().any(|f| f.body[4..20] == sent[at].body[4..20]);
            (0..sent.len()).any(is_twin)
        })
        .await;
        held.release();
    };
    // Where a read's first batch starts depends on timing, but there are fewer such places.
    let reads = (0..16).map(|_| assert_entries(reader.read(..), 0..300));
    tokio::join!(futures::future::join_all(reads), release);
}

#[tokio::test]
async fn nonsense_from_a_bookie_costs_only_the_connection() {
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let (reader, bookie) = lone_ledger(&rig, &bk).await;
    for nonsense in
        [&b"\xff\xff\xff\xff"[..], b"\0\0\0\0", b"\0\0\0\x03\xff\xff\xff", b"HTTP/1.1 400\r\n"]
    {
        let rule = bookie.proxy().on(Match::replies()).replace_raw(nonsense);
        reader.read_entry(5).await.unwrap();
        assert!(rule.has_fired());

        let writer = bk.create_ledger().await.unwrap();
        let member = rig.member(&writer.metadata(), 0);
        let rule = member.proxy().on(v2(Match::replies(), ADD)).replace_raw(nonsense);
        append(&writer, 0..10).await.unwrap();
        assert!(rule.has_fired());
        assert_recovers(&bk, writer.id(), 10).await;
        // The writer is fenced, but must not go on to use up the next round's rule.
        _ = writer.close().await;
    }
}

#[tokio::test]
async fn the_connections_close_with_the_last_handle() {
    let rig = Rig::take().await;
    let open = || rig.bookies().iter().map(|bookie| bookie.proxy().open()).sum::<usize>();
    let writer = rig.client().await.create_ledger().await.unwrap();
    append(&writer, 0..10).await.unwrap();
    let reader = writer.reader();
    drop(writer);
    assert_entries(reader.tail(0), 0..10).await;
    assert!(open() > 0);
    drop(reader);
    eventually("all connections close", async || open() == 0).await;
}
