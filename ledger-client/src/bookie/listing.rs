//! A bookie's list of the entries that it has of one ledger.
//!
//! A header of 64 bytes holds a version and the number of groups. A group is a series of runs of
//! ids: the start of the first run and of the last, their length, and the distance between starts.

use bytes::Buf;

use crate::BookieError;
use crate::model::ids::MAX_ENTRY_ID;

const HEADER_BYTES: usize = 64;
const GROUP_BYTES: usize = 24;

/// The default is the list of a bookie that has never seen the ledger.
#[derive(Default)]
pub(crate) struct Listing(Vec<Group>);

struct Group {
    first_start: i64,
    last_start: i64,
    length: i64,
    period: i64,
}

impl Listing {
    /// How long a list of so many runs can be. Bookies give each run a group of its own.
    pub(crate) fn size(runs: u64) -> u64 {
        runs.saturating_mul(GROUP_BYTES as u64).saturating_add(HEADER_BYTES as u64)
    }

    pub(crate) fn decode(data: &[u8]) -> Result<Self, BookieError> {
        let (mut header, body) = data.split_at_checked(HEADER_BYTES).ok_or(BookieError::Corrupt)?;
        if header.get_i32() != 0 {
            return Err(BookieError::Unsupported);
        }
        let group = |mut fields: &[u8]| Group {
            first_start: fields.get_i64(),
            last_start: fields.get_i64(),
            length: fields.get_u32().into(),
            period: fields.get_u32().into(),
        };
        let groups: Vec<_> = body.chunks_exact(GROUP_BYTES).map(group).collect();
        let is_sound = usize::try_from(header.get_u32()) == Ok(groups.len())
            && groups.is_sorted_by_key(|group| group.first_start)
            && groups.iter().all(|group| {
                (0..=group.last_start).contains(&group.first_start)
                    && group.last_start < MAX_ENTRY_ID
            });
        if is_sound { Ok(Self(groups)) } else { Err(BookieError::Corrupt) }
    }

    pub(crate) fn contains(&self, entry: i64) -> bool {
        let before = &self.0[..self.0.partition_point(|group| group.first_start <= entry)];
        before.last().is_some_and(|group| {
            let offset = entry - group.first_start;
            entry < group.last_start + group.length
                && offset.checked_rem(group.period).unwrap_or(offset) < group.length
        })
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;

    fn sample() -> Vec<u8> {
        let mut data = [0, 2].map(i32::to_be_bytes).concat();
        data.resize(HEADER_BYTES, 0);
        for (first, last, length, period) in [(1, 7, 2, 3), (20, 20, 3, 0)] {
            data.put_i64(first);
            data.put_i64(last);
            data.put_i32(length);
            data.put_i32(period);
        }
        data
    }

    #[test]
    fn groups_stand_for_their_runs() {
        let listing = Listing::decode(&sample()).unwrap();
        let held = Vec::from_iter((0..30).filter(|entry| listing.contains(*entry)));
        assert_eq!(held, [1, 2, 4, 5, 7, 8, 20, 21, 22]);
    }

    #[test]
    fn a_cut_list_is_refused_and_a_damaged_one_causes_no_panic() {
        for at in 0..sample().len() {
            assert!(Listing::decode(&sample()[..at]).is_err());
            for byte in [0x7f, 0x80, 0xff] {
                let mut data = sample();
                data[at] = byte;
                if let Ok(listing) = Listing::decode(&data) {
                    assert!(!listing.contains(-1) && !listing.contains(i64::MAX));
                }
            }
        }
    }
}
