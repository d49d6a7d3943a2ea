//! The data and ACLs of a tree, read from the servers or from an export.

use std::fmt;
use std::io::BufRead;

use futures::future::{join_all, ready};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use super::format::{Entry, Reader};
use super::{BATCH_BYTES, BATCH_NODES, flatten, is_bookkeeping};
use crate::{Acl, Bytes, Curator, Error, ErrorKind, Node, Result, Stat, ZPath, unless};

/// The nodes of a tree with their data and ACLs, to be compared by [`diff`](super::diff).
///
/// It leaves out ephemeral nodes, the servers' own `/zookeeper`, and the write slots in `_receipts`.
/// A node that may not be read is an error.
pub struct Contents(pub(super) BoxStream<'static, Result<Entry>>);

impl Contents {
    /// The tree at `path`.
    pub fn of(zk: &Curator, path: impl AsRef<str>) -> Self {
        let entries = ZPath::new(path).map(|top| entries(zk.clone(), top));
        Self(stream::iter([entries]).try_flatten().boxed())
    }

    /// The tree in a file that [`export`](super::export()) wrote.
    pub fn of_export(file: impl BufRead + Send + 'static) -> Self {
        Self(stream::iter(Reader::new(file)).boxed())
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Contents").finish_non_exhaustive()
    }
}

fn entries(zk: Curator, top: ZPath) -> BoxStream<'static, Result<Entry>> {
    let paths = zk.walk(&top).into_stream().try_filter_map({
        let (zk, top) = (zk.clone(), top.clone());
        move |visit| {
            ready(match visit.refusal {
                _ if is_bookkeeping(&zk, &top, &visit.path) => Ok(None),
                Some(refusal) => Err(refusal),
                None => Ok(Some(visit.path)),
            })
        }
    });
    let batches = paths.try_chunks(BATCH_NODES).map_err(|error| error.1);
    // If a node is left out, so are its descendants. It may have been deleted and created again
    // while we read, and its new children must not appear without their parent.
    let mut left_out: Option<ZPath> = None;
    let mut keep = move |(path, stored): (ZPath, Result<Stored>)| {
        if left_out.as_ref().is_some_and(|ancestor| path.is_within(ancestor)) {
            return Ok(None);
        }
        match unless(ErrorKind::NoNode, stored)? {
            Some(Stored { data, acl, stat }) if stat.ephemeral_owner.is_none() => {
                Ok(path.relative_to(&top).map(|path| Entry { path, data, acl }))
            }
            _ if path == top => {
                let detail = "it is ephemeral, or has just been deleted";
                Err(Error::not_sent(ErrorKind::NoNode, detail).with_path(path))
            }
            _ => {
                left_out = Some(path);
                Ok(None)
            }
        }
    };
    let nodes = batches.map_ok(move |paths| fetch(&zk, paths)).try_flatten();
    nodes.try_filter_map(move |node| ready(keep(node))).boxed()
}

/// A node's data, and the ACL that it had when the data was read.
pub(super) struct Stored {
    pub(super) data: Bytes,
    pub(super) acl: Vec<Acl>,
    pub(super) stat: Stat,
}

/// A path with the ACL and metadata of its node.
type Described = (ZPath, Result<(Vec<Acl>, Stat)>);

/// Reads the nodes at `paths`, in order. All their ACLs are requested at once, and first. Those
/// replies give the size of each node's data, so the data can then be read in groups of bounded
/// size.
pub(super) fn fetch(
    zk: &Curator,
    paths: Vec<ZPath>,
) -> BoxStream<'static, Result<(ZPath, Result<Stored>)>> {
    let described = join_all(paths.into_iter().map(|path| {
        let read = zk.get_acl(&path);
        async move { (path, read.await) }
    }));
    let zk = zk.clone();
    let groups = stream::once(described).flat_map(|nodes| stream::iter(group_by_size(nodes)));
    flatten(groups.then(move |group| add_data(zk.clone(), group)))
}

fn group_by_size(nodes: Vec<Described>) -> Vec<Vec<Described>> {
    let (mut groups, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    for node in nodes {
        let size = node.1.as_ref().map_or(0, |(_, stat)| stat.data_length as usize);
        match groups.last_mut() {
            Some(group) if bytes + size <= BATCH_BYTES => {
                bytes += size;
                group.push(node);
            }
            _ => {
                bytes = size;
                groups.push(vec![node]);
            }
        }
    }
    groups
}

async fn add_data(zk: Curator, group: Vec<Described>) -> Result<Vec<(ZPath, Result<Stored>)>> {
    let present = group.iter().filter(|(_, found)| found.is_ok());
    let paths: Vec<_> = present.map(|(path, _)| path.clone()).collect();
    let mut nodes = zk.get_many(paths).uncompressed().await?.into_iter();
    let mut stored = Vec::with_capacity(group.len());
    for (path, found) in group {
        let read = match found {
            Ok(acl) => {
                let node = nodes.next().expect("there is a result for each path");
                pair(&zk, &path, acl, node).await
            }
            Err(error) => Err(error),
        };
        stored.push((path, read));
    }
    Ok(stored)
}

/// Pairs a node's data with its ACL. If the ACL changed between the two reads, both are read again.
/// Otherwise a secret that was written just after its node was protected could be exported with the
/// earlier, open ACL.
async fn pair(
    zk: &Curator,
    path: &ZPath,
    (mut acl, mut earlier): (Vec<Acl>, Stat),
    mut node: Result<Node>,
) -> Result<Stored> {
    loop {
        let Node { data, stat } = node?;
        if (stat.czxid, stat.aversion) == (earlier.czxid, earlier.aversion) {
            return Ok(Stored { data, acl, stat });
        }
        (acl, earlier) = zk.get_acl(path).await?;
        node = zk.get(path).uncompressed().await;
    }
}
