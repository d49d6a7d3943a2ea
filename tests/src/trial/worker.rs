//! A Rust client of a run. It does all workloads side by side on one session, and records what they
//! do.

use std::cell::Cell;
use std::fmt::Display;
use std::time::Duration;

use curator_recipes::{Curator, Outcome};
use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use ledger_client::{LedgerClient, LedgerClientBuilder};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::history::{Event, Recorder, Remains, Verdict, Work};
use super::{Plan, Result, settle};

/// What the conductor says at the end of a run, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Stop writing, but keep consuming, caching and the like.
    Rest,
    /// Drop everything except the session, and record which tasks and sockets are left.
    DropRecipes,
    /// Close the session, and again record which tasks and sockets are left.
    Close,
}

/// What the workloads of one client share.
#[derive(Debug)]
pub struct Worker {
    pub zk: Curator,
    pub history: Recorder,
    pub plan: Plan,
    bk: OnceCell<LedgerClient>,
    operations: Cell<u64>,
    resting: CancellationToken,
}

/// Runs a client from its start until it is closed. `sockets` counts the open sockets of its
/// process.
pub async fn run(
    plan: Plan,
    servers: &str,
    history: Recorder,
    mut orders: mpsc::UnboundedReceiver<Order>,
    sockets: fn() -> Result<usize>,
) -> Result<()> {
    let unconnected = Footprint::now(sockets)?;
    let zk = Curator::builder(servers).session_timeout(plan.session_timeout);
    // With the default of a day, the slots of a killed client could not be swept within a run.
    let zk = zk.receipt_lifetime(plan.operation_timeout);
    let zk = zk.operation_timeout(plan.operation_timeout).start()?;
    let mut works: Vec<_> = plan.workloads.iter().flat_map(|workload| workload.works()).collect();
    works.sort();
    works.dedup();
    history.record(Event::Joined(works));
    while zk.sync("/").await.is_err() {}
    let idle = Footprint { sockets: unconnected.sockets + 1, ..Footprint::now(sockets)? };

    let (bk, operations, resting) = Default::default();
    let worker = Worker { zk, history, plan, bk, operations, resting };
    worker.work(&mut orders).await?;
    let Worker { zk, history, bk, .. } = worker;
    drop(bk);
    idle.await_return(&history, sockets).await?;
    orders.recv().await;
    zk.close().await;
    unconnected.await_return(&history, sockets).await
}

impl Worker {
    /// Returns at [`Order::DropRecipes`].
    async fn work(&self, orders: &mut mpsc::UnboundedReceiver<Order>) -> Result<()> {
        let workloads = self.plan.workloads.iter().map(|workload| workload.work(self));
        let mut workloads: FuturesUnordered<_> = workloads.collect();
        loop {
            tokio::select! {
                biased;
                order = orders.recv() => {
                    if order != Some(Order::Rest) {
                        return Ok(());
                    }
                    self.resting.cancel();
                    self.history.record(Event::Resting);
                }
                ended = workloads.try_next(), if !workloads.is_empty() => ended.map(drop)?,
            }
        }
    }

    /// Runs `work`, which is a loop, and drops it at [`Order::Rest`].
    pub async fn until_rest(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            () = self.resting.cancelled() => Ok(()),
            result = work => result,
        }
    }

    /// The connection to the bookies that the client's workloads share.
    pub async fn bk(&self) -> &LedgerClient {
        self.bk.get_or_init(|| self.connect_bk(LedgerClient::builder())).await
    }

    /// A further connection to the bookies, for a workload that needs settings of its own.
    pub async fn connect_bk(&self, builder: LedgerClientBuilder) -> LedgerClient {
        let builder = builder.request_timeout(self.plan.bookie_timeout);
        let builder = builder.max_pending_bytes(self.plan.max_pending_bytes);
        let builder = builder.operation_timeout(self.plan.operation_timeout);
        loop {
            match builder.clone().build(&self.zk, &self.plan.ledger_root).await {
                Ok(bk) => return bk,
                Err(_) => sleep_about(500).await,
            }
        }
    }

    /// Records that an operation begins.
    pub fn begin(&self, work: Work) -> Operation<'_> {
        self.begin_write(work, None, None)
    }

    /// Records the beginning of an operation that adds its own name to `stream`.
    pub fn begin_write(
        &self,
        work: Work,
        stream: Option<&str>,
        token: Option<i64>,
    ) -> Operation<'_> {
        let number = self.operations.replace(self.operations.get() + 1);
        let name = format!("{}/{number}", self.history.name);
        let stream = stream.map(str::to_owned);
        self.history.record(Event::Began { op: name.clone(), work, stream, token });
        Operation { name, history: &self.history }
    }
}

