//! What can go wrong, shaped by what the caller does next.

pub(crate) mod admin;
pub(crate) mod disk;
pub(crate) mod dlog;
#[cfg(feature = "rest")]
pub(crate) mod rest;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::admin::AdminError;
use self::dlog::DlogError;
use crate::model::position::Position;
use crate::{BookieId, EntryId, LedgerId, Shortage};

/// The result of a ledger operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a ledger operation failed.
///
/// [`may_have_written`](Self::may_have_written) tells what became of a write that failed, and
/// [`reason`](Self::reason) gives the error to match on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum Error {
    /// The call failed after it had sent a write, which may have been applied or may yet be.
    #[error("{cause} (outcome unknown: the write may have been applied)")]
    InDoubt {
        #[source]
        cause: Box<Error>,
    },

    /// A setting, URI or id that cannot be used.
    #[error("{0}")]
    InvalidArgument(String),

    /// The three sizes do not describe a ledger.
    #[error(
        "impossible quorum: ensemble {ensemble}, write quorum {write}, ack quorum {ack}; \
         they must satisfy ensemble >= write >= ack >= 1, with write at most 64"
    )]
    InvalidQuorum { ensemble: usize, write: usize, ack: usize },

    /// There is no BookKeeper cluster at this path.
    #[error(
        "{root} is not a formatted BookKeeper root, as it has no LAYOUT or INSTANCEID node; \
         compare the path with the bookies' metadataServiceUri"
    )]
    Unformatted { root: String },

    /// A znode holds something that this client cannot use.
    #[error("cannot use {path}: {reason}")]
    BadMetadata { path: String, reason: String },

    /// An ensemble could not be formed or repaired.
    #[error("not enough bookies: {0}")]
    NotEnoughBookies(Arc<Shortage>),

    /// The ledger was never created, or has been deleted.
    #[error("ledger {ledger} does not exist")]
    NoSuchLedger { ledger: LedgerId },

    /// The chosen ledger id is taken.
    #[error("ledger {ledger} already exists")]
    LedgerExists { ledger: LedgerId },

    /// The password is not the one that the ledger was created with.
    #[error("wrong password for ledger {ledger}")]
    WrongPassword { ledger: LedgerId },

    /// A bookie does not accept this client, or knows the ledger by another password.
    #[error(
        "bookie {bookie} denied access to ledger {ledger}: it wants authentication, \
         or it knows the ledger by another password"
    )]
    Unauthorized { ledger: LedgerId, bookie: BookieId },

    /// Another client has taken the ledger over. This writer can add no more.
    #[error("ledger {ledger} was fenced by another client")]
    Fenced { ledger: LedgerId },

    /// The payload does not fit a bookie's frame. The writer carries on.
    #[error(
        "an entry of {size} bytes is too large for ledger {ledger}: the limit is {limit}; raise \
         `max_frame_size` only together with the bookies' `nettyMaxFrameSizeBytes`"
    )]
    EntryTooLarge { ledger: LedgerId, size: usize, limit: usize },

    /// The chosen entry id was used before. The writer carries on.
    #[error("entry {entry} was already appended to ledger {ledger}")]
    DuplicateEntry { ledger: LedgerId, entry: EntryId },

    /// The append waited in vain for an earlier entry id. The writer carries on.
    #[error("entry {entry} of ledger {ledger} was never appended, so no later entry can be")]
    MissingEntry { ledger: LedgerId, entry: EntryId },

    /// Appends were called, and their futures dropped, faster than the bookies took them.
    #[error(
        "more than {limit} bytes of appends are waiting whose futures were dropped; \
         await them, or call `ready` before each"
    )]
    Backlog { limit: usize },

    /// The writer was closed before this call.
    #[error("the writer of ledger {ledger} is closed")]
    WriterClosed { ledger: LedgerId },

    /// The writer had failed before this append could be sent.
    #[error("not sent, because the writer of ledger {ledger} has stopped: {cause}")]
    WriterStopped {
        ledger: LedgerId,
        #[source]
        cause: Box<Error>,
    },

    /// The entry lies past the end of a closed ledger, or no bookie has it.
    #[error("ledger {ledger} has no entry {entry}")]
    NoSuchEntry { ledger: LedgerId, entry: EntryId },

    /// The entry lies past the last add confirmed of an open ledger.
    #[error("entry {entry} of ledger {ledger} is not confirmed yet")]
    Unconfirmed { ledger: LedgerId, entry: EntryId },

    /// No replica gave a sound copy. Recovery also ends so when too few said that there is none.
    #[error("cannot read entry {entry} of ledger {ledger}: {}", List(failures))]
    Unreadable { ledger: LedgerId, entry: EntryId, failures: Vec<(BookieId, BookieError)> },

    /// Too few bookies answered to fence the ledger or to know its last add confirmed.
    #[error("too few bookies of ledger {ledger} answered: {}", List(failures))]
    TooFewAnswers { ledger: LedgerId, failures: Vec<(BookieId, BookieError)> },

    /// A bookie failed where no other can stand in, as under deferred sync.
    #[error("bookie {bookie} failed for ledger {ledger}: {source}")]
    Bookie { ledger: LedgerId, bookie: BookieId, source: BookieError },

    /// The operation did not end in time.
    #[error("ledger {ledger}: gave up on {waiting_for} after {after:?}")]
    Timeout { ledger: LedgerId, waiting_for: &'static str, after: Duration },

    /// The log was never created, or has been deleted.
    #[error("there is no log at {path}")]
    NoSuchLog { path: String },

    /// Another writer has been opened on the log. This one can add no more.
    #[error("the log {path} was taken over by another writer, and this one is fenced")]
    LogTakenOver { path: String },

    /// The record that a reader is to read next has been deleted.
    #[error("position {position} of the log {path} has been truncated; the log starts at {first}")]
    LogTruncated { path: String, position: Position, first: Position },

    /// One of the log's ledgers cannot be read. [`is_lost`](Self::is_lost) says whether that is final.
    #[error("cannot read the log {path} at position {position}: {cause}")]
    LogUnreadable {
        path: String,
        position: Position,
        #[source]
        cause: Box<Error>,
    },

    /// The record does not fit an entry. The writer carries on.
    #[error("a record of {size} bytes is too large for the log {path}: the limit is {limit}")]
    RecordTooLarge { path: String, size: usize, limit: usize },

    /// The log's writer was closed before this call.
    #[error("the writer of the log {path} is closed")]
    LogWriterClosed { path: String },

    /// The log's writer has stopped, and this record is not in the log.
    #[error("not written, because the writer of the log {path} has stopped: {cause}")]
    LogWriterStopped {
        path: String,
        #[source]
        cause: Box<Error>,
    },

    /// The log's writer had sent the record when it stopped. If the log holds the record, then at
    /// this position; but a later writer may have put another there.
    #[error(
        "{cause} (outcome unknown: the record may be in the log {path}, at position {position})"
    )]
    RecordInDoubt {
        path: String,
        position: Position,
        #[source]
        cause: Box<Error>,
    },

    /// The log's writer has made no progress for as long as it may wait.
    #[error("the writer of the log {path} has waited {after:.1?} for {waiting_for}")]
    LogTimeout { path: String, waiting_for: &'static str, after: Duration },

    /// A read has reached the last confirmed record, and the bookies have more.
    #[error(
        "the log {path} may hold more records from position {end} on, which its writer has not \
         confirmed; if that writer is dead, recover the log or open a new writer"
    )]
    LogUnconfirmed { path: String, end: Position },

    /// A range or a position goes past the end of the log.
    #[error("position {wanted} lies past the end of the log {path}, which is at {end}")]
    LogTooShort { path: String, end: Position, wanted: Position },

    /// The bookmark was made in a log that has been deleted since, or in one at another path.
    #[error("the bookmark is of another log than the one that is now at {path}")]
    LogReplaced { path: String },

    /// An import makes a new log.
    #[error("there is a log at {path} already")]
    LogExists { path: String },

    /// The log is being imported, or its import was interrupted.
    #[error(
        "the import of the log {path} has not finished; if it was interrupted, import the log \
         again or delete it"
    )]
    LogImporting { path: String },

    /// What an import was given is not the whole export of a log.
    #[error("cannot import: {reason}")]
    BadExport { reason: String },

    /// A producer has left out a sequence number.
    #[error(
        "the producer {producer:?} of the log {path} has sent number {sequence}, but its next one \
         is {expected}"
    )]
    OutOfSequence { path: String, producer: String, sequence: u64, expected: u64 },

    /// This consumer can no longer move its cursor.
    #[error("the cursor {name:?} of the log {path} has another consumer, or has been deleted")]
    CursorLost { path: String, name: String },

    /// A new node is to inherit an ACL that this session may not see in full.
    #[error(
        "new nodes get the ACL of {path}, but ZooKeeper hides its entry for the digest user \
         {user:?} from this session; grant the session the admin permission there, or give it an \
         ACL provider"
    )]
    HiddenAcl { path: String, user: String },

    /// A later release has written the log.
    #[error(
        "{path} has version {version} of the log format, which is newer than this client; \
         use a newer client"
    )]
    NewerLogFormat { path: String, version: u64 },

    /// A call on a DistributedLog namespace or stream was refused.
    #[error(transparent)]
    Dlog(#[from] DlogError),

    /// The ledger of one segment of a DistributedLog stream cannot be used.
    #[error("segment {segment} of the stream {stream}: {cause}")]
    InSegment {
        stream: String,
        segment: String,
        #[source]
        cause: Box<Error>,
    },

    /// An administrative call was refused, or did not finish its work.
    #[error(transparent)]
    Admin(#[from] AdminError),

    /// A bookie's files could not be read, or may not be changed.
    #[error(transparent)]
    Disk(#[from] disk::DiskError),

    /// A call to a bookie's admin REST API failed.
    #[cfg(feature = "rest")]
    #[error(transparent)]
    Rest(#[from] rest::RestError),

    /// ZooKeeper refused a request or could not be reached.
    #[error(transparent)]
    ZooKeeper(#[from] curator_framework::Error),

    /// The runtime that the client was made on has shut down.
    #[error("the ledger client's runtime has shut down")]
    Shutdown,
}

impl Error {
    /// Whether the write that failed so may have been applied all the same. For an append, only
    /// the end of the closed ledger can tell. If not, repeating it makes no duplicate.
    pub fn may_have_written(&self) -> bool {
        match self {
            Self::ZooKeeper(error) => error.may_have_written(),
            other => matches!(other, Self::InDoubt { .. } | Self::RecordInDoubt { .. }),
        }
    }

    /// What went wrong, whatever became of this call: the error within [`InDoubt`](Self::InDoubt),
    /// [`RecordInDoubt`](Self::RecordInDoubt), [`WriterStopped`](Self::WriterStopped),
    /// [`LogWriterStopped`](Self::LogWriterStopped), [`LogUnreadable`](Self::LogUnreadable) or
    /// [`InSegment`](Self::InSegment).
    pub fn reason(&self) -> &Self {
        match self {
            Self::InDoubt { cause }
            | Self::RecordInDoubt { cause, .. }
            | Self::InSegment { cause, .. }
            | Self::LogUnreadable { cause, .. }
            | Self::WriterStopped { cause, .. }
            | Self::LogWriterStopped { cause, .. } => cause.reason(),
            other => other,
        }
    }

    /// Whether another client has taken the ledger or log over, be it during this call or before it.
    pub fn is_fenced(&self) -> bool {
        matches!(
            self.reason(),
            Self::Fenced { .. }
                | Self::LogTakenOver { .. }
                | Self::CursorLost { .. }
                | Self::Dlog(DlogError::LockLost { .. })
        )
    }

    /// Whether the call needs data that is lost for good, so that trying again is of no use.
    ///
    /// An entry is lost if each of its bookies denies it, has a corrupt copy, or has left the
    /// cluster. A bookie that is only stopped or out of reach may still have it.
    pub fn is_lost(&self) -> bool {
        match self {
            Self::LogUnreadable { cause, .. } | Self::InSegment { cause, .. } => {
                matches!(**cause, Self::NoSuchLedger { .. }) || cause.is_lost()
            }
            Self::InDoubt { cause }
            | Self::RecordInDoubt { cause, .. }
            | Self::WriterStopped { cause, .. }
            | Self::LogWriterStopped { cause, .. } => cause.is_lost(),
            Self::Unreadable { failures, .. } | Self::TooFewAnswers { failures, .. } => {
                !failures.is_empty() && failures.iter().all(|(_, why)| why.is_loss())
            }
            Self::Admin(AdminError::Incomplete(report)) => report.lost > 0,
            _ => false,
        }
    }

    /// Marks the error of a call whose write has been sent, and not refused.
    pub(crate) fn in_doubt(self) -> Self {
        match self {
            Self::InDoubt { .. } | Self::RecordInDoubt { .. } => self,
            Self::ZooKeeper(error) => Self::ZooKeeper(error.in_doubt()),
            other => Self::InDoubt { cause: Box::new(other) },
        }
    }

    /// Whether a metadata request that failed so is worth repeating.
    pub(crate) fn is_transient(&self) -> bool {
        match self.reason() {
            Self::ZooKeeper(error) => error.kind().is_outage(),
            other => matches!(other, Self::Timeout { .. }),
        }
    }
}

impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Self {
        Self::NotEnoughBookies(Arc::new(shortage))
    }
}

/// Why one bookie did not serve one request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BookieError {
    /// The bookie has no such entry, or has never seen the ledger.
    #[error("no such entry")]
    Absent,
    /// The ledger is fenced on this bookie.
    #[error("the ledger is fenced")]
    Fenced,
    /// The master key is wrong, or the connection is not authenticated.
    #[error("access denied")]
    Unauthorized,
    /// The bookie takes no more writes.
    #[error("the bookie is read-only")]
    ReadOnly,
    /// The bookie's queues stayed full for the whole request timeout.
    #[error("the bookie is overloaded")]
    Overloaded,
    /// The bookie does not understand the request.
    #[error("the bookie does not support the request")]
    Unsupported,
    /// The bookie's storage failed, or may have lost the ledger. This never means "absent".
    #[error("the bookie failed with status {0}")]
    Failed(i32),
    /// The reply's digest, ledger id or entry id is wrong.
    #[error("the reply is corrupt")]
    Corrupt,
    /// No reply came within the request timeout.
    #[error("no reply in time")]
    Timeout,
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Unreachable(Arc<str>),
    /// The bookie has left the cluster: ZooKeeper has neither its cookie nor its registration.
    #[error("the bookie no longer exists")]
    Gone,
    /// In TLS or SASL the bookie refused the client, or the client the bookie.
    #[error("{0}")]
    Handshake(Arc<str>),
    /// The connection broke before the reply came.
    #[error("the connection was lost: {0}")]
    Disconnected(Arc<str>),
}

impl BookieError {
    /// Whether the bookie will never give a sound copy of the entry that it was asked for.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Absent | Self::Corrupt | Self::Gone)
    }

    /// Whether the bookie could not be asked, so that it may answer otherwise later.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Overloaded | Self::Timeout | Self::Unreachable(_) | Self::Disconnected(_)
        )
    }
}

pub(crate) struct List<'a, T>(pub(crate) &'a [(BookieId, T)]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (bookie, reason)) in self.0.iter().enumerate() {
            write!(f, "{}{bookie} ({reason})", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
