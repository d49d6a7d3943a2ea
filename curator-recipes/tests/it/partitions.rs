//! Workers that share partitions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use curator_recipes::guard::{FencingToken, Lost};
use curator_recipes::partitions::{Partition, Partitioner, Worker, WorkerBuilder};
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Match, Op, eventually, within};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::support::Site;

/// Who owns what, as the workers themselves say. It panics at two owners or a stale checkpoint.
#[derive(Clone, Default)]
struct Board(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    owners: BTreeMap<String, (String, Arc<Partition>)>,
    tokens: BTreeMap<String, FencingToken>,
    gains: usize,
}

struct Running {
    stop: oneshot::Sender<bool>,
    task: JoinHandle<()>,
}

impl Running {
    async fn leave(self, restarts: bool) {
        self.stop.send(restarts).unwrap();
        within("the worker leaves", self.task).await.unwrap();
    }
}

impl Board {
    async fn start(&self, name: &str, builder: WorkerBuilder) -> Running {
        let (stop, mut stopped) = oneshot::channel();
        let (board, name, mut worker) = (self.clone(), name.to_owned(), builder.await.unwrap());
        let task = tokio::spawn(async move {
            let mut tasks = tokio::task::JoinSet::new();
            let restarts = loop {
                tokio::select! {
                    restarts = &mut stopped => break restarts.unwrap_or(false),
                    Some(it) = worker.next() => drop(tasks.spawn(board.clone().own(name.clone(), it))),
                }
            };
            if restarts { worker.close_for_restart().await } else { worker.close().await }.unwrap();
            tasks.join_all().await;
        });
        Running { stop, task }
    }

    async fn own(self, worker: String, partition: Partition) {
        let (name, partition) = (partition.name().to_owned(), Arc::new(partition));
        let token = partition.fencing_token();
        let previous = {
            let book = &mut *self.0.lock();
            let rival = book.owners.insert(name.clone(), (worker, partition.clone()));
            assert!(rival.is_none_or(|(_, rival)| !rival.is_held()), "two own {name}");
            book.gains += 1;
            book.tokens.insert(name.clone(), token)
        };
        assert!(previous < Some(token));
        if let Ok(Some(checkpoint)) = partition.checkpoint().await {
            assert!(str::from_utf8(&checkpoint).unwrap().parse::<i64>().unwrap() < token.get());
        }
        if partition.handover_requested().await.is_ok() {
            _ = partition.set_checkpoint(token.to_string()).await;
        }
        self.0.lock().owners.retain(|_, (_, owned)| !Arc::ptr_eq(owned, &partition));
    }

    fn shares(&self) -> BTreeMap<String, Vec<String>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for (name, (worker, _)) in self.0.lock().owners.iter().filter(|it| !it.1.1.should_stop()) {
            shares.entry(worker.clone()).or_default().push(name.clone());
        }
        shares
    }

    /// Waits for shares of these sizes, in any order, and says how many partitions were gained meanwhile.
    async fn settle(&self, sizes: &[usize]) -> usize {
        let has_settled = async || {
            let mut now: Vec<_> = self.shares().values().map(Vec::len).collect();
            now.sort();
            now == sizes
        };
        eventually("the shares settle", has_settled).await;
        std::mem::take(&mut self.0.lock().gains)
    }
}

fn shards(zk: &Curator) -> Partitioner {
    Partitioner::new(zk, "/shards").unwrap()
}

#[tokio::test]
async fn a_join_and_a_leave_move_only_what_they_must_and_pass_the_checkpoint_on() {
    let (site, board) = (Site::new().await, Board::default());
    let admin = shards(&site.client().await);
    admin.set_count(64).await.unwrap();
    let start = async |name| board.start(name, shards(&site.client().await).worker(name)).await;
    let first = start("a").await;
    assert_eq!(board.settle(&[64]).await, 64);
    let second = start("b").await;
    assert_eq!(board.settle(&[32, 32]).await, 32);
    let third = start("c").await;
    assert_eq!(board.settle(&[21, 21, 22]).await, 21);
    let moved = board.shares().remove("c").unwrap();
    assert!(admin.checkpoint(&moved[0]).await.unwrap().is_some());

    // The first to join is the coordinator, so another must take its place.
    let orphans = board.shares()["a"].len();
    first.leave(false).await;
    assert_eq!(board.settle(&[32, 32]).await, orphans);

    admin.set_count(66).await.unwrap();
    assert_eq!(board.settle(&[33, 33]).await, 2);
    second.leave(false).await;
    third.leave(false).await;
    assert!(board.shares().is_empty());
}

#[tokio::test]
async fn named_partitions_follow_the_weights() {
    let (site, board) = (Site::new().await, Board::default());
    let (zk, names) = (site.client().await, ["", "acme/eu", "a\nb", "𠮷田", "..", "plain"]);
    shards(&zk).set_names(names).await.unwrap();
    let mut running = Vec::new();
    for (name, weight) in [("host/1", 1), ("host/2", 2), ("drained", 0)] {
        running.push(board.start(name, shards(&zk).worker(name).weight(weight)).await);
    }
    board.settle(&[2, 4]).await;
    assert_eq!(board.shares()["host/2"].len(), 4);
    let mut owned = board.shares().into_values().flatten().collect::<Vec<_>>();
    owned.sort();
    assert_eq!(owned, shards(&zk).names().await.unwrap());

    let refused = shards(&zk).set_count(20_001).await.unwrap_err();
    assert!(refused.to_string().contains("at most 20000"), "{refused}");
    shards(&zk).set_names(["plain"]).await.unwrap();
    board.settle(&[1]).await;
    for worker in running {
        worker.leave(false).await;
    }
}

