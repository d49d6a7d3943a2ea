//! A client's settings, and its start.

use std::sync::Arc;
use std::time::Duration;

use curator_framework::Curator;
use tokio::runtime::Handle;

use crate::bookie::{Pool, Registry, Security};
use crate::ledger::cluster::Cluster;
use crate::ledger::placement::ByRackMap;
use crate::metadata::{ZooKeeperStore, tidy_root};
use crate::model::settings::Settings;
use crate::{Error, LedgerClient, MetadataUri, PlacementPolicy, Quarantine, Result};

/// Settings for a [`LedgerClient`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LedgerClientBuilder {
    settings: Settings,
    placement: Option<Arc<dyn PlacementPolicy>>,
    quarantine: Option<Quarantine>,
    security: Security,
}

impl Default for LedgerClientBuilder {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            placement: None,
            quarantine: Some(Quarantine::default()),
            security: Security::default(),
        }
    }
}

impl LedgerClientBuilder {
    /// How long one bookie has for one request, connecting included. A writer then replaces it.
    /// The default is 10 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.settings.request_timeout = timeout;
        self
    }

    /// How long an append or a force may take from its call, with all waits, retries and ensemble
    /// changes, before its writer stops. It also limits a close, the wait for a missing entry id,
    /// and each metadata update of a recovery. The default is 30 s.
    ///
    /// A close that has spent all this time on appends gets a tenth more to store the ledger's end.
    pub fn operation_timeout(mut self, timeout: Duration) -> Self {
        self.settings.operation_timeout = timeout;
        self
    }

    /// The longest time for which an acknowledged entry stays hidden from tailing readers. The
    /// default is 20 ms.
    ///
    /// Readers hear of an entry through the next one. If none follows, the writer tells the bookies
    /// with an extra request, usually after 1 ms. A writer whose appends have lately been less than
    /// half this delay apart waits longer, so a busy writer sends no extra requests. With `None`
    /// the last entries stay hidden until the next append or the close.
    #[doc(alias = "explicitLacInterval")]
    pub fn publish_delay(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.settings.publish_delay = delay.into();
        self
    }

    /// How many bytes of entries each writer may have on their way to bookies. Further appends
    /// wait. They also wait once 8,192 entries are on their way. The default is 16 MiB.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_pending_bytes = bytes;
        self
    }

    /// How many bytes each writer holds for appends that wait for room and whose futures were
    /// dropped. Each counts 256 bytes more than its payload. An append past that stops the writer
    /// with [`Error::Backlog`]. The default is 64 MiB.
    pub fn max_backlog_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_backlog_bytes = bytes;
        self
    }

    /// How many bytes each stream of entries, and each recovery, reads ahead, as judged by the
    /// size of recent entries. The default is 8 MiB.
    ///
    /// If entries suddenly grow, the requests that have already been sent can return more than
    /// this. A stream has up to 256 such requests and a recovery up to 512, for each replica that
    /// it asks.
    pub fn read_ahead_bytes(mut self, bytes: usize) -> Self {
        self.settings.read_ahead_bytes = bytes;
        self
    }

    /// The bookies' `nettyMaxFrameSizeBytes`. An entry can be 1 KiB less. The default is 5 MiB.
    ///
    /// Entries of up to 10 KiB more, which stock Pulsar writes, are still read and repaired.
    pub fn max_frame_size(mut self, bytes: usize) -> Self {
        self.settings.max_frame_size = bytes;
        self
    }

    /// Whether to read runs of entries with one request, which bookies can from 4.17 on. The
    /// default is to try, and to read single entries from a bookie that hangs up.
    pub fn batch_reads(mut self, enabled: bool) -> Self {
        self.settings.batch_reads = enabled;
        self
    }

    /// How bookies are chosen. The default is at random, unless the root is called `ledgers` and
    /// Pulsar's rack map lies beside it, in the node `bookies`. Copies are then spread over its racks.
    pub fn placement(mut self, policy: impl PlacementPolicy) -> Self {
        self.placement = Some(Arc::new(policy));
        self
    }

    /// When a failing bookie is kept out of new ensembles, or `None` for never.
    pub fn quarantine(mut self, quarantine: impl Into<Option<Quarantine>>) -> Self {
        self.quarantine = quarantine.into();
        self
    }

    /// Uses TLS on every connection to a bookie. ZooKeeper's is set on the [`Curator`] that
    /// [`build`](Self::build) takes.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::security::Tls) -> Self {
        self.security.tls = Some(tls);
        self
    }

    /// Authenticates with SASL on every connection to a bookie, and uses no bookie that does not.
    #[cfg(feature = "sasl")]
    pub fn sasl(mut self, sasl: crate::security::Sasl) -> Self {
        self.security.sasl = Some(sasl);
        self
    }

    /// Also uses bookies that have no authentication, while a cluster is moving to SASL. Unless
    /// TLS is on, anyone can then pose as a bookie.
    #[cfg(feature = "sasl")]
    pub fn allow_bookies_without_sasl(mut self) -> Self {
        self.security.allow_bookies_without_sasl = true;
        self
    }

    /// Like [`LedgerClient::new`], with these settings.
    pub async fn build(self, zk: &Curator, root: impl AsRef<str>) -> Result<LedgerClient> {
        self.settings.check()?;
        let (zk, root) = (zk.unpinned(), tidy_root(root.as_ref())?);
        let store = ZooKeeperStore::open(zk.clone(), root.clone()).await?;
        let registry = Arc::new(Registry::start(zk.clone(), root.clone()).await?);
        let cluster = Cluster {
            zk,
            root,
            layout: store.layout(),
            store: Arc::new(store),
            pool: Pool::new(registry.clone(), self.settings, self.quarantine, self.security),
            placement: self.placement.unwrap_or_else(|| Arc::new(ByRackMap(registry.clone()))),
            registry,
            settings: self.settings,
            runtime: Handle::current(),
            acknowledged: Default::default(),
        };
        Ok(LedgerClient { cluster: Arc::new(cluster), owns_session: false })
    }

    /// Like [`LedgerClient::connect`], with these settings.
    ///
    /// For a session with credentials or TLS, parse the [`MetadataUri`], connect to its hosts and
    /// call [`build_for`](Self::build_for).
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if TLS or SASL is set for bookies, as this session has neither.
    pub async fn connect(self, uri: impl AsRef<str>) -> Result<LedgerClient> {
        if self.security.is_set() {
            return Err(Error::InvalidArgument(
                "tls and sasl secure only the bookies, and connect would send ledger passwords \
                 through a plain ZooKeeper session; pass a session to build or build_for instead"
                    .into(),
            ));
        }
        let uri: MetadataUri = uri.as_ref().parse()?;
        let zk = Curator::builder(uri.hosts.as_str()).connect().await?;
        Ok(LedgerClient { owns_session: true, ..self.build_for(&zk, &uri).await? })
    }

    /// Like [`build`](Self::build) with the root of `uri`, whose layout, if it names one, must be
    /// the cluster's.
    pub async fn build_for(self, zk: &Curator, uri: &MetadataUri) -> Result<LedgerClient> {
        let client = self.build(zk, &uri.root).await?;
        match uri.layout {
            Some(named) if named != client.layout() => Err(Error::InvalidArgument(format!(
                "the URI asks for the layout {named:?}, but {} is formatted as {:?}; \
                 the scheme zk:// accepts any",
                uri.root,
                client.layout()
            ))),
            _ => Ok(client),
        }
    }
}
