//! The simulation's clocks, and the rules of its ensemble that real servers have shown to matter.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use curator_client::driver::{Request, Response};
use curator_client::host::{self, Stream};
use curator_client::protocol::{Hello, Message, Ticket, Welcome, write_request};
use curator_client::{CreateMode, NewNode, ZPath, Zxid};
use curator_test::sim::{self, EventKind, Node, Sim, Simulation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

/// A connection that sends nothing unless it is told to. Its session lasts 4 s.
struct Bare {
    stream: Box<dyn Stream>,
    ticket: Ticket,
}

impl Bare {
    async fn connect(server: &Node, resume: Option<Ticket>) -> Self {
        let mut stream = host::connect_by_name(&server.name(), 2181).await.unwrap();
        let mut out = BytesMut::new();
        Hello { resume, last_zxid: Zxid(0), timeout: 4 * SECOND, allow_read_only: false }
            .write(&mut out);
        stream.write_all(&out).await.unwrap();
        let ticket = Welcome::read(frame(&mut stream).await.unwrap()).unwrap().ticket;
        Self { stream, ticket }
    }

    async fn send(&mut self, request: &Request) {
        let mut out = BytesMut::new();
        write_request(fastrand::i32(1..), request, &mut out);
        self.stream.write_all(&out).await.unwrap();
    }

    /// `None` if the server hangs up.
    async fn ask(&mut self, request: &Request) -> Option<Response> {
        self.send(request).await;
        match Message::read(frame(&mut self.stream).await?, request).unwrap() {
            Message::Reply { result, .. } => Some(result.unwrap()),
            other => panic!("{other:?}"),
        }
    }

    async fn has(&mut self, path: &str) -> Option<bool> {
        let request = Request::Exists { path: ZPath::new(path).unwrap(), watch: false };
        Some(matches!(self.ask(&request).await?, Response::Exists(Some(_))))
    }
}

async fn frame(stream: &mut Box<dyn Stream>) -> Option<Bytes> {
    let mut body = vec![0; stream.read_u32().await.ok()? as usize];
    stream.read_exact(&mut body).await.ok()?;
    Some(body.into())
}

fn create(path: &str, mode: CreateMode) -> Request {
    Request::Create(NewNode::new(path, mode).unwrap())
}

fn followers(sim: &Sim) -> Vec<Node> {
    sim.servers().into_iter().take(3).filter(|it| Some(it) != sim.leader().as_ref()).collect()
}

#[test]
fn a_follower_that_is_not_pinged_reports_nobody_and_answers_until_its_limit() {
    Simulation::new(1).run(async |sim| {
        let follower = &followers(&sim)[0];
        let mut client = Bare::connect(follower, None).await;
        client.ask(&create("/mine", CreateMode::Ephemeral)).await.unwrap();
        let read_for = async |client: &mut Bare, seconds| {
            for _ in 0..seconds {
                assert_eq!(client.has("/mine").await, Some(true));
                sleep(SECOND).await;
            }
        };
        read_for(&mut client, 20).await;
        assert_eq!(sim.ephemerals().len(), 1, "reads keep a session alive");

        let _stalled = sim.leader().unwrap().stall_to(follower);
        read_for(&mut client, 8).await;
        assert_eq!(sim.ephemerals(), [], "the follower still shows a node that is gone");
        sleep(4 * SECOND).await;
        assert_eq!(client.has("/mine").await, None);
    });
}

#[test]
fn a_session_expires_at_the_first_tick_after_its_timeout() {
    let delays = (0..8).map(|seed| {
        // Followers would report the new session once, and so renew it up to half a tick later.
        Simulation::new(seed).servers(1).run(async move |sim| {
            sleep(Duration::from_millis(250 * seed)).await;
            let _client = Bare::connect(&sim.leader().unwrap(), None).await;
            let opened = sim::now().unwrap();
            sleep(10 * SECOND).await;
            let expiry = sim.events().pop().unwrap();
            assert!(matches!(expiry.kind, EventKind::Expired { .. }), "{expiry}");
            (expiry.at - opened).as_millis()
        })
    });
    let delays: Vec<_> = delays.collect();
    assert!(delays.iter().all(|delay| (3950..6050).contains(delay)), "{delays:?}");
    assert!(delays.iter().any(|&it| it < 4700) && delays.iter().any(|&it| it > 5300), "{delays:?}");
}

/// Whether a write that waits in a paused server is applied after its session has moved to another
/// server. `route` picks the two servers.
fn lands_late(simulation: Simulation, route: fn(&Sim) -> [Node; 2]) -> bool {
    simulation.run(async move |sim| {
        let [old, new] = route(&sim);
        let mut first = Bare::connect(&old, None).await;
        old.pause();
        first.send(&create("/late", CreateMode::Persistent)).await;
        let mut second = Bare::connect(&new, Some(first.ticket.clone())).await;
        assert_eq!(second.has("/late").await, Some(false));
        old.resume();
        sleep(SECOND).await;
        second.has("/late").await.unwrap()
    })
}

#[test]
fn the_leader_refuses_the_write_of_a_session_that_moved_unless_it_cannot_tell() {
    assert!(!lands_late(Simulation::new(1), |sim| followers(sim).try_into().unwrap()));
    let observers = |sim: &Sim| sim.servers().split_off(2).try_into().unwrap();
    let simulation = Simulation::new(1).servers(2).observers(2);
    assert!(!lands_late(simulation.clone(), observers));
    assert!(lands_late(simulation.observer_masters(true), observers));
}

#[test]
fn a_commit_outlives_its_leader_and_a_proposal_that_nobody_got_does_not() {
    for seed in 0..10 {
        Simulation::new(seed).run(async |sim| {
            let (leader, [near, far]) =
                (sim.leader().unwrap(), followers(&sim).try_into().unwrap());
            let mut client = Bare::connect(&leader, None).await;
            let first = leader.stall_to(&far);
            client.ask(&create("/committed", CreateMode::Persistent)).await.unwrap();
            let second = leader.stall_to(&near);
            client.send(&create("/proposed", CreateMode::Persistent)).await;
            sleep(20 * SECOND).await;
            assert_eq!(sim.leader(), Some(near));
            drop((first, second));
            sim.ready().await;
            for server in sim.servers() {
                let mut client = Bare::connect(&server, None).await;
                assert_eq!(client.has("/committed").await, Some(true));
                assert_eq!(client.has("/proposed").await, Some(false));
            }
        });
    }
}

/// What tokio's clock and the time of day show for 100 true seconds, of which `fault` takes 40.
fn clocks(simulation: Simulation, fault: fn(&Node)) -> [u64; 2] {
    simulation.run(async move |sim| {
        let shown = Rc::new(Cell::new([0; 2]));
        let report = shown.clone();
        let node = sim.spawn("clock", move || {
            let (report, start, dawn) = (report.clone(), Instant::now(), host::unix_time());
            async move {
                loop {
                    sleep(SECOND / 10).await;
                    let times = [start.elapsed(), host::unix_time() - dawn];
                    report.set(times.map(|time| time.as_secs_f64().round() as u64));
                }
            }
        });
        sleep(30 * SECOND).await;
        fault(&node);
        sleep(40 * SECOND).await;
        node.resume();
        sleep(30 * SECOND).await;
        shown.get()
    })
}

#[test]
fn clocks_run_through_a_pause_but_not_a_sleep_and_drift() {
    let exact = Simulation::new(1).drift(0.0);
    assert_eq!(clocks(exact.clone(), Node::pause), [100, 100]);
    assert_eq!(clocks(exact, Node::suspend), [60, 100]);
    let drifted = (0..6).map(|seed| clocks(Simulation::new(seed).drift(0.2), |_| {})[0]);
    let drifted: Vec<_> = drifted.collect();
    assert!(drifted.iter().all(|seconds| (80..=120).contains(seconds)), "{drifted:?}");
    assert!(drifted.iter().any(|&it| it < 98) && drifted.iter().any(|&it| it > 102), "{drifted:?}");
}

#[test]
#[should_panic(expected = "seed 7 failed: clumsy panicked")]
fn a_panic_in_any_task_fails_the_run_and_names_the_seed() {
    Simulation::new(7).run(async |sim| {
        sim.spawn("clumsy", || async { drop(tokio::spawn(async { panic!("on purpose") })) });
        sleep(SECOND).await;
    });
}

#[test]
fn ids_follow_the_seed_inside_a_simulation_and_never_outside() {
    let inside = |seed| Simulation::new(seed).run(async |_| host::unique_id());
    assert_eq!(inside(1), inside(1));
    assert_ne!(inside(1), inside(2));
    let outside = || {
        fastrand::seed(1);
        host::unique_id()
    };
    assert_ne!(outside(), outside());
    assert_eq!(sim::now(), None);
}
