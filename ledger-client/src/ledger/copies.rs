//! Asking single bookies for their copies, and finding the first entry that is not lost.

use futures::future::join_all;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::cluster::Cluster;
use crate::bookie::{Answer, Request};
use crate::model::entry::Seal;
use crate::{BookieError, BookieId, Entry, EntryId, Error, LedgerId, LedgerMetadata, Result};

/// The most entries that a search for a surviving one tries at a time.
const MAX_PROBES: i64 = 32;

impl Cluster {
    /// Sends one request to one bookie now.
    pub(crate) fn ask(
        &self,
        bookie: &BookieId,
        ledger: LedgerId,
        request: Request,
    ) -> impl Future<Output = Result<Answer, BookieError>> + Send + use<> {
        let (reply_to, mut replies) = mpsc::unbounded_channel();
        self.pool.send(bookie, ledger, request, &reply_to, Instant::now());
        async move {
            let gone = || Err(BookieError::Unreachable("the client has shut down".into()));
            replies.recv().await.map_or_else(gone, |reply| reply.result)
        }
    }

    /// Reads one entry from one bookie.
    ///
    /// Entry -1 asks for the bookie's last entry. A bookie answers with the highest entry in its
    /// write cache if there is one. After a repair, that can be lower than the entries on its disk.
    pub(crate) fn read_copy(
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

    /// The first entry from `first` to `last` that is not lost.
    ///
    /// # Errors
    ///
    /// [`Error::Unreadable`] if an earlier one may be on a bookie that does not answer.
    pub(crate) async fn first_survivor(
        &self,
        metadata: &LedgerMetadata,
        (mut first, last): (i64, i64),
    ) -> Result<Option<Entry>> {
        let (seal, mut width) = (metadata.seal(), 1);
        while first <= last {
            let entries = first..=last.min(first + width - 1);
            let probes = entries.map(|entry| self.probe(metadata, &seal, entry));
            for probed in join_all(probes).await {
                match probed {
                    Err(error) if error.is_lost() => {}
                    probed => return probed.map(Some),
                }
            }
            (first, width) = (first + width, MAX_PROBES.min(2 * width));
        }
        Ok(None)
    }

    async fn probe(&self, metadata: &LedgerMetadata, seal: &Seal, entry: i64) -> Result<Entry> {
        let (ledger, id, mut failures) = (metadata.id, EntryId::at(entry), Vec::new());
        for bookie in Vec::from_iter(metadata.bookies_of(id)) {
            let copy = match self.registry.is_gone(bookie) {
                true => Err(BookieError::Gone),
                false => self.read_copy(bookie, ledger, seal, entry).await,
            };
            match copy {
                Ok(entry) => return Ok(entry),
                Err(error) => failures.push((bookie.clone(), error)),
            }
        }
        Err(Error::Unreadable { ledger, entry: id, failures })
    }
}
