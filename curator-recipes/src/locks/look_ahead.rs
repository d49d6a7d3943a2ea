//! Hands a busy mutex to the next waiter in one round trip, where an ordinary wait takes two.
//!
//! An ordinary waiter watches the node just ahead of its own. When that node goes, the waiter must
//! read the queue again: an earlier node may still be there, or its own may have been deleted. The
//! lock stands idle during that read.
//!
//! A waiter that *looks ahead* does this read one turn earlier:
//!
//! 1. It waits for the node that is two places ahead, which must go before it can hold anyway.
//! 2. It then sends together: a watch on the node just ahead, a watch on its own node, and a listing
//!    if there were further nodes ahead.
//! 3. When the node just ahead goes, it holds without another request.
//!
//! # Why step 3 is safe
//! The [rule for a grant](super::queue) asks for a read of our own node after the write that proved
//! the lease. A watch that has not fired shows the same. On one connection, the server sends events
//! and replies in the order of the changes. So if our node had been deleted before that write, or
//! before the node ahead, its event would have arrived by now. A reconnect breaks that order,
//! because the server then fires the missed watches in any order.
//!
//! So the waiter skips the read only if its watch is silent, the connection has stayed up, and a lease
//! is available without a request. In every other case it goes on as an ordinary waiter.
//!
//! # When it is used
//! It costs two more requests a turn, and each release wakes two waiters instead of one. So a
//! contender looks ahead only if it is its session's only one at the path, and if its handle's
//! [`Pace`](super::pace::Pace) shows a busy lock behind a real network.

use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::ticket::Ticket;
use crate::crowd::QueueNode;
use crate::crowd::names::NodeKind;
use crate::guard::next_event;
use crate::{ErrorKind, EventKind, Result, unless};

impl Ticket {
    /// Waits as the [module](self) describes, if that suits this contender, and says whether it did.
    /// It grants nothing by itself: it only updates the line and the ticket's lease.
    pub(super) async fn look_ahead(&mut self) -> Result<bool> {
        let (crowd, own) = (&self.membership.crowd, &self.membership.node);
        let is_suitable = own.kind == NodeKind::Mutex && self.is_fresh && crowd.has_one_member();
        if !is_suitable || !self.contender.pace.favours_looking_ahead() {
            return Ok(false);
        }
        let ahead = crowd.line().nearest_ahead(own, 3);
        let Some(nearest) = ahead.first() else { return Ok(false) };
        if let Some(second) = ahead.get(1) {
            self.until_gone(second).await?;
        }
        self.wait_as_next(nearest, ahead.len() > 2).await?;
        Ok(true)
    }

    /// Steps 2 and 3.
    async fn wait_as_next(&mut self, nearest: &QueueNode, lists: bool) -> Result<()> {
        let (zk, path, own) = (&self.contender.zk, &self.contender.path, &self.membership.node);
        (self.is_fresh, self.has_listed) = (false, false);
        // The first item is the present state. Any further one means that the connection broke.
        let mut state_changes = zk.connection_states().skip(1);
        let ahead = zk.get(path.child(&nearest.name)?).uncompressed().watched().patient().send();
        let own_node = zk.exists(self.node.path()).watched().patient().send();
        let listing = OptionFuture::from(lists.then(|| self.contender.read_path(true)));

        let sent = Instant::now();
        let ahead = unless(ErrorKind::NoNode, ahead.await)?;
        self.contender.pace.note_read(sent.elapsed());
        let (own_stat, mut own_watch) = own_node.await?;
        if let Some(listed) = listing.await.transpose()?.flatten() {
            self.membership.crowd.line().list(&listed);
        }
        if !self.note(own, own_stat) {
            return Ok(());
        }
        if let Some((_, watch)) = ahead
            && next_event(zk, watch).await != Some(EventKind::Deleted)
        {
            return Ok(());
        }
        self.note(nearest, None);
        // The lease is taken first, so that the two checks come after the write that proved it.
        let lease = self.contender.lease_at_hand();
        if (&mut own_watch).now_or_never().is_none()
            && state_changes.next().now_or_never().is_none()
        {
            (self.lease, self.membership.own_watch) = (lease, Some(Box::new(own_watch)));
        }
        Ok(())
    }
}
