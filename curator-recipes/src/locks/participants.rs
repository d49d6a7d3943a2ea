//! Who holds a path and who waits for it.

use std::borrow::Cow;

use futures::{StreamExt, stream};

use super::semaphore::{GATE, PERMITS};
use crate::crowd::names::{NodeKind, ParsedName, group_size};
use crate::guard::REVOKE_MESSAGE;
use crate::ops::Get;
use crate::{Bytes, Curator, Deadline, ErrorKind, Receipts, Result, Stat, ZPath, unless};

/// A holder of a lock, a permit or a leadership, or a waiter for one, as the servers saw it.
///
/// It may be out of date at once. Only a [`Guard`](super::Guard) says that this process holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Participant {
    /// Its node.
    pub node: ZPath,
    /// What it asks for.
    pub kind: NodeKind,
    /// Whether it holds or leads. Otherwise it waits.
    #[doc(alias = "isLeader")]
    pub is_holder: bool,
    /// What its node says. Unless the recipe or its client was given something else, that is
    /// `<process id>@<host>` for us and an IP address for Java.
    pub data: Bytes,
    /// The node's metadata, with its session and the time at which it queued. For an exclusive
    /// holder, `czxid` is its fencing token.
    pub stat: Stat,
}

impl Participant {
    /// The [`data`](Self::data) as text. It was written by another process.
    pub fn id(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.data)
    }
}

/// The holders and then the waiters of the lock, semaphore or election at `path`, of whatever kind.
///
/// A missing path has none. A semaphore has one participant for each permit that is held or is
/// wanted by the first waiter, and one for each further waiter. For a moment before the first
/// waiter has created its nodes, the newest permits that its session holds can be shown as waiting.
///
/// # Errors
/// Those of any read, within the client's operation timeout.
pub async fn participants(zk: &Curator, path: impl AsRef<str>) -> Result<Vec<Participant>> {
    let (path, deadline) = (ZPath::new(path.as_ref())?, zk.default_deadline());
    let listing = zk.after_sync(|| QueueListing::fetch(zk, &path, deadline)).await?;
    let is_semaphore = listing.names.iter().any(|name| name == PERMITS);
    let mut found = listing.read(zk, deadline).await?;
    if is_semaphore {
        found.extend(of_semaphore(zk, &path, deadline).await?);
    }
    found.sort_by_key(|participant| !participant.is_holder);
    Ok(found)
}

/// The participants of a semaphore. Its limit is stored nowhere, so we cannot count which permits
/// are held.
///
/// But a contender keeps the semaphore's gate until its permits are within the limit. So the only
/// permits that wait are those that the gate's holder created after it queued. Other tasks of the
/// same session may have created permits in that time too, so only the newest group counts as
/// waiting.
async fn of_semaphore(zk: &Curator, path: &ZPath, deadline: Deadline) -> Result<Vec<Participant>> {
    let read = async |name| {
        QueueListing::fetch(zk, &path.child(name)?, deadline).await?.read(zk, deadline).await
    };
    let (mut found, at_gate) = (read(PERMITS).await?, read(GATE).await?);
    let waits = |permit: &Participant| {
        at_gate.first().is_some_and(|first| {
            first.stat.ephemeral_owner == permit.stat.ephemeral_owner
                && first.stat.czxid < permit.stat.czxid
        })
    };
    let group = found.last().map_or(0, |newest| group_size(newest.node.name()));
    for (newer, permit) in found.iter_mut().rev().enumerate() {
        permit.is_holder = newer >= group || !waits(permit);
    }
    let already_listed = usize::from(found.iter().any(|permit| !permit.is_holder));
    let waiter = |waiter| Participant { kind: NodeKind::Permit, is_holder: false, ..waiter };
    found.extend(at_gate.into_iter().skip(already_listed).map(waiter));
    Ok(found)
}

/// Asks the holder of `node`, such as a [`Participant::node`], to release it, and says whether the
/// node was there. The request replaces the node's data.
///
/// Nothing is forced. A Rust holder hears of it through
/// [`revocation_requested`](super::Guard::revocation_requested), and a Java one if it is revocable.
///
/// # Errors
/// Those of any write.
#[doc(alias = "Revoker", alias = "attemptRevoke")]
pub async fn revoke(zk: &Curator, node: impl AsRef<str>) -> Result<bool> {
    let receipts = receipts_outside_queue(&ZPath::new(node.as_ref())?)?;
    let set = zk.set(node, REVOKE_MESSAGE).idempotent().receipts(&receipts);
    Ok(unless(ErrorKind::NoNode, set.await)?.is_some())
}

/// Where an exactly-once write to a contender's `node` keeps its write slot. The slot must not be a
/// sibling of the node, because other clients would take it for a contender.
pub(super) fn receipts_outside_queue(node: &ZPath) -> Result<Receipts> {
    Receipts::near(&node.parent().unwrap_or_else(ZPath::root))
}

/// One listing of a queue.
pub(crate) struct QueueListing {
    pub(crate) path: ZPath,
    pub(crate) names: Vec<String>,
}

impl QueueListing {
    pub(crate) async fn fetch(zk: &Curator, path: &ZPath, deadline: Deadline) -> Result<Self> {
        let listed = unless(ErrorKind::NoNode, zk.children(path).deadline(deadline).await)?;
        Ok(Self {
            path: path.clone(),
            names: listed.map(|listed| listed.names).unwrap_or_default(),
        })
    }

    /// The nodes that may be contenders, first in line first.
    pub(crate) fn in_order(&self) -> Result<Vec<(ZPath, NodeKind)>> {
        let mut places: Vec<_> =
            self.names.iter().filter_map(|name| ParsedName::parse(name)).collect();
        places.sort_by_key(|place| (place.sequence, place.kind == NodeKind::Read));
        places.iter().map(|place| Ok((self.path.child(place.name)?, place.kind))).collect()
    }

    /// Reads each node of the listing. Nodes that have gone since are left out.
    async fn read(self, zk: &Curator, deadline: Deadline) -> Result<Vec<Participant>> {
        let queue = self.in_order()?;
        // ZooKeeper 3.5 has no multi-read, so each node is read by itself. Only a few reads are in
        // flight at a time, which leaves room for other calls.
        let reads: Vec<_> = queue.iter().map(|(node, _)| zk.get(node).deadline(deadline)).collect();
        let nodes: Vec<_> = stream::iter(reads).map(Get::send).buffered(64).collect().await;
        let mut found = Vec::<Participant>::new();
        for ((node, kind), read) in queue.into_iter().zip(nodes) {
            if let Some(read) = unless(ErrorKind::NoNode, read)?
                && kind.contends(read.stat)
            {
                let is_holder =
                    found.last().is_none_or(|last| last.is_holder && !kind.excludes(last.kind));
                found.push(Participant { node, kind, is_holder, data: read.data, stat: read.stat });
            }
        }
        Ok(found)
    }
}
