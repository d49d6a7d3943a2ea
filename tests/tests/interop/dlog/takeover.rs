//! Each side takes a stream over from the other, wherever that one has stopped.
//!
//! The first writer, the *victim*, writes, rolls, writes again and closes. A proxy holds it just
//! before or just after one of its writes to ZooKeeper, and its lock's node is deleted. To the
//! successor it then looks dead. Once the successor is done, the victim is released, which must do
//! no harm either.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use curator_test::{BookKeeper, Match, Op, PATIENCE, Proxy, Rule, ZooKeeper, eventually, within};
use futures::StreamExt;
use ledger_client::dlog::{DlogError, Start};
use ledger_client::{DigestType, Error};

use super::{Pair, connect, lines, next, start_java, write};

fn writes(frames: Match) -> Match {
    frames
        .when(|frame| matches!(frame.op, Op::Multi | Op::Create | Op::SetData | Op::Delete))
        // Quorum syncs and the drawing of ledger ids change nothing that a successor looks at.
        .when(|frame| frame.paths.iter().any(|path| path != "/" && !path.contains("idgen")))
}

/// Holds the write number `step / 2`: its request if `step` is even, and else its reply.
fn stop_at(proxy: &Proxy, step: usize) -> Rule {
    proxy.clear_frames();
    let frames = if step.is_multiple_of(2) { Match::requests() } else { Match::replies() };
    proxy.on(writes(frames)).skip(step / 2).hold()
}

/// Checks that the steps covered every kind of write that a victim makes. Call it after the first
/// victim that ran to its end.
fn assert_every_write(proxy: &Proxy, steps: usize) {
    let count = |part| proxy.count(writes(Match::requests()).path_contains(part));
    let counts = ["/lock/", "/allocation", "/L", "/inprogress_", "/logrecs_"].map(count);
    assert!(counts.iter().all(|count| *count >= 2) && steps >= 24, "{counts:?} in {steps} steps");
}

impl Pair {
    /// Moves both clients to a new stream, and gives its name.
    async fn begin_step(&mut self, step: usize) -> String {
        let name = format!("s{step}");
        self.java.call(&["use", &name]).await;
        self.stream = self.namespace.stream(&name).unwrap();
        self.stream.create().await.unwrap();
        name
    }

    /// A URI under which a Java victim finds the same streams. Java keeps each URI's binding.
    async fn uri_through(&self, proxy: &Proxy) -> String {
        let (hosts, root) = (proxy.connect_string(), BookKeeper::shared().await.root());
        let binding =
            format!("1\nBKDL\n{{\"1\":{{\"str\":\"{hosts}\"}},\"2\":{{\"str\":\"{root}\"}}}}");
        let path = self.namespace.path();
        self.namespace.ledgers().zookeeper().set(path, binding).await.unwrap();
        format!("distributedlog://{hosts}{path}")
    }

    /// Deletes the lock's nodes, as the end of their sessions would.
    async fn break_lock(&self) {
        let (zk, lock) = (self.namespace.ledgers().zookeeper(), "<default>/lock");
        let lock = format!("{}/{lock}", self.stream.path());
        for name in zk.children(&lock).await.unwrap().names {
            zk.delete(format!("{lock}/{name}")).await.unwrap();
        }
    }

    /// Checks that both sides read the same records, and that these include every acknowledged
    /// record.
    async fn assert_keeps(&mut self, acknowledged: &[String], step: usize) {
        let all = lines(self.stream.read(Start::Oldest)).await;
        let is_kept = acknowledged.iter().all(|line| all.contains(line));
        assert!(is_kept, "at step {step}, {all:?} lacks some of {acknowledged:?}");
        self.assert_holds(&all).await;
    }
}

