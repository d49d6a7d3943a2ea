//! An item that a consumer has taken.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use futures::future::select_all;

use super::acks::{Acks, PendingAck};
use super::claim::Claim;
use super::store::{Store, explain_exhausted_numbers, is_name_taken};
use crate::guard::{Lost, run_while_held};
use crate::outage::until;
use crate::{
    Bytes, CreateMode, Curator, ErrorKind, EventKind, Lease, Result, Transaction, Watch, ZPath,
    Zxid, unless,
};

/// An item that is ours to work on. It leaves the queue only when it is [acknowledged](Self::ack).
///
/// If you drop it, or its session ends, it becomes free again in its old place. So it is usually
/// the next item to be taken. To let other items go first, [`requeue`](Self::requeue) it.
#[must_use = "dropping an item returns it to the queue"]
pub struct Item {
    claim: Claim,
    data: Bytes,
    lease: Lease,
    acks: Arc<Acks>,
    /// Why the claim was lost. The first reason is kept, because a loss is final.
    lost: OnceLock<Lost>,
}

impl Item {
    pub(super) async fn new(claim: Claim, data: Bytes, acks: Arc<Acks>) -> Result<Self> {
        let lease = claim.store.zk.session().lease().await?;
        Ok(Self { claim, data, lease, acks, lost: OnceLock::new() })
    }

    /// What was put.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// The item's node.
    pub fn path(&self) -> &ZPath {
        &self.claim.item
    }

    /// Its id, in an [`IdQueue`](super::IdQueue).
    pub fn id(&self) -> Option<&str> {
        self.claim.store.layout.id(self.path().name())
    }

    /// Its priority, in a [`PriorityQueue`](super::PriorityQueue).
    pub fn priority(&self) -> Option<i32> {
        self.claim.store.layout.priority(self.path().name())
    }

    /// When it fell due, in a [`DelayQueue`](super::DelayQueue).
    pub fn due(&self) -> Option<SystemTime> {
        self.claim.store.layout.due(self.path().name())
    }

    /// Whether the claim's session is provably alive. It reads the clock, so the answer is right
    /// even just after the process was paused. If somebody has deleted the claim, this shows it
    /// only after [`lost`](Self::lost) has noticed.
    pub fn is_held(&self) -> bool {
        self.time_left().is_ok()
    }

    /// How long the claim is sure to stay valid, even if the servers are not heard from again.
    ///
    /// # Errors
    /// The reason, once the item is not [held](Self::is_held).
    pub fn time_left(&self) -> Result<Duration, Lost> {
        match self.lost.get() {
            Some(lost) => Err(*lost),
            None => self.lease.time_left().map_err(|loss| *self.lost.get_or_init(|| loss.into())),
        }
    }

    /// Waits until the claim can no longer be relied on. In an outage it returns before the session
    /// can expire, and so before another consumer can get the item.
    ///
    /// # Cancel safety
    /// Dropping the future leaves no watch.
    pub async fn lost(&self) -> Lost {
        if let Some(lost) = self.lost.get() {
            return *lost;
        }
        let zk = &self.claim.store.zk;
        let claims = self.claim.nodes.iter().map(|node| (node, Mark::Token(&self.claim.token)));
        let nodes = claims.chain([(self.path(), Mark::Czxid(self.claim.stat.czxid))]);
        let deletions = nodes.map(|(node, mark)| Box::pin(deletion(zk, node, mark)));
        let lost = tokio::select! {
            biased;
            loss = self.lease.lost() => loss.into(),
            (lost, ..) = select_all(deletions) => lost,
        };
        *self.lost.get_or_init(|| lost)
    }

    /// Runs `work`, and drops it if the claim is [`lost`](Self::lost) first.
    ///
    /// For work that returns a `Result`, use [`run_fallible`](Self::run_fallible): here its error
    /// would come back inside an `Ok`.
    ///
    /// # Errors
    /// The reason, if the claim was lost before `work` had ended.
    pub async fn run<F: IntoFuture>(&self, work: F) -> Result<F::Output, Lost> {
        run_while_held(work, || self.time_left(), self.lost()).await
    }

