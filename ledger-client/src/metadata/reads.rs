//! Reads of nodes that need not exist, and reads that must not be stale.

use curator_framework::{Curator, ErrorKind, Node, unless};

use crate::Result;

/// The children of a node that need not exist.
pub(crate) async fn children_or_none(zk: &Curator, path: &str) -> Result<Vec<String>> {
    let children = unless(ErrorKind::NoNode, zk.children(path).await)?;
    Ok(children.map(|children| children.names).unwrap_or_default())
}

/// A node as it is stored, if it exists.
pub(crate) async fn get_or_none(zk: &Curator, path: &str) -> Result<Option<Node>> {
    Ok(unless(ErrorKind::NoNode, zk.get(path).uncompressed().await)?)
}

/// Like [`get_or_none`], but the result includes every write that ended before this call.
pub(crate) async fn get_fresh(zk: &Curator, path: &str) -> Result<Option<Node>> {
    fresh(zk, || get_or_none(zk, path)).await
}

/// Runs `read` after a quorum sync, because this client's server may lag behind the server that
/// another client has written through.
pub(crate) async fn fresh<T, F>(zk: &Curator, read: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    zk.after_sync(read).await
}
