//! A leader that changes its id within its term.

use curator_recipes::leader::{LeaderObserver, LeaderSelector};
use curator_recipes::locks::revoke;
use curator_recipes::{Acl, ErrorKind, Permissions};
use curator_test::{Match, Op, within};
use futures::StreamExt;

use super::*;
use crate::locks::{enqueue, granted, line_up, node_of, until_watches};
use crate::support::Site;

#[tokio::test]
async fn observers_see_each_value_of_one_term_and_the_next_candidate_still_follows() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let term = latch(&zk, "starting").publishing().lead().await.unwrap();
    let next = latch(&other, "next");
    let next = enqueue(&other, async move { next.lead().await }).await;
    let mut leaders = LeaderObserver::new(&other, PATH).unwrap().changes();
    let mut seen = async || within("a change", leaders.next()).await.unwrap().unwrap().unwrap();
    assert_eq!(seen().await.id(), "starting");
    for value in ["ready", "draining"] {
        term.publish(value).await.unwrap();
        let leader = seen().await;
        assert_eq!((&*leader.id(), leader.stat.czxid.0), (value, term.fencing_token().get()));
    }
    assert!(term.is_held() && !next.is_finished());
    term.release().await.unwrap();
    let late = term.publish("late").await.unwrap_err();
    assert!(late.kind() == ErrorKind::GuardLost && !late.may_have_written(), "{late}");
    let next = granted(next).await;
    assert_eq!(next.publish("unasked").await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(line_up(&zk).await, ["*next"]);
}

#[tokio::test]
async fn a_value_is_set_once_though_its_request_or_its_reply_is_lost() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let term = latch(&zk, "id").publishing().lead().await.unwrap();
    for (version, frame) in (1..).zip([Match::request(Op::SetData), Match::reply(Op::SetData)]) {
        let lost = proxy.on(frame).cut();
        term.publish(version.to_string()).await.unwrap();
        let node = zk.get(node_of(&term)).await.unwrap();
        assert!(lost.has_fired() && node.data == version.to_string());
        assert_eq!(node.stat.version, version);
    }
}

#[tokio::test]
async fn a_value_does_not_hide_a_request_to_resign_or_a_deletion() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let term = latch(&zk, "id").publishing().lead().await.unwrap();
    until_watches(&site, 1).await;
    // The guard's own read of the request comes after the value has replaced it.
    let read = proxy.on(Match::request(Op::GetData)).hold();
    let ask = async {
        read.fired().await;
        revoke(&other, node_of(&term)).await.unwrap();
        read.release();
    };
    tokio::join!(term.publish("ready"), ask).0.unwrap();
    within("the leader hears", term.revocation_requested()).await.unwrap();
    other.delete(node_of(&term)).await.unwrap();
    assert_eq!(term.publish("late").await.unwrap_err().kind(), ErrorKind::GuardLost);
}

/// A client that can make no slot would use the leader's node as one, and write the id back.
#[tokio::test]
async fn a_guarded_transaction_leaves_the_published_value_alone() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.ensure_path(PATH).await.unwrap();
    zk.create("/data").await.unwrap();
    let mut read_only = Acl::open();
    read_only[0].permissions = Permissions::READ;
    zk.set_acl("/", read_only).await.unwrap();
    let selector = LeaderSelector::new(&zk, PATH).unwrap().id("id").publishing();
    let seen = selector.run_once(async |term| {
        let write = term.transaction().set("/data", "written");
        term.publish("ready").await.unwrap();
        write.commit().await.unwrap();
        line_up(&zk).await
    });
    assert_eq!(seen.await.unwrap(), ["*ready"]);
}
