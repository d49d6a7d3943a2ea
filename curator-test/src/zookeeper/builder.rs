use std::fs;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::links::{Links, MasterProxy};
use super::{Member, PeerPorts, Ports, ZooKeeper};
use crate::daemon::{Daemon, Options, properties};
use crate::engine::Engine;
use crate::error::{Context, Error, OrPanic, Result};
use crate::java;
use crate::port::Port;

/// The main class. It starts a standalone server if the configuration names no others.
const MAIN: &str = "org.apache.zookeeper.server.quorum.QuorumPeerMain";

const FLAGS: [&str; 5] = [
    "-Dzookeeper.extendedTypesEnabled=true",
    "-Dznode.container.checkIntervalMs=200",
    // Container clean-up otherwise pauses 6 ms for each node.
    "-Dznode.container.maxPerMinute=1000000",
    "-Dzookeeper.jmx.log4j.disable=true",
    // The digest of `ZooKeeper::SUPER_USER`.
    "-Dzookeeper.DigestAuthenticationProvider.superDigest=super:uxNaVGR/Fnb2n6RNntffbGypk+E=",
];

/// Settings for a [`ZooKeeper`].
///
/// The defaults suit tests on a busy machine: a tick of 250 ms, sessions from two ticks to two
/// minutes, 20 s before servers give up on each other, no limit on connections, no `fsync`, TTL
/// nodes, container clean-up five times a second, all four-letter words, and `reconfig`.
#[derive(Debug, Clone)]
#[must_use]
pub struct ZooKeeperBuilder {
    version: String,
    servers: usize,
    observers: usize,
    observer_masters: bool,
    direct_observers: usize,
    tick: Duration,
    sync_limit: Option<u32>,
    proxied_links: bool,
    secure_port: bool,
    options: Options,
}

impl ZooKeeperBuilder {
    /// The most servers in a cluster, observers included.
    pub const MAX_SERVERS: usize = 9;

    pub(super) fn new() -> Self {
        Self {
            version: java::zookeeper_version(),
            servers: 1,
            observers: 0,
            observer_masters: false,
            direct_observers: 0,
            tick: Duration::from_millis(250),
            sync_limit: None,
            proxied_links: false,
            secure_port: false,
            options: Options { flags: FLAGS.map(String::from).into(), ..Options::default() },
        }
    }

    /// Runs this release of ZooKeeper, such as `3.8.6`, in place of [`java::zookeeper_version`].
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// How many voting servers to start. One, the default, is a standalone server.
    pub fn servers(self, servers: usize) -> Self {
        Self { servers, ..self }
    }

    /// How many observers to start as well. They serve clients but do not vote, and come after the
    /// voters in [`ZooKeeper::servers`].
    pub fn observers(self, observers: usize) -> Self {
        Self { observers, ..self }
    }

    /// Makes the observers learn from a follower instead of the leader (`observerMasterPort`).
    /// [`Server::upstream`](crate::Server::upstream) tells from which.
    pub fn observer_masters(self) -> Self {
        Self { observer_masters: true, ..self }
    }

    /// Lets the first `count` observers learn from the leader in spite of
    /// [`observer_masters`](Self::observer_masters), so that one cluster has both kinds.
    pub fn direct_observers(self, count: usize) -> Self {
        Self { direct_observers: count, ..self }
    }

    /// ZooKeeper's `tickTime`.
    pub fn tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    /// ZooKeeper's `syncLimit`: the ticks after which a leader and a follower give up on each other.
    pub fn sync_limit(self, ticks: u32) -> Self {
        Self { sync_limit: Some(ticks), ..self }
    }

    /// The timing that ZooKeeper ships with: a tick of 2 s, `initLimit=10`, `syncLimit=5`, and
    /// sessions of 4 to 40 s.
    pub fn stock_timing(self) -> Self {
        self.tick(Duration::from_secs(2))
            .sync_limit(5)
            .property("initLimit", 10)
            .property("maxSessionTimeout", 40_000)
    }

