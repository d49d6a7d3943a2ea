//! One pass through the main operations.

use curator_framework::*;
use curator_test::{Match, Op as Frame, ZooKeeper, eventually};
use futures::StreamExt;

async fn connect(address: String, server: &ZooKeeper) -> Curator {
    Curator::builder(address).namespace(server.unique_path()).connect().await.unwrap()
}

#[tokio::test]
async fn operations_work_in_a_namespace() {
    let server = ZooKeeper::shared().await;
    let zk = connect(server.connect_string(), server).await;
    let mut watcher = zk.watcher("/a").recursive().await.unwrap();
    assert_eq!(zk.create("/a/b").data("1").with_parents().await.unwrap().path, "/a/b");
    let (node, watch) = zk.get("/a/b").watched().await.unwrap();
    zk.set("/a/b", "2").version(node.stat.version).await.unwrap();
    assert_eq!(watch.await.unwrap().kind, EventKind::DataChanged);
    let Some(Notice::Event(event)) = watcher.next().await else { panic!("no event") };
    assert_eq!((event.kind, event.path.as_str()), (EventKind::Created, "/a"));

    let error = zk.transaction().create("/c", "").check("/a/b", 0).commit().await.unwrap_err();
    assert_eq!((error.kind(), error.operation()), (ErrorKind::BadVersion, Some(1)));
    let nodes = zk.get_many(["/a/b", "/c"]).await.unwrap();
    assert_eq!(nodes[0].as_ref().unwrap().data, "2");
    assert_eq!(nodes[1].as_ref().unwrap_err().kind(), ErrorKind::NoNode);

    let lease = zk.session().lease().await.unwrap();
    zk.delete("/a").recursive().guaranteed().await.unwrap();
    assert_eq!(zk.exists("/a").await.unwrap(), None);
    zk.close().await;
    assert_eq!(lease.lost().await, LeaseLoss::SessionEnded(SessionEnd::Closed));
}

#[tokio::test]
async fn lost_replies_are_settled() {
    let server = ZooKeeper::shared().await;
    let proxy = server.proxy();
    let zk = connect(proxy.connect_string(), server).await;
    zk.ensure_path("/q").await.unwrap();
    zk.ensure_path("/_receipts").await.unwrap();

    let lost = proxy.on(Match::request(Frame::Create)).lose_reply();
    let node = zk.create("/q/n-").mode(CreateMode::EphemeralSequential).protected().await.unwrap();
    assert!(lost.has_fired());
    assert_eq!(zk.children("/q").await.unwrap().names, [node.path.name()]);

    let lost = proxy.on(Match::request(Frame::Multi)).lose_reply();
    let put = zk.transaction().create_as("/q/i-", "x", CreateMode::PersistentSequential);
    let made = OpResult::Created("/q/i-0000000001".parse().unwrap());
    assert_eq!(put.commit_once().await.unwrap(), [Some(made)]);
    assert!(lost.has_fired());
    eventually("the receipt is gone", async || {
        zk.children("/_receipts").await.unwrap().names.is_empty()
    })
    .await;

    let session = zk.session();
    let mut states = zk.connection_states();
    states.next().await;
    server.expire_session(session.id().unwrap().0, &session.password().unwrap()).await;
    assert_eq!(session.ended().await, SessionEnd::Expired);
    assert_eq!(zk.children("/q").await.unwrap().names, ["i-0000000001"]);
    assert_eq!(zk.connection_state(), Some(ConnectionState::Reconnected(Continuity::NewSession)));
}
