//! `cargo xtask bench --partitions`: what it costs when workers join or leave a partitioner.
//!
//! Java has no such recipe, so this compares sizes instead of clients. All workers run in this process,
//! each with a session of its own.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use curator_recipes::Curator;
use curator_recipes::partitions::Partitioner;
use curator_test::ZooKeeper;
use futures::future::try_join_all;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::Result;
use crate::stage::FULL_SPEED;

/// How many partitions each worker owns now, and how often any worker has gained a partition.
#[derive(Default)]
struct Shares {
    owned: Vec<u32>,
    gained: u32,
}

struct Fleet {
    server: ZooKeeper,
    path: String,
    partitions: u32,
    shares: watch::Sender<Shares>,
    running: Vec<(oneshot::Sender<()>, JoinHandle<curator_recipes::Result<()>>)>,
}

pub(crate) async fn run(folder: &Path) -> Result {
    let builder = ZooKeeper::builder().stock_timing().data_in(folder);
    let flags = FULL_SPEED.into_iter().chain(["-Xms1g", "-Xmx1g"]);
    let server = flags.fold(builder, |builder, flag| builder.jvm_flag(flag)).try_start().await?;
    let (path, shares, running) = Default::default();
    let mut fleet = Fleet { server, path, partitions: 0, shares, running };
    println!("| Partitions | Step | Moved | Seconds | Requests for each move | MB |");
    println!("|--:|---|--:|--:|--:|--:|");
    for partitions in [1_000, 10_000] {
        (fleet.path, fleet.partitions) = (format!("/shards-{partitions}"), partitions);
        let zk = Curator::builder(fleet.server.connect_string()).connect().await?;
        Partitioner::new(&zk, &fleet.path)?.set_count(partitions).await?;
        for (step, workers) in [
            ("100 workers start", 100),
            ("One joins", 101),
            ("One leaves", 100),
            ("Ten leave", 90),
            ("Ten join", 100),
        ] {
            fleet.measure(step, workers).await?;
        }
        fleet.resize(0).await?;
    }
    Ok(())
}

impl Fleet {
    async fn measure(&mut self, step: &str, workers: usize) -> Result {
        let requests =
            async |fleet: &Self| fleet.server.server(0).metric("zk_packets_received").await;
        let (gained, before) = (self.shares.borrow().gained, requests(self).await);
        let start = Instant::now();
        self.resize(workers).await?;
        let (least, partitions) = (self.partitions / workers as u32, self.partitions);
        let is_even = |now: &Shares| {
            now.owned.iter().sum::<u32>() == partitions
                && now.owned[..workers].iter().all(|owned| (least..=least + 1).contains(owned))
        };
        let moved = self.shares.subscribe().wait_for(is_even).await?.gained - gained;
        let seconds = start.elapsed().as_secs_f64();
        // The watches and the clean-up that follow a move are part of its cost.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let requests = requests(self).await - before;
        let (each, memory) = (requests as f64 / f64::from(moved), resident_mb()?);
        println!("| {partitions} | {step} | {moved} | {seconds:.2} | {each:.1} | {memory} |");
        Ok(())
    }

    async fn resize(&mut self, workers: usize) -> Result {
        let leaving = self.running.split_off(workers.min(self.running.len()));
        let tasks: Vec<_> = leaving.into_iter().map(|(_stop, task)| task).collect();
        try_join_all(tasks).await?.into_iter().collect::<curator_recipes::Result<()>>()?;
        self.shares.send_modify(|shares| shares.owned.resize(workers.max(shares.owned.len()), 0));
        for index in self.running.len()..workers {
            let (stop, stopped) = oneshot::channel();
            let (servers, path) = (self.server.connect_string(), self.path.clone());
            let task = tokio::spawn(work(servers, path, index, self.shares.clone(), stopped));
            self.running.push((stop, task));
        }
        Ok(())
    }
}

async fn work(
    servers: String,
    path: String,
    index: usize,
    shares: watch::Sender<Shares>,
    mut stopped: oneshot::Receiver<()>,
) -> curator_recipes::Result<()> {
    let zk = Curator::builder(servers).connect().await?;
    let mut worker = Partitioner::new(&zk, path)?.worker(format!("w{index}")).await?;
    loop {
        let partition = tokio::select! {
            _ = &mut stopped => break,
            Some(partition) = worker.next() => partition,
        };
        shares
            .send_modify(|it| (it.owned[index], it.gained) = (it.owned[index] + 1, it.gained + 1));
        let shares = shares.clone();
        tokio::spawn(async move {
            _ = partition.handover_requested().await;
            shares.send_modify(|it| it.owned[index] -= 1);
        });
    }
    worker.close().await?;
    zk.close().await;
    Ok(())
}

fn resident_mb() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim().trim_end_matches("kB").trim().parse::<u64>()? / 1024)
}