#[tokio::test]
async fn we_go_on_after_java_is_stopped_at_each_step() {
    let (mut pair, proxy) = (Pair::new().await, ZooKeeper::shared().await.proxy());
    let through_proxy = pair.uri_through(&proxy).await;
    for step in 0.. {
        let name = pair.begin_step(step).await;
        let rule = stop_at(&proxy, step);
        pair.java.call(&["live", &through_proxy, &name]).await;
        let is_over = async || rule.has_fired() || pair.java.call(&["is-alive"]).await == "false";
        eventually("the victim stops", is_over).await;
        if !rule.has_fired() {
            assert_eq!(pair.lines(&["acknowledged"]).await[2], "2:0:0 3 victim");
            return assert_every_write(&proxy, step);
        }
        pair.break_lock().await;
        let writer = pair.stream.writer().await.unwrap();
        let mut acknowledged = pair.lines(&["acknowledged"]).await;
        acknowledged.push(format!("{} 9 heir", writer.append_as(9, "heir").await.unwrap()));
        writer.close().await.unwrap();
        pair.assert_keeps(&acknowledged, step).await;

        rule.release();
        eventually("the victim ends", async || pair.java.call(&["is-alive"]).await == "false")
            .await;
        acknowledged.extend(pair.lines(&["acknowledged"]).await);
        pair.assert_keeps(&acknowledged, step).await;
    }
}

#[tokio::test]
async fn java_that_is_paused_as_it_drops_an_empty_segment_does_not_drop_ours() {
    let (mut pair, proxy) = (Pair::new().await, ZooKeeper::shared().await.proxy());
    let (through_proxy, name) = (pair.uri_through(&proxy).await, pair.begin_step(0).await);
    // A writer has died right after it began the first segment.
    let bk = pair.namespace.ledgers().clone();
    let empty = bk.create_ledger().digest(DigestType::Crc32).await.unwrap();
    let list = format!("{}/<default>/ledgers", pair.stream.path());
    let node = format!("{list}/inprogress_{:018}", 1);
    bk.zookeeper().create(&node).data(format!("5;{};1;1;0;0;-1", empty.id())).await.unwrap();
    bk.zookeeper().set(&list, "1").await.unwrap();

    let paused = proxy.on(Match::request(Op::Delete).path_contains("/L")).hold();
    pair.java.call(&["live", &through_proxy, &name]).await;
    paused.fired().await;
    pair.break_lock().await;
    let writer = pair.stream.writer().await.unwrap();
    let mut all = vec![write(&writer, "heir").await.unwrap()];
    paused.release();
    eventually("the victim ends", async || pair.java.call(&["is-alive"]).await == "false").await;
    assert!(proxy.count(Match::request(Op::Multi).path_contains(&node)) > 0);
    pair.assert_holds(&all).await;

    // Java recovers our segment under the name that it has.
    pair.break_lock().await;
    pair.java.call(&["open"]).await;
    all.extend(pair.lines(&["write", "9", "java"]).await);
    pair.java.call(&["close"]).await;
    pair.assert_holds(&all).await;
}

#[tokio::test]
async fn java_goes_on_after_we_are_stopped_at_each_step() {
    let (mut pair, proxy) = (Pair::new().await, ZooKeeper::shared().await.proxy());
    let through_proxy = connect(&pair.uri, &proxy.connect_string()).await.unwrap();
    for step in 0.. {
        let name = pair.begin_step(step).await;
        let (stream, told) =
            (through_proxy.stream(&name).unwrap(), Arc::new(Mutex::new(Vec::new())));
        let (rule, its_told) = (stop_at(&proxy, step), told.clone());
        let mut victim = tokio::spawn(async move {
            let writer = stream.writer().await?;
            for _ in 0..2 {
                let line = write(&writer, "victim").await?;
                its_told.lock().unwrap().push(line);
                writer.roll().await?;
            }
            writer.close().await
        });
        tokio::select! {
            _ = rule.fired() => {}
            ended = &mut victim => {
                ended.unwrap().unwrap();
                return assert_every_write(&proxy, step);
            }
        }
        pair.break_lock().await;
        pair.java.call(&["open"]).await;
        let mut acknowledged = told.lock().unwrap().clone();
        acknowledged.extend(pair.lines(&["write", "9", "heir"]).await);
        pair.java.call(&["close"]).await;
        pair.assert_keeps(&acknowledged, step).await;

        rule.release();
        if let Err(error) = within("the victim ends", victim).await.unwrap() {
            assert!(error.is_fenced(), "at step {step}: {error}");
        }
        acknowledged.extend(told.lock().unwrap().clone());
        pair.assert_keeps(&acknowledged, step).await;
    }
}

