//! The handle that appends to a log.

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::FutureExt;
use parking_lot::Mutex;

use super::catalogue::LedgerList;
use super::engine::{self, Failure, Limits};
use super::format::{Encoder, Item, Producers, set_producer};
use super::{Bookmark, Log, MAX_NAMES, Position, check_name};
use crate::error::log::LogError;
use crate::{Error, LedgerWriter, Result};

/// The most bytes and records that one append takes.
const MAX_BYTES: usize = 256 << 20;
const MAX_RECORDS: usize = 1 << 20;

/// Appends to a log, until it is closed or another writer is opened.
///
/// # How it works
///
/// An append gets its positions and joins a queue during the call itself. A background task sends
/// the queued records to the current ledger, many in one entry when the writer is busy. When that
/// ledger is full, too old or has failed, the task closes it and continues in a new one. Callers
/// notice only a delay.
///
/// # States
///
/// - *Open*: it takes appends.
/// - *Closed*, after [`close`](Self::close): earlier appends are still written, and later ones fail
///   with [`Error::LogWriterClosed`].
/// - *Stopped*: another writer took over, no ledger worked within
///   [`retry_for`](super::OpenLogWriter::retry_for), or a caller ignored a refused append or built
///   up too large a backlog. Appends fail with [`Error::LogWriterStopped`], and
///   [`closed`](Self::closed) gives the cause. A stopped writer never resumes, so open a new one.
///
/// # Guarantees
///
/// - A record whose append has succeeded is in the log exactly once, at the returned position.
/// - Records are written in the order of the calls. If a record is in the log, so are all earlier
///   ones that were not refused.
/// - A record whose append has failed is not in the log, unless the error is [`Error::InDoubt`].
///
/// Dropping the writer closes it in the background, after the pending appends.
pub struct LogWriter {
    log: Log,
    identity: u128,
    /// The position of this writer's first record.
    start: u64,
    /// This lock is held while an append is queued, so that the order of positions is the order of
    /// the queue.
    called: Mutex<Called>,
    engine: engine::Writer<Encoder>,
}

/// The log's next position and its producers, counting every append so far as written.
struct Called {
    next: u64,
    producers: Producers,
}

impl LogWriter {
    pub(super) fn start(list: LedgerList, first: (LedgerWriter, Encoder), limits: Limits) -> Self {
        let (log, head) = (list.index.log.clone(), &list.index.head);
        let (identity, start) = (head.identity(), head.end().position);
        let called = Mutex::new(Called { next: start, producers: head.producers.clone() });
        let (cluster, path) = (log.client.cluster.clone(), log.path().to_string());
        let ownership_lost = list.until_ownership_lost();
        let engine =
            engine::Writer::start(cluster, path, limits, list, Some(first), ownership_lost);
        Self { log, identity, start, called, engine }
    }

    /// Sends a record now, and returns a future of its position.
    ///
    /// Records get their positions, and succeed, in the order of the calls. A record whose append
    /// has succeeded is in the log exactly once, at that position, until it is truncated. When the
    /// writer has [no room](Self::ready) the record waits its turn instead of being sent.
    ///
    /// # Errors
    ///
    /// After [`Error::InDoubt`] the record may be in the log, at the position that the error gives.
    /// After any other error it is not in the log.
    ///
    /// [`Error::RecordTooLarge`] is a *refusal*: it comes at once, and the writer can continue.
    /// Await the error before the next append, flush or close. Otherwise the writer stops, because
    /// later records may depend on the refused one. Every other error means that the writer has
    /// stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not cancel the append. But records that wait for room after their
    /// futures were dropped count towards the client's
    /// [`max_backlog_bytes`](crate::LedgerClientBuilder::max_backlog_bytes). Past that limit, the
    /// writer stops with [`Error::Backlog`].
    pub fn append(&self, record: impl Into<Bytes>) -> AppendRecord {
        let item = self.item(Some(record.into()), Vec::new());
        self.submit(&mut self.called.lock(), item, |positions| positions.start)
    }

    /// Appends several records atomically: whatever fails, the log holds all of them or none. No
    /// reader sees one of them before all are stored. Otherwise it is like
    /// [`append`](Self::append).
    ///
    /// The records get consecutive positions. A batch can have up to 2²⁰ records, with up to
    /// [`max_record_size`](Self::max_record_size) bytes in total.
    #[doc(alias = "transaction", alias = "LogRecordSet")]
    pub fn append_batch(
        &self,
        records: impl IntoIterator<Item: Into<Bytes>>,
    ) -> AppendRecord<Range<Position>> {
        let item = self.batch(records);
        self.submit(&mut self.called.lock(), item, |positions| positions)
    }

