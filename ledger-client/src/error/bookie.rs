//! The failure of one request to one bookie.

use std::fmt;
use std::sync::Arc;

use crate::BookieId;

/// Why one bookie did not serve one request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BookieError {
    /// The bookie has no such entry, or has never seen the ledger.
    #[error("no such entry")]
    Absent,
    /// The ledger is fenced on this bookie.
    #[error("the ledger is fenced")]
    Fenced,
    /// The master key is wrong, or the connection is not authenticated.
    #[error("access denied")]
    Unauthorized,
    /// The bookie takes no more writes.
    #[error("the bookie is read-only")]
    ReadOnly,
    /// The bookie's queues stayed full for the whole request timeout.
    #[error("the bookie is overloaded")]
    Overloaded,
    /// The bookie does not understand the request.
    #[error("the bookie does not support the request")]
    Unsupported,
    /// The bookie's storage failed, or may have lost the ledger. This does not prove that the entry
    /// is absent.
    #[error("the bookie failed with status {0}")]
    Failed(i32),
    /// The reply's digest, ledger id or entry id is wrong.
    #[error("the reply is corrupt")]
    Corrupt,
    /// No reply came within the request timeout.
    #[error("no reply in time")]
    Timeout,
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Unreachable(Arc<str>),
    /// The bookie has left the cluster: ZooKeeper has neither its cookie nor its registration.
    #[error("the bookie no longer exists")]
    Gone,
    /// The TLS or SASL handshake failed, because one side rejected the other.
    #[error("{0}")]
    Handshake(Arc<str>),
    /// The connection broke before the reply came.
    #[error("the connection was lost: {0}")]
    Disconnected(Arc<str>),
    /// The client closed the connection before the reply came, because the bookie had started to send
    /// a frame that is over the client's limit. That frame may have answered another request.
    #[error(
        "a reply of {size} bytes exceeds the frame limit of {limit}; set `max_frame_size` to the \
         bookies' `nettyMaxFrameSizeBytes`"
    )]
    ReplyTooLarge {
        /// The frame's size in bytes.
        size: usize,
        /// The client's `max_frame_size`.
        limit: usize,
    },
}

impl BookieError {
    /// Whether the bookie will never return a valid copy of the requested entry.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Absent | Self::Corrupt | Self::Gone)
    }

    /// Whether the bookie and this client did not accept each other's credentials.
    pub(crate) fn is_denial(&self) -> bool {
        matches!(self, Self::Handshake(_) | Self::Unauthorized)
    }

    /// Whether the bookie was unreachable or too busy to answer, so that a retry may succeed.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Overloaded
                | Self::Timeout
                | Self::Unreachable(_)
                | Self::Disconnected(_)
                | Self::ReplyTooLarge { .. }
        )
    }
}

/// Displays bookies, each with a reason in parentheses.
pub(crate) struct List<'a, T>(pub(crate) &'a [(BookieId, T)]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (bookie, reason)) in self.0.iter().enumerate() {
            write!(f, "{}{bookie} ({reason})", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
