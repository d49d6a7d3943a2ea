//! Faults that hit the current holder of a lock, or the links between it and ZooKeeper's leader.
//!
//! Random faults seldom cut a holder off in just the way that would show a lease to be too long.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::pending;
use std::iter;
use std::time::Duration;

use curator_test::{Direction, Proxy, Server};
use fastrand::Rng;
use tests::trial::Result;
use tests::trial::history::{self, Event, HistoryReader, SESSION_TIMEOUT, Time};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::sleep;

use crate::client::Client;
use crate::faults::{LONGEST_STALL, Testbed};
use crate::schedule::{HolderFault, Step};

/// A holder records its hold more often than this, in microseconds.
const RECENT: Time = 200_000;

/// Long enough for the servers to expire a session, and for a successor to begin.
const UNTIL_SUCCESSION: Duration = SESSION_TIMEOUT.saturating_add(Duration::from_secs(2));

/// The clients, each locked while a fault is on it, and the history that tells who holds what.
pub(crate) struct Targets<'a> {
    pub(crate) clients: Vec<Mutex<&'a mut Client>>,
    pub(crate) parts: RefCell<&'a mut HistoryReader>,
}

impl<'a> Targets<'a> {
    /// A client that holds a lock alone and has no other fault, with its session.
    fn holder(&self, rng: &mut Rng) -> Result<Option<(MutexGuard<'_, &'a mut Client>, i64)>> {
        let (mut parts, since) = (self.parts.borrow_mut(), history::now() - RECENT);
        let known = parts.catch_up()?;
        // Each client's records come in a block, so the recent ones are not simply the last.
        let recent = known.iter().rev().take(20_000).filter(|record| record.at > since);
        let mut holders: Vec<_> = recent
            .filter_map(|record| match &record.event {
                Event::Held(hold) if hold.token.is_some() => Some((&record.by, hold.session?)),
                _ => None,
            })
            .collect();
        rng.shuffle(&mut holders);
        Ok(holders.into_iter().find_map(|(name, session)| {
            let mut free = self.clients.iter().filter_map(|client| client.try_lock().ok());
            Some((free.find(|client| client.name() == *name)?, session))
        }))
    }
}

impl Testbed<'_> {
    /// Does nothing if it finds no holder within a session timeout.
    pub(crate) async fn harm_holder(
        &self,
        targets: &Targets<'_>,
        step: Step<HolderFault>,
    ) -> Result<()> {
        const PAUSE: Duration = Duration::from_millis(50);
        let mut rng = Rng::with_seed(step.seed);
        for _ in 0..SESSION_TIMEOUT.div_duration_f32(PAUSE) as u32 {
            if let Some((client, session)) = targets.holder(&mut rng)?
                && let Some((link, server)) = client.connection(self, session)
            {
                let way_up = way_up(server).await;
                self.note(
                    "holder",
                    step.fault,
                    format!("{} on server {}", client.name(), server.index()),
                );
                match step.fault {
                    HolderFault::Trap => tokio::select! {
                        biased;
                        () = trap(&client, link, &way_up, step.length, rng) => {}
                        never = self.record_expiry(session) => match never {},
                    },
                    HolderFault::Evict => {
                        client.links.iter().for_each(Proxy::silence);
                        self.evict(link).await;
                        sleep(SESSION_TIMEOUT).await;
                    }
                    HolderFault::Strand => strand(link, server, &way_up, step.length, rng).await,
                }
                client.links.iter().for_each(Proxy::heal);
                self.heal_servers();
                break;
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }

    /// Records a time by which the leader had expired `session`. The checker compares it with the
    /// ends of that session's leases. No other lane can evict the session meanwhile, because its
    /// client is locked.
    async fn record_expiry(&self, session: i64) -> Infallible {
        let leader = self.zk.leader().await;
        // A session that is already gone may have been evicted, which says nothing about its
        // leases.
        if leader.knows(session).await == Some(true) {
            while leader.knows(session).await != Some(false) {
                sleep(Duration::from_millis(200)).await;
            }
            self.history.record(Event::Expired { session, due: history::now() });
        }
        pending().await
    }
}

/// The links between servers that a request takes from `server` to the leader.
async fn way_up(mut server: Server<'_>) -> Vec<&Proxy> {
    let mut links = Vec::new();
    // The longest way has two links: from an observer to its master, and on to the leader. Roles
    // can change while we ask, so the limit also prevents a loop.
    while links.len() < 2
        && let Some(upstream) = server.upstream().await.filter(|&upstream| upstream != server)
    {
        links.push(server.link_to(upstream));
        server = upstream;
    }
    links
}

/// Delivers old replies to the holder after the leader has stopped hearing from it. A client that
/// renews its lease from the time at which a reply arrives then outlives its session.
///
/// One link between the holder and the leader first holds back the replies, and then the requests
/// too. After that it delivers the replies only. The holder cannot reach another server, while its
/// rivals go on.
async fn trap(client: &Client, link: &Proxy, way_up: &[&Proxy], length: Duration, mut rng: Rng) {
    let links: Vec<_> = iter::once(link).chain(way_up.iter().copied()).collect();
    let stalled = links[rng.usize(..links.len())];
    // A client gives up on a silent server after a third of its timeout.
    let brief = (SESSION_TIMEOUT / 3).mul_f32(0.5 + rng.f32() * 0.4);
    let stall = if rng.u8(..5) == 0 { length.min(LONGEST_STALL) } else { brief };
    // How long requests still pass. This is usually short: if they pass for long, the holder may
    // get enough replies to finish and release the lock.
    let open = if rng.u8(..3) == 0 { stall } else { stall / 20 };

    client.links.iter().for_each(Proxy::refuse);
    stalled.silence_only(Direction::ToClient);
    sleep(open).await;
    stalled.silence_only(Direction::ToServer);
    sleep(stall - open).await;
    stalled.unsilence(Direction::ToClient);
    sleep(UNTIL_SUCCESSION).await;
}

/// Leaves the holder's requests waiting in its server while the holder moves to another server. The
/// old requests are carried out afterwards, and must not undo or repeat what the holder has done
/// since.
async fn strand(
    link: &Proxy,
    server: Server<'_>,
    way_up: &[&Proxy],
    length: Duration,
    mut rng: Rng,
) {
    match rng.choice(way_up).filter(|_| rng.bool()) {
        Some(above) => above.silence_only(Direction::ToServer),
        None => server.pause(),
    }
    sleep(Duration::from_millis(rng.u64(200..600))).await;
    link.cut();
    sleep(length.min(LONGEST_STALL - Duration::from_millis(600))).await;
}
