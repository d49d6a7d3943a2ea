//! The ephemeral nodes that give one consumer an item.
//!
//! Making a claim, finishing it and giving it back are each one exactly-once transaction. Making and
//! giving back run in the background to their end, so the consumer always learns whether it has
//! nodes to delete, even if its caller has gone.

use futures::FutureExt;
use futures::future::join;
use tokio::sync::OwnedMutexGuard;

use super::envelope;
use super::store::{PIN, Store, is_name_taken};
use crate::{
    Bytes, CreateMode, Deadline, Error, ErrorKind, Node, Outcome, Result, Stat, Transaction,
    Version, Watch, ZPath, pause_after_conflict, unless,
};

/// How many nodes an envelope of several items is split into at a time.
const MOST_PARTS: usize = 64;

/// A claim on one node of the queue. Dropping it gives the item back.
pub(super) struct Claim {
    /// Pinned to the session that owns the nodes.
    pub(super) store: Store,
    pub(super) item: ZPath,
    /// The item's stat when it was read. Its `czxid` tells it from a later item with its name.
    pub(super) stat: Stat,
    /// The pin, the lock or both. Empty if there is nothing to give back.
    pub(super) nodes: Vec<ZPath>,
    /// The nodes' data. It tells ours from those of another consumer in the same session.
    token: Bytes,
    /// Set by the read of the item, and `None` once it has fired.
    watch: Option<Watch>,
    /// What [`finish`](Self::finish) leaves in the item's node, in place of deleting it.
    pub(super) remainder: Option<Bytes>,
    /// Until the consumer has the claim or it has been given back, the consumer starts no other.
    turn: Option<OwnedMutexGuard<()>>,
}

