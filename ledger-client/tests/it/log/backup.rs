//! Export and import.

use std::ops::Range;
use std::time::SystemTime;

use bytes::BytesMut;
use curator_test::eventually;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use ledger_client::log::format::Frames;
use ledger_client::log::{Log, LogError, Position};
use ledger_client::{Bytes, Error};
use tokio_util::codec::Decoder;

use super::{Site, append, collect, fill};
use crate::support::{client_with, patient};

async fn export(log: &Log) -> Vec<u8> {
    log.export().try_collect::<Vec<_>>().await.unwrap().concat()
}

fn pieces(file: &[u8]) -> impl Stream<Item = Result<Bytes, Error>> {
    stream::iter(file.chunks(1000).map(|piece| Ok(Bytes::copy_from_slice(piece))))
}

async fn import(log: &Log, file: &[u8]) -> Result<Range<Position>, Error> {
    log.writer().roll_bytes(2000).import(pieces(file)).await
}

async fn contents(log: &Log) -> Vec<(Position, SystemTime, Bytes)> {
    let records = collect(log.read(..)).await.unwrap().into_iter();
    records.map(|record| (record.position(), record.time(), record.into_payload())).collect()
}

#[tokio::test]
async fn a_copy_of_a_truncated_log_has_its_positions_times_and_bytes() {
    let (site, copy) = (Site::new().await, Site::new().await);
    let writer = fill(&site.log, 4).await;
    site.log.truncate(Position(20)).await.unwrap();
    writer.append_batch([vec![], b"\0\r\n\xff".to_vec(), vec![7; 6 << 20]]).await.unwrap();
    let file = export(&site.log).await;
    assert_eq!(import(&copy.log, &file).await.unwrap(), Position(20)..Position(43));
    assert!(contents(&copy.log).await == contents(&site.log).await);
    assert!(export(&copy.log).await == file);
    assert!(matches!(import(&copy.log, &file).await, Err(Error::Log(LogError::Exists { .. }))));
    let refused = collect(copy.log.read_from(writer.bookmark())).await;
    assert!(matches!(refused, Err(Error::Log(LogError::Replaced { .. }))));
    append(&copy.log.writer().await.unwrap(), 43..44).await;
    copy.assert_no_leak().await;

    // A log with no records left still says where it goes on.
    site.log.truncate(writer.roll().await.unwrap()).await.unwrap();
    copy.log.delete().await.unwrap();
    let positions = copy.log.writer().import(site.log.export()).await.unwrap();
    assert_eq!(positions, Position(43)..Position(43));
    append(&copy.log.writer().await.unwrap(), 43..44).await;
}

#[tokio::test]
async fn a_cut_or_damaged_file_leaves_no_log() {
    let (site, copy) = (Site::new().await, Site::new().await);
    fill(&site.log, 4).await.close().await.unwrap();
    let file = export(&site.log).await;
    let mut flipped = file.clone();
    flipped[file.len() - 20] ^= 1;
    let with_crlf = [&file[..20], b"\r", &file[20..]].concat();
    for (bad, cause) in [
        (&file[..0], "is empty"),
        (&file[..file.len() / 2], "cut short"),
        (&file[..file.len() - 8], "cut short or damaged, after 40 records"),
        (&flipped, "damaged, after 39 records"),
        (&file.repeat(2), "has more after its end"),
        (&with_crlf, "line ends"),
        (b"curator-log-export 2\n", "later format"),
        (b"\x1f\x8b\x08", "compressed"),
        (b"first record\nsecond record\n", "not the export of a log"),
    ] {
        let error = import(&copy.log, bad).await.unwrap_err();
        assert!(matches!(error, Error::Log(LogError::BadExport { .. })), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
        copy.assert_gone().await;
        assert_eq!(copy.bk.zookeeper().exists(copy.log.path()).await.unwrap(), None);
    }
}

#[tokio::test]
async fn every_cut_and_every_flipped_bit_of_a_file_is_noticed() {
    let site = Site::new().await;
    append(&site.log.writer().await.unwrap(), 0..4).await;
    let is_accepted = |file: &[u8]| {
        let (mut frames, mut rest) = (Frames::default(), BytesMut::from(file));
        std::iter::from_fn(|| frames.decode_eof(&mut rest).transpose()).all(|frame| frame.is_ok())
    };
    let file = export(&site.log).await;
    assert!(is_accepted(&file));
    for bit in 0..file.len() * 8 {
        let mut damaged = file.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(!is_accepted(&damaged) && !is_accepted(&file[..bit / 8]), "bit {bit}");
    }
}

#[tokio::test]
async fn an_import_that_is_interrupted_shows_nothing_and_can_be_repeated() {
    let (site, copy) = (Site::new().await, Site::new().await);
    fill(&site.log, 4).await.close().await.unwrap();
    let file = export(&site.log).await;
    let stalled = pieces(&file[..file.len() - 8]).chain(stream::pending());
    tokio::select! {
        ended = copy.log.writer().roll_bytes(2000).import(stalled) => panic!("{ended:?}"),
        () = eventually("it has written some", async || copy.existing().await.len() > 1) => {}
    }
    let log = &copy.log;
    for error in
        [collect(log.read(..)).await.err(), log.writer().await.err(), log.create().await.err()]
    {
        assert!(matches!(error, Some(Error::Log(LogError::Importing { .. }))), "{error:?}");
    }
    // One whose condition fails leaves it alone, as it may be its successor's.
    let lost_lock = copy.bk.zookeeper().transaction().check(format!("{}-lock", log.path()), 0);
    let refused = log.writer().only_if(lost_lock).import(pieces(&file)).await;
    assert!(matches!(refused, Err(Error::ZooKeeper(_))), "{refused:?}");
    assert!(matches!(log.info().await, Err(Error::Log(LogError::Importing { .. }))));

    import(log, &file).await.unwrap();
    assert!(contents(log).await == contents(&site.log).await);
    copy.assert_no_leak().await;
}

#[tokio::test]
async fn an_export_that_may_lack_acknowledged_records_fails() {
    let (site, copy) = (Site::new().await, Site::new().await);
    let silent = site.through(&client_with(patient().publish_delay(None)).await);
    let writer = silent.writer().await.unwrap();
    append(&writer, 0..1).await;
    let error = copy.log.writer().import(site.log.export()).await.unwrap_err();
    assert!(error.to_string().contains("may hold more records"), "{error}");
    copy.assert_gone().await;
}
