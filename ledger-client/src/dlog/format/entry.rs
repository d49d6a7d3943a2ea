//! Decoding an entry. All integers are big-endian.
//!
//! | Thing | Layout |
//! |---|---|
//! | Entry | `u8` 1, `u32` codec, a block of records; before version 4, the records alone |
//! | Block | `u32` plain length, `u32` stored length, the stored bytes |
//! | Record | `u64` position << 16 and flags, `i64` txid, `u32` length, payload |
//! | Payload of a record set | `u32` `0x1000` and codec, `u32` count, a block of members |
//! | Member | `u32` length, payload |
//!
//! Codec 0 stores the bytes as they are, and 1 as a raw LZ4 block.

use bytes::{Buf, Bytes, TryGetError};

use crate::model::dlsn::Dlsn;

pub(super) const ENVELOPE_VERSION: u8 = 1;
pub(super) const CONTROL: u64 = 1;
pub(super) const END_OF_STREAM: u64 = 2;
const RECORD_SET: u64 = 4;

/// Java sends an entry before its records reach this size.
const MAX_PLAIN_ENTRY: usize = 1 << 20;
/// No LZ4 block grows by more than this factor. Java puts no other limit on a record set.
const MAX_LZ4_RATIO: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A user's record, or a set of them.
    Data,
    /// A record without user data. It is written only to tell the bookies that earlier entries are
    /// confirmed.
    Control,
    EndOfStream,
}

/// A record as it is stored in its entry. A record set stays packed until its members are wanted,
/// so that only one unpacked set is in memory at a time.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) kind: Kind,
    /// The place of the record, or of a set's first member.
    pub(crate) dlsn: Dlsn,
    pub(crate) txid: i64,
    /// The record's number among the segment's user records, from 1. It is 0 if Java's writer was
    /// configured not to count.
    pub(crate) position: u32,
    /// How many slots it takes: 1, or the number of members of a set. Never 0.
    pub(crate) count: u32,
    body: Body,
}

#[derive(Clone, Debug)]
enum Body {
    Single(Bytes),
    Set(Block),
}

#[derive(Clone, Debug)]
struct Block {
    is_compressed: bool,
    plain_length: usize,
    stored: Bytes,
}

/// The records of the entry that starts at `dlsn`.
pub(crate) fn decode_entry(
    mut dlsn: Dlsn,
    mut bytes: Bytes,
    has_envelope: bool,
) -> Result<Vec<Stored>, String> {
    if has_envelope {
        let version = bytes.try_get_u8().map_err(cut)?;
        if version != ENVELOPE_VERSION {
            return Err(format!("its envelope has the unknown version {version}"));
        }
        let block = Block::decode(bytes.try_get_u32().map_err(cut)?, bytes)?;
        if block.is_compressed && block.plain_length > MAX_PLAIN_ENTRY {
            return Err(format!("it claims to unpack to {} bytes", block.plain_length));
        }
        bytes = block.unpack()?;
    }
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let meta = bytes.try_get_u64().map_err(cut)?;
        let txid = bytes.try_get_i64().map_err(cut)?;
        let payload = take_sized(&mut bytes)?;
        let kind = match (meta & END_OF_STREAM, meta & CONTROL) {
            (0, 0) => Kind::Data,
            (0, _) => Kind::Control,
            _ => Kind::EndOfStream,
        };
        if kind == Kind::Data && txid < 0 {
            return Err(format!("a record has the transaction id {txid}"));
        }
        let (count, body) = match meta & RECORD_SET {
            0 => (1, Body::Single(payload)),
            _ => decode_set(payload)?,
        };
        let position = (meta >> 16) as u32;
        if position.checked_add(count).is_none_or(|after| after > 1 << 31) {
            return Err(format!("a record has the position {position}"));
        }
        if count > 0 {
            records.push(Stored { kind, dlsn, txid, position, count, body });
        }
        dlsn.slot += u64::from(count);
    }
    Ok(records)
}

fn decode_set(mut payload: Bytes) -> Result<(u32, Body), String> {
    let flags = payload.try_get_u32().map_err(cut)?;
    if flags & 0xf000 != 0x1000 {
        return Err(format!("a record set has the unknown version {}", flags >> 12 & 0xf));
    }
    let count = payload.try_get_u32().map_err(cut)?;
    let block = Block::decode(flags, payload)?;
    if count as usize > block.plain_length / 4 || (count == 0 && block.plain_length > 0) {
        return Err(format!("a record set of {} bytes claims {count} records", block.plain_length));
    }
    Ok((count, Body::Set(block)))
}

impl Stored {
    /// The place of the record, or of a set's last member.
    pub(crate) fn last(&self) -> Dlsn {
        Dlsn { slot: self.dlsn.slot + u64::from(self.count - 1), ..self.dlsn }
    }

    /// The `position` of the record, or of a set's last member.
    pub(crate) fn last_position(&self) -> u32 {
        self.position + (self.count - 1)
    }

