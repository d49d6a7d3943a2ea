//! Finding the znodes whose ACL allows more than their parent's, and tightening those ACLs.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use curator_framework::{Acl, Curator, ErrorKind, Identity, Permissions, ZPath, unless};
use futures::future::{ok, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::Admin;
use super::logs::LOGS_AT_ONCE;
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
            let mut steps = vec![Step::List { path: root.path.clone(), limit: root }];
            let mut seen = BTreeSet::new();
            for logs in admin.named_logs().await?.chunks(LOGS_AT_ONCE) {
                let levels = try_join_all(logs.iter().map(|log| read_upwards(&zk, log.path())));
                for (log, levels) in logs.iter().zip(levels.await?) {
                    steps
                        .extend(around_log(&zk, log.path(), &levels, is_secured, &mut seen).await?);
                }
            }
            Ok::<_, Error>(walk(zk, steps))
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

/// The ACLs of `path` and of its ancestors, the root last.
async fn read_upwards(zk: &Curator, path: &ZPath) -> Result<Vec<Arc<NodeAcl>>> {
    let levels = std::iter::successors(Some(path.clone()), ZPath::parent);
    let levels = try_join_all(levels.map(|level| NodeAcl::read(zk, level))).await?;
    Ok(levels.into_iter().flatten().map(|(level, _)| Arc::new(level)).collect())
}

/// The steps that find the open nodes of a log, given its `levels` from [`read_upwards`]. If the
/// cluster's root is secured, it also checks the log's ancestors that are not in `seen`.
async fn around_log(
    zk: &Curator,
    log: &ZPath,
    levels: &[Arc<NodeAcl>],
    is_secured: bool,
    seen: &mut BTreeSet<ZPath>,
) -> Result<Vec<Step>> {
    let mut open = Vec::new();
    // Other programs may rely on a folder's ACL, so a folder is only reported.
    for pair in levels.get(1..).unwrap_or_default().windows(2).rev() {
        if is_secured && seen.insert(pair[0].path.clone()) {
            let judged = pair[1].judge(&pair[0]);
            open.extend(judged.map(|node| OpenNode { can_be_closed: false, ..node }));
        }
    }
    let [own, parent, ..] = levels else { return Ok(Vec::new()) };
    let mut limit = own;
    if let Some(node) = parent.judge(own) {
        let stat = zk.exists(log).await?;
        let is_only_log = stat.is_some_and(|stat| stat.data_length == 0 && stat.num_children == 1);
        open.push(OpenNode { can_be_closed: node.can_be_closed && is_only_log, ..node });
        limit = parent;
    }
    let head = Step::Judge { path: log.child(crate::log::HEAD)?, limit: limit.clone() };
    Ok(open.into_iter().map(Step::Report).chain([head]).collect())
}

/// A piece of the search for open nodes. `limit` is the nearest ancestor that is not open itself.
enum Step {
    /// Compares a node's ACL with `limit`.
    Judge { path: ZPath, limit: Arc<NodeAcl> },
    /// Lists a node's children, which are then compared with `limit`.
    List { path: ZPath, limit: Arc<NodeAcl> },
    /// An open node, which is reported once all steps before it are done.
    Report(OpenNode),
}

impl Step {
    /// Sends this step's request, and returns the steps that take its place.
    async fn take(self, zk: &Curator) -> Result<Vec<Self>> {
        match self {
            Self::Judge { path, limit } => {
                let Some((node, has_children)) = NodeAcl::read(zk, path).await? else {
                    return Ok(Vec::new());
                };
                let (open, path) = (limit.judge(&node), node.path.clone());
                let limit = if open.is_some() { limit } else { Arc::new(node) };
                let list = has_children.then_some(Self::List { path, limit });
                Ok(open.map(Self::Report).into_iter().chain(list).collect())
            }
            Self::List { path, limit } => {
                let mut names = match zk.children(&path).await {
                    Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth) => {
                        Vec::new()
                    }
                    children => children?.names,
                };
                names.sort_unstable();
                let judge =
                    |name| Ok(Self::Judge { path: path.child(name)?, limit: limit.clone() });
                names.into_iter().map(judge).collect()
            }
            Self::Report(_) => Ok(vec![self]),
        }
    }
}

/// The open nodes that `steps` lead to, parents before their children and siblings by name.
///
/// The first steps of the queue are taken together, even if they belong to different subtrees. So
/// many small subtrees, such as the cursors of a log, share their round trips.
fn walk(zk: Curator, steps: Vec<Step>) -> BoxStream<'static, Result<OpenNode>> {
    let next = |(zk, mut steps): (Curator, VecDeque<Step>)| async move {
        while let Some(first) = steps.pop_front() {
            if let Step::Report(node) = first {
                return Ok(Some((node, (zk, steps))));
            }
            let others = steps.drain(..steps.len().min(NODES_AT_ONCE - 1));
            let taken = try_join_all([first].into_iter().chain(others).map(|step| step.take(&zk)));
            for step in taken.await?.into_iter().flatten().rev() {
                steps.push_front(step);
            }
        }
        Ok(None)
    };
    stream::try_unfold((zk, steps.into()), next).boxed()
}
