//! Looking into one ledger without its password.

use std::ops::RangeInclusive;

use futures::future::{join_all, ok, ready};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};

use super::Admin;
use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieError, BookieId, Entry, EntryRange, Error, LedgerId, OpenLedger, Result};

/// How many single-entry reads are in flight while nothing shows that the entries are small.
pub(super) const READS_IN_FLIGHT: usize = 8;
/// How many are in flight for small entries.
const MOST_READS_IN_FLIGHT: usize = 128;

impl Admin {
    /// Opens a ledger with the password that is stored in its metadata.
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
            let Some(newest) = present(admin.cluster.read_copy(&bookie, ledger, &seal, -1).await)?
            else {
                return Ok(stream::empty().boxed());
            };
            // The entry that the bookie stored last need not have the highest id. So read at least
            // to the end of the bookie's last fragment, and stop only after more entries in a row
            // are absent than the ensemble has bookies.
            let places = metadata.places_of(std::slice::from_ref(&bookie));
            let ends = places.iter().map(|place| place.end.unwrap_or(place.start));
            let highest = ends.fold(newest.number().max(range.first), i64::max);
            let until_gap = move |highest: &mut i64, (entry, read): (i64, Result<_, _>)| {
                if read.is_ok() {
                    *highest = entry.max(*highest);
                }
                ready((entry - *highest <= stripe).then_some(read))
            };
            let entries = range.first..=range.last.unwrap_or(MAX_ENTRY_ID);
            let budget = admin.cluster.settings.read_ahead_bytes;
            let read = move |entry| admin.cluster.read_copy(&bookie, ledger, &seal, entry);
            let reads = read_in_rounds(entries, budget, read).scan(highest, until_gap);
            Ok::<_, Error>(reads.map(present).try_filter_map(ok).boxed())
        };
        stream::once(start).try_flatten().boxed()
    }
}

/// Each entry's id with the result of reading it, in order. A round sends many reads at once. The next
/// has twice as many, if that many entries like the round's largest fit in `budget` bytes.
fn read_in_rounds<F: Future<Output = Result<Entry, BookieError>>>(
    entries: RangeInclusive<i64>,
    budget: usize,
    read: impl Fn(i64) -> F,
) -> impl Stream<Item = (i64, F::Output)> {
    let rounds = stream::unfold((entries, READS_IN_FLIGHT), move |(mut entries, count)| {
        let reads = entries.by_ref().take(count).map(|id| read(id).map(move |read| (id, read)));
        join_all(reads).map(move |round| {
            let sizes = round.iter().flat_map(|(_, read)| read).map(|entry| entry.payload().len());
            let next = sizes.max().map_or(count, |size| (2 * count).min(budget / size.max(1)));
            let next = next.clamp(READS_IN_FLIGHT, MOST_READS_IN_FLIGHT);
            (!round.is_empty()).then_some((stream::iter(round), (entries, next)))
        })
    });
    rounds.flatten()
}