/// An operation that is in the history. If it is dropped, its outcome stays unknown.
#[derive(Debug)]
pub struct Operation<'a> {
    pub name: String,
    history: &'a Recorder,
}

impl Operation<'_> {
    /// The operation's name, padded to a random size. The ledger client copies small payloads and
    /// shares large ones, and the sizes cover both.
    pub fn payload(&self) -> String {
        format!("{:1$}", self.name, fastrand::usize(..600))
    }

    pub fn end<T, E: Failure>(&self, result: std::result::Result<T, E>) -> Option<T> {
        self.end_at(result, |_| None)
    }

    pub fn end_at<T, E: Failure>(
        &self,
        result: std::result::Result<T, E>,
        position: impl FnOnce(&T) -> Option<u64>,
    ) -> Option<T> {
        let (verdict, position, error) = match &result {
            Ok(value) => (Verdict::Confirmed, position(value), None),
            Err(error) if error.had_no_effect() => (Verdict::Failed, None, Some(error.to_string())),
            Err(error) => (Verdict::Unknown, None, Some(error.to_string())),
        };
        self.history.record(Event::Ended { op: self.name.clone(), verdict, position, error });
        result.ok()
    }
}

/// The name of the operation that wrote `payload`.
pub fn value_of(payload: &[u8]) -> String {
    String::from_utf8_lossy(payload).trim_end().into()
}

/// An error that says whether its operation may have had an effect. The checker holds it to that.
pub trait Failure: Display {
    fn had_no_effect(&self) -> bool;
}

impl Failure for curator_recipes::Error {
    fn had_no_effect(&self) -> bool {
        self.outcome() != Outcome::Unknown || !self.may_have_written()
    }
}

impl Failure for ledger_client::Error {
    fn had_no_effect(&self) -> bool {
        !self.may_have_written()
    }
}

/// A random time from zero to twice `mean` milliseconds.
pub fn about(mean: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..2 * mean))
}

/// Sleeps for [about] `mean` milliseconds.
pub async fn sleep_about(mean: u64) {
    sleep(about(mean)).await;
}

/// How many tasks and sockets the process has.
#[derive(Clone, Copy)]
struct Footprint {
    tasks: usize,
    sockets: usize,
}

impl Footprint {
    fn now(sockets: fn() -> Result<usize>) -> Result<Self> {
        Ok(Self { tasks: Handle::current().metrics().num_alive_tasks(), sockets: sockets()? })
    }

    /// Waits until the process has no more tasks and sockets than `self`, and records any excess
    /// that remains.
    async fn await_return(self, history: &Recorder, sockets: fn() -> Result<usize>) -> Result<()> {
        let mut now = self;
        settle(async || {
            now = Self::now(sockets)?;
            Ok(now.tasks.saturating_sub(self.tasks) + now.sockets.saturating_sub(self.sockets))
        })
        .await?;
        let kinds = [
            (Remains::Tasks, now.tasks, self.tasks),
            (Remains::Sockets, now.sockets, self.sockets),
        ];
        for (kind, now, before) in kinds {
            let excess = (now > before).then(|| format!("{now} in place of {before}"));
            history.record(Event::Left(kind, excess.into_iter().collect()));
        }
        Ok(())
    }
}
