//! Chooses a simulation's settings from its seed, and conducts the run.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use curator_test::sim::{self, EventKind, Node, Sim, Simulation};
use fastrand::Rng;
use tests::trial::history::{self, Event, HistoryReader, Record, Recorder, Time};
use tests::trial::worker::{self, Order};
use tests::trial::workloads::{self, Workload};
use tests::trial::{Deployment, Plan, Result, phases};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone)]
pub(crate) struct Scenario {
    seed: u64,
    simulation: Simulation,
    plan: Plan,
    clients: usize,
    storm: Duration,
    evicts: bool,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    /// `workloads` and the length of the `storm` replace what the seed draws, and change nothing else.
    pub(crate) fn draw(
        seed: u64,
        workloads: Option<Vec<&'static dyn Workload>>,
        storm: Option<Duration>,
    ) -> Self {
        let rng = &mut Rng::with_seed(seed).fork();
        // A client with few workloads is often idle, which some faults need, and is quick to run.
        let mut drawn = workloads::ALL.to_vec();
        rng.fork().shuffle(&mut drawn);
        drawn.truncate(pick(rng, &[1, 1, 2, 3, 4, 6]));

        let (tick, sync_limit) =
            (ms(pick(rng, &[250, 500, 1000, 2000])), pick(rng, &[2, 5, 5, 10]));
        let session_timeout = (tick * pick(rng, &[2, 3, 4, 6, 10, 20])).clamp(ms(1000), ms(20_000));
        let mut plan = Plan {
            workloads: workloads.unwrap_or(drawn),
            session_timeout,
            operation_timeout: (session_timeout * pick(rng, &[1, 3, 6])).max(ms(3000)),
            bookie_timeout: ms(pick(rng, &[1000, 3000, 10_000])),
            max_pending_bytes: pick(rng, &[16 << 10, 256 << 10]),
            max_burst: pick(rng, &[100, 400]),
            crowd: pick(rng, &[4, 12, 40]),
            bookies: rng.usize(3..=5),
            ledger_root: Simulation::LEDGER_ROOT.into(),
        };
        if !plan.needs_bookies() {
            plan.bookies = 0;
        }
        let mut simulation = Simulation::new(seed)
            .servers(pick(rng, &[1, 3, 3, 3, 5]))
            .observers(pick(rng, &[0, 0, 1, 2]))
            .observer_masters(rng.bool())
            .virtual_address(rng.u8(..3) == 0)
            .ticks(tick, sync_limit)
            .latency(Duration::from_micros(100)..ms(pick(rng, &[1, 2, 10])))
            .drift(pick(rng, &[0.0, 0.001, 0.02]))
            .bookies(plan.bookies);
        if rng.bool() {
            let each = Duration::from_micros(pick(rng, &[100, 1000]));
            simulation = simulation.bookie_queues(pick(rng, &[16, 100, 2500]), each);
        }
        // A fault and the calm after it last a few times `syncLimit`. A run with few workloads is
        // cheaper and less likely to meet a bug, so its faults go on for longer.
        let cost = |workload: &&dyn Workload| if workload.needs_bookies() { 6 } else { 1 };
        let length = tick * sync_limit * 300 / plan.workloads.iter().map(cost).sum::<u32>();
        let storm = storm.unwrap_or(length.clamp(ms(60_000), ms(1_800_000)));
        Self { seed, simulation, plan, clients: rng.usize(2..=4), storm, evicts: rng.u8(..3) == 0 }
    }

    /// Returns the history, also of a run that broke off.
    pub(crate) fn run(&self) -> Result<Vec<Record>> {
        let (parts, sender) = HistoryReader::in_memory();
        let (parts, scenario, records) =
            (Rc::new(Cell::new(Some(parts))), self.clone(), sender.clone());
        let lent = parts.clone();
        let (outcome, events) = self.simulation.clone().try_run(async move |sim| {
            let history = Recorder::in_memory(&records, "conductor");
            let mut testbed = Testbed { sim, parts: lent.take(), home: lent, clients: Vec::new() };
            scenario
                .conduct(&mut testbed, &history, &records)
                .await
                .map_err(|error| error.to_string())
        });
        let mut parts = parts.take().expect("the testbed has been dropped");
        let mut at = parts.catch_up()?.last().map_or(0, |record| record.at);
        for event in events {
            at = at.max(event.at.as_micros() as Time);
            sender.send(to_record(event))?;
        }
        if let Err(error) = outcome.flatten() {
            sender.send(Record { at, by: "conductor".into(), event: Event::Broke(error) })?;
        }
        parts.merge()
    }

