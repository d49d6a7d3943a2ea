use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use curator_test::{
    Error, Match, Op, Port, Probe, Role, ZooKeeper, eventually, pending_until, within,
};
use tokio::time::timeout;

use crate::embedded::on_both;
use crate::wait::work_on_another_server;

/// After this, a real client would try another connection too.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::test]
async fn a_server_keeps_its_data_until_it_is_wiped() {
    let zk = ZooKeeper::builder().netty().start().await;
    assert!(zk.server(0).log().contains("NettyServerCnxnFactory"));
    let dir = zk.server(0).dir().to_owned();
    keep_data_until_wiped(zk).await;
    assert!(!dir.exists());
}

#[tokio::test]
async fn an_embedded_server_keeps_its_data_until_it_is_wiped() {
    keep_data_until_wiped(ZooKeeper::embedded()).await;
}

async fn keep_data_until_wiped(zk: ZooKeeper) {
    let server = zk.server(0);
    assert_eq!(server.role().await, Some(Role::Standalone));
    let mut probe = zk.probe().await;
    probe.create("/kept", b"1").await.unwrap();

    server.pause();
    pending_until("another server has answered", probe.data("/kept"), work_on_another_server())
        .await;
    server.resume();
    assert_eq!(probe.data("/kept").await.unwrap().unwrap(), b"1");

    server.pause();
    server.stop().await;
    assert!(!server.is_running() && Probe::connect(server.address()).await.is_err());
    server.start().await;
    assert_eq!(zk.probe().await.data("/kept").await.unwrap().unwrap(), b"1");

    server.wipe();
    assert_eq!(server.pid(), None);
    server.restart().await;
    assert_eq!(zk.probe().await.data("/kept").await.unwrap(), None);

    let address = server.address();
    drop(zk);
    assert!(Probe::connect(address).await.is_err());
}

#[tokio::test]
async fn a_failed_start_shows_the_log() {
    let error = ZooKeeper::builder().property("tickTime", "soon").try_start().await.unwrap_err();
    assert!(error.to_string().contains(r#"For input string: "soon""#), "{error}");
}

#[tokio::test]
async fn impossible_settings_are_refused() {
    let builder = ZooKeeper::builder;
    for builder in [builder().servers(0), builder().servers(10), builder().tick(Duration::ZERO)] {
        assert!(matches!(builder.try_start().await, Err(Error::Settings(_))));
    }
}

#[tokio::test]
async fn a_session_expires_although_its_client_keeps_reconnecting() {
    // It is a race whether the client or `expire_session` has the session when it ends. Many rounds
    // cover both cases.
    static EMBEDDED: LazyLock<ZooKeeper> = LazyLock::new(ZooKeeper::embedded);
    for _ in 0..30 {
        expire_under_a_stubborn_client(&EMBEDDED).await;
        expire_under_a_stubborn_client(ZooKeeper::shared().await).await;
    }
}

#[tokio::test]
async fn a_wrong_password_does_not_pass_for_an_expiry() {
    on_both(survive_a_wrong_password).await;
}

async fn survive_a_wrong_password(zk: &ZooKeeper) {
    let mut client = zk.probe().await;
    let id = client.credentials().id;
    let has_failed = async {
        // The server closes the session's connection before it checks the password.
        eventually("the attempt arrives", async || client.sync().await.is_err()).await;
        work_on_another_server().await;
        assert_eq!(zk.server(0).knows(id).await, Some(true));
    };
    pending_until("the first attempt has failed", zk.expire_session(id, &[7; 16]), has_failed)
        .await;
}

async fn expire_under_a_stubborn_client(zk: &'static ZooKeeper) {
    let path = zk.unique_path();
    let mut client = zk.probe().await;
    client.create_ephemeral(&path, b"").await.unwrap();
    let session = client.credentials().clone();
    assert_eq!(zk.server(0).knows(session.id).await, Some(true));
    assert!(zk.server(0).ephemerals().await.contains(&(session.id, path.clone())));

    let address = zk.server(0).address();
    let credentials = session.clone();
    let stubborn = tokio::spawn(async move {
        loop {
            while let Ok(Ok(())) = timeout(READ_TIMEOUT, client.sync()).await {}
            match Probe::attach(address, &credentials).await {
                Ok(again) => client = again,
                Err(Error::SessionExpired) => return,
                Err(_) => {}
            }
        }
    });
    tokio::spawn(async move { zk.expire_session(session.id, &session.password).await })
        .await
        .unwrap();
    assert_eq!(zk.probe().await.data(&path).await.unwrap(), None);
    within("the client hears of it", stubborn).await.unwrap();
}

#[tokio::test]
async fn watches_are_listed_by_path_and_by_session() {
    on_both(list_watches).await;
}

async fn list_watches(zk: &ZooKeeper) {
    let (root, proxy) = (zk.unique_path(), zk.proxy());
    let mut client = Probe::connect(proxy.address()).await.unwrap();
    let id = client.credentials().id;
    let (child, sibling) = (format!("{root}/a"), format!("{root}-b"));
    client.watch(&child).await.unwrap();
    client.watch(&sibling).await.unwrap();
    assert_eq!(zk.watches_under(&root).await, [(id, child.clone())]);
    assert_eq!(zk.watches_of(id).await.len(), 2);
    assert!(zk.server(0).metric("zk_watch_count").await >= 2);

    client.create_parents(&child).await.unwrap();
    client.create(&child, b"").await.unwrap();
    assert_eq!(proxy.count(Match::reply(Op::WatchEvent).path_contains(&child)), 1);
    client.close().await.unwrap();
    eventually("the watches go", async || zk.watches_of(id).await.is_empty()).await;
}

#[test]
fn reserved_ports_are_distinct() {
    // Without the reservation, 400 random ports would include a duplicate 99 times in 100.
    let ports: Vec<_> = (0..400).map(|_| Port::reserve().unwrap()).collect();
    assert_eq!(ports.iter().map(Port::number).collect::<HashSet<_>>().len(), ports.len());
}
