//! Clusters, clients and entries that the tests share.

use std::ops::{Deref, Range};
use std::time::Duration;

use curator_test::{BookKeeper, Bookie, Match, PATIENCE, Proxy, ZooKeeper, within};
use futures::TryStreamExt;
use futures::future::try_join_all;
use ledger_client::admin::Safety;
use ledger_client::{
    Bytes, Curator, Entries, EntryId, LedgerClient, LedgerClientBuilder, LedgerId, LedgerMetadata,
    LedgerWriter, Result,
};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

/// A request timeout for tests that wait for one to pass.
pub(crate) const SHORT: Duration = Duration::from_secs(2);

/// Settings under which a slow machine is not taken for a fault.
pub(crate) fn patient() -> LedgerClientBuilder {
    LedgerClient::builder().request_timeout(PATIENCE).operation_timeout(2 * PATIENCE)
}

/// Four bookies behind proxies, which one test at a time may treat badly.
pub(crate) struct Rig(MutexGuard<'static, BookKeeper>);

impl Rig {
    pub(crate) async fn take() -> Self {
        static CLUSTER: OnceCell<Mutex<BookKeeper>> = OnceCell::const_new();
        let start = || async {
            let builder = BookKeeper::builder()
                .real_or_embedded()
                .bookies(4)
                .proxied()
                .property("gcWaitTime", 1000);
            Mutex::new(builder.start(ZooKeeper::shared().await).await)
        };
        let cluster = CLUSTER.get_or_init(start).await.lock().await;
        for bookie in cluster.bookies() {
            bookie.proxy().cut();
            bookie.proxy().heal();
            bookie.proxy().clear_frames();
            if !bookie.is_running() {
                bookie.start().await;
            }
        }
        Self(cluster)
    }

    pub(crate) async fn client(&self) -> LedgerClient {
        self.client_with(patient()).await
    }

    pub(crate) async fn client_with(&self, builder: LedgerClientBuilder) -> LedgerClient {
        builder.connect(&self.uri()).await.expect("the rig is up")
    }

    /// The bookie at `position` in the ledger's last fragment.
    pub(crate) fn member(&self, metadata: &LedgerMetadata, position: usize) -> Bookie {
        let last = metadata.fragments().last().expect("a ledger has a fragment");
        self.bookie_with_id(last.ensemble[position].as_str())
    }

    pub(crate) fn count(&self, frames: &Match) -> usize {
        self.bookies().iter().map(|bookie| bookie.proxy().count(frames.clone())).sum()
    }
}

/// A bookie that stayed paused until the next test could lose its session, and die in that test.
impl Drop for Rig {
    fn drop(&mut self) {
        self.bookies().iter().for_each(|bookie| bookie.resume());
    }
}

impl Deref for Rig {
    type Target = BookKeeper;

    fn deref(&self) -> &BookKeeper {
        &self.0
    }
}

/// Embedded servers of one test's own, whose bookies it may destroy.
pub(crate) struct Wreck {
    cluster: BookKeeper,
    pub(crate) zk: ZooKeeper,
}

impl Wreck {
    pub(crate) async fn new(bookies: usize) -> Self {
        let zk = ZooKeeper::embedded();
        Self {
            cluster: BookKeeper::builder().embedded().proxied().bookies(bookies).start(&zk).await,
            zk,
        }
    }

    pub(crate) async fn client(&self) -> LedgerClient {
        self.client_with(patient()).await
    }

    pub(crate) async fn client_with(&self, builder: LedgerClientBuilder) -> LedgerClient {
        builder.connect(&self.uri()).await.expect("the cluster is up")
    }

    /// Erases a bookie's disks and its cookie.
    pub(crate) async fn lose(&self, index: usize) {
        let (bookie, admin) = (self.bookie(index), self.client().await.admin());
        bookie.wipe();
        bookie.unregister().await;
        let id = bookie.id().parse().expect("a valid id");
        admin.delete_cookie(&id, Safety::Forced).await.expect("it has a cookie");
    }

    /// Has a bookie come back without its entries.
    pub(crate) async fn return_empty(&self, index: usize) {
        self.lose(index).await;
        self.bookie(index).start().await;
    }
}

impl Deref for Wreck {
    type Target = BookKeeper;

    fn deref(&self) -> &BookKeeper {
        &self.cluster
    }
}

/// A client of the bookies that nobody harms.
pub(crate) async fn client() -> LedgerClient {
    client_with(patient()).await
}

pub(crate) async fn client_with(builder: LedgerClientBuilder) -> LedgerClient {
    builder.connect(&BookKeeper::shared().await.uri()).await.expect("the cluster is up")
}

/// A client whose ZooKeeper session goes through the proxy.
pub(crate) async fn client_behind_proxy(root: &str) -> (LedgerClient, Proxy) {
    let proxy = ZooKeeper::shared().await.proxy();
    let zk = Curator::builder(proxy.connect_string()).connect().await.expect("ZooKeeper is up");
    (patient().build(&zk, root).await.expect("the root is formatted"), proxy)
}

/// Frames of protocol v2, by opcode.
pub(crate) fn v2(frames: Match, opcode: u8) -> Match {
    frames.when(move |frame| frame.body.starts_with(&[2, opcode]))
}

pub(crate) const ADD: u8 = 1;
pub(crate) const BATCH_READ: u8 = 7;

/// Frames of protocol v3, by the operation in their header.
pub(crate) fn v3(frames: Match, operation: u8) -> Match {
    let header = [0x08, 3, 0x10, operation];
    frames
        .when(move |frame| frame.body.starts_with(&[0x0a]) && frame.body[2..].starts_with(&header))
}

pub(crate) const V3_READ: u8 = 1;

/// The payload of an entry. Sizes vary, on both sides of where payloads stop being copied.
pub(crate) fn payload(entry: u64) -> Bytes {
    format!("<entry {entry}>").repeat(1 + entry as usize % 50).into()
}

/// Sends all of `entries` now, and checks their ids when awaited.
pub(crate) fn append(
    writer: &LedgerWriter,
    entries: Range<u64>,
) -> impl Future<Output = Result<()>> + use<> {
    let appends: Vec<_> = entries.clone().map(|entry| writer.append(payload(entry))).collect();
    async move {
        let ids = within("the appends end", try_join_all(appends)).await?;
        assert!(ids.into_iter().eq(entries.map(EntryId)));
        Ok(())
    }
}

/// Checks that a stream yields exactly `expected`.
pub(crate) async fn assert_entries(entries: Entries, expected: Range<u64>) {
    let read: Vec<_> = within("the read ends", entries.try_collect()).await.expect("readable");
    let ids: Vec<_> = read.iter().map(|entry| entry.id().0).collect();
    assert_eq!(ids, expected.collect::<Vec<_>>());
    for entry in read {
        assert_eq!(entry.payload(), payload(entry.id().0), "entry {}", entry.id());
    }
}

/// Recovers a ledger and checks that it holds exactly the first `count` entries.
pub(crate) async fn assert_recovers(bk: &LedgerClient, ledger: LedgerId, count: u64) {
    let reader = within("recovery ends", bk.open_ledger(ledger).recover()).await.expect("recovery");
    let length = (0..count).map(|entry| payload(entry).len() as u64).sum();
    assert_eq!(reader.metadata().length(), Some(length));
    assert_entries(reader.read(..), 0..count).await;
}
