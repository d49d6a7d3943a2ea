//! Classifies errors by what the caller does next, and by whether the call took effect.
//!
//! The matches here list every variant, so that a new variant does not compile until it is classified.

#![deny(clippy::wildcard_enum_match_arm)]

use std::io;

use curator_framework::Outcome;

use super::admin::AdminError;
use super::disk::DiskError;
use super::dlog::DlogError;
use super::log::LogError;
#[cfg(feature = "rest")]
use super::rest::RestError;
use super::{BookieError, Error};
use crate::Exclusion;

/// What a caller does about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting cannot be used. Correct it.
    InvalidArgument,
    /// An entry, a record, a reply or the backlog of appends is over its limit. Send less at a time,
    /// or raise the limit.
    TooLarge,
    /// The cluster, ledger, log, entry or position does not exist. Create it, or check its name.
    NotFound,
    /// The wanted records were deleted by a truncation. Resume from a snapshot or a later position.
    Truncated,
    /// The call does not fit the present state, as when a ledger's id is taken. Check that state.
    Conflict,
    /// A password, an ACL or the client's credentials forbid the call. Correct them.
    Denied,
    /// Servers are out of reach, or the data is not ready yet. Try again later.
    Unavailable,
    /// Another client has taken over the ledger, log or cursor. Stop acting as its owner.
    Fenced,
    /// The writer, the client or the runtime was closed before the call. Open a new one.
    Closed,
    /// No bookie has the data any more, so a retry cannot help. Restore it, or accept the loss.
    DataLost,
    /// Anything else, such as damaged metadata. Show the message to an operator.
    Other,
}

impl Error {
    /// What to do about this error. A failed write can have any kind, so also check
    /// [`may_have_written`](Self::may_have_written) before repeating one.
    pub fn kind(&self) -> ErrorKind {
        use ErrorKind as Kind;
        match self {
            Self::InDoubt { cause, .. }
            | Self::WriterStopped { cause, .. }
            | Self::LogWriterStopped { cause, .. } => cause.kind(),
            Self::InvalidArgument(_) | Self::InvalidQuorum { .. } => Kind::InvalidArgument,
            Self::EntryTooLarge { .. } | Self::RecordTooLarge { .. } | Self::Backlog { .. } => {
                Kind::TooLarge
            }
            Self::Unformatted { .. }
            | Self::NoSuchLedger { .. }
            | Self::NoSuchEntry { .. }
            | Self::NoSuchLog { .. } => Kind::NotFound,
            Self::LogTruncated { .. } => Kind::Truncated,
            Self::LedgerExists { .. } | Self::DuplicateEntry { .. } | Self::MissingEntry { .. } => {
                Kind::Conflict
            }
            Self::WrongPassword { .. } | Self::Unauthorized { .. } | Self::HiddenAcl { .. } => {
                Kind::Denied
            }
            Self::Unreadable { failures, .. } | Self::TooFewAnswers { failures, .. } => {
                if !failures.is_empty() && failures.iter().all(|(_, why)| why.is_loss()) {
                    return Kind::DataLost;
                }
                kind_of_failures(failures.iter().map(|(_, why)| why))
            }
            Self::NotEnoughBookies(shortage) => {
                kind_of_failures(shortage.left_out.iter().filter_map(|(_, why)| {
                    if let Exclusion::Failed(error) = why { Some(error) } else { None }
                }))
            }
            Self::Bookie { source, .. } => kind_of_failures([source].into_iter()),
            Self::Timeout { .. } | Self::Unconfirmed { .. } => Kind::Unavailable,
            Self::Fenced { .. } => Kind::Fenced,
            Self::WriterClosed { .. } | Self::LogWriterClosed { .. } | Self::Shutdown => {
                Kind::Closed
            }
            Self::BadMetadata { .. } | Self::NewerLogFormat { .. } => Kind::Other,
            Self::Log(error) => error.kind(),
            Self::Dlog(error) => error.kind(),
            Self::Admin(error) => error.kind(),
            Self::ZooKeeper(error) => kind_of_zookeeper(error.kind()),
        }
    }

