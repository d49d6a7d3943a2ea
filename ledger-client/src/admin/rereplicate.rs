//! Replacing a lost bookie in all ledgers, and copying its entries to the replacements.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::copier::Copier;
use super::ledgers::Outcome;
use super::place::Place;
use super::{Admin, Report, Scope};
use crate::ledger::open;
use crate::metadata::ZooKeeperStore;
use crate::{BookieId, LedgerId, LedgerMetadata, Result};

/// A re-replication to be run. Awaiting it gives its [`Report`].
///
/// Wherever a ledger's ensemble has a lost bookie, a writable bookie replaces it. The metadata
/// changes only after the replacement has stored every entry that it needs, so the last copy of an
/// entry is never given up. The "lost" bookie may still be running, and entries are then read from
/// it too.
///
/// If a writer still uses the lost bookie, its ledger is **fenced and closed** first, because the
/// entries to copy must be known (BOOKKEEPER-112). A writer that has already switched to other
/// bookies is not disturbed.
///
/// # Errors
///
/// [`Incomplete`](super::AdminError::Incomplete) if some ledgers failed; all others are repaired.
/// [`UnknownBookie`](super::AdminError::UnknownBookie) for a name that nothing knows.
///
/// # Cancel safety
///
/// Ledgers that were repaired stay repaired, and the next run does the rest.
#[derive(Clone, Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct Rereplicate {
    admin: Admin,
    lost: Vec<BookieId>,
    only: Option<LedgerId>,
    skip_open: bool,
    rate: Option<NonZeroU64>,
}

impl Admin {
    /// Copies what `lost` held to other bookies, through this client.
    #[doc(alias = "recover", alias = "recoverBookieData")]
    pub fn rereplicate(&self, lost: impl IntoIterator<Item = BookieId>) -> Rereplicate {
        let (admin, lost) = (self.clone(), lost.into_iter().collect());
        Rereplicate { admin, lost, only: None, skip_open: false, rate: None }
    }
}

impl Rereplicate {
    /// Repairs this ledger alone.
    pub fn ledger(self, ledger: impl Into<LedgerId>) -> Self {
        Self { only: Some(ledger.into()), ..self }
    }

    /// Fences no writer. The last fragment of an open ledger is then left as it is.
    pub fn skip_open(self) -> Self {
        Self { skip_open: true, ..self }
    }

    /// Limits the copying to this many bytes a second.
    pub fn rate(self, bytes_per_second: NonZeroU64) -> Self {
        Self { rate: Some(bytes_per_second), ..self }
    }

    async fn run(self) -> Result<Report> {
        let admin = &self.admin;
        for bookie in &self.lost {
            admin.require_known(bookie).await?;
        }
        let scope = self.only.map_or(Scope::All, Scope::Ledger);
        let (ledgers, meter) = admin.scan_scope(&scope, "re-replicating ledgers").await?;
        let (job, copier) = (&self, &Copier::new(admin, self.rate, meter));
        let repair = |LedgerMetadata { id, .. }| {
            admin.locked(id, move |store| job.repair(id, store, copier))
        };
        let is_due = |ledger: &LedgerMetadata| ledger.names_any(&self.lost);
        copier.finish(admin.change_ledgers(ledgers, is_due, &copier.meter, repair).await?)
    }

    async fn repair(
        &self,
        id: LedgerId,
        store: ZooKeeperStore,
        copier: &Copier,
    ) -> Result<Outcome> {
        let Self { admin, lost, skip_open, .. } = self;
        let is_written_to_lost = |ledger: &LedgerMetadata| {
            ledger.places_of(lost).iter().any(|place| place.end.is_none())
        };
        let mut ledger = store.load(id).await?;
        let (mut has_changed, mut failed) = (false, Vec::new());
        // If one place cannot be repaired, still repair the ledger's other places.
        let (mut hopeless, mut first_error) = (BTreeSet::new(), None);
        loop {
            if !skip_open && first_error.is_none() && is_written_to_lost(&ledger.metadata) {
                match open::recover(&admin.cluster, ledger.clone()).await {
                    Ok(closed) => ledger = closed,
                    Err(error) => first_error = Some(error),
                }
            }
            let is_due = |place: &Place| {
                place.end.is_some() && !hopeless.contains(&(place.start, place.position))
            };
            let Some(place) = ledger.metadata.places_of(lost).into_iter().find(is_due) else {
                break;
            };
            match copier.replace((&store, &ledger), place, lost, &mut failed, None).await {
                Ok(changed) => (ledger, has_changed) = (changed, true),
                Err(error) => {
                    hopeless.insert((place.start, place.position));
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(()), Err)?;
        if is_written_to_lost(&ledger.metadata) {
            return Ok(Outcome::Skipped);
        }
        admin.unmark(id, lost).await?;
        Ok(if has_changed { Outcome::Changed } else { Outcome::Unchanged })
    }
}

impl IntoFuture for Rereplicate {
    type Output = Result<Report>;
    type IntoFuture = BoxFuture<'static, Result<Report>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}
