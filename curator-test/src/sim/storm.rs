//! Random faults, chosen by the seed.
//!
//! A *lane* is a task that causes one fault after another, with a calm between them. The servers
//! and the bookies each have one or two lanes, each process has one, and all lanes run side by
//! side.
//!
//! A lane uses only a random subset of the kinds of fault. A bug that needs a certain sequence of
//! two or three kinds is then found far sooner than if all kinds were mixed.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::net::{NodeId, any_time};
use super::{EventKind, Node, Sim};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Restart,
    Pause,
    Suspend,
    Isolate,
    Slow,
    Cut,
    StallIn,
    StallOut,
    /// Packets to the machine are held back for a while. When they arrive, the packets that it
    /// sends are held back instead.
    StallThenIsolate,
    /// Requests get through, and their replies are lost with the connection.
    LoseReplies,
    /// The client's requests are held back and its connection breaks. The requests reach the server
    /// later.
    LateRequests,
    /// The client must reconnect, and its new server at once stops hearing the leader's pings. That
    /// server reports sessions only in reply to pings, so the leader hears nothing of the session
    /// after its handshake. This is the hardest case for a lease.
    Ambush,
    /// The client's server is paused with unanswered requests. It goes on with them after the
    /// client has moved to another server.
    Strand,
    Evict,
}

use Fault::*;

const SERVERS: &[Fault] =
    &[Kill, Restart, Pause, Isolate, Slow, Cut, StallIn, StallOut, StallThenIsolate];
const BOOKIES: &[Fault] = &[Kill, Restart, Pause, Isolate, Slow, Cut, StallIn, StallOut];
const CLIENTS: &[Fault] = &[
    Kill,
    Pause,
    Suspend,
    Isolate,
    Slow,
    Cut,
    StallIn,
    StallOut,
    LoseReplies,
    LateRequests,
    Ambush,
    Strand,
    Evict,
];

#[derive(Clone)]
struct Lane {
    side: &'static str,
    targets: Vec<Node>,
    faults: Vec<Fault>,
    /// The longest calm between two faults.
    calm: Duration,
}

impl Sim {
    /// Harms the servers, the bookies and `processes` for about `length`, as the seed decides.
    ///
    /// Machines are killed and started again, paused, isolated and slowed. Links stall in one
    /// direction, and lose replies. The length of a fault is chosen relative to `syncLimit` or the
    /// session timeout. All faults have ended when this returns.
    ///
    /// Sessions may expire, but none is [evicted](Node::evict). So two holders of a lock must never
    /// overlap.
    pub async fn storm(&self, processes: &[Node], length: Duration) {
        self.run_storm(processes, length, false).await;
    }

    /// As [`storm`](Self::storm), and the processes' sessions may be evicted too.
    pub async fn storm_with_evictions(&self, processes: &[Node], length: Duration) {
        self.run_storm(processes, length, true).await;
    }

    async fn run_storm(&self, processes: &[Node], length: Duration, evicts: bool) {
        let lane = |side, targets, all: &[Fault]| {
            let mut faults: Vec<_> =
                all.iter().copied().filter(|&it| evicts || it != Evict).collect();
            fastrand::shuffle(&mut faults);
            faults.truncate(fastrand::usize(1..=faults.len()));
            // Even a brief storm has faults in each lane.
            let calm = (self.sync_timeout() * fastrand::u32(1..=8)).min(length * 3 / 4);
            Lane { side, targets, faults, calm }
        };
        let mut lanes = Vec::new();
        for _ in 0..fastrand::u8(1..=2) {
            lanes.push(lane("server", self.servers(), SERVERS));
        }
        for _ in 0..fastrand::u8(1..=2) {
            lanes.push(lane("bookie", self.bookies(), BOOKIES));
        }
        let clients = lane("client", Vec::new(), CLIENTS);
        lanes.extend(
            processes.iter().map(|it| Lane { targets: vec![it.clone()], ..clients.clone() }),
        );

        let (end, mut running) = (Instant::now() + length, JoinSet::new());
        for lane in lanes.into_iter().filter(|lane| !lane.targets.is_empty()) {
            running.spawn_local(lane.follow(end));
        }
        running.join_all().await;
    }

    fn sync_timeout(&self) -> Duration {
        self.0.settings.tick * self.0.settings.sync_limit
    }
}

