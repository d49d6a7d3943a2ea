//! Opening a ledger for reading, with or without recovery.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::ledger::cluster::Cluster;
use crate::ledger::driver::Driver;
use crate::metadata::Versioned;
use crate::replication::Recovery;
use crate::{Error, LedgerId, LedgerReader, Result};

/// A ledger to be opened. Awaiting it gives a reader, and leaves the ledger's writer alone unless
/// [`recover`](Self::recover) was asked for.
///
/// # Errors
///
/// [`Error::NoSuchLedger`], or [`Error::WrongPassword`], in which case nothing has been fenced.
#[derive(Clone)]
#[must_use = "builders do nothing unless awaited"]
pub struct OpenLedger {
    cluster: Arc<Cluster>,
    id: LedgerId,
    password: Bytes,
    recover: bool,
}

impl OpenLedger {
    pub(crate) fn new(cluster: Arc<Cluster>, id: LedgerId) -> Self {
        Self { cluster, id, password: Bytes::new(), recover: false }
    }

    /// The password that the ledger was created with. The default is empty.
    pub fn password(mut self, password: impl AsRef<[u8]>) -> Self {
        self.password = Bytes::copy_from_slice(password.as_ref());
        self
    }

    /// Fences the ledger's writer and closes the ledger, unless it is closed already.
    ///
    /// The ledger then holds every entry that the writer has acknowledged or ever will, and all
    /// clients agree on its end. Any number of them may recover at once.
    ///
    /// # Errors
    ///
    /// If too few bookies answer, or an entry cannot be brought to its ack quorum, the open fails
    /// and the ledger stays in recovery. Nothing is lost, and it can be tried again.
    ///
    /// # Cancel safety
    ///
    /// A dropped recovery may have fenced the writer. The next one finishes the job.
    pub fn recover(mut self) -> Self {
        self.recover = true;
        self
    }

    async fn open(self) -> Result<LedgerReader> {
        let mut ledger = match self.recover {
            true => self.cluster.store.load_to_change(self.id).await?,
            false => self.cluster.store.load(self.id).await?,
        };
        if ledger.metadata.password.as_ref().is_some_and(|password| *password != self.password) {
            return Err(Error::WrongPassword { ledger: self.id });
        }
        if self.recover && !ledger.metadata.is_closed() {
            ledger = recover(&self.cluster, ledger).await?;
        }
        Ok(LedgerReader::new(self.cluster, ledger, -1))
    }
}

/// Fences and closes a ledger, with the password on record.
pub(crate) async fn recover(cluster: &Arc<Cluster>, ledger: Versioned) -> Result<Versioned> {
    let (id, seal) = (ledger.metadata.id, ledger.metadata.seal());
    let recovery = Driver::new(cluster.clone(), id, |world| {
        Recovery::start(ledger, seal, cluster.settings, world)
    });
    let closed = recovery.run().await?;
    tracing::info!(ledger = %id, last_entry = closed.metadata.confirmed(), "recovered");
    metrics::counter!("ledger_recoveries_total").increment(1);
    Ok(closed)
}

impl IntoFuture for OpenLedger {
    type Output = Result<LedgerReader>;
    type IntoFuture = BoxFuture<'static, Result<LedgerReader>>;

    fn into_future(self) -> Self::IntoFuture {
        self.open().boxed()
    }
}

impl fmt::Debug for OpenLedger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenLedger")
            .field("id", &self.id)
            .field("recover", &self.recover)
            .finish_non_exhaustive()
    }
}
