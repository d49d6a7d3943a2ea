//! The requests that a session gives to its driver, and their responses. Paths here are as the
//! server knows them, with the chroot and the namespace.

use bytes::Bytes;

use crate::{
    Acl, Auth, Children, Created, Error, Identity, NewNode, Node, Stat, Version, WatchMode, ZPath,
};

/// A write in a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    /// Creates a node.
    Create(NewNode),
    /// Sets a node's data, if it has this version.
    Set(ZPath, Bytes, Version),
    /// Deletes a node, if it has this version.
    Delete(ZPath, Version),
    /// Requires a node to exist, with this version.
    Check(ZPath, Version),
}

impl Op {
    /// The path that the operation names.
    pub fn path(&self) -> &ZPath {
        match self {
            Self::Create(node) => node.path(),
            Self::Set(path, ..) | Self::Delete(path, _) | Self::Check(path, _) => path,
        }
    }

    pub(crate) fn below(self, root: &ZPath) -> Self {
        match self {
            Self::Create(node) => Self::Create(node.below(root)),
            Self::Set(path, data, version) => Self::Set(root.join(&path), data, version),
            Self::Delete(path, version) => Self::Delete(root.join(&path), version),
            Self::Check(path, version) => Self::Check(root.join(&path), version),
        }
    }
}

/// What one [`Op`] of a committed transaction did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OpResult {
    /// The path of the new node.
    Created(ZPath),
    /// The node's metadata after the change.
    Set(Stat),
    /// The node is gone.
    Deleted,
    /// The node was as required.
    Checked,
}

/// A read in a multi-read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadOp {
    /// Reads data and metadata.
    Get(ZPath),
    /// Lists children.
    Children(ZPath),
}

impl ReadOp {
    /// The path to read.
    pub fn path(&self) -> &ZPath {
        let (Self::Get(path) | Self::Children(path)) = self;
        path
    }

    pub(crate) fn below(&self, root: &ZPath) -> Self {
        match self {
            Self::Get(path) => Self::Get(root.join(path)),
            Self::Children(path) => Self::Children(root.join(path)),
        }
    }
}

/// What one [`ReadOp`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadResult {
    /// The answer to [`ReadOp::Get`].
    Node(Node),
    /// The answer to [`ReadOp::Children`]. The protocol sends no metadata with it.
    Children(Vec<String>),
}

/// A change to the ensemble's membership. Members are lines such as
/// `server.4=host:2888:3888;2181`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reconfig {
    /// Adds some members and removes others.
    Incremental {
        /// The members to add or to change.
        joining: Vec<String>,
        /// The ids of the members to remove.
        leaving: Vec<u64>,
    },
    /// Replaces the whole membership.
    Members(Vec<String>),
}

/// A request as a driver gets it. Each variant names the [`Response`] that answers it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the arguments of the session's methods")]
pub enum Request {
    /// Answered by `Created`.
    Create(NewNode),
    /// Answered by `Done`.
    Delete { path: ZPath, version: Version },
    /// Answered by `Exists`.
    Exists { path: ZPath, watch: bool },
    /// Answered by `Node`.
    Get { path: ZPath, watch: bool },
    /// Answered by `Stat`.
    Set { path: ZPath, data: Bytes, version: Version },
    /// Answered by `Children`.
    Children { path: ZPath, watch: bool },
    /// Answered by `Acl`.
    GetAcl { path: ZPath },
    /// Answered by `Stat`.
    SetAcl { path: ZPath, acl: Vec<Acl>, version: Version },
    /// Answered by `Done`.
    Sync { path: ZPath },
    /// A request that changes nothing and that the quorum must commit. Answered by `Done`.
    Barrier,
    /// Answered by `Multi`.
    Multi(Vec<Op>),
    /// Answered by `MultiRead`.
    MultiRead(Vec<ReadOp>),
    /// Answered by `Done`, with a watch.
    AddWatch { path: ZPath, mode: WatchMode },
    /// Answered by `Done`.
    CheckWatches { path: ZPath },
    /// Answered by `Done`.
    RemoveWatches { path: ZPath },
    /// Answered by `Paths`.
    Ephemerals { prefix: ZPath },
    /// Answered by `Count`.
    CountDescendants { path: ZPath },
    /// Answered by `Node`.
    Reconfig { change: Reconfig, from: Option<i64> },
    /// Answered by `Done`.
    AddAuth(Auth),
    /// Answered by `Identities`.
    WhoAmI,
}

