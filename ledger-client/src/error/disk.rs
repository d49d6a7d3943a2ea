//! Why a bookie's files could not be read or changed.

use std::io;
use std::path::{Path, PathBuf};

use crate::BookieId;

/// A failure on a bookie's own disks. Calls that also use the cluster give it as
/// [`AdminError::Disk`](crate::admin::AdminError::Disk).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum DiskError {
    /// The operating system reported an error, such as a path that does not exist.
    #[error("{}: {reason}", path.display())]
    Io { path: PathBuf, kind: io::ErrorKind, reason: String },

    /// The file is of another kind, or of a version that is not known here.
    #[error("{} is not {expected}", path.display())]
    WrongFormat { path: PathBuf, expected: &'static str },

    /// The file ends in the middle of a write, as after a crash or while its bookie runs.
    #[error("{} has a torn tail at byte {offset}: {reason}", path.display())]
    Torn { path: PathBuf, offset: u64, reason: String },

    /// The file holds something that no bookie writes.
    #[error("{} is damaged at byte {offset}: {reason}", path.display())]
    Damaged { path: PathBuf, offset: u64, reason: String },

    /// A bookie's configuration file cannot be used.
    #[error("cannot use the configuration in {}: {reason}", path.display())]
    BadConfig { path: PathBuf, reason: String },

    /// The change could lose data, or the bookie would not start after it.
    #[error("bookie {bookie}: {reason}; nothing was changed")]
    Refused { bookie: BookieId, reason: String },
}

impl DiskError {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.into(), kind: error.kind(), reason: error.to_string() }
    }
}
