//! The ephemeral nodes that give one consumer an item.

use super::envelope;
use super::store::{PIN, Store, is_name_taken};
use crate::outage::{outlast, until};
use crate::{
    Bytes, CreateMode, Deadline, Error, ErrorKind, Outcome, Result, Transaction, Version, ZPath,
    Zxid, unless,
};

/// How many nodes an envelope of several items is split into at a time.
const MOST_PARTS: usize = 64;

/// A claim that is held or may be. Dropping it gives the item back.
pub(super) struct Claim {
    /// Pinned to the session that owns the nodes.
    pub(super) store: Store,
    pub(super) item: ZPath,
    /// The pin, the lock or both. Empty once there is nothing to give back.
    pub(super) nodes: Vec<ZPath>,
    /// The nodes' data. It tells ours from those of another consumer in the same session.
    token: Bytes,
    /// Tells the item that was read from a later one with its name.
    pub(super) czxid: Option<Zxid>,
}

impl Claim {
    /// Claims and reads the item `name`, in one round trip. `None` if it is held or gone.
    pub(super) async fn take(store: &Store, name: &str) -> Result<Option<(Self, Bytes)>> {
        let item = store.path.child(name)?;
        let pin = store.pins_items().then(|| item.child(PIN)).transpose()?;
        let nodes = pin.into_iter().chain(store.lock(name)?).collect();
        let token = curator_framework::host::unique_id().into();
        let mut claim = Self { store: store.clone(), item, nodes, token, czxid: None };
        match claim.make().await {
            Ok(Some(data)) => Ok(Some((claim, data))),
            // The item is tried again only once this has ended, so that it keeps its turn.
            other => claim.release().await.and(other.map(|_| None)),
        }
    }

    async fn make(&mut self) -> Result<Option<Bytes>> {
        let zk = &self.store.zk;
        let tx = zk.transaction().uncompressed().check(&self.item, Version::Any);
        let tx = (self.nodes.iter())
            .fold(tx, |tx, node| tx.create_as(node, self.token.clone(), CreateMode::Ephemeral));
        loop {
            let (made, read) = (tx.clone().commit(), zk.get(&self.item).send());
            let Err(error) = made.await else {
                let node = unless(ErrorKind::NoNode, read.await)?;
                self.czxid = node.as_ref().map(|node| node.stat.czxid);
                return Ok(node.map(|node| node.data));
            };
            if error.may_have_written() {
                return Err(error);
            }
            if let (ErrorKind::NoNode, Some(1..), Some(folder)) =
                (error.kind(), error.operation(), &self.store.lock_path)
            {
                self.store.make(folder).await?;
                continue;
            }
            self.nodes.clear();
            let is_lost_race = matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NodeExists);
            return if is_lost_race { Ok(None) } else { Err(error) };
        }
    }

    /// Deletes the item and the claim, exactly once, together with the writes that `more` adds.
    pub(super) async fn finish(
        &mut self,
        more: impl FnOnce(Transaction) -> Transaction,
    ) -> Result<()> {
        let tx = more(self.store.transaction(self.store.zk.default_deadline()));
        let tx = self.ours().fold(tx, Transaction::delete);
        self.store.receipts.commit(tx).await.map_err(|error| self.explain(error))?;
        self.nodes.clear();
        Ok(())
    }

    /// Fails if the item's name now belongs to another item, which no transaction can check.
    ///
    /// Numbers start again once the queue's path has been deleted. The server does that to a simple
    /// queue from which Java has taken the last item, claimed or not.
    pub(super) async fn check_item(&self, deadline: Deadline) -> Result<()> {
        let zk = &self.store.zk;
        let look = async {
            loop {
                match zk.exists(&self.item).await {
                    Ok(stat) if stat.map(|stat| stat.czxid) == self.czxid => return Ok(()),
                    Ok(_) => return Err(Error::new(ErrorKind::NoNode, Outcome::NotSent)),
                    Err(error) => outlast(zk, error).await?,
                }
            }
        };
        let looked = until(deadline, &self.item, look).await;
        looked.map_err(|error| self.explain(error.with_path(self.item.clone())))
    }

    fn ours(&self) -> impl Iterator<Item = &ZPath> {
        self.nodes.iter().chain([&self.item])
    }

    /// Turns an error that shows the claim to be void into [`ErrorKind::GuardLost`].
    fn explain(&self, error: Error) -> Error {
        let is_lost = match error.kind() {
            ErrorKind::NoNode => self.ours().any(|node| Some(node) == error.path()),
            other => other == ErrorKind::SessionLost,
        };
        if !is_lost {
            return error;
        }
        let lost = Error::new(ErrorKind::GuardLost, error.outcome()).with_path(self.item.clone());
        lost.with_source(error)
    }

    /// Replaces the claimed node, which holds `items`, by smaller ones that stand in its place.
    ///
    /// Rewriting the rest of a Java `putMulti` after each item would cost the square of its size.
    pub(super) async fn split(&mut self, items: &[Bytes]) -> Result<()> {
        let (mut most, mut stem) = (MOST_PARTS, self.item.to_string());
        loop {
            let parts = items.chunks(items.len().div_ceil(most).max(1)).map(envelope::encode);
            let (parts, name) = (parts.collect::<Result<Vec<_>>>()?, self.item.clone());
            let add =
                |tx: Transaction, (index, part)| tx.create(format!("{stem}.{index:02}"), part);
            match self.finish(|tx| parts.into_iter().enumerate().fold(tx, add)).await {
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
            let store = self.store.clone();
            self.store.zk.in_background(move |zk| give_back(Store { zk, ..store }, nodes, token))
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

async fn give_back(store: Store, nodes: Vec<ZPath>, token: Bytes) -> Result<()> {
    let zk = &store.zk;
    // The claim may have gone to a server that is ahead of our present one.
    while let Err(error) = zk.session().barrier().await {
        outlast(zk, error).await?;
    }
    let mut was_held = false;
    for node in nodes {
        // If the reply is lost and the next consumer claims the item, only the token tells.
        while let Some(found) = unless(ErrorKind::NoNode, zk.get(&node).uncompressed().await)?
            && found.data == token
        {
            was_held = true;
            let Err(error) = zk.delete(&node).quiet().await else { break };
            outlast(zk, error).await?;
        }
    }
    if was_held && store.pins_items() {
        // Java's consumers look again only when the queue's children change (CURATOR-605). This
        // child fires their watches, and nobody ever sees it.
        let nudge = store.path.child("nudge")?;
        if let Err(error) = zk.transaction().create(&nudge, []).delete(&nudge).commit().await {
            tracing::debug!(%error, "could not wake Java's consumers");
        }
    }
    Ok(())
}
