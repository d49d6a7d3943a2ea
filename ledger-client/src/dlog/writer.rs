//! The handle that appends to a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use curator_framework::host;
use futures::FutureExt;
use parking_lot::Mutex;

use super::catalogue::SegmentList;
use super::format::{END_TXID, Encoder, Item, MAX_PAYLOAD, OVERHEAD};
use super::lock::LockNode;
use super::removal::{mark, purge};
use super::segments::Segments;
use super::{DlogError, Dlsn, LogStream};
use crate::log::engine::{self, Failure, Limits};
use crate::{Error, Result};

/// Appends to a stream, until it is closed or loses the stream's lock.
///
/// Records are written in the order of the calls. If a record is in the stream, so are all earlier
/// ones that were not refused. The writer runs on the same engine as a
/// [`LogWriter`](crate::log::LogWriter), and has the same states.
///
/// The lock ends with the ZooKeeper session, and the writer then stops with
/// [`DlogError::LockLost`]. Dropping the writer closes it in the background, after the pending appends.
#[doc(alias = "AsyncLogWriter")]
pub struct StreamWriter {
    stream: LogStream,
    lock: LockNode,
    /// This lock is held while an append is queued, so that the order of transaction ids is the
    /// order of the queue.
    last_txid: Mutex<u64>,
    engine: engine::Writer<Encoder>,
}

impl StreamWriter {
    pub(super) fn start(list: SegmentList, limits: Limits) -> Self {
        let (stream, lock) = (list.hold.list.stream.clone(), list.hold.node.clone());
        let last_txid = Mutex::new(list.hold.counters.highest_txid.0);
        let (cluster, path) = (stream.namespace.client.cluster.clone(), stream.path().to_string());
        let engine = engine::Writer::start(cluster, path, limits, list, None, lock.clone().lost());
        Self { stream, lock, last_txid, engine }
    }

    /// Sends a record now, and returns a future of its position. Its transaction id is one more
    /// than the [last](Self::last_txid).
    ///
    /// # Errors
    ///
    /// If the error says [`may_have_written`](Error::may_have_written), the record may be in the
    /// stream. To find out, open a new writer and compare its `last_txid`. After any other error
    /// the record is not in the stream.
    ///
    /// [`Error::RecordTooLarge`] and [`DlogError::Ended`] are *refusals*: they come at once, and
    /// the writer can continue. Await the error before the next append, flush or close, or the
    /// writer stops. Every other error means that the writer has stopped.
    ///
    /// # Cancel safety
    ///
    /// As for [`LogWriter::append`](crate::log::LogWriter::append): the record is written all the
    /// same if the future is dropped.
    pub fn append(&self, record: impl Into<Bytes>) -> AppendRecord {
        let record = record.into();
        self.submit(|last| self.item(last + 1, last, record))
    }

    /// Like [`append`](Self::append), with a transaction id that the caller chooses. It may equal
    /// the last id.
    ///
    /// # Errors
    ///
    /// Further refusals are [`DlogError::TxidTooLow`], and [`Error::InvalidArgument`] for an id of
    /// 2⁶³ - 1 or more.
    #[doc(alias = "write")]
    pub fn append_as(&self, txid: u64, record: impl Into<Bytes>) -> AppendRecord {
        let record = record.into();
        self.submit(|last| self.item(txid, last, record))
    }

    /// Ends the stream for good after the appends so far. Tails stop there, and no writer can add
    /// to it. It succeeds if the stream has ended already.
    #[doc(alias = "markEndOfStream")]
    pub async fn end_stream(&self) -> Result<()> {
        let item =
            |last| if last == END_TXID { Err(self.ended()) } else { Ok(Item::end_of_stream()) };
        match self.submit(item).await {
            Ok(_) | Err(Error::Dlog(DlogError::Ended { .. })) => self.roll().await,
            Err(error) => Err(error),
        }
    }

    /// Checks whether [`append_as`](Self::append_as) would accept `txid` now, without appending.
    pub fn check_txid(&self, txid: u64) -> Result<()> {
        self.check_order(txid, self.last_txid())
    }

    fn check_order(&self, txid: u64, last: u64) -> Result<()> {
        if last == END_TXID {
            Err(self.ended())
        } else if txid >= END_TXID {
            Err(Error::InvalidArgument(format!("a transaction id must be below {END_TXID}")))
        } else if txid < last {
            Err(DlogError::TxidTooLow { stream: self.stream.path().to_string(), txid, last }.into())
        } else {
            Ok(())
        }
    }

    fn ended(&self) -> Error {
        DlogError::Ended { stream: self.stream.path().to_string() }.into()
    }

    fn item(&self, txid: u64, last: u64, record: Bytes) -> Result<Item> {
        let (size, limit) = (record.len(), self.max_record_size());
        if size > limit {
            return Err(Error::RecordTooLarge {
                path: self.stream.path().to_string(),
                size,
                limit,
            });
        }
        self.check_order(txid, last).map(|()| Item::record(txid, record))
    }

