//! Which bookies are running, and where, as they have told ZooKeeper.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use curator_framework::{Curator, ErrorKind};
use futures::{FutureExt, StreamExt, stream};
use parking_lot::RwLock;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use crate::metadata::children_or_none;
use crate::{BookieId, Result};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long a connection waits for ZooKeeper to say whether a bookie has just registered.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// A bookie that is registered in ZooKeeper.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bookie {
    /// Its name in ledger metadata.
    pub id: BookieId,
    /// Where it takes connections, unless neither its registration nor its id says.
    pub address: Option<BookieAddress>,
    /// Whether it refuses new entries.
    pub is_read_only: bool,
    /// Whether this client keeps it out of new ensembles.
    pub is_quarantined: bool,
    /// All services that it announces.
    pub endpoints: Vec<Endpoint>,
    /// What else it says about itself.
    pub properties: BTreeMap<String, String>,
}

impl Bookie {
    /// A writable bookie of which only the id is known, as for trying out a placement policy.
    pub fn new(id: BookieId) -> Self {
        let (address, properties) = (BookieAddress::from_id(&id), BTreeMap::new());
        let endpoints = Vec::new();
        Self { id, address, is_read_only: false, is_quarantined: false, endpoints, properties }
    }

    /// Old bookies register without data, and their id is their address.
    fn decode(id: BookieId, is_read_only: bool, data: &[u8]) -> Self {
        let info = ServiceInfo::decode(data).unwrap_or_else(|error| {
            tracing::warn!(bookie = %id, %error, "the registration cannot be read");
            ServiceInfo::default()
        });
        let endpoints: Vec<_> = info.endpoints.into_iter().map(Endpoint::from).collect();
        let rpc = endpoints.iter().find(|endpoint| endpoint.protocol == "bookie-rpc");
        let address = rpc.and_then(|rpc| rpc.address.clone());
        let bare = Self::new(id);
        Self {
            address: address.or(bare.address),
            is_read_only,
            endpoints,
            properties: info.properties,
            ..bare
        }
    }
}

/// The host and port of a bookie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BookieAddress {
    /// A name, or an IP address without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl BookieAddress {
    fn new(host: &str, port: u16) -> Option<Self> {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        (!host.is_empty() && !host.contains(char::is_control))
            .then(|| Self { host: host.into(), port })
    }

    fn from_id(id: &BookieId) -> Option<Self> {
        let (host, port) = id.as_str().rsplit_once(':')?;
        Self::new(host, port.parse().ok()?)
    }
}

impl fmt::Display for BookieAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Message)]
struct ServiceInfo {
    #[prost(message, repeated, tag = "6")]
    endpoints: Vec<EndpointRecord>,
    #[prost(btree_map = "string, string", tag = "7")]
    properties: BTreeMap<String, String>,
}

#[derive(Message)]
struct EndpointRecord {
    #[prost(string, required, tag = "1")]
    id: String,
    #[prost(int32, required, tag = "2")]
    port: i32,
    #[prost(string, required, tag = "3")]
    host: String,
    #[prost(string, required, tag = "4")]
    protocol: String,
    #[prost(string, repeated, tag = "5")]
    auth: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    extensions: Vec<String>,
}

/// A service that a bookie announces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The bookie's name for it.
    pub id: String,
    /// Such as `bookie-rpc` or `http`.
    pub protocol: String,
    /// Where it listens, unless the announcement is invalid.
    pub address: Option<BookieAddress>,
    /// The kinds of authentication that it announces.
    pub auth: Vec<String>,
    /// The extensions that it announces.
    pub extensions: Vec<String>,
}

impl From<EndpointRecord> for Endpoint {
    fn from(EndpointRecord { id, port, host, protocol, auth, extensions }: EndpointRecord) -> Self {
        let address = port.try_into().ok().and_then(|port| BookieAddress::new(&host, port));
        Self { id, protocol, address, auth, extensions }
    }
}

/// The cluster at one moment.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) running: BTreeMap<BookieId, Bookie>,
    /// All that have a cookie, running or not.
    pub(crate) known: Vec<BookieId>,
    pub(crate) quarantine_allowed: bool,
}

/// Keeps a [`View`] fresh until it is dropped. While ZooKeeper is away, the last one stands.
pub(crate) struct Registry {
    shared: Arc<Shared>,
    _follower: AbortOnDropHandle<()>,
}

