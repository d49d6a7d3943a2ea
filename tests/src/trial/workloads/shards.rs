//! A sharded queue whose threshold is so low that clients race to add shards. As in `queues.rs`,
//! consumers move each item to a journal.

use curator_recipes::CreateMode::PersistentSequential;
use curator_recipes::queues::{FifoQueue, ShardedQueue, kind};

use super::prelude::*;

const PUT: Work = Work("PutSharded");
const CONSUME: Work = Work("ConsumeSharded");

const PATH: &str = "/chaos/shards";
const MAX_SHARDS: usize = 3;

#[derive(Debug)]
pub(super) struct Shards;

#[async_trait(?Send)]
impl Workload for Shards {
    fn works(&self) -> Vec<Work> {
        vec![PUT, CONSUME]
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(&paths::journal(PUT)).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let queue = loop {
            let queue = FifoQueue::new(&worker.zk, PATH)?;
            let queue = queue.receipts_in(paths::receipts(&worker.history.name))?.sharded();
            match queue
                .threshold(1)
                .max_shards(MAX_SHARDS)
                .check_interval(about(2000) + REPORT)
                .await
            {
                Ok(queue) => break queue,
                Err(_) => sleep_about(500).await,
            }
        };
        try_join(worker.until_rest(produce(worker, &queue)), consume(worker, &queue))
            .await
            .map(drop)
    }

    async fn inspect(&self, auditor: &Auditor<'_>, _: &[Record]) -> Result<usize> {
        let (shards, mut items) = (auditor.children(PATH).await?, 0);
        if shards.len() > MAX_SHARDS {
            auditor.history.record(Event::Broke(format!("too many shards: {shards:?}")));
        }
        for shard in shards {
            items += auditor.children(&shard).await?.len();
        }
        Ok(items)
    }
}

async fn produce(worker: &Worker, queue: &ShardedQueue<kind::Fifo>) -> Result<()> {
    loop {
        sleep_about(1000).await;
        let operation = worker.begin_write(PUT, Some(&paths::journal(PUT)), None);
        operation.end(queue.queue().put(&operation.name).await);
    }
}

async fn consume(worker: &Worker, queue: &ShardedQueue<kind::Fifo>) -> Result<()> {
    let (mut consumer, entry) = (queue.consumer(), format!("{}/item-", paths::journal(PUT)));
    loop {
        sleep_between_items(300).await;
        let operation = worker.begin(CONSUME);
        let moved = consumer.take().and_then(|item| {
            let value = value_of(item.data());
            item.ack_with(|writes| writes.create_as(&entry, value, PersistentSequential))
        });
        operation.end(moved.await);
    }
}
