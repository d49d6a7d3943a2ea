//! Runs the fault run: it starts the servers and clients, injects faults, ends them, and looks at
//! what is left.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use curator_test::{BookKeeper, ZooKeeper};
use futures::future::{Either, try_join_all};
use tests::trial::history::{self, Event, HistoryReader, Recorder};
use tests::trial::worker::Order;
use tests::trial::{Deployment, Result, phases};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::client::{Client, Language, Route};
use crate::faults::{SYNC_LIMIT, Testbed};
use crate::holder_faults::Targets;
use crate::load::Load;
use crate::schedule::{self, Step};

const CLIENTS: [(Language, Route); 4] = [
    (Language::Rust, Route::Voters),
    (Language::Rust, Route::Observers),
    (Language::Rust, Route::VirtualAddress),
    (Language::Java, Route::Voters),
];

const TICK: Duration = Duration::from_millis(250);

/// How many adds, and how many reads, may wait in a bookie. At the stock 10,000, clients that share
/// the machine with the bookies would never be told "too many requests".
const BOOKIE_QUEUE: u32 = 200;

/// Returns the history, also of a run that broke off.
pub(crate) async fn run(seed: u64, length: Duration, folder: &Path) -> Result<HistoryReader> {
    let history = Recorder::open(folder, "conductor")?;
    history.record(Event::Seeded(seed));
    // One observer learns from the leader, and one from a follower.
    let zk = ZooKeeper::builder().servers(3).observers(2).observer_masters().direct_observers(1);
    let zk = zk.proxied_links().tick(TICK).sync_limit(SYNC_LIMIT.div_duration_f32(TICK) as u32);
    let zk = zk.try_start().await?;
    let bk = (BookKeeper::builder().bookies(4).proxied())
        // Counting the copies uses up an index page for each ledger; see `Bookie::entries`.
        .property("pageLimit", 20_000)
        .property("maxPendingAddRequestsPerThread", BOOKIE_QUEUE)
        .property("maxPendingReadRequestsPerThread", BOOKIE_QUEUE);
    let bk = bk.try_start(&zk).await?;
    let testbed =
        Testbed { zk: &zk, bk: &bk, load: Load::of_run(length), folder, history: &history };
    let clients = CLIENTS
        .iter()
        .zip(0..)
        .map(|(&(language, route), number)| Client::new(&testbed, language, route, number));
    let mut run = Run { clients: clients.collect(), parts: HistoryReader::new(folder), testbed };
    if let Err(error) = run.conduct(seed, length).await {
        history.record(Event::Broke(format!("the run broke off: {error}")));
    }
    Ok(run.parts)
}

async fn follow<F>(
    lane: impl Iterator<Item = Step<F>>,
    end: Instant,
    mut harm: impl AsyncFnMut(Step<F>) -> Result<()>,
) -> Result<()> {
    for step in lane {
        sleep_until(end.min(Instant::now() + step.calm)).await;
        if Instant::now() >= end {
            break;
        }
        harm(step).await?;
    }
    Ok(())
}

struct Run<'a> {
    testbed: Testbed<'a>,
    clients: Vec<Client>,
    parts: HistoryReader,
}

impl Run<'_> {
    async fn conduct(&mut self, seed: u64, length: Duration) -> Result<()> {
        let (plan, servers) =
            (self.testbed.load.plan(self.testbed.bk.root()), self.testbed.zk.connect_string());
        let history = self.testbed.history;
        phases::prepare(&servers, &plan, history).await?;
        // The Java client starts first, because compiling and starting it would be very slow beside
        // working clients.
        for client in self.clients.iter_mut().rev() {
            client.start(&self.testbed).await?;
        }
        // This only lets the clients warm up, and fails nothing. A client that never works fails
        // the check on progress after the faults.
        phases::all_progress(self, 0).await?;
        self.testbed.history.record(Event::FaultsBegan);
        self.harm(seed, Instant::now() + length).await?;
        self.testbed.history.record(Event::FaultsEnded);
        self.testbed.zk.ready().await;
        self.testbed.revive_bookies().await?;
        self.testbed.history.record(Event::Healed);
        phases::all_progress(self, history::now()).await?;
        // We do not check what the Java client leaves behind. Killing it lets its nodes and watches
        // go with its sessions.
        for mut java in self.clients.extract_if(.., |client| client.language == Language::Java) {
            java.kill(&self.testbed)?;
        }
        phases::wind_down(self, &servers, &plan, history).await
    }

    async fn harm(&mut self, seed: u64, end: Instant) -> Result<()> {
        let testbed = &self.testbed;
        let clients = self.clients.iter_mut().map(Mutex::new).collect();
        let targets = &Targets { clients, parts: RefCell::new(&mut self.parts) };
        let servers = schedule::lane(seed, 0, schedule::SERVERS);
        let bookies = schedule::lane(seed, 1, schedule::BOOKIES);
        let holders = schedule::lane(seed, 2, schedule::HOLDERS);
        let in_turn = holders.zip(servers).flat_map(|(holder, server)| {
            [holder.with(Either::Left(holder.fault)), server.with(Either::Right(server.fault))]
        });
        let clients = targets.clients.iter().zip(3..).map(|(client, number)| {
            let lane = schedule::lane(seed, number, schedule::CLIENTS);
            follow(lane, end, async move |step| {
                testbed.harm_client(*client.lock().await, step).await
            })
        });
        tokio::try_join!(
            follow(in_turn, end, async |step| match step.fault {
                Either::Left(fault) => testbed.harm_holder(targets, step.with(fault)).await,
                Either::Right(fault) => testbed.harm_servers(step.with(fault)).await,
            }),
            follow(bookies, end, async |step| testbed.harm_bookies(step).await),
            try_join_all(clients),
        )?;
        Ok(())
    }
}

impl Deployment for Run<'_> {
    fn parts(&mut self) -> &mut HistoryReader {
        &mut self.parts
    }

    fn clients(&self) -> Vec<String> {
        self.clients.iter().map(Client::name).collect()
    }

    fn tell(&mut self, order: Order) -> Result<()> {
        self.clients.iter_mut().try_for_each(|client| client.tell(order))
    }

    async fn entries(&self, bookie: &str, ledger: u64) -> Result<Vec<u64>> {
        let bookies = self.testbed.bk.bookies();
        let found = bookies.iter().find(|it| it.id() == bookie);
        Ok(found.ok_or_else(|| format!("there is no bookie {bookie}"))?.entries(ledger).await)
    }

    fn stop_bookies(&self) {
        self.testbed.bk.bookies().iter().for_each(|bookie| bookie.kill());
    }

    async fn ephemerals(&self) -> Vec<(i64, String)> {
        self.testbed.zk.leader().await.ephemerals().await.into_iter().collect()
    }

    async fn watches(&self) -> Vec<String> {
        self.testbed.zk.ready().await;
        let mut watches = Vec::new();
        for server in self.testbed.zk.servers() {
            let count = server.metric("zk_watch_count").await;
            if count > 0 {
                watches.push(format!("{count} on {server:?}: {:x?}", server.watches().await));
            }
        }
        watches
    }
}
