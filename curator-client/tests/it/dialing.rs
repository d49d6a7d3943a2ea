//! Finding a server: names, addresses and the pace of attempts.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use curator_client::ConnectionState::{Connected, Suspended};
use curator_client::{
    BoxError, Client, ClientBuilder, EnsembleProvider, ErrorKind, Outcome, ServerAddress,
    async_trait,
};
use curator_test::{Match, Op, PATIENCE, Port, ZooKeeper, eventually};
use parking_lot::Mutex;

use crate::support::{Rig, SAME_SESSION, connect, expect_states, failure, verdict};

#[derive(Clone, Debug)]
enum Answer {
    At(Vec<SocketAddr>),
    /// The lookup takes several steps.
    Slowly(SocketAddr),
    Unknown,
    Never,
}

/// Host names that resolve as the test says.
#[derive(Clone, Debug, Default)]
struct Names {
    answers: Arc<Mutex<BTreeMap<String, Answer>>>,
    rounds: Arc<AtomicU32>,
}

impl Names {
    fn set(&self, host: &str, answer: Answer) -> &Self {
        self.answers.lock().insert(host.into(), answer);
        self
    }

    fn start(&self, connection_timeout: Duration) -> Client {
        let builder = ClientBuilder::with_provider(self.clone());
        builder.connection_timeout(connection_timeout).start().unwrap()
    }

    fn rounds(&self) -> u32 {
        self.rounds.load(Ordering::Relaxed)
    }

    /// The pause between rounds grows to half a second or more within seven rounds.
    #[track_caller]
    fn assert_paced(&self, since: Instant) {
        assert!(f64::from(self.rounds()) <= 9.0 + 2.0 * since.elapsed().as_secs_f64(), "{self:?}");
    }
}

#[async_trait]
impl EnsembleProvider for Names {
    async fn servers(&self) -> Result<Vec<ServerAddress>, BoxError> {
        self.rounds.fetch_add(1, Ordering::Relaxed);
        Ok(self.answers.lock().keys().map(|host| host.parse().unwrap()).collect())
    }

    async fn resolve(&self, server: &ServerAddress) -> io::Result<Vec<SocketAddr>> {
        let answer = self.answers.lock()[&server.host].clone();
        match answer {
            Answer::At(addresses) => Ok(addresses),
            Answer::Slowly(address) => {
                for _ in 0..3 {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                Ok(vec![address])
            }
            Answer::Unknown => Err(io::Error::other("no such host")),
            Answer::Never => std::future::pending().await,
        }
    }
}

#[tokio::test]
async fn an_untidy_connect_string_with_a_host_name_connects() {
    let (dead, zk) = (Port::reserve().unwrap(), ZooKeeper::shared().await);
    let port = zk.server(0).address().port();
    let client = connect(format!(" {} , localhost:{port},\r\n", dead.address())).await;
    assert_eq!(client.connection_state(), Some(Connected));
}

#[tokio::test]
async fn with_no_server_the_client_idles_and_its_timeout_names_each_failure() {
    let (dead, silent) = (Port::reserve().unwrap(), ZooKeeper::shared().await.proxy());
    silent.silence();
    let (names, began) = (Names::default(), Instant::now());
    names.set("dead", Answer::At(vec![dead.address()])).set("unknown", Answer::Unknown);
    let client = names.start(Duration::from_secs(1));
    eventually("it has tried for a while", async || names.rounds() >= 8).await;
    names.assert_paced(began);

    names.set("silent", Answer::At(vec![silent.address()])).set("slow", Answer::Never);
    let rounds = names.rounds();
    eventually("a whole round is over", async || names.rounds() >= rounds + 2).await;
    let error = failure(client.wait_until_connected(Duration::ZERO)).await;
    assert_eq!(verdict(&error), (ErrorKind::Timeout, Outcome::NotSent));
    for failure in [
        "dead:2181 (127.0.0.1): Connection refused",
        "silent:2181 (127.0.0.1): no answer",
        "slow:2181: the name was not resolved in time",
        "unknown:2181: the name does not resolve: no such host",
    ] {
        assert!(error.to_string().contains(failure), "{error}");
    }

    let builder = Client::builder(dead.address().to_string());
    let error = failure(builder.connection_timeout(Duration::from_millis(50)).connect()).await;
    assert!(error.to_string().contains(&dead.address().to_string()), "{error}");
}

#[tokio::test]
async fn a_name_is_resolved_at_every_attempt_and_all_its_addresses_are_tried() {
    let zk = ZooKeeper::shared().await;
    let (old, new, dead) = (zk.proxy(), zk.proxy(), [(); 4].map(|()| Port::reserve().unwrap()));
    let among_dead = |live| Answer::At(dead.iter().map(Port::address).chain([live]).collect());
    let names = Names::default();
    names.set("moving", among_dead(old.address())).set("gone", Answer::Unknown);
    names.set("hanging", Answer::Never);
    let client = names.start(PATIENCE);
    let mut states = client.connection_states();
    expect_states(&mut states, &[Connected]).await;

    names.set("moving", among_dead(new.address()));
    old.sever();
    expect_states(&mut states, &[Suspended, SAME_SESSION]).await;
    assert_eq!((names.rounds(), new.accepted()), (2, 1));
}

#[tokio::test]
async fn a_silent_server_with_a_quick_name_does_not_hide_a_good_one_with_a_slow_name() {
    let zk = ZooKeeper::shared().await;
    let (silent, names) = (zk.proxy(), Names::default());
    silent.silence();
    names.set("quick", Answer::At(vec![silent.address()]));
    names.set("slow", Answer::Slowly(zk.server(0).address()));
    names.start(Duration::from_secs(2)).wait_until_connected(PATIENCE).await.unwrap();
}

#[tokio::test]
async fn the_only_address_is_tried_again_and_again() {
    let Rig { session, proxy, .. } = &Rig::new().await;
    let refusals = [(); 5].map(|()| proxy.on(Match::request(Op::Connect)).cut());
    proxy.cut();
    refusals[4].fired().await;
    session.barrier().await.unwrap();
    assert_eq!(proxy.accepted(), 7);
}

#[tokio::test]
async fn one_unanswered_attempt_does_not_use_up_the_connection_timeout() {
    let proxy = ZooKeeper::shared().await.proxy();
    let forgotten = proxy.on(Match::request(Op::Connect)).discard();
    let builder = Client::builder(proxy.connect_string());
    builder.connect().await.unwrap();
    assert!(forgotten.has_fired());
}

#[tokio::test]
async fn a_server_that_accepts_and_hangs_up_causes_no_busy_loop() {
    let (proxy, names) = (ZooKeeper::shared().await.proxy(), Names::default());
    let client = names.set("only", Answer::At(vec![proxy.address()])).start(PATIENCE);
    let _watch = client.session().exists_watched(&"/".parse().unwrap()).await.unwrap();
    let _flapping = proxy.on(Match::request(Op::SetWatches)).always().cut();
    let began = Instant::now();
    proxy.cut();
    eventually("it has tried for a while", async || names.rounds() >= 11).await;
    // On a busy machine a connection may last long enough to count as a good one.
    assert!(began.elapsed() > Duration::from_secs(1));
}