    /// What became of the call.
    ///
    /// - [`Outcome::Refused`]: a server's answer or the stored state ruled the call out.
    /// - [`Outcome::NotSent`]: this client refused the call, or gave up with nothing written.
    /// - [`Outcome::Unknown`]: the call may have taken effect, wholly or in part.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::InDoubt { .. } => Outcome::Unknown,
            Self::InvalidArgument(_)
            | Self::InvalidQuorum { .. }
            | Self::NotEnoughBookies(_)
            | Self::EntryTooLarge { .. }
            | Self::DuplicateEntry { .. }
            | Self::MissingEntry { .. }
            | Self::Backlog { .. }
            | Self::WriterClosed { .. }
            | Self::WriterStopped { .. }
            | Self::Timeout { .. }
            | Self::HiddenAcl { .. }
            | Self::RecordTooLarge { .. }
            | Self::LogWriterClosed { .. }
            | Self::LogWriterStopped { .. }
            | Self::Shutdown => Outcome::NotSent,
            Self::Unformatted { .. }
            | Self::BadMetadata { .. }
            | Self::NoSuchLedger { .. }
            | Self::LedgerExists { .. }
            | Self::WrongPassword { .. }
            | Self::Unauthorized { .. }
            | Self::Fenced { .. }
            | Self::NoSuchEntry { .. }
            | Self::Unconfirmed { .. }
            | Self::Unreadable { .. }
            | Self::TooFewAnswers { .. }
            | Self::Bookie { .. }
            | Self::NoSuchLog { .. }
            | Self::LogTruncated { .. }
            | Self::NewerLogFormat { .. } => Outcome::Refused,
            Self::Log(error) => error.outcome(),
            Self::Dlog(error) => error.outcome(),
            Self::Admin(error) => error.outcome(),
            Self::ZooKeeper(error) => error.outcome(),
        }
    }

    /// Whether the call's write may have been applied despite the error. If this is false, repeating
    /// the write makes no duplicate. If it is true for an append, the ledger's end shows what
    /// happened once the ledger is closed.
    pub fn may_have_written(&self) -> bool {
        // A read from ZooKeeper can have an unknown outcome too, but it writes nothing.
        if let Self::ZooKeeper(error) = self {
            return error.may_have_written();
        }
        self.outcome() == Outcome::Unknown
    }

    /// Whether the kind is [`ErrorKind::Fenced`]: another client has taken over the ledger or log,
    /// during this call or before it.
    pub fn is_fenced(&self) -> bool {
        self.kind() == ErrorKind::Fenced
    }

    /// Whether the kind is [`ErrorKind::DataLost`].
    ///
    /// An entry is lost if each of its bookies says that it has no such entry, has a corrupt copy, or
    /// has left the cluster. A bookie that is only stopped or out of reach may still have the entry.
    pub fn is_lost(&self) -> bool {
        self.kind() == ErrorKind::DataLost
    }

    /// The kind of a failure to read a ledger that a log lists. If that ledger has been deleted, its
    /// records are lost.
    fn kind_within_log(&self) -> ErrorKind {
        if matches!(self, Self::NoSuchLedger { .. }) { ErrorKind::DataLost } else { self.kind() }
    }
}

fn kind_of_failures<'a>(mut failures: impl Iterator<Item = &'a BookieError> + Clone) -> ErrorKind {
    if failures.clone().any(BookieError::is_denial) {
        ErrorKind::Denied
    } else if failures.any(|why| matches!(why, BookieError::ReplyTooLarge { .. })) {
        ErrorKind::TooLarge
    } else {
        ErrorKind::Unavailable
    }
}

#[expect(clippy::wildcard_enum_match_arm, reason = "the enum is non-exhaustive, in another crate")]
fn kind_of_zookeeper(kind: curator_framework::ErrorKind) -> ErrorKind {
    use curator_framework::ErrorKind::*;
    match kind {
        InvalidPath | InvalidConnectString | InvalidArgument | InvalidAcl => {
            ErrorKind::InvalidArgument
        }
        TooLarge { .. } => ErrorKind::TooLarge,
        NoNode | ChrootMissing => ErrorKind::NotFound,
        NodeExists | BadVersion | NotEmpty => ErrorKind::Conflict,
        NoAuth | Authentication => ErrorKind::Denied,
        GuardLost => ErrorKind::Fenced,
        Closed => ErrorKind::Closed,
        _ if kind.is_outage() => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    }
}

