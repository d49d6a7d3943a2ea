//! Deletes the nodes of a claim, so that its item is free again.
//!
//! Every consumer's claim on an item has the same name. So a node is deleted only if it holds our
//! token, and only by a request that the server refuses if it arrives late.

use super::store::Store;
use crate::{Bytes, ErrorKind, Result, ZPath, pause_after_conflict, unless};

/// Keeps looking for a claim whose request was lost but may still arrive, and gives it back if it
/// does. Otherwise that claim would block the item for as long as our session lives.
pub(super) async fn give_back_if_it_arrives(
    store: Store,
    item: ZPath,
    nodes: Vec<ZPath>,
    token: Bytes,
) -> Result<()> {
    let mut outage = store.zk.outage();
    let rounds = async {
        loop {
            outage.pause().await?;
            // A claim's transaction checks that the item exists, so it cannot succeed once the item
            // is gone.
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
pub(super) async fn give_back(store: &Store, nodes: &[ZPath], token: &Bytes) -> Result<bool> {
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
    if was_held && store.claims_with_child() {
        // Java's consumers look for items only when the queue's children change (CURATOR-605).
        // Creating and deleting a child in one transaction fires their watches, and no listing ever
        // shows that child.
        let nudge = store.path.child("nudge")?;
        let nudge = store.transaction(zk.brief_deadline()).create(&nudge, []).delete(&nudge);
        if let Err(error) = store.receipts.commit(nudge).await {
            tracing::debug!(%error, "could not wake Java's consumers");
        }
    }
    Ok(was_held)
}

/// Whether `node` exists and holds `token`. If somebody has deleted our claim, a node of that name
/// may be the next consumer's.
async fn is_ours(store: &Store, node: &ZPath, token: &Bytes) -> Result<bool> {
    let found = unless(ErrorKind::NoNode, store.zk.get(node).uncompressed().await)?;
    Ok(found.is_some_and(|found| found.data == *token))
}

/// Deletes our node when the client can make no write slot. A plain delete could be delayed, and
/// then remove the next consumer's claim, which has the same name. So the delete is sent in a
/// transaction that fails if the parent has had a new child since we looked.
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
            // The check creates a node, which a full quota refuses. We then risk the plain delete,
            // because otherwise the claim would stay and keep the quota full.
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                return tx.delete(node).commit().await.map(drop);
            }
            deleted => return deleted.map(drop),
        }
        conflicts += 1;
    }
    Ok(())
}
