//! Searching and measuring a tree by its metadata. No data is read.

use futures::future::{ready, try_join_all};
use futures::stream::{BoxStream, StreamExt, TryStreamExt};

use super::in_batches;
use crate::ops::{Visit, Walk};
use crate::{Curator, Error, ErrorKind, Result, Stat, ZPath};

/// A node that [`find`] has reached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// Its path.
    pub path: ZPath,
    /// How far it is below the top.
    pub depth: usize,
    /// Its metadata, unless the server refused to give it.
    pub stat: Option<Stat>,
    /// Why its metadata or its children are left out.
    pub refusal: Option<Error>,
}

/// Each node down to `max_depth` levels below `path`, with its metadata, in the order of a
/// [walk](Curator::walk). Filter the stream to search.
pub fn find(
    zk: &Curator,
    path: impl AsRef<str>,
    max_depth: usize,
) -> BoxStream<'static, Result<Found>> {
    let found = with_stats(zk, zk.walk(path).max_depth(max_depth));
    found.try_filter(|found| ready(found.stat.is_some() || found.refusal.is_some())).boxed()
}

/// Reads the metadata of each node of `walk`. A node that was deleted meanwhile has neither a
/// `stat` nor a `refusal`.
fn with_stats(zk: &Curator, walk: Walk) -> BoxStream<'static, Result<Found>> {
    let zk = zk.clone();
    in_batches(walk.into_stream(), move |visits| {
        try_join_all(visits.into_iter().map(|Visit { path, depth, refusal, .. }| {
            let read = zk.exists(&path);
            async move {
                match read.await {
                    Ok(stat) => Ok(Found { path, depth, stat, refusal }),
                    Err(error) if error.kind() == ErrorKind::NoAuth => {
                        Ok(Found { path, depth, stat: None, refusal: Some(error) })
                    }
                    Err(error) => Err(error),
                }
            }
        }))
    })
}

/// The size of a node together with all below it, counted as a quota counts it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// The node. If it has a [`refusal`](Found::refusal), this and its ancestors' sizes are too low.
    pub node: Found,
    /// The number of nodes.
    pub nodes: u64,
    /// The bytes of their data.
    pub bytes: u64,
}

/// The usage of each node in the tree at `path`. Children come first, so the last is the whole tree's.
pub fn usage(zk: &Curator, path: impl AsRef<str>) -> BoxStream<'static, Result<Usage>> {
    // For each depth, the nodes and bytes seen so far whose parent has not been visited yet.
    let mut sums = Vec::<(u64, u64)>::new();
    let mut add = move |node: Found| {
        sums.resize(node.depth + 2, (0, 0));
        let (mut nodes, mut bytes) = sums.pop().unwrap_or_default();
        nodes += u64::from(node.stat.is_some() || node.refusal.is_some());
        bytes += node.stat.map_or(0, |stat| u64::from(stat.data_length));
        let siblings = &mut sums[node.depth];
        *siblings = (siblings.0 + nodes, siblings.1 + bytes);
        (nodes > 0).then_some(Usage { node, nodes, bytes })
    };
    let found = with_stats(zk, zk.walk(path).children_first());
    found.try_filter_map(move |node| ready(Ok(add(node)))).boxed()
}