#[tokio::test]
async fn the_lock_keeps_out_the_other_side_and_passes_to_it() {
    let mut pair = Pair::new().await;
    pair.java.call(&["open"]).await;
    let mut all = pair.lines(&["write", "1", "java"]).await;
    let refusal = pair.stream.writer().deadline(Duration::ZERO).await.unwrap_err();
    let Error::Dlog(DlogError::Locked { holder, .. }) = refusal else { panic!("{refusal}") };
    assert_eq!(holder, "java_peer%2F1");

    let (zk, lock) = (pair.namespace.ledgers().zookeeper().clone(), "<default>/lock");
    let lock = format!("{}/{lock}", pair.stream.path());
    let is_queued = async || zk.children(&lock).await.unwrap().names.len() == 2;
    let waiting = tokio::spawn(pair.stream.writer().deadline(PATIENCE).into_future());
    eventually("we wait for the lock", is_queued).await;
    all.extend(pair.lines(&["write", "2", "java"]).await);
    pair.java.call(&["close"]).await;
    let writer = waiting.await.unwrap().unwrap();
    all.push(write(&writer, "rust").await.unwrap());
    writer.roll().await.unwrap();

    let refusal = pair.java.try_call(&["open"]).await.unwrap_err();
    let holder = pair.stream.info().await.unwrap().writer.unwrap();
    assert!(refusal.contains("OwnershipAcquireFailed") && refusal.contains(&holder), "{refusal}");
    pair.turn_to("s", &["lockTimeoutSeconds=60"]).await;
    pair.java.send(&["open"]);
    eventually("Java waits for the lock", is_queued).await;
    writer.close().await.unwrap();
    pair.java.answer().await;
    all.extend(pair.lines(&["write", "4", "java"]).await);
    pair.java.call(&["close"]).await;
    pair.assert_holds(&all).await;
}

#[tokio::test]
async fn a_killed_jvm_leaves_records_that_are_announced_and_then_recovered() {
    let mut victim = start_java().await;
    let mut pair = Pair::new().await;
    victim.call(&["connect", &pair.uri, "s", "compressionType=lz4"]).await;
    victim.call(&["open"]).await;
    let first = victim.call(&["write", "1", "a"]).await;
    let last = victim.call(&["set", "2", "LZ4", "b", "c"]).await;
    victim.process().kill();
    let mut all: Vec<_> = first.lines().chain(last.lines()).map(str::to_owned).collect();

    let (mut read, mut tail) = (pair.stream.read(Start::Oldest), pair.stream.tail(Start::Oldest));
    assert_eq!([next(&mut read).await, next(&mut tail).await], [first.as_str(); 2]);
    let error = read.next().await.unwrap().unwrap_err();
    assert!(matches!(error, Error::Dlog(DlogError::Unconfirmed { .. })), "{error}");
    assert_eq!(lines(pair.stream.read_confirmed(Start::Oldest)).await, all[..1]);

    pair.break_lock().await;
    let writer = pair.stream.writer().await.unwrap();
    assert_eq!(writer.last_txid(), 2);
    all.push(write(&writer, "d").await.unwrap());
    for line in &all[1..] {
        assert_eq!(&next(&mut tail).await, line);
    }
    writer.close().await.unwrap();
    pair.assert_holds(&all).await;
}
