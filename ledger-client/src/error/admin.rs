//! Why an administrative call refused, or stopped short.

use std::time::Duration;

use crate::{BookieError, BookieId, EntryId, Error, LedgerId};

/// A failure that only administration has. It comes as [`Error::Admin`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum AdminError {
    /// A new cluster needs a root that is absent or has no children.
    #[error("{root} is in use; choose another root, or format the cluster that is there")]
    RootInUse { root: String },

    /// The call would have to remove a node that BookKeeper did not make.
    #[error("{path} does not belong to a BookKeeper cluster; nothing was changed")]
    ForeignNode { path: String },

    /// The given instance id is not the cluster's. It belongs to another cluster, or to this one
    /// before it was formatted.
    #[error(
        "the instance id of {root} is {}, not {}; nothing was changed",
        found.as_deref().unwrap_or("absent"),
        expected.as_deref().unwrap_or("absent")
    )]
    WrongInstance { root: String, expected: Option<String>, found: Option<String> },

    /// The call needs these bookies to be stopped.
    #[error(
        "still registered: {}; stop each and wait for its ZooKeeper session to end",
        bookies.iter().map(BookieId::as_str).collect::<Vec<_>>().join(", ")
    )]
    BookiesRunning { bookies: Vec<BookieId> },

    /// The call needs this bookie to be running.
    #[error("bookie {bookie} is not running")]
    NotRunning { bookie: BookieId },

    /// No registration, cookie or ledger has this bookie id.
    #[error("the cluster has no bookie {bookie}: no registration, cookie or ledger names it")]
    UnknownBookie { bookie: BookieId },

    /// ZooKeeper has no cookie for the bookie.
    #[error("bookie {bookie} has no cookie in ZooKeeper")]
    NoCookie { bookie: BookieId },

    /// ZooKeeper already has a cookie for the bookie.
    #[error("bookie {bookie} already has a cookie in ZooKeeper")]
    CookieExists { bookie: BookieId },

    /// The bytes or the file cannot be read as a cookie.
    #[error("{origin} is not a readable cookie: {reason}")]
    BadCookie { origin: String, reason: String },

    /// A ledger still names the bookie. Without its cookie, the bookie could restart with empty
    /// disks and then report that the ledger's entries do not exist.
    #[error("ledger {ledger} still names bookie {bookie}; decommission the bookie instead")]
    BookieInUse { bookie: BookieId, ledger: LedgerId },

    /// A rename would point a ledger at a bookie that lacks its entries.
    #[error(
        "bookie {bookie} does not serve entry {entry} of ledger {ledger} ({cause}), and a rename \
         moves no data; re-replicate the old bookie instead"
    )]
    CopyMissing { bookie: BookieId, ledger: LedgerId, entry: EntryId, cause: BookieError },

    /// A rename would put the same bookie into an ensemble twice.
    #[error("bookie {bookie} is already in the same ensemble of ledger {ledger}")]
    AlreadyMember { bookie: BookieId, ledger: LedgerId },

    /// Deleting the ledger would take records out of the middle of a log.
    #[error(
        "ledger {ledger} is part of the log {path}; `curatorctl log truncate` deletes a log's old \
         ledgers, and `curatorctl log delete` the whole log"
    )]
    LedgerInLog { ledger: LedgerId, path: String },

    /// The saved metadata is that of another ledger.
    #[error("this is not the metadata of ledger {ledger}: {reason}; nothing was changed")]
    WrongRecord { ledger: LedgerId, reason: String },

    /// A repair would have to replace a bookie that the ledger's writer may still use. That needs a
    /// fence, and a repair never fences.
    #[error(
        "ledger {ledger} is still open on bookie {bookie}, which cannot take its copies; \
         `curatorctl bookie recover` fences the writer and replaces the bookie"
    )]
    StillOpen { ledger: LedgerId, bookie: BookieId },

    /// Another repair has the ledger's replication lock.
    #[error("ledger {ledger} is being repaired by someone else; try again later")]
    LedgerBusy { ledger: LedgerId },

    /// The call needs autorecovery, which is disabled.
    #[error("autorecovery is disabled")]
    AutoRecoveryDisabled,

    /// The call needs an auditor, and none is elected.
    #[error("no auditor is elected; start BookKeeper's autorecovery service")]
    NoAuditor,

    /// Autorecovery has made no progress.
    #[error("autorecovery has not repaired ledger {ledger} in {after:?}; see its log")]
    Stalled { ledger: LedgerId, after: Duration },

    /// A test ledger did not give back what was written.
    #[error("entry {entry} of the test ledger {ledger} did not read back as it was written")]
    TestFailed { ledger: LedgerId, entry: EntryId },

    /// The call failed for some ledgers, and finished the others. It can be repeated.
    #[error(
        "{} ledgers failed and {} were changed{}",
        .0.failed,
        .0.changed,
        .0.failures.first().map(|(id, error)| format!("; ledger {id}: {error}")).unwrap_or_default()
    )]
    Incomplete(Box<Report>),

    /// A bookie's files could not be read, or may not be changed.
    #[error(transparent)]
    Disk(#[from] super::disk::DiskError),

    /// A call to a bookie's admin REST API failed.
    #[cfg(feature = "rest")]
    #[error(transparent)]
    Rest(#[from] super::rest::RestError),
}

/// What a call did to the ledgers that name a bookie, or that needed a repair.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Ledgers that no longer name the bookie, or have all their copies again.
    pub changed: u64,
    /// Open ledgers that still name the bookie, because the caller chose to skip those.
    pub skipped: u64,
    /// Ledgers that failed.
    pub failed: u64,
    /// How many of the failures were due to [lost](Error::is_lost) entries.
    pub lost: u64,
    /// The first hundred that failed, each with its cause.
    pub failures: Vec<(LedgerId, Error)>,
    /// Entries that were copied.
    pub entries: u64,
    /// Their payload bytes.
    pub bytes: u64,
}
