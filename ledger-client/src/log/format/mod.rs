//! Version 1 of what a log stores, for tools and fuzzers. `docs/logs.md` specifies it.
//!
//! The decoders do no I/O, never panic, and allocate no more than their input's size warrants.

#![warn(clippy::cast_possible_truncation)]

mod batch;
mod list;

use std::time::{Duration, SystemTime};

pub use self::batch::Batch;
pub(super) use self::batch::BatchBuilder;
pub use self::list::{Head, Page};
pub(super) use self::list::{Mark, Segment};
use crate::Error;

/// The version that this crate writes, and the newest that it reads.
pub const VERSION: u8 = 1;

/// Stored counts and times are below this, so that sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 62;

/// Why stored bytes cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// They are in this later version of the format.
    #[error("it has version {0} of the log format, and this client knows only version {VERSION}")]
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