    /// Like [`append`](Self::append), but it skips a duplicate. If the log has already had this
    /// `sequence` number from `producer`, nothing is written. The result is then `None`, and it
    /// comes once the earlier append is durable.
    ///
    /// So after any failure a producer can safely send a record again, to this writer or to a later
    /// one. Each producer numbers its records from 0, without gaps. The log remembers each
    /// producer's next number across takeovers and truncations. It takes up to 1,000 producers,
    /// with names of up to 128 bytes.
    ///
    /// # Errors
    ///
    /// Further refusals are [`LogError::OutOfSequence`] if a number has been left out, and
    /// [`Error::InvalidArgument`] for a bad name or one producer too many.
    #[doc(alias = "idempotent", alias = "deduplication")]
    pub fn append_once(
        &self,
        producer: impl AsRef<str>,
        sequence: u64,
        record: impl Into<Bytes>,
    ) -> AppendRecord<Option<Position>> {
        let producer = producer.as_ref();
        let item = self.item(Some(record.into()), Vec::new());
        self.submit_once(producer, sequence, item, |positions| positions.start)
    }

    /// An [atomic batch](Self::append_batch) that is appended [once](Self::append_once), under one
    /// sequence number.
    pub fn append_batch_once(
        &self,
        producer: impl AsRef<str>,
        sequence: u64,
        records: impl IntoIterator<Item: Into<Bytes>>,
    ) -> AppendRecord<Option<Range<Position>>> {
        let producer = producer.as_ref();
        self.submit_once(producer, sequence, self.batch(records), |positions| positions)
    }

    /// The sequence number that `producer` is to use next, after the appends so far.
    pub fn next_sequence(&self, producer: impl AsRef<str>) -> u64 {
        let producer = producer.as_ref();
        self.called.lock().producers.get(producer).copied().unwrap_or(0)
    }

    /// Forgets a producer, which makes room for another. Do this only if the producer is gone for
    /// good. Its numbers start again at 0, so a record that it resent could be appended twice.
    pub fn forget_producer(&self, producer: impl AsRef<str>) -> AppendRecord<()> {
        let producer = producer.as_ref();
        let mut called = self.called.lock();
        let producer = called.producers.contains_key(producer).then(|| (producer.to_owned(), 0));
        let item = self.item(None, Vec::new()).map(|item| Item { producer, ..item });
        self.submit(&mut called, item, drop)
    }

    /// Appends a record that was first written at `time`.
    pub(super) fn append_dated(&self, time: u64, record: Bytes) -> AppendRecord<()> {
        let item =
            self.item(Some(record), Vec::new()).map(|item| Item { time: Some(time), ..item });
        self.submit(&mut self.called.lock(), item, drop)
    }

    fn batch(&self, records: impl IntoIterator<Item: Into<Bytes>>) -> Result<Item> {
        let records: Vec<_> = records.into_iter().take(MAX_RECORDS + 1).map(Into::into).collect();
        if records.len() > MAX_RECORDS {
            return Err(Error::InvalidArgument(format!(
                "a batch takes {MAX_RECORDS} records at most"
            )));
        }
        self.item(None, records)
    }

    fn item(&self, first: Option<Bytes>, others: Vec<Bytes>) -> Result<Item> {
        let (size, limit) =
            (first.iter().chain(&others).map(Bytes::len).sum(), self.max_record_size());
        if size > limit {
            return Err(Error::RecordTooLarge { path: self.log.path().to_string(), size, limit });
        }
        Ok(Item { position: 0, first, others, producer: None, time: None })
    }

    fn submit_once<T>(
        &self,
        producer: &str,
        sequence: u64,
        item: Result<Item>,
        output: fn(Range<Position>) -> T,
    ) -> AppendRecord<Option<T>> {
        let mut called = self.called.lock();
        let expected = called.producers.get(producer).copied().unwrap_or(0);
        if sequence < expected {
            // Queue an empty item, so that the duplicate succeeds only after the original append
            // has.
            return self.submit(&mut called, self.item(None, Vec::new()), |_| None);
        }
        let item = check_name("producer", producer).and(item).and_then(|item| {
            let path = || self.log.path().to_string();
            if sequence > expected {
                let producer = producer.to_owned();
                Err(Error::Log(LogError::OutOfSequence { path: path(), producer, sequence, expected }))
            } else if expected == 0 && called.producers.len() >= MAX_NAMES {
                Err(Error::InvalidArgument(format!(
                    "the log {} has {MAX_NAMES} producers, and takes no more; give each a name that \
                     it keeps when it restarts, and forget those that are gone",
                    path()
                )))
            } else {
                Ok(Item { producer: Some((producer.to_owned(), sequence + 1)), ..item })
            }
        });
        self.submit(&mut called, item, |positions| Some(output(positions)))
    }

