//! What a cache holds, and how it decodes it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::Cache;
use crate::ops::is_temporary;
use crate::{BoxError, Bytes, Codec, Curator, Error, ErrorKind, Node, Result, ZPath};

const DEFAULT_MAX_BYTES: usize = 512 << 20;

/// A cache that has not started. Awaiting it starts the cache and waits until it is
/// [ready](Cache::ready).
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct CacheBuilder<T = Bytes> {
    zk: Curator,
    scope: Result<Scope>,
    decode: Decode<T>,
}

type Decode<T> = Box<dyn Fn(&ZPath, Node) -> Result<Option<T>> + Send + Sync>;
type Filter = Arc<dyn Fn(&ZPath) -> bool + Send + Sync>;

pub(super) struct Plan<T> {
    pub(super) scope: Scope,
    pub(super) decode: Decode<T>,
}

/// Which nodes are read, and how.
pub(super) struct Scope {
    pub(super) root: ZPath,
    pub(super) max_depth: usize,
    pub(super) compressed: Option<bool>,
    pub(super) max_bytes: usize,
    pub(super) skips_undecodable: bool,
    shows_root: bool,
    filters: Vec<Filter>,
    refresh_interval: Option<Duration>,
}

impl Scope {
    fn depth(&self, path: &ZPath) -> usize {
        let depth = |path: &ZPath| if path.is_root() { 0 } else { path.matches('/').count() };
        depth(path) - depth(&self.root)
    }

    pub(super) fn descends_from(&self, path: &ZPath) -> bool {
        self.depth(path) < self.max_depth
    }

    /// Whether the filters let in this child of a node that is cached.
    pub(super) fn accepts(&self, path: &ZPath) -> bool {
        self.filters.iter().all(|filter| filter(path))
    }

    /// Whether a node within the root is near enough to it.
    pub(super) fn reaches(&self, path: &ZPath) -> bool {
        self.depth(path) <= self.max_depth
    }

    pub(super) fn hides(&self, path: &ZPath) -> bool {
        !self.shows_root && *path == self.root
    }

    /// The default keeps a cache of any size below 100 reads a second on average.
    pub(super) fn refresh_interval(&self, nodes: usize) -> Duration {
        self.refresh_interval.unwrap_or(Duration::from_millis(60_000 + 10 * nodes as u64))
    }
}

impl CacheBuilder {
    pub(super) fn new(zk: &Curator, path: &str, max_depth: usize, shows_root: bool) -> Self {
        let scope = ZPath::new(path).map(|root| Scope {
            root,
            max_depth,
            compressed: None,
            max_bytes: DEFAULT_MAX_BYTES,
            skips_undecodable: false,
            shows_root,
            filters: Vec::new(),
            refresh_interval: None,
        });
        Self { zk: zk.unpinned(), scope, decode: Box::new(|_, node| Ok(Some(node.data))) }
    }

    /// Keeps no data. It still crosses the network, as ZooKeeper has no batched read without it.
    pub fn stats_only(self) -> CacheBuilder<()> {
        self.uncompressed().decode_with(|_, _| Ok(Some(())))
    }

