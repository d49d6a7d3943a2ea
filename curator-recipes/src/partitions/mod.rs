//! Shares a set of partitions among the workers of a service.
//!
//! ```
//! # use curator_recipes::{Curator, Result, partitions::Partitioner};
//! # async fn run(zk: Curator) -> Result<()> {
//! let shards = Partitioner::new(&zk, "/shards/orders")?;
//! shards.set_count(16).await?;
//! let mut worker = shards.worker("worker-1").await?;
//! while let Some(partition) = worker.next().await {
//!     tokio::spawn(async move {
//!         let from = partition.checkpoint().await?;
//!         // Work from there, under `partition.run(..)`, until:
//!         partition.handover_requested().await?;
//!         partition.set_checkpoint("offset 17").await?;
//!         partition.release().await
//!     });
//! #   break;
//! }
//! worker.close().await
//! # }
//! # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
//! ```
//!
//! # How it works
//! Each partition has a [`Mutex`](crate::locks::Mutex), and the worker that holds it is the
//! partition's owner. So a partition never has two owners, whatever else goes wrong.
//!
//! One worker is elected as the *coordinator*. It writes a *plan*, which says which worker should
//! own which partitions. A worker's part of the plan is its *share*, and each worker watches only
//! its own share. When a partition is added to its share, the worker queues for that partition's
//! lock. When a partition is removed, the worker asks the program to hand it over. A partition that
//! does not move costs no requests.
//!
//! # Layout
//! | Node below the path | Holds |
//! |---|---|
//! | `group` | The set of partitions, as JSON |
//! | `group/live-<worker>` | A worker's weight, while its session lives |
//! | `group/kept-<worker>` | The same for a worker that may restart, and for how long to wait for it |
//! | `plan/<worker>` | That worker's partitions, one on each line |
//! | `coordinator/` | The election of the worker that writes the plan |
//! | `owners/<partition>/` | The partition's lock |
//! | `checkpoints/<partition>` | Its checkpoint |
//!
//! Names are [escaped](crate::locks::escape_key) as the keys of locks are.

mod balance;
mod coordinator;
mod layout;
mod partition;
mod worker;

use layout::{Layout, PartitionSet};
pub use partition::Partition;
pub use worker::{Worker, WorkerBuilder};

use crate::locks::escape_key;
use crate::{Bytes, Curator, ErrorKind, Result, ZPath, unless};

/// A set of partitions, which [workers](Self::worker) share.
///
/// The set can be changed at any time, by any process. A set has at most 20,000 partitions, whose
/// names add up to at most 512 KiB. A partition that is taken out of the set keeps its checkpoint.
#[doc(alias = "Helix")]
#[derive(Clone, Debug)]
pub struct Partitioner {
    zk: Curator,
    layout: Layout,
}

impl Partitioner {
    /// The set at `path`, which is empty until somebody fills it. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self { zk: zk.unpinned(), layout: Layout::new(ZPath::new(path.as_ref())?)? })
    }

    /// Replaces the set with partitions that are numbered from 0 to `count - 1`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] past the limit, or those of any write.
    pub async fn set_count(&self, count: u32) -> Result<()> {
        self.store(PartitionSet::Count(count)).await
    }

    /// Replaces the set with partitions of these names. A name can be any text.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] past the limits, or those of any write.
    pub async fn set_names(&self, names: impl IntoIterator<Item: Into<String>>) -> Result<()> {
        self.store(PartitionSet::Names(names.into_iter().map(Into::into).collect())).await
    }

    async fn store(&self, set: PartitionSet) -> Result<()> {
        set.check()?;
        let write = self.zk.transaction().create_or_set(&self.layout.group, layout::to_json(&set));
        self.layout.receipts.commit(write).await
    }

    /// The names of the partitions.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn names(&self) -> Result<Vec<String>> {
        let group = unless(ErrorKind::NoNode, self.zk.get(&self.layout.group).await)?;
        Ok(PartitionSet::read(&group.map(|node| node.data).unwrap_or_default())?.into_names())
    }

    /// The last checkpoint that any owner of `partition` wrote. Any process can read it.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn checkpoint(&self, partition: impl AsRef<str>) -> Result<Option<Bytes>> {
        let read = self.zk.get(self.layout.checkpoint(&escape_key(partition.as_ref()))?).await;
        Ok(unless(ErrorKind::NoNode, read)?.map(|node| node.data))
    }

    /// Returns a builder for a worker. Workers that run at the same time must have different names.
    pub fn worker(&self, name: impl Into<String>) -> WorkerBuilder {
        WorkerBuilder::new(self.clone(), name.into())
    }
}
