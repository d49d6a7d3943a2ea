//! A model of a ZooKeeper 3.9 cluster, with the behaviour that clients' safety depends on.
//!
//! Each [`Server`] is a state machine with its own copy of the embedded server's tree. It has one
//! of three roles:
//!
//! - *Looking*: it has no leader and refuses clients. Every 200 to 600 ms it tries to join a leader
//!   or to win an election.
//! - *Leading*: it numbers each write and proposes it to the followers. Once a majority has logged
//!   the write, it commits it. It also expires sessions.
//! - *Learning*: it is a follower or an observer, which ZooKeeper calls learners. It passes writes
//!   towards the leader and applies the commits that come back.
//!
//! A learner goes back to looking when its link to the leader breaks or is silent for `syncLimit`.
//! A leader does so when it loses its majority. Servers talk over the same simulated network as
//! clients, so a server can lag, be cut off in one direction, or answer reads from old data.
//!
//! Elections are in this file. They exchange no messages, and only have the effects of real ones.
//! `clients` has handshakes and the order of replies. `quorum` has proposals, commits, pings and
//! session expiry. A name such as `CommitProcessor` in a comment is the Java class that a rule
//! comes from.
//!
//! Left out are local sessions, the read-only mode, reconfiguration, quotas and throttling.

mod clients;
mod quorum;

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use curator_client::{SessionId, ZPath, Zxid};

use self::clients::{Client, Waiting};
use self::quorum::{Feed, Leader, Learner};
use super::message::{Change, Ending, Message, Txn};
use super::net::{End, Net, NodeId, Packet, any_time};
use super::{Event, EventKind, Simulation};
use crate::Tree;

pub(super) const PORT: u16 = 2181;
const VIRTUAL_HOST: &str = "zookeeper";
const VIRTUAL_IP: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);

/// How long a server looks for a leader before it tries again. `FastLeaderElection` waits 200 ms
/// for better votes.
const ELECTION: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_millis(600);

pub(super) struct Ensemble {
    settings: Simulation,
    servers: Vec<Server>,
}

struct Server {
    id: NodeId,
    role: Role,
    /// When it next acts by itself: to ping its learners, check its limits or hold an election.
    next_beat: Duration,
    /// The learners that it feeds, as the leader or as an observer master.
    feeds: BTreeMap<End, Feed>,
    clients: BTreeMap<End, Client>,
    /// For each session, a request that waits for its commit, and those behind it.
    waiting: BTreeMap<SessionId, VecDeque<Waiting>>,
    sessions_made: i64,
    // The fields below are on its disk, and so survive a kill.
    tree: Tree,
    /// Each session with the timeout that it was made with.
    sessions: BTreeMap<SessionId, Duration>,
    /// Proposals that it has logged and not yet applied.
    log: VecDeque<Arc<Txn>>,
}

enum Role {
    /// It has no leader, and closes the connections of clients.
    Looking,
    Leading(Leader),
    /// A follower or an observer.
    Learning(Learner),
}

/// The parts of the simulation that a server uses apart from its own state.
struct Environment<'a> {
    net: &'a mut Net,
    events: &'a mut Vec<Event>,
    settings: &'a Simulation,
}

impl Environment<'_> {
    fn send(&mut self, end: End, message: Message) {
        self.net.send(end, Packet::Quorum(message), self.net.now);
    }

    fn note(&mut self, server: NodeId, kind: EventKind) {
        self.events.push(Event {
            at: self.net.now,
            node: self.net.machines[server].name.clone(),
            kind,
        });
    }

    fn is_majority(&self, voters: usize) -> bool {
        2 * voters > self.settings.servers
    }
}

impl Ensemble {
    pub(super) fn new(settings: &Simulation, net: &mut Net) -> Self {
        let servers = (0..settings.servers + settings.observers).map(|number| {
            let id = net.add_machine(format!("zk-{number}"));
            Self::listen(id, net);
            let (next_beat, feeds, clients, waiting, sessions_made) = Default::default();
            let (role, (tree, sessions, log)) = (Role::Looking, Default::default());
            Server {
                id,
                role,
                next_beat,
                feeds,
                clients,
                waiting,
                sessions_made,
                tree,
                sessions,
                log,
            }
        });
        Self { servers: servers.collect(), settings: settings.clone() }
    }

    pub(super) fn listen(server: NodeId, net: &mut Net) {
        net.machines[server].port = Some(PORT);
    }

    pub(super) fn receive(
        &mut self,
        server: NodeId,
        end: End,
        packet: Packet,
        net: &mut Net,
        events: &mut Vec<Event>,
    ) {
        let (server, outside) =
            (&mut self.servers[server], &mut Environment { net, events, settings: &self.settings });
        match packet {
            Packet::Dial | Packet::Accepted => {}
            Packet::Data(bytes) => server.read(end, &bytes, outside),
            Packet::Quorum(message) => server.hear(end, message, outside),
            Packet::Closed if server.upstream() == Some(end) => {
                server.stop_serving("its link broke", outside)
            }
            Packet::Closed => server.hang_up(end, outside),
        }
    }

