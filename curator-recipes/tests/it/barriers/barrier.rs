use std::time::Duration;

use curator_recipes::barriers::Barrier;
use curator_recipes::{Curator, ErrorKind, Result};
use curator_test::within;
use tokio::task::JoinHandle;

use super::watched_by;
use crate::support::Site;

fn waiter(zk: &Curator) -> JoinHandle<Result<()>> {
    let barrier = Barrier::new(zk, "/a/gate").unwrap();
    tokio::spawn(async move { barrier.wait().await })
}

#[tokio::test]
async fn waiters_pass_at_a_removal_and_at_nothing_else() {
    let site = Site::new().await;
    let ((zk, proxy), owner) = (site.proxied_client().await, site.client().await);
    let barrier = Barrier::new(&owner, "/a/gate").unwrap();
    barrier.wait().await.unwrap();
    barrier.remove().await.unwrap();
    barrier.set().await.unwrap();
    owner.set("/a/gate", "set by somebody else").await.unwrap();
    barrier.set().await.unwrap();
    assert!(barrier.is_set().await.unwrap());
    let late = barrier.wait_until(Duration::from_millis(50)).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Timeout);
    site.assert_no_watches().await;

    let waiting = waiter(&zk);
    watched_by(&site, "/a/gate", 1).await;
    owner.set("/a/gate", "still set").await.unwrap();
    proxy.sever();
    site.expire(&zk).await;
    proxy.accept();
    watched_by(&site, "/a/gate", 1).await;
    assert!(!waiting.is_finished());
    barrier.remove().await.unwrap();
    within("the waiter passes", waiting).await.unwrap().unwrap();
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_removal_counts_even_if_the_barrier_is_set_again_unseen() {
    let site = Site::new().await;
    let ((zk, proxy), owner) = (site.proxied_client().await, site.client().await);
    let barrier = Barrier::new(&owner, "/a/gate").unwrap();
    barrier.set().await.unwrap();
    let waiting = waiter(&zk);
    watched_by(&site, "/a/gate", 1).await;
    // Replies arrive in order, so the waiter has had its reply once this reply has arrived.
    zk.exists("/").await.unwrap();
    proxy.sever();
    barrier.remove().await.unwrap();
    barrier.set().await.unwrap();
    proxy.accept();
    within("the waiter passes", waiting).await.unwrap().unwrap();
}

#[tokio::test]
async fn closing_the_client_ends_a_wait() {
    let site = Site::new().await;
    let zk = site.client().await;
    Barrier::new(&zk, "/a/gate").unwrap().set().await.unwrap();
    let waiting = waiter(&zk);
    watched_by(&site, "/a/gate", 1).await;
    zk.close().await;
    assert_eq!(within("the end", waiting).await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
}
