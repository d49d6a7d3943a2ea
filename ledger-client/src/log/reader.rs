//! Reading a log's records.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use curator_framework::Watcher;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::engine::{self, Lookahead, Reach, Source};
use super::format::{Assembler, Batch, Closed};
use super::index::Index;
use super::search::{batch_at, header, in_entry, misplaced};
use super::{Bookmark, Log, Position, Record};
use crate::error::log::LogError;
use crate::{Entry, EntryId, Error, LedgerId, LedgerReader, Result};

/// Records in order and without gaps. The stream ends after its first error.
///
/// # How it works
///
/// On its first poll the stream loads the log's list of ledgers from ZooKeeper, and finds the
/// ledger and the entry that hold the first wanted record. It then reads ledger after ledger from
/// the bookies. At the end of the log a read ends, and a tail waits for new entries and for changes
/// to the list.
///
/// It has no task of its own. It reads ahead only while it is polled, within the client's limit.
/// Beyond that, it holds a whole atomic batch or large record in memory before it gives any of it.
///
/// # Guarantees
///
/// - Each record's position is one more than the previous record's. If the next record is
///   truncated, lost or out of place, the stream fails instead of skipping it.
/// - No record is given twice, even when the reader retries or the writer changes.
/// - No record of an atomic batch is given unless the log holds the whole batch.
/// - The stream stays with one log. If that log is deleted, it never continues in a new log at the
///   same path.
///
/// # Cancel safety
///
/// Dropping a `next()` future loses no record. Dropping the stream leaves nothing behind.
#[must_use = "streams do nothing unless polled"]
pub struct Records {
    runs: BoxStream<'static, Result<Run>>,
    run: Option<Run>,
}

/// The records of one batch that the reader wants.
struct Run {
    batch: Batch,
    log: u128,
    /// The position of the log's first provisional record, or `u64::MAX` before there is one.
    provisional_from: u64,
}

impl Records {
    /// Reads the log at a path, which must have the identity `expected` if that is given.
    pub(super) fn new(
        log: Log,
        expected: Option<u128>,
        range: impl RangeBounds<Position>,
        reach: Reach,
    ) -> Self {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let start = async move {
            let index = Index::open(&log).await?;
            if expected.is_some_and(|id| id != index.head.identity()) {
                return Err(Error::Log(LogError::Replaced { path: log.path().to_string() }));
            }
            Ok(Self::of(index, range, reach).runs)
        };
        Self { runs: stream::once(start).try_flatten().fuse().boxed(), run: None }
    }

    pub(super) fn of(index: Index, range: impl RangeBounds<Position>, reach: Reach) -> Self {
        Self::start(index, limits(&range), reach, false)
    }

    /// A reader that skips lost records, so that its positions can have gaps.
    pub(super) fn skipping_lost(index: Index, range: impl RangeBounds<Position>) -> Self {
        Self::start(index, limits(&range), Reach::Acknowledged, true)
    }

    fn start(index: Index, (next, end): Limits, reach: Reach, skips_lost: bool) -> Self {
        let cluster = index.log.client.cluster.clone();
        let source = LogSource {
            identity: index.head.identity(),
            index,
            reach,
            next,
            end,
            scan: None,
            exhausted: None,
            provisional_from: u64::MAX,
            lookahead: Lookahead::default(),
            changes: None,
            skips_lost,
            detour: None,
        };
        Self { runs: engine::read(cluster, source, reach).fuse().boxed(), run: None }
    }
}

/// The first position of a range, and the position after its last. `None` for an open end.
type Limits = (Option<u64>, Option<u64>);

pub(super) fn limits(range: &impl RangeBounds<Position>) -> Limits {
    let first = match range.start_bound() {
        Bound::Included(position) => Some(position.0),
        Bound::Excluded(position) => Some(position.next().0),
        Bound::Unbounded => None,
    };
    let end = match range.end_bound() {
        Bound::Included(position) => Some(position.next().0),
        Bound::Excluded(position) => Some(position.0),
        Bound::Unbounded => None,
    };
    (first, end)
}

