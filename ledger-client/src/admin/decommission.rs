//! Taking a stopped bookie out of the cluster for good.

use std::num::NonZeroU64;
use std::time::Duration;

use curator_framework::Deadline;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::{Admin, AdminError, Report, Rereplicate, Safety};
use crate::{BookieId, Error, LedgerId, LedgerMetadata, Result};

/// A decommissioning to be run. Awaiting it gives its [`Report`].
///
/// The bookie's entries are [re-replicated](Rereplicate). Then all ledgers are checked again, and
/// the bookie's cookie is deleted only if none names it. Keep its disks until then.
///
/// # Errors
///
/// [`AdminError::BookiesRunning`] while the bookie is registered, and those of [`Rereplicate`].
///
/// # Cancel safety
///
/// Ledgers that were repaired stay repaired, and the next run does the rest.
#[derive(Clone, Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct Decommission {
    admin: Admin,
    bookie: BookieId,
    copy: Rereplicate,
    patience: Option<Duration>,
}

impl Admin {
    /// Moves a stopped bookie's entries to others, and deletes its cookie.
    #[doc(alias = "decommissionbookie")]
    pub fn decommission(&self, bookie: BookieId) -> Decommission {
        let copy = self.rereplicate([bookie.clone()]);
        Decommission { admin: self.clone(), bookie, copy, patience: None }
    }
}

impl Decommission {
    /// Triggers an audit and leaves the copying to Java's autorecovery, as Java's shell does. It
    /// fails with [`AdminError::Stalled`] once it has waited `patience` for one ledger.
    pub fn by_autorecovery(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// See [`Rereplicate::rate`].
    pub fn rate(self, bytes_per_second: NonZeroU64) -> Self {
        Self { copy: self.copy.rate(bytes_per_second), ..self }
    }

    async fn run(self) -> Result<Report> {
        let Self { admin, bookie, copy, patience } = self;
        admin.require_stopped(&bookie).await?;
        if let Some(patience) = patience {
            admin.require_known(&bookie).await?;
            admin.trigger_audit().await?;
            let meter = admin.begin("waiting for autorecovery").await?;
            let mut ledgers = admin.scan();
            while let Some((ledger, metadata)) = ledgers.try_next().await? {
                if metadata?.is_some_and(|metadata| has_entries_on(&metadata, &bookie)) {
                    let repaired = Deadline::after(patience).run(repaired(&admin, ledger, &bookie));
                    repaired.await.ok_or(AdminError::Stalled { ledger, after: patience })??;
                }
                meter.advance(1, 0);
            }
        }
        // Re-replicate even after autorecovery, which may leave the bookie in fragments where it
        // holds no entry.
        let report = match copy.await {
            Err(Error::Admin(AdminError::UnknownBookie { .. })) if patience.is_some() => {
                Report::default()
            }
            report => report?,
        };
        admin.remove_cookie(&bookie, Safety::Checked).await?;
        Ok(report)
    }
}

fn has_entries_on(ledger: &LedgerMetadata, bookie: &BookieId) -> bool {
    ledger
        .places_of(std::slice::from_ref(bookie))
        .iter()
        .any(|place| place.entries().next().is_some())
}

async fn repaired(admin: &Admin, ledger: LedgerId, bookie: &BookieId) -> Result<()> {
    let store = &admin.cluster.store;
    let mut changes = store.watch(ledger).await?;
    loop {
        match store.load(ledger).await {
            Ok(found) if has_entries_on(&found.metadata, bookie) => changes.next().await,
            Ok(_) | Err(Error::NoSuchLedger { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
    }
}

impl IntoFuture for Decommission {
    type Output = Result<Report>;
    type IntoFuture = BoxFuture<'static, Result<Report>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}
