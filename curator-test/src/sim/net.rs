//! The simulation's clock and network: machines, connections, and the agenda of what happens next.
//!
//! A connection has two [`End`]s. What one end sends reaches the other in order and exactly once,
//! as over TCP: a fault can hold packets back or break the connection, but never skips or reorders
//! them. Packets of different connections overtake each other freely.
//!
//! Time moves only in [`Net::advance`], which jumps to the next entry of the agenda.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;

use super::message::Message;

/// A machine's place in [`Net::machines`].
pub(super) type NodeId = usize;

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    connection: u64,
    has_dialed: bool,
}

impl End {
    pub(super) fn other(self) -> Self {
        Self { has_dialed: !self.has_dialed, ..self }
    }
}

pub(super) enum Packet {
    Dial,
    Accepted,
    Data(Bytes),
    /// Between two ZooKeeper servers.
    Quorum(Message),
    /// The sender has closed the connection. In answer to `Dial`, this is a refusal.
    Closed,
}

pub(super) struct Machine {
    pub(super) name: String,
    pub(super) is_up: bool,
    pub(super) is_paused: bool,
    /// The port that it listens on, while it is up.
    pub(super) port: Option<u16>,
    /// The key of its next wake-up in the agenda.
    wake: Option<Slot>,
}

/// Holds back or delays what goes from one machine to another. `None` stands for any.
pub(super) struct Obstacle {
    pub(super) from: Option<NodeId>,
    pub(super) to: Option<NodeId>,
    /// Without a delay, nothing passes until the obstacle is removed.
    pub(super) delay: Option<Duration>,
}

/// An open end, and the packets that are on their way to it, each with its earliest arrival.
struct Terminal {
    node: NodeId,
    peer: NodeId,
    incoming: VecDeque<(Duration, Packet)>,
}

/// A time, and a number that orders the entries of the same time.
type Slot = (Duration, u64);

enum Entry {
    Wake(NodeId),
    Arrival(End),
}

/// Why [`Net::advance`] gives a machine its turn.
pub(super) enum Due {
    Wake,
    Packet(End, Packet),
}

pub(super) struct Net {
    pub(super) now: Duration,
    pub(super) machines: Vec<Machine>,
    latency: Range<Duration>,
    agenda: BTreeMap<Slot, Entry>,
    /// All open ends. An end with incoming packets is either in the agenda or in `held`.
    terminals: BTreeMap<End, Terminal>,
    /// The ends whose next packet is held back by an obstacle or a pause.
    held: BTreeSet<End>,
    obstacles: BTreeMap<u64, Obstacle>,
    serial: u64,
}

/// A machine's address. It exists only in the simulation, and no real socket is opened for it.
pub(super) fn ip(node: NodeId) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + node as u32)
}

/// A random time in `range`, to the microsecond.
pub(super) fn any_time(range: Range<Duration>) -> Duration {
    Duration::from_micros(fastrand::u64(
        range.start.as_micros() as u64..=range.end.as_micros() as u64,
    ))
}

