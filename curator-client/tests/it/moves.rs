//! A session that changes servers while one of its writes is still on the way.

use std::iter;

use curator_client::{Client, Created, ErrorKind, Op, Outcome, Reply, Version, ZPath};
use curator_test::{Match, Op as Frame, PATIENCE, Proxy, Rule, Server, ZooKeeper, eventually};

use crate::support::{builder, connect, failure, path, persistent, verdict};

/// A client that can reach two followers, and is connected to the first.
struct Traveller<'a> {
    client: Client,
    leader: Server<'a>,
    followers: [Server<'a>; 2],
    /// The third leads to the first follower too.
    doors: [Proxy; 3],
}

impl<'a> Traveller<'a> {
    async fn new(zk: &'a ZooKeeper) -> Self {
        let leader = zk.leader().await;
        let followers = [1, 2].map(|step| zk.server((leader.index() + step) % 3));
        let doors = [0, 1, 0].map(|follower| followers[follower].proxy());
        doors[1..].iter().for_each(Proxy::refuse);
        let builder = builder(doors.each_ref().map(Proxy::connect_string).join(","));
        let client = builder.session_timeout(2 * PATIENCE).connect().await.unwrap();
        Self { client, leader, followers, doors }
    }

    fn send_to(&self, door: usize) {
        self.doors.iter().for_each(Proxy::sever);
        self.doors[door].accept();
    }

    /// Holds what a follower sends to the leader (requests) or gets from it (replies).
    fn hold(&self, follower: usize, frames: Match) -> Vec<Rule> {
        let links = self.followers[follower].peer_links();
        links.map(|link| link.on(frames.clone()).hold()).collect()
    }

    /// Sends a create, and waits until the first follower has it behind `ahead` other requests.
    async fn leave_behind(&self, path: &str, ahead: i64) -> Reply<Created> {
        let waiting = async || self.followers[0].metric("zk_outstanding_requests").await;
        eventually("the others are read", async || waiting().await >= ahead).await;
        let write = self.client.session().create(persistent(path));
        let has_left = || self.doors[0].count(Match::request(Frame::Create)) == 1;
        eventually("the write is read", async || has_left() && waiting().await > ahead).await;
        write
    }

    /// Releases `held`, and waits until that has raised `counter`.
    async fn until_the_leader_counts(&self, counter: &str, held: Vec<Rule>) {
        let before = self.leader.metric(counter).await;
        drop(held);
        eventually(counter, async || self.leader.metric(counter).await > before).await;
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
    let forwards = it.hold(0, Match::requests());
    let first = it.leave_behind("/first", 0).await;

    // The first connection is that of the session which drains the server.
    let hello = it.doors[1].on(Match::request(Frame::Connect)).skip(1).hold();
    it.send_to(1);
    hello.fired().await;
    assert_eq!(verdict(&failure(first).await), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    let stranger = it.doors[1].session().unwrap().id;
    eventually("it is closed", async || it.leader.knows(stranger).await == Some(false)).await;
    let proposals = [0, 1].map(|follower| it.hold(follower, Match::replies()));
    it.until_the_leader_counts("zk_proposal_count", forwards).await;
    it.until_the_leader_counts("zk_revalidate_count", vec![hello]).await;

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
    let write = it.leave_behind(&late, 10).await;

    it.send_to(1);
    assert_eq!(verdict(&failure(write).await), (ErrorKind::ConnectionLoss, Outcome::Unknown));
    session.barrier().await.unwrap();
    assert_eq!(session.exists(&late).await.unwrap(), None);

    // It returns under another address, as it may to a host with IPv4 and IPv6.
    let hello = it.doors[2].on(Match::request(Frame::Connect)).observe();
    it.send_to(2);
    hello.fired().await;
    it.followers[0].role().await;
    drop(forwards);
    session.retry().run(|session| session.barrier()).await.unwrap();
    assert_eq!(session.exists(&late).await.unwrap(), None);
    drop(backlog);
}
