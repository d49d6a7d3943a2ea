use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Member, ZooKeeper};
use crate::error::{Context, OrPanic, Result};
use crate::proxy::{Framing, Proxy};
use crate::wait::PATIENCE;

/// The part that a serving ZooKeeper server plays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The only server.
    Standalone,
    /// It orders the cluster's writes. A leader that is cut off keeps this role for a while.
    Leader,
    /// It follows a leader and votes.
    Follower,
    /// It follows a leader and does not vote.
    Observer,
    /// It has no quorum and serves read-only clients.
    ReadOnly,
}

/// One server of a [`ZooKeeper`].
#[derive(Clone, Copy)]
pub struct Server<'a> {
    pub(super) ensemble: &'a ZooKeeper,
    pub(super) index: usize,
}

impl<'a> Server<'a> {
    pub(super) fn member(self) -> &'a Member {
        &self.ensemble.members[self.index]
    }

    /// The server's index, from 0. Its ZooKeeper id is one more.
    pub fn index(self) -> usize {
        self.index
    }

    /// Where clients connect. It stays the same across restarts.
    pub fn address(self) -> SocketAddr {
        self.member().ports.client.address()
    }

    /// A connect string with this server alone.
    pub fn connect_string(self) -> String {
        self.address().to_string()
    }

    /// Where TLS clients connect.
    ///
    /// # Panics
    ///
    /// Without [`secure_port`](crate::ZooKeeperBuilder::secure_port).
    pub fn secure_address(self) -> SocketAddr {
        self.member()
            .ports
            .secure
            .as_ref()
            .expect("call `secure_port()` on the builder first")
            .address()
    }

    /// A new fault proxy in front of this server.
    pub fn proxy(self) -> Proxy {
        Proxy::start(self.address(), Framing::ZooKeeper)
    }

    /// Silences all links between this server and its peers until [`ZooKeeper::heal`].
    ///
    /// It keeps its role and answers its clients until `syncLimit` ticks have passed.
    ///
    /// # Panics
    ///
    /// Without [`proxied_links`](crate::ZooKeeperBuilder::proxied_links).
    pub fn isolate(self) {
        self.peer_links().for_each(Proxy::silence);
        self.member().isolated.store(true, Ordering::Relaxed);
    }

    /// The proxies on all quorum and election links to and from this server.
    ///
    /// # Panics
    ///
    /// Without [`proxied_links`](crate::ZooKeeperBuilder::proxied_links).
    pub fn peer_links(self) -> impl Iterator<Item = &'a Proxy> {
        let links =
            self.ensemble.links.as_ref().expect("call `proxied_links()` on the builder first");
        links.touching(self.index)
    }

    /// The proxy on the link that brings this server its commits and pings while `upstream` is its
    /// leader or its observer master.
    ///
    /// This server is the link's client, so commits travel
    /// [`ToClient`](crate::Direction::ToClient).
    ///
    /// # Panics
    ///
    /// Without [`proxied_links`](crate::ZooKeeperBuilder::proxied_links), or if both servers are the same.
    pub fn link_to(self, upstream: Self) -> &'a Proxy {
        let links =
            self.ensemble.links.as_ref().expect("call `proxied_links()` on the builder first");
        links.feed(self.index, upstream.index).expect("a server has no link to itself")
    }

    /// Whether the server is one of the [observers](crate::ZooKeeperBuilder::observers).
    pub fn is_observer(self) -> bool {
        self.ensemble.peers.get(self.index).is_some_and(|ports| ports.observes)
    }

    /// The server that this one learns from: its observer master if it has one, else the leader.
    /// `None` if it neither follows nor observes.
    pub async fn upstream(self) -> Option<Self> {
        self.role().await.filter(|role| matches!(role, Role::Follower | Role::Observer))?;
        Some(match &self.member().ports.master_proxy {
            Some(master_proxy) => self.ensemble.server(master_proxy.master()),
            None => self.ensemble.leader().await,
        })
    }

    /// Whether the server can take part in a quorum.
    pub(super) fn is_available(self) -> bool {
        self.is_expected() && self.is_running()
    }

    /// Whether the server should be serving, because the test has not stopped, paused or isolated
    /// it. It may have crashed all the same.
    pub(super) fn is_expected(self) -> bool {
        self.is_wanted() && !self.member().isolated.load(Ordering::Relaxed)
    }

    /// The server's role, or `None` while it is down, paused or looking for a leader.
    pub async fn role(self) -> Option<Role> {
        if self.is_paused() {
            return None;
        }
        let report = self.poll("srvr").await?;
        match report.lines().find_map(|line| line.strip_prefix("Mode: "))? {
            "standalone" => Some(Role::Standalone),
            "leader" => Some(Role::Leader),
            "follower" => Some(Role::Follower),
            "observer" => Some(Role::Observer),
            "read-only" => Some(Role::ReadOnly),
            _ => None,
        }
    }

    /// Sends a four-letter word, such as `mntr`, `cons` or `dump`, and returns the answer.
    ///
    /// # Errors
    ///
    /// If the server does not answer.
    pub async fn command(self, word: impl AsRef<str>) -> Result<String> {
        let word = word.as_ref();
        self.ask(word, PATIENCE).await
    }

    /// Like `command`, with a shorter time limit. A server that is starting or changing its role
    /// may accept a connection and never answer, so it is better to give up and ask again.
    pub(super) async fn poll(self, word: &str) -> Option<String> {
        self.ask(word, Duration::from_secs(10)).await.ok()
    }

    async fn ask(self, word: &str, limit: Duration) -> Result<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address()).await?;
            stream.write_all(word.as_bytes()).await?;
            let mut answer = String::new();
            stream.read_to_string(&mut answer).await.map(|_| answer)
        };
        let action = format!("send {word:?} to {}", self.address());
        timeout(limit, exchange).await.context(&action)?.context(action)
    }

    /// A whole number from `mntr`, such as `zk_watch_count` (watches of all kinds),
    /// `zk_ephemerals_count` or `zk_num_alive_connections`.
    ///
    /// # Panics
    ///
    /// If the server does not report it.
    pub async fn metric(self, name: impl AsRef<str>) -> i64 {
        let name = name.as_ref();
        let report = self.command("mntr").await.or_panic();
        let value = report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('\t'));
        let number = value.and_then(|value| value.trim().parse().ok());
        number.unwrap_or_else(|| panic!("no whole number {name:?} in:\n{report}"))
    }

    /// The session and path of every data, existence and persistent watch on this server.
    ///
    /// ZooKeeper does not list one-shot watches on children; only `zk_watch_count` has those.
    pub async fn watches(self) -> Vec<(i64, String)> {
        by_session(&self.command("wchc").await.or_panic())
    }

    /// The session and path of every ephemeral node that this server knows.
    pub async fn ephemerals(self) -> Vec<(i64, String)> {
        let dump = self.command("dump").await.or_panic();
        by_session(dump.split_once(EPHEMERALS).map_or("", |(_, ephemerals)| ephemerals))
    }

    /// Whether this server has the session or one of its nodes; `None` if it does not serve.
    pub async fn knows(self, session: i64) -> Option<bool> {
        let dump = self.poll("dump").await.filter(|dump| dump.contains(EPHEMERALS))?;
        Some(dump.lines().any(|line| session_id(line) == Some(session)))
    }
}

/// The heading that follows the sessions in the answer to `dump`.
const EPHEMERALS: &str = "ephemeral nodes dump:";

fn session_id(line: &str) -> Option<i64> {
    let digits = line.trim().strip_prefix("0x")?.split([':', '\t']).next()?;
    u64::from_str_radix(digits, 16).ok().map(u64::cast_signed)
}

/// Reads a listing in which each session's id is followed by its paths, indented.
fn by_session(listing: &str) -> Vec<(i64, String)> {
    let mut session = None;
    let entries = listing.lines().filter_map(|line| {
        session = session_id(line).or(session);
        Some((session?, line.strip_prefix('\t').filter(|path| path.starts_with('/'))?.to_owned()))
    });
    entries.collect()
}

impl PartialEq for Server<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

impl Eq for Server<'_> {}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({} at {})", self.index, self.address())
    }
}
