//! What is measured, for which clients, and against which targets.

pub(crate) const OURS: &str = "ours";
pub(crate) const JAVA: &str = "java";
/// Curator on ZooKeeper's Netty socket, in place of the NIO one.
const JAVA_NETTY: &str = "java-netty";
/// BookKeeper's client, reading a whole ledger from one bookie.
const JAVA_STICKY: &str = "java-sticky";
/// DistributedLog with entries of 256 KiB, in place of 64 KiB.
const JAVA_LARGE: &str = "java-large";
/// BookKeeper's client, recovering many entries at once.
const JAVA_TUNED: &str = "java-tuned";
pub(crate) const ZOOKEEPER_CLIENT: &str = "zookeeper-client";
pub(crate) const ZOOKEEPER_ASYNC: &str = "zookeeper-async";
/// A bare socket, which shows the most that any client could reach.
pub(crate) const FLOOR: &str = "floor";

pub(crate) const CLIENTS: [&str; 9] = [
    OURS,
    JAVA,
    JAVA_NETTY,
    JAVA_STICKY,
    JAVA_LARGE,
    JAVA_TUNED,
    ZOOKEEPER_CLIENT,
    ZOOKEEPER_ASYNC,
    FLOOR,
];

/// Any of these settings could be Java's best, so the fastest of them is reported as `java`.
pub(crate) const JAVA_CANDIDATES: [&str; 4] = [JAVA, JAVA_NETTY, JAVA_STICKY, JAVA_LARGE];

// `BenchPeer.java` has the same constants.
pub(crate) const NODE_DATA: &[u8] = &[b'n'; 100];
pub(crate) const ENTRY_DATA: &[u8] = &[b'e'; 1024];
pub(crate) const READS_IN_FLIGHT: usize = 256;
pub(crate) const APPENDS_IN_FLIGHT: usize = 1000;
/// About as many bytes as the appends to a ledger have in flight.
pub(crate) const RECORDS_IN_FLIGHT: usize = 10_000;
/// How many items the producer of a queue may be ahead of the consumer.
pub(crate) const ITEMS_IN_FLIGHT: usize = 64;
pub(crate) const SEMAPHORE_SESSIONS: usize = 8;
pub(crate) const SEMAPHORE_PERMITS: usize = 4;
pub(crate) const COUNTER_TASKS: usize = 64;
pub(crate) const LOG_RECORDS: u64 = 1_000_000;
pub(crate) const TREE_NODES: u64 = 10_000;

pub(crate) const FOLDER_NODES: u64 = 50_000;
pub(crate) const READ_ENTRIES: u64 = 200_000;
pub(crate) const RECOVERED_ENTRIES: u64 = 5000;

/// Where costs are compared, Java should need at least so many times our CPU time and memory.
pub(crate) const CPU_TARGET: f64 = 3.0;
pub(crate) const MEMORY_TARGET: f64 = 4.0;

/// What the clients of a workload do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Job {
    /// Contenders take turns at a mutex. With `work`, each reads a node while it holds the mutex.
    Lock { contenders: usize, work: bool },
    /// Take a free mutex. The release is not timed.
    LockAcquire,
    /// Lock and release a key that has never been locked before.
    LockFresh,
    /// Several sessions take and release permits of one semaphore.
    Semaphore,
    /// Many tasks of one session increment one counter.
    Counter,
    /// One session puts items into a queue, and another takes and acknowledges them. With
    /// `awaits_acks`, our consumer waits for each acknowledgement before it takes the next item.
    Queue { awaits_acks: bool },
    /// Delete a tree of [`TREE_NODES`] nodes.
    DeleteTree,
    /// Read one node again and again, with many reads in flight.
    Read,
    /// Fill a cache from `folders` folders of [`FOLDER_NODES`] nodes.
    CacheLoad { folders: u64 },
    /// Bring such a cache up to date after a reconnect.
    CacheResync { folders: u64 },
    /// Append to `ledgers` ledgers in turn.
    Append { ledgers: usize },
    /// Read a closed ledger from start to end.
    CatchUp { write_quorum: usize },
    /// Recover a ledger whose writer has confirmed none of its entries.
    Recover,
    /// Create a ledger, append an entry, close it, open it, read the entry and delete the ledger.
    LedgerCycle,
    /// Append small records to a log.
    LogAppend,
    /// Read a log of [`LOG_RECORDS`] records from start to end.
    LogRead,
    /// Append an entry, wait until another client's tail has it, and pause.
    Tail { pause_ms: u64 },
    /// Replace a leader that has resigned or crashed.
    Failover { crash: bool },
}

