//! Servers that lack some of the protocol: older ones, and those with the optimized watch manager.

use curator_client::{
    CreateMode, Error, ErrorKind, EventKind, NewNode, Op, Outcome, ReadOp, Version, WatchMode,
    ZPath,
};
use curator_test::{Match, Op as Frame, ZooKeeper, within};
use futures::StreamExt;

use crate::support::{Rig, builder, ephemeral, failure, path, verdict};

#[track_caller]
fn assert_unsupported(error: &Error, outcome: Outcome, cause: &str) {
    assert_eq!(verdict(error), (ErrorKind::Unsupported, outcome), "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

/// All that a lock needs: containers, transactions, a lease, and watches across a reconnect.
async fn assert_the_rest_works(rig: &Rig<'_>) {
    let (session, node) = (&rig.session, path("/lock/a"));
    session.create(NewNode::new("/lock", CreateMode::Container).unwrap()).await.unwrap();
    session.multi(vec![Op::Create(ephemeral(&node))]).await.unwrap();
    let lease = session.lease().await.unwrap();
    let (_, gone) = session.get_watched(&node).await.unwrap();
    drop(session.children_watched(&ZPath::root()).await.unwrap());
    session.barrier().await.unwrap();
    let connections = rig.proxy.accepted();
    rig.during_outage(async {}).await;
    session.barrier().await.unwrap();
    rig.other.delete(&node, Version::Any).await.unwrap();
    assert_eq!(within("the watch fires", gone).await.unwrap().kind, EventKind::Deleted);
    assert!(lease.is_held());
    assert_eq!(rig.proxy.accepted(), connections + 1);
}

#[tokio::test]
async fn zookeeper_3_4_is_refused_by_name() {
    let zk = ZooKeeper::builder().version("3.4.14").start().await;
    let error = failure(builder(zk.connect_string()).connect()).await;
    assert_unsupported(&error, Outcome::NotSent, "ZooKeeper 3.4");
}

#[tokio::test]
async fn zookeeper_3_5_is_asked_for_a_newer_opcode_once_and_does_all_else() {
    let zk = ZooKeeper::builder().version("3.5.10").start().await;
    let rig @ Rig { session, proxy, .. } = &Rig::on(&zk, |builder| builder).await;
    let root = ZPath::root();
    // The refusal overtakes the replies to these.
    let earlier: Vec<_> = (0..100).map(|_| session.barrier()).collect();
    let first = failure(session.add_watch(&root, WatchMode::Node)).await;
    assert_unsupported(
        &first,
        Outcome::Refused,
        "`add_watch` needs ZooKeeper 3.6, and the server runs 3.5",
    );
    drop(earlier);
    for error in [
        failure(session.add_watch(&root, WatchMode::Recursive)).await,
        failure(session.multi_read(&[ReadOp::Get(root.clone())])).await,
        failure(session.ephemerals(&root)).await,
        failure(session.count_descendants(&root)).await,
    ] {
        assert_unsupported(&error, Outcome::NotSent, "runs 3.5");
    }
    assert_unsupported(&failure(session.who_am_i()).await, Outcome::NotSent, "3.7");
    assert_eq!(proxy.accepted(), 2);
    assert_the_rest_works(rig).await;
}

#[tokio::test]
async fn the_optimized_watch_manager_refuses_persistent_watches_and_does_all_else() {
    let optimized =
        "-Dzookeeper.watchManagerName=org.apache.zookeeper.server.watch.WatchManagerOptimized";
    let zk = ZooKeeper::builder().jvm_flag(optimized).start().await;
    let rig @ Rig { session, proxy, other, .. } = &Rig::on(&zk, |builder| builder).await;
    let root = ZPath::root();
    for outcome in [Outcome::Refused, Outcome::NotSent] {
        let error = failure(session.add_watch(&root, WatchMode::Recursive)).await;
        assert_unsupported(&error, outcome, "WatchManagerOptimized");
    }
    assert_eq!((proxy.accepted(), proxy.count(Match::request(Frame::AddWatch))), (1, 1));
    assert_the_rest_works(rig).await;

    // This read leaves without its watch, as the persistent one is expected to cover it.
    let (refused, read) = (other.add_watch(&root, WatchMode::Node), other.get_watched(&root));
    assert_eq!(failure(refused).await.kind(), ErrorKind::Unsupported);
    assert_eq!(failure(read).await.kind(), ErrorKind::ConnectionLoss);
}

/// As after a rolling restart that changes the watch manager. The proxy plays the new server.
#[tokio::test]
async fn persistent_watches_that_cannot_be_restored_end_and_the_others_go_on() {
    let rig @ Rig { session, proxy, other, .. } = &Rig::new().await;
    let root = ZPath::root();
    let persistent = session.add_watch(&root, WatchMode::Node).await.unwrap();
    let (_, one_shot) = session.get_watched(&root).await.unwrap();
    let with_persistent = Match::replies().when(|frame| frame.opcode == Some(105));
    let refuse = |body: &mut Vec<u8>| body[12..16].copy_from_slice(&(-5i32).to_be_bytes());
    let _optimized = proxy.on(with_persistent).always().rewrite(refuse);
    rig.during_outage(async {}).await;
    within("the persistent watch ends", persistent.count()).await;
    let error = failure(session.add_watch(&root, WatchMode::Node)).await;
    assert_unsupported(&error, Outcome::NotSent, "WatchManagerOptimized");
    other.set(&root, "", Version::Any).await.unwrap();
    within("the other watch fires", one_shot).await.unwrap();
    assert_eq!(proxy.accepted(), 3);
}
