//! Following a bookie that has kept its disks and changed its id.

use super::ledgers::Outcome;
use super::{Admin, AdminError, Report, Safety};
use crate::{BookieId, EntryId, Error, LedgerId, LedgerMetadata, Result};

impl Admin {
    /// Puts `to` in the place of `from` in all ledgers. No entry is moved, and no cookie changed.
    ///
    /// If checked, `from` must be stopped and `to` running, and a ledger is changed only if `to`
    /// serves the first and the last entry of each place. In a fragment that can still grow it must
    /// serve the first, so recover idle ledgers beforehand.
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
        let rename = |ledger| self.rename_in(ledger, from, to, safety);
        self.change_ledgers(self.scan(), std::slice::from_ref(from), &meter, rename)
            .await?
            .into_result()
    }

    async fn rename_in(
        &self,
        ledger: LedgerId,
        from: &BookieId,
        to: &BookieId,
        safety: Safety,
    ) -> Result<Outcome> {
        loop {
            let found = self.cluster.store.load(ledger).await?;
            let (mut next, seal) = (LedgerMetadata::clone(&found.metadata), found.metadata.seal());
            for place @ (fragment, position) in found.metadata.places_of(from) {
                let ensemble = &mut next.fragments[fragment].ensemble;
                if ensemble.contains(to) {
                    return Err(AdminError::AlreadyMember { bookie: to.clone(), ledger }.into());
                }
                ensemble[position] = to.clone();
                if safety == Safety::Checked {
                    for entry in found.metadata.outer_entries(place) {
                        self.read_copy(to, ledger, &seal, entry).await.map_err(|cause| {
                            let (bookie, entry) = (to.clone(), EntryId::at(entry));
                            AdminError::CopyMissing { bookie, ledger, entry, cause }
                        })?;
                    }
                }
            }
            if next == *found.metadata {
                return Ok(Outcome::Unchanged);
            }
            if self.cluster.store.store(&next, found.version).await?.is_some() {
                return Ok(Outcome::Changed);
            }
        }
    }
}
