//! What DistributedLog stores, in znodes and in entries. No I/O.
//!
//! Java clients read and write the same data, so no layout here may change. A decoder's error gives
//! only the reason, and its caller adds the stream and the segment.

mod binding;
mod encoder;
mod entry;
mod segment;

pub(crate) use self::binding::Binding;
pub(super) use self::encoder::{Encoder, Item, MAX_PAYLOAD, OVERHEAD, Pending};
pub(crate) use self::entry::{Kind, Stored, decode_entry};
pub(crate) use self::segment::{End, Segment, Truncation};

/// The transaction id of the record that ends a stream. Those of users lie below it.
pub(super) const END_TXID: u64 = i64::MAX.cast_unsigned();

/// A number as Java writes it into a znode. Negative ones are refused.
pub(super) fn decimal(data: &[u8]) -> Option<u64> {
    str::from_utf8(data).ok()?.parse::<i64>().ok()?.try_into().ok()
}
