//! Learns which requests the servers cannot answer, so that each is tried only once.
//!
//! The protocol has no version. A server answers an opcode that it does not know with an error,
//! ahead of any earlier replies, and hangs up.

use std::time::Duration;

use crate::clock::Moment;
use crate::request::Request;
use crate::{Error, ErrorKind, Outcome};

/// The code for an unknown opcode. It is also that for a TTL node on a server that allows none.
pub(super) const UNIMPLEMENTED: i32 = -6;

/// The code for any exception that a server did not expect.
const MARSHALLING_ERROR: i32 = -5;

/// A server that is upgraded drops its connections. A new connection tries again what was refused
/// this long ago.
const MEMORY: Duration = Duration::from_secs(600);

/// Something that a server does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lack {
    Version36,
    Version37,
    PersistentWatches,
}

impl Lack {
    /// What a server lacks if it answers a request for persistent watches with `code`.
    pub(super) fn of_watches(code: i32) -> Option<Self> {
        match code {
            UNIMPLEMENTED => Some(Self::Version36),
            MARSHALLING_ERROR => Some(Self::PersistentWatches),
            _ => None,
        }
    }

    /// What a server lacks if it answers `request` with `code`.
    pub(super) fn shown_by(request: &Request, code: i32) -> Option<Self> {
        match request {
            Request::AddWatch { .. } => Self::of_watches(code),
            _ if code != UNIMPLEMENTED => None,
            _ => [Self::Version36, Self::Version37].into_iter().find(|lack| lack.forbids(request)),
        }
    }

    fn forbids(self, request: &Request) -> bool {
        match request {
            Request::AddWatch { .. } => self != Self::Version37,
            Request::MultiRead(_)
            | Request::Ephemerals { .. }
            | Request::CountDescendants { .. } => self == Self::Version36,
            Request::WhoAmI => self != Self::PersistentWatches,
            _ => false,
        }
    }

    /// Whether the server closes the connection when it shows this.
    pub(super) fn ends_connection(self) -> bool {
        self != Self::PersistentWatches
    }

    pub(super) fn error(self, request: &Request, outcome: Outcome) -> Error {
        let name = request.name();
        Error::new(ErrorKind::Unsupported, outcome).with_detail(match (self, request) {
            (Self::Version37, _) | (_, Request::WhoAmI) => {
                format!("`{name}` needs ZooKeeper 3.7, and the server runs 3.6 or older")
            }
            (Self::Version36, _) => {
                format!("`{name}` needs ZooKeeper 3.6, and the server runs 3.5")
            }
            (Self::PersistentWatches, _) => "the server has no persistent watches, as when its \
                                             `watchManagerName` is `WatchManagerOptimized`"
                .to_owned(),
        })
    }
}

/// What one client has seen its servers lack, and when. One server's answer counts for all.
#[derive(Debug, Default)]
pub(super) struct Lacks(Vec<(Lack, Moment)>);

impl Lacks {
    pub(super) fn learn(&mut self, lack: Lack, now: Moment) {
        self.0.retain(|(known, _)| *known != lack);
        self.0.push((lack, now));
    }

    pub(super) fn connected(&mut self, now: Moment) {
        self.0.retain(|&(_, learnt)| now.since(learnt) < MEMORY);
    }

    pub(super) fn forbidding(&self, request: &Request) -> Option<Lack> {
        self.0.iter().map(|&(lack, _)| lack).find(|lack| lack.forbids(request))
    }

    pub(super) fn forbid_persistent_watches(&self) -> bool {
        self.0.iter().any(|(lack, _)| *lack != Lack::Version37)
    }
}
