//! Opening and creating a namespace.

use std::fmt;

use curator_framework::{Curator, ErrorKind, Node, ZPath};
use futures::future::join;

use super::format::Binding;
use super::{DlogError, NamespaceUri};
use crate::log::commit;
use crate::metadata::{Folder, get_fresh, get_or_none};
use crate::{Error, LedgerClient, LedgerClientBuilder, MetadataUri, Result};

/// A znode with streams below it, and a *binding* that says which BookKeeper cluster has their
/// ledgers. Clones share their connections.
#[derive(Clone)]
pub struct Namespace {
    /// The ZooKeeper of the streams. That of the ledgers may be another.
    pub(super) zk: Curator,
    pub(super) client: LedgerClient,
    pub(super) first_segment: u64,
    path: ZPath,
}

impl Namespace {
    /// Opens the namespace at a URI such as `distributedlog://zk1:2181;zk2:2181/streams`.
    ///
    /// # Errors
    ///
    /// [`DlogError::NoNamespace`] if neither that znode nor one above it has a binding.
    #[doc(alias = "NamespaceBuilder")]
    pub async fn connect(uri: impl AsRef<str>) -> Result<Self> {
        let uri = uri.as_ref();
        Self::connect_with(&uri.parse()?, LedgerClient::builder(), plain_session).await
    }

    /// Like [`connect`](Self::connect), with settings for the bookies, and with ZooKeeper sessions
    /// that `session` makes, such as ones with credentials.
    ///
    /// `session` is called with a connect string, once for each ZooKeeper ensemble that is needed.
    /// The first is that of `uri`. The binding may name others for the streams and for the ledgers.
    pub async fn connect_with<E: From<Error>, F: Future<Output = Result<Curator, E>>>(
        uri: &NamespaceUri,
        bookies: LedgerClientBuilder,
        session: impl Fn(String) -> F,
    ) -> Result<Self, E> {
        let first = session(uri.hosts.clone()).await?.unpinned();
        let binding = resolve(&first, &uri.path).await?;
        let stream_hosts = binding.stream_hosts.unwrap_or_else(|| uri.hosts.clone());
        let zk = match &stream_hosts {
            hosts if *hosts == uri.hosts => first.clone(),
            hosts => session(hosts.clone()).await?.unpinned(),
        };
        let for_ledgers = match binding.ledger_hosts {
            hosts if hosts == stream_hosts => zk.clone(),
            hosts if hosts == uri.hosts => first,
            hosts => session(hosts).await?,
        };
        let client = bookies.build(&for_ledgers, &binding.ledger_root).await?;
        Ok(Self { zk, client, first_segment: binding.first_segment, path: uri.path.clone() })
    }

    /// Makes a namespace whose ledgers go to the cluster at `ledger_uri`, and opens it. If it exists
    /// with that very binding, it is only opened.
    ///
    /// # Errors
    ///
    /// [`DlogError::PathInUse`] if the znode has other data, or has children and no data.
    #[doc(alias = "bind")]
    pub async fn create(uri: impl AsRef<str>, ledger_uri: impl AsRef<str>) -> Result<Self> {
        let uri = uri.as_ref();
        let ledger_uri = ledger_uri.as_ref();
        Self::create_with(
            &uri.parse()?,
            &ledger_uri.parse()?,
            LedgerClient::builder(),
            plain_session,
        )
        .await
    }

    /// Like [`create`](Self::create), with the settings of [`connect_with`](Self::connect_with).
    pub async fn create_with<E: From<Error>, F: Future<Output = Result<Curator, E>>>(
        uri: &NamespaceUri,
        cluster: &MetadataUri,
        bookies: LedgerClientBuilder,
        session: impl Fn(String) -> F,
    ) -> Result<Self, E> {
        let zk = session(uri.hosts.clone()).await?.unpinned();
        let for_ledgers = match cluster.hosts == uri.hosts {
            true => zk.clone(),
            false => session(cluster.hosts.clone()).await?,
        };
        // The cluster comes first, so that a mistake in its URI is not stored.
        let client = bookies.build_for(&for_ledgers, cluster).await?;
        let binding = Binding {
            ledger_hosts: cluster.hosts.clone(),
            ledger_root: cluster.root.clone(),
            stream_hosts: None,
            first_segment: 1,
        };
        let first_segment = bind(&zk, uri, &binding).await?.first_segment;
        Ok(Self { zk, client, first_segment, path: uri.path.clone() })
    }

    /// The namespace's znode.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// The client of the cluster that has the ledgers.
    pub fn ledgers(&self) -> &LedgerClient {
        &self.client
    }

    /// Closes the ZooKeeper sessions of the streams and the ledgers, for all clones. Close the
    /// writers first.
    pub async fn close(&self) {
        join(self.zk.close(), self.client.zookeeper().close()).await;
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Namespace").field("path", &self.path).finish_non_exhaustive()
    }
}

async fn plain_session(hosts: String) -> Result<Curator> {
    Ok(Curator::builder(hosts).connect().await?)
}

/// The binding in the nearest znode at or above `path` that has data.
async fn resolve(zk: &Curator, path: &ZPath) -> Result<Binding> {
    zk.sync("/").await?;
    let mut level = Some(path.clone());
    while let Some(at) = level {
        if let Some(node) = get_or_none(zk, &at).await?.filter(|node| !node.data.is_empty()) {
            return Binding::decode(&node.data)
                .map_err(|reason| Error::BadMetadata { path: at.to_string(), reason });
        }
        level = at.parent();
    }
    Err(DlogError::NoNamespace { path: path.to_string() }.into())
}

/// Stores `binding`, unless the znode already has a binding for the same servers. Returns the
/// binding that the znode has afterwards.
async fn bind(zk: &Curator, uri: &NamespaceUri, binding: &Binding) -> Result<Binding> {
    let (path, parent) = (&uri.path, uri.path.parent().expect("a namespace is not the root"));
    let in_use = |reason: String| DlogError::PathInUse { path: path.to_string(), reason };
    loop {
        let (change, folder) = (zk.transaction().uncompressed(), Folder::at(zk, &parent).await?);
        let change = match get_fresh(zk, path).await? {
            None => folder.make_in(change)?.op(folder.op(path, binding.encode())?),
            Some(Node { data, .. }) if !data.is_empty() => {
                let found = Binding::decode(&data).map_err(in_use)?;
                let stream_hosts = found.stream_hosts.as_ref().unwrap_or(&uri.hosts);
                let Binding { ledger_hosts, ledger_root, .. } = &found;
                if (ledger_hosts, ledger_root, stream_hosts)
                    == (&binding.ledger_hosts, &binding.ledger_root, &uri.hosts)
                {
                    return Ok(found);
                }
                return Err(in_use(format!(
                    "it is one already, with its streams on {stream_hosts} and its ledgers at \
                     zk://{ledger_hosts}{ledger_root}"
                ))
                .into());
            }
            // The children may be streams that use a binding further up. A new binding here would
            // point them at the wrong cluster.
            Some(Node { stat, .. }) if stat.num_children > 0 => {
                return Err(in_use("it has children".into()).into());
            }
            Some(Node { stat, .. }) => change.set_if(path, binding.encode(), stat.version),
        };
        if let Err(error) = commit(zk, change).await
            && !matches!(error.kind(), ErrorKind::NodeExists | ErrorKind::BadVersion)
        {
            return Err(error.into());
        }
    }
}
