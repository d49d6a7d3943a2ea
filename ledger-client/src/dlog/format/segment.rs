//! The znode of a segment: decimal numbers between semicolons.
//!
//! | Version | In progress | Completed |
//! |---|---|---|
//! | 2 | header, ledger, first txid, number | header, ledger, first txid, last txid, time, number, last entry, last slot |
//! | 3, 4 | and the first entry and slot that are not truncated | the same two |
//! | 5 | and -1 | and the number of records before the segment |
//!
//! The header has the version in bits 0 to 7, the truncation in bits 8 and 9, and the count of
//! records in bits 32 to 63. From version 4 on, entries have an envelope.

use crate::LedgerId;
use crate::model::dlsn::Dlsn;

/// The header's bits that only Java uses, such as the region. They are kept as they are.
const OTHER_BITS: i64 = 0xffff_fc00;

/// One ledger of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    /// The znode's name. Old releases of DistributedLog used other names, so it is never parsed.
    pub(crate) name: String,
    pub(crate) number: u64,
    pub(crate) ledger: LedgerId,
    pub(crate) truncation: Truncation,
    pub(crate) first_txid: i64,
    /// `None` while it is in progress.
    pub(crate) end: Option<End>,
    /// When it was completed, in milliseconds since 1970.
    pub(crate) completed_at: i64,
    version: u8,
    other_bits: i64,
    records_before: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Truncation {
    None,
    /// The records before this position are truncated.
    Before(Dlsn),
    All,
}

/// Where a segment ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct End {
    /// The last record, which may be a control record. `None` if there are no entries.
    pub(crate) last: Option<Dlsn>,
    pub(crate) txid: i64,
    /// The number of users' records.
    pub(crate) count: u32,
}

impl Segment {
    pub(crate) fn begun(number: u64, ledger: LedgerId, first_txid: i64) -> Self {
        Self {
            name: format!("inprogress_{number:018}"),
            number,
            ledger,
            truncation: Truncation::None,
            first_txid,
            end: None,
            completed_at: 0,
            version: 5,
            other_bits: 0,
            records_before: -1,
        }
    }

    /// This segment as completed at `time`. `previous` is the one before it, if that is listed.
    pub(crate) fn completed(&self, end: End, previous: Option<&Self>, time: i64) -> Self {
        // Java's readers number the records from this.
        let records_before = previous.filter(|it| it.version == 5).map_or(0, |it| {
            it.records_before.saturating_add(it.end.map_or(0, |end| end.count.into()))
        });
        let name = format!("logrecs_{:018}", self.number);
        Self { name, end: Some(end), completed_at: time, records_before, ..self.clone() }
    }

    pub(crate) fn has_envelopes(&self) -> bool {
        self.version >= 4
    }

    pub(crate) fn start(&self) -> Dlsn {
        Dlsn::new(self.number, 0, 0)
    }

    /// The first position that is not truncated. If the whole segment is truncated, that is the
    /// start of the next segment.
    pub(crate) fn mark(&self) -> Dlsn {
        match self.truncation {
            Truncation::None => self.start(),
            Truncation::Before(mark) => mark,
            Truncation::All => Dlsn::new(self.number + 1, 0, 0),
        }
    }

    /// This segment with its records before `dlsn` marked as truncated, or `None` if that would
    /// change nothing.
    pub(crate) fn truncated(&self, dlsn: Dlsn) -> Option<Self> {
        let truncation = match self.end?.last {
            _ if dlsn <= self.mark() || self.truncation == Truncation::All => return None,
            // Version 2 has no fields for a mark.
            Some(last) if dlsn <= last && self.version == 2 => return None,
            Some(last) if dlsn <= last => Truncation::Before(dlsn),
            _ => Truncation::All,
        };
        Some(Self { truncation, ..self.clone() })
    }

