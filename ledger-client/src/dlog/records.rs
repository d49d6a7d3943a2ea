//! What a reader gets.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::reader::{Run, Start, StreamSource};
use super::segments::Segments;
use super::{Dlsn, LogStream};
use crate::log::engine::{self, Reach};
use crate::{Error, Result};

/// One record of a stream. Java can pack several records into a *record set*, and each of those
/// comes as its own `Record`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "LogRecordWithDLSN")]
pub struct Record {
    dlsn: Dlsn,
    txid: u64,
    payload: Bytes,
}

impl Record {
    /// The record's position. To resume after this record, start at the [`next`](Dlsn::next)
    /// position.
    pub fn dlsn(&self) -> Dlsn {
        self.dlsn
    }

    /// The transaction id that its writer gave it. Consecutive records can have the same id.
    pub fn txid(&self) -> u64 {
        self.txid
    }

    /// What was appended.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The payload, without a copy. It shares its memory with the rest of its entry.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }
}

/// Records in order and without gaps. The stream ends after its first error.
///
/// It reads ahead within the client's limit while it is polled, and has no task of its own.
///
/// # Cancel safety
///
/// Dropping a `next()` future loses no record. Dropping the stream leaves nothing behind.
#[must_use = "streams do nothing unless polled"]
pub struct Records {
    /// `None` once it has ended.
    records: Option<BoxStream<'static, Result<Record>>>,
    met_end: Arc<AtomicBool>,
    has_ended: bool,
}

impl LogStream {
    /// Reads from `start`, which is a [`Start`] or a [`Dlsn`], to the present end.
    ///
    /// The stream gives every record that was acknowledged before the read began, or else an error.
    /// If the writer is in another client, the read waits up to 2 s for it to confirm its last
    /// records.
    ///
    /// # Errors
    ///
    /// An error comes after the records that could be read.
    ///
    /// - [`Truncated`](super::DlogError::Truncated) if a wanted record is truncated. Java would skip it.
    /// - [`Unconfirmed`](super::DlogError::Unconfirmed) if the bookies have further records that the writer has not
    ///   confirmed. That is so after its death, and with a Java writer that does not flush.
    /// - [`PastEnd`](super::DlogError::PastEnd), [`Damaged`](super::DlogError::Damaged).
    #[doc(alias = "openLogReader")]
    pub fn read(&self, start: impl Into<Start>) -> Records {
        Records::new(self.clone(), start.into(), Reach::Acknowledged)
    }

    /// Like [`read`](Self::read), but it stops at the last confirmed record without waiting, as
    /// Java's readers do. It can therefore miss the most recently acknowledged records.
    pub fn read_confirmed(&self, start: impl Into<Start>) -> Records {
        Records::new(self.clone(), start.into(), Reach::Confirmed)
    }

    /// Like [`read`](Self::read), but it waits for more records until a writer ends the stream.
    ///
    /// It follows rolls and takeovers, and once it has started it waits through outages.
    #[doc(alias = "openAsyncLogReader")]
    pub fn tail(&self, start: impl Into<Start>) -> Records {
        Records::new(self.clone(), start.into(), Reach::Tail)
    }
}

impl Records {
    fn new(stream: LogStream, start: Start, reach: Reach) -> Self {
        let met_end = Arc::<AtomicBool>::default();
        let flag = met_end.clone();
        let open = async move {
            let source = StreamSource::new(Segments::load(&stream).await?, start, reach, flag)?;
            let runs = engine::read(stream.namespace.client.cluster.clone(), source, reach);
            let stream = Arc::new(stream);
            Ok::<_, Error>(runs.map_ok(move |run| unpack(stream.clone(), run)).try_flatten())
        };
        Self { records: Some(stream::once(open).try_flatten().boxed()), met_end, has_ended: false }
    }

    /// Whether this reader has stopped because a writer has ended the stream for good.
    #[doc(alias = "EndOfStreamException")]
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

/// Unpacks one record set at a time.
fn unpack(stream: Arc<LogStream>, run: Run) -> impl Stream<Item = Result<Record>> {
    let Run { segment, from, records } = run;
    let sets = records.into_iter().map(move |stored| {
        let (first, txid) = (stored.dlsn, stored.txid.cast_unsigned());
        let payloads =
            stored.payloads().map_err(|why| stream.damaged_entry(&segment, first, &why))?;
        let record = move |(slot, payload)| Record { dlsn: Dlsn { slot, ..first }, txid, payload };
        let records = (first.slot..).zip(payloads).map(record);
        Ok::<_, Error>(stream::iter(records.filter(move |record| record.dlsn >= from).map(Ok)))
    });
    stream::iter(sets).try_flatten()
}

impl Stream for Records {
    type Item = Result<Record>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(records) = &mut self.records else { return Poll::Ready(None) };
        let next = ready!(records.poll_next_unpin(cx));
        if !matches!(next, Some(Ok(_))) {
            self.records = None;
            self.has_ended = next.is_none() && self.met_end.load(Ordering::Relaxed);
        }
        Poll::Ready(next)
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").finish_non_exhaustive()
    }
}
