//! The queue of ephemeral sequential nodes that every lock and election is built on.
//!
//! # How it works
//! A contender creates a node under the lock's path, and the server gives it the next sequence
//! number. The contender holds once every earlier node that excludes it has gone. Only readers do
//! not exclude each other. To release, it deletes its node.
//!
//! The contenders of one session [share](crate::crowd) a local copy of the queue, called the
//! *line*. So a turn reads only the nodes that are new since the turn before.
//!
//! # States of a contender
//! 1. **Joining** ([`Contender::join`]). It sends its create and a read of the path together.
//! 2. **Waiting** ([`Ticket`]). It watches the nearest node in its way. When that node goes, it
//!    takes a lease and reads again. A free lock skips this state, and so costs one round trip.
//! 3. **Holding** ([`Guard`]). It has its node and a lease.
//!
//! If its node is deleted or its session ends before it holds, it starts again at the back.
//!
//! # The rule for a grant
//! All three of these must be true:
//!
//! - The line shows no node in the way.
//! - We have a valid [`Lease`]. A lease is proved by a write of ours that the quorum has committed.
//! - Our node was created by that write, or a read sent after that write has shown the node. Our
//!   server had then just shown that it is part of the quorum, so its answer was not out of date.
//!
//! A waiter reads its own node *after* the node ahead has gone, although that costs a round trip.
//! A watch on its own node cannot replace the read, because silence proves nothing. If one
//! transaction deletes both nodes, the event for ours may still be on its way. And if an ACL hides
//! our node, the server sends no event at all.
//!
//! # Invariants
//! - No new contender appears ahead of a node that exists. So a grant stays true while our node
//!   lives, and the lease proves that the node has not expired.
//! - Waiters hold no lease, so they send no heartbeats.
//! - Dropping a contender in any state deletes its node and its watches.

use futures::FutureExt;
use futures::future::Either;

use super::contend::{Contender, Grant, IfBusy, Miss, Role};
use super::ticket::Ticket;
use crate::crowd::names::{NodeKind, ParsedName};
use crate::crowd::{Crowd, Membership, QueueNode};
use crate::guard::{Guard, OwnedNode, Purpose};
use crate::{Children, Deadline, Error, ErrorKind, Lease, Result, unless};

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
        let ticket = self.join(kind).await?;
        ticket.into_grant(if_busy).await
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
        let Some(place) =
            ParsedName::parse(node.path().name()).filter(|own| own.has_ordered_number())
        else {
            Box::pin(node.delete()).await?;
            let detail = "the path has used up its sequence numbers; they start again once it is \
                          empty and deleted, which happens by itself if a recipe made it";
            let error = Error::not_sent(ErrorKind::Unsupported, detail);
            return Err(error.with_path(self.path.clone()).into());
        };
        let (queued, lease) = (QueueNode::from(place), self.lease_at_hand());
        let folder = match early.await {
            Ok(Some(folder)) if folder.stat.pzxid >= node.czxid() => Some(folder),
            // The read does not reflect our node. The create had to be repeated, and so came after
            // the read.
            _ => self.read_path(lists).await?,
        };
        // If the path is newer than our node, it was deleted and made again, so our node is gone
        // too.
        let folder = folder.filter(|it| it.stat.czxid < node.czxid()).ok_or(Miss::Displaced)?;
        let is_covered = {
            let mut line = crowd.line();
            line.enter(queued.clone(), node.czxid(), folder.stat);
            if lists {
                line.list(&folder);
            }
            line.covers(&queued)
        };
        let membership = Membership { crowd: crowd.clone(), node: queued };
        match is_covered {
            true => drop(arrival),
            false => Box::pin(arrival.end_after_earlier_ones()).await,
        }
        Ok(Ticket { contender: self, node, membership, lease, is_fresh: lists, has_listed: lists })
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

    /// A lease, if one is available without a request. That is so shortly after a write, such as
    /// the create of our node, unless that write took too long.
    pub(super) fn lease_at_hand(&self) -> Option<Lease> {
        self.zk.session().lease().now_or_never()?.ok()
    }

    /// Gets a lease, and the answer to reads that were sent after the write which proved it, as the
    /// rule for a grant requires. `send` queues the reads.
    ///
    /// If the lease needs a write, the reads are sent right behind that write, so that both take
    /// one round trip.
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
