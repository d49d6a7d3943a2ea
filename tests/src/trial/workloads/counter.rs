//! One counter that all clients raise.

use curator_recipes::values::AtomicLong;

use super::prelude::*;

impl Work {
    pub const INCREMENT: Self = Self("Increment");
}

#[derive(Debug)]
pub(super) struct Counter;

#[async_trait(?Send)]
impl Workload for Counter {
    fn works(&self) -> Vec<Work> {
        vec![Work::INCREMENT]
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let counter = AtomicLong::new(&worker.zk, paths::COUNTER)?;
        let counter = counter.receipts_in(paths::receipts(&worker.history.name))?;
        let counting = async {
            loop {
                sleep_about(500).await;
                // Now and then with no pause at all, which makes the clients collide.
                for _ in 0..if fastrand::u8(..40) == 0 { 30 } else { 1 } {
                    let operation = worker.begin(Work::INCREMENT);
                    operation.end_at(counter.increment().await, |it| it.after.try_into().ok());
                }
            }
        };
        worker.until_rest(counting).await
    }

    async fn conclude(&self, auditor: &Auditor<'_>, _: &[Record]) -> Result<()> {
        auditor.zk.sync(paths::COUNTER).await?;
        let count = AtomicLong::new(&auditor.zk, paths::COUNTER)?.get().await?;
        auditor.history.record(Event::Counted(count.try_into()?));
        Ok(())
    }
}
