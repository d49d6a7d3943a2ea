//! Named logs, and what their tests share.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

mod appends;
mod backup;
mod basics;
mod batches;
mod crashes;
mod cursors;
mod damage;
mod faults;
mod format;
mod reads;
mod scale;
mod trimming;

use std::ops::Range;
use std::time::Duration;

use curator_test::{Frame, Match, Op, Proxy, ZooKeeper, within};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use ledger_client::log::{Log, LogWriter, Position, Record, Records};
use ledger_client::{Error, LedgerClient, LedgerId};

use crate::support::{client, payload};

/// A path that no other test uses, and the means to see what has been made for it.
struct Site {
    bk: LedgerClient,
    log: Log,
    /// Every ledger of this log has a higher id.
    floor: LedgerId,
}

impl Site {
    async fn new() -> Self {
        Self::on(client().await).await
    }

    async fn on(bk: LedgerClient) -> Self {
        let log = bk.log(ZooKeeper::shared().await.unique_path()).unwrap();
        Self { floor: bk.reserve_ledger_id().await.unwrap(), bk, log }
    }

    /// The same log through another client.
    fn through(&self, other: &LedgerClient) -> Log {
        other.log(self.log.path()).unwrap()
    }

    fn head_path(&self) -> String {
        format!("{}/_log", self.log.path())
    }

    async fn head(&self) -> String {
        let node = self.bk.zookeeper().get(self.head_path()).await.unwrap();
        String::from_utf8(node.data.into()).unwrap()
    }

    async fn edit_head(&self, from: &str, to: &str) {
        let head = self.head().await;
        assert!(head.contains(from), "{head}");
        self.bk.zookeeper().set(self.head_path(), head.replacen(from, to, 1)).await.unwrap();
    }

    /// Makes the log with pages of two ledgers, so that a few rolls turn them.
    async fn with_small_pages(self) -> Self {
        self.log.create().await.unwrap();
        self.edit_head(r#""page_size":128"#, r#""page_size":2"#).await;
        self
    }

    /// The znode that holds the pages.
    async fn folder(&self) -> String {
        let names = self.bk.zookeeper().children(self.head_path()).await.unwrap().names;
        assert_eq!(names.len(), 1);
        format!("{}/{}", self.head_path(), names[0])
    }

    async fn listed(&self) -> Vec<LedgerId> {
        self.log.ledgers().map_ok(|ledger| ledger.id).try_collect().await.unwrap()
    }

    /// The ledgers that were made for this log and still exist, whatever its list says.
    async fn existing(&self) -> Vec<LedgerId> {
        let ids = self.floor.0..self.bk.reserve_ledger_id().await.unwrap().0;
        let ours = ids.map(|id| async move {
            match self.bk.ledger_metadata(id).await {
                Err(Error::NoSuchLedger { .. }) => Ok(None),
                found => found.map(|found| {
                    let log = found.custom_metadata().get("log");
                    log.filter(|log| *log == self.log.path().as_str()).map(|_| found.id())
                }),
            }
        });
        let ours = futures::stream::iter(ours).buffered(32);
        ours.try_filter_map(async |id| Ok(id)).try_collect().await.unwrap()
    }

    async fn assert_no_leak(&self) {
        let mut listed = self.listed().await;
        listed.sort();
        assert_eq!(self.existing().await, listed);
    }

    async fn assert_gone(&self) {
        assert_eq!(self.existing().await, []);
        assert_eq!(self.bk.zookeeper().exists(self.head_path()).await.unwrap(), None);
    }
}

/// Sends the records for `positions` now, and checks that they get those when awaited.
fn append(writer: &LogWriter, positions: Range<u64>) -> impl Future<Output = ()> + use<> {
    let appends: Vec<_> = positions.clone().map(|n| writer.append(payload(n))).collect();
    async move {
        let given = within("the appends end", try_join_all(appends)).await.unwrap();
        assert!(given.into_iter().eq(positions.map(Position)));
    }
}

/// Writes `count` closed ledgers of ten records each to an empty log.
async fn fill(log: &Log, count: u64) -> LogWriter {
    let writer = log.writer().await.unwrap();
    for start in (0..count * 10).step_by(10) {
        append(&writer, start..start + 10).await;
        assert_eq!(writer.roll().await.unwrap(), Position(start + 10));
    }
    writer
}

/// What `bk` sends through `proxy`, apart from pings, while it is left alone for 700 ms or more.
///
/// The time passes in steps, and each ends with a round trip on the same connection. So however
/// slow the machine is, the client's timers have fired, earlier replies have arrived, and the proxy
/// has seen what was sent.
async fn sent_while_idle(bk: &LedgerClient, proxy: &Proxy) -> Vec<Frame> {
    const MARKER: &str = "/idle-marker";
    proxy.clear_frames();
    for _ in 0..7 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        bk.zookeeper().exists(MARKER).await.unwrap();
    }
    let sent = Match::requests().when(|it| it.op != Op::Ping && it.path() != Some(MARKER));
    proxy.frames().into_iter().filter(|frame| sent.matches(frame)).collect()
}

/// Checks that the next records of a stream are `expected`.
async fn assert_next(records: &mut Records, expected: Range<u64>) {
    for position in expected {
        let record = within("a record arrives", records.try_next()).await.unwrap();
        let found = record.map(|record| (record.position(), record.into_payload()));
        assert_eq!(found, Some((Position(position), payload(position))));
    }
}

/// Checks that a stream yields exactly `expected`.
async fn assert_records(mut records: Records, expected: Range<u64>) {
    assert_next(&mut records, expected).await;
    assert_eq!(collect(records).await.unwrap(), []);
}

async fn collect(records: Records) -> Result<Vec<Record>, Error> {
    within("the read ends", records.try_collect()).await
}

async fn payloads(records: Records) -> Vec<ledger_client::Bytes> {
    collect(records).await.unwrap().into_iter().map(Record::into_payload).collect()
}

/// An entry as the manual specifies it, for records shorter than 128 bytes.
fn entry(start: u64, time: u64, records: &[&[u8]]) -> Vec<u8> {
    let mut entry = [&[1][..], &start.to_be_bytes(), &time.to_be_bytes()].concat();
    for record in records {
        entry.push(record.len().try_into().unwrap());
        entry.extend_from_slice(record);
    }
    entry
}
