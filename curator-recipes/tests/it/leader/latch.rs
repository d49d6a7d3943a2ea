//! The leader latch and its candidacy.

use std::time::Duration;

use curator_recipes::guard::Lost;
use curator_recipes::leader::Candidacy;
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Frame, Match, Op, Probe, eventually, within};

use super::latch;
use crate::locks::*;
use crate::support::Site;

/// Starts a candidacy and waits until it is the last of `count`.
async fn stand(zk: &Curator, id: &str, count: usize) -> Candidacy {
    let candidacy = latch(zk, id).start();
    until_queued(zk, PATH, count).await;
    candidacy
}

#[tokio::test]
async fn one_candidate_leads_until_it_resigns() {
    let site = Site::new().await;
    let zk = site.client().await;
    let (first, second) = (latch(&zk, "first"), latch(&zk, "second"));
    let leadership = first.try_lead().await.unwrap().unwrap();
    assert!(second.try_lead().await.unwrap().is_none());
    assert_eq!(second.lead_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    let waiter = enqueue(&zk, async move { second.lead().await }).await;
    until_line_up(&zk, &["*first", "second"]).await;
    assert_eq!(first.leader().await.unwrap().unwrap().id(), "first");

    leadership.release().await.unwrap();
    assert_eq!(leadership.time_left(), Err(Lost::Released));
    let successor = granted(waiter).await;
    assert!(successor.fencing_token() > leadership.fencing_token());
    assert_eq!(first.participants().await.unwrap()[0].id(), "second");
}

#[tokio::test]
async fn a_candidacy_stands_again_after_each_term_until_it_is_closed_or_dropped() {
    let site = Site::new().await;
    let zk = site.client().await;
    let (a, b, c) = (stand(&zk, "a", 1).await, stand(&zk, "b", 2).await, stand(&zk, "c", 3).await);
    within("a leads", a.elected()).await.unwrap().release().await.unwrap();
    let term = within("b leads", b.elected()).await.unwrap();
    assert!(!a.is_leader() && b.is_leader());
    until_line_up(&zk, &["*b", "c", "a"]).await;

    c.close().await.unwrap();
    assert_eq!(line_up(&site.client().await).await, ["*b", "a"]);
    drop(b);
    assert_eq!(term.time_left(), Err(Lost::Released));
    let term = within("a leads again", a.elected()).await.unwrap();
    a.close().await.unwrap();
    assert!(!term.is_held() && line_up(&zk).await.is_empty());
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_candidacy_ends_with_its_client() {
    let zk = Site::new().await.client().await;
    let candidacy = stand(&zk, "a", 1).await;
    zk.close().await;
    assert!(!candidacy.is_leader());
    assert_eq!(within("it ends", candidacy.elected()).await.unwrap_err().kind(), ErrorKind::Closed);
    candidacy.close().await.unwrap();
}

/// CURATOR-460
#[tokio::test]
async fn a_leader_that_is_cut_off_steps_down_first_and_stands_again() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (hasty_client(&site).await, site.client().await);
    let old = latch(&zk, "old").start();
    let term = within("it leads", old.elected()).await.unwrap();
    let new = latch(&other, "new").start();
    proxy.silence();
    within("the other leads", new.elected()).await.unwrap();
    assert!(!old.is_leader() && term.time_left() == Err(Lost::Lapsed));
    proxy.heal();
    until_line_up(&other, &["*new", "old"]).await;
}

/// CURATOR-620, CURATOR-696, apache/kafka#5575
#[tokio::test]
async fn a_candidate_waits_for_the_node_of_its_earlier_session() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (hasty_client(&site).await, site.client().await);
    let candidacy = latch(&zk, "me").start();
    let old_term = within("it leads", candidacy.elected()).await.unwrap();
    // The client gives its session up, while a probe keeps it alive on the server.
    let (session, credentials) = (zk.session(), proxy.session().unwrap());
    let id = credentials.id.to_be_bytes();
    let is_old = move |frame: &Frame| frame.body.windows(id.len()).any(|bytes| bytes == id);
    let _attempts_to_close_it = proxy.on(Match::request(Op::Connect).when(is_old)).always().cut();
    proxy.sever();
    let mut ghost = Probe::attach(site.server.server(0).address(), &credentials).await.unwrap();
    let haunt = async {
        loop {
            ghost.sync().await.unwrap();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let come_back = async {
        session.ended().await;
        proxy.heal();
        until_line_up(&other, &["*me", "me"]).await;
        let watches = async || site.server.watches_of(zk.session().id().unwrap().0).await;
        eventually("it waits", async || !watches().await.is_empty()).await;
    };
    tokio::select! {
        () = haunt => {}
        () = come_back => {}
    }
    assert!(!candidacy.is_leader());
    ghost.close().await.unwrap();
    let term = within("it leads again", candidacy.elected()).await.unwrap();
    assert!(term.fencing_token() > old_term.fencing_token());
}

/// CURATOR-644
#[tokio::test]
async fn candidates_keep_their_nodes_through_a_reconnect() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let (a, b) = (stand(&zk, "a", 1).await, stand(&zk, "b", 2).await);
    let term = within("a leads", a.elected()).await.unwrap();
    let before = latch(&zk, "").participants().await.unwrap();
    proxy.cut();
    assert_eq!(latch(&zk, "").participants().await.unwrap(), before);
    assert!(term.is_held() && proxy.accepted() == 2);
    drop(a);
    assert!(within("b leads", b.elected()).await.unwrap().nodes().eq([&before[1].node]));
}

/// CURATOR-645
#[tokio::test]
async fn a_predecessor_that_goes_between_listing_and_watching_costs_no_new_node() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let leader = latch(&other, "a").lead().await.unwrap();
    let watch = proxy.on(Match::request(Op::GetData)).hold();
    let candidacy = latch(&zk, "b").start();
    watch.fired().await;
    leader.release().await.unwrap();
    watch.release();
    within("b leads", candidacy.elected()).await.unwrap();
    assert_eq!(proxy.count(Match::request(Op::Create)), 1);
}

