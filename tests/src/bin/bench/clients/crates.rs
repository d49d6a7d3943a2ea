//! The two other ZooKeeper crates.

use std::collections::HashMap;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use zookeeper_async::{WatchedEvent, ZooKeeper};
use zookeeper_client::{Acls, Client, LockPrefix, MultiReadResult, Stat};

use super::{Harness, Meter, SESSION_TIMEOUT};
use crate::workload::{Job, NODE_DATA, READS_IN_FLIGHT};
use crate::{Result, expect_eq};

/// This crate releases a lock when its guard is dropped, so the client does not wait for releases.
pub(super) async fn zookeeper_client(mut harness: Harness, job: Job, address: &str) -> Result {
    let connect = |_| Client::connector().with_session_timeout(SESSION_TIMEOUT).connect(address);
    let sessions = try_join_all((0..job.contenders()).map(connect)).await?;
    let zk = &sessions[0];
    loop {
        let path = harness.subject().await?;
        let turn = async |zk: &mut &Client| {
            let prefix = LockPrefix::new_curator(&path, "lock-")?;
            Ok(zk.lock(prefix, b"", Acls::anyone_all()).await.map(drop)?)
        };
        let read = || async { expect_eq("data", &zk.get_data(&path).await?.0[..], NODE_DATA) };
        match job {
            Job::Lock { .. } => {
                harness.run(async |meter| meter.contend(&sessions, turn).await).await?
            }
            Job::Read => {
                harness.run(async |meter| meter.pipeline(READS_IN_FLIGHT, read).await).await?
            }
            _ => {
                let sound =
                    |nodes: &Nodes| nodes.values().filter(|n| n.0 == NODE_DATA).count() as u64;
                harness.run_once(async |_: &Meter| read_children(zk, &path).await, sound).await?;
            }
        }
    }
}

type Nodes = HashMap<String, (Vec<u8>, Stat)>;

/// The crate has no cache, so this does the least that a cache must: batched reads into a map.
async fn read_children(zk: &Client, parent: &str) -> Result<Nodes> {
    let names = zk.list_children(parent).await?;
    let read = async |names: &[String]| {
        let paths: Vec<_> = names.iter().map(|name| format!("{parent}/{name}")).collect();
        let mut reader = zk.new_multi_reader();
        paths.iter().try_for_each(|path| reader.add_get_data(path))?;
        reader.commit().await.map(|results| paths.into_iter().zip(results))
    };
    let mut batches = stream::iter(names.chunks(500)).map(read).buffered(4);
    let mut nodes = Nodes::with_capacity(names.len());
    while let Some(batch) = batches.try_next().await? {
        nodes.extend(batch.filter_map(|(path, result)| match result {
            MultiReadResult::Data { data, stat } => Some((path, (data, stat))),
            _ => None,
        }));
    }
    Ok(nodes)
}

/// This crate runs only the reads, because its lock can panic when it is contended.
pub(super) async fn zookeeper_async(mut harness: Harness, address: &str) -> Result {
    let zk = ZooKeeper::connect(address, SESSION_TIMEOUT, |_: WatchedEvent| {}).await?;
    loop {
        let path = harness.subject().await?;
        let read =
            || async { expect_eq("data", &zk.get_data(&path, false).await?.0[..], NODE_DATA) };
        harness.run(async |meter| meter.pipeline(READS_IN_FLIGHT, read).await).await?;
    }
}
