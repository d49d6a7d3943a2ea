//! Named logs: endless sequences of records, kept in one ledger after another.
//!
//! A log has one writer at a time. Opening a writer *fences* the previous one, which can then
//! append no more. Records have consecutive [positions](Position) that never change. Any number of
//! readers can start at any position. They follow the log when the writer *rolls* to a new ledger,
//! and when another writer takes over.
//!
//! A record is *acknowledged* once its append has succeeded. It is *confirmed* a moment later, when
//! the writer has told the bookies so and other clients can read it.
//!
//! ```no_run
//! use futures::TryStreamExt;
//!
//! # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
//! let log = bk.log("/logs/orders")?;
//! let writer = log.writer().await?;
//! let position = writer.append("order 17").await?;
//!
//! let mut records = log.tail(position..);
//! while let Some(record) = records.try_next().await? {
//!     println!("{}: {:?}", record.position(), record.payload());
//! }
//! # Ok(()) }
//! ```

mod backup;
mod catalogue;
mod changes;
mod cursor;
mod damage;
mod discovery;
pub(crate) mod engine;
#[doc(hidden)]
pub mod format;
mod index;
mod info;
mod open;
mod reader;
mod record;
mod retention;
mod search;
mod writer;

use std::ops::RangeBounds;
use std::time::SystemTime;

use curator_framework::{Curator, ZPath};
use futures::Stream;

pub use self::cursor::{Cursor, CursorInfo};
pub use self::damage::Salvaged;
pub(crate) use self::damage::Span;
use self::engine::Reach;
pub(crate) use self::index::commit;
use self::index::{Found, Index};
pub use self::info::{LogInfo, LogLedger};
pub use self::open::OpenLogWriter;
pub use self::reader::Records;
pub use self::record::{Bookmark, Record};
pub use self::retention::Retention;
pub use self::writer::{AppendRecord, LogWriter};
pub use crate::error::log::LogError;
pub use crate::model::position::Position;
use crate::{Error, LedgerClient, Result};

/// The child of a log's znode that holds its list of ledgers.
pub(crate) const HEAD: &str = "_log";

/// The most producers, and the most cursors, that a log can have. Their names are stored in the
/// log's head znode, which must stay small.
const MAX_NAMES: usize = 1000;
const MAX_NAME_BYTES: usize = 128;

/// Checks the name of a producer or a cursor.
fn check_name(kind: &str, name: &str) -> Result<()> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!(
        "the name of a {kind} needs 1 to {MAX_NAME_BYTES} bytes and no control characters"
    )))
}

impl LedgerClient {
    /// The log at a znode path, which need not exist yet. Nothing is sent.
    ///
    /// The path is an ordinary ZooKeeper path, and is not under the cluster's root. If this
    /// client's [ZooKeeper session](Self::zookeeper) has a namespace, the path is relative to that.
    ///
    /// # Errors
    ///
    /// If `path` is not a ZooKeeper path, or is `/`.
    pub fn log(&self, path: impl AsRef<str>) -> Result<Log> {
        let path = ZPath::new(path.as_ref())?;
        if path.is_root() {
            return Err(Error::InvalidArgument("a log needs a path of its own, not /".into()));
        }
        Ok(Log { client: self.clone(), path })
    }
}

/// A handle to the log at one path. It holds nothing on any server and needs no closing.
///
/// If the log is in a format that this client does not know, every call fails with
/// [`Error::NewerLogFormat`] and changes nothing. If there is no log, calls that do not create it
/// fail with [`Error::NoSuchLog`].
#[derive(Clone, Debug)]
#[doc(alias = "DistributedLog", alias = "DistributedLogManager")]
pub struct Log {
    client: LedgerClient,
    path: ZPath,
}

impl Log {
    /// The log's znode.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// Makes an empty log unless there is one, so that readers can start before the first writer.
    pub async fn create(&self) -> Result<()> {
        Index::create(self).await
    }

    /// Becomes the log's one writer when awaited.
    pub fn writer(&self) -> OpenLogWriter {
        OpenLogWriter::new(self.clone())
    }

