//! Finding things in a log's ledgers: a position, a time, the end, and the producers.

use std::cmp::Ordering;

use futures::TryStreamExt;

use super::engine::{bisect, last_stored, open_ledger};
use super::format::{Assembler, FormatError, Header, Mark, Producers};
use super::index::Index;
use crate::{Entry, EntryId, Error, LedgerId, LedgerReader, Result};

impl Index {
    /// The first position whose record has `time` or a later one, or else the confirmed end.
    pub(super) async fn position_at(&mut self, time: u64) -> Result<u64> {
        loop {
            let found = self.find(|mark| mark.time >= time).await?;
            self.check_alive()?;
            let (ledger, start) = match (found, self.head.open_ledger()) {
                (Some(found), _) => (found.ledger, found.start.position),
                (None, Some(open)) => (open, self.head.end().position),
                (None, None) => return Ok(self.head.end().position),
            };
            let search = async {
                let cluster = &self.log.client.cluster;
                let reader = open_ledger(cluster, ledger).await?;
                last_stored(cluster, &reader).await?;
                let order = |at: Header| at.time.cmp(&time).then(Ordering::Greater);
                Ok(match search(&reader, order).await? {
                    Some((_, found)) if found.time >= time => found.start,
                    Some((_, last)) => last.reached(),
                    None => start,
                })
            };
            match search.await {
                Err(error @ Error::NoSuchLedger { .. }) => self.reload_or(error).await?,
                position => return position,
            }
        }
    }
}

/// Finds the batch that holds position `wanted`, and returns its first entry and its first
/// position. If no confirmed batch holds `wanted`, it returns those of the last batch. `None` means
/// that the ledger has no entries.
pub(super) async fn batch_at(reader: &LedgerReader, wanted: u64) -> Result<Option<(EntryId, u64)>> {
    let order = |at: Header| match wanted {
        _ if at.end <= wanted => Ordering::Less,
        _ if at.start <= wanted => Ordering::Equal,
        _ => Ordering::Greater,
    };
    let found = search(reader, order).await?;
    // A damaged part number can point before entry 0. The reader then reports that the parts are
    // out of order.
    Ok(found.map(|(entry, at)| (EntryId(entry.0.saturating_sub(at.part.into())), at.start)))
}

async fn search(
    reader: &LedgerReader,
    order: impl Fn(Header) -> Ordering,
) -> Result<Option<(EntryId, Header)>> {
    let found = bisect(reader, |entry| header(reader.id(), entry).map(&order)).await?;
    found.map(|entry| Ok((entry.id(), header(reader.id(), &entry)?))).transpose()
}

/// Where the confirmed entries of a ledger end, given the ledger's `start`. Also returns the header
/// of the last confirmed entry.
pub(super) async fn confirmed_end(
    reader: &LedgerReader,
    start: Mark,
) -> Result<(Mark, Option<Header>)> {
    let Some(last) = reader.last_add_confirmed() else { return Ok((start, None)) };
    let entry = reader.read_entry(last).await?;
    let last = header(reader.id(), &entry)?;
    if last.start < start.position {
        return Err(misplaced(reader.id(), last.start, start.position));
    }
    Ok((start.advanced(last.reached(), entry.ledger_length(), last.time), Some(last)))
}

/// The producers' sequence numbers at the end of a closed ledger. `last` is the header of its last
/// entry, and `producers` holds the numbers at its start.
pub(super) async fn producers_after(
    reader: &LedgerReader,
    last: Option<Header>,
    mut producers: Producers,
) -> Result<Producers> {
    let Some(first) = last.and_then(|last| last.producers_from) else { return Ok(producers) };
    let (mut entries, mut assembler) = (reader.read(first..), Assembler::default());
    while let Some(entry) = entries.try_next().await? {
        let id = entry.id();
        let batch = assembler.push(entry.into_payload()).map_err(in_entry(reader.id(), id))?;
        batch.inspect(|batch| batch.update(&mut producers));
    }
    Ok(producers)
}

pub(super) fn header(ledger: LedgerId, entry: &Entry) -> Result<Header> {
    Header::take(&mut entry.clone().into_payload()).map_err(in_entry(ledger, entry.id()))
}

pub(super) fn in_entry(ledger: LedgerId, entry: EntryId) -> impl FnOnce(FormatError) -> Error {
    move |error| error.at(format!("entry {entry} of ledger {ledger}"))
}

pub(super) fn misplaced(ledger: LedgerId, found: u64, expected: u64) -> Error {
    FormatError::Malformed(format!("it is at position {found} where its log is at {expected}"))
        .at(format!("ledger {ledger}"))
}
