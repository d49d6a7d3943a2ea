use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use curator_recipes::barriers::{DoubleBarrier, Member};
use curator_recipes::{Acl, Curator, ErrorKind, Permissions, Result};
use curator_test::{Frame, Match, Op, eventually, pending_until, within};
use futures::future::join_all;
use tokio::task::JoinHandle;

use super::watched_by;
use crate::support::{Site, commit_to, drop_at};

const BRIEFLY: Duration = Duration::from_millis(200);

fn barrier(zk: &Curator, quota: usize) -> DoubleBarrier {
    DoubleBarrier::new(zk, "/round", quota).unwrap()
}

fn arrival(zk: &Curator, quota: usize) -> JoinHandle<Result<Member>> {
    let barrier = barrier(zk, quota);
    tokio::spawn(async move { barrier.enter().await })
}

async fn has_children(zk: &Curator, count: usize) {
    let children = async || zk.exists("/round").await.unwrap().map_or(0, |stat| stat.num_children);
    eventually("the number of children", async || children().await as usize == count).await;
}

#[tokio::test]
async fn nobody_starts_or_finishes_early_in_round_after_round() {
    const MEMBERS: usize = 4;
    let site = Site::new().await;
    let (arrived, finished) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let member = async || {
        let barrier = barrier(&site.client().await, MEMBERS);
        for round in 1..=15 {
            arrived.fetch_add(1, SeqCst);
            let member = barrier.enter().await.unwrap();
            assert!(arrived.load(SeqCst) >= round * MEMBERS);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(0..4))).await;
            finished.fetch_add(1, SeqCst);
            member.leave().await.unwrap();
            assert!(finished.load(SeqCst) >= round * MEMBERS);
        }
    };
    within("all rounds", join_all((0..MEMBERS).map(|_| member()))).await;
    has_children(&site.client().await, 0).await;
    site.assert_no_watches().await;
}

/// GH-1290.
#[tokio::test]
async fn a_waiter_stays_through_a_reconnect_and_an_expiry_and_counts_once() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let lost = proxy.on(commit_to("/round/"));
    other.ensure_path("/round").await.unwrap();
    let lost = lost.cut();
    let waiting = arrival(&zk, 2);
    lost.fired().await;
    watched_by(&site, "/round/ready", 1).await;

    let rearmed = proxy.on(Match::reply(Op::SetWatches)).observe();
    zk.exists("/").await.unwrap();
    proxy.cut();
    rearmed.fired().await;
    proxy.sever();
    site.expire(&zk).await;
    proxy.accept();
    watched_by(&site, "/round/ready", 1).await;
    has_children(&other, 1).await;
    assert!(!waiting.is_finished());

    let second = barrier(&other, 2).enter().await.unwrap();
    let first = within("the waiter enters", waiting).await.unwrap().unwrap();
    within("both leave", async { tokio::try_join!(first.leave(), second.leave()) }).await.unwrap();
}

/// CURATOR-536.
#[tokio::test]
async fn both_waits_end_on_time_and_who_gave_up_is_not_counted() {
    let site = Site::new().await;
    let zk = site.client().await;
    for _ in 0..2 {
        let alone = barrier(&zk, 2).enter_until(BRIEFLY).await;
        assert_eq!(alone.unwrap_err().kind(), ErrorKind::Timeout);
    }
    has_children(&zk, 0).await;

    let pair = barrier(&zk, 2);
    let (quick, slow) = tokio::try_join!(pair.enter(), pair.enter()).unwrap();
    assert_eq!(quick.leave_until(BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);
    within("the other leaves", slow.leave()).await.unwrap();
    has_children(&zk, 0).await;
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_member_that_expires_frees_the_others_and_is_told() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let doomed = arrival(&zk, 2);
    let survivor = barrier(&other, 2).enter().await.unwrap();
    let doomed = doomed.await.unwrap().unwrap();
    proxy.sever();
    site.expire(&zk).await;
    proxy.accept();
    within("the survivor leaves", survivor.leave()).await.unwrap();
    assert_eq!(doomed.leave().await.unwrap_err().kind(), ErrorKind::GuardLost);
}

#[tokio::test]
async fn a_flag_left_by_a_dead_round_lets_nobody_in_but_a_live_one_does() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/round/ready").with_parents().await.unwrap();
    let first = arrival(&zk, 2);
    watched_by(&site, "/round/ready", 1).await;
    assert_eq!(zk.exists("/round/ready").await.unwrap(), None);
    let second = barrier(&zk, 2).enter().await.unwrap();
    let late = within("a late arrival joins", barrier(&zk, 2).enter()).await.unwrap();
    let members = [first.await.unwrap().unwrap(), second, late];
    for left in within("all leave", join_all(members.map(Member::leave))).await {
        left.unwrap();
    }
    has_children(&zk, 0).await;
}