#[tokio::test]
async fn a_worker_keeps_its_partitions_through_a_short_restart_only() {
    let (site, board) = (Site::new().await, Board::default());
    let zk = site.client().await;
    shards(&zk).set_count(8).await.unwrap();
    let stayer = board.start("a", shards(&zk).worker("a")).await;
    let start = async |grace| board.start("b", shards(&zk).worker("b").restart_grace(grace)).await;
    let long = Duration::from_secs(3600);
    let restarter = start(long).await;
    board.settle(&[4, 4]).await;
    let before = board.shares();

    restarter.leave(true).await;
    // The coordinator has seen the worker go once it has acted on this later change.
    shards(&zk).set_count(9).await.unwrap();
    shards(&zk).set_count(10).await.unwrap();
    board.settle(&[5]).await;
    let restarter = start(long).await;
    assert_eq!(board.settle(&[5, 5]).await, 5);
    assert!(before["b"].iter().all(|partition| board.shares()["b"].contains(partition)));

    restarter.leave(false).await;
    board.settle(&[10]).await;
    let restarter = start(Duration::from_millis(100)).await;
    board.settle(&[5, 5]).await;
    restarter.leave(true).await;
    board.settle(&[10]).await;
    assert_eq!(zk.children("/shards/group").await.unwrap().names, ["live-a"]);
    stayer.leave(false).await;
}

#[tokio::test]
async fn a_worker_that_was_cut_off_for_longer_than_its_grace_has_it_again_afterwards() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let _stayer = shards(&other).worker("a").await.unwrap();
    let unlucky = shards(&zk).worker("b").restart_grace(Duration::from_millis(100));
    let unlucky = unlucky.await.unwrap();
    let group_is = async |expected: &[&str]| {
        let mut names = other.children("/shards/group").await.unwrap().names;
        names.sort();
        names == expected
    };
    proxy.sever();
    site.expire(&zk).await;
    eventually("its grace runs out", async || group_is(&["live-a"]).await).await;
    proxy.accept();
    eventually("it is back", async || group_is(&["kept-b", "live-a", "live-b"]).await).await;
    unlucky.close().await.unwrap();
    assert!(group_is(&["live-a"]).await);
}

async fn gain(worker: &mut Worker) -> Partition {
    within("a partition is gained", worker.next()).await.unwrap()
}

#[tokio::test]
async fn an_owner_that_ignores_the_request_loses_the_partition_and_its_checkpoint_is_refused() {
    let zk = Site::new().await.client().await;
    shards(&zk).set_count(2).await.unwrap();
    let stubborn = shards(&zk).worker("a").handover_timeout(Duration::from_millis(200));
    let mut stubborn = stubborn.await.unwrap();
    let held = [gain(&mut stubborn).await, gain(&mut stubborn).await];
    for partition in &held {
        partition.set_checkpoint("first").await.unwrap();
    }
    let mut newcomer = shards(&zk).worker("b").await.unwrap();
    let taken = gain(&mut newcomer).await;
    let (gone, kept): (Vec<_>, Vec<_>) = held.iter().partition(|it| it.number() == taken.number());
    assert_eq!(gone[0].time_left(), Err(Lost::Released));
    assert_eq!(gone[0].set_checkpoint("late").await.unwrap_err().kind(), ErrorKind::GuardLost);
    assert_eq!(taken.checkpoint().await.unwrap().unwrap(), "first");
    assert!(!kept[0].should_stop());

    // A partition that is released without a handover request is given to the same worker again.
    let (number, token) = (taken.number(), taken.fencing_token());
    drop(taken);
    let again = gain(&mut newcomer).await;
    assert!(again.number() == number && again.fencing_token() > token);
    zk.close().await;
    assert!(within("the worker ends", newcomer.next()).await.is_none());
}

#[tokio::test]
async fn the_partitions_of_an_expired_worker_move_and_it_joins_again() {
    let (site, board) = (Site::new().await, Board::default());
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    shards(&zk).set_count(6).await.unwrap();
    let unlucky = board.start("a", shards(&zk).worker("a")).await;
    board.settle(&[6]).await;
    // An expiry from outside gives the holder no warning, so the rival starts only afterwards.
    let session = zk.session();
    site.expire(&zk).await;
    session.ended().await;
    let lucky = board.start("b", shards(&other).worker("b")).await;
    board.settle(&[3, 3]).await;
    proxy.clear_frames();

    // Partitions that do not move cost no requests, however many there are.
    shards(&other).set_count(200).await.unwrap();
    board.settle(&[100, 100]).await;
    let is_work = |frame: &curator_test::Frame| matches!(frame.op, Op::Create | Op::Delete);
    let lists_all = |frame: &curator_test::Frame| {
        frame.op == Op::GetChildren && frame.path().is_some_and(|it| it.ends_with("/owners"))
    };
    assert_eq!(proxy.count(Match::requests().when(lists_all)), 0);
    proxy.clear_frames();
    shards(&other).set_count(202).await.unwrap();
    assert_eq!(board.settle(&[101, 101]).await, 2);
    assert!(proxy.count(Match::requests().when(is_work)) <= 3);
    unlucky.leave(false).await;
    lucky.leave(false).await;
}
