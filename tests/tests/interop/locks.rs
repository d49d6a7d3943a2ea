//! Every lock and election is shared with Java Curator, each side holding in turn.

use std::future::pending;
use std::pin::pin;

use curator_recipes::guard::Guard;
use curator_recipes::leader::{LeaderLatch, LeaderObserver, LeaderSelector};
use curator_recipes::locks::{
    KeyedLocks, MultiLock, Mutex, RwLock, Semaphore, SemaphoreMutex, participants, revoke,
};
use curator_recipes::values::SharedCount;
use curator_recipes::{Curator, Result};
use curator_test::{Direction, Op, Proxy, ZooKeeper, eventually, pending_until, within};
use futures::StreamExt;
use tests::JavaPeer;
use tokio::sync::{MutexGuard, OnceCell, oneshot};

use crate::values::round_trips;

/// A Rust client and the Java peer, on a path of their own.
struct Pair {
    zk: Curator,
    java: MutexGuard<'static, JavaPeer>,
    /// Carries Java's session, and so shows when Java has begun to wait.
    java_link: &'static Proxy,
    path: String,
}

impl Pair {
    async fn new() -> Self {
        static JAVA: OnceCell<(tokio::sync::Mutex<JavaPeer>, Proxy)> = OnceCell::const_new();
        let server = ZooKeeper::shared().await;
        let start = async || {
            let link = server.proxy();
            (JavaPeer::start("LockPeer", &[&link.connect_string()]).await.into(), link)
        };
        let (java, java_link) = JAVA.get_or_init(start).await;
        let java = java.lock().await;
        let zk = Curator::builder(server.connect_string()).connect().await.expect("a session");
        Self { zk, java, java_link, path: server.unique_path() }
    }

    /// Has Java use `recipe` on the path from now on.
    async fn choose(&mut self, recipe: &str, arguments: &[&str]) {
        self.java.call(&[&[recipe, &self.path], arguments].concat()).await;
    }

    async fn until_somebody_waits(&self) {
        let waits = async || {
            let all = participants(&self.zk, &self.path).await.expect("a listing");
            all.iter().any(|one| !one.is_holder)
        };
        eventually("somebody waits", waits).await;
    }

    /// Java asks, and waits.
    async fn java_queues(&mut self) {
        self.java.send(&["acquire"]);
        self.until_somebody_waits().await;
        self.assert_java_waits().await;
    }

    /// Checks that Java does not get the lock, but sets a watch on the path and then does nothing.
    async fn assert_java_waits(&mut self) {
        let Self { zk, java, java_link, path } = self;
        let is_watching = async || {
            let mut frames = java_link.frames();
            frames.retain(|it| it.path().is_some_and(|it| it.starts_with(&**path)));
            frames.retain(|it| !matches!(it.op, Op::RemoveWatches | Op::CheckWatches));
            // The last byte of a read says whether it sets a watch.
            matches!(&frames[..], [.., request, reply]
                if matches!(request.op, Op::Exists | Op::GetData | Op::GetChildren)
                    && request.direction == Direction::ToServer
                    && request.body.ends_with(&[1])
                    && reply.xid == request.xid)
        };
        let has_settled = async {
            // The first wait lets the event of our last write reach Java, and the second lets Java
            // act on the reply to its read.
            for _ in 0..2 {
                round_trips(zk).await;
                eventually("Java watches", is_watching).await;
            }
        };
        pending_until("Java waits for its turn", java.answer(), has_settled).await;
    }

    /// Checks that `take` waits while Java holds and runs `commands`. Then Java releases. Returns
    /// the guard and the commands' answers.
    async fn take_over<G>(
        &mut self,
        take: impl Future<Output = Result<G>>,
        commands: &[&str],
    ) -> (G, Vec<String>) {
        let mut take = pin!(take);
        let java_holds = async {
            self.until_somebody_waits().await;
            let mut answers = Vec::new();
            for command in commands {
                answers.push(self.java.call(&[command]).await);
            }
            round_trips(&self.zk).await;
            answers
        };
        let answers = pending_until("Java is about to release", &mut take, java_holds).await;
        self.java.call(&["release"]).await;
        (within("Rust takes over", take).await.expect("a guard"), answers)
    }

