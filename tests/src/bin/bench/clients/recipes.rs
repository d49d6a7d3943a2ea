//! Our ZooKeeper client and recipes, with default settings.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use curator_recipes::cache::{Cache, Snapshot, Status};
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{KeyedLocks, Mutex, Semaphore};
use curator_recipes::queues::FifoQueue;
use curator_recipes::values::AtomicLong;
use curator_recipes::{Curator, Deadline};
use curator_test::{Framing, Proxy, eventually};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Harness, Meter};
use crate::workload::{
    COUNTER_TASKS, ITEMS_IN_FLIGHT, Job, NODE_DATA, READS_IN_FLIGHT, SEMAPHORE_PERMITS,
    SEMAPHORE_SESSIONS, TREE_NODES,
};
use crate::{Result, expect_eq};

/// More contenders than this share sessions.
const MOST_SESSIONS: usize = 8;

/// The shortest session timeout that a server with the default `tickTime` grants.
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
        Job::LockAcquire => acquire(harness, connect().await?).await,
        Job::LockFresh => lock_fresh_keys(harness, connect().await?).await,
        Job::Semaphore => {
            let sessions = try_join_all((0..SEMAPHORE_SESSIONS).map(|_| connect())).await?;
            share_permits(harness, sessions).await
        }
        Job::Counter => count(harness, connect().await?).await,
        Job::Queue { awaits_acks } => {
            pass_items(harness, connect().await?, connect().await?, awaits_acks).await
        }
        Job::DeleteTree => delete_tree(harness, connect().await?).await,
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

async fn acquire(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let mutex = Mutex::new(&zk, harness.subject().await?)?;
        let turns = async |meter: &Meter| {
            for start in meter.starts() {
                let guard = mutex.lock().await?;
                meter.record(start);
                meter.exclude(guard.release()).await?;
            }
            Ok(())
        };
        harness.run(turns).await?;
    }
}

async fn lock_fresh_keys(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let locks = KeyedLocks::new(&zk, harness.subject().await?)?;
        let turn = async |key: &mut u64| {
            *key += 1;
            Ok(locks.lock(format!("key-{key}")).await?.release().await?)
        };
        harness.run(async |meter| meter.contend([0], turn).await).await?;
    }
}

async fn share_permits(mut harness: Harness, sessions: Vec<Curator>) -> Result {
    loop {
        let path = harness.subject().await?;
        let semaphores =
            sessions.iter().map(|zk| Ok(Semaphore::new(zk, &path, SEMAPHORE_PERMITS)?));
        let semaphores = semaphores.collect::<Result<Vec<_>>>()?;
        let turn =
            async |semaphore: &mut Semaphore| Ok(semaphore.acquire(1).await?.release().await?);
        harness.run(async |meter| meter.contend(semaphores, turn).await).await?;
    }
}

async fn count(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let counters = vec![AtomicLong::new(&zk, harness.subject().await?)?; COUNTER_TASKS];
        let turn = async |counter: &mut AtomicLong| Ok(counter.increment().await.map(drop)?);
        harness.run(async |meter| meter.contend(counters, turn).await).await?;
    }
}

/// An item's latency lasts from the call of its put until the server has confirmed its removal.
async fn pass_items(
    mut harness: Harness,
    producer: Curator,
    consumer: Curator,
    awaits_acks: bool,
) -> Result {
    loop {
        let path = harness.subject().await?;
        let queue = FifoQueue::new(&producer, &path)?;
        let mut consumer = FifoQueue::new(&consumer, &path)?.consumer();
        // When the put of each undelivered item began, by the number with which the item starts.
        let starts = RefCell::new(HashMap::new());
        // The channel has a message for each item that is put and not yet taken, so the producer
        // waits when it is too far ahead. The item that the consumer works on has left the channel.
        let (announce, mut announced) = mpsc::channel(ITEMS_IN_FLIGHT - 1);
        let both = async |meter: &Meter| {
            let produce = async {
                let announce = announce;
                let put = async |number: u64| {
                    announce.send(()).await?;
                    starts.borrow_mut().insert(number, Instant::now());
                    queue.put([&number.to_be_bytes(), &NODE_DATA[8..]].concat()).await?;
                    Result::Ok(())
                };
                let numbers = stream::iter((0..).zip(meter.starts()));
                numbers
                    .map(|(number, _)| Ok(number))
                    .try_for_each_concurrent(ITEMS_IN_FLIGHT, put)
                    .await
            };
            let (sent_acks, mut pending_acks) = mpsc::unbounded_channel();
            let consume = async {
                let sent_acks = sent_acks;
                while announced.recv().await.is_some() {
                    let item = consumer.take().await?;
                    let number = *item.data().first_chunk().ok_or("an item is too short")?;
                    let start = starts.borrow_mut().remove(&u64::from_be_bytes(number));
                    let start = start.ok_or("an item came twice")?;
                    if awaits_acks {
                        item.ack().await?;
                        meter.record(start);
                    } else {
                        sent_acks.send((start, item.ack_in_background()))?;
                    }
                }
                Ok(())
            };
            let confirm = async {
                while let Some((start, ack)) = pending_acks.recv().await {
                    ack.await?;
                    meter.record(start);
                }
                Ok(())
            };
            tokio::try_join!(produce, consume, confirm).map(drop)
        };
        harness.run(both).await?;
    }
}

async fn delete_tree(mut harness: Harness, zk: Curator) -> Result {
    loop {
        let path = harness.subject().await?;
        let delete = async |_: &Meter| Ok(zk.delete(&path).recursive().await?);
        harness.run_once(delete, |()| TREE_NODES).await?;
    }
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

/// Waits until a second candidate has joined the election of `latch`.
async fn has_successor(latch: &LeaderLatch) {
    let both_stand = async || latch.participants().await.is_ok_and(|all| all.len() == 2);
    eventually("a successor has joined", both_stand).await;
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

/// Cuts the leader's connection for good. The server cannot tell that from a crash.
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
