use std::time::Duration;

use curator_recipes::nodes::{NodeState, PersistentNode, PersistentNodeBuilder};
use curator_recipes::ops::unprotected_name;
use curator_recipes::{Acl, CreateMode, Curator, ErrorKind, Identity, Node, Permissions, ZPath};
use curator_test::{Direction, Match, Op, PATIENCE, eventually, eventually_some, within};
use futures::StreamExt;

use super::children;
use crate::support::Site;

/// A builder for `/p/n` in each mode and form of name, and whether it keeps its name.
fn every_kind(zk: &Curator) -> Vec<(PersistentNodeBuilder, bool)> {
    let node = |mode| PersistentNode::builder(zk, "/p/n").data("first").mode(mode);
    vec![
        (node(CreateMode::Ephemeral), true),
        (node(CreateMode::Ephemeral).protected(), true),
        (node(CreateMode::EphemeralSequential), true),
        (node(CreateMode::EphemeralSequential).unprotected(), false),
        (node(CreateMode::Persistent), true),
        (node(CreateMode::PersistentSequential), true),
        (node(CreateMode::PersistentSequential).unprotected(), false),
    ]
}

/// Waits until the node is present and meets `condition`, and checks that it is the only one.
async fn only_node(
    zk: &Curator,
    node: &PersistentNode,
    condition: impl Fn(&Node) -> bool,
) -> (ZPath, Node) {
    let (path, found) = eventually_some("the node is there", async || {
        let path = node.path()?;
        Some((path.clone(), zk.get(path).await.ok().filter(&condition)?))
    })
    .await;
    assert_eq!(children(zk, "/p").await, [path.name()]);
    assert!(unprotected_name(path.name()).starts_with('n'));
    (path, found)
}

/// The requests that carry the first data of the nodes of `every_kind`.
fn creates() -> Match {
    Match::requests().when(|frame| frame.body.windows(5).any(|part| part == b"first"))
}

async fn is_blocked(node: &PersistentNode) {
    let blocked = node.states().any(async |state| matches!(state, NodeState::Blocked(_)));
    assert!(within("the node waits", blocked).await);
}

/// CURATOR-190 and CURATOR-258.
#[tokio::test]
async fn it_comes_back_once_after_each_deletion_and_expiry() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.create("/p").await.unwrap();
    for (builder, keeps_name) in every_kind(&zk) {
        let node = builder.await.unwrap();
        let (first_path, mut last) = only_node(&other, &node, |_| true).await;
        assert_eq!(last.data, "first");
        node.set_data("second").await.unwrap();
        for _ in 0..2 {
            let path = node.wait_until_present(PATIENCE).await.unwrap();
            other.set(&path, "meddled").await.unwrap();
            other.delete(&path).await.unwrap();
            let path;
            (path, last) = only_node(&other, &node, |now| now.stat.czxid > last.stat.czxid).await;
            assert_eq!((&last.data[..], path == first_path), (&b"second"[..], keeps_name));
        }

        proxy.sever();
        site.expire(&zk).await;
        proxy.accept();
        let owner = last.stat.ephemeral_owner;
        only_node(&other, &node, |now| owner.is_none() || now.stat.ephemeral_owner != owner).await;
        node.close().await.unwrap();
        assert_eq!(children(&other, "/p").await, [""; 0]);
    }
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_lost_reply_to_the_create_makes_no_second_node() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    zk.create("/p").await.unwrap();
    for (builder, _) in every_kind(&zk) {
        let lost = proxy.on(creates()).lose_reply();
        let node = builder.await.unwrap();
        assert!(lost.has_fired());
        only_node(&zk, &node, |_| true).await;
        node.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_node_that_looks_the_same_is_not_adopted_after_a_lost_create() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.create("/p").await.unwrap();
    let builder = |zk| {
        let node = PersistentNode::builder(zk, "/p/n").data("first");
        node.mode(CreateMode::PersistentSequential).unprotected()
    };
    let lost = proxy.on(creates()).hold();
    let ours = builder(&zk).start().unwrap();
    lost.fired().await;
    let theirs = builder(&other).await.unwrap();
    proxy.cut();
    assert_ne!(ours.wait_until_present(PATIENCE).await.ok(), theirs.path());
    assert_eq!(children(&other, "/p").await.len(), 2);
}