impl LogError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TakenOver { .. } | Self::CursorLost { .. } => ErrorKind::Fenced,
            Self::Timeout { .. } | Self::Unconfirmed { .. } => ErrorKind::Unavailable,
            Self::Unreadable { cause, .. } => cause.kind_within_log(),
            Self::PastEnd { .. } => ErrorKind::NotFound,
            Self::OutOfSequence { .. }
            | Self::Replaced { .. }
            | Self::Exists { .. }
            | Self::Importing { .. } => ErrorKind::Conflict,
            Self::BadExport { .. } => ErrorKind::Other,
        }
    }

    fn outcome(&self) -> Outcome {
        match self {
            Self::Timeout { .. } | Self::OutOfSequence { .. } | Self::BadExport { .. } => {
                Outcome::NotSent
            }
            Self::TakenOver { .. }
            | Self::Unreadable { .. }
            | Self::Unconfirmed { .. }
            | Self::PastEnd { .. }
            | Self::Replaced { .. }
            | Self::CursorLost { .. }
            | Self::Exists { .. }
            | Self::Importing { .. } => Outcome::Refused,
        }
    }
}

impl DlogError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoNamespace { .. } | Self::PastEnd { .. } => ErrorKind::NotFound,
            Self::Truncated { .. } => ErrorKind::Truncated,
            Self::PathInUse { .. } | Self::Ended { .. } | Self::TxidTooLow { .. } => {
                ErrorKind::Conflict
            }
            Self::Locked { .. } | Self::Unconfirmed { .. } => ErrorKind::Unavailable,
            Self::LockLost { .. } => ErrorKind::Fenced,
            Self::InSegment { cause, .. } => cause.kind_within_log(),
            Self::Damaged { .. } => ErrorKind::Other,
        }
    }

    fn outcome(&self) -> Outcome {
        match self {
            Self::Ended { .. } | Self::TxidTooLow { .. } => Outcome::NotSent,
            Self::NoNamespace { .. }
            | Self::PathInUse { .. }
            | Self::Locked { .. }
            | Self::LockLost { .. }
            | Self::Damaged { .. }
            | Self::InSegment { .. }
            | Self::Truncated { .. }
            | Self::PastEnd { .. }
            | Self::Unconfirmed { .. } => Outcome::Refused,
        }
    }
}

impl AdminError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadCookie { .. } => ErrorKind::InvalidArgument,
            Self::UnknownBookie { .. } | Self::NoCookie { .. } => ErrorKind::NotFound,
            Self::RootInUse { .. }
            | Self::ForeignNode { .. }
            | Self::WrongInstance { .. }
            | Self::BookiesRunning { .. }
            | Self::CookieExists { .. }
            | Self::BookieInUse { .. }
            | Self::CopyMissing { .. }
            | Self::AlreadyMember { .. }
            | Self::LedgerInLog { .. }
            | Self::WrongRecord { .. }
            | Self::StillOpen { .. } => ErrorKind::Conflict,
            Self::NotRunning { .. }
            | Self::LedgerBusy { .. }
            | Self::AutoRecoveryDisabled
            | Self::NoAuditor
            | Self::Stalled { .. } => ErrorKind::Unavailable,
            Self::Incomplete(report) if report.lost > 0 => ErrorKind::DataLost,
            Self::Incomplete(_) | Self::TestFailed { .. } => ErrorKind::Other,
            Self::Disk(error) => error.kind(),
            #[cfg(feature = "rest")]
            Self::Rest(error) => error.kind(),
        }
    }

    fn outcome(&self) -> Outcome {
        match self {
            // These calls stop part way, and what they have changed stays changed.
            Self::Incomplete(_) | Self::Stalled { .. } => Outcome::Unknown,
            #[cfg(feature = "rest")]
            Self::Rest(error) => error.outcome(),
            Self::BadCookie { .. } => Outcome::NotSent,
            Self::RootInUse { .. }
            | Self::ForeignNode { .. }
            | Self::WrongInstance { .. }
            | Self::BookiesRunning { .. }
            | Self::NotRunning { .. }
            | Self::UnknownBookie { .. }
            | Self::NoCookie { .. }
            | Self::CookieExists { .. }
            | Self::BookieInUse { .. }
            | Self::CopyMissing { .. }
            | Self::AlreadyMember { .. }
            | Self::LedgerInLog { .. }
            | Self::WrongRecord { .. }
            | Self::StillOpen { .. }
            | Self::LedgerBusy { .. }
            | Self::AutoRecoveryDisabled
            | Self::NoAuditor
            | Self::TestFailed { .. }
            | Self::Disk(_) => Outcome::Refused,
        }
    }
}

