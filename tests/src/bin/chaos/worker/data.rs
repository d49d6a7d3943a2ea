//! The counter, the queue and the cached tree.

use curator_recipes::CreateMode;
use curator_recipes::cache::{Cache, CacheEvent, Snapshot};
use curator_recipes::queues::FifoQueue;
use curator_recipes::values::AtomicLong;

use super::{Worker, paths, rest, value_of};
use crate::Result;
use crate::history::{Event, Nodes, Work};

impl Worker {
    pub(super) async fn count(&self) -> Result<()> {
        let counter = AtomicLong::new(&self.zk, paths::COUNTER)?;
        let counter = counter.receipts_in(paths::receipts(&self.history.name))?;
        loop {
            rest(500).await;
            let operation = self.begin(Work::Increment);
            operation.end_at(counter.increment().await, |change| change.after.try_into().ok());
        }
    }

    fn queue(&self) -> Result<FifoQueue> {
        let queue = FifoQueue::new(&self.zk, paths::QUEUE)?.lock_path(paths::QUEUE_LOCKS)?;
        Ok(queue.receipts_in(paths::receipts(&self.history.name))?)
    }

    pub(super) async fn put(&self) -> Result<()> {
        let (queue, journal) = (self.queue()?, paths::journal(Work::Put));
        loop {
            rest(1200).await;
            let operation = self.begin_write(Work::Put, Some(&journal), None);
            operation.end(queue.put(&operation.name).await);
        }
    }

    /// Moves items to the journal, in the transaction that acknowledges them.
    pub(super) async fn consume(&self) -> Result<()> {
        let mut consumer = self.queue()?.consumer();
        let entry = format!("{}/item-", paths::journal(Work::Put));
        loop {
            rest(100).await;
            let operation = self.begin(Work::Consume);
            let consumed = async {
                let item = consumer.take().await?;
                rest(50).await;
                let (value, mode) = (value_of(item.data()), CreateMode::PersistentSequential);
                match fastrand::u8(..12) {
                    0 => Ok(()),
                    1 => item.release().await,
                    2 => item.requeue().await,
                    _ => item.ack_with(|writes| writes.create_as(&entry, value, mode)).await,
                }
            };
            operation.end(consumed.await);
        }
    }

    pub(super) async fn change_tree(&self) -> Result<()> {
        loop {
            rest(600).await;
            let (operation, path) = (self.begin(Work::TreeWrite), any_node());
            operation.end(match fastrand::u8(..4) {
                0 => self.zk.delete(path).recursive().quiet().await,
                _ => self
                    .zk
                    .create(path)
                    .data(&operation.name)
                    .with_parents()
                    .or_set()
                    .await
                    .map(drop),
            });
        }
    }

    pub(super) async fn compare(&self, cache: &Cache) -> Result<()> {
        loop {
            rest(800).await;
            let (operation, path) = (self.begin(Work::CacheSync), any_node());
            let compared = async {
                let before = self.zk.exists(&path).await?.map(|stat| stat.mzxid.0);
                let cached = cache.sync().await?.get(&path).map(|node| node.stat().mzxid.0);
                let after = self.zk.exists(&path).await?.map(|stat| stat.mzxid.0);
                self.history.record(Event::Compared { path, before, cached, after });
                Ok::<_, curator_recipes::Error>(())
            };
            operation.end(compared.await);
        }
    }
}

fn any_node() -> String {
    let depth = fastrand::u8(1..=3);
    (0..depth).fold(paths::TREE.into(), |path, _| format!("{path}/{}", fastrand::char('a'..='c')))
}

pub(super) fn nodes(snapshot: &Snapshot) -> Nodes {
    snapshot.iter().map(|node| (node.path().to_string(), node.stat().mzxid.0)).collect()
}

/// # Panics
///
/// If the event does not follow from those before it.
pub(super) fn replay(event: CacheEvent, nodes: &mut Nodes) {
    let (old, new) = match &event {
        CacheEvent::Created(new) => (None, Some(new)),
        CacheEvent::Changed { old, new } => (Some(old), Some(new)),
        CacheEvent::Deleted(old) => (Some(old), None),
        _ => return,
    };
    let path = old.or(new).expect("each of these events has a node").path().to_string();
    assert_eq!(nodes.remove(&path), old.map(|old| old.stat().mzxid.0), "a gap before {event:?}");
    nodes.extend(new.map(|new| (path, new.stat().mzxid.0)));
}
