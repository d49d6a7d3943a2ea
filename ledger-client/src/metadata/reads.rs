//! Reads of nodes that need not exist, and reads that must not be stale.

use curator_framework::retry::NTimes;
use curator_framework::{Curator, ErrorKind, Node, unless};
use futures::FutureExt;
use futures::future::try_join;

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

/// As [`get_or_none`], with every write that ended before this call.
pub(crate) async fn get_fresh(zk: &Curator, path: &str) -> Result<Option<Node>> {
    fresh(zk, || get_or_none(zk, path)).await
}

/// Runs `read` behind a sync, as this client's server may lag behind one that another has used.
///
/// Both leave together. If the sync has to be sent again the read could overtake it, so then they
/// go one after the other.
pub(crate) async fn fresh<T, F>(zk: &Curator, read: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = zk.default_deadline();
    let sync = zk.sync("/").retry_policy(NTimes::never()).send();
    match try_join(sync, read().map(Ok)).await {
        Ok(((), found)) => found,
        Err(error) => {
            zk.outage().until(deadline).wait(error).await?;
            zk.sync("/").deadline(deadline).await?;
            read().await
        }
    }
}
