//! What is particular to the `zookeeper-async` driver.

use std::time::Duration;

use curator_framework::driver::{ZooKeeperAsyncDriver, zookeeper_async as raw};

use crate::support::*;

#[tokio::test]
async fn what_the_crate_cannot_do_safely_is_refused_before_anything_is_sent() {
    let site = Site::on_zookeeper_async().await;
    let zk = site.client().await;
    let (session, root) = (zk.session(), ZPath::root());
    site.proxy.clear_frames();
    for (result, gap) in [
        (session.check_leases(), "no leases or locks"),
        (session.lease().await.map(drop), "no leases or locks"),
        (zk.transaction().create("/a", "").commit().await.map(drop), "transactions"),
        (zk.transaction().create("/a", "").commit_once().await.map(drop), "transactions"),
        (zk.create("/a").mode(CreateMode::Container).await.map(drop), "containers"),
        (zk.watcher("/a").await.map(drop), "persistent watches"),
        (zk.remove_watches("/a").await, "remove watches"),
        (zk.reconfig(Reconfig::Members(Vec::new())).await.map(drop), "reconfigure"),
        (session.ephemerals(&root).await.map(drop), "ephemeral nodes"),
        (session.count_descendants(&root).await.map(drop), "descendants"),
        (session.who_am_i().await.map(drop), "identities"),
        (site.builder().allow_read_only().connect().await.map(drop), "read-only"),
    ] {
        let error = not_sent(result, ErrorKind::Unsupported);
        assert!(error.to_string().contains(gap), "{error}");
    }
    assert_eq!(
        site.proxy.count(
            Match::requests().when(|frame| !matches!(frame.op, Frame::Exists | Frame::Ping))
        ),
        0
    );
}

#[tokio::test]
async fn the_raw_handle_shares_the_session_and_ends_with_it() {
    let site = Site::new().await;
    let driver = ZooKeeperAsyncDriver::default();
    assert!(driver.handle().is_none());
    let zk = site.connect(site.builder().driver(driver.clone())).await;
    let (handle, session) = (driver.handle().unwrap(), zk.session());
    assert_eq!((session.id(), session.timeout(), session.password()), (None, None, None));

    let at = format!("{}/raw", site.namespace);
    let mut events = zk.client().watch_events();
    handle.exists(&at, true).await.unwrap();
    let acl = raw::Acl::open_unsafe().clone();
    let (_, stat) = handle.create2(&at, Vec::new(), acl, raw::CreateMode::Ephemeral).await.unwrap();
    assert_eq!(events.next().await.unwrap().unwrap().path, "/raw");
    zk.create("/ours").mode(CreateMode::Ephemeral).await.unwrap();
    assert_eq!(session.id(), Some(SessionId(stat.ephemeral_owner)));

    zk.close().await;
    assert!(driver.handle().is_none());
    assert_eq!(handle.exists(&at, false).await.unwrap_err(), raw::ZkError::ConnectionLoss);
}

#[tokio::test]
async fn a_reconnect_is_a_lost_session_whose_nodes_go_at_once() {
    let site = Site::on_zookeeper_async().await;
    let zk = site
        .connect(site.builder().session_timeout(2 * PATIENCE).auth(Auth::digest("a", "b")))
        .await;
    zk.create("/mine").acl(Acl::creator_only()).await.unwrap();
    zk.create("/a").mode(CreateMode::Ephemeral).await.unwrap();
    let (_, watch) = zk.exists("/b").watched().await.unwrap();
    site.proxy.cut();
    assert_eq!(watch.await.unwrap_err().kind(), ErrorKind::SessionLost);
    until_gone(&zk, "/a").await;
    assert_eq!(zk.connection_state(), Some(ConnectionState::Reconnected(Continuity::NewSession)));
    zk.get("/mine").await.unwrap();
}

#[tokio::test]
async fn a_silent_link_ends_the_session_and_a_closed_client_stops_dialling() {
    let site = Site::on_zookeeper_async().await;
    let zk = site.builder().session_timeout(Duration::from_secs(4)).connect().await.unwrap();
    let session = zk.session();
    // Bytes that never make up a reply keep the crate's own timer from firing.
    let _stuck = site.proxy.on(Match::reply(Frame::Exists)).replace_raw(&[0, 1, 0, 0][..]);
    assert_eq!(within("the session ends", session.ended()).await, SessionEnd::Abandoned);

    // Left alone, the crate would hold a connection that waits for its handshake, for ever.
    let dialled = site.proxy.on(Match::request(Frame::Connect)).always().discard();
    site.proxy.cut();
    dialled.fired().await;
    within("the client closes", zk.close()).await;
    eventually("no connection is left", async || site.proxy.open() == 0).await;
}

#[tokio::test]
async fn wrong_credentials_are_reported() {
    let site = Site::on_zookeeper_async().await;
    let builder = site.builder().auth(Auth::new("no-such-scheme", "secret"));
    assert_eq!(builder.connect().await.unwrap_err().kind(), ErrorKind::Authentication);
}

#[tokio::test]
async fn a_reply_that_makes_the_crate_panic_only_ends_the_session() {
    let site = Site::on_zookeeper_async().await;
    let zk = site.client().await;
    zk.create("/a").await.unwrap();
    let session = zk.session();
    let _garbled = site
        .proxy
        .on(Match::reply(Frame::GetChildren))
        .rewrite(|reply| *reply.last_mut().unwrap() = 0xff);
    assert_eq!(names(&zk, "/").await, ["a"]);
    assert_eq!(session.end_reason(), Some(SessionEnd::Abandoned));
}

#[tokio::test]
async fn watches_that_cannot_be_removed_are_bounded() {
    let site = Site::new().await;
    let zk =
        site.connect(site.builder().driver(ZooKeeperAsyncDriver::default().max_watches(2))).await;
    for _ in 0..2 {
        drop(zk.exists("/a").watched().await.unwrap());
    }
    not_sent(zk.exists("/a").watched().await, ErrorKind::Unsupported);
    zk.create("/a").await.unwrap();
    eventually("there is room again", async || zk.exists("/a").watched().await.is_ok()).await;
}

#[tokio::test]
async fn a_barrier_is_committed_and_changes_nothing() {
    let site = Site::on_zookeeper_async().await;
    let zk = site.client().await;
    let before = zk.set("/", "").await.unwrap().mzxid;
    let reply = site.proxy.on(Match::reply(Frame::Create)).observe();
    zk.session().barrier().await.unwrap();
    let reply = reply.fired().await;
    assert_eq!(reply.error, Some(-110));
    assert!(i64::from_be_bytes(reply.body[4..12].try_into().unwrap()) > before.0);
}
