//! What a log's readers return.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Position;
use crate::Error;

/// One record of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) position: Position,
    pub(super) time: u64,
    pub(super) payload: Bytes,
    pub(super) bookmark: Bookmark,
}

impl Record {
    /// Where the record is.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Where a consumer should resume after it has processed this record.
    ///
    /// For a [provisional](Self::is_provisional) record, this is the position of the first
    /// provisional record. A consumer that resumes there reads them again, in case a recovery has
    /// replaced them.
    pub fn bookmark(&self) -> Bookmark {
        self.bookmark
    }

    /// Whether the record is not confirmed yet, so that a recovery may drop it and reuse its
    /// position. Only [`read_provisional`](super::Log::read_provisional) gives such records.
    pub fn is_provisional(&self) -> bool {
        self.bookmark.position <= self.position
    }

    /// When the record was sent, by the writer's clock and in whole milliseconds. Times never fall
    /// along a log: if the clock is behind an earlier record's time, the record gets that earlier
    /// record's time.
    pub fn time(&self) -> SystemTime {
        super::format::to_time(self.time)
    }

    /// What was appended.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// What was appended, without a copy. Keeping it keeps the bookie's whole reply in memory.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }
}

/// What a consumer stores in order to resume later: a position, and the identity of its log.
///
/// A bare [`Position`] is not enough if the log is deleted and created again. It would be valid in
/// the new log, and the consumer would skip that log's first records.
///
/// As text, and for serde, a bookmark is 32 hexadecimal digits, a colon and the position.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[doc(alias = "checkpoint", alias = "offset")]
pub struct Bookmark {
    pub(super) log: u128,
    pub(super) position: Position,
}

impl Bookmark {
    /// The position of the next record to read.
    pub fn position(self) -> Position {
        self.position
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}:{}", self.log, self.position)
    }
}

impl fmt::Debug for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bookmark({self})")
    }
}

impl FromStr for Bookmark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (log, position) = text.trim_start_matches('\u{feff}').trim().split_once(':')?;
            let log = u128::from_str_radix(log, 16).ok().filter(|_| log.len() == 32)?;
            Some(Self { log, position: position.parse().ok()? })
        };
        parse().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{text:?} is not a bookmark, which is 32 hexadecimal digits, a colon and a position"
            ))
        })
    }
}

impl From<Bookmark> for String {
    fn from(bookmark: Bookmark) -> Self {
        bookmark.to_string()
    }
}

impl TryFrom<String> for Bookmark {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
