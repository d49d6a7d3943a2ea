//! Quotas, in the nodes that the servers and ZooKeeper's own shell use.
//!
//! The quota of `/a/b` is the node `/zookeeper/quota/a/b` with two children. One holds the limits,
//! and the servers keep the usage in the other.
//!
//! Each change here reads those nodes, and then writes in one transaction that names the versions
//! which it read. After a lost reply it starts again from the reading, so no change is applied
//! twice.

use super::persist;
use crate::{
    CreateMode, Curator, Deadline, Error, ErrorKind, NewNode, Node, Op, Outcome, Result, Session,
    Version, ZPath, unless,
};

const QUOTAS: &str = "/zookeeper/quota";
const LIMITS: &str = "zookeeper_limits";
const USAGE: &str = "zookeeper_stats";

/// How large a tree may grow, counting its top node.
///
/// A server acts on limits only if it has `enforceQuota=true`. It then refuses a write that would
/// pass a hard limit, and logs a warning at a soft one. It compares each write only with what is
/// already committed, so a transaction or several writes in flight can together pass the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The soft limit on nodes.
    pub nodes: Option<u64>,
    /// The soft limit on bytes of data.
    pub bytes: Option<u64>,
    /// The hard limit on nodes.
    pub hard_nodes: Option<u64>,
    /// The hard limit on bytes of data.
    pub hard_bytes: Option<u64>,
}

/// The limits of a tree, and how much of them is used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// The top of the tree as the servers know it, with any chroot and namespace.
    pub path: ZPath,
    /// The limits.
    pub limits: Limits,
    /// The nodes in the tree.
    pub nodes: u64,
    /// The bytes of their data.
    pub bytes: u64,
}

/// The quota that covers `path`: its own, or that of an ancestor.
///
/// # Errors
/// Those of any read.
pub async fn quota_of(zk: &Curator, path: impl AsRef<str>) -> Result<Option<Quota>> {
    let path = &zk.server_path(path)?;
    persist(zk, |session, deadline| async move { Book { session, deadline }.covering(path).await })
        .await
}

/// The quotas at and below `path`, in the order of a walk.
///
/// # Errors
/// Those of any read.
pub async fn quotas(zk: &Curator, path: impl AsRef<str>) -> Result<Vec<Quota>> {
    let path = &zk.server_path(path)?;
    persist(zk, |session, deadline| async move { Book { session, deadline }.within(path).await })
        .await
}

/// Sets those of `limits` that are given, and keeps the others that `path` has.
///
/// # Errors
/// [`ErrorKind::NoNode`] if `path` does not exist. [`ErrorKind::NodeExists`] if an ancestor or a
/// descendant has a quota, as the servers count each node against one quota only.
pub async fn set_quota(zk: &Curator, path: impl AsRef<str>, limits: Limits) -> Result<()> {
    let path = &zk.server_path(path)?;
    let invalid = |why| Err(Error::not_sent(ErrorKind::InvalidArgument, why));
    if path.is_root() || path.is_within(&ZPath::new("/zookeeper")?) {
        return invalid("the root and the servers' own /zookeeper can have no quota");
    }
    let Limits { nodes, bytes, hard_nodes, hard_bytes } = limits;
    // The servers read each limit into a Java `long`, and fail at every write if it does not fit.
    if [nodes, bytes, hard_nodes, hard_bytes].iter().flatten().any(|&n| i64::try_from(n).is_err()) {
        return invalid("a limit must be below 2^63");
    }
    persist(
        zk,
        |session, deadline| async move { Book { session, deadline }.set(path, limits).await },
    )
    .await
}

/// Removes the quota of `path` itself, and says whether it had one.
///
/// # Errors
/// Those of any write.
pub async fn remove_quota(zk: &Curator, path: impl AsRef<str>) -> Result<bool> {
    let covering = quota_of(zk, &path).await?;
    let path = &zk.server_path(path)?;
    if covering.is_none_or(|quota| quota.path != *path) {
        return Ok(false);
    }
    persist(zk, |session, deadline| async move { Book { session, deadline }.remove(path).await })
        .await?;
    Ok(true)
}

/// Reads and writes the quota nodes, within one session.
struct Book {
    session: Session,
    deadline: Deadline,
}

impl Book {
    async fn covering(&self, path: &ZPath) -> Result<Option<Quota>> {
        for path in ancestry(path) {
            if let Some(quota) = self.quota(path).await? {
                return Ok(Some(quota));
            }
        }
        Ok(None)
    }

    async fn within(&self, top: &ZPath) -> Result<Vec<Quota>> {
        let (mut found, mut paths) = (Vec::new(), vec![top.clone()]);
        while let Some(path) = paths.pop() {
            let mut names = self.names(&folder(&path)?).await?.unwrap_or_default();
            names.sort_unstable();
            for name in names.iter().rev().filter(|name| ![LIMITS, USAGE].contains(&name.as_str()))
            {
                paths.push(path.child(name)?);
            }
            if names.iter().any(|name| name == LIMITS) {
                found.extend(self.quota(path).await?);
            }
        }
        Ok(found)
    }

