//! What a log's readers return.

use std::time::SystemTime;

use bytes::Bytes;

use super::Position;

/// One record of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) position: Position,
    pub(super) time: u64,
    pub(super) payload: Bytes,
}

impl Record {
    /// Where the record is.
    pub fn position(&self) -> Position {
        self.position
    }

    /// When the record's batch was begun, by the writer's clock.
    pub fn time(&self) -> SystemTime {
        super::format::to_time(self.time)
    }

    /// What was appended.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// What was appended, without a copy. It shares the memory of the whole reply that it came in.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }
}
