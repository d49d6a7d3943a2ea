//! Outages, expiry, and the states that report them.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use curator_client::ConnectionState::{Connected, Lost, Reconnected, Suspended};
use curator_client::driver::{Driver, Established, Link};
use curator_client::{
    ConnectionState, Continuity, ErrorKind, Outcome, SessionEnd, SessionId, WatchMode, ZPath,
    async_trait,
};
use curator_test::sim::Simulation;
use curator_test::{Counts, Match, Op, PATIENCE, ZooKeeper, within};
use futures::StreamExt;
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::support::{
    NEW_SESSION, Rig, SAME_SESSION, builder, ephemeral, expect_states, failure, path, persistent,
    reach, verdict,
};

#[tokio::test]
async fn every_listener_gets_every_state_in_order() {
    let rig = Rig::new().await;
    let listeners = [rig.client.connection_states(), rig.client.connection_states()];
    rig.during_outage(async {}).await;
    rig.expire().await;
    rig.during_outage(async {}).await;
    rig.client.close().await;
    let expected =
        [Connected, Suspended, SAME_SESSION, Suspended, Lost, NEW_SESSION, Suspended, SAME_SESSION];
    for states in listeners {
        assert_eq!(states.map(Result::unwrap).collect::<Vec<_>>().await, expected);
    }
}

#[tokio::test]
async fn expiry_tells_everyone_and_nothing_moves_to_the_next_session() {
    let rig = Rig::new().await;
    let Rig { session, client, zk, .. } = &rig;
    let (_, one_shot) = session.get_watched(&ZPath::root()).await.unwrap();
    let mut lasting = session.add_watch(&ZPath::root(), WatchMode::Recursive).await.unwrap();
    let lease = session.lease().await.unwrap();
    let outage = async {
        zk.expire_session(session.id().unwrap().0, &session.password().unwrap()).await;
        [session.create(persistent("/queued"))]
    };
    let [queued] = rig.during_outage(outage).await;

    assert_eq!(session.ended().await, SessionEnd::Expired);
    assert!(!lease.is_held());
    assert_eq!(lasting.next().await, None);
    for error in [failure(queued).await, failure(one_shot).await, failure(session.lease()).await] {
        assert_eq!(verdict(&error), (ErrorKind::SessionLost, Outcome::NotSent));
    }
    assert_ne!(client.session().id(), session.id());
    assert_eq!(client.session().exists(&path("/queued")).await.unwrap(), None);
}

/// Cuts a client with a session timeout of 10 s off for `outage`, on simulated time. Returns the
/// states that it reported, and whether its ephemeral node is still there a minute later.
fn simulate_outage(outage: Duration) -> (Vec<ConnectionState>, bool) {
    Simulation::new(1).run(async move |sim| {
        sim.ready().await;
        let (servers, seen) = (sim.connect_string(), Rc::new(RefCell::new(Vec::new())));
        let log = seen.clone();
        let process = sim.spawn("client", move || {
            let builder = builder(&servers).session_timeout(Duration::from_secs(10));
            let log = log.clone();
            async move {
                let client = builder.await.unwrap();
                client.session().create(ephemeral("/mine")).await.unwrap();
                let mut states = client.connection_states();
                while let Some(state) = states.next().await {
                    log.borrow_mut().push(state.unwrap());
                }
            }
        });
        sleep(Duration::from_secs(5)).await;
        let isolation = process.isolate();
        sleep(outage).await;
        drop(isolation);
        sleep(Duration::from_secs(60)).await;
        (seen.take(), !sim.ephemerals().is_empty())
    })
}

#[test]
fn a_session_of_ten_seconds_survives_an_outage_of_seven() {
    let expected = vec![Connected, Suspended, SAME_SESSION];
    assert_eq!(simulate_outage(Duration::from_secs(7)), (expected, true));
}

