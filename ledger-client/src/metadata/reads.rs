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

/// Like [`get_or_none`], but the result includes every write that ended before this call.
pub(crate) async fn get_fresh(zk: &Curator, path: &str) -> Result<Option<Node>> {
    fresh(zk, || get_or_none(zk, path)).await
}

/// Runs `read` after a quorum sync, because this client's server may lag behind the server that
/// another client has written through.
///
/// The sync and the read are sent together, to save a round trip. If the sync had to be retried,
/// the read could overtake it. So after a failure they are sent one after the other.
pub(crate) async fn fresh<T, F>(zk: &Curator, read: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = zk.default_deadline();
    let sync = zk.sync("/").retry_policy(NTimes::never()).send();
    match try_join(sync, read().map(Ok)).await {
        Ok(((), found)) => found,
        Err(error) => {
            zk.outage().deadline(deadline).wait(error).await?;
            zk.sync("/").deadline(deadline).await?;
            read().await
        }
    }
}