    /// As [`run`](Self::run), for work that can fail. The result is `Ok` only if `work` has
    /// succeeded while the item was held, which is when to [acknowledge](Self::ack) it.
    ///
    /// # Errors
    /// That of `work`, or the loss of the claim.
    pub async fn run_fallible<T, E: From<Lost>>(
        &self,
        work: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.run(work).await?
    }

    /// Removes the item from the queue, exactly once even if a reply is lost.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`] if the claim no longer existed, so another consumer gets the item
    /// or has already had it. After any other error the item returns to the queue. If the error's
    /// [outcome](crate::Error::outcome) is unknown, the item may have been removed instead.
    ///
    /// If somebody deletes the claim by hand and another consumer takes the item, this can miss
    /// the change: in the claim's first second, or while the call is under way. It then removes the
    /// item, and the other consumer gets `GuardLost`.
    ///
    /// # Cancel safety
    /// The item is removed or returns to the queue.
    pub async fn ack(self) -> Result<()> {
        self.ack_with(|transaction| transaction).await
    }

    /// Starts to [acknowledge](Self::ack) the item, and returns at once so that the consumer can take
    /// the next one. Acknowledgements that a consumer makes in quick succession share a transaction.
    ///
    /// ```
    /// # use curator_recipes::{Curator, queues::FifoQueue};
    /// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
    /// # let queue = FifoQueue::new(&zk, "/queues/mail")?;
    /// # queue.put_all(["hello"; 100]).await?;
    /// let mut consumer = queue.consumer();
    /// for _ in 0..100 {
    ///     let item = consumer.take().await?;
    ///     println!("{:?}", item.data());
    ///     item.ack_in_background();
    /// }
    /// zk.close().await; // waits up to 5 s for the acknowledgements
    /// # Ok(())
    /// # }
    /// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
    /// ```
    ///
    /// The item stays claimed until it has been removed. If the process dies or the session expires
    /// before that, the item is delivered again. The errors are those of `ack`.
    ///
    /// Await the result to know that the item is gone. If you drop the result instead, an error goes
    /// to the log and to [`background_errors`](Curator::background_errors).
    pub fn ack_in_background(mut self) -> PendingAck {
        self.distrust_if_lost();
        self.acks.send(self.claim)
    }

    /// As [`ack`](Self::ack), in one transaction with the writes that `writes` adds. However often
    /// the item is delivered, they are applied once.
    pub async fn ack_with(mut self, writes: impl FnOnce(Transaction) -> Transaction) -> Result<()> {
        let deadline = self.claim.store.zk.default_deadline();
        self.distrust_if_lost();
        self.claim.check_still_ours(deadline).await?;
        self.claim.finish(|transaction| writes(transaction.deadline(deadline))).await
    }

    /// Makes the acknowledgement read the claim's token, if a loss has been noticed.
    fn distrust_if_lost(&mut self) {
        if self.lost.get().is_some() {
            self.claim.made = None;
        }
    }

    /// Moves the item to the back of the queue, or behind the items of the same priority or due
    /// time. It keeps its id, priority or due time.
    ///
    /// # Errors
    /// Those of [`ack`](Self::ack). Whatever happens, the item is neither lost nor duplicated.
    pub async fn requeue(self) -> Result<()> {
        let Store { path, layout, .. } = &self.claim.store;
        let stem = path.child(layout.stem(self.path().name()))?;
        let data = layout.pack(self.data.clone())?;
        let moved = self.ack_with(|tx| tx.create_as(stem, data, CreateMode::PersistentSequential));
        moved.await.map_err(explain_exhausted_numbers)
    }

    /// Gives the item back, as dropping it does, and waits until it is free.
    ///
    /// # Errors
    /// If the client closes first, or the server refuses. In an outage, [`ErrorKind::Timeout`] at
    /// the client's [brief deadline](Curator::brief_deadline); the release then goes on.
    ///
    /// # Cancel safety
    /// The release goes on in the background.
    pub async fn release(mut self) -> Result<()> {
        let (deadline, released) = (self.claim.store.zk.brief_deadline(), self.claim.release());
        until(deadline, self.path(), released).await
    }

