//! Opening and searching the ledgers of a log.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use curator_framework::Watch;
use futures::FutureExt;
use futures::future::{OptionFuture, join};

use crate::ledger::cluster::Cluster;
use crate::ledger::open::recover;
use crate::metadata::Versioned;
use crate::{Entry, LedgerId, LedgerReader, Result};

/// How many ledgers' metadata is read in one round trip.
const LOOKAHEAD: usize = 128;

/// Opens a ledger for reading. If this same client is writing the ledger, the reader already knows
/// which entries have been acknowledged.
pub(crate) async fn open_ledger(cluster: &Arc<Cluster>, id: LedgerId) -> Result<LedgerReader> {
    // Take the last acknowledged entry before loading the metadata. The metadata is then new enough
    // to name the bookies of every entry up to that one.
    let acknowledged = cluster.acknowledged.last_entry(id);
    Ok(LedgerReader::new(cluster.clone(), cluster.store.load(id).await?, acknowledged))
}

/// A reader of the ledger, which is fenced and closed first unless it is closed already.
pub(crate) async fn recovered(cluster: &Arc<Cluster>, found: Versioned) -> Result<LedgerReader> {
    let closed = if found.metadata.is_closed() { found } else { recover(cluster, found).await? };
    Ok(LedgerReader::new(cluster.clone(), closed, -1))
}

/// Updates the reader's last add confirmed. Returns an upper bound on the entries that had been
/// acknowledged to the ledger's writer when the reader was opened, or -1 if there can be none.
pub(crate) async fn last_stored(cluster: &Cluster, reader: &LedgerReader) -> Result<i64> {
    if reader.metadata().is_closed() || cluster.acknowledged.is_writing(reader.id()) {
        return Ok(reader.last_add_confirmed().map_or(-1, |last| last.wire()));
    }
    reader.read_last_stored().await
}

/// A binary search over the entries that the reader knows to be confirmed.
///
/// `compare` says whether an entry lies before the target, at it, or after it. The result is an
/// entry at the target. Failing that it is the first entry after the target, and failing that the
/// last entry. `None` means that the ledger has no entries. Lost entries cause an error only if the
/// target may be among them.
pub(crate) async fn bisect(
    reader: &LedgerReader,
    compare: impl Fn(&Entry) -> Result<Ordering>,
) -> Result<Option<Entry>> {
    let (mut low, mut high) = (0, reader.last_add_confirmed().map_or(0, |last| last.0 + 1));
    let (mut before, mut after) = (None, None);
    // Why the entry at `high` cannot be read, if it cannot.
    let mut loss = None;
    while low < high {
        let probe = low.midpoint(high);
        let (entry, lost) = match reader.read_entry(probe).await {
            Err(error) if error.is_lost() => {
                let (first, last) = (probe.cast_signed() + 1, high.cast_signed() - 1);
                (reader.first_survivor(first, last).await?, Some(error))
            }
            read => (Some(read?), None),
        };
        match entry.map(|entry| compare(&entry).map(|order| (order, entry))).transpose()? {
            Some((Ordering::Less, entry)) => (low, before) = (entry.id().0 + 1, Some(entry)),
            Some((Ordering::Equal, entry)) => return Ok(Some(entry)),
            Some((Ordering::Greater, entry)) => (high, after, loss) = (probe, Some(entry), lost),
            None => (high, loss) = (probe, lost),
        }
    }
    loss.map_or(Ok(after.or(before)), Err)
}

/// Opens closed ledgers in sequence, and reads the metadata of many of them in one round trip.
#[derive(Default)]
pub(crate) struct Lookahead {
    records: VecDeque<(LedgerId, Result<Versioned>)>,
    /// Fires when the log's list of ledgers changes. A truncation may then have deleted some of the
    /// ledgers in `records`.
    changed: Option<Watch>,
}

impl Lookahead {
    /// Opens the first of `ledgers`, which must not be empty. The rest are the ledgers that the
    /// caller expects to open next, and their metadata is cached until the znode `list` changes.
    pub(crate) async fn open(
        &mut self,
        cluster: &Arc<Cluster>,
        ledgers: &[LedgerId],
        list: &str,
    ) -> Result<LedgerReader> {
        let is_current = self.changed.as_mut().is_some_and(|watch| watch.now_or_never().is_none());
        if !is_current || self.records.front().map(|(id, _)| id) != ledgers.first() {
            let ledgers = &ledgers[..ledgers.len().min(LOOKAHEAD)];
            let watch = (ledgers.len() > 1).then(|| cluster.zk.exists(list).watched().send());
            self.changed = None;
            let (watch, records) =
                join(OptionFuture::from(watch), cluster.store.load_many(ledgers)).await;
            self.records = ledgers.iter().copied().zip(records?).collect();
            self.changed = watch.transpose()?.map(|(_, watch)| watch);
        }
        let (_, record) = self.records.pop_front().expect("a ledger was asked for");
        if record.is_err() || self.records.is_empty() {
            *self = Self::default();
        }
        Ok(LedgerReader::new(cluster.clone(), record?, -1))
    }
}
