//! A summary of a stream.

use super::format::{END_TXID, End, Segment, Truncation};
use super::segments::Segments;
use super::{Dlsn, LogStream};
use crate::log::engine;
use crate::{Error, Result};

/// Where a stream starts and ends, as far as its records are confirmed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The first position that is not truncated.
    pub first: Dlsn,
    /// A position after the last record, and before any later record. A tail from here gives only
    /// new records.
    pub end: Dlsn,
    /// The transaction id of the last record, unless there is none or the stream has ended.
    pub last_txid: Option<u64>,
    /// How many records are in the segments that are not wholly truncated.
    pub records: u64,
    /// How many segments there are, truncated ones included.
    pub segments: usize,
    /// The number of the newest segment, if that is in progress.
    pub open_segment: Option<u64>,
    /// Whether a writer has ended the stream for good.
    pub has_ended: bool,
    /// The id of the client that holds the writers' lock.
    pub writer: Option<String>,
}

impl LogStream {
    /// Where the stream starts and ends. It reads each segment's znode, and disturbs no writer.
    pub async fn info(&self) -> Result<StreamInfo> {
        let list = Segments::load(self).await?;
        let (mut end, mut txid, mut records) = (list.first(), None, 0);
        for segment in &list.all {
            let found = match segment.end {
                None => self.confirmed_end(segment).await?,
                listed => listed,
            };
            let Some(found) = found else { continue };
            end = found.last.map_or(end, |last| end.max(last.next()));
            txid = u64::try_from(found.txid).ok();
            if segment.truncation != Truncation::All {
                records += u64::from(found.count);
            }
        }
        Ok(StreamInfo {
            first: list.first(),
            end,
            last_txid: txid.filter(|txid| *txid != END_TXID),
            records,
            segments: list.all.len(),
            open_segment: list.all.last().filter(|it| it.end.is_none()).map(|it| it.number),
            has_ended: txid == Some(END_TXID),
            writer: self.lock_holder().await?,
        })
    }

    async fn confirmed_end(&self, open: &Segment) -> Result<Option<End>> {
        let cluster = &self.namespace.client.cluster;
        let read = async {
            let ledger = engine::open_ledger(cluster, open.ledger).await?;
            engine::last_stored(cluster, &ledger).await?;
            self.end_of(open, &ledger).await
        };
        match read.await {
            // A new writer has dropped the segment, which was empty.
            Err(Error::NoSuchLedger { .. })
                if !Segments::load(self).await?.all.iter().any(|it| it.ledger == open.ledger) =>
            {
                Ok(None)
            }
            end => end.map_err(|error| self.in_segment(open, error)),
        }
    }
}