    /// Removes the item and then returns its data; `None` if the claim no longer existed. The
    /// removal runs to its end in the background. If the caller has gone by then, [`Removed`] puts
    /// the item back.
    pub(super) async fn pop(self) -> Result<Option<Bytes>> {
        let Self { mut claim, data, .. } = self;
        let removed = claim.store.zk.clone().in_background(|zk| {
            claim.store.zk = zk;
            async move {
                claim.finish(|transaction| transaction).await?;
                let store = claim.store.on(claim.store.zk.unpinned());
                Ok(Removed { store, item: claim.item.clone(), data: Some(data) })
            }
        });
        match removed.await {
            Err(error) if error.kind() == ErrorKind::GuardLost && !error.may_have_written() => {
                Ok(None)
            }
            removed => Ok(removed?.data.take()),
        }
    }
}

impl fmt::Debug for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Item").field("path", self.path()).field("is_held", &self.is_held()).finish()
    }
}

/// What distinguishes our node from a later one of the same name.
#[derive(Clone, Copy)]
enum Mark<'a> {
    Czxid(Zxid),
    Token(&'a Bytes),
}

/// Sets a watch on `node`. `None` if the node is gone, or does not have `mark`.
async fn watch_if_ours(zk: &Curator, node: &ZPath, mark: Mark<'_>) -> Result<Option<Watch>> {
    Ok(match mark {
        Mark::Czxid(czxid) => {
            let (stat, watch) = zk.exists(node).watched().await?;
            stat.filter(|stat| stat.czxid == czxid).map(|_| watch)
        }
        Mark::Token(token) => {
            let found = unless(ErrorKind::NoNode, zk.get(node).uncompressed().watched().await)?;
            found.filter(|(found, _)| found.data == *token).map(|(_, watch)| watch)
        }
    })
}

/// Waits until `node` is deleted or replaced, or can no longer be watched in the session of `zk`.
async fn deletion(zk: &Curator, node: &ZPath, mark: Mark<'_>) -> Lost {
    let is_deleted = async || -> Result<bool> {
        let Some(change) = watch_if_ours(zk, node, mark).await? else { return Ok(true) };
        let change = zk.watch_deadline().run(change).await.transpose()?;
        Ok(change.is_some_and(|change| change.kind == EventKind::Deleted))
    };
    let mut outage = zk.outage();
    let error = loop {
        match is_deleted().await {
            Ok(true) => return Lost::NodeDeleted,
            Ok(false) => {}
            Err(error) => {
                if let Err(error) = outage.wait(error).await {
                    break error;
                }
            }
        }
    };
    zk.session().end_reason().map(Lost::SessionEnded).unwrap_or_else(|| {
        zk.report_background_error(error);
        Lost::Unwatchable
    })
}

/// An item that has left the queue. Unless its data is taken, dropping it puts it back.
struct Removed {
    store: Store,
    item: ZPath,
    data: Option<Bytes>,
}

impl Drop for Removed {
    fn drop(&mut self) {
        if let Some(data) = self.data.take() {
            let item = self.item.clone();
            drop(self.store.zk.in_background(|zk| put_back(self.store.on(zk), item, data)));
        }
    }
}

async fn put_back(store: Store, item: ZPath, data: Bytes) -> Result<()> {
    let (mut path, data) = (item.to_string(), store.layout.pack(data)?);
    let mut outage = store.zk.outage();
    loop {
        match store.receipts.commit(store.zk.transaction().create(&path, data.clone())).await {
            Err(error) if is_name_taken(&error) => path.push('_'),
            Err(error) if error.kind() == ErrorKind::NoNode => store.make(&store.path).await?,
            // Producers have filled the quota again. Ours is the only copy of the item, so we keep
            // trying.
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                outage.pause().await.map_err(|_| error)?;
            }
            result => return result,
        }
    }
}
