//! A ledger's index file: a header, then eight bytes for each entry id that say where it lies.

use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};

use super::files::current;
use super::source::Source;
use super::{DiskError, Result};
use crate::{EntryId, LedgerId};

const HEADER_LEN: u64 = 1024;

/// The index of one ledger, as interleaved and sorted storage keep it. It yields the locations of
/// the entries that the bookie has, by rising id. An error is the last item.
#[derive(Debug)]
#[non_exhaustive]
pub struct LedgerIndex {
    /// Whether the ledger is fenced on this bookie.
    pub is_fenced: bool,
    /// The last add confirmed that the writer has announced without an entry.
    pub confirmed: Option<EntryId>,
    /// `None` after an error.
    source: Option<Source>,
}

/// Where an entry is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The entry.
    pub entry: EntryId,
    /// The id of the entry log. Its file has that name in hexadecimal.
    pub log: u32,
    /// Where the entry starts, which is four bytes after its [record's offset](super::Record).
    pub position: u32,
}

impl LedgerIndex {
    /// Opens an `.idx` file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(Source::open(path.as_ref())?)
    }

    /// Where the index of `ledger` would lie in one of a bookie's index or ledger directories.
    ///
    /// # Errors
    ///
    /// [`DiskError::WrongFormat`] for a directory of `DbLedgerStorage`, whose index is in RocksDB.
    pub fn path(directory: impl AsRef<Path>, ledger: LedgerId) -> Result<PathBuf> {
        let directory = directory.as_ref();
        if is_in_rocksdb(directory) {
            let expected = "a directory with index files: its bookie keeps the index in RocksDB";
            return Err(DiskError::WrongFormat { path: directory.into(), expected });
        }
        let [.., high, low] = ledger.0.to_be_bytes();
        Ok(current(directory).join(format!("{high:x}/{low:x}/{:x}.idx", ledger.0)))
    }

    pub(super) fn read(mut source: Source) -> Result<Self> {
        const EXPECTED: &str = "a ledger's index of version 0 or 1";
        let version = source.version(b"BKLE", EXPECTED)?;
        if version > 1 {
            return Err(source.wrong_format(EXPECTED));
        }
        let header = source.bytes(HEADER_LEN - source.at(), 0)?;
        let (is_fenced, confirmed) =
            decode(version, header).ok_or_else(|| source.damaged(0, "the header is malformed"))?;
        Ok(Self { is_fenced, confirmed, source: Some(source) })
    }
}

/// Whether the directory is one of `DbLedgerStorage`.
pub(super) fn is_in_rocksdb(directory: &Path) -> bool {
    current(directory).join("locations").is_dir()
}

fn decode(version: u32, mut header: Bytes) -> Option<(bool, Option<EntryId>)> {
    let key_len = usize::try_from(header.try_get_u32().ok()?).ok()?;
    let mut rest = header.get(key_len..)?;
    let is_fenced = rest.try_get_u32().ok()? & 1 == 1;
    if version == 0 || rest.try_get_u32().ok()? == 0 {
        return Some((is_fenced, None));
    }
    Some((is_fenced, EntryId::from_wire(rest.get(8..16)?.get_i64())))
}

fn next_location(source: &mut Source) -> Result<Option<Location>> {
    while source.left() > 0 {
        let start = source.at();
        let place = u64::from_be_bytes(source.array(start)?);
        if place != 0 {
            let entry = EntryId((start - HEADER_LEN) / 8);
            return Ok(Some(Location { entry, log: (place >> 32) as u32, position: place as u32 }));
        }
    }
    Ok(None)
}

impl Iterator for LedgerIndex {
    type Item = Result<Location>;

    fn next(&mut self) -> Option<Self::Item> {
        next_location(self.source.as_mut()?).inspect_err(|_| self.source = None).transpose()
    }
}
