//! What can be wrong, in plain words.

use std::fmt;
use std::path::PathBuf;

use curator_framework::ServerAddress;

use crate::admin::{CookieField, CookieSource};
use crate::{BookieError, BookieId, Layout};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Programs still work, but with less protection against the next failure.
    Warning,
    /// Programs fail, or a bookie will not start.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// One thing that is wrong. It displays as the problem, and has [`advice`](Self::advice).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum Finding {
    #[error("ZooKeeper server {server} does not answer: {cause}")]
    ServerUnreachable { server: ServerAddress, cause: String },

    #[error("ZooKeeper server {server} closes each new connection at once")]
    ServerFull { server: ServerAddress },

    #[error("ZooKeeper server {server} takes connections but serves no clients")]
    ServerNotServing { server: ServerAddress },

    #[error("ZooKeeper server {server} is cut off from its quorum and serves only reads")]
    ServerReadOnly { server: ServerAddress },

    #[error("ZooKeeper server {server} and this client do not accept each other: {cause}")]
    ServerRejects { server: ServerAddress, cause: String },

    #[error("no ZooKeeper server of {servers} can be used")]
    NoServer { servers: String },

    #[error(
        "ZooKeeper has no quorum: no server of {servers} takes writes, with {running} of {listed} running"
    )]
    NoQuorum { servers: String, running: usize, listed: usize },

    #[error("the chroot {path} of the connect string does not exist")]
    ChrootMissing { path: String },

    #[error("there is no BookKeeper cluster at {root}")]
    Unformatted { root: String, others: Vec<String> },

    #[error("the ledger URI asks for the layout {named:?}, but the cluster has {found:?}")]
    LayoutMismatch { named: Layout, found: Layout },

    #[error("too few writable bookies: a new ledger needs {needed}, and {writable} can be used")]
    TooFewBookies { needed: usize, writable: usize },

    #[error("bookie {bookie} has a cookie but is not running")]
    BookieStopped { bookie: BookieId },

    #[error("bookie {bookie} is read-only")]
    BookieReadOnly { bookie: BookieId },

    #[error("bookie {bookie} is registered but does not answer: {cause}")]
    BookieUnreachable { bookie: BookieId, cause: BookieError },

    #[error("bookie {bookie} no longer exists, but is named by {}", some(*ledgers))]
    BookieGone { bookie: BookieId, ledgers: u64 },

    #[error(
        "the cookie of bookie {bookie} in {place} has no instance id, so the bookie will refuse to start"
    )]
    InstanceIdMissing { bookie: BookieId, place: CookieSource, cluster: Option<String> },

    #[error(
        "the cookie of bookie {bookie} in {place} has the instance id {found}, but the cluster has \
         {}, so the bookie will refuse to start",
        cluster.as_deref().unwrap_or("none")
    )]
    InstanceIdDiffers {
        bookie: BookieId,
        place: CookieSource,
        found: String,
        cluster: Option<String>,
    },

    #[error(
        "the cookie in {place} has the {field} {found} where bookie {bookie} expects {expected}, so \
         the bookie will refuse to start"
    )]
    CookieDiffers {
        bookie: BookieId,
        place: CookieSource,
        field: CookieField,
        found: String,
        expected: String,
    },

    #[error(
        "{} has a cookie of bookie {bookie} and ZooKeeper has none, so the bookie will refuse to start",
        directory.display()
    )]
    CookieUnregistered { bookie: BookieId, directory: PathBuf },

    #[error("bookie {bookie} runs with no cookie in ZooKeeper, so it will refuse to start again")]
    CookieDeleted { bookie: BookieId },

    #[error("bookie {bookie} will refuse to start with {}: {cause}", directory.display())]
    CookieDamaged { bookie: BookieId, directory: PathBuf, cause: String },

    #[error("{} has the cookie of bookie {bookie} and no data", directory.display())]
    CookieAlone { bookie: BookieId, directory: PathBuf },

    #[error(
        "{} is empty, but bookie {bookie} has used it, so the bookie will refuse to start",
        directory.display()
    )]
    DiskEmptied { bookie: BookieId, directory: PathBuf },

    #[error("{} is none of the directories in the cookie of bookie {bookie}", directory.display())]
    DirectoryUnknown { bookie: BookieId, directory: PathBuf },

    #[error("copies are missing in {} ({example})", some(*ledgers))]
    CopiesMissing { ledgers: u64, example: String },

    #[error("entries of {} cannot be read now ({example})", some(*ledgers))]
    EntriesUnavailable { ledgers: u64, example: String },

    #[error("entries of {} are lost ({example})", some(*ledgers))]
    EntriesLost { ledgers: u64, example: String },

    #[error("{cause}")]
    CookieUnreadable { place: CookieSource, cause: String },

    #[error("autorecovery is disabled, so the copies of a lost bookie are not replaced")]
    AutoRecoveryDisabled,

    #[error("some ledgers are marked as having too few copies")]
    UnderReplicated,

    #[error("no auditor is elected, so the copies of a lost bookie are not replaced")]
    NoAuditor,

    #[error("{path} lets anyone do what {above} does not{}", and_more(*others))]
    OpenNodes { path: String, above: String, others: u64 },

    #[error("{path} grants access that {above} does not{}", and_more(*others))]
    WiderNodes { path: String, above: String, others: u64 },

    #[error("{subject} could not be checked: {cause}")]
    CheckFailed { subject: String, cause: String },
}

fn and_more(others: u64) -> String {
    match others {
        0 => String::new(),
        1 => ", and so does one more node".into(),
        _ => format!(", and so do {others} more nodes"),
    }
}

fn some(ledgers: u64) -> String {
    if ledgers == 1 { "one ledger".into() } else { format!("{ledgers} ledgers") }
}
