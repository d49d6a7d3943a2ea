//! One reader's position in a stream, which tells the engine which segment to read next.
//!
//! A reader may start below a truncation mark without having missed a record, because DLSNs have
//! gaps and some belong to control records. So the reader starts there anyway, and fails only if it
//! meets a user's record below the mark.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use curator_framework::Watcher;
use futures::StreamExt;

use super::format::{END_TXID, Kind, Segment, Stored, Truncation};
use super::segments::Segments;
use super::{DlogError, Dlsn};
use crate::log::engine::{self, Reach, Source};
use crate::{Entry, EntryId, Error, LedgerId, LedgerReader, Result};

/// Where a reader begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the oldest record that is not truncated.
    Oldest,
    /// At the first record at or after this position.
    At(Dlsn),
    /// At the first record with this transaction id or a higher one.
    Txid(u64),
}

impl From<Dlsn> for Start {
    fn from(dlsn: Dlsn) -> Self {
        Self::At(dlsn)
    }
}

/// The user records of one entry. If the first is a record set, its members before `from` are not
/// wanted.
pub(super) struct Run {
    pub(super) segment: Arc<str>,
    pub(super) from: Dlsn,
    pub(super) records: Vec<Stored>,
}

pub(super) struct StreamSource {
    list: Segments,
    reach: Reach,
    /// The next position to read. `None` means the oldest record, which a truncation can still
    /// change until a first entry is read.
    next: Option<Dlsn>,
    /// Records are passed over until one has this transaction id, or a higher one.
    sought: Option<i64>,
    /// Whether the first record found must have exactly the sought id.
    ///
    /// When Java rolls, it gives the new segment the old segment's last id as its first id. So if
    /// the sought id is the first id of the oldest segment left, its record may have been purged
    /// with the previous segment. Finding a higher id first shows that it was.
    must_match: bool,
    /// The segment that is being read, or was last.
    scan: Option<Scan>,
    /// A ledger that was closed with no entries. The next writer drops its segment and reuses the
    /// segment's number, so the reader must not move past that number.
    empty: Option<LedgerId>,
    /// The watch on the list. It is set when a tail first has to wait for a new segment.
    changes: Option<Watcher>,
    met_end: Arc<AtomicBool>,
}

struct Scan {
    segment: Segment,
    name: Arc<str>,
    /// Set once the ledger is open.
    ledger: Option<LedgerReader>,
    /// The position that the next record must have, if that is known.
    position: Option<u32>,
}

impl StreamSource {
    pub(super) fn new(
        list: Segments,
        start: Start,
        reach: Reach,
        met_end: Arc<AtomicBool>,
    ) -> Result<Self> {
        let (next, sought, scan, empty, changes) = (None, None, None, None, None);
        let mut source =
            Self { list, reach, next, sought, must_match: false, scan, empty, changes, met_end };
        let list = &source.list;
        let origin = list.stream.namespace.first_segment.min(list.first_number());
        match start {
            Start::Oldest => {}
            Start::At(dlsn) if dlsn > Dlsn::new(list.next_number(), 0, 0) => {
                return Err(source.past_end(dlsn));
            }
            Start::At(dlsn) => source.next = Some(dlsn.max(Dlsn::new(origin, 0, 0))),
            Start::Txid(txid) => {
                let txid = txid.min(END_TXID).cast_signed();
                let after_purge = list.all.first().filter(|oldest| oldest.number > origin);
                if after_purge.is_some_and(|oldest| txid < oldest.first_txid) {
                    return Err(source.truncated());
                }
                source.must_match = after_purge.is_some_and(|oldest| txid == oldest.first_txid);
                source.next = Some(Dlsn::new(list.first_number(), 0, 0));
                source.sought = Some(txid);
            }
        }
        Ok(source)
    }

    fn wanted(&self) -> Dlsn {
        self.next.unwrap_or_else(|| self.list.first())
    }

    fn truncated(&self) -> Error {
        let stream = self.list.stream.path().to_string();
        DlogError::Truncated { stream, first: self.list.first() }.into()
    }

