//! What a client leaves behind, here and on the server.

use std::sync::Arc;
use std::time::Duration;

use curator_client::retry::{Forever, RetryPolicy};
use curator_client::{ConnectionState, ErrorKind, Outcome, SessionEnd, WatchMode, ZPath};
use curator_test::{Match, Op, PATIENCE, ZooKeeper, eventually, within};
use futures::StreamExt;

use crate::support::{Rig, builder, ephemeral, failure, path, persistent, reach, verdict};

#[tokio::test]
async fn close_waits_until_the_ephemeral_nodes_are_gone() {
    let Rig { session, client, other, .. } = &Rig::new().await;
    session.create(ephemeral("/mine")).await.unwrap();
    client.close().await;
    assert_eq!(other.exists(&path("/mine")).await.unwrap(), None);
    assert_eq!((client.connection_state(), session.end_reason()), (None, Some(SessionEnd::Closed)));
    assert_eq!(failure(client.wait_until_connected(PATIENCE)).await.kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn dropping_the_last_handle_closes_the_session() {
    let rig = Rig::with(|builder| builder.session_timeout(2 * PATIENCE)).await;
    rig.session.create(ephemeral("/mine")).await.unwrap();
    let (_, gone) = rig.other.exists_watched(&path("/mine")).await.unwrap();
    let last = rig.client.with_namespace(&ZPath::root());
    drop(rig.client);
    rig.session.barrier().await.unwrap();
    drop(last);
    within("the node goes", gone).await.unwrap();
}

#[tokio::test]
async fn close_finds_a_server_if_the_connection_is_broken() {
    let Rig { session, client, other, proxy, .. } = &Rig::new().await;
    session.create(ephemeral("/mine")).await.unwrap();
    let _cut = proxy.on(Match::request(Op::CloseSession)).cut();
    client.close().await;
    assert_eq!(other.exists(&path("/mine")).await.unwrap(), None);
}

/// CURATOR-673, 677, 720 and 729.
#[tokio::test]
async fn close_ends_every_call_loop_and_stream_even_if_the_server_is_silent() {
    let Rig { session, client, proxy, .. } = &Rig::new().await;
    let (_, one_shot) = session.get_watched(&ZPath::root()).await.unwrap();
    let mut lasting = session.add_watch(&ZPath::root(), WatchMode::Node).await.unwrap();
    let (states, events) = (client.connection_states(), client.watch_events());
    let held = proxy.on(Match::request(Op::Create)).hold();
    let in_flight = session.create(persistent("/a"));
    held.fired().await;
    let retrying = client.retry().policy(Forever { pause: Duration::MAX }).run(|_| async {
        Err::<(), _>(curator_client::Error::new(ErrorKind::Overloaded, Outcome::NotSent))
    });
    let mut retrying = Box::pin(retrying);
    assert!(futures::poll!(&mut retrying).is_pending());
    let queued = session.create(persistent("/b"));

    within("close gives up", client.close()).await;
    let in_flight = failure(in_flight).await;
    assert!(in_flight.kind() == ErrorKind::Closed && in_flight.may_have_written(), "{in_flight}");
    let later = failure(client.session().barrier()).await;
    for error in [failure(queued).await, failure(retrying).await, failure(one_shot).await, later] {
        assert_eq!(verdict(&error), (ErrorKind::Closed, Outcome::NotSent));
    }
    assert_eq!((lasting.next().await, states.count().await, events.count().await), (None, 1, 0));
}

/// The server would keep the session for two minutes, as it does after a restart.
async fn abandon_session() -> Rig<'static> {
    let rig = Rig::with(|builder| builder.session_timeout(2 * PATIENCE)).await;
    rig.session.create(ephemeral("/mine")).await.unwrap();
    rig.shorten_timeout(Duration::from_secs(2)).await;
    let mut states = rig.client.connection_states();
    rig.proxy.sever();
    reach(&mut states, ConnectionState::Lost).await;
    assert_eq!(rig.session.end_reason(), Some(SessionEnd::Abandoned));
    assert!(rig.other.exists(&path("/mine")).await.unwrap().is_some());
    rig
}

#[tokio::test]
async fn an_abandoned_session_is_closed_once_a_server_is_back() {
    let rig = abandon_session().await;
    let (_, gone) = rig.other.exists_watched(&path("/mine")).await.unwrap();
    rig.proxy.accept();
    within("the node goes", gone).await.unwrap();
    rig.client.session().create(ephemeral("/mine")).await.unwrap();
}

#[tokio::test]
async fn an_abandoned_session_is_closed_with_its_client() {
    let rig = abandon_session().await;
    rig.proxy.accept();
    rig.client.close().await;
    let is_gone = async || rig.other.exists(&path("/mine")).await.unwrap().is_none();
    eventually("the node goes", is_gone).await;
}

/// CURATOR-491 and 710.
#[tokio::test]
async fn clients_that_come_and_go_leave_no_task_memory_watch_or_connection() {
    let zk = ZooKeeper::shared().await;
    let (proxy, at) = (zk.proxy(), path(&zk.unique_path()));
    // Every part of a client holds its retry policy, so the policy is freed only if nothing has
    // leaked.
    let policy: Arc<dyn RetryPolicy> = Arc::new(Forever { pause: Duration::ZERO });
    for round in 0..30 {
        let client = builder(proxy.connect_string()).retry_policy(policy.clone()).start().unwrap();
        let session = client.session();
        let _listeners = (client.connection_states(), client.watch_events());
        let _unread = (session.exists_watched(&at), session.add_watch(&at, WatchMode::Node));
        if round % 3 > 0 {
            let _held =
                (session.exists_watched(&at).await.unwrap(), session.lease().await.unwrap());
            let _in_flight = session.children_watched(&at);
            tokio::task::yield_now().await;
        }
        if round % 2 > 0 {
            client.close().await;
        }
    }
    let runtime = tokio::runtime::Handle::current().metrics();
    eventually("the tasks end", async || runtime.num_alive_tasks() == 0).await;
    assert_eq!(Arc::strong_count(&policy), 1);
    eventually("the connections close", async || proxy.open() == 0).await;
    eventually("the watches go", async || zk.watches_under(&at).await.is_empty()).await;
}
