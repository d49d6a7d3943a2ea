//! The crate's errors.
//!
//! [`Error`] has the details, and [`ErrorKind`] groups them by what a caller does next. Failures that
//! only logs, DistributedLog or administration can have are in enums of their own.

pub(crate) mod admin;
mod bookie;
pub(crate) mod disk;
pub(crate) mod dlog;
mod kind;
pub(crate) mod log;
#[cfg(feature = "rest")]
pub(crate) mod rest;

use std::sync::Arc;
use std::time::Duration;

use self::admin::AdminError;
pub use self::bookie::BookieError;
pub(crate) use self::bookie::List;
use self::dlog::DlogError;
pub use self::kind::ErrorKind;
use self::log::LogError;
use crate::model::position::Position;
use crate::{BookieId, EntryId, LedgerId, Shortage};

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// Most programs need only two methods. [`kind`](Self::kind) says what to do next, and
/// [`may_have_written`](Self::may_have_written) says whether a failed write may have taken effect.
///
/// ```
/// use ledger_client::{Error, ErrorKind};
///
/// /// Whether to send the record again, through a new writer.
/// fn should_resend(error: &Error) -> bool {
///     error.kind() == ErrorKind::Unavailable && !error.may_have_written()
/// }
/// ```
///
/// The variants hold the details. Some of them wrap another error, so match on
/// [`reason`](Self::reason), which unwraps those.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum Error {
    /// The call failed after it had sent a write. The write may have been applied, or may still be.
    ///
    /// For an append to a log, `position` is where the record is if it was written. If it was not, a
    /// later writer may have put another record at that position.
    #[error("{cause} (outcome unknown: {})", match position {
        Some(position) => format!("the record may be in the log, at position {position}"),
        None => "the write may have been applied".into(),
    })]
    InDoubt {
        position: Option<Position>,
        #[source]
        cause: Box<Error>,
    },

    /// A setting, URI or id that cannot be used.
    #[error("{0}")]
    InvalidArgument(String),

    /// The ensemble size, write quorum and ack quorum are not a valid combination.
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

    /// There are too few usable bookies for a new ledger, or to replace a failed bookie.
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

    /// A bookie wants authentication, or has a different password for the ledger.
    #[error(
        "bookie {bookie} denied access to ledger {ledger}: it wants authentication, \
         or it knows the ledger by another password"
    )]
    Unauthorized { ledger: LedgerId, bookie: BookieId },

    /// Another client has taken the ledger over. This writer can add no more.
    #[error("ledger {ledger} was fenced by another client")]
    Fenced { ledger: LedgerId },

    /// The entry is too large for a bookie's frame, and was not written. The writer can continue.
    #[error(
        "an entry of {size} bytes is too large for ledger {ledger}: the limit is {limit}; raise \
         `max_frame_size` only together with the bookies' `nettyMaxFrameSizeBytes`"
    )]
    EntryTooLarge { ledger: LedgerId, size: usize, limit: usize },

    /// The chosen entry id was used before, so this entry was not written. The writer can continue.
    #[error("entry {entry} was already appended to ledger {ledger}")]
    DuplicateEntry { ledger: LedgerId, entry: EntryId },

    /// The append waited for an earlier entry id that was never appended. The writer can continue.
    #[error("entry {entry} of ledger {ledger} was never appended, so no later entry can be")]
    MissingEntry { ledger: LedgerId, entry: EntryId },

    /// The program appended faster than the bookies could write, and dropped the futures instead of
    /// awaiting them.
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

    /// No bookie returned a valid copy of the entry. A recovery also fails with this if it can
    /// neither read the entry nor prove that the entry does not exist.
    #[error("cannot read entry {entry} of ledger {ledger}: {}", List(failures))]
    Unreadable { ledger: LedgerId, entry: EntryId, failures: Vec<(BookieId, BookieError)> },

    /// Too few bookies answered to fence the ledger or to know its last add confirmed.
    #[error("too few bookies of ledger {ledger} answered: {}", List(failures))]
    TooFewAnswers { ledger: LedgerId, failures: Vec<(BookieId, BookieError)> },

    /// A bookie failed that cannot be replaced, for example in a ledger with deferred sync.
    #[error("bookie {bookie} failed for ledger {ledger}: {source}")]
    Bookie { ledger: LedgerId, bookie: BookieId, source: BookieError },

    /// The operation did not end in time.
    #[error("ledger {ledger}: gave up on {waiting_for} after {after:?}")]
    Timeout { ledger: LedgerId, waiting_for: &'static str, after: Duration },

    /// A new znode should inherit its parent's ACL, but this session may not read that ACL in full.
    #[error(
        "new nodes get the ACL of {path}, but ZooKeeper hides its entry for the digest user \
         {user:?} from this session; grant the session the admin permission there, or give it an \
         ACL provider"
    )]
    HiddenAcl { path: String, user: String },

    /// The log was never created, or has been deleted.
    #[error("there is no log at {path}")]
    NoSuchLog { path: String },

    /// The reader's next record has been deleted by a truncation.
    #[error("position {position} of the log {path} has been truncated; the log starts at {first}")]
    LogTruncated { path: String, position: Position, first: Position },

    /// The record is over the log's size limit, and was not written.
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

    /// The log was written by a later release, in a format that this one cannot read.
    #[error(
        "{path} has version {version} of the log format, which is newer than this client; \
         use a newer client"
    )]
    NewerLogFormat { path: String, version: u64 },

    /// Any other failure that is specific to logs.
    #[error(transparent)]
    Log(#[from] LogError),

    /// A failure that is specific to DistributedLog's namespaces and streams.
    #[error(transparent)]
    Dlog(#[from] DlogError),

    /// An administrative call was refused, or did not finish its work.
    #[error(transparent)]
    Admin(#[from] AdminError),

    /// ZooKeeper refused a request or could not be reached.
    #[error(transparent)]
    ZooKeeper(#[from] curator_framework::Error),

    /// The runtime that the client was made on has shut down.
    #[error("the ledger client's runtime has shut down")]
    Shutdown,
}

impl Error {
    /// The underlying failure, without the errors that only add context to it.
    ///
    /// Those are [`InDoubt`](Self::InDoubt), [`WriterStopped`](Self::WriterStopped),
    /// [`LogWriterStopped`](Self::LogWriterStopped), [`LogError::Unreadable`] and
    /// [`DlogError::InSegment`].
    pub fn reason(&self) -> &Self {
        match self {
            Self::InDoubt { cause, .. }
            | Self::WriterStopped { cause, .. }
            | Self::LogWriterStopped { cause, .. }
            | Self::Log(LogError::Unreadable { cause, .. })
            | Self::Dlog(DlogError::InSegment { cause, .. }) => cause.reason(),
            other => other,
        }
    }

    /// Marks the error of a call that has sent its write, and has not seen the write refused.
    pub(crate) fn in_doubt(self) -> Self {
        match self {
            Self::InDoubt { .. } => self,
            Self::ZooKeeper(error) => Self::ZooKeeper(error.in_doubt()),
            other => Self::InDoubt { position: None, cause: Box::new(other) },
        }
    }

    /// Whether a request to ZooKeeper that failed with this error is worth repeating.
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

impl From<disk::DiskError> for Error {
    fn from(error: disk::DiskError) -> Self {
        Self::Admin(error.into())
    }
}

#[cfg(feature = "rest")]
impl From<rest::RestError> for Error {
    fn from(error: rest::RestError) -> Self {
        Self::Admin(error.into())
    }
}
