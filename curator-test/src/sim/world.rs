//! The state of a simulation: its network, its servers, and each process's clock and sockets.

use std::collections::BTreeMap;
use std::time::Duration;

use super::clock::Clock;
use super::ensemble::Ensemble;
use super::inbox::Sockets;
use super::net::{End, Net, NodeId, Packet, any_time};
use super::{Event, EventKind};

pub(super) struct World {
    pub(super) net: Net,
    /// The ZooKeeper servers. They have the lowest `NodeId`s, and all other machines are processes.
    pub(super) ensemble: Ensemble,
    pub(super) processes: BTreeMap<NodeId, Process>,
    pub(super) events: Vec<Event>,
}

/// One life of a process, from its start until it is killed.
pub(super) struct Process {
    /// Rises with each start. The main loop compares it to see when it must run the process's code
    /// again.
    pub(super) life: u32,
    pub(super) clock: Clock,
    pub(super) sockets: Sockets,
    /// When it was paused, and whether its whole machine sleeps.
    pub(super) pause: Option<(Duration, bool)>,
}

impl World {
    pub(super) fn note(&mut self, node: NodeId, kind: EventKind) {
        self.events.push(Event {
            at: self.net.now,
            node: self.net.machines[node].name.clone(),
            kind,
        });
    }

    pub(super) fn deliver(&mut self, node: NodeId, end: End, packet: Packet) {
        match self.processes.get_mut(&node) {
            Some(process) => {
                process.sockets.land(end, packet);
                self.net.wake(node, process.clock.reached);
            }
            None => self.ensemble.receive(node, end, packet, &mut self.net, &mut self.events),
        }
    }

    pub(super) fn kill(&mut self, node: NodeId) {
        let machine = &mut self.net.machines[node];
        (machine.is_up, machine.is_paused, machine.port) = (false, false, None);
        self.net.ends(node).into_iter().for_each(|(end, _)| self.net.close(end, self.net.now));
        self.net.wake(node, self.net.now);
        if !self.processes.contains_key(&node) {
            self.ensemble.stop(node, &mut self.net, &mut self.events);
        }
    }

    pub(super) fn start(&mut self, node: NodeId) {
        if self.net.machines[node].is_up {
            return;
        }
        self.net.machines[node].is_up = true;
        self.net.wake(node, self.net.now);
        match self.processes.get_mut(&node) {
            Some(process) => {
                *process = Process::new(process.life + 1, process.clock.restarted(self.net.now))
            }
            None => Ensemble::listen(node, &mut self.net),
        }
    }

    pub(super) fn pause(&mut self, node: NodeId, sleeps: bool) {
        if self.net.is_running(node) {
            self.net.machines[node].is_paused = true;
            if let Some(process) = self.processes.get_mut(&node) {
                process.pause = Some((self.net.now, sleeps));
            }
        }
    }

    pub(super) fn resume(&mut self, node: NodeId) {
        if !self.net.machines[node].is_paused {
            return;
        }
        self.net.machines[node].is_paused = false;
        let now = self.net.now;
        match self.processes.get_mut(&node) {
            Some(Process { clock, pause, .. }) => {
                if let Some((since, true)) = pause.take() {
                    clock.slept += now - since;
                }
                clock.must_jump = true;
            }
            None => self.ensemble.resumed(node, now),
        }
        // A random delay decides whether its overdue timers or its waiting packets come first.
        self.net.wake(node, now + any_time(Duration::ZERO..Duration::from_millis(2)));
        self.net.release();
    }

    /// Breaks the connections from `node` to the machines that `is_meant` picks. `node` sees the
    /// close at once. The other machines first get what it had sent.
    pub(super) fn cut(&mut self, node: NodeId, is_meant: impl Fn(NodeId) -> bool) {
        for (end, _) in self.net.ends(node).into_iter().filter(|&(_, peer)| is_meant(peer)) {
            self.net.close(end, self.net.now);
            self.deliver(node, end, Packet::Closed);
        }
    }
}

impl Process {
    pub(super) fn new(life: u32, clock: Clock) -> Self {
        Self { life, clock, sockets: Sockets::default(), pause: None }
    }
}