    /// Puts a proxy on every link between servers, for [`Server::isolate`](crate::Server::isolate).
    ///
    /// Each server then has different addresses for the others, namely those of its proxies.
    /// `reconfig` would give all servers the same addresses, so it is turned off.
    pub fn proxied_links(self) -> Self {
        Self { proxied_links: true, ..self }
    }

    /// Lets a server that has lost its quorum serve read-only clients.
    ///
    /// Such a server opens only local sessions, so this turns those on: a session is tied to its
    /// server until it creates an ephemeral node.
    pub fn read_only_mode(self) -> Self {
        self.jvm_flag("-Dreadonlymode.enabled=true")
            .property("localSessionsEnabled", true)
            .property("localSessionsUpgradingEnabled", true)
    }

    /// Serves clients with Netty instead of NIO.
    pub fn netty(self) -> Self {
        self.property("serverCnxnFactory", "org.apache.zookeeper.server.NettyServerCnxnFactory")
    }

    /// Also serves TLS, with Netty, at [`Server::secure_address`](crate::Server::secure_address).
    /// Name the key and trust stores with the `ssl.*` [properties](Self::property).
    pub fn secure_port(self) -> Self {
        Self { secure_port: true, ..self.netty() }
    }

    /// Makes the servers' folders in `parent`, such as `/dev/shm`, not in the temporary directory.
    pub fn data_in(mut self, parent: impl Into<PathBuf>) -> Self {
        self.options.parent = Some(parent.into());
        self
    }

    /// Sets a line of every server's `zoo.cfg`, overriding the default.
    pub fn property(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.options.set(key, value);
        self
    }

    /// Adds a flag to every server's JVM, after the default ones.
    pub fn jvm_flag(mut self, flag: impl Into<String>) -> Self {
        self.options.flags.push(flag.into());
        self
    }

    /// Starts the servers and waits until all of them serve clients.
    ///
    /// # Panics
    ///
    /// Where [`try_start`](Self::try_start) fails.
    pub async fn start(self) -> ZooKeeper {
        self.try_start().await.or_panic()
    }

    /// Starts the servers and waits until all of them serve clients.
    ///
    /// # Errors
    ///
    /// If the settings are impossible, Java or the jars cannot be had, or a server does not come up.
    pub async fn try_start(self) -> Result<ZooKeeper> {
        self.check().map_err(Error::Settings)?;
        let class_path = java::zookeeper_class_path_of(&self.version).await?;
        let indices = 0..self.servers + self.observers;
        let peers = indices.clone().map(|index| self.reserve_peer_ports(index));
        let peers = peers.collect::<Result<Vec<_>>>()?;
        let links = self.proxied_links.then(|| Links::start(&peers)).transpose()?;
        let ports = indices.clone().map(|index| self.reserve_ports(index, &peers, links.as_ref()));
        let ports = ports.collect::<Result<Vec<_>>>()?;

        let mut daemons = Vec::new();
        for index in indices {
            let name = format!("ZooKeeper server {index}");
            let daemon = Daemon::new(name, &class_path, &[MAIN, Daemon::CONFIG], &self.options)?;
            let data = daemon.dir().join("data");
            fs::create_dir(&data).context("make a data folder")?;
            fs::write(data.join("myid"), (index + 1).to_string()).context("write a server's id")?;
            let mut settings = properties(&[("dataDir", &data.display())]);
            settings.extend(self.settings(index, &ports, &peers, links.as_ref()));
            daemon.configure(&settings)?;
            daemon.launch()?;
            daemons.push(daemon);
        }
        let members = daemons.into_iter().zip(ports);
        let members = members.map(|(daemon, ports)| Member {
            engine: Engine::Jvm(daemon),
            ports,
            isolated: AtomicBool::new(false),
        });
        let zookeeper = ZooKeeper { members: members.collect(), links, peers };
        zookeeper.settle().await?;
        Ok(zookeeper)
    }