    async fn set(&self, path: &ZPath, new: Limits) -> Result<()> {
        self.session.barrier().until(self.deadline).await?;
        let node = folder(path)?.child(LIMITS)?;
        if let Some(stored) = self.get(&node).await? {
            let old = decode(&stored);
            let merged = Limits {
                nodes: new.nodes.or(old.nodes),
                bytes: new.bytes.or(old.bytes),
                hard_nodes: new.hard_nodes.or(old.hard_nodes),
                hard_bytes: new.hard_bytes.or(old.hard_bytes),
            };
            let set = Op::Set(node, encode(merged).into(), stored.stat.version.into());
            return self.commit(if merged == old { vec![] } else { vec![set] }).await;
        }
        let exists = self.session.exists(path).until(self.deadline).await;
        if let Some(None) = unless(ErrorKind::NoAuth, exists)? {
            return Err(Error::new(ErrorKind::NoNode, Outcome::NotSent).with_path(path.clone()));
        }
        if let Some(other) = self.covering(path).await?.or(self.within(path).await?.pop()) {
            let why = format!("{} has a quota, and quotas cannot be nested", other.path);
            return Err(Error::not_sent(ErrorKind::NodeExists, why));
        }
        let mut ops = Vec::new();
        for ancestor in ancestry(path) {
            if self.names(&folder(&ancestor)?).await?.is_none() {
                ops.insert(0, create(&folder(&ancestor)?, String::new())?);
            }
        }
        ops.push(create(&node, encode(new))?);
        // The servers count the tree when this node is created.
        ops.push(create(&folder(path)?.child(USAGE)?, "count=0,bytes=0".into())?);
        self.commit(ops).await
    }

    async fn remove(&self, path: &ZPath) -> Result<()> {
        self.session.barrier().until(self.deadline).await?;
        let node = folder(path)?.child(LIMITS)?;
        let Some(stored) = self.get(&node).await? else { return Ok(()) };
        let mut ops = vec![Op::Delete(node, stored.stat.version.into())];
        let usage = folder(path)?.child(USAGE)?;
        ops.extend(self.get(&usage).await?.map(|_| Op::Delete(usage, Version::Any)));
        // Folders that this leaves empty go too.
        let mut going = ops.len();
        for ancestor in ancestry(path) {
            let folder = folder(&ancestor)?;
            if self.names(&folder).await?.is_none_or(|names| names.len() != going) {
                break;
            }
            ops.push(Op::Delete(folder, Version::Any));
            going = 1;
        }
        self.commit(ops).await
    }

    async fn quota(&self, path: ZPath) -> Result<Option<Quota>> {
        let Some(limits) = self.get(&folder(&path)?.child(LIMITS)?).await? else { return Ok(None) };
        let used = self.get(&folder(&path)?.child(USAGE)?).await?;
        let used = used.as_ref().map(decode).unwrap_or_default();
        let (nodes, bytes) = (used.nodes.unwrap_or(0), used.bytes.unwrap_or(0));
        Ok(Some(Quota { path, limits: decode(&limits), nodes, bytes }))
    }

    async fn get(&self, path: &ZPath) -> Result<Option<Node>> {
        unless(ErrorKind::NoNode, self.session.get(path).until(self.deadline).await)
    }

    async fn names(&self, path: &ZPath) -> Result<Option<Vec<String>>> {
        let listed = self.session.children(path).until(self.deadline).await;
        Ok(unless(ErrorKind::NoNode, listed)?.map(|children| children.names))
    }

    async fn commit(&self, ops: Vec<Op>) -> Result<()> {
        if !ops.is_empty() {
            let committed = self.session.multi(ops).until(self.deadline).await;
            committed.map_err(|error| error.with_operation(None))?;
        }
        Ok(())
    }
}

/// `path` and its ancestors, nearest first, without the root.
fn ancestry(path: &ZPath) -> Vec<ZPath> {
    std::iter::successors(Some(path.clone()), ZPath::parent)
        .filter(|path| !path.is_root())
        .collect()
}

fn folder(path: &ZPath) -> Result<ZPath> {
    Ok(ZPath::new(QUOTAS)?.join(path))
}

fn create(path: &ZPath, data: String) -> Result<Op> {
    let mut node = NewNode::new(path, CreateMode::Persistent)?;
    node.data = data.into();
    Ok(Op::Create(node))
}

/// The text of a limits node. The extra `=` is deliberate: it lets servers before 3.7 read the soft
/// limits and ignore the hard ones, which they do not know.
fn encode(limits: Limits) -> String {
    let number = |limit: Option<u64>| limit.map_or("-1".into(), |limit| limit.to_string());
    let [nodes, bytes, hard_nodes, hard_bytes] =
        [limits.nodes, limits.bytes, limits.hard_nodes, limits.hard_bytes].map(number);
    format!("count={nodes},bytes={bytes}=;byteHardLimit={hard_bytes};countHardLimit={hard_nodes}")
}

/// The usage has the same form as the soft limits. -1 stands for no limit.
fn decode(node: &Node) -> Limits {
    let text = String::from_utf8_lossy(&node.data);
    let number = |name: &str| {
        let mut values = text.split([',', ';']).filter_map(|pair| pair.split_once('='));
        values.find(|(key, _)| *key == name)?.1.trim_end_matches('=').parse().ok()
    };
    Limits {
        nodes: number("count"),
        bytes: number("bytes"),
        hard_nodes: number("countHardLimit"),
        hard_bytes: number("byteHardLimit"),
    }
}
