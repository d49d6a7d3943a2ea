use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::PeerPorts;
use crate::error::Result;
use crate::jute::Fields;
use crate::proxy::{Framing, Match, Proxy, Rule};

/// The proxies on the links between the servers of an ensemble, by caller and callee.
#[derive(Debug)]
pub(super) struct Links(BTreeMap<(usize, usize), Link>);

#[derive(Debug)]
struct Link {
    quorum: Proxy,
    election: Proxy,
    _greeting: Rule,
}

impl Links {
    pub(super) fn start(servers: &[PeerPorts]) -> Result<Self> {
        let indices = || 0..servers.len();
        let pairs = indices().flat_map(|from| indices().map(move |to| (from, to)));
        let links = pairs.filter(|(from, to)| from != to).map(|(from, to)| {
            let quorum = Proxy::try_start(servers[to].quorum.address(), Framing::Raw)?;
            // A new leader opens this port only after the vote. A follower that is refused tries
            // again, but one that is accepted and dropped calls a new election.
            quorum.retry_connects_for(Duration::from_secs(4));
            let election = Proxy::try_start(servers[to].election.address(), Framing::Raw)?;
            let greetings = Match::requests().when(|frame| frame.body.starts_with(&GREETING));
            let _greeting = election.on(greetings).always().rewrite(drop_return_address);
            Ok(((from, to), Link { quorum, election, _greeting }))
        });
        links.collect::<Result<_>>().map(Self)
    }

    /// The quorum and election addresses at which `from` reaches `to`, unless they are the same.
    pub(super) fn route(&self, from: usize, to: usize) -> Option<(SocketAddr, SocketAddr)> {
        self.0.get(&(from, to)).map(|link| (link.quorum.address(), link.election.address()))
    }

    /// Every proxy on a link to or from `server`.
    pub(super) fn touching(&self, server: usize) -> impl Iterator<Item = &Proxy> {
        let links = self.0.iter().filter(move |((from, to), _)| [*from, *to].contains(&server));
        links.flat_map(|(_, link)| [&link.quorum, &link.election])
    }
}

/// The protocol version that opens an election connection.
const GREETING: [u8; 8] = (-65_536_i64).to_be_bytes();

/// A greeting is a version, the caller's id and its own election address, which the callee may
/// call back, past the proxies. The older form is the id alone; the callee then goes by its own
/// configuration.
fn drop_return_address(bytes: &mut Vec<u8>) {
    let mut fields = Fields(&bytes[GREETING.len()..]);
    if let (Some(id), Some(_address)) = (fields.take(8), fields.bytes()) {
        *bytes = [id, fields.0].concat();
    }
}
