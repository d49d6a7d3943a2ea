//! What is measured, for which clients, and against which targets.

use crate::stage::Storage;

pub(crate) const OURS: &str = "ours";
pub(crate) const JAVA: &str = "java";
/// Curator on ZooKeeper's Netty socket, in place of the NIO one.
pub(crate) const JAVA_NETTY: &str = "java-netty";
/// BookKeeper's client, reading a ledger from one bookie.
pub(crate) const JAVA_STICKY: &str = "java-sticky";
/// BookKeeper's client, recovering many entries at once.
pub(crate) const JAVA_TUNED: &str = "java-tuned";
pub(crate) const ZOOKEEPER_CLIENT: &str = "zookeeper-client";
pub(crate) const ZOOKEEPER_ASYNC: &str = "zookeeper-async";
pub(crate) const FLOOR: &str = "floor";

pub(crate) const CLIENTS: [&str; 8] =
    [OURS, JAVA, JAVA_NETTY, JAVA_STICKY, JAVA_TUNED, ZOOKEEPER_CLIENT, ZOOKEEPER_ASYNC, FLOOR];

// `BenchPeer.java` has these too.
pub(crate) const NODE_DATA: &[u8] = &[b'n'; 100];
pub(crate) const ENTRY_DATA: &[u8] = &[b'e'; 1024];
pub(crate) const READS_IN_FLIGHT: usize = 256;
pub(crate) const APPENDS_IN_FLIGHT: usize = 1000;

pub(crate) const FOLDER_NODES: u64 = 50_000;
pub(crate) const READ_ENTRIES: u64 = 200_000;
pub(crate) const RECOVERED_ENTRIES: u64 = 5000;

/// On every compared workload, we mean to use at most these parts of Java's CPU time and memory.
pub(crate) const CPU_TARGET: f64 = 3.0;
pub(crate) const MEMORY_TARGET: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Job {
    /// Contenders take turns at a mutex. With `work`, each reads a node while it holds.
    Lock {
        contenders: usize,
        work: bool,
    },
    Read,
    CacheLoad {
        folders: u64,
    },
    CacheResync {
        folders: u64,
    },
    Append {
        ledgers: usize,
    },
    CatchUp {
        write_quorum: usize,
    },
    Recover,
    LogAppend,
    /// From the call of an append until a reader has the entry, with a pause between appends.
    Tail {
        pause_ms: u64,
    },
    /// From a leader's resignation or crash until its successor leads.
    Failover {
        crash: bool,
    },
}

impl Job {
    pub(crate) fn needs_bookies(self) -> bool {
        use Job::{Append, CatchUp, LogAppend, Recover, Tail};
        matches!(self, Append { .. } | CatchUp { .. } | Recover | LogAppend | Tail { .. })
    }

    pub(crate) fn contenders(self) -> usize {
        if let Self::Lock { contenders, .. } = self { contenders } else { 1 }
    }

    /// A heap in which Java does the job with little to spare, in MB.
    pub(crate) fn tight_heap(self) -> u32 {
        match self {
            // Java reads a striped ledger with a request for each entry.
            Self::CacheLoad { .. } | Self::CatchUp { write_quorum: 2 } => 96,
            job if job.needs_bookies() => 32,
            _ => 16,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) job: Job,
    pub(crate) storage: Storage,
    pub(crate) clients: &'static [&'static str],
    /// How many times Java's speed we mean to reach.
    pub(crate) target: Option<f64>,
}

impl Workload {
    const fn new(name: &'static str, job: Job, clients: &'static [&'static str]) -> Self {
        Self { name, job, storage: Storage::Tmpfs, clients, target: None }
    }

    const fn target(self, target: f64) -> Self {
        Self { target: Some(target), ..self }
    }

    const fn on_disk(self) -> Self {
        Self { storage: Storage::Disk, ..self }
    }
}

const fn lock(contenders: usize) -> Job {
    Job::Lock { contenders, work: false }
}

const LOCKERS: &[&str] = &[OURS, JAVA, JAVA_NETTY, ZOOKEEPER_CLIENT, FLOOR];
const READERS: &[&str] = &[OURS, JAVA, JAVA_NETTY, ZOOKEEPER_CLIENT, ZOOKEEPER_ASYNC, FLOOR];
const BOTH: &[&str] = &[OURS, JAVA];

/// The large trees come last, as the server's snapshots of them would disturb what followed.
pub(crate) static WORKLOADS: [Workload; 24] = [
    Workload::new("lock-uncontended", lock(1), LOCKERS).target(1.6),
    Workload::new("lock-8", lock(8), LOCKERS).target(1.7),
    Workload::new("read-pipelined", Job::Read, READERS).target(2.0),
    Workload::new("lock-8-working", Job::Lock { contenders: 8, work: true }, BOTH),
    Workload::new("lock-100", lock(100), &[OURS]),
    Workload::new("lock-1000", lock(1000), &[OURS]),
    Workload::new("leader-resigns", Job::Failover { crash: false }, &[OURS]),
    Workload::new("leader-crashes", Job::Failover { crash: true }, &[OURS]),
    Workload::new("cache-load", Job::CacheLoad { folders: 1 }, &[OURS, JAVA, ZOOKEEPER_CLIENT])
        .target(15.0),
    Workload::new("ledger-append", Job::Append { ledgers: 1 }, BOTH).target(1.3),
    Workload::new("ledger-read", Job::CatchUp { write_quorum: 3 }, &[OURS, JAVA, JAVA_STICKY])
        .target(1.2),
    Workload::new("ledger-recover", Job::Recover, &[OURS, JAVA, JAVA_TUNED]).target(5.0),
    Workload::new("ledger-read-striped", Job::CatchUp { write_quorum: 2 }, BOTH),
    Workload::new("ledger-append-100", Job::Append { ledgers: 100 }, &[OURS]),
    Workload::new("ledger-append-1000", Job::Append { ledgers: 1000 }, &[OURS]),
    Workload::new("log-append", Job::LogAppend, &[OURS]),
    Workload::new("tail-busy", Job::Tail { pause_ms: 1 }, &[OURS]),
    Workload::new("tail-idle", Job::Tail { pause_ms: 50 }, &[OURS]),
    Workload::new("cache-resync", Job::CacheResync { folders: 1 }, &[OURS]),
    Workload::new("cache-load-500k", Job::CacheLoad { folders: 10 }, &[OURS]),
    Workload::new("cache-resync-500k", Job::CacheResync { folders: 10 }, &[OURS]),
    Workload::new("lock-uncontended-disk", lock(1), BOTH).on_disk(),
    Workload::new("lock-8-disk", lock(8), BOTH).on_disk(),
    Workload::new("ledger-append-disk", Job::Append { ledgers: 1 }, BOTH).on_disk(),
];
