//! A Rust client: all workloads side by side on one session, paced, and recorded.

mod data;
mod ledgers;
mod locks;

use std::cell::Cell;
use std::fmt::Display;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, panic, thread};

use curator_recipes::cache::Cache;
use curator_recipes::{Curator, Outcome};
use futures::{FutureExt, StreamExt};
use ledger_client::LedgerClient;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing_subscriber::fmt::format::Writer;

use crate::Result;
use crate::conductor::settle;
use crate::history::{self, Event, Recorder, Remains, SESSION_TIMEOUT, Verdict, Work};

/// Where the workloads live. `ChaosPeer.java` has the same names.
pub(crate) mod paths {
    use crate::history::Work;

    pub(crate) const COUNTER: &str = "/chaos/counter";
    pub(crate) const QUEUE: &str = "/chaos/queue";
    pub(crate) const QUEUE_LOCKS: &str = "/chaos/queue-locks";
    pub(crate) const TREE: &str = "/chaos/tree";
    pub(crate) const LOG: &str = "/chaos/log";
    /// Holds the id of the ledger that was created last.
    pub(crate) const LATEST_LEDGER: &str = "/chaos/latest-ledger";
    /// With an id, the name of a ledger's stream.
    pub(crate) const LEDGER: &str = "ledger-";
    /// The workloads that have a [`journal`].
    pub(crate) const JOURNALED: [Work; 4] = [Work::Mutex, Work::Election, Work::RwLock, Work::Put];

    pub(crate) fn lock(lock: Work) -> String {
        format!("/chaos/locks/{lock:?}")
    }

    /// The parent of a sequential node for each guarded write, or each acknowledged item.
    pub(crate) fn journal(work: Work) -> String {
        format!("/chaos/journals/{work:?}")
    }

    pub(crate) fn receipts(client: &str) -> String {
        format!("/chaos/receipts/{client}")
    }
}

const WORKS: [Work; 17] = {
    use Work::*;
    [
        Mutex,
        Election,
        RwLock,
        Semaphore,
        GuardedWrite,
        Increment,
        Put,
        Consume,
        TreeWrite,
        CacheSync,
        LedgerCreate,
        LedgerAppend,
        LedgerTail,
        LedgerRecovery,
        LogTakeover,
        LogAppend,
        LogTail,
    ]
};

#[derive(Debug, clap::Args)]
pub(crate) struct Settings {
    name: String,
    servers: String,
    ledger_root: String,
    folder: PathBuf,
}

/// What the conductor says at the end of a run, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Cancel all work but consuming and caching, and show the cache.
    Rest,
    ShowCache,
    /// Drop all but the session, and tell which tasks and sockets are left.
    DropRecipes,
    /// Close the session, and tell the same.
    Close,
}

struct Worker {
    zk: Curator,
    history: Recorder,
    operations: Cell<u64>,
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let Settings { name, servers, ledger_root, folder } = settings;
    let clock: fn(&mut Writer<'_>) -> std::fmt::Result = |line| write!(line, "{}", history::now());
    tracing_subscriber::fmt().with_writer(io::stderr).with_timer(clock).init();
    // The runtime would swallow the panic of a task.
    let witness = Recorder::open(&folder, &name)?;
    panic::set_hook(Box::new(move |panic| witness.record(Event::Broke(panic.to_string()))));
    let (sender, mut orders) = mpsc::channel(1);
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(io::Result::ok);
        let mut orders = lines.map_while(|line| serde_json::from_str::<Order>(&line).ok());
        orders.try_for_each(|order| sender.blocking_send(order))
    });

    let unconnected = Footprint::now()?;
    let zk = Curator::builder(servers).session_timeout(SESSION_TIMEOUT);
    let zk = zk.operation_timeout(3 * SESSION_TIMEOUT).start()?;
    let worker = Worker { zk, history: Recorder::open(&folder, &name)?, operations: Cell::new(0) };
    worker.history.record(Event::Joined(WORKS.into()));
    while worker.zk.sync("/").await.is_err() {}
    let idle = Footprint { sockets: unconnected.sockets + 1, ..Footprint::now()? };

    worker.work(&ledger_root, &mut orders).await?;
    idle.await_return(&worker.history).await?;
    orders.recv().await;
    worker.zk.close().await;
    unconnected.await_return(&worker.history).await
}

