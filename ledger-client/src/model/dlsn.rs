//! Where a record is in a DistributedLog stream.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::Error;

/// The place of a record in a DistributedLog stream. Later records have greater ones, with gaps.
///
/// It prints as `segment:entry:slot`. It parses from that, from Java's Base64 form, and from the
/// `DLSN{…}` that Java prints in its logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Dlsn {
    /// The segment's number. A stream's first is usually 1.
    pub segment: u64,
    /// The entry of that segment's ledger.
    pub entry: u64,
    /// The record's index in that entry.
    pub slot: u64,
}

impl Dlsn {
    /// The place with these three numbers.
    pub const fn new(segment: u64, entry: u64, slot: u64) -> Self {
        Self { segment, entry, slot }
    }

    /// Where a reader resumes that has dealt with this record. No record need be exactly there.
    #[must_use]
    pub fn next(self) -> Self {
        Self { slot: self.slot.saturating_add(1), ..self }
    }

    /// The text that Java's `DLSN.deserialize` takes.
    #[doc(alias = "serialize")]
    pub fn to_base64(self) -> String {
        let mut bytes = vec![1];
        for number in [self.segment, self.entry, self.slot] {
            bytes.put_i64(number.try_into().unwrap_or(i64::MAX));
        }
        BASE64_STANDARD.encode(bytes)
    }

    /// The first place at or after Java's numbers, in which -1 stands for "before the first".
    pub(crate) fn from_signed(segment: i64, entry: i64, slot: i64) -> Self {
        match [segment, entry, slot].map(u64::try_from) {
            [Err(_), ..] => Self::new(0, 0, 0),
            [Ok(segment), Err(_), _] => Self::new(segment, 0, 0),
            [Ok(segment), Ok(entry), slot] => Self::new(segment, entry, slot.unwrap_or(0)),
        }
    }

    pub(crate) fn from_base64(text: &[u8]) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(text).ok()?;
        let ((0, 200) | (1, 25)) = (*bytes.first()?, bytes.len()) else { return None };
        let mut fields = &bytes[1..];
        Some(Self::from_signed(fields.get_i64(), fields.get_i64(), fields.get_i64()))
    }

    fn from_numbers(text: &str) -> Option<Self> {
        let logged = text.strip_prefix("DLSN{").and_then(|text| text.strip_suffix('}'));
        let numbers: Option<Vec<i64>> = match logged {
            Some(fields) => {
                fields.split(',').map(|it| it.split_once('=')?.1.parse().ok()).collect()
            }
            None => text.split(':').map(|it| it.parse().ok().filter(|it| *it >= 0)).collect(),
        };
        let [segment, entry, slot] = numbers?.try_into().ok()?;
        Some(Self::from_signed(segment, entry, slot))
    }
}

impl fmt::Display for Dlsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.segment, self.entry, self.slot)
    }
}

impl FromStr for Dlsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        Self::from_numbers(text).or_else(|| Self::from_base64(text.as_bytes())).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{text:?} is not a DLSN; write segment:entry:slot, such as 1:0:0, or Java's Base64"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_parses() {
        let (dlsn, base64) = (Dlsn::new(2, 0, 3), "AQAAAAAAAAACAAAAAAAAAAAAAAAAAAAAAw==");
        assert_eq!((dlsn.to_string().as_str(), dlsn.to_base64().as_str()), ("2:0:3", base64));
        let mut old = [0; 200];
        (old[8], old[24]) = (2, 3);
        let logged = "DLSN{logSegmentSequenceNo=2, entryId=0, slotId=3}";
        for text in [" 2:0:3\r\n", base64, &BASE64_STANDARD.encode(old), logged] {
            assert_eq!(text.parse::<Dlsn>().unwrap(), dlsn, "{text}");
        }
        let before = "DLSN{logSegmentSequenceNo=1, entryId=0, slotId=-1}";
        assert_eq!(before.parse::<Dlsn>().unwrap(), Dlsn::new(1, 0, 0));
        for text in ["", "7", "1:2", "1:2:3:4", "1:-2:3", "AQAA"] {
            assert!(text.parse::<Dlsn>().unwrap_err().to_string().contains("such as 1:0:0"));
        }
    }
}
