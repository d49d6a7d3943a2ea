//! Which servers make up the ensemble.

use std::str::FromStr;

use crate::tracker::client_addresses;
use crate::{Curator, Error, ErrorKind, Reconfig, Result, ServerAddress};

/// The servers of an ensemble. A standalone server publishes none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// The zxid of the change that led to this membership; 0 if it comes from the configuration
    /// file.
    pub version: i64,
    /// The servers, by rising id.
    pub members: Vec<Member>,
}

/// One server. It is parsed from a line such as `server.4=zk4:2888:3888:observer;2181`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// The number in its `myid` file.
    pub id: u64,
    /// Its line of the configuration.
    pub line: String,
    /// Whether it is an observer, which follows the others' writes but does not vote.
    pub is_observer: bool,
    /// Where it takes clients, if the line says so.
    pub client_address: Option<ServerAddress>,
    /// Its host and ports for the other servers.
    peer_address: String,
}

impl FromStr for Member {
    type Err = Error;

    /// `server.` may be left out, and white space does not count.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<String>().to_lowercase();
        let parse = || {
            let (id, rest) = text.strip_prefix("server.").unwrap_or(&text).split_once('=')?;
            let (id, peer) = (id.parse().ok()?, rest.split(';').next()?);
            let observer = peer.strip_suffix(":observer");
            let peer = observer.or(peer.strip_suffix(":participant")).unwrap_or(peer);
            let ports = peer.rsplit(':').take_while(|port| port.parse::<u16>().is_ok());
            let line = format!("server.{id}={rest}");
            (ports.count() == 2).then(|| Self {
                id,
                is_observer: observer.is_some(),
                client_address: client_addresses(&line).pop(),
                peer_address: peer.into(),
                line,
            })
        };
        let form = "a member is written ID=HOST:PORT:PORT[:observer];CLIENT_PORT";
        parse().ok_or_else(|| Error::not_sent(ErrorKind::InvalidArgument, form))
    }
}

impl Membership {
    pub(crate) fn parse(config: &[u8]) -> Result<Self> {
        let config = String::from_utf8_lossy(config);
        let lines = config.lines().filter(|line| line.starts_with("server."));
        let mut members = lines.map(str::parse).collect::<Result<Vec<Member>>>()?;
        members.sort_by_key(|member| member.id);
        let version = config.lines().find_map(|line| line.strip_prefix("version="));
        let version = version.and_then(|hex| i64::from_str_radix(hex.trim(), 16).ok());
        Ok(Self { version: version.unwrap_or(0), members })
    }

    fn has(&self, id: u64) -> bool {
        self.members.iter().any(|member| member.id == id)
    }

    /// Whether this membership is what `change` asks for. Lines are compared by meaning, since the
    /// servers add defaults to their text.
    pub(crate) fn reflects(&self, change: &Reconfig) -> bool {
        let facts = |member: Member| {
            (member.id, member.peer_address, member.is_observer, member.client_address)
        };
        let has_all = |lines: &[String]| {
            let known: Vec<_> = self.members.iter().cloned().map(facts).collect();
            lines.iter().all(|line| line.parse().is_ok_and(|member| known.contains(&facts(member))))
        };
        match change {
            Reconfig::Members(lines) => has_all(lines) && lines.len() == self.members.len(),
            Reconfig::Incremental { joining, leaving } => {
                has_all(joining) && !leaving.iter().any(|&id| self.has(id))
            }
        }
    }
}

/// The present membership.
///
/// # Errors
/// Those of any read.
pub async fn membership(zk: &Curator) -> Result<Membership> {
    zk.sync("/").await?;
    Membership::parse(&zk.get_config().await?.data)
}

/// Changes the membership, if it has the version `expected`, and gives the new one.
///
/// A change often closes the connection that asked for it. This function then reads the membership
/// to find out what happened, and tries again if nothing did. Every request names the version that
/// it changes, so the change is applied at most once.
///
/// # Errors
/// [`ErrorKind::BadVersion`] if somebody else has changed the membership,
/// [`ErrorKind::InvalidArgument`] if a server that should leave is no member, and those of
/// [`Curator::reconfig`].
pub async fn reconfigure(
    zk: &Curator,
    change: Reconfig,
    expected: Option<i64>,
) -> Result<Membership> {
    let before = membership(zk).await?;
    // The servers would accept a mistyped id, and remove nobody.
    if let Reconfig::Incremental { leaving, .. } = &change
        && let Some(id) = leaving.iter().find(|&&id| !before.has(id))
    {
        return Err(Error::not_sent(
            ErrorKind::InvalidArgument,
            format!("server {id} is no member"),
        ));
    }
    let version = expected.unwrap_or(before.version);
    let (mut outage, mut doubt) = (zk.outage().deadline(zk.default_deadline()), None::<Error>);
    loop {
        let error = match zk.reconfig(change.clone()).from_version(version).await {
            Ok(config) => return Membership::parse(&config.data),
            Err(error) => doubt.iter().fold(error, Error::after),
        };
        if !error.may_have_written() {
            return Err(error);
        }
        let now = membership(zk).await.map_err(|cause| cause.after(&error))?;
        if now.version != version {
            return if now.reflects(&change) { Ok(now) } else { Err(error) };
        }
        doubt = Some(error.clone());
        match error.kind() {
            // The change in progress may be our own.
            ErrorKind::ReconfigInProgress => outage.pause().await.map_err(|_| error)?,
            _ => outage.wait(error).await?,
        }
    }
}