impl DiskError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { kind: io::ErrorKind::NotFound, .. } => ErrorKind::NotFound,
            Self::Io { kind: io::ErrorKind::PermissionDenied, .. } => ErrorKind::Denied,
            Self::WrongFormat { .. } | Self::BadConfig { .. } => ErrorKind::InvalidArgument,
            Self::Refused { .. } => ErrorKind::Conflict,
            Self::Io { .. } | Self::Torn { .. } | Self::Damaged { .. } => ErrorKind::Other,
        }
    }
}

#[cfg(feature = "rest")]
impl RestError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoReply { .. } => ErrorKind::Unavailable,
            Self::NotAnnounced { .. }
            | Self::OnlyLocal { .. }
            | Self::Refused { .. }
            | Self::BadReply { .. } => ErrorKind::Other,
        }
    }

    fn outcome(&self) -> Outcome {
        match self {
            Self::NotAnnounced { .. } | Self::OnlyLocal { .. } => Outcome::NotSent,
            Self::Refused { .. } => Outcome::Refused,
            Self::NoReply { .. } | Self::BadReply { .. } => Outcome::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::position::Position;
    use crate::{EntryId, LedgerId};

    const LEDGER: LedgerId = LedgerId(7);

    fn unreadable(failures: &[BookieError]) -> Error {
        let failures = failures.iter().map(|why| ("b:1".parse().unwrap(), why.clone())).collect();
        Error::Unreadable { ledger: LEDGER, entry: EntryId(0), failures }
    }

    #[test]
    fn a_wrapper_keeps_the_kind_of_its_cause_and_decides_the_outcome() {
        let cause = Box::new(Error::from(LogError::TakenOver { path: "/log".into() }));
        let sent = Error::InDoubt { position: Some(Position(3)), cause: cause.clone() };
        assert_eq!((sent.kind(), sent.outcome()), (ErrorKind::Fenced, Outcome::Unknown));
        assert!(sent.may_have_written() && sent.is_fenced());
        let message = sent.to_string();
        assert!(message.contains("/log was taken over") && message.contains("position 3"));

        // The doubt is about an earlier append. This one was never sent.
        let later = Error::LogWriterStopped { path: "/log".into(), cause: Box::new(sent) };
        assert_eq!((later.kind(), later.outcome()), (ErrorKind::Fenced, Outcome::NotSent));
        assert!(!later.may_have_written());
    }

    #[test]
    fn an_entry_is_lost_only_if_every_bookie_rules_out_a_copy() {
        use BookieError::{Absent, Corrupt, Gone, Timeout, Unauthorized};
        assert_eq!(unreadable(&[Absent, Corrupt, Gone]).kind(), ErrorKind::DataLost);
        assert_eq!(unreadable(&[Absent, Timeout]).kind(), ErrorKind::Unavailable);
        assert_eq!(unreadable(&[Absent, Unauthorized]).kind(), ErrorKind::Denied);
        assert_eq!(unreadable(&[]).kind(), ErrorKind::Unavailable);
    }

    #[test]
    fn a_deleted_ledger_is_a_loss_only_for_the_log_that_lists_it() {
        let deleted = Error::NoSuchLedger { ledger: LEDGER };
        assert_eq!(deleted.kind(), ErrorKind::NotFound);
        let (path, position, cause) = ("/log".into(), Position(0), Box::new(deleted));
        assert!(Error::from(LogError::Unreadable { path, position, cause }).is_lost());
    }

    #[test]
    fn an_unanswered_read_from_zookeeper_has_written_nothing() {
        let kind = curator_framework::ErrorKind::ConnectionLoss;
        let read = Error::from(curator_framework::Error::new(kind, Outcome::Unknown));
        assert_eq!((read.kind(), read.outcome()), (ErrorKind::Unavailable, Outcome::Unknown));
        assert!(!read.may_have_written() && read.in_doubt().may_have_written());
    }
}
