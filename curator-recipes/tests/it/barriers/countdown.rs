use std::time::Duration;

use curator_recipes::barriers::CountDownLatch;
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Match, Op, eventually, pending_until, within};
use futures::future::{join_all, try_join_all};

use super::watched_by;
use crate::support::{Site, commit_to};

fn latch(zk: &Curator, count: u32) -> CountDownLatch {
    CountDownLatch::new(zk, "/rounds/17", count).unwrap()
}

#[tokio::test]
async fn it_opens_at_the_last_count_stays_open_and_leaves_nothing_once_removed() {
    let site = Site::new().await;
    let zk = site.client().await;
    let ours = latch(&zk, 3);
    for _round in 0..2 {
        assert_eq!(ours.remaining().await.unwrap(), 3);
        let worker = site.client().await;
        assert!(latch(&worker, 3).count_down_for("acme/eu").await.unwrap());
        worker.close().await;
        assert!(!ours.count_down_for("acme/eu").await.unwrap());
        ours.count_down().await.unwrap();
        assert_eq!(ours.remaining().await.unwrap(), 1);
        site.assert_no_watches().await;
        let has_had_its_reply = async {
            watched_by(&site, "/rounds", 1).await;
            zk.exists("/").await.unwrap();
        };
        pending_until("the waiter watches the last count", ours.wait(), has_had_its_reply).await;
        assert_eq!(ours.wait_until(Duration::ZERO).await.unwrap_err().kind(), ErrorKind::Timeout);
        for job in ["acme", "one too many"] {
            assert!(ours.count_down_for(job).await.unwrap());
            within("it is open", ours.wait()).await.unwrap();
            assert_eq!(ours.remaining().await.unwrap(), 0);
        }
        ours.remove().await.unwrap();
    }
    eventually("its paths go", async || zk.exists("/rounds").await.unwrap().is_none()).await;
    site.assert_no_watches().await;
    within("nothing is left to count", latch(&zk, 0).wait()).await.unwrap();
    let refused = CountDownLatch::new(&zk, "/huge", CountDownLatch::MAX_COUNT + 1).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
}

#[tokio::test]
async fn a_count_is_one_commit_in_a_crowd_and_a_waiter_is_woken_once() {
    let site = Site::new().await;
    let (waiter, heard) = site.proxied_client().await;
    let workers = join_all((0..3).map(|_| site.proxied_client())).await;
    let waiting = tokio::spawn(async move { latch(&waiter, 301).wait().await });
    watched_by(&site, "/rounds", 1).await;
    latch(&site.client().await, 301).count_down().await.unwrap();
    let latches: Vec<_> = workers.iter().map(|(zk, _)| latch(zk, 301)).collect();
    try_join_all((0..300).map(|job| latches[job % 3].count_down())).await.unwrap();
    within("it opens", waiting).await.unwrap().unwrap();
    assert_eq!(heard.count(Match::reply(Op::WatchEvent)), 1);
    for (_, proxy) in &workers {
        assert_eq!(proxy.count(Match::request(Op::Multi).path_contains("/counts")), 100);
    }
}

#[tokio::test]
async fn lost_requests_and_replies_count_once_and_a_waiter_outlives_its_session() {
    let site = Site::new().await;
    let ((zk, proxy), waiter) = (site.proxied_client().await, site.client().await);
    let (ours, theirs) = (latch(&zk, 6), latch(&waiter, 6));
    let waiting = tokio::spawn(async move { theirs.wait().await });
    watched_by(&site, "/rounds", 1).await;
    site.expire(&waiter).await;
    ours.count_down_for("first").await.unwrap();
    for (is_applied, is_named) in [(false, false), (false, true), (true, false), (true, true)] {
        let request = Match::request(Op::Multi).path_contains("/counts");
        let lost = proxy.on(if is_applied { commit_to("/counts") } else { request }).cut();
        match is_named {
            true => assert!(ours.count_down_for(is_applied.to_string()).await.unwrap()),
            false => ours.count_down().await.unwrap(),
        }
        assert!(lost.has_fired());
    }
    assert_eq!(ours.remaining().await.unwrap(), 1);
    assert!(!waiting.is_finished());
    ours.count_down().await.unwrap();
    within("it opens", waiting).await.unwrap().unwrap();
}