impl Claim {
    /// A claim that has not been made yet.
    pub(super) fn new(store: Store, item: ZPath) -> Self {
        let (token, stat) = (crate::host::unique_id().into(), Stat::default());
        Self { store, item, stat, nodes: vec![], token, watch: None, remainder: None, turn: None }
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

    /// Reads the item `name` for a `pop` that a quota keeps from claiming it. The removal then
    /// decides who gets the item. `None` if it is held or gone.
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

    async fn make(&mut self, deadline: Deadline) -> Result<Option<Bytes>> {
        let store = self.store.clone();
        let pin = store.pins_items().then(|| self.item.child(PIN)).transpose()?;
        let nodes = Vec::from_iter(pin.into_iter().chain(store.lock(self.item.name())?));
        let tx = store.transaction(deadline).uncompressed().check(&self.item, Version::Any);
        let tx = (nodes.iter())
            .fold(tx, |tx, node| tx.create_as(node, self.token.clone(), CreateMode::Ephemeral));
        let get = store.zk.get(&self.item).watched();
        loop {
            let (made, read) =
                join(store.receipts.commit(tx.clone()), get.clone().into_future()).await;
            let Err(error) = made else {
                self.nodes = nodes;
                // The read comes before a claim that had to wait for its slot or was sent again.
                return match self.note_read(read)? {
                    Some(data) if self.is_unchanged() => Ok(Some(data)),
                    _ => self.note_read(get.await),
                };
            };
            match (error.kind(), error.operation(), &store.lock_path) {
                _ if error.may_have_written() => {
                    // There was no slot, or no time to ask it. Only the nodes can tell now.
                    store.zk.sync(&store.path).await?;
                    let (item, token) = (self.item.clone(), self.token.clone());
                    if !give_back(&store, &nodes, &token).await? {
                        drop(store.zk.in_background(|zk| hunt(store.on(zk), item, nodes, token)));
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

    /// The item's data; `None` if it is gone.
    fn note_read(&mut self, read: Result<(Node, Watch)>) -> Result<Option<Bytes>> {
        let Some((node, watch)) = unless(ErrorKind::NoNode, read)? else { return Ok(None) };
        (self.stat, self.watch) = (node.stat, Some(watch));
        Ok(Some(node.data))
    }

    /// Whether the server has reported no change to the item since it was read.
    pub(super) fn is_unchanged(&mut self) -> bool {
        self.watch.take_if(|watch| watch.now_or_never().is_some());
        self.watch.is_some()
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

    /// Fails if the item's name now belongs to another item, which no transaction can check.
    ///
    /// Numbers start again once the queue's path has been deleted. That can happen to a simple
    /// queue from which Java has taken the last item, claimed or not. A pinned item goes only if
    /// somebody deletes the claim too, so there a silent watch on a live connection is enough.
    pub(super) async fn check_item(&mut self, deadline: Deadline) -> Result<()> {
        let is_connected = self.store.zk.connection_state().is_some_and(|it| it.is_connected());
        if self.store.pins_items() && is_connected && self.is_unchanged() {
            return Ok(());
        }
        let error = match self.store.zk.exists(&self.item).patient().deadline(deadline).await {
            Ok(Some(stat)) if stat.czxid == self.stat.czxid => return Ok(()),
            Ok(_) => Error::new(ErrorKind::NoNode, Outcome::NotSent),
            Err(error) => error,
        };
        Err(self.explain(error.with_path(self.item.clone())))
    }

    /// Turns an error that shows the claim to be void into [`ErrorKind::GuardLost`].
    fn explain(&self, error: Error) -> Error {
        let is_about_item = error.path() == Some(&self.item);
        let is_lost = match error.kind() {
            ErrorKind::NoNode => {
                is_about_item || error.path().is_some_and(|path| self.nodes.contains(path))
            }
            // Another consumer has popped a part of the item, or has claimed one that we have not.
            ErrorKind::BadVersion => is_about_item,
            ErrorKind::NotEmpty => is_about_item && self.nodes.is_empty(),
            other => other == ErrorKind::SessionLost,
        };
        if !is_lost {
            return error;
        }
        error.recast(ErrorKind::GuardLost).with_operation(None).with_path(self.item.clone())
    }

    /// Replaces the claimed node, which holds `items`, by smaller ones that stand in its place.
    ///
    /// Rewriting the rest of a Java `putMulti` after each item would cost the square of its size.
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

    /// Starts to give the item back. The future only waits for that.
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

impl Drop for Claim {
    fn drop(&mut self) {
        drop(self.release());
    }
}

/// Gives back a claim whose request may still be on its way, if it arrives. It would keep the item
/// from everybody for as long as the session lives.
async fn hunt(store: Store, item: ZPath, nodes: Vec<ZPath>, token: Bytes) -> Result<()> {
    let mut outage = store.zk.outage();
    let rounds = async {
        loop {
            outage.pause().await?;
            // A claim checks its item, so it cannot arrive once that is gone.
            let is_last_look = store.zk.exists(&item).await?.is_none();
            if give_back(&store, &nodes, &token).await? || is_last_look {
                return Ok(());
            }
        }
    };
    tokio::select! {
        biased;
        () = store.zk.closing() => Ok(()),
        ended = rounds => ended,
    }
}

/// Deletes those of `nodes` that hold `token`, and says whether there were any.
async fn give_back(store: &Store, nodes: &[ZPath], token: &Bytes) -> Result<bool> {
    let (zk, mut outage) = (&store.zk, store.zk.outage());
    let _room = store.releases.acquire().await;
    let mut was_held = false;
    for node in nodes {
        while is_ours(store, node, token).await? {
            was_held = true;
            let delete = store.transaction(zk.brief_deadline()).delete(node);
            let deleted = match store.receipts.try_commit(delete).await {
                Ok(false) => delete_without_slot(store, node, token).await,
                deleted => deleted.map(drop),
            };
            let Err(error) = unless(ErrorKind::NoNode, deleted) else { break };
            outage.wait(error).await?;
        }
    }
    if was_held && store.pins_items() {
        // Java's consumers look again only when the queue's children change (CURATOR-605). This
        // child fires their watches, and nobody ever sees it.
        let nudge = store.path.child("nudge")?;
        let nudge = store.transaction(zk.brief_deadline()).create(&nudge, []).delete(&nudge);
        if let Err(error) = store.receipts.commit(nudge).await {
            tracing::debug!(%error, "could not wake Java's consumers");
        }
    }
    Ok(was_held)
}

/// If somebody has deleted our claim, the node may be the next consumer's by now.
async fn is_ours(store: &Store, node: &ZPath, token: &Bytes) -> Result<bool> {
    let found = unless(ErrorKind::NoNode, store.zk.get(node).uncompressed().await)?;
    Ok(found.is_some_and(|found| found.data == *token))
}

/// A late copy of a plain delete could hit the next consumer's claim, which has the same name. So
/// this one is refused once the claim's parent has had a new child.
async fn delete_without_slot(store: &Store, node: &ZPath, token: &Bytes) -> Result<()> {
    let (parent, mut conflicts) = (node.parent().expect("a claim is not the root"), 0);
    while let Some(stat) = store.zk.exists(&parent).await?
        && is_ours(store, node, token).await?
    {
        let tx = store.transaction(store.zk.brief_deadline());
        match tx.clone().check_no_new_child(&parent, &stat).delete(node).commit().await {
            Err(error) if error.kind() == ErrorKind::NoNode => {
                pause_after_conflict(conflicts).await
            }
            // The check needs room for a node, and a held item would keep the quota full.
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                return tx.delete(node).commit().await.map(drop);
            }
            deleted => return deleted.map(drop),
        }
        conflicts += 1;
    }
    Ok(())
}