    /// Rust holds, then Java, then Rust again, and each waits for the other.
    async fn take_turns<G: Into<Guard>>(&mut self, take: impl AsyncFn() -> Result<G>) {
        let guard = within("Rust holds", take()).await.expect("a guard").into();
        self.java_queues().await;
        guard.release().await.expect("a release");
        self.java.answer().await;
        let (guard, _) = self.take_over(take(), &[]).await;
        guard.into().release().await.expect("a release");
    }
}

#[tokio::test]
async fn a_mutex_is_shared() {
    let mut pair = Pair::new().await;
    let mutex = Mutex::new(&pair.zk, &pair.path).unwrap();
    pair.choose("mutex", &[]).await;
    pair.take_turns(async || mutex.lock().await).await;
}

#[tokio::test]
async fn the_lock_of_a_plain_key_is_shared() {
    let mut pair = Pair::new().await;
    let locks = KeyedLocks::new(&pair.zk, &pair.path).unwrap();
    pair.path.push_str("/müller-17.v2");
    pair.choose("mutex", &[]).await;
    pair.take_turns(async || locks.lock("müller-17.v2").await).await;
}

#[tokio::test]
async fn readers_and_writers_are_shared() {
    let mut pair = Pair::new().await;
    let lock = RwLock::new(&pair.zk, &pair.path).unwrap();
    pair.choose("write", &[]).await;
    pair.take_turns(async || lock.write().await).await;
    pair.take_turns(async || lock.read().await).await;
    pair.choose("read", &[]).await;
    pair.take_turns(async || lock.write().await).await;

    let _first = lock.read().await.unwrap();
    assert_eq!(pair.java.call(&["try"]).await, "true");
    assert!(lock.try_read().await.unwrap().is_some());
    pair.java.call(&["release"]).await;
}

#[tokio::test]
async fn a_downgrade_on_either_side_keeps_the_others_writer_out() {
    let mut pair = Pair::new().await;
    let lock = RwLock::new(&pair.zk, &pair.path).unwrap();
    pair.choose("write", &[]).await;
    let writing = lock.write().await.unwrap();
    pair.java_queues().await;
    let reading = writing.downgrade().await.unwrap();
    pair.assert_java_waits().await;
    drop(reading);
    pair.java.answer().await;

    let (writing, _) = pair.take_over(lock.write(), &["downgrade"]).await;
    pair.choose("read", &[]).await;
    pair.java_queues().await;
    let _reading = writing.downgrade().await.unwrap();
    pair.java.answer().await;
    pair.java.call(&["release"]).await;
}

#[tokio::test]
async fn permits_are_shared_under_a_fixed_limit_and_a_count() {
    let mut pair = Pair::new().await;
    let fixed = Semaphore::new(&pair.zk, &pair.path, 3).unwrap();
    pair.choose("semaphore", &["3", "2"]).await;
    pair.take_turns(async || fixed.acquire(2).await).await;

    let limit_path = format!("{}-limit", pair.path);
    let limit = SharedCount::start(&pair.zk, &limit_path, 1).await.unwrap();
    let shared = Semaphore::with_shared_limit(&pair.zk, &pair.path, limit.clone()).unwrap();
    pair.choose("shared-semaphore", &[&limit_path, "1"]).await;
    pair.take_turns(async || shared.acquire(1).await).await;
    let _ours = shared.acquire(1).await.unwrap();
    pair.java_queues().await;
    limit.set(2).await.unwrap();
    pair.java.answer().await;
    assert!(shared.try_acquire(1).await.unwrap().is_none());
    pair.java.call(&["release"]).await;
}

#[tokio::test]
async fn a_semaphore_mutex_is_shared() {
    let mut pair = Pair::new().await;
    let mutex = SemaphoreMutex::new(&pair.zk, &pair.path).unwrap();
    pair.choose("semaphore-mutex", &[]).await;
    pair.take_turns(async || mutex.lock().await).await;
}

