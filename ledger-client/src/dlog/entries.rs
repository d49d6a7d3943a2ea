//! Looking into the ledger of one segment.

use std::cmp::Ordering;

use futures::TryStreamExt;

use super::format::{End, Kind, Segment, Stored, decode_entry};
use super::{Dlsn, LogStream};
use crate::log::engine;
use crate::{Entry, EntryId, Error, LedgerReader, Result};

impl LogStream {
    pub(super) fn decode(&self, segment: &Segment, entry: Entry) -> Result<Vec<Stored>> {
        let dlsn = Dlsn::new(segment.number, entry.id().0, 0);
        decode_entry(dlsn, entry.into_payload(), segment.has_envelopes())
            .map_err(|reason| self.damaged_entry(&segment.name, dlsn, &reason))
    }

    pub(super) fn damaged_entry(&self, segment: &str, at: Dlsn, reason: &str) -> Error {
        self.damaged(segment, format!("entry {}: {reason}", at.entry))
    }

    /// A reader of the segment's ledger, which is fenced and closed first if it is open.
    pub(super) async fn recover(&self, segment: &Segment) -> Result<LedgerReader> {
        let cluster = &self.namespace.client.cluster;
        engine::recovered(cluster, cluster.store.load_to_change(segment.ledger).await?).await
    }

    /// The last record among the entries that `ledger` knows to be confirmed, or `None` if they
    /// hold no record.
    pub(super) async fn end_of(
        &self,
        segment: &Segment,
        ledger: &LedgerReader,
    ) -> Result<Option<End>> {
        for id in (0..ledger.last_add_confirmed().map_or(0, |last| last.0 + 1)).rev() {
            if let Some(last) = self.decode(segment, ledger.read_entry(id).await?)?.pop() {
                let (txid, count) = (last.txid, last.last_position());
                return Ok(Some(End { last: Some(last.last()), txid, count }));
            }
        }
        Ok(None)
    }

    /// Finds the entry from which to read for `txid`, by binary search. That is the first entry
    /// with a transaction id of `txid` or more. If no confirmed entry has such an id, it is the
    /// last confirmed entry.
    pub(super) async fn entry_for(
        &self,
        segment: &Segment,
        ledger: &LedgerReader,
        txid: i64,
    ) -> Result<EntryId> {
        engine::last_stored(&self.namespace.client.cluster, ledger).await?;
        // Several entries can have the same id, and the first of them is wanted. So an equal id
        // must not end the search.
        let compare = |entry: &Entry| match self.decode(segment, entry.clone())?.last() {
            Some(last) if last.txid < txid => Ok(Ordering::Less),
            _ => Ok(Ordering::Greater),
        };
        Ok(engine::bisect(ledger, compare).await?.map_or(EntryId(0), |entry| entry.id()))
    }

    /// Lowers `stored` past any unconfirmed entries at the end that hold only control records. An
    /// idle Java writer never confirms its last control record, so a reader must not wait for it.
    pub(super) async fn without_control(
        &self,
        segment: &Segment,
        ledger: &LedgerReader,
        mut stored: i64,
    ) -> Result<i64> {
        while stored > ledger.last_add_confirmed().map_or(-1, EntryId::wire) {
            let id = EntryId::at(stored);
            let records = match ledger.read_unconfirmed(id..=id).try_next().await {
                Ok(Some(entry)) => self.decode(segment, entry)?,
                // An entry that no bookie has was not acknowledged.
                Ok(None) | Err(Error::NoSuchEntry { .. }) => Vec::new(),
                Err(error) => return Err(error),
            };
            if records.iter().any(|record| record.kind != Kind::Control) {
                break;
            }
            stored -= 1;
        }
        Ok(stored)
    }
}
