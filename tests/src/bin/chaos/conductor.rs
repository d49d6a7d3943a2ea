//! The course of a run: start, warm up, harm, heal, and look at what is left.

use std::path::Path;
use std::time::Duration;

use curator_test::{BookKeeper, PATIENCE, ZooKeeper};
use futures::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until};

use crate::audit::Auditor;
use crate::client::{Client, Language};
use crate::faults::Stage;
use crate::history::{self, Event, Parts, Record, Recorder, Remains, Time};
use crate::schedule::{self, Step};
use crate::worker::Order;
use crate::{Result, check};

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

/// Counts what is amiss until that is nothing, or has stopped falling. A slow machine thus has all
/// the time that it needs. What is amiss in the end, the checker reports.
pub(crate) async fn settle(mut amiss: impl AsyncFnMut() -> Result<usize>) -> Result<()> {
    let (mut least, mut since) = (usize::MAX, Instant::now());
    loop {
        let count = amiss().await?;
        if count < least {
            (least, since) = (count, Instant::now());
        }
        if count == 0 || since.elapsed() > 2 * PATIENCE {
            return Ok(());
        }
        sleep(Duration::from_millis(500)).await;
    }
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
        Auditor::prepare(&self.stage).await?;
        // Java comes first, as its compiler and its start would crawl beside working clients.
        for client in self.clients.iter_mut().rev() {
            client.start(&self.stage).await?;
        }
        // This only warms them up. A client that never gets going is found out after the healing.
        self.all_progress(0).await?;
        self.stage.history.record(Event::Unleashed);
        self.harm(seed, Instant::now() + length).await?;
        self.stage.history.record(Event::Calmed);
        self.stage.zk.ready().await;
        self.stage.revive_bookies().await?;
        self.stage.history.record(Event::Healed);
        self.all_progress(history::now()).await?;
        self.wind_down().await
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

    async fn all_progress(&mut self, since: Time) -> Result<()> {
        let names: Vec<_> = self.clients.iter().map(Client::name).collect();
        settle(async || {
            let history = self.parts.catch_up()?;
            let living = check::living(history, Time::MAX);
            let all_joined = names.iter().all(|name| living.contains_key(name.as_str()));
            Ok(if all_joined { check::stalled(history, &living, since).len() } else { usize::MAX })
        })
        .await
    }

    async fn wind_down(&mut self) -> Result<()> {
        // What Java leaves behind is not ours to judge, and goes with its sessions.
        for mut java in self.clients.extract_if(.., |client| client.language == Language::Java) {
            java.kill(&self.stage)?;
        }
        let is_cache = |event: &Event| matches!(event, Event::Cached { .. });
        self.ask(Order::Rest, is_cache).await?;
        let auditor = Auditor::connect(&self.stage).await?;
        // A put that was cancelled may land later still, when nobody is there to take it.
        let mut unconsumed = Vec::new();
        settle(async || {
            unconsumed = auditor.queued().await?;
            Ok(unconsumed.len())
        })
        .await?;
        settle(async || {
            let served = auditor.tree().await?;
            self.stage.history.record(Event::Served(served.clone()));
            let answers = self.ask(Order::ShowCache, is_cache).await?;
            let differs = |answer: &&Event| {
                !matches!(answer, Event::Cached { snapshot, replayed }
                    if *snapshot == served && *replayed == served)
            };
            Ok(answers.iter().filter(differs).count())
        })
        .await?;

        let is_last = |event: &Event| matches!(event, Event::Left(Remains::Sockets, _));
        self.ask(Order::DropRecipes, is_last).await?;
        auditor.read_back(self.parts.catch_up()?).await?;
        let names: Vec<_> = self.clients.iter().map(Client::name).collect();
        auditor.find_remains(&self.stage, &names, unconsumed).await?;
        self.ask(Order::Close, is_last).await?;
        Ok(())
    }

    /// Gives all clients an order, and waits for the answer of each.
    async fn ask(
        &mut self,
        order: Order,
        is_answer: impl Fn(&Event) -> bool,
    ) -> Result<Vec<Event>> {
        let known = self.parts.catch_up()?.len();
        self.clients.iter_mut().try_for_each(|client| client.tell(order))?;
        let mut answers = Vec::new();
        for name in self.clients.iter().map(Client::name) {
            let deadline = Instant::now() + 5 * PATIENCE;
            let is_it = |record: &&Record| record.by == name && is_answer(&record.event);
            answers.push(loop {
                if let Some(answer) = self.parts.catch_up()?[known..].iter().find(is_it) {
                    break answer.event.clone();
                }
                if Instant::now() > deadline {
                    return Err(format!("{name} does not answer to {order:?}").into());
                }
                sleep(Duration::from_millis(200)).await;
            });
        }
        Ok(answers)
    }
}
