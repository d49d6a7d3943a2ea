//! Creating a ledger.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::ledger::cluster::Cluster;
use crate::replication::Durability;
use crate::{AdvancedWriter, DigestType, LedgerId, LedgerMetadata, LedgerWriter};
use crate::{MetadataFormat, Quorum, Result, WriteHandle};

/// A ledger to be created. Awaiting it gives the ledger's writer.
///
/// # Errors
///
/// [`InvalidQuorum`](crate::Error::InvalidQuorum),
/// [`NotEnoughBookies`](crate::Error::NotEnoughBookies), or
/// [`LedgerExists`](crate::Error::LedgerExists) for a chosen id.
///
/// # Cancel safety
///
/// A create that is dropped, or that fails with an unknown outcome in ZooKeeper, may leave an
/// empty ledger. To be able to clean up, [reserve](crate::LedgerClient::reserve_ledger_id) the id
/// and record it first.
#[must_use = "builders do nothing unless awaited"]
pub struct CreateLedger<W = LedgerWriter> {
    options: Options,
    wrap: fn(WriteHandle) -> W,
}

impl<W> Clone for CreateLedger<W> {
    fn clone(&self) -> Self {
        Self { options: self.options.clone(), wrap: self.wrap }
    }
}

#[derive(Clone)]
struct Options {
    cluster: Arc<Cluster>,
    id: Option<LedgerId>,
    quorum: Result<Quorum>,
    digest: DigestType,
    password: Bytes,
    custom: BTreeMap<String, Bytes>,
    format: MetadataFormat,
    durability: Durability,
}

impl CreateLedger {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        let options = Options {
            cluster,
            id: None,
            quorum: Ok(Quorum::default()),
            digest: DigestType::default(),
            password: Bytes::new(),
            custom: BTreeMap::new(),
            format: MetadataFormat::default(),
            durability: Durability::Synced,
        };
        Self { options, wrap: LedgerWriter }
    }

    /// Gives a writer whose caller chooses the entry ids.
    pub fn advanced(self) -> CreateLedger<AdvancedWriter> {
        CreateLedger { options: self.options, wrap: AdvancedWriter }
    }

    /// The new ledger's metadata but for its id, for a caller that stores it itself.
    pub(crate) async fn template(self) -> Result<LedgerMetadata> {
        self.options.template().await
    }
}

impl<W> CreateLedger<W> {
    /// Stripes entries over `ensemble` bookies, sends each to `write` of them, and acknowledges
    /// it once `ack` of those have it. The default is 3, 2, 2.
    pub fn quorum(mut self, ensemble: usize, write: usize, ack: usize) -> Self {
        self.options.quorum = Quorum::new(ensemble, write, ack);
        self
    }

    /// Uses this id instead of a generated one. Do not reuse the id of a deleted ledger: bookies
    /// may still hold its entries and its fence.
    pub fn id(mut self, id: impl Into<LedgerId>) -> Self {
        self.options.id = Some(id.into());
        self
    }

    /// The check that each entry carries. The default is CRC32.
    pub fn digest(mut self, digest: DigestType) -> Self {
        self.options.digest = digest;
        self
    }

    /// What others must give to open the ledger. The default is empty.
    ///
    /// It guards against mistakes, not attackers: BookKeeper keeps it in clear in ZooKeeper.
    pub fn password(mut self, password: impl AsRef<[u8]>) -> Self {
        self.options.password = Bytes::copy_from_slice(password.as_ref());
        self
    }

    /// Attaches a value to the ledger's metadata, for good.
    pub fn custom_metadata(mut self, key: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.options.custom.insert(key.into(), value.into());
        self
    }

    /// How the metadata is encoded. The default is version 3.
    pub fn metadata_format(mut self, format: MetadataFormat) -> Self {
        self.options.format = format;
        self
    }

    /// Lets bookies acknowledge entries before they have synced them.
    ///
    /// An append that has succeeded is then **not** yet safe, nor visible to readers: only
    /// [`force`](WriteHandle::force) and [`close`](WriteHandle::close) confirm entries. The
    /// failure of any bookie stops the writer.
    pub fn deferred_sync(mut self) -> Self {
        self.options.durability = Durability::Deferred;
        self
    }
}

impl Options {
    /// The new ledger's metadata, but for its id.
    async fn template(&self) -> Result<LedgerMetadata> {
        let quorum = self.quorum.clone()?;
        let ensemble = self.cluster.new_ensemble(quorum).await?;
        let since_epoch = curator_framework::host::unix_time();
        Ok(LedgerMetadata {
            digest: self.digest,
            password: Some(self.password.clone()),
            custom: self.custom.clone(),
            format: self.format,
            created: since_epoch.as_millis().try_into().ok(),
            creator_token: (self.format == MetadataFormat::V3).then(|| fastrand::i64(1..)),
            ..LedgerMetadata::new(LedgerId(0), quorum, ensemble)
        })
    }

    async fn create(self) -> Result<WriteHandle> {
        let template = self.template().await?;
        let (cluster, quorum) = (self.cluster, template.quorum);
        let open_at = cluster.connect_ahead(&template, self.durability).await;
        let ledger = cluster.store.create(&template, self.id).await?;
        tracing::info!(ledger = %ledger.metadata.id, %quorum, "created");
        Ok(WriteHandle::start(cluster, ledger, self.durability, open_at))
    }
}

impl<W: 'static> IntoFuture for CreateLedger<W> {
    type Output = Result<W>;
    type IntoFuture = BoxFuture<'static, Result<W>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { options, wrap } = self;
        async move { options.create().await.map(wrap) }.boxed()
    }
}

impl<W> fmt::Debug for CreateLedger<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { id, quorum, digest, .. } = &self.options;
        f.debug_struct("CreateLedger")
            .field("id", id)
            .field("quorum", quorum)
            .field("digest", digest)
            .finish_non_exhaustive()
    }
}
