//! Our ZooKeeper client and recipes, with default settings.

use std::cell::Cell;
use std::time::{Duration, Instant};

use curator_recipes::cache::{Cache, Snapshot, Status};
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::Mutex;
use curator_recipes::{Curator, Deadline};
use curator_test::{Framing, Proxy, eventually};
use futures::StreamExt;
use futures::future::try_join_all;

use super::{Harness, Meter};
use crate::workload::{Job, NODE_DATA, READS_IN_FLIGHT};
use crate::{Result, expect_eq};

/// More contenders than this share sessions.
const MOST_SESSIONS: usize = 8;

/// The least that a server with the stock tick grants.
const LEADER_SESSION_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) async fn serve(mut harness: Harness, job: Job, address: &str) -> Result {
    let connect = || Curator::builder(address).connect();
    match job {
        Job::Lock { contenders, work } => {
            let sessions =
                try_join_all((0..contenders.min(MOST_SESSIONS)).map(|_| connect())).await?;
            loop {
                lock(&mut harness, sessions.iter().cycle().take(contenders), work).await?;
            }
        }
        Job::Read => read(harness, connect().await?).await,
        Job::CacheLoad { .. } => load(harness, connect().await?).await,
        Job::CacheResync { .. } => resync(harness, connect().await?).await,
        Job::Failover { crash: false } => {
            resign(harness, [connect().await?, connect().await?]).await
        }
        Job::Failover { crash: true } => crash(harness, connect().await?, address).await,
        _ => unreachable!("{job:?} needs bookies"),
    }
}

async fn lock(
    harness: &mut Harness,
    sessions: impl Iterator<Item = &Curator>,
    work: bool,
) -> Result {
    let path = harness.subject().await?;
    let mutexes =
        sessions.map(|zk| Ok((zk, Mutex::new(zk, &path)?))).collect::<Result<Vec<_>>>()?;
    let latest = Cell::new(0);
    let turn = async |(zk, mutex): &mut (&Curator, Mutex)| {
        let guard = mutex.lock().await?;
        let token = guard.fencing_token().get();
        expect_eq("the token has risen", latest.replace(token) < token, true)?;
        if work {
            zk.get("/node").await?;
            expect_eq("the latest holder", latest.get(), token)?;
        }
        Ok(guard.release().await?)
    };
    harness.run(async |meter| meter.contend(mutexes, turn).await).await
}

async fn read(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let path = harness.subject().await?;
        let read = || {
            let node = zk.get(&path).into_future();
            async { expect_eq("data", &node.await?.data[..], NODE_DATA) }
        };
        harness.run(async |meter| meter.pipeline(READS_IN_FLIGHT, read).await).await?;
    }
}

fn sound_nodes(snapshot: &Snapshot) -> u64 {
    snapshot.iter().filter(|node| node.value() == NODE_DATA).count() as u64
}

async fn load(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let path = harness.subject().await?;
        let load = async |_: &Meter| Ok(Cache::tree(&zk, &path).await?);
        let cache = harness.run_once(load, |cache| sound_nodes(&cache.snapshot()));
        cache.await?.close().await;
    }
}

async fn resync(mut harness: Harness, zk: Curator) -> Result {
    let path = harness.subject().await?;
    let cache = Cache::tree(&zk, &path).await?;
    let version = |snapshot: &Snapshot| snapshot.get(&path).map(|root| root.stat().version);
    loop {
        let before = version(&cache.snapshot());
        let is_new = |now: &Snapshot| now.status() == Status::InSync && version(now) > before;
        let mut states = zk.connection_states().skip(1).filter(|state| {
            std::future::ready(state.as_ref().is_ok_and(|state| state.is_connected()))
        });
        let resync = async |meter: &Meter| {
            meter.exclude(states.next()).await;
            Ok(cache.wait_until(Deadline::Never, is_new).await?)
        };
        harness.run_once(resync, sound_nodes).await?;
        harness.subject().await?;
    }
}

/// Waits until `latch` has a successor in its queue.
async fn has_successor(latch: &LeaderLatch) {
    let both_stand = async || latch.participants().await.is_ok_and(|all| all.len() == 2);
    eventually("a successor stands", both_stand).await;
}

async fn resign(mut harness: Harness, sessions: [Curator; 2]) -> Result {
    loop {
        let path = harness.subject().await?;
        let latches =
            [LeaderLatch::new(&sessions[0], &path)?, LeaderLatch::new(&sessions[1], &path)?];
        let mut term = latches[1].lead().await?;
        let terms = async |meter: &Meter| {
            for (_, next) in meter.starts().zip(latches.iter().cycle()) {
                let resign = async {
                    meter.exclude(has_successor(next)).await;
                    let start = Instant::now();
                    term.release().await.map(|()| start)
                };
                let start;
                (term, start) = tokio::try_join!(next.lead(), resign)?;
                meter.record(start);
            }
            Ok(())
        };
        harness.run(terms).await?;
    }
}

/// To the server, a client whose link is gone for good has crashed.
async fn crash(mut harness: Harness, zk: Curator, address: &str) -> Result {
    loop {
        let path = harness.subject().await?;
        let link = Proxy::start(address.parse()?, Framing::ZooKeeper);
        let doomed =
            Curator::builder(link.connect_string()).session_timeout(LEADER_SESSION_TIMEOUT);
        let doomed = doomed.connect().await?;
        let term = LeaderLatch::new(&doomed, &path)?.lead().await?;
        let latch = LeaderLatch::new(&zk, &path)?;
        let successor = latch.start();
        has_successor(&latch).await;
        let fail_over = async |meter: &Meter| {
            let start = Instant::now();
            link.sever();
            successor.elected().await?;
            meter.record(start);
            expect_eq("the old leader still leads", term.is_held(), false)
        };
        harness.run(fail_over).await?;
    }
}
