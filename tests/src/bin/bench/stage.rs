//! The servers, what each workload needs on them, and checks of what a client has left there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use curator_recipes::Curator;
use curator_test::{BookKeeper, Proxy, ZooKeeper, eventually};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::{DigestType, EntryId, LedgerClient, LedgerId, LedgerWriter};

use crate::workload::{
    APPENDS_IN_FLIGHT, ENTRY_DATA, FOLDER_NODES, Job, NODE_DATA, READ_ENTRIES, RECOVERED_ENTRIES,
};
use crate::{Result, expect_eq};

/// Undoes the flags with which test JVMs start quickly, and turns off what would slow a JVM down.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Tmpfs,
    /// The servers sync their journals before they answer.
    Disk,
}

pub(crate) struct Stage {
    storage: Storage,
    folder: PathBuf,
    zk: Curator,
    bookies: Option<(LedgerClient, BookKeeper)>,
    zookeeper: ZooKeeper,
    /// How many folders there are under `/cache`.
    folders: u64,
    rounds: u64,
    /// The link of a client that has to sit out outages.
    proxy: Option<Proxy>,
    /// The writer of the ledger that clients read or recover.
    writer: Option<LedgerWriter>,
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
        let (bookies, proxy, writer) = (None, None, None);
        Ok(Self { storage, folder, zk, bookies, zookeeper, folders: 0, rounds: 0, proxy, writer })
    }

    async fn start_bookies(&self) -> Result<(LedgerClient, BookKeeper)> {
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
            // Deleted ledgers must leave soon, or they fill the memory.
            .property("gcWaitTime", 5000)
            .property("flushInterval", 5000);
        let flags = FULL_SPEED.into_iter().chain(["-Xms512m", "-Xmx512m"]);
        let builder = flags.fold(builder, |builder, flag| builder.jvm_flag(flag));
        let cluster = builder.try_start(&self.zookeeper).await?;
        // Left alone, an idle writer would confirm the entries that clients are to recover.
        let client = LedgerClient::builder().publish_delay(None).connect(&cluster.uri()).await?;
        Ok((client, cluster))
    }

    fn bk(&self) -> &LedgerClient {
        &self.bookies.as_ref().expect("the job's set-up has started bookies").0
    }

    pub(crate) fn pids(&self) -> Vec<u32> {
        let bookies = self.bookies.iter().flat_map(|(_, cluster)| cluster.bookies());
        bookies
            .map(|bookie| bookie.pid())
            .chain([self.zookeeper.server(0).pid()])
            .flatten()
            .collect()
    }

    /// Makes what all rounds of `job` share. Returns the address for its clients.
    pub(crate) async fn set_up(&mut self, job: Job) -> Result<String> {
        self.bookies = match self.bookies.take() {
            _ if !job.needs_bookies() => None,
            None => Some(self.start_bookies().await?),
            running => running,
        };
        match job {
            Job::CacheLoad { folders } => self.plant(folders).await?,
            Job::CacheResync { folders } => {
                self.plant(folders).await?;
                return Ok(self.proxy.insert(self.zookeeper.proxy()).connect_string());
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
        let uri = self.bookies.as_ref().map(|(_, cluster)| cluster.uri());
        Ok(uri.unwrap_or_else(|| self.zookeeper.connect_string()))
    }

    pub(crate) async fn tear_down(&mut self) -> Result {
        self.proxy = None;
        if let Some(writer) = self.writer.take() {
            self.bk().delete_ledger(writer.id()).await?;
        }
        Ok(())
    }

    async fn plant(&mut self, folders: u64) -> Result {
        const BATCH: u64 = 1000;
        for folder in self.folders..folders {
            self.zk.create(format!("/cache/{folder}")).with_parents().await?;
            for batch in 0..FOLDER_NODES / BATCH {
                let paths = (0..BATCH).map(|n| format!("/cache/{folder}/{}", batch * BATCH + n));
                let all =
                    paths.fold(self.zk.transaction(), |all, path| all.create(path, NODE_DATA));
                all.commit().await?;
            }
            self.folders += 1;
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
            Job::Lock { .. } | Job::Failover { .. } => {
                self.zk.create(fresh).await?.path.to_string()
            }
            Job::Read => "/node".into(),
            Job::CacheLoad { folders: 1 } | Job::CacheResync { folders: 1 } => "/cache/0".into(),
            Job::CacheLoad { .. } | Job::CacheResync { .. } => "/cache".into(),
            Job::Append { .. } | Job::LogAppend | Job::Tail { .. } => fresh,
            Job::CatchUp { .. } => self.writer.as_ref().ok_or("no ledger")?.id().0.to_string(),
            Job::Recover => {
                let writer = self.create_ledger(2).await?;
                // All leave before the first is acknowledged, so none confirms another.
                let appends: Vec<_> =
                    (0..RECOVERED_ENTRIES).map(|_| writer.append(ENTRY_DATA)).collect();
                try_join_all(appends).await?;
                let reader = self.bk().open_ledger(writer.id()).await?;
                expect_eq("the last add confirmed", reader.read_last_add_confirmed().await?, None)?;
                self.writer.insert(writer).id().0.to_string()
            }
        })
    }

    /// Cuts off a client that has a proxy, and meanwhile changes the root of its cache.
    pub(crate) async fn before_run(&self, subject: &str) -> Result {
        if let Some(proxy) = &self.proxy {
            proxy.sever();
            proxy.clear_frames();
            self.zk.set(subject, self.rounds.to_string()).await?;
            proxy.accept();
        }
        Ok(())
    }

    /// Checks that the servers bear out the `operations` that a client reports, and cleans up.
    pub(crate) async fn check(&mut self, job: Job, subject: &str, operations: u64) -> Result {
        match job {
            Job::Lock { .. } => {
                // `zookeeper-client` unlocks in the background.
                let is_free =
                    async || self.zk.get(subject).await.is_ok_and(|n| n.stat.num_children == 0);
                eventually("the lock is free", is_free).await;
                let changes = u64::try_from(self.zk.get(subject).await?.stat.cversion)?;
                expect_eq("lock nodes made and deleted", changes, operations * 2)
            }
            Job::CacheLoad { folders } | Job::CacheResync { folders } => {
                expect_eq("nodes", operations, folders * FOLDER_NODES)
            }
            Job::CatchUp { .. } => expect_eq("entries", operations, READ_ENTRIES),
            Job::Append { .. } | Job::Recover | Job::Tail { .. } => {
                let mut stored = 0;
                for id in self.bk().list_ledgers().try_collect::<BTreeSet<_>>().await? {
                    stored += self.check_and_delete(id).await?;
                }
                self.writer = None;
                expect_eq("entries in closed ledgers", stored, operations)
            }
            Job::LogAppend => {
                let log = self.bk().log(subject)?;
                let count = async |sum, record: ledger_client::log::Record| {
                    Ok(sum + u64::from(record.payload() == NODE_DATA))
                };
                expect_eq("sound records", log.read(..).try_fold(0, count).await?, operations)?;
                Ok(log.delete().await.map(drop)?)
            }
            // These leave nothing; their clients check each result.
            Job::Read | Job::Failover { .. } => Ok(()),
        }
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
