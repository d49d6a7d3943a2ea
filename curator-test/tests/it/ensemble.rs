use curator_test::{Direction, Error, Match, Probe, Role, ZooKeeper, eventually};

#[tokio::test]
async fn an_ensemble_fails_over_and_its_last_server_turns_read_only() {
    let zk = ZooKeeper::builder().servers(3).read_only_mode().start().await;
    assert_eq!(zk.connect_string().split(',').count(), 3);
    let mut client = Probe::connect(zk.follower().await.address()).await.unwrap();
    client.create("/kept", b"1").await.unwrap();
    client.create_ephemeral("/mine", b"").await.unwrap();
    let config = client.data("/zookeeper/config").await.unwrap().unwrap();
    assert!(String::from_utf8(config).unwrap().contains(&zk.server(2).connect_string()));
    zk.expire_session(client.credentials().id, &client.credentials().password).await;
    assert_eq!(zk.probe().await.data("/mine").await.unwrap(), None);

    let old = zk.leader().await;
    old.kill();
    let new = zk.leader().await;
    assert_ne!(new, old);
    old.start().await;
    assert_eq!(old.role().await, Some(Role::Follower));

    zk.servers().filter(|server| *server != old).for_each(|server| server.kill());
    eventually("it is read-only", async || old.role().await == Some(Role::ReadOnly)).await;
    let mut reader = Probe::connect(old.address()).await.unwrap();
    assert_eq!(reader.data("/kept").await.unwrap().unwrap(), b"1");
    assert!(matches!(reader.create("/new", b"").await, Err(Error::Refused { code: -119, .. })));
}

#[tokio::test]
async fn an_isolated_server_answers_its_clients_but_commits_nothing() {
    let zk = ZooKeeper::builder().servers(3).proxied_links().sync_limit(48).start().await;

    let follower = zk.follower().await;
    let mut stale = Probe::connect(follower.address()).await.unwrap();
    let mut fresh = zk.probe().await;
    follower.isolate();
    fresh.create("/news", b"").await.unwrap();
    assert_eq!(stale.data("/news").await.unwrap(), None);
    zk.heal();
    stale.sync().await.unwrap();
    assert!(stale.data("/news").await.unwrap().is_some());

    let old = zk.leader().await;
    old.isolate();
    assert!(fresh.data("/news").await.unwrap().is_some());
    // The old leader never answers. It closes the connection when it gives up on its followers.
    assert!(matches!(fresh.create("/lost", b"").await, Err(Error::Io { .. })));
    assert_ne!(zk.leader().await, old);
    eventually("the old leader resigns", async || old.role().await.is_none()).await;
    zk.heal();
    zk.ready().await;
    assert_eq!(old.role().await, Some(Role::Follower));
    assert_eq!(zk.probe().await.data("/lost").await.unwrap(), None);

    // The server with the lowest id gets its election links by being called back.
    let lowest = zk.server(0);
    lowest.peer_links().for_each(|link| link.clear_frames());
    lowest.restart().await;
    let called_back = lowest.peer_links().skip(1).step_by(2).any(|election| {
        election.frames().iter().any(|frame| frame.direction == Direction::ToClient)
    });
    assert!(called_back, "votes went past the proxies");
}

/// Stalls the link that feeds the observer, and checks that it alone misses a write.
async fn check_feed(zk: &ZooKeeper, upstream: Role, path: &str) {
    let observer = zk.observer().await;
    let source = observer.upstream().await.unwrap();
    assert_eq!(source.role().await, Some(upstream));
    let mut stale = Probe::connect(observer.address()).await.unwrap();
    let mut fresh = Probe::connect(source.address()).await.unwrap();
    observer.link_to(source).silence_only(Direction::ToClient);
    fresh.create(path, b"").await.unwrap();
    let name = path.as_bytes().to_vec();
    let commit = Match::replies().when(move |it| it.body.windows(name.len()).any(|it| it == name));
    let is_held_back = async || observer.link_to(source).count(commit.clone()) > 0;
    eventually("the commit reaches the proxy", is_held_back).await;
    fresh.sync().await.unwrap();
    assert_eq!(stale.data(path).await.unwrap(), None);
    zk.heal();
    eventually("the observer learns", async || stale.data(path).await.unwrap().is_some()).await;
}

#[tokio::test]
async fn an_observer_learns_from_the_leader_and_has_no_vote() {
    let builder = ZooKeeper::builder().servers(2).observers(1).observer_masters();
    let zk = builder.direct_observers(1).proxied_links().start().await;
    assert!(zk.server(2).is_observer() && !zk.server(1).is_observer());
    check_feed(&zk, Role::Leader, "/news").await;
    zk.server(2).kill();
    zk.ready().await;
    zk.probe().await.create("/alone", b"").await.unwrap();
}

#[tokio::test]
async fn an_observer_behind_a_master_turns_to_another_follower() {
    let builder = ZooKeeper::builder().servers(3).observers(1).observer_masters();
    let zk = builder.proxied_links().start().await;
    check_feed(&zk, Role::Follower, "/first").await;
    let observer = zk.observer().await;
    let old = observer.upstream().await.unwrap();
    old.kill();
    let has_moved = async || observer.upstream().await.is_some_and(|new| new != old);
    eventually("the observer has another master", async || {
        has_moved().await && zk.follower().await.metric("zk_synced_observers").await == 1
    })
    .await;
    check_feed(&zk, Role::Follower, "/second").await;
}
