//! Replicated ledgers and logs on Apache BookKeeper.
//!
//! A ledger is an append-only sequence of entries with one writer, replicated over storage servers
//! called bookies. An append that has succeeded survives the death of the writer, and every reader
//! sees the same entries. The formats are those of the Java client, so the two share clusters and
//! ledgers.
//!
//! - [`LedgerClient`] creates and opens ledgers.
//! - [`log`] chains ledgers into an endless log, which is what most programs want.
//! - [`dlog`] shares streams with Java's DistributedLog.
//! - [`admin`] formats, checks and repairs a cluster.
//! - [`ErrorKind`] says what to do when a call fails.
//!
//! ```no_run
//! use futures::TryStreamExt;
//! use ledger_client::LedgerClient;
//!
//! # async fn example() -> ledger_client::Result<()> {
//! let bk = LedgerClient::connect("zk://localhost:2181/ledgers").await?;
//! let writer = bk.create_ledger().quorum(3, 2, 2).await?;
//! writer.append("hello").await?;
//!
//! // Elsewhere, once the writer seems dead: fence it and settle where the ledger ends.
//! let reader = bk.open_ledger(writer.id()).recover().await?;
//! let entries: Vec<_> = reader.read(..).try_collect().await?;
//! assert_eq!(entries[0].payload(), b"hello");
//! assert!(writer.append("too late").await.is_err_and(|error| error.is_fenced()));
//! # Ok(()) }
//! ```

pub mod admin;
mod bookie;
pub mod dlog;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod ledger;
pub mod log;
mod metadata;
mod model;
mod replication;

pub use bytes::Bytes;
pub use curator_framework::{self, Curator, Outcome, security};

pub use self::bookie::{Bookie, BookieAddress, Endpoint, Quarantine};
pub use self::error::{BookieError, Error, ErrorKind, Result};
pub use self::ledger::builder::LedgerClientBuilder;
pub use self::ledger::client::LedgerClient;
pub use self::ledger::create::CreateLedger;
pub use self::ledger::open::OpenLedger;
pub use self::ledger::placement::{PlacementPolicy, RackAwarePlacement, RandomPlacement};
pub use self::ledger::reader::{Entries, LedgerReader};
pub use self::ledger::writer::{AdvancedWriter, Append, LedgerWriter, WriteHandle};
pub use self::metadata::{
    Fragment, Layout, LedgerMetadata, LedgerState, MetadataFormat, MetadataUri,
};
pub use self::model::digest::DigestType;
pub use self::model::entry::Entry;
pub use self::model::ids::{BookieId, EntryId, EntryRange, LedgerId};
pub use self::model::quorum::Quorum;
pub use self::model::shortage::{Exclusion, Shortage};
