//! What a read shows, what it says when it cannot show everything, and where it starts.

use std::time::{Duration, SystemTime};

use curator_test::{Match, eventually};
use futures::TryStreamExt;
use ledger_client::Error;
use ledger_client::curator_framework::{CreateMode, ErrorKind, Version};
use ledger_client::log::format::{Frame, Frames};
use ledger_client::log::{Bookmark, LogError, Position};

use super::{Site, append, assert_next, assert_records, collect, fill};
use crate::support::{ADD, Rig, client, client_behind_proxy, client_with, patient, v2};

#[tokio::test]
async fn a_read_shows_every_record_that_was_acknowledged_before_it() {
    // In the writer's own client that needs no word from the writer to the bookies.
    let silent = Site::on(client_with(patient().publish_delay(None)).await).await;
    let site = Site::new().await;
    for (site, log) in [(&silent, silent.log.clone()), (&site, site.through(&client().await))] {
        let writer = site.log.writer().roll_bytes(3000).await.unwrap();
        for n in 0..25 {
            append(&writer, n..n + 1).await;
            let at = Position(n);
            assert_records(if n % 2 == 0 { log.read(at..=at) } else { log.read(at..) }, n..n + 1)
                .await;
        }
    }
    assert_eq!(silent.log.info().await.unwrap().end, Position(25));
}

#[tokio::test]
async fn an_idle_writer_tells_other_clients_of_its_last_record_without_the_publish_delay() {
    let site = Site::new().await;
    let slow = client_with(patient().publish_delay(Duration::from_secs(3600))).await;
    let (writer, mut tail) = (site.through(&slow).writer().await.unwrap(), site.log.tail(..));
    for burst in [0..1, 1..2, 2..100] {
        append(&writer, burst.clone()).await;
        assert_next(&mut tail, burst).await;
    }
}

