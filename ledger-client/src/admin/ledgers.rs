//! Going through all ledgers.

use std::sync::Arc;

use curator_framework::ErrorKind;
use futures::future::{ok, ready};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::progress::Meter;
use super::{Admin, Report};
use crate::{BookieId, Error, LedgerId, LedgerMetadata, Result};

/// How many ledgers' metadata is read with one request.
const BATCH: usize = 256;
/// How many ledgers are changed at a time.
pub(super) const LEDGERS_AT_ONCE: usize = 4;

/// A ledger and its metadata. The metadata is `None` if the ledger was deleted after it was listed.
pub(super) type Scanned = (LedgerId, Result<Option<LedgerMetadata>>);

/// What became of one ledger.
pub(super) enum Outcome {
    Changed,
    Skipped,
    /// The ledger needed no change, or another client made the change first.
    Unchanged,
}

impl Admin {
    /// The metadata of all ledgers, by rising id. If one ledger's metadata cannot be read, the
    /// stream gives an error for it and continues.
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

    /// Those of [`ledgers`](Self::ledgers) that name any of `bookies`. A mistyped name gives none,
    /// so call [`require_known`](Self::require_known) before taking that to mean "unused".
    pub fn ledgers_on(
        &self,
        bookies: &[BookieId],
    ) -> impl Stream<Item = Result<LedgerMetadata>> + Send + Unpin + use<> {
        let bookies = bookies.to_vec();
        self.ledgers().try_filter(move |ledger| ready(ledger.names_any(&bookies)))
    }

    /// The first ledger that names the bookie. If none does but some metadata cannot be read, that
    /// is an error, because the unreadable ledger might name it.
    pub(super) async fn first_ledger_on(&self, bookie: &BookieId) -> Result<Option<LedgerId>> {
        let (mut ledgers, mut unreadable) = (self.ledgers_on(std::slice::from_ref(bookie)), None);
        while let Some(ledger) = ledgers.next().await {
            match ledger {
                Ok(ledger) => return Ok(Some(ledger.id)),
                Err(error @ Error::BadMetadata { .. }) => unreadable = unreadable.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        unreadable.map_or(Ok(None), Err)
    }

    /// Starts the progress meter for a pass over all ledgers. The ledgers are counted beforehand
    /// only if there is an observer.
    pub(super) async fn begin(&self, stage: &'static str) -> Result<Meter> {
        let mut total = 0;
        if self.observer.is_present() {
            total = self.cluster.store.list().try_fold(0, |count, _| ok(count + 1)).await?;
        }
        Ok(self.observer.begin(stage, total))
    }

    /// Runs `change` on each ledger that `is_due`. A failure goes into the report, and does not
    /// stop the other ledgers.
    pub(super) async fn change_ledgers<F>(
        &self,
        ledgers: BoxStream<'static, Result<Scanned>>,
        is_due: impl Fn(&LedgerMetadata) -> bool + Sync,
        meter: &Meter,
        change: impl Fn(LedgerMetadata) -> F + Sync,
    ) -> Result<Report>
    where
        F: Future<Output = Result<Outcome>> + Send,
    {
        let (is_due, change) = (&is_due, &change);
        let visit = move |(id, metadata): Scanned| async move {
            let outcome = match metadata {
                Ok(Some(ledger)) if is_due(&ledger) => match change(ledger).await {
                    // A ledger that is deleted meanwhile can fail in several ways: bookies erase
                    // its entries, or refuse adds to it. None of that is a failure.
                    Err(_) if self.is_deleted(id).await => Ok(Outcome::Unchanged),
                    outcome => outcome,
                },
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

    async fn is_deleted(&self, ledger: LedgerId) -> bool {
        matches!(self.cluster.store.load(ledger).await, Err(Error::NoSuchLedger { .. }))
    }

    pub(super) fn scan(&self) -> BoxStream<'static, Result<Scanned>> {
        self.scan_ids(self.cluster.store.list())
    }

    pub(super) fn scan_ids(
        &self,
        ids: BoxStream<'static, Result<LedgerId>>,
    ) -> BoxStream<'static, Result<Scanned>> {
        let admin = self.clone();
        let batches = ids.try_chunks(BATCH).map_err(|error| error.1);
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
}
