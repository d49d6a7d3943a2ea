//! A contender's place in a queue, and its wait for its turn.

use futures::FutureExt;
use futures::future::{OptionFuture, try_join_all};

use super::contend::{Contender, Grant, IfBusy, Miss, Role};
use crate::crowd::names::NodeKind;
use crate::crowd::{Membership, QueueNode};
use crate::guard::{OwnedNode, next_event};
use crate::{ErrorKind, EventKind, Lease, Result, Stat, unless};

/// A node in the queue, which may not hold yet.
pub(super) struct Ticket {
    pub(super) contender: Contender,
    pub(super) node: OwnedNode,
    pub(super) membership: Membership,
    /// It is set only if our node was created or seen after the write that proved the lease.
    pub(super) lease: Option<Lease>,
    /// Whether the nodes ahead have been read since the contender last woke.
    pub(super) is_fresh: bool,
    /// Whether the latest read was the listing that was sent with the contender's create.
    pub(super) has_listed: bool,
}

impl Ticket {
    pub(super) async fn into_grant(mut self, if_busy: IfBusy) -> Result<Grant, Miss> {
        let Some(lease) = self.turn(if_busy).await? else {
            Box::pin(self.node.delete()).await?;
            return Err(Miss::Busy);
        };
        Ok(Grant { nodes: vec![self.into_node()], lease })
    }

    pub(super) fn into_node(self) -> OwnedNode {
        // A guarded transaction may use the node as its write slot, which sets the node's data
        // again. Two kinds of node must not be used so. A Java latch that waits for a latch's node
        // misses its turn if that node is written to. And a publisher's node holds a value that
        // would be overwritten.
        let is_spare_slot =
            self.membership.node.kind != NodeKind::Latch && self.contender.role != Role::Publisher;
        let node = self.node.with_membership(self.membership);
        if is_spare_slot { node } else { node.never_a_write_slot() }
    }

    /// Waits until nobody is in the way, and returns the lease. With [`IfBusy::GiveUp`] it returns
    /// `None` instead of waiting. In either case the node keeps its place.
    pub(super) async fn turn(&mut self, if_busy: IfBusy) -> Result<Option<Lease>, Miss> {
        match self.lease_if_clear()? {
            Some(lease) => Ok(Some(lease)),
            // The box keeps the future of a free lock small, which makes it cheaper to move.
            None => Box::pin(self.wait_for_turn(if_busy)).await,
        }
    }

    /// The lease, if the contender holds now. Otherwise the lease is dropped, because it costs
    /// heartbeats for which a waiter has no use.
    fn lease_if_clear(&mut self) -> Result<Option<Lease>, Miss> {
        let lease = self.lease.take().filter(Lease::is_held);
        let (line, own) = (self.membership.crowd.line(), &self.membership.node);
        if !line.contains(own) {
            return Err(Miss::Displaced);
        }
        Ok(lease.filter(|_| line.is_clear(own)))
    }

    async fn wait_for_turn(&mut self, if_busy: IfBusy) -> Result<Option<Lease>, Miss> {
        loop {
            if let Some(lease) = self.lease_if_clear()? {
                return Ok(Some(lease));
            }
            match (self.obstacle(), if_busy) {
                (None, _) => self.refresh().await?,
                (Some(obstacle), IfBusy::Wait) => self.until_gone(&obstacle).await?,
                (Some(obstacle), IfBusy::GiveUp) => {
                    if self.has_listed || self.read(&obstacle)?.await? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    /// The node to wait for. `None` means that the way is clear, or that only a read can tell.
    fn obstacle(&self) -> Option<QueueNode> {
        let (line, own) = (self.membership.crowd.line(), &self.membership.node);
        if self.is_fresh { line.obstacle(own) } else { line.neighbour(own) }
    }

    /// Waits for the nodes that are known to be in the way. Returns whether the last of them was
    /// directly ahead of ours. The contender is then first, unless that node's owner gave up its
    /// wait; [`is_first`](Self::is_first) finds out which.
    pub(super) async fn wait_for_known_nodes(&mut self) -> Result<bool> {
        let mut was_directly_ahead = false;
        while let Some(obstacle) = self.obstacle() {
            was_directly_ahead = {
                let (line, own) = (self.membership.crowd.line(), &self.membership.node);
                line.covers(own) && line.obstacle(own).as_ref() == Some(&obstacle)
            };
            self.lease = None;
            self.until_gone(&obstacle).await?;
        }
        Ok(was_directly_ahead)
    }

    /// Reads the queue, and returns whether nobody is in the way.
    pub(super) async fn is_first(&mut self) -> Result<bool, Miss> {
        self.refresh().await?;
        Ok(self.lease_if_clear()?.is_some())
    }

    /// Takes a lease, and reads our own node and whichever nodes may be in its way.
    async fn refresh(&mut self) -> Result<(), Miss> {
        let (Contender { zk, path, .. }, Membership { crowd, node: own, .. }) =
            (&self.contender, &self.membership);
        let send = || {
            let nodes = crowd.line().to_read(own);
            let (listing, is_new) = nodes.is_none().then(|| crowd.list(zk, path)).unzip();
            // A listing that another contender has sent may be older than our lease. We then read
            // our own node separately.
            let shows_own = is_new == Some(true);
            let nodes = nodes.iter().flatten().chain((!shows_own).then_some(own));
            let reads = nodes.map(|node| self.read(node)).collect::<Result<Vec<_>>>()?;
            Ok(async move {
                match OptionFuture::from(listing).await.transpose()? {
                    Some(Some(listed)) => crowd.line().list(&listed),
                    Some(None) if shows_own => crowd.line().read(own, None),
                    _ => {}
                }
                try_join_all(reads).await.map(drop)
            })
        };
        let (lease, ()) = self.contender.leased(send).await?;
        let is_covered = crowd.line().covers(own);
        (self.lease, self.is_fresh, self.has_listed) = (Some(lease), is_covered, false);
        Ok(())
    }

    /// Queues a read of one node. The future notes the answer, and says whether the node exists.
    fn read(
        &self,
        node: &QueueNode,
    ) -> Result<impl Future<Output = Result<bool>> + Send + use<'_>> {
        let (Contender { zk, path, .. }, node) = (&self.contender, node.clone());
        let read = zk.exists(path.child(&node.name)?).patient().send();
        Ok(read.map(move |stat| stat.map(|stat| self.note(&node, stat))))
    }

    fn note(&self, node: &QueueNode, stat: Option<Stat>) -> bool {
        self.membership.crowd.line().read(node, stat);
        stat.is_some()
    }

    /// Waits until the node `obstacle` is deleted. It watches with `get`, because `exists` would
    /// leave a watch on the server if the node has just gone.
    async fn until_gone(&mut self, obstacle: &QueueNode) -> Result<()> {
        let (zk, node) = (&self.contender.zk, self.contender.path.child(&obstacle.name)?);
        loop {
            // Waiters that came together also renew their watches together, so this is limited like
            // their creates.
            let room = self.membership.crowd.room().await;
            let read = zk.get(&node).uncompressed().watched().patient().await;
            drop(room);
            let Some((_, watch)) = unless(ErrorKind::NoNode, read)? else { break };
            if next_event(zk, watch).await == Some(EventKind::Deleted) {
                break;
            }
        }
        self.note(obstacle, None);
        (self.is_fresh, self.has_listed) = (false, false);
        Ok(())
    }
}