impl Job {
    pub(crate) fn needs_bookies(self) -> bool {
        use Job::{Append, CatchUp, LedgerCycle, LogAppend, LogRead, Recover, Tail};
        matches!(self, Append { .. } | CatchUp { .. } | Recover | LedgerCycle)
            || matches!(self, LogAppend | LogRead | Tail { .. })
    }

    pub(crate) fn contenders(self) -> usize {
        if let Self::Lock { contenders, .. } = self { contenders } else { 1 }
    }
}

/// Where the servers keep their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Tmpfs,
    /// The servers sync their journals before they answer.
    Disk,
}

/// What our client should reach in a workload.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    /// At least `ratio` times the speed of the client `rival`.
    Speed { rival: &'static str, ratio: f64 },
    /// A median latency of at most so many milliseconds.
    MedianMs(f64),
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) job: Job,
    pub(crate) clients: &'static [&'static str],
    pub(crate) storage: Storage,
    /// Whether the clients reach the servers through links of 1 ms each way.
    pub(crate) is_remote: bool,
    /// Caps `--rounds`, for workloads whose rounds are slow or hardly differ.
    pub(crate) most_rounds: u8,
    pub(crate) target: Option<Target>,
    /// Set if CPU time and memory are compared with Java's. It is a heap, in MB, in which Java does
    /// the job with little to spare.
    pub(crate) tight_heap_mb: Option<u32>,
}

