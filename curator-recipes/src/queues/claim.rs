//! The ephemeral nodes that reserve an item for one consumer.
//!
//! # How it works
//!
//! A claim is one or two ephemeral nodes, created in one transaction. Their names are the same for
//! every consumer, so the server lets only one consumer create them.
//!
//! - `<item>/claim`. A node with a child cannot be deleted, so this also keeps out Java's consumers
//!   that have no lock path. A simple queue's items get no such child, because Java's simple queue
//!   would throw an exception.
//! - `<lock path>/<item's name>`, if the queue has a lock path. Java's consumers create the same
//!   node. A simple queue always has a lock path, but Java's simple queue ignores it.
//!
//! # States
//!
//! 1. *Being made.* The transaction and a read of the item are sent together.
//! 2. *Held.* The claim's nodes exist, and hold a token that is unique to this claim.
//! 3. *Over.* One transaction has deleted the item with the claim ([`Claim::finish`]), or the claim
//!    alone has been given back ([`Claim::release`], or a drop). If the session ends first, the
//!    server deletes the nodes, and `finish` fails with `GuardLost`.
//!
//! # Invariants
//!
//! - Each write is applied exactly once, with the help of a [write slot](crate::Receipts). If an ACL
//!   or a quota allows no slot, a lost reply leaves the outcome unknown.
//! - Making a claim and giving it back run to their end in the background, even if the caller has
//!   gone. So somebody always learns whether there are nodes to delete.
//! - The data that the consumer gets is what the item held while the claim existed.
//!
//! # If somebody deletes a claim
//!
//! An operator may delete the claim of a consumer that seems stuck, and another consumer then creates
//! nodes of the same names. A transaction cannot tell those from ours. So we read the token before we
//! give a claim back, and before we acknowledge an item that we have held for [`TRUSTED_FOR`].

use std::time::Duration;

use futures::FutureExt;
use futures::future::{join, try_join, try_join_all};
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::envelope;
use super::release::{give_back, give_back_if_it_arrives};
use super::store::{CLAIM_CHILD, Store, is_name_taken};
use crate::{
    Bytes, CreateMode, Deadline, Error, ErrorKind, Node, Outcome, Result, Stat, Transaction,
    Version, Watch, ZPath, unless,
};

/// How many nodes an envelope of several items is split into at a time.
const MOST_PARTS: usize = 64;

/// For this long after making a claim, we assume that nobody has replaced it with another. Reading its
/// token costs a round trip, which matters only to a consumer that is quicker than this.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// A claim on one node of the queue. Dropping it gives the item back.
pub(super) struct Claim {
    /// Its client is pinned to the session that owns the nodes.
    pub(super) store: Store,
    pub(super) item: ZPath,
    /// The item's stat when it was read. Its `czxid` distinguishes it from a later item of the same
    /// name.
    pub(super) stat: Stat,
    /// The item's claim child, its node in the lock path, or both. Empty if there is nothing to
    /// give back.
    pub(super) nodes: Vec<ZPath>,
    /// A unique value, stored in the nodes. It distinguishes them from the nodes of another
    /// consumer in the same session.
    pub(super) token: Bytes,
    /// When the nodes were created; `None` before that, and once the claim may be lost.
    pub(super) made: Option<Instant>,
    /// The watch that the read of the item has set; `None` once it has fired.
    watch: Option<Watch>,
    /// If set, [`finish`](Self::finish) writes this to the item's node instead of deleting the
    /// node. It holds the other items of a node that a full quota kept us from splitting.
    pub(super) remainder: Option<Bytes>,
    /// Keeps the consumer from starting another take until it has received this claim, or this
    /// claim has been given back. Otherwise a take that is dropped and repeated would skip an item.
    turn: Option<OwnedMutexGuard<()>>,
}

impl Claim {
    /// A claim that has not been made yet.
    pub(super) fn new(store: Store, item: ZPath) -> Self {
        let (token, stat) = (crate::host::unique_id().into(), Stat::default());
        Self {
            store,
            item,
            stat,
            nodes: vec![],
            token,
            made: None,
            watch: None,
            remainder: None,
            turn: None,
        }
    }

