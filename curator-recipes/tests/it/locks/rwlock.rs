//! The read-write lock.

use curator_recipes::guard::Guard;
use curator_recipes::locks::{RwLock, WriteGuard};
use curator_recipes::{ErrorKind, Result};
use futures::future::join_all;

use super::*;

fn read(zk: &Curator, id: &str) -> impl Future<Output = Result<Guard>> + Send + use<> {
    let lock = RwLock::new(zk, PATH).unwrap().data(id);
    async move { lock.read().await }
}

fn write(zk: &Curator, id: &str) -> impl Future<Output = Result<WriteGuard>> + Send + use<> {
    let lock = RwLock::new(zk, PATH).unwrap().data(id);
    async move { lock.write().await }
}

#[tokio::test]
async fn readers_share_and_do_not_overtake_a_waiting_writer() {
    let site = Site::new().await;
    let zk = site.client().await;
    let lock = RwLock::new(&zk, PATH).unwrap().data("r2");
    let (first, second) = (read(&zk, "r1").await.unwrap(), lock.try_read().await.unwrap().unwrap());
    assert!(lock.try_write().await.unwrap().is_none());
    let writer = enqueue(&zk, write(&zk, "w")).await;
    let late = enqueue(&zk, read(&zk, "r3")).await;
    assert!(lock.try_read().await.unwrap().is_none());
    assert_eq!(line_up(&zk).await, ["*r1", "*r2", "w", "r3"]);

    second.release().await.unwrap();
    assert!(lock.try_read().await.unwrap().is_none() && lock.try_write().await.unwrap().is_none());
    assert_eq!(lock.read_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(lock.write_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert!(!writer.is_finished());
    drop(first);
    let writer = granted(writer).await;
    assert!(!late.is_finished());
    drop(writer);
    drop(granted(late).await);
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_writers_release_wakes_the_readers_before_the_next_writer_and_nobody_else() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = write(&zk, "w1").await.unwrap();
    let clients = join_all([(); 4].map(|()| site.proxied_client())).await;
    let first = enqueue(&zk, read(&clients[0].0, "r1")).await;
    let second = enqueue(&zk, read(&clients[1].0, "r2")).await;
    let _writer = enqueue(&zk, write(&clients[2].0, "w2")).await;
    let _late = enqueue(&zk, read(&clients[3].0, "r3")).await;
    until_watches(&site, 5).await;
    drop(holder);
    let _readers = (granted(first).await, granted(second).await);
    assert_eq!(join_all(clients.iter().map(events)).await, [1, 1, 0, 0]);
}

/// CURATOR-621
#[tokio::test]
async fn a_downgrade_lets_readers_in_and_keeps_a_waiting_writer_out() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let writing = write(&zk, "first").await.unwrap();
    let (write_node, token) = (node_of(&writing), writing.fencing_token());
    let reader = enqueue(&zk, read(&other, "reader")).await;
    let writer = enqueue(&zk, write(&other, "second")).await;

    let reading = writing.downgrade().await.unwrap();
    assert_eq!(node_of(&reading), write_node.replace("__WRIT__", "__READ__"));
    granted(reader).await.release().await.unwrap();
    assert_eq!(line_up(&zk).await, ["*first", "second"]);
    let session = other.session().id().unwrap().0;
    eventually("the writer watches the read node", async || {
        site.server
            .watches_of(session)
            .await
            .iter()
            .any(|(_, path)| path.ends_with(&*node_of(&reading)))
    })
    .await;
    reading.transaction().create("/read", "").commit().await.unwrap();
    assert!(!writer.is_finished());
    drop(reading);
    assert!(granted(writer).await.fencing_token() > token);
}

#[tokio::test]
async fn a_writer_that_has_lost_its_node_cannot_downgrade() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let writing = write(&zk, "old").await.unwrap();
    let node = node_of(&writing);
    let swap = proxy.on(Match::request(Op::Multi).path_contains("__READ__")).hold();
    let downgrade = tokio::spawn(writing.downgrade());
    swap.fired().await;
    other.delete(node).await.unwrap();
    let _rival = write(&other, "new").await.unwrap();
    swap.release();
    assert_eq!(downgrade.await.unwrap().unwrap_err().kind(), ErrorKind::GuardLost);
    assert_eq!(line_up(&zk).await, ["*new"]);
}

/// CURATOR-211
#[tokio::test]
async fn a_waiting_reader_whose_node_is_deleted_queues_again() {
    let site = Site::new().await;
    let zk = site.client().await;
    let holder = write(&zk, "w1").await.unwrap();
    let reader = enqueue(&zk, read(&zk, "r")).await;
    let writer = enqueue(&zk, write(&zk, "w2")).await;
    zk.delete(&participants(&zk, PATH).await.unwrap()[1].node).await.unwrap();
    drop(holder);
    let writer = granted(writer).await;
    until_line_up(&zk, &["*w2", "r"]).await;
    assert!(!reader.is_finished());
    drop(writer);
    assert!(granted(reader).await.is_held());
}

#[tokio::test]
async fn a_dropped_downgrade_leaves_nothing_though_its_reply_and_a_deletion_are_lost() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let writing = write(&zk, "old").await.unwrap();
    let reply = proxy.on(Match::reply(Op::Multi).path_contains("__READ__")).hold();
    let deletion = proxy.on(Match::request(Op::Delete).path_contains("__READ__")).cut();
    let downgrade = tokio::spawn(writing.downgrade());
    reply.fired().await;
    downgrade.abort();
    deletion.fired().await;
    until_line_up(&other, &[]).await;
}
