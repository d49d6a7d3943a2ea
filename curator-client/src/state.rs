//! The state of the connection, as a driver reports it and as listeners see it.

use std::fmt::{self, Debug};
use std::time::Duration;

use bytes::Bytes;

use crate::SessionId;

/// A change in the client's connection. No state is reported twice in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConnectionState {
    /// The client has its first connection that takes writes. It is reported once.
    Connected,
    /// The connection broke. The session may still be alive, and calls wait for it.
    Suspended,
    /// The client again has a connection that takes writes.
    Reconnected(Continuity),
    /// The session has ended, with its watches and ephemeral nodes. A new one is being opened.
    Lost,
    /// The client is connected to a server without a quorum, and is looking for a better one.
    ReadOnly,
}

/// What has survived from the previous connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Continuity {
    /// The session, its watches and its ephemeral nodes have survived.
    SameSession,
    /// The session is a new one.
    NewSession,
    /// The session is a new one, and the servers are *behind* what this client has already seen:
    /// their data was wiped or restored from a backup. Zxids will repeat, and so will the fencing
    /// tokens that are made from them.
    HistoryWentBackwards,
}

impl ConnectionState {
    /// Whether requests are being sent in this state.
    pub fn is_connected(self) -> bool {
        !matches!(self, Self::Suspended | Self::Lost)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Suspended => "suspended",
            Self::Reconnected(_) => "reconnected",
            Self::Lost => "lost",
            Self::ReadOnly => "read_only",
        }
    }
}

/// What a driver reports about a connection that is ready for work.
#[derive(Clone)]
pub struct Established {
    /// The session's id; 0 if the driver cannot know it.
    pub id: SessionId,
    /// The session's password; empty if the driver cannot know it.
    pub password: Bytes,
    /// The timeout that the server granted; zero if the driver cannot know it.
    pub timeout: Duration,
    /// Whether the server takes no writes.
    pub read_only: bool,
    /// Whether the servers' newest zxid is older than one that the client saw in an earlier
    /// session.
    pub history_went_backwards: bool,
}

impl Debug for Established {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Established")
            .field("id", &self.id)
            .field("timeout", &self.timeout)
            .field("read_only", &self.read_only)
            .finish_non_exhaustive()
    }
}
