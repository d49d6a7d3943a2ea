//! A holder stops before its successor starts, on three servers and with default client settings.

use std::env;
use std::future::pending;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use curator_recipes::guard::Lost;
use curator_recipes::leader::{LeaderLatch, LeaderObserver};
use curator_recipes::{ErrorKind, SessionEnd};
use curator_test::{Probe, Process, Server};
use futures::{FutureExt, StreamExt};

use super::mutex::lock;
use super::*;
use crate::turn::Turn;

/// Cuts off the only server that the holder knows.
async fn check_cut_off(turn: &Turn, server: Server<'_>) {
    let holder = turn.client(server.connect_string()).await;
    let fault = async {
        let mut probe = Probe::connect(server.address()).await.unwrap();
        server.isolate();
        assert!(probe.data("/").await.is_ok(), "the server still answers");
    };
    check_told_first(&holder, &turn.client_avoiding(server).await, fault).await;
}

/// Checks that after `fault` the holder's work has been dropped by the time that a rival holds.
async fn check_told_first(holder: &Curator, rival: &Curator, fault: impl Future<Output = ()>) {
    let guard = Arc::new(lock(holder).await.unwrap());
    let working = guard.clone();
    let work = tokio::spawn(async move { working.run(pending::<()>()).await });
    let rival =
        tokio::spawn(lock(rival).map(move |taken| taken.map(|taken| (taken, work.now_or_never()))));
    // On a machine that stands still, the holder may have lapsed already.
    eventually("the rival waits", async || {
        rival.is_finished() || participants(holder, PATH).await.unwrap().len() == 2
    })
    .await;
    fault.await;
    let (successor, work) = granted(rival).await;
    assert_eq!(work.expect("both were at work").unwrap(), Err(Lost::Lapsed));
    assert!(!guard.is_held() && successor.fencing_token() > guard.fencing_token());
}

/// CURATOR-460
#[tokio::test]
async fn a_holder_whose_link_goes_silent_is_told_first() {
    let turn = Turn::with_short_sessions().await;
    let proxy = turn.servers.follower().await.proxy();
    let holder = turn.client(proxy.connect_string()).await;
    let rival = turn.client(turn.servers.connect_string()).await;
    check_told_first(&holder, &rival, async { proxy.silence() }).await;
}

#[tokio::test]
async fn a_holder_on_a_follower_that_is_cut_off_is_told_first() {
    let turn = Turn::with_short_sessions().await;
    check_cut_off(&turn, turn.servers.follower().await).await;
}

#[tokio::test]
async fn a_holder_on_a_leader_that_is_cut_off_is_told_first() {
    let turn = Turn::with_short_sessions().await;
    check_cut_off(&turn, turn.servers.leader().await).await;
}

#[tokio::test]
async fn a_holder_is_told_when_its_node_is_deleted_or_its_session_closed() {
    let turn = Turn::with_long_sessions().await;
    let server = turn.servers.follower().await;
    let (holder, rival) =
        (turn.client(server.connect_string()).await, turn.client_avoiding(server).await);

    let guard = lock(&holder).await.unwrap();
    let waiter = enqueue(&rival, lock(&rival)).await;
    rival.delete(node_of(&guard)).await.unwrap();
    assert_eq!(within("the holder is told", guard.lost()).await, Lost::NodeDeleted);
    drop(granted(waiter).await);

    let (guard, session) = (lock(&holder).await.unwrap(), holder.session());
    let waiter = enqueue(&rival, lock(&rival)).await;
    turn.servers.expire_session(session.id().unwrap().0, &session.password().unwrap()).await;
    // Either reason is the server's word. The lease alone would have said `Lapsed`.
    let lost = within("the holder is told", guard.lost()).await;
    assert!(matches!(lost, Lost::SessionEnded(SessionEnd::Expired) | Lost::NodeDeleted), "{lost}");
    drop(granted(waiter).await);
}

#[tokio::test]
async fn a_rolling_restart_changes_no_leader() {
    let turn = Turn::with_long_sessions().await;
    let client = async || turn.client(turn.servers.connect_string()).await;
    let (first, second) = (client().await, client().await);
    let leadership = LeaderLatch::new(&first, PATH).unwrap().id("first").lead().await.unwrap();
    let rival = LeaderLatch::new(&second, PATH).unwrap().id("second").start();
    until_queued(&second, PATH, 2).await;
    let before = participants(&second, PATH).await.unwrap();
    let mut leaders = LeaderObserver::new(&client().await, PATH).unwrap().changes();
    assert_eq!(leaders.next().await.unwrap().unwrap().unwrap().id(), "first");

    for server in turn.servers.servers() {
        server.restart().await;
        let write = leadership.transaction().create(format!("/after-{}", server.index()), "");
        write.commit_once().await.unwrap();
        assert!(leadership.is_held() && !rival.is_leader());
    }
    assert_eq!(participants(&second, PATH).await.unwrap(), before);
    leadership.release().await.unwrap();
    let next = within("the observer hears", leaders.next()).await;
    assert_eq!(next.unwrap().unwrap().unwrap().id(), "second");
}

/// The test runs itself again as the holder, with this variable set to a connect string.
const HOLDER_AT: &str = "CURATOR_TEST_PAUSED_HOLDER_AT";

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_holder_that_was_stopped_past_its_timeout_knows_at_once() {
    if let Ok(connect_string) = env::var(HOLDER_AT) {
        return hold_until_asked(connect_string).await;
    }
    let turn = Turn::with_short_sessions().await;
    let rival = turn.client(turn.servers.connect_string()).await;
    // So short a session gives a slow server up, and must then be free to repeat the write.
    rival.create("/data").data("untouched").with_parents().idempotent().await.unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--nocapture", "a_holder_that_was_stopped_past_its_timeout_knows_at_once"]);
    command.env(HOLDER_AT, turn.servers.connect_string() + &turn.namespace);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = Process::spawn(command).unwrap();
    let (mut input, output) = holder.take_pipes().unwrap();
    let lines = BufReader::new(output).lines().map(Result::unwrap);
    let mut reports = lines.filter_map(|line| Some(line.split_once("holder: ")?.1.to_owned()));

    assert_eq!(reports.next().unwrap(), "holding");
    holder.pause();
    let _successor = within("the rival acquires", lock(&rival)).await.unwrap();
    writeln!(input).unwrap();
    holder.resume();
    assert_eq!(reports.next().unwrap(), format!("false {:?}", Some(ErrorKind::GuardLost)));
    assert_eq!(rival.get("/data").await.unwrap().data, "untouched");
}

async fn hold_until_asked(connect_string: String) {
    let zk = Curator::builder(connect_string).connect().await.unwrap();
    let guard = within("the lock is free", lock(&zk)).await.unwrap();
    println!("holder: holding");
    // The runtime's worker keeps the session alive meanwhile.
    io::stdin().read_line(&mut String::new()).unwrap();
    let is_held = guard.is_held();
    let written = guard.transaction().set("/data", "stale").commit().await;
    println!("holder: {is_held} {:?}", written.err().map(|error| error.kind()));
}
