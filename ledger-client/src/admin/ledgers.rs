//! Going through all ledgers, and looking into one without its password.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use curator_framework::ErrorKind;
use futures::future::{ok, ready};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::progress::Meter;
use super::{Admin, AdminError, Report, Safety};
use crate::bookie::Request;
use crate::entry::Seal;
use crate::metadata::{ZooKeeperStore, get_fresh};
use crate::{BookieError, BookieId, Entry, EntryRange, Error, LedgerId, LedgerMetadata};
use crate::{OpenLedger, Result};

/// So many records are read with one request.
const BATCH: usize = 256;
/// So many ledgers are changed at a time.
pub(super) const LEDGERS_AT_ONCE: usize = 4;
const READS_IN_FLIGHT: usize = 8;

/// A ledger and its record, which is `None` if it has been deleted since it was listed.
type Scanned = (LedgerId, Result<Option<LedgerMetadata>>);

/// What became of one ledger that named a bookie.
pub(super) enum Outcome {
    Changed,
    Skipped,
    /// Somebody else was quicker.
    Unchanged,
}

impl LedgerMetadata {
    /// Whether `bookie` is in any of the ledger's ensembles.
    pub fn names(&self, bookie: &BookieId) -> bool {
        self.fragments.iter().any(|fragment| fragment.ensemble.contains(bookie))
    }

    /// The entries of a fragment, perhaps none, unless it can still grow.
    pub(super) fn settled_entries(&self, fragment: usize) -> Option<RangeInclusive<i64>> {
        let first = self.fragments[fragment].first_entry;
        let last = self.fragment_end(first).into_iter().chain(self.end()).min()?;
        Some(first.wire()..=last)
    }

    /// The fragment and the position of each place that `bookie` has.
    pub(super) fn places_of(&self, bookie: &BookieId) -> Vec<(usize, usize)> {
        let position = |ensemble: &[BookieId]| ensemble.iter().position(|member| member == bookie);
        let fragments = self.fragments.iter().enumerate();
        fragments
            .filter_map(|(index, fragment)| Some((index, position(&fragment.ensemble)?)))
            .collect()
    }

    /// The first and the last entry that a place holds. Where the fragment can still grow, only
    /// the first that it would hold.
    pub(super) fn outer_entries(&self, (fragment, position): (usize, usize)) -> Vec<i64> {
        let is_held = |entry: &i64| self.quorum.replica(*entry, position).is_some();
        let Some(entries) = self.settled_entries(fragment) else {
            return Vec::from_iter((self.fragments[fragment].first_entry.wire()..).find(is_held));
        };
        entries.clone().find(is_held).into_iter().chain(entries.rev().find(is_held)).collect()
    }
}

