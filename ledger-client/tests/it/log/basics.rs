//! Writing, reading, rolling and taking over while nothing fails.

use std::time::{Duration, SystemTime};

use curator_test::{eventually, pending_until, within};
use futures::{FutureExt, StreamExt, TryStreamExt};
use ledger_client::Error;
use ledger_client::log::{LogError, LogLedger, Position};

use super::{Site, append, assert_next, assert_records, collect, fill, sent_while_idle};
use crate::support::client_behind_proxy;

#[tokio::test]
async fn records_keep_their_positions_across_writers() {
    let site = Site::new().await;
    let before = SystemTime::now() - Duration::from_secs(1);
    for start in [0, 500] {
        let writer = site.log.writer().await.unwrap();
        assert_eq!(writer.end(), Position(start));
        append(&writer, start..start + 500).await;
        writer.close().await.unwrap();
        writer.close().await.unwrap();
        assert!(matches!(writer.append("late").await, Err(Error::LogWriterClosed { .. })));
    }
    assert_records(site.log.read(..), 0..1000).await;
    let last = collect(site.log.read(Position(999)..)).await.unwrap().remove(0);
    assert!((before..=SystemTime::now()).contains(&last.time()));

    let info = site.log.info().await.unwrap();
    assert_eq!((info.first, info.end, info.records()), (Position(0), Position(1000), 1000));
    assert_eq!((info.ledgers, info.open_ledger, info.last_write), (2, None, Some(last.time())));
    let mut bytes = 0;
    for ledger in site.listed().await {
        bytes += site.bk.ledger_metadata(ledger).await.unwrap().length().unwrap();
    }
    assert_eq!(info.bytes, bytes);
    site.assert_no_leak().await;
}

#[tokio::test]
async fn a_reader_starts_and_stops_at_any_position() {
    let site = Site::new().await.with_small_pages().await;
    let mut end = 0;
    // Empty ledgers between ledgers whose entries hold from one record to several.
    for batches in [&[3, 1, 4][..], &[], &[], &[1], &[1, 5, 2, 1, 1, 3], &[], &[2, 2]] {
        let writer = site.log.writer().await.unwrap();
        for count in batches {
            append(&writer, end..end + count).await;
            end += count;
        }
    }
    site.log.recover().await.unwrap();
    for start in 0..end + 2 {
        assert_records(site.log.read(Position(start)..), start..end).await;
        let two = site.log.read(Position(start)..=Position(start + 1));
        if start + 2 <= end {
            assert_records(two, start..start + 2).await;
        } else {
            assert!(matches!(collect(two).await, Err(Error::Log(LogError::PastEnd { .. }))));
        }
    }
    assert_records(site.log.tail(..Position(5)), 0..5).await;
    assert_records(site.log.read(Position(u64::MAX)..), 0..0).await;
}

#[tokio::test]
async fn an_idle_writer_sends_at_once_and_a_busy_one_batches() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    append(&writer, 0..1).await;
    append(&writer, 1..2000).await;
    writer.close().await.unwrap();
    let ledger = site.bk.ledger_metadata(site.listed().await[0]).await.unwrap();
    let (entries, length) = (ledger.last_entry().unwrap().0 + 1, ledger.length().unwrap());
    assert!((length >> 16..=(length >> 16) + 3).contains(&entries), "{entries} for {length}");
    assert_records(site.log.read(..), 0..2000).await;
}

#[tokio::test]
async fn a_ledger_rolls_by_size() {
    let site = Site::new().await;
    let writer = site.log.writer().roll_bytes(5000).await.unwrap();
    append(&writer, 0..200).await;
    writer.close().await.unwrap();
    let ledgers: Vec<LogLedger> = site.log.ledgers().try_collect().await.unwrap();
    let (_, full) = ledgers.split_last().unwrap();
    assert!(full.len() >= 5 && full.iter().all(|it| (5000..10_000).contains(&it.bytes)));
    assert!(ledgers.windows(2).all(|two| two[0].positions.end == two[1].positions.start));
    assert_records(site.log.read(..), 0..200).await;
}

#[tokio::test]
async fn a_ledger_rolls_by_age_unless_it_is_empty() {
    let site = Site::new().await;
    let writer = site.log.writer().roll_age(Duration::from_millis(1)).await.unwrap();
    append(&writer, 0..3).await;
    eventually("it rolls", async || site.log.info().await.unwrap().ledgers == 2).await;
    assert_records(site.log.read(..), 0..3).await;
    assert_eq!(writer.roll().await.unwrap(), Position(3));
    let ledgers = site.log.ledgers().map_ok(|it| (it.positions.end.0, it.bytes > 0, it.is_open));
    assert_eq!(
        ledgers.try_collect::<Vec<_>>().await.unwrap(),
        [(3, true, false), (3, false, true)]
    );
}

#[tokio::test]
async fn a_takeover_stops_even_an_idle_writer() {
    let site = Site::new().await;
    let old = site.log.writer().await.unwrap();
    append(&old, 0..10).await;
    let new = site.log.writer().await.unwrap();
    assert_records(site.log.read(..), 0..10).await;
    let heard = within("the old writer hears", old.closed()).await.unwrap_err();
    assert!(matches!(heard, Error::Log(LogError::TakenOver { .. })), "{heard}");
    let refused = old.append("late").await.unwrap_err();
    assert!(matches!(refused, Error::LogWriterStopped { .. }) && refused.is_fenced());
    assert!(old.roll().await.is_err() && old.flush().await.is_err() && old.close().await.is_err());
    append(&new, 10..20).await;
    new.close().await.unwrap();
    assert_records(site.log.read(..), 0..20).await;
    assert_eq!(site.existing().await.len(), 2);
}