/// CURATOR-724
#[tokio::test]
async fn a_path_that_is_gone_after_a_reconnect_is_made_again() {
    let site = Site::new().await;
    let ((zk, proxy), operator) = (site.proxied_client().await, site.client().await);
    let (a, b) = (stand(&zk, "a", 1).await, stand(&zk, "b", 2).await);
    let old_term = within("a leads", a.elected()).await.unwrap();
    proxy.sever();
    operator.delete(PATH).recursive().quiet().await.unwrap();
    proxy.heal();
    assert_eq!(within("a is told", old_term.lost()).await, Lost::NodeDeleted);
    until_queued(&operator, PATH, 2).await;
    eventually("one leads", async || a.is_leader() != b.is_leader()).await;
}

/// CURATOR-18
#[tokio::test]
async fn a_candidacy_that_is_closed_during_its_create_leaves_no_node() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.ensure_path(PATH).await.unwrap();
    let reply = proxy.on(Match::reply(Op::Create)).hold();
    let candidacy = latch(&zk, "a").start();
    reply.fired().await;
    assert_eq!(line_up(&other).await, ["*a"]);
    let withdrawal = proxy.on(Match::request(Op::Multi)).observe();
    let closing = tokio::spawn(candidacy.close());
    withdrawal.fired().await;
    reply.release();
    closing.await.unwrap().unwrap();
    assert_clean(&site).await;
}

/// CURATOR-49, CURATOR-171
#[tokio::test]
async fn a_leader_whose_node_is_deleted_steps_down_and_stands_again() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    let (a, b) = (stand(&zk, "a", 1).await, stand(&other, "b", 2).await);
    let term = within("a leads", a.elected()).await.unwrap();
    other.delete(node_of(&term)).await.unwrap();
    assert_eq!(within("a is told", term.lost()).await, Lost::NodeDeleted);
    within("b leads", b.elected()).await.unwrap();
    until_line_up(&zk, &["*b", "a"]).await;
    assert!(!a.is_leader());
}

#[tokio::test]
async fn a_resignation_that_is_dropped_goes_on_while_the_term_is_kept() {
    let zk = Site::new().await.client().await;
    let leadership = latch(&zk, "first").lead().await.unwrap();
    assert!(futures::FutureExt::now_or_never(leadership.release()).is_none());
    until_line_up(&zk, &[]).await;
    assert!(!leadership.is_held());
}
