//! The engine under both kinds of log, ours and DistributedLog's: batching, rolling, recovery and
//! tailing.
//!
//! To the engine, a log is a series of *segments*, and each segment is one ledger. To *roll* is to
//! close one ledger and start the next. The engine does not know how ZooKeeper lists the segments,
//! or what their entries hold. Each kind of log supplies that through four traits:
//!
//! | Trait | Its job |
//! |---|---|
//! | [`Batch`] | Gathers appends that travel together |
//! | [`Segment`] | Turns batches into the entries of one ledger |
//! | [`Catalogue`] | Lists a new ledger in ZooKeeper, and records where the last one ended |
//! | [`Source`] | Finds the ledger that a reader needs next, and decodes its entries |
//!
//! # Writing
//!
//! A [`Writer`] queues appends, and a task feeds them to one ledger after another:
//!
//! ```text
//! begin ──> feed ──> close ──> begin ──> …   ──> complete
//!           until the ledger is full, old,       once the writer is closed
//!           asked to roll, or has failed         and everything is written
//! ```
//!
//! [`Writer`] has the states and the invariants.
//!
//! # Reading
//!
//! [`read`] gives the stream of one reader. A reader has no task: it works only while it is polled.

mod feeder;
mod ledgers;
mod queue;
mod reader;
mod retry;
mod state;
mod task;
mod writer;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use self::ledgers::{Lookahead, bisect, last_stored, open_ledger, recovered};
pub(crate) use self::queue::Failure;
pub(crate) use self::reader::{Reach, Source, read};
pub(crate) use self::writer::{Append, Writer};
use crate::model::settings::Settings;
use crate::{EntryId, Error, LedgerMetadata, LedgerWriter, Result};

/// When a writer rolls, waits and gives up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The writer rolls once the ledger holds this many bytes.
    pub(crate) roll_bytes: u64,
    /// The writer also rolls this long after the ledger got its first batch.
    pub(crate) roll_age: Duration,
    /// How long the writer retries after a failure while a caller is waiting.
    pub(crate) retry_for: Duration,
    /// Further appends wait while this many bytes are unacknowledged.
    pub(crate) max_pending_bytes: usize,
    /// The size limit of a batch. An append that is larger than this gets a batch to itself.
    pub(crate) batch_bytes: usize,
}

impl Limits {
    /// The defaults of a client with these settings.
    pub(crate) fn new(client: &Settings) -> Self {
        Self {
            roll_bytes: 256 << 20,
            roll_age: Duration::from_secs(2 * 60 * 60),
            retry_for: client.operation_timeout,
            max_pending_bytes: client.max_pending_bytes,
            // A batch of half the largest entry always leaves room for its header.
            batch_bytes: (64 << 10).min(client.max_entry_size() / 2),
        }
    }

    /// Rejects limits of zero, and lowers the batch size so that a batch is no larger than a
    /// ledger.
    pub(crate) fn checked(self) -> Result<Self> {
        if self.roll_bytes == 0 || self.roll_age.is_zero() {
            return Err(Error::InvalidArgument("roll_bytes and roll_age must be above 0".into()));
        }
        if self.max_pending_bytes == 0 {
            return Err(Error::InvalidArgument("max_pending_bytes must be above 0".into()));
        }
        Ok(Self { batch_bytes: self.roll_bytes.min(self.batch_bytes as u64) as usize, ..self })
    }
}

/// Consecutive appends that succeed or fail together.
///
/// A batch must hold nothing that is specific to one ledger. If that ledger fails, the batch is
/// encoded again for the next one.
pub(crate) trait Batch: Default + Send + Sync + 'static {
    /// What one call appends.
    type Item;

    /// About how many bytes `item` adds.
    fn cost(item: &Self::Item) -> usize;

    /// Whether `item` may join this batch. It is only asked of a batch that is not empty and has
    /// room.
    fn admits(&self, item: &Self::Item) -> bool;

    fn push(&mut self, item: Self::Item);
}

/// The format of one ledger's entries, and what its writer has to remember about them.
pub(crate) trait Segment: Send + 'static {
    type Batch: Batch;
    /// Where a batch was written. Each append in the batch gets this receipt and its own index in
    /// the batch.
    type Receipt: Clone + Send + Sync + 'static;
    /// The entries of one batch. The engine takes each only when the ledger has room for it, so a
    /// large batch need not be copied all at once.
    type Entries: Iterator<Item = Bytes> + Send;

    /// Whether `batch` may go to this ledger. If not, the writer rolls.
    fn takes(&self, batch: &Self::Batch) -> bool;

    /// The entries of `batch`, from the id `first` on. There may be none.
    fn encode(&mut self, batch: &Self::Batch, first: EntryId) -> (Self::Entries, Self::Receipt);

    /// Reports that `batch` is durable. Batches are reported in the order in which they were
    /// encoded.
    fn stored(&mut self, batch: &Self::Batch, receipt: &Self::Receipt);

    /// An extra entry that holds no append, such as DistributedLog's control record. The engine
    /// asks for one whenever all entries are acknowledged and no batch is waiting.
    fn filler(&mut self) -> Option<Bytes> {
        None
    }
}

/// A writer's access to its log's list of ledgers.
///
/// The engine repeats a call after a temporary failure. So each call must continue from whatever an
/// earlier attempt has done, and must fail if another writer has taken the log meanwhile. If a call
/// takes too long, the engine drops its future and stops the writer.
pub(crate) trait Catalogue: Send + 'static {
    type Segment: Segment;

    /// Whether the next ledger is begun as soon as the previous one is closed. If false, it is
    /// begun only when a batch is waiting.
    const BEGINS_AHEAD: bool;

    /// Does the work of the next [`begin`](Self::begin) that can overlap with closing the current
    /// ledger.
    fn prepare(&mut self) -> impl Future<Output = ()> + Send;

    /// Reports that the ledger of `segment` is closed. The next call to `begin` or `complete`
    /// stores its end in ZooKeeper.
    fn ended(&mut self, segment: Self::Segment, ledger: &LedgerMetadata);

    /// Stores the end of the previous ledger, and lists a new ledger that can take the batch
    /// `next`.
    fn begin(
        &mut self,
        next: Option<&<Self::Segment as Segment>::Batch>,
    ) -> impl Future<Output = Result<(LedgerWriter, Self::Segment)>> + Send;

    /// Stores the end of the previous ledger, unless that has been done.
    fn complete(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Cleans up after a writer that was closed and has written everything.
    fn close(&mut self) -> impl Future<Output = ()> + Send;

    /// Turns the error that stopped the writer into the error for its callers. For example, a
    /// fenced or deleted ledger often means that another writer has taken the log.
    fn explain_failure(&mut self, error: Error) -> impl Future<Output = Error> + Send;
}
