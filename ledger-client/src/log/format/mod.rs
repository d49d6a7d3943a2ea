//! The formats in which a log is stored, as `docs/log-format.md` specifies them. They are public
//! only for tests and fuzzers.
//!
//! The decoders do no I/O and never panic, and their memory use is proportional to their input.

#![warn(clippy::cast_possible_truncation)]

mod batch;
mod encoder;
mod export;
mod list;

use std::time::{Duration, SystemTime};

pub use self::batch::{Assembler, Batch};
pub(super) use self::batch::{Header, Producers, set_producer};
pub(super) use self::encoder::{Encoder, Item, Pending, Reached};
pub use self::export::{Frame, Frames};
pub(super) use self::list::{Closed, Mark};
pub use self::list::{Head, Page, Place};
use crate::Error;

/// The newest format version that this crate reads. It writes version 1 unless a feature needs
/// version 2.
pub const VERSION: u8 = 2;

/// Stored counts and times are below this, so that sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 62;

/// Why stored bytes cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// They are in this later version of the format.
    #[error(
        "it has version {0} of the log format, and this client knows only those up to {VERSION}"
    )]
    Newer(u64),
    /// They are damaged, or no part of a log.
    #[error("{0}")]
    Malformed(String),
}

impl FormatError {
    /// The error for a caller, given the znode or entry that was read.
    pub(super) fn at(self, path: String) -> Error {
        match self {
            Self::Newer(version) => Error::NewerLogFormat { path, version },
            Self::Malformed(reason) => Error::BadMetadata { path, reason },
        }
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), FormatError> {
    if holds { Ok(()) } else { Err(FormatError::Malformed(otherwise.into())) }
}

fn check_version(version: u64) -> Result<(), FormatError> {
    if version > VERSION.into() {
        return Err(FormatError::Newer(version));
    }
    require(version > 0, "the log format has no version 0")
}

/// 32 random hexadecimal digits.
pub(super) fn token() -> String {
    curator_framework::host::unique_id().replace('-', "")
}

/// The time as it is stored: milliseconds since 1970.
pub(super) fn now() -> u64 {
    millis(curator_framework::host::unix_time())
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

pub(super) fn to_time(millis: u64) -> SystemTime {
    let epoch = SystemTime::UNIX_EPOCH;
    epoch.checked_add(Duration::from_millis(millis)).unwrap_or(epoch)
}
