//! The names of ledgers, entries and bookies.

use std::fmt;
use std::num::ParseIntError;
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Error;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.trim().parse().map(Self)
            }
        }
    };
}

number! {
    /// Names a ledger within its cluster. BookKeeper allows 0 to 2^63 - 1.
    LedgerId
}

number! {
    /// The position of an entry in its ledger, counted from 0.
    EntryId
}

impl LedgerId {
    /// The id as bookies spell it. Layouts refuse the ids that would come out negative.
    pub(crate) fn wire(self) -> i64 {
        self.0.cast_signed()
    }
}

impl EntryId {
    /// The id as the protocol counts: signed, with -1 for "none". Ids that no ledger can reach
    /// are capped, low enough that adding a window to them cannot overflow.
    pub(crate) fn wire(self) -> i64 {
        self.0.min(MAX_ENTRY_ID.cast_unsigned()).cast_signed()
    }

    /// The entry that a protocol number names, if it names one.
    pub(crate) fn from_wire(number: i64) -> Option<Self> {
        u64::try_from(number).ok().map(Self)
    }

    /// The entry behind a protocol number that is known not to be -1.
    pub(crate) fn at(number: i64) -> Self {
        Self(number.cast_unsigned())
    }
}

/// Entry ids from bookies and metadata above this are refused as corrupt.
pub(crate) const MAX_ENTRY_ID: i64 = 1 << 62;

/// Consecutive entries. Any Rust range of [`EntryId`] or `u64` converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryRange {
    pub(crate) first: i64,
    pub(crate) last: Option<i64>,
}

impl From<RangeFull> for EntryRange {
    fn from(_: RangeFull) -> Self {
        Self { first: 0, last: None }
    }
}

impl<T: Into<EntryId>> From<RangeFrom<T>> for EntryRange {
    fn from(range: RangeFrom<T>) -> Self {
        Self { first: range.start.into().wire(), last: None }
    }
}

impl<T: Into<EntryId>> From<Range<T>> for EntryRange {
    fn from(range: Range<T>) -> Self {
        Self { first: range.start.into().wire(), last: Some(range.end.into().wire() - 1) }
    }
}

impl<T: Into<EntryId>> From<RangeInclusive<T>> for EntryRange {
    fn from(range: RangeInclusive<T>) -> Self {
        let (first, last) = range.into_inner();
        Self { first: first.into().wire(), last: Some(last.into().wire()) }
    }
}

impl<T: Into<EntryId>> From<RangeTo<T>> for EntryRange {
    fn from(range: RangeTo<T>) -> Self {
        (EntryId(0)..range.end.into()).into()
    }
}

impl<T: Into<EntryId>> From<RangeToInclusive<T>> for EntryRange {
    fn from(range: RangeToInclusive<T>) -> Self {
        (EntryId(0)..=range.end.into()).into()
    }
}

/// Names a bookie in ledger metadata: `host:port` unless the bookie was given a name of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BookieId(Arc<str>);

impl BookieId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for BookieId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = text.trim();
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | ':'..='_');
        if id.is_empty() || id.eq_ignore_ascii_case("readonly") || !id.chars().all(allowed) {
            return Err(Error::InvalidArgument(format!(
                "{text:?} is not a bookie id: expected host:port or a name of letters, digits, \
                 '.', '-' and '_'"
            )));
        }
        Ok(Self(id.into()))
    }
}

impl Serialize for BookieId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for BookieId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl fmt::Display for BookieId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_range_converts() {
        #[track_caller]
        fn check(range: impl Into<EntryRange>, first: i64, last: Option<i64>) {
            assert_eq!(range.into(), EntryRange { first, last });
        }
        check(.., 0, None);
        check(3.., 3, None);
        check(3..5, 3, Some(4));
        check(0..0, 0, Some(-1));
        check(EntryId(3)..=EntryId(5), 3, Some(5));
        check(..2, 0, Some(1));
        check(..=u64::MAX, 0, Some(MAX_ENTRY_ID));
    }

    #[test]
    fn bookie_ids_follow_javas_rule() {
        for good in ["10.0.0.1:3181", "[::1]:3181", "rack_1.bookie-7", " padded\n"] {
            assert_eq!(good.parse::<BookieId>().unwrap().as_str(), good.trim());
        }
        for bad in ["", "readonly", "a/b", "a b", "é"] {
            assert!(bad.parse::<BookieId>().is_err(), "{bad}");
        }
    }
}