#[tokio::test]
async fn dropping_it_while_the_create_is_unanswered_leaves_nothing() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.create("/p").await.unwrap();
    for cuts in [false, true] {
        for (builder, _) in every_kind(&zk) {
            let request = proxy.on(creates()).hold();
            let applied = async {
                request.fired().await;
                proxy.silence_only(Direction::ToClient);
                request.release();
                eventually("the node is made", async || children(&other, "/p").await.len() == 1)
                    .await;
            };
            tokio::select! {
                _ = builder.into_future() => panic!("the reply is held"),
                () = applied => {}
            }
            if cuts {
                proxy.cut();
            }
            proxy.heal();
            eventually("the node goes", async || children(&other, "/p").await.is_empty()).await;
        }
    }
    site.assert_no_watches().await;
}

/// CURATOR-258, and apache/kafka#5575.
#[tokio::test]
async fn the_node_of_an_earlier_session_is_waited_for_and_never_touched() {
    let site = Site::new().await;
    let (before, zk) = (site.client().await, site.client().await);
    let create = before.create("/p/n").data("old").mode(CreateMode::Ephemeral);
    let old = create.with_parents().await.unwrap().stat;

    let start = || PersistentNode::builder(&zk, "/p/n").data("new").start().unwrap();
    let (node, quitter) = (start(), start());
    is_blocked(&node).await;
    is_blocked(&quitter).await;
    let error = node.wait_until_present(Duration::ZERO).await.unwrap_err();
    assert!(error.to_string().contains(&old.ephemeral_owner.unwrap().to_string()), "{error}");
    quitter.close().await.unwrap();
    assert_eq!(zk.get("/p/n").await.unwrap().stat, old);

    before.close().await;
    let (_, found) = only_node(&zk, &node, |_| true).await;
    assert_eq!((&found.data[..], found.stat.ephemeral_owner), (&b"new"[..], zk.session().id()));
}

#[tokio::test]
async fn a_persistent_one_takes_over_and_goes_with_its_client_unless_detached() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    other.create("/p/kept").data("old").with_parents().await.unwrap();
    let start = |path| PersistentNode::builder(&zk, path).data("new").mode(CreateMode::Persistent);
    start("/p/kept").await.unwrap().detach();
    drop(start("/p/dropped").await.unwrap());
    let held = start("/p/held").await.unwrap();
    zk.close().await;
    assert_eq!(children(&other, "/p").await, ["kept"]);
    assert_eq!(other.get("/p/kept").await.unwrap().data, "new");
    assert_eq!(held.set_data("late").await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn refused_data_is_not_what_it_comes_back_with() {
    let zk = Site::new().await.client().await;
    let node = PersistentNode::builder(&zk, "/p/n").data("small").await.unwrap();
    let error = node.set_data(vec![0; 2 << 20]).await.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::TooLarge { .. }) && !error.may_have_written());
    zk.delete("/p/n").await.unwrap();
    assert_eq!(only_node(&zk, &node, |_| true).await.1.data, "small");
}

#[tokio::test]
async fn a_failure_is_told_and_tried_again() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut errors = zk.background_errors();
    let node = PersistentNode::builder(&zk, "/p/n").without_parents().start().unwrap();
    assert_eq!(node.wait_until_present(PATIENCE).await.unwrap_err().kind(), ErrorKind::NoNode);
    assert_eq!(within("a report", errors.next()).await.unwrap().unwrap().kind(), ErrorKind::NoNode);
    zk.create("/p").await.unwrap();
    only_node(&zk, &node, |_| true).await;

    let unreadable = vec![Acl::new(Permissions::WRITE, Identity::ANYONE)];
    // An older server lets the keeper watch a node that it may not read.
    let blind = PersistentNode::builder(&zk, "/p/blind").acl(unreadable).await;
    let refusal = site.server.hides_unreadable_nodes().await.then_some(ErrorKind::NoAuth);
    assert_eq!(blind.err().map(|error| error.kind()), refusal);
    eventually("it leaves nothing", async || children(&zk, "/p").await == ["n"]).await;
}

#[tokio::test]
async fn the_create_and_each_update_cost_one_read() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let reads = || proxy.count(Match::request(Op::Exists).path_contains("/p/n"));
    let node = PersistentNode::builder(&zk, "/p/n").await.unwrap();
    assert_eq!(reads(), 1);
    for round in 0..10 {
        node.set_data(round.to_string()).await.unwrap();
    }
    // The read after the last write may have been sent too.
    assert!(reads() <= 12, "{} reads", reads());
    assert_eq!(zk.get("/p/n").await.unwrap().data, "9");
}
