//! Which nodes a cache holds, and how it decodes them.

use std::sync::Arc;
use std::time::Duration;

use crate::{Node, Result, ZPath};

const DEFAULT_MAX_BYTES: usize = 512 << 20;

/// Turns a node into its cached value. `None` leaves the node out.
pub(super) type Decode<T> = Arc<dyn Fn(&ZPath, Node) -> Result<Option<T>> + Send + Sync>;
type Filter = Arc<dyn Fn(&ZPath) -> bool + Send + Sync>;

/// All that a cache's task needs to know from the builder.
pub(super) struct Plan<T> {
    pub(super) scope: Scope,
    pub(super) decode: Decode<T>,
}

/// Which nodes are read, and how.
#[derive(Clone)]
pub(super) struct Scope {
    pub(super) root: ZPath,
    pub(super) max_depth: usize,
    pub(super) compressed: Option<bool>,
    pub(super) max_bytes: usize,
    pub(super) skips_undecodable: bool,
    shows_root: bool,
    pub(super) filters: Vec<Filter>,
    pub(super) refresh_interval: Option<Duration>,
}

impl Scope {
    pub(super) fn new(root: ZPath, max_depth: usize, shows_root: bool) -> Self {
        Self {
            root,
            max_depth,
            compressed: None,
            max_bytes: DEFAULT_MAX_BYTES,
            skips_undecodable: false,
            shows_root,
            filters: Vec::new(),
            refresh_interval: None,
        }
    }

    fn depth(&self, path: &ZPath) -> usize {
        let depth = |path: &ZPath| if path.is_root() { 0 } else { path.matches('/').count() };
        depth(path) - depth(&self.root)
    }

    /// Whether the children of `path` are within the depth limit.
    pub(super) fn descends_from(&self, path: &ZPath) -> bool {
        self.depth(path) < self.max_depth
    }

    /// Whether every filter accepts `path`. Its ancestors are not checked.
    pub(super) fn accepts(&self, path: &ZPath) -> bool {
        self.filters.iter().all(|filter| filter(path))
    }

    /// Whether `path`, which is the root or below it, is within the depth limit.
    pub(super) fn reaches(&self, path: &ZPath) -> bool {
        self.depth(path) <= self.max_depth
    }

    /// Whether `path` is the root of a cache that shows only the root's children.
    pub(super) fn hides(&self, path: &ZPath) -> bool {
        !self.shows_root && *path == self.root
    }

    /// The time between two refreshes. The default grows with the number of nodes, so that a cache
    /// of any size averages under 100 reads a second.
    pub(super) fn refresh_interval(&self, nodes: usize) -> Duration {
        self.refresh_interval.unwrap_or(Duration::from_millis(60_000 + 10 * nodes as u64))
    }
}
