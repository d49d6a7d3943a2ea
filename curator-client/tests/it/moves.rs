//! A session that changes servers while one of its writes is still on the way.

use std::iter;

use curator_client::{Client, ErrorKind, Op, Outcome, Version, ZPath};
use curator_test::{Match, Op as Frame, PATIENCE, Proxy, Rule, Server, ZooKeeper, eventually};

use crate::support::{builder, connect, failure, path, persistent, verdict};

/// A client that can reach two followers, and is connected to the first.
struct Traveller<'a> {
    client: Client,
    leader: Server<'a>,
    followers: [Server<'a>; 2],
    doors: [Proxy; 2],
}

impl<'a> Traveller<'a> {
    async fn new(zk: &'a ZooKeeper) -> Self {
        let leader = zk.leader().await;
        let followers = [1, 2].map(|step| zk.server((leader.index() + step) % 3));
        let doors = followers.map(Server::proxy);
        doors[1].refuse();
        let builder = builder(format!("{},{}", doors[0].address(), doors[1].address()));
        let client = builder.session_timeout(2 * PATIENCE).connect().await.unwrap();
        Self { client, leader, followers, doors }
    }

    fn send_to(&self, follower: usize) {
        self.doors[1 - follower].sever();
        self.doors[follower].accept();
    }

    /// Holds what a follower sends to the leader (requests) or gets from it (replies).
    fn hold(&self, follower: usize, frames: Match) -> Vec<Rule> {
        let links = self.followers[follower].peer_links();
        links.map(|link| link.on(frames.clone()).hold()).collect()
    }

    /// Runs `action`, and waits until a counter of `server` has risen.
    async fn raising<T>(server: Server<'_>, counter: &str, action: impl FnOnce() -> T) -> T {
        let before = server.metric(counter).await;
        let output = action();
        eventually(counter, async || server.metric(counter).await > before).await;
        output
    }
}

/// One ensemble serves both, as it is slow to start.
#[tokio::test]
async fn a_write_that_was_left_behind_harms_nothing() {
    let zk = ZooKeeper::builder().servers(3).proxied_links().sync_limit(400).start().await;
    its_result_goes_to_no_other_write(&zk).await;
    it_stays_refused_when_the_session_returns(&zk).await;
}

/// A follower takes a commit for that of its oldest waiting write if session and xid are the same.
async fn its_result_goes_to_no_other_write(zk: &ZooKeeper) {
    let it = Traveller::new(zk).await;
    let session = it.client.session();
    let proposals = [0, 1].map(|follower| it.hold(follower, Match::replies()));
    let send = || session.create(persistent("/first"));
    let first = Traveller::raising(it.leader, "zk_proposal_count", send).await;
    Traveller::raising(it.leader, "zk_revalidate_count", || it.send_to(1)).await;
    assert_eq!(verdict(&failure(first).await), (ErrorKind::ConnectionLoss, Outcome::Unknown));

    let acks = [0, 1].map(|follower| it.hold(follower, Match::requests()));
    drop(proposals);
    let second = session.create(persistent("/second"));
    let creates = || it.doors[1].count(Match::request(Frame::Create));
    eventually("the second write leaves", async || creates() == 1).await;
    it.followers[1].role().await;
    drop(acks);
    assert_eq!(second.await.unwrap().path, path("/second"));
    assert!(session.exists(&path("/first")).await.unwrap().is_some());
    it.client.close().await;
}

/// The leader queues writes, but gives a session back to a server as soon as that one asks.
async fn it_stays_refused_when_the_session_returns(zk: &ZooKeeper) {
    let (it, late) = (Traveller::new(zk).await, path("/late"));
    let (session, bystander) =
        (it.client.session(), connect(it.followers[0].connect_string()).await);
    let forwards = it.hold(0, Match::requests());
    let checks: Vec<_> = iter::repeat_n(Op::Check(ZPath::root(), Version::Any), 5000).collect();
    let backlog: Vec<_> = (0..10).map(|_| bystander.session().multi(checks.clone())).collect();
    let waiting = async || it.followers[0].metric("zk_outstanding_requests").await;
    eventually("the backlog is read", async || waiting().await >= 10).await;
    let write = session.create(persistent(&late));
    let has_left = || it.doors[0].count(Match::request(Frame::Create)) == 1;
    eventually("the write is read", async || has_left() && waiting().await >= 11).await;

    it.send_to(1);
    assert_eq!(verdict(&failure(write).await), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    session.barrier().await.unwrap();
    assert_eq!(session.exists(&late).await.unwrap(), None);

    let hello = it.doors[0].on(Match::request(Frame::Connect)).observe();
    it.send_to(0);
    hello.fired().await;
    it.followers[0].role().await;
    drop(forwards);
    session.retry().run(|session| session.barrier()).await.unwrap();
    assert_eq!(session.exists(&late).await.unwrap(), None);
    drop(backlog);
}
