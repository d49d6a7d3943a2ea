//! What the fault run and the simulation share: the clients' work, its history, and the checker.
//!
//! A run follows a [`Plan`]. Each client is a [worker] that does the plan's [workloads] and records
//! every operation in a [history]. The *conductor* is the program that starts the servers and
//! clients. It takes the run through these [phases]:
//!
//! 1. It creates the nodes that the workloads need, and starts the clients.
//! 2. It injects faults while the clients work.
//! 3. It ends all faults, and waits until every client makes progress again.
//! 4. It tells the clients to stop writing, then to drop their recipes, and then to close. After
//!    each step an [auditor](audit) records what the servers hold.
//!
//! Finally [check] reads the history and reports each rule that it breaks.

#![allow(missing_docs, reason = "not published; what a name does not say is documented")]

pub mod audit;
pub mod check;
mod copies;
pub mod history;
pub mod phases;
pub mod summary;
pub mod worker;
pub mod workloads;

use std::error::Error;
use std::time::Duration;

use self::history::SESSION_TIMEOUT;
pub use self::phases::{Deployment, settle};
use self::workloads::Workload;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What all clients of a run do, and with which settings.
#[derive(Clone, Debug)]
pub struct Plan {
    pub workloads: Vec<&'static dyn Workload>,
    pub session_timeout: Duration,
    pub operation_timeout: Duration,
    pub bookie_timeout: Duration,
    pub max_pending_bytes: usize,
    /// The most entries that the `Flood` workload appends in one burst.
    pub max_burst: usize,
    /// How many readers sometimes read such a burst at once.
    pub crowd: usize,
    pub bookies: usize,
    pub ledger_root: String,
}

impl Plan {
    /// A plan with every workload, and the settings of the fault run.
    pub fn whole(ledger_root: &str) -> Self {
        Self {
            workloads: workloads::ALL.into(),
            session_timeout: SESSION_TIMEOUT,
            operation_timeout: 3 * SESSION_TIMEOUT,
            bookie_timeout: Duration::from_secs(3),
            max_pending_bytes: 256 << 10,
            max_burst: 400,
            crowd: 12,
            bookies: 4,
            ledger_root: ledger_root.into(),
        }
    }

    pub fn needs_bookies(&self) -> bool {
        self.workloads.iter().any(|workload| workload.needs_bookies())
    }

    /// A random ensemble size, write quorum and ack quorum, for which there are enough bookies.
    pub fn any_quorum(&self) -> (usize, usize, usize) {
        let all = [(2, 2, 2), (3, 2, 2), (3, 3, 2), (4, 3, 2)];
        all[fastrand::usize(..all.partition_point(|quorum| quorum.0 <= self.bookies))]
    }
}

/// Where the workloads live. `ChaosPeer.java` has the same names.
pub mod paths {
    use super::history::Work;

    pub const ROOT: &str = "/chaos";
    pub const COUNTER: &str = "/chaos/counter";
    pub const QUEUE: &str = "/chaos/queue";
    pub const QUEUE_LOCKS: &str = "/chaos/queue-locks";
    pub const TREE: &str = "/chaos/tree";
    /// A stream whose name starts with this is a log.
    pub const LOG: &str = "/chaos/log";
    /// Holds the id of the ledger that was created last.
    pub const LATEST_LEDGER: &str = "/chaos/latest-ledger";
    /// Followed by a ledger's id, this is the name of that ledger's stream.
    pub const LEDGER: &str = "ledger-";
    /// Where write slots are by default.
    pub const SHARED_RECEIPTS: &str = "/_receipts";
    /// Has a folder of [`receipts`] for each client, which some workloads use instead.
    pub const OWN_RECEIPTS: &str = "/chaos/receipts";

    pub fn lock(lock: Work) -> String {
        format!("/chaos/locks/{lock:?}")
    }

    /// The parent of a sequential node for each write, or each acknowledged item.
    pub fn journal(work: Work) -> String {
        format!("/chaos/journals/{work:?}")
    }

    pub fn receipts(client: &str) -> String {
        format!("{OWN_RECEIPTS}/{client}")
    }
}
