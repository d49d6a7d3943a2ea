//! Your code, ZooKeeper and bookies on simulated time and a simulated network, from one seed.
//!
//! A minute takes milliseconds, and the same seed gives the same run, so a failure can be replayed.
//! `docs/testing.md` tests a leader election in this way.
//!
//! ```
//! use std::time::Duration;
//!
//! use curator_client::{Client, CreateMode, NewNode};
//! use curator_test::sim::Simulation;
//!
//! Simulation::new(7).run(async |sim| {
//!     let servers = sim.connect_string();
//!     let owner = sim.spawn("owner", move || {
//!         let builder = Client::builder(&servers);
//!         async move {
//!             let client = builder.connect().await.unwrap();
//!             let node = NewNode::new("/owner", CreateMode::Ephemeral).unwrap();
//!             client.session().create(node).await.unwrap();
//!             std::future::pending().await
//!         }
//!     });
//!     tokio::time::sleep(Duration::from_secs(5)).await;
//!     assert_eq!(sim.ephemerals().len(), 1);
//!     owner.kill();
//!     tokio::time::sleep(Duration::from_secs(60)).await;
//!     assert!(sim.ephemerals().is_empty());
//! });
//! ```
//!
//! # How it works
//!
//! A simulation is a set of machines ([`Node`]s) on one thread. The ZooKeeper servers are models:
//! state machines that exchange simulated packets. Everything else is a *process*, which runs real
//! async code on a tokio runtime of its own whose clock is paused. The test itself, each bookie and
//! each program that you [spawn](Sim::spawn) is a process.
//!
//! One agenda lists what happens next: a packet arrives, or a machine is woken. The main loop takes
//! the earliest entry and sets the simulated time to it. It then lets that machine run until all
//! its tasks wait. What the machine has sent goes on the agenda with a random latency. Nothing ever
//! waits for real time, and every random choice comes from `fastrand`, which is seeded once.
//!
//! A machine is running, paused or down. A paused machine gets no turns, and packets for it wait. A
//! process that is killed has its runtime dropped and its connections closed. When it is started
//! again, its code runs from the beginning. Servers and bookies keep what they had on disk.
//!
//! These things always hold:
//!
//! - A connection delivers in order and exactly once, like TCP. A fault can delay packets or break
//!   the connection, but never skips a packet.
//! - A process never sees a packet before the time at which it was sent.
//! - Each process has its own clock, which may run slightly fast or slow. [`now`] gives the true
//!   time.
//!
//! # What keeps a run repeatable
//!
//! - Take timers from `tokio::time`, chance from `fastrand`, and sockets, the time of day and ids
//!   from `curator_client::host`. Opening one of tokio's sockets panics. Start no threads.
//! - tokio has chance of its own, which cannot be seeded: make each `select!` biased, and let only
//!   one task at a time wait on a `watch` channel.
//! - Let nothing depend on the order of a `HashMap`.
//!
//! # Sharing memory between processes
//!
//! All processes run on one thread, so they can report to the test through an `Rc`. They take
//! turns, and one may be up to 34 ms behind another. To order events that are closer together than
//! that, record [`now`] with each.

mod bookies;
mod clock;
mod ensemble;
mod inbox;
mod message;
mod net;
mod node;
mod process;
mod socket;
mod storm;
mod world;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use curator_client::{SessionId, ZPath};
use parking_lot::{Mutex, MutexGuard};

use self::clock::Clock;
use self::ensemble::Ensemble;
use self::net::{Due, Net, NodeId};
pub use self::node::{NetworkFault, Node};
use self::process::{ProcessContext, Program, Running};
use self::world::{Process, World};
use crate::bookie::Queue;

/// How many of the last events a failure shows.
const SHOWN_EVENTS: usize = 15;

/// The settings of a simulation. By default it has three ZooKeeper servers with stock timeouts, and
/// no bookies.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is run"]
pub struct Simulation {
    seed: u64,
    servers: usize,
    observers: usize,
    observer_masters: bool,
    virtual_address: bool,
    tick: Duration,
    sync_limit: u32,
    bookies: usize,
    bookie_queue: Option<Queue>,
    latency: Range<Duration>,
    drift: f64,
}

/// A running simulation, as the test sees it.
#[derive(Clone)]
pub struct Sim(Rc<SimState>);

