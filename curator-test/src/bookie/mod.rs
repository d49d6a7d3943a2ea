//! The embedded bookie, which keeps everything in memory. It follows BookKeeper 4.18 with its
//! default storage.
//!
//! It has four layers, each of which uses only those before it:
//!
//! 1. [`BookieStore`] holds the ledgers and decides every answer. It does no I/O and reads no
//!    clock.
//! 2. `v2` and `v3` turn frames into calls of the store, and its results into frames. They do not
//!    use `ledger-client`'s codecs, because a test could not notice a bug in code that both sides
//!    use.
//! 3. [`BookieServer`] serves connections, and adds everything that takes time: queues and long
//!    polls.
//! 4. [`Membership`] is what a bookie does in ZooKeeper.
//!
//! Nothing here starts a thread or opens a socket, so all of it can run in a simulation.

mod behaviour;
mod call;
mod listing;
mod membership;
mod probe;
mod server;
mod store;
mod v2;
mod v3;

pub(crate) use self::behaviour::{Behaviour, Queue};
pub(crate) use self::membership::Membership;
pub(crate) use self::probe::{ask_for_listing, list_entries};
pub(crate) use self::server::BookieServer;
pub use self::store::{AddMode, BookieStore, Loss, Refusal};
