//! Migrations that are applied once and in order.

use curator_recipes::locks::SemaphoreMutex;
use curator_recipes::migrations::Migrations;
use curator_recipes::{Curator, ErrorKind};
use curator_test::Match;

use crate::support::Site;

fn list(zk: &Curator, length: usize) -> Migrations {
    let empty = Migrations::new(zk, "/locks", "/done", "app").unwrap();
    let first = empty.then(|tree| tree.create("/a", ""));
    (1..length).fold(first, |list, step| list.then(move |tree| tree.set("/a", step.to_string())))
}

#[tokio::test]
async fn racing_processes_apply_each_migration_once_even_if_a_reply_is_lost() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let records = Match::requests().when(|it| it.body.windows(6).any(|part| part == b"/meta-"));
    let lost = proxy.on(records).lose_reply();
    assert_eq!(list(&zk, 2).apply().await.unwrap(), 2);
    assert!(lost.has_fired());
    let (ours, theirs) = (list(&zk, 5), list(&other, 5));
    let (ours, theirs) = tokio::try_join!(ours.apply(), theirs.apply()).unwrap();
    let node = zk.get("/a").await.unwrap();
    assert_eq!((ours + theirs, &node.data[..], node.stat.version), (3, &b"4"[..], 4));
}

#[tokio::test]
async fn a_list_that_was_changed_or_cut_is_refused_and_a_failure_can_be_mended() {
    let zk = Site::new().await.client().await;
    let broken = list(&zk, 2).then(|tree| tree.delete("/missing")).apply().await.unwrap_err();
    assert!(broken.kind() == ErrorKind::NoNode && broken.to_string().contains("migration 3"));
    assert_eq!(list(&zk, 3).apply().await.unwrap(), 1);
    for (list, cause) in [
        (list(&zk, 2), "3 migrations were applied, but the list has 2"),
        (list(&zk, 1).then(|tree| tree.set("/a", "other")), "migration 2 has changed"),
    ] {
        let error = list.apply().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidData && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(zk.get("/a").await.unwrap().data, "2");
}

#[tokio::test]
async fn a_migration_that_compresses_its_data_is_recognised_later() {
    let zk = Site::new().await.client().await;
    let list = list(&zk, 1).then(|tree| tree.set("/a", "long").compressed());
    assert_eq!(list.apply().await.unwrap(), 2);
    assert_eq!(list.apply().await.unwrap(), 0);
}

#[tokio::test]
async fn a_process_with_nothing_to_apply_does_not_wait_for_the_lock() {
    let zk = Site::new().await.client().await;
    assert_eq!(list(&zk, 2).apply().await.unwrap(), 2);
    let _held = SemaphoreMutex::new(&zk, "/locks/app").unwrap().lock().await.unwrap();
    assert_eq!(list(&zk, 2).apply().await.unwrap(), 0);
}
