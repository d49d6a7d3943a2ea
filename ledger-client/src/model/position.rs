//! Where a record is in a log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// The place of a record in its log: the number of records that were ever written before it.
///
/// Positions count from 0 without gaps, across rolls and takeovers, and truncation does not change
/// them. As text a position is its decimal number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
#[doc(alias = "DLSN", alias = "offset")]
pub struct Position(pub u64);

impl Position {
    /// The position after this one, where a reader resumes that has dealt with this record.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl From<u64> for Position {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.trim().parse().map(Self).map_err(|cause| {
            Error::InvalidArgument(format!(
                "{text:?} is not a position in a log, which is a whole number from 0 up: {cause}"
            ))
        })
    }
}
