//! A barrier that opens after it has been counted down a set number of times.

use crate::guard::next_event;
use crate::locks::escape_key;
use crate::outage::until;
use crate::{CreateMode, Curator, Deadline, Error, ErrorKind, EventKind, Receipts, Result, ZPath};

/// The name of a count's node, before its sequence number.
const PREFIX: &str = "count-";

/// Makes any number of processes wait until a number of jobs are done.
///
/// ```
/// use curator_recipes::barriers::CountDownLatch;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let imported = CountDownLatch::new(&zk, "/latches/import-17", 2)?;
/// // In the processes that do the jobs:
/// imported.count_down_for("users").await?;
/// imported.count_down_for("orders").await?;
/// // In the process that needs them done:
/// imported.wait().await?;
/// imported.remove().await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// The latch needs no setup, so waiting and counting can start in any order. The count is not
/// stored in ZooKeeper, so give every handle the same count. An open latch stays open until it is
/// [removed](Self::remove). Use a new path for each round.
///
/// # Layout
/// Each count is a persistent node `<path>/counts/count-<sequence number>`. For a named job, the
/// same transaction also creates `<path>/jobs/<job>`. The server numbers the counts from 0, so a
/// waiter knows the name of the last one, watches only for that node, and is woken once. A count is
/// one commit, and never conflicts with another count. Java Curator has no such recipe.
///
/// # Suspension and expiry
/// Counts belong to no session, so they stay if the process that made them dies. A wait continues
/// through outages and expiries.
#[derive(Clone, Debug)]
pub struct CountDownLatch {
    zk: Curator,
    path: ZPath,
    counts: ZPath,
    jobs: ZPath,
    count: u32,
    receipts: Receipts,
}

impl CountDownLatch {
    /// The highest count. Each count down adds a node, and the servers must be able to list them
    /// all.
    pub const MAX_COUNT: u32 = 100_000;

    /// The latch at `path`, which opens after `count` counts down. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] above [`Self::MAX_COUNT`].
    pub fn new(zk: &Curator, path: impl AsRef<str>, count: u32) -> Result<Self> {
        let path = ZPath::new(path.as_ref())?;
        if count > Self::MAX_COUNT {
            let detail = format!("a latch counts {} at most, not {count}", Self::MAX_COUNT);
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(path));
        }
        let (counts, jobs) = (path.child("counts")?, path.child("jobs")?);
        Ok(Self { zk: zk.clone(), receipts: Receipts::near(&path)?, path, counts, jobs, count })
    }

    /// Counts down by one, exactly once even if a reply is lost.
    ///
    /// # Errors
    /// Those of any write. If the error [may have written](Error::may_have_written), calling again
    /// may count twice. [`count_down_for`](Self::count_down_for) is always safe to repeat.
    ///
    /// # Cancel safety
    /// If the future is dropped, the latch may still be counted down, at most once.
    pub async fn count_down(&self) -> Result<()> {
        self.add_count(None).await
    }

    /// Counts down by one and returns `true`, unless any process has already counted down for
    /// `job`. So a job that runs again after a crash counts only once. The job's name may be any
    /// string or bytes.
    ///
    /// # Cancel safety
    /// If the future is dropped, the latch may still be counted down.
    pub async fn count_down_for(&self, job: impl AsRef<[u8]>) -> Result<bool> {
        match self.add_count(Some(self.jobs.child(escape_key(job))?)).await {
            Err(error) if error.kind() == ErrorKind::NodeExists && !error.may_have_written() => {
                Ok(false)
            }
            counted => counted.map(|()| true),
        }
    }

    /// How many counts are still needed. The result includes every count that had completed before
    /// this call.
    #[doc(alias = "getCount")]
    pub async fn remaining(&self) -> Result<u32> {
        let deadline = self.zk.default_deadline();
        let counts = self.zk.after_sync(|| self.zk.exists(&self.counts).deadline(deadline)).await?;
        Ok(self.count.saturating_sub(counts.map_or(0, |stat| stat.num_children)))
    }

    /// Waits until the count has reached zero.
    ///
    /// # Cancel safety
    /// Dropping the future leaves nothing behind.
    #[doc(alias = "await")]
    pub async fn wait(&self) -> Result<()> {
        self.wait_until(Deadline::Never).await
    }

    /// As [`wait`](Self::wait), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn wait_until(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let Some(number) = self.count.checked_sub(1) else { return Ok(()) };
        let last = self.counts.child(format!("{PREFIX}{number:010}"))?;
        until(deadline.into(), &self.path, async {
            let mut outage = self.zk.outage();
            while let Err(error) = self.wait_for_creation(&last).await {
                outage.wait(error).await?;
            }
            Ok(())
        })
        .await
    }

    /// Deletes the counts, which closes the latch again. Call it only when every waiter has passed.
    /// A waiter that starts later, or that is disconnected at that moment, waits for a new round.
    ///
    /// # Cancel safety
    /// If the future fails or is dropped, some counts may be left. Call it again before the path is
    /// used for another round.
    pub async fn remove(&self) -> Result<()> {
        let deadline = self.zk.default_deadline();
        for folder in [&self.jobs, &self.counts] {
            let delete = self.zk.delete(folder).recursive().quiet();
            delete.receipts(&self.receipts).deadline(deadline).await?;
        }
        self.zk.tidy(&self.path).await;
        Ok(())
    }

    /// Creates the node of one count, together with the node `job` if there is one. Missing folders
    /// are created when the server reports them.
    async fn add_count(&self, job: Option<ZPath>) -> Result<()> {
        let deadline = self.zk.default_deadline();
        let mut step = self.zk.transaction().deadline(deadline);
        let mut folders = vec![&self.counts];
        if let Some(job) = job {
            step = step.create(job, "");
            folders.push(&self.jobs);
        }
        let step = step.create_as(self.counts.child(PREFIX)?, "", CreateMode::PersistentSequential);
        let mut made = None;
        loop {
            match self.receipts.commit(step.clone()).await {
                Err(error) if error.kind() == ErrorKind::NoNode && !error.may_have_written() => {}
                result => return result,
            }
            made.get_or_insert_with(|| TidyOnDrop(self));
            for folder in &folders {
                self.zk.ensure_path(folder).temporary().deadline(deadline).await?;
            }
        }
    }

    async fn wait_for_creation(&self, last: &ZPath) -> Result<()> {
        // A server that lags could still show the counts of a round that has been removed.
        let mut read = self.zk.after_sync(|| self.zk.exists(last).watched()).await?;
        while let (None, created) = read {
            if next_event(&self.zk, created).await == Some(EventKind::Created) {
                break;
            }
            read = self.zk.exists(last).watched().await?;
        }
        Ok(())
    }
}

/// When dropped, asks for the latch's folders to be deleted if they are empty. They are empty if
/// they were created for a count that then failed or was cancelled.
struct TidyOnDrop<'a>(&'a CountDownLatch);

impl Drop for TidyOnDrop<'_> {
    fn drop(&mut self) {
        let CountDownLatch { zk, counts, jobs, .. } = self.0;
        drop((zk.tidy(counts), zk.tidy(jobs)));
    }
}
