//! Carries out the steps of the schedule. Each function undoes its fault before it returns.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::time::Duration;

use curator_test::{
    BookKeeper, Bookie, Direction, Match, Op, PATIENCE, Proxy, Rule, Server, ZooKeeper,
};
use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use crate::Result;
use crate::client::Client;
use crate::load::Load;
use crate::schedule::{BookieFault, ClientFault, LinkFault, ServerFault, Step};
use tests::trial::history::{Event, Recorder};

/// ZooKeeper's `syncLimit`. It is longer than a session: a server that is cut off then goes on
/// answering its clients while the others expire them.
pub(crate) const SYNC_LIMIT: Duration = Duration::from_secs(8);

/// The longest stall of a link between servers after which they stay connected.
pub(crate) const LONGEST_STALL: Duration = SYNC_LIMIT.saturating_sub(Duration::from_millis(500));

/// The servers of a run, and the recorder for the conductor's part of the history.
pub(crate) struct Testbed<'a> {
    pub(crate) zk: &'a ZooKeeper,
    pub(crate) bk: &'a BookKeeper,
    pub(crate) load: Load,
    pub(crate) folder: &'a Path,
    pub(crate) history: &'a Recorder,
}

impl Testbed<'_> {
    pub(crate) async fn harm_servers(&self, step: Step<ServerFault>) -> Result<()> {
        use ServerFault::*;
        let mut rng = Rng::with_seed(step.seed);
        let voters: Vec<_> = self.zk.servers().filter(|server| !server.is_observer()).collect();
        let server = match step.fault {
            KillLeader | PauseLeader | IsolateLeader => self.zk.leader().await,
            PauseMajority => rng.choice(voters.clone()).expect("there are voters"),
            StallDown | StallUp => {
                let leader = self.zk.leader().await;
                let learners: Vec<_> = self.zk.servers().filter(|&s| s != leader).collect();
                rng.choice(learners).expect("there are followers")
            }
            _ => self.zk.server(rng.usize(..self.zk.servers().len())),
        };
        self.note("server", step.fault, server.index());
        match step.fault {
            Kill | KillLeader => server.kill(),
            Restart => server.stop().await,
            Pause | PauseLeader => server.pause(),
            PauseMajority => voters.iter().filter(|&&s| s != server).for_each(|s| s.pause()),
            Isolate | IsolateLeader => server.isolate(),
            SilenceSomeLinks => server.peer_links().filter(|_| rng.bool()).for_each(Proxy::silence),
            CutLinks => server.peer_links().for_each(Proxy::sever),
            StallDown | StallUp => {
                let way =
                    if step.fault == StallUp { Direction::ToServer } else { Direction::ToClient };
                // Whichever server it learns from, or turns to.
                let others = voters.iter().filter(|&&other| other != server);
                others.for_each(|&other| server.link_to(other).silence_only(way));
            }
        }
        match step.fault {
            Restart => {}
            StallDown | StallUp => sleep(step.length.min(LONGEST_STALL)).await,
            _ => sleep(step.length).await,
        }
        self.heal_servers();
        if !server.is_running() {
            server.start().await;
        }
        Ok(())
    }

    pub(crate) fn heal_servers(&self) {
        self.zk.heal();
        self.zk.servers().for_each(|server| server.resume());
        self.zk.servers().flat_map(Server::peer_links).for_each(Proxy::clear_frames);
    }

    /// Closes the session that last came through `link`.
    pub(crate) async fn evict(&self, link: &Proxy) {
        let Some(session) = link.session() else { return };
        self.history.record(Event::Evicting(session.id));
        // There may be no leader to ask for a long time.
        let expiry = self.zk.expire_session(session.id, &session.password);
        if timeout(PATIENCE / 2, expiry).await.is_ok() {
            self.history.record(Event::Evicted(session.id));
        }
    }

    pub(crate) async fn harm_bookies(&self, step: Step<BookieFault>) -> Result<()> {
        let mut rng = Rng::with_seed(step.seed);
        let mut bookies = self.bk.bookies();
        rng.shuffle(&mut bookies);
        let bookie = &bookies[0];
        self.note("bookie", step.fault, bookie.id());
        match step.fault {
            BookieFault::Kill => {
                bookie.kill();
                sleep(step.length).await;
            }
            BookieFault::Restart => bookie.stop().await,
            BookieFault::Pause | BookieFault::PauseTwo => {
                let paused = &bookies[..if step.fault == BookieFault::Pause { 1 } else { 2 }];
                paused.iter().for_each(|bookie| bookie.pause());
                sleep(step.length).await;
                paused.iter().for_each(|bookie| bookie.resume());
            }
            BookieFault::Link(fault) => {
                let (links, all) = ([bookie.proxy()], Match::requests());
                self.harm_links("bookie", &links, all, fault, step.length, rng).await;
            }
        }
        bookies.iter().map(Bookie::proxy).for_each(Proxy::clear_frames);
        self.revive_bookies().await
    }

    /// Starts all bookies that are down. A bookie may have ended by itself after losing its
    /// session. It cannot start while ZooKeeper has no quorum, so this keeps trying.
    pub(crate) async fn revive_bookies(&self) -> Result<()> {
        for bookie in self.bk.bookies() {
            let deadline = Instant::now() + 3 * PATIENCE;
            while !bookie.is_running() {
                match bookie.try_start().await {
                    Ok(()) => {}
                    Err(error) if Instant::now() > deadline => return Err(error.into()),
                    Err(_) => sleep(Duration::from_secs(1)).await,
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn harm_client(
        &self,
        client: &mut Client,
        step: Step<ClientFault>,
    ) -> Result<()> {
        let mut rng = Rng::with_seed(step.seed);
        self.note("client", step.fault, client.name());
        match step.fault {
            ClientFault::Kill => {
                client.kill(self)?;
                sleep(step.length / 4).await;
                client.start(self).await?;
            }
            ClientFault::Pause => {
                client.process().pause();
                sleep(step.length).await;
                client.process().resume();
            }
            ClientFault::ExpireSession => {
                let connected: Vec<_> =
                    client.links.iter().filter(|link| link.open() > 0).collect();
                if let Some(link) = rng.choice(connected) {
                    self.evict(link).await;
                }
            }
            ClientFault::Link(fault) => {
                let writes = Match::requests().when(|frame| {
                    // A quorum sync only checks the root, and changes nothing.
                    matches!(frame.op, Op::Create | Op::Delete | Op::SetData | Op::Multi)
                        && *frame.paths != ["/"]
                });
                let links: Vec<_> = client.links.iter().collect();
                self.harm_links("client", &links, writes, fault, step.length, rng).await;
            }
        }
        client.links.iter().for_each(Proxy::clear_frames);
        Ok(())
    }

    async fn harm_links(
        &self,
        side: &str,
        links: &[&Proxy],
        writes: Match,
        fault: LinkFault,
        length: Duration,
        mut rng: Rng,
    ) {
        let end = Instant::now() + length;
        while Instant::now() < end {
            let mut rules: Vec<Rule> = Vec::new();
            for link in links {
                match fault {
                    LinkFault::Cut => link.cut(),
                    LinkFault::Refuse => link.sever(),
                    LinkFault::Silence => link.silence(),
                    LinkFault::SilenceReplies => link.silence_only(Direction::ToClient),
                    LinkFault::Delay => link.delay(Duration::from_millis(rng.u64(20..500))),
                    LinkFault::LoseReplies => {
                        rules.push(link.on(writes.clone()).skip(rng.usize(..3)).lose_reply());
                    }
                }
            }
            sleep(Duration::from_millis(rng.u64(200..900))).await;
            for (link, _) in links.iter().zip(&rules).filter(|(_, rule)| rule.has_fired()) {
                self.note(side, format_args!("ReplyLost"), link.address());
            }
        }
        links.iter().for_each(|link| link.heal());
    }

    pub(crate) fn note(&self, side: &str, fault: impl Debug, target: impl Display) {
        let (kind, target) = (format!("{side} {fault:?}"), target.to_string());
        self.history.record(Event::Fault { kind, target });
    }
}