    async fn conduct(
        &self,
        testbed: &mut Testbed,
        history: &Recorder,
        records: &Sender<Record>,
    ) -> Result<()> {
        let (Self { plan, .. }, sim) = (self, testbed.sim.clone());
        let (servers, session_timeout) = (sim.connect_string(), plan.session_timeout);
        history.record(Event::Seeded(self.seed));
        history.record(Event::Planned { session_timeout, description: self.to_string() });
        phases::prepare(&servers, plan, history).await?;
        testbed.clients =
            (0..self.clients).map(|number| Client::start(&sim, number, plan, records)).collect();
        history.record(Event::FaultsBegan);
        let nodes: Vec<_> = testbed.clients.iter().map(|client| client.node.clone()).collect();
        match self.evicts {
            true => sim.storm_with_evictions(&nodes, self.storm).await,
            false => sim.storm(&nodes, self.storm).await,
        }
        history.record(Event::FaultsEnded);
        // A client that the last fault has just restarted needs a turn to take its new name.
        tokio::time::sleep(ms(100)).await;
        sim.ready().await;
        history.record(Event::Healed);
        phases::all_progress(testbed, history::now()).await?;
        phases::wind_down(testbed, &servers, plan, history).await
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { clients, plan, simulation, .. } = self;
        let Plan { workloads, session_timeout, operation_timeout, .. } = plan;
        write!(f, "{clients} clients do {workloads:?} with sessions of {session_timeout:?}")?;
        write!(f, " and calls of {operation_timeout:?} on {simulation}")
    }
}

fn to_record(sim::Event { at, node, kind }: sim::Event) -> Record {
    let event = match kind {
        EventKind::Fault { kind, length } => {
            Event::Fault { kind, target: format!("{node} for {length:.1?}") }
        }
        EventKind::Expired { session, due } => {
            Event::Expired { session: session.0, due: due.as_micros() as Time }
        }
        EventKind::Evicting(session) => Event::Evicting(session.0),
        EventKind::Evicted(session) => Event::Evicted(session.0),
        other => Event::Remarked(other.to_string()),
    };
    Record { at: at.as_micros() as Time, by: node, event }
}

/// A client's machine, with the name of its current process and the channel for orders to it.
struct Client {
    node: Node,
    life: Rc<RefCell<Option<Life>>>,
}

struct Life {
    name: String,
    orders: UnboundedSender<Order>,
}

impl Client {
    fn start(sim: &Sim, number: usize, plan: &Plan, records: &Sender<Record>) -> Self {
        let (life, lives, servers) =
            (Rc::new(RefCell::new(None)), Cell::new(0), sim.connect_string());
        let (current, plan, records) = (life.clone(), plan.clone(), records.clone());
        let node = sim.spawn(format!("rust-{number}"), move || {
            lives.set(lives.get() + 1);
            let name = format!("rust-{number}.{}", lives.get());
            let (history, (orders, inbox)) =
                (Recorder::in_memory(&records, &name), unbounded_channel());
            if let Some(Life { name, .. }) = current.replace(Some(Life { name, orders })) {
                history.record(Event::Killed(name));
            }
            let (plan, servers) = (plan.clone(), servers.clone());
            async move {
                let sockets = || Ok(sim::open_sockets().unwrap_or_default());
                worker::run(plan, &servers, history, inbox, sockets)
                    .await
                    .expect("no workload gives up");
            }
        });
        Self { node, life }
    }
}

struct Testbed {
    sim: Sim,
    clients: Vec<Client>,
    /// `drop` moves this to `home`, so that the caller gets the history even if the run panics.
    parts: Option<HistoryReader>,
    home: Rc<Cell<Option<HistoryReader>>>,
}

impl Drop for Testbed {
    fn drop(&mut self) {
        self.home.set(self.parts.take());
    }
}

impl Deployment for Testbed {
    fn parts(&mut self) -> &mut HistoryReader {
        self.parts.as_mut().expect("the testbed has not been dropped")
    }

    fn clients(&self) -> Vec<String> {
        self.clients.iter().filter_map(|it| Some(it.life.borrow().as_ref()?.name.clone())).collect()
    }

    fn tell(&mut self, order: Order) -> Result<()> {
        for client in &self.clients {
            client.life.borrow().iter().try_for_each(|life| life.orders.send(order))?;
        }
        Ok(())
    }

    async fn entries(&self, bookie: &str, ledger: u64) -> Result<Vec<u64>> {
        Ok(self.sim.entries(bookie, ledger))
    }

    fn stop_bookies(&self) {
        self.sim.bookies().iter().for_each(Node::kill);
    }

    async fn ephemerals(&self) -> Vec<(i64, String)> {
        self.sim.ephemerals().into_iter().map(|(owner, path)| (owner.0, path.to_string())).collect()
    }

    async fn watches(&self) -> Vec<String> {
        self.sim.watches().iter().map(|(process, count)| format!("{count} of {process}")).collect()
    }
}
