//! Learns which requests the servers cannot answer, so that each is tried only once.
//!
//! The protocol does not tell us a server's version, so we learn it from refusals. A server that
//! gets an unknown opcode sends an error at once, even before the replies to earlier requests, and
//! closes the connection. Remembering the refusal saves us from losing a connection each time.

use std::time::Duration;

use crate::clock::Moment;
use crate::request::Request;
use crate::{Error, ErrorKind, Outcome};

/// The error code for an unknown opcode. A server that allows no TTL nodes uses it for those too.
pub(super) const UNIMPLEMENTED: i32 = -6;

/// The code for any exception that a server did not expect.
const MARSHALLING_ERROR: i32 = -5;

/// How long a refusal is remembered, as the servers may be upgraded. An upgrade breaks the
/// connection, so old refusals are forgotten only when a new connection opens.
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

    /// Whether a server closes the connection after refusing a request for this reason.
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

/// The features that this client has found missing, and when. If one server lacks a feature, all
/// are assumed to.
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
