//! What to do about each finding.
//!
//! Advice must be safe to follow to the letter, even if the finding comes from a typing mistake. So
//! it never says to erase a directory that a ledger may need, to put a cookie on a disk, to create
//! a root or a chroot, or to force a command. Each command that it names makes its own safety
//! checks.

use std::fmt::Display;

use super::{Finding, Severity};
use crate::BookieId;
use crate::admin::{CookieField, CookieSource};

impl Finding {
    /// A stable name for scripts, such as `no-quorum`.
    pub fn code(&self) -> &'static str {
        self.classify().0
    }

    /// Whether programs fail because of it.
    pub fn severity(&self) -> Severity {
        self.classify().1
    }

    fn classify(&self) -> (&'static str, Severity) {
        use Severity::{Error, Warning};
        match self {
            Self::ServerUnreachable { .. } => ("server-unreachable", Warning),
            Self::ServerFull { .. } => ("server-full", Warning),
            Self::ServerNotServing { .. } => ("server-not-serving", Warning),
            Self::ServerReadOnly { .. } => ("server-read-only", Warning),
            Self::ServerRejects { .. } => ("server-rejects", Warning),
            Self::NoServer { .. } => ("no-server", Error),
            Self::NoQuorum { .. } => ("no-quorum", Error),
            Self::ChrootMissing { .. } => ("chroot-missing", Error),
            Self::Unformatted { .. } => ("unformatted", Error),
            Self::LayoutMismatch { .. } => ("layout-mismatch", Error),
            Self::TooFewBookies { .. } => ("too-few-bookies", Error),
            Self::BookieStopped { .. } => ("bookie-stopped", Warning),
            Self::BookieReadOnly { .. } => ("bookie-read-only", Warning),
            Self::BookieUnreachable { .. } => ("bookie-unreachable", Warning),
            Self::BookieGone { .. } => ("bookie-gone", Warning),
            Self::InstanceIdMissing { .. } => ("instance-id-missing", Error),
            Self::InstanceIdDiffers { .. } => ("instance-id-differs", Error),
            Self::CookieDiffers { .. } => ("cookie-differs", Error),
            Self::CookieUnregistered { .. } => ("cookie-unregistered", Error),
            Self::CookieDeleted { .. } => ("cookie-deleted", Error),
            Self::CookieDamaged { .. } => ("cookie-damaged", Error),
            Self::CookieUnreadable { .. } => ("cookie-unreadable", Error),
            Self::CookieAlone { .. } => ("cookie-alone", Warning),
            Self::DiskEmptied { .. } => ("disk-emptied", Error),
            Self::DirectoryUnknown { .. } => ("directory-unknown", Warning),
            Self::CopiesMissing { .. } => ("copies-missing", Warning),
            Self::EntriesUnavailable { .. } => ("entries-unavailable", Error),
            Self::EntriesLost { .. } => ("entries-lost", Error),
            Self::AutoRecoveryDisabled => ("autorecovery-disabled", Warning),
            Self::NoAuditor => ("no-auditor", Warning),
            Self::UnderReplicated => ("under-replicated", Warning),
            Self::OpenNodes { .. } => ("open-nodes", Warning),
            Self::WiderNodes { .. } => ("wider-nodes", Warning),
            Self::CheckFailed { .. } => ("check-failed", Error),
        }
    }

    /// What to do. Commands stand in backticks, ready for a shell.
    pub fn advice(&self) -> String {
        match self {
            Self::ServerUnreachable { .. } => {
                "Start the server, or check its name, its client port and the firewall.".into()
            }
            Self::ServerFull { .. } => "It is running, and has most likely reached `maxClientCnxns` \
                for this host, or `maxCnxns`: its log then says \"Too many connections\". Stop the \
                program that hoards connections, or raise the limit. A proxy with no server behind \
                it looks the same."
                .into(),
            Self::ServerNotServing { .. } => "It is starting or cannot reach a majority of its \
                peers: check its log and its quorum and election ports. A port that is not \
                ZooKeeper's, or that expects TLS, can look the same."
                .into(),
            Self::ServerReadOnly { .. } => {
                "Start its peers, or check its quorum and election ports.".into()
            }
            Self::ServerRejects { .. } => "Check the client's credentials and TLS settings.".into(),
            Self::NoServer { .. } => "Check the list of servers, and follow the advice for each. \
                Nothing that is kept in ZooKeeper could be checked."
                .into(),
            Self::NoQuorum { .. } => "More than half of the ensemble must run and reach each other. \
                Start the stopped servers with the data that they have, and check the network \
                between them."
                .into(),
            Self::ChrootMissing { .. } => "Compare the connect string with that of your other \
                programs. Those with different chroots share no data and no locks."
                .into(),
            Self::Unformatted { others, .. } => format!(
                "Take the URI from `metadataServiceUri` in a bookie's configuration, and change \
                 nothing on the bookies.{}",
                match others.is_empty() {
                    true => String::new(),
                    false => format!(" This ensemble has a cluster at {}.", others.join(" and at ")),
                }
            ),
            Self::LayoutMismatch { .. } => "Use the scheme zk://, which accepts any layout.".into(),
            Self::TooFewBookies { .. } => {
                "Start the stopped bookies, add new ones, or use a smaller ensemble.".into()
            }
            Self::BookieStopped { bookie } => format!(
                "Start it. If it refuses, run this doctor on its host with --cookie and its \
                 directories. If it is gone for good, {}",
                retire(bookie)
            ),
            Self::BookieReadOnly { .. } => "Unless that is intended, its disks are probably full: \
                see `curatorctl bookie disks`. Add a bookie or truncate logs. Delete no file in its \
                directories."
                .into(),
            Self::BookieUnreachable { .. } => "It may have died a moment ago. Otherwise check its \
                `advertisedAddress`, the firewall, and the client's TLS and SASL settings."
                .into(),
            Self::BookieGone { bookie, .. } => format!(
                "Run `curatorctl bookie recover {}`, which copies its entries from the other bookies \
                 and fences the writers that still use it. Until that has succeeded, keep its disks, \
                 and start no empty bookie under its id or at its address.",
                quoted(bookie)
            ),
            Self::InstanceIdMissing { bookie, place, .. }
            | Self::InstanceIdDiffers { bookie, place, .. } => format!(
                "First compare the ledger URI with the bookie's `metadataServiceUri`: it may belong \
                 to another cluster. Keep its directories and leave their cookies as they are, since \
                 a bookie erases every ledger that its cluster does not know. If it is to join this \
                 cluster afresh, {}give it new, empty directories.",
                match place {
                    CookieSource::ZooKeeper => format!("{} Then ", retire(bookie)),
                    CookieSource::File(_) => String::new(),
                }
            ),
            Self::CookieDiffers { bookie, place, field, .. } => format!(
                "{} Do not edit or copy cookies to make them agree: the bookie would start without \
                 its entries. If its own disks are lost, {}",
                match (place, field) {
                    (CookieSource::ZooKeeper, _) => "Somebody has stored the wrong cookie.",
                    (_, CookieField::Bookie) => {
                        "That directory is another bookie's, or the bookie's address or `bookieId` \
                         has changed: mount its own disk, or give it its old id."
                    }
                    _ => "Give the bookie the directories that it had, in the same order.",
                },
                retire(bookie)
            ),
            Self::CookieUnregistered { directory, .. } => format!(
                "If it was decommissioned, give it new, empty directories. If the cookie was deleted \
                 by mistake, and these disks are as the bookie left them, run `curatorctl bookie \
                 cookie create {}`.",
                quoted(directory.display())
            ),
            Self::CookieDeleted { .. } => "Keep it running, and run this doctor on its host with \
                --cookie and its directories."
                .into(),
            Self::DiskEmptied { bookie, .. } | Self::CookieDamaged { bookie, .. } => format!(
                "Check that the right disk is mounted and can be read. Never copy a cookie there: \
                 the bookie would start and deny entries that it has acknowledged. If the data is \
                 lost, {} Only after that has succeeded, start it with all its directories empty.",
                retire(bookie)
            ),
            Self::CookieAlone { bookie, .. } => format!(
                "That is normal only if the bookie has stored nothing there yet. If the cookie was \
                 copied there, do not start the bookie, which would deny entries that it has \
                 acknowledged. Instead, {}",
                retire(bookie)
            ),
            Self::CookieUnreadable { place: CookieSource::File(_), .. } => "Check the path: a \
                cookie is current/VERSION in each of a bookie's directories. If it is right, name the \
                bookie with --bookie. Never copy a cookie into a directory that has lost its own."
                .into(),
            Self::CookieUnreadable { .. } => "Stop the bookie, and run this doctor on its host with \
                --cookie and its directories. If they are sound, give one of them to the command \
                \"bookie cookie update\"."
                .into(),
            Self::DirectoryUnknown { .. } => "If the bookie sees the directory under another path, \
                as in a container, run this doctor there. Otherwise the directory is another \
                bookie's or has moved, and the bookie will refuse it: put it back where it was."
                .into(),
            Self::CopiesMissing { .. } | Self::UnderReplicated => "`curatorctl cluster repair` \
                copies what is missing from the other bookies."
                .into(),
            Self::EntriesUnavailable { .. } => "Bring back the bookies that are stopped or do not \
                answer, and keep their disks: they may have the only copies."
                .into(),
            Self::EntriesLost { .. } => "`curatorctl cluster verify` lists the entries and \
                positions. Keep any old disk of their bookies, and follow the runbook \"Lost entries\"."
                .into(),
            Self::AutoRecoveryDisabled => {
                "When maintenance is over, run `curatorctl cluster autorecovery enable`.".into()
            }
            Self::NoAuditor => "Start BookKeeper's autorecovery service, by itself or with \
                `autoRecoveryDaemonEnabled` in the bookies."
                .into(),
            Self::OpenNodes { .. } => "Version 0.1.0 of this client made such nodes, and Java's makes \
                some. Upgrade the clients. Then, logged in as the bookies are, run `curatorctl cluster \
                close-nodes`: it keeps the access of everybody who may use the node above. Anyone may \
                have read the passwords of open ledgers."
                .into(),
            Self::WiderNodes { .. } => "Closing them could lock out a user who needs them, so \
                compare the ACLs yourself: `curatorctl cluster open-nodes` lists the nodes. If the \
                access is meant, grant it on the node above too."
                .into(),
            Self::CheckFailed { .. } => {
                "Check that this client's credentials may read it, and try again.".into()
            }
        }
    }
}

/// The advice for giving up a bookie. Decommissioning is safe, because it fails and keeps the
/// cookie if any entry would be lost.
fn retire(bookie: &BookieId) -> String {
    format!("run `curatorctl bookie decommission {}` to replace its copies.", quoted(bookie))
}

fn quoted(word: impl Display) -> String {
    // Only a NUL cannot be quoted, and no id or path has one.
    shlex::try_quote(&word.to_string()).map(Into::into).unwrap_or_default()
}
