//! The queue of ephemeral sequential nodes under every lock and election.
//!
//! No contender ever appears ahead of a node that exists, except for a downgraded writer in its own
//! place. So any listing that shows our node with nobody in its way stays true, however stale, for
//! as long as the node lives. That it lives is what the lease is for.

use futures::FutureExt;

use super::contend::{Contender, Grant, IfBusy, Miss};
use super::names::{NodeKind, Place};
use crate::guard::{Guard, OwnedNode};
use crate::outage::patiently;
use crate::{Children, Deadline, Error, ErrorKind, Lease, Pending, Result, ZPath, unless};

/// The children of a path, read after the write that `lease` rests on.
pub(super) struct Listing {
    pub(super) names: Vec<String>,
    pub(super) lease: Lease,
}

pub(super) fn are_listed(nodes: &[OwnedNode], names: &[String]) -> bool {
    let is_listed = |name| names.iter().any(|listed| listed == name);
    nodes.iter().all(|node| is_listed(node.path().name()))
}

impl Contender {
    pub(crate) async fn lock(&self, kind: NodeKind, deadline: Deadline) -> Result<Guard> {
        self.wait(deadline, |pinned, if_busy| pinned.queue(kind, if_busy)).await
    }

    pub(crate) async fn try_lock(&self, kind: NodeKind) -> Result<Option<Guard>> {
        self.try_once(|pinned, if_busy| pinned.queue(kind, if_busy)).await
    }

    /// Joins the queue, and returns once nobody is in the way.
    pub(super) async fn queue(self, kind: NodeKind, if_busy: IfBusy) -> Result<Grant, Miss> {
        let (nodes, mut listing) = self.join(kind, 1).await?;
        let own = Place::parse(nodes[0].path().name()).filter(|own| own.is_orderly());
        let Some(own) = own else {
            nodes[0].delete().await?;
            let detail = "the path has used up its sequence numbers; they start again once it is \
                          empty and deleted, which the server does by itself for a container";
            return Err(Error::not_sent(ErrorKind::Unsupported, detail)
                .with_path(self.path)
                .into());
        };
        loop {
            if !are_listed(&nodes, &listing.names) {
                return Err(Miss::Displaced);
            }
            let Listing { names, lease } = listing;
            match self.nearest_obstacle(own, names).await? {
                None if lease.is_held() => return Ok(Grant { nodes, lease }),
                None => {}
                Some(_) if if_busy == IfBusy::GiveUp => {
                    nodes[0].delete().await?;
                    return Err(Miss::Busy);
                }
                Some(obstacle) => {
                    // A lease costs heartbeats, which a waiter has no use for.
                    drop(lease);
                    self.until_changed(&obstacle).await?;
                }
            }
            listing = self.list().await?;
        }
    }

    /// Creates `count` nodes and lists the path, in one round trip if all goes well.
    pub(super) async fn join(
        &self,
        kind: NodeKind,
        count: usize,
    ) -> Result<(Vec<OwnedNode>, Listing)> {
        self.zk.session().check_leases()?;
        let prefix = self.path.child(&kind.stem(count))?;
        let create = |_| OwnedNode::create(&self.zk, &prefix, self.data.clone());
        let creates: Vec<_> = (0..count).map(create).collect();
        let listed = self.send_listing();
        let mut nodes = Vec::with_capacity(count);
        for created in creates {
            nodes.push(created.await?);
        }
        // If a create had to be repeated, the listing has overtaken it and lacks its node.
        let listing = match self.after_write(listed).await {
            Some(listing) if are_listed(&nodes, &listing.names) => listing,
            _ => self.list().await?,
        };
        Ok((nodes, listing))
    }

    /// Lists the path on a server that has just shown that it is in the quorum.
    pub(super) async fn list(&self) -> Result<Listing> {
        let session = self.zk.session();
        let lease = match session.lease().now_or_never() {
            Some(lease) => lease?,
            None => {
                let (confirmed, listed) = (session.barrier(), self.send_listing());
                if confirmed.await.is_ok()
                    && let Some(listing) = self.after_write(listed).await
                {
                    return Ok(listing);
                }
                session.lease().await?
            }
        };
        let listed = unless(ErrorKind::NoNode, self.send_listing().await)?;
        Ok(Listing { names: listed.map(|listed| listed.names).unwrap_or_default(), lease })
    }

    fn send_listing(&self) -> Pending<Children> {
        patiently!(self.zk.children(&self.path)).send()
    }

    /// The answer to a listing that followed a write which has just been confirmed. That write pays
    /// for the lease, unless it took too long.
    async fn after_write(&self, listed: Pending<Children>) -> Option<Listing> {
        let lease = self.zk.session().lease().now_or_never()?.ok()?;
        Some(Listing { names: listed.await.ok()?.names, lease })
    }

    /// The last of the nodes that `own` waits for. Watching that one wakes the fewest waiters in vain.
    async fn nearest_obstacle(&self, own: Place<'_>, names: Vec<String>) -> Result<Option<ZPath>> {
        let places = names.iter().filter_map(|name| Place::parse(name));
        let (foreign, mut ahead): (Vec<_>, Vec<_>) = places
            .filter(|&other| own.waits_for(other))
            .partition(|other| other.kind == NodeKind::Foreign);
        if !foreign.is_empty() {
            let paths = foreign.iter().map(|other| self.path.child(other.name));
            let read = self.zk.get_many(paths.collect::<Result<Vec<_>>>()?).uncompressed();
            for (other, node) in foreign.into_iter().zip(patiently!(read).await?) {
                if unless(ErrorKind::NoNode, node)?
                    .is_some_and(|node| other.kind.contends(node.stat))
                {
                    ahead.push(other);
                }
            }
        }
        let nearest = ahead.into_iter().max_by_key(|other| other.sequence);
        nearest.map(|other| self.path.child(other.name)).transpose()
    }

    /// Unlike `exists`, a `get` leaves no watch on a node that has just gone.
    async fn until_changed(&self, node: &ZPath) -> Result<()> {
        let read = patiently!(self.zk.get(node).uncompressed().watched()).await;
        if let Some(changed) = unless(ErrorKind::NoNode, read)?.map(|(_, changed)| changed) {
            // If the watch has failed, the next listing says why.
            _ = changed.await;
        }
        Ok(())
    }
}