    fn past_end(&self, dlsn: Dlsn) -> Error {
        DlogError::PastEnd { stream: self.list.stream.path().to_string(), dlsn }.into()
    }

    fn scan(&self) -> &Scan {
        self.scan.as_ref().expect("a segment has been located")
    }

    /// The first listed segment that can hold a wanted record.
    fn upcoming(&self) -> Result<Option<&Segment>> {
        let wanted = self.wanted();
        if wanted.segment < self.list.first_number() {
            return Err(self.truncated());
        }
        let is_passed = |segment: &Segment| match segment.end {
            // The ledger of a truncated segment may be deleted already, so decide from the
            // segment's znode alone.
            Some(end) if segment.truncation == Truncation::All && end.last < Some(wanted) => true,
            Some(end) => self.sought.is_some_and(|sought| end.txid < sought),
            None => self.empty == Some(segment.ledger),
        };
        Ok(self.list.starting_at(wanted.segment).iter().find(|segment| !is_passed(segment)))
    }

    async fn enter(&self, segment: &Segment) -> Result<(LedgerReader, EntryId)> {
        let stream = &self.list.stream;
        let mut ledger =
            engine::open_ledger(&stream.namespace.client.cluster, segment.ledger).await?;
        if segment.end.is_some() && !ledger.metadata().is_closed() {
            // The segment is completed but its ledger is open. No writer will close that ledger any
            // more, so the reader does.
            ledger = stream.recover(segment).await?;
        }
        let wanted = self.wanted().max(segment.start());
        if let Some(last) = ledger.metadata().end() {
            if let Some(listed) = segment.end.and_then(|end| end.last)
                && listed.entry.cast_signed() > last
            {
                let (id, count) = (segment.ledger, last + 1);
                let reason =
                    format!("it ends at {listed}, but its ledger {id} has {count} entries");
                return Err(stream.damaged(&segment.name, reason));
            }
            if wanted.entry > (last + 1).cast_unsigned() {
                return Err(self.past_end(wanted));
            }
        }
        let first = match self.sought {
            Some(txid) if txid > segment.first_txid => {
                stream.entry_for(segment, &ledger, txid).await?
            }
            _ => EntryId(0),
        };
        Ok((ledger, first.max(EntryId(wanted.entry))))
    }

    /// Reloads the list until `is_news` holds.
    async fn until(&mut self, is_news: impl Fn(&Self) -> bool) -> Result<()> {
        let mut changes = match self.changes.take() {
            Some(changes) => changes,
            None => self.list.watch().await?,
        };
        loop {
            self.list.reload().await?;
            if is_news(self) {
                self.changes = Some(changes);
                return Ok(());
            }
            // The watcher ends only when the client closes. The next request reports that.
            if changes.next().await.is_none() {
                return Ok(());
            }
        }
    }

    /// The segment that is being read, as the latest list shows it.
    fn listed(&self) -> Option<&Segment> {
        let Segment { number, ledger, .. } = self.scan().segment;
        self.list.get(number).filter(|segment| segment.ledger == ledger)
    }
}

impl Source for StreamSource {
    type Output = Run;

    fn is_done(&self) -> bool {
        self.met_end.load(Ordering::Relaxed)
    }

    async fn locate(&mut self) -> Result<Option<(LedgerReader, EntryId)>> {
        while let Some(segment) = self.upcoming()?.cloned() {
            if segment.number > self.wanted().segment {
                self.next = Some(segment.start());
            }
            let entered = self.enter(&segment).await;
            let ledger = entered.as_ref().ok().map(|(ledger, _)| ledger.clone());
            let position = matches!(entered, Ok((_, EntryId(0)))).then_some(1);
            self.scan =
                Some(Scan { name: segment.name.as_str().into(), segment, ledger, position });
            match entered {
                Ok(entered) => return Ok(Some(entered)),
                Err(error) => self.handle_failure(error).await?,
            }
        }
        // Move past the completed segments, so that purging them later does not fail this reader.
        if let Some(last) = self.list.all.iter().rfind(|segment| segment.end.is_some()) {
            self.next = self.next.map(|next| next.max(Dlsn::new(last.number + 1, 0, 0)));
        }
        self.met_end.store(self.list.has_ended(), Ordering::Relaxed);
        Ok(None)
    }

