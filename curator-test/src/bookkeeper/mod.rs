mod bookie;
mod builder;
mod embedded;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub use self::bookie::{Bookie, BookieSettings};
pub use self::builder::BookKeeperBuilder;
use crate::daemon::{Daemon, Options, properties};
use crate::error::{Context, OrPanic, Result};
use crate::java;
use crate::metadata::Metadata;
use crate::process::Output;
use crate::zookeeper::ZooKeeper;

const SHELL: [&str; 3] = ["org.apache.bookkeeper.bookie.BookieShell", "-conf", Daemon::CONFIG];
const AUTO_RECOVERY: [&str; 3] =
    ["org.apache.bookkeeper.replication.AutoRecoveryMain", "--conf", Daemon::CONFIG];

/// A cluster of bookies on a [`ZooKeeper`], which must outlive it. Dropping it ends them.
///
/// They are either [embedded](Self::embedded), or Apache's own from the [builder](Self::builder).
///
/// ```no_run
/// use curator_test::{BookKeeper, ZooKeeper};
///
/// # async fn test() {
/// let cluster = BookKeeper::builder().bookies(4).proxied().start(ZooKeeper::shared().await).await;
/// // Connect a client to `cluster.uri()`.
/// cluster.bookie(0).kill();
/// cluster.bookie(1).proxy().silence();
/// # }
/// ```
#[derive(Debug)]
pub struct BookKeeper {
    metadata: Metadata,
    embedded: bool,
    proxied: bool,
    options: Options,
    jars: Jars,
    bookies: Mutex<Vec<Bookie>>,
}

/// The BookKeeper version and the extra Maven artifacts on the class path of a cluster's JVMs.
#[derive(Debug, Clone, Default)]
struct Jars {
    version: Option<String>,
    extra: Vec<String>,
}

impl Jars {
    async fn class_path(&self) -> Result<String> {
        let version = self.version.clone().unwrap_or_else(java::bookkeeper_version);
        let extra: Vec<_> = self.extra.iter().map(String::as_str).collect();
        java::class_path_of(&version, &extra).await
    }
}

impl BookKeeper {
    /// Starts bookies inside this process, for tests and for trying things out. On an
    /// [embedded](ZooKeeper::embedded) ZooKeeper server they need no Java.
    ///
    /// They answer as Apache's do and have the same fault controls, but keep everything in memory,
    /// and have no TLS, SASL or autorecovery. For other settings see
    /// [`BookKeeperBuilder::embedded`].
    ///
    /// ```
    /// use curator_test::{BookKeeper, ZooKeeper};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let zk = ZooKeeper::embedded();
    /// let cluster = BookKeeper::embedded(&zk, 3).await;
    /// // Connect a client to `cluster.uri()`.
    /// cluster.bookie(0).restart().await;
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// Where [`BookKeeperBuilder::try_start`] fails.
    pub async fn embedded(zookeeper: &ZooKeeper, bookies: usize) -> Self {
        Self::builder().embedded().bookies(bookies).start(zookeeper).await
    }

    /// Begins the settings for a new cluster.
    pub fn builder() -> BookKeeperBuilder {
        BookKeeperBuilder::new()
    }

