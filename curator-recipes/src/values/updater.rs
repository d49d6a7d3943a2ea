//! The compare-and-swap loop behind an [`Atomic`](super::Atomic).

use std::sync::Arc;
use std::time::Duration;

use super::Value;
use super::node::ValueNode;
use crate::locks::Mutex;
use crate::outage::until;
use crate::{Deadline, ErrorKind, Result, Stat, pause_after_conflict, unless};

/// How many races an update loses before it takes the promotion lock.
const OPTIMISTIC_TRIES: u32 = 3;

/// The values before and after an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<T> {
    /// The value that was replaced.
    #[doc(alias = "preValue")]
    pub before: T,
    /// The value that was written.
    #[doc(alias = "postValue")]
    pub after: T,
}

/// Updates one node, with the settings of one handle.
#[derive(Clone)]
pub(super) struct Updater {
    pub(super) node: ValueNode,
    /// The lock that an update takes after it has lost [`OPTIMISTIC_TRIES`] races.
    pub(super) promotion: Option<Mutex>,
    /// Replaces the client's operation timeout.
    pub(super) timeout: Option<Duration>,
    /// Makes the clones of a handle update one at a time, so that they do not race each other.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Updater {
    pub(super) fn new(node: ValueNode) -> Self {
        Self { node, promotion: None, timeout: None, turn: Arc::default() }
    }

    /// The deadline of a call that starts now.
    pub(super) fn deadline(&self) -> Deadline {
        self.timeout.map_or_else(|| self.node.zk.default_deadline(), Deadline::after)
    }

    /// Reads the value and writes what `change` makes of it, until no other writer gets in between.
    /// `None` if `change` declines.
    pub(super) async fn modify<T: Value + Default>(
        &self,
        mut change: impl FnMut(&T) -> Option<T>,
        deadline: Deadline,
    ) -> Result<Option<Change<T>>> {
        let _turn = until(deadline, &self.node.path, async { Ok(self.turn.lock().await) }).await?;
        let (mut conflicts, mut lock) = (0, None);
        loop {
            let (before, stat) = self.read(deadline).await?;
            let Some(after) = change(&before) else { return Ok(None) };
            if self.node.swap(stat, after.encode(), deadline).await? {
                return Ok(Some(Change { before, after }));
            }
            conflicts += 1;
            match &self.promotion {
                Some(mutex) if conflicts >= OPTIMISTIC_TRIES && lock.is_none() => {
                    lock = Some(mutex.lock_until(deadline).await?);
                }
                // We hold the lock and others are waiting for it, so we retry without a pause.
                _ if lock.is_some() => {}
                _ => _ = deadline.run(pause_after_conflict(conflicts)).await,
            }
        }
    }

    /// The value and its node's stat, if there is a node. A missing or empty node holds the default.
    pub(super) async fn read<T: Value + Default>(
        &self,
        deadline: Deadline,
    ) -> Result<(T, Option<Stat>)> {
        let read = self.node.zk.get(&self.node.path).deadline(deadline).await;
        let node = unless(ErrorKind::NoNode, read)?;
        let stat = node.as_ref().map(|node| node.stat);
        match node.filter(|node| !node.data.is_empty()) {
            Some(node) => Ok((self.node.decode(node.data)?, stat)),
            None => Ok((T::default(), stat)),
        }
    }
}
