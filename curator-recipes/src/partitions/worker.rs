//! One worker's membership, and the task that follows its share of the plan.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::layout::{self, KEPT, LIVE, Member, Share};
use super::partition::Owner;
use super::{Partition, Partitioner, coordinator};
use crate::cache::{Cache, Snapshot};
use crate::locks::escape_key;
use crate::nodes::PersistentNode;
use crate::{CreateMode, Deadline, Result, ZPath};

/// A [`Worker`] that has not joined yet. Awaiting it joins the other workers. If another session
/// still uses this worker's name, as after a crash, it first waits for that session to expire.
///
/// # Errors
/// Those of starting a [`PersistentNode`] or a [`Cache`].
///
/// # Cancel safety
/// Dropping the future leaves the group, as a crash would.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct WorkerBuilder {
    partitioner: Partitioner,
    name: String,
    weight: u32,
    grace: Duration,
    handover_timeout: Duration,
}

impl WorkerBuilder {
    pub(super) fn new(partitioner: Partitioner, name: String) -> Self {
        let handover_timeout = Duration::from_secs(30);
        Self { partitioner, name, weight: 1, grace: Duration::ZERO, handover_timeout }
    }

    /// The size of this worker's share, relative to the weights of the others. The default is 1. A
    /// worker with weight 0 gets no partitions.
    pub fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// How long this worker's partitions stay reserved for it after a crash or
    /// [`close_for_restart`](Worker::close_for_restart). Nobody owns them during that time. By
    /// default they move to other workers at once.
    pub fn restart_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// How long an owner has to release a partition after a handover is requested. The default is
    /// 30 s. After that time the worker releases the partition's guard itself.
    pub fn handover_timeout(self, handover_timeout: Duration) -> Self {
        Self { handover_timeout, ..self }
    }

    async fn join(self) -> Result<Worker> {
        let Self { partitioner, name, weight, grace, handover_timeout } = self;
        let (Partitioner { zk, layout }, key) = (&partitioner, escape_key(&name));
        let grace = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX);
        let member = layout::to_json(&Member { weight, grace });
        let share = Cache::node(zk, layout.plan.child(&key)?).await?;
        let live = PersistentNode::builder(zk, layout.member(LIVE, &key)?);
        let live = live.data(member.clone()).await?;
        let (path, mut kept) = (layout.member(KEPT, &key)?, None);
        if grace > 0 {
            // If an outage outlasts the grace, the coordinator deletes this node. The worker needs
            // it again afterwards, so it is kept by a `PersistentNode`.
            let mut node = PersistentNode::builder(zk, &path).mode(CreateMode::Persistent);
            node.outlives_handle = true;
            kept = Some((node.data(member).await?, path));
        } else if zk.exists(&path).await?.is_some() {
            zk.delete(&path).quiet().receipts(&layout.receipts).await?;
        }

        let (gained, inbox) = mpsc::channel(64);
        let owner =
            Owner { partitioner: partitioner.clone(), worker: name, handover_timeout, gained };
        let leaving = CancellationToken::new();
        let task = tokio::spawn(work(owner, share, leaving.clone()));
        Ok(Worker { partitioner, live, kept, inbox, task, leaving: leaving.drop_guard() })
    }
}

impl IntoFuture for WorkerBuilder {
    type Output = Result<Worker>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.join())
    }
}

/// A member of a [`Partitioner`], which yields each partition that it gains.
///
/// Dropping it is like [`close_for_restart`](Self::close_for_restart), without the wait.
///
/// # Suspension and expiry
/// Its partitions are guards, so they are lost before its session can expire. The worker joins
/// again in the next session, and yields a new [`Partition`] for each partition that it then owns.
#[must_use = "dropping a worker hands its partitions over"]
pub struct Worker {
    partitioner: Partitioner,
    live: PersistentNode,
    kept: Option<(PersistentNode, ZPath)>,
    inbox: mpsc::Receiver<Partition>,
    task: JoinHandle<()>,
    leaving: DropGuard,
}

impl Worker {
    /// Waits for the next partition that this worker gains. `None` means that the client has closed.
    ///
    /// # Cancel safety
    /// Dropping the future loses no partition.
    pub async fn next(&mut self) -> Option<Partition> {
        loop {
            let partition = self.inbox.recv().await?;
            if !partition.should_stop() {
                return Some(partition);
            }
        }
    }

    /// Leaves the group. It requests the handover of every partition, and waits until each is
    /// released or its [handover timeout](WorkerBuilder::handover_timeout) has passed.
    ///
    /// # Errors
    /// If the worker's nodes cannot be deleted within [5 s](crate::Curator::brief_deadline). The
    /// partitions are still released.
    ///
    /// # Cancel safety
    /// The handovers go on in the background.
    #[doc(alias = "leave")]
    pub async fn close(mut self) -> Result<()> {
        let Partitioner { zk, layout } = self.partitioner.clone();
        let kept = self.kept.take();
        let forget = async {
            let Some((node, path)) = kept else { return Ok(()) };
            // The node outlives its handle, so closing only stops it from being created again.
            node.close().await?;
            zk.delete(path).quiet().receipts(&layout.receipts).deadline(zk.brief_deadline()).await
        };
        let (forgotten, left) = tokio::join!(biased; forget, self.close_for_restart());
        forgotten.and(left)
    }

    /// As [`close`](Self::close), but the partitions stay reserved for a worker of the same name
    /// during the [`restart_grace`](WorkerBuilder::restart_grace).
    pub async fn close_for_restart(self) -> Result<()> {
        let Self { live, kept, inbox, task, leaving, .. } = self;
        drop((leaving, inbox, kept));
        let left = live.close().await;
        _ = task.await;
        left
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.live).finish()
    }
}

/// Runs until the worker has left and handed everything over, or the client closes.
async fn work(owner: Owner, share: Cache, leaving: CancellationToken) {
    tokio::select! {
        biased;
        () = owner.partitioner.zk.closing() => {}
        () = follow(&owner, &share, &leaving) => {}
        _ = coordinator::stand_for_election(&owner.partitioner) => {}
    }
}

/// Follows the worker's share. It runs one task for each partition in the share, and requests the
/// handover of each partition that is removed from the share.
async fn follow(owner: &Owner, share: &Cache, leaving: &CancellationToken) {
    let version = |it: &Snapshot| it.get(share.path()).map(|node| node.stat().mzxid);
    let (mut handovers, mut tasks) = (BTreeMap::new(), FuturesUnordered::new());
    let mut seen = None;
    loop {
        let changed = share.wait_until(Deadline::Never, |now| Some(version(now)) != seen);
        let now = tokio::select! {
            biased;
            () = leaving.cancelled() => break,
            now = changed => if let Ok(now) = now { now } else { break },
            Some(_) = tasks.next() => continue,
        };
        seen = Some(version(&now));
        let stored = now.get(share.path());
        let wanted: Share = stored.map(|it| layout::read_share(it.value())).unwrap_or_default();
        // Dropping a partition's entry requests its handover.
        handovers.retain(|key, _| wanted.contains(key));
        for key in wanted {
            handovers.entry(key.clone()).or_insert_with(|| {
                let handover = CancellationToken::new();
                let request = handover.clone().drop_guard();
                tasks.push(async move { owner.keep(&key, handover).await });
                request
            });
        }
    }
    drop(handovers);
    while tasks.next().await.is_some() {}
}
