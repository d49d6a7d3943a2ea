//! What every log on ledgers needs, whatever it stores: batching, rolling, recovery and tailing.
//!
//! The engine knows a log as a series of *segments*, each of them one ledger. It knows neither how
//! they are listed in ZooKeeper nor what their entries hold. A log supplies that through four traits:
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
//! begin ──> feed ──> settle ──> begin ──> …  ──> complete
//!           until the ledger is full, old,       once the writer is closed
//!           asked to roll, or has failed         and everything is written
//! ```
//!
//! - Appends are written in the order of the calls, and none is skipped. If one cannot be written,
//!   the writer stops and no later one is.
//! - A batch lies in one ledger. It is acknowledged once all its entries are.
//! - A ledger is closed before the next gets an entry. Its end decides the fate of each batch that
//!   was on its way: one that it holds whole is acknowledged, and any other is encoded again for the
//!   next ledger. So a ledger can end with the first entries of a batch, which readers must ignore.
//!
//! # Reading
//!
//! [`read`] gives the stream of one reader. It has no task of its own.

mod ledgers;
mod queue;
mod reader;
mod task;
mod writer;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use self::ledgers::{Lookahead, bisect, last_stored, open_ledger, recovered};
pub(crate) use self::reader::{Reach, Source, read};
pub(crate) use self::writer::{Append, Failure, Writer};
use crate::model::settings::Settings;
use crate::{EntryId, Error, LedgerMetadata, LedgerWriter, Result};

/// When a writer rolls, waits and gives up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// A ledger takes no further batch once it is this long.
    pub(crate) roll_bytes: u64,
    /// Nor does it this long after its first.
    pub(crate) roll_age: Duration,
    /// How long to try for a working ledger after a failure, while somebody waits.
    pub(crate) retry_for: Duration,
    /// Further appends wait while this much is unacknowledged.
    pub(crate) max_pending_bytes: usize,
    /// A batch takes no append that would make it larger. A larger append gets a batch to itself.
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
            // Half an entry leaves room for the header, with any frame size.
            batch_bytes: (64 << 10).min(client.max_entry_size() / 2),
        }
    }

    /// Refuses what a user may have set wrong, and keeps a batch within a ledger.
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
/// It must not depend on the ledger that it will go to, as it may have to go to another.
pub(crate) trait Batch: Default + Send + Sync + 'static {
    /// What one call appends.
    type Item;

    /// About how many bytes `item` adds.
    fn cost(item: &Self::Item) -> usize;

    /// Whether `item` may join this batch, which is not empty and has room.
    fn admits(&self, item: &Self::Item) -> bool;

    fn push(&mut self, item: Self::Item);
}

/// The format of one ledger's entries, and what its writer has to remember about them.
pub(crate) trait Segment: Send + 'static {
    type Batch: Batch;
    /// Where a batch was written. Each of its appends gets this, with its own index in the batch.
    type Receipt: Clone + Send + Sync + 'static;
    /// They are taken only as the ledger has room, so a large batch need not be copied at once.
    type Entries: Iterator<Item = Bytes> + Send;

    /// Whether `batch` may go to this ledger. If not, the writer rolls.
    fn takes(&self, batch: &Self::Batch) -> bool;

    /// The entries of `batch`, from the id `first` on. There may be none.
    fn encode(&mut self, batch: &Self::Batch, first: EntryId) -> (Self::Entries, Self::Receipt);

    /// Notes that the oldest batch that was encoded is in the ledger for good.
    fn stored(&mut self, batch: &Self::Batch, receipt: &Self::Receipt);

    /// An entry of the format's own, such as DistributedLog's control record. It is asked for
    /// whenever every entry has been acknowledged and no batch is about to follow.
    fn filler(&mut self) -> Option<Bytes> {
        None
    }
}

/// A writer's access to its log's list of ledgers.
///
/// After a failure that may pass, the engine repeats the call. So each must carry on from whatever
/// an earlier attempt has done, and fail if the log has another writer by now. The engine drops a
/// call that takes too long, and then stops.
pub(crate) trait Catalogue: Send + 'static {
    type Segment: Segment;

    /// Whether a ledger is begun as soon as the one before has ended. If not, it is begun for a
    /// batch that waits.
    const BEGINS_AHEAD: bool;

    /// Does what it can for the next [`begin`](Self::begin), while the current ledger is closing.
    fn prepare(&mut self) -> impl Future<Output = ()> + Send;

    /// Notes that the ledger of `segment` is closed. Its end is recorded by the next call below.
    fn ended(&mut self, segment: Self::Segment, ledger: &LedgerMetadata);

    /// Records the end of the last ledger, and lists a new one that takes the batch `next`.
    fn begin(
        &mut self,
        next: Option<&<Self::Segment as Segment>::Batch>,
    ) -> impl Future<Output = Result<(LedgerWriter, Self::Segment)>> + Send;

    /// Records the end of the last ledger, if that is still to do.
    fn complete(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Ends a writer that was closed and has written everything.
    fn close(&mut self) -> impl Future<Output = ()> + Send;

    /// Ends a writer that has failed, and gives the error for its callers: a ledger that is fenced
    /// or gone often means that the log was taken over.
    fn explain(&mut self, error: Error) -> impl Future<Output = Error> + Send;
}
