//! Logs that have lost records.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::ops::RangeBounds;

use futures::{StreamExt, TryStreamExt};
use ledger_client::admin::{AdminError, Harm, Safety, Scope};
use ledger_client::log::{Log, LogError, Position, Salvaged};
use ledger_client::{Error, LedgerClient, LedgerId};

use crate::support::{Wreck, patient};

const JUMP: u64 = 1 << 32;

/// The records, and each gap as `(first..end)`. An error is `!` and its position.
async fn salvaged(log: &Log, range: impl RangeBounds<Position>) -> String {
    let describe = |item| match item {
        Ok(Salvaged::Record(record)) => record.position().to_string(),
        Ok(Salvaged::Gap(gap)) => format!("({}..{})", gap.start, gap.end),
        Err(Error::Log(LogError::Unreadable { position, .. })) => format!("!{position}"),
        Err(error) => panic!("{error}"),
    };
    log.salvage(range).map(describe).collect::<Vec<_>>().await.join(" ")
}

#[track_caller]
fn assert_lost_at<T>(result: Result<T, Error>, at: u64) {
    let error = result.err().expect("the call fails");
    assert!(error.is_lost(), "{error}");
    assert!(error.to_string().contains(&format!("log /log at position {at}:")), "{error}");
}

async fn lost_positions(bk: &LedgerClient) -> Vec<(u64, Option<u64>)> {
    let mut lost = Vec::new();
    let verified = bk.admin().verify(Scope::All).run(|damage| {
        if matches!(damage.harm, Harm::Lost | Harm::Deleted) {
            lost.push((damage.from.unwrap().0, damage.to.map(|to| to.0)));
        }
    });
    verified.await.unwrap();
    lost
}

async fn ledgers(log: &Log) -> Vec<LedgerId> {
    log.ledgers().map_ok(|ledger| ledger.id).try_collect().await.unwrap()
}

/// The index of the bookie that has this entry of a ledger with one copy.
async fn holder(site: &Wreck, ledger: LedgerId, entry: u64) -> usize {
    let metadata = site.client().await.ledger_metadata(ledger).await.unwrap();
    let id = metadata.bookies_of(entry.into()).next().unwrap();
    site.bookies().iter().position(|bookie| bookie.id() == id.as_str()).unwrap()
}

#[tokio::test]
async fn lost_entries_are_named_as_positions_and_read_around_on_request() {
    let site = Wreck::new(3).await;
    let bk = site.client().await;
    let log = bk.log("/log").unwrap();
    let writer = log.writer().quorum(3, 1, 1).await.unwrap();
    for _ in 0..8 {
        writer.append("record").await.unwrap();
    }
    writer.close().await.unwrap();
    let index = holder(&site, ledgers(&log).await[0], 1).await;
    site.bookie(index).stop().await;
    assert_eq!(salvaged(&log, ..).await, "0 !1", "what may come back is not skipped");

    site.lose(index).await;
    assert_lost_at(log.read(..).try_collect::<Vec<_>>().await, 1);
    assert_lost_at(log.tail(..).try_collect::<Vec<_>>().await, 1);
    assert_eq!(salvaged(&log, ..).await, "0 (1..2) 2 3 (4..5) 5 6 (7..8)");
    assert_eq!(salvaged(&log, Position(4)..Position(6)).await, "(4..5) 5");
    assert_eq!(salvaged(&log, ..=Position(4)).await, "0 (1..2) 2 3 (4..5)");
    assert_eq!(lost_positions(&bk).await, [(1, Some(2)), (4, Some(5)), (7, Some(8))]);
    for position in 0..8 {
        let read = log.read(Position(position)..=Position(position)).try_next().await;
        match position % 3 {
            1 => assert_lost_at(read, position),
            _ => assert_eq!(read.unwrap().unwrap().position().0, position),
        }
    }
    let writer = log.writer().quorum(1, 1, 1).await.unwrap();
    assert_eq!(writer.append("after").await.unwrap(), Position(8));
    assert_eq!(salvaged(&log, Position(6)..).await, "6 (7..8) 8");
}

#[tokio::test]
async fn a_record_that_has_lost_one_of_its_parts_is_lost_as_a_whole() {
    let site = Wreck::new(4).await;
    let bk = site.client_with(patient().max_frame_size(4096)).await;
    let log = bk.log("/log").unwrap();
    let writer = log.writer().quorum(4, 1, 1).await.unwrap();
    // A producer makes the log move to format 2 at once. The large record would else start a second
    // ledger, and the first record could lie on the lost bookie by chance.
    writer.append_once("producer", 0, "x").await.unwrap();
    for size in [7000, 1] {
        writer.append(vec![b'x'; size]).await.unwrap();
    }
    writer.close().await.unwrap();
    let ledger = *ledgers(&log).await.last().unwrap();
    let last = bk.ledger_metadata(ledger).await.unwrap().last_entry().unwrap().0;
    site.lose(holder(&site, ledger, last - 2).await).await;
    let kept = salvaged(&log, Position(1)..).await;
    assert_eq!((kept.as_str(), lost_positions(&bk).await), ("(1..2) 2", vec![(1, Some(2))]));
}