struct SimState {
    settings: Simulation,
    world: Arc<Mutex<World>>,
    programs: RefCell<BTreeMap<NodeId, Program>>,
    bookies: RefCell<Vec<bookies::Bookie>>,
}

/// Something that happened to a machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// When, by [`now`].
    pub at: Duration,
    /// The machine's name.
    pub node: String,
    /// What it was.
    pub kind: EventKind,
}

/// What an [`Event`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The test has called a method of a [`Node`], such as `kill`. The text says which.
    Control(String),
    /// A [storm](Sim::storm) has begun a fault.
    Fault {
        /// Such as `server Pause`.
        kind: String,
        /// How long it lasts. This means nothing for a fault that is over at once, such as a cut.
        length: Duration,
    },
    /// A server has begun or stopped to lead, follow or observe.
    Role(String),
    /// The expiry of a session has been committed.
    Expired {
        /// The session.
        session: SessionId,
        /// The earliest time at which the session could expire: one timeout after the leader last
        /// heard of it. The leader acts at its next tick.
        due: Duration,
    },
    /// The leader has been told to [evict](Node::evict) the session.
    Evicting(SessionId),
    /// The eviction has been committed.
    Evicted(SessionId),
}

/// The true time since the simulation began, whatever the caller's own clock says. `None` outside
/// a simulation.
pub fn now() -> Option<Duration> {
    ProcessContext::current().map(|inside| inside.true_time(&inside.world.lock()))
}

/// The time, by [`now`], from which ZooKeeper's leader may expire `session` if it hears no more of
/// it. A client's lease must end before that. `None` if no leader knows the session, and outside a
/// simulation.
pub fn expiry_of(session: SessionId) -> Option<Duration> {
    ProcessContext::current()?.world.lock().ensemble.expiry_of(session)
}

/// The name of the calling process's machine. `None` outside a simulation.
pub fn process_name() -> Option<String> {
    ProcessContext::current()
        .map(|inside| inside.world.lock().net.machines[inside.node].name.clone())
}

/// How many sockets the calling process has open. `None` outside a simulation.
pub fn open_sockets() -> Option<usize> {
    let inside = ProcessContext::current()?;
    inside.sockets(&mut inside.world.lock()).map(|sockets| sockets.count())
}

impl Simulation {
    /// Where the bookies keep their metadata in ZooKeeper.
    pub const LEDGER_ROOT: &str = "/ledgers";

