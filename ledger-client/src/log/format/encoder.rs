//! Entries as they are written.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};

use super::batch::{EXTENDED_HEADER, PLAIN_HEADER};
use super::{Producers, now, set_producer};
use crate::EntryId;
use crate::log::engine::{Batch, Segment};

/// The size of each entry of a batch that does not fit one.
const PART_BYTES: usize = 1 << 20;

/// A record of this size is not copied until it is sent.
const LARGE_RECORD: usize = 16 << 10;

/// After this many bytes, a ledger that has producers writes a *checkpoint*: a batch that lists all
/// producers. A recovery reads only from the last checkpoint on. Each entry counts for at least
/// `ENTRY_WEIGHT` bytes, which also bounds the number of entries to read.
const CHECKPOINT_BYTES: usize = 4 << 20;
const ENTRY_WEIGHT: usize = 4 << 10;

/// What one call appends.
pub(in crate::log) struct Item {
    /// The position of its first record.
    pub(in crate::log) position: u64,
    /// The first record. It is kept outside `others`, so that a single record needs no `Vec`.
    pub(in crate::log) first: Option<Bytes>,
    pub(in crate::log) others: Vec<Bytes>,
    /// A producer, and its next sequence number after this.
    pub(in crate::log) producer: Option<(String, u64)>,
    /// The time of its records, for an import. `None` means the time at which they are sent.
    pub(in crate::log) time: Option<u64>,
}

/// A batch that waits for its ledger.
#[derive(Default)]
pub(in crate::log) struct Pending {
    /// The position after its last record, and how many it has.
    end: u64,
    count: u64,
    time: Option<u64>,
    producers: Vec<(String, u64)>,
    /// The records, each preceded by its length. The bytes are those of all `chunks`, followed by
    /// `tail`.
    chunks: Vec<Bytes>,
    tail: Vec<u8>,
}

impl Pending {
    fn len(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum::<usize>() + self.tail.len()
    }

    /// Whether an entry of version 1, of at most `max_entry` bytes, can hold the batch.
    pub(in crate::log) fn is_plain(&self, max_entry: usize) -> bool {
        self.producers.is_empty() && PLAIN_HEADER + self.len() <= max_entry
    }
}

impl Batch for Pending {
    type Item = Item;

    fn cost(item: &Item) -> usize {
        let cost = |record: &Bytes| prost::length_delimiter_len(record.len()) + record.len();
        let producer = item.producer.as_ref().map_or(0, |(name, _)| name.len() + 10);
        (item.first.iter().chain(&item.others).map(cost).sum::<usize>() + producer).max(1)
    }

    fn admits(&self, item: &Item) -> bool {
        self.time == item.time
    }

    fn push(&mut self, item: Item) {
        (self.end, self.time) = (item.position, item.time);
        for record in item.first.into_iter().chain(item.others) {
            put_length(&mut self.tail, record.len());
            if record.len() < LARGE_RECORD {
                self.tail.extend_from_slice(&record);
            } else {
                self.chunks.extend([std::mem::take(&mut self.tail).into(), record]);
            }
            (self.end, self.count) = (self.end + 1, self.count + 1);
        }
        if let Some((name, next)) = item.producer {
            match self.producers.last_mut().filter(|(last, _)| *last == name) {
                Some((_, known)) => *known = next,
                None => self.producers.push((name, next)),
            }
        }
    }
}

fn put_length(buffer: &mut Vec<u8>, length: usize) {
    prost::encode_length_delimiter(length, buffer).expect("a vector grows");
}

/// The log's next position and latest time after a batch.
#[derive(Clone, Copy, Debug)]
pub(in crate::log) struct Reached {
    pub(in crate::log) position: u64,
    pub(in crate::log) time: u64,
}

/// Encodes the entries of one ledger. It uses format version 1 unless a batch needs version 2.
pub(in crate::log) struct Encoder {
    max_entry: usize,
    /// Whether the log's head allows entries of version 2.
    is_extended: bool,
    /// The latest time so far. Record times never fall, even if the system clock does, so that a
    /// binary search by time works.
    clock: u64,
    /// The producers after all that has been encoded.
    sent: Producers,
    /// The header's `producers_from`, and how many bytes count towards the next checkpoint since
    /// that entry.
    producers_from: Option<(u64, usize)>,
    /// The log's position and producers after the batches that are durable.
    pub(in crate::log) reached: Reached,
    pub(in crate::log) producers: Producers,
}

impl Encoder {
    pub(in crate::log) fn new(
        reached: Reached,
        producers: Producers,
        is_extended: bool,
        max_entry: usize,
    ) -> Self {
        let (clock, sent) = (reached.time, producers.clone());
        Self { max_entry, is_extended, clock, sent, producers_from: None, reached, producers }
    }