    /// Keeps each node's data as a value that is read from JSON. See [`with_codec`](Self::with_codec).
    #[doc(alias = "CachedModeledFramework")]
    pub fn typed<T: DeserializeOwned>(self) -> CacheBuilder<T> {
        self.decode_data(|json| {
            // Editors on Windows put a byte order mark first.
            Ok(serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))?)
        })
    }

    /// Keeps each node's data as a value that `codec` decodes, once for each change.
    ///
    /// A node that does not decode fails the start of the cache, unless it is
    /// [skipped](CacheBuilder::skip_undecodable). Later it is [reported](super::CacheEvent::Failed),
    /// and keeps its last good value. If it is empty and has never been set, as parents are, it is
    /// just left out.
    pub fn with_codec<T>(self, codec: impl Codec<T>) -> CacheBuilder<T> {
        self.decode_data(move |data| codec.decode(data))
    }

    fn decode_data<T>(
        self,
        decode: impl Fn(&[u8]) -> Result<T, BoxError> + Send + Sync + 'static,
    ) -> CacheBuilder<T> {
        self.decode_with(move |_, node| match decode(&node.data) {
            Err(_)
                if node.data.is_empty() && (node.stat.version == 0 || is_temporary(&node.stat)) =>
            {
                Ok(None)
            }
            decoded => decoded.map(Some),
        })
    }

    /// Keeps what `decode` makes of each node. It runs on the cache's task, so it must be quick.
    ///
    /// With `None` the node is left out. An error is treated as in [`with_codec`](Self::with_codec).
    /// Either way the node's children are cached.
    pub fn decode_with<T>(
        self,
        decode: impl Fn(&ZPath, Node) -> Result<Option<T>, BoxError> + Send + Sync + 'static,
    ) -> CacheBuilder<T> {
        let decode = Box::new(move |path: &ZPath, node| {
            decode(path, node).map_err(|cause| {
                Error::not_sent(ErrorKind::InvalidData, cause.to_string()).with_source(cause)
            })
        });
        CacheBuilder { zk: self.zk, scope: self.scope, decode }
    }
}

impl<T> CacheBuilder<T> {
    fn change(mut self, change: impl FnOnce(&mut Scope)) -> Self {
        self.scope.iter_mut().next().map(change);
        self
    }

    /// Leaves out nodes that are more than `depth` levels below the root.
    pub fn max_depth(self, depth: usize) -> Self {
        self.change(|scope| scope.max_depth = scope.max_depth.min(depth))
    }

    /// Leaves out, and never reads, each node that `filter` rejects and everything below it.
    ///
    /// It is not asked about the root, and must always give the same answer for one path.
    #[doc(alias = "TreeCacheSelector")]
    pub fn filter(self, filter: impl Fn(&ZPath) -> bool + Send + Sync + 'static) -> Self {
        self.change(|scope| scope.filters.push(Arc::new(filter)))
    }

    /// Lets the cache start although some nodes do not decode or decompress, as suits a tree with
    /// many writers. They are left out, [reported](super::CacheEvent::Failed), and listed by
    /// [`Snapshot::faults`](super::Snapshot::faults).
    pub fn skip_undecodable(self) -> Self {
        self.change(|scope| scope.skips_undecodable = true)
    }

    /// The most that the cache holds; 512 MiB by default. A node counts as its path, its data after
    /// decompression, and 256 bytes.
    ///
    /// Past the limit the cache fails with [`ErrorKind::TooLarge`]. It keeps its last contents, is
    /// [`Stale`](super::Status::Stale), and tries again at each [refresh](Cache::refresh).
    pub fn max_bytes(self, most: usize) -> Self {
        self.change(|scope| scope.max_bytes = most)
    }

    /// Decompresses the data.
    pub fn decompressed(self) -> Self {
        self.change(|scope| scope.compressed = Some(true))
    }

    /// Takes the data as it is stored, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        self.change(|scope| scope.compressed = Some(false))
    }

    /// How long the cache waits between [refreshes](Cache::refresh) of its own, which find what a
    /// change of ACL has hidden or revealed. By default a minute, and 10 ms more for each node.
    /// [`Duration::MAX`] turns them off.
    pub fn refresh_interval(self, interval: Duration) -> Self {
        self.change(|scope| scope.refresh_interval = Some(interval))
    }
}

impl<T: Send + Sync + 'static> CacheBuilder<T> {
    /// Starts the cache, which loads in the background once there is a connection.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn start(self) -> Result<Cache<T>> {
        Ok(Cache::start(self.zk, Plan { scope: self.scope?, decode: self.decode }))
    }
}

impl<T: Send + Sync + 'static> IntoFuture for CacheBuilder<T> {
    type Output = Result<Cache<T>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let cache = self.start()?;
            cache.ready().await?;
            Ok(cache)
        }
        .boxed()
    }
}

impl<T> fmt::Debug for CacheBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = self.scope.as_ref().map(|scope| &scope.root);
        f.debug_struct("CacheBuilder").field("root", &root).finish_non_exhaustive()
    }
}