    /// Queues the item that `item` builds from the last transaction id.
    fn submit(&self, item: impl FnOnce(u64) -> Result<Item>) -> AppendRecord {
        let mut last = self.last_txid.lock();
        let item = item(*last);
        let txid = item.as_ref().map_or(*last, Item::txid);
        let append = self.engine.append(item);
        if append.is_accepted() {
            *last = txid;
        }
        AppendRecord { append, txid }
    }

    /// The highest transaction id of the stream, after the appends so far. It is 0 in a new stream,
    /// and 2⁶³ - 1 in one that has ended.
    pub fn last_txid(&self) -> u64 {
        *self.last_txid.lock()
    }

    /// Waits until an append would be sent at once. A producer that does not await its appends calls
    /// this before each.
    pub async fn ready(&self) -> Result<()> {
        self.engine.ready().await
    }

    /// Waits until every record appended so far is acknowledged.
    pub async fn flush(&self) -> Result<()> {
        self.engine.flush().await
    }

    /// Completes the segment that holds the records appended so far, so that they can be
    /// [truncated](Self::truncate). The next append begins a new one.
    pub async fn roll(&self) -> Result<()> {
        self.engine.roll().await
    }

    /// Marks the records before `dlsn` as truncated, and returns where the stream then starts. A
    /// segment in progress is not marked. No space is freed before a [`purge`](Self::purge).
    ///
    /// # Errors
    ///
    /// [`DlogError::PastEnd`] if `dlsn` is beyond the position that follows the last acknowledged
    /// record. Nothing is marked then.
    pub async fn truncate(&self, dlsn: Dlsn) -> Result<Dlsn> {
        let mut list = Segments::load(&self.stream).await?;
        let end = match list.all.last() {
            Some(last) if last.end.is_none() => {
                let written = self.engine.last_receipt().map(|(_, last)| last.next());
                written.map_or(last.start(), |written| written.max(last.start()))
            }
            _ => Dlsn::new(list.next_number(), 0, 0),
        };
        if dlsn > end {
            return Err(DlogError::PastEnd { stream: self.stream.path().to_string(), dlsn }.into());
        }
        mark(&mut list, &self.lock, dlsn).await.map(|()| list.first())
    }

    /// Deletes the segments that are wholly truncated, with their ledgers, and returns how many. The
    /// newest completed segment stays, as the next one is numbered from it.
    pub async fn purge(&self) -> Result<usize> {
        purge(&Segments::load(&self.stream).await?, &self.lock).await
    }

    /// Truncates the segments that were completed at least `age` ago, and then
    /// [purges](Self::purge). The age is by the clock of the writer that completed each segment.
    /// Records that a subscriber has not read are deleted too.
    #[doc(alias = "retention")]
    pub async fn purge_older_than(&self, age: Duration) -> Result<usize> {
        let mut list = Segments::load(&self.stream).await?;
        let limit = i64::try_from(host::unix_time().saturating_sub(age).as_millis());
        let limit = limit.unwrap_or(i64::MAX);
        let kept = list.all.iter().find(|it| it.end.is_none() || it.completed_at > limit);
        let first = Dlsn::new(kept.map_or(list.next_number(), |kept| kept.number), 0, 0);
        mark(&mut list, &self.lock, first).await?;
        purge(&list, &self.lock).await
    }

    /// Waits for the pending appends, completes the segment, and releases the lock.
    ///
    /// # Errors
    ///
    /// As for [`LogWriter::close`](crate::log::LogWriter::close). Acknowledged records are safe all
    /// the same.
    pub async fn close(&self) -> Result<()> {
        self.engine.close().await
    }

    /// Waits until the writer has ended, without ending it.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, such as [`DlogError::LockLost`], unless it was closed.
    pub async fn closed(&self) -> Result<()> {
        self.engine.closed().await
    }

    /// The largest record that an append takes: 1,040,364 bytes as in Java, unless the client's
    /// frames are smaller.
    pub fn max_record_size(&self) -> usize {
        MAX_PAYLOAD.min(self.stream.namespace.client.cluster.settings.max_entry_size() - OVERHEAD)
    }

    /// The stream that this writes.
    pub fn stream(&self) -> &LogStream {
        &self.stream
    }
}

impl fmt::Debug for StreamWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamWriter").field("path", self.stream.path()).finish_non_exhaustive()
    }
}

/// An append that is under way. It resolves to the record's position once the record is durable.
#[must_use = "only the future tells whether the append was refused"]
pub struct AppendRecord {
    append: engine::Append<Encoder>,
    txid: u64,
}

impl AppendRecord {
    /// The record's transaction id. For an append that was refused it means nothing.
    pub fn txid(&self) -> u64 {
        self.txid
    }
}

impl Future for AppendRecord {
    type Output = Result<Dlsn>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Dlsn>> {
        self.append.poll_unpin(cx).map(|outcome| match outcome {
            Ok(((first, _), slot)) => Ok(Dlsn { slot: slot as u64, ..first }),
            Err(Failure::Unwritten(error)) => Err(error),
            Err(Failure::InDoubt(cause)) => Err(cause.in_doubt()),
        })
    }
}

impl fmt::Debug for AppendRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppendRecord").field("txid", &self.txid).finish_non_exhaustive()
    }
}