struct Shared {
    zk: Curator,
    root: String,
    view: RwLock<Arc<View>>,
    /// Keeps an older reading from replacing a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

impl Registry {
    pub(crate) async fn start(zk: Curator, root: String) -> Result<Self> {
        let watchers = futures::try_join!(
            zk.watcher(format!("{root}/available")).recursive().into_future(),
            zk.watcher(format!("{root}/cookies")).into_future(),
            zk.watcher(format!("{root}/disableHealthCheck")).into_future(),
        )?;
        let mut changes = stream::select_all(<[_; 3]>::from(watchers));
        let (view, refreshing) = Default::default();
        let shared = Arc::new(Shared { zk, root, view, refreshing });
        shared.refresh().await?;
        let follower = shared.clone();
        let follow = async move {
            while changes.next().await.is_some() {
                while changes.next().now_or_never().flatten().is_some() {}
                while let Err(error) = follower.refresh().await {
                    tracing::warn!(root = follower.root, %error, "cannot list the bookies");
                    if !error.is_transient() {
                        break;
                    }
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        };
        Ok(Self { shared, _follower: AbortOnDropHandle::new(tokio::spawn(follow)) })
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.shared.view.read().clone()
    }

    /// Brings the view up to all that has happened before this call.
    pub(crate) async fn refresh(&self) -> Result<()> {
        self.shared.zk.sync(&self.shared.root).await?;
        self.shared.refresh().await
    }

    /// `None` if the bookie is not registered.
    pub(crate) fn is_read_only(&self, id: &BookieId) -> Option<bool> {
        self.shared.view.read().running.get(id).map(|bookie| bookie.is_read_only)
    }

    /// Where to connect to a bookie now.
    ///
    /// One that has lost its ZooKeeper session may still serve, so an id that is an address is
    /// tried regardless. The last address of a named bookie is not: it may have gone to another
    /// bookie, which would acknowledge and deny entries in its name.
    pub(super) async fn resolve(&self, id: &BookieId) -> Option<BookieAddress> {
        if let Some(bookie) = self.view().running.get(id) {
            return bookie.address.clone();
        }
        let nodes = [false, true].map(|is_read_only| (id.clone(), is_read_only));
        match tokio::time::timeout(LOOKUP_TIMEOUT, self.shared.read(nodes.into())).await {
            Ok(Ok(mut found)) if !found.is_empty() => found.pop()?.address,
            _ => BookieAddress::from_id(id),
        }
    }
}

impl Shared {
    async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let ids = async |parent: &str| -> Result<Vec<BookieId>> {
            let names = children_or_none(&self.zk, &format!("{}/{parent}", self.root)).await?;
            // The node `readonly` lies among the writable bookies, and is no id.
            Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
        };
        let switch =
            async { Ok(self.zk.exists(format!("{}/disableHealthCheck", self.root)).await?) };
        let (writable, read_only, known, switch) = futures::try_join!(
            ids("available"),
            ids("available/readonly"),
            ids("cookies"),
            switch
        )?;
        // A bookie that turns read-only has both nodes for a moment, and the later one counts.
        let nodes = writable.into_iter().map(|id| (id, false));
        let nodes = nodes.chain(read_only.into_iter().map(|id| (id, true))).collect();
        let running = self.read(nodes).await?.into_iter().map(|bookie| (bookie.id.clone(), bookie));
        let view = View { running: running.collect(), known, quarantine_allowed: switch.is_none() };
        *self.view.write() = Arc::new(view);
        Ok(())
    }

    /// Reads the registrations that exist, each named by an id and whether it is read-only.
    async fn read(&self, nodes: Vec<(BookieId, bool)>) -> Result<Vec<Bookie>> {
        let path = |(id, is_read_only): &(BookieId, bool)| {
            format!("{}/available/{}{id}", self.root, if *is_read_only { "readonly/" } else { "" })
        };
        let results = self.zk.get_many(nodes.iter().map(path)).uncompressed().await?;
        let mut bookies = Vec::with_capacity(nodes.len());
        for ((id, is_read_only), result) in nodes.into_iter().zip(results) {
            match result {
                Err(error) if error.kind() == ErrorKind::NoNode => {}
                node => bookies.push(Bookie::decode(id, is_read_only, &node?.data)),
            }
        }
        Ok(bookies)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_comes_from_the_rpc_endpoint_or_else_the_id() {
        let endpoint = |protocol: &str, port| EndpointRecord {
            port,
            host: "h".into(),
            protocol: protocol.into(),
            ..EndpointRecord::default()
        };
        let endpoints = vec![endpoint("http", 80), endpoint("bookie-rpc", 3181)];
        let info = ServiceInfo { endpoints, ..ServiceInfo::default() }.encode_to_vec();
        for (id, data, expected) in [
            ("name", &info[..], Some("h:3181")),
            ("other:1", &info, Some("h:3181")),
            ("[::1]:7", b"", Some("[::1]:7")),
            ("old:7", b"\xff", Some("old:7")),
            ("name", b"", None),
        ] {
            let address = Bookie::decode(id.parse().unwrap(), false, data).address;
            assert_eq!(address.map(|address| address.to_string()).as_deref(), expected);
        }
    }
}
