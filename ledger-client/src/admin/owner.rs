//! Recognises the znodes that ledgers depend on, so that tools for plain znodes leave them alone.

use curator_framework::{Curator, ErrorKind, Reply, Session, ZPath};

use super::root::{IDENTITY_NODES, is_service_node};
use crate::Result;

/// How many nodes are listed at once.
const BATCH: usize = 512;

/// A tree of znodes that owns ledgers. Deleting the znodes directly would lose or leak those
/// ledgers. Copying them would give the same ledgers two owners.
///
/// Each path is the full path on the servers, including any chroot and namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LedgerOwner {
    /// The root of a BookKeeper cluster.
    Cluster(ZPath),
    /// A log of this crate.
    Log(ZPath),
    /// A stream of DistributedLog.
    Stream(ZPath),
}

impl LedgerOwner {
    /// The owner that the node at `path` is a part of. It may lie above the client's chroot.
    ///
    /// Unrelated nodes under a cluster's root or a log's path do not count as part of it. Nodes
    /// that this client may not read are skipped.
    pub async fn around(zk: &Curator, path: &ZPath) -> Result<Option<Self>> {
        let mut part = base(zk).join(path);
        while let Some(parent) = part.parent() {
            if is_owners_name(part.name())
                && let Some(owner) = at(zk, &parent, &names(zk, &parent).await?).await?
                && owner.has_child(part.name())
            {
                return Ok(Some(owner));
            }
            part = parent;
        }
        Ok(None)
    }

    /// Like [`around`](Self::around), but it also finds an owner at `path` or anywhere below it.
    pub async fn touching(zk: &Curator, path: &ZPath) -> Result<Option<Self>> {
        if let Some(owner) = Self::around(zk, path).await? {
            return Ok(Some(owner));
        }
        // An owner is recognised by the names of its children, so the search stops before it lists
        // a cluster's ledgers.
        let mut unlisted = vec![path.clone()];
        while !unlisted.is_empty() {
            let paths = unlisted.split_off(unlisted.len().saturating_sub(BATCH));
            for (path, listing) in paths.iter().zip(zk.children_many(&paths).await?) {
                let names = readable(listing)?.unwrap_or_default();
                if let Some(owner) = at(zk, &base(zk).join(path), &names).await? {
                    return Ok(Some(owner));
                }
                for name in names {
                    unlisted.push(path.child(&name)?);
                }
            }
        }
        Ok(None)
    }

    fn has_child(&self, name: &str) -> bool {
        match self {
            Self::Cluster(_) => is_clusters_name(name),
            Self::Log(_) => name == LOG_HEAD,
            Self::Stream(_) => name == STREAM_FOLDER,
        }
    }
}

const LOG_HEAD: &str = "_log";
const LOG_MAGIC: &[u8] = b"curator-log ";
const STREAM_FOLDER: &str = "<default>";

fn is_owners_name(name: &str) -> bool {
    is_clusters_name(name) || [LOG_HEAD, STREAM_FOLDER].contains(&name)
}

fn is_clusters_name(name: &str) -> bool {
    let is_level = name.strip_prefix('L').unwrap_or(name).bytes().all(|byte| byte.is_ascii_digit());
    is_level || is_service_node(name) || IDENTITY_NODES.contains(&name)
}

/// The owner whose top node is at the servers' `path`, and has children of these names.
async fn at(zk: &Curator, path: &ZPath, children: &[String]) -> Result<Option<LedgerOwner>> {
    let has = |name: &str| children.iter().any(|child| child == name);
    // Pulsar's clusters have no `LAYOUT`, and very old ones have no `INSTANCEID`.
    let identities = IDENTITY_NODES.into_iter().filter(|name| has(name)).count();
    if identities == 2 || identities == 1 && (has("available") || has("cookies")) {
        return Ok(Some(LedgerOwner::Cluster(path.clone())));
    }
    if has(LOG_HEAD) {
        let head = path.child(LOG_HEAD)?;
        if read(zk, &head, Session::get).await?.is_some_and(|head| head.data.starts_with(LOG_MAGIC))
        {
            return Ok(Some(LedgerOwner::Log(path.clone())));
        }
    }
    let is_stream = has(STREAM_FOLDER)
        && names(zk, &path.child(STREAM_FOLDER)?).await?.iter().any(|name| name == "ledgers");
    Ok(is_stream.then(|| LedgerOwner::Stream(path.clone())))
}

fn base(zk: &Curator) -> ZPath {
    zk.client().settings().chroot.join(zk.namespace())
}

/// The children of the node at the servers' `path`.
async fn names(zk: &Curator, path: &ZPath) -> Result<Vec<String>> {
    let children = read(zk, path, Session::children).await?;
    Ok(children.map(|children| children.names).unwrap_or_default())
}

async fn read<T>(
    zk: &Curator,
    path: &ZPath,
    ask: fn(&Session, &ZPath) -> Reply<T>,
) -> Result<Option<T>> {
    let deadline = zk.default_deadline();
    let attempt = |session: Session| ask(&session.without_chroot(), path).until(deadline);
    readable(zk.client().retry().run(attempt).await)
}

fn readable<T>(read: curator_framework::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth) => Ok(None),
        read => Ok(Some(read?)),
    }
}
