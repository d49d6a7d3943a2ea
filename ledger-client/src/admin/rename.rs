//! Updating ledgers after a bookie has kept its disks but changed its id.

use futures::future::join_all;

use super::ledgers::Outcome;
use super::place::Place;
use super::{Admin, AdminError, Report, Safety};
use crate::metadata::ZooKeeperStore;
use crate::{BookieId, EntryId, Error, LedgerId, LedgerMetadata, Result};

impl Admin {
    /// Puts `to` in the place of `from` in all ledgers. No entry is moved, and no cookie changed.
    ///
    /// If checked, `from` must be stopped and `to` must be running. Each ledger is then changed
    /// under its replication lock, and only if `to` serves the first and the last entry that it
    /// should have in each fragment. In the last fragment of an open ledger, that is the last
    /// confirmed entry. The first entry must exist, so recover idle open ledgers beforehand.
    ///
    /// Do not delay: a running bookie erases the closed ledgers that do not name it, by default a
    /// day after its start.
    ///
    /// # Errors
    ///
    /// [`AdminError::Incomplete`] if some ledgers failed; all others are changed.
    ///
    /// # Cancel safety
    ///
    /// Each ledger is changed at once or not at all, and the next run does the rest.
    #[doc(alias = "updateBookieInLedger", alias = "updateledgers")]
    pub async fn rename_bookie(
        &self,
        from: &BookieId,
        to: &BookieId,
        safety: Safety,
    ) -> Result<Report> {
        if from == to {
            return Err(Error::InvalidArgument(format!("the old and the new id are both {to}")));
        }
        if safety == Safety::Checked {
            self.require_stopped(from).await?;
            self.bookie(to).await?;
        }
        self.require_known(from).await?;
        let meter = self.begin("renaming the bookie in ledgers").await?;
        let rename = |LedgerMetadata { id: ledger, .. }| async move {
            let rename = |store| self.rename_in(store, ledger, from, to, safety);
            match safety {
                // Without the lock, `to` could be erasing the very copies that it has just served.
                Safety::Checked => self.locked(ledger, rename).await,
                Safety::Forced => rename(self.store_on(self.cluster.zk.clone())).await,
            }
        };
        let is_due = |ledger: &LedgerMetadata| ledger.names_any(std::slice::from_ref(from));
        self.change_ledgers(self.scan(), is_due, &meter, rename).await?.into_result()
    }

    async fn rename_in(
        &self,
        store: ZooKeeperStore,
        ledger: LedgerId,
        from: &BookieId,
        to: &BookieId,
        safety: Safety,
    ) -> Result<Outcome> {
        loop {
            let found = store.load(ledger).await?;
            let mut next = LedgerMetadata::clone(&found.metadata);
            for place in found.metadata.places_of(std::slice::from_ref(from)) {
                let ensemble = &mut next.fragments[place.fragment].ensemble;
                if ensemble.contains(to) {
                    return Err(AdminError::AlreadyMember { bookie: to.clone(), ledger }.into());
                }
                ensemble[place.position] = to.clone();
                if safety == Safety::Checked {
                    self.require_copies(&next, place).await?;
                }
            }
            if next == *found.metadata {
                return Ok(Outcome::Unchanged);
            }
            if store.store(&next, found.version).await?.is_some() {
                return Ok(Outcome::Changed);
            }
        }
    }

    /// Checks that the bookie at `place` serves its first and its last entry.
    async fn require_copies(&self, metadata: &LedgerMetadata, place: Place) -> Result<()> {
        let (ledger, seal) = (metadata.id, metadata.seal());
        let ensemble = &metadata.fragments[place.fragment].ensemble;
        let end = match place.end {
            Some(end) => end,
            // The first entry alone proves little. When a writer replaces a bookie, the entries in
            // flight begin the new fragment, and the replaced bookie has often stored them too. So
            // find the last confirmed entry as well.
            None => {
                let reads =
                    ensemble.iter().map(|bookie| self.cluster.read_copy(bookie, ledger, &seal, -1));
                join_all(reads)
                    .await
                    .iter()
                    .flatten()
                    .fold(-1, |end, last| last.confirmed().max(end))
            }
        };
        let bookie = &ensemble[place.position];
        for entry in
            [place.entries().next(), place.entries_up_to(end).next_back()].into_iter().flatten()
        {
            self.cluster.read_copy(bookie, ledger, &seal, entry).await.map_err(|cause| {
                let (bookie, entry) = (bookie.clone(), EntryId::at(entry));
                AdminError::CopyMissing { bookie, ledger, entry, cause }
            })?;
        }
        Ok(())
    }
}
