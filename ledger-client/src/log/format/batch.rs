//! The records in one entry.

use bytes::{Buf, BufMut, Bytes};

use super::{FormatError, MAX_NUMBER, VERSION, check_version, require};
use crate::log::{Position, Record};

/// The version, the first position and the time.
const HEADER: usize = 1 + 8 + 8;

/// The consecutive records that one entry holds, as an iterator.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(in crate::log) start: u64,
    pub(in crate::log) end: u64,
    pub(in crate::log) time: u64,
    records: Bytes,
}

impl Batch {
    /// Checks the whole payload of an entry.
    pub fn decode(mut entry: Bytes) -> Result<Self, FormatError> {
        entry.first().map_or(Ok(()), |&version| check_version(version.into()))?;
        require(entry.len() > HEADER, "the entry is too short to hold a record")?;
        entry.advance(1);
        let (start, time) = (entry.get_u64(), entry.get_u64());
        require(start < MAX_NUMBER && time < MAX_NUMBER, "the entry's header is out of range")?;
        let (mut rest, mut end) = (&entry[..], start);
        while !rest.is_empty() {
            let length = prost::decode_length_delimiter(&mut rest).unwrap_or(usize::MAX);
            require(length <= rest.len(), "a record is longer than its entry")?;
            rest.advance(length);
            end += 1;
        }
        Ok(Self { start, end, time, records: entry })
    }
}

impl Iterator for Batch {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if self.start >= self.end {
            return None;
        }
        let length = prost::decode_length_delimiter(&mut self.records).ok()?;
        let position = Position(self.start);
        self.start += 1;
        Some(Record { position, time: self.time, payload: self.records.split_to(length) })
    }
}

/// An entry that records are being added to.
pub(in crate::log) struct BatchBuilder(Vec<u8>);

impl BatchBuilder {
    /// The most that an entry with one record is longer than that record.
    pub(in crate::log) const OVERHEAD: usize = HEADER + 5;

    /// `capacity` is the size of the first record.
    pub(in crate::log) fn new(start: u64, time: u64, capacity: usize) -> Self {
        let mut entry = Vec::with_capacity(Self::OVERHEAD + capacity);
        entry.put_u8(VERSION);
        entry.put_u64(start);
        entry.put_u64(time);
        Self(entry)
    }

    /// How many bytes a record adds.
    pub(in crate::log) fn cost(record: &[u8]) -> usize {
        prost::length_delimiter_len(record.len()) + record.len()
    }

    pub(in crate::log) fn push(&mut self, record: &[u8]) {
        prost::encode_length_delimiter(record.len(), &mut self.0).expect("a vector grows");
        self.0.extend_from_slice(record);
    }

    pub(in crate::log) fn len(&self) -> usize {
        self.0.len()
    }

    pub(in crate::log) fn finish(self) -> Bytes {
        self.0.into()
    }
}
