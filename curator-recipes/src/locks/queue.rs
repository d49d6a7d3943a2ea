//! The queue of ephemeral sequential nodes under every lock and election.
//!
//! A contender creates its node, and holds once every earlier node that excludes it has gone. What
//! is known of those nodes is kept in a [`Line`](super::line::Line), which all contenders of the
//! session share. So a turn reads only the nodes that have come between it and the turn before.
//!
//! A grant needs three things: the line is clear, a lease is valid, and our node was created or seen
//! after the write that the lease rests on. Nobody appears ahead of a node that exists, so the grant
//! stays true for as long as the node lives. That it lives is what the lease is for.

use futures::FutureExt;
use futures::future::{Either, OptionFuture, try_join_all};

use super::contend::{Contender, Grant, IfBusy, Miss, Role};
use super::crowd::{Crowd, Seat};
use super::line::Spot;
use super::names::{NodeKind, Place};
use crate::guard::{Guard, OwnedNode, Purpose, next_event};
use crate::{Children, Deadline, Error, ErrorKind, EventKind, Lease, Result, Stat, unless};

impl Contender {
    pub(crate) async fn lock(&self, kind: NodeKind, deadline: Deadline) -> Result<Guard> {
        self.wait(self.purpose(kind), deadline, |pinned, if_busy| pinned.queue(kind, if_busy)).await
    }

    pub(crate) async fn try_lock(&self, kind: NodeKind) -> Result<Option<Guard>> {
        self.try_once(self.purpose(kind), |pinned, if_busy| pinned.queue(kind, if_busy)).await
    }

    fn purpose(&self, kind: NodeKind) -> Purpose {
        match (self.role, kind) {
            (Role::Locker, NodeKind::Read) => Purpose::Read,
            (Role::Locker, NodeKind::Write) => Purpose::Write,
            (Role::Locker, _) => Purpose::Mutex,
            (Role::Candidate | Role::Publisher, _) => {
                Purpose::Leader(self.zk.namespace().join(&self.path))
            }
        }
    }

    /// Joins the queue, and returns once nobody is in the way.
    pub(super) async fn queue(self, kind: NodeKind, if_busy: IfBusy) -> Result<Grant, Miss> {
        self.join(kind).await?.into_grant(if_busy).await
    }

    /// Creates a node and reads the path, in one round trip if all goes well.
    pub(super) async fn join(self, kind: NodeKind) -> Result<Ticket, Miss> {
        self.zk.session().check_leases()?;
        let (prefix, crowd) = (self.path.child(kind.marker())?, Crowd::at(&self.zk, &self.path));
        let send = || {
            let lists = crowd.lists_on_arrival(kind);
            let created = OwnedNode::create(&self.zk, &prefix, self.data.clone());
            (lists, created, self.read_path(lists))
        };
        let (arrival, (lists, created, early)) = crowd.admit(send).await;
        let node = created.await?;
        let Some(place) = Place::parse(node.path().name()).filter(|own| own.is_orderly()) else {
            node.delete().await?;
            let detail = "the path has used up its sequence numbers; they start again once it is \
                          empty and deleted, which happens by itself if a recipe made it";
            let error = Error::not_sent(ErrorKind::Unsupported, detail);
            return Err(error.with_path(self.path.clone()).into());
        };
        let (spot, lease) = (Spot::from(place), self.lease_at_hand());
        let folder = match early.await {
            Ok(Some(folder)) if folder.stat.pzxid >= node.czxid() => Some(folder),
            // The create had to be repeated, so the read has overtaken it.
            _ => self.read_path(lists).await?,
        };
        // A path that is newer than our node has been deleted, and our node with it.
        let folder = folder.filter(|it| it.stat.czxid < node.czxid()).ok_or(Miss::Displaced)?;
        let is_covered = {
            let mut line = crowd.line();
            line.enter(spot.clone(), node.czxid(), folder.stat);
            if lists {
                line.list(&folder);
            }
            line.covers(&spot)
        };
        let seat = Seat { crowd: crowd.clone(), spot };
        match is_covered {
            true => drop(arrival),
            false => arrival.end_after_earlier_ones().await,
        }
        Ok(Ticket { contender: self, node, seat, lease, is_fresh: lists, has_listed: lists })
    }

    /// Queues a read of the path's stat, and of its children if `lists`.
    pub(super) fn read_path(
        &self,
        lists: bool,
    ) -> impl Future<Output = Result<Option<Children>>> + Send + use<> {
        if lists {
            let listed = self.zk.children(&self.path).patient().send();
            return Either::Left(listed.map(|listed| unless(ErrorKind::NoNode, listed)));
        }
        let read = self.zk.exists(&self.path).patient().send();
        Either::Right(read.map(|stat| Ok(stat?.map(|stat| Children { names: Vec::new(), stat }))))
    }

