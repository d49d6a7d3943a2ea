//! The lease ends before the session can.

use std::time::Duration;

use curator_client::{
    Acl, Client, ConnectionState, Deadline, Identity, Lease, LeaseLoss, Permissions, Version,
    Watch, ZPath,
};
use curator_test::{
    Direction, Match, Op, Probe, Proxy, Role, ZooKeeper, eventually, eventually_some, within,
};
use futures::FutureExt;

use crate::sleeper::Sleeper;
use crate::support::{Rig, builder, connect, ephemeral, path};

/// A short session with a lease and a node, and the rival's watch for the end of that node.
async fn holder(connect_string: String, rival: &Client, node: &ZPath) -> (Client, Lease, Watch) {
    let builder = builder(connect_string).session_timeout(Duration::from_secs(4));
    eventually_some("a short session holds a lease", async || {
        let client = builder.clone().connect().await.ok()?;
        // A lease on a later session would say nothing about the node.
        let session = client.session();
        session.create(ephemeral(node)).await.ok()?;
        rival.session().barrier().await.unwrap();
        let (_, gone) = rival.session().get_watched(node).await.ok()?;
        let lease = session.lease().await.ok()?;
        Some((client, lease, gone))
    })
    .await
}

async fn assert_lost_first(lease: &Lease, gone: Watch) {
    let (loss, ()) = tokio::join!(within("the lease is lost", lease.lost()), async {
        within("the node goes", gone).await.unwrap();
        assert!(!lease.is_held(), "the lease outlived the node");
    });
    assert_eq!(loss, LeaseLoss::Lapsed);
}

/// CURATOR-460.
#[tokio::test]
async fn on_a_silent_link_the_lease_ends_before_the_node_goes() {
    let zk = ZooKeeper::shared().await;
    let (proxy, rival) = (zk.proxy(), connect(zk.connect_string()).await);
    let (client, lease, gone) =
        holder(proxy.connect_string(), &rival, &path(&zk.unique_path())).await;
    proxy.silence();
    assert_lost_first(&lease, gone).await;
    let knows = async || !client.connection_state().is_some_and(ConnectionState::is_connected);
    eventually("the client says so", knows).await;
}

/// One ensemble serves both, as it is slow to start.
#[tokio::test]
async fn no_lease_outlasts_its_session_when_links_between_servers_fail() {
    // The servers do not give up on each other while the test runs.
    let zk = ZooKeeper::builder().servers(3).proxied_links().sync_limit(1000).start().await;
    a_commit_after_a_stall_of_the_leaders_pings_proves_little(&zk).await;
    a_server_cut_from_the_quorum_answers_but_cannot_keep_a_lease(&zk).await;
}

/// The follower answers reads, but without pings it reports none of them. Then a write
/// commits, and the follower is cut off before its report can follow.
async fn a_commit_after_a_stall_of_the_leaders_pings_proves_little(zk: &ZooKeeper) {
    const TIMEOUT: Duration = Duration::from_secs(6);
    let (leader, follower) = (zk.leader().await, zk.follower().await);
    let (rival, node) = (connect(leader.connect_string()).await, path("/stalled"));
    // A busy machine can let the session expire, or its connection break, before the write commits.
    let (_client, _reports, session, gone) = eventually_some("the write commits", async || {
        zk.heal();
        let builder = builder(follower.connect_string()).session_timeout(TIMEOUT);
        let client = builder.connect().await.ok()?;
        let session = client.session();
        follower.peer_links().for_each(|link| link.silence_only(Direction::ToClient));
        let stall = Deadline::after(TIMEOUT * 3 / 5);
        let read = async {
            loop {
                _ = session.exists(&node).await;
                tokio::time::sleep(TIMEOUT / 60).await;
            }
        };
        stall.run(read).await;
        let write = session.create(ephemeral(&node));
        let watched = async {
            loop {
                if let Ok(found) = rival.session().get_watched(&node).await {
                    return found;
                }
            }
        };
        let (_, gone) = Deadline::after(TIMEOUT / 4).run(watched).await?;
        let reports: Vec<_> =
            follower.peer_links().map(|link| link.on(Match::requests()).hold()).collect();
        follower.peer_links().for_each(Proxy::heal);
        write.until(TIMEOUT / 4).await.ok()?;
        Some((client, reports, session, gone))
    })
    .await;
    let mut lease = None;
    let take = async {
        lease = session.lease().await.ok();
        std::future::pending().await
    };
    tokio::select! {
        gone = within("the node goes", gone) => drop(gone.unwrap()),
        () = take => {}
    }
    assert!(!lease.is_some_and(|lease| lease.is_held()), "the lease outlived the node");
}

async fn a_server_cut_from_the_quorum_answers_but_cannot_keep_a_lease(zk: &ZooKeeper) {
    let (leader, follower) = (zk.leader().await, zk.follower().await);
    let rival = connect(leader.connect_string()).await;

    let mut witness = Probe::connect(follower.address()).await.unwrap();
    let (_client, lease, gone) = holder(follower.connect_string(), &rival, &path("/a")).await;
    follower.isolate();
    assert_lost_first(&lease, gone).await;
    assert!(witness.data("/a").await.unwrap().is_some(), "the follower knows no better");
    zk.heal();

    let mut witness = Probe::connect(leader.address()).await.unwrap();
    let (_client, lease, _) = holder(leader.connect_string(), &rival, &path("/b")).await;
    leader.isolate();
    assert_eq!(within("the lease is lost", lease.lost()).await, LeaseLoss::Lapsed);
    witness.sync().await.unwrap();
    assert_eq!(leader.role().await, Some(Role::Leader));
}