#[tokio::test]
async fn a_multi_lock_is_shared() {
    let mut pair = Pair::new().await;
    let second = format!("{}-second", pair.path);
    let multi = MultiLock::new(&pair.zk).mutex(&second).unwrap().mutex(&pair.path).unwrap();
    pair.choose("multi", &[&second]).await;
    pair.take_turns(async || multi.lock().await).await;
}

#[tokio::test]
async fn each_side_hears_the_others_revocation() {
    let mut pair = Pair::new().await;
    pair.choose("revocable", &[]).await;
    pair.java.call(&["acquire"]).await;
    let holder = participants(&pair.zk, &pair.path).await.unwrap().remove(0);
    assert!(revoke(&pair.zk, &holder.node).await.unwrap());
    pair.java.call(&["await-revocation"]).await;
    pair.java.call(&["release"]).await;

    let guard = Mutex::new(&pair.zk, &pair.path).unwrap().lock().await.unwrap();
    pair.choose("revoke-holder", &[]).await;
    within("Rust hears", guard.revocation_requested()).await.unwrap();
}

#[tokio::test]
async fn a_latch_is_shared_and_each_side_sees_the_others_id() {
    let mut pair = Pair::new().await;
    let latch = LeaderLatch::new(&pair.zk, &pair.path).unwrap().id("rüst");
    pair.choose("latch", &[]).await;
    pair.take_turns(async || latch.lead().await).await;

    pair.java.call(&["acquire"]).await;
    let mut leaders = LeaderObserver::new(&pair.zk, &pair.path).unwrap().changes();
    assert_eq!(leaders.next().await.unwrap().unwrap().unwrap().id(), "java");
    let (_leadership, seen) = pair.take_over(latch.lead(), &["participants"]).await;
    assert_eq!(seen, ["*java,rüst"]);
    assert_eq!(leaders.next().await.unwrap().unwrap().unwrap().id(), "rüst");
}

#[tokio::test]
async fn a_selector_is_shared_and_each_side_sees_the_others_id() {
    let mut pair = Pair::new().await;
    let selector = LeaderSelector::new(&pair.zk, &pair.path).unwrap().id("rüst");
    pair.choose("selector", &[]).await;
    let (started, leading) = oneshot::channel();
    let term = selector.run_once(async |_| {
        started.send(()).unwrap();
        pending::<()>().await;
    });
    tokio::select! {
        _ = term => panic!("the term ended"),
        () = async { leading.await.unwrap(); pair.java_queues().await } => {}
    }
    pair.java.answer().await;
    assert_eq!(selector.leader().await.unwrap().unwrap().id(), "java");
    let ((), seen) = pair.take_over(selector.run_once(async |_| ()), &["participants"]).await;
    assert_eq!(seen, ["*java,rüst"]);
}

#[tokio::test]
async fn a_java_selector_succeeds_a_leader_that_has_published() {
    let mut pair = Pair::new().await;
    let selector = LeaderSelector::new(&pair.zk, &pair.path).unwrap().publishing();
    pair.choose("selector", &[]).await;
    let term = selector.run_once(async |term| {
        pair.java_queues().await;
        term.publish("ready").await.unwrap();
        pair.assert_java_waits().await;
    });
    term.await.unwrap();
    pair.java.answer().await;
    pair.java.call(&["release"]).await;
}

/// Java's latch does not watch its predecessor again after a change of data. That is why our latch
/// publishes only if it is asked to with `publishing`.
#[tokio::test]
async fn a_java_latch_misses_its_turn_after_a_leader_has_published() {
    let mut pair = Pair::new().await;
    let latch = LeaderLatch::new(&pair.zk, &pair.path).unwrap().publishing();
    let term = latch.lead().await.unwrap();
    pair.choose("start-latch", &[]).await;
    let server = ZooKeeper::shared().await;
    let both_watch = async || server.watches_under(&pair.path).await.len() == 2;
    eventually("both watch the leader", both_watch).await;
    term.publish("ready").await.unwrap();
    term.release().await.unwrap();
    assert_eq!(latch.leader().await.unwrap().unwrap().id(), "java");
    assert_eq!(pair.java.call(&["leads"]).await, "false");
    pair.java.call(&["release"]).await;
}
