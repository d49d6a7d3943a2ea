//! Cursors: named positions in a log, which ZooKeeper stores for consumers.

use curator_framework::{ErrorKind, Node};
use futures::future::try_join;

use super::engine::Reach;
use super::format::{Place, token};
use super::index::{Index, commit};
use super::{Bookmark, Log, MAX_NAMES, Position, Records, check_name, info};
use crate::error::log::LogError;
use crate::metadata::{Folder, fresh, get_fresh, get_or_none};
use crate::{Error, Result};

/// One consumer's stored position in a log. [Retention](super::Retention) keeps the records that
/// the cursor has not passed.
///
/// ```no_run
/// # use futures::TryStreamExt;
/// # async fn example(log: ledger_client::log::Log) -> ledger_client::Result<()> {
/// let mut cursor = log.cursor("billing").await?;
/// let mut records = cursor.tail();
/// while let Some(record) = records.try_next().await? {
///     println!("{:?}", record.payload());
///     cursor.commit(record.bookmark()).await?;
/// }
/// # Ok(()) }
/// ```
///
/// A cursor has one consumer at a time. Opening it fences the previous consumer, which can still
/// read but can no longer commit. For that, the cursor's znode has a child named `owner`. Each open
/// raises that child's version, and each commit checks it.
///
/// Records that were read and not committed are read again by the next consumer.
#[derive(Debug)]
#[doc(alias = "subscription", alias = "consumer group")]
pub struct Cursor {
    log: Log,
    name: String,
    bookmark: Bookmark,
    /// The cursor's znode, and the version that it was last seen at.
    path: String,
    version: i32,
    /// The version that this consumer gave the owner's znode.
    epoch: i32,
}

/// A cursor as any client sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CursorInfo {
    /// Its name.
    pub name: String,
    /// The next record that its consumer needs.
    pub position: Position,
    /// How far `position` is behind the log's confirmed end, in records. Truncated records count
    /// too.
    pub lag: u64,
}

impl Log {
    /// Becomes the one consumer of the cursor `name`, and fences the one before. A new cursor starts
    /// at the oldest record. A log has up to 1,000, with names of up to 128 bytes.
    pub async fn cursor(&self, name: impl AsRef<str>) -> Result<Cursor> {
        let name = name.as_ref();
        check_name("cursor", name)?;
        let (zk, mut index, consumer) = (self.zk(), Index::open(self).await?, token());
        loop {
            index.check_alive()?;
            let Some(path) = index.head.cursors.get(name).map(|id| index.cursor_path(id)) else {
                index.propose_cursor(name, &consumer).await?;
                continue;
            };
            let owner_path = owner_path(&path);
            let read = || try_join(get_or_none(zk, &owner_path), get_or_none(zk, &path));
            let (Some(owner), Some(node)) = fresh(zk, read).await? else {
                index.reload_or(missing(path)).await?;
                continue;
            };
            if owner.data == consumer {
                let (log, position) = (index.head.identity(), position_in(&path, &node)?);
                let (version, epoch) = (node.stat.version, owner.stat.version);
                let bookmark = Bookmark { log, position };
                return Ok(Cursor {
                    log: self.clone(),
                    name: name.into(),
                    bookmark,
                    path,
                    version,
                    epoch,
                });
            }
            match zk.set(&owner_path, &consumer).uncompressed().version(owner.stat.version).await {
                Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {
                }
                set => _ = set?,
            }
        }
    }

    /// The log's cursors, in the order of their names. No consumer is disturbed.
    pub async fn cursors(&self) -> Result<Vec<CursorInfo>> {
        let mut index = Index::open(self).await?;
        let (names, positions) = loop {
            if let Some(positions) = index.cursor_positions().await? {
                break (index.head.cursors.clone().into_keys(), positions);
            }
        };
        let end = info::info(&mut index).await?.end.0;
        let describe =
            |(name, at)| CursorInfo { name, position: Position(at), lag: end.saturating_sub(at) };
        Ok(names.zip(positions).map(describe).collect())
    }

    /// Deletes a cursor, which fences its consumer. Returns whether there was one.
    pub async fn delete_cursor(&self, name: impl AsRef<str>) -> Result<bool> {
        let name = name.as_ref();
        let mut index = Index::open(self).await?;
        let Some(id) = index.head.cursors.get(name).cloned() else { return Ok(false) };
        while index.head.cursors.get(name) == Some(&id) {
            index.propose_without_cursors(&[name]).await?;
        }
        Ok(true)
    }
}

impl Cursor {
    /// The cursor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The position of the next record to deal with, as last committed.
    pub fn position(&self) -> Position {
        self.bookmark.position
    }

    /// [Reads](Log::read) from the cursor's position to the end of the log.
    pub fn read(&self) -> Records {
        self.log.read_from(self.bookmark)
    }

    /// [Follows](Log::tail) the log from the cursor's position.
    pub fn tail(&self) -> Records {
        self.log.tail_from(self.bookmark)
    }

    /// How many confirmed records there are from the cursor's position on.
    pub async fn lag(&self) -> Result<u64> {
        let end = info::info(&mut self.index().await?).await?.end;
        Ok(end.0.saturating_sub(self.position().0))
    }

    /// Moves the cursor forward to a record's [bookmark](super::Record::bookmark), with one write
    /// to ZooKeeper. The cursor never moves back, and never past a provisional record.
    ///
    /// # Errors
    ///
    /// [`LogError::CursorLost`] once the cursor has another consumer or has been deleted.
    /// [`LogError::Replaced`] for the bookmark of another log.
    ///
    /// # Cancel safety
    ///
    /// A commit that is dropped may still take effect, but it never overwrites a later commit.
    pub async fn commit(&mut self, bookmark: Bookmark) -> Result<()> {
        if bookmark.log != self.bookmark.log {
            return Err(Error::Log(LogError::Replaced { path: self.log.path().to_string() }));
        }
        self.store(|stored| stored.max(bookmark.position)).await
    }

