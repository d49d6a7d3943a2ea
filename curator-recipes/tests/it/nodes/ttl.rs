use std::time::Duration;

use curator_recipes::nodes::TtlNode;
use curator_recipes::{CreateMode, Curator, ErrorKind, unless};
use curator_test::{Match, Op, eventually, eventually_some};

use super::children;
use crate::support::Site;

const TTL: Duration = Duration::from_secs(1);

async fn expires(zk: &Curator, path: &str) {
    eventually("the node expires", async || zk.exists(path).await.unwrap().is_none()).await;
}

#[tokio::test]
async fn it_outlives_its_ttl_and_its_session_and_expires_after_its_owner() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let node = TtlNode::builder(&zk, "/job", TTL).child_name("beat").touches_per_ttl(8);
    let node = node.data("1").await.unwrap();
    node.set_data("2").await.unwrap();

    proxy.sever();
    site.expire(&zk).await;
    proxy.accept();
    other.create("/clock").mode(CreateMode::PersistentWithTtl(TTL * 2)).await.unwrap();
    expires(&other, "/clock").await;
    // A stalled machine can let the node expire too, so only a child that was touched often counts.
    let job = eventually_some("the child is touched for longer than the TTL", async || {
        other.exists("/job/beat").await.unwrap().filter(|beat| beat.mtime - beat.ctime > 1000)?;
        unless(ErrorKind::NoNode, other.get("/job").await).unwrap()
    })
    .await;
    assert_eq!(job.data, "2");

    proxy.clear_frames();
    drop(node);
    expires(&other, "/job").await;
    assert_eq!(proxy.count(Match::request(Op::Delete)), 0);
}

/// GH-1260.
#[tokio::test]
async fn it_expires_if_its_owner_dies_before_the_first_touch() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let first_touch = proxy.on(Match::requests().path_contains("/job/touch")).hold();
    let _node = TtlNode::builder(&zk, "/job", TTL).await.unwrap();
    first_touch.fired().await;
    proxy.sever();
    assert_eq!(children(&other, "/job").await, [""; 0]);
    expires(&other, "/job").await;
}
