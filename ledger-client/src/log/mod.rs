//! Named logs: endless sequences of records, kept in one ledger after another.
//!
//! A log has one writer at a time, and opening a writer fences the one before. Records have
//! consecutive [positions](Position) that never change. Any number of readers start at any
//! position and follow the log through rolls and takeovers.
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

mod changes;
#[doc(hidden)]
pub mod format;
mod index;
mod info;
mod open;
mod queue;
mod reader;
mod record;
mod retention;
mod task;
mod writer;

use std::ops::RangeBounds;
use std::time::Duration;

use curator_framework::{Curator, ZPath};
use futures::Stream;

use self::index::Index;
pub use self::info::{LogInfo, LogLedger};
pub use self::open::OpenLogWriter;
use self::reader::AtEnd;
pub use self::reader::Records;
pub use self::record::Record;
pub use self::retention::Retention;
pub use self::writer::{AppendRecord, LogWriter};
pub use crate::model::position::Position;
use crate::{Error, LedgerClient, Result};

/// The pause before something that has failed more than once is tried again.
const RETRY_DELAY: Duration = Duration::from_millis(250);

impl LedgerClient {
    /// The log at a znode path, which need not exist yet. Nothing is sent.
    ///
    /// The path is relative to the namespace of this client's [ZooKeeper](Self::zookeeper), if that
    /// has one, and not to the cluster's root.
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

/// The name of a log. It holds nothing on any server and needs no closing.
///
/// Every call fails with [`Error::NewerLogFormat`], and changes nothing, if the log was written in
/// a format that this client does not know. Those that do not make the log fail with
/// [`Error::NoSuchLog`] if there is none.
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
        Index::create(self).await.map(drop)
    }

    /// Becomes the log's one writer when awaited.
    pub fn writer(&self) -> OpenLogWriter {
        OpenLogWriter::new(self.clone())
    }

    /// Reads the confirmed records in `range`, such as `..` or `position..`, and ends at the end
    /// of the log. A range without a start begins with the oldest record that is still there.
    ///
    /// A record is confirmed with the writer's next entry, or the client's
    /// [`publish_delay`](crate::LedgerClientBuilder::publish_delay) after its acknowledgement. The
    /// last ones of a writer that died appear with the next writer, or [`recover`](Self::recover).
    ///
    /// # Errors
    ///
    /// [`Error::LogTruncated`] if the next record has been deleted, before the read or during it.
    pub fn read(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), range, AtEnd::Stop)
    }

    /// Like [`read`](Self::read), but at the end of the log it waits for more, until `range` ends.
    ///
    /// It follows rolls and takeovers, and once it has started it waits through outages of
    /// ZooKeeper. Bookies and ZooKeeper tell it of news; it does not ask at intervals.
    pub fn tail(&self, range: impl RangeBounds<Position>) -> Records {
        Records::new(self.clone(), range, AtEnd::Wait)
    }

    /// Where the log starts and ends, and how large it is. The cost does not depend on that size.
    pub async fn info(&self) -> Result<LogInfo> {
        info::info(self).await
    }

    /// The log's ledgers, oldest first.
    pub fn ledgers(&self) -> impl Stream<Item = Result<LogLedger>> + Send + Unpin + use<> {
        info::ledgers(self.clone())
    }

    /// Fences the writer and closes its ledger, as opening a writer does, without starting another.
    /// Returns the position after the last record.
    ///
    /// # Errors
    ///
    /// [`Error::LogTakenOver`] if a writer was opened meanwhile.
    pub async fn recover(&self) -> Result<Position> {
        let mut index = Index::open(self).await?;
        let claim = index.claim().await?;
        index.finish(&claim, None).await?;
        Ok(Position(index.head.end().position))
    }

    /// Deletes the closed ledgers whose records all lie before `position`, and returns the position
    /// that the log then starts at. The writer is not disturbed, and its open ledger stays.
    ///
    /// # Cancel safety
    ///
    /// The ledgers leave the log in one step. If the call is interrupted after that, the next
    /// truncation or writer deletes them.
    pub async fn truncate(&self, position: Position) -> Result<Position> {
        let mut index = Index::open(self).await?;
        index.trim(None, |end| end.position > position.0).await?;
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
    /// The log ends in one step. If the call is interrupted after that, the next `delete`,
    /// [`create`](Self::create) or [`writer`](Self::writer) at this path deletes what is left.
    pub async fn delete(&self) -> Result<bool> {
        let Some(index) = Index::load(self).await? else { return Ok(false) };
        index.destroy().await.map(|()| true)
    }

    fn zk(&self) -> &Curator {
        self.client.zookeeper()
    }

    fn head_path(&self) -> String {
        format!("{}/_log", self.path())
    }

    fn missing(&self) -> Error {
        Error::NoSuchLog { path: self.path().to_string() }
    }
}
