//! How many round trips to ZooKeeper each call waits for.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::time::Duration;

use curator_test::{BookKeeper, Direction, Match, Op, PATIENCE, Proxy, ZooKeeper, eventually};
use futures::TryStreamExt;
use ledger_client::LedgerClient;
use ledger_client::admin::Doctor;

use crate::support::{client_behind_proxy, patient};

/// A client of a cluster that is in use, and its link to ZooKeeper.
struct Meter {
    cluster: BookKeeper,
    bk: LedgerClient,
    proxy: Proxy,
}

impl Meter {
    async fn new() -> Self {
        let cluster = BookKeeper::embedded(ZooKeeper::shared().await, 3).await;
        let other = patient().connect(&cluster.uri()).await.unwrap();
        other.create_ledger().await.unwrap().close().await.unwrap();
        let (bk, proxy) = client_behind_proxy(cluster.root()).await;
        // Requests that leave together are then sure to pass before the first reply.
        proxy.delay(Duration::from_millis(10));
        Self { cluster, bk, proxy }
    }

    /// Runs `call` once the link is quiet, and counts the bursts of replies up to its end.
    async fn count<T>(
        &self,
        call: impl IntoFuture<Output = ledger_client::Result<T>>,
    ) -> (T, usize) {
        let frames = || {
            let mut frames = self.proxy.frames();
            frames.retain(|frame| !matches!(frame.op, Op::Ping | Op::WatchEvent));
            frames
        };
        eventually("the link is quiet", async || {
            self.proxy.clear_frames();
            tokio::time::sleep(Duration::from_millis(50)).await;
            frames().is_empty()
        })
        .await;
        let output = call.await.unwrap();
        let mut frames = frames();
        frames.dedup_by_key(|frame| frame.direction);
        (output, frames.iter().filter(|frame| frame.direction == Direction::ToClient).count())
    }
}

/// Checks the fewest round trips that each call needs. A slow machine can split a burst in two, and
/// can never join two.
async fn assert_fewest<const N: usize>(
    expected: [usize; N],
    measure: impl AsyncFn() -> [usize; N],
) {
    let mut fewest = measure().await;
    for _ in 0..20 {
        if fewest.iter().zip(expected).all(|(found, most)| *found <= most) {
            break;
        }
        let again = measure().await;
        fewest = std::array::from_fn(|call| fewest[call].min(again[call]));
    }
    assert_eq!(fewest, expected);
}

#[tokio::test]
async fn a_ledger_is_created_in_two_and_closed_opened_and_deleted_in_one_each() {
    let meter = Meter::new().await;
    assert_fewest([2, 1, 1, 1], async || {
        let (writer, create) = meter.count(meter.bk.create_ledger()).await;
        writer.append("entry").await.unwrap();
        let (_, close) = meter.count(writer.close()).await;
        let (_, open) = meter.count(meter.bk.open_ledger(writer.id())).await;
        [create, close, open, meter.count(meter.bk.delete_ledger(writer.id())).await.1]
    })
    .await;
}

#[tokio::test]
async fn a_new_log_takes_two_a_roll_two_and_a_takeover_five() {
    let meter = Meter::new().await;
    let (other, others_link) = client_behind_proxy(meter.cluster.root()).await;
    assert_fewest([2, 2, 5], async || {
        let path = format!("{}/with/new/levels", ZooKeeper::shared().await.unique_path());
        let log = meter.bk.log(&path).unwrap();
        let (writer, new) = meter.count(log.writer()).await;
        writer.append("record").await.unwrap();
        let (_, roll) = meter.count(writer.roll()).await;
        writer.close().await.unwrap();
        let rival = other.log(&path).unwrap().writer().await.unwrap();
        rival.append("record").await.unwrap();
        // A rival that hears of the takeover closes its own ledger, which can shorten the takeover.
        others_link.silence_only(Direction::ToClient);
        let (_writer, takeover) = meter.count(log.writer()).await;
        others_link.heal();
        [new, roll, takeover]
    })
    .await;
}

