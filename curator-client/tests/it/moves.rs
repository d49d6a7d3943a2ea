//! A session that changes servers while one of its writes is still on the way.

use curator_client::{ErrorKind, Outcome};
use curator_test::{Match, Op as Frame, PATIENCE, Rule, Server, ZooKeeper, eventually};

use crate::support::{builder, failure, path, persistent, verdict};

/// Holds what a follower sends to the leader (requests) or gets from it (replies).
fn hold(follower: Server<'_>, frames: Match) -> Vec<Rule> {
    follower.peer_links().map(|link| link.on(frames.clone()).hold()).collect()
}

/// Releases `held`, and waits until that has raised `counter`.
async fn until_counted(leader: Server<'_>, counter: &str, held: Vec<Rule>) {
    let before = leader.metric(counter).await;
    drop(held);
    eventually(counter, async || leader.metric(counter).await > before).await;
}

/// A follower matches a commit to its oldest waiting write by session and xid alone, so xids must
/// not repeat.
#[tokio::test]
async fn the_result_of_a_write_that_was_left_behind_goes_to_no_other_write() {
    let zk = ZooKeeper::builder().servers(3).proxied_links().sync_limit(400).start().await;
    let leader = zk.leader().await;
    let followers = [1, 2].map(|step| zk.server((leader.index() + step) % 3));
    let doors = followers.map(Server::proxy);
    doors[1].refuse();
    let builder = builder(format!("{},{}", doors[0].address(), doors[1].address()));
    let client = builder.session_timeout(2 * PATIENCE).connect().await.unwrap();
    let session = client.session();
    let creates = |door: usize| doors[door].count(Match::request(Frame::Create));

    let forwards = hold(followers[0], Match::requests());
    let first = session.create(persistent("/first"));
    let is_read =
        async || creates(0) == 1 && followers[0].metric("zk_outstanding_requests").await > 0;
    eventually("the write is read", is_read).await;

    let hello = doors[1].on(Match::request(Frame::Connect)).hold();
    doors[0].sever();
    doors[1].accept();
    hello.fired().await;
    assert_eq!(verdict(&failure(first).await), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    let proposals = followers.map(|follower| hold(follower, Match::replies()));
    until_counted(leader, "zk_proposal_count", forwards).await;
    until_counted(leader, "zk_revalidate_count", vec![hello]).await;

    let acks = followers.map(|follower| hold(follower, Match::requests()));
    drop(proposals);
    let second = session.create(persistent("/second"));
    eventually("the second write leaves", async || creates(1) == 1).await;
    followers[1].role().await;
    drop(acks);
    assert_eq!(second.await.unwrap().path, path("/second"));
    assert!(session.exists(&path("/first")).await.unwrap().is_some());
}
