//! The files in a bookie's directory, and the mark that says how far its journal is flushed.

use std::io;
use std::path::{Path, PathBuf};

use super::source::Source;
use super::{DiskError, Result};

/// The files that a bookie has in one of its directories. Those of one kind come by rising id.
///
/// RocksDB's own files are left out, though some of them end in `.log`.
#[derive(Debug)]
#[doc(alias = "listfilesondisc")]
pub struct Files {
    /// A stack of the paths that are still to be visited, each with its depth below `current`.
    pending: Vec<(PathBuf, usize)>,
}

/// One file of a bookie.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskFile {
    /// What it holds.
    pub kind: FileKind,
    /// Where it is.
    pub path: PathBuf,
    /// Its length, with any space that the bookie has set aside.
    pub size: u64,
}

/// What a file of a bookie holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// Every write, in the order of arrival.
    Journal,
    /// The long-term store of entries.
    EntryLog,
    /// Where one ledger's entries lie.
    Index,
    /// A [`LogMark`].
    Mark,
    /// A [`Cookie`](crate::admin::Cookie).
    Cookie,
}

/// The folder with a bookie's files. `directory` may be a directory from its configuration, or that
/// directory's `current`.
pub(super) fn current(directory: &Path) -> PathBuf {
    Some(directory.join("current")).filter(|current| current.is_dir()).unwrap_or(directory.into())
}

fn is_id(name: &str) -> bool {
    u64::from_str_radix(name, 16).is_ok()
}

impl Files {
    /// Looks into a journal, ledger or index directory, or its `current`.
    pub fn of(directory: impl AsRef<Path>) -> Result<Self> {
        let mut files = Self { pending: Vec::new() };
        files.enter(&current(directory.as_ref()), 0)?;
        Ok(files)
    }

    fn enter(&mut self, folder: &Path, depth: usize) -> Result<()> {
        let paths = folder.read_dir().and_then(|all| all.map(|file| Ok(file?.path())).collect());
        let mut paths: Vec<PathBuf> = paths.map_err(DiskError::at(folder))?;
        // Ids have no leading zeros, so the shorter is the lower.
        paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
        self.pending.extend(paths.into_iter().rev().map(|path| (path, depth)));
        Ok(())
    }

    fn visit(&mut self, path: PathBuf, depth: usize) -> Result<Option<DiskFile>> {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let kind = match (depth, name.split_once('.').unwrap_or((name, ""))) {
            (0, (id, "txn")) if is_id(id) => FileKind::Journal,
            (0, (id, "log")) if is_id(id) => FileKind::EntryLog,
            (0, ("VERSION", "")) => FileKind::Cookie,
            (0, ("lastMark", journal)) if journal.bytes().all(|byte| byte.is_ascii_digit()) => {
                FileKind::Mark
            }
            (2, (id, "idx")) if is_id(id) => FileKind::Index,
            (0 | 1, (id, "")) if is_id(id) && path.is_dir() => {
                return self.enter(&path, depth + 1).map(|()| None);
            }
            _ => return Ok(None),
        };
        let size = path.metadata().map_err(DiskError::at(&path))?.len();
        Ok(Some(DiskFile { kind, path, size }))
    }
}

impl Iterator for Files {
    type Item = Result<DiskFile>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (path, depth) = self.pending.pop()?;
            match self.visit(path, depth) {
                // A running bookie deletes files at any time.
                Ok(None) | Err(DiskError::Io { kind: io::ErrorKind::NotFound, .. }) => {}
                found => return found.transpose(),
            }
        }
    }
}

/// The journal position up to which everything has been flushed to the entry logs. A starting
/// bookie replays the journal from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(alias = "lastmark")]
pub struct LogMark {
    /// The id of the journal file. The file has that name in hexadecimal.
    pub journal: u64,
    /// The offset in it.
    pub offset: u64,
}

impl LogMark {
    /// The marks in a ledger directory, each with its file. There is one for each journal directory.
    ///
    /// # Errors
    ///
    /// [`DiskError::Io`] also if there is none.
    pub fn all_in(directory: impl AsRef<Path>) -> Result<Vec<(PathBuf, Self)>> {
        let mut files = Files::of(&directory)?;
        files.pending.retain(|(path, _)| path.file_stem().is_some_and(|name| name == "lastMark"));
        let read = |file: Result<DiskFile>| {
            let path = file?.path;
            Self::decode(Source::open(&path)?).map(|mark| (path, mark))
        };
        let marks = files.map(read).collect::<Result<Vec<_>>>()?;
        if marks.is_empty() {
            let reason =
                "no lastMark; a bookie writes it to its ledger directories when it flushes";
            let error = io::Error::new(io::ErrorKind::NotFound, reason);
            return Err(DiskError::at(directory.as_ref())(error));
        }
        Ok(marks)
    }

    pub(super) fn decode(mut source: Source) -> Result<Self> {
        if source.len() > 16 {
            return Err(source.wrong_format("a log mark"));
        }
        let journal = u64::from_be_bytes(source.array(0)?);
        Ok(Self { journal, offset: u64::from_be_bytes(source.array(0)?) })
    }
}
