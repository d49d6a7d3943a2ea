//! The servers, what each workload needs on them, and checks of what a client has left there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use curator_recipes::Curator;
use curator_test::{BookKeeper, Proxy, ZooKeeper, eventually};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::{DigestType, EntryId, LedgerClient, LedgerId, LedgerWriter};

use crate::link::Link;
use crate::workload::{
    APPENDS_IN_FLIGHT, ENTRY_DATA, FOLDER_NODES, Job, LOG_RECORDS, NODE_DATA, OURS, READ_ENTRIES,
    RECOVERED_ENTRIES, Storage, TREE_NODES, Workload,
};
use crate::{Result, expect_eq};

/// JVM flags for full speed. They override the test kit's flags, which favour a quick start.
pub(crate) const FULL_SPEED: [&str; 7] = [
    "-XX:TieredStopAtLevel=4",
    "-XX:-UseSerialGC",
    "-XX:+UseParallelGC",
    "-XX:MaxDirectMemorySize=1g",
    "-XX:+ExitOnOutOfMemoryError",
    "-Dio.netty.leakDetection.level=disabled",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
];

/// How many entries at the end of each ledger are read back after a round.
const READ_BACK: u64 = 1000;

/// One ZooKeeper server, and three bookies while the workloads need them.
///
/// A workload calls [`set_up`](Self::set_up) first and [`tear_down`](Self::tear_down) last. Each
/// round in between gets a path or a ledger from [`subject`](Self::subject), and ends with a
/// [`check`](Self::check) of what the client has left on the servers.
pub(crate) struct Stage {
    storage: Storage,
    folder: PathBuf,
    zk: Curator,
    bookies: Option<Bookies>,
    zookeeper: ZooKeeper,
    zookeeper_link: Link,
    /// How many folders there are under `/cache`.
    cache_folders: u64,
    /// How many rounds have started, which gives each round a path of its own.
    rounds: u64,
    /// The proxy through which a cache is cut off before it resyncs.
    outage_proxy: Option<Proxy>,
    /// The writer of the ledger that clients read or recover.
    writer: Option<LedgerWriter>,
}

struct Bookies {
    client: LedgerClient,
    cluster: BookKeeper,
    /// A link in front of each bookie, or none if clients reach the bookies directly.
    links: Vec<Link>,
}

impl Stage {
    pub(crate) async fn start(storage: Storage, folder: &Path) -> Result<Self> {
        let folder = folder.canonicalize().map_err(|e| format!("{}: {e}", folder.display()))?;
        let builder = ZooKeeper::builder().netty().stock_timing().data_in(&folder);
        let builder = builder.property("forceSync", "yes").property("preAllocSize", 65536);
        let flags = FULL_SPEED.into_iter().chain(["-Xms1g", "-Xmx2g"]);
        let zookeeper = flags.fold(builder, |builder, flag| builder.jvm_flag(flag));
        let zookeeper = zookeeper.try_start().await?;
        let zk = Curator::builder(zookeeper.connect_string()).connect().await?;
        zk.create("/node").data(NODE_DATA).await?;
        Ok(Self {
            storage,
            folder,
            zk,
            bookies: None,
            zookeeper_link: Link::start(zookeeper.server(0).address())?,
            zookeeper,
            cache_folders: 0,
            rounds: 0,
            outage_proxy: None,
            writer: None,
        })
    }

