//! Why a call to a bookie's admin REST API failed.

use crate::BookieId;

/// A failure of the admin REST API. It comes as
/// [`AdminError::Rest`](crate::admin::AdminError::Rest).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum RestError {
    /// The bookie's registration has no HTTP endpoint.
    #[error("bookie {bookie} announces no HTTP server; it needs httpServerEnabled=true")]
    NotAnnounced { bookie: BookieId },

    /// The bookie announces a loopback address. From another host, that address would reach the
    /// wrong bookie.
    #[error(
        "bookie {bookie} serves HTTP only on its own host; there, give the address http://{address}"
    )]
    OnlyLocal { bookie: BookieId, address: String },

    /// No complete reply came. It is safe to repeat the call.
    #[error("no reply from http://{address}: {reason}")]
    NoReply { address: String, reason: String },

    /// The bookie answered with an error.
    #[error("http://{address} answered {status}: {reason}")]
    Refused { address: String, status: u16, reason: String },

    /// The reply is not what a bookie gives, or not what was asked for.
    #[error("unexpected reply from http://{address}: {reason}")]
    BadReply { address: String, reason: String },
}
