//! Parents that last only while they are in use, unless somebody stores something in them.
//!
//! ZooKeeper's container nodes do not suit recipes. The server deletes a container even if it holds
//! data, and it deletes only 10,000 of them a minute. So recipes make persistent parents, and
//! clients delete those themselves.
//!
//! # How it works
//! 1. **Making.** One transaction creates the node and sets its data to be empty. The node is then
//!    at version 1, with `mzxid` equal to `czxid`. This *mark* is lost on any later write,
//!    whichever client or library sends it.
//! 2. **Tidying** (`tidy.rs`). A recipe that has deleted a child reports the parent. Once the
//!    client has not used that path for half a second, it deletes the parent if that is marked and
//!    has no children. It then tries the next ancestor.
//! 3. **Sweeping** (`sweep.rs`). A client that makes a temporary node also looks at the node's
//!    siblings, and deletes those that crashed clients have left.
//!
//! # Invariants
//! - Only a node that was read with the mark is deleted, and the server refuses the deletion if the
//!   node has been written to or has had a child since.
//! - Deleting an unused temporary node is always safe: whoever needs it makes it again.
//! - What a client remembers of paths is a hint that saves requests. Nothing relies on it.

mod sweep;
mod tidy;

use futures::{FutureExt, StreamExt};
use hashbrown::HashSet;
use parking_lot::Mutex;
pub(crate) use sweep::sweep_beside;

use crate::{
    Acl, Bytes, ConnectionState, CreateMode, Curator, NewNode, Op, OpResult, Reply, Result, Stat,
    Version, ZPath,
};

/// The version of a temporary node.
pub(crate) const MARKED: Version = Version::Exactly(1);

/// Whether a node was made as a [temporary parent](crate::ops::Create::with_temporary_parents), and
/// neither its data nor its ACL has been set since.
pub fn is_temporary(stat: &Stat) -> bool {
    Version::Exactly(stat.version) == MARKED
        && stat.mzxid == stat.czxid
        && (stat.data_length, stat.aversion, stat.ephemeral_owner) == (0, 0, None)
}

/// The transaction that makes a temporary node.
pub(crate) fn make_ops(path: &ZPath, acl: Vec<Acl>) -> Result<Vec<Op>> {
    let mut node = NewNode::new(path, CreateMode::Persistent)?;
    node.acl = acl;
    Ok(vec![Op::Create(node), Op::Set(path.clone(), Bytes::new(), Version::Any)])
}

/// What one client knows of temporary nodes. Its paths include the namespace.
#[derive(Default)]
pub(crate) struct Temporaries {
    /// Parents that probably exist.
    known: Mutex<HashSet<ZPath>>,
    unused: tidy::Unused,
    sweeps: sweep::Sweeps,
}

impl Temporaries {
    /// The most parents that a client remembers.
    const MEMORY: usize = 10_000;

    /// Which of `folder` and its ancestors may be missing, from the top down. The caller is about
    /// to make them, so they are remembered as existing.
    fn unknown_levels(&self, folder: &ZPath) -> Vec<ZPath> {
        let mut known = self.known.lock();
        if known.contains(folder) {
            return Vec::new();
        }
        if known.len() >= Self::MEMORY {
            known.clear();
        }
        let levels = std::iter::successors(Some(folder.clone()), ZPath::parent);
        let mut unknown: Vec<_> =
            levels.take_while(|level| !level.is_root() && known.insert(level.clone())).collect();
        unknown.reverse();
        unknown
    }
}

/// The requests that make a node's parents. They are sent just ahead of the node's create, so that
/// all share one round trip. If this is dropped without a call to [`keep`](Self::keep), the parents
/// are tidied away.
pub(crate) struct ParentRequests {
    zk: Curator,
    /// `None` once the node exists.
    folder: Option<ZPath>,
    sent: Vec<(ZPath, Reply<Vec<OpResult>>)>,
}

impl ParentRequests {
    /// Queues a request for each level of `folder` that the client does not know to exist. Their
    /// failures are ignored: if a level is still missing, the create says so.
    pub(crate) fn start(zk: &Curator, folder: ZPath, acl: Option<&Vec<Acl>>) -> Result<Self> {
        let (temporaries, whole_path) = (&zk.shared().temporaries, zk.namespace().join(&folder));
        temporaries.unused.postpone(&whole_path);
        let mut work = Self { zk: zk.clone(), folder: Some(folder), sent: Vec::new() };
        for level in temporaries.unknown_levels(&whole_path) {
            let whole = zk.in_namespace(ZPath::root());
            let acl = acl.filter(|_| !zk.namespace().is_within(&level)).cloned();
            let ops = make_ops(&level, acl.unwrap_or_else(|| whole.default_acl(&level)))?;
            work.sent.push((level, whole.session().multi(ops)));
        }
        Ok(work)
    }

    /// Notes that the node has been created, so the earlier requests have been answered too.
    pub(crate) fn keep(mut self) {
        self.folder = None;
        let is_made = |reply: &mut Reply<_>| matches!(reply.now_or_never(), Some(Ok(_)));
        let mut sent = self.sent.iter_mut();
        if let Some(top) = sent.find_map(|(level, reply)| is_made(reply).then_some(level)) {
            sweep_beside(&self.zk, top);
        }
    }
}

impl Drop for ParentRequests {
    fn drop(&mut self) {
        if let Some(folder) = &self.folder {
            drop(self.zk.tidy(folder));
        }
    }
}

/// Runs `job` in the background, on a view that has no namespace and is not pinned. Unlike other
/// clean-up, the job is dropped if the client closes during an outage, because another client's
/// sweep can do its work later.
fn in_background<F>(zk: &Curator, job: impl FnOnce(Curator) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    drop(zk.unpinned().in_namespace(ZPath::root()).in_background(|zk| {
        let job = job(zk.clone());
        async move {
            // The first poll may come from a `Drop` outside any runtime, which has no timer.
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                () = closing_without_a_server(&zk) => {}
                () = job => {}
            }
            Ok(())
        }
    }));
}

async fn closing_without_a_server(zk: &Curator) {
    tokio::select! {
        biased;
        () = zk.closing() => {}
        () = zk.client().closed() => return,
    }
    let mut states = zk.connection_states();
    while zk.connection_state().is_some_and(ConnectionState::is_connected)
        && states.next().await.is_some()
    {}
}