    async fn start_bookies(&self, is_remote: bool) -> Result<Bookies> {
        let builder = BookKeeper::builder()
            .data_in(&self.folder)
            .property(
                "ledgerStorageClass",
                "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage",
            )
            .property("dbStorage_writeCacheMaxSizeMb", 256)
            .property("dbStorage_readAheadCacheMaxSizeMb", 512)
            .property("dbStorage_readAheadCacheBatchSize", 1000)
            .property("journalSyncData", self.storage == Storage::Disk)
            .property("journalPreAllocSizeMB", 16)
            // Handing each add to another thread costs a bookie more than the add.
            .property("numAddWorkerThreads", 0)
            // Bookies must drop deleted ledgers soon, because their files are in memory.
            .property("gcWaitTime", 5000)
            .property("flushInterval", 5000);
        let flags = FULL_SPEED.into_iter().chain(["-Xms512m", "-Xmx512m"]);
        let builder = flags.fold(builder, |builder, flag| builder.jvm_flag(flag));
        let builder = if is_remote { builder.proxied() } else { builder };
        let cluster = builder.try_start(&self.zookeeper).await?;
        // Clients find the address of a bookie's proxy in ZooKeeper, so the link goes behind it.
        let mut links = Vec::new();
        for bookie in cluster.bookies().iter().filter(|_| is_remote) {
            let link = Link::start(bookie.proxy().target())?;
            bookie.proxy().retarget(link.address());
            links.push(link);
        }
        // By default, an idle writer would confirm the entries that the clients are to recover.
        let client = LedgerClient::builder().publish_delay(None).connect(&cluster.uri()).await?;
        Ok(Bookies { client, cluster, links })
    }

    fn bk(&self) -> &LedgerClient {
        &self.bookies.as_ref().expect("the job's set-up has started bookies").client
    }

    /// The process ids of all servers.
    pub(crate) fn pids(&self) -> Vec<u32> {
        let bookies = self.bookies.iter().flat_map(|bookies| bookies.cluster.bookies());
        bookies
            .map(|bookie| bookie.pid())
            .chain([self.zookeeper.server(0).pid()])
            .flatten()
            .collect()
    }

    pub(crate) fn set_links_delayed(&self, delayed: bool) {
        let links = self.bookies.iter().flat_map(|bookies| &bookies.links);
        links.chain([&self.zookeeper_link]).for_each(|link| link.set_delayed(delayed));
    }

    /// Makes what all rounds of `workload` share. Returns the address for its clients.
    pub(crate) async fn set_up(&mut self, workload: &Workload) -> Result<String> {
        let &Workload { job, is_remote, .. } = workload;
        self.bookies
            .take_if(|bookies| !job.needs_bookies() || bookies.links.is_empty() == is_remote);
        if job.needs_bookies() && self.bookies.is_none() {
            self.bookies = Some(self.start_bookies(is_remote).await?);
        }
        match job {
            Job::CacheLoad { folders } => self.fill_cache_folders(folders).await?,
            Job::CacheResync { folders } => {
                self.fill_cache_folders(folders).await?;
                return Ok(self.outage_proxy.insert(self.zookeeper.proxy()).connect_string());
            }
            Job::CatchUp { write_quorum } => {
                let writer = self.create_ledger(write_quorum).await?;
                let appends = stream::iter(0..READ_ENTRIES).map(|_| writer.append(ENTRY_DATA));
                appends.buffered(APPENDS_IN_FLIGHT).try_for_each(async |_| Ok(())).await?;
                writer.close().await?;
                self.writer = Some(writer);
            }
            _ => {}
        }
        let direct = self.zookeeper.connect_string();
        let uri = self.bookies.as_ref().map(|bookies| bookies.cluster.uri());
        let address = uri.unwrap_or_else(|| direct.clone());
        if is_remote {
            return Ok(address.replace(&direct, &self.zookeeper_link.address().to_string()));
        }
        Ok(address)
    }

    /// Deletes all ledgers, so that the next workload's checks see only its own.
    pub(crate) async fn tear_down(&mut self) -> Result {
        (self.outage_proxy, self.writer) = (None, None);
        if self.bookies.is_some() {
            for id in self.ledgers().await? {
                self.bk().delete_ledger(id).await?;
            }
        }
        Ok(())
    }

    async fn ledgers(&self) -> Result<BTreeSet<LedgerId>> {
        Ok(self.bk().list_ledgers().try_collect().await?)
    }

