//! What a log holds.

use std::ops::Range;
use std::time::SystemTime;

use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::engine::{last_stored, open_ledger};
use super::format::{Closed, Mark, to_time};
use super::index::Index;
use super::search::confirmed_end;
use super::{Log, Position};
use crate::{EntryId, Error, LedgerId, Result};

/// The extent of a log, as far as readers can see it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogInfo {
    /// The position of the oldest record, or `end` if there is none.
    pub first: Position,
    /// The position after the last confirmed record.
    pub end: Position,
    /// Whether the bookies have entries past `end`. Either their writer is about to confirm them,
    /// or it has died. Their appends may have succeeded.
    pub has_unconfirmed: bool,
    /// Whether the open ledger's end is [lost](Error::is_lost). If so, `end` is the start of that
    /// ledger, and no writer can be opened before [`Log::recover_accepting_loss`] is called.
    pub is_end_lost: bool,
    /// The length of the ledgers: the records, and a few bytes for each record and entry.
    pub bytes: u64,
    /// How many ledgers there are, the open one included.
    pub ledgers: u64,
    /// The ledger that is still open, because its writer is active or has died without closing it.
    pub open_ledger: Option<LedgerId>,
    /// When the newest record was written, even if it has been truncated since.
    pub last_write: Option<SystemTime>,
}

impl LogInfo {
    /// How many records there are.
    pub fn records(&self) -> u64 {
        self.end.0.saturating_sub(self.first.0)
    }
}

/// One ledger of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogLedger {
    /// The ledger's id.
    pub id: LedgerId,
    /// The positions of its confirmed records.
    pub positions: Range<Position>,
    /// Its length.
    pub bytes: u64,
    /// When its last record was written, if it has one.
    pub last_write: Option<SystemTime>,
    /// Whether it is the log's [open ledger](LogInfo::open_ledger).
    pub is_open: bool,
    /// Whether it is open and [its end is lost](LogInfo::is_end_lost), so that `positions` is empty.
    pub is_end_lost: bool,
}

impl LogLedger {
    fn new(id: LedgerId, start: Mark, end: Mark, is_open: bool) -> Self {
        Self {
            id,
            positions: Position(start.position)..Position(end.position),
            bytes: end.bytes - start.bytes,
            last_write: (start.position < end.position).then(|| to_time(end.time)),
            is_open,
            is_end_lost: false,
        }
    }
}

pub(super) async fn info(index: &mut Index) -> Result<LogInfo> {
    let End { mark: end, has_unconfirmed, is_lost } = loop {
        if let Some(end) = end_of_log(index).await? {
            break end;
        }
    };
    let head = &index.head;
    Ok(LogInfo {
        first: Position(head.start.position),
        end: Position(end.position),
        has_unconfirmed,
        is_end_lost: is_lost,
        bytes: end.bytes - head.start.bytes,
        ledgers: head.closed() - head.first + u64::from(head.open.is_some()),
        open_ledger: head.open_ledger(),
        last_write: (end.bytes > 0).then(|| to_time(end.time)),
    })
}

pub(super) fn ledgers(log: Log) -> impl Stream<Item = Result<LogLedger>> + Send + Unpin {
    let start = async move {
        let pages =
            stream::try_unfold((Index::open(&log).await?, 0), |(mut index, next)| async move {
                let found = next_ledgers(&mut index, next).await?;
                Ok::<_, Error>(
                    found.map(|(ledgers, next)| (stream::iter(ledgers).map(Ok), (index, next))),
                )
            });
        Ok::<_, Error>(pages.try_flatten())
    };
    stream::once(start).try_flatten().boxed()
}

/// The next few ledgers, starting with the log's ledger number `next`, and the number to continue
/// from.
async fn next_ledgers(index: &mut Index, next: u64) -> Result<Option<(Vec<LogLedger>, u64)>> {
    loop {
        index.check_alive()?;
        let next = next.max(index.head.first);
        if next < index.head.closed() {
            let Some(closed) = index.closed(next).await? else { continue };
            let describe = |it: &Closed| LogLedger::new(it.ledger, it.start, it.end, false);
            let after = next + closed.len() as u64;
            return Ok(Some((closed.iter().map(describe).collect(), after)));
        }
        let open = index.head.open_ledger().filter(|_| next == index.head.closed());
        let Some(open) = open else { return Ok(None) };
        if let Some(end) = end_of_log(index).await? {
            let ledger = LogLedger::new(open, index.head.end(), end.mark, true);
            return Ok(Some((vec![LogLedger { is_end_lost: end.is_lost, ..ledger }], next + 1)));
        }
    }
}

/// The confirmed end of a log.
struct End {
    mark: Mark,
    has_unconfirmed: bool,
    is_lost: bool,
}

/// Finds the end of the log. `None` means that the list was out of date and has been reloaded, so
/// the caller should try again.
async fn end_of_log(index: &mut Index) -> Result<Option<End>> {
    index.check_alive()?;
    let start = End { mark: index.head.end(), has_unconfirmed: false, is_lost: false };
    let Some(open) = index.head.open_ledger() else { return Ok(Some(start)) };
    let end = async {
        let cluster = &index.log.client.cluster;
        let reader = open_ledger(cluster, open).await?;
        let stored = last_stored(cluster, &reader).await?;
        let has_unconfirmed = stored > reader.last_add_confirmed().map_or(-1, EntryId::wire);
        Ok(End { mark: confirmed_end(&reader, start.mark).await?.0, has_unconfirmed, ..start })
    };
    let end = match end.await.map_err(|error| index.log.unreadable(start.mark.position, error)) {
        Err(error) if error.is_lost() => index.reload_or(error).await.map(|()| None),
        end => end.map(Some),
    };
    match end {
        Err(error) if error.is_lost() => Ok(Some(End { is_lost: true, ..start })),
        end => end,
    }
}
