//! A value of which every process keeps a copy.

use std::fmt;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;

use super::Value;
use super::node::ValueNode;
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, Outcome, Receipts, Result, Stat, Versioned, unless,
};

/// Shared bytes.
pub type SharedValue = Shared<Bytes>;

/// A shared 32-bit number.
pub type SharedCount = Shared<i32>;

/// A value in one node, with a local copy that is kept up to date.
///
/// ```no_run
/// use curator_recipes::values::SharedCount;
/// use futures::StreamExt;
///
/// # async fn run(zk: curator_recipes::Curator) -> curator_recipes::Result<()> {
/// let limit = SharedCount::start(&zk, "/limits/workers", 4).await?;
/// let seen = limit.get()?;
/// if !limit.try_set(&seen, seen.value * 2).await? {
///     println!("somebody else was quicker");
/// }
/// let mut changes = limit.changes();
/// while let Some(limit) = changes.next().await {
///     println!("the limit is {}", limit?.value);
/// }
/// # Ok(())
/// # }
/// ```
///
/// A background task watches the node, and reads it after each change. Clones share the copy and
/// the task, which stops when the last clone is dropped or the client closes.
///
/// # Layout
/// A persistent node under temporary parents, as for Java's `SharedValue` and `SharedCount`.
///
/// Writes fail with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the node is empty,
/// was never set and has had children. Such a node may be a container, which the server would
/// delete together with the value.
///
/// # Suspension and expiry
/// The copy keeps its last value while there is no connection, and catches up afterwards, also in a
/// new session. A write whose reply is lost is applied exactly once.
///
/// Unlike in Java, the deletion of the node is reported, and the copy follows the node again when
/// it is back. If an ACL hides a change from the watch, the copy shows that change by the [watch's
/// deadline](Curator::watch_deadline).
#[derive(Clone)]
pub struct Shared<T> {
    node: ValueNode,
    copy: Arc<LocalCopy<T>>,
    _follower: Arc<AbortOnDropHandle<()>>,
}

impl<T: Value> Shared<T> {
    /// Starts to follow `path`, which is created with `seed` if it is missing.
    ///
    /// # Errors
    /// Those of reading or creating the node, and [`ErrorKind::InvalidData`] if it holds no `T`.
    ///
    /// # Cancel safety
    /// The node may have been created. No watch is left.
    pub async fn start(zk: &Curator, path: impl AsRef<str>, seed: T) -> Result<Self> {
        let (node, deadline) = (ValueNode::new(zk, path.as_ref())?, zk.default_deadline());
        // Reading comes first, so that a client that may only read can start.
        let first = loop {
            if let Some(first) = unless(ErrorKind::NoNode, read(&node, deadline).await)? {
                break first;
            }
            let create = zk.create(&node.path).data(seed.encode()).with_temporary_parents();
            unless(ErrorKind::NodeExists, create.idempotent().deadline(deadline).await)?;
        };
        let latest = watch::Sender::new(Ok(first));
        let copy = Arc::new(LocalCopy { node: node.clone(), latest, reading: Mutex::new(()) });
        let follower = AbortOnDropHandle::new(tokio::spawn(copy.clone().follow()));
        Ok(Self { node, copy, _follower: Arc::new(follower) })
    }

