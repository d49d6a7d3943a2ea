//! The list of a sharded queue's shards, and the task that keeps it up to date.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::line::Line;
use super::store::Store;
use crate::{Deadline, ErrorKind, Result, Watch, ZPath, unless};

/// The start of a shard's name. Java's `QueueSharder` depends on it.
const PREFIX: &str = "queue-";

/// The latest list of shards. The task that updates it runs until the last clone of this is
/// dropped.
#[derive(Clone)]
pub(super) struct Shards {
    pub(super) latest: watch::Receiver<BTreeMap<ZPath, Shard>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

#[derive(Clone)]
pub(super) struct Shard {
    /// Whether producers should use other shards, because this one is too long.
    pub(super) is_avoided: bool,
    /// The puts that wait for their turn at a bounded shard. It is kept here because each call
    /// of `ShardedQueue::queue` returns a new handle.
    pub(super) line: Arc<Line>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub(super) threshold: usize,
    pub(super) max_shards: usize,
    pub(super) check_interval: Duration,
}

impl Shards {
    /// Reads the shards under the path of `store`, makes one if there is none, and starts the task.
    pub(super) async fn follow(store: Store, policy: Policy) -> Result<Self> {
        let (shards, latest) = watch::channel(BTreeMap::new());
        let keeper = ShardKeeper { store, policy, shards };
        let change = keeper.check().await?;
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.run(change)));
        Ok(Self { latest, _task: Arc::new(task) })
    }
}

/// The task that follows the shards, and adds one when it is needed.
struct ShardKeeper {
    /// Its path is the parent of the shards.
    store: Store,
    policy: Policy,
    shards: watch::Sender<BTreeMap<ZPath, Shard>>,
}

impl ShardKeeper {
    async fn run(self, first: Watch) {
        let zk = &self.store.zk;
        let rounds = async {
            let (mut outage, mut change) = (zk.outage(), first);
            loop {
                // A shard that another client adds fires the watch, so that consumers find it at
                // once.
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
                let line = shards.get(path).map(|shard| shard.line.clone()).unwrap_or_default();
                (path.clone(), Shard { is_avoided, line })
            };
            let new = lengths.iter().map(shard).collect();
            let old = std::mem::replace(shards, new);
            // Consumers are the only ones who wait on this channel, and they need waking only if
            // the set of shards has changed.
            !old.keys().eq(shards.keys())
        });
    }

    /// Adds a shard, unless the parent's version has moved on from `version`. So if several clients
    /// see that all shards are full, only one of them adds a shard.
    async fn add_shard(&self, version: i32, deadline: Deadline) -> Result<()> {
        let Store { zk, path, receipts, .. } = &self.store;
        let data = zk.get(path).uncompressed().deadline(deadline).await?.data;
        let shard = path.child(format!("{PREFIX}{}", crate::host::unique_id()))?;
        let tx =
            self.store.transaction(deadline).uncompressed().compare_and_set(path, data, version);
        unless(ErrorKind::BadVersion, receipts.commit(tx.create(shard, [])).await).map(drop)
    }
}

/// Whether the child `name` is a shard. The items of an unsharded queue have the same prefix, but
/// no UUID after it.
fn is_shard(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|id| id.parse::<uuid::Uuid>().is_ok())
}
