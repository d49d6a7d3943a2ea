//! Follows the cluster's list of members, so that the client finds servers that joined after it
//! started.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;

use crate::{BoxError, Curator, EnsembleProvider, ErrorKind, Result, ServerAddress, async_trait};

/// The members that the servers last published.
#[derive(Debug, Default)]
pub(crate) struct Tracker(Mutex<Members>);

#[derive(Debug, Default)]
struct Members {
    servers: Vec<ServerAddress>,
    /// Whether a round of connection attempts has used this list since it was read.
    were_tried: bool,
}

/// An ensemble provider that gives the tracked members. `seeds` is the provider that the client was
/// built with.
#[derive(Debug)]
pub(crate) struct Tracked {
    pub(crate) tracker: Arc<Tracker>,
    pub(crate) seeds: Arc<dyn EnsembleProvider>,
}

#[async_trait]
impl EnsembleProvider for Tracked {
    /// The first round gets only the members. Later rounds get the seeds too, since the published
    /// addresses may be unreachable from here, or may all have been replaced during an outage.
    async fn servers(&self) -> Result<Vec<ServerAddress>, BoxError> {
        let (mut servers, were_tried) = {
            let mut members = self.tracker.0.lock();
            (members.servers.clone(), std::mem::replace(&mut members.were_tried, true))
        };
        if servers.is_empty() {
            return self.seeds.servers().await;
        }
        if were_tried {
            servers.extend(self.seeds.servers().await.unwrap_or_default());
            servers.sort_unstable();
            servers.dedup();
        }
        Ok(servers)
    }

    async fn resolve(&self, server: &ServerAddress) -> io::Result<Vec<SocketAddr>> {
        self.seeds.resolve(server).await
    }
}

impl Tracker {
    /// Follows the membership until `zk` starts to close.
    pub(crate) fn start(self: Arc<Self>, zk: &Curator) {
        drop(zk.in_background(|zk| async move {
            tokio::select! {
                biased;
                () = zk.closing() => Ok(()),
                result = self.follow(&zk) => match result {
                    Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
                    result => result,
                },
            }
        }));
    }

    async fn follow(&self, zk: &Curator) -> Result<()> {
        let mut states = zk.connection_states();
        loop {
            let (config, changed) = zk.get_config().watched().await?;
            let servers = client_addresses(&String::from_utf8_lossy(&config.data));
            tracing::debug!(?servers, "read the ensemble's membership");
            *self.0.lock() = Members { servers, were_tried: false };
            // The servers do not update this node's zxids, so a change during an outage may fire no
            // watch. We therefore also read it again at each change of connection state.
            tokio::select! {
                biased;
                _ = changed => {}
                _ = states.next() => {}
            }
        }
    }
}

/// The client addresses of the members in `config`. Host names are not resolved here, so that a
/// later change of address is noticed (CURATOR-638).
///
/// A line is `server.<id>=<host>:<port>:<port>[|<more>][:<role>][;[<host>:]<client port>]`.
pub(crate) fn client_addresses(config: &str) -> Vec<ServerAddress> {
    let address = |line: &str| {
        let (_id, member) = line.trim().strip_prefix("server.")?.split_once('=')?;
        let mut parts = member.split(';');
        let (quorum, client) = (parts.next()?, parts.next()?);
        let (host, port) = client.rsplit_once(':').unwrap_or(("0.0.0.0", client));
        let is_wildcard =
            host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        let host = match quorum.find(']') {
            _ if !is_wildcard => host,
            Some(end) if quorum.starts_with('[') => &quorum[..=end],
            _ => quorum.split(':').next()?,
        };
        format!("{host}:{port}").parse().ok()
    };
    config.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_keep_their_names_and_wildcards_take_the_quorum_host() {
        let config = "server.1=zk1.example:2888:3888:participant;0.0.0.0:2181\n\
                      server.2=10.0.0.2:2888:3888:observer;zk2.example:2182\n\
                      server.3=[2001:db8::3]:2888:3888;[0:0:0:0:0:0:0:0]:2183\n\
                      server.4=a.example:2888:3888|[::4]:2888:3888;2184;2284\n\
                      server.5=no-clients.example:2888:3888:participant\n\
                      server.6=only-tls.example:2888:3888;;2286\n\
                      version=100000000";
        let found: Vec<_> = client_addresses(config).iter().map(ToString::to_string).collect();
        assert_eq!(
            found,
            ["zk1.example:2181", "zk2.example:2182", "[2001:db8::3]:2183", "a.example:2184"]
        );
    }
}
