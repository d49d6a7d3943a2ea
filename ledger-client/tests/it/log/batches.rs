//! Atomic batches, large records and producers.

use curator_test::{Frame, Match, Rule, eventually, within};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};
use ledger_client::log::{Log, LogError, Position};
use ledger_client::{Bytes, Error, LedgerClient};

use super::{Site, append, assert_next, assert_records, collect, payloads};
use crate::support::{ADD, BATCH_READ, Rig, V3_READ, client_with, patient, payload, v2, v3};

/// A client whose entries hold 1 KiB, so that small batches have many.
async fn narrow(rig: &Rig) -> LedgerClient {
    rig.client_with(patient().max_frame_size(2048)).await
}

/// Keeps entry `first` and those after it from the bookies.
fn withhold(rig: &Rig, ledger: u64, first: u64) -> Vec<Rule> {
    // An add has 4 bytes of header and a key of 20, and then the ids of the ledger and the entry.
    let is_late = move |frame: &Frame| {
        frame.body[24..32] == ledger.to_be_bytes() && frame.body[32..40] >= first.to_be_bytes()[..]
    };
    let adds = v2(Match::requests(), ADD).when(is_late);
    rig.bookies().iter().map(|bookie| bookie.proxy().on(adds.clone()).always().discard()).collect()
}

async fn open_ledger(log: &Log) -> u64 {
    log.info().await.unwrap().open_ledger.unwrap().0
}

#[tokio::test]
async fn a_batch_that_a_takeover_cuts_short_is_never_seen() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let old = site.through(&narrow(&rig).await).writer().await.unwrap();
    assert_eq!(old.append_batch((0..30).map(payload)).await.unwrap(), Position(0)..Position(30));
    let (mut tail, ledger) = (site.log.tail(..), open_ledger(&site.log).await);
    assert_next(&mut tail, 0..30).await;
    let reader = site.bk.open_ledger(ledger).await.unwrap();
    let last = reader.read_last_add_confirmed().await.unwrap().unwrap().0;
    assert!(last >= 4, "{last}");

    // Three entries of the next batch are stored and confirmed.
    let withheld = withhold(&rig, ledger, last + 4);
    let torn = old.append_batch_once("producer", 0, vec!["torn"; 5000]);
    let is_stored = async || reader.read_last_add_confirmed().await.unwrap().unwrap().0 == last + 3;
    eventually("the first parts are confirmed", is_stored).await;
    assert!(tail.next().now_or_never().is_none());
    assert_records(site.log.read_provisional(..), 0..30).await;
    assert_records(site.log.read(Position(29)..), 29..30).await;
    assert_eq!(site.log.info().await.unwrap().end, Position(30));

    let new = site.log.writer().await.unwrap();
    assert_eq!(new.next_sequence("producer"), 0);
    append(&new, 30..35).await;
    assert_next(&mut tail, 30..35).await;
    for start in [0, 17, 30] {
        assert_records(site.log.read(Position(start)..), start..35).await;
    }
    drop(withheld);
    rig.bookies().iter().for_each(|bookie| bookie.proxy().cut());
    assert!(within("the append ends", torn).await.unwrap_err().is_fenced());
}

#[tokio::test]
async fn a_batch_whose_ledger_fails_is_written_whole_to_the_next() {
    let rig = Rig::take().await;
    let site = Site::on(narrow(&rig).await).await;
    let writer = site.log.writer().await.unwrap();
    writer.append_batch((0..30).map(payload)).await.unwrap();
    let reader = site.bk.open_ledger(open_ledger(&site.log).await).await.unwrap();
    let confirmed = async || reader.read_last_add_confirmed().await.unwrap().map(|last| last.0);
    let withheld = withhold(&rig, reader.id().0, 10);
    let batch = writer.append_batch((30..100).map(payload));
    eventually("the first parts are confirmed", async || confirmed().await == Some(9)).await;
    // Autorecovery does this to an open ledger that has lost a bookie.
    site.bk.open_ledger(reader.id()).recover().await.unwrap();
    drop(withheld);
    rig.bookies().iter().for_each(|bookie| bookie.proxy().cut());
    assert_eq!(within("the append ends", batch).await.unwrap(), Position(30)..Position(100));
    assert_eq!(writer.append_batch([""; 0]).await.unwrap(), Position(100)..Position(100));
    writer.close().await.unwrap();
    assert_records(site.log.read(..), 0..100).await;
    assert_records(site.log.read(Position(64)..Position(66)), 64..66).await;
}

#[tokio::test]
async fn a_record_of_256_mib_is_written_and_read() {
    let site = Site::new().await;
    let writer = site.log.writer().quorum(1, 1, 1).await.unwrap();
    assert_eq!(writer.max_record_size(), 256 << 20);
    // The pattern's length shares no factor with that of a part.
    let mut large = Vec::from_iter(0..251).repeat((256 << 20) / 251 + 1);
    large.truncate(256 << 20);
    let records = ["before".into(), Bytes::from(large), "after".into()];
    try_join_all(records.clone().map(|record| writer.append(record))).await.unwrap();
    writer.close().await.unwrap();
    let read = futures::TryStreamExt::try_collect::<Vec<_>>(site.log.read(..)).await.unwrap();
    assert!(read.into_iter().map(|record| record.into_payload()).eq(records));
    site.log.delete().await.unwrap();
}

