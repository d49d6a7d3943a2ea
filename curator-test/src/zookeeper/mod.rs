mod builder;
mod control;
mod links;
mod server;
mod version;

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::OnceCell;

pub use self::builder::ZooKeeperBuilder;
use self::links::{Links, MasterProxy};
pub use self::server::{Role, Server};
use crate::daemon::Daemon;
use crate::embedded::Embedded;
use crate::engine::{Engine, embedded_is_chosen};
use crate::error::{Context, OrPanic, Result};
use crate::port::Port;
use crate::probe::{Credentials, Probe, try_to_close};
use crate::proxy::Proxy;
use crate::wait::{Backoff, within};

/// A ZooKeeper server or cluster on the loopback interface. Dropping it ends the servers.
///
/// It is either [embedded](Self::embedded), or Apache's own from the [builder](Self::builder).
///
/// ```no_run
/// use curator_test::ZooKeeper;
///
/// # async fn test() {
/// let zk = ZooKeeper::builder().servers(3).start().await;
/// // Connect a client to `zk.connect_string()`.
/// let old = zk.leader().await;
/// old.kill();
/// assert_ne!(zk.leader().await, old);
/// old.start().await;
/// # }
/// ```
#[derive(Debug)]
#[doc(alias = "TestingServer", alias = "TestingCluster")]
pub struct ZooKeeper {
    members: Vec<Member>,
    links: Option<Links>,
    peers: Vec<PeerPorts>,
}

#[derive(Debug)]
struct Member {
    engine: Engine<Embedded>,
    ports: Ports,
    isolated: AtomicBool,
}

#[derive(Debug)]
struct Ports {
    client: Port,
    secure: Option<Port>,
    /// Set only for an observer that learns from a follower, which is called its master.
    master_proxy: Option<MasterProxy>,
}

/// Where a server listens for the other servers.
#[derive(Debug)]
struct PeerPorts {
    quorum: Port,
    election: Port,
    /// Set only for a voting server from which observers may learn.
    master: Option<Port>,
    observes: bool,
    /// Whether it is an observer that learns from a follower. This has an effect only with
    /// `observer_masters`.
    uses_masters: bool,
}

impl ZooKeeper {
    /// `super:curator-test`: the `digest` credentials that pass every ACL on these servers and may
    /// `reconfig`.
    pub const SUPER_USER: &str = crate::embedded::SUPER_USER;

    /// Starts a server inside this process, for tests and for trying things out. It needs no Java.
    ///
    /// It is a single node that keeps everything in memory: there is no persistence, replication,
    /// quota, TLS or SASL. It runs on a thread of its own, so the caller needs no runtime.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> curator_client::Result<()> {
    /// let server = curator_test::ZooKeeper::embedded();
    /// let client = curator_client::Client::builder(&server.connect_string()).connect().await?;
    /// # client.close().await;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the system has no port or thread to spare.
    pub fn embedded() -> Self {
        Self::embedded_on(0).or_panic()
    }

    /// Starts an [embedded](Self::embedded) server on this port of 127.0.0.1; 0 picks a free one.
    ///
    /// # Errors
    ///
    /// If the port is taken or forbidden.
    pub fn embedded_on(port: u16) -> Result<Self> {
        let client = if port == 0 { Port::reserve()? } else { Port::chosen(port) };
        let server = Embedded::default();
        server.launch(&client).context(format!("listen on {}", client.address()))?;
        let (engine, ports) =
            (Engine::Embedded(server), Ports { client, secure: None, master_proxy: None });
        let member = Member { engine, ports, isolated: AtomicBool::new(false) };
        Ok(Self { members: vec![member], links: None, peers: Vec::new() })
    }

    /// Starts a single server of the kind that `CURATOR_TEST_SERVER` names: `real`, which is the
    /// default, or `embedded`. This lets the same tests run on both.
    ///
    /// # Panics
    ///
    /// If the variable has another value, or the server does not start.
    pub async fn standalone() -> Self {
        if embedded_is_chosen() { Self::embedded() } else { Self::builder().start().await }
    }

    /// Begins the settings for new real servers.
    pub fn builder() -> ZooKeeperBuilder {
        ZooKeeperBuilder::new()
    }