    pub(super) fn wake(&mut self, id: NodeId, net: &mut Net, events: &mut Vec<Event>) {
        if !net.machines[id].is_up {
            return;
        }
        if net.now >= self.servers[id].next_beat {
            let settings = self.settings.clone();
            let outside = &mut Environment { net, events, settings: &settings };
            match self.servers[id].role {
                Role::Looking => self.elect(id, outside),
                _ => self.servers[id].beat(outside),
            }
            let is_looking = matches!(self.servers[id].role, Role::Looking);
            self.servers[id].next_beat =
                net.now + if is_looking { any_time(ELECTION) } else { settings.tick / 2 };
        }
        net.wake(id, self.servers[id].next_beat);
    }

    pub(super) fn stop(&mut self, server: NodeId, net: &mut Net, events: &mut Vec<Event>) {
        self.servers[server].stop_serving(
            "it was killed",
            &mut Environment { net, events, settings: &self.settings },
        );
    }

    /// Called when a paused server goes on. It does not count the pause as silence of its peers: a
    /// real server finds their packets waiting, so its reads do not time out. Sessions are
    /// different, as their timeouts have run on during the pause.
    pub(super) fn resumed(&mut self, server: NodeId, now: Duration) {
        let server = &mut self.servers[server];
        server.feeds.values_mut().for_each(|feed| feed.heard = now);
        if let Role::Learning(learner) = &mut server.role {
            learner.heard = now;
        }
    }

    /// Lets a looking server join a server that it can learn from. If there is none, it stands for
    /// election.
    fn elect(&mut self, id: NodeId, outside: &mut Environment<'_>) {
        let (voters, net) = (&self.servers[..self.settings.servers], &*outside.net);
        let needs_master = id >= voters.len() && self.settings.observer_masters && voters.len() > 1;
        let own = self.servers[id].tree.zxid();
        let offers = voters.iter().filter(|it| net.can_talk(id, it.id) && it.tree.zxid() >= own);
        let offers = offers.filter(|it| match &it.role {
            Role::Leading(_) => {
                !needs_master
                    && outside.is_majority(1 + it.followers() + usize::from(id < voters.len()))
            }
            Role::Learning(_) => needs_master,
            Role::Looking => false,
        });
        if let Some(upstream) = fastrand::choice(offers.map(|it| it.id).collect::<Vec<_>>()) {
            return self.join(id, upstream, outside);
        }
        // It wins if a majority of the voters is looking, can reach it, and has logged nothing
        // newer than it has. Every commit was logged by a majority, so the winner has all commits.
        let rank = |it: &Server| (it.log.back().map_or(it.tree.zxid(), |txn| txn.zxid), it.id);
        let looking =
            voters.iter().filter(|it| matches!(it.role, Role::Looking) && net.can_talk(id, it.id));
        let backers = looking.filter(|it| rank(it) <= rank(&self.servers[id]));
        let backers: Vec<_> = backers.map(|it| it.id).collect();
        if id < voters.len() && outside.is_majority(backers.len()) {
            let epoch = voters.iter().map(|it| it.tree.zxid().0 >> 32).max().unwrap_or(0) + 1;
            self.servers[id].lead(Zxid(epoch << 32), outside);
            backers.into_iter().filter(|&it| it != id).for_each(|it| self.join(it, id, outside));
        }
    }

    /// The learner takes over the state of `upstream`, as with a snapshot.
    fn join(&mut self, id: NodeId, upstream: NodeId, outside: &mut Environment<'_>) {
        let (end, now) = (outside.net.join(id, upstream), outside.net.now);
        let [learner, upstream] =
            self.servers.get_disjoint_mut([id, upstream]).expect("two servers");
        let votes = id < self.settings.servers;
        upstream.feeds.insert(end.other(), Feed::new(votes, now));
        (learner.tree, learner.sessions) = (upstream.tree.clone(), upstream.sessions.clone());
        learner.log = if votes { upstream.log.clone() } else { VecDeque::new() };
        learner.role = Role::Learning(Learner::new(end, now));
        if let Some(txn) = learner.log.back() {
            outside.send(end, Message::Ack(txn.zxid));
        }
        let verb = if votes { "follows" } else { "observes" };
        outside.note(id, EventKind::Role(format!("{verb} zk-{}", upstream.id)));
    }

