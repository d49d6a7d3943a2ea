use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::BookKeeper;
use super::embedded::Embedded;
use crate::bookie::{ask_for_listing, list_entries};
use crate::daemon::{Daemon, Options, properties};
use crate::engine::Engine;
use crate::error::{Context, OrPanic, Result};
use crate::metadata::Metadata;
use crate::port::Port;
use crate::proxy::{Framing, Match, Op, Proxy, Rule};
use crate::server_thread::ServerThread;
use crate::wait::{PATIENCE, within};

const MAIN: [&str; 3] = ["org.apache.bookkeeper.server.Main", "--conf", Daemon::CONFIG];
const JOURNAL: &str = "journal";
const LEDGERS: &str = "ledgers";

/// What sets one bookie apart from the rest of its cluster; see [`BookKeeper::add_bookie`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct BookieSettings(Options);

impl BookieSettings {
    /// Gives the bookie an id that is not its address.
    pub fn id(self, id: impl AsRef<str>) -> Self {
        let id = id.as_ref();
        self.property("bookieId", id)
    }

    /// Makes the bookie refuse writes and register as read-only.
    pub fn read_only(self) -> Self {
        self.property("forceReadOnlyBookie", true)
    }

    /// Runs the auditor and a replication worker inside the bookie.
    pub fn auto_recovery(self) -> Self {
        self.property("autoRecoveryDaemonEnabled", true)
    }

    /// Sets a line of this bookie's `bk_server.conf`, such as those for TLS or SASL.
    pub fn property(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.0.set(key, value);
        self
    }

    /// Adds a flag to this bookie's JVM.
    pub fn jvm_flag(mut self, flag: impl Into<String>) -> Self {
        self.0.flags.push(flag.into());
        self
    }
}

/// One bookie of a [`BookKeeper`] cluster, real or embedded.
///
/// Clones are the same bookie, which runs until they and the cluster are all dropped.
#[derive(Debug, Clone)]
pub struct Bookie(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    engine: Engine<Embedded>,
    id: String,
    port: Port,
    proxies: Option<Proxies>,
    metadata: Metadata,
    settings: Mutex<Vec<(String, String)>>,
}

/// The proxies that route a bookie's clients through a fault proxy.
///
/// A real bookie always registers the port that it listens on. So its own connections to ZooKeeper
/// pass through the proxies in `to_zookeeper`, which replace that port by the port of `proxy`.
#[derive(Debug)]
struct Proxies {
    proxy: Proxy,
    to_zookeeper: Vec<(Proxy, Rule)>,
}

impl Proxies {
    fn start(bookie: &Port, cluster: &BookKeeper) -> Result<Self> {
        let proxy = Proxy::try_start(bookie.address(), Framing::LengthPrefixed)?;
        let (real, advertised) = (port_field(bookie.address()), port_field(proxy.address()));
        let servers = if cluster.embedded { &[][..] } else { &cluster.metadata.servers };
        let to_zookeeper = servers.iter().map(|&server| {
            let link = Proxy::try_start(server, Framing::ZooKeeper)?;
            let registrations = Match::request(Op::Create).path_contains("/available/");
            let rule = link.on(registrations).always().rewrite(move |request| {
                if let Some(at) = request.windows(real.len()).rposition(|bytes| bytes == real) {
                    request[at..at + real.len()].copy_from_slice(&advertised);
                }
            });
            Ok((link, rule))
        });
        Ok(Self { to_zookeeper: to_zookeeper.collect::<Result<_>>()?, proxy })
    }
}

/// The bytes of the port in a bookie's registration: protobuf field 2, and a varint that has three
/// bytes for every [`Port`].
fn port_field(address: SocketAddr) -> [u8; 4] {
    let group = |shift: u16| (address.port() >> shift) as u8;
    [0x10, group(0) | 0x80, group(7) | 0x80, group(14)]
}