    fn check(&self) -> std::result::Result<(), String> {
        let Self { servers, observers, tick, .. } = self;
        if !(1..=Self::MAX_SERVERS).contains(servers) {
            Err(format!(
                "a ZooKeeper cluster has 1 to {} servers, not {servers}",
                Self::MAX_SERVERS
            ))
        } else if *observers > Self::MAX_SERVERS - servers {
            let room = Self::MAX_SERVERS - servers;
            Err(format!("{servers} voters leave room for {room} observers, not {observers}"))
        } else if self.observer_masters && *servers < 2 {
            Err("an observer master is a follower, so it takes at least 2 voting servers".into())
        } else if !(1..=60_000).contains(&tick.as_millis()) {
            Err(format!("a tick lasts from 1 ms to a minute, not {tick:?}"))
        } else {
            Ok(())
        }
    }

    fn reserve_peer_ports(&self, own: usize) -> Result<PeerPorts> {
        let observes = own >= self.servers;
        let uses_masters = own >= self.servers.saturating_add(self.direct_observers);
        let master = (self.observer_masters && !observes).then(Port::reserve).transpose()?;
        Ok(PeerPorts {
            quorum: Port::reserve()?,
            election: Port::reserve()?,
            master,
            observes,
            uses_masters,
        })
    }

    fn reserve_ports(
        &self,
        own: usize,
        peers: &[PeerPorts],
        links: Option<&Links>,
    ) -> Result<Ports> {
        Ok(Ports {
            master_proxy: if peers[own].uses_masters {
                MasterProxy::start(own, peers, links)?
            } else {
                None
            },
            client: Port::reserve()?,
            secure: self.secure_port.then(Port::reserve).transpose()?,
        })
    }

    fn settings(
        &self,
        own: usize,
        ports: &[Ports],
        peers: &[PeerPorts],
        links: Option<&Links>,
    ) -> Vec<(String, String)> {
        let tick = self.tick.as_millis();
        let ticks = |millis: u128| millis.div_ceil(tick);
        let mut settings = properties(&[
            ("tickTime", &tick),
            ("initLimit", &ticks(30_000)),
            ("syncLimit", &self.sync_limit.map_or(ticks(20_000), u128::from)),
            ("maxSessionTimeout", &120_000),
            ("clientPortAddress", &"127.0.0.1"),
            ("clientPort", &ports[own].client.number()),
            ("clientPortListenBacklog", &1024),
            ("maxClientCnxns", &0),
            ("forceSync", &"no"),
            ("preAllocSize", &1024),
            ("admin.enableServer", &false),
            ("4lw.commands.whitelist", &"*"),
            // A server that was long cut off would otherwise take up to a minute to vote again.
            ("fastleader.maxNotificationInterval", &1000),
        ]);
        if let Some(secure) = &ports[own].secure {
            settings.extend(properties(&[
                ("secureClientPortAddress", &"127.0.0.1"),
                ("secureClientPort", &secure.number()),
            ]));
        }
        let master_port = ports[own].master_proxy.as_ref().map(MasterProxy::port);
        if let Some(port) = master_port.or(peers[own].master.as_ref().map(Port::number)) {
            settings.extend(properties(&[("observerMasterPort", &port)]));
        }
        if peers.len() > 1 {
            settings.extend(properties(&[
                ("standaloneEnabled", &false),
                ("peerType", &peer_type(&peers[own])),
                ("reconfigEnabled", &links.is_none()),
            ]));
            settings.extend(peers.iter().enumerate().map(|(index, peer)| {
                let (quorum, election) = links
                    .and_then(|links| links.route(own, index))
                    .unwrap_or((peer.quorum.address(), peer.election.address()));
                let client = ports[index].client.address();
                let line = format!("{quorum}:{}:{};{client}", election.port(), peer_type(peer));
                (format!("server.{}", index + 1), line)
            }));
        }
        settings.extend(self.options.properties.iter().cloned());
        settings
    }
}

/// Awaiting the builder is the same as [`start`](ZooKeeperBuilder::start).
impl IntoFuture for ZooKeeperBuilder {
    type Output = ZooKeeper;
    type IntoFuture = Pin<Box<dyn Future<Output = ZooKeeper> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

fn peer_type(peer: &PeerPorts) -> &'static str {
    if peer.observes { "observer" } else { "participant" }
}