    /// Begins the settings. `seed` decides every random choice. Impossible settings make
    /// [`run`](Self::run) panic.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            servers: 3,
            observers: 0,
            observer_masters: false,
            virtual_address: false,
            tick: Duration::from_secs(2),
            sync_limit: 5,
            bookies: 0,
            bookie_queue: None,
            latency: Duration::from_micros(100)..Duration::from_millis(2),
            drift: 0.01,
        }
    }

    /// How many ZooKeeper servers vote: 3 by default, and at least 1.
    pub fn servers(self, servers: usize) -> Self {
        Self { servers, ..self }
    }

    /// How many more servers only observe.
    pub fn observers(self, observers: usize) -> Self {
        Self { observers, ..self }
    }

    /// Observers learn from a follower, as with `observerMasterPort`, and not from the leader.
    pub fn observer_masters(self, observer_masters: bool) -> Self {
        Self { observer_masters, ..self }
    }

    /// Clients get one address, which leads each connection to any server that is up.
    pub fn virtual_address(self, virtual_address: bool) -> Self {
        Self { virtual_address, ..self }
    }

    /// ZooKeeper's `tickTime` and `syncLimit`: by default 2 s and 5, and at least 50 ms and 2.
    /// Session timeouts range from 2 to 20 ticks.
    pub fn ticks(self, tick: Duration, sync_limit: u32) -> Self {
        Self { tick, sync_limit, ..self }
    }

    /// How many bookies there are. A bookie that crashes loses the entries that it has not synced.
    /// Half of the time it also forgets which ledgers are fenced.
    pub fn bookies(self, bookies: usize) -> Self {
        Self { bookies, ..self }
    }

    /// Makes a bookie take the time `each` for every add and read. When `capacity` adds or
    /// `capacity` reads are waiting, it refuses more of that kind.
    pub fn bookie_queues(self, capacity: u32, each: Duration) -> Self {
        Self { bookie_queue: Some(Queue { capacity, each }), ..self }
    }

    /// How long a packet takes on a link without faults: by default 0.1 to 2 ms. It must be above
    /// zero.
    pub fn latency(self, latency: Range<Duration>) -> Self {
        Self { latency, ..self }
    }

    /// How much too fast or too slow a process's clock may run, as a fraction from 0 to 0.5. The
    /// default is 0.01.
    pub fn drift(self, drift: f64) -> Self {
        Self { drift, ..self }
    }

    /// Runs `test` once the servers are up, and ends all processes when it returns. Call it from a
    /// plain `#[test]`: it makes its own runtimes.
    ///
    /// # Panics
    /// If the settings are impossible, or if `test` or any task of a process panics. The message
    /// has the seed and the last events.
    pub fn run<T: 'static>(self, test: impl AsyncFnOnce(Sim) -> T + 'static) -> T {
        let seed = self.seed;
        self.try_run(test)
            .0
            .unwrap_or_else(|failure| panic!("the simulation of seed {seed} failed: {failure}"))
    }

    /// As [`run`](Self::run), but a panic becomes an error. Also gives all events.
    pub fn try_run<T: 'static>(
        self,
        test: impl AsyncFnOnce(Sim) -> T + 'static,
    ) -> (Result<T, String>, Vec<Event>) {
        if let Err(problem) = self.check() {
            return (Err(problem.into()), Vec::new());
        }
        let outside = fastrand::u64(..);
        fastrand::seed(self.seed);
        let mut net = Net::new(self.latency.clone());
        let ensemble = Ensemble::new(&self, &mut net);
        let world = World { net, ensemble, processes: BTreeMap::new(), events: Vec::new() };
        let (world, (programs, bookies)) = (Arc::new(Mutex::new(world)), Default::default());
        let sim = Sim(Rc::new(SimState { settings: self, world, programs, bookies }));

        let outcome = Rc::new(RefCell::new(None));
        let main = RefCell::new(Some((test, sim.clone(), outcome.clone())));
        sim.add("test", 0.0, move || {
            let (test, sim, outcome) = main.take().expect("nobody can restart the test");
            async move {
                sim.ready().await;
                if sim.0.settings.bookies > 0 {
                    bookies::start(&sim).await;
                }
                let result = test(sim).await;
                outcome.replace(Some(result));
            }
        });
        let result = sim.drive(|| outcome.take());
        // A program may hold a `Sim`, which in turn holds the programs. Dropping them here breaks
        // that cycle.
        sim.0.programs.take();
        fastrand::seed(outside);
        (result, sim.events())
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.servers == 0 {
            Err("ZooKeeper needs at least one server that votes")
        } else if self.tick < Duration::from_millis(50) || self.sync_limit < 2 {
            Err("a tick must last at least 50 ms, and the sync limit must be at least 2 ticks")
        } else if self.latency.start.is_zero() || self.latency.start > self.latency.end {
            Err("the range of latencies must start above zero, and must not end before it starts")
        } else if !(0.0..=0.5).contains(&self.drift) {
            Err("the drift must be from 0 to 0.5")
        } else {
            Ok(())
        }
    }
}