impl Lane {
    async fn follow(self, end: Instant) {
        loop {
            sleep_until(end.min(Instant::now() + any_time(Duration::ZERO..self.calm))).await;
            if Instant::now() >= end {
                return;
            }
            let fault = self.faults[fastrand::usize(..self.faults.len())];
            let node = &self.targets[fastrand::usize(..self.targets.len())];
            let limit = node.sim.sync_timeout();
            // The servers drop a silent peer after `limit`. Faults that end just before that are
            // the longest that go unnoticed, so they are drawn more often.
            let length = any_time(match fastrand::u8(..4) {
                0 => Duration::ZERO..limit / 8,
                1 => Duration::ZERO..limit,
                2 => limit / 2..limit,
                _ => limit..limit * 2,
            });
            let kind = format!("{} {fault:?}", self.side);
            node.sim.world().note(node.id, EventKind::Fault { kind, length });
            inflict(fault, node, length).await;
        }
    }
}

async fn inflict(fault: Fault, node: &Node, length: Duration) {
    let moment = || any_time(Duration::ZERO..Duration::from_millis(300));
    let (me, peer) = (Some(node.id), any_peer(node));
    match fault {
        Kill | Restart => {
            node.sim.world().kill(node.id);
            sleep(if fault == Kill { length } else { moment() }).await;
            node.sim.world().start(node.id);
        }
        Pause | Suspend => {
            node.sim.world().pause(node.id, fault == Suspend);
            sleep(length).await;
            node.sim.world().resume(node.id);
        }
        Isolate | Slow | StallIn | StallOut => {
            let _fault = match fault {
                StallIn => node.obstruct(&[(peer, me)], None),
                StallOut => node.obstruct(&[(me, peer)], None),
                _ => node.obstruct(&[(me, None), (None, me)], (fault == Slow).then(moment)),
            };
            sleep(length).await;
        }
        StallThenIsolate => {
            let stalled = node.obstruct(&[(peer, me)], None);
            sleep(length).await;
            let _silenced = node.obstruct(&[(me, peer)], None);
            drop(stalled);
            sleep(2 * node.sim.sync_timeout()).await;
        }
        Cut => node.sim.world().cut(node.id, |_| true),
        LoseReplies => {
            let end = Instant::now() + length;
            while Instant::now() < end {
                let stalled = node.obstruct(&[(None, me)], None);
                sleep(moment()).await;
                node.sim.world().cut(node.id, |_| true);
                drop(stalled);
                sleep(2 * moment()).await;
            }
        }
        LateRequests => {
            let _stalled = node.obstruct(&[(me, peer)], None);
            sleep(2 * moment()).await;
            node.sim.world().cut(node.id, |other| peer.is_none_or(|peer| peer == other));
            sleep(length).await;
        }
        Ambush => _ = ambush(node).await,
        Strand => {
            let Some((server, _)) = host_of(node) else { return };
            node.sim.world().pause(server, false);
            sleep(2 * moment()).await;
            node.sim.world().cut(node.id, |other| other == server);
            sleep(length).await;
            node.sim.world().resume(server);
        }
        Evict => node.evict(),
    }
}

fn host_of(node: &Node) -> Option<(NodeId, Duration)> {
    let world = node.sim.world();
    world.ensemble.host_of(node.id, &world.net)
}

/// Carries out [`Ambush`]. It gives up if the client finds no server in time, or connects to the
/// leader.
async fn ambush(node: &Node) -> Option<()> {
    node.sim.world().cut(node.id, |_| true);
    let end = Instant::now() + node.sim.sync_timeout();
    while host_of(node).is_none() && Instant::now() < end {
        sleep(Duration::from_millis(10)).await;
    }
    let (server, timeout) = host_of(node)?;
    let upstream = upstream_of(node, server)?;
    let stalled = node.obstruct(&[(Some(upstream), Some(server))], None);
    sleep(any_time(timeout / 4..timeout * 3 / 4)).await;
    let _silenced = node.obstruct(&[(Some(server), Some(upstream))], None);
    drop(stalled);
    sleep(any_time(Duration::ZERO..timeout)).await;
    Some(())
}

fn upstream_of(node: &Node, server: NodeId) -> Option<NodeId> {
    let world = node.sim.world();
    world.ensemble.upstream(server, &world.net)
}

/// Picks the machine at the other end of a stalled link. For a follower or observer, that is
/// usually the server from which it learns. `None` stands for all machines.
fn any_peer(node: &Node) -> Option<NodeId> {
    let world = node.sim.world();
    let peers = world.net.ends(node.id).into_iter().map(|(_, peer)| peer);
    match world.ensemble.upstream(node.id, &world.net) {
        Some(upstream) if fastrand::u8(..4) > 0 => Some(upstream),
        _ => fastrand::choice(peers.collect::<Vec<_>>()).filter(|_| fastrand::u8(..4) > 0),
    }
}
