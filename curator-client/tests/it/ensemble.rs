//! Failover, reconfiguration and read-only servers.

use std::time::Duration;

use curator_client::ConnectionState::{Connected, Lost, ReadOnly, Suspended};
use curator_client::{Auth, ErrorKind, EventKind, Outcome, Reconfig, Version};
use curator_test::{PATIENCE, Proxy, Role, ZooKeeper, eventually, within};
use futures::StreamExt;

use crate::support::{
    SAME_SESSION, builder, connect, ephemeral, expect_states, failure, grant_timeout, path,
    persistent, reach, verdict,
};

#[tokio::test]
async fn a_rolling_restart_keeps_the_session_its_watches_and_its_lease() {
    let zk = ZooKeeper::builder().servers(3).start().await;
    let builder = builder(zk.connect_string()).session_timeout(2 * PATIENCE);
    let client = builder.auth(Auth::new("digest", ZooKeeper::SUPER_USER)).connect().await.unwrap();
    let (session, states, node) = (client.session(), client.connection_states(), path("/mine"));
    session.create(ephemeral(&node)).await.unwrap();
    let lease = session.lease().await.unwrap();
    let (_, watch) = session.get_watched(&node).await.unwrap();

    for server in zk.servers() {
        server.kill();
        within("a quorum commits", session.retry().run(|session| session.barrier())).await.unwrap();
        server.start().await;
    }
    session.retry().idempotent().run(|s| s.set(&node, "", Version::Any)).await.unwrap();
    assert_eq!(watch.await.unwrap().kind, EventKind::DataChanged);
    assert!(lease.is_held());

    // A follower that leaves takes no election, and at worst the client's connection.
    let leaving = zk.follower().await.index() as u64 + 1;
    let change = Reconfig::Incremental { joining: Vec::new(), leaving: vec![leaving] };
    let admin = connect(zk.leader().await.connect_string()).await;
    admin.session().add_auth(Auth::new("digest", ZooKeeper::SUPER_USER)).await.unwrap();
    let stale = failure(admin.session().reconfig(change.clone(), Some(1))).await;
    assert_eq!(stale.kind(), ErrorKind::BadVersion);
    let config = admin.session().reconfig(change, None).await.unwrap().data;
    let config = str::from_utf8(&config).unwrap();
    assert!(
        config.matches("server.").count() == 2 && !config.contains(&format!("server.{leaving}"))
    );

    client.close().await;
    let states: Vec<_> = states.map(Result::unwrap).collect().await;
    let expected = [Connected].into_iter().chain([Suspended, SAME_SESSION].into_iter().cycle());
    assert!(states.len() >= 3);
    assert_eq!(states, expected.take(states.len()).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_read_only_server_serves_reads_until_a_better_one_is_found() {
    let zk = ZooKeeper::builder().servers(3).proxied_links().read_only_mode().start().await;
    let (lonely, to_quorum) = (zk.follower().await, zk.leader().await.proxy());
    let (to_lonely, resumes_none) = (lonely.proxy(), zk.is_at_least([3, 7, 0]).await);
    let early = builder(to_lonely.connect_string()).session_timeout(2 * PATIENCE);
    let early = early.allow_read_only().connect().await.unwrap();
    early.session().create(ephemeral("/a")).await.unwrap();
    let mut early_states = early.connection_states();
    // From here on this client counts on a short timeout, and the servers on the long one.
    let _short = grant_timeout(&to_lonely, Duration::from_secs(3));
    to_lonely.cut();
    reach(&mut early_states, SAME_SESSION).await;
    to_quorum.refuse();
    lonely.isolate();
    lonely.peer_links().for_each(Proxy::cut);
    eventually("it is read-only", async || lonely.role().await == Some(Role::ReadOnly)).await;

    // Before 3.7 a read-only server resumes a session that the quorum knows, if it is up in time.
    if resumes_none {
        reach(&mut early_states, Lost).await;
    }
    reach(&mut early_states, ReadOnly).await;

    let builder = builder(format!("{},{}", lonely.address(), to_quorum.address()));
    let strict = builder.clone().start().unwrap();
    let client = builder.clone().allow_read_only().connect().await.unwrap();
    let (session, mut states) = (client.session(), client.connection_states());
    let (_, watch) = session.get_watched(&path("/a")).await.unwrap();
    for error in [failure(session.create(persistent("/b"))).await, failure(session.lease()).await] {
        assert_eq!(verdict(&error), (ErrorKind::ReadOnly, Outcome::Refused));
    }
    assert_eq!(strict.connection_state(), None);

    to_quorum.accept();
    expect_states(&mut states, &[ReadOnly, Lost, Connected]).await;
    assert_eq!(failure(watch).await.kind(), ErrorKind::SessionLost);
    client.session().create(persistent("/b")).await.unwrap();
    strict.wait_until_connected(PATIENCE).await.unwrap();
    assert_eq!(
        builder.allow_read_only().connect().await.unwrap().connection_state(),
        Some(Connected)
    );

    // A read-only session that is given up in between does not make the client forget the first.
    to_lonely.retarget(to_quorum.address());
    to_lonely.sever();
    reach(&mut early_states, Lost).await;
    to_lonely.accept();
    let is_gone = async || client.session().exists(&path("/a")).await.unwrap().is_none();
    eventually("the first session's node goes", is_gone).await;
}