impl Stream for Records {
    type Item = Result<Record>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(Run { batch, log, provisional_from }) = &mut self.run
                && let (position, Some(payload)) = (Position(batch.start), batch.next())
            {
                let resume = Position(batch.start.min(*provisional_from));
                let bookmark = Bookmark { log: *log, position: resume };
                return Poll::Ready(Some(Ok(Record {
                    position,
                    time: batch.time,
                    payload,
                    bookmark,
                })));
            }
            // Free the finished batch before reading the next, as both may be large.
            self.run = None;
            self.run = ready!(self.runs.poll_next_unpin(cx)?);
            if self.run.is_none() {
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

impl Index {
    /// Fails with [`Error::LogTruncated`] if the log starts after `position`.
    pub(super) fn require_kept(&self, position: Position) -> Result<()> {
        let first = Position(self.head.start.position);
        if position < first {
            return Err(Error::LogTruncated { path: self.log.path().to_string(), position, first });
        }
        Ok(())
    }

    /// Fails with [`LogError::PastEnd`] unless the log has, or has had, all records before
    /// `position`.
    pub(super) async fn require_reached(&self, position: Position, reach: Reach) -> Result<()> {
        if position.0 <= self.head.end().position {
            return Ok(());
        }
        match Records::of(self.clone(), Position(position.0 - 1)..position, reach).try_next().await
        {
            Ok(_) | Err(Error::LogTruncated { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// One reader's position in the log, which tells the engine which ledger to read next.
struct LogSource {
    index: Index,
    identity: u128,
    reach: Reach,
    /// The next position to deliver. `None` means the oldest record, which a truncation can still
    /// change until a first record is delivered.
    next: Option<u64>,
    end: Option<u64>,
    /// The ledger that is being read, or was last.
    scan: Option<Scan>,
    /// Set when the reader has read everything in the list, to the list's count of closed ledgers
    /// and its open ledger. There is more to read once either changes.
    exhausted: Option<(u64, Option<u64>)>,
    provisional_from: u64,
    lookahead: Lookahead,
    /// The watch on the list. It is set when a tail first has to wait for a new ledger.
    changes: Option<Watcher>,
    skips_lost: bool,
    /// The first surviving entry after lost ones, where the scan resumes.
    detour: Option<(LedgerReader, EntryId)>,
}

struct Scan {
    /// The ledger's number in the log.
    number: u64,
    ledger: LedgerId,
    /// The position that the next batch must start with.
    reached: u64,
    /// Where the ledger ends, unless it was the open one.
    end: Option<u64>,
    assembler: Assembler,
    /// Whether entries were skipped, and no whole batch has followed them yet.
    is_in_gap: bool,
}

impl Scan {
    /// Takes the next entry, and gives the batch that it completes.
    fn take(&mut self, entry: Entry) -> Result<Option<Batch>> {
        if self.is_in_gap {
            let header = header(self.ledger, &entry)?;
            // The first parts of this batch are lost.
            if header.part > 0 {
                return Ok(None);
            }
            (self.reached, self.is_in_gap) = (self.reached.max(header.start), false);
        }
        let id = entry.id();
        let batch = self.assembler.push(entry.into_payload()).map_err(in_entry(self.ledger, id))?;
        let Some(batch) = batch else { return Ok(None) };
        if batch.start != self.reached {
            return Err(misplaced(self.ledger, batch.start, self.reached));
        }
        self.reached = batch.end;
        Ok(Some(batch))
    }
}

impl LogSource {
    fn wanted(&self) -> u64 {
        self.next.unwrap_or(self.index.head.start.position)
    }

    fn is_exhausted(&self) -> bool {
        self.exhausted == Some((self.index.head.closed(), self.index.head.open))
    }

    /// Opens the ledger of `scan` at the batch that holds the wanted record. `ahead` lists the
    /// closed ledgers that the reader will need, starting with this one. It is empty for the open
    /// ledger.
    async fn enter(
        &mut self,
        scan: &mut Scan,
        ahead: &[LedgerId],
    ) -> Result<(LedgerReader, EntryId)> {
        let (log, wanted) = (&self.index.log, self.wanted());
        let cluster = &log.client.cluster;
        let reader = match ahead {
            [] => engine::open_ledger(cluster, scan.ledger).await?,
            _ => self.lookahead.open(cluster, ahead, &log.head_path()).await?,
        };
        let mut first = EntryId(0);
        if wanted > scan.reached {
            engine::last_stored(cluster, &reader).await?;
            (first, scan.reached) = match batch_at(&reader, wanted).await? {
                Some((_, start)) if !(scan.reached..=wanted).contains(&start) => {
                    return Err(misplaced(scan.ledger, start, wanted));
                }
                found => found.unwrap_or((first, scan.reached)),
            };
        }
        Ok((reader, first))
    }

    fn unreadable(&self, error: Error) -> Error {
        self.index.log.unreadable(self.wanted(), error)
    }

    /// Moves past the lost entry or ledger that `error` names, or else returns the error.
    async fn skip(&mut self, error: Error) -> Result<()> {
        let (log, wanted) = (&self.index.log, self.wanted());
        let Some(scan) = &mut self.scan else { return Err(error) };
        if let Error::Unreadable { entry, .. } = error.reason() {
            let search = async {
                let reader = engine::open_ledger(&log.client.cluster, scan.ledger).await?;
                engine::last_stored(&log.client.cluster, &reader).await?;
                let survivor = reader.first_survivor(entry.wire() + 1, i64::MAX).await?;
                Ok(survivor.map(|entry| (reader, entry.id())))
            };
            self.detour = search.await.map_err(|error| log.unreadable(wanted, error))?;
            (scan.assembler, scan.is_in_gap) = (Assembler::default(), true);
        }
        if self.detour.is_none() {
            self.next = Some(scan.end.ok_or(error)?);
        }
        Ok(())
    }
}

impl Source for LogSource {
    type Output = Run;

    fn is_done(&self) -> bool {
        self.end.is_some_and(|end| self.wanted() >= end)
    }

    async fn locate(&mut self) -> Result<Option<(LedgerReader, EntryId)>> {
        while !self.is_exhausted() && !self.is_done() {
            if let Some(detour) = self.detour.take() {
                return Ok(Some(detour));
            }
            let wanted = self.wanted();
            let (found, version) =
                (self.index.find(|mark| mark.position > wanted).await?, self.index.version);
            let ahead = match found {
                Some(found) => self.index.closed(found.number).await?,
                None => Some(Vec::new()),
            };
            let Some(ahead) = ahead.filter(|_| self.index.version == version) else { continue };
            self.index.check_alive()?;
            self.next.map_or(Ok(()), |next| self.index.require_kept(Position(next)))?;
            let head = &self.index.head;
            let (number, ledger, start, end) = match (found, head.open_ledger()) {
                (Some(at), _) => (at.number, at.ledger, at.start, Some(at.end.position)),
                (None, Some(open)) => (head.closed(), open, head.end(), None),
                (None, None) => {
                    self.exhausted = Some((head.closed(), None));
                    break;
                }
            };
            let is_needed = |at: &Closed| {
                let is_in_range = self.end.is_none_or(|end| at.start.position < end);
                at.number == number || is_in_range && at.start.position < at.end.position
            };
            let ahead: Vec<_> = ahead.into_iter().filter(is_needed).map(|at| at.ledger).collect();
            let assembler = Assembler::default();
            let mut scan =
                Scan { number, ledger, reached: start.position, end, assembler, is_in_gap: false };
            let entered = self.enter(&mut scan, &ahead).await;
            self.scan = Some(scan);
            match entered {
                Ok(entered) => return Ok(Some(entered)),
                Err(error) => self.handle_failure(error).await?,
            }
        }
        Ok(None)
    }

    fn decode(&mut self, entry: Entry, is_confirmed: bool) -> Result<Option<Run>> {
        let scan = self.scan.as_mut().expect("a ledger has been located");
        let taken = scan.take(entry);
        let Some(mut batch) = taken.map_err(|error| self.unreadable(error))? else {
            return Ok(None);
        };
        if !is_confirmed {
            self.provisional_from = self.provisional_from.min(batch.start);
        }
        let next = self.next.unwrap_or(batch.start);
        self.next = Some(next.max(batch.end));
        batch.end = batch.end.min(self.end.unwrap_or(u64::MAX));
        while batch.start < next && batch.next().is_some() {}
        Ok(Some(Run { batch, log: self.identity, provisional_from: self.provisional_from }))
    }

    fn leave(&mut self) -> Result<()> {
        let scan = self.scan.as_mut().expect("a ledger has been located");
        // The ledger may end with the first parts of a batch. An incomplete batch is not part of
        // the log.
        scan.assembler = Assembler::default();
        match scan.end {
            None => self.exhausted = Some((scan.number, Some(scan.ledger.0))),
            Some(end) if end == scan.reached => {}
            Some(end) if scan.is_in_gap => self.next = Some(end),
            Some(end) => {
                let error = misplaced(scan.ledger, scan.reached, end);
                return Err(self.unreadable(error));
            }
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        let mut changes = match self.changes.take() {
            Some(changes) => changes,
            None => self.index.watch().await?,
        };
        loop {
            self.index.reload().await?;
            self.index.check_alive()?;
            if !self.is_exhausted() {
                self.changes = Some(changes);
                return Ok(());
            }
            // The watcher ends only when the client closes. The next request reports that.
            if changes.next().await.is_none() {
                return Ok(());
            }
        }
    }

    /// If a truncation has removed the ledger, this is not an error yet. `locate` finds out whether
    /// the reader still needed any of its records.
    async fn handle_failure(&mut self, error: Error) -> Result<()> {
        self.index.reload().await?;
        self.index.check_alive()?;
        let is_dropped = self.scan.as_ref().is_some_and(|scan| scan.number < self.index.head.first);
        // A reader that has given provisional records cannot continue, because a recovery may have
        // replaced those records.
        if is_dropped && self.provisional_from == u64::MAX {
            return Ok(());
        }
        let error = self.unreadable(error);
        if self.skips_lost && error.is_lost() { self.skip(error).await } else { Err(error) }
    }

    fn end(&self, may_hold_more: bool) -> Result<()> {
        let reached = self.scan.as_ref().map_or(0, |scan| scan.reached);
        let end = Position(reached.max(self.index.head.end().position));
        let path = self.index.log.path().to_string();
        match self.end {
            _ if may_hold_more && self.reach == Reach::Acknowledged => {
                Err(Error::Log(LogError::Unconfirmed { path, end }))
            }
            Some(wanted) => {
                Err(Error::Log(LogError::PastEnd { path, end, wanted: Position(wanted) }))
            }
            None => Ok(()),
        }
    }
}
