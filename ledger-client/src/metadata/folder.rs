//! Where new nodes go, and the ACL that they inherit there.

use curator_framework::{
    Acl, Bytes, CreateMode, Curator, ErrorKind, Identity, NewNode, Op, Stat, Transaction, ZPath,
    ops::Create, unless,
};
use futures::future::{join, join_all};

use crate::{Error, Result};

/// A node under which others are about to be created, as ZooKeeper showed it a moment ago.
///
/// ZooKeeper gives a new node whatever ACL its creator names, and clients name the open one by
/// default. So every node that this crate creates gets its ACL here:
///
/// 1. If the session has an ACL provider, and that gives anything but the open ACL, it decides.
/// 2. Otherwise the node gets the ACL of the nearest node above it that exists.
/// 3. Under a cluster's root, folders that are open to all are passed over, up to the root. Earlier
///    releases left such folders in secured clusters.
#[derive(Clone)]
pub(crate) struct Folder {
    zk: Curator,
    path: ZPath,
    /// `None` if the folder does not exist, or may not be read.
    stat: Option<Stat>,
    /// The folder and those above it that do not exist, outermost first.
    missing: Vec<ZPath>,
    /// The ACL that new nodes inherit. An error here matters only if the session has no ACL
    /// provider.
    inherited: Result<Vec<Acl>>,
}

impl Folder {
    /// Looks at `path` and the nodes above it, in one round trip.
    pub(crate) async fn at(zk: &Curator, path: &str) -> Result<Self> {
        Self::survey(zk, path, None).await
    }

    /// As [`at`](Self::at), for the root of a cluster or a folder under it.
    pub(crate) async fn in_cluster(zk: &Curator, root: &str, path: &str) -> Result<Self> {
        Self::survey(zk, path, Some(root)).await
    }

    /// The folder in which the node at `path` lies, under a cluster's root.
    pub(crate) async fn above(zk: &Curator, root: &str, path: &str) -> Result<Self> {
        Self::in_cluster(zk, root, path.rsplit_once('/').map_or(root, |(parent, _)| parent)).await
    }

    async fn survey(zk: &Curator, path: &str, root: Option<&str>) -> Result<Self> {
        let path = ZPath::new(path)?;
        let levels: Vec<_> = std::iter::successors(Some(path.clone()), ZPath::parent)
            .take_while(|level| root.is_none_or(|root| level.len() >= root.len()))
            .collect();
        let replies = join_all(levels.iter().map(|level| zk.get_acl(level).send())).await;
        let stat = replies.first().and_then(|reply| Some(reply.as_ref().ok()?.1));
        let (mut missing, mut inherited) = (Vec::new(), None);
        for (level, reply) in levels.into_iter().zip(replies) {
            match reply {
                Ok((acl, _)) if root.is_some() && acl == Acl::open() => inherited = Some(Ok(acl)),
                Ok((acl, _)) => {
                    inherited = Some(reveal(zk, &level, acl).await?);
                    break;
                }
                // We may not read this node's ACL, so it is a restricted node. The safe choice for
                // its children is to allow only their creator.
                Err(error) if error.kind() == ErrorKind::NoAuth => {
                    inherited = Some(Ok(Acl::creator_only()));
                    break;
                }
                Err(error) if error.kind() == ErrorKind::NoNode => missing.insert(0, level),
                Err(error) => return Err(error.into()),
            }
        }
        let inherited = match (inherited, root) {
            (Some(inherited), _) => inherited,
            (None, Some(root)) => return Err(Error::Unformatted { root: root.into() }),
            // Only a chroot can be missing, which the create then reports.
            (None, None) => Ok(Acl::open()),
        };
        Ok(Self { zk: zk.clone(), path, stat, missing, inherited })
    }

    /// Whether the node at `path` has a closed ACL that it would not get if it were made again.
    pub(crate) async fn has_own_acl(zk: &Curator, path: &ZPath) -> Result<bool> {
        let Some(parent) = path.parent().filter(|_| zk.default_acl(path) == Acl::open()) else {
            return Ok(false);
        };
        match join(zk.get_acl(path).send(), zk.get_acl(parent).send()).await {
            (Ok((own, _)), Ok((above, _))) => Ok(own != above && own != Acl::open()),
            (Err(error), _) | (_, Err(error)) => match error.kind() {
                // An ACL that may not be read cannot be copied either.
                ErrorKind::NoAuth => Ok(true),
                ErrorKind::NoNode => Ok(false),
                _ => Err(error.into()),
            },
        }
    }

