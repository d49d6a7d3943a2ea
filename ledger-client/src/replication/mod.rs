//! BookKeeper's replication protocol, as state machines that do no I/O and read no clock.
//!
//! A machine is fed [`Event`]s and asks for work through a [`World`]. The driver is one such
//! world, and the simulator in the tests is another.

mod coverage;
mod fetcher;
mod gaps;
mod reader;
mod recovery;
mod refusals;
mod replicator;
#[cfg(test)]
mod simulator;
mod update;
mod writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::coverage::LacQuery;
pub(crate) use self::reader::{Reader, Until};
pub(crate) use self::recovery::Recovery;
pub(crate) use self::refusals::Refusals;
pub(crate) use self::writer::{Durability, Writer};
use crate::bookie::{Reply, Request};
use crate::metadata::{Version, Versioned};
use crate::{BookieError, BookieId, LedgerMetadata, Quorum, Result, Shortage};

/// What a machine can ask for. No call blocks; results come back as events.
pub(crate) trait World {
    fn now(&self) -> Instant;

    /// Sends a request about the machine's ledger. Exactly one [`Event::Reply`] follows, with an
    /// error if need be, though the bookie may act on the request even after that.
    fn send(&mut self, bookie: &BookieId, request: Request);

    /// Reads the ledger's metadata. The result of an earlier load or store is then never told.
    fn load(&mut self);

    /// Compares and sets the metadata. The result of an earlier load or store is then never told.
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

    /// Notes that a reader had to turn from this bookie to another.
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
    /// Time has passed. It may come before the deadline, too.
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
