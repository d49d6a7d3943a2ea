//! What can be wrong, in plain words, and what to do about it.

use std::fmt;
use std::path::PathBuf;

use curator_framework::ServerAddress;

use crate::{BookieError, BookieId, Layout};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Programs work, with less in reserve.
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

/// Where a cookie was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CookieSource {
    /// In the cluster's metadata.
    ZooKeeper,
    /// At a path that was given.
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

/// One thing that is wrong. It displays as the problem, and has [`advice`](Self::advice).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum Finding {
    #[error("ZooKeeper server {server} does not answer: {cause}")]
    ServerUnreachable { server: ServerAddress, cause: String },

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

    #[error("there is no BookKeeper cluster at {root}: the root is not formatted")]
    Unformatted { root: String },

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

    #[error("{cause}")]
    CookieUnreadable { place: CookieSource, cause: String },

    #[error("autorecovery is disabled, so the copies of a lost bookie are not replaced")]
    AutoRecoveryDisabled,

    #[error("some ledgers are marked as having too few copies")]
    UnderReplicated,

    #[error(
        "{path:?} lets anyone do what {above:?} does not{}",
        match others { 0 => String::new(), _ => format!(", and so do {others} more nodes") }
    )]
    OpenNodes { path: String, above: String, others: u64 },

    #[error("{subject} could not be checked: {cause}")]
    CheckFailed { subject: String, cause: String },
}

impl Finding {
    /// A stable name for scripts, such as `no-quorum`.
    pub fn code(&self) -> &'static str {
        self.describe().0
    }

    /// Whether programs fail because of it.
    pub fn severity(&self) -> Severity {
        self.describe().1
    }

    /// What to do.
    pub fn advice(&self) -> String {
        let advice = self.describe().2;
        match self {
            Self::InstanceIdMissing { cluster: Some(id), .. } => {
                format!("{advice} The cluster's instance id is {id}.")
            }
            _ => advice.into(),
        }
    }

    fn describe(&self) -> (&'static str, Severity, &'static str) {
        use Severity::{Error, Warning};
        match self {
            Self::ServerUnreachable { .. } => (
                "server-unreachable",
                Warning,
                "Start the server, or check its name, its client port and the firewall.",
            ),
            Self::ServerNotServing { .. } => (
                "server-not-serving",
                Warning,
                "It is starting or cannot reach a majority of its peers: check its log and its quorum \
                 and election ports. A port that is not ZooKeeper's, or a reached `maxClientCnxns`, \
                 can look the same.",
            ),
            Self::ServerReadOnly { .. } => (
                "server-read-only",
                Warning,
                "Start its peers, or check its quorum and election ports.",
            ),
            Self::ServerRejects { .. } => {
                ("server-rejects", Warning, "Check the client's credentials and TLS settings.")
            }
            Self::NoServer { .. } => (
                "no-server",
                Error,
                "Check the list of servers, and follow the advice for each. Nothing that is kept in \
                 ZooKeeper could be checked.",
            ),
            Self::NoQuorum { .. } => (
                "no-quorum",
                Error,
                "More than half of the ensemble must run and reach each other. Start the stopped \
                 servers, and check the network between them.",
            ),
            Self::ChrootMissing { .. } => {
                ("chroot-missing", Error, "Correct the connect string, or create the node.")
            }
            Self::Unformatted { .. } => (
                "unformatted",
                Error,
                "Compare the path with the bookies' `metadataServiceUri`. For a new cluster, run \
                 `curatorctl cluster init`.",
            ),
            Self::LayoutMismatch { .. } => {
                ("layout-mismatch", Error, "Use the scheme zk://, which accepts any layout.")
            }
            Self::TooFewBookies { .. } => (
                "too-few-bookies",
                Error,
                "Start more bookies, make room on read-only ones, or use a smaller ensemble.",
            ),
            Self::BookieStopped { .. } => (
                "bookie-stopped",
                Warning,
                "Start it. If it is gone for good, run `curatorctl bookie decommission` to replace \
                 its copies.",
            ),
            Self::BookieReadOnly { .. } => (
                "bookie-read-only",
                Warning,
                "Unless that is intended, its disks are probably full: see `curatorctl bookie disks`.",
            ),
            Self::BookieUnreachable { .. } => (
                "bookie-unreachable",
                Warning,
                "It may have died a moment ago. Otherwise check its `advertisedAddress`, the firewall, \
                 and the client's TLS and SASL settings.",
            ),
            Self::InstanceIdMissing { .. } => (
                "instance-id-missing",
                Error,
                "The bookie first started before the cluster was formatted. If its data belongs to \
                 this cluster, add the instance id to its cookie in ZooKeeper and to every \
                 current/VERSION. Otherwise erase its directories and delete its cookie.",
            ),
            Self::InstanceIdDiffers { .. } => (
                "instance-id-differs",
                Error,
                "The cluster was formatted after the bookie first started, or the bookie belongs to \
                 another cluster: check its `metadataServiceUri` first. If the format was meant, \
                 erase its directories and delete its cookie. Do not just change the id: the bookie \
                 would then erase every ledger that this cluster does not know.",
            ),
            Self::CookieUnreadable { .. } => (
                "cookie-unreadable",
                Error,
                "A cookie is current/VERSION in each of a bookie's directories. Replace a damaged \
                 one with a sound copy from another directory or from ZooKeeper.",
            ),
            Self::AutoRecoveryDisabled => (
                "autorecovery-disabled",
                Warning,
                "When maintenance is over, run `curatorctl cluster autorecovery enable`.",
            ),
            Self::UnderReplicated => (
                "under-replicated",
                Warning,
                "See `curatorctl cluster under-replicated`. If the list does not shrink, add a \
                 writable bookie or run `curatorctl bookie recover`.",
            ),
            Self::OpenNodes { .. } => (
                "open-nodes",
                Warning,
                "A client made them with the open ACL, as version 0.1.0 of this one did, and as \
                 Java's does without `zkEnableSecurity`. Upgrade the clients. Then give the nodes \
                 the ACL of the node above, for example with `setAcl -R PATH sasl:bk:cdrwa` in \
                 ZooKeeper's shell. Anyone may have read the passwords of open ledgers.",
            ),
            Self::CheckFailed { .. } => (
                "check-failed",
                Error,
                "Check that this client's credentials may read it, and try again.",
            ),
        }
    }
}
