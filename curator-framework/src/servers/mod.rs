//! The ZooKeeper cluster as its operator sees it: each server's state, the membership, quotas and
//! sessions.
//!
//! All of it works with the servers' default settings. Of ZooKeeper's four-letter commands it uses
//! only `srvr`, the one that is enabled by default.

mod membership;
mod quota;
mod status;

use std::collections::BTreeMap;

use futures::TryStreamExt;

pub use self::membership::{Member, Membership, membership, reconfigure};
pub use self::quota::{Limits, Quota, quota_of, quotas, remove_quota, set_quota};
pub use self::status::{Health, Latency, ServerStatus, status};
use crate::{Curator, Deadline, Error, Identity, Result, Session, SessionId, ZPath, tree};

/// The identities that this client has proven. A `digest` one has the user's name and no hash.
///
/// # Errors
/// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported) on servers before 3.7.
pub async fn who_am_i(zk: &Curator) -> Result<Vec<Identity>> {
    persist(zk, |session, deadline| session.who_am_i().until(deadline)).await
}

/// The ephemeral nodes of a tree.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Ephemerals {
    /// The nodes of each session that has any.
    pub sessions: BTreeMap<SessionId, Vec<ZPath>>,
    /// The parts of the tree that could not be searched.
    pub refusals: Vec<Error>,
}

/// Finds the ephemeral nodes at and below `path`, whichever client made them.
///
/// A server can list only the ephemeral nodes of the session that asks. So this reads the metadata
/// of every node in the tree.
///
/// # Errors
/// Those of a [walk](Curator::walk).
pub async fn ephemerals(zk: &Curator, path: impl AsRef<str>) -> Result<Ephemerals> {
    let (mut nodes, mut found) = (tree::find(zk, path, usize::MAX), Ephemerals::default());
    while let Some(node) = nodes.try_next().await? {
        found.refusals.extend(node.refusal);
        if let Some(session) = node.stat.and_then(|stat| stat.ephemeral_owner) {
            found.sessions.entry(session).or_default().push(node.path);
        }
    }
    Ok(found)
}

/// Repeats `attempt` through outages, for as long as any call may take. It gets a session with the
/// servers' own paths, as `/zookeeper` lies outside every chroot.
async fn persist<T, F>(zk: &Curator, mut attempt: impl FnMut(Session, Deadline) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = zk.default_deadline();
    let mut outage = zk.outage().deadline(deadline);
    loop {
        match attempt(zk.session().without_chroot(), deadline).await {
            Ok(value) => return Ok(value),
            Err(error) => outage.wait(error).await?,
        }
    }
}
