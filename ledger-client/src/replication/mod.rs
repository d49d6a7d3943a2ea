//! BookKeeper's replication protocol, as state machines that do no I/O and read no clock.
//!
//! A machine receives [`Event`]s, and asks for work through the [`World`] trait. `ledger/driver.rs`
//! implements that trait with real sockets and timers. The simulator in the tests implements it
//! with a schedule of faults.
//!
//! Some words are used throughout:
//!
//! - A *fragment* is a run of entries that is spread over one list of bookies, its *ensemble*. A
//!   *position* is an index into the ensemble.
//! - An entry's *write set* is the bookies that should store it. A *gap* is a run of acknowledged
//!   entries that one of them lacks. An *edge* starts a new fragment with the same ensemble, so that
//!   Java's autorecovery finds a gap. `gaps.rs` explains both.
//! - The *last add confirmed* is the highest entry that the writer has acknowledged to its caller.
//!   Entries are acknowledged in order, so all earlier ones are safe too.
//! - Entry ids are `i64` as on the wire, with -1 for "no entry".
//! - The *patience* is how long we wait for something that we can do without, such as a copy beyond
//!   the ack quorum. It is `Settings::patience`, 1 s by default.

mod fetcher;
mod gaps;
mod reader;
mod recovery;
mod refusals;
mod replicator;
#[cfg(test)]
mod simulator;
mod survey;
mod update;
mod writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::reader::{Reader, Until};
pub(crate) use self::recovery::Recovery;
pub(crate) use self::refusals::Refusals;
pub(crate) use self::survey::LacQuery;
pub(crate) use self::writer::{Durability, Writer};
use crate::bookie::{Reply, Request};
use crate::metadata::{Version, Versioned};
use crate::{BookieError, BookieId, LedgerMetadata, Quorum, Result, Shortage};

/// What a machine can ask for. No call blocks; results come back as events.
pub(crate) trait World {
    fn now(&self) -> Instant;

    /// Sends a request about the machine's ledger. Exactly one [`Event::Reply`] follows. If that
    /// reply is an error such as a timeout, the bookie may still act on the request later.
    fn send(&mut self, bookie: &BookieId, request: Request);

    /// Reads the ledger's metadata. This cancels an earlier load or store, whose result is dropped.
    fn load(&mut self);

    /// Stores the metadata if it is still at the version `expected`. This cancels an earlier load
    /// or store, whose result is dropped.
    fn store(&mut self, metadata: Arc<LedgerMetadata>, expected: Version);

    /// Picks a bookie for `position` that is neither elsewhere in `ensemble` nor among the `failed`.
    fn find_spare(
        &mut self,
        quorum: Quorum,
        ensemble: &[BookieId],
        position: usize,
        failed: &[(BookieId, BookieError)],
    ) -> Result<BookieId, Shortage>;

    /// Readers ask bookies with a lower number first.
    fn read_rank(&self, bookie: &BookieId) -> u8;

    /// Notes that this bookie was slow or sent a corrupt entry, so that readers avoid it for a
    /// while.
    fn demote(&mut self, bookie: &BookieId);

    /// How long to wait for one replica before asking the next as well.
    fn read_patience(&self) -> Duration;
}

/// What happens to a machine.
pub(crate) enum Event {
    Reply(Reply),
    Loaded(Result<Versioned>),
    /// `None` if the metadata was not at the expected version.
    Stored(Result<Option<Version>>),
    /// Time has passed. A tick may also come before the machine's deadline.
    Tick,
}

pub(crate) trait Machine {
    fn handle(&mut self, event: Event, world: &mut dyn World);

    /// When the machine next needs an [`Event::Tick`].
    fn deadline(&self) -> Option<Instant>;
}

/// A machine that ends with one result.
pub(crate) trait Operation: Machine {
    type Output;

    fn take_outcome(&mut self) -> Option<Result<Self::Output>>;
}

fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