impl Workload {
    const fn new(name: &'static str, job: Job, clients: &'static [&'static str]) -> Self {
        Self {
            name,
            job,
            clients,
            storage: Storage::Tmpfs,
            is_remote: false,
            most_rounds: u8::MAX,
            target: None,
            tight_heap_mb: None,
        }
    }

    /// A workload that only we run, to show how our own cost grows.
    const fn alone(name: &'static str, job: Job) -> Self {
        Self::new(name, job, &[OURS]).most_rounds(3)
    }

    const fn remote(name: &'static str, job: Job, clients: &'static [&'static str]) -> Self {
        Self { is_remote: true, ..Self::new(name, job, clients) }.most_rounds(5)
    }

    const fn on_disk(name: &'static str, job: Job) -> Self {
        Self { storage: Storage::Disk, ..Self::new(name, job, BOTH) }.most_rounds(5)
    }

    const fn most_rounds(self, most_rounds: u8) -> Self {
        Self { most_rounds, ..self }
    }

    const fn target(self, rival: &'static str, ratio: f64) -> Self {
        Self { target: Some(Target::Speed { rival, ratio }), ..self }
    }

    const fn target_median_ms(self, ms: f64) -> Self {
        Self { target: Some(Target::MedianMs(ms)), ..self }
    }

    const fn compare_costs(self, tight_heap_mb: u32) -> Self {
        Self { tight_heap_mb: Some(tight_heap_mb), ..self }
    }
}

const fn lock(contenders: usize) -> Job {
    Job::Lock { contenders, work: false }
}

const BOTH: &[&str] = &[OURS, JAVA];
const CURATORS: &[&str] = &[OURS, JAVA, JAVA_NETTY];
const LOCKERS: &[&str] = &[OURS, JAVA, JAVA_NETTY, ZOOKEEPER_CLIENT, FLOOR];
const READERS: &[&str] = &[OURS, JAVA, JAVA_NETTY, ZOOKEEPER_CLIENT, ZOOKEEPER_ASYNC, FLOOR];
const LOGS: &[&str] = &[OURS, JAVA, JAVA_LARGE];

/// The largest trees come late, because the server's snapshots of them would disturb later
/// workloads. The workloads on disk get servers of their own.
pub(crate) static WORKLOADS: [Workload; 34] = [
    Workload::new("lock-uncontended", lock(1), LOCKERS).target(FLOOR, 0.9).compare_costs(16),
    Workload::new("lock-8", lock(8), LOCKERS).target(FLOOR, 0.9).compare_costs(16),
    Workload::new("read-pipelined", Job::Read, READERS).target(FLOOR, 0.9).compare_costs(16),
    Workload::new("lock-8-working", Job::Lock { contenders: 8, work: true }, BOTH)
        .target(JAVA, 1.2),
    Workload::alone("lock-100", lock(100)),
    Workload::alone("lock-1000", lock(1000)),
    Workload::alone("leader-resigns", Job::Failover { crash: false }),
    Workload::alone("leader-crashes", Job::Failover { crash: true }),
    Workload::remote("net-lock-acquire", Job::LockAcquire, CURATORS).target(JAVA, 1.8),
    Workload::remote("net-lock-fresh", Job::LockFresh, CURATORS).target(JAVA, 2.5),
    Workload::remote("net-lock-hot", lock(8), CURATORS).target(JAVA, 1.8),
    Workload::remote("net-semaphore", Job::Semaphore, CURATORS).target(JAVA, 2.0),
    Workload::remote("net-counter", Job::Counter, CURATORS).target(JAVA, 10.0),
    Workload::remote("net-queue", Job::Queue { awaits_acks: false }, CURATORS).target(JAVA, 5.0),
    Workload::remote("net-queue-awaited", Job::Queue { awaits_acks: true }, BOTH).most_rounds(3),
    Workload::remote("net-delete-tree", Job::DeleteTree, BOTH).target(JAVA, 20.0).most_rounds(3),
    Workload::remote("net-ledger-cycle", Job::LedgerCycle, BOTH).target(JAVA, 1.0),
    Workload::new("cache-load", Job::CacheLoad { folders: 1 }, &[OURS, JAVA, ZOOKEEPER_CLIENT])
        .target(JAVA, 15.0)
        .compare_costs(96),
    Workload::new("ledger-append", Job::Append { ledgers: 1 }, BOTH)
        .target(JAVA, 1.8)
        .compare_costs(32),
    Workload::new("ledger-read", Job::CatchUp { write_quorum: 3 }, &[OURS, JAVA, JAVA_STICKY])
        .target(JAVA, 1.5)
        .compare_costs(32),
    Workload::new("ledger-recover", Job::Recover, &[OURS, JAVA, JAVA_TUNED])
        .target(JAVA, 15.0)
        .compare_costs(32),
    Workload::new("ledger-read-striped", Job::CatchUp { write_quorum: 2 }, BOTH)
        .target(JAVA, 3.0)
        .most_rounds(5),
    Workload::new("log-append", Job::LogAppend, LOGS).target(JAVA, 3.0),
    Workload::new("log-read", Job::LogRead, LOGS).target(JAVA, 3.0),
    Workload::alone("ledger-append-100", Job::Append { ledgers: 100 }),
    Workload::alone("ledger-append-1000", Job::Append { ledgers: 1000 }),
    Workload::alone("tail-busy", Job::Tail { pause_ms: 1 }),
    Workload::alone("tail-idle", Job::Tail { pause_ms: 50 }).target_median_ms(5.0),
    Workload::alone("cache-resync", Job::CacheResync { folders: 1 }),
    Workload::alone("cache-load-500k", Job::CacheLoad { folders: 10 }),
    Workload::alone("cache-resync-500k", Job::CacheResync { folders: 10 }),
    Workload::on_disk("lock-uncontended-disk", lock(1)),
    Workload::on_disk("lock-8-disk", lock(8)),
    Workload::on_disk("ledger-append-disk", Job::Append { ledgers: 1 }),
];