    /// Adds the fields of version 2 to `header`, except the part number and the count of parts.
    /// Returns the start of the body, which lists producers.
    fn extend(&mut self, header: &mut Vec<u8>, batch: &Pending, first: EntryId) -> Bytes {
        batch.producers.iter().for_each(|(name, next)| set_producer(&mut self.sent, name, *next));
        if !batch.producers.is_empty() {
            self.producers_from.get_or_insert((first.0, 0));
        }
        // A checkpoint's own header points to the previous checkpoint, because the ledger may end
        // before all parts of the new one are written.
        header.put_u64(self.producers_from.map_or(0, |(from, _)| from + 1));
        header.put_u32(batch.count.try_into().expect("a batch has a limited number of records"));

        let is_checkpoint =
            self.producers_from.is_some_and(|(_, weight)| weight >= CHECKPOINT_BYTES);
        if let Some((from, weight)) = &mut self.producers_from {
            if is_checkpoint {
                (*from, *weight) = (first.0, 0);
            }
            *weight += batch.len().max(ENTRY_WEIGHT);
        }
        let listed: Vec<(&String, &u64)> = match is_checkpoint {
            true => self.sent.iter().collect(),
            false => batch.producers.iter().map(|(name, next)| (name, next)).collect(),
        };
        let mut body = vec![u8::from(is_checkpoint)];
        body.put_u16(listed.len().try_into().expect("a batch names a limited number of producers"));
        for (name, next) in listed {
            put_length(&mut body, name.len());
            body.extend_from_slice(name.as_bytes());
            body.put_u64(*next);
        }
        body.into()
    }
}

impl Segment for Encoder {
    type Batch = Pending;
    type Receipt = Reached;
    type Entries = Parts;

    fn takes(&self, batch: &Pending) -> bool {
        self.is_extended || batch.is_plain(self.max_entry)
    }

    fn encode(&mut self, batch: &Pending, first: EntryId) -> (Parts, Reached) {
        let is_plain = self.producers_from.is_none() && batch.is_plain(self.max_entry);
        if batch.count == 0 && batch.producers.is_empty() {
            return (Parts::default(), Reached { position: batch.end, time: 0 });
        }
        let time = batch.time.unwrap_or_else(|| now().max(self.clock));
        self.clock = self.clock.max(time);
        let mut header = vec![if is_plain { 1 } else { 2 }];
        header.put_u64(batch.end - batch.count);
        header.put_u64(time);

        let mut body = VecDeque::with_capacity(batch.chunks.len() + 2);
        if !is_plain {
            body.push_back(self.extend(&mut header, batch, first));
        }
        body.extend(batch.chunks.iter().cloned());
        body.push_back(Bytes::copy_from_slice(&batch.tail));
        let left = body.iter().map(Bytes::len).sum();
        let part_len = match is_plain || EXTENDED_HEADER + left <= self.max_entry {
            true => left,
            false => self.max_entry.min(PART_BYTES) - EXTENDED_HEADER,
        };
        let parts = left.div_ceil(part_len).try_into().expect("a batch has a limited size");
        let numbers = (!is_plain).then_some((0, parts));
        (Parts { header, numbers, body, left, part_len }, Reached { position: batch.end, time })
    }

    fn stored(&mut self, batch: &Pending, reached: &Reached) {
        self.reached = Reached { time: self.reached.time.max(reached.time), ..*reached };
        let producers = &mut self.producers;
        batch.producers.iter().for_each(|(name, next)| set_producer(producers, name, *next));
    }
}

/// The entries of one batch.
#[derive(Default)]
pub(in crate::log) struct Parts {
    header: Vec<u8>,
    /// The number of the next part, and how many there are. Version 1 has neither.
    numbers: Option<(u32, u32)>,
    /// What is left of the body, and its length.
    body: VecDeque<Bytes>,
    left: usize,
    part_len: usize,
}

impl Iterator for Parts {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let mut wanted = Some(self.left.min(self.part_len)).filter(|length| *length > 0)?;
        self.left -= wanted;
        let mut entry = Vec::with_capacity(EXTENDED_HEADER + wanted);
        entry.extend_from_slice(&self.header);
        if let Some((part, parts)) = &mut self.numbers {
            entry.put_u32(*part);
            entry.put_u32(*parts);
            *part += 1;
        }
        while let Some(chunk) = self.body.front_mut().filter(|_| wanted > 0) {
            let length = wanted.min(chunk.len());
            entry.extend_from_slice(&chunk[..length]);
            chunk.advance(length);
            wanted -= length;
            self.body.pop_front_if(|chunk| chunk.is_empty());
        }
        Some(entry.into())
    }
}
