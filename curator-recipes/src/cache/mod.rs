//! A local copy of a node, its children or a tree, which follows the server.
//!
//! ```no_run
//! use curator_recipes::cache::{Cache, CacheEvent};
//! use futures::StreamExt;
//!
//! # async fn run(zk: curator_recipes::Curator) -> curator_recipes::Result<()> {
//! let cache = Cache::tree(&zk, "/config").await?;
//! if let Some(rate) = cache.get("/config/rate") {
//!     println!("{:?}", rate.value());
//! }
//! let mut events = cache.subscribe();
//! while let Some(event) = events.next().await {
//!     if let CacheEvent::Created(node) | CacheEvent::Changed { new: node, .. } = event {
//!         println!("{} is {:?}", node.path(), node.value());
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod builder;
mod engine;
mod events;
mod hub;
mod mirror;
mod snapshot;
mod telemetry;
mod tree;

use std::fmt;
use std::sync::Arc;

pub use builder::CacheBuilder;
pub use events::{CacheEvent, CacheEvents};
pub use snapshot::{Entry, Snapshot, Status};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::builder::Plan;
use self::engine::Engine;
use self::hub::{Hub, Published};
use self::tree::Slot;
use crate::{Bytes, Curator, Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// A local copy of a node, its children or a tree. Reading it costs no request.
///
/// [The module](self) has an example. It loads level by level with batched reads, and reads a burst
/// of changes in batches too.
///
/// Clones share the cache. It stops, and removes its watch, when the last clone and the last stream
/// of events are dropped.
///
/// # Layout
/// It sets one persistent watch and creates no node; its root may be missing, and may come and go.
///
/// # Suspension and expiry
/// During an outage it keeps its contents and is [`Stale`](Status::Stale). Afterwards, in the same
/// session or a new one, it reads everything again and reports the difference.
#[doc(
    alias = "CuratorCache",
    alias = "TreeCache",
    alias = "PathChildrenCache",
    alias = "NodeCache"
)]
pub struct Cache<T = Bytes>(Arc<Handle<T>>);

struct Handle<T> {
    zk: Curator,
    root: ZPath,
    skips_undecodable: bool,
    hub: Arc<Hub<T>>,
    stop: DropGuard,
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

impl<T: Send + Sync + 'static> Cache<T> {
    fn start(zk: Curator, plan: Plan<T>) -> Self {
        let (root, skips_undecodable) = (plan.scope.root.clone(), plan.scope.skips_undecodable);
        let (hub, stop) = (Arc::new(Hub::new(root.clone())), CancellationToken::new());
        tokio::spawn(Engine::new(zk.clone(), plan, hub.clone()).run(stop.clone()));
        Self(Arc::new(Handle { zk, root, skips_undecodable, hub, stop: stop.drop_guard() }))
    }
}

impl<T> Cache<T> {
    fn hub(&self) -> &Hub<T> {
        &self.0.hub
    }

    /// The path that the cache was made for.
    pub fn path(&self) -> &ZPath {
        &self.0.root
    }

    /// The node at `path`, which may be [spelt loosely](Snapshot). For several that belong together,
    /// take a [`snapshot`](Self::snapshot).
    pub fn get(&self, path: impl AsRef<str>) -> Option<Entry<T>> {
        self.hub().published.borrow().snapshot.get(path).cloned()
    }

    /// The present contents and status.
    pub fn snapshot(&self) -> Snapshot<T> {
        self.hub().snapshot()
    }

    /// The present status.
    pub fn status(&self) -> Status {
        self.hub().published.borrow().snapshot.status
    }

    /// The present contents and status as events, and then every change.
    pub fn subscribe(&self) -> CacheEvents<T> {
        self.changes().1.with_contents()
    }

    /// The present snapshot, and every change after it.
    pub fn changes(&self) -> (Snapshot<T>, CacheEvents<T>) {
        CacheEvents::new(self.clone())
    }

