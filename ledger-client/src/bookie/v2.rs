//! Version 2 of the bookie protocol: fixed fields behind a version, an opcode and flags.
#![warn(clippy::cast_possible_truncation)]

use bytes::{Buf, BufMut, Bytes, TryGetError};

use super::outbox::Outbox;
use super::{Answer, Correlation, Decoded, check_status};
use crate::LedgerId;
use crate::model::digest::MasterKey;
use crate::model::entry::Sealed;

const VERSION: u8 = 2;
const ADD: u8 = 1;
const BATCH_READ: u8 = 7;

pub(super) fn encode_add(key: MasterKey, entry: Sealed, out: &mut Outbox) {
    let frame = out.frame(4 + key.0.len() + entry.stored_len());
    frame.put_slice(&[VERSION, ADD, 0, 0]);
    frame.put_slice(&key.0);
    out.put_entry(entry);
}

pub(super) fn encode_batch_read(
    id: u64,
    ledger: LedgerId,
    first: i64,
    count: usize,
    max_bytes: usize,
    out: &mut Outbox,
) {
    let frame = out.frame(40);
    frame.put_slice(&[VERSION, BATCH_READ, 0, 0]);
    frame.put_i64(ledger.wire());
    frame.put_i64(first);
    frame.put_u64(id);
    frame.put_i32(i32::try_from(count).unwrap_or(i32::MAX));
    frame.put_u64(max_bytes as u64);
}

pub(super) fn decode(mut frame: Bytes) -> Decoded {
    let truncated = |_: TryGetError| "a reply is truncated".to_owned();
    let [_, opcode, ..] = frame.try_get_u32().map_err(truncated)?.to_be_bytes();
    if opcode != ADD && opcode != BATCH_READ {
        return Err(format!("a reply has the unexpected opcode {opcode}"));
    }
    let status = check_status(frame.try_get_i32().map_err(truncated)?);
    let ledger = frame.try_get_i64().map_err(truncated)?;
    let entry = frame.try_get_i64().map_err(truncated)?;
    if opcode == ADD {
        return Ok((Correlation::Add { ledger, entry }, status.map(|()| Answer::default())));
    }
    let id = frame.try_get_u64().map_err(truncated)?;
    // A bad length ends the batch early. The reader asks again for what it does not get.
    let entries = std::iter::from_fn(|| {
        let len = frame.try_get_u32().ok()? as usize;
        (1..=frame.len()).contains(&len).then(|| frame.split_to(len))
    });
    let answer = status.map(|()| Answer { entries: entries.collect(), ..Answer::default() });
    Ok((Correlation::Id(id), answer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_is_cut_anywhere_gives_its_whole_entries_or_an_error() {
        let mut frame = vec![VERSION, BATCH_READ, 0, 0, 0, 0, 0, 0];
        [7, 0, 42].into_iter().for_each(|field| frame.put_i64(field));
        frame.put_slice(b"\0\0\0\x02ab\0\0\0\x01c");
        for len in 0..=frame.len() {
            let entries = decode(frame[..len].to_vec().into()).ok().map(|(id, answer)| {
                assert_eq!(id, Correlation::Id(42));
                answer.unwrap().entries.len()
            });
            let whole = [32, 38, 43].iter().filter(|&&end| end <= len).count();
            assert_eq!(entries, whole.checked_sub(1), "cut at {len}");
        }
    }
}