impl Worker {
    /// Returns at [`Order::DropRecipes`].
    async fn work(&self, ledger_root: &str, orders: &mut mpsc::Receiver<Order>) -> Result<()> {
        // Reading everything again at intervals would hide a change that the cache has missed.
        let never = Duration::from_secs(7 * 24 * 3600);
        let cache = Cache::tree(&self.zk, paths::TREE).refresh_interval(never).start()?;
        let (mut events, mut replayed) = (cache.subscribe(), history::Nodes::new());
        let mut consuming = Box::pin(self.consume());
        let producing = async {
            tokio::try_join!(
                self.contend(Work::Mutex),
                self.contend(Work::Election),
                self.contend(Work::RwLock),
                self.contend(Work::Semaphore),
                self.count(),
                self.put(),
                self.change_tree(),
                self.compare(&cache),
                self.use_bookies(ledger_root),
            )
        };
        let mut producing = producing.map(|result| result.map(drop)).boxed_local();
        loop {
            tokio::select! {
                result = &mut producing => return result,
                result = &mut consuming => return result,
                Some(event) = events.next() => data::replay(event, &mut replayed),
                order = orders.recv() => {
                    match order {
                        Some(Order::Rest) => producing = std::future::pending().boxed_local(),
                        Some(Order::ShowCache) => {}
                        _ => return Ok(()),
                    }
                    let (snapshot, replayed) = (data::nodes(&cache.snapshot()), replayed.clone());
                    self.history.record(Event::Cached { snapshot, replayed });
                }
            }
        }
    }

    async fn use_bookies(&self, root: &str) -> Result<()> {
        let bk = loop {
            let builder = LedgerClient::builder().request_timeout(Duration::from_secs(3));
            match builder.operation_timeout(3 * SESSION_TIMEOUT).build(&self.zk, root).await {
                Ok(bk) => break bk,
                Err(_) => rest(500).await,
            }
        };
        let log = bk.log(paths::LOG)?;
        tokio::join!(
            self.write_ledgers(&bk),
            self.read_ledgers(&bk),
            self.write_log(&log),
            self.tail_log(&log),
        );
        Ok(())
    }

    fn begin(&self, work: Work) -> Operation<'_> {
        self.begin_write(work, None, None)
    }

    fn begin_write(&self, work: Work, stream: Option<&str>, token: Option<i64>) -> Operation<'_> {
        let number = self.operations.replace(self.operations.get() + 1);
        let name = format!("{}/{number}", self.history.name);
        let stream = stream.map(str::to_owned);
        self.history.record(Event::Began { op: name.clone(), work, stream, token });
        Operation { name, history: &self.history }
    }
}

/// An operation that is in the history. If it is dropped, its outcome stays unknown.
struct Operation<'a> {
    name: String,
    history: &'a Recorder,
}

impl Operation<'_> {
    /// The operation's name, padded to sizes on both sides of where payloads stop being copied.
    fn payload(&self) -> String {
        format!("{:1$}", self.name, fastrand::usize(..600))
    }

    fn end<T, E: Failure>(&self, result: std::result::Result<T, E>) -> Option<T> {
        self.end_at(result, |_| None)
    }

    fn end_at<T, E: Failure>(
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
pub(crate) fn value_of(payload: &[u8]) -> String {
    String::from_utf8_lossy(payload).trim_end().into()
}

/// An error, taken at its word.
trait Failure: Display {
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

/// Any time up to twice `mean` milliseconds.
fn about(mean: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..2 * mean))
}

async fn rest(mean: u64) {
    sleep(about(mean)).await;
}

#[derive(Clone, Copy)]
struct Footprint {
    tasks: usize,
    sockets: usize,
}

impl Footprint {
    fn now() -> Result<Self> {
        let files =
            fs::read_dir("/dev/fd")?.filter_map(|file| fs::metadata(file.ok()?.path()).ok());
        let sockets = files.filter(|file| file.file_type().is_socket()).count();
        Ok(Self { tasks: Handle::current().metrics().num_alive_tasks(), sockets })
    }

    /// Waits until the process is no larger than this, and records by how much it still is.
    async fn await_return(self, history: &Recorder) -> Result<()> {
        let mut now = self;
        settle(async || {
            now = Self::now()?;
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
