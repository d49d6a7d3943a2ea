//! Failures that are specific to logs.

use std::time::Duration;

use crate::Error;
use crate::model::position::Position;

/// Why a call on a log failed. It comes as [`Error::Log`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum LogError {
    /// Another writer has been opened on the log, so this writer can append no more.
    #[error("the log {path} was taken over by another writer, and this one is fenced")]
    TakenOver { path: String },

    /// The writer has made no progress within its time limit.
    #[error("the writer of the log {path} has waited {after:.1?} for {waiting_for}")]
    Timeout { path: String, waiting_for: &'static str, after: Duration },

    /// A producer has skipped a sequence number.
    #[error(
        "the producer {producer:?} of the log {path} has sent number {sequence}, but its next one \
         is {expected}"
    )]
    OutOfSequence { path: String, producer: String, sequence: u64, expected: u64 },

    /// One of the log's ledgers cannot be read. [`Error::is_lost`] says whether that is permanent.
    #[error("cannot read the log {path} at position {position}: {cause}")]
    Unreadable {
        path: String,
        position: Position,
        #[source]
        cause: Box<Error>,
    },

    /// A read has reached the last confirmed record, and the bookies hold further records.
    #[error(
        "the log {path} may hold more records from position {end} on, which its writer has not \
         confirmed; if that writer is dead, recover the log or open a new writer"
    )]
    Unconfirmed { path: String, end: Position },

    /// A range or a position goes past the end of the log.
    #[error("position {wanted} lies past the end of the log {path}, which is at {end}")]
    PastEnd { path: String, end: Position, wanted: Position },

    /// The bookmark comes from another log: a deleted log at this path, or a log at another path.
    #[error("the bookmark comes from a different log than the one that is now at {path}")]
    Replaced { path: String },

    /// The cursor has been opened by another consumer, or deleted, so this consumer cannot move it.
    #[error("the cursor {name:?} of the log {path} has another consumer, or has been deleted")]
    CursorLost { path: String, name: String },

    /// An import needs a path that has no log.
    #[error("there is a log at {path} already")]
    Exists { path: String },

    /// The log is being imported, or its import was interrupted.
    #[error(
        "the import of the log {path} has not finished; if it was interrupted, import the log \
         again or delete it"
    )]
    Importing { path: String },

    /// The input of an import is not a complete export of a log.
    #[error("cannot import: {reason}")]
    BadExport { reason: String },
}