    pub(crate) fn path(&self) -> &ZPath {
        &self.path
    }

    pub(super) fn stat(&self) -> Option<Stat> {
        self.stat
    }

    pub(crate) fn exists(&self) -> bool {
        self.missing.is_empty()
    }

    /// The ACL of a new node at `path`, which lies in this folder or further down.
    pub(crate) fn acl(&self, path: &ZPath) -> Result<Vec<Acl>> {
        let provided = self.zk.default_acl(path);
        if provided == Acl::open() { self.inherited.clone() } else { Ok(provided) }
    }

    /// Makes the folder, and those above it, where they are missing.
    pub(crate) async fn make(&self) -> Result<()> {
        for level in &self.missing {
            self.zk.ensure_path(level).acl(self.acl(level)?).await?;
        }
        Ok(())
    }

    /// As [`make`](Self::make), as part of a transaction. If that is refused because one of them
    /// [has come or gone](Self::is_outdated_by), look at the folder again.
    pub(crate) fn make_in(&self, transaction: Transaction) -> Result<Transaction> {
        let add = |transaction: Transaction, level: &ZPath| Ok(transaction.op(self.op(level, "")?));
        self.missing.iter().try_fold(transaction, add)
    }

    /// Whether a transaction with [`make_in`](Self::make_in) and the creation of `child` was
    /// refused because somebody has made or removed a folder.
    pub(crate) fn is_outdated_by(&self, error: &curator_framework::Error, child: &str) -> bool {
        let is_level = error.path().is_some_and(|path| self.missing.contains(path));
        let is_child = error.path().is_some_and(|path| path.as_str() == child);
        match error.kind() {
            ErrorKind::NodeExists => is_level,
            ErrorKind::NoNode => is_level || is_child,
            _ => false,
        }
    }

    /// The creation of a persistent node, for a transaction.
    pub(crate) fn op(&self, path: &str, data: impl Into<Bytes>) -> Result<Op> {
        let mut node = NewNode::new(path, CreateMode::Persistent)?;
        (node.data, node.acl) = (data.into(), self.acl(node.path())?);
        Ok(Op::Create(node))
    }

    /// The creation of a node by itself. The folder must exist by the time that is awaited.
    pub(crate) fn create(&self, path: &str, data: impl Into<Bytes>) -> Result<Create> {
        let acl = self.acl(&ZPath::new(path)?)?;
        Ok(self.zk.create(path).data(data.into()).uncompressed().acl(acl))
    }
}

/// Prepares an ACL that was read from one node for use on another. The inner error says that this
/// is not possible.
///
/// A session without the admin permission sees each digest entry as `user:x`, with the hash hidden.
/// A copy of such an entry would match nobody. If the user is this session's own, the `auth` scheme
/// makes the server fill in the hash. For any other user there is no such way, so the call fails.
/// Leaving that user out could lock the bookies out of a ledger's metadata, and they would then
/// neither repair the ledger nor free its space.
async fn reveal(zk: &Curator, path: &ZPath, mut acl: Vec<Acl>) -> Result<Result<Vec<Acl>>> {
    let hidden_user = |entry: &Acl| {
        let user = entry.identity.id.strip_suffix(":x")?;
        (entry.identity.scheme == "digest").then(|| Identity::new("digest", user))
    };
    if !acl.iter().any(|entry| hidden_user(entry).is_some()) {
        return Ok(Ok(acl));
    }
    let ask = zk.client().retry().idempotent().run(|session| session.who_am_i());
    let own = unless(ErrorKind::Unsupported, ask.await)?.unwrap_or_default();
    for entry in &mut acl {
        match hidden_user(entry) {
            Some(user) if own.contains(&user) => entry.identity = Identity::CREATOR,
            Some(user) => {
                return Ok(Err(Error::HiddenAcl { path: path.to_string(), user: user.id.into() }));
            }
            None => {}
        }
    }
    Ok(Ok(acl))
}
