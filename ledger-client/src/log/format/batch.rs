//! Entries as they are read: their headers, and the batches of records that they hold.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::{FormatError, MAX_NUMBER, check_version, require};

/// The length of a header of version 1, and of version 2.
pub(super) const PLAIN_HEADER: usize = 1 + 8 + 8;
pub(super) const EXTENDED_HEADER: usize = PLAIN_HEADER + 8 + 4 + 4 + 4;

/// No batch is longer, whatever the largest entry of its cluster is.
const MAX_BODY: usize = (1 << 30) + (16 << 20);

/// What any one entry says about the batch that it is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::log) struct Header {
    /// The position of the batch's first record, and the one after its last.
    pub(in crate::log) start: u64,
    pub(in crate::log) end: u64,
    pub(in crate::log) time: u64,
    /// The entry from which a recovery must read in order to learn the producers' sequence numbers.
    /// `None` if no batch in this ledger has changed them so far.
    pub(in crate::log) producers_from: Option<u64>,
    /// Which of the batch's entries this is, from 0, and how many there are.
    pub(in crate::log) part: u32,
    pub(super) parts: u32,
    is_extended: bool,
}

impl Header {
    /// Takes the header off an entry.
    pub(in crate::log) fn take(entry: &mut Bytes) -> Result<Self, FormatError> {
        entry.first().map_or(Ok(()), |&version| check_version(version.into()))?;
        let is_extended = entry.first() == Some(&2);
        let length = if is_extended { EXTENDED_HEADER } else { PLAIN_HEADER };
        require(entry.len() > length, "the entry is too short to hold anything")?;
        entry.advance(1);
        let (start, time) = (entry.get_u64(), entry.get_u64());
        require(start < MAX_NUMBER && time < MAX_NUMBER, "the entry's header is out of range")?;
        let (producers_from, records, part, parts) = match is_extended {
            true => {
                let from = entry.get_u64().checked_sub(1);
                (from, entry.get_u32().into(), entry.get_u32(), entry.get_u32())
            }
            false => (None, count_records(entry)?, 0, 1),
        };
        require(part < parts, "the entry's part number is out of range")?;
        Ok(Self { start, end: start + records, time, producers_from, part, parts, is_extended })
    }

    /// The position at which the ledger ends if this is its last entry. An incomplete batch does
    /// not count.
    pub(in crate::log) fn reached(&self) -> u64 {
        if self.part + 1 == self.parts { self.end } else { self.start }
    }
}

fn take_field(rest: &mut Bytes) -> Result<Bytes, FormatError> {
    let length = prost::decode_length_delimiter(&mut *rest).unwrap_or(usize::MAX);
    require(length <= rest.len(), "a name or a record is longer than its batch")?;
    Ok(rest.split_to(length))
}

fn count_records(mut rest: &[u8]) -> Result<u64, FormatError> {
    let mut count = 0;
    while !rest.is_empty() {
        let length = prost::decode_length_delimiter(&mut rest).unwrap_or(usize::MAX);
        require(length <= rest.len(), "a record is longer than its entry")?;
        rest.advance(length);
        count += 1;
    }
    Ok(count)
}

/// Each producer's next sequence number. One that is not listed starts at 0.
pub(in crate::log) type Producers = BTreeMap<String, u64>;

/// Sets a producer's next sequence number.
pub(in crate::log) fn set_producer(producers: &mut Producers, name: &str, next: u64) {
    match producers.get_mut(name) {
        _ if next == 0 => _ = producers.remove(name),
        Some(known) => *known = next,
        None => _ = producers.insert(name.to_owned(), next),
    }
}

/// Consecutive records that were written together, as an iterator of their payloads.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The position of the next record, and the one after the last.
    pub(in crate::log) start: u64,
    pub(in crate::log) end: u64,
    pub(in crate::log) time: u64,
    /// Whether `producers` lists every producer of the log. Otherwise it lists only those that this
    /// batch changed.
    is_checkpoint: bool,
    producers: Vec<(String, u64)>,
    records: Bytes,
}

impl Batch {
    /// Decodes and checks an entry that holds a complete batch.
    pub fn decode(entry: Bytes) -> Result<Self, FormatError> {
        let batch = Assembler::default().push(entry)?;
        batch.ok_or_else(|| FormatError::Malformed("the entry is only a part of a batch".into()))
    }

    fn new(header: Header, mut body: Bytes) -> Result<Self, FormatError> {
        let Header { start, end, time, .. } = header;
        let (mut is_checkpoint, mut producers) = (false, Vec::new());
        if header.is_extended {
            require(body.len() >= 3 && body[0] <= 1, "the batch's producers are damaged")?;
            is_checkpoint = body.get_u8() == 1;
            for _ in 0..body.get_u16() {
                let name = String::from_utf8(take_field(&mut body)?.into());
                let (Ok(name), Ok(next)) = (name, body.try_get_u64()) else {
                    return Err(FormatError::Malformed("the batch's producers are damaged".into()));
                };
                producers.push((name, next));
            }
            let count = count_records(&body)?;
            require(count == end - start, "the batch has another number of records than it says")?;
        }
        Ok(Self { start, end, time, is_checkpoint, producers, records: body })
    }

    /// Applies the batch's sequence numbers to `producers`.
    pub(in crate::log) fn update(&self, producers: &mut Producers) {
        if self.is_checkpoint {
            producers.clear();
        }
        self.producers.iter().for_each(|(name, next)| set_producer(producers, name, *next));
    }
}

impl Iterator for Batch {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        if self.start >= self.end {
            return None;
        }
        self.start += 1;
        take_field(&mut self.records).ok()
    }
}

/// Puts batches together from the consecutive entries of one ledger.
#[derive(Debug, Default)]
pub struct Assembler {
    /// The header of the last entry and the body so far, while a batch is not whole.
    partial: Option<(Header, Vec<u8>)>,
}

impl Assembler {
    /// Takes the payload of the next entry, and gives the batch that it completes.
    pub fn push(&mut self, mut entry: Bytes) -> Result<Option<Batch>, FormatError> {
        let header = Header::take(&mut entry)?;
        let mut body = match self.partial.take() {
            None if header.parts == 1 => return Batch::new(header, entry).map(Some),
            None if header.part == 0 => Vec::new(),
            Some((last, body)) if header == (Header { part: last.part + 1, ..last }) => body,
            _ => {
                return Err(FormatError::Malformed("the parts of a batch are out of order".into()));
            }
        };
        require(body.len() + entry.len() <= MAX_BODY, "the batch is longer than any can be")?;
        body.extend_from_slice(&entry);
        if header.part + 1 == header.parts {
            return Batch::new(header, body.into()).map(Some);
        }
        self.partial = Some((header, body));
        Ok(None)
    }
}
