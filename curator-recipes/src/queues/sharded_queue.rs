//! A queue that is spread over several paths.

use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::shard_list::{Policy, Shards};
use super::{Queue, ShardedConsumer};
use crate::{Error, ErrorKind, Result};

/// A queue made of several, so that no path gets too many children.
///
/// ```
/// use curator_recipes::queues::FifoQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let mail = FifoQueue::new(&zk, "/queues/mail")?.sharded().await?;
/// mail.queue().put("hello").await?;
/// mail.consumer().take().await?.ack().await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// A task checks the shards' lengths from time to time. Producers avoid a shard that has reached
/// the threshold until it is down to half of that. When every shard has reached it, one is added.
/// Shards are never removed, and items keep their order only within a shard.
///
/// Clones and consumers share the task. It stops when the last of them is dropped.
///
/// # Layout
/// Each shard is a whole queue at `<path>/queue-<uuid>`, as for Java's `QueueSharder`. All shards
/// have the same lock path, if any. Java elects a leader to add shards. We instead raise the
/// version of `<path>` in the transaction that adds a shard, so a client needs the permission to
/// write that node.
///
/// # Suspension and expiry
/// It keeps the shards that it knows through both.
#[doc(alias = "QueueSharder")]
pub struct ShardedQueue<K> {
    /// Has the settings that every shard shares.
    model: Queue<K>,
    shards: Shards,
}

/// A [`ShardedQueue`] that has not started. Awaiting it reads the shards, and creates one if there
/// is none.
#[must_use = "a builder does nothing until it is awaited"]
pub struct ShardedQueueBuilder<K> {
    model: Queue<K>,
    policy: Policy,
}

impl<K> Queue<K> {
    /// Makes this handle's path the parent of several queues with its settings. A bound applies to
    /// each of them.
    pub fn sharded(self) -> ShardedQueueBuilder<K> {
        let check_interval = Duration::from_secs(30);
        let policy = Policy { threshold: 10_000, max_shards: 10, check_interval };
        ShardedQueueBuilder { model: self, policy }
    }
}

impl<K> ShardedQueueBuilder<K> {
    /// The length at which a shard counts as full; 10,000 by default. Puts do not stop there.
    pub fn threshold(mut self, items: usize) -> Self {
        self.policy.threshold = items;
        self
    }

    /// The number of shards at which no more are added; 10 by default.
    pub fn max_shards(mut self, most: usize) -> Self {
        self.policy.max_shards = most;
        self
    }

    /// How often the shards' lengths are read, at one request for each; 30 s by default.
    pub fn check_interval(mut self, interval: Duration) -> Self {
        self.policy.check_interval = interval;
        self
    }

    async fn start(self) -> Result<ShardedQueue<K>> {
        let Self { model, policy } = self;
        if policy.threshold == 0 || policy.max_shards == 0 || policy.check_interval.is_zero() {
            let detail = "the threshold, the number of shards and the interval must be above zero";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        let store = model.store().on(model.store().zk.unpinned());
        Ok(ShardedQueue { model, shards: Shards::follow(store, policy).await? })
    }
}

impl<K: Send + 'static> IntoFuture for ShardedQueueBuilder<K> {
    type Output = Result<ShardedQueue<K>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.start().boxed()
    }
}

impl<K> ShardedQueue<K> {
    /// A shard for the next put, chosen at random among those that are not too long. If all are too
    /// long, it is chosen among all.
    #[doc(alias = "getQueue")]
    pub fn queue(&self) -> Queue<K> {
        let shards = self.shards.latest.borrow();
        let are_all_avoided = shards.values().all(|shard| shard.is_avoided);
        let open =
            Vec::from_iter(shards.iter().filter(|(_, it)| are_all_avoided || !it.is_avoided));
        let (path, shard) = fastrand::choice(open).expect("the list of shards is never empty");
        self.model.at(path, &shard.line)
    }

    /// All shards, as last seen.
    #[doc(alias = "getQueuePaths", alias = "getShardQty")]
    pub fn shards(&self) -> Vec<Queue<K>> {
        self.shards.latest.borrow().iter().map(|(path, it)| self.model.at(path, &it.line)).collect()
    }

    /// A new consumer of all shards, those that are added later included.
    pub fn consumer(&self) -> ShardedConsumer {
        ShardedConsumer::new(self.model.store().clone(), self.shards.clone())
    }
}

impl<K> Clone for ShardedQueue<K> {
    fn clone(&self) -> Self {
        Self { model: self.model.clone(), shards: self.shards.clone() }
    }
}

impl<K> Clone for ShardedQueueBuilder<K> {
    fn clone(&self) -> Self {
        Self { model: self.model.clone(), policy: self.policy }
    }
}

impl<K> fmt::Debug for ShardedQueue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShardedQueue").field(&self.model).finish()
    }
}

impl<K> fmt::Debug for ShardedQueueBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShardedQueueBuilder").field(&self.model).field(&self.policy).finish()
    }
}
