//! Persistent nodes, TTL nodes and groups.

mod group;
mod persistent;
mod ttl;

use curator_recipes::{Curator, ErrorKind};

/// The sorted names of a node's children; none if it is missing.
pub(crate) async fn children(zk: &Curator, path: &str) -> Vec<String> {
    let mut names = match zk.children(path).await {
        Err(error) if error.kind() == ErrorKind::NoNode => Vec::new(),
        listed => listed.unwrap().names,
    };
    names.sort();
    names
}
