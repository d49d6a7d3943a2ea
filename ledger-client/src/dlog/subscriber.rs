//! The positions that a stream keeps for its consumers.

use std::collections::BTreeMap;

use curator_framework::{Deadline, ErrorKind, Node, Version, ZPath, unless};

use super::lock::{DEFAULT_WAIT, Lock};
use super::{Dlsn, LogStream, Records, Start};
use crate::log::commit;
use crate::metadata::{Folder, children_or_none, get_fresh};
use crate::{Error, Result};

/// One consumer's stored position in a stream, with the lock that keeps a second consumer out.
///
/// ```no_run
/// # use futures::TryStreamExt;
/// # async fn example(stream: ledger_client::dlog::LogStream) -> ledger_client::Result<()> {
/// let mut subscriber = stream.subscribe("billing").await?;
/// let mut records = subscriber.tail();
/// while let Some(record) = records.try_next().await? {
///     println!("{:?}", record.payload());
///     subscriber.commit(record.dlsn().next()).await?;
/// }
/// # Ok(()) }
/// ```
///
/// Java's `getAsyncLogReaderWithLock(id)` takes the same lock and starts at the same position.
/// Dropping the subscriber releases the lock in the background.
#[derive(Debug)]
#[doc(alias = "SubscriptionsStore")]
pub struct Subscriber {
    stream: LogStream,
    path: ZPath,
    lock: Lock,
    position: Option<Dlsn>,
    /// The version of the znode when it had that position.
    version: i32,
}

impl LogStream {
    /// Becomes the only consumer with this `id`. A new id starts with no position.
    ///
    /// # Errors
    ///
    /// [`DlogError::Locked`](super::DlogError::Locked) if another is still there after 30 s.
    pub async fn subscribe(&self, id: impl AsRef<str>) -> Result<Subscriber> {
        self.subscribe_until(id, DEFAULT_WAIT).await
    }

    /// Like [`subscribe`](Self::subscribe), with a limit on the wait for another consumer to end.
    pub async fn subscribe_until(
        &self,
        id: impl AsRef<str>,
        limit: impl Into<Deadline>,
    ) -> Result<Subscriber> {
        let deadline = limit.into();
        let (zk, path) = (&self.namespace.zk, self.subscriber_node(id.as_ref())?);
        let queue = format!("{path}/readLock");
        let lock = loop {
            self.require().await?;
            let folder = Folder::at(zk, &queue).await?;
            if !folder.exists() {
                // If the stream is deleted at this moment, the check keeps us from recreating a
                // part of it.
                let change =
                    zk.transaction().uncompressed().check(self.node("ledgers"), Version::Any);
                match commit(zk, folder.make_in(change)?).await {
                    Err(error)
                        if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NodeExists) =>
                    {
                        continue;
                    }
                    made => made?,
                }
            }
            if let Some(lock) = Lock::acquire(zk, &queue, deadline).await? {
                break lock;
            }
        };
        let mut subscriber =
            Subscriber { stream: self.clone(), path, lock, position: None, version: 0 };
        subscriber.reload().await.map(|()| subscriber)
    }

    /// The position of each subscriber that has committed one, by its id.
    pub async fn subscribers(&self) -> Result<BTreeMap<String, Dlsn>> {
        self.require().await?;
        let zk = &self.namespace.zk;
        let ids = children_or_none(zk, &self.node("subscribers")).await?;
        let paths = ids.iter().map(|id| self.subscriber_node(id)).collect::<Result<Vec<_>>>()?;
        let nodes = zk.get_many(&paths).uncompressed().await?;
        let mut positions = BTreeMap::new();
        for ((id, path), node) in ids.into_iter().zip(paths).zip(nodes) {
            if let Some(node) = unless(ErrorKind::NoNode, node)? {
                positions.extend(position_in(&path, &node)?.map(|position| (id, position)));
            }
        }
        Ok(positions)
    }

    /// Forgets a subscriber, and returns whether there was one. Its consumer can commit no more.
    pub async fn delete_subscriber(&self, id: impl AsRef<str>) -> Result<bool> {
        let id = id.as_ref();
        let deleted = self.namespace.zk.delete(self.subscriber_node(id)?).recursive().await;
        Ok(unless(ErrorKind::NoNode, deleted)?.is_some())
    }

    fn subscriber_node(&self, id: &str) -> Result<ZPath> {
        Ok(ZPath::new(self.node("subscribers"))?.child(id)?)
    }

    async fn require(&self) -> Result<()> {
        if self.exists().await? { Ok(()) } else { Err(self.missing()) }
    }
}

impl Subscriber {
    /// Where the consumer should resume, or `None` if it has never committed.
    pub fn position(&self) -> Option<Dlsn> {
        self.position
    }

    /// [Tails](LogStream::tail) the stream from the position, or else from the oldest record.
    pub fn tail(&self) -> Records {
        self.stream.tail(self.position.map_or(Start::Oldest, Start::At))
    }

    /// Stores where the consumer should resume: the [`next`](Dlsn::next) position after the last
    /// record that it has processed. The stored position never moves back.
    ///
    /// # Errors
    ///
    /// [`DlogError::LockLost`](super::DlogError::LockLost) if the session has ended, so that there
    /// may be another consumer.
    #[doc(alias = "advanceCommitPosition")]
    pub async fn commit(&mut self, position: Dlsn) -> Result<()> {
        while self.position < Some(position) {
            let change = self.lock.node.transaction();
            let change = change.set_if(&self.path, position.to_base64(), self.version);
            match commit(&self.stream.namespace.zk, change).await {
                Ok(()) => {
                    (self.position, self.version) = (Some(position), self.version.wrapping_add(1))
                }
                Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {
                    self.reload().await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Releases the lock.
    pub async fn close(self) {
        self.lock.release().await;
    }

    async fn reload(&mut self) -> Result<()> {
        let node = get_fresh(&self.stream.namespace.zk, &self.path).await?;
        self.lock.node.check().await?;
        let node = node.ok_or_else(|| self.lock.node.loss())?;
        (self.position, self.version) = (position_in(&self.path, &node)?, node.stat.version);
        Ok(())
    }
}

/// The znode is empty if it was made only to hold the lock.
fn position_in(path: &ZPath, node: &Node) -> Result<Option<Dlsn>> {
    if node.data.is_empty() {
        return Ok(None);
    }
    let reason = "it does not hold a DLSN".into();
    Dlsn::from_base64(&node.data)
        .map(Some)
        .ok_or(Error::BadMetadata { path: path.to_string(), reason })
}