    /// Reads the records in `range`, such as `..` or `position..`. A range without a start begins
    /// with the oldest record that is still there, and one without an end stops at the log's end.
    ///
    /// The stream gives every record that was acknowledged before the read began, or else an error.
    /// If the writer is in another client, the read waits up to 2 s for it to confirm its last
    /// records.
    ///
    /// # Errors
    ///
    /// An error comes after the records that could be read.
    ///
    /// - [`LogError::Unconfirmed`] if the bookies hold further records that the writer has not
    ///   confirmed, for example because it died. Opening a writer or calling
    ///   [`recover`](Self::recover) settles them. See also
    ///   [`read_provisional`](Self::read_provisional).
    /// - [`LogError::PastEnd`] if the log ends before the range does.
    /// - [`Error::LogTruncated`] if the next record has been deleted, before the read or during it.
    /// - [`LogError::Unreadable`] if no bookie can serve the next record. See also
    ///   [`salvage`](Self::salvage).
    pub fn read(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), None, range, Reach::Acknowledged)
    }

    /// Like [`read`](Self::read), but it stops at the last confirmed record without waiting. It can
    /// therefore miss the most recently acknowledged records.
    pub fn read_confirmed(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), None, range, Reach::Confirmed)
    }

    /// Like [`read`](Self::read), but it also gives the records that are on the bookies and not yet
    /// confirmed. It does not fence the writer. Such records are [marked](Record::is_provisional),
    /// because a recovery may drop them and reuse their positions.
    pub fn read_provisional(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), None, range, Reach::Stored)
    }

    /// Like [`read`](Self::read), but at the end of the log it waits for more, until `range` ends.
    ///
    /// It follows rolls and takeovers. Once it has started, it waits through outages of ZooKeeper
    /// and of the bookies. The servers notify it of new records, so it does not poll at intervals.
    pub fn tail(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), None, range, Reach::Tail)
    }

    /// Like [`read`](Self::read), from where a consumer left off.
    ///
    /// # Errors
    ///
    /// Those of `read`, and [`LogError::Replaced`] if the bookmark comes from a different log than
    /// the one now at this path.
    pub fn read_from(&self, bookmark: Bookmark) -> Records {
        Records::new(self.clone(), Some(bookmark.log), bookmark.position().., Reach::Acknowledged)
    }

    /// Like [`tail`](Self::tail), from a bookmark as for [`read_from`](Self::read_from).
    pub fn tail_from(&self, bookmark: Bookmark) -> Records {
        Records::new(self.clone(), Some(bookmark.log), bookmark.position().., Reach::Tail)
    }

    /// The position of the first record whose [time](Record::time) is in the millisecond of `time`
    /// or later, or the confirmed end if there is none. It takes a logarithmic number of reads.
    #[doc(alias = "offsetsForTimes")]
    pub async fn seek(&self, time: SystemTime) -> Result<Position> {
        let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Index::open(self).await?.position_at(format::millis(time)).await.map(Position)
    }

    /// Where the log starts and ends, and how large it is. A long log costs no more requests than a
    /// short one.
    pub async fn info(&self) -> Result<LogInfo> {
        info::info(&mut Index::open(self).await?).await
    }

    /// The log's ledgers, oldest first.
    pub fn ledgers(&self) -> impl Stream<Item = Result<LogLedger>> + Send + Unpin + use<> {
        info::ledgers(self.clone())
    }

    /// **Fences the writer, even a healthy one,** and closes its ledger. Opening a writer does the
    /// same, but this starts no new writer. Returns the position after the last record.
    ///
    /// # Errors
    ///
    /// [`LogError::TakenOver`] if a writer was opened meanwhile. If the error says that data
    /// [is lost](Error::is_lost), see [`recover_accepting_loss`](Self::recover_accepting_loss).
    pub async fn recover(&self) -> Result<Position> {
        let mut index = Index::open(self).await?;
        let (claim, known) = index.claim(None).await?;
        index.finish(&claim, &known).await?;
        Ok(Position(index.head.end().position))
    }

    /// Deletes the closed ledgers whose records all lie before `position`, and returns the log's
    /// new first position. The writer is not disturbed, and its open ledger stays. Unlike
    /// retention, this also deletes records that a cursor has not passed.
    ///
    /// # Errors
    ///
    /// [`LogError::PastEnd`] if `position` lies past the log's end. Nothing is deleted then.
    ///
    /// # Cancel safety
    ///
    /// The ledgers are removed from the log's list in one step, and deleted afterwards. If the call
    /// is interrupted in between, the next truncation or writer deletes them.
    pub async fn truncate(&self, position: Position) -> Result<Position> {
        let mut index = Index::open(self).await?;
        index.require_reached(position, Reach::Stored).await?;
        index.trim(None, 0, |end| end.position > position.0).await?;
        Ok(Position(index.head.start.position))
    }

    /// Like [`truncate`](Self::truncate), for the ledgers that `retention` does not keep.
    pub async fn retain(&self, retention: Retention) -> Result<Position> {
        let mut index = Index::open(self).await?;
        retention.apply(&mut index, None).await?;
        Ok(Position(index.head.start.position))
    }

    /// Fences the writer, and deletes the log with all its ledgers. Returns whether there was one.
    ///
    /// # Cancel safety
    ///
    /// The log is marked as deleted in one step. If the call is interrupted after that, the next
    /// `delete`, [`create`](Self::create) or [`writer`](Self::writer) at this path deletes what is
    /// left.
    pub async fn delete(&self) -> Result<bool> {
        let Found::Log(index) = Index::load(self).await? else { return Ok(false) };
        index.destroy().await.map(|()| true)
    }

    fn zk(&self) -> &Curator {
        self.client.zookeeper()
    }

    fn head_path(&self) -> String {
        format!("{}/{HEAD}", self.path())
    }

    fn missing(&self) -> Error {
        Error::NoSuchLog { path: self.path().to_string() }
    }
}
