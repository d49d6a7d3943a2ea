//! Watching an election from outside.

use curator_recipes::leader::{LeaderObserver, Participant};
use curator_recipes::{Acl, ErrorKind, Permissions, Result};
use curator_test::{Match, Op, within};
use futures::StreamExt;
use futures::stream::BoxStream;

use super::latch;
use crate::locks::*;
use crate::support::Site;

async fn next_id(leaders: &mut BoxStream<'_, Result<Option<Participant>>>) -> Option<String> {
    let leader = within("the leader changes", leaders.next()).await.unwrap().unwrap();
    leader.map(|leader| leader.id().into_owned())
}

#[tokio::test]
async fn an_observer_hears_of_leaders_alone_and_outlives_its_session() {
    let site = Site::new().await;
    let (watching, zk) = (site.proxied_client().await, site.client().await);
    let mut leaders = LeaderObserver::new(&watching.0, PATH).unwrap().changes();
    assert_eq!(next_id(&mut leaders).await, None);
    assert_eq!(zk.exists(PATH).await.unwrap(), None);
    let first = latch(&zk, "a").lead().await.unwrap();
    assert_eq!(next_id(&mut leaders).await.unwrap(), "a");

    let before = events(&watching).await;
    let second = latch(&zk, "b").start();
    until_queued(&zk, PATH, 2).await;
    assert_eq!(events(&watching).await, before);
    site.expire(&watching.0).await;
    assert!(tokio::time::timeout(BRIEFLY, leaders.next()).await.is_err());
    drop(first);
    assert_eq!(next_id(&mut leaders).await.unwrap(), "b");
    drop(second);
    assert_eq!(next_id(&mut leaders).await, None);
    let third = latch(&zk, "c").lead().await.unwrap();
    assert_eq!(next_id(&mut leaders).await.unwrap(), "c");
    drop((leaders, third));
    assert_clean(&site).await;
}

#[tokio::test]
async fn the_stream_ends_with_the_client_and_after_a_refusal() {
    let zk = Site::new().await.client().await;
    let mut unreadable = Acl::open();
    unreadable[0].permissions = Permissions::CREATE;
    zk.create("/secret").acl(unreadable).await.unwrap();
    let refused: Vec<_> = LeaderObserver::new(&zk, "/secret").unwrap().changes().collect().await;
    assert!(matches!(&refused[..], [Err(error)] if error.kind() == ErrorKind::NoAuth));

    let mut leaders = LeaderObserver::new(&zk, PATH).unwrap().changes();
    assert_eq!(next_id(&mut leaders).await, None);
    zk.close().await;
    assert!(within("the stream ends", leaders.next()).await.is_none());
}

/// CURATOR-358, CURATOR-436
#[tokio::test]
async fn asking_for_the_leader_before_there_is_one_or_while_it_leaves_is_no_error() {
    let site = Site::new().await;
    let ((watching, proxy), zk) = (site.proxied_client().await, site.client().await);
    let observer = LeaderObserver::new(&watching, PATH).unwrap();
    assert_eq!(observer.leader().await.unwrap(), None);
    let first = latch(&zk, "a").lead().await.unwrap();
    let _second = latch(&zk, "b").start();
    until_queued(&zk, PATH, 2).await;

    let listing = proxy.on(Match::reply(Op::GetChildren)).hold();
    let (leader, ()) = tokio::join!(observer.leader(), async {
        listing.fired().await;
        first.resign().await.unwrap();
        listing.release();
    });
    let leader = leader.unwrap().unwrap();
    assert!(leader.is_holder && leader.id() == "b");
}