#[tokio::test]
async fn a_slow_leaver_does_not_clear_the_next_rounds_flag() {
    let site = Site::new().await;
    let ((slow, proxy), zk) = (site.proxied_client().await, site.client().await);
    zk.ensure_path("/round").await.unwrap();
    let member = barrier(&slow, 1).enter().await.unwrap();
    let clearing = proxy.on(Match::requests().path_contains("/round/ready")).hold();
    let leaving = tokio::spawn(member.leave());
    clearing.fired().await;
    let _next = barrier(&zk, 1).enter().await.unwrap();
    clearing.release();
    within("the slow one leaves", leaving).await.unwrap().unwrap();
    assert!(zk.exists("/round/ready").await.unwrap().is_some());
}

#[tokio::test]
async fn the_flag_is_cleared_on_a_path_that_may_not_be_written() {
    let zk = Site::new().await.client().await;
    let mut acl = Acl::open();
    acl[0].permissions = Permissions::READ | Permissions::CREATE | Permissions::DELETE;
    zk.create("/round").acl(acl).await.unwrap();
    barrier(&zk, 1).enter().await.unwrap().leave().await.unwrap();
    assert_eq!(zk.exists("/round/ready").await.unwrap(), None);
}

#[tokio::test]
async fn a_round_that_is_dropped_at_any_await_leaves_nothing() {
    let site = Site::new().await;
    let zk = site.client().await;
    let barrier = barrier(&zk, 1);
    for polls in 0.. {
        let round = drop_at(polls, async { barrier.enter().await?.leave().await }).await;
        has_children(&zk, 0).await;
        if let Some(result) = round {
            result.unwrap();
            break;
        }
    }
    site.assert_no_watches().await;
    assert!(DoubleBarrier::new(&zk, "/round", 0).is_err());
}

#[tokio::test]
async fn one_who_is_leaving_already_waits_for_a_late_arrival() {
    let site = Site::new().await;
    let zk = site.client().await;
    let names = async || zk.children("/round").await.unwrap().names;
    // Who waits for whom depends on the members' random names.
    for _ in 0..6 {
        let (early, other) = (arrival(&zk, 2), barrier(&zk, 2).enter().await.unwrap());
        let mut early = Box::pin(early.await.unwrap().unwrap().leave());
        site.assert_no_watches().await;
        pending_until("it watches the other", &mut early, watched_by(&site, "/round", 1)).await;
        let before = names().await;
        let late = barrier(&zk, 2).enter().await.unwrap();
        let name = names().await.into_iter().find(|name| !before.contains(name)).unwrap();
        let late_node = format!("/round/{name}");
        drop(other);
        pending_until("it watches the late one", &mut early, watched_by(&site, &late_node, 1))
            .await;
        let (early, late) = within("both leave", async { tokio::join!(early, late.leave()) }).await;
        early.and(late).unwrap();
    }
}

#[tokio::test]
async fn an_arrival_is_withdrawn_though_its_reply_and_its_first_deletion_are_lost() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    other.ensure_path("/round").await.unwrap();
    let reply = proxy.on(commit_to("/round/")).hold();
    let deletion = proxy.on(Match::request(Op::Delete).path_contains("/round/")).cut();
    let arriving = arrival(&zk, 2);
    reply.fired().await;
    arriving.abort();
    deletion.fired().await;
    has_children(&other, 0).await;
}

/// Java keeps a member's name from one round to the next.
#[tokio::test]
async fn one_who_is_back_for_the_next_round_under_its_old_name_is_not_waited_for() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/round/0").with_parents().await.unwrap();
    let leaving = tokio::spawn(barrier(&zk, 2).enter().await.unwrap().leave());
    watched_by(&site, "/round/0", 1).await;
    let comes_back = zk.transaction().delete("/round/0").delete("/round/ready");
    comes_back.create("/round/0", "").commit().await.unwrap();
    within("we leave", leaving).await.unwrap().unwrap();
}

#[tokio::test]
async fn arrivals_do_not_list_the_members() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    zk.ensure_path("/round").await.unwrap();
    let arrivals = [arrival(&site.client().await, 5), arrival(&site.client().await, 5)];
    watched_by(&site, "/round/ready", 2).await;
    let barrier = barrier(&zk, 5);
    let ours = within("all enter", join_all((0..3).map(|_| barrier.enter()))).await;
    assert!(ours.iter().all(Result::is_ok));
    let lists_round = |frame: &Frame| frame.path().is_some_and(|path| path.ends_with("/round"));
    assert_eq!(proxy.count(Match::request(Op::GetChildren).when(lists_round)), 0);
    for arrival in arrivals {
        drop(within("the others enter", arrival).await.unwrap().unwrap());
    }
}
