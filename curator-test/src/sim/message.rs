//! The messages between simulated ZooKeeper servers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use curator_client::driver::Request;
use curator_client::{ErrorKind, SessionId, ZPath, Zxid};

use crate::embedded::Caller;

pub(super) enum Message {
    Ping,
    /// The answer to a ping: the sessions that were active since the last, with their timeouts.
    Report(BTreeMap<SessionId, Duration>),
    Request(SessionId, i32, Change),
    Propose(Arc<Txn>),
    Ack(Zxid),
    Commit(Arc<Txn>),
    Sync,
    Synced,
    Revalidate(SessionId, Duration),
    Validated(SessionId, bool),
}

/// A transaction. It carries no result: all servers apply the same transactions in the same order,
/// so each computes the same result.
pub(super) struct Txn {
    pub(super) zxid: Zxid,
    pub(super) time: i64,
    pub(super) session: SessionId,
    pub(super) xid: i32,
    pub(super) change: Change,
}

pub(super) enum Change {
    Open(Duration),
    Close(Ending),
    Write(Caller, Request),
    /// A write whose session has ended or moved. It is committed all the same, as an error.
    Refused(ErrorKind),
    Reap(ZPath),
}

pub(super) enum Ending {
    Asked,
    Expired { due: Duration },
    Evicted,
}
