//! Turning appends into entries, in the layout that [`entry`](super::entry) describes.

use std::iter::{Once, once};

use bytes::{BufMut, Bytes};

use super::entry::{CONTROL, END_OF_STREAM, ENVELOPE_VERSION};
use super::{END_TXID, End};
use crate::EntryId;
use crate::log::engine::{Batch, Segment};
use crate::model::dlsn::Dlsn;

const ENVELOPE: usize = 13;
const RECORD_HEADER: usize = 20;
/// How many bytes an entry with one record needs besides the payload.
pub(crate) const OVERHEAD: usize = ENVELOPE + RECORD_HEADER;
/// Java takes no larger record.
pub(crate) const MAX_PAYLOAD: usize = (1 << 20) - (8 << 10) - RECORD_HEADER;

/// A record to be written.
pub(crate) struct Item {
    txid: u64,
    flags: u64,
    payload: Bytes,
}

impl Item {
    pub(crate) fn record(txid: u64, payload: Bytes) -> Self {
        Self { txid, flags: 0, payload }
    }

    pub(crate) fn end_of_stream() -> Self {
        Self { txid: END_TXID, flags: END_OF_STREAM, payload: "endOfStream".into() }
    }

    pub(crate) fn txid(&self) -> u64 {
        self.txid
    }
}

/// The records of one entry. The engine never hands over an empty one.
#[derive(Default)]
pub(crate) struct Pending(Vec<Item>);

impl Pending {
    pub(crate) fn first_txid(&self) -> u64 {
        self.0[0].txid
    }

    fn users_records(&self) -> u32 {
        self.0.iter().map(|item| u32::from(item.flags == 0)).sum()
    }
}

impl Batch for Pending {
    type Item = Item;

    fn cost(item: &Item) -> usize {
        RECORD_HEADER + item.payload.len()
    }

    fn admits(&self, _: &Item) -> bool {
        true
    }

    fn push(&mut self, item: Item) {
        self.0.push(item);
    }
}

/// Writes the entries of one segment.
pub(crate) struct Encoder {
    number: u64,
    /// The position of the last record that was encoded.
    position: u32,
    /// Where the acknowledged records end, once there are any.
    pub(crate) end: Option<End>,
    /// Whether a record has been acknowledged since the last control record.
    owes_control: bool,
}

impl Encoder {
    pub(crate) fn new(number: u64) -> Self {
        Self { number, position: 0, end: None, owes_control: false }
    }

    fn entry(&mut self, items: &[Item]) -> Bytes {
        let length: usize = items.iter().map(Pending::cost).sum();
        let mut entry = Vec::with_capacity(ENVELOPE + length);
        entry.put_u8(ENVELOPE_VERSION);
        for field in [0, length, length] {
            entry.put_u32(field as u32);
        }
        for Item { txid, flags, payload } in items {
            self.position += u32::from(*flags == 0);
            entry.put_u64(u64::from(self.position) << 16 | flags);
            entry.put_u64(*txid);
            entry.put_u32(payload.len() as u32);
            entry.put_slice(payload);
        }
        entry.into()
    }
}

impl Segment for Encoder {
    type Batch = Pending;
    /// The places of the entry's first and last record.
    type Receipt = (Dlsn, Dlsn);
    type Entries = Once<Bytes>;

    /// Java counts a segment's records in an `int`.
    fn takes(&self, batch: &Pending) -> bool {
        self.position + batch.users_records() <= i32::MAX.cast_unsigned()
    }

    fn encode(&mut self, batch: &Pending, entry: EntryId) -> (Once<Bytes>, (Dlsn, Dlsn)) {
        let at = |slot: usize| Dlsn::new(self.number, entry.0, slot as u64);
        let places = (at(0), at(batch.0.len() - 1));
        (once(self.entry(&batch.0)), places)
    }

    fn stored(&mut self, batch: &Pending, (_, last): &(Dlsn, Dlsn)) {
        let count = self.end.map_or(0, |end| end.count) + batch.users_records();
        let txid = batch.0[batch.0.len() - 1].txid.cast_signed();
        (self.end, self.owes_control) = (Some(End { last: Some(*last), txid, count }), true);
    }

    /// Writes a control record after the last user record, because Java's tails learn that an entry
    /// is confirmed only from a later entry. A recovery takes the segment's last transaction id and
    /// its record count from the last record, so the control record repeats both.
    fn filler(&mut self) -> Option<Bytes> {
        let end = self.end.filter(|_| std::mem::take(&mut self.owes_control))?;
        let txid = end.txid.cast_unsigned();
        Some(self.entry(&[Item { txid, flags: CONTROL, payload: "control".into() }]))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Kind, decode_entry};
    use super::*;

    #[test]
    fn an_entry_is_written_as_java_writes_it_and_one_control_record_follows() {
        let (mut encoder, batch) = (Encoder::new(1), Pending(vec![Item::record(20, "e".into())]));
        assert_eq!(encoder.filler(), None);
        let (mut entries, receipt) = encoder.encode(&batch, EntryId(0));
        let java =
            b"\x01\0\0\0\0\0\0\0\x15\0\0\0\x15\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\0\x14\0\0\0\x01e";
        assert_eq!(entries.next().unwrap(), java[..]);
        encoder.stored(&batch, &receipt);
        let control = &decode_entry(receipt.0, encoder.filler().unwrap(), true).unwrap()[0];
        assert_eq!((control.kind, control.txid, control.position), (Kind::Control, 20, 1));
        assert_eq!(encoder.filler(), None);
    }
}
