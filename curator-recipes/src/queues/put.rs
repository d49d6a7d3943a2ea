//! Adding items.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::sync::Mutex;

use super::store::{Store, explain_exhausted_numbers};
use crate::outage::until;
use crate::{
    Bytes, CreateMode, Deadline, Error, ErrorKind, EventKind, Notice, Result, Watcher,
    pause_after_conflict,
};

/// A limit on a queue's length.
#[derive(Clone, Debug)]
pub(super) struct Bound {
    pub(super) most: usize,
    pub(super) turn: Turn,
}

/// Makes the puts of one handle take turns, so that only one of them waits for room and competes
/// with other producers.
pub(super) type Turn = Arc<Mutex<()>>;

/// Adds items to a queue when it is awaited: all or none, and exactly once even if replies are lost.
///
/// In a [bounded](super::Queue::bounded) queue it waits for room, through outages and expiries. In
/// any other queue it gives up after the client's operation timeout.
///
/// # Errors
/// If no server can be reached between the write and the deadline, the error's
/// [outcome](Error::outcome) is unknown. After any other error nothing was added.
/// [`ErrorKind::TooLarge`] means that the items do not fit one request, or one record of the
/// servers' log.
/// [`ErrorKind::NodeExists`] means that the queue has used up its sequence numbers.
///
/// # Cancel safety
/// The items may still be added, once.
#[derive(Clone)]
#[must_use = "a put does nothing until it is awaited"]
pub struct Put {
    pub(super) store: Store,
    pub(super) bound: Option<Bound>,
    /// The start of each item's name. The server appends the sequence number.
    pub(super) stem: Result<String>,
    pub(super) items: Vec<Bytes>,
    pub(super) deadline: Option<Deadline>,
}

enum Attempt {
    Added,
    Full,
    /// Another producer added items after we had counted them.
    Overtaken,
}

impl Put {
    /// Makes the put fail with [`ErrorKind::Timeout`] at `deadline`, which is an `Instant` or a
    /// `Duration` from now.
    pub fn deadline(self, deadline: impl Into<Deadline>) -> Self {
        Self { deadline: Some(deadline.into()), ..self }
    }

    /// The same as [`deadline`](Self::deadline) with a `Duration`, as on the calls of
    /// [`Curator`](crate::Curator).
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(timeout)
    }

    /// Adds the items only if there is room now, and says whether there was. If the put has no
    /// deadline, it gives up after [five seconds](crate::Curator::brief_deadline).
    pub async fn unless_full(self) -> Result<bool> {
        let deadline = self.deadline.unwrap_or_else(|| self.store.zk.brief_deadline());
        if self.bound.is_some() {
            self.store.zk.sync(&self.store.path).deadline(deadline).await?;
        }
        self.add(deadline).await
    }

    async fn run(self) -> Result<()> {
        let Some(bound) = &self.bound else {
            let deadline = self.deadline.unwrap_or_else(|| self.store.zk.default_deadline());
            return self.add(deadline).await.map(drop);
        };
        let (Store { zk, path, .. }, deadline) =
            (&self.store, self.deadline.unwrap_or(Deadline::Never));
        let _turn = until(deadline, path, async { Ok(bound.turn.lock().await) }).await?;
        let (mut watcher, mut outage) = (None, zk.outage().deadline(deadline));
        while !self.add(deadline).await? {
            if let Err(error) = until(deadline, path, self.wait_for_room(&mut watcher)).await {
                outage.wait(error).await?;
            }
        }
        Ok(())
    }

    /// Returns when there may be room. It uses a persistent watch, because setting a child watch
    /// would list the whole queue. The first call only sets that watch, so that the caller counts
    /// again.
    async fn wait_for_room(&self, watcher: &mut Option<Watcher>) -> Result<()> {
        let Store { zk, path, .. } = &self.store;
        let Some(notices) = watcher else {
            *watcher = Some(zk.watcher(path).recursive().await?);
            return Ok(());
        };
        let makes_room = |notice: &Notice| match notice {
            Notice::Event(event) => {
                event.kind == EventKind::Deleted && event.path.parent().as_ref() == Some(path)
            }
            Notice::Missed(_) => true,
        };
        let look_again = zk.watch_deadline();
        loop {
            match look_again.run(notices.next()).await {
                Some(Some(notice)) if !makes_room(&notice) => {}
                Some(None) => break,
                _ => return Ok(()),
            }
        }
        *watcher = None;
        Ok(())
    }

    /// Adds the items unless the queue is full.
    async fn add(&self, deadline: Deadline) -> Result<bool> {
        let Store { zk, path, .. } = &self.store;
        let (mut conflicts, mut outage) = (0, zk.outage().deadline(deadline));
        loop {
            match self.attempt(deadline).await {
                Ok(Attempt::Added) => return Ok(true),
                Ok(Attempt::Full) => return Ok(false),
                Ok(Attempt::Overtaken) => {
                    deadline.run(pause_after_conflict(conflicts)).await;
                    conflicts += 1;
                }
                Err(error) if error.may_have_written() => return Err(error),
                Err(error) if error.kind() == ErrorKind::NoNode && !deadline.has_passed() => {
                    if let Err(error) = until(deadline, path, self.store.make(path)).await {
                        // Whatever became of the folder, no item was added.
                        outage.wait(error.settled()).await?;
                    }
                }
                Err(error) => outage.wait(error).await?,
            }
        }
    }

    async fn attempt(&self, deadline: Deadline) -> Result<Attempt> {
        let Store { zk, path, layout, receipts, .. } = &self.store;
        let stem = path.child(self.stem.as_ref().map_err(Error::clone)?)?;
        if self.items.is_empty() {
            return Ok(Attempt::Added);
        }
        let mut tx = self.store.transaction(deadline);
        for item in &self.items {
            tx = tx.create_as(&stem, layout.pack(item.clone())?, CreateMode::PersistentSequential);
        }
        if let Some(Bound { most, .. }) = self.bound {
            let Some(most_before) = most.checked_sub(self.items.len()) else {
                let detail = format!("{} items never fit a bound of {most}", self.items.len());
                return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
            };
            let queue = zk.get(path).deadline(deadline).await?;
            if queue.stat.num_children as usize > most_before {
                return Ok(Attempt::Full);
            }
            // A transaction cannot check the number of children. So each bounded put also raises
            // the version of the queue's node. Of the producers that saw the same count, only one
            // succeeds.
            tx = tx.compare_and_set(path, queue.data, queue.stat.version);
        }
        match receipts.commit(tx).await {
            Err(error) if error.kind() == ErrorKind::BadVersion && !error.may_have_written() => {
                Ok(Attempt::Overtaken)
            }
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge { .. }) => {
                let count = self.items.len();
                let error = error.with_path(path.clone());
                Err(match count {
                    1 => error,
                    _ => error.with_detail(format!("put fewer than these {count} items at a time")),
                })
            }
            result => result.map(|()| Attempt::Added).map_err(explain_exhausted_numbers),
        }
    }
}

impl IntoFuture for Put {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

impl fmt::Debug for Put {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut put = f.debug_struct("Put");
        put.field("queue", &self.store.path).field("items", &self.items.len()).finish()
    }
}