    /// A lease, if recent writes have paid for one.
    pub(super) fn lease_at_hand(&self) -> Option<Lease> {
        self.zk.session().lease().now_or_never()?.ok()
    }

    /// A lease, and the answer to reads that followed the write on which it rests. So they come from
    /// a server that has just shown that it is in the quorum. `send` queues the reads.
    pub(super) async fn leased<T, F>(&self, send: impl Fn() -> Result<F>) -> Result<(Lease, T)>
    where
        F: Future<Output = Result<T>>,
    {
        let session = self.zk.session();
        let lease = match self.lease_at_hand() {
            Some(lease) => lease,
            None => {
                let (confirmed, early) = (session.barrier(), send()?);
                if confirmed.await.is_ok()
                    && let Some(lease) = self.lease_at_hand()
                {
                    return Ok((lease, early.await?));
                }
                drop(early);
                session.lease().await?
            }
        };
        Ok((lease, send()?.await?))
    }
}

/// A node in the queue, which may not hold yet.
pub(super) struct Ticket {
    contender: Contender,
    node: OwnedNode,
    seat: Seat,
    /// Set only if the node was created or seen after the write that the lease rests on.
    lease: Option<Lease>,
    /// Whether the nodes ahead have been read since the contender last woke.
    is_fresh: bool,
    /// Whether that read was the listing which followed its own create.
    has_listed: bool,
}

impl Ticket {
    pub(super) async fn into_grant(mut self, if_busy: IfBusy) -> Result<Grant, Miss> {
        let Some(lease) = self.turn(if_busy).await? else {
            self.node.delete().await?;
            return Err(Miss::Busy);
        };
        Ok(Grant { nodes: vec![self.into_node()], lease })
    }

    pub(super) fn into_node(self) -> OwnedNode {
        // A Java latch that waits for this node would lose its watch to a write, and a published
        // value would be replaced by the id.
        let is_spare_slot =
            self.seat.spot.kind != NodeKind::Latch && self.contender.role != Role::Publisher;
        let node = self.node.seated(self.seat);
        if is_spare_slot { node } else { node.never_a_slot() }
    }

    /// Returns a lease once nobody is in the way, or `None` if it gives up. The node keeps its place.
    pub(super) async fn turn(&mut self, if_busy: IfBusy) -> Result<Option<Lease>, Miss> {
        loop {
            // A lease costs heartbeats, which a waiter has no use for.
            let lease = self.lease.take().filter(Lease::is_held);
            let obstacle = {
                let (line, own) = (self.seat.crowd.line(), &self.seat.spot);
                if !line.contains(own) {
                    return Err(Miss::Displaced);
                } else if lease.is_some() && line.is_clear(own) {
                    return Ok(lease);
                }
                drop(lease);
                if self.is_fresh { line.obstacle(own) } else { line.neighbour(own) }
            };
            match (obstacle, if_busy) {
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

    /// Takes a lease, and reads our own node and whichever nodes may be in its way.
    async fn refresh(&mut self) -> Result<(), Miss> {
        let (Contender { zk, path, .. }, Seat { crowd, spot: own }) = (&self.contender, &self.seat);
        let send = || {
            let spots = crowd.line().to_read(own);
            let (listing, is_new) = spots.is_none().then(|| crowd.list(zk, path)).unzip();
            // A listing that somebody else has sent may be older than our lease.
            let shows_own = is_new == Some(true);
            let spots = spots.iter().flatten().chain((!shows_own).then_some(own));
            let reads = spots.map(|spot| self.read(spot)).collect::<Result<Vec<_>>>()?;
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
    fn read(&self, spot: &Spot) -> Result<impl Future<Output = Result<bool>> + Send + use<'_>> {
        let (Contender { zk, path, .. }, spot) = (&self.contender, spot.clone());
        let read = zk.exists(path.child(&spot.name)?).patient().send();
        Ok(read.map(move |stat| stat.map(|stat| self.note(&spot, stat))))
    }

    fn note(&self, spot: &Spot, stat: Option<Stat>) -> bool {
        self.seat.crowd.line().read(spot, stat);
        stat.is_some()
    }

    /// Unlike `exists`, a `get` leaves no watch on a node that has just gone.
    async fn until_gone(&mut self, obstacle: &Spot) -> Result<()> {
        let (zk, node) = (&self.contender.zk, self.contender.path.child(&obstacle.name)?);
        loop {
            // Waiters that came together also renew their watches together.
            let room = self.seat.crowd.room().await;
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