    /// Keeps this handle's [write slots](super#receipts) in `folder`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn receipts_in(mut self, folder: impl AsRef<str>) -> Result<Self> {
        self.node.receipts = Receipts::in_folder(folder)?;
        Ok(self)
    }

    /// The local copy. It includes this handle's own completed writes, unless the connection broke
    /// right after one.
    ///
    /// # Errors
    /// The reason why there is no value at present: [`ErrorKind::NoNode`],
    /// [`ErrorKind::InvalidData`] or [`ErrorKind::NoAuth`]. [`ErrorKind::Closed`] is final.
    #[doc(alias = "getCount", alias = "getValue", alias = "getVersionedValue")]
    pub fn get(&self) -> Result<Versioned<T>> {
        self.copy.latest.borrow().clone()
    }

    /// What [`get`](Self::get) returns now, and then at each change until the client closes.
    /// Quick changes may be merged into the last.
    #[doc(alias = "SharedCountListener", alias = "SharedValueListener")]
    pub fn changes(&self) -> BoxStream<'static, Result<Versioned<T>>> {
        let mut latest = self.copy.latest.subscribe();
        latest.mark_changed();
        let changes = stream::unfold((self.clone(), latest), async |(this, mut latest)| {
            latest.changed().await.ok()?;
            let value = latest.borrow_and_update().clone();
            let has_ended = value.as_ref().is_err_and(|error| is_final(error.kind()));
            (!has_ended).then_some((value, (this, latest)))
        });
        changes.fuse().boxed()
    }

    /// Replaces the value, and creates the node if it is missing.
    ///
    /// # Cancel safety
    /// The write may still be applied.
    #[doc(alias = "setCount", alias = "setValue")]
    pub async fn set(&self, value: T) -> Result<()> {
        let deadline = self.node.zk.default_deadline();
        self.node.overwrite(value.encode(), deadline).await?;
        self.catch_up(deadline).await;
        Ok(())
    }

    /// Replaces the value if it has not changed since `seen`, and says whether it was replaced.
    /// Either way the local copy is read again. Like every `try_` call, it gives up after [five
    /// seconds](Curator::brief_deadline).
    ///
    /// # Cancel safety
    /// The write may still be applied.
    #[doc(alias = "trySetCount", alias = "trySetValue")]
    pub async fn try_set(&self, seen: &Versioned<T>, value: T) -> Result<bool> {
        let deadline = self.node.zk.brief_deadline();
        // The server compares only versions, and those start at zero again if the node is deleted
        // and created again. So we first check that it is still the same node.
        let now = self.node.zk.exists(&self.node.path).deadline(deadline).await?;
        let is_same = |now: &Stat| (now.czxid, now.version) == (seen.stat.czxid, seen.stat.version);
        let is_set = now.as_ref().is_some_and(is_same)
            && self.node.swap(now, value.encode(), deadline).await?;
        self.catch_up(deadline).await;
        Ok(is_set)
    }

    /// Updates the local copy after a write. An error is ignored, because the write has already
    /// happened and the background task updates the copy later.
    async fn catch_up(&self, deadline: Deadline) {
        deadline.run(self.copy.refresh()).await;
    }
}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shared").field(&self.node.path).finish()
    }
}

struct LocalCopy<T> {
    node: ValueNode,
    latest: watch::Sender<Result<Versioned<T>>>,
    /// Held from the start of a read until its result is published, so that an older value never
    /// replaces a newer one.
    reading: Mutex<()>,
}

impl<T: Value> LocalCopy<T> {
    async fn follow(self: Arc<Self>) {
        let rounds = async {
            let mut outage = self.node.zk.outage();
            loop {
                let Err(error) = self.follow_once().await else { continue };
                match outage.wait(error).await {
                    Ok(()) => continue,
                    Err(error) if is_final(error.kind()) => return error,
                    Err(error) => self.publish(Err(error)),
                }
                // No watch reports a change of ACL, so we keep polling a node that we may not read.
                if let Err(closed) = outage.pause().await {
                    return closed;
                }
            }
        };
        let end = tokio::select! {
            biased;
            () = self.node.zk.closing() => Error::new(ErrorKind::Closed, Outcome::NotSent),
            end = rounds => end,
        };
        self.publish(Err(end.with_path(self.node.path.clone())));
    }

    async fn follow_once(&self) -> Result<()> {
        let (_, change) = self.node.zk.exists(&self.node.path).watched().await?;
        self.refresh().await?;
        self.node.zk.watch_deadline().run(change).await.transpose().map(drop)
    }

    async fn refresh(&self) -> Result<()> {
        let _reading = self.reading.lock().await;
        match read(&self.node, Deadline::Never).await {
            Err(error) if !matches!(error.kind(), ErrorKind::NoNode | ErrorKind::InvalidData) => {
                return Err(error);
            }
            found => self.publish(found),
        }
        Ok(())
    }

    fn publish(&self, found: Result<Versioned<T>>) {
        let fingerprint = |state: &Result<Versioned<T>>| {
            state.as_ref().map(|value| value.stat.mzxid).map_err(Error::kind)
        };
        self.latest.send_if_modified(|latest| {
            let is_news = fingerprint(latest) != fingerprint(&found)
                && !fingerprint(latest).is_err_and(is_final);
            if is_news {
                *latest = found;
            }
            is_news
        });
    }
}

async fn read<T: Value>(node: &ValueNode, deadline: Deadline) -> Result<Versioned<T>> {
    let found = node.zk.get(&node.path).deadline(deadline).await?;
    Ok(Versioned { value: node.decode(found.data)?, stat: found.stat })
}

/// Whether the client, or the session of a pinned view, has ended.
fn is_final(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Closed | ErrorKind::SessionLost)
}
