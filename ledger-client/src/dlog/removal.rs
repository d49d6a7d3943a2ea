//! Truncating a stream, deleting its old segments, and deleting all of it. All need its lock.

use curator_framework::{Deadline, ErrorKind, Transaction, unless};
use futures::TryStreamExt;
use futures::future::{ready, try_join_all};

use super::catalogue::LockedStream;
use super::format::{Segment, Truncation};
use super::lock::{DEFAULT_WAIT, Lock, LockNode};
use super::segments::Segments;
use super::stream::LAYOUT_VERSION;
use super::{Dlsn, LogStream};
use crate::log::commit;
use crate::metadata::{Folder, get_fresh};
use crate::{Error, Result};

/// How many segments one transaction changes. That keeps it far below ZooKeeper's limit.
const CHUNK: usize = 64;

/// Marks the completed segments' records before `dlsn` as truncated, oldest first.
pub(super) async fn mark(list: &mut Segments, lock: &LockNode, dlsn: Dlsn) -> Result<()> {
    let stream = list.stream.clone();
    let (zk, version) = (&stream.namespace.zk, stream.node("version"));
    let folder = Folder::at(zk, &stream.node("ledgers")).await?;
    loop {
        // Java's readers notice a mark only if the segment's znode is deleted and created again,
        // which resets its version. So these transactions check and raise the version of the znode
        // `version` instead. Otherwise a delayed transaction could move a mark back.
        let seen = get_fresh(zk, &version).await?.ok_or_else(|| stream.missing())?.stat.version;
        list.reload().await?;
        let completed = list.all.iter().take_while(|segment| segment.end.is_some());
        let marked: Vec<_> = completed.filter_map(|segment| segment.truncated(dlsn)).collect();
        if marked.is_empty() {
            return Ok(());
        }
        for (chunk, done) in marked.chunks(CHUNK).zip(0..) {
            let mut change =
                lock.transaction().set_if(&version, LAYOUT_VERSION, seen.wrapping_add(done));
            for segment in chunk {
                let path = stream.segment_node(&segment.name);
                change = change.delete(&path).op(folder.op(&path, segment.encode())?);
            }
            if !apply(&stream, lock, change).await? {
                break;
            }
        }
    }
}

/// Deletes the wholly truncated segments, except the newest completed segment. Returns how many it
/// deleted.
pub(super) async fn purge(list: &Segments, lock: &LockNode) -> Result<usize> {
    lock.check().await?;
    let completed = list.all.iter().take_while(|segment| segment.end.is_some()).count();
    let older = &list.all[..completed.saturating_sub(1)];
    let count = older.iter().take_while(|it| it.truncation == Truncation::All).count();
    remove(&list.stream, lock, &older[..count]).await.map(|()| count)
}

/// Deletes the oldest segments of a stream. Each ledger is deleted before the znode that names it,
/// so an interruption leaks no ledger.
async fn remove(stream: &LogStream, lock: &LockNode, segments: &[Segment]) -> Result<()> {
    let client = &stream.namespace.client;
    let delete = |change: Transaction, it: &Segment| change.delete(stream.segment_node(&it.name));
    for chunk in segments.chunks(CHUNK) {
        try_join_all(chunk.iter().map(|segment| client.delete_ledger(segment.ledger))).await?;
        if !apply(stream, lock, chunk.iter().fold(lock.transaction(), delete)).await? {
            // Some znodes are gone already, through a resent transaction or another purge. Delete
            // the rest one by one.
            for segment in chunk {
                apply(stream, lock, delete(lock.transaction(), segment)).await?;
            }
        }
    }
    Ok(())
}

/// Returns whether the change is known to be applied. If not, a znode has changed since it was read.
async fn apply(stream: &LogStream, lock: &LockNode, change: Transaction) -> Result<bool> {
    use ErrorKind::{BadVersion, NoNode};
    match commit(&stream.namespace.zk, change).await {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind(), BadVersion | NoNode) => {
            lock.check().await.map(|()| false)
        }
        Err(error) => Err(error.into()),
    }
}

impl LogStream {
    /// Deletes the stream with all its ledgers and subscribers, and returns whether it existed.
    /// Nested streams stay: deleting `a` does not delete `a/b`.
    ///
    /// # Errors
    ///
    /// [`DlogError::Locked`](super::DlogError::Locked) if a writer still has the lock after 30 s.
    ///
    /// # Cancel safety
    ///
    /// An interrupted delete may leave the stream without its oldest records. Call it again to
    /// finish.
    #[doc(alias = "deleteLog")]
    pub async fn delete(&self) -> Result<bool> {
        self.delete_until(DEFAULT_WAIT).await
    }

    /// Like [`delete`](Self::delete), with a limit on the wait for a writer to release the lock.
    pub async fn delete_until(&self, limit: impl Into<Deadline>) -> Result<bool> {
        let (zk, deadline) = (&self.namespace.zk, limit.into());
        let lock = loop {
            if get_fresh(zk, &self.home()).await?.is_none() {
                return Ok(false);
            }
            // An interrupted delete by Java may have removed the lock's znode, so create whatever
            // is missing.
            self.create().await?;
            if let Some(lock) = Lock::acquire(zk, &self.node("lock"), deadline).await? {
                break lock;
            }
        };
        let mut hold = LockedStream::new(self, lock).await?;
        hold.clear_allocation().await?;
        // Deleting a ledger does not stop its writer, so fence it first.
        for open in hold.list.all.iter().filter(|segment| segment.end.is_none()) {
            match self.recover(open).await {
                Ok(_) | Err(Error::NoSuchLedger { .. }) => {}
                Err(error) if error.is_lost() => {}
                Err(error) => return Err(self.in_segment(open, error)),
            }
        }
        remove(self, &hold.node, &hold.list.all).await?;
        self.remove_znodes(&hold).await?;
        tracing::info!(stream = %self.path(), "the stream is deleted");
        match zk.delete(self.path()).quiet().await {
            Err(error) if error.kind() != ErrorKind::NotEmpty => Err(error.into()),
            _ => Ok(true),
        }
    }

    /// Deletes the stream's remaining znodes. One transaction deletes the lock together with the
    /// rest, so that a waiting writer cannot start on a half-deleted stream.
    async fn remove_znodes(&self, hold: &LockedStream) -> Result<()> {
        let (zk, segments) = (&self.namespace.zk, self.segment_node(""));
        loop {
            let listed = get_fresh(zk, &self.node("ledgers")).await?;
            if listed.is_none_or(|node| node.stat.czxid != hold.list.stat.czxid) {
                return Ok(());
            }
            hold.node.check().await?;
            zk.delete(self.node("subscribers")).recursive().quiet().await?;
            let walk = zk.walk(self.home()).children_first().into_stream();
            let paths = walk.and_then(|visit| ready(visit.refusal.map_or(Ok(visit.path), Err)));
            let paths = paths.try_collect::<Vec<_>>().await;
            let Some(paths) = unless(ErrorKind::NoNode, paths)? else { continue };
            if paths.iter().any(|path| path.starts_with(&segments)) {
                return Err(self.taken_over());
            }
            let change = paths.iter().fold(hold.node.transaction(), Transaction::delete);
            match commit(zk, change).await {
                Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NotEmpty) => {}
                removed => return Ok(removed?),
            }
        }
    }
}
