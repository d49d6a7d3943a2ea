//! Znodes and the numbers that describe them.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Acl, Error, ErrorKind, Result, ZPath};

/// The number that ZooKeeper gives each committed write. Later writes have higher zxids.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Zxid(pub i64);

impl fmt::Display for Zxid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The number by which the servers know a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SessionId(pub i64);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The version that a write expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Version {
    /// The write is unconditional.
    #[default]
    Any,
    /// The write is refused unless the node has this version.
    ///
    /// In the protocol, -1 means "any version". A node's version can also reach -1 by wrapping
    /// around. So that such a write does not silently become unconditional, `Exactly(-1)` fails
    /// with [`ErrorKind::InvalidArgument`].
    Exactly(i32),
}

impl From<i32> for Version {
    fn from(version: i32) -> Self {
        Self::Exactly(version)
    }
}

/// A node's metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stat {
    /// The change that created the node.
    pub czxid: Zxid,
    /// The last change to its data.
    pub mzxid: Zxid,
    /// The last change to its list of children.
    pub pzxid: Zxid,
    /// When it was created, in milliseconds since the Unix epoch on the leader's clock.
    pub ctime: i64,
    /// When its data last changed, on the same scale.
    pub mtime: i64,
    /// How often its data has changed.
    pub version: i32,
    /// How often its list of children has changed.
    pub cversion: i32,
    /// How often its ACL has changed.
    pub aversion: i32,
    /// The session that owns the node, if the node is ephemeral.
    pub ephemeral_owner: Option<SessionId>,
    /// The size of its data as stored.
    pub data_length: u32,
    /// How many children it has.
    pub num_children: u32,
}

/// A node's data and metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The data. Java's `null` reads as empty.
    pub data: Bytes,
    /// The metadata.
    pub stat: Stat,
}

/// A node's children and its own metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Children {
    /// The children's names, in no particular order.
    pub names: Vec<String>,
    /// The parent's metadata.
    pub stat: Stat,
}

/// The node that a create made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Created {
    /// Its path, with the sequence number if it has one.
    pub path: ZPath,
    /// Its metadata.
    pub stat: Stat,
}

/// How long a node lives, and whether the server numbers it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CreateMode {
    /// It stays until it is deleted.
    #[default]
    Persistent,
    /// Persistent, with a ten-digit number appended to its name.
    PersistentSequential,
    /// The server deletes it when the session that created it ends.
    Ephemeral,
    /// Ephemeral, with a ten-digit number appended to its name.
    EphemeralSequential,
    /// The server deletes it some time after its last child has been deleted.
    Container,
    /// The server deletes it once it has no children and has not changed for this long.
    /// Servers need `extendedTypesEnabled`.
    PersistentWithTtl(Duration),
    /// As `PersistentWithTtl`, with a ten-digit number appended to its name.
    PersistentSequentialWithTtl(Duration),
}

impl CreateMode {
    /// Whether the node ends with its session.
    pub fn is_ephemeral(self) -> bool {
        matches!(self, Self::Ephemeral | Self::EphemeralSequential)
    }

    /// Whether the server appends a number to the name.
    pub fn is_sequential(self) -> bool {
        matches!(
            self,
            Self::PersistentSequential
                | Self::EphemeralSequential
                | Self::PersistentSequentialWithTtl(_)
        )
    }

    /// The time to live, in the modes that have one.
    pub fn ttl(self) -> Option<Duration> {
        match self {
            Self::PersistentWithTtl(ttl) | Self::PersistentSequentialWithTtl(ttl) => Some(ttl),
            _ => None,
        }
    }
}

/// A node to create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewNode {
    path: ZPath,
    /// Whether the path was given with a trailing slash. The sequence number is then the node's
    /// whole name, and `path` is its parent.
    nameless: bool,
    mode: CreateMode,
    /// Its data; empty at first.
    pub data: Bytes,
    /// Its ACL; open to everyone at first.
    pub acl: Vec<Acl>,
}

impl NewNode {
    /// The server stores a time to live as milliseconds in 40 bits.
    const MAX_TTL_MILLIS: u128 = (1 << 40) - 1;

    /// An empty node that is open to everyone. A sequential node's path may end in a slash.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for a TTL out of range.
    pub fn new(path: impl AsRef<str>, mode: CreateMode) -> Result<Self> {
        let path = path.as_ref();
        if mode.ttl().is_some_and(|ttl| !(1..=Self::MAX_TTL_MILLIS).contains(&ttl.as_millis())) {
            let detail = "a TTL must be between 1 ms and 34 years";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        let nameless = mode.is_sequential() && path.ends_with('/') && path != "//";
        let path = if nameless && path != "/" { &path[..path.len() - 1] } else { path };
        Ok(Self { path: ZPath::new(path)?, nameless, mode, data: Bytes::new(), acl: Acl::open() })
    }

    /// The path as it was given, before any sequence number.
    pub fn path_text(&self) -> Cow<'_, str> {
        if self.nameless {
            format!("{}/", self.path.as_prefix()).into()
        } else {
            self.path.as_str().into()
        }
    }

    /// The path as it was given, without any trailing slash.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// The parent; `None` if the node is the root.
    pub fn parent(&self) -> Option<ZPath> {
        if self.nameless { Some(self.path.clone()) } else { self.path.parent() }
    }

    /// The name, before any sequence number.
    pub fn name(&self) -> &str {
        if self.nameless { "" } else { self.path.name() }
    }

    /// The mode.
    pub fn mode(&self) -> CreateMode {
        self.mode
    }

    pub(crate) fn below(self, root: &ZPath) -> Self {
        Self { path: root.join(&self.path), ..self }
    }
}
