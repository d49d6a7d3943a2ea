//! The multi-lock.

use curator_recipes::guard::Lost;
use curator_recipes::locks::{MultiLock, RwLock};
use curator_recipes::{Acl, ErrorKind, Permissions};
use futures::future::join_all;

use super::mutex::lock;
use super::*;

fn mutexes(zk: &Curator, paths: &[&str]) -> MultiLock {
    paths.iter().try_fold(MultiLock::new(zk), MultiLock::mutex).unwrap()
}

#[tokio::test]
async fn members_in_opposite_orders_do_not_deadlock() {
    let site = Site::new().await;
    let turns = async |paths: [&str; 3]| {
        let zk = site.client().await;
        for _ in 0..10 {
            let guard = mutexes(&zk, &paths).lock().await.unwrap();
            guard.transaction().create("/inside", "").commit().await.unwrap();
            guard.transaction().delete("/inside").commit().await.unwrap();
        }
    };
    let orders = [["/a", "/b", "/c"], ["/c", "/b", "/a"], ["/b", "/c", "/b"]];
    within("all have had their turns", join_all(orders.map(turns))).await;
}

#[tokio::test]
async fn a_try_a_deadline_and_an_error_release_the_members_taken_so_far() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = lock(&zk).await.unwrap();
    let multi = mutexes(&zk, &[PATH, "/a", "/z"]);
    assert!(multi.try_lock().await.unwrap().is_none());
    let counts =
        async || multi.participants().await.unwrap().values().map(Vec::len).collect::<Vec<_>>();
    assert_eq!(counts().await, [0, 1, 0]);
    assert_eq!(multi.lock_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    drop(holder);
    assert_clean(&site).await;

    let mut closed = Acl::open();
    closed[0].permissions = Permissions::READ;
    zk.create("/m").acl(closed).await.unwrap();
    let failing = mutexes(&zk, &["/a", "/m", "/never"]);
    assert_eq!(failing.lock().await.unwrap_err().kind(), ErrorKind::NoAuth);
    eventually("its paths go", async || zk.exists("/never").await.unwrap().is_none()).await;
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_member_that_is_lost_during_the_wait_is_taken_again() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = lock(&zk).await.unwrap();
    let multi = mutexes(&zk, &["/a", PATH]);
    let waiter = enqueue(&zk, async move { multi.lock().await }).await;
    zk.delete(&participants(&zk, "/a").await.unwrap()[0].node).await.unwrap();
    let thief = mutexes(&zk, &["/a"]).lock().await.unwrap();
    drop(holder);
    until_queued(&zk, "/a", 2).await;
    assert!(!waiter.is_finished());
    let token = thief.fencing_token("/a");
    drop(thief);
    let guard = granted(waiter).await;
    assert!(guard.fencing_token("/a") > token);
    zk.delete(guard.nodes().last().unwrap()).await.unwrap();
    assert_eq!(within("the holder is told", guard.lost()).await, Lost::NodeDeleted);
}

#[tokio::test]
async fn members_may_be_of_any_sort_but_of_one_for_each_path() {
    let zk = Site::new().await.client().await;
    let multi = MultiLock::new(&zk).read("/r").unwrap().read("/w").unwrap().write("/w").unwrap();
    let multi = multi.semaphore_mutex("/s").unwrap();
    let guard = multi.try_lock().await.unwrap().unwrap();
    let has_token = ["/r", "/s", "/w", "/other"].map(|path| guard.fencing_token(path).is_some());
    assert_eq!(has_token, [false, true, true, false]);
    assert!(RwLock::new(&zk, "/r").unwrap().try_read().await.unwrap().is_some());
    assert!(RwLock::new(&zk, "/w").unwrap().try_read().await.unwrap().is_none());
    assert_eq!(multi.mutex("/r").unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(MultiLock::new(&zk).lock().await.unwrap_err().kind(), ErrorKind::InvalidArgument);
}