#[tokio::test]
async fn of_writers_that_open_at_once_one_is_left() {
    let site = Site::new().await;
    let opened = futures::future::join_all((0..6).map(|_| site.log.writer().into_future())).await;
    let mut working = 0;
    for writer in &opened {
        match async { writer.as_ref().map_err(Clone::clone)?.append("mine").await }.await {
            Ok(_) => working += 1,
            Err(error) => assert!(error.is_fenced(), "{error}"),
        }
    }
    assert_eq!(working, 1);
    site.assert_no_leak().await;
}

#[tokio::test]
async fn a_writer_that_cannot_start_leaves_the_working_one_alone() {
    let site = Site::new().await;
    let working = site.log.writer().await.unwrap();
    let (head, open) = (site.head().await, || site.log.writer());
    assert!(matches!(open().quorum(9, 2, 2).await, Err(Error::NotEnoughBookies(_))));
    assert!(matches!(open().quorum(1, 2, 3).await, Err(Error::InvalidQuorum { .. })));
    for bad in [open().roll_bytes(0), open().roll_age(Duration::ZERO), open().max_pending_bytes(0)]
    {
        assert!(matches!(bad.await, Err(Error::InvalidArgument(_))));
    }
    assert_eq!(site.head().await, head);
    append(&working, 0..1).await;
    assert!(site.bk.log("/").is_err() && site.bk.log("logs//a").is_err());
}

#[tokio::test]
async fn a_tail_follows_rolls_and_takeovers_and_is_told_of_them() {
    let site = Site::new().await.with_small_pages().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let (mut tail, mut ahead) = (site.through(&far).tail(..), site.log.tail(Position(44)..));
    let quiet = async |tail: &mut ledger_client::log::Records| {
        // Whatever the reader still has to ask, it comes to rest for longer than any retry pause.
        eventually("the reader asks nothing", async || {
            let sent = sent_while_idle(&far, &proxy);
            pending_until("the client has been idle", tail.next(), sent).await.is_empty()
        })
        .await;
    };
    quiet(&mut tail).await;
    assert!(ahead.next().now_or_never().is_none());
    let first = fill(&site.log, 3).await;
    append(&first, 30..35).await;
    assert_next(&mut tail, 0..35).await;
    quiet(&mut tail).await;
    let second = site.log.writer().await.unwrap();
    append(&second, 35..40).await;
    second.close().await.unwrap();
    assert_next(&mut tail, 35..40).await;

    proxy.cut();
    let third = site.log.writer().await.unwrap();
    append(&third, 40..50).await;
    assert_next(&mut tail, 40..50).await;
    assert_next(&mut ahead, 44..50).await;
    // A tail needs the news from one bookie, and a query may be answered by the others.
    eventually("the end is known", async || site.log.info().await.unwrap().end == Position(50))
        .await;
    site.log.delete().await.unwrap();
    assert!(matches!(collect(tail).await, Err(Error::NoSuchLog { .. })));
}

#[tokio::test]
async fn records_from_empty_to_more_than_an_entry_are_taken_and_too_large_ones_refused_at_once() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    const ENTRY: usize = (5 << 20) - 1024;
    let limit = writer.max_record_size();
    let refused = writer.append(vec![0; limit + 1]).now_or_never();
    assert!(matches!(refused, Some(Err(Error::RecordTooLarge { size, .. })) if size == limit + 1));
    let records = [0, ENTRY - 21, ENTRY - 20, 70_000, 1].map(|size| vec![size as u8; size]);
    records.iter().for_each(|record| drop(writer.append(record.clone())));
    assert_eq!(writer.flush().await.unwrap(), Position(5));
    writer.close().await.unwrap();
    let read = collect(site.log.read(..)).await.unwrap();
    assert!(read.iter().map(|record| record.payload()).eq(records.iter().map(Vec::as_slice)));
}

#[tokio::test]
async fn a_full_writer_makes_appends_wait() {
    let site = Site::new().await;
    let writer = site.log.writer().max_pending_bytes(1000).await.unwrap();
    // The writer's task shares this thread, so nothing is acknowledged before the first await.
    let mut accepted = 0;
    while writer.ready().now_or_never().is_some() {
        drop(writer.append(vec![0; 100]));
        accepted += 1;
    }
    assert_eq!(accepted, 10);
    let (dropped, kept) = (writer.append("dropped"), writer.append("kept"));
    drop(dropped);
    assert_eq!(writer.flush().await.unwrap(), Position(12));
    assert_eq!(kept.await.unwrap(), Position(11));
    writer.ready().await.unwrap();
}

#[tokio::test]
async fn a_dropped_writer_writes_what_it_has_and_closes() {
    let site = Site::new().await;
    let writer = site.log.writer().max_pending_bytes(500).await.unwrap();
    let appended = append(&writer, 0..50);
    drop(writer);
    appended.await;
    eventually("it closes", async || site.log.info().await.unwrap().open_ledger.is_none()).await;
    assert_records(site.log.read(..), 0..50).await;
}

#[test]
fn positions_print_and_parse() {
    for position in [Position(0), Position(1234), Position(u64::MAX)] {
        assert_eq!(position.to_string().parse::<Position>().unwrap(), position);
    }
    assert_eq!(" 17\r\n".parse::<Position>().unwrap().next(), Position(18));
    for text in ["", "-1", "1:2", "18446744073709551616"] {
        let error = text.parse::<Position>().unwrap_err().to_string();
        assert!(error.contains("is not a position"), "{error}");
    }
}
