//! Each kind of queue. Consumers move the items to a journal, in the transaction that acknowledges
//! them, so the rules for streams see any item that is lost or acknowledged twice.
//!
//! Now and then a client puts or takes a burst of items, so that consumers claim ahead and
//! acknowledge in the background.

use curator_recipes::queues::{
    Consumer, DelayQueue, FifoQueue, IdQueue, PriorityQueue, Put, Queue, SimpleQueue,
};
use curator_recipes::{CreateMode, host};
use futures::future::join_all;

use super::prelude::*;

/// The items in a burst. A consumer starts to claim ahead after 8.
const BURST: usize = 30;

impl Work {
    pub const PUT: Self = Self("Put");
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Queues {
    /// The one that Java's clients use too.
    Fifo,
    Simple,
    Priority,
    Delay,
    Id,
}

impl Queues {
    fn put_and_consume(self) -> [Work; 2] {
        match self {
            Self::Fifo => [Work::PUT, Work("Consume")],
            Self::Simple => [Work("PutSimple"), Work("ConsumeSimple")],
            Self::Priority => [Work("PutPriority"), Work("ConsumePriority")],
            Self::Delay => [Work("PutDelay"), Work("ConsumeDelay")],
            Self::Id => [Work("PutId"), Work("ConsumeId")],
        }
    }

    fn path(self) -> String {
        match self {
            Self::Fifo => paths::QUEUE.into(),
            other => format!("{}-{other:?}", paths::QUEUE),
        }
    }

    fn journal(self) -> String {
        paths::journal(self.put_and_consume()[0])
    }

    async fn run<K>(
        self,
        worker: &Worker,
        queue: Queue<K>,
        put: impl Fn(&Queue<K>, &str) -> Put,
    ) -> Result<()> {
        let queue = queue.receipts_in(paths::receipts(&worker.history.name))?;
        let ([putting, consuming], journal) = (self.put_and_consume(), self.journal());
        let produce = worker.until_rest(async {
            loop {
                sleep_about(1200).await;
                let count = if fastrand::u8(..30) == 0 { BURST } else { 1 };
                let puts = (0..count).map(|_| async {
                    let operation = worker.begin_write(putting, Some(&journal), None);
                    operation.end(put(&queue, &operation.name).await);
                });
                join_all(puts).await;
            }
        });
        let consume = async {
            let (mut consumer, entry) = (queue.consumer(), format!("{journal}/item-"));
            loop {
                sleep_between_items(100).await;
                if fastrand::u8(..6) == 0 {
                    self.take_burst(worker, &mut consumer).await;
                    continue;
                }
                let operation = worker.begin(consuming);
                let consumed = async {
                    let item = consumer.take().await?;
                    sleep_about(50).await;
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
        };
        try_join(produce, consume).await.map(|((), ())| ())
    }

    /// Takes items without a pause. It may stop early, which leaves items claimed ahead in vain.
    ///
    /// A background acknowledgement cannot write to the journal. So each item is recorded as
    /// consumed first, which shows that it is not lost. It enters the journal after an `Ok`, so it
    /// is there twice if that `Ok` has left it in the queue.
    async fn take_burst(self, worker: &Worker, consumer: &mut Consumer) {
        let (entry, mut acks) = (format!("{}/item-", self.journal()), Vec::new());
        for _ in 0..fastrand::usize(BURST / 2..=BURST) {
            let Ok(item) = consumer.take_until(about(300)).await else { break };
            let (operation, value) =
                (worker.begin(self.put_and_consume()[1]), value_of(item.data()));
            worker.history.record(Event::Consumed(value.clone()));
            acks.push((operation, value, item.ack_in_background()));
        }
        let mut entries =
            worker.zk.transaction().receipts_in(paths::receipts(&worker.history.name));
        for (operation, value, acked) in acks {
            if operation.end(acked.await).is_some() {
                entries = entries.create_as(&entry, value, CreateMode::PersistentSequential);
            }
        }
        if entries.ops().is_ok_and(|ops| !ops.is_empty()) {
            // A failure only leaves these items out of the check for repeats.
            _ = entries.commit_once().await;
        }
    }
}

#[async_trait(?Send)]
impl Workload for Queues {
    fn works(&self) -> Vec<Work> {
        self.put_and_consume().into()
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(&self.path()).await?;
        auditor.make(&self.journal()).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let (zk, path) = (&worker.zk, self.path());
        match self {
            Self::Fifo => {
                let queue = FifoQueue::new(zk, path)?.lock_path(paths::QUEUE_LOCKS)?;
                self.run(worker, queue, |queue, item| queue.put(item)).await
            }
            Self::Simple => {
                self.run(worker, SimpleQueue::new(zk, path)?, |queue, item| queue.put(item)).await
            }
            Self::Priority => {
                let put = |queue: &PriorityQueue, item: &str| queue.put(item, fastrand::i32(-2..3));
                self.run(worker, PriorityQueue::new(zk, path)?.bounded(4), put).await
            }
            Self::Delay => {
                // The consumer with the fastest clock gets all items that are not yet overdue.
                let put = |queue: &DelayQueue, item: &str| match fastrand::u8(..4) {
                    0 => queue.put(item, host::now() - Duration::from_secs(60)),
                    _ => queue.put_after(item, about(1000)),
                };
                self.run(worker, DelayQueue::new(zk, path)?, put).await
            }
            Self::Id => {
                let put = |queue: &IdQueue, item: &str| queue.put(item, item.replace('/', "-"));
                self.run(worker, IdQueue::new(zk, path)?, put).await
            }
        }
    }

    /// An item that stays in the queue is missing from the journal, where the checker looks.
    async fn inspect(&self, auditor: &Auditor<'_>, _: &[Record]) -> Result<usize> {
        Ok(auditor.children(&self.path()).await?.len())
    }
}