    /// The [standalone](Self::standalone) server that all tests of this process share, started on first use.
    ///
    /// Work under a [`unique_path`](Self::unique_path), inject faults through a
    /// [`proxy`](Self::proxy), and leave the server itself running.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<ZooKeeper> = OnceCell::const_new();
        SHARED.get_or_init(Self::standalone).await
    }

    /// All servers' addresses, separated by commas.
    pub fn connect_string(&self) -> String {
        self.servers().map(Server::connect_string).collect::<Vec<_>>().join(",")
    }

    /// A path directly under the root that nobody else gets. The node is not created.
    pub fn unique_path(&self) -> String {
        format!("/test-{}", uuid::Uuid::new_v4().simple())
    }

    /// The server at `index`, counted from 0.
    ///
    /// # Panics
    ///
    /// If there is no such server.
    pub fn server(&self, index: usize) -> Server<'_> {
        assert!(index < self.members.len(), "no server {index} among {}", self.members.len());
        Server { ensemble: self, index }
    }

    /// All servers, running or not.
    pub fn servers(&self) -> impl ExactSizeIterator<Item = Server<'_>> + Clone {
        (0..self.members.len()).map(|index| Server { ensemble: self, index })
    }

    /// A new fault proxy in front of the first server.
    pub fn proxy(&self) -> Proxy {
        self.server(0).proxy()
    }

    /// Opens a [`Probe`] on the leader.
    pub async fn probe(&self) -> Probe {
        Probe::connect(self.leader().await.address()).await.or_panic()
    }

    /// Waits for a leader, or the standalone server, that is neither paused nor isolated.
    pub async fn leader(&self) -> Server<'_> {
        within("a server leads", self.first_in(&[Role::Leader, Role::Standalone])).await
    }

    /// Waits for a follower that is neither paused nor isolated.
    pub async fn follower(&self) -> Server<'_> {
        within("a server follows", self.first_in(&[Role::Follower])).await
    }

    /// Waits for an [observer](ZooKeeperBuilder::observers) that serves clients and is neither
    /// paused nor isolated.
    pub async fn observer(&self) -> Server<'_> {
        within("a server observes", self.first_in(&[Role::Observer])).await
    }

    async fn first_in(&self, roles: &[Role]) -> Server<'_> {
        let mut backoff = Backoff::default();
        loop {
            for server in self.servers() {
                if server.is_available() && server.role().await.is_some_and(|r| roles.contains(&r))
                {
                    return server;
                }
            }
            backoff.pause().await;
        }
    }

    /// Waits until the servers are ready, apart from those that are stopped, paused or isolated.
    ///
    /// If the remaining servers include a majority of the voters, each must serve clients.
    /// Otherwise they cannot elect a leader, so each must only answer on its port.
    pub async fn ready(&self) {
        self.settle().await.or_panic();
    }

    async fn settle(&self) -> Result<()> {
        let servers: Vec<_> = self.servers().filter(|server| server.is_expected()).collect();
        let voters = self.servers().filter(|server| !server.is_observer());
        let majority =
            voters.clone().filter(|voter| voter.is_expected()).count() * 2 > voters.count();
        let daemons: Vec<&Daemon> =
            servers.iter().filter_map(|server| server.engine().daemon()).collect();
        let all_serve = || async {
            let mut leaders = 0;
            for server in &servers {
                if !majority {
                    server.poll("ruok").await?;
                    continue;
                }
                let role = server.role().await.filter(|&role| role != Role::ReadOnly)?;
                leaders += usize::from(matches!(role, Role::Leader | Role::Standalone));
            }
            (leaders == usize::from(majority)).then_some(())
        };
        if daemons.is_empty() {
            // An embedded server serves from the moment that it is launched.
            return Ok(());
        }
        Daemon::wait_for(&daemons, all_serve).await
    }

    /// Ends every fault on the links between servers. [`ready`](Self::ready) waits for the result.
    ///
    /// # Panics
    ///
    /// Without [`proxied_links`](ZooKeeperBuilder::proxied_links).
    pub fn heal(&self) {
        self.servers().flat_map(Server::peer_links).for_each(Proxy::heal);
        self.members.iter().for_each(|member| member.isolated.store(false, Ordering::Relaxed));
    }

    /// Ends a session on the server, as its timeout would, even while its client reconnects.
    ///
    /// When this returns, the servers have removed the session's ephemeral nodes. If the session
    /// has ended already, nothing happens. For a client that does not reveal its id and password,
    /// get them from [`Proxy::session`].
    ///
    /// ZooKeeper can lose track of a connection that is made in the very moment of the expiry, and
    /// ignore it; that client hears of the expiry only after its own read timeout. A test that must
    /// rule this out calls [`Proxy::refuse`] before and [`Proxy::accept`] after.
    ///
    /// # Panics
    ///
    /// If the session lives on after [`PATIENCE`](crate::PATIENCE), as with a wrong password.
    #[doc(alias = "KillSession")]
    pub async fn expire_session(&self, id: i64, password: &[u8]) {
        let session = Credentials { id, password: password.to_vec() };
        within("the session ends (is the password right?)", async {
            let mut backoff = Backoff::default();
            // The reply to our attempt proves nothing. A wrong password gets the same reply as an
            // expired session, and the client may take its session back before our close arrives.
            // So we repeat until no server lists the session.
            while let Some(server) = self.server_that_knows(id).await {
                try_to_close(server.address(), &session).await;
                backoff.pause().await;
            }
            // If the client took the session back while our close was queued, it now has a
            // connection on which the server ignores every request. Any handshake for the session
            // makes the server close that connection.
            for server in self.servers() {
                if server.is_available() {
                    try_to_close(server.address(), &session).await;
                }
            }
        })
        .await;
    }

    /// Finds a server that still lists `session`. The leader is asked first, because it knows all
    /// sessions except the local sessions of other servers.
    async fn server_that_knows(&self, session: i64) -> Option<Server<'_>> {
        let leader = self.leader().await;
        let mut servers: Vec<_> = self.servers().filter(|server| server.is_available()).collect();
        servers.sort_by_key(|server| *server != leader);
        for server in servers {
            if server.knows(session).await.unwrap_or(server == leader) {
                return Some(server);
            }
        }
        None
    }

    /// The [watches](Server::watches) of all available servers on `path` and below it.
    pub async fn watches_under(&self, path: impl AsRef<str>) -> Vec<(i64, String)> {
        let path = path.as_ref();
        let prefix = format!("{}/", path.trim_end_matches('/'));
        self.watches(|_, watched| watched == path || watched.starts_with(&prefix)).await
    }

    /// The [watches](Server::watches) of all available servers that belong to a session.
    pub async fn watches_of(&self, session: i64) -> Vec<(i64, String)> {
        self.watches(|owner, _| owner == session).await
    }

    async fn watches(&self, wanted: impl Fn(i64, &str) -> bool) -> Vec<(i64, String)> {
        let mut watches = Vec::new();
        for server in self.servers() {
            if server.is_available() {
                watches.extend(server.watches().await);
            }
        }
        watches.retain(|(session, path)| wanted(*session, path));
        watches.sort();
        watches
    }
}
