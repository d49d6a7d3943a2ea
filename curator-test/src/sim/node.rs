//! The faults of one machine.

use std::fmt;
use std::time::Duration;

use super::net::{NodeId, Obstacle};
use super::{EventKind, Sim};

/// A simulated machine: a ZooKeeper server, a bookie, or a process of yours.
///
/// Each method acts at once, and does nothing if the machine is in that state already.
#[derive(Clone)]
pub struct Node {
    pub(super) sim: Sim,
    pub(super) id: NodeId,
}

/// A fault of the network, which lasts until this is dropped.
#[derive(Debug)]
#[must_use = "the network heals when this is dropped"]
pub struct NetworkFault {
    sim: Sim,
    obstacles: Vec<u64>,
}

impl Node {
    /// Its host name.
    pub fn name(&self) -> String {
        self.sim.world().net.machines[self.id].name.clone()
    }

    /// Ends it without warning. A server keeps what was on its disks.
    pub fn kill(&self) {
        self.note("is killed");
        self.sim.world().kill(self.id);
    }

    /// Starts it after a [`kill`](Self::kill). A process runs its code from the beginning.
    pub fn start(&self) {
        self.note("starts");
        self.sim.world().start(self.id);
    }

    /// Stops it as `SIGSTOP` does. Its connections stay open, and what reaches it waits.
    pub fn pause(&self) {
        self.note("is paused");
        self.sim.world().pause(self.id, false);
    }

    /// As [`pause`](Self::pause), but the whole machine sleeps, so tokio's clock stands still too.
    pub fn suspend(&self) {
        self.note("sleeps");
        self.sim.world().pause(self.id, true);
    }

    /// Ends a pause or a sleep.
    pub fn resume(&self) {
        self.note("resumes");
        self.sim.world().resume(self.id);
    }

    /// Holds back all packets to and from it.
    pub fn isolate(&self) -> NetworkFault {
        self.note("is isolated");
        self.obstruct(&[(Some(self.id), None), (None, Some(self.id))], None)
    }

    /// Holds back its packets to `other`. They arrive, in order, once the result is dropped.
    pub fn stall_to(&self, other: &Self) -> NetworkFault {
        self.note(format_args!("is stalled towards {other:?}"));
        self.obstruct(&[(Some(self.id), Some(other.id))], None)
    }

    /// Makes every packet to and from it take `delay` longer.
    pub fn slow_down(&self, delay: Duration) -> NetworkFault {
        self.note(format_args!("is slowed by {delay:?}"));
        self.obstruct(&[(Some(self.id), None), (None, Some(self.id))], Some(delay))
    }

    /// Breaks its connections. What it has sent still arrives, and what was sent to it is lost.
    pub fn cut(&self) {
        self.note("loses its connections");
        self.sim.world().cut(self.id, |_| true);
    }

    /// Makes ZooKeeper's leader close this machine's sessions, as if they had expired. If there is
    /// no leader, nothing happens.
    ///
    /// The client gets no warning, as its session timeout has not passed. So it may believe that it
    /// holds a lock after the next holder has taken over.
    pub fn evict(&self) {
        let world = &mut *self.sim.world();
        world.ensemble.evict(self.id, &mut world.net, &mut world.events);
    }

    pub(super) fn obstruct(
        &self,
        ways: &[(Option<NodeId>, Option<NodeId>)],
        delay: Option<Duration>,
    ) -> NetworkFault {
        let net = &mut self.sim.world().net;
        let obstacles = ways.iter().map(|&(from, to)| net.obstruct(Obstacle { from, to, delay }));
        NetworkFault { sim: self.sim.clone(), obstacles: obstacles.collect() }
    }

    pub(super) fn note(&self, what: impl fmt::Display) {
        let what = EventKind::Control(what.to_string());
        self.sim.world().note(self.id, what);
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Drop for NetworkFault {
    fn drop(&mut self) {
        let net = &mut self.sim.world().net;
        self.obstacles.iter().for_each(|&obstacle| net.clear(obstacle));
    }
}