    async fn fill_cache_folders(&mut self, folders: u64) -> Result {
        for folder in self.cache_folders..folders {
            self.zk.create(format!("/cache/{folder}")).with_parents().await?;
            self.create_all((0..FOLDER_NODES).map(|n| format!("/cache/{folder}/{n}"))).await?;
            self.cache_folders += 1;
        }
        Ok(())
    }

    async fn create_all(&self, paths: impl Iterator<Item = String>) -> Result {
        for batch in paths.collect::<Vec<_>>().chunks(1000) {
            let transaction = self.zk.transaction();
            batch
                .iter()
                .fold(transaction, |all, path| all.create(path, NODE_DATA))
                .commit()
                .await?;
        }
        Ok(())
    }

    async fn create_ledger(&self, write_quorum: usize) -> Result<LedgerWriter> {
        Ok(self.bk().create_ledger().quorum(3, write_quorum, 2).digest(DigestType::Crc32c).await?)
    }

    /// Makes the path or ledger for one round.
    pub(crate) async fn subject(&mut self, job: Job) -> Result<String> {
        self.rounds += 1;
        let fresh = format!("/round-{}", self.rounds);
        Ok(match job {
            Job::Lock { .. }
            | Job::LockAcquire
            | Job::LockFresh
            | Job::Queue { .. }
            | Job::Failover { .. } => self.zk.create(fresh).await?.path.to_string(),
            Job::Semaphore => {
                // The clients would make these as containers, which the server may delete.
                let folders = ["", "/leases", "/locks"].map(|folder| format!("{fresh}{folder}"));
                self.create_all(folders.into_iter()).await?;
                fresh
            }
            Job::Counter => self.zk.create(fresh).data(vec![0_u8; 8]).await?.path.to_string(),
            Job::DeleteTree => {
                self.zk.create(&fresh).await?;
                // Each hundredth node is a folder, which holds the next 99.
                let path = |n| match (n / 100, n % 100) {
                    (folder, 0) => format!("{fresh}/{folder}"),
                    (folder, leaf) => format!("{fresh}/{folder}/{leaf}"),
                };
                self.create_all((0..TREE_NODES).map(path)).await?;
                fresh
            }
            Job::Read => "/node".into(),
            Job::CacheLoad { folders: 1 } | Job::CacheResync { folders: 1 } => "/cache/0".into(),
            Job::CacheLoad { .. } | Job::CacheResync { .. } => "/cache".into(),
            Job::Append { .. }
            | Job::LedgerCycle
            | Job::LogAppend
            | Job::LogRead
            | Job::Tail { .. } => fresh,
            Job::CatchUp { .. } => self.writer.as_ref().ok_or("no ledger")?.id().0.to_string(),
            Job::Recover => {
                let writer = self.create_ledger(2).await?;
                // All entries are sent before the first is acknowledged, so none of them tells the
                // bookies that an earlier one is confirmed.
                let appends: Vec<_> =
                    (0..RECOVERED_ENTRIES).map(|_| writer.append(ENTRY_DATA)).collect();
                try_join_all(appends).await?;
                let reader = self.bk().open_ledger(writer.id()).await?;
                expect_eq("the last add confirmed", reader.read_last_add_confirmed().await?, None)?;
                self.writer.insert(writer).id().0.to_string()
            }
        })
    }

    /// For a resync: cuts the client off, changes the root of its cache, and lets it reconnect.
    pub(crate) async fn before_run(&self, subject: &str) -> Result {
        if let Some(proxy) = &self.outage_proxy {
            proxy.sever();
            proxy.clear_frames();
            self.zk.set(subject, self.rounds.to_string()).await?;
            proxy.accept();
        }
        Ok(())
    }

