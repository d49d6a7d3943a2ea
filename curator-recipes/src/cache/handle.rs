//! The handle through which users read a cache and wait for it.

use std::fmt;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::engine::Engine;
use super::plan::Plan;
use super::publisher::{Published, Publisher, Requests};
use super::tree::Record;
use super::{Entry, Snapshot, Status};
use crate::{Bytes, Curator, Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// A local copy of a node, its children or a tree. Reading it costs no request.
///
/// [The module](super) has an example. A background task loads the nodes level by level, with
/// batched reads. A watch then tells the task which nodes to read again. After each round of reads
/// the task publishes a new [`Snapshot`], and [`Status`] says how far that snapshot can be trusted.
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
    publisher: Arc<Publisher<T>>,
    requests: watch::Sender<Requests>,
    stop: DropGuard,
}

impl<T: Send + Sync + 'static> Cache<T> {
    pub(super) fn start(zk: Curator, plan: Plan<T>) -> Self {
        let (root, skips_undecodable) = (plan.scope.root.clone(), plan.scope.skips_undecodable);
        let (publisher, stop) = (Arc::new(Publisher::new(root.clone())), CancellationToken::new());
        let requests = watch::Sender::new(Requests::default());
        tokio::spawn(
            Engine::new(zk.clone(), plan, publisher.clone(), requests.clone()).run(stop.clone()),
        );
        Self(Arc::new(Handle {
            zk,
            root,
            skips_undecodable,
            publisher,
            requests,
            stop: stop.drop_guard(),
        }))
    }
}

impl<T> Cache<T> {
    pub(super) fn publisher(&self) -> &Publisher<T> {
        &self.0.publisher
    }

    /// The path that the cache was made for.
    pub fn path(&self) -> &ZPath {
        &self.0.root
    }

    /// The node at `path`; [`Snapshot`] says which spellings of a path it accepts. To read several
    /// nodes that belong together, take one [`snapshot`](Self::snapshot) and read them from it.
    pub fn get(&self, path: impl AsRef<str>) -> Option<Entry<T>> {
        self.publisher().published.borrow().snapshot.get(path).cloned()
    }

    /// The present contents and status.
    pub fn snapshot(&self) -> Snapshot<T> {
        self.publisher().snapshot()
    }

    /// The present status.
    pub fn status(&self) -> Status {
        self.publisher().published.borrow().snapshot.status
    }

    /// Waits for the end of the first load.
    ///
    /// # Errors
    /// After these errors the cache keeps running, and may recover:
    /// - [`ErrorKind::NoAuth`], or another reason why the root cannot be read.
    /// - [`ErrorKind::InvalidData`] if a node does not decode and has no earlier value, unless such
    ///   nodes are [skipped](super::CacheBuilder::skip_undecodable).
    /// - [`ErrorKind::TooLarge`] if the cache is past its [limit](super::CacheBuilder::max_bytes).
    /// - [`ErrorKind::Timeout`] after the client's operation timeout.
    ///
    /// These are final: [`ErrorKind::Closed`], and [`ErrorKind::Unsupported`] if the driver or the
    /// server has no persistent watches.
    #[doc(alias = "initialized")]
    pub async fn ready(&self) -> Result<Snapshot<T>> {
        let has_ended = |it: &Snapshot<T>| it.status != Status::Loading || it.failure.is_some();
        let snapshot = self.wait_until(self.0.zk.default_deadline(), has_ended).await?;
        let unreadable = snapshot.tree.get(self.path()).filter(|record| record.stat().is_none());
        let mut fault = snapshot.failure.as_ref().or(unreadable.and_then(Record::error));
        if !self.0.skips_undecodable {
            fault = fault.or_else(|| snapshot.tree.records().find_map(Record::undecodable));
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

    /// Waits until the cache shows every write that this client has completed, or a later state. It
    /// sends no request beyond the reads of the nodes that have changed.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`] after the client's operation timeout, [`ErrorKind::Closed`], or
    /// [`ErrorKind::TooLarge`] while the cache is past its [limit](super::CacheBuilder::max_bytes).
    pub async fn catch_up(&self) -> Result<Snapshot<T>> {
        self.request(0, self.0.zk.default_deadline()).await
    }

    /// Waits until the cache shows every write that *any* client has completed, or a later state.
    /// This costs one quorum sync: an empty write that a majority of the servers commits.
    ///
    /// # Errors
    /// Those of [`catch_up`](Self::catch_up), or [`ErrorKind::ReadOnly`].
    pub async fn sync(&self) -> Result<Snapshot<T>> {
        let deadline = self.0.zk.default_deadline();
        self.0.zk.sync("/").deadline(deadline).await?;
        self.request(0, deadline).await
    }

    /// Reads everything again. This finds the changes that no watch reports: a new ACL, or a list
    /// of children that was too large to read and no longer is.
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

    /// Asks the task for a new snapshot, and waits for it. `refreshes` is 1 to have everything read
    /// again, and 0 to have only the known changes read.
    async fn request(&self, refreshes: u64, deadline: Deadline) -> Result<Snapshot<T>> {
        let mut ticket = 0;
        self.0.requests.send_modify(|requests| {
            requests.refreshes += refreshes;
            requests.all += 1;
            ticket = requests.all;
        });
        // Only a refresh makes a cache that has failed try again.
        let is_hopeless = |now: &Published<T>| refreshes == 0 && now.snapshot.failure.is_some();
        let now = self.wait(deadline, |now| now.served.all >= ticket || is_hopeless(now)).await?;
        now.failure.clone().map_or(Ok(now), Err)
    }

    /// Waits until what is published meets `condition`. Fails if the cache stops first.
    async fn wait(
        &self,
        deadline: Deadline,
        mut condition: impl FnMut(&Published<T>) -> bool,
    ) -> Result<Snapshot<T>> {
        let error = |kind| Error::new(kind, Outcome::NotSent).with_path(self.path().clone());
        let mut published = self.publisher().published.subscribe();
        loop {
            // The value is cloned so that the caller's condition does not run under the channel's
            // lock.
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
