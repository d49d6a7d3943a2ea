//! The list of a ledger's entries on one bookie.
//!
//! A header of 64 bytes holds a version and the number of groups. A group describes evenly spaced
//! runs of consecutive entry ids with four numbers: the start of the first run, the start of the
//! last run, the length of each run, and the distance between starts.

use bytes::{BufMut, Bytes};

use crate::jute::Fields;

const HEADER: usize = 64;

/// Gives each run a group of its own, as a real bookie does.
pub(super) fn encode(entries: impl Iterator<Item = i64>) -> Bytes {
    let mut runs: Vec<(i64, i32)> = Vec::new();
    for entry in entries {
        match runs.last_mut() {
            Some((start, length)) if *start + i64::from(*length) == entry => *length += 1,
            _ => runs.push((entry, 1)),
        }
    }
    let mut listing = [0, runs.len() as i32].map(i32::to_be_bytes).concat();
    listing.resize(HEADER, 0);
    for (start, length) in runs {
        listing.put_i64(start);
        listing.put_i64(start);
        listing.put_i32(length);
        listing.put_i32(0);
    }
    listing.into()
}

pub(super) fn decode(listing: &[u8]) -> Option<Vec<u64>> {
    let mut groups = Fields(listing.get(HEADER..)?);
    let mut entries = Vec::new();
    while !groups.0.is_empty() {
        let [first, last] = [groups.long()?, groups.long()?].map(i64::cast_unsigned);
        let [length, period] = [groups.int()?, groups.int()?].map(i32::cast_unsigned);
        let starts = (first..=last).step_by(period.max(1) as usize);
        entries.extend(starts.flat_map(|start| start..start + u64::from(length)));
    }
    Some(entries)
}
