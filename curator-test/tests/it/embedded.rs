//! Timing, fault controls and size limits on both kinds of server. The scripts in `fidelity` do not
//! cover these.

use std::time::{Duration, Instant};

use curator_client::{Client, CreateMode, NewNode, WatchMode, ZPath};
use curator_test::{Error, Probe, Role, ZooKeeper, eventually};

pub(crate) async fn on_both(test: impl AsyncFn(&ZooKeeper)) {
    test(&ZooKeeper::embedded()).await;
    test(ZooKeeper::shared().await).await;
}

#[test]
fn it_needs_no_runtime_and_frees_its_port() {
    let zk = ZooKeeper::embedded();
    let address = zk.server(0).address();
    assert!(address.ip().is_loopback());
    let error = ZooKeeper::embedded_on(address.port()).unwrap_err();
    assert!(error.to_string().starts_with(&format!("cannot listen on {address}")), "{error}");
    for _ in 0..2 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        assert_eq!(runtime.block_on(zk.server(0).role()), Some(Role::Standalone));
    }
    zk.server(0).pause();
    drop(zk);
    // A process that another test is spawning holds the listener until it execs.
    let start = Instant::now();
    while std::net::TcpStream::connect(address).is_ok() {
        assert!(start.elapsed() < curator_test::PATIENCE, "the port stays open");
    }
}

#[tokio::test]
async fn a_silent_session_expires_with_its_nodes() {
    on_both(async |zk| {
        let (proxy, path) = (zk.proxy(), zk.unique_path());
        let builder = Client::builder(proxy.connect_string());
        let client = builder.session_timeout(Duration::from_secs(2)).start().unwrap();
        let node = NewNode::new(&path, CreateMode::Ephemeral).unwrap();
        // With so short a session, the client may give up on a reply and repeat the create, which
        // then fails. So we check who owns the node instead of what the create returned.
        let owns_it = async || {
            let session = client.session();
            _ = session.create(node.clone()).await;
            let found = session.exists(node.path()).await;
            matches!(found, Ok(Some(stat)) if stat.ephemeral_owner == session.id())
        };
        eventually("the node is made", owns_it).await;
        proxy.silence();
        let (session, mut probe) = (proxy.session().unwrap(), zk.probe().await);
        eventually("it goes", async || probe.data(&path).await.unwrap().is_none()).await;
        let again = Probe::attach(zk.server(0).address(), &session).await;
        assert!(matches!(again, Err(Error::SessionExpired)), "{again:?}");
    })
    .await;
}

#[tokio::test]
async fn a_ttl_node_goes_once_it_is_old_and_childless() {
    const TTL: Duration = Duration::from_millis(400);
    on_both(async |zk| {
        let client = Client::builder(zk.connect_string()).connect().await.unwrap();
        let (parent, alone, mut probe) = (zk.unique_path(), zk.unique_path(), zk.probe().await);
        let child = format!("{parent}/child");
        let mortal = CreateMode::PersistentWithTtl(TTL);
        let nodes = [(&parent, mortal), (&child, CreateMode::Persistent), (&alone, mortal)];
        let ops =
            nodes.map(|(at, mode)| curator_client::Op::Create(NewNode::new(at, mode).unwrap()));
        let start = Instant::now();
        client.session().multi(ops.into()).await.unwrap();
        eventually("one goes", async || probe.data(&alone).await.unwrap().is_none()).await;
        assert!(start.elapsed() >= TTL);
        assert!(probe.delete(&child).await.unwrap());
        eventually("both go", async || probe.data(&parent).await.unwrap().is_none()).await;
    })
    .await;
}

#[tokio::test]
async fn an_oversized_request_costs_the_connection_but_not_the_session() {
    on_both(async |zk| {
        let (path, mut probe) = (zk.unique_path(), zk.probe().await);
        probe.create_ephemeral(&path, &vec![7; 1_000_000]).await.unwrap();
        let lost = probe.create(&zk.unique_path(), &vec![7; 1 << 20]).await;
        assert!(matches!(lost, Err(Error::Io { .. })), "{lost:?}");
        let mut again = Probe::attach(zk.server(0).address(), probe.credentials()).await.unwrap();
        assert_eq!(again.data(&path).await.unwrap().unwrap().len(), 1_000_000);
        again.close().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_client_keeps_its_session_and_watches_across_a_restart() {
    let (zk, path) = (ZooKeeper::embedded(), ZPath::new("/kept").unwrap());
    let client = Client::builder(zk.connect_string()).connect().await.unwrap();
    let session = client.session();
    session.create(NewNode::new(&path, CreateMode::Ephemeral).unwrap()).await.unwrap();
    let _watch = session.add_watch(&path, WatchMode::Node).await.unwrap();
    let server = zk.server(0);
    assert_eq!(server.metric("zk_watch_count").await, 2);

    server.restart().await;
    let expected = [(session.id().unwrap().0, path.to_string())];
    eventually("the watch is back", async || server.watches().await == expected).await;
    assert_eq!(server.ephemerals().await, expected);

    server.wipe();
    server.start().await;
    assert_eq!(zk.probe().await.data(&path).await.unwrap(), None);
    let password = session.password().unwrap().into();
    let old = curator_test::Credentials { id: expected[0].0, password };
    assert!(matches!(Probe::attach(server.address(), &old).await, Err(Error::SessionExpired)));
}