#[tokio::test]
async fn a_log_whose_open_ledger_was_deleted_is_listed_read_continued_and_deleted() {
    let site = Wreck::new(3).await;
    let bk = site.client().await;
    let log = bk.log("/log").unwrap();
    let writer = log.writer().await.unwrap();
    writer.append("one").await.unwrap();
    writer.roll().await.unwrap();
    writer.append("two").await.unwrap();
    let open = ledgers(&log).await[1];
    let refused = bk.admin().delete_ledger(open, Safety::Checked).await;
    assert!(matches!(refused, Err(Error::Admin(AdminError::LedgerInLog { .. }))));
    writer.append("the refusal has fenced nobody").await.unwrap();

    bk.delete_ledger(open).await.unwrap();
    assert_eq!(bk.logs("/").try_next().await.unwrap().unwrap().path(), log.path());
    assert!(log.info().await.unwrap().is_end_lost);
    assert_eq!(ledgers(&log).await[1], open);
    assert_eq!(lost_positions(&bk).await, [(1, None)]);
    assert_eq!(salvaged(&log, ..).await, "0 !1");
    assert_lost_at(log.writer().await, 1);
    assert_lost_at(log.recover().await, 1);

    assert_eq!(log.recover_accepting_loss().await.unwrap().0, 1 + JUMP);
    let writer = log.writer().await.unwrap();
    assert_eq!(writer.append("three").await.unwrap().0, 1 + JUMP);
    assert_eq!(salvaged(&log, ..).await, format!("0 (1..{0}) {0}", 1 + JUMP));
    assert!(log.delete().await.unwrap());
    assert_eq!(bk.list_ledgers().try_next().await.unwrap(), None);
}

#[tokio::test]
async fn a_log_whose_open_ledger_has_lost_its_bookies_keeps_what_is_left_of_it() {
    let site = Wreck::new(2).await;
    let bk = site.client().await;
    let [log, doomed] = ["/log", "/doomed"].map(|path| bk.log(path).unwrap());
    let mut writers = Vec::new();
    for log in [&log, &doomed] {
        let writer = log.writer().quorum(2, 1, 1).await.unwrap();
        for _ in 0..4 {
            writer.append("record").await.unwrap();
        }
        writers.push(writer);
    }
    let index = holder(&site, ledgers(&log).await[0], 1).await;
    site.bookie(index).stop().await;
    assert!(!log.recover_accepting_loss().await.unwrap_err().is_lost());

    site.lose(index).await;
    assert!(lost_positions(&bk).await.iter().any(|(_, to)| to.is_none()), "its end is lost");
    assert_lost_at(log.recover().await, 0);
    assert_eq!(log.recover_accepting_loss().await.unwrap().0, JUMP);
    assert_eq!(salvaged(&log, ..).await, format!("0 (1..2) 2 (3..{JUMP})"));
    assert_eq!(log.writer().quorum(1, 1, 1).await.unwrap().append("more").await.unwrap().0, JUMP);
    assert!(doomed.delete().await.unwrap());
    assert_eq!(bk.list_ledgers().count().await, 2);
}

#[tokio::test]
async fn a_ledger_is_known_as_a_logs_across_namespaces_and_only_while_the_log_lists_it() {
    let site = Wreck::new(0).await;
    let cluster = curator_test::BookKeeper::builder().embedded().root("/app/ledgers");
    let cluster = cluster.start(&site.zk).await;
    let outer = patient().connect(&cluster.uri()).await.unwrap();
    let zk = outer.zookeeper().with_namespace("app").unwrap();
    let log = patient().build(&zk, "/ledgers").await.unwrap().log("/log").unwrap();
    log.writer().await.unwrap().close().await.unwrap();
    let ledger = outer.list_ledgers().try_next().await.unwrap().unwrap();
    let refused = outer.admin().delete_ledger(ledger, Safety::Forced).await.unwrap_err();
    assert!(refused.to_string().contains("part of the log /app/log;"), "{refused}");
    assert_eq!(site.client().await.logs("/").count().await, 0, "it is another cluster's log");

    zk.delete("/log").recursive().await.unwrap();
    outer.admin().delete_ledger(ledger, Safety::Checked).await.unwrap();
}