#[tokio::test]
async fn a_batch_past_the_limits_is_refused_at_once() {
    let writer = Site::new().await.log.writer().await.unwrap();
    let large = std::iter::repeat_n(Bytes::from(vec![0; 1 << 20]), 257);
    assert!(matches!(
        writer.append_batch(large).now_or_never(),
        Some(Err(Error::RecordTooLarge { .. }))
    ));
    let endless = writer.append_batch(std::iter::repeat("")).now_or_never();
    assert!(matches!(endless, Some(Err(Error::InvalidArgument(_)))));
    append(&writer, 0..1).await;
}

#[tokio::test]
async fn a_producers_append_happens_once_through_takeovers_and_truncation() {
    let site = Site::new().await;
    let silent = site.through(&client_with(patient().publish_delay(None)).await);
    let first = silent.writer().await.unwrap();
    let sends = [("a", 0), ("a", 0), ("b", 0), ("a", 1)];
    let sent =
        sends.map(|(name, number)| first.append_once(name, number, format!("{name}{number}")));
    let positions = try_join_all(sent).await.unwrap();
    assert_eq!(positions, [Some(0), None, Some(1), Some(2)].map(|at| at.map(Position)));
    first.append("plain").await.unwrap();

    // The next writer learns of them from the ledger.
    let second = site.log.writer().await.unwrap();
    assert_eq!(["a", "b", "c"].map(|name| second.next_sequence(name)), [2, 1, 0]);
    assert_eq!(second.append_once("a", 1, "again").await.unwrap(), None);
    let gap = second.append_once("a", 3, "a3").await;
    assert!(matches!(gap, Err(Error::Log(LogError::OutOfSequence { expected: 2, .. }))), "{gap:?}");
    let batch = second.append_batch_once("a", 2, ["a2", "a2 too"]).await.unwrap();
    assert_eq!(batch, Some(Position(4)..Position(6)));
    assert_eq!(payloads(site.log.read(..)).await, ["a0", "b0", "a1", "plain", "a2", "a2 too"]);

    // And the one after it from the head, as no ledger is left.
    second.close().await.unwrap();
    site.log.truncate(Position(6)).await.unwrap();
    assert_eq!(site.existing().await, []);
    let third = site.log.writer().await.unwrap();
    assert_eq!(third.append_batch_once("a", 2, ["again"]).await.unwrap(), None);
    assert_eq!(third.append_once("b", 0, "again").await.unwrap(), None);
    assert_eq!(third.append_once("b", 1, "b1").await.unwrap(), Some(Position(6)));
}

#[tokio::test]
async fn a_repeat_is_not_answered_before_the_first_append_is_safe() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let writer = site.log.writer().await.unwrap();
    writer.append_once("a", 0, "a0").await.unwrap();
    let withheld = withhold(&rig, open_ledger(&site.log).await, 1);
    let lost = writer.append_once("a", 1, "a1");
    eventually("it is sent", async || withheld.iter().any(Rule::has_fired)).await;
    let repeat = writer.append_once("a", 1, "a1");
    let next = site.log.writer().await.unwrap();
    drop(withheld);
    rig.bookies().iter().for_each(|bookie| bookie.proxy().cut());
    assert!(within("the appends end", lost).await.is_err() && repeat.await.is_err());
    assert_eq!(next.append_once("a", 1, "a1").await.unwrap(), Some(Position(1)));
}

#[tokio::test]
async fn the_producers_are_bounded_and_a_takeover_reads_only_the_end_of_the_ledger() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let writer = site.log.writer().quorum(1, 1, 1).await.unwrap();
    try_join_all((0..1000).map(|n| writer.append_once(n.to_string(), 0, ""))).await.unwrap();
    for name in ["one too many", "", "a\nb", &"long".repeat(33)] {
        assert!(matches!(writer.append_once(name, 0, "").await, Err(Error::InvalidArgument(_))));
    }
    writer.forget_producer("7").await.unwrap();
    writer.append_once("newcomer", 0, "").await.unwrap();
    let large = Bytes::from(vec![0; 1 << 20]);
    try_join_all((1..=30).map(|n| writer.append_once("1", n, large.clone()))).await.unwrap();
    writer.forget_producer("8").await.unwrap();

    rig.bookies().iter().for_each(|bookie| bookie.proxy().clear_frames());
    let next = site.through(&rig.client().await).writer().await.unwrap();
    let names = ["0", "1", "7", "8", "999", "newcomer"];
    assert_eq!(names.map(|name| next.next_sequence(name)), [1, 31, 0, 0, 1, 1]);
    let reads = [v2(Match::replies(), BATCH_READ), v3(Match::replies(), V3_READ)];
    let frames = rig.bookies().into_iter().flat_map(|bookie| bookie.proxy().frames());
    let frames = frames.filter(|frame| reads.iter().any(|read| read.matches(frame)));
    let bytes: usize = frames.map(|frame| frame.body.len()).sum();
    assert!((1 << 20..12 << 20).contains(&bytes), "{bytes}");
    assert_eq!(collect(site.log.read(Position(1030)..)).await.unwrap().len(), 1);
    site.log.delete().await.unwrap();
}