    /// Checks that the servers' state matches the `operations` that `client` reports, and cleans up.
    pub(crate) async fn check(
        &mut self,
        job: Job,
        client: &str,
        subject: &str,
        operations: u64,
    ) -> Result {
        match job {
            Job::Lock { .. } | Job::LockAcquire | Job::Queue { .. } => {
                expect_eq("nodes made and deleted", self.past_children(subject).await?, operations)
            }
            Job::LockFresh => {
                expect_eq("keys", self.children_ever_made(subject).await?, operations)?;
                Ok(self.zk.delete(subject).recursive().await?)
            }
            Job::Semaphore => {
                let permits = self.past_children(&format!("{subject}/leases")).await?;
                expect_eq("permits made and deleted", permits, operations)
            }
            Job::Counter => {
                let count = self.zk.get(subject).await?.data[..].try_into()?;
                expect_eq("the counter", u64::from_be_bytes(count), operations)
            }
            Job::DeleteTree => {
                expect_eq("the tree exists", self.zk.exists(subject).await?.is_some(), false)
            }
            Job::LedgerCycle => {
                let bookies = self.bookies.iter().flat_map(|bookies| bookies.cluster.bookies());
                bookies.for_each(|bookie| bookie.proxy().clear_frames());
                expect_eq("ledgers left", self.ledgers().await?.len(), 0)
            }
            Job::LogRead => expect_eq("records", operations, LOG_RECORDS),
            Job::CacheLoad { folders } | Job::CacheResync { folders } => {
                expect_eq("nodes", operations, folders * FOLDER_NODES)
            }
            Job::CatchUp { .. } => expect_eq("entries", operations, READ_ENTRIES),
            Job::Append { .. } | Job::Recover | Job::Tail { .. } => {
                let mut stored = 0;
                for id in self.ledgers().await? {
                    stored += self.check_and_delete(id).await?;
                }
                self.writer = None;
                expect_eq("entries in closed ledgers", stored, operations)
            }
            // DistributedLog has another format, so Java reads its records back itself.
            Job::LogAppend if client != OURS => Ok(()),
            Job::LogAppend => {
                let log = self.bk().log(subject)?;
                let count = async |sum, record: ledger_client::log::Record| {
                    Ok(sum + u64::from(record.payload() == NODE_DATA))
                };
                expect_eq("sound records", log.read(..).try_fold(0, count).await?, operations)?;
                Ok(log.delete().await.map(drop)?)
            }
            // These jobs leave nothing on the servers. Their clients check each result.
            Job::Read | Job::Failover { .. } => Ok(()),
        }
    }

    /// Waits until `path` has no children, as some clients delete in the background. Returns how
    /// many children it has had.
    async fn past_children(&self, path: &str) -> Result<u64> {
        let is_empty = async || self.zk.get(path).await.is_ok_and(|n| n.stat.num_children == 0);
        eventually("the round's nodes are gone", is_empty).await;
        self.children_ever_made(path).await
    }

    async fn children_ever_made(&self, path: &str) -> Result<u64> {
        // `cversion` counts each create and each delete of a child.
        let stat = self.zk.get(path).await?.stat;
        Ok((u64::try_from(stat.cversion)? + u64::from(stat.num_children)) / 2)
    }

    /// Returns how many entries the ledger had.
    async fn check_and_delete(&self, id: LedgerId) -> Result<u64> {
        let reader = self.bk().open_ledger(id).await?;
        let count = reader.metadata().last_entry().map_or(0, |EntryId(last)| last + 1);
        expect_eq("length", reader.metadata().length(), Some(count * ENTRY_DATA.len() as u64))?;
        let end: Vec<_> = reader.read(count.saturating_sub(READ_BACK)..count).try_collect().await?;
        let sound = end.iter().filter(|entry| entry.payload() == ENTRY_DATA).count();
        expect_eq("sound entries", sound as u64, count.min(READ_BACK))?;
        self.bk().delete_ledger(id).await?;
        Ok(count)
    }
}
