//! The entry point.

use std::fmt;
use std::sync::Arc;

use curator_framework::Curator;
use futures::Stream;

use crate::ledger::cluster::Cluster;
use crate::{Bookie, CreateLedger, Layout, LedgerClientBuilder, LedgerId, LedgerMetadata};
use crate::{OpenLedger, Result};

/// A client of one BookKeeper cluster.
///
/// Clones share connections, as do all ledgers that they open. The connections close when the
/// last clone, writer, reader and stream is gone.
#[derive(Clone)]
#[doc(alias = "BookKeeper")]
pub struct LedgerClient {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) owns_session: bool,
}

impl LedgerClient {
    /// Uses the cluster under `root`, through a ZooKeeper session that the caller already has.
    /// `root` is relative to the namespace of `zk`, if it has one.
    ///
    /// # Errors
    ///
    /// [`Error::Unformatted`](crate::Error::Unformatted) if there is no cluster there.
    pub async fn new(zk: &Curator, root: impl AsRef<str>) -> Result<Self> {
        Self::builder().build(zk, root).await
    }

    /// Uses the cluster at a URI such as `zk://zk1:2181;zk2:2181/ledgers`, through a ZooKeeper
    /// session of its own.
    pub async fn connect(uri: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(uri).await
    }

    /// A client with settings other than the defaults.
    pub fn builder() -> LedgerClientBuilder {
        LedgerClientBuilder::default()
    }

    /// Creates a ledger when awaited.
    pub fn create_ledger(&self) -> CreateLedger {
        CreateLedger::new(self.cluster.clone())
    }

    /// An id that no client will be given again, for [`CreateLedger::id`].
    ///
    /// Recording the id before creating the ledger means that no crash can leave a ledger that
    /// nobody knows of. An id that is never used costs nothing. The create can still find the id
    /// taken, but only in a cluster where others choose ids without reserving them.
    pub async fn reserve_ledger_id(&self) -> Result<LedgerId> {
        self.cluster.store.reserve_id().await
    }

    /// Opens a ledger for reading when awaited.
    pub fn open_ledger(&self, id: impl Into<LedgerId>) -> OpenLedger {
        OpenLedger::new(self.cluster.clone(), id.into())
    }

    /// A ledger's current metadata. This needs no password.
    pub async fn ledger_metadata(&self, id: impl Into<LedgerId>) -> Result<Arc<LedgerMetadata>> {
        Ok(self.cluster.store.load(id.into()).await?.metadata)
    }

    /// Deletes a ledger, and succeeds if there is none. Bookies free the space later.
    ///
    /// Deleting does not fence: [recover](OpenLedger::recover) the ledger first if its writer may
    /// be alive.
    ///
    /// # Cancel safety
    ///
    /// A delete that is dropped may still take effect.
    pub async fn delete_ledger(&self, id: impl Into<LedgerId>) -> Result<()> {
        self.cluster.store.delete(id.into()).await
    }

    /// The ids of all ledgers, rising. One that is created or deleted meanwhile may be among them
    /// or not. In the hierarchical layouts, at most 10,000 ids are held at a time.
    pub fn list_ledgers(&self) -> impl Stream<Item = Result<LedgerId>> + Send + Unpin + use<> {
        self.cluster.store.list()
    }

    /// The bookies that are registered now, in the order of their ids.
    pub async fn bookies(&self) -> Result<Vec<Bookie>> {
        self.cluster.registry.refresh().await?;
        Ok(self.cluster.bookies())
    }

    /// Closes the ZooKeeper session that [`connect`](Self::connect) has opened, for all clones.
    /// A session that the caller has passed in stays open.
    ///
    /// Close the writers first: a ledger cannot be closed without ZooKeeper.
    pub async fn close(&self) {
        if self.owns_session {
            self.cluster.zk.close().await;
        }
    }

    /// The ZooKeeper client that the metadata goes through.
    pub fn zookeeper(&self) -> &Curator {
        &self.cluster.zk
    }

    /// The znode that the cluster lives under.
    pub fn root(&self) -> &str {
        &self.cluster.root
    }

    /// How the cluster arranges its ledgers' znodes.
    pub fn layout(&self) -> Layout {
        self.cluster.layout
    }
}

impl fmt::Debug for LedgerClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LedgerClient").field("root", &self.root()).finish_non_exhaustive()
    }
}
