//! Finding the logs of a cluster.

use curator_framework::{Curator, ErrorKind, ZPath};
use futures::stream;
use futures::{Stream, StreamExt, TryStreamExt};

use super::format::{FormatError, Head};
use super::{HEAD, Log};
use crate::metadata::get_or_none;
use crate::{Error, LedgerClient, LedgerMetadata, Result};

/// How many nodes are listed at once.
const BATCH: usize = 256;

impl LedgerClient {
    /// This cluster's logs at `path` or below it, in no fixed order. It asks no bookie, so it finds
    /// damaged logs too.
    ///
    /// It lists every znode under `path`, except the ledgers' metadata and the logs' own znodes. It
    /// skips znodes that this client may not read.
    ///
    /// # Errors
    ///
    /// ZooKeeper's, if `path` itself cannot be listed.
    pub fn logs<P: AsRef<str>>(
        &self,
        path: P,
    ) -> impl Stream<Item = Result<Log>> + Send + Unpin + use<P> {
        let (client, top) = (self.clone(), ZPath::new(path.as_ref()));
        let start = async move {
            let top = top?;
            client.zookeeper().sync("/").await?;
            client.zookeeper().children(&top).await?;
            let cluster = client.instance_id().await?;
            let step = move |mut unlisted: Vec<ZPath>| {
                let (client, cluster) = (client.clone(), cluster.clone());
                async move {
                    if unlisted.is_empty() {
                        return Ok::<_, Error>(None);
                    }
                    let logs = client.search(&cluster, &mut unlisted).await?;
                    Ok(Some((stream::iter(logs).map(Ok), unlisted)))
                }
            };
            Ok::<_, Error>(stream::try_unfold(vec![top], step).try_flatten())
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Lists a batch of the `unlisted` nodes, adds their children to `unlisted`, and returns the
    /// logs among the batch.
    async fn search(&self, cluster: &str, unlisted: &mut Vec<ZPath>) -> Result<Vec<Log>> {
        let (zk, mut logs) = (self.zookeeper(), Vec::new());
        let paths = unlisted.split_off(unlisted.len().saturating_sub(BATCH));
        for (path, listing) in paths.iter().zip(zk.children_many(&paths).await?) {
            let names = match listing {
                Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth) => {
                    continue;
                }
                listing => listing?,
            };
            for name in names {
                if name == HEAD && !path.is_root() {
                    match has_log(zk, path, cluster).await {
                        Err(Error::ZooKeeper(error)) if error.kind() == ErrorKind::NoAuth => {}
                        is_log => logs.extend(is_log?.then(|| self.log(path)).transpose()?),
                    }
                // Under the cluster's root, nodes with numeric names hold ledger metadata. Skip
                // them.
                } else if path.as_str() != self.root() || name.parse::<u32>().is_err() {
                    unlisted.push(path.child(&name)?);
                }
            }
        }
        Ok(logs)
    }

    /// The logs that `name`, the log path in a ledger's metadata, could refer to. This does not
    /// check whether any of them still lists the ledger.
    ///
    /// `name` is relative to the namespace of the client that wrote the log, which may differ from
    /// ours. That client reached the cluster's root, so its namespace is an ancestor of the root.
    /// Each ancestor is tried.
    pub(crate) async fn logs_named(&self, name: &ZPath) -> Result<Vec<Log>> {
        let (cluster, mut logs) = (self.instance_id().await?, Vec::new());
        for namespace in
            Vec::from_iter(std::iter::successors(ZPath::new(self.root())?.parent(), ZPath::parent))
        {
            let path = namespace.join(name);
            if has_log(self.zookeeper(), &path, &cluster).await? {
                logs.push(self.log(path)?);
            }
        }
        Ok(logs)
    }

    async fn instance_id(&self) -> Result<String> {
        let node = get_or_none(self.zookeeper(), &format!("{}/INSTANCEID", self.root())).await?;
        Ok(node.map(|node| String::from_utf8_lossy(&node.data).into()).unwrap_or_default())
    }
}

impl LedgerMetadata {
    /// The path of the log that this ledger was created for, as that log's writer saw it.
    pub(crate) fn log_name(&self) -> Option<ZPath> {
        self.custom.get("application").filter(|name| *name == "curator-log")?;
        let path = ZPath::new(str::from_utf8(self.custom.get("log")?).ok()?).ok();
        path.filter(|path| !path.is_root())
    }
}

/// Whether there is a log of `cluster` at `path`. A log whose head cannot be decoded counts,
/// because it may belong to this cluster.
async fn has_log(zk: &Curator, path: &ZPath, cluster: &str) -> Result<bool> {
    let Some(node) = get_or_none(zk, &path.child(HEAD)?).await? else { return Ok(false) };
    Ok(match Head::decode(&node.data) {
        Ok(head) => head.cluster == cluster && !head.deleting,
        Err(FormatError::Newer(_)) => true,
        Err(FormatError::Malformed(_)) => Head::is_marked(&node.data),
    })
}
