//! Reading a log across its ledgers.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::format::{Batch, FormatError, Mark};
use super::index::Index;
use super::{Log, Position, RETRY_DELAY, Record};
use crate::{Entries, Entry, EntryId, Error, LedgerId, LedgerReader, Result};

/// Records in order and without gaps. The stream ends after its first error.
///
/// It reads ahead within the client's limit while it is polled, and has no task of its own.
///
/// # Cancel safety
///
/// Dropping a `next()` future loses no record. Dropping the stream leaves nothing behind.
#[must_use = "streams do nothing unless polled"]
pub struct Records {
    batches: BoxStream<'static, Result<Batch>>,
    batch: Option<Batch>,
}

/// What a reader does at the end of the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AtEnd {
    Stop,
    Wait,
}

impl Records {
    pub(super) fn new(log: Log, range: impl RangeBounds<Position>, at_end: AtEnd) -> Self {
        let next = match range.start_bound() {
            Bound::Included(position) => Some(position.0),
            Bound::Excluded(position) => Some(position.next().0),
            Bound::Unbounded => None,
        };
        let end = match range.end_bound() {
            Bound::Included(position) => position.next().0,
            Bound::Excluded(position) => position.0,
            Bound::Unbounded => u64::MAX,
        };
        let start = async move {
            let index = Index::open(&log).await?;
            let cursor = Cursor { index, next, end, at_end, state: State::Between };
            Ok::<_, Error>(stream::try_unfold(cursor, |mut cursor| async {
                Ok(cursor.next_batch().await?.map(|batch| (batch, cursor)))
            }))
        };
        Self { batches: stream::once(start).try_flatten().fuse().boxed(), batch: None }
    }
}

impl Stream for Records {
    type Item = Result<Record>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(record) = self.batch.as_mut().and_then(Batch::next) {
                return Poll::Ready(Some(Ok(record)));
            }
            self.batch = ready!(self.batches.poll_next_unpin(cx)?);
            if self.batch.is_none() {
                return Poll::Ready(None);
            }
        }
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").finish_non_exhaustive()
    }
}

struct Cursor {
    index: Index,
    /// `None` stands for the oldest record, whichever that is by the time one is delivered.
    next: Option<u64>,
    end: u64,
    at_end: AtEnd,
    state: State,
}

enum State {
    /// About to look for the ledger with the next record.
    Between,
    Reading(Scan),
    /// Everything has been read that the list showed when it had this many closed ledgers, and
    /// this open one.
    AtEnd(u64, Option<u64>),
}

struct Scan {
    /// The ledger's number in the log.
    number: u64,
    ledger: LedgerId,
    entries: Entries,
    /// The position that the next entry must start with.
    reached: u64,
    /// Where the ledger ends, unless it was the open one.
    end: Option<u64>,
}

impl Cursor {
    fn wanted(&self) -> u64 {
        self.next.unwrap_or(self.index.head.start.position)
    }

