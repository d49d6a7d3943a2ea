//! Finding the znodes whose ACL allows more than their parent's, and tightening those ACLs.

use std::collections::BTreeSet;
use std::sync::Arc;

use curator_framework::{Acl, Curator, ErrorKind, Identity, Permissions, ZPath, unless};
use futures::future::{ok, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::Admin;
use crate::metadata::Folder;
use crate::{Error, Result};

const NODES_AT_ONCE: usize = 64;

/// A node whose ACL allows something that the ACL above it does not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenNode {
    /// The node.
    pub path: ZPath,
    /// The nearest ancestor that is not an open node itself.
    pub above: ZPath,
    /// Whether [`Admin::close_nodes`] closes it. Otherwise a person has to decide, because closing
    /// it could lock out a user who needs it.
    pub can_be_closed: bool,
}

/// A node and its ACL. The nodes below it should allow no more than this ACL does.
struct NodeAcl {
    path: ZPath,
    acl: Vec<Acl>,
}

impl NodeAcl {
    /// Reads a node's ACL, and whether it has children. `None` if the node does not exist. A node
    /// that may not be read is treated as allowing nothing.
    async fn read(zk: &Curator, path: ZPath) -> Result<Option<(Self, bool)>> {
        match zk.get_acl(&path).await {
            Ok((acl, stat)) => Ok(Some((Self { path, acl }, stat.num_children > 0))),
            Err(error) if error.kind() == ErrorKind::NoAuth => {
                Ok(Some((Self { path, acl: Vec::new() }, false)))
            }
            Err(error) if error.kind() == ErrorKind::NoNode => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn allowed(&self, identity: &Identity) -> Permissions {
        let applies =
            |entry: &&Acl| entry.identity == Identity::ANYONE || is_same(&entry.identity, identity);
        self.acl.iter().filter(applies).map(|entry| entry.permissions).collect()
    }

    fn covers(&self, entry: &Acl) -> bool {
        self.allowed(&entry.identity).contains(entry.permissions)
    }

    /// Whether everyone who may create a child here could still use that child if it had this same
    /// ACL.
    fn serves_its_creators(&self) -> bool {
        let mut creators = (self.acl.iter().map(|entry| self.allowed(&entry.identity)))
            .filter(|allowed| allowed.contains(Permissions::CREATE))
            .peekable();
        creators.peek().is_some()
            && creators.all(|allowed| allowed.contains(Permissions::ALL - Permissions::ADMIN))
    }

    fn judge(&self, node: &Self) -> Option<OpenNode> {
        let mut excess = node.acl.iter().filter(|entry| !self.covers(entry)).peekable();
        excess.peek()?;
        let can_be_closed =
            excess.any(|entry| entry.identity == Identity::ANYONE) && self.serves_its_creators();
        Some(OpenNode { path: node.path.clone(), above: self.path.clone(), can_be_closed })
    }
}

/// Whether two identities are the same. Without the admin permission, a session sees a digest
/// user's hash as `x`, so only the user names are compared then.
fn is_same(one: &Identity, other: &Identity) -> bool {
    let hides = |hidden: &Identity, full: &Identity| {
        let user = hidden.id.strip_suffix('x').filter(|user| user.ends_with(':'));
        hidden.scheme == "digest" && user.is_some_and(|user| full.id.starts_with(user))
    };
    one.scheme == other.scheme && (one.id == other.id || hides(one, other) || hides(other, one))
}

impl Admin {
    /// The nodes under the cluster's root, and those of its logs, that are more open than the node
    /// above them. Nothing is changed.
    pub fn open_nodes(&self) -> impl Stream<Item = Result<OpenNode>> + Send + Unpin + use<> {
        let admin = self.clone();
        let start = async move {
            let (zk, root) = (admin.cluster.zk.clone(), ZPath::new(&admin.cluster.root)?);
            let root = Arc::new(NodeAcl { acl: zk.get_acl(&root).await?.0, path: root });
            let is_secured = root.allowed(&Identity::ANYONE) != Permissions::ALL;
            let mut trees = vec![below(zk.clone(), root.path.clone(), root)];
            let mut seen = BTreeSet::new();
            for log in admin.named_logs().await? {
                trees.push(around_log(&zk, log.path(), is_secured, &mut seen).await?);
            }
            Ok::<_, Error>(stream::iter(trees).flatten())
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Closes the [open nodes](Self::open_nodes) that can be closed safely, and counts them.
    ///
    /// Such a node loses its ACL entry for `world:anyone`, and gains the entries of its
    /// [ancestor](OpenNode::above). Its entries for named users stay. So whoever may use the
    /// ancestor can still use the node.
    ///
    /// # Errors
    ///
    /// [`Error::HiddenAcl`] if the session may not see the whole ACL that it has to copy.
    ///
    /// # Cancel safety
    ///
    /// Nodes that were closed stay closed, and the next call does the rest.
    pub async fn close_nodes(&self) -> Result<u64> {
        let meter = self.observer.begin("closing nodes", 0);
        let closable = self.open_nodes().try_filter(|node| std::future::ready(node.can_be_closed));
        let admin = self.clone();
        let closed = closable.map_ok(move |node| admin.clone().close_node(node));
        let count = |count, is_changed: bool| {
            meter.advance(1, 0);
            ok(count + u64::from(is_changed))
        };
        closed.try_buffer_unordered(NODES_AT_ONCE).try_fold(0, count).await
    }

    async fn close_node(self, OpenNode { path, above, .. }: OpenNode) -> Result<bool> {
        let zk = &self.cluster.zk;
        let inherited = Folder::at(zk, &above).await?.acl(&path)?;
        while let Some((mut acl, stat)) = unless(ErrorKind::NoNode, zk.get_acl(&path).await)? {
            acl.retain(|entry| entry.identity != Identity::ANYONE && !inherited.contains(entry));
            let set = zk.set_acl(&path, [inherited.clone(), acl].concat()).version(stat.aversion);
            match set.await {
                Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {
                }
                set => return Ok(set.map(|_| true)?),
            }
        }
        Ok(false)
    }
}

/// Finds the open nodes of a log. If the cluster's root is secured, it also checks the log's
/// ancestors that are not in `seen`.
async fn around_log(
    zk: &Curator,
    log: &ZPath,
    is_secured: bool,
    seen: &mut BTreeSet<ZPath>,
) -> Result<BoxStream<'static, Result<OpenNode>>> {
    let levels = std::iter::successors(Some(log.clone()), ZPath::parent);
    let levels = try_join_all(levels.map(|level| NodeAcl::read(zk, level))).await?;
    let levels: Vec<_> = levels.into_iter().flatten().map(|(level, _)| Arc::new(level)).collect();
    let mut open = Vec::new();
    // Other programs may rely on a folder's ACL, so a folder is only reported.
    for pair in levels.get(1..).unwrap_or_default().windows(2).rev() {
        if is_secured && seen.insert(pair[0].path.clone()) {
            let judged = pair[1].judge(&pair[0]);
            open.extend(judged.map(|node| OpenNode { can_be_closed: false, ..node }));
        }
    }
    let [own, parent, ..] = &levels[..] else { return Ok(stream::empty().boxed()) };
    let mut limit = own;
    if let Some(node) = parent.judge(own) {
        let stat = zk.exists(log).await?;
        let is_only_log = stat.is_some_and(|stat| stat.data_length == 0 && stat.num_children == 1);
        open.push(OpenNode { can_be_closed: node.can_be_closed && is_only_log, ..node });
        limit = parent;
    }
    let head = among(zk.clone(), vec![log.child(crate::log::HEAD)?], limit.clone());
    Ok(stream::iter(open).map(Ok).chain(head).boxed())
}

fn below(zk: Curator, path: ZPath, limit: Arc<NodeAcl>) -> BoxStream<'static, Result<OpenNode>> {
    let list = async move {
        let mut names = match zk.children(&path).await {
            Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth) => vec![],
            children => children?.names,
        };
        names.sort_unstable();
        let children = names.iter().map(|name| path.child(name)).collect::<Result<_, _>>()?;
        Ok::<_, Error>(among(zk, children, limit))
    };
    stream::once(list).try_flatten().boxed()
}

/// Finds the open nodes among `siblings` and their descendants.
fn among(
    zk: Curator,
    siblings: Vec<ZPath>,
    limit: Arc<NodeAcl>,
) -> BoxStream<'static, Result<OpenNode>> {
    let reader = zk.clone();
    let read = move |path| {
        let zk = reader.clone();
        async move { NodeAcl::read(&zk, path).await }
    };
    let judge = move |(node, has_children): (NodeAcl, bool)| {
        let (open, path) = (limit.judge(&node), node.path.clone());
        let limit = if open.is_some() { limit.clone() } else { Arc::new(node) };
        let inner = has_children.then(|| below(zk.clone(), path, limit));
        stream::iter(open).map(Ok).chain(stream::iter(inner).flatten())
    };
    let nodes = stream::iter(siblings).map(read).buffered(NODES_AT_ONCE).try_filter_map(ok);
    nodes.map_ok(judge).try_flatten().boxed()
}
