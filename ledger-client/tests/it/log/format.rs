//! The stored form. The files in `v1` are a log as version 1 leaves it, and must never change.

use std::time::{Duration, SystemTime};

use curator_test::proptest_config;
use futures::TryStreamExt;
use ledger_client::log::format::{Batch, FormatError, Head, Page};
use ledger_client::log::{Position, Retention};
use ledger_client::{Bytes, Error};
use proptest::prelude::*;

use super::{Site, collect, entry, fill};

const HEAD: &str = include_str!("v1/head");
const PAGE: &str = include_str!("v1/page-0");
/// The first ledger has been truncated, the third is empty, and the fourth's writer has died.
const LEDGERS: [(u64, &[&[u8]]); 3] = [
    (900_000_002, &[include_bytes!("v1/entry-2-0"), include_bytes!("v1/entry-2-1")]),
    (900_000_003, &[]),
    (900_000_004, &[include_bytes!("v1/entry-4-0")]),
];

#[tokio::test]
async fn a_log_of_version_1_is_read_continued_and_deleted() {
    let site = Site::new().await;
    let zk = site.bk.zookeeper();
    let cluster = zk.get(format!("{}/INSTANCEID", site.bk.root())).await.unwrap().data;
    let head = HEAD.replace("CLUSTER", str::from_utf8(&cluster).unwrap());
    let page = format!("{}/0123456789abcdef0123456789abcdef/0", site.head_path());
    zk.create(site.head_path()).data(head).with_parents().await.unwrap();
    zk.create(page).data(PAGE).with_parents().await.unwrap();
    let mut writers = Vec::new();
    for (id, entries) in LEDGERS {
        let writer = site.bk.create_ledger().id(id).await.unwrap();
        for entry in entries {
            writer.append(*entry).await.unwrap();
        }
        writers.push(writer);
    }
    for closed in &writers[..2] {
        closed.close().await.unwrap();
    }

    let writer = site.log.writer().await.unwrap();
    assert_eq!(writer.append("nine").await.unwrap(), Position(9));
    writer.close().await.unwrap();
    let records = collect(site.log.read(..)).await.unwrap();
    let found: Vec<_> = records.iter().map(|it| (it.position().0, it.payload())).collect();
    let expected: [&[u8]; 5] = [b"five", b"", &[b'7'; 137], b"\0\xff\n", b"nine"];
    assert_eq!(found, (5..).zip(expected).collect::<Vec<_>>());
    assert_eq!(records[2].time(), SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_002));
    let info = site.log.info().await.unwrap();
    assert_eq!((info.first, info.bytes, info.ledgers), (Position(5), 179 + 21 + 22, 4));

    // What version 1 lacks can be added to the same log.
    let writer = site.log.writer().await.unwrap();
    assert_eq!(writer.append_once("producer", 0, "ten").await.unwrap(), Some(Position(10)));
    assert_eq!(collect(site.log.cursor("consumer").await.unwrap().read()).await.unwrap().len(), 6);
    assert_eq!(site.log.seek(records[2].time()).await.unwrap(), Position(7));
    site.log.delete_cursor("consumer").await.unwrap();

    let day = Retention::default().age(Duration::from_secs(24 * 60 * 60));
    assert_eq!(site.log.retain(day).await.unwrap(), Position(9));
    site.log.delete().await.unwrap();
    for (id, _) in LEDGERS {
        assert!(matches!(site.bk.ledger_metadata(id).await, Err(Error::NoSuchLedger { .. })));
    }
    site.assert_gone().await;
}

#[tokio::test]
async fn version_1_is_what_gets_written() {
    assert_eq!(Head::decode(HEAD.as_bytes()).unwrap().encode(), HEAD.as_bytes());
    assert_eq!(Page::decode(PAGE.as_bytes()).unwrap().encode(), PAGE.as_bytes());

    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    writer.append("zero").await.unwrap();
    tokio::try_join!(writer.append("one"), writer.append("")).unwrap();
    writer.close().await.unwrap();
    let time = collect(site.log.read(..)).await.unwrap()[2].time();
    let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as u64;
    let ledger = site.bk.open_ledger(site.listed().await[0]).await.unwrap();
    assert_eq!(ledger.read_entry(1).await.unwrap().payload(), entry(1, time, &[b"one", b""]));
}