impl Bookie {
    /// An embedded bookie is registered when this returns; a real one is only starting.
    pub(super) async fn launch(
        cluster: &BookKeeper,
        BookieSettings(own): BookieSettings,
    ) -> Result<Self> {
        let port = Port::reserve()?;
        let proxies = cluster.proxied.then(|| Proxies::start(&port, cluster)).transpose()?;
        let metadata = cluster.metadata.clone();
        if cluster.embedded {
            let advertised =
                proxies.as_ref().map_or(port.address(), |proxies| proxies.proxy.address());
            let bookie = Embedded::new(metadata.clone(), advertised);
            for (key, value) in cluster.options.properties.iter().chain(&own.properties) {
                bookie.set(key, value)?;
            }
            bookie.start(&port).await?;
            let (id, engine, settings) = (bookie.id(), Engine::Embedded(bookie), Mutex::default());
            return Ok(Self(Arc::new(Inner { engine, id, port, proxies, metadata, settings })));
        }

        let mut options = cluster.options.clone();
        options.flags.extend(own.flags);
        let name = format!("the bookie on port {}", port.number());
        let daemon = Daemon::new(name, &cluster.jars.class_path().await?, &MAIN, &options)?;

        let mut settings = cluster.settings();
        settings.extend(properties(&[
            ("bookiePort", &port.number()),
            ("journalDirectories", &daemon.dir().join(JOURNAL).display()),
            ("ledgerDirectories", &daemon.dir().join(LEDGERS).display()),
        ]));
        if let Some(Proxies { proxy, to_zookeeper }) = &proxies {
            let servers = to_zookeeper.iter().map(|(link, _)| link.address()).collect();
            let uri = Metadata { servers, ..cluster.metadata.clone() }.uri();
            settings.extend(properties(&[
                ("bookieId", &proxy.address()),
                ("metadataServiceUri", &uri),
            ]));
        }
        settings.extend(own.properties);
        let setting = |name| settings.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
        let host = setting("advertisedAddress").expect("the cluster sets an address");
        let id = setting("bookieId").cloned().unwrap_or(format!("{host}:{}", port.number()));

        daemon.configure(&settings)?;
        daemon.launch()?;
        let (engine, settings) = (Engine::Jvm(daemon), Mutex::new(settings));
        Ok(Self(Arc::new(Inner { engine, id, port, proxies, metadata, settings })))
    }

    /// The name under which the bookie appears in ZooKeeper and in ledger metadata.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The address that clients find in ZooKeeper: the proxy's, if there is one.
    pub fn address(&self) -> SocketAddr {
        self.0.proxies.as_ref().map_or(self.0.port.address(), |proxies| proxies.proxy.address())
    }

    /// The proxy that all clients of this bookie pass through. Its frames are
    /// [length-prefixed](Framing::LengthPrefixed), so it cannot carry TLS.
    ///
    /// # Panics
    ///
    /// Without [`proxied`](crate::BookKeeperBuilder::proxied).
    pub fn proxy(&self) -> &Proxy {
        &self.0.proxies.as_ref().expect("call `proxied()` on the builder first").proxy
    }

    /// The folder of a real bookie's journal.
    pub fn journal_dir(&self) -> PathBuf {
        self.dir().join(JOURNAL)
    }

    /// The folder of a real bookie's entry logs and indexes. The cookie is `current/VERSION` in it.
    pub fn ledger_dir(&self) -> PathBuf {
        self.dir().join(LEDGERS)
    }

    /// A real bookie's `bk_server.conf`.
    pub fn config_file(&self) -> PathBuf {
        self.dir().join(Daemon::CONFIG)
    }

    /// Changes a line of the bookie's configuration, from its next start on.
    pub fn set_property(&self, key: impl AsRef<str>, value: impl ToString) {
        let key = key.as_ref();
        match &self.0.engine {
            Engine::Jvm(daemon) => {
                let mut settings = self.0.settings.lock();
                settings.extend(properties(&[(key, &value)]));
                daemon.configure(&settings).or_panic();
            }
            Engine::Embedded(bookie) => bookie.set(key, &value.to_string()).or_panic(),
        }
    }

    /// The ids of the entries of `ledger` that this bookie holds, in order. The request bypasses
    /// the [proxy](Self::proxy).
    ///
    /// A real bookie never frees the index pages that it reads for this, at least one for each
    /// ledger. To list more than about 1,000 ledgers, raise its `pageLimit` setting.
    ///
    /// # Panics
    ///
    /// If the bookie does not answer, as when it is down or demands a login.
    pub async fn entries(&self, ledger: u64) -> Vec<u64> {
        let list =
            async { list_entries(TcpStream::connect(self.0.port.address()).await?, ledger).await };
        let listed = within("a bookie lists its entries", list).await;
        listed.context(format!("list ledger {ledger} on {}", self.id())).or_panic()
    }

    /// Starts a bookie that was stopped or killed, and waits until it is registered.
    ///
    /// # Panics
    ///
    /// Where [`try_start`](Self::try_start) fails.
    pub async fn start(&self) {
        self.try_start().await.or_panic();
    }