impl Request {
    /// A short name for logs and metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Delete { .. } => "delete",
            Self::Exists { .. } => "exists",
            Self::Get { .. } => "get",
            Self::Set { .. } => "set",
            Self::Children { .. } => "children",
            Self::GetAcl { .. } => "get_acl",
            Self::SetAcl { .. } => "set_acl",
            Self::Sync { .. } => "sync",
            Self::Barrier => "barrier",
            Self::Multi(_) => "multi",
            Self::MultiRead(_) => "multi_read",
            Self::AddWatch { .. } => "add_watch",
            Self::CheckWatches { .. } => "check_watches",
            Self::RemoveWatches { .. } => "remove_watches",
            Self::Ephemerals { .. } => "ephemerals",
            Self::CountDescendants { .. } => "count_descendants",
            Self::Reconfig { .. } => "reconfig",
            Self::AddAuth(_) => "add_auth",
            Self::WhoAmI => "who_am_i",
        }
    }

    /// The path that the request names, if it names exactly one.
    pub fn path(&self) -> Option<&ZPath> {
        match self {
            Self::Create(node) => Some(node.path()),
            Self::Delete { path, .. }
            | Self::Exists { path, .. }
            | Self::Get { path, .. }
            | Self::Set { path, .. }
            | Self::Children { path, .. }
            | Self::GetAcl { path }
            | Self::SetAcl { path, .. }
            | Self::Sync { path }
            | Self::AddWatch { path, .. }
            | Self::CheckWatches { path }
            | Self::RemoveWatches { path }
            | Self::Ephemerals { prefix: path }
            | Self::CountDescendants { path } => Some(path),
            Self::Barrier
            | Self::Multi(_)
            | Self::MultiRead(_)
            | Self::Reconfig { .. }
            | Self::AddAuth(_)
            | Self::WhoAmI => None,
        }
    }

    /// Whether the request can change the tree.
    pub fn is_write(&self) -> bool {
        match self {
            Self::Create(_)
            | Self::Delete { .. }
            | Self::Set { .. }
            | Self::SetAcl { .. }
            | Self::Reconfig { .. } => true,
            Self::Multi(ops) => ops.iter().any(|op| !matches!(op, Op::Check(..))),
            _ => false,
        }
    }

    /// Whether the request asks for exactly version -1, which the server would read as "any
    /// version".
    pub(crate) fn has_ambiguous_version(&self) -> bool {
        const AMBIGUOUS: Version = Version::Exactly(-1);
        match self {
            Self::Delete { version, .. }
            | Self::Set { version, .. }
            | Self::SetAcl { version, .. } => *version == AMBIGUOUS,
            Self::Multi(ops) => ops.iter().any(|op| {
                matches!(
                    op,
                    Op::Set(_, _, AMBIGUOUS) | Op::Delete(_, AMBIGUOUS) | Op::Check(_, AMBIGUOUS)
                )
            }),
            _ => false,
        }
    }
}

/// A driver's answer to a [`Request`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Response {
    /// Success with nothing to tell.
    Done,
    /// A new node.
    Created(Created),
    /// A node's metadata, if it exists.
    Exists(Option<Stat>),
    /// A node's metadata after a write.
    Stat(Stat),
    /// A node's data and metadata.
    Node(Node),
    /// A node's children.
    Children(Children),
    /// A node's ACL and metadata.
    Acl(Vec<Acl>, Stat),
    /// One result for each operation of a committed transaction.
    Multi(Vec<OpResult>),
    /// One result for each read.
    MultiRead(Vec<Result<ReadResult, Error>>),
    /// Paths of nodes.
    Paths(Vec<ZPath>),
    /// A number of nodes.
    Count(u32),
    /// The identities that the connection has proven.
    Identities(Vec<Identity>),
}
