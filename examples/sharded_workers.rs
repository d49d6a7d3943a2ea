//! One worker of a sharded service. Start several, and stop any with SIGTERM or Ctrl-C.
//!
//! `CURATOR_CONNECT=HOST:PORT cargo run -p tests --example sharded_workers -- NAME PARTITIONS`
//!
//! `CURATOR_SESSION_TIMEOUT`, such as `10s`, says how soon the partitions of a dead worker move.

use std::time::{Duration, SystemTime};

use curator_recipes::partitions::{Partition, Partitioner};
use curator_recipes::{BoxError, Curator};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, count] = &arguments[..] else { return Err("give NAME and PARTITIONS".into()) };
    let count = count.parse().map_err(|_| "PARTITIONS must be a number")?;
    let servers =
        std::env::var("CURATOR_CONNECT").map_err(|_| "set CURATOR_CONNECT to HOST:PORT")?;
    let timeout = match std::env::var("CURATOR_SESSION_TIMEOUT") {
        Ok(text) => humantime::parse_duration(text.trim())
            .map_err(|cause| format!("CURATOR_SESSION_TIMEOUT: {cause}"))?,
        Err(_) => Duration::from_secs(10),
    };
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let zk = Curator::builder(servers).session_timeout(timeout).connect().await?;
    serve(&zk, name, count, shutdown, |line| println!("{line}")).await
}

async fn serve(
    zk: &Curator,
    name: &str,
    count: u32,
    shutdown: impl Future,
    say: impl Fn(String) + Clone + Send + 'static,
) -> Result<(), BoxError> {
    let shards = Partitioner::new(zk, "/examples/shards")?;
    shards.set_count(count).await?;
    let (mut worker, mut owned) = (shards.worker(name).await?, JoinSet::new());
    tokio::pin!(shutdown);
    loop {
        tokio::select! {
            _ = &mut shutdown => break,
            Some(partition) = worker.next() => drop(owned.spawn(own(partition, say.clone()))),
            Some(_) = owned.join_next() => {}
        }
    }
    let left = worker.close().await;
    owned.join_all().await;
    zk.close().await;
    Ok(left?)
}

/// Counts how many owners the partition has had. A real worker would resume from the checkpoint.
async fn own(partition: Partition, say: impl Fn(String)) {
    let report = move |change, name: &str| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        say(format!("{} {change} {name}", now.as_micros()));
    };
    report("own", partition.name());
    let work = async {
        let checkpoint = partition.checkpoint().await?.unwrap_or_default();
        let owners: u64 = String::from_utf8_lossy(&checkpoint).parse().unwrap_or(0);
        partition.handover_requested().await?;
        partition.set_checkpoint((owners + 1).to_string()).await
    };
    // The work stops as soon as the partition is lost, which is before anybody else can gain it.
    if let Err(error) = partition.run_fallible(work).await {
        eprintln!("partition {}: {error}", partition.name());
    }
    report("drop", partition.name());
}

#[tokio::test]
async fn the_lines_of_two_workers_show_one_owner_at_a_time() {
    use std::sync::{Arc, Mutex};
    let (server, lines) =
        (curator_test::ZooKeeper::shared().await, Arc::new(Mutex::new(Vec::new())));
    let count = || lines.lock().unwrap().len();
    let run = async |name: &'static str, start, stop| {
        curator_test::eventually("its turn", async || count() >= start).await;
        let zk = Curator::builder(server.connect_string()).connect().await.unwrap();
        let (lines, shutdown) =
            (lines.clone(), curator_test::eventually("its end", async || count() >= stop));
        serve(&zk, name, 4, shutdown, move |line| lines.lock().unwrap().push((name, line))).await
    };
    tokio::try_join!(run("a", 0, 8), run("b", 4, 12)).unwrap();
    for partition in ["0", "1", "2", "3"] {
        let lines = lines.lock().unwrap();
        let history = lines.iter().filter_map(|(worker, line)| {
            let [time, change, name] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            assert!(time.parse::<u64>().unwrap() > 1 << 50);
            (name == partition).then(|| format!("{worker} {change}"))
        });
        assert_eq!(history.collect::<Vec<_>>(), ["a own", "a drop", "b own", "b drop"]);
    }
}
