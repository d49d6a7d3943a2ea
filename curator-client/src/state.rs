//! The state of the connection, as listeners see it.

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

/// How a new connection relates to the previous one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Continuity {
    /// The session, its watches and its ephemeral nodes have survived.
    SameSession,
    /// The session is a new one.
    NewSession,
    /// The session is a new one, and the ensemble is *behind* what this client has already seen:
    /// it was wiped or restored from a backup. Zxids, and fencing tokens with them, will repeat.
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