    /// Moves the cursor to any position from the log's oldest record to its end. Use this also to
    /// resume when the cursor's next record has been truncated.
    ///
    /// # Errors
    ///
    /// [`Error::LogTruncated`], [`LogError::PastEnd`], and those of [`commit`](Self::commit). If the
    /// record is deleted during the call, the cursor may have moved to it all the same.
    pub async fn seek(&mut self, position: Position) -> Result<()> {
        let mut index = self.index().await?;
        index.require_kept(position)?;
        index.require_reached(position, Reach::Acknowledged).await?;
        self.store(|_| position).await?;
        // A retention may have read this cursor's old position, and be about to delete records from
        // `position` on. So raise the head's version: the retention's change then fails, and it
        // reads the cursors again. If another client changes the head first, that has the same
        // effect.
        index.reload().await?;
        index.propose(index.head.clone()).await?;
        index.require_kept(position)
    }

    async fn index(&self) -> Result<Index> {
        let index = Index::open(&self.log).await?;
        if index.head.identity() == self.bookmark.log { Ok(index) } else { Err(self.lost()) }
    }

    /// Stores a new position. `choose` computes it from the position that is stored now.
    async fn store(&mut self, choose: impl Fn(Position) -> Position) -> Result<()> {
        let zk = self.log.zk();
        loop {
            let position = choose(self.position());
            let place = Place { position: position.0 }.encode();
            let change = (zk.transaction().uncompressed())
                .check(owner_path(&self.path), self.epoch)
                .set_if(&self.path, place, self.version);
            let refusal = match commit(zk, change).await {
                Ok(()) => {
                    (self.bookmark.position, self.version) =
                        (position, self.version.wrapping_add(1));
                    return Ok(());
                }
                Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {
                    error
                }
                Err(error) => return Err(error.into()),
            };
            let with_doubt = |error: Error| match refusal.may_have_written() {
                true => error.in_doubt(),
                false => error,
            };
            if refusal.path().is_none_or(|path| path.as_str() != self.path) {
                return Err(with_doubt(self.lost()));
            }
            // The owner check passed, so the cursor is still ours. Its version can then only have
            // changed through an earlier write of ours whose reply was lost.
            let node = get_fresh(zk, &self.path).await.map_err(with_doubt)?;
            let node = node.ok_or_else(|| with_doubt(self.lost()))?;
            (self.bookmark.position, self.version) =
                (position_in(&self.path, &node)?, node.stat.version);
            if self.position() == position {
                return Ok(());
            }
        }
    }

    fn lost(&self) -> Error {
        Error::Log(LogError::CursorLost {
            path: self.log.path().to_string(),
            name: self.name.clone(),
        })
    }
}

impl Index {
    /// The position of each cursor, in the order of their names. `None` means that one has been
    /// deleted, and that the list has been reloaded.
    pub(super) async fn cursor_positions(&mut self) -> Result<Option<Vec<u64>>> {
        let paths: Vec<_> = self.head.cursors.values().map(|id| self.cursor_path(id)).collect();
        let nodes = self.log.zk().get_many(&paths).uncompressed().await?;
        let mut positions = Vec::new();
        for (path, node) in paths.into_iter().zip(nodes) {
            match node {
                Err(error) if error.kind() == ErrorKind::NoNode => {
                    return self.reload_or(missing(path)).await.map(|()| None);
                }
                node => positions.push(position_in(&path, &node?)?.0),
            }
        }
        Ok(Some(positions))
    }

    /// As [`propose`](Self::propose), with a new cursor at the oldest record.
    async fn propose_cursor(&mut self, name: &str, consumer: &str) -> Result<()> {
        if self.head.cursors.len() >= MAX_NAMES {
            return Err(Error::InvalidArgument(format!(
                "the log {} has {MAX_NAMES} cursors, and takes no more; delete those that are not used",
                self.log.path()
            )));
        }
        let (mut head, id) = (self.head.clone(), token());
        let (path, folder) =
            (self.cursor_path(&id), Folder::at(self.log.zk(), &self.folder()).await?);
        let nodes = (self.log.zk().transaction())
            .op(folder.op(&path, Place { position: head.start.position }.encode())?)
            .op(folder.op(&owner_path(&path), consumer.to_owned())?);
        head.cursors.insert(name.into(), id);
        self.propose_with(head, nodes).await
    }

    /// As [`propose`](Self::propose), without the cursors that have these names.
    pub(super) async fn propose_without_cursors(
        &mut self,
        names: &[impl AsRef<str>],
    ) -> Result<()> {
        let (mut head, mut deletes) = (self.head.clone(), self.log.zk().transaction());
        for id in names.iter().filter_map(|name| head.cursors.remove(name.as_ref())) {
            let path = self.cursor_path(&id);
            deletes = deletes.delete(owner_path(&path)).delete(path);
        }
        self.propose_with(head, deletes).await
    }

    fn cursor_path(&self, id: &str) -> String {
        format!("{}/cursor-{id}", self.folder())
    }
}

fn owner_path(cursor: &str) -> String {
    format!("{cursor}/owner")
}

fn position_in(path: &str, node: &Node) -> Result<Position> {
    Ok(Position(Place::decode(&node.data).map_err(|error| error.at(path.into()))?.position))
}

fn missing(path: String) -> Error {
    Error::BadMetadata { path, reason: "the znode of this cursor is missing".into() }
}
