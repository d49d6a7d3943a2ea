//! What a cache holds at one moment.

use std::borrow::Cow;
use std::fmt;

use super::Entry;
use super::tree::{Record, Tree};
use crate::{Bytes, Error, ZPath};

/// How far a cache can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// The first load has not finished, and the cache is empty.
    Loading,
    /// The cache has read everything since its connection was made, and follows its server.
    ///
    /// It still lags by the changes that are on their way, and by however far its server lags
    /// behind ZooKeeper's leader. A dead connection can go unnoticed for up to two thirds of the
    /// session timeout.
    InSync,
    /// The cache has no connection or only a read-only one, is reading everything again after an
    /// outage, or has [failed](Snapshot::faults) as a whole. It keeps its last contents.
    Stale,
    /// The cache or its client was closed. It keeps its last contents.
    Closed,
}

/// The contents of a cache at one moment. It never changes, and taking or cloning one copies no node.
///
/// Its methods ignore extra slashes and white space around a path, and resolve `.` and `..`. A path
/// with no leading slash is taken as absolute if it then lies within the cache. Otherwise it is
/// taken as relative to the cache's root.
pub struct Snapshot<T = Bytes> {
    pub(super) root: ZPath,
    pub(super) tree: Tree<T>,
    pub(super) status: Status,
    pub(super) point_in_time: bool,
    /// The error that keeps the cache from following its server. An outage or a `close` is no such
    /// error.
    pub(super) failure: Option<Error>,
}

impl<T> Snapshot<T> {
    pub(super) fn loading(root: ZPath) -> Self {
        let (tree, status) = (Tree::new(), Status::Loading);
        Self { root, tree, status, point_in_time: false, failure: None }
    }

    /// Whether both snapshots come from the same cache, with no change to its nodes in between.
    pub(crate) fn has_same_nodes(&self, other: &Self) -> bool {
        self.tree.is_same(&other.tree)
    }

    /// The record at `path`, in any spelling that [`Snapshot`] accepts.
    fn record(&self, path: &str) -> Option<&Record<T>> {
        self.tree.get(path).or_else(|| self.tree.get(&self.resolve(path)))
    }

    /// The absolute, normalized path that `text` stands for.
    fn resolve<'a>(&self, text: &'a str) -> Cow<'a, str> {
        // An exact match comes first, because a node's name may really end in a space.
        if self.tree.get(text).is_some() {
            return text.into();
        }
        let path = normalize(text.trim());
        let is_inside = ZPath::new(&path).is_ok_and(|path| path.is_within(&self.root));
        if is_inside || text.trim().starts_with('/') {
            return path.into();
        }
        normalize(&format!("{}/{}", self.root, text.trim())).into()
    }

    /// The path that the cache was made for.
    pub fn root(&self) -> &ZPath {
        &self.root
    }

    /// The cache's status when the snapshot was taken.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether the server held exactly these nodes at one moment. If so, the snapshot shows each
    /// transaction either whole or not at all.
    ///
    /// This is `false` if the nodes kept changing while the cache read them. Each node then still
    /// has a state that it really had, and the cache starts on a newer snapshot at once.
    pub fn is_point_in_time(&self) -> bool {
        self.point_in_time
    }

    /// The node at `path`.
    pub fn get(&self, path: impl AsRef<str>) -> Option<&Entry<T>> {
        self.record(path.as_ref())?.entry()
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.tree.entry_count()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All nodes in the order of their paths, so parents come before their children.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Entry<T>> {
        self.tree.records().filter_map(Record::entry)
    }

    /// The children of `path`, in the order of their names.
    pub fn children<P: AsRef<str>>(
        &self,
        path: P,
    ) -> impl Iterator<Item = &Entry<T>> + use<'_, T, P> {
        self.tree.children(&self.resolve(path.as_ref())).filter_map(Record::entry)
    }

    /// Everything below `path`, in the order of [`iter`](Self::iter).
    pub fn descendants<P: AsRef<str>>(
        &self,
        path: P,
    ) -> impl Iterator<Item = &Entry<T>> + use<'_, T, P> {
        self.tree.below(&self.resolve(path.as_ref())).filter_map(|(_, record)| record.entry())
    }

    /// An error, with its path, for each node that cannot be read or decoded. The iterator visits
    /// every node of the cache.
    ///
    /// If the cache has failed as a whole, as it does past its limit in bytes, that error is first.
    pub fn faults(&self) -> impl Iterator<Item = &Error> {
        self.failure.iter().chain(self.tree.records().filter_map(Record::error))
    }
}

/// `path` with one slash before each name, and with `.` and `..` resolved.
fn normalize(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

impl<T> Clone for Snapshot<T> {
    fn clone(&self) -> Self {
        let (root, tree, failure) = (self.root.clone(), self.tree.clone(), self.failure.clone());
        Self { root, tree, failure, ..*self }
    }
}

impl<T> fmt::Debug for Snapshot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("status", &self.status)
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
