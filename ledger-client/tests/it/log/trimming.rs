//! Truncation, retention and deletion.

use std::time::Duration;

use curator_test::{Op, eventually, within};
use futures::TryStreamExt;
use ledger_client::Error;
use ledger_client::log::{LogError, LogLedger, Position, Retention};

use super::{Site, append, assert_next, assert_records, collect, fill, sent_while_idle};
use crate::support::client_behind_proxy;

#[tokio::test]
async fn truncation_deletes_whole_ledgers_and_their_pages() {
    let site = Site::new().await.with_small_pages().await;
    let writer = fill(&site.log, 7).await;
    for (before, first) in [(0, 0), (9, 0), (10, 10), (5, 10), (59, 50)] {
        assert_eq!(site.log.truncate(Position(before)).await.unwrap(), Position(first));
        assert_records(site.log.read(..), first..70).await;
        site.assert_no_leak().await;
    }
    assert_eq!(site.bk.zookeeper().children(site.folder().await).await.unwrap().names, ["2"]);

    append(&writer, 70..75).await;
    assert_eq!(site.log.truncate(Position(75)).await.unwrap(), Position(70));
    writer.close().await.unwrap();
    assert_eq!(site.log.truncate(Position(75)).await.unwrap(), Position(75));
    let info = site.log.info().await.unwrap();
    assert_eq!((info.records(), info.bytes, info.ledgers), (0, 0, 0));
    assert_eq!(site.existing().await, []);
    append(&site.log.writer().await.unwrap(), 75..76).await;
}

#[tokio::test]
async fn a_reader_is_told_if_and_only_if_it_has_missed_records() {
    let site = Site::new().await.with_small_pages().await;
    let _writer = fill(&site.log, 7).await;
    let (mut overtaken, mut just_in_time) = (site.log.tail(..), site.log.read(Position(40)..));
    assert_next(&mut overtaken, 0..10).await;
    assert_next(&mut just_in_time, 40..50).await;
    site.log.truncate(Position(50)).await.unwrap();

    assert_records(just_in_time, 50..70).await;
    assert_records(site.log.read(Position(50)..), 50..70).await;
    for (records, missed) in [(overtaken, 10), (site.log.read(Position(49)..), 49)] {
        let error = collect(records).await.unwrap_err();
        let Error::LogTruncated { position, first, .. } = error else { panic!("{error}") };
        assert_eq!((position, first), (Position(missed), Position(50)));
    }
}

#[tokio::test]
async fn retention_by_size_keeps_at_least_the_limit() {
    let site = Site::new().await.with_small_pages().await;
    fill(&site.log, 5).await.close().await.unwrap();
    let ledgers: Vec<LogLedger> = site.log.ledgers().try_collect().await.unwrap();
    let last_two = ledgers[3].bytes + ledgers[4].bytes;
    let retain = |bytes| site.log.retain(Retention::default().bytes(bytes));
    assert_eq!(site.log.retain(Retention::default()).await.unwrap(), Position(0));
    assert_eq!(retain(last_two + 1).await.unwrap(), Position(20));
    assert_eq!(retain(last_two).await.unwrap(), Position(30));

    let writer = site.log.writer().retention(Retention::default().bytes(1)).await.unwrap();
    append(&writer, 50..60).await;
    writer.roll().await.unwrap();
    eventually("it trims", async || site.log.info().await.unwrap().first == Position(50)).await;
    append(&writer, 60..70).await;
    writer.close().await.unwrap();
    assert_records(site.log.read(..), 60..70).await;
    site.assert_no_leak().await;
}

#[tokio::test]
async fn retention_by_age_empties_an_idle_log() {
    let site = Site::new().await;
    fill(&site.log, 2).await.close().await.unwrap();
    for age in [Duration::from_secs(3600), Duration::MAX] {
        assert_eq!(site.log.retain(Retention::default().age(age)).await.unwrap(), Position(0));
    }
    let age = Duration::from_millis(300);
    let open = site.log.writer().roll_age(age / 3).retention(Retention::default().age(age));
    let writer = open.await.unwrap();
    append(&writer, 20..30).await;
    eventually("one ledger is left", async || {
        site.log.info().await.unwrap().first == Position(30) && site.existing().await.len() == 1
    })
    .await;
}

#[tokio::test]
async fn retention_by_age_costs_an_idle_writer_no_commits() {
    let site = Site::new().await;
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let open = site.through(&far).writer().retention(Retention::default().age(Duration::ZERO));
    let _writer = open.await.unwrap();
    eventually("it is quiet for five of its looks at the ledgers' ages", async || {
        sent_while_idle(&far, &proxy).await.iter().all(|frame| frame.op != Op::Multi)
    })
    .await;
}

#[tokio::test]
async fn deletion_stops_the_writer_and_leaves_nothing() {
    let site = Site::new().await.with_small_pages().await;
    let old = fill(&site.log, 5).await;
    assert!(site.log.delete().await.unwrap());
    assert!(matches!(within("it hears", old.closed()).await, Err(Error::NoSuchLog { .. })));
    site.assert_gone().await;
    assert_eq!(site.bk.zookeeper().exists(site.log.path()).await.unwrap(), None);

    assert!(!site.log.delete().await.unwrap());
    assert!(matches!(site.log.info().await, Err(Error::NoSuchLog { .. })));
    assert!(matches!(site.log.truncate(Position(1)).await, Err(Error::NoSuchLog { .. })));
    assert!(matches!(collect(site.log.tail(..)).await, Err(Error::NoSuchLog { .. })));
    append(&site.log.writer().await.unwrap(), 0..1).await;
}

#[tokio::test]
async fn deletion_spares_what_else_the_path_holds() {
    let site = Site::new().await;
    let (zk, path) = (site.bk.zookeeper(), site.log.path());
    let inner = site.bk.log(format!("{path}/inner")).unwrap();
    fill(&inner, 1).await.close().await.unwrap();
    site.log.create().await.unwrap();
    site.log.delete().await.unwrap();
    assert_records(inner.read(..), 0..10).await;

    inner.delete().await.unwrap();
    zk.set(path, "mine").await.unwrap();
    site.log.create().await.unwrap();
    site.log.delete().await.unwrap();
    assert_eq!(zk.get(path).await.unwrap().data, "mine");
}

#[tokio::test]
async fn a_ledger_that_was_deleted_by_hand_is_never_skipped() {
    let site = Site::new().await;
    let _writer = fill(&site.log, 2).await;
    for ledger in &site.listed().await[1..] {
        site.bk.delete_ledger(*ledger).await.unwrap();
    }
    let mut records = site.log.read(..);
    assert_next(&mut records, 0..10).await;
    assert!(matches!(collect(records).await, Err(Error::Log(LogError::Unreadable { .. }))));
    assert!(matches!(site.log.writer().await, Err(Error::Log(LogError::Unreadable { .. }))));
    assert!(site.log.delete().await.unwrap());
    site.assert_gone().await;
}