#[tokio::test]
async fn a_takeover_takes_three_if_the_old_writer_closes_its_ledger_first() {
    let meter = Meter::new().await;
    let other = patient().connect(&meter.cluster.uri()).await.unwrap();
    assert_fewest([3], async || {
        let path = ZooKeeper::shared().await.unique_path();
        let rival = other.log(&path).unwrap().writer().await.unwrap();
        rival.append("record").await.unwrap();
        // The read of the old ledger's metadata follows the claim without waiting for its reply.
        let read = Match::request(Op::GetData).path_contains("/L");
        let read = meter.proxy.on(read).hold();
        let let_rival_close = async {
            rival.closed().await.unwrap_err();
            read.release();
        };
        let log = meter.bk.log(&path).unwrap();
        let ((_writer, takeover), ()) = tokio::join!(meter.count(log.writer()), let_rival_close);
        let records: Vec<_> = log.read(..).try_collect().await.unwrap();
        assert_eq!(records.len(), 1);
        [takeover]
    })
    .await;
}

#[tokio::test]
async fn a_log_of_50_ledgers_is_read_in_two_and_with_an_open_one_in_four() {
    let meter = Meter::new().await;
    let other = patient().connect(&meter.cluster.uri()).await.unwrap();
    let path = ZooKeeper::shared().await.unique_path();
    let writer = other.log(&path).unwrap().writer().await.unwrap();
    for _ in 0..50 {
        writer.append("record").await.unwrap();
        writer.roll().await.unwrap();
    }
    let read = async || {
        let (records, count) =
            meter.count(meter.bk.log(&path).unwrap().read(..).try_collect()).await;
        assert_eq!(Vec::len(&records), 50);
        [count]
    };
    assert_fewest([4], read).await;
    writer.close().await.unwrap();
    assert_fewest([2], read).await;
}

#[tokio::test]
async fn deleting_a_log_takes_one_more_for_each_fifty_cursors() {
    let meter = Meter::new().await;
    let other = patient().connect(&meter.cluster.uri()).await.unwrap();
    let delete_with = async |cursors| {
        let path = ZooKeeper::shared().await.unique_path();
        let log = other.log(&path).unwrap();
        log.writer().await.unwrap().close().await.unwrap();
        for number in 0..cursors {
            log.cursor(format!("cursor-{number}")).await.unwrap();
        }
        let (existed, count) = meter.count(meter.bk.log(&path).unwrap().delete()).await;
        assert!(existed && other.zookeeper().exists(&path).await.unwrap().is_none());
        count
    };
    assert_fewest([9, 11], async || [delete_with(0).await, delete_with(51).await]).await;
}

#[tokio::test]
async fn the_doctor_examines_many_logs_and_cursors_at_once() {
    const MOST: usize = 60;
    let meter = Meter::new().await;
    let other = patient().connect(&meter.cluster.uri()).await.unwrap();
    for _ in 0..12 {
        let log = other.log(ZooKeeper::shared().await.unique_path()).unwrap();
        log.writer().await.unwrap().close().await.unwrap();
        for name in ["a", "b", "c", "d"] {
            log.cursor(name).await.unwrap();
        }
    }
    let uri = format!("zk://{}{}", meter.proxy.connect_string(), meter.cluster.root());
    let doctor = Doctor::new().ledger_uri(uri).request_timeout(PATIENCE);
    // A slow machine splits bursts, so a count that is too high is measured again.
    let mut counts = Vec::new();
    while counts.last().is_none_or(|count| *count > MOST) {
        assert!(counts.len() < 10, "{counts:?}");
        let (diagnosis, count) = meter.count(doctor.run()).await;
        let has_passed = |text: &str| diagnosis.passed.iter().any(|it| it.contains(text));
        assert!(has_passed("all its copies: 13") && has_passed("more open"), "{diagnosis:?}");
        counts.push(count);
    }
}
