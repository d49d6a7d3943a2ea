//! A queue that is spread over several paths.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::put::Turn;
use super::store::Store;
use super::{Queue, ShardedConsumer};
use crate::{Deadline, Error, ErrorKind, Result, Watch, ZPath, unless};

/// Java's sharder names its shards so.
const PREFIX: &str = "queue-";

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
/// Clones share the task, and the last one, counting consumers, stops it.
///
/// # Layout
/// Each shard is a whole queue at `<path>/queue-<uuid>`, as for Java's `QueueSharder`. All shards
/// have the same lock path, if any. Java elects a leader to add shards. Here the version of `<path>`
/// decides, so adding one needs the permission to write that node.
///
/// # Suspension and expiry
/// It keeps the shards that it knows through both.
#[doc(alias = "QueueSharder")]
pub struct ShardedQueue<K> {
    /// Has the settings that every shard shares.
    model: Queue<K>,
    shards: Shards,
}

/// The known shards, for as long as this keeps their task.
#[derive(Clone)]
pub(super) struct Shards {
    pub(super) latest: watch::Receiver<BTreeMap<ZPath, Shard>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

#[derive(Clone)]
pub(super) struct Shard {
    is_avoided: bool,
    /// Lines up the puts to a bounded shard, whichever call of `queue` their handle came from.
    turn: Turn,
}

/// A [`ShardedQueue`] that has not started. Awaiting it reads the shards, and makes the first.
#[must_use = "a builder does nothing until it is awaited"]
pub struct ShardedQueueBuilder<K> {
    model: Queue<K>,
    policy: Policy,
}

#[derive(Clone, Copy, Debug)]
struct Policy {
    threshold: usize,
    max_shards: usize,
    check_interval: Duration,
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
        let (shards, latest) = watch::channel(BTreeMap::new());
        let keeper =
            Keeper { store: model.store().on(model.store().zk.unpinned()), policy, shards };
        let change = keeper.check().await?;
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.run(change)));
        Ok(ShardedQueue { model, shards: Shards { latest, _task: Arc::new(task) } })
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
    /// The shard for the next put: any that is not being avoided or, if all are, any at all.
    #[doc(alias = "getQueue")]
    pub fn queue(&self) -> Queue<K> {
        let shards = self.shards.latest.borrow();
        let are_all_avoided = shards.values().all(|shard| shard.is_avoided);
        let open =
            Vec::from_iter(shards.iter().filter(|(_, it)| are_all_avoided || !it.is_avoided));
        let (path, shard) = fastrand::choice(open).expect("the list of shards is never empty");
        self.model.at(path, &shard.turn)
    }

    /// All shards, as last seen.
    #[doc(alias = "getQueuePaths", alias = "getShardQty")]
    pub fn shards(&self) -> Vec<Queue<K>> {
        self.shards.latest.borrow().iter().map(|(path, it)| self.model.at(path, &it.turn)).collect()
    }

    /// A new consumer of all shards, those that are added later included.
    pub fn consumer(&self) -> ShardedConsumer {
        ShardedConsumer::new(self.model.store().clone(), self.shards.clone())
    }
}

/// The task that follows the shards, and adds one when it is needed.
struct Keeper {
    /// Its path is the parent of the shards.
    store: Store,
    policy: Policy,
    shards: watch::Sender<BTreeMap<ZPath, Shard>>,
}

impl Keeper {
    async fn run(self, first: Watch) {
        let zk = &self.store.zk;
        let rounds = async {
            let (mut outage, mut change) = (zk.outage(), first);
            loop {
                // A new shard wakes the watch, so that consumers find it at once.
                let next_check = Deadline::after(self.policy.check_interval);
                next_check.min(zk.watch_deadline()).run(&mut change).await;
                change = loop {
                    match self.check().await {
                        Ok(change) => break change,
                        Err(error) if error.kind().is_outage() => {}
                        Err(error) => {
                            zk.report_background_error(error);
                            tokio::time::sleep(self.policy.check_interval).await;
                        }
                    }
                    if outage.pause().await.is_err() {
                        return;
                    }
                };
            }
        };
        tokio::select! {
            biased;
            () = zk.closing() => {}
            () = rounds => {}
        }
    }

    /// Reads the shards and their lengths, adds one if all are full, and watches for others.
    async fn check(&self) -> Result<Watch> {
        let (Store { zk, path, .. }, deadline) = (&self.store, self.store.zk.default_deadline());
        loop {
            let listed = zk.children(path).deadline(deadline).watched().await;
            let Some((children, change)) = unless(ErrorKind::NoNode, listed)? else {
                self.store.make(path).await?;
                continue;
            };
            let names = children.names.iter().filter(|name| is_shard(name));
            let paths = names.map(|name| path.child(name)).collect::<Result<Vec<_>>>()?;
            let stats = paths.iter().map(|shard| zk.exists(shard).deadline(deadline).send());
            let stats = try_join_all(Vec::from_iter(stats)).await?;
            let lengths = stats.iter().map(|stat| stat.map_or(0, |it| it.num_children as usize));
            let lengths = BTreeMap::from_iter(paths.into_iter().zip(lengths));
            let is_full = lengths.values().all(|&length| length >= self.policy.threshold);
            if !lengths.is_empty() {
                self.publish(&lengths);
            }
            if !is_full || lengths.len() >= self.policy.max_shards {
                return Ok(change);
            }
            match self.add_shard(children.stat.version, deadline).await {
                // A client that may not add a shard can still use those that there are.
                Err(error) if !lengths.is_empty() && !error.kind().is_outage() => {
                    zk.report_background_error(error);
                    return Ok(change);
                }
                added => added?,
            }
        }
    }

    fn publish(&self, lengths: &BTreeMap<ZPath, usize>) {
        self.shards.send_if_modified(|shards| {
            let shard = |(path, &length): (&ZPath, &usize)| {
                self.store.at(path).gauge().set(length as f64);
                let was_avoided = shards.get(path).is_some_and(|shard| shard.is_avoided);
                let is_avoided = length >= self.policy.threshold
                    || (was_avoided && length > self.policy.threshold / 2);
                let turn = shards.get(path).map(|shard| shard.turn.clone()).unwrap_or_default();
                (path.clone(), Shard { is_avoided, turn })
            };
            let new = lengths.iter().map(shard).collect();
            let old = std::mem::replace(shards, new);
            // Only consumers wait for news, and only about which shards there are.
            !old.keys().eq(shards.keys())
        });
    }

    /// Of all the clients that saw the parent at `version`, one adds a shard.
    async fn add_shard(&self, version: i32, deadline: Deadline) -> Result<()> {
        let Store { zk, path, receipts, .. } = &self.store;
        let data = zk.get(path).uncompressed().deadline(deadline).await?.data;
        let shard = path.child(format!("{PREFIX}{}", crate::host::unique_id()))?;
        let tx =
            self.store.transaction(deadline).uncompressed().compare_and_set(path, data, version);
        unless(ErrorKind::BadVersion, receipts.commit(tx.create(shard, [])).await).map(drop)
    }
}

/// Items of a queue that is not sharded have the same prefix, and no UUID after it.
fn is_shard(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|id| id.parse::<uuid::Uuid>().is_ok())
}

impl<K> Clone for ShardedQueue<K> {
    fn clone(&self) -> Self {
        Self { model: self.model.clone(), shards: self.shards.clone() }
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