    /// Starts a bookie that was stopped or killed, and waits until it is registered.
    ///
    /// # Errors
    ///
    /// If it does not come up, as when its cookie does not match.
    pub async fn try_start(&self) -> Result<()> {
        if !self.is_running() {
            self.remove_registration().await?;
        }
        match &self.0.engine {
            Engine::Jvm(daemon) => daemon.launch()?,
            Engine::Embedded(bookie) => bookie.start(&self.0.port).await?,
        }
        self.registered().await
    }

    /// Kills the bookie if it runs, and [starts](Self::start) it on the same port and data.
    pub async fn restart(&self) {
        self.kill();
        self.start().await;
    }

    /// Kills the bookie and erases its disks. It will not start while ZooKeeper has its cookie.
    pub fn wipe(&self) {
        match &self.0.engine {
            Engine::Jvm(daemon) => daemon.erase(&[JOURNAL, LEDGERS]).or_panic(),
            Engine::Embedded(bookie) => bookie.wipe(),
        }
    }

    /// Shuts the bookie down (SIGTERM), and waits until it is gone. Its registration in ZooKeeper
    /// is removed, and its entries stay.
    pub async fn stop(&self) {
        match &self.0.engine {
            Engine::Jvm(daemon) => daemon.stop().await,
            Engine::Embedded(_) if !self.is_running() => {}
            Engine::Embedded(_) => {
                self.kill();
                // If ZooKeeper is away, the registration stays until its session expires.
                _ = self.remove_registration().await;
            }
        }
    }

    /// Crashes the bookie (SIGKILL). Its entries stay, and so does its registration for a while.
    pub fn kill(&self) {
        self.0.engine.either(Daemon::kill, ServerThread::kill);
    }

    /// Freezes the bookie (SIGSTOP): its connections stay open and nothing answers.
    pub fn pause(&self) {
        self.0.engine.either(Daemon::pause, ServerThread::pause);
    }

    /// Lets a paused bookie go on.
    pub fn resume(&self) {
        self.0.engine.either(Daemon::resume, ServerThread::resume);
    }

    /// Whether the bookie is up, paused or not.
    pub fn is_running(&self) -> bool {
        self.0.engine.either(Daemon::is_running, ServerThread::is_running)
    }

    /// Whether the bookie is frozen by [`pause`](Self::pause).
    pub fn is_paused(&self) -> bool {
        self.0.engine.either(Daemon::is_paused, ServerThread::is_paused)
    }

    /// The JVM's process id, while it is running or paused. An embedded bookie has none.
    pub fn pid(&self) -> Option<u32> {
        self.0.engine.daemon()?.pid()
    }

    /// All that the JVM has logged, across restarts. An embedded bookie logs nothing.
    pub fn log(&self) -> String {
        self.0.engine.daemon().map(Daemon::log).unwrap_or_default()
    }

    /// The folder with the JVM's configuration, data and log.
    ///
    /// # Panics
    ///
    /// If the bookie is embedded.
    pub fn dir(&self) -> &Path {
        self.0.engine.dir()
    }

    /// Removes the registration of a killed or paused bookie now. ZooKeeper would do so only when
    /// the bookie's session expires, after 30 s (`zkTimeout`).
    pub async fn unregister(&self) {
        self.remove_registration().await.or_panic();
    }

    async fn remove_registration(&self) -> Result<()> {
        let mut probe = self.0.metadata.probe().await?;
        for path in self.0.metadata.registrations(self.id()) {
            probe.delete(&path).await?;
        }
        probe.close().await
    }

    pub(super) async fn registered(&self) -> Result<()> {
        let Inner { engine, id, port, metadata, .. } = &*self.0;
        let Some(daemon) = engine.daemon() else { return Ok(()) };
        Daemon::wait_for(&[daemon], || async {
            // Just after it has registered, a bookie still closes new connections. So we also wait
            // for a reply to some request. Any reply will do, even a refusal for lack of a login.
            let stream = TcpStream::connect(port.address()).await.ok()?;
            // We ask about a ledger that does not exist, because a bookie on RocksDB never answers
            // this request for a ledger that it has.
            let unused = i64::MAX.cast_unsigned();
            timeout(PATIENCE, ask_for_listing(stream, unused)).await.ok()?.ok()?;
            let mut probe = metadata.probe().await.ok()?;
            let mut found = None;
            for path in metadata.registrations(id) {
                found = found.or(probe.data(&path).await.ok()?);
            }
            probe.close().await.ok().and(found).map(drop)
        })
        .await
    }
}
