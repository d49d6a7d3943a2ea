use std::path::PathBuf;

use parking_lot::Mutex;

use super::{BookKeeper, BookieSettings, Jars};
use crate::daemon::Options;
use crate::engine::embedded_is_chosen;
use crate::error::{Error, OrPanic, Result};
use crate::metadata::{Layout, Metadata};
use crate::zookeeper::{Server, ZooKeeper};

/// Settings for a [`BookKeeper`] cluster.
///
/// By default there are three real bookies with small files and few threads. They write their
/// journal at once but do not `fsync` it. The cluster gets a new root in ZooKeeper, with the
/// hierarchical layout.
#[derive(Debug, Clone)]
#[must_use]
pub struct BookKeeperBuilder {
    bookies: usize,
    layout: Layout,
    root: Option<String>,
    proxied: bool,
    embedded: bool,
    options: Options,
    jars: Jars,
}

impl BookKeeperBuilder {
    /// The most bookies that a cluster starts with.
    pub const MAX_BOOKIES: usize = 16;

    pub(super) fn new() -> Self {
        let (layout, options, jars) = Default::default();
        Self { bookies: 3, layout, root: None, proxied: false, embedded: false, options, jars }
    }

    /// How many bookies to start. With none, the root is only formatted.
    pub fn bookies(self, bookies: usize) -> Self {
        Self { bookies, ..self }
    }

    /// Runs the bookies [inside this process](BookKeeper::embedded).
    ///
    /// They have these [properties](Self::property), and refuse to start with any other: `bookieId`,
    /// `forceReadOnlyBookie`, `gcWaitTime`, `zkTimeout`, `nettyMaxFrameSizeBytes`,
    /// `maxPendingAddRequestsPerThread` and `maxPendingReadRequestsPerThread`.
    pub fn embedded(self) -> Self {
        Self { embedded: true, ..self }
    }

    /// Starts bookies of the kind that `CURATOR_TEST_SERVER` names: `real`, which is the default,
    /// or [`embedded`](Self::embedded). This lets the same tests run on both.
    ///
    /// # Panics
    ///
    /// If the variable has another value.
    pub fn real_or_embedded(self) -> Self {
        Self { embedded: embedded_is_chosen(), ..self }
    }

    /// The layout to format the root with.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The znode that holds the cluster's metadata. It must not exist; its parents are created.
    pub fn root(self, root: impl Into<String>) -> Self {
        Self { root: Some(root.into()), ..self }
    }

    /// Puts each bookie behind a [fault proxy](crate::Bookie::proxy), whose address is the one
    /// that clients find in ZooKeeper.
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self }
    }

    /// Makes the bookies' folders in `parent`, such as `/dev/shm`, not in the temporary directory.
    pub fn data_in(mut self, parent: impl Into<PathBuf>) -> Self {
        self.options.parent = Some(parent.into());
        self
    }

    /// Runs this version of BookKeeper, whatever `CURATOR_TEST_BOOKKEEPER_VERSION` says.
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.jars.version = Some(version.into());
        self
    }

    /// Adds a Maven artifact, written `group:artifact:version`, to the class path of every bookie,
    /// the shell and autorecovery. That is the way to load a metadata driver or an HTTP server.
    pub fn artifact(mut self, artifact: impl Into<String>) -> Self {
        self.jars.extra.push(artifact.into());
        self
    }

    /// Sets a line of `bk_server.conf` for every bookie, the shell and autorecovery.
    pub fn property(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.options.set(key, value);
        self
    }

    /// Adds a flag to the JVM of every bookie, the shell and autorecovery, after the default ones.
    pub fn jvm_flag(mut self, flag: impl Into<String>) -> Self {
        self.options.flags.push(flag.into());
        self
    }

    /// Formats the root on `zookeeper`, starts the bookies and waits until they are registered.
    ///
    /// # Panics
    ///
    /// Where [`try_start`](Self::try_start) fails.
    pub async fn start(self, zookeeper: &ZooKeeper) -> BookKeeper {
        self.try_start(zookeeper).await.or_panic()
    }

    /// Formats the root on `zookeeper`, starts the bookies and waits until they are registered.
    ///
    /// # Errors
    ///
    /// If there are too many bookies, the root exists, Java or the jars cannot be had, or a bookie
    /// does not come up.
    pub async fn try_start(self, zookeeper: &ZooKeeper) -> Result<BookKeeper> {
        let Self { bookies, layout, root, proxied, embedded, options, jars } = self;
        if bookies > Self::MAX_BOOKIES {
            let problem =
                format!("a cluster has at most {} bookies, not {bookies}", Self::MAX_BOOKIES);
            return Err(Error::Settings(problem));
        }
        let metadata = Metadata {
            servers: zookeeper.servers().map(Server::address).collect(),
            root: root.unwrap_or_else(|| zookeeper.unique_path()),
            layout,
        };
        metadata.format().await?;
        let cluster =
            BookKeeper { metadata, embedded, proxied, options, jars, bookies: Mutex::default() };
        for _ in 0..bookies {
            cluster.launch_bookie(BookieSettings::default()).await?;
        }
        for bookie in cluster.bookies() {
            bookie.registered().await?;
        }
        Ok(cluster)
    }
}
