//! Looking into one ledger without its password, and saving and restoring its record.

use bytes::Bytes;
use futures::future::{ok, ready};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};

use super::{Admin, Safety};
use crate::bookie::Request;
use crate::metadata::get_fresh;
use crate::model::entry::Seal;
use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieError, BookieId, Entry, EntryRange, Error, LedgerId, LedgerMetadata};
use crate::{OpenLedger, Result};

/// For entries that are read one by one, whatever their size.
pub(super) const READS_IN_FLIGHT: usize = 8;

impl Admin {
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
            let metadata = admin.cluster.store.load(ledger).await?.metadata;
            let (seal, stripe) = (metadata.seal(), metadata.quorum.ensemble_size() as i64);
            let Some(newest) = present(admin.read_copy(&bookie, ledger, &seal, -1).await)? else {
                return Ok(stream::empty().boxed());
            };
            // The newest need not be the highest, so the reads cover the bookie's places too, and
            // go on until a whole stripe is absent.
            let places = metadata.places_of(std::slice::from_ref(&bookie));
            let ends = places.iter().map(|place| place.end.unwrap_or(place.start));
            let highest = ends.fold(newest.number().max(range.first), i64::max);
            let read = move |entry| {
                admin.read_copy(&bookie, ledger, &seal, entry).map(move |read| (entry, read))
            };
            let until_gap = move |highest: &mut i64, (entry, read): (i64, Result<_, _>)| {
                if read.is_ok() {
                    *highest = entry.max(*highest);
                }
                ready((entry - *highest <= stripe).then_some(read))
            };
            let entries = stream::iter(range.first..=range.last.unwrap_or(MAX_ENTRY_ID));
            let reads = entries.map(read).buffered(READS_IN_FLIGHT).scan(highest, until_gap);
            Ok::<_, Error>(reads.map(present).try_filter_map(ok).boxed())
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
        match self.cluster.store.create(&metadata, Some(ledger)).await {
            Err(Error::LedgerExists { .. }) if safety == Safety::Forced => {
                let set = self.cluster.zk.set(self.ledger_path(ledger)?, record);
                Ok(set.uncompressed().once().await.map(drop)?)
            }
            created => created.map(drop),
        }
    }

    /// Reads one entry from one bookie. Entry -1 is the highest that it has not flushed yet, if
    /// there is one, which after a repair can lie below those on its disk.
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
}
