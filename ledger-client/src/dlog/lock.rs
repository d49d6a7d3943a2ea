//! DistributedLog's lock: a queue of ephemeral nodes named `member_<client>_s<session>_<number>`.
//!
//! Java orders the nodes by the number after their last `_`, and puts nodes without one last. A
//! Curator mutex names its nodes differently, so it would not exclude Java's writers.
//!
//! Safety does not depend on the holder noticing a lost lock in time. Each of its changes in
//! ZooKeeper checks the lock's node in the same transaction, and the next holder fences its ledger.

use std::time::Duration;

use curator_framework::unless;
use curator_framework::{CreateMode, Curator, Deadline, ErrorKind, Transaction, Version, ZPath};

use super::DlogError;
use crate::metadata::{Folder, children_or_none, get_fresh};
use crate::{Error, Result};

/// How long Java waits for a lock by default.
pub(super) const DEFAULT_WAIT: Duration = Duration::from_secs(30);

/// The end of this client's id in the lock, after a UUID. It must not contain `_`, which separates
/// the parts of a node's name.
const CLIENT: &str = "rust";

/// A place in a lock's queue. Dropping it deletes its node.
#[derive(Debug)]
pub(super) struct Lock {
    pub(super) node: LockNode,
    is_released: bool,
}

/// The path and session of a holder's node. Dropping this does not release the lock.
#[derive(Clone, Debug)]
pub(super) struct LockNode {
    /// Pinned to the session that owns the node.
    zk: Curator,
    pub(super) path: ZPath,
}

impl Lock {
    /// Waits for the lock at `path`. `None` means that its znode is missing, or has been deleted.
    pub(super) async fn acquire(
        zk: &Curator,
        path: &str,
        deadline: Deadline,
    ) -> Result<Option<Self>> {
        let mut outage = zk.outage().deadline(deadline.max(zk.default_deadline()));
        loop {
            match Self::queue(zk.pinned(), path, deadline).await {
                Ok(Some(lock)) => return Ok(Some(lock)),
                Ok(None) => {}
                Err(Error::ZooKeeper(error)) if error.kind() == ErrorKind::NoNode => {
                    return Ok(None);
                }
                // If the create may have been applied, its node is deleted in the background. So
                // there is no doubt to report.
                Err(Error::ZooKeeper(error)) => outage.wait(error.settled()).await?,
                Err(error) => return Err(error),
            }
        }
    }

    /// One attempt, in one session. `None` means that somebody has deleted our node.
    async fn queue(zk: Curator, path: &str, deadline: Deadline) -> Result<Option<Self>> {
        let folder = Folder::at(&zk, path).await?;
        let session = zk.session().id().expect("a session that has answered has an id").0;
        let create = folder.create(&format!("{path}/{CLIENT}_s{session}_"), CLIENT)?;
        let created =
            create.mode(CreateMode::EphemeralSequential).protected_with("member_").await?;
        let lock = Self { node: LockNode { zk, path: created.path }, is_released: false };
        let LockNode { zk, path: own } = &lock.node;
        loop {
            let queue = in_order(zk.children(path).await?.names);
            let ahead = match queue.iter().position(|name| name == own.name()) {
                None => return Ok(None),
                Some(0) => return Ok(Some(lock)),
                Some(place) => format!("{path}/{}", queue[place - 1]),
            };
            if deadline.has_passed() {
                let holder = client_of(&queue[0]);
                lock.release().await;
                return Err(DlogError::Locked { path: path.into(), holder }.into());
            }
            // Unlike `exists`, a `get` leaves no watch on a node that has just gone.
            let read = zk.get(ahead).uncompressed().watched().await;
            if let Some((_, changed)) = unless(ErrorKind::NoNode, read)? {
                // If the watch has failed, the next listing says why.
                _ = deadline.min(zk.watch_deadline()).run(changed).await;
            }
        }
    }

    /// Deletes the node. If ZooKeeper does not answer soon, that goes on in the background.
    pub(super) async fn release(mut self) {
        let deadline = self.node.zk.brief_deadline();
        self.is_released = true;
        deadline.run(self.node.delete()).await;
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_released {
            drop(self.node.delete());
        }
    }
}

impl LockNode {
    /// A transaction that commits only while the lock is held.
    pub(super) fn transaction(&self) -> Transaction {
        self.zk.unpinned().transaction().uncompressed().check(&self.path, Version::Any)
    }

    /// Fails unless the node exists after every change that ended before this call.
    pub(super) async fn check(&self) -> Result<()> {
        get_fresh(&self.zk.unpinned(), &self.path).await?.map(drop).ok_or_else(|| self.loss())
    }

    /// Waits until the lock is lost, or the client closed.
    pub(super) async fn lost(self) -> Error {
        let mut outage = self.zk.outage();
        loop {
            let waited = match self.zk.get(&self.path).uncompressed().watched().await {
                Ok((_, changed)) => changed.await.map(drop),
                Err(error) => Err(error),
            };
            let Err(error) = waited else { continue };
            match outage.wait(error).await {
                Ok(()) => {}
                Err(end) if matches!(end.kind(), ErrorKind::NoNode | ErrorKind::SessionLost) => {
                    return self.loss();
                }
                Err(end) => return end.into(),
            }
        }
    }

    pub(super) fn loss(&self) -> Error {
        let lock = self.path.parent().expect("a lock's node has a parent");
        DlogError::LockLost { path: lock.to_string() }.into()
    }

    fn delete(&self) -> impl Future<Output = curator_framework::Result<()>> + use<> {
        let path = self.path.clone();
        self.zk.in_background(move |zk| zk.delete(path).unique().send())
    }
}

/// The id of the client that holds the lock at `path`.
pub(super) async fn holder(zk: &Curator, path: &str) -> Result<Option<String>> {
    Ok(in_order(children_or_none(zk, path).await?).first().map(|name| client_of(name)))
}

fn in_order(mut names: Vec<String>) -> Vec<String> {
    let number = |name: &String| name.rsplit('_').next()?.parse::<i32>().ok();
    names.sort_by_cached_key(|name| number(name).unwrap_or(i32::MAX));
    names
}

/// The client id in a node's name, URL-encoded as it is there, or else the whole name.
fn client_of(name: &str) -> String {
    let client = name.strip_prefix("member_").and_then(|rest| rest.rsplit_once("_s"));
    client.map_or(name, |(client, _)| client).to_owned()
}
