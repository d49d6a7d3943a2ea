//! One partition, from when a worker is told to take it until it has handed it over.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Partitioner, layout};
use crate::guard::{ExclusiveGuard, Lost};
use crate::locks::{Mutex, escape_key};
use crate::{Bytes, Deadline, ErrorKind, IntoData, Result};

/// A partition that this worker owns. It derefs to an [`ExclusiveGuard`], which has a fencing
/// token.
///
/// Release or drop it when a [handover is requested](Self::handover_requested) or when it is lost.
/// If you release it sooner, the worker locks it again and yields a new `Partition` for it.
#[must_use = "dropping a partition releases it"]
pub struct Partition {
    partitioner: Partitioner,
    name: String,
    guard: Arc<ExclusiveGuard>,
    handover: CancellationToken,
    dropped: CancellationToken,
}

impl Partition {
    /// The partition's name. For a numbered partition this is the number as text.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The partition's number, or `None` if its name is not a number.
    pub fn number(&self) -> Option<u32> {
        self.name.parse().ok()
    }

    /// Waits until the partition should go to another worker. The owner then has the [handover
    /// timeout](super::WorkerBuilder::handover_timeout) to write its checkpoint and release the
    /// partition.
    ///
    /// # Errors
    /// The reason, if the partition is lost first.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn handover_requested(&self) -> Result<(), Lost> {
        self.guard.run(self.handover.cancelled()).await
    }

    /// Whether the owner should stop working on the partition, because it is lost or a handover is
    /// requested.
    pub fn should_stop(&self) -> bool {
        self.handover.is_cancelled() || !self.guard.is_held()
    }

    /// The latest checkpoint, which this or an earlier owner has written.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn checkpoint(&self) -> Result<Option<Bytes>> {
        // No sync is needed. This client has seen the previous owner's lock disappear, so it also
        // sees everything that was written under that lock.
        self.partitioner.checkpoint(&self.name).await
    }

    /// Stores a checkpoint, exactly once. The server refuses it once another worker can own the partition.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`], or those of any write.
    pub async fn set_checkpoint(&self, data: impl IntoData) -> Result<()> {
        let layout = &self.partitioner.layout;
        let path = layout.checkpoint(&escape_key(&self.name))?;
        layout.receipts.commit(self.guard.transaction().create_or_set(path, data)).await
    }

    /// Releases the partition. See [`Guard::release`](crate::guard::Guard::release).
    pub async fn release(self) -> Result<()> {
        self.guard.release_shared().await
    }
}

impl Deref for Partition {
    type Target = ExclusiveGuard;

    fn deref(&self) -> &ExclusiveGuard {
        &self.guard
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.guard.abandon();
        self.dropped.cancel();
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Partition").field(&self.name).field(&self.guard).finish()
    }
}

/// What the tasks of one worker's partitions share.
pub(super) struct Owner {
    pub(super) partitioner: Partitioner,
    pub(super) worker: String,
    pub(super) handover_timeout: Duration,
    pub(super) gained: mpsc::Sender<Partition>,
}

impl Owner {
    /// Locks the partition whose escaped name is `key`, and gives it to the user. Repeats that
    /// after each loss or release, until `handover` is cancelled.
    pub(super) async fn keep(&self, key: &str, handover: CancellationToken) -> Result<()> {
        let Partitioner { zk, layout } = &self.partitioner;
        let path = layout.lock(key)?;
        let mutex = Mutex::new(zk, &path)?.data(self.worker.clone());
        let lock = || async {
            // If the lock had to create its folder, it would also check every sibling folder for
            // leftovers. Moving a partition would then cost more in a larger set. So the folder is
            // created here, as a container, which the server deletes once it is empty.
            zk.ensure_path(&path).containers().await?;
            mutex.lock().await
        };
        let (mut outage, mut reported) = (zk.outage(), None);
        while let Some(locked) = handover.run_until_cancelled(lock()).await {
            match locked {
                Ok(guard) => self.give_to_user(key, Arc::new(guard), &handover).await,
                Err(error) if error.kind() == ErrorKind::Closed => break,
                Err(error) if error.kind().is_outage() => {}
                Err(error) if reported.replace(error.kind()) == Some(error.kind()) => {}
                Err(error) => zk.report_background_error(error),
            }
            handover.run_until_cancelled(outage.pause()).await.transpose()?;
        }
        Ok(())
    }

    /// Gives the partition to the user, and waits until it is released or lost. If the user ignores
    /// a handover for longer than the timeout, this releases the guard.
    async fn give_to_user(
        &self,
        key: &str,
        guard: Arc<ExclusiveGuard>,
        handover: &CancellationToken,
    ) {
        let (name, dropped) = (layout::unescape(key), CancellationToken::new());
        let partition = Partition {
            partitioner: self.partitioner.clone(),
            name,
            guard: guard.clone(),
            handover: handover.clone(),
            dropped: dropped.clone(),
        };
        let path = self.partitioner.layout.root.to_string();
        let _counted =
            GaugeIncrement::new(metrics::gauge!("curator_partitions_owned", "path" => path));
        handover.run_until_cancelled(self.gained.send(partition)).await;
        let overdue = async {
            handover.cancelled().await;
            Deadline::after(self.handover_timeout).run(std::future::pending::<()>()).await;
        };
        tokio::select! {
            biased;
            () = dropped.cancelled() => {}
            // A lost guard deletes its own node, once its holder has had time to stop.
            _ = guard.lost() => {}
            () = overdue => {
                tracing::warn!(partition = key, "a partition was not handed over in time");
                guard.abandon();
            }
        }
    }
}

/// Adds one to a gauge for as long as it lives.
struct GaugeIncrement(metrics::Gauge);

impl GaugeIncrement {
    fn new(gauge: metrics::Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for GaugeIncrement {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
