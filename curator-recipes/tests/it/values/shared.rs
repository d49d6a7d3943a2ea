use std::time::Duration;

use curator_recipes::values::{SharedCount, SharedValue};
use curator_recipes::{Acl, Auth, Bytes, Curator, ErrorKind};
use curator_test::{eventually, within};
use futures::StreamExt;

use crate::support::{Site, commit_to};

async fn shows(count: &SharedCount, expected: Result<i32, ErrorKind>) {
    let now = || count.get().map(|seen| seen.value).map_err(|error| error.kind());
    eventually("the copy catches up", async || now() == expected).await;
}

#[tokio::test]
async fn copies_follow_each_other_and_leave_no_watch() {
    let site = Site::new().await;
    let (a, b) = (site.client().await, site.client().await);
    let first = SharedCount::start(&a, "/a/count", 7).await.unwrap();
    // CURATOR-329: the node exists at version 0, so the seed must not show.
    let second = SharedCount::start(&b, "/a/count", 99).await.unwrap();
    assert_eq!(a.get("/a/count").await.unwrap().data, [0, 0, 0, 7][..]);
    let mut changes = second.changes();
    assert_eq!(changes.next().await.unwrap().unwrap().value, 7);

    let stale = second.get().unwrap();
    first.set(-2).await.unwrap();
    assert_eq!(first.get().unwrap().value, -2);
    assert_eq!(within("a change", changes.next()).await.unwrap().unwrap().value, -2);
    assert!(!second.try_set(&stale, 0).await.unwrap());
    assert!(second.try_set(&second.get().unwrap(), 3).await.unwrap());
    assert_eq!(second.get().unwrap().value, 3);
    shows(&first, Ok(3)).await;

    drop((first, second, changes));
    site.assert_no_watches().await;
}

/// CURATOR-311.
#[tokio::test]
async fn a_change_during_an_expiry_is_seen_and_so_are_later_ones() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let count = SharedCount::start(&zk, "/count", 1).await.unwrap();
    proxy.sever();
    site.expire(&zk).await;
    other.set("/count", 2_i32.to_be_bytes()).await.unwrap();
    assert_eq!(count.get().unwrap().value, 1);
    proxy.accept();
    shows(&count, Ok(2)).await;
    other.set("/count", 3_i32.to_be_bytes()).await.unwrap();
    shows(&count, Ok(3)).await;
}

#[tokio::test]
async fn a_node_that_is_spoilt_or_deleted_is_reported_and_followed_again() {
    let zk = Site::new().await.client().await;
    let count = SharedCount::start(&zk, "/count", 1).await.unwrap();
    let of_first_node = count.get().unwrap();
    zk.set("/count", "5").await.unwrap();
    shows(&count, Err(ErrorKind::InvalidData)).await;
    let error = SharedCount::start(&zk, "/count", 1).await.unwrap_err();
    assert!(error.to_string().contains("binary integer of 4 bytes, found 1"), "{error}");
    zk.delete("/count").await.unwrap();
    shows(&count, Err(ErrorKind::NoNode)).await;

    count.set(4).await.unwrap();
    assert_eq!(count.get().unwrap().stat.version, of_first_node.stat.version);
    assert!(!count.try_set(&of_first_node, 9).await.unwrap());
    assert_eq!(count.get().unwrap().value, 4);
}

/// CURATOR-688.
#[tokio::test]
async fn version_minus_one_does_not_make_a_set_unconditional() {
    let zk = Site::new().await.client().await;
    let value = SharedValue::start(&zk, "/value", Bytes::from("old")).await.unwrap();
    let mut wrapped = value.get().unwrap();
    wrapped.stat.version = -1;
    assert!(!value.try_set(&wrapped, Bytes::from("new")).await.unwrap());
    assert_eq!(zk.get("/value").await.unwrap().data, "old");
}

#[tokio::test]
async fn a_conditional_set_whose_reply_is_lost_knows_that_it_won() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let count = SharedCount::start(&zk, "/count", 1).await.unwrap();
    let lost = proxy.on(commit_to("/count")).cut();
    assert!(count.try_set(&count.get().unwrap(), 2).await.unwrap());
    assert!(lost.has_fired());
    assert_eq!(zk.get("/count").await.unwrap().stat.version, 1);
}

#[tokio::test]
async fn closing_the_client_ends_the_changes() {
    let zk = Site::new().await.client().await;
    let count = SharedCount::start(&zk, "/count", 1).await.unwrap();
    let changes = count.changes();
    zk.close().await;
    within("the stream ends", changes.count()).await;
    assert_eq!(count.get().unwrap_err().kind(), ErrorKind::Closed);
}

/// The server uses the watch up without an event, since the node is unreadable when it changes.
#[tokio::test]
async fn a_copy_that_was_unreadable_for_a_moment_catches_up() {
    let site = Site::new().await;
    let builder = || Curator::builder(site.server.connect_string()).namespace(&site.namespace);
    let admin = builder().auth(Auth::digest("admin", "pw")).connect().await.unwrap();
    let zk = builder().session_timeout(Duration::from_secs(3)).connect().await.unwrap();
    let count = SharedCount::start(&zk, "/limit", 4).await.unwrap();
    let is_watched = async || !site.server.watches_under(&site.namespace).await.is_empty();
    eventually("the watch is set", is_watched).await;

    admin.set_acl("/limit", Acl::creator_only()).await.unwrap();
    admin.set("/limit", 5_i32.to_be_bytes()).await.unwrap();
    admin.set_acl("/limit", Acl::open()).await.unwrap();
    shows(&count, Ok(5)).await;
    admin.set("/limit", 6_i32.to_be_bytes()).await.unwrap();
    shows(&count, Ok(6)).await;
}
