//! Requests that wait in a server, and arrive long after their client has moved on.

use std::time::Duration;

use curator_test::{Framing, Port};

use crate::support::*;

/// One write of each exactly-once form, started together.
async fn writes(zk: &Curator) -> Created {
    let (job, set, lock) = tokio::join!(
        zk.create("/jobs/job-").mode(CreateMode::PersistentSequential).once(),
        zk.set("/config", "old").once(),
        zk.create("/lock/lock-").mode(CreateMode::EphemeralSequential).protected(),
    );
    job.and(set).and(lock).unwrap()
}

/// Makes the nodes and the slots, so that the next `writes` leave at once.
async fn prepare(zk: &Curator) {
    for node in ["/jobs", "/config", "/lock"] {
        zk.create(node).await.unwrap();
    }
    zk.delete(writes(zk).await.path).await.unwrap();
}

async fn assert_nothing_landed_twice(zk: &Curator, held: &Created) {
    let is_alone = async || names(zk, "/lock").await == [held.path.name()];
    eventually("a late lock node is deleted", is_alone).await;
    assert_eq!(names(zk, "/jobs").await.len(), 2);
    assert_eq!(state(zk, "/config").await, ("new".into(), 3));
}

async fn connect(servers: String) -> Curator {
    let builder = Curator::builder(servers).session_timeout(Duration::from_secs(9));
    builder.connection_timeout(PATIENCE).connect().await.unwrap()
}

/// The leader treats an observer master and its observers as one server. So it accepts a write that
/// the observer forwards, even after the session has moved to the master.
#[tokio::test]
async fn writes_that_waited_in_a_paused_observer_land_once() {
    let ports: Vec<_> = (0..7).map(|_| Port::reserve().unwrap()).collect();
    let mut builder = ZooKeeper::builder().servers(3).sync_limit(240);
    builder = builder.property("observerMasterPort", ports[6].number());
    for (index, role) in ["participant", "participant", "observer"].into_iter().enumerate() {
        let [peers, votes] = [0, 1].map(|offset| ports[2 * index + offset].number());
        let member = format!("127.0.0.1:{peers}:{votes}:{role}");
        builder = builder.property(format!("server.{}", index + 1), member);
    }
    let ensemble = builder.start().await;
    let (observer, master) = (ensemble.server(2), ensemble.follower().await);
    let doors = [observer.proxy(), master.proxy()];
    doors[1].refuse();
    let zk = connect(format!("{},{}", doors[0].connect_string(), doors[1].connect_string())).await;
    prepare(&zk).await;
    let before = zk.exists("/lock").await.unwrap().unwrap().cversion;

    doors[1].accept();
    observer.pause();
    let held = writes(&zk).await;
    zk.set("/config", "new").await.unwrap();
    observer.resume();
    // The lock's create was the last of the three.
    let has_landed = async || zk.exists("/lock").await.unwrap().unwrap().cversion > before + 1;
    eventually("the late requests arrive", has_landed).await;
    assert_nothing_landed_twice(&zk, &held).await;
}

/// Behind one address a client cannot know that it has returned to the server that holds its
/// requests. The leader then accepts them.
#[tokio::test]
async fn writes_that_waited_behind_a_virtual_address_land_once() {
    let builder = ZooKeeper::builder().servers(3).proxied_links().sync_limit(400);
    let ensemble = builder.start().await;
    let leader = ensemble.leader().await.index();
    let [first, second] = [1, 2].map(|step| ensemble.server((leader + step) % 3));
    let address = first.proxy();
    let (zk, other) = (connect(address.connect_string()).await, first.connect_string());
    let other = Curator::builder(other).connection_timeout(PATIENCE).connect().await.unwrap();
    prepare(&zk).await;
    other.create("/other").await.unwrap();

    // The leader hands a session back at once, but judges these writes only after the other client's.
    let stall: Vec<_> = first.peer_links().map(|link| link.on(Match::requests()).hold()).collect();
    let busy: Vec<_> = (0..200).map(|_| other.set("/other", "").send()).collect();
    let waiting = async || first.metric("zk_outstanding_requests").await;
    eventually("the other client's writes wait", async || waiting().await >= 200).await;
    let move_away = async {
        eventually("our writes wait", async || waiting().await >= 203).await;
        address.retarget(second.address());
        address.cut();
    };
    let (held, ()) = tokio::join!(writes(&zk), move_away);
    zk.set("/config", "new").await.unwrap();
    let hello = address.on(Match::request(Frame::Connect)).observe();
    address.retarget(first.address());
    address.cut();
    hello.fired().await;
    drop(stall);
    futures::future::join_all(busy).await;
    zk.sync("/").await.unwrap();
    assert_nothing_landed_twice(&zk, &held).await;
}

/// With local sessions, a server reports a session as expired while another server still serves it.
#[tokio::test]
async fn a_write_that_arrives_after_its_session_expired_is_not_applied_twice() {
    let ensemble =
        ZooKeeper::builder().servers(2).property("localSessionsEnabled", true).start().await;
    let (own, other) = (ensemble.follower().await.proxy(), ensemble.leader().await.address());
    // The client loses the outer link, while its request waits on the inner one.
    let outer = Proxy::start(own.address(), Framing::ZooKeeper);
    let builder = Curator::builder(outer.connect_string()).connection_timeout(PATIENCE);
    let zk = builder.connect().await.unwrap();
    for node in ["/plain", "/once"] {
        zk.create(node).once().await.unwrap();
    }
    let first = zk.session();
    let late = own.on(Match::request(Frame::Multi)).hold();
    let sent = outer.on(Match::request(Frame::SetData)).observe();
    let (once, plain) = (zk.set("/once", "").once().send(), zk.set("/plain", "").send());
    tokio::join!(late.fired(), sent.fired());
    outer.retarget(other);
    outer.cut();
    assert_eq!(first.ended().await, SessionEnd::Expired);
    unknown(plain.await);
    once.await.unwrap();

    late.release();
    eventually("the late writes arrive", async || state(&zk, "/plain").await.1 == 1).await;
    assert_eq!(state(&zk, "/once").await.1, 1);
}

#[tokio::test]
async fn a_late_node_that_cannot_be_deleted_shields_no_other() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/a").acl(anyone(Permissions::READ | Permissions::CREATE)).await.unwrap();
    zk.create("/b").await.unwrap();
    for parent in ["/a", "/b"] {
        let lost = site.lose_request(Frame::Create);
        zk.create(format!("{parent}/lock")).mode(CreateMode::Ephemeral).protected().await.unwrap();
        // Another request of ours makes way for the late copy.
        let copy = lost.fired().await.body;
        let swap = move |body: &mut Vec<u8>| *body = [&body[..4], &copy[4..]].concat();
        let _swap = site.proxy.on(site.requests(Frame::Create)).rewrite(swap);
        assert!(zk.create("/carrier").await.unwrap().path.starts_with(parent));
    }
    eventually("the late node is deleted", async || names(&zk, "/b").await.len() == 1).await;
    assert_eq!(names(&zk, "/a").await.len(), 2);
}
