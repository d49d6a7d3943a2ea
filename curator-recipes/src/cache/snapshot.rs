//! What a cache holds at one moment.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::tree::{Slot, Tree};
use crate::{Bytes, Error, Stat, ZPath};

/// How far a cache can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// The first load has not finished, and the cache is empty.
    Loading,
    /// The cache has read everything since its connection was made, and follows its server.
    ///
    /// It is behind by the changes that are on their way, and by however far that server is behind
    /// the leader. A dead connection goes unnoticed for up to two thirds of the session timeout.
    InSync,
    /// The cache has no connection or only a read-only one, is reading everything again after an
    /// outage, or has [failed](Snapshot::faults) as a whole. It keeps its last contents.
    Stale,
    /// The cache or its client was closed. It keeps its last contents.
    Closed,
}

/// A cached node. Cloning is cheap.
#[doc(alias = "ChildData")]
pub struct Entry<T = Bytes>(Arc<Parts<T>>);

struct Parts<T> {
    path: ZPath,
    stat: Stat,
    value: T,
    /// The length of the data that the value was made from.
    data_bytes: usize,
}

impl<T> Entry<T> {
    pub(super) fn new(path: ZPath, stat: Stat, value: T, data_bytes: usize) -> Self {
        Self(Arc::new(Parts { path, stat, value, data_bytes }))
    }

    /// About how much memory the value takes. That of a cache of stats takes none.
    pub(super) fn data_bytes(&self) -> usize {
        if size_of::<T>() == 0 { 0 } else { self.0.data_bytes }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The node's path.
    pub fn path(&self) -> &ZPath {
        &self.0.path
    }

    /// The metadata that was read with the value.
    ///
    /// The fields about children follow the children that are cached, without an event.
    pub fn stat(&self) -> &Stat {
        &self.0.stat
    }

    /// The node's data, as the cache decodes it.
    pub fn value(&self) -> &T {
        &self.0.value
    }
}

impl<T> Clone for Entry<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Leaves out the value, which may be a secret.
impl<T> fmt::Debug for Entry<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("path", self.path())
            .field("mzxid", &self.stat().mzxid)
            .finish_non_exhaustive()
    }
}

/// The contents of a cache at one moment. It never changes, and taking or cloning one copies no node.
///
/// Its methods forgive spare slashes, `.` and `..`, and white space around a path. A path with no
/// slash in front is read from `/` if that leads into the cache, and otherwise from the cache's root.
pub struct Snapshot<T = Bytes> {
    pub(super) root: ZPath,
    pub(super) tree: Tree<T>,
    pub(super) status: Status,
    pub(super) point_in_time: bool,
    /// Why the cache does not follow its server, unless that is for an outage or a `close`.
    pub(super) failure: Option<Error>,
}

impl<T> Snapshot<T> {
    pub(super) fn loading(root: ZPath) -> Self {
        let (tree, status) = (Tree::new(), Status::Loading);
        Self { root, tree, status, point_in_time: false, failure: None }
    }

    /// Whether both are of one cache, and it has not changed in between.
    pub(crate) fn has_same_nodes(&self, other: &Self) -> bool {
        self.tree.is_same(&other.tree)
    }

    /// The slot at `path`, however that is spelt.
    fn slot(&self, path: &str) -> Option<&Slot<T>> {
        self.tree.get(path).or_else(|| self.tree.get(&self.tidy(path)))
    }

    /// The path that `text` stands for, as the server spells it.
    fn tidy<'a>(&self, text: &'a str) -> Cow<'a, str> {
        // A name may end in a space.
        if self.tree.get(text).is_some() {
            return text.into();
        }
        let path = without_detours(text.trim());
        let is_inside = ZPath::new(&path).is_ok_and(|path| path.is_within(&self.root));
        if is_inside || text.trim().starts_with('/') {
            return path.into();
        }
        without_detours(&format!("{}/{}", self.root, text.trim())).into()
    }

    /// The path that the cache was made for.
    pub fn root(&self) -> &ZPath {
        &self.root
    }

    /// The cache's status when the snapshot was taken.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether the server held exactly these nodes at one moment, so that no transaction shows in
    /// part.
    ///
    /// That is so unless writes kept overtaking the cache's reads. Then each node is a true past
    /// state of that node, and the cache goes on to a newer snapshot at once.
    pub fn is_point_in_time(&self) -> bool {
        self.point_in_time
    }

    /// The node at `path`.
    pub fn get(&self, path: impl AsRef<str>) -> Option<&Entry<T>> {
        self.slot(path.as_ref())?.entry()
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
        self.tree.slots().filter_map(Slot::entry)
    }

    /// The children of `path`, in the order of their names.
    pub fn children<P: AsRef<str>>(
        &self,
        path: P,
    ) -> impl Iterator<Item = &Entry<T>> + use<'_, T, P> {
        self.tree.children(&self.tidy(path.as_ref())).filter_map(Slot::entry)
    }

    /// Everything below `path`, in the order of [`iter`](Self::iter).
    pub fn descendants<P: AsRef<str>>(
        &self,
        path: P,
    ) -> impl Iterator<Item = &Entry<T>> + use<'_, T, P> {
        self.tree.below(&self.tidy(path.as_ref())).filter_map(|(_, slot)| slot.entry())
    }

    /// An error, with its path, for each node that cannot be read or decoded. It looks at every node.
    ///
    /// If the cache has failed as a whole, as it does past its limit in bytes, that error is first.
    pub fn faults(&self) -> impl Iterator<Item = &Error> {
        self.failure.iter().chain(self.tree.slots().filter_map(Slot::error))
    }
}

/// `path` with one slash before each name, and with `.` and `..` resolved.
fn without_detours(path: &str) -> String {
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
