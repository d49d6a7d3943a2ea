//! Lost records: locating them, reading around them, and continuing the log after them.

use std::collections::BTreeMap;
use std::ops::{Bound, Range, RangeBounds, RangeInclusive};

use futures::future::join_all;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::changes::Known;
use super::engine::open_ledger;
use super::format::{Header, Mark};
use super::index::{Found, Index};
use super::search::{confirmed_end, header};
use super::{Log, Position, Record, Records};
use crate::error::log::LogError;
use crate::ledger::cluster::Cluster;
use crate::{Entry, EntryId, Error, LedgerId, LedgerMetadata, LedgerReader, LedgerState, Result};

/// How many positions are skipped for a ledger whose end is lost. Each record takes at least a
/// byte, so a ledger of under 4 GiB cannot have used more.
const LOST_LEDGER_POSITIONS: u64 = 1 << 32;

/// What [`Log::salvage`] finds.
#[derive(Clone, Debug)]
pub enum Salvaged {
    /// A record that has survived.
    Record(Record),
    /// Positions whose records are lost for good.
    Gap(Range<Position>),
}

/// The positions of one of a log's ledgers. The open ledger has no end yet.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: Position,
    pub(crate) end: Option<Position>,
}

impl Log {
    /// Like [`read`](Self::read), but it goes on after records that are [lost](Error::is_lost), and
    /// says where they were. Records that are only out of reach are never skipped.
    ///
    /// # Errors
    ///
    /// Those of `read`. If the end of the log is lost, the size of the last gap is unknown, so the
    /// stream ends with [`LogError::Unreadable`].
    pub fn salvage(
        &self,
        range: impl RangeBounds<Position>,
    ) -> impl Stream<Item = Result<Salvaged>> + Send + Unpin + 'static {
        let (log, (first, end)) = (self.clone(), super::reader::limits(&range));
        let start = async move {
            let index = Index::open(&log).await?;
            let first = Position(first.unwrap_or(index.head.start.position));
            let closed_end = Position(index.head.end().position);
            let end = end.map(Position);
            let range = (Bound::Included(first), end.map_or(Bound::Unbounded, Bound::Excluded));
            Ok::<_, Error>(with_gaps(Records::skipping_lost(index, range), first, end, closed_end))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Like [`recover`](Self::recover), but if the end of the log is [lost](Error::is_lost), it
    /// gives those records up so that a new writer can be opened. It never gives up records whose
    /// bookies are only out of reach.
    ///
    /// It is then unknown how many positions the last writer used. So the log continues 2³²
    /// positions after the start of the damaged ledger, and no position is ever reused. The
    /// surviving records of that ledger can still be read. Producers' sequence numbers go back to
    /// what they were at the start of that ledger.
    pub async fn recover_accepting_loss(&self) -> Result<Position> {
        let mut index = Index::open(self).await?;
        let (claim, _) = index.claim(None).await?;
        loop {
            match index.finish(&claim, &Known::Nothing).await {
                Err(error) if error.is_lost() => index.give_up_open_ledger().await?,
                finished => return finished.map(|()| Position(index.head.end().position)),
            }
        }
    }

    /// Fails with [`Error::NoSuchLog`] unless there is a log.
    pub(crate) async fn require_existence(&self) -> Result<()> {
        Index::open(self).await.map(drop)
    }

    /// The log's ledgers, each with its positions. This asks no bookie. The result is empty if the
    /// log does not exist or is being deleted.
    pub(crate) async fn spans(&self) -> Result<BTreeMap<LedgerId, Span>> {
        let Found::Log(mut index) = Index::load(self).await? else { return Ok(BTreeMap::new()) };
        let (mut spans, mut next) = (BTreeMap::new(), 0);
        while !index.head.deleting {
            next = index.head.first.max(next);
            if next >= index.head.closed() {
                let open = Span { start: Position(index.head.end().position), end: None };
                spans.extend(index.head.open_ledger().map(|ledger| (ledger, open)));
                return Ok(spans);
            }
            for closed in index.closed(next).await?.unwrap_or_default() {
                let (start, end) = (Position(closed.start.position), Position(closed.end.position));
                spans.insert(closed.ledger, Span { start, end: Some(end) });
                next += 1;
            }
        }
        Ok(BTreeMap::new())
    }

    /// Adds the log and the position to an error that came from reading one of its ledgers.
    pub(super) fn unreadable(&self, position: u64, error: Error) -> Error {
        use Error::{BadMetadata, NoSuchEntry, NoSuchLedger, TooFewAnswers, Unreadable};
        match error {
            NoSuchLedger { .. }
            | NoSuchEntry { .. }
            | Unreadable { .. }
            | TooFewAnswers { .. }
            | BadMetadata { .. } => Error::Log(LogError::Unreadable {
                path: self.path().to_string(),
                position: Position(position),
                cause: Box::new(error),
            }),
            other => other,
        }
    }
}

impl Span {
    /// Narrows this span to the records that are stored, wholly or partly, in `entries` of its
    /// ledger.
    ///
    /// The start comes from the header of the first entry, or else from the entry before it. The
    /// end comes from the last entry, or else from the entry after it. Where neither entry
    /// `is_readable`, the span keeps its own bound.
    pub(crate) async fn narrow(
        self,
        reader: &LedgerReader,
        entries: &RangeInclusive<EntryId>,
        is_readable: impl Fn(EntryId) -> bool,
    ) -> Self {
        let (first, last) = (entries.start().0, entries.end().0);
        let wanted = [Some(first), first.checked_sub(1), Some(last), Some(last + 1)];
        let [first, before, last, after] =
            wanted.map(|entry| entry.map(EntryId).filter(|entry| is_readable(*entry)));
        let start = match first {
            Some(_) => read_header(reader, first).await.map(|at| at.start),
            None => read_header(reader, before).await.map(|at| at.reached()),
        };
        let end = match last {
            Some(_) => read_header(reader, last).await.map(|at| at.end),
            // A batch whose first parts are lost is lost as a whole.
            None => read_header(reader, after)
                .await
                .map(|at| if at.part > 0 { at.end } else { at.start }),
        };
        Self { start: start.map_or(self.start, Position), end: end.map(Position).or(self.end) }
    }
}

async fn read_header(reader: &LedgerReader, entry: Option<EntryId>) -> Option<Header> {
    header(reader.id(), &reader.read_entry(entry?).await.ok()?).ok()
}

impl Index {
    /// Tries to record an end for an open ledger whose recovery has met lost entries.
    async fn give_up_open_ledger(&mut self) -> Result<()> {
        let (mut head, cluster) = (self.head.clone(), &self.log.client.cluster);
        let Some(ledger) = head.open.take() else { return Ok(()) };
        let start = head.end();
        let unknown =
            |length| start.advanced(start.position + LOST_LEDGER_POSITIONS, length, start.time);
        let end = async {
            close_with_loss(cluster, LedgerId(ledger)).await?;
            let reader = open_ledger(cluster, LedgerId(ledger)).await?;
            match confirmed_end(&reader, start).await {
                Err(error) if error.is_lost() => {
                    Ok(unknown(reader.metadata().length().unwrap_or(0)))
                }
                end => end.map(|(end, _)| end),
            }
        };
        let end: Mark = match end.await {
            Err(Error::NoSuchLedger { .. }) => unknown(0),
            end => end?,
        };
        tracing::warn!(path = %self.log.path(), ledger, "gave up the lost end of the log");
        head.recent.ledgers.push((ledger, end));
        self.propose(head).await
    }
}

/// Closes a ledger whose recovery failed on lost entries, after fencing the bookies that are left.
///
/// The ledger's last entry is set to one past the highest surviving entry. That entry does not
/// exist, so readers report a loss there instead of taking the surviving entries for the whole
/// ledger.
async fn close_with_loss(cluster: &Cluster, ledger: LedgerId) -> Result<()> {
    cluster.registry.refresh().await?;
    loop {
        let found = cluster.store.load(ledger).await?;
        let metadata = &found.metadata;
        if metadata.is_closed() {
            return Ok(());
        }
        let members = &metadata.last_fragment().ensemble;
        let left: Vec<_> =
            members.iter().filter(|bookie| !cluster.registry.is_gone(bookie)).collect();
        let seal = metadata.seal();
        let reads = left.iter().map(|bookie| cluster.read_copy(bookie, ledger, &seal, -1));
        let (mut highest, mut length) = (metadata.confirmed(), 0);
        for (bookie, read) in left.iter().zip(join_all(reads).await) {
            match read.as_ref().map(|entry: &Entry| (entry.number(), entry.ledger_length())) {
                Ok(last) => (highest, length) = last.max((highest, length)),
                Err(error) if error.is_loss() => {}
                Err(error) => {
                    let (bookie, source) = ((*bookie).clone(), error.clone());
                    return Err(Error::Bookie { ledger, bookie, source });
                }
            }
        }
        // Entry -1 is the entry that a bookie stored last, which need not have the highest id. So
        // look further.
        let stripe = metadata.quorum.ensemble_size() as i64;
        while let Some(entry) =
            cluster.first_survivor(metadata, (highest + 1, highest + stripe)).await?
        {
            (highest, length) = (entry.number(), entry.ledger_length());
        }
        let state = LedgerState::Closed { last_entry: Some(EntryId::at(highest + 1)), length };
        let closed = LedgerMetadata { state, ..LedgerMetadata::clone(metadata) };
        cluster.store.store(&closed, found.version).await?;
    }
}

/// Adds a [`Salvaged::Gap`] wherever the positions of `records` jump, starting at `next`. A last
/// gap covers lost records just before `end`, or before `closed_end` if the range has no end.
fn with_gaps(
    records: Records,
    mut next: Position,
    end: Option<Position>,
    closed_end: Position,
) -> BoxStream<'static, Result<Salvaged>> {
    let mut has_failed = false;
    let mark = move |item: Option<Result<Record>>| {
        let reached = match &item {
            Some(Ok(record)) => record.position(),
            Some(Err(Error::Log(LogError::Unreadable { position, .. }))) => *position,
            Some(Err(
                Error::Log(LogError::Unconfirmed { end, .. })
                | Error::Log(LogError::PastEnd { end, .. }),
            )) => *end,
            Some(Err(_)) => next,
            None if has_failed => next,
            // A range with an end has been read to that end, or there would have been an error.
            None => end.unwrap_or(closed_end),
        };
        has_failed |= matches!(item, Some(Err(_)));
        let gap = (next < reached).then_some(Ok(Salvaged::Gap(next..reached)));
        next = reached.next();
        stream::iter(gap.into_iter().chain(item.map(|item| item.map(Salvaged::Record))))
    };
    records.map(Some).chain(stream::iter([None])).flat_map(mark).boxed()
}