    async fn last_wanted(&mut self, ledger: &LedgerReader, stored: i64) -> Result<i64> {
        match self.reach {
            Reach::Confirmed => Ok(stored),
            _ => self.list.stream.without_control(&self.scan().segment, ledger, stored).await,
        }
    }

    fn decode(&mut self, entry: Entry, _: bool) -> Result<Option<Run>> {
        let (from, stream) = (self.wanted(), &self.list.stream);
        let scan = self.scan.as_mut().expect("a segment has been located");
        let after = Dlsn::new(scan.segment.number, entry.id().0 + 1, 0);
        let (mut records, mut met_end) = (Vec::new(), false);
        for record in stream.decode(&scan.segment, entry)? {
            if record.kind != Kind::Data {
                // The control record after the end-of-stream record has the same transaction id, so
                // it shows the end too.
                met_end |=
                    record.kind == Kind::EndOfStream || record.txid == END_TXID.cast_signed();
                continue;
            }
            if let Some(expected) = scan.position.filter(|it| ![0, *it].contains(&record.position))
            {
                let reason = format!("it has record {} in place of {expected}", record.position);
                return Err(stream.damaged_entry(&scan.name, record.dlsn, &reason));
            }
            scan.position = (record.position > 0).then(|| record.last_position() + 1);
            if !met_end && record.last() >= from && self.sought.is_none_or(|it| record.txid >= it) {
                if self.sought.take().is_some_and(|it| self.must_match && record.txid != it) {
                    return Err(self.truncated());
                }
                records.push(record);
            }
        }
        if records.first().is_some_and(|first| first.dlsn.max(from) < scan.segment.mark()) {
            return Err(self.truncated());
        }
        self.next = Some(from.max(after));
        self.met_end.store(met_end, Ordering::Relaxed);
        Ok((!records.is_empty()).then(|| Run { segment: scan.name.clone(), from, records }))
    }

    fn leave(&mut self) -> Result<()> {
        let Scan { segment, ledger, .. } = self.scan();
        let is_empty = ledger.as_ref().is_some_and(|ledger| ledger.last_add_confirmed().is_none());
        if is_empty && segment.end.is_none() {
            self.empty = Some(segment.ledger);
        } else {
            self.next = Some(Dlsn::new(segment.number + 1, 0, 0));
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<()> {
        self.until(|source| source.list.has_ended() || !matches!(source.upcoming(), Ok(None))).await
    }

    /// If the segment has been removed, this is not an error yet. `locate` finds out whether the
    /// reader still needed any of its records.
    async fn handle_failure(&mut self, error: Error) -> Result<()> {
        if matches!(error.reason(), Error::Dlog(_)) {
            return Err(error);
        }
        let is_gone =
            |source: &Self| source.listed().is_none_or(|it| it.truncation == Truncation::All);
        self.list.reload().await?;
        if matches!(error, Error::NoSuchLedger { .. }) && !is_gone(self) {
            // Java deletes a segment's ledger a moment before its znode.
            let deadline = self.list.stream.namespace.zk.brief_deadline();
            deadline.run(self.until(is_gone)).await.transpose()?;
        }
        match self.listed() {
            None => Ok(()),
            Some(segment) if segment.truncation != Truncation::All => {
                Err(self.list.stream.in_segment(segment, error))
            }
            Some(segment) if self.upcoming()? == Some(segment) => Err(self.truncated()),
            Some(_) => Ok(()),
        }
    }

    fn end(&self, may_hold_more: bool) -> Result<()> {
        if !may_hold_more || self.reach != Reach::Acknowledged {
            return Ok(());
        }
        let stream = self.list.stream.path().to_string();
        Err(DlogError::Unconfirmed { stream, from: self.wanted() }.into())
    }
}
