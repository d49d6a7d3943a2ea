//! The proxies on the connections between real ZooKeeper servers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::PeerPorts;
use crate::error::Result;
use crate::jute::Fields;
use crate::proxy::{Framing, Match, Proxy, Rule};

/// The proxies between each pair of servers. The key has the index of the server that connects, and
/// then that of the server that listens.
#[derive(Debug)]
pub(super) struct Links(BTreeMap<(usize, usize), Link>);

#[derive(Debug)]
struct Link {
    quorum: Proxy,
    election: Proxy,
    /// Set if the first server is an observer and the second is a voter from which it may learn.
    master: Option<Proxy>,
    _greeting: Rule,
}

impl Links {
    pub(super) fn start(servers: &[PeerPorts]) -> Result<Self> {
        let indices = || 0..servers.len();
        let pairs = indices().flat_map(|from| indices().map(move |to| (from, to)));
        let links = pairs.filter(|(from, to)| from != to).map(|(from, to)| {
            let quorum = Proxy::try_start(servers[to].quorum.address(), Framing::Raw)?;
            // A new leader opens this port only after the vote. A follower that is refused would
            // try again. But the proxy has accepted it already, and if we then dropped it, it would
            // call a new election. So the proxy retries for it.
            quorum.retry_connects_for(Duration::from_secs(4));
            let election = Proxy::try_start(servers[to].election.address(), Framing::Raw)?;
            let greetings = Match::requests().when(|frame| frame.body.starts_with(&GREETING));
            let _greeting = election.on(greetings).always().rewrite(drop_return_address);
            let master = servers[to].master.as_ref().filter(|_| servers[from].uses_masters);
            let master = master.map(|port| Proxy::try_start(port.address(), Framing::Raw));
            Ok(((from, to), Link { quorum, election, master: master.transpose()?, _greeting }))
        });
        links.collect::<Result<_>>().map(Self)
    }

    /// The quorum and election addresses at which `from` reaches `to`. `None` if both are the same
    /// server.
    pub(super) fn route(&self, from: usize, to: usize) -> Option<(SocketAddr, SocketAddr)> {
        self.0.get(&(from, to)).map(|link| (link.quorum.address(), link.election.address()))
    }

    /// The proxy through which `from` learns of commits while `to` is its leader or master.
    pub(super) fn feed(&self, from: usize, to: usize) -> Option<&Proxy> {
        self.0.get(&(from, to)).map(|link| link.master.as_ref().unwrap_or(&link.quorum))
    }

    /// Every proxy on a link to or from `server`.
    pub(super) fn touching(&self, server: usize) -> impl Iterator<Item = &Proxy> {
        let links = self.0.iter().filter(move |((from, to), _)| [*from, *to].contains(&server));
        links.flat_map(|(_, link)| [&link.quorum, &link.election].into_iter().chain(&link.master))
    }
}

/// Connects an observer to its masters: the followers from which it may learn.
///
/// An observer tries each voter's host in turn, always on the same port. Here all voters are on one
/// host and cannot share a port. So the observer is given the port of this proxy, which sends each
/// new connection to the next voter.
#[derive(Debug)]
pub(super) struct MasterProxy {
    proxy: Proxy,
    /// Where the observer reaches each voter, by the voter's index.
    masters: Vec<SocketAddr>,
}

impl MasterProxy {
    /// `None` if the voters do not serve observers.
    pub(super) fn start(
        observer: usize,
        servers: &[PeerPorts],
        links: Option<&Links>,
    ) -> Result<Option<Self>> {
        let masters = servers.iter().enumerate().filter_map(|(voter, ports)| {
            let direct = ports.master.as_ref()?.address();
            Some(links.and_then(|links| links.feed(observer, voter)).map_or(direct, Proxy::address))
        });
        let masters: Vec<_> = masters.collect();
        let Some(&first) = masters.first() else { return Ok(None) };
        let proxy = Proxy::try_start(first, Framing::Raw)?;
        proxy.take_turns(masters.iter().copied());
        Ok(Some(Self { proxy, masters }))
    }

    pub(super) fn port(&self) -> u16 {
        self.proxy.address().port()
    }

    /// The index of the voter that the observer called last.
    pub(super) fn master(&self) -> usize {
        let target = self.proxy.target();
        self.masters.iter().position(|&master| master == target).expect("the targets are masters")
    }
}

/// The protocol version that opens an election connection.
const GREETING: [u8; 8] = (-65_536_i64).to_be_bytes();

/// Rewrites the first message of an election connection so that no vote bypasses the proxies.
///
/// That message holds a version, the caller's id and the caller's real election address. The other
/// server may call back on that address, which has no proxy. An older form of the message holds
/// only the id, and then the other server uses the address from its own configuration.
fn drop_return_address(bytes: &mut Vec<u8>) {
    let mut fields = Fields(&bytes[GREETING.len()..]);
    if let (Some(id), Some(_address)) = (fields.take(8), fields.bytes()) {
        *bytes = [id, fields.0].concat();
    }
}
