//! A bookie's own disks: reading its files, and preparing its directories.
//!
//! The readers need no server and change nothing. They block, and hold one record in memory at a
//! time. They read a file only up to the length that it had when it was opened. If a crash has cut
//! a file short, they give every complete record and then [`DiskError::Torn`].
//!
//! ```no_run
//! use ledger_client::admin::disk::{DiskError, Records};
//!
//! # fn example() -> Result<(), DiskError> {
//! for record in Records::of_journal("/data/journal/current/18c2f1e7a10.txn")? {
//!     let record = record?;
//!     println!("ledger {} at byte {}", record.ledger, record.offset);
//! }
//! # Ok(()) }
//! ```
//!
//! The calls that change a bookie's directories are those of [`Admin`](super::Admin) that take a
//! [`BookieConfig`].

mod config;
mod directories;
mod entry_log;
mod files;
mod index;
mod journal;
mod prepare;
mod records;
mod source;
#[cfg(test)]
mod tests;

pub use self::config::BookieConfig;
pub use self::entry_log::Usage;
pub use self::files::{DiskFile, FileKind, Files, LogMark};
pub use self::index::{LedgerIndex, Location};
pub use self::prepare::Formatted;
pub use self::records::{Check, Content, Record, Records};
pub use crate::error::disk::DiskError;

type Result<T, E = DiskError> = std::result::Result<T, E>;

/// Reads `input` as each kind of file. A panic is a finding.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn read_as_every_kind(input: &[u8]) {
    let source = || source::Source::in_memory(input);
    for records in [Records::journal(source()), Records::entry_log(source())].into_iter().flatten()
    {
        let mut end = 0;
        for record in records.flatten() {
            assert!(record.offset >= end, "records do not overlap");
            end = record.offset + 4 + record.size;
            assert!(end <= input.len() as u64, "a record lies within its file");
        }
    }
    let locations = LedgerIndex::read(source()).into_iter().flatten();
    assert!(locations.count() <= input.len() / 8);
    _ = (Usage::read(source()), LogMark::decode(source()), BookieConfig::parse(input, None));
}
