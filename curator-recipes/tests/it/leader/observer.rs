//! Watching an election from outside.

use curator_recipes::leader::{LeaderObserver, Participant};
use curator_recipes::{Acl, ErrorKind, Permissions, Result};
use curator_test::{Match, Op, eventually, pending_until, within};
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
    let expired = watching.0.session();
    site.expire(&watching.0).await;
    let watches_again = async || {
        let session = watching.0.session();
        let Some(id) = session.id().filter(|_| !session.is_same(&expired)) else { return false };
        let watches = site.server.watches_of(id.0).await;
        watches.iter().any(|(_, path)| path.contains("latch-"))
    };
    let has_had_its_reply = async {
        eventually("it watches the leader again", watches_again).await;
        watching.0.exists("/").await.unwrap();
    };
    pending_until("it has seen the same leader", leaders.next(), has_had_its_reply).await;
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
        first.release().await.unwrap();
        listing.release();
    });
    let leader = leader.unwrap().unwrap();
    assert!(leader.is_holder && leader.id() == "b");
}

#[tokio::test]
async fn asking_for_the_leader_reads_one_node_however_many_candidates_stand() {
    let site = Site::new().await;
    let ((watching, proxy), zk) = (site.proxied_client().await, site.client().await);
    let _first = latch(&zk, "a").lead().await.unwrap();
    let _others: Vec<_> = (0..5).map(|_| latch(&zk, "b").start()).collect();
    until_queued(&zk, PATH, 6).await;
    let leader = LeaderObserver::new(&watching, PATH).unwrap().leader().await.unwrap();
    assert_eq!(leader.unwrap().id(), "a");
    assert_eq!(proxy.count(Match::request(Op::GetData).path_contains(PATH)), 1);
}
