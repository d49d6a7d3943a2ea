//! The rules by which a bookie judges its cookies when it starts.
//!
//! A starting bookie builds the cookie that it expects, from its configuration and the cluster's
//! instance id. It compares that with the cookie in ZooKeeper, and with the cookie in each of its
//! directories. The rules here are for a bookie without `allowStorageExpansion` and
//! `dataIntegrityChecking`, which are off by default.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::Cookie;

/// Where a cookie was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CookieSource {
    /// In the cluster's metadata.
    ZooKeeper,
    /// At a path on this host.
    File(PathBuf),
}

impl fmt::Display for CookieSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ZooKeeper => f.write_str("ZooKeeper"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// What one of a bookie's journal, ledger or index directories holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Directory {
    /// Nothing. The directory, or its `current`, may not exist.
    Empty,
    /// Files, but no cookie.
    Unmarked,
    /// A cookie that cannot be read, for this reason.
    Damaged(String),
    /// A cookie.
    Marked {
        /// The cookie.
        cookie: Cookie,
        /// Whether there is any other file.
        has_data: bool,
    },
}

impl Directory {
    /// Looks into a directory as it is named in the bookie's configuration. This blocks.
    pub(crate) fn read(path: impl AsRef<Path>) -> Self {
        let current = path.as_ref().join("current");
        let list = |files: std::fs::ReadDir| files.take(2).collect::<io::Result<Vec<_>>>();
        let files = match current.read_dir().and_then(list) {
            Ok(files) => files.len(),
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            Err(error) => return Self::Damaged(format!("{}: {error}", current.display())),
        };
        let file = current.join("VERSION");
        match Cookie::read(&file) {
            Ok(cookie) => Self::Marked { cookie, has_data: files > 1 },
            Err(_) if files == 0 => Self::Empty,
            Err(_) if file.try_exists().is_ok_and(|exists| !exists) => Self::Unmarked,
            Err(error) => Self::Damaged(error.to_string()),
        }
    }

    /// Its cookie, if it has a sound one.
    pub(crate) fn cookie(&self) -> Option<&Cookie> {
        if let Self::Marked { cookie, .. } = self { Some(cookie) } else { None }
    }
}

/// A part of a cookie that must be what the bookie expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the fields of `Cookie`")]
pub enum CookieField {
    Bookie,
    JournalDirs,
    LedgerDirs,
    IndexDirs,
    InstanceId,
}

impl fmt::Display for CookieField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bookie => "bookie id",
            Self::JournalDirs => "journalDirectories",
            Self::LedgerDirs => "ledgerDirectories",
            Self::IndexDirs => "indexDirectories",
            Self::InstanceId => "instance id",
        })
    }
}

/// Why a bookie refuses to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// A cookie is not the one that the bookie expects.
    Differs {
        /// Where that cookie is.
        place: CookieSource,
        /// The first field that differs. The instance id and the bookie id are compared first,
        /// because they show that the cookie is another cluster's or another bookie's.
        field: CookieField,
        /// The cookie.
        found: Cookie,
    },
    /// ZooKeeper has a cookie, and this directory is empty: its disk is lost, or not mounted.
    Emptied(PathBuf),
    /// This directory has files and no cookie.
    Unmarked(PathBuf),
    /// This directory's cookie cannot be read, for this reason.
    Damaged(PathBuf, String),
    /// Every directory has a cookie, and ZooKeeper has none.
    Unregistered,
}

impl Cookie {
    /// The reasons for which a bookie that expects this cookie would refuse to start. `registered`
    /// is its cookie in ZooKeeper. An empty result means that the bookie starts.
    ///
    /// Starting is not always safe. If ZooKeeper has no cookie, a bookie starts even with empty
    /// directories. It then reports that entries which it once stored do not exist.
    pub(crate) fn refusals(
        &self,
        registered: Option<&Self>,
        directories: &[(PathBuf, Directory)],
    ) -> Vec<Refusal> {
        let differs = |place, found: &Self| {
            Some(Refusal::Differs { place, field: self.difference(found)?, found: found.clone() })
        };
        let mut refusals = Vec::new();
        refusals.extend(registered.and_then(|found| differs(CookieSource::ZooKeeper, found)));
        for (path, directory) in directories {
            let path = path.clone();
            refusals.extend(match directory {
                Directory::Marked { cookie, .. } => differs(CookieSource::File(path), cookie),
                Directory::Empty => registered.map(|_| Refusal::Emptied(path)),
                Directory::Unmarked => Some(Refusal::Unmarked(path)),
                Directory::Damaged(cause) => Some(Refusal::Damaged(path, cause.clone())),
            });
        }
        let are_marked = directories.iter().all(|(_, directory)| directory.cookie().is_some());
        if registered.is_none() && are_marked && !directories.is_empty() {
            refusals.push(Refusal::Unregistered);
        }
        refusals
    }

    /// The first field in which `other` differs from this cookie.
    pub(crate) fn difference(&self, other: &Self) -> Option<CookieField> {
        use CookieField::*;
        let fields = [InstanceId, Bookie, JournalDirs, LedgerDirs, IndexDirs];
        fields.into_iter().find(|field| self.field(*field) != other.field(*field))
    }

    /// One field as text. Bookies compare directories as text and in order, so neither is
    /// normalised.
    pub(crate) fn field(&self, field: CookieField) -> Vec<&str> {
        let parts = match field {
            CookieField::Bookie => return vec![self.bookie.as_str()],
            CookieField::InstanceId => self.instance_id.as_slice(),
            CookieField::JournalDirs => &self.journal_dirs,
            // Without directories of their own, the indexes lie with the ledgers.
            CookieField::IndexDirs if !self.index_dirs.is_empty() => &self.index_dirs,
            CookieField::LedgerDirs | CookieField::IndexDirs => &self.ledger_dirs,
        };
        parts.iter().map(String::as_str).collect()
    }

    /// All of the bookie's directories.
    pub(crate) fn directories(&self) -> impl Iterator<Item = &Path> {
        let all = self.journal_dirs.iter().chain(&self.ledger_dirs).chain(&self.index_dirs);
        all.map(Path::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_directories_counts_and_indexes_default_to_the_ledgers() {
        let cookie = Cookie::decode(b"3\nb:1\n/j\n2\t/a\t/b\n").unwrap();
        let [same, swapped] =
            [["/a", "/b"], ["/b", "/a"]].map(|dirs| dirs.map(String::from).to_vec());
        assert_eq!(cookie.difference(&Cookie { index_dirs: same, ..cookie.clone() }), None);
        let other = Cookie { ledger_dirs: swapped, ..cookie.clone() };
        assert_eq!(cookie.difference(&other), Some(CookieField::LedgerDirs));
        let empty = [("/j".into(), Directory::Empty)];
        assert_eq!(cookie.refusals(None, &empty), []);
        assert_eq!(cookie.refusals(Some(&cookie), &empty), [Refusal::Emptied("/j".into())]);
    }
}