    fn submit<T>(
        &self,
        called: &mut Called,
        item: Result<Item>,
        output: impl FnOnce(Range<Position>) -> T,
    ) -> AppendRecord<T> {
        let position = called.next;
        let (count, producer) = item.as_ref().map_or((0, None), |item| {
            (u64::from(item.first.is_some()) + item.others.len() as u64, item.producer.clone())
        });
        let append = self.engine.append(item.map(|item| Item { position, ..item }));
        if append.is_accepted() {
            called.next += count;
            producer.inspect(|(name, next)| set_producer(&mut called.producers, name, *next));
        }
        let output = Some(output(Position(position)..Position(position + count)));
        let position = (count > 0).then_some(Position(position));
        AppendRecord { append, position, output }
    }

    /// Waits until an append would be sent at once.
    ///
    /// A caller that does not await each append should call this before each. It may then drop the
    /// futures, and call [`flush`](Self::flush) to learn that everything is written.
    ///
    /// # Errors
    ///
    /// [`Error::LogWriterStopped`] or [`Error::LogWriterClosed`], as an append would get.
    pub async fn ready(&self) -> Result<()> {
        self.engine.ready().await
    }

    /// Waits until every record appended so far is acknowledged, and returns the position after
    /// them. Records are sent as soon as possible anyway, so this does not speed them up.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has.
    pub async fn flush(&self) -> Result<Position> {
        let end = Position(self.called.lock().next);
        self.engine.flush().await.map(|()| end)
    }

    /// Closes the ledger that holds the records appended so far, so that they can be
    /// [truncated](Log::truncate). Returns the position after them. If the ledger is empty, it
    /// stays open.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has.
    pub async fn roll(&self) -> Result<Position> {
        let (end, rolled) = {
            let called = self.called.lock();
            (Position(called.next), self.engine.roll())
        };
        rolled.await.map(|()| end)
    }

    /// Waits for the pending appends, closes the ledger, and applies the retention once more.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, if it has. Acknowledged records are safe all the same.
    ///
    /// [`LogError::Timeout`] if all records are written and ZooKeeper cannot be reached after 5 s.
    /// The close then goes on in the background, and [`closed`](Self::closed) tells how it ends.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the close goes on if it is dropped.
    pub async fn close(&self) -> Result<()> {
        self.engine.close().await
    }

    /// Waits until the writer has ended, without ending it. This also reports a takeover while the
    /// writer is idle, as long as ZooKeeper can be reached.
    ///
    /// # Errors
    ///
    /// Why the writer has stopped, such as [`LogError::TakenOver`], unless it was closed.
    pub async fn closed(&self) -> Result<()> {
        self.engine.closed().await
    }

    /// The position after the last acknowledged record, whether this writer or an earlier one wrote
    /// it.
    pub fn end(&self) -> Position {
        Position(self.engine.last_receipt().map_or(self.start, |reached| reached.position))
    }

    /// The [`end`](Self::end) as a bookmark, for example to store with a snapshot.
    pub fn bookmark(&self) -> Bookmark {
        Bookmark { log: self.identity, position: self.end() }
    }

    /// The largest record that an append takes: 256 MiB, or the largest entry if that is more.
    pub fn max_record_size(&self) -> usize {
        MAX_BYTES.max(self.log.client.cluster.settings.max_entry_size())
    }

    /// The log that this writes.
    pub fn log(&self) -> &Log {
        &self.log
    }
}

impl fmt::Debug for LogWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogWriter").field("path", &self.log.path()).finish_non_exhaustive()
    }
}

/// An append that is under way. It resolves once the append is durable. `T` is what the call
/// returns, which for [`LogWriter::append`] is the record's position.
#[must_use = "only the future tells whether the append was refused"]
pub struct AppendRecord<T = Position> {
    append: engine::Append<Encoder>,
    /// The position of its first record, if it has any.
    position: Option<Position>,
    output: Option<T>,
}

impl<T: Unpin> Future for AppendRecord<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        Poll::Ready(match (ready!(self.append.poll_unpin(cx)), self.position) {
            (Ok(_), _) => Ok(self.output.take().expect("a future is not polled after its end")),
            (Err(Failure::Unwritten(error)), _) => Err(error),
            (Err(Failure::InDoubt(cause)), position) => {
                Err(Error::InDoubt { position, cause: Box::new(cause) })
            }
        })
    }
}

impl<T> fmt::Debug for AppendRecord<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppendRecord").field("position", &self.position).finish_non_exhaustive()
    }
}
