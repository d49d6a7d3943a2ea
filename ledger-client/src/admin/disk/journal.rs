//! The layout of a journal: a header, then records that are each preceded by their length, then
//! zeros.

use bytes::Bytes;

use super::Result;
use super::source::Source;

/// From version 5 on, the header and each write are padded to a multiple of this.
const SECTOR: u64 = 512;
/// This value in the length field marks padding. The padding's length follows.
const PADDING: i32 = -0x100;

#[derive(Debug)]
pub(super) struct Journal {
    is_padded: bool,
}

impl Journal {
    pub(super) fn start(source: &mut Source) -> Result<Self> {
        const EXPECTED: &str = "a journal of version 2 to 6";
        let is_padded = match source.version(b"BKLG", EXPECTED)? {
            2..=4 => false,
            5 | 6 => true,
            _ => return Err(source.wrong_format(EXPECTED)),
        };
        if is_padded {
            source.seek(SECTOR, 0)?;
        }
        Ok(Self { is_padded })
    }

    /// The next record, and the offset of its length.
    pub(super) fn next(&self, source: &mut Source) -> Result<Option<(u64, Bytes)>> {
        loop {
            let start = source.at();
            match source.record_length()? {
                None if self.is_padded && !start.is_multiple_of(SECTOR) => {
                    return Err(source.torn(start, "the last write stops short of its padding"));
                }
                None => return Ok(None),
                Some(PADDING) if self.is_padded => {
                    let len = u32::from_be_bytes(source.array(start)?);
                    source.seek(source.at() + u64::from(len), start)?;
                }
                Some(len) => {
                    let len = u64::from(len.cast_unsigned());
                    return Ok(Some((start, source.bytes(len, start)?)));
                }
            }
        }
    }
}
