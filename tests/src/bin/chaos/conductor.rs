//! The course of a run: start, warm up, harm, heal, and look at what is left.

use std::path::Path;
use std::time::Duration;

use curator_test::{BookKeeper, ZooKeeper};
use futures::future::try_join_all;
use tests::trial::history::{self, Event, Parts, Recorder};
use tests::trial::worker::Order;
use tests::trial::{Cast, Plan, Result, course};
use tokio::time::{Instant, sleep_until};

use crate::client::{Client, Language};
use crate::faults::Stage;
use crate::schedule::{self, Step};

const CLIENTS: [Language; 4] = [Language::Rust, Language::Rust, Language::Rust, Language::Java];

/// Eight seconds, longer than a session: a server that is cut off then goes on answering pings
/// while the others expire its clients.
const SYNC_LIMIT: u32 = 32;

/// Returns the history, also of a run that broke off.
pub(crate) async fn run(seed: u64, length: Duration, folder: &Path) -> Result<Parts> {
    let history = Recorder::open(folder, "conductor")?;
    history.record(Event::Seeded(seed));
    let zk = ZooKeeper::builder().servers(3).proxied_links().sync_limit(SYNC_LIMIT);
    let zk = zk.try_start().await?;
    let bk = BookKeeper::builder().bookies(4).proxied().try_start(&zk).await?;
    let stage = Stage { zk: &zk, bk: &bk, folder, history: &history };
    let clients = CLIENTS.iter().zip(0..).map(|(&kind, number)| Client::new(&stage, kind, number));
    let mut run = Run { clients: clients.collect(), parts: Parts::new(folder), stage };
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
    stage: Stage<'a>,
    clients: Vec<Client>,
    parts: Parts,
}

impl Run<'_> {
    async fn conduct(&mut self, seed: u64, length: Duration) -> Result<()> {
        let (plan, servers) = (Plan::whole(self.stage.bk.root()), self.stage.zk.connect_string());
        let history = self.stage.history;
        course::prepare(&servers, &plan, history).await?;
        // Java comes first, as its compiler and its start would crawl beside working clients.
        for client in self.clients.iter_mut().rev() {
            client.start(&self.stage).await?;
        }
        // This only warms them up. A client that never gets going is found out after the healing.
        course::all_progress(self, 0).await?;
        self.stage.history.record(Event::Unleashed);
        self.harm(seed, Instant::now() + length).await?;
        self.stage.history.record(Event::Calmed);
        self.stage.zk.ready().await;
        self.stage.revive_bookies().await?;
        self.stage.history.record(Event::Healed);
        course::all_progress(self, history::now()).await?;
        // What Java leaves behind is not ours to judge, and goes with its sessions.
        for mut java in self.clients.extract_if(.., |client| client.language == Language::Java) {
            java.kill(&self.stage)?;
        }
        course::wind_down(self, &servers, &plan, history).await
    }

    async fn harm(&mut self, seed: u64, end: Instant) -> Result<()> {
        let stage = &self.stage;
        let servers = schedule::lane(seed, 0, schedule::SERVERS);
        let bookies = schedule::lane(seed, 1, schedule::BOOKIES);
        let clients = self.clients.iter_mut().zip(2..).map(|(client, number)| {
            let lane = schedule::lane(seed, number, schedule::CLIENTS);
            follow(lane, end, async move |step| stage.harm_client(client, step).await)
        });
        tokio::try_join!(
            follow(servers, end, async |step| stage.harm_servers(step).await),
            follow(bookies, end, async |step| stage.harm_bookies(step).await),
            try_join_all(clients),
        )?;
        Ok(())
    }
}

impl Cast for Run<'_> {
    fn parts(&mut self) -> &mut Parts {
        &mut self.parts
    }

    fn clients(&self) -> Vec<String> {
        self.clients.iter().map(Client::name).collect()
    }

    fn tell(&mut self, order: Order) -> Result<()> {
        self.clients.iter_mut().try_for_each(|client| client.tell(order))
    }

    async fn entries(&self, bookie: &str, ledger: u64) -> Result<Vec<u64>> {
        let bookies = self.stage.bk.bookies();
        let found = bookies.iter().find(|it| it.id() == bookie);
        Ok(found.ok_or_else(|| format!("there is no bookie {bookie}"))?.entries(ledger).await)
    }

    fn stop_bookies(&self) {
        self.stage.bk.bookies().iter().for_each(|bookie| bookie.kill());
    }

    async fn ephemerals(&self) -> Vec<(i64, String)> {
        self.stage.zk.leader().await.ephemerals().await.into_iter().collect()
    }

    async fn watches(&self) -> Vec<String> {
        self.stage.zk.ready().await;
        let mut watches = Vec::new();
        for server in self.stage.zk.servers() {
            let count = server.metric("zk_watch_count").await;
            if count > 0 {
                watches.push(format!("{count} on {server:?}: {:x?}", server.watches().await));
            }
        }
        watches
    }
}
