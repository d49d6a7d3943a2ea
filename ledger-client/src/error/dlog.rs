//! What can go wrong only with DistributedLog's streams.

use crate::Error;
use crate::model::dlsn::Dlsn;

/// Why a call on a DistributedLog namespace or stream failed. A `stream` field holds the path of
/// the stream's znode.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained by the messages that show them")]
pub enum DlogError {
    /// Neither the path nor any znode above it names a BookKeeper cluster.
    #[error("there is no DistributedLog namespace at {path}; check the path, or create one there")]
    NoNamespace { path: String },

    /// The znode is already a namespace with other servers, or is used for something else.
    #[error("cannot create a namespace at {path}: {reason}")]
    PathInUse { path: String, reason: String },

    /// Another client still held the lock when the time limit passed.
    #[error("the lock {path} is held by {holder:?}")]
    Locked { path: String, holder: String },

    /// The session that held the lock has ended, or its node was deleted.
    #[error("the lock {path} was lost, and another client may have taken over")]
    LockLost { path: String },

    /// A segment's znode or one of its entries cannot be used.
    #[error("segment {segment} of the stream {stream} is damaged: {reason}")]
    Damaged { stream: String, segment: String, reason: String },

    /// The ledger of a segment cannot be used.
    #[error("segment {segment} of the stream {stream}: {cause}")]
    InSegment {
        stream: String,
        segment: String,
        #[source]
        cause: Box<Error>,
    },

    /// Records that the reader has asked for are truncated, or lay in a segment that is deleted.
    #[error("the stream {stream} has been truncated past the wanted record; it starts at {first}")]
    Truncated { stream: String, first: Dlsn },

    /// The DLSN lies past the end of the stream. The stream may have been deleted and created
    /// again.
    #[error("{dlsn} lies past the end of the stream {stream}")]
    PastEnd { stream: String, dlsn: Dlsn },

    /// A read has reached the last confirmed record, and the bookies have more.
    #[error(
        "the stream {stream} may hold more records from {from} on, which its writer has not \
         confirmed; they appear when that writer flushes or closes, or when another is opened"
    )]
    Unconfirmed { stream: String, from: Dlsn },

    /// A writer has marked the end of the stream.
    #[error("the stream {stream} has been ended, and takes no more records")]
    Ended { stream: String },

    /// The transaction id is below the previous one. Ids must never fall, because seeking searches
    /// by them.
    #[error("the transaction id {txid} is below {last}, the last one of the stream {stream}")]
    TxidTooLow { stream: String, txid: u64, last: u64 },
}