/// The longest way for a report, and the fewest pings in a timeout.
#[tokio::test]
async fn behind_an_observer_master_a_lease_of_two_ticks_lasts_until_its_reports_stall() {
    let tick = Duration::from_secs(2);
    let zk = ZooKeeper::builder().servers(3).observers(1).observer_masters().proxied_links();
    let zk = zk.tick(tick).sync_limit(100).start().await;
    let (leader, observer) = (zk.leader().await, zk.observer().await);
    let (rival, node) = (connect(leader.connect_string()).await, path("/a"));
    let (_client, lease, gone) = eventually_some("a lease outlasts its handshake", async || {
        let held = holder(observer.connect_string(), &rival, &node).await;
        assert_eq!(held.0.session().timeout().unwrap_or(2 * tick), 2 * tick);
        Deadline::after(3 * tick).run(held.1.lost()).await.is_none().then_some(held)
    })
    .await;
    observer.upstream().await.unwrap().link_to(leader).silence_only(Direction::ToServer);
    assert_lost_first(&lease, gone).await;
}

#[tokio::test]
async fn heartbeats_keep_a_lease_alive_and_are_sent_only_while_one_is_held() {
    let timeout = Duration::from_secs(3);
    let rig @ Rig { client, proxy, .. } = &Rig::new().await;
    rig.shorten_timeout(timeout).await;
    let count = |op| proxy.count(Match::request(op));
    let stays_idle = async || {
        let (pings, heartbeats) = (count(Op::Ping), count(Op::Multi));
        eventually("it pings", async || count(Op::Ping) >= pings + 2).await;
        // One may have been on its way.
        assert!(count(Op::Multi) <= heartbeats + usize::from(heartbeats > 0));
    };
    stays_idle().await;
    eventually("a lease outlasts what it began with", async || {
        let Ok(lease) = client.session().lease().await else { return false };
        Deadline::after(timeout).run(lease.lost()).await.is_none()
    })
    .await;
    stays_idle().await;
}

#[tokio::test]
async fn idleness_costs_syncs_but_no_commit_and_the_next_lease_costs_one_round_trip() {
    let timeout = Duration::from_secs(4);
    let rig @ Rig { client, proxy, .. } = &Rig::new().await;
    rig.shorten_timeout(timeout).await;
    let syncs = || proxy.count(Match::replies().when(|frame| frame.opcode == Some(9)));
    // A machine that stands still for `T/3` spoils an attempt.
    eventually("a write after idleness brings a lease", async || {
        proxy.clear_frames();
        eventually("the handshake proves nothing any more", async || syncs() >= 12).await;
        assert_eq!(proxy.count(Match::request(Op::Multi)), 0);
        let session = client.session();
        let written = session.set(&ZPath::root(), "", Version::Any).await;
        let lease = session.lease().now_or_never();
        written.is_ok() && lease.is_some_and(|lease| lease.is_ok_and(|lease| lease.is_held()))
    })
    .await;
}

#[tokio::test]
async fn a_lease_is_free_after_a_write_and_beside_another() {
    let Rig { session, proxy, .. } = &Rig::new().await;
    session.create(ephemeral("/mine")).await.unwrap();
    let leases = [session.lease().await.unwrap(), session.lease().await.unwrap()];
    assert!(leases.iter().all(Lease::is_held));
    assert_eq!(proxy.count(Match::request(Op::Multi)), 0);
}

#[tokio::test]
async fn a_reconnect_keeps_the_lease_and_renews_it_ahead_of_the_watches() {
    let rig = Rig::new().await;
    let _watch = rig.session.get_watched(&ZPath::root()).await.unwrap();
    let lease = rig.session.lease().await.unwrap();
    rig.during_outage(async { rig.proxy.clear_frames() }).await;
    rig.session.sync(&ZPath::root()).await.unwrap();
    let frames = rig.proxy.frames();
    let sent = frames.iter().filter(|frame| Match::requests().matches(frame)).map(|frame| frame.op);
    assert_eq!(sent.collect::<Vec<_>>(), [Op::Connect, Op::Multi, Op::SetWatches, Op::Sync]);
    assert!(lease.is_held());
}

#[tokio::test]
async fn after_a_pause_the_lease_is_gone_for_good_and_the_connection_is_not() {
    let (machine, timeout) = (Sleeper::install(), Duration::from_secs(12));
    let rig @ Rig { session, proxy, .. } = &Rig::new().await;
    rig.shorten_timeout(timeout).await;
    let lease = session.lease().await.unwrap();
    let held = proxy.on(Match::reply(Op::SetData)).hold();
    let write = session.set(&ZPath::root(), "", Version::Any);
    held.fired().await;
    held.release();
    // This stops the client's task and timers too: the runtime has one thread.
    machine.sleep_through_reply(timeout / 2);
    assert_eq!(lease.time_left(), Err(LeaseLoss::Lapsed));

    let next = session.barrier();
    write.await.unwrap();
    next.await.unwrap();
    // A new proof takes round trips that are spread over more than half a timeout.
    for _ in 0..16 {
        machine.skip(timeout / 16);
        session.barrier().await.unwrap();
    }
    let _fresh = within("a new lease is granted", session.lease()).await.unwrap();
    assert_eq!(lease.lost().await, LeaseLoss::Lapsed);
}

#[tokio::test]
async fn a_lease_needs_no_permission_on_the_root() {
    let zk = ZooKeeper::builder().start().await;
    let client = connect(zk.connect_string()).await;
    let closed = vec![Acl::new(Permissions::ALL, Identity::digest("someone", "else"))];
    client.session().set_acl(&ZPath::root(), closed, Version::Any).await.unwrap();
    let stranger = connect(zk.connect_string()).await;
    assert!(stranger.session().lease().await.unwrap().is_held());
}