impl Net {
    pub(super) fn new(latency: Range<Duration>) -> Self {
        let (now, machines, agenda, terminals, held, obstacles, serial) = Default::default();
        Self { now, machines, latency, agenda, terminals, held, obstacles, serial }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn add_machine(&mut self, name: String) -> NodeId {
        assert!(self.named(&name).is_none(), "the simulation has a machine called {name} already");
        self.machines.push(Machine { name, is_up: true, is_paused: false, port: None, wake: None });
        self.wake(self.machines.len() - 1, self.now);
        self.machines.len() - 1
    }

    pub(super) fn named(&self, name: &str) -> Option<NodeId> {
        self.machines.iter().position(|machine| machine.name == name)
    }

    pub(super) fn at(&self, address: SocketAddr) -> Option<NodeId> {
        (0..self.machines.len()).find(|&node| ip(node) == address.ip())
    }

    pub(super) fn is_running(&self, node: NodeId) -> bool {
        self.machines[node].is_up && !self.machines[node].is_paused
    }

    /// Wakes the machine at `time`, unless it is to be woken sooner.
    pub(super) fn wake(&mut self, node: NodeId, time: Duration) {
        let slot = (time.max(self.now), self.next_serial());
        if self.machines[node].wake.is_none_or(|planned| planned > slot) {
            self.machines[node].wake.replace(slot).map(|later| self.agenda.remove(&later));
            self.agenda.insert(slot, Entry::Wake(node));
        }
    }

    /// Moves the clock to the next thing that a machine has to deal with.
    pub(super) fn advance(&mut self) -> (NodeId, Due) {
        loop {
            let (slot, entry) =
                self.agenda.pop_first().expect("the test's own process always wakes");
            self.now = slot.0;
            match entry {
                Entry::Wake(node) => {
                    self.machines[node].wake = None;
                    if !self.machines[node].is_paused {
                        return (node, Due::Wake);
                    }
                }
                Entry::Arrival(end) => {
                    if let Some((node, packet)) = self.arrive(end) {
                        return (node, Due::Packet(end, packet));
                    }
                }
            }
        }
    }

    fn arrive(&mut self, end: End) -> Option<(NodeId, Packet)> {
        let &Terminal { node, peer, ref incoming } = self.terminals.get(&end)?;
        // The kernel accepts connections even for a paused process, so a `Dial` is not held back.
        let is_dial = matches!(incoming.front()?.1, Packet::Dial);
        if self.is_stalled(peer, node) || (self.machines[node].is_paused && !is_dial) {
            self.held.insert(end);
            return None;
        }
        let incoming = &mut self.terminals.get_mut(&end)?.incoming;
        let (_, packet) = incoming.pop_front()?;
        if let Some(&(time, _)) = incoming.front() {
            self.expect(end, time);
        }
        if is_dial && self.machines[node].port.is_none() {
            self.close(end, self.now);
            return None;
        }
        if is_dial {
            self.send(end, Packet::Accepted, self.now);
        }
        Some((node, packet))
    }

    fn expect(&mut self, end: End, time: Duration) {
        let slot = (time.max(self.now), self.next_serial());
        self.agenda.insert(slot, Entry::Arrival(end));
    }

    fn between(&self, from: NodeId, to: NodeId) -> impl Iterator<Item = &Obstacle> {
        let is_between = move |it: &&Obstacle| {
            it.from.is_none_or(|node| node == from) && it.to.is_none_or(|node| node == to)
        };
        self.obstacles.values().filter(is_between)
    }

    fn is_stalled(&self, from: NodeId, to: NodeId) -> bool {
        self.between(from, to).any(|obstacle| obstacle.delay.is_none())
    }

    /// Whether both machines run, and each can reach the other.
    pub(super) fn can_talk(&self, a: NodeId, b: NodeId) -> bool {
        let is_clear = a == b || !(self.is_stalled(a, b) || self.is_stalled(b, a));
        is_clear && self.is_running(a) && self.is_running(b)
    }

    /// Opens a connection without a handshake, and returns its end at `from`.
    pub(super) fn join(&mut self, from: NodeId, to: NodeId) -> End {
        let end = End { connection: self.next_serial(), has_dialed: true };
        for (end, node, peer) in [(end, from, to), (end.other(), to, from)] {
            self.terminals.insert(end, Terminal { node, peer, incoming: VecDeque::new() });
        }
        end
    }

    /// Sends from `end`. A process may lag behind the simulation, so `sent` can be in the past.
    pub(super) fn send(&mut self, end: End, packet: Packet, sent: Duration) {
        let Some(&Terminal { node, peer, .. }) = self.terminals.get(&end.other()) else { return };
        if !self.terminals.contains_key(&end) {
            return;
        }
        let delay: Duration = self.between(peer, node).filter_map(|it| it.delay).sum();
        self.enqueue(end.other(), packet, sent + delay + any_time(self.latency.clone()));
    }

    fn enqueue(&mut self, end: End, packet: Packet, time: Duration) {
        let Some(terminal) = self.terminals.get_mut(&end) else { return };
        terminal.incoming.push_back((time, packet));
        if terminal.incoming.len() == 1 && !self.held.contains(&end) {
            self.expect(end, time);
        }
    }

    /// Closes `end`. The other end still gets what was sent before, but what is on its way to `end`
    /// is lost.
    pub(super) fn close(&mut self, end: End, time: Duration) {
        self.send(end, Packet::Closed, time);
        self.terminals.remove(&end);
    }

    /// The open ends at `node`, each with the machine at its other end.
    pub(super) fn ends(&self, node: NodeId) -> Vec<(End, NodeId)> {
        let own = self.terminals.iter().filter(|(_, terminal)| terminal.node == node);
        own.map(|(&end, terminal)| (end, terminal.peer)).collect()
    }

    pub(super) fn peer(&self, end: End) -> Option<NodeId> {
        self.terminals.get(&end).map(|terminal| terminal.peer)
    }

    pub(super) fn obstruct(&mut self, obstacle: Obstacle) -> u64 {
        let id = self.next_serial();
        self.obstacles.insert(id, obstacle);
        id
    }

    pub(super) fn clear(&mut self, obstacle: u64) {
        self.obstacles.remove(&obstacle);
        self.release();
    }

    /// Puts the held packets back on the agenda, each connection with a new random latency. Those
    /// that are still blocked will be held again.
    pub(super) fn release(&mut self) {
        for end in mem::take(&mut self.held) {
            self.expect(end, self.now + any_time(self.latency.clone()));
        }
    }
}
