//! Reads server lists as people write them.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result, ZPath};

const DEFAULT_PORT: u16 = 2181;

/// The servers of an ensemble and an optional chroot, such as `zk1:2181,zk2:2181/app`.
///
/// Servers are separated by commas, semicolons or white space. The port defaults to 2181, and an
/// IPv6 address with a port goes in brackets. The chroot follows the last server, and may be
/// repeated after the others.
///
/// ```
/// # use curator_client::ConnectString;
/// let parsed: ConnectString = " a, [::1]:2182 ;b/app/ ".parse()?;
/// assert_eq!(parsed.to_string(), "a:2181,[::1]:2182,b:2181/app");
/// # curator_client::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectString {
    servers: Vec<ServerAddress>,
    chroot: ZPath,
}

impl ConnectString {
    /// The servers, each once, in the order given.
    pub fn servers(&self) -> &[ServerAddress] {
        &self.servers
    }

    /// The chroot; `/` if there is none.
    pub fn chroot(&self) -> &ZPath {
        &self.chroot
    }

    fn parse(text: &str) -> Result<Self> {
        if text.contains("://") {
            return Err(invalid("it takes no scheme; write `host:2181,host:2181`".to_owned()));
        }
        let mut servers = Vec::new();
        let mut chroot: Option<ZPath> = None;
        let mut chroot_is_last = true;
        for entry in entries(text) {
            let (server, path) = entry.split_once('/').unwrap_or((&entry, ""));
            if !server.is_empty() {
                servers.push(server.parse()?);
            }
            let path = ZPath::from_setting(path)
                .map_err(|error| invalid(format!("its chroot is an {error}")))?;
            match &chroot {
                Some(earlier) if !path.is_root() && *earlier != path => {
                    return Err(invalid(format!("it has two chroots, {earlier} and {path}")));
                }
                _ => chroot_is_last = !path.is_root(),
            }
            if chroot_is_last {
                chroot = Some(path);
            }
        }
        if let Some(chroot) = chroot.as_ref().filter(|_| !chroot_is_last) {
            return Err(invalid(format!(
                "more text follows the chroot {chroot}; a chroot goes after the last server and \
                 has no space, comma or semicolon"
            )));
        }
        if servers.is_empty() {
            return Err(invalid("it names no server".to_owned()));
        }
        let mut seen = std::collections::HashSet::new();
        servers.retain(|server: &ServerAddress| seen.insert(server.clone()));
        Ok(Self { servers, chroot: chroot.unwrap_or_else(ZPath::root) })
    }
}

impl FromStr for ConnectString {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A text with `@` may hold a password. The usual errors quote their input, so they are
        // replaced.
        Self::parse(text).map_err(|error| if text.contains('@') { no_credentials() } else { error })
    }
}

/// Splits at every separator, but keeps `host : port` together.
fn entries(text: &str) -> Vec<String> {
    let is_stray = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}' | '\u{200b}');
    let mut entries = Vec::<String>::new();
    for listed in text.split([',', ';']) {
        let first = entries.len();
        for word in listed.split(is_stray).filter(|word| !word.is_empty()) {
            let starts_at_colon = word.starts_with(':') && !word.starts_with("::");
            match entries[first..].last_mut() {
                Some(last) if starts_at_colon || last.ends_with(':') && !last.ends_with("::") => {
                    last.push_str(word);
                }
                _ => entries.push(word.to_owned()),
            }
        }
    }
    entries
}

impl fmt::Display for ConnectString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> = self.servers.iter().map(ToString::to_string).collect();
        write!(f, "{}{}", servers.join(","), self.chroot.as_prefix())
    }
}

/// A host name or IP address, and a port. Names are resolved at every attempt to connect.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ServerAddress {
    /// The name or address, without brackets.
    pub host: String,
    /// The client port.
    pub port: u16,
}

impl FromStr for ServerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains('@') {
            return Err(no_credentials());
        }
        let (host, port) = split_port(text)?;
        let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        if !is_ipv6(host) && (!host.chars().all(is_name) || host.chars().all(char::is_numeric)) {
            return Err(invalid(format!("{text:?} is not a host or a `host:port`")));
        }
        let port = match port.map(str::parse) {
            None => DEFAULT_PORT,
            Some(Ok(port @ 1..)) => port,
            Some(_) => return Err(invalid(format!("{text:?} has no port from 1 to 65535"))),
        };
        Ok(Self { host: host.to_owned(), port })
    }
}

fn split_port(text: &str) -> Result<(&str, Option<&str>)> {
    if let Some(bracketed) = text.strip_prefix('[') {
        return match bracketed.split_once(']') {
            Some((host, "")) if is_ipv6(host) => Ok((host, None)),
            Some((host, port)) if is_ipv6(host) && port.starts_with(':') => {
                Ok((host, Some(&port[1..])))
            }
            _ => Err(invalid(format!("{text:?} is not an IPv6 address such as `[::1]:2181`"))),
        };
    }
    match text.rsplit_once(':') {
        Some((host, port)) if is_ipv6(text) && is_ipv6(host) && port.parse::<u16>().is_ok() => {
            Err(invalid(format!(
                "{text:?} is ambiguous; write `[{host}]:{port}`, or `[{text}]` if it has no port"
            )))
        }
        Some((host, port)) if !is_ipv6(text) => Ok((host, Some(port))),
        _ => Ok((text, None)),
    }
}

fn is_ipv6(host: &str) -> bool {
    let (address, zone) = host.split_once('%').unwrap_or((host, ""));
    address.parse::<Ipv6Addr>().is_ok()
        && zone.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'))
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

fn no_credentials() -> Error {
    invalid("it takes no credentials; write `host:2181,host:2181`".to_owned())
}

fn invalid(detail: String) -> Error {
    Error::not_sent(ErrorKind::InvalidConnectString, detail)
}