impl Sim {
    fn world(&self) -> MutexGuard<'_, World> {
        self.0.world.lock()
    }

    fn node(&self, id: NodeId) -> Node {
        Node { sim: self.clone(), id }
    }

    /// The main loop: it gives each machine its turn when the agenda says so.
    fn drive<T>(&self, outcome: impl Fn() -> Option<T>) -> Result<T, String> {
        let mut running = BTreeMap::<NodeId, Running>::new();
        loop {
            let mut guard = self.world();
            let world = &mut *guard;
            let (node, due) = world.net.advance();
            if let Due::Packet(end, packet) = due {
                world.deliver(node, end, packet);
                continue;
            }
            let Some(process) = world.processes.get(&node) else {
                world.ensemble.wake(node, &mut world.net, &mut world.events);
                continue;
            };
            let life = world.net.machines[node].is_up.then_some(process.life);
            drop(guard);
            if running.get(&node).map(Running::life) != life {
                running.remove(&node);
                let Some(life) = life else { continue };
                let program = self.0.programs.borrow()[&node].clone();
                running.insert(node, Running::start(&self.0.world, node, life, program));
            }
            if let Some(Err(panic)) = running.get_mut(&node).map(Running::step) {
                let events = self.events();
                let last = events[events.len().saturating_sub(SHOWN_EVENTS)..].iter();
                let last: String = last.map(|event| format!("\n  {event}")).collect();
                return Err(format!("{:?} {panic}\nThe last events:{last}", self.node(node)));
            }
            if let Some(outcome) = outcome() {
                return Ok(outcome);
            }
        }
    }

    /// Starts a process on a new machine called `name`. `main` is called again for each
    /// [start](Node::start). Tasks that the process has spawned keep running after the future of
    /// `main` has ended.
    pub fn spawn<F>(&self, name: impl AsRef<str>, main: impl Fn() -> F + 'static) -> Node
    where
        F: Future<Output = ()> + 'static,
    {
        let name = name.as_ref();
        self.add(name, self.0.settings.drift, main)
    }

    fn add<F>(&self, name: &str, drift: f64, main: impl Fn() -> F + 'static) -> Node
    where
        F: Future<Output = ()> + 'static,
    {
        let world = &mut *self.world();
        let id = world.net.add_machine(name.into());
        world.processes.insert(id, Process::new(0, Clock::new(world.net.now, drift)));
        self.0.programs.borrow_mut().insert(id, Rc::new(move || Box::pin(main())));
        self.node(id)
    }

    /// The ZooKeeper servers, for a client's builder.
    pub fn connect_string(&self) -> String {
        let world = self.world();
        world.ensemble.connect_string(&world.net)
    }

    /// Waits until every ZooKeeper server serves.
    pub async fn ready(&self) {
        while !self.world().ensemble.all_serve() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// The ZooKeeper servers. Observers come last.
    pub fn servers(&self) -> Vec<Node> {
        (0..self.0.settings.servers + self.0.settings.observers).map(|id| self.node(id)).collect()
    }

    /// The server that was elected last, unless it has stepped down.
    pub fn leader(&self) -> Option<Node> {
        self.world().ensemble.leader().map(|id| self.node(id))
    }

    /// The bookies.
    pub fn bookies(&self) -> Vec<Node> {
        self.0.bookies.borrow().iter().map(|bookie| self.node(bookie.node)).collect()
    }

    /// The entries of `ledger` that the bookie with this id holds.
    pub fn entries(&self, bookie: impl AsRef<str>, ledger: u64) -> Vec<u64> {
        let bookie = bookie.as_ref();
        let bookies = self.0.bookies.borrow();
        let found = bookies.iter().find(|it| it.id == bookie);
        let store = found.unwrap_or_else(|| panic!("there is no bookie {bookie}")).server.store();
        store.entries(ledger.cast_signed()).into_iter().flatten().map(i64::cast_unsigned).collect()
    }

    /// The ephemeral nodes and their owners, on the server that is furthest ahead.
    pub fn ephemerals(&self) -> Vec<(SessionId, ZPath)> {
        self.world().ensemble.ephemerals()
    }

    /// How many watches each process has on the servers, if it has any.
    pub fn watches(&self) -> BTreeMap<String, usize> {
        let world = self.world();
        world.ensemble.watches(&world.net)
    }

    /// All faults, elections and expiries so far.
    pub fn events(&self) -> Vec<Event> {
        self.world().events.clone()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.0.settings).finish()
    }
}

impl fmt::Display for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { servers, observers, bookies, tick, sync_limit, .. } = self;
        let masters = if self.observer_masters && *observers > 0 { " with masters" } else { "" };
        let address = if self.virtual_address { " behind one address" } else { "" };
        write!(f, "{servers} servers and {observers} observers{masters}{address}")?;
        write!(f, " (tick {tick:?}, syncLimit {sync_limit})")?;
        if *bookies == 0 {
            return Ok(());
        }
        write!(f, ", and {bookies} bookies")?;
        self.bookie_queue
            .map_or(Ok(()), |it| write!(f, " that queue {} of {:?}", it.capacity, it.each))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>9.3} s  {} {}", self.at.as_secs_f64(), self.node, self.kind)
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            EventKind::Control(what) | EventKind::Role(what) => f.write_str(what),
            EventKind::Fault { kind, length } => write!(f, "gets {kind} for {length:.1?}"),
            EventKind::Expired { session, .. } => write!(f, "has expired {session}"),
            EventKind::Evicting(session) => write!(f, "is to evict {session}"),
            EventKind::Evicted(session) => write!(f, "has evicted {session}"),
        }
    }
}
