//! One cached node.

use std::fmt;
use std::sync::Arc;

use crate::{Bytes, Stat, ZPath};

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

    /// Roughly how much memory the value takes. It is zero in a cache that keeps only metadata.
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
    /// The fields about children, such as `num_children`, are updated when a cached child is
    /// created or deleted. Subscribers get no event for that update.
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