    /// Waits for the end of the first load.
    ///
    /// # Errors
    /// After these the cache runs on: [`ErrorKind::NoAuth`] or another reason why the root cannot be
    /// read; [`ErrorKind::InvalidData`] for a node that has no value because it does not decode,
    /// unless such nodes are [skipped](CacheBuilder::skip_undecodable); [`ErrorKind::TooLarge`] past
    /// its [limit](CacheBuilder::max_bytes); [`ErrorKind::Timeout`] after the client's operation
    /// timeout.
    ///
    /// These are final: [`ErrorKind::Closed`], and [`ErrorKind::Unsupported`] if the driver or the
    /// server has no persistent watches.
    #[doc(alias = "initialized")]
    pub async fn ready(&self) -> Result<Snapshot<T>> {
        let has_ended = |it: &Snapshot<T>| it.status != Status::Loading || it.failure.is_some();
        let snapshot = self.wait_until(self.0.zk.default_deadline(), has_ended).await?;
        let unreadable = snapshot.tree.get(self.path()).filter(|slot| slot.stat().is_none());
        let mut fault = snapshot.failure.as_ref().or(unreadable.and_then(Slot::error));
        if !self.0.skips_undecodable {
            fault = fault.or_else(|| snapshot.tree.slots().find_map(Slot::undecodable));
        }
        fault.cloned().map_or(Ok(snapshot), Err)
    }

    /// Waits for a snapshot, the present one included, that meets `condition`.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`], or [`ErrorKind::Closed`].
    pub async fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        mut condition: impl FnMut(&Snapshot<T>) -> bool,
    ) -> Result<Snapshot<T>> {
        self.wait(deadline.into(), |now| condition(&now.snapshot)).await
    }

    /// Waits until the cache shows every write that this client has completed, or what came after it.
    /// That costs no request beyond the reads of what has changed.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`] after the client's operation timeout, [`ErrorKind::Closed`], or
    /// [`ErrorKind::TooLarge`] while the cache is past its [limit](CacheBuilder::max_bytes).
    pub async fn catch_up(&self) -> Result<Snapshot<T>> {
        self.request(0, self.0.zk.default_deadline()).await
    }

    /// Waits until the cache shows every write that *any* client has completed, or what came after it.
    /// That costs one request that the quorum commits.
    ///
    /// # Errors
    /// Those of [`catch_up`](Self::catch_up), or [`ErrorKind::ReadOnly`].
    pub async fn sync(&self) -> Result<Snapshot<T>> {
        let deadline = self.0.zk.default_deadline();
        self.0.zk.sync("/").deadline(deadline).await?;
        self.request(0, deadline).await
    }

    /// Reads everything again. That finds what no watch reports: a change of ACL, or a list of
    /// children that is no longer too large.
    ///
    /// # Errors
    /// Those of [`catch_up`](Self::catch_up).
    pub async fn refresh(&self) -> Result<Snapshot<T>> {
        self.request(1, self.0.zk.default_deadline()).await
    }

    /// Stops the cache for every clone, and ends its streams. It keeps its last contents.
    pub async fn close(&self) {
        self.0.stop.token().cancel();
        _ = self.wait(Deadline::Never, |_| false).await;
    }

    async fn request(&self, refreshes: u64, deadline: Deadline) -> Result<Snapshot<T>> {
        let mut ticket = 0;
        self.hub().requests.send_modify(|requests| {
            requests.refreshes += refreshes;
            requests.all += 1;
            ticket = requests.all;
        });
        // Only a refresh makes a cache that has failed try again.
        let is_hopeless = |now: &Published<T>| refreshes == 0 && now.snapshot.failure.is_some();
        let now = self.wait(deadline, |now| now.served.all >= ticket || is_hopeless(now)).await?;
        now.failure.clone().map_or(Ok(now), Err)
    }

    async fn wait(
        &self,
        deadline: Deadline,
        mut condition: impl FnMut(&Published<T>) -> bool,
    ) -> Result<Snapshot<T>> {
        let error = |kind| Error::new(kind, Outcome::NotSent).with_path(self.path().clone());
        let mut published = self.hub().published.subscribe();
        loop {
            // A copy, so that the caller's condition runs under no lock.
            let now = published.borrow_and_update().clone();
            if now.snapshot.status == Status::Closed {
                let closed = || error(ErrorKind::Closed).with_detail("the cache has stopped");
                return Err(now.snapshot.failure.unwrap_or_else(closed));
            }
            if condition(&now) {
                return Ok(now.snapshot);
            }
            drop(now);
            if deadline.has_passed() || deadline.run(published.changed()).await.is_none() {
                let detail = format!("the cache's status is {:?}", self.status());
                return Err(error(ErrorKind::Timeout).with_detail(detail));
            }
        }
    }
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Cache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("path", self.path()).field("status", &self.status()).finish()
    }
}
