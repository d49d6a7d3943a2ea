//! What each server says about itself.

use std::io;

use futures::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::driver::Settings;
use crate::{Curator, Deadline, ServerAddress, Zxid, host};

/// An answer has about 300 bytes.
const MAX_ANSWER_BYTES: u64 = 16 << 10;

/// One server's answer to [`status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The server that was asked.
    pub address: ServerAddress,
    /// Its figures, or the reason why it seems not to be serving clients.
    pub health: Result<Health, String>,
}

/// The figures of a server that is serving. Each is `None` if the server does not tell.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// `leader`, `follower`, `observer`, `standalone` or `read-only`.
    pub role: String,
    /// Its release, such as `3.9.5`.
    pub version: Option<String>,
    /// The last change that it has applied.
    pub zxid: Option<Zxid>,
    /// How many changes it is behind the leader; `None` if no leader answered. The servers are not
    /// asked at exactly the same instant, so a small lag on a busy cluster means nothing.
    pub lag: Option<u64>,
    /// Its client connections, counting the one that asked.
    pub connections: Option<u64>,
    /// The requests that it has not answered yet.
    pub outstanding: Option<u64>,
    /// The nodes in its tree.
    pub nodes: Option<u64>,
    /// How long requests have taken since it started.
    pub latency: Option<Latency>,
}

/// Times in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latency {
    /// The shortest.
    pub min: f64,
    /// The mean.
    pub mean: f64,
    /// The longest.
    pub max: f64,
}

/// Asks all `servers` at once for their status, with the connection timeout and the TLS settings of
/// `zk`.
///
/// This needs no session, so it also works while there is no quorum. For that case, pass a client
/// made with [`start`](crate::CuratorBuilder::start), which does not wait for a connection.
pub async fn status(zk: &Curator, servers: &[ServerAddress]) -> Vec<ServerStatus> {
    let settings = zk.client().settings();
    let mut statuses = join_all(servers.iter().map(|address| async move {
        let asked = Deadline::after(settings.connection_timeout).run(ask(settings, address)).await;
        let health = match asked {
            Some(Ok(answer)) => parse(&answer),
            Some(Err(error)) => Err(error.to_string()),
            None => Err("it did not answer in time".into()),
        };
        ServerStatus { address: address.clone(), health }
    }))
    .await;
    let mut healths: Vec<_> = statuses.iter_mut().flat_map(|status| &mut status.health).collect();
    // Two servers may both say that they lead, if one has been replaced without knowing it. The
    // newer zxid is that of the real leader.
    let leaders = healths.iter().filter(|health| health.role == "leader");
    let newest = leaders.filter_map(|health| health.zxid).max();
    for health in &mut healths {
        health.lag = match health.role.as_str() {
            "standalone" => Some(0),
            _ => newest.zip(health.zxid).map(|(leader, own)| lag(leader, own)),
        };
    }
    statuses
}

/// The upper half of a zxid names a leader's term, and the lower half counts from 0 in each term.
fn lag(Zxid(leader): Zxid, Zxid(own): Zxid) -> u64 {
    let term_start = leader & !0xffff_ffff;
    leader.saturating_sub(own.max(term_start)).try_into().unwrap_or(0)
}

async fn ask(settings: &Settings, server: &ServerAddress) -> io::Result<String> {
    let mut socket = Err(io::Error::other("the name has no address"));
    for address in settings.ensemble.resolve(server).await? {
        socket = host::connect(address).await;
        if socket.is_ok() {
            break;
        }
    }
    #[cfg(feature = "tls")]
    if let Some(tls) = &settings.tls {
        return exchange(tls.connect(&server.host, socket?).await?).await;
    }
    exchange(socket?).await
}

async fn exchange(mut socket: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<String> {
    socket.write_all(b"srvr").await?;
    socket.flush().await?;
    let mut answer = Vec::new();
    // A server may reset the connection once it has answered.
    match socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await {
        Err(error) if answer.is_empty() => Err(error),
        _ => Ok(String::from_utf8_lossy(&answer).into_owned()),
    }
}

fn parse(answer: &str) -> Result<Health, String> {
    let field = |name: &str| {
        answer.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    };
    let number = |name| field(name)?.parse().ok();
    let Some(role) = field("Mode") else {
        return Err(match answer.trim() {
            "" => "it hung up; its `maxClientCnxns` may be used up, or the port may need TLS",
            text if text.contains("not currently serving") => "it is running, but has no quorum",
            text if text.contains("whitelist") => "its `4lw.commands.whitelist` lacks `srvr`",
            _ => "its answer is not that of ZooKeeper's client port",
        }
        .into());
    };
    let latency = field("Latency min/avg/max").and_then(|times| {
        let mut times = times.split('/').map(|time| time.parse().ok());
        Some(Latency { min: times.next()??, mean: times.next()??, max: times.next()?? })
    });
    let zxid =
        field("Zxid").and_then(|zxid| i64::from_str_radix(zxid.strip_prefix("0x")?, 16).ok());
    Ok(Health {
        role: role.into(),
        version: field("Zookeeper version")
            .and_then(|text| text.split(['-', ',']).next())
            .map(Into::into),
        zxid: zxid.map(Zxid),
        lag: None,
        connections: number("Connections"),
        outstanding: number("Outstanding"),
        nodes: number("Node count"),
        latency,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_counts_changes_and_not_terms() {
        for (leader, own, behind) in [
            (0x2_0000_0009, 0x2_0000_0004, 5),
            (0x2_0000_0004, 0x2_0000_0009, 0),
            (0x2_0000_0000, 0x1_0000_0700, 0),
            (0x2_0000_0003, 0x1_0000_0700, 3),
        ] {
            assert_eq!(lag(Zxid(leader), Zxid(own)), behind);
        }
    }
}
