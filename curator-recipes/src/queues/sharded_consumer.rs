//! Taking items from all the shards of a queue.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::consumer::Purpose;
use super::shard_list::Shards;
use super::store::Store;
use super::{Consumer, Item};
use crate::outage::until;
use crate::{Bytes, Deadline, Result, ZPath};

/// Takes items from the shards of a [`ShardedQueue`](super::ShardedQueue), from each in turn.
///
/// It has a [`Consumer`] for each shard. It waits until one of them sees a free item, and takes
/// that item. So an item costs the same with any number of shards.
///
/// Each shard's consumer [claims ahead](Consumer#claiming-ahead) by itself. With `n` shards it claims
/// at most 32 / `n` items, and so none if there are more than 32 shards. It gives an unused item back
/// after 100 ms or 4 × `n` round trips, whichever is longer, but always within 1 s.
pub struct ShardedConsumer {
    /// Its path is the parent of the shards.
    store: Store,
    shards: Shards,
    consumers: BTreeMap<ZPath, Arc<Mutex<Consumer>>>,
    /// One future for each consumer, which waits for a free item. They are kept between calls, so
    /// that taking from a busy shard does not cancel the listing of another shard.
    waits: FuturesUnordered<BoxFuture<'static, (OwnedMutexGuard<Consumer>, Result<()>)>>,
}

impl ShardedConsumer {
    pub(super) fn new(store: Store, mut shards: Shards) -> Self {
        shards.latest.mark_changed();
        Self { store, shards, consumers: BTreeMap::new(), waits: FuturesUnordered::new() }
    }

    /// See [`Consumer::take`].
    pub async fn take(&mut self) -> Result<Item> {
        self.next(Purpose::Hold).await
    }

    /// See [`Consumer::take_until`].
    pub async fn take_until(&mut self, deadline: impl Into<Deadline>) -> Result<Item> {
        until(deadline.into(), &self.store.path.clone(), self.take()).await
    }

    /// See [`Consumer::pop`].
    pub async fn pop(&mut self) -> Result<Bytes> {
        loop {
            if let Some(data) = self.next(Purpose::Pop).await?.pop().await? {
                return Ok(data);
            }
        }
    }

    /// See [`Consumer::pop_until`].
    pub async fn pop_until(&mut self, deadline: impl Into<Deadline>) -> Result<Bytes> {
        until(deadline.into(), &self.store.path.clone(), self.pop()).await
    }

    async fn next(&mut self, purpose: Purpose) -> Result<Item> {
        loop {
            // `changed` fails only when the client has closed. The waits then report that error.
            let (mut consumer, waited) = tokio::select! {
                biased;
                Ok(()) = self.shards.latest.changed() => {
                    self.follow_shards();
                    continue;
                }
                Some(ready) = self.waits.next() => ready,
            };
            self.wait_for(OwnedMutexGuard::mutex(&consumer).clone());
            waited?;
            if let Some(item) = consumer.next_known(purpose, self.consumers.len()).await? {
                return Ok(item);
            }
        }
    }

    fn follow_shards(&mut self) {
        let paths = Vec::from_iter(self.shards.latest.borrow_and_update().keys().cloned());
        let mut old = std::mem::take(&mut self.consumers);
        self.waits.clear();
        for path in paths {
            let new = || Arc::new(Consumer::new(self.store.at(&path)).into());
            let consumer = old.remove(&path).unwrap_or_else(new);
            self.wait_for(Arc::clone(&consumer));
            self.consumers.insert(path, consumer);
        }
    }

    fn wait_for(&self, consumer: Arc<Mutex<Consumer>>) {
        let wait = async move {
            let mut consumer = consumer.lock_owned().await;
            let waited = consumer.wait().await;
            (consumer, waited)
        };
        self.waits.push(wait.boxed());
    }
}

impl fmt::Debug for ShardedConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShardedConsumer").field(&self.store.path).finish()
    }
}
