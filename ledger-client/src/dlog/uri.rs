//! The address of a namespace as DistributedLog spells it.

use std::str::FromStr;

use curator_framework::ZPath;

use crate::metadata::split_address;
use crate::{Error, Result};

/// A parsed `distributedlog://host:port[;host:port...]/path`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceUri {
    /// The ZooKeeper servers, separated by commas.
    pub hosts: String,
    /// The namespace's znode.
    pub path: ZPath,
}

impl FromStr for NamespaceUri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |problem: &str| {
            Error::InvalidArgument(format!(
                "the namespace's URI {problem}; expected the form \
                 distributedlog://host:2181;host:2181/path"
            ))
        };
        let (scheme, hosts, path) = split_address(text).map_err(invalid)?;
        if !matches!(scheme.as_str(), "distributedlog" | "distributedlog-bk") {
            return Err(invalid(&format!("has the unsupported scheme {scheme:?}")));
        }
        let path = ZPath::from_setting(path)?;
        if path.is_root() {
            return Err(invalid("has no root path"));
        }
        Ok(Self { hosts, path })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untidy_forms_parse_and_mistakes_are_named() {
        for text in ["distributedlog://a:1;b:2/x/y", " DistributedLog-BK://a:1, b:2/x/y/\r\n"] {
            let uri: NamespaceUri = text.parse().unwrap();
            assert_eq!((uri.hosts.as_str(), uri.path.as_str()), ("a:1,b:2", "/x/y"));
        }
        for (text, cause) in [
            ("zk://a/ledgers", "\"zk\""),
            ("distributedlog://a/", "no root path"),
            ("distributedlog://me:hunter2@a/x", "credentials"),
        ] {
            let message = text.parse::<NamespaceUri>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
