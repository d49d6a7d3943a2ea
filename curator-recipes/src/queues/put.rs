//! Adding items.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, slice};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};

use super::line::{Line, Load, Ride, Turn, Waited};
use super::store::{Store, explain_exhausted_numbers};
use crate::outage::until;
use crate::{
    Bytes, CreateMode, Deadline, Error, ErrorKind, EventKind, Node, Notice, Outcome, Result,
    Watcher, pause_after_conflict,
};

/// A limit on a queue's length.
#[derive(Clone)]
pub(super) struct Bound {
    pub(super) most: usize,
    pub(super) line: Arc<Line>,
}

/// Adds items to a queue when it is awaited: all or none, and exactly once even if replies are lost.
///
/// In a [bounded](super::Queue::bounded) queue it waits for room, through outages and expiries. In
/// any other queue it gives up after the client's operation timeout. Bounded puts that wait at the
/// same time, through one handle or its clones, keep their order and may share a write.
///
/// # Errors
/// If the write has begun and has no result by the deadline, the error's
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
    /// The write was refused for some other reason, which may lie with one of its riders.
    RideRefused,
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
        let load = self.load(deadline)?;
        if self.bound.is_some() {
            self.store.zk.sync(&self.store.path).deadline(deadline).await?;
        }
        self.add(&load, None).await
    }

    async fn run(self) -> Result<()> {
        let Some(bound) = self.bound.as_ref().filter(|_| !self.items.is_empty()) else {
            let deadline = self.deadline.unwrap_or_else(|| self.store.zk.default_deadline());
            return self.add(&self.load(deadline)?, None).await.map(drop);
        };
        let (Store { zk, path, .. }, deadline) =
            (&self.store, self.deadline.unwrap_or(Deadline::Never));
        let load = self.load(deadline)?;
        let waited = bound.line.wait(load.clone()).await;
        let Waited::Turn(turn) = waited.map_err(|error| error.with_path(path.clone()))? else {
            return Ok(());
        };
        let (mut watcher, mut outage) = (None, zk.outage().deadline(deadline));
        while !self.add(&load, Some(&turn)).await? {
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

    /// The nodes to add.
    fn load(&self, deadline: Deadline) -> Result<Load> {
        let Store { path, layout, .. } = &self.store;
        let stem = path.child(self.stem.as_ref().map_err(Error::clone)?)?;
        let nodes = self.items.iter().map(|item| layout.pack(item.clone()));
        let nodes = nodes.collect::<Result<_>>()?;
        if let Some(Bound { most, .. }) =
            self.bound.as_ref().filter(|it| it.most < self.items.len())
        {
            let detail = format!("{} items never fit a bound of {most}", self.items.len());
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        Ok(Load { stem, nodes, deadline })
    }

    /// Adds the items unless the queue is full. With a `turn`, it takes waiting puts along.
    async fn add(&self, load: &Load, mut turn: Option<&Turn>) -> Result<bool> {
        let (Store { zk, path, .. }, deadline) = (&self.store, load.deadline);
        let (mut conflicts, mut outage) = (0, zk.outage().deadline(deadline));
        loop {
            match self.attempt(load, turn).await {
                Ok(Attempt::Added) => return Ok(true),
                Ok(Attempt::Full) => return Ok(false),
                Ok(Attempt::Overtaken) => {
                    deadline.run(pause_after_conflict(conflicts)).await;
                    conflicts += 1;
                }
                Ok(Attempt::RideRefused) => turn = None,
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

    async fn attempt(&self, load: &Load, turn: Option<&Turn>) -> Result<Attempt> {
        let (Store { zk, path, .. }, count) = (&self.store, load.nodes.len());
        if count == 0 {
            return Ok(Attempt::Added);
        }
        let (mut counted, mut ride) = (None, None);
        if let Some(Bound { most, .. }) = self.bound {
            let queue = zk.get(path).deadline(load.deadline).await?;
            let room = most.saturating_sub(queue.stat.num_children as usize);
            if room < count {
                return Ok(Attempt::Full);
            }
            (counted, ride) = (Some(queue), turn.and_then(|turn| turn.ride(load, room)));
        }
        let has_riders = ride.is_some();
        let written = match ride {
            Some(ride) => self.write_ride(ride, counted, load.deadline).await,
            None => write(&self.store, slice::from_ref(load), counted).await,
        };
        match written {
            Ok(()) => Ok(Attempt::Added),
            Err(error) if error.may_have_written() => Err(error),
            Err(error) if error.kind() == ErrorKind::BadVersion => Ok(Attempt::Overtaken),
            Err(_) if has_riders => Ok(Attempt::RideRefused),
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge { .. }) => {
                let error = error.with_path(path.clone());
                Err(match count {
                    1 => error,
                    _ => error.with_detail(format!("put fewer than these {count} items at a time")),
                })
            }
            Err(error) => Err(explain_exhausted_numbers(error)),
        }
    }

    /// Writes in the background, so that the riders do not depend on this put's caller or deadline.
    async fn write_ride(
        &self,
        ride: Ride,
        counted: Option<Node>,
        deadline: Deadline,
    ) -> Result<()> {
        let _seat = ride.seat();
        let written = self.store.zk.in_background(|zk| {
            let store = self.store.on(zk);
            async move {
                // `in_background` polls this once on the caller's runtime. Yielding first keeps our
                // timers off that runtime.
                tokio::task::yield_now().await;
                let written = tokio::select! {
                    biased;
                    () = ride.abandoned() => return Ok(Ok(())), // Nobody gets this result.
                    written = write(&store, &ride.loads, counted) => written,
                };
                ride.end(&written);
                // A refusal is no background error: each put that still waits tries again.
                Ok(written)
            }
        });
        let late = || Error::new(ErrorKind::Timeout, Outcome::Unknown).in_doubt();
        deadline.run(written).await.ok_or_else(|| late().with_path(self.store.path.clone()))??
    }
}

/// Adds `loads` in one transaction. `counted` is the queue's own node as a bounded put has read it.
async fn write(store: &Store, loads: &[Load], counted: Option<Node>) -> Result<()> {
    let deadline = loads.iter().map(|load| load.deadline).max().unwrap_or(Deadline::Never);
    let mut tx = store.transaction(deadline);
    for Load { stem, nodes, .. } in loads {
        for node in nodes.iter() {
            tx = tx.create_as(stem, node.clone(), CreateMode::PersistentSequential);
        }
    }
    if let Some(queue) = counted {
        // A transaction cannot check the number of children. So each bounded put also raises the
        // version of the queue's node. Of the producers that saw the same count, only one succeeds.
        tx = tx.compare_and_set(&store.path, queue.data, queue.stat.version);
    }
    store.receipts.commit(tx).await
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