/// The first release judges a head by its first line alone, and refuses any version but 1 by name.
#[tokio::test]
async fn a_log_stays_in_version_1_until_it_needs_more_and_then_its_head_says_so_first() {
    let site = Site::new().await;
    let version = async || site.head().await.lines().next().unwrap().to_owned();
    let writer = fill(&site.log, 1).await;
    writer.append_batch(["fits", "one entry"]).await.unwrap();
    assert_eq!(version().await, "curator-log 1");
    site.log.cursor("consumer").await.unwrap();
    assert_eq!(version().await, "curator-log 2");
    site.log.delete_cursor("consumer").await.unwrap();
    assert_eq!(version().await, "curator-log 1");

    writer.append_once("p", 0, "x").await.unwrap();
    assert_eq!(version().await, "curator-log 2");
    let time = collect(site.log.read(Position(12)..)).await.unwrap()[0].time();
    let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as u64;
    writer.close().await.unwrap();
    assert!(site.head().await.ends_with(r#""extended":true,"producers":{"p":1}}"#));
    let ledger = site.bk.open_ledger(site.listed().await[2]).await.unwrap();
    let (longs, ints) = ([12, time, 1].map(u64::to_be_bytes), [1, 0, 1].map(u32::to_be_bytes));
    let body = b"\0\0\x01\x01p\0\0\0\0\0\0\0\x01\x01x";
    let expected = [&[2], longs.as_flattened(), ints.as_flattened(), body].concat();
    assert_eq!(ledger.read_entry(0).await.unwrap().payload(), expected);
}

/// Checks that every call fails in the expected way, and that none changes anything.
async fn assert_refused(site: &Site, is_expected: impl Fn(&Error) -> bool) {
    let log = &site.log;
    let state = async || (site.head().await, site.existing().await);
    let before = state().await;
    let errors = [
        log.create().await.err(),
        log.writer().await.err(),
        log.recover().await.err(),
        log.truncate(Position(10)).await.err(),
        log.retain(Retention::default().bytes(0)).await.err(),
        log.delete().await.err(),
        log.info().await.err(),
        log.cursor("consumer").await.err(),
        log.seek(SystemTime::now()).await.err(),
        log.export().try_next().await.err(),
        log.ledgers().try_next().await.err(),
        collect(log.read(..)).await.err(),
        collect(log.tail(..)).await.err(),
    ];
    for error in errors {
        assert!(error.as_ref().is_some_and(&is_expected), "{error:?}");
    }
    assert_eq!(state().await, before);
}

#[tokio::test]
async fn a_newer_version_is_refused_before_anything_is_changed() {
    let site = Site::new().await;
    fill(&site.log, 1).await.close().await.unwrap();
    site.edit_head("curator-log 1\n{", "curator-log 3\nanything {").await;
    assert_refused(&site, |error| {
        matches!(error, Error::NewerLogFormat { version: 3, .. })
            && error.to_string().contains("version 3 of the log format")
    })
    .await;
    assert_eq!(Page::decode(b"curator-log 300\n\xff"), Err(FormatError::Newer(300)));
    assert_eq!(Batch::decode(Bytes::from_static(&[3])).unwrap_err(), FormatError::Newer(3));
}

#[tokio::test]
async fn a_log_of_another_cluster_is_refused() {
    let site = Site::new().await;
    fill(&site.log, 1).await.close().await.unwrap();
    site.edit_head(r#""cluster":""#, r#""cluster":"other-"#).await;
    assert_refused(&site, |error| error.to_string().contains("has been formatted since")).await;
}

#[tokio::test]
async fn a_damaged_head_is_refused() {
    let site = Site::new().await;
    fill(&site.log, 1).await.close().await.unwrap();
    site.edit_head(r#""first":0"#, r#""first":9"#).await;
    assert_refused(&site, |error| matches!(error, Error::BadMetadata { .. })).await;
}

#[tokio::test]
async fn a_ledger_that_does_not_fit_its_place_is_an_error() {
    let site = Site::new().await;
    fill(&site.log, 2).await.close().await.unwrap();
    let ledgers = site.listed().await;
    site.edit_head(&format!("[{},[", ledgers[1]), &format!("[{},[", ledgers[0])).await;
    let error = collect(site.log.read(..)).await.unwrap_err().to_string();
    assert!(error.contains("at position 0 where its log is at 10"), "{error}");
}

#[test]
fn impossible_values_are_malformed() {
    let huge = u64::MAX.to_string();
    for (from, to) in [
        ("curator-log 1", "curator-log 0"),
        ("curator-log 1", "hello"),
        ("0123456789abcdef0", "../3456789abcdef0"),
        (r#""page_size":2"#, r#""page_size":0"#),
        (r#""pages":1"#, &format!(r#""pages":{huge}"#)),
        (r#""deleted":1"#, r#""deleted":2"#),
        ("[5,40,", "[5,400,"),
        ("3,[8,", "3,[7,"),
        ("3,[8,", &format!("3,[{huge},")),
        (r#""open""#, r#""unknown""#),
        (r#""open""#, r#""extended":true,"open""#),
    ] {
        let decoded = Head::decode(HEAD.replacen(from, to, 1).as_bytes());
        assert!(matches!(decoded, Err(FormatError::Malformed(_))), "{to}: {decoded:?}");
    }
    let cut_short = entry(0, 0, &[b"abc"])[..20].to_vec();
    for entry in [vec![], entry(0, 0, &[]), entry(u64::MAX, 0, &[b""]), cut_short] {
        assert!(matches!(Batch::decode(entry.into()), Err(FormatError::Malformed(_))));
    }
}

proptest! {
    #![proptest_config(proptest_config(2000))]

    #[test]
    fn what_survives_damage_is_consistent(
        sample in prop::sample::select(vec![HEAD.as_bytes(), PAGE.as_bytes(), LEDGERS[0].1[0]]),
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), 0..3_usize, prop_oneof![any::<u8>(), b'0'..=b'9']),
            1..4,
        ),
    ) {
        let mut data = sample.to_vec();
        for (at, removed, byte) in edits {
            let at = at.index(data.len());
            data.splice(at..data.len().min(at + removed), [byte]);
        }
        if let Ok(head) = Head::decode(&data) {
            prop_assert_eq!(Head::decode(&head.encode()), Ok(head));
        }
        if let Ok(page) = Page::decode(&data) {
            prop_assert_eq!(Page::decode(&page.encode()), Ok(page));
        }
        if let Ok(batch) = Batch::decode(data.clone().into()) {
            let sizes: Vec<_> = batch.map(|record| 1 + record.len()).collect();
            prop_assert!(!sizes.is_empty() && 17 + sizes.iter().sum::<usize>() <= data.len());
        }
    }
}