    pub(super) fn evict(&mut self, process: NodeId, net: &mut Net, events: &mut Vec<Event>) {
        let Some(leader) = self.leader().filter(|&leader| net.is_running(leader)) else { return };
        let clients = self.servers.iter().flat_map(|server| &server.clients);
        let own = clients.filter(|(end, _)| net.peer(**end) == Some(process));
        let mut sessions: Vec<_> = own.filter_map(|(_, client)| client.session()).collect();
        // A session that is still on its way to the leader would be opened after its eviction.
        sessions.retain(|&session| self.expiry_of(session).is_some());
        let outside = &mut Environment { net, events, settings: &self.settings };
        for session in sessions {
            outside.note(leader, EventKind::Evicting(session));
            self.servers[leader].submit(session, 0, Change::Close(Ending::Evicted), None, outside);
        }
    }

    pub(super) fn all_serve(&self) -> bool {
        self.servers.iter().all(|server| !matches!(server.role, Role::Looking))
    }

    pub(super) fn leader(&self) -> Option<NodeId> {
        // A paused leader still has its role after another was elected. Only a leader of the newest
        // epoch counts, even if that one has since gone.
        let epoch = |server: &Server| server.tree.zxid().0 >> 32;
        let newest = self.servers.iter().map(epoch).max()?;
        let leads = |it: &&Server| matches!(it.role, Role::Leading(_)) && epoch(it) == newest;
        self.servers.iter().find(leads).map(|server| server.id)
    }

    pub(super) fn expiry_of(&self, session: SessionId) -> Option<Duration> {
        match &self.servers[self.leader()?].role {
            Role::Leading(leader) => leader.due(session),
            Role::Looking | Role::Learning(_) => None,
        }
    }

    /// A server on which `process` has a session, and that session's timeout.
    pub(super) fn host_of(&self, process: NodeId, net: &Net) -> Option<(NodeId, Duration)> {
        net.ends(process).into_iter().find_map(|(end, peer)| {
            Some((peer, self.servers.get(peer)?.clients.get(&end.other())?.timeout()?))
        })
    }

    /// The server that `node` learns from, if it is a learner.
    pub(super) fn upstream(&self, node: NodeId, net: &Net) -> Option<NodeId> {
        net.peer(self.servers.get(node)?.upstream()?)
    }

    pub(super) fn connect_string(&self, net: &Net) -> String {
        if self.settings.virtual_address {
            return format!("{VIRTUAL_HOST}:{PORT}");
        }
        let names = self.servers.iter().map(|it| format!("{}:{PORT}", net.machines[it.id].name));
        names.collect::<Vec<_>>().join(",")
    }

    pub(super) fn resolve(&self, host: &str) -> Option<Ipv4Addr> {
        (self.settings.virtual_address && host == VIRTUAL_HOST).then_some(VIRTUAL_IP)
    }

    /// Where a connection to `address` goes, if that is the virtual one.
    pub(super) fn behind(&self, address: SocketAddr, net: &Net) -> Option<NodeId> {
        (address.ip() == VIRTUAL_IP).then(|| {
            let up: Vec<_> = (0..self.servers.len()).filter(|&id| net.machines[id].is_up).collect();
            fastrand::choice(up).unwrap_or(0)
        })
    }

    pub(super) fn ephemerals(&self) -> Vec<(SessionId, ZPath)> {
        let newest = self.servers.iter().max_by_key(|server| server.tree.zxid());
        let nodes = newest.into_iter().flat_map(|server| server.tree.nodes());
        nodes.filter_map(|(path, node)| Some((node.stat.ephemeral_owner?, path.clone()))).collect()
    }

    pub(super) fn watches(&self, net: &Net) -> BTreeMap<String, usize> {
        let mut watches = BTreeMap::new();
        for (end, client) in self.servers.iter().flat_map(|server| &server.clients) {
            if let Some(peer) = net.peer(*end).filter(|_| client.watch_count() > 0) {
                *watches.entry(net.machines[peer].name.clone()).or_default() +=
                    client.watch_count();
            }
        }
        watches
    }
}

impl Server {
    fn upstream(&self) -> Option<End> {
        match &self.role {
            Role::Learning(learner) => Some(learner.upstream),
            Role::Looking | Role::Leading(_) => None,
        }
    }

    fn followers(&self) -> usize {
        self.feeds.values().filter(|feed| feed.votes).count()
    }

    /// Closes the connections of all clients and learners, and begins to look for a leader.
    fn stop_serving(&mut self, reason: &str, outside: &mut Environment<'_>) {
        if !matches!(self.role, Role::Looking) {
            outside.note(self.id, EventKind::Role(format!("stops serving: {reason}")));
        }
        let now = outside.net.now;
        outside.net.ends(self.id).into_iter().for_each(|(end, _)| outside.net.close(end, now));
        (self.feeds, self.clients, self.waiting) = Default::default();
        (self.role, self.next_beat) = (Role::Looking, now + any_time(ELECTION));
        outside.net.wake(self.id, self.next_beat);
    }

    fn hang_up(&mut self, end: End, outside: &mut Environment<'_>) {
        self.clients.remove(&end);
        self.feeds.remove(&end);
        outside.net.close(end, outside.net.now);
    }
}