    /// Four bookies under `/ledgers` on [`ZooKeeper::shared`], started on first use. They are
    /// [real or embedded](BookKeeperBuilder::real_or_embedded), as that server is.
    ///
    /// All tests of this process share them, so leave them running.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<BookKeeper> = OnceCell::const_new();
        let builder = Self::builder().real_or_embedded().bookies(4).root("/ledgers");
        SHARED.get_or_init(|| async { builder.start(ZooKeeper::shared().await).await }).await
    }

    /// The metadata service URI, such as `zk+hierarchical://127.0.0.1:20181/ledgers`.
    pub fn uri(&self) -> String {
        self.metadata.uri()
    }

    /// The znode that holds the cluster's metadata.
    pub fn root(&self) -> &str {
        &self.metadata.root
    }

    /// All bookies, running or not, in the order in which they were added.
    pub fn bookies(&self) -> Vec<Bookie> {
        self.bookies.lock().clone()
    }

    /// The bookie at `index`, counted from 0.
    ///
    /// # Panics
    ///
    /// If there is no such bookie.
    pub fn bookie(&self, index: usize) -> Bookie {
        self.bookies.lock()[index].clone()
    }

    /// The bookie that ledger metadata calls `id`.
    ///
    /// # Panics
    ///
    /// If there is no such bookie.
    pub fn bookie_with_id(&self, id: impl AsRef<str>) -> Bookie {
        let id = id.as_ref();
        let found = self.bookies().into_iter().find(|bookie| bookie.id() == id);
        found.unwrap_or_else(|| panic!("the cluster has no bookie {id:?}"))
    }

    /// Starts one more bookie and waits until it is registered.
    pub async fn add_bookie(&self, settings: BookieSettings) -> Bookie {
        let bookie = self.launch_bookie(settings).await.or_panic();
        bookie.registered().await.or_panic();
        bookie
    }

    async fn launch_bookie(&self, settings: BookieSettings) -> Result<Bookie> {
        let bookie = Bookie::launch(self, settings).await?;
        self.bookies.lock().push(bookie.clone());
        Ok(bookie)
    }

    /// Runs `bookkeeper shell` with `arguments` against this cluster.
    ///
    /// The shell prints most results through its logger, so they come among its log lines.
    pub async fn shell(&self, arguments: &[&str]) -> Output {
        self.tool("the bookie shell", &[&SHELL, arguments].concat()).await.run().await.or_panic()
    }

    /// As [`shell`](Self::shell), with the configuration and so the disks of a real `bookie`.
    pub async fn shell_on(&self, bookie: &Bookie, arguments: &[&str]) -> Output {
        let shell = self.tool("the bookie shell", &[&SHELL, arguments].concat()).await;
        let copied = std::fs::copy(bookie.config_file(), shell.dir().join(Daemon::CONFIG));
        copied.context("copy a configuration file").or_panic();
        shell.run().await.or_panic()
    }

    /// Starts Java's auditor and a replication worker, which run until the result is dropped.
    pub async fn auto_recovery(&self) -> Daemon {
        let daemon = self.tool("autorecovery", &AUTO_RECOVERY).await;
        daemon.launch().or_panic();
        let started = || async { daemon.log().contains("Started component").then_some(()) };
        Daemon::wait_for(&[&daemon], started).await.or_panic();
        daemon
    }

    async fn tool(&self, name: &str, main: &[&str]) -> Daemon {
        let class_path = self.jars.class_path().await.or_panic();
        let daemon = Daemon::new(name.into(), &class_path, main, &self.options).or_panic();
        let mut settings = properties(&[
            ("journalDirectories", &daemon.dir().display()),
            ("ledgerDirectories", &daemon.dir().display()),
        ]);
        settings.extend(self.settings());
        daemon.configure(&settings).or_panic();
        daemon
    }

    fn settings(&self) -> Vec<(String, String)> {
        let mut settings = properties(&[
            ("metadataServiceUri", &self.uri()),
            ("zkTimeout", &30_000),
            ("allowLoopback", &true),
            ("advertisedAddress", &"127.0.0.1"),
            // With any name here the bookie binds the advertised address, not all interfaces.
            ("listeningInterface", &"lo"),
            ("journalSyncData", &false),
            ("journalFlushWhenQueueEmpty", &true),
            ("journalRemoveFromPageCache", &false),
            ("journalMaxSizeMB", &64),
            ("journalPreAllocSizeMB", &1),
            ("journalMaxBackups", &0),
            ("logSizeLimit", &(64 << 20)),
            ("entryLogFilePreallocationEnabled", &false),
            ("skipListSizeLimit", &(8 << 20)),
            ("pageLimit", &1024),
            ("diskUsageThreshold", &0.999),
            ("diskUsageWarnThreshold", &0.998),
            ("diskUsageLwmThreshold", &0.997),
            ("serverNumIOThreads", &1),
            ("numReadWorkerThreads", &2),
            ("numHighPriorityWorkerThreads", &2),
        ]);
        settings.extend(self.options.properties.iter().cloned());
        settings
    }
}
