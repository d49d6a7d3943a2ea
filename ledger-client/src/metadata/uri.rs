//! The address of a cluster as BookKeeper's configuration files spell it.

use std::str::FromStr;

use crate::{Error, Layout, Result};

/// Where else Pulsar can keep its metadata.
const OTHER_STORES: [&str; 4] = ["etcd:", "memory:", "oxia:", "rocksdb:"];

/// A parsed `zk[+layout]://host:port[;host:port...]/root`, or Pulsar's
/// `metadata-store:zk:host:port[,host:port...][/chroot]`, whose root is `/chroot/ledgers`.
///
/// The text may be copied from a configuration file, with its key, quotes and backslashes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "metadataServiceUri")]
#[non_exhaustive]
pub struct MetadataUri {
    /// The ZooKeeper servers, separated by commas.
    pub hosts: String,
    /// The znode that the cluster lives under.
    pub root: String,
    /// The layout that the scheme insists on, if it names one.
    pub layout: Option<Layout>,
}

impl FromStr for MetadataUri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |problem: &str| {
            Error::InvalidArgument(format!(
                "the metadata URI {problem}; expected the form zk://host:2181;host:2181/ledgers \
                 or metadata-store:zk:host:2181,host:2181"
            ))
        };
        let unsupported = |scheme: &str| invalid(&format!("has the unsupported scheme {scheme:?}"));
        let mut text = without_file_syntax(text);
        if let Some(store) = after(&text, "metadata-store:") {
            let other = OTHER_STORES.into_iter().find(|other| after(store, other).is_some());
            if let Some(other) = other {
                return Err(unsupported(&format!("metadata-store:{other}")));
            }
            // Without the name of a store, Pulsar takes ZooKeeper.
            let servers = after(store, "zk:").unwrap_or(store).trim_start_matches("//");
            text = format!("zk+hierarchical://{servers}/ledgers");
        }
        let (scheme, hosts, root) = split_address(&text).map_err(invalid)?;
        let layout = match scheme.as_str() {
            "zk" | "zk+null" => None,
            "zk+flat" => Some(Layout::Flat),
            "zk+hierarchical" => Some(Layout::Hierarchical),
            "zk+longhierarchical" => Some(Layout::LongHierarchical),
            other => return Err(unsupported(other)),
        };
        Ok(Self { hosts, root: tidy_root(root)?, layout })
    }
}

/// A URI's scheme in lower case, its servers between commas, and its path. The error says what is
/// wrong with it, and quotes nothing.
pub(crate) fn split_address(text: &str) -> Result<(String, String, &str), &'static str> {
    let (scheme, rest) = text.trim().split_once("://").ok_or("has no scheme")?;
    let (hosts, path) = rest.split_once('/').ok_or("has no root path")?;
    if hosts.contains('@') {
        return Err("cannot carry credentials");
    }
    if path.contains("://") {
        return Err("must name its servers before one root path");
    }
    let hosts: Vec<_> =
        hosts.split([';', ',']).map(str::trim).filter(|host| !host.is_empty()).collect();
    if hosts.is_empty() {
        return Err("names no server");
    }
    Ok((scheme.to_ascii_lowercase(), hosts.join(","), path))
}

/// What follows `prefix`, in whichever case that is written.
fn after<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// The value in a line of a properties, YAML or environment file.
fn without_file_syntax(line: &str) -> String {
    const KEY: &str = "metadataserviceuri";
    let mut value = line.trim_start_matches('\u{feff}').trim();
    // Pulsar and container images put prefixes before the key.
    let key_end = value.to_ascii_lowercase().find(KEY).map(|at| at + KEY.len());
    if let Some(end) = key_end.filter(|end| !value[..*end].contains([':', '/'])) {
        value = value[end..].trim_start_matches(['=', ':', ' ', '\t']);
    }
    for quote in ['"', '\''] {
        value =
            value.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)).unwrap_or(value);
    }
    let unescape = |text: String, plain: &str| text.replace(&format!("\\{plain}"), plain);
    [":", ";", ",", "=", "/"].into_iter().fold(value.trim().into(), unescape)
}

/// A root with one leading slash and no other stray ones.
pub(crate) fn tidy_root(root: &str) -> Result<String> {
    let levels = root.trim().split('/').filter(|level| !level.is_empty());
    let root: String = levels.flat_map(|level| ["/", level]).collect();
    if root.is_empty() {
        return Err(Error::InvalidArgument(
            "the ledger root must be a path such as /ledgers".into(),
        ));
    }
    Ok(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untidy_forms_equal_the_tidy_one() {
        let tidy =
            MetadataUri { hosts: "a:1,[::1]:2".into(), root: "/x/ledgers".into(), layout: None };
        for text in [
            "zk://a:1;[::1]:2/x/ledgers",
            " ZK+null://a:1, [::1]:2;/x/ledgers/\r\n",
            "zk://a:1,[::1]:2//x/ledgers",
            "metadataServiceUri=zk+null\\://a\\:1\\,[::1]\\:2/x/ledgers",
            "\u{feff}bookkeeperMetadataServiceUri = zk://a:1;[::1]:2/x/ledgers\r\n",
            "  metadataServiceUri: \"zk://a:1;[::1]:2/x/ledgers\"",
            "export BK_metadataServiceUri='zk://a:1;[::1]:2/x/ledgers'",
        ] {
            assert_eq!(text.parse::<MetadataUri>().unwrap(), tidy);
        }
        assert_eq!("zk+flat://a/l".parse::<MetadataUri>().unwrap().layout, Some(Layout::Flat));
    }

    #[test]
    fn pulsars_root_lies_below_its_chroot() {
        for (text, root) in [
            ("metadata-store:zk:a:1,b:2", "/ledgers"),
            ("metadata-store:zk:a:1;b:2/", "/ledgers"),
            ("metadata-store:a:1,b:2/p/q", "/p/q/ledgers"),
            ("metadataServiceUri=metadata-store\\:zk\\:a\\:1;b\\:2/ledgers", "/ledgers/ledgers"),
        ] {
            let (hosts, layout) = ("a:1,b:2".into(), Some(Layout::Hierarchical));
            let expected = MetadataUri { hosts, root: root.into(), layout };
            assert_eq!(text.parse::<MetadataUri>().unwrap(), expected);
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("a:2181/ledgers", "no scheme"),
            ("etcd://a/ledgers", "\"etcd\""),
            ("metadata-store:oxia://a:6648/bk", "metadata-store:oxia"),
            ("metadata-store:zk:", "no server"),
            ("metadata-store:zk:me:hunter2@a", "credentials"),
            ("zk://a:2181", "no root path"),
            ("zk://a:2181/", "such as /ledgers"),
            ("zk:///ledgers", "no server"),
            ("zk://a/ledgers;zk://b/ledgers", "one root path"),
            ("zk://me:hunter2@a/ledgers", "credentials"),
        ] {
            let message = text.parse::<MetadataUri>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