    pub(crate) fn decode(name: &str, data: &[u8]) -> Result<Self, String> {
        let fields = data.split(|byte| *byte == b';');
        let fields: Vec<i64> = (fields.map(|field| str::from_utf8(field).ok()?.parse().ok()))
            .collect::<Option<_>>()
            .ok_or("its znode does not hold numbers between semicolons")?;
        let header = fields[0];
        let version = header.to_le_bytes()[0];
        let later_fields = match version {
            2 => 0,
            3 | 4 => 2,
            5 => 3,
            _ => return Err(format!("it has version {version}, and only 2 to 5 can be read")),
        };
        let (fields, later) = fields.split_at(fields.len().saturating_sub(later_fields));
        let (ledger, first_txid, number, completion) = match *fields {
            [_, ledger, first, number] => (ledger, first, number, None),
            [_, ledger, first, txid, time, number, entry, slot] => {
                (ledger, first, number, Some((txid, time, entry, slot)))
            }
            _ => {
                return Err(format!(
                    "its znode has the wrong number of fields for version {version}"
                ));
            }
        };
        let (Ok(ledger), Ok(count), 0..) = (ledger.try_into(), (header >> 32).try_into(), number)
        else {
            return Err("its ledger id, its number or its count of records is negative".into());
        };
        let later = |index: usize| later.get(index).copied();
        let mark = Dlsn::from_signed(number, later(0).unwrap_or(0), later(1).unwrap_or(0));
        Ok(Self {
            name: name.into(),
            number: number.cast_unsigned(),
            ledger: LedgerId(ledger),
            truncation: match header >> 8 & 3 {
                0 => Truncation::None,
                1 => Truncation::Before(mark),
                2 => Truncation::All,
                _ => return Err("it is marked as both partly and wholly truncated".into()),
            },
            first_txid,
            end: completion.map(|(txid, _, entry, slot)| {
                let last = (entry >= 0).then(|| Dlsn::from_signed(number, entry, slot));
                End { last, txid, count }
            }),
            completed_at: completion.map_or(0, |(_, time, ..)| time),
            version,
            other_bits: header & OTHER_BITS,
            records_before: later(2).unwrap_or(-1),
        })
    }

    pub(crate) fn encode(&self) -> String {
        let place = |dlsn: Dlsn| [dlsn.entry.cast_signed(), dlsn.slot.cast_signed()];
        let (status, mark) = match self.truncation {
            Truncation::None => (0, [0, 0]),
            Truncation::Before(mark) => (1, place(mark)),
            Truncation::All => (2, [0, 0]),
        };
        let count = i64::from(self.end.map_or(0, |end| end.count));
        let header = count << 32 | self.other_bits | status << 8 | i64::from(self.version);
        let mut fields = vec![header, self.ledger.wire(), self.first_txid];
        fields.extend(self.end.iter().flat_map(|end| [end.txid, self.completed_at]));
        fields.push(self.number.cast_signed());
        fields.extend(self.end.iter().flat_map(|end| end.last.map_or([-1, -1], place)));
        if self.version >= 3 {
            fields.extend(mark);
        }
        if self.version == 5 {
            fields.push(self.records_before);
        }
        fields.iter().map(i64::to_string).collect::<Vec<_>>().join(";")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_is_written_as_java_writes_it() {
        let begun = Segment::begun(1, LedgerId(17), 101);
        assert_eq!(begun.encode(), "5;17;101;1;0;0;-1");
        let end = End { last: Some(Dlsn::new(1, 2, 0)), txid: 103, count: 3 };
        let done = begun.completed(end, None, 1_798_789_520_898);
        assert_eq!(done.encode(), "12884901893;17;101;103;1798789520898;1;2;0;0;0;0");
        assert_eq!(done.name, "logrecs_000000000000000001");
        let second = Segment::begun(2, LedgerId(18), 104).completed(end, Some(&done), 0);
        assert!(second.encode().ends_with(";3"));
    }

    #[test]
    fn every_version_survives_being_written_back() {
        for text in [
            "2;7;1;4",
            "4294967298;7;1;1;99;4;-1;-1",
            "3;7;1;4;0;0",
            "4294967556;7;1;1;99;4;5;6;2;3",
            "805306885;7;1;1;99;4;5;6;0;0;12",
        ] {
            assert_eq!(Segment::decode("x", text.as_bytes()).unwrap().encode(), text);
        }
    }

    #[test]
    fn a_mark_never_moves_back() {
        let segment = Segment::decode("x", b"5;7;1;1;99;4;5;6;0;0;0").unwrap();
        assert_eq!(segment.truncated(Dlsn::new(4, 0, 0)), None);
        let partly = segment.truncated(Dlsn::new(4, 5, 6)).unwrap();
        assert_eq!(partly.mark(), Dlsn::new(4, 5, 6));
        assert_eq!(partly.truncated(Dlsn::new(4, 5, 5)), None);
        let wholly = partly.truncated(Dlsn::new(4, 5, 7)).unwrap();
        assert_eq!(
            (wholly.mark(), wholly.truncated(Dlsn::new(9, 0, 0))),
            (Dlsn::new(5, 0, 0), None)
        );
    }

    #[test]
    fn damage_is_explained() {
        for (text, cause) in [
            ("", "numbers"),
            ("5;x", "numbers"),
            ("5", "number of fields"),
            ("5;7;1;4;0;0", "number of fields"),
            ("1;7;1", "version 1"),
            ("6;7;1;4;0;0;-1", "version 6"),
            ("5;-7;1;4;0;0;-1", "negative"),
            ("773;7;1;4;0;0;-1", "both"),
        ] {
            assert!(Segment::decode("x", text.as_bytes()).unwrap_err().contains(cause), "{text}");
        }
    }
}
