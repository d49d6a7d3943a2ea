//! The layout of an entry log: a header, and then entries, each preceded by its length. A full log
//! ends with a map of how many bytes each ledger has in it.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::{Buf, Bytes};

use super::source::Source;
use super::{DiskError, Result};
use crate::LedgerId;

const HEADER_LEN: u64 = 1024;
/// With direct I/O a bookie fills the rest of a block with this byte.
const PADDING: u8 = 0xf0;
const BLOCK: u64 = 4096;
/// Records that are not entries have this ledger id. Those that hold the map also have the entry id
/// `MAP_ENTRY`.
const NO_LEDGER: i64 = -1;
const MAP_ENTRY: i64 = -2;

#[derive(Debug)]
pub(super) struct EntryLog {
    /// Where the map lies, or 0.
    map_at: u64,
    ledgers: u32,
}

impl EntryLog {
    pub(super) fn start(source: &mut Source) -> Result<Self> {
        const EXPECTED: &str = "an entry log of version 0 or 1";
        // A bookie makes its next log ahead of time, and leaves it empty until the first flush.
        if source.len() == 0 {
            return Ok(Self { map_at: 0, ledgers: 0 });
        }
        if source.version(b"BKLO", EXPECTED)? > 1 {
            return Err(source.wrong_format(EXPECTED));
        }
        let map_at = u64::from_be_bytes(source.array(0)?);
        let ledgers = u32::from_be_bytes(source.array(0)?);
        source.seek(HEADER_LEN, 0)?;
        Ok(Self { map_at, ledgers })
    }

    /// The next entry, and the offset of its length.
    pub(super) fn next(&self, source: &mut Source) -> Result<Option<(u64, Bytes)>> {
        while let Some((start, record)) = next_record(source)? {
            if !record.starts_with(&NO_LEDGER.to_be_bytes()) {
                return Ok(Some((start, record)));
            }
        }
        if self.ledgers > 0 && source.at() <= self.map_at {
            let reason = format!("the header says that the log goes on to byte {}", self.map_at);
            return Err(source.torn(source.at(), reason));
        }
        Ok(None)
    }

    fn read_map(&self, source: &mut Source) -> Result<BTreeMap<LedgerId, u64>> {
        let bad = |source: &Source| source.damaged(self.map_at, "the map of ledgers is malformed");
        source.seek(self.map_at, self.map_at)?;
        let mut ledgers = BTreeMap::new();
        while let Some((_, mut part)) = next_record(source)? {
            let ids = (part.try_get_i64().ok(), part.try_get_i64().ok());
            let count = part.try_get_u32().ok().map(u64::from);
            if ids != (Some(NO_LEDGER), Some(MAP_ENTRY))
                || count.map(|count| count * 16) != Some(part.len() as u64)
            {
                return Err(bad(source));
            }
            while part.has_remaining() {
                ledgers.insert(LedgerId(part.get_u64()), part.get_u64());
            }
        }
        if ledgers.len() as u64 == u64::from(self.ledgers) { Ok(ledgers) } else { Err(bad(source)) }
    }

    fn count(&self, source: &mut Source, ledgers: &mut BTreeMap<LedgerId, u64>) -> Result<()> {
        source.seek(HEADER_LEN.min(source.len()), 0)?;
        while let Some((start, mut entry)) = self.next(source)? {
            let size = 4 + entry.len() as u64;
            let ledger = entry.try_get_i64().ok().and_then(|id| u64::try_from(id).ok());
            let ledger = ledger.ok_or_else(|| source.damaged(start, "the record is no entry"))?;
            *ledgers.entry(LedgerId(ledger)).or_default() += size;
        }
        Ok(())
    }
}

fn next_record(source: &mut Source) -> Result<Option<(u64, Bytes)>> {
    while source.left() > 0 {
        let start = source.at();
        if source.array::<1>(start)? != [PADDING] {
            source.seek(start, start)?;
            break;
        }
        source.seek(source.at().next_multiple_of(BLOCK), start)?;
    }
    let start = source.at();
    let Some(len) = source.record_length()? else { return Ok(None) };
    Ok(Some((start, source.bytes(len.cast_unsigned().into(), start)?)))
}

/// How much of an entry log each ledger takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "readlogmetadata")]
pub struct Usage {
    /// The size of each ledger's entries, including the four-byte length before each.
    pub ledgers: BTreeMap<LedgerId, u64>,
    /// Whether the figures are from the map at the end of a full log. If not, they were counted.
    pub is_from_map: bool,
    /// What is wrong with the file, if anything. The figures then cover the entries before it.
    pub flaw: Option<DiskError>,
}

impl Usage {
    /// Reads the log's map, or all its entries if it has no sound one.
    ///
    /// # Errors
    ///
    /// If the file has no entry log's header.
    pub fn of_entry_log(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(Source::open(path.as_ref())?)
    }

    pub(super) fn read(mut source: Source) -> Result<Self> {
        let log = EntryLog::start(&mut source)?;
        let bad_map = match (log.ledgers > 0).then(|| log.read_map(&mut source)) {
            Some(Ok(ledgers)) => return Ok(Self { ledgers, is_from_map: true, flaw: None }),
            unusable => unusable.and_then(Result::err),
        };
        let mut ledgers = BTreeMap::new();
        let flaw = log.count(&mut source, &mut ledgers).err().or(bad_map);
        Ok(Self { ledgers, is_from_map: false, flaw })
    }
}