impl Admin {
    /// The metadata of all ledgers, by rising id. A record that cannot be read is an error item,
    /// after which the stream goes on.
    #[doc(alias = "listledgers")]
    pub fn ledgers(&self) -> impl Stream<Item = Result<LedgerMetadata>> + Send + Unpin + use<> {
        let admin = self.clone();
        let start = async move {
            let meter = admin.begin("reading ledger metadata").await?;
            let scanned = admin.scan().inspect_ok(move |_| meter.advance(1, 0));
            Ok::<_, Error>(scanned.try_filter_map(|(_, metadata)| ready(metadata)))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Those of [`ledgers`](Self::ledgers) that name any of `bookies`.
    pub fn ledgers_on(
        &self,
        bookies: &[BookieId],
    ) -> impl Stream<Item = Result<LedgerMetadata>> + Send + Unpin + use<> {
        let bookies = bookies.to_vec();
        self.ledgers().try_filter(move |ledger| ready(bookies.iter().any(|id| ledger.names(id))))
    }

    /// Opens a ledger with the password on record.
    #[doc(alias = "readledger")]
    pub async fn open_ledger(&self, id: impl Into<LedgerId>) -> Result<OpenLedger> {
        let metadata = self.client().ledger_metadata(id.into()).await?;
        let password = metadata.password.clone().unwrap_or_default();
        Ok(self.client().open_ledger(metadata.id).password(password))
    }

    /// The entries in `range` that one bookie has, confirmed or not, with their digests verified.
    pub fn read_from(
        &self,
        bookie: &BookieId,
        ledger: LedgerId,
        range: impl Into<EntryRange>,
    ) -> impl Stream<Item = Result<Entry>> + Send + Unpin + 'static {
        let (admin, bookie, range) = (self.clone(), bookie.clone(), range.into());
        let culprit = bookie.clone();
        let present = move |read| match read {
            Ok(entry) => Ok(Some(entry)),
            Err(BookieError::Absent) => Ok(None),
            Err(source) => Err(Error::Bookie { ledger, bookie: culprit.clone(), source }),
        };
        let start = async move {
            let seal = admin.cluster.store.load(ledger).await?.metadata.seal();
            let newest = present(admin.read_copy(&bookie, ledger, &seal, -1).await)?;
            let last =
                newest.map_or(-1, |entry| entry.number()).min(range.last.unwrap_or(i64::MAX));
            let read = move |entry| admin.read_copy(&bookie, ledger, &seal, entry);
            let reads = stream::iter(range.first..=last).map(read).buffered(READS_IN_FLIGHT);
            Ok::<_, Error>(reads.map(present).try_filter_map(ok))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// A ledger's record as it is stored, **with its password**. Java's shell restores it too.
    #[doc(alias = "dumptofile")]
    pub async fn export_metadata(&self, ledger: LedgerId) -> Result<Bytes> {
        let node = get_fresh(&self.cluster.zk, &self.ledger_path(ledger)?).await?;
        Ok(node.ok_or(Error::NoSuchLedger { ledger })?.data)
    }

    /// Stores an exported record under the id that it was exported from.
    ///
    /// # Errors
    ///
    /// If checked, [`Error::LedgerExists`]: an old record can reopen a closed ledger, or point to
    /// copies that are gone.
    #[doc(alias = "restorefromfile")]
    pub async fn restore_metadata(
        &self,
        ledger: LedgerId,
        record: &[u8],
        safety: Safety,
    ) -> Result<()> {
        let metadata = LedgerMetadata::decode(ledger, record).map_err(|reason| {
            Error::InvalidArgument(format!("the record cannot be restored: {reason}"))
        })?;
        match self.cluster.store.create(metadata).await {
            Err(Error::LedgerExists { .. }) if safety == Safety::Forced => {
                let set = self.cluster.zk.set(self.ledger_path(ledger)?, record);
                Ok(set.uncompressed().await.map(drop)?)
            }
            created => created.map(drop),
        }
    }

    /// Reads one entry from one bookie. Entry -1 is the last that it has.
    pub(super) fn read_copy(
        &self,
        bookie: &BookieId,
        ledger: LedgerId,
        seal: &Seal,
        entry: i64,
    ) -> impl Future<Output = Result<Entry, BookieError>> + Send + use<> {
        let (answer, seal) = (self.ask(bookie, ledger, Request::Read { entry }), seal.clone());
        async move {
            let stored = answer.await?.into_entry()?;
            if entry == -1 { seal.verify_any(stored) } else { seal.verify(entry, stored) }
        }
    }

    pub(super) async fn first_ledger_on(&self, bookie: &BookieId) -> Result<Option<LedgerId>> {
        Ok(self.ledgers_on(std::slice::from_ref(bookie)).try_next().await?.map(|ledger| ledger.id))
    }

    /// Begins a stage that goes through all ledgers. They are counted only if somebody watches.
    pub(super) async fn begin(&self, stage: &'static str) -> Result<Meter> {
        let mut total = 0;
        if self.observer.is_present() {
            total = self.cluster.store.list().try_fold(0, |count, _| ok(count + 1)).await?;
        }
        Ok(self.observer.begin(stage, total))
    }

    /// Runs `change` on the ledgers that name any of `bookies`. One that fails stops no other.
    pub(super) async fn change_ledgers<F>(
        &self,
        ledgers: BoxStream<'static, Result<Scanned>>,
        bookies: &[BookieId],
        meter: &Meter,
        change: impl Fn(LedgerId) -> F + Sync,
    ) -> Result<Report>
    where
        F: Future<Output = Result<Outcome>> + Send,
    {
        let change = &change;
        let visit = move |(id, metadata): Scanned| async move {
            let outcome = match metadata {
                Ok(Some(ledger)) if bookies.iter().any(|bookie| ledger.names(bookie)) => {
                    change(id).await
                }
                other => other.map(|_| Outcome::Unchanged),
            };
            Ok((id, outcome))
        };
        let mut outcomes = ledgers.map_ok(visit).try_buffer_unordered(LEDGERS_AT_ONCE).boxed();
        let mut report = Report::default();
        while let Some((ledger, outcome)) = outcomes.try_next().await? {
            match outcome {
                Ok(Outcome::Changed) => report.changed += 1,
                Ok(Outcome::Skipped) => report.skipped += 1,
                Ok(Outcome::Unchanged) | Err(Error::NoSuchLedger { .. }) => {}
                Err(error) => report.fail(ledger, error),
            }
            meter.advance(1, 0);
        }
        Ok(report)
    }

    pub(super) fn scan(&self) -> BoxStream<'static, Result<Scanned>> {
        let admin = self.clone();
        let batches = self.cluster.store.list().try_chunks(BATCH).map_err(|error| error.1);
        let records = batches.and_then(move |ids| admin.clone().read_records(ids));
        records.map_ok(|records| stream::iter(records).map(Ok)).try_flatten().boxed()
    }

    pub(super) async fn scan_one(
        &self,
        ledger: LedgerId,
    ) -> Result<BoxStream<'static, Result<Scanned>>> {
        let metadata = Arc::unwrap_or_clone(self.cluster.store.load(ledger).await?.metadata);
        Ok(stream::iter([Ok((ledger, Ok(Some(metadata))))]).boxed())
    }

    async fn read_records(self, ids: Vec<LedgerId>) -> Result<Vec<Scanned>> {
        let paths = ids.iter().map(|id| self.ledger_path(*id)).collect::<Result<Vec<_>>>()?;
        let nodes = self.cluster.zk.get_many(&paths).uncompressed().await?;
        let records = ids.into_iter().zip(paths).zip(nodes).map(|((id, path), node)| match node {
            Ok(node) => {
                let metadata = LedgerMetadata::decode(id, &node.data).map(Some);
                (id, metadata.map_err(|reason| Error::BadMetadata { path, reason }))
            }
            Err(error) if error.kind() == ErrorKind::NoNode => (id, Ok(None)),
            Err(error) => (id, Err(error.into())),
        });
        Ok(records.collect())
    }

    fn ledger_path(&self, ledger: LedgerId) -> Result<String> {
        let (zk, root) = (self.cluster.zk.clone(), self.cluster.root.clone());
        ZooKeeperStore::new(zk, root, self.cluster.layout).path(ledger)
    }
}

impl Report {
    pub(super) fn into_result(self) -> Result<Self> {
        if self.failed == 0 { Ok(self) } else { Err(AdminError::Incomplete(Box::new(self)).into()) }
    }
}
