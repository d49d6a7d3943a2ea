//! The options of a cache.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::Cache;
use super::plan::{Decode, Plan, Scope};
use crate::ops::is_temporary;
use crate::{BoxError, Bytes, Codec, Curator, Error, ErrorKind, Node, Result, ZPath};

/// A cache that has not started. Awaiting it starts the cache and waits until it is
/// [ready](Cache::ready).
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct CacheBuilder<T = Bytes> {
    zk: Curator,
    scope: Result<Scope>,
    decode: Decode<T>,
}

impl Cache {
    /// A cache of one node.
    pub fn node(zk: &Curator, path: impl AsRef<str>) -> CacheBuilder {
        CacheBuilder::new(zk, path.as_ref(), 0, true)
    }

    /// A cache of a node's children, without the node itself.
    pub fn children(zk: &Curator, path: impl AsRef<str>) -> CacheBuilder {
        CacheBuilder::new(zk, path.as_ref(), 1, false)
    }

    /// A cache of a node and everything below it.
    pub fn tree(zk: &Curator, path: impl AsRef<str>) -> CacheBuilder {
        CacheBuilder::new(zk, path.as_ref(), usize::MAX, true)
    }
}

impl CacheBuilder {
    fn new(zk: &Curator, path: &str, max_depth: usize, shows_root: bool) -> Self {
        let scope = ZPath::new(path).map(|root| Scope::new(root, max_depth, shows_root));
        Self { zk: zk.unpinned(), scope, decode: Arc::new(|_, node| Ok(Some(node.data))) }
    }

    /// Keeps each node's metadata but not its data. The data still crosses the network, because
    /// ZooKeeper has no batched read of metadata alone.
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
    /// If a node does not decode, the cache fails to start, unless such nodes are
    /// [skipped](CacheBuilder::skip_undecodable). If that happens after the start, the node is
    /// [reported](super::CacheEvent::Failed) and keeps its last good value. An empty node that has
    /// never been set, such as a parent, is left out without an error.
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
        let decode = Arc::new(move |path: &ZPath, node| {
            decode(path, node).map_err(|cause| {
                Error::not_sent(ErrorKind::InvalidData, cause.to_string()).with_source(cause)
            })
        });
        CacheBuilder { zk: self.zk, scope: self.scope, decode }
    }
}

impl<T> CacheBuilder<T> {
    fn change(mut self, change: impl FnOnce(&mut Scope)) -> Self {
        if let Ok(scope) = &mut self.scope {
            change(scope);
        }
        self
    }

    /// Leaves out nodes that are more than `depth` levels below the root.
    pub fn max_depth(self, depth: usize) -> Self {
        self.change(|scope| scope.max_depth = scope.max_depth.min(depth))
    }

    /// Leaves out, and never reads, each node that `filter` rejects and everything below it.
    ///
    /// The filter is not called for the root. It must always give the same answer for the same
    /// path.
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

    /// Limits the cache's memory; 512 MiB by default. Each node counts as the length of its path
    /// and of its decompressed data, plus 256 bytes.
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

    /// How long the cache waits between its automatic [refreshes](Cache::refresh). They find nodes
    /// that a change of ACL has hidden or revealed, which no watch reports. The default is a
    /// minute, plus 10 ms for each node. [`Duration::MAX`] turns them off.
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

impl<T> Clone for CacheBuilder<T> {
    fn clone(&self) -> Self {
        Self { zk: self.zk.clone(), scope: self.scope.clone(), decode: self.decode.clone() }
    }
}

impl<T> fmt::Debug for CacheBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = self.scope.as_ref().map(|scope| &scope.root);
        f.debug_struct("CacheBuilder").field("root", &root).finish_non_exhaustive()
    }
}