/// CURATOR-405 and 561.
#[test]
fn an_outage_of_several_timeouts_is_one_loss() {
    let expected = vec![Connected, Suspended, Lost, NEW_SESSION];
    assert_eq!(simulate_outage(Duration::from_secs(50)), (expected, false));
}

#[tokio::test]
async fn another_session_id_in_the_answer_to_a_reconnect_is_an_expiry() {
    let rig = Rig::new().await;
    let mut states = rig.client.connection_states();
    let _other_id = rig.proxy.on(Match::reply(Op::Connect)).rewrite(|body| body[8] ^= 0x40);
    rig.proxy.cut();
    expect_states(&mut states, &[Connected, Suspended, Lost, NEW_SESSION]).await;
    assert_eq!(rig.session.end_reason(), Some(SessionEnd::Expired));
}

#[tokio::test]
async fn a_session_counts_on_the_shortest_timeout_that_it_was_ever_granted() {
    let rig = Rig::new().await;
    rig.shorten_timeout(Duration::from_secs(40)).await;
    rig.during_outage(async {}).await;
    assert_eq!(rig.session.timeout(), Some(Duration::from_secs(40)));
    assert!(rig.session.lease().await.unwrap().time_left().unwrap() <= Duration::from_secs(20));
}

#[tokio::test]
async fn a_wiped_server_gives_a_new_session_and_the_news_that_history_went_backwards() {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let zk = ZooKeeper::builder().start().await;
    let rig = Rig::on(&zk, |builder| builder).await;
    try_join_all((0..100).map(|_| rig.other.barrier())).await.unwrap();
    rig.session.barrier().await.unwrap();
    rig.shorten_timeout(Duration::from_secs(2)).await;
    let (before, mut states) = (rig.client.last_zxid(), rig.client.connection_states());
    zk.server(0).wipe();
    zk.server(0).start().await;
    reach(&mut states, Lost).await;
    reach(&mut states, Reconnected(Continuity::HistoryWentBackwards)).await;
    assert!(rig.client.last_zxid() < before);
    assert!(counts.get("curator_history_rewinds_total") > Some(0));

    rig.during_outage(async {}).await;
    assert_eq!(rig.client.session().exists(&ZPath::root()).await.unwrap(), None);
}

#[tokio::test]
async fn a_server_that_merely_lags_is_not_taken_for_a_wiped_ensemble() {
    let rig = Rig::new().await;
    let before = rig.client.last_zxid();
    let stale = rig.proxy.on(Match::reply(Op::Sync)).rewrite(|body| body[4..12].fill(0));
    rig.expire().await;
    assert!(stale.has_fired() && rig.client.last_zxid() > before);
    assert_eq!(rig.client.connection_state(), Some(NEW_SESSION));
}

/// Goes on reporting about its first session after that has ended.
#[derive(Debug, Default)]
struct Belated(std::sync::atomic::AtomicI64);

#[async_trait]
impl Driver for Belated {
    async fn run(&self, link: &Link) {
        let id = SessionId(self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1);
        let established = Established {
            id,
            password: "secret".into(),
            timeout: PATIENCE,
            read_only: false,
            history_went_backwards: false,
        };
        link.connected(established.clone());
        if id.0 == 1 {
            link.end(SessionEnd::Expired);
            link.connected(established);
            link.suspended();
            link.end(SessionEnd::Abandoned);
        }
        link.ended().await;
    }
}

/// CURATOR-525.
#[tokio::test]
async fn news_of_an_old_session_does_not_change_the_state() {
    let client = builder("127.0.0.1").driver(Belated::default()).start().unwrap();
    let (old, mut states) = (client.session(), client.connection_states());
    expect_states(&mut states, &[Connected, Lost, NEW_SESSION]).await;
    let late = failure(old.retry().run(|session| session.barrier())).await;
    assert_eq!(late.kind(), ErrorKind::SessionLost);
    assert_eq!(client.connection_state(), Some(NEW_SESSION));
    within("the client closes", client.close()).await;
    assert_eq!(states.next().await, None);
}