    /// Claims and reads the item `name`, in one round trip. `None` if it is held or gone.
    pub(super) async fn take(
        store: &Store,
        name: &str,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Option<(Self, Bytes)>> {
        let (item, deadline) = (store.path.child(name)?, store.zk.default_deadline());
        let taken = store.zk.in_background(|zk| {
            let mut claim = Self::new(store.on(zk), item);
            claim.turn = Some(turn);
            claim.acquire(deadline)
        });
        let mut taken = taken.await?;
        if let Some((claim, _)) = &mut taken {
            (claim.store, claim.turn) = (store.clone(), None);
        }
        Ok(taken)
    }

    /// Makes the claim and reads the item. `None` if the item is held or gone. This must run in a
    /// background job, because only its end tells whether there are nodes to delete.
    pub(super) async fn acquire(mut self, deadline: Deadline) -> Result<Option<(Self, Bytes)>> {
        match self.make(deadline).await {
            Ok(Some(data)) => Ok(Some((self, data))),
            // Waiting for the release lets the consumer try this item again before a later one.
            other => self.release().await.and(other.map(|_| None)),
        }
    }

    /// Reads the item `name` without claiming it, for a `pop` under a full quota. If several
    /// consumers do this, the one whose delete succeeds gets the item. `None` if the item is held
    /// or gone.
    pub(super) async fn without_nodes(store: &Store, name: &str) -> Result<Option<(Self, Bytes)>> {
        let mut claim = Self::new(store.clone(), store.path.child(name)?);
        let read = store.zk.get(&claim.item).watched().send();
        let lock = store.lock(name)?.map(|lock| store.zk.exists(lock).send());
        let data = claim.note_read(read.await)?;
        let is_locked = match lock {
            Some(lock) => lock.await?.is_some(),
            None => false,
        };
        let is_free = !is_locked && claim.stat.num_children == 0;
        Ok(data.filter(|_| is_free).map(|data| (claim, data)))
    }

    /// Creates the nodes and reads the item. `None` if the item is held or gone.
    async fn make(&mut self, deadline: Deadline) -> Result<Option<Bytes>> {
        let store = self.store.clone();
        let child = store.claims_with_child().then(|| self.item.child(CLAIM_CHILD)).transpose()?;
        let nodes = Vec::from_iter(child.into_iter().chain(store.lock(self.item.name())?));
        let tx = store.transaction(deadline).uncompressed().check(&self.item, Version::Any);
        let tx = (nodes.iter())
            .fold(tx, |tx, node| tx.create_as(node, self.token.clone(), CreateMode::Ephemeral));
        let get = store.zk.get(&self.item).watched();
        loop {
            let (made, read) =
                join(store.receipts.commit(tx.clone()), get.clone().into_future()).await;
            let Err(error) = made else {
                (self.nodes, self.made) = (nodes, Some(Instant::now()));
                // The read may have overtaken the claim, if the claim had to wait for a write slot
                // or was sent again. If the item has changed since that read, it is read again.
                return match self.note_read(read)? {
                    Some(data) if self.is_unchanged() => Ok(Some(data)),
                    _ => self.note_read(get.await),
                };
            };
            match (error.kind(), error.operation(), &store.lock_path) {
                _ if error.may_have_written() => {
                    // The reply was lost, and there was no write slot or no time to check it. So we
                    // look at the nodes themselves, and give back any that are ours.
                    store.zk.sync(&store.path).await?;
                    let (item, token) = (self.item.clone(), self.token.clone());
                    if !give_back(&store, &nodes, &token).await? {
                        drop(store.zk.in_background(|zk| {
                            give_back_if_it_arrives(store.on(zk), item, nodes, token)
                        }));
                    }
                    return Err(error);
                }
                (ErrorKind::NoNode, Some(1..), Some(folder)) => store.make(folder).await?,
                (ErrorKind::NoNode | ErrorKind::NodeExists, ..) => return Ok(None),
                (ErrorKind::TooLarge { .. }, ..) => {
                    let advice = "each held item has a claim, so acknowledge or release some";
                    return Err(error
                        .with_operation(None)
                        .with_path(store.path)
                        .with_detail(advice));
                }
                _ => return Err(error),
            }
        }
    }

    /// Keeps the stat and the watch of a read, and returns the item's data; `None` if the item is
    /// gone.
    fn note_read(&mut self, read: Result<(Node, Watch)>) -> Result<Option<Bytes>> {
        let Some((node, watch)) = unless(ErrorKind::NoNode, read)? else { return Ok(None) };
        (self.stat, self.watch) = (node.stat, Some(watch));
        Ok(Some(node.data))
    }

    /// Whether the server has reported no change to the item since it was read.
    fn is_unchanged(&mut self) -> bool {
        self.watch.take_if(|watch| watch.now_or_never().is_some());
        self.watch.is_some()
    }

    /// Whether the item is unchanged, and we are connected and so would have heard of a change.
    pub(super) fn is_current(&mut self) -> bool {
        self.store.zk.connection_state().is_some_and(|it| it.is_connected()) && self.is_unchanged()
    }

    /// Deletes the item and the claim, exactly once, together with the writes that `more` adds.
    pub(super) async fn finish(
        &mut self,
        more: impl FnOnce(Transaction) -> Transaction,
    ) -> Result<()> {
        let tx = more(self.store.transaction(self.store.zk.default_deadline()));
        let removed = self.store.receipts.commit(self.add_removal(tx)).await;
        self.note_removal(removed)
    }

    /// Adds the operations that delete the claim and the item.
    pub(super) fn add_removal(&self, tx: Transaction) -> Transaction {
        let tx = self.nodes.iter().fold(tx, Transaction::delete);
        match self.remainder.clone() {
            Some(rest) => tx.compare_and_set(&self.item, rest, self.stat.version),
            None => tx.delete(&self.item),
        }
    }

    /// Takes the result of a transaction from [`add_removal`](Self::add_removal), and returns it in
    /// the terms of this claim.
    pub(super) fn note_removal(&mut self, removed: Result<()>) -> Result<()> {
        removed.map_err(|error| self.explain(error))?;
        self.nodes.clear();
        Ok(())
    }

    /// Fails if the item or the claim is gone, or if its name now belongs to another. A transaction
    /// cannot check the second case.
    pub(super) async fn check_still_ours(&mut self, deadline: Deadline) -> Result<()> {
        let is_recent = self.made.is_some_and(|made| made.elapsed() < TRUSTED_FOR);
        // An item with our claim as its child can go only if the claim goes too. So it is enough
        // that we are connected and that the item's watch has not fired.
        if is_recent && self.store.claims_with_child() && self.is_current() {
            return Ok(());
        }
        let doubted = self.nodes.iter().filter(|_| !is_recent);
        let tokens = try_join_all(Vec::from_iter(doubted.map(|it| self.check_token(it, deadline))));
        let checked = try_join(self.check_item(deadline), tokens).await;
        checked.map(drop).map_err(|error| self.explain(error.with_path(self.item.clone())))
    }

    /// Fails with `NoNode` unless the item is the one that we have read.
    ///
    /// Names are reused because sequence numbers start again after the queue's path has been
    /// deleted. That can happen to a simple queue while we hold an item, because Java's consumers
    /// delete items there without looking at claims.
    fn check_item(&self, deadline: Deadline) -> impl Future<Output = Result<()>> + use<> {
        let exists = self.store.zk.exists(&self.item).patient().deadline(deadline);
        let czxid = self.stat.czxid;
        async move { no_node_unless(exists.await?.is_some_and(|stat| stat.czxid == czxid)) }
    }

    /// Fails with `NoNode` unless `node` holds our token.
    fn check_token(
        &self,
        node: &ZPath,
        deadline: Deadline,
    ) -> impl Future<Output = Result<()>> + use<> {
        let get = self.store.zk.get(node).uncompressed().patient().deadline(deadline);
        let token = self.token.clone();
        // If an ACL hides the token from us, the transaction alone decides.
        async move {
            no_node_unless(unless(ErrorKind::NoAuth, get.await)?.is_none_or(|it| it.data == token))
        }
    }

    /// Turns an error that shows the claim to be void into [`ErrorKind::GuardLost`].
    fn explain(&self, error: Error) -> Error {
        let is_about_item = error.path() == Some(&self.item);
        let is_lost = match error.kind() {
            ErrorKind::NoNode => {
                is_about_item || error.path().is_some_and(|path| self.nodes.contains(path))
            }
            // Under a full quota: another consumer has popped one of this node's items
            // (`BadVersion`), or has claimed the item that we are popping without a claim
            // (`NotEmpty`).
            ErrorKind::BadVersion => is_about_item,
            ErrorKind::NotEmpty => is_about_item && self.nodes.is_empty(),
            other => other == ErrorKind::SessionLost,
        };
        if !is_lost {
            return error;
        }
        error.recast(ErrorKind::GuardLost).with_operation(None).with_path(self.item.clone())
    }

    /// Replaces the claimed node, which holds `items`, with smaller nodes that sort into the same
    /// place.
    ///
    /// Such a node comes from Java's `putMulti`. The alternative is to rewrite the node after each
    /// item, and then the bytes written would grow with the square of its size.
    pub(super) async fn split(&mut self, items: &[Bytes]) -> Result<()> {
        let (mut most, mut stem) = (MOST_PARTS, self.item.to_string());
        let (name, version) = (self.item.clone(), self.stat.version);
        loop {
            let parts = items.chunks(items.len().div_ceil(most).max(1)).map(envelope::encode);
            let parts = parts.collect::<Result<Vec<_>>>()?.into_iter().enumerate();
            let add =
                |tx: Transaction, (index, part)| tx.create(format!("{stem}.{index:02}"), part);
            match self.finish(|tx| parts.fold(tx.check(&name, version), add)).await {
                Err(error) if matches!(error.kind(), ErrorKind::TooLarge { .. }) && most > 2 => {
                    most /= 2;
                }
                // The parts of an earlier node with the same number are still there.
                Err(error) if is_name_taken(&error) => stem.push('_'),
                result => return result.map_err(|error| error.with_path(name)),
            }
        }
    }

    /// Starts to give the item back. The returned future only waits for the result, and can be
    /// dropped.
    pub(super) fn release(&mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        let released = (!self.nodes.is_empty()).then(|| {
            let (nodes, token) = (std::mem::take(&mut self.nodes), self.token.clone());
            let (store, turn) = (self.store.clone(), self.turn.take());
            self.store.zk.in_background(move |zk| async move {
                let _turn = turn;
                give_back(&Store { zk, ..store }, &nodes, &token).await
            })
        });
        async move {
            let Some(released) = released else { return Ok(()) };
            unless(ErrorKind::SessionLost, released.await).map(drop)
        }
    }
}

fn no_node_unless(is_there: bool) -> Result<()> {
    is_there.then_some(()).ok_or_else(|| Error::new(ErrorKind::NoNode, Outcome::NotSent))
}

impl Drop for Claim {
    fn drop(&mut self) {
        drop(self.release());
    }
}