    /// The payload of each slot. A damaged set gives none.
    pub(crate) fn payloads(self) -> Result<impl Iterator<Item = Bytes> + Send + use<>, String> {
        let (single, mut members) = match self.body {
            Body::Single(payload) => (Some(payload), Bytes::new()),
            Body::Set(block) => (None, block.unpack()?),
        };
        if single.is_none() {
            let mut rest = members.clone();
            (0..self.count).try_for_each(|_| take_sized(&mut rest).map(drop))?;
            if !rest.is_empty() {
                return Err(format!("a record set holds more than its {} records", self.count));
            }
        }
        Ok(single.into_iter().chain(std::iter::from_fn(move || take_sized(&mut members).ok())))
    }

    /// How much memory [`payloads`](Self::payloads) takes.
    #[cfg(feature = "fuzzing")]
    pub(crate) fn plain_length(&self) -> usize {
        match &self.body {
            Body::Single(payload) => payload.len(),
            Body::Set(block) => block.plain_length,
        }
    }
}

impl Block {
    /// Reads a block that fills `bytes`.
    fn decode(flags: u32, mut bytes: Bytes) -> Result<Self, String> {
        let plain_length = bytes.try_get_u32().map_err(cut)? as usize;
        let stored = take_sized(&mut bytes)?;
        let (is_compressed, is_possible) = match flags & 3 {
            0 => (false, plain_length == stored.len()),
            1 => (true, plain_length <= stored.len().saturating_mul(MAX_LZ4_RATIO)),
            codec => return Err(format!("it is compressed with the unknown codec {codec}")),
        };
        if !is_possible || !bytes.is_empty() {
            return Err("its lengths do not agree".into());
        }
        Ok(Self { is_compressed, plain_length, stored })
    }

    fn unpack(self) -> Result<Bytes, String> {
        if !self.is_compressed {
            return Ok(self.stored);
        }
        let mut plain = vec![0; self.plain_length];
        match lz4_flex::block::decompress_into(&self.stored, &mut plain) {
            Ok(length) if length == plain.len() => Ok(plain.into()),
            Ok(length) => Err(format!("it unpacks to {length} bytes, not {}", plain.len())),
            Err(error) => Err(format!("its LZ4 data is bad: {error}")),
        }
    }
}

/// Takes a length, and that many bytes.
fn take_sized(bytes: &mut Bytes) -> Result<Bytes, String> {
    let (requested, available) = (bytes.try_get_u32().map_err(cut)? as usize, bytes.len());
    if requested > available {
        return Err(cut(TryGetError { requested, available }));
    }
    Ok(bytes.split_to(requested))
}

fn cut(error: TryGetError) -> String {
    format!("it is cut short: a field of {} bytes has only {}", error.requested, error.available)
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;

    /// Two members of 40 times `z`, as Java compressed them.
    const SET: &[u8] = b"\0\0\x10\x01\0\0\0\x02\0\0\0\x58\0\0\0\x13\
                         \x5f\0\0\0\x28\x7a\x01\0\x14\x0f\x2c\0\x14\x50zzzzz";

    fn record(meta: u64, payload: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_u64(meta);
        bytes.put_i64(20);
        bytes.put_u32(payload.len() as u32);
        [&bytes, payload].concat()
    }

    fn payloads(plain: &[u8]) -> Result<Vec<Bytes>, String> {
        let records = decode_entry(Dlsn::new(1, 0, 0), Bytes::copy_from_slice(plain), false)?;
        let sets: Result<Vec<_>, _> = records.into_iter().map(Stored::payloads).collect();
        Ok(sets?.into_iter().flatten().collect())
    }

    #[test]
    fn members_of_a_set_take_a_slot_each() {
        let plain = [record(1 << 16 | RECORD_SET, SET), record(3 << 16, b"e")].concat();
        assert_eq!(payloads(&plain).unwrap(), [&[b'z'; 40][..], &[b'z'; 40], b"e"]);
        let records = decode_entry(Dlsn::new(1, 7, 0), plain.into(), false).unwrap();
        assert_eq!((records[0].last(), records[0].last_position()), (Dlsn::new(1, 7, 1), 2));
        assert_eq!(records[1].dlsn, Dlsn::new(1, 7, 2));
    }

    #[test]
    fn every_cut_and_every_wrong_size_is_an_error() {
        let plain = record(RECORD_SET, SET);
        assert!((1..plain.len()).all(|length| payloads(&plain[..length]).is_err()));
        for (at, value) in [(2, 0x20), (3, 2), (7, 0), (7, 1), (7, 3), (8, 1), (11, 0x59), (15, 9)]
        {
            let mut set = SET.to_vec();
            set[at] = value;
            assert!(payloads(&record(RECORD_SET, &set)).is_err(), "byte {at} as {value}");
        }
    }
}
