use curator_test::{
    BookKeeper, BookKeeperBuilder, BookieSettings, Error, Layout, Match, Probe, ZooKeeper,
    eventually, pending_until,
};
use tokio::net::TcpStream;

use crate::wait::work_on_another_server;

async fn registered(probe: &mut Probe, cluster: &BookKeeper, parent: &str) -> Vec<String> {
    let mut ids = probe.children(&format!("{}/{parent}", cluster.root())).await.unwrap();
    ids.retain(|id| id != "readonly");
    ids
}

#[tokio::test]
async fn a_real_bookie_behind_a_proxy_serves_stops_and_restarts() {
    check_controls(BookKeeper::builder(), ZooKeeper::shared().await, "InvalidCookieException")
        .await;
}

#[tokio::test]
async fn an_embedded_bookie_has_the_same_controls() {
    check_controls(BookKeeper::builder().embedded(), &ZooKeeper::embedded(), "invalid cookie")
        .await;
}

async fn check_controls(builder: BookKeeperBuilder, zk: &ZooKeeper, bad_cookie: &str) {
    let root = format!("{}/deep/ledgers", zk.unique_path());
    let cluster = builder.bookies(1).root(root).proxied().start(zk).await;
    let (bookie, mut probe) = (cluster.bookie(0), zk.probe().await);
    assert_eq!(bookie.id(), bookie.proxy().connect_string());

    let output = cluster.shell(&["simpletest", "-e", "1", "-w", "1", "-a", "1", "-n", "10"]).await;
    assert!(output.status.success(), "{}", output.text);
    assert!(bookie.proxy().count(Match::requests()) >= 10, "the client went past the proxy");
    assert!(bookie.pid().is_none() || bookie.ledger_dir().join("current/VERSION").is_file());

    bookie.pause();
    pending_until("another server has answered", bookie.entries(0), work_on_another_server()).await;
    bookie.kill();
    assert_eq!(registered(&mut probe, &cluster, "available").await, [bookie.id()]);
    bookie.set_property("forceReadOnlyBookie", true);
    bookie.start().await;
    assert!(registered(&mut probe, &cluster, "available").await.is_empty());
    assert_eq!(registered(&mut probe, &cluster, "available/readonly").await, [bookie.id()]);

    bookie.stop().await;
    assert!(registered(&mut probe, &cluster, "available/readonly").await.is_empty());
    bookie.wipe();
    let error = bookie.try_start().await.unwrap_err().to_string();
    assert!(error.contains(bad_cookie) && !bookie.is_running(), "{error}");
}

#[tokio::test]
async fn added_bookies_have_their_own_settings_and_autorecovery_runs() {
    let zk = ZooKeeper::shared().await;
    let cluster = BookKeeper::builder().bookies(0).layout(Layout::Flat).start(zk).await;
    let mut probe = zk.probe().await;
    cluster.add_bookie(BookieSettings::default().id("archive").read_only()).await;
    assert_eq!(registered(&mut probe, &cluster, "available/readonly").await, ["archive"]);
    let archive = cluster.bookie_with_id("archive");
    TcpStream::connect(archive.address()).await.unwrap();
    archive.pause();
    archive.unregister().await;
    assert!(registered(&mut probe, &cluster, "available/readonly").await.is_empty());

    let inside = BookieSettings::default().auto_recovery();
    let _running = tokio::join!(cluster.add_bookie(inside), cluster.auto_recovery());
    eventually("both stand for auditor", async || {
        registered(&mut probe, &cluster, "underreplication/auditorelection").await.len() == 2
    })
    .await;
}

#[tokio::test]
async fn formatting_writes_what_the_java_shell_writes() {
    async fn contents(probe: &mut Probe, root: &str) -> impl PartialEq + std::fmt::Debug + use<> {
        (
            probe.children(root).await.unwrap(),
            probe.children(&format!("{root}/available")).await.unwrap(),
            probe.data(&format!("{root}/LAYOUT")).await.unwrap().map(String::from_utf8),
            probe.data(&format!("{root}/INSTANCEID")).await.unwrap().map(|id| id.len()),
        )
    }

    let zk = ZooKeeper::shared().await;
    let mut probe = zk.probe().await;
    for layout in Layout::ALL {
        let cluster = BookKeeper::builder().bookies(0).layout(layout).start(zk).await;
        let root = cluster.root();
        let ours = contents(&mut probe, root).await;
        for path in ["/LAYOUT", "/INSTANCEID", "/available/readonly", "/available", ""] {
            assert!(probe.delete(&format!("{root}{path}")).await.unwrap());
        }
        let output = cluster.shell(&["initnewcluster"]).await;
        assert!(output.status.success(), "{}", output.text);
        assert_eq!(contents(&mut probe, root).await, ours);

        let again = BookKeeper::builder().bookies(0).root(root).try_start(zk).await;
        assert!(matches!(again, Err(Error::Refused { .. })));
    }
    let too_many = BookKeeper::builder().bookies(17).try_start(zk).await;
    assert!(matches!(too_many, Err(Error::Settings(_))));
}

#[tokio::test]
async fn an_embedded_bookie_registers_again_when_its_session_has_expired() {
    let zk = ZooKeeper::embedded();
    let builder = BookKeeper::builder().embedded().bookies(1).property("zkTimeout", 1000);
    let cluster = builder.start(&zk).await;
    let mut probe = zk.probe().await;
    let mut count = async || registered(&mut probe, &cluster, "available").await.len();
    cluster.bookie(0).pause();
    eventually("its session expires", async || count().await == 0).await;
    cluster.bookie(0).resume();
    eventually("it is back", async || count().await == 1).await;
}

#[tokio::test]
async fn an_embedded_bookie_refuses_settings_that_it_would_ignore() {
    let zk = ZooKeeper::embedded();
    for (key, value, reason) in [
        ("tlsProvider", "JDK", "only a real bookie has the setting tlsProvider"),
        ("gcWaitTime", "1s", "must be a number"),
        ("bookieId", "a/b", "must be a name"),
    ] {
        let started = BookKeeper::builder().embedded().property(key, value).try_start(&zk).await;
        let error = started.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