    async fn next_batch(&mut self) -> Result<Option<Batch>> {
        while self.wanted() < self.end {
            let step = match self.state {
                State::Between => self.enter_ledger().await.map(|()| None),
                State::Reading(_) => self.read().await,
                State::AtEnd(..) if self.at_end == AtEnd::Stop => break,
                State::AtEnd(closed, open) => self.wait((closed, open)).await.map(|()| None),
            };
            match step {
                Ok(None) => {}
                Err(error) if error.is_transient() && self.at_end == AtEnd::Wait => {
                    tracing::debug!(path = %self.index.log.path(), %error, "a reader will retry");
                    self.state = State::Between;
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                outcome => return outcome,
            }
        }
        Ok(None)
    }

    async fn enter_ledger(&mut self) -> Result<()> {
        let wanted = self.wanted();
        let found = self.index.find(|mark| mark.position > wanted).await?;
        self.index.check_alive()?;
        let head = &self.index.head;
        if self.next.is_some_and(|next| next < head.start.position) {
            return Err(Error::LogTruncated {
                path: self.index.log.path().to_string(),
                position: Position(wanted),
                first: Position(head.start.position),
            });
        }
        let (number, ledger, start, end) = match (found, head.open_ledger()) {
            (Some(found), _) => (found.number, found.ledger, found.start, Some(found.end.position)),
            (None, Some(open)) => (head.closed(), open, head.end(), None),
            (None, None) => {
                self.state = State::AtEnd(head.closed(), None);
                return Ok(());
            }
        };
        let opened = async {
            let reader = self.index.log.client.open_ledger(ledger).await?;
            seek(&reader, start.position, wanted).await.map(|found| (reader, found))
        };
        let (reader, (first, reached)) = match opened.await {
            Ok(opened) => opened,
            Err(error) => return self.excuse(number, error).await,
        };
        let entries = match self.at_end {
            AtEnd::Stop => reader.read(first..),
            AtEnd::Wait => reader.tail(first),
        };
        self.state = State::Reading(Scan { number, ledger, entries, reached, end });
        Ok(())
    }

    async fn read(&mut self) -> Result<Option<Batch>> {
        let State::Reading(scan) = &mut self.state else { return Ok(None) };
        let entry = match scan.entries.try_next().await {
            Ok(Some(entry)) => entry,
            Ok(None) => {
                self.state = match scan.end {
                    None => State::AtEnd(scan.number, Some(scan.ledger.0)),
                    Some(end) if end == scan.reached => State::Between,
                    Some(end) => return Err(misplaced(scan.ledger, scan.reached, end)),
                };
                return Ok(None);
            }
            Err(error) => {
                let number = scan.number;
                return self.excuse(number, error).await.map(|()| None);
            }
        };
        let mut batch = decode(scan.ledger, entry)?;
        if batch.start != scan.reached {
            return Err(misplaced(scan.ledger, batch.start, scan.reached));
        }
        scan.reached = batch.end;
        let next = self.next.unwrap_or(batch.start);
        self.next = Some(next.max(batch.end));
        batch.end = batch.end.min(self.end);
        while batch.start < next && batch.next().is_some() {}
        Ok(Some(batch))
    }

    /// Passes on the failure to read a ledger, unless that has been dropped from the log. The next
    /// search then tells whether this reader has missed anything.
    async fn excuse(&mut self, number: u64, error: Error) -> Result<()> {
        self.state = State::Between;
        self.index.reload().await?;
        self.index.check_alive()?;
        if number < self.index.head.first { Ok(()) } else { Err(error) }
    }

    async fn wait(&mut self, seen: (u64, Option<u64>)) -> Result<()> {
        let mut changes = self.index.watch().await?;
        loop {
            self.index.reload().await?;
            self.index.check_alive()?;
            // A watcher ends when the client closes, which the next request then reports.
            let head = &self.index.head;
            if (head.closed(), head.open) != seen || changes.next().await.is_none() {
                self.state = State::Between;
                return Ok(());
            }
        }
    }
}

/// The last confirmed entry that starts at or before `wanted`, and its first position, in a ledger
/// that starts at `start`.
async fn seek(reader: &LedgerReader, start: u64, wanted: u64) -> Result<(EntryId, u64)> {
    let (mut low, mut reached) = (0, start);
    if wanted > start {
        let last = reader.read_last_add_confirmed().await?.map_or(0, |last| last.0);
        // Every entry holds a record.
        let mut high = last.min(wanted - start);
        while low < high {
            let probe = high - (high - low) / 2;
            let batch = decode(reader.id(), reader.read_entry(probe).await?)?;
            if batch.start <= wanted {
                (low, reached) = (probe, batch.start);
            }
            if wanted < batch.end {
                high = if batch.start <= wanted { probe } else { probe - 1 };
            }
        }
    }
    Ok((EntryId(low), reached))
}

/// How far a ledger that starts at `start` is confirmed.
pub(super) async fn confirmed_end(reader: &LedgerReader, start: Mark) -> Result<Mark> {
    let Some(last) = reader.read_last_add_confirmed().await? else { return Ok(start) };
    let entry = reader.read_entry(last).await?;
    let length = entry.ledger_length();
    let batch = decode(reader.id(), entry)?;
    if batch.start < start.position {
        return Err(misplaced(reader.id(), batch.start, start.position));
    }
    Ok(start.advanced(batch.end, length, batch.time))
}

fn decode(ledger: LedgerId, entry: Entry) -> Result<Batch> {
    let id = entry.id();
    Batch::decode(entry.into_payload())
        .map_err(|error| error.at(format!("entry {id} of ledger {ledger}")))
}

fn misplaced(ledger: LedgerId, found: u64, expected: u64) -> Error {
    FormatError::Malformed(format!("it is at position {found} where its log is at {expected}"))
        .at(format!("ledger {ledger}"))
}
