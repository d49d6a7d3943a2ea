//! What a bookie says about itself when it registers.

use std::collections::BTreeMap;
use std::fmt;

use prost::Message;

use crate::BookieId;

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
    /// Its rack, if [Pulsar's rack map](crate::LedgerClientBuilder::placement) names one.
    pub rack: Option<String>,
    /// All services that it announces.
    pub endpoints: Vec<Endpoint>,
    /// What else it says about itself.
    pub properties: BTreeMap<String, String>,
}

impl Bookie {
    /// A writable bookie of which only the id is known, as for trying out a placement policy.
    pub fn new(id: BookieId) -> Self {
        let (address, properties) = (BookieAddress::from_id(&id), BTreeMap::new());
        let (rack, endpoints) = (None, Vec::new());
        Self {
            id,
            address,
            is_read_only: false,
            is_quarantined: false,
            rack,
            endpoints,
            properties,
        }
    }

    /// Old bookies register without data, and their id is their address.
    pub(super) fn decode(id: BookieId, is_read_only: bool, data: &[u8]) -> Self {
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

    pub(super) fn from_id(id: &BookieId) -> Option<Self> {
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
