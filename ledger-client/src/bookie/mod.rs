//! Talking to bookies: requests, their two encodings, and the connections that carry them.

mod budget;
mod connection;
mod dial;
#[cfg(any(feature = "tls", feature = "sasl"))]
mod greeting;
mod health;
mod losses;
mod outbox;
mod pool;
mod racks;
mod registration;
mod registry;
#[cfg(test)]
pub(crate) mod tests;
mod unanswered;
mod v2;
mod v3;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use self::dial::Security;
pub use self::health::Quarantine;
use self::outbox::Outbox;
pub(crate) use self::pool::{Pool, ReplyTo};
pub(crate) use self::racks::Racks;
pub use self::registration::{Bookie, BookieAddress, Endpoint};
pub(crate) use self::registry::Registry;
use crate::model::digest::MasterKey;
use crate::model::entry::Sealed;
use crate::{BookieError, BookieId, LedgerId};

/// The disks that hold a bookie's ledgers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    /// Their size in bytes.
    pub total: u64,
    /// The bytes that are free.
    pub free: u64,
}

/// A request about one ledger. Entry numbers are as on the wire.
#[derive(Clone)]
pub(crate) enum Request {
    Add {
        key: MasterKey,
        entry: Sealed,
        kind: AddKind,
    },
    Read {
        entry: i64,
    },
    /// Fences the ledger, then reads. Entry -1 asks for the last one that the bookie has.
    FencingRead {
        key: MasterKey,
        entry: i64,
    },
    /// The reply holds at least the first entry, and stops at the first that the bookie lacks.
    BatchRead {
        first: i64,
        count: usize,
        max_bytes: usize,
    },
    /// Asks for the last add confirmed. With `wait` it is a long poll: the bookie waits up to that
    /// long for the value to exceed `previous`.
    Poll {
        previous: i64,
        wait: Option<Duration>,
    },
    ReadLac,
    WriteLac {
        key: MasterKey,
        confirmed: i64,
        body: Bytes,
    },
    /// Syncs the journal.
    Force,
    /// Asks for the size of the bookie's disks. The request's ledger is ignored.
    Disks,
    /// Sends nothing to the bookie. It is answered once the connection for this kind of add is
    /// open.
    Connect(AddKind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddKind {
    Synced,
    Deferred,
    /// Accepted even if the ledger is fenced or the bookie is read-only.
    Recovery,
    /// Accepted even if the ledger is fenced, but refused by read-only bookies, whose disks may be
    /// full.
    Repair,
}

/// Tells the sender which of its requests a reply belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tag {
    Add(i64),
    Read(i64),
    Batch(i64),
    Poll(i64),
    ReadLac,
    WriteLac(i64),
    Force,
    Disks,
    Connect,
}

/// Which of the connections to a bookie carries a request.
///
/// Once a bookie has seen a frame of protocol v2 on a connection, it accepts no v3 there. So the
/// two versions need separate connections. Adds and batch reads are also kept apart, so that
/// acknowledgements do not queue behind megabytes of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lane {
    /// Plain adds in v2, which costs a bookie less than v3.
    Adds,
    /// Batch reads, which exist only in v2.
    Batches,
    /// All else, in v3.
    General,
}

impl Request {
    pub(crate) fn tag(&self) -> Tag {
        match self {
            Self::Add { entry, .. } => Tag::Add(entry.number()),
            Self::Read { entry } | Self::FencingRead { entry, .. } => Tag::Read(*entry),
            Self::BatchRead { first, .. } => Tag::Batch(*first),
            Self::Poll { previous, .. } => Tag::Poll(*previous),
            Self::ReadLac => Tag::ReadLac,
            Self::WriteLac { confirmed, .. } => Tag::WriteLac(*confirmed),
            Self::Force => Tag::Force,
            Self::Disks => Tag::Disks,
            Self::Connect(_) => Tag::Connect,
        }
    }

    /// Recovery must never use protocol v2, whose replies name only the ledger and the entry. The
    /// success of a recovery's add could be mistaken for the success of the fenced writer's add.
    /// Likewise the denial of a plain read could be mistaken for the denial of a fencing read.
    fn lane(&self) -> Lane {
        match self {
            Self::Add { kind: AddKind::Synced, .. } | Self::Connect(AddKind::Synced) => Lane::Adds,
            Self::BatchRead { .. } => Lane::Batches,
            _ => Lane::General,
        }
    }

    /// Frames the request in the version of its lane.
    fn encode(self, id: u64, ledger: LedgerId, out: &mut Outbox) {
        match self {
            Self::Add { key, entry, kind: AddKind::Synced } => v2::encode_add(key, entry, out),
            Self::Add { key, entry, kind } => v3::encode_add(id, ledger, key, entry, kind, out),
            Self::Read { entry } => v3::encode_read(id, ledger, entry, None, out),
            Self::FencingRead { key, entry } => v3::encode_read(id, ledger, entry, Some(key), out),
            Self::BatchRead { first, count, max_bytes } => {
                v2::encode_batch_read(id, ledger, first, count, max_bytes, out);
            }
            Self::Poll { previous, wait } => v3::encode_poll(id, ledger, previous, wait, out),
            Self::ReadLac => v3::encode_read_lac(id, ledger, out),
            Self::WriteLac { key, confirmed, body } => {
                v3::encode_write_lac(id, ledger, key, confirmed, body, out);
            }
            Self::Force => v3::encode_force(id, ledger, out),
            Self::Disks => v3::encode_disks(id, out),
            Self::Connect(_) => {}
        }
    }
}

/// How a request ended.
pub(crate) struct Reply {
    pub(crate) bookie: BookieId,
    pub(crate) tag: Tag,
    pub(crate) result: Result<Answer, BookieError>,
}

/// What a successful reply carries, not yet verified.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) entries: Vec<Bytes>,
    pub(crate) explicit_lac: Option<Bytes>,
    /// The highest last add confirmed that the bookie has seen.
    pub(crate) confirmed: Option<i64>,
    pub(crate) disks: Option<DiskSpace>,
    /// Numbers the connections of a lane. If two answers have the same number, the bookie did not
    /// restart between them.
    pub(crate) connection: u64,
    /// When the connection was made. The bookie has not restarted since then.
    pub(crate) connected_at: Option<std::time::Instant>,
}

impl Answer {
    /// The entry that a read must have returned.
    pub(crate) fn into_entry(self) -> Result<Bytes, BookieError> {
        self.entries.into_iter().next().ok_or(BookieError::Corrupt)
    }
}

/// What a reply says about the request that it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Correlation {
    Id(u64),
    Add { ledger: i64, entry: i64 },
}

/// A decoded frame, or why the connection can no longer be trusted.
type Decoded = Result<(Correlation, Result<Answer, BookieError>), String>;

/// Interprets a status code. Those of v2 and v3 do not overlap, except for success.
fn check_status(code: i32) -> Result<(), BookieError> {
    Err(match code {
        0 => return Ok(()),
        1 | 2 | 402 | 403 => BookieError::Absent,
        100 | 103 | 404 | 503 => BookieError::Unsupported,
        102 | 502 => BookieError::Unauthorized,
        104 | 504 => BookieError::Fenced,
        105 | 505 => BookieError::ReadOnly,
        106 | 506 => BookieError::Overloaded,
        other => BookieError::Failed(other),
    })
}

#[cfg(feature = "fuzzing")]
pub(crate) fn decode_in_both_protocols(frame: &Bytes) {
    _ = (v2::decode(frame.clone()), v3::decode(frame.clone()));
}