#[tokio::test]
async fn a_range_with_an_end_is_given_whole_or_fails() {
    let site = Site::new().await;
    let writer = fill(&site.log, 1).await;
    append(&writer, 10..12).await;
    for _ in ["with an open ledger", "with none"] {
        let mut records = site.log.read(Position(8)..Position(13));
        assert_next(&mut records, 8..12).await;
        for records in [records, site.log.read_provisional(Position(12)..=Position(12))] {
            let error = collect(records).await.unwrap_err();
            let Error::Log(LogError::PastEnd { end, wanted, .. }) = error else {
                panic!("{error}")
            };
            assert_eq!((end, wanted), (Position(12), Position(13)));
        }
        writer.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_reader_is_told_of_records_that_a_dead_writer_never_confirmed_and_can_ask_for_them() {
    let site = Site::new().await;
    let silent = site.through(&client_with(patient().publish_delay(None)).await);
    let writer = silent.writer().await.unwrap();
    append(&writer, 0..3).await;
    // They fit one entry, which tells the bookies of the first three.
    writer.append_batch((3..503).map(crate::support::payload)).await.unwrap();
    eventually("the reader sees them", async || site.log.info().await.unwrap().end.0 == 3).await;
    assert!(site.log.info().await.unwrap().has_unconfirmed);

    let mut records = site.log.read(..);
    assert_next(&mut records, 0..3).await;
    let error = collect(records).await.unwrap_err();
    assert!(matches!(error, Error::Log(LogError::Unconfirmed { end: Position(3), .. })), "{error}");
    assert_records(site.log.read(..Position(3)), 0..3).await;
    assert_records(site.log.read_confirmed(..), 0..3).await;

    assert_records(site.log.read_provisional(..), 0..503).await;
    let mut cursor = site.log.cursor("consumer").await.unwrap();
    for start in [0, 100] {
        let records = collect(site.log.read_provisional(Position(start)..)).await.unwrap();
        assert!(records.iter().all(|record| record.is_provisional() == (record.position().0 >= 3)));
        cursor.commit(records.last().unwrap().bookmark()).await.unwrap();
        assert_eq!(cursor.position(), Position(3));
    }

    // Nobody has been fenced so far.
    append(&writer, 503..504).await;
    assert_eq!(site.log.recover().await.unwrap(), Position(504));
    assert_records(cursor.read(), 3..504).await;
    assert!(!site.log.info().await.unwrap().has_unconfirmed);
    assert!(writer.append("late").await.unwrap_err().is_fenced());
}

#[tokio::test]
async fn a_provisional_read_gives_what_a_recovery_keeps_meanwhile() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    let silent = site.through(&rig.client_with(patient().publish_delay(None)).await);
    let writer = silent.writer().quorum(1, 1, 1).await.unwrap();
    append(&writer, 0..1).await;

    // Entry 1 is acknowledged, 2 is lost and 3 is stored. All leave before 1 is confirmed.
    let ledger = site.bk.ledger_metadata(site.listed().await[0]).await.unwrap();
    let bookie = rig.member(&ledger, 0);
    let add = |entry: u64| {
        v2(Match::requests(), ADD).when(move |frame| frame.body[32..40] == entry.to_be_bytes())
    };
    let _lost = bookie.proxy().on(add(2)).always().discard();
    let first = bookie.proxy().on(add(1)).hold();
    let [kept, _, _] = [(); 3].map(|()| writer.append(vec![0; 64 << 10]));
    first.fired().await;
    first.release();
    assert_eq!(kept.await.unwrap(), Position(1));
    let reader = site.bk.open_ledger(ledger.id()).await.unwrap();
    let is_stored = async || reader.read_unconfirmed(3..=3).try_next().await.is_ok();
    eventually("the last entry is stored", is_stored).await;

    let mut records = site.log.read_provisional(..);
    assert_next(&mut records, 0..1).await;
    assert_eq!(site.log.recover().await.unwrap(), Position(2));
    let rest = collect(records).await.unwrap();
    assert_eq!(rest.iter().map(|record| record.position().0).collect::<Vec<_>>(), [1]);
}

#[tokio::test]
async fn a_bookmark_does_not_fit_a_new_log_at_the_same_path() {
    let site = Site::new().await;
    let writer = fill(&site.log, 6).await;
    let bookmark = collect(site.log.read(..Position(50))).await.unwrap().pop().unwrap().bookmark();
    let stored = serde_json::to_string(&bookmark).unwrap();
    let bookmark: Bookmark = serde_json::from_str(&stored).unwrap();
    assert_eq!(format!("\u{feff} {bookmark}\r\n").parse::<Bookmark>().unwrap(), bookmark);
    assert!("50".parse::<Bookmark>().is_err() && serde_json::from_str::<Bookmark>("50").is_err());
    assert_records(site.log.read_from(bookmark), 50..60).await;
    assert_records(site.log.read_from(writer.bookmark()), 0..0).await;

    site.log.delete().await.unwrap();
    let _writer = fill(&site.log, 6).await;
    for records in [site.log.read_from(bookmark), site.log.tail_from(bookmark)] {
        assert!(matches!(collect(records).await, Err(Error::Log(LogError::Replaced { .. }))));
    }
    let refused = site.log.cursor("consumer").await.unwrap().commit(bookmark).await;
    assert!(matches!(refused, Err(Error::Log(LogError::Replaced { .. }))));
}

#[tokio::test]
async fn truncation_past_the_end_is_refused_and_deletes_nothing() {
    let site = Site::new().await;
    let silent = site.through(&client_with(patient().publish_delay(None)).await);
    let writer = fill(&silent, 2).await;
    append(&writer, 20..25).await;
    for position in [26, u64::MAX] {
        let refused = site.log.truncate(Position(position)).await;
        assert!(
            matches!(refused, Err(Error::Log(LogError::PastEnd { end: Position(25), .. }))),
            "{refused:?}"
        );
    }
    assert_records(silent.read(..), 0..25).await;
    // A position that the writer was given counts, even before the bookies have heard of that.
    assert_eq!(site.log.truncate(Position(25)).await.unwrap(), Position(20));
}

#[tokio::test]
async fn a_writer_whose_condition_has_failed_does_not_fence_its_successor() {
    let site = Site::new().await;
    // The condition lives in another session and namespace than the log.
    let locks =
        client().await.zookeeper().with_namespace(format!("{}-locks", site.log.path())).unwrap();
    let take_lock = async || locks.create("/lock").mode(CreateMode::Ephemeral).await.unwrap();
    let (far, proxy) = client_behind_proxy(site.bk.root()).await;
    let open =
        || site.through(&far).writer().only_if(locks.transaction().check("/lock", Version::Any));
    let assert_refused = |opened: Result<_, Error>| match opened {
        Err(Error::ZooKeeper(error)) => assert_eq!(error.kind(), ErrorKind::NoNode),
        other => panic!("{:?}", other.map(drop)),
    };
    assert_refused(open().await);
    assert!(matches!(site.log.info().await, Err(Error::NoSuchLog { .. })));

    // It pauses after its condition was checked: while the log is new, and when it is not.
    for round in 0..2 {
        take_lock().await;
        let held = proxy.on(Match::request(curator_test::Op::Multi).path_contains("_log")).hold();
        let succeed = async {
            held.fired().await;
            locks.delete("/lock").await.unwrap();
            let successor = site.log.writer().await.unwrap();
            held.release();
            successor
        };
        let (opened, successor) = tokio::join!(open().into_future(), succeed);
        assert_refused(opened);
        append(&successor, round..round + 1).await;
    }
    take_lock().await;
    append(&open().await.unwrap(), 2..3).await;
    site.assert_no_leak().await;
}

#[tokio::test]
async fn a_time_is_found_with_a_logarithmic_number_of_reads() {
    let rig = Rig::take().await;
    let site = Site::on(rig.client().await).await;
    // Three records in each of 1,000 entries, which are 10 ms apart and lie in about four ledgers.
    let (mut file, mut frames) = (Default::default(), Frames::default());
    let records = (0..3000).map(|n| Frame::Record(1000 + n / 3 * 10, "x".into()));
    for frame in [Frame::Start(0)].into_iter().chain(records).chain([Frame::End]) {
        frames.encode(&frame, &mut file);
    }
    let file = futures::stream::iter([Ok::<_, Error>(file.freeze())]);
    site.log.writer().quorum(1, 1, 1).roll_bytes(6000).import(file).await.unwrap();
    assert!((3..6).contains(&site.listed().await.len()));

    let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    let boundary = site.log.ledgers().try_next().await.unwrap().unwrap().positions.end.0;
    let near_boundary = (boundary / 3 * 10 + 985..).step_by(5).take(6);
    for millis in [0, 1000, 1001, 1010, 5555, 10_990, 10_991].into_iter().chain(near_boundary) {
        rig.bookies().iter().for_each(|bookie| bookie.proxy().clear_frames());
        let expected = millis.saturating_sub(1000).div_ceil(10) * 3;
        assert_eq!(site.log.seek(at(millis)).await.unwrap(), Position(expected), "{millis}");
        assert!(rig.count(&Match::requests()) <= 12, "{}", rig.count(&Match::requests()));
    }

    let (writer, before) = (site.log.writer().await.unwrap(), SystemTime::now());
    append(&writer, 3000..3001).await;
    assert_eq!(site.log.seek(before).await.unwrap(), Position(3000));
    assert_eq!(site.log.seek(before + Duration::from_secs(3600)).await.unwrap(), Position(3001));
}

#[tokio::test]
async fn times_do_not_fall_when_a_writer_has_a_slower_clock() {
    let site = Site::new().await;
    let writer = site.log.writer().await.unwrap();
    append(&writer, 0..10).await;
    writer.close().await.unwrap();
    let last = site.log.info().await.unwrap().last_write.unwrap();
    let millis = last.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis();
    site.edit_head(&format!(",{millis}]"), &format!(",{}]", millis + 3_600_000)).await;
    append(&site.log.writer().await.unwrap(), 10..11).await;
    let record = collect(site.log.read(Position(10)..)).await.unwrap().remove(0);
    assert_eq!(record.time(), last + Duration::from_secs(3600));
}
