//! Ledger metadata in ZooKeeper, where Java clients and bookies expect it.

use std::sync::Arc;

use curator_framework::retry::NTimes;
use curator_framework::{Curator, ErrorKind, Node, unless};
use futures::future::{OptionFuture, join, join_all};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::id_generator::IdGenerator;
use super::layout::level_number;
use super::watches::RecordWatches;
use super::{Version, Versioned, children_or_none, fresh, get_fresh, get_or_none};
use crate::{Error, Layout, LedgerId, LedgerMetadata, Result};

/// The records of one cluster's ledgers.
///
/// ZooKeeper applies each write at most once, however often it is sent:
///
/// | Write | Why a second copy is refused |
/// |---|---|
/// | Drawing an id | The node has a unique name, and a late copy is removed |
/// | Creating a record | The same transaction deletes the node that the id was drawn with |
/// | Changing a record | It names the record's version |
/// | Deleting a record | A ledger's id is not used again |
pub(crate) struct ZooKeeperStore {
    pub(super) zk: Curator,
    pub(super) root: String,
    pub(super) layout: Layout,
    pub(super) ids: IdGenerator,
    watches: RecordWatches,
}

impl ZooKeeperStore {
    pub(crate) async fn open(zk: Curator, root: String) -> Result<Self> {
        let ids = IdGenerator::default();
        let (layout, ()) = join(Self::read_layout(&zk, &root), ids.warm_up(&zk, &root)).await;
        Ok(Self { ids, ..Self::new(zk, root, layout?) })
    }

    pub(crate) fn new(zk: Curator, root: String, layout: Layout) -> Self {
        Self { zk, root, layout, ids: IdGenerator::default(), watches: RecordWatches::default() }
    }

    pub(crate) async fn read_layout(zk: &Curator, root: &str) -> Result<Layout> {
        let path = format!("{root}/LAYOUT");
        if let Some(node) = get_fresh(zk, &path).await? {
            return Layout::decode(&node.data)
                .map_err(|reason| Error::BadMetadata { path, reason });
        }
        if zk.exists(format!("{root}/INSTANCEID")).await?.is_none() {
            return Err(Error::Unformatted { root: root.into() });
        }
        // Pulsar writes no `LAYOUT` node, and always uses the hierarchical layout. But a cluster
        // with another layout may have lost the node. Reading that cluster as hierarchical would
        // make its ledgers look deleted and its bookies unused, so check for that.
        let is_flat = |name: &String| level_number(Layout::Flat.shapes()[0], name).is_some();
        if children_or_none(zk, root).await?.iter().any(is_flat)
            || zk.exists(format!("{root}/000/0000/0000")).await?.is_some()
        {
            let reason =
                "it is missing, and the ledgers lie in another layout than Pulsar's".into();
            return Err(Error::BadMetadata { path, reason });
        }
        Ok(Layout::Hierarchical)
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    pub(crate) fn path(&self, ledger: LedgerId) -> Result<String> {
        let path = self.layout.path(ledger).ok_or(Error::NoSuchLedger { ledger })?;
        Ok(format!("{}{path}", self.root))
    }

    /// An id that no client is given again.
    pub(crate) async fn reserve_id(&self) -> Result<LedgerId> {
        Ok(self.ids.draw(&self.zk, &self.root, self.layout).await?.id)
    }

    /// The record, at least as new as every change that ended before this call.
    pub(crate) async fn load(&self, ledger: LedgerId) -> Result<Versioned> {
        let path = self.path(ledger)?;
        decode(ledger, &path, get_fresh(&self.zk, &path).await?)
    }

    /// As [`load`](Self::load), for several ledgers in one round trip.
    pub(crate) async fn load_many(&self, ledgers: &[LedgerId]) -> Result<Vec<Result<Versioned>>> {
        let read = |&ledger| async move {
            let path = self.path(ledger)?;
            decode(ledger, &path, get_or_none(&self.zk, &path).await?)
        };
        fresh(&self.zk, || async { Ok(join_all(ledgers.iter().map(read)).await) }).await
    }

    /// As [`load`](Self::load), and saves the next [`store`](Self::store) a round trip.
    pub(crate) async fn load_to_change(&self, ledger: LedgerId) -> Result<Versioned> {
        fresh(&self.zk, || self.read_watched(ledger)).await
    }

    /// The record as this client's server has it. It is watched unless the ledger is closed.
    pub(super) async fn read_watched(&self, ledger: LedgerId) -> Result<Versioned> {
        let path = self.path(ledger)?;
        let found = unless(ErrorKind::NoNode, self.zk.get(&path).uncompressed().watched().await)?;
        let (node, watch) = found.ok_or(Error::NoSuchLedger { ledger })?;
        let record = decode(ledger, &path, Some(node))?;
        if !record.metadata.is_closed() {
            self.watches.insert(ledger, record.version, watch);
        }
        Ok(record)
    }

    /// Replaces the record if it is at `expected`.
    ///
    /// `None` means that the record was at another version, possibly because an earlier attempt of
    /// this request was applied. After an error the change may have been made, or may still be
    /// made.
    pub(crate) async fn store(
        &self,
        metadata: &LedgerMetadata,
        expected: Version,
    ) -> Result<Option<Version>> {
        let ledger = metadata.id;
        let path = self.path(ledger)?;
        let mut set = self.zk.set(&path, metadata.encode()).uncompressed().version(expected.number);
        // ZooKeeper compares only the version number, which starts again at 0 if a node is deleted
        // and created again. So we also check that it is still the same node, by a watch or else by
        // a read. Without that, an old writer could close a new ledger that has been given the same
        // id.
        let watch = self.watches.take(&self.zk, ledger, expected);
        if watch.is_some() {
            // Do not retry on a new connection. The watch says nothing about the time without a
            // connection.
            set = set.retry_policy(NTimes::never());
        } else if self.zk.exists(&path).await?.is_some_and(|stat| expected != stat.into()) {
            return Ok(None);
        }
        let watch_again = watch.is_some() && !metadata.is_closed();
        let read = OptionFuture::from(watch_again.then(|| self.read_watched(ledger)));
        // If the read fails, the next change only takes a round trip more.
        match join(set.send(), read).await.0 {
            Ok(stat) => Ok(Some(stat.into())),
            Err(error) if error.kind() == ErrorKind::BadVersion => Ok(None),
            Err(error) if error.kind() == ErrorKind::NoNode => Err(Error::NoSuchLedger { ledger }),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes the record, if there is one, and the folders that it leaves empty.
    pub(crate) async fn delete(&self, ledger: LedgerId) -> Result<()> {
        let Ok(path) = self.path(ledger) else { return Ok(()) };
        let record = self.zk.delete(&path).unique().send();
        // A late copy can only delete an empty folder, which the next ledger makes again.
        let ends = path.rmatch_indices('/').take_while(|(end, _)| *end > self.root.len());
        let folders: Vec<_> = ends.map(|(end, _)| self.zk.delete(&path[..end]).send()).collect();
        let (deleted, pruned) = join(record, join_all(folders)).await;
        deleted?;
        for error in pruned.into_iter().filter_map(Result::err) {
            let kind = error.kind();
            if !matches!(kind, ErrorKind::NotEmpty | ErrorKind::NoNode) && !kind.is_outage() {
                tracing::warn!(%ledger, %error, "cannot remove the folder of a deleted ledger");
            }
        }
        Ok(())
    }

    /// The ids of all ledgers, rising.
    pub(crate) fn list(&self) -> BoxStream<'static, Result<LedgerId>> {
        let (zk, root, shapes) = (self.zk.clone(), self.root.clone(), self.layout.shapes());
        let start = async move {
            zk.sync(&root).await?;
            let trees = shapes.iter().map(move |shape| walk(zk.clone(), root.clone(), shape, 0));
            Ok::<_, Error>(stream::iter(trees).flatten())
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Yields whenever the record may have changed since this call returned.
    pub(crate) async fn watch(&self, ledger: LedgerId) -> Result<BoxStream<'static, ()>> {
        let changes = self.zk.watcher(self.path(ledger)?).await?.map(drop);
        // The watcher ends when the client closes. One more load then tells the reader why.
        Ok(changes.chain(stream::iter([()])).boxed())
    }
}

fn decode(ledger: LedgerId, path: &str, node: Option<Node>) -> Result<Versioned> {
    let node = node.ok_or(Error::NoSuchLedger { ledger })?;
    let metadata = LedgerMetadata::decode(ledger, &node.data)
        .map_err(|reason| Error::BadMetadata { path: path.into(), reason })?;
    Ok(Versioned { metadata: Arc::new(metadata), version: node.stat.into() })
}

/// Lists the ledgers below `path`. `shape` has the number of digits in each remaining level, and
/// `high` is the number that the digits of the levels above make.
fn walk(
    zk: Curator,
    path: String,
    shape: &'static [usize],
    high: u64,
) -> BoxStream<'static, Result<LedgerId>> {
    let level = async move {
        let mut names = children_or_none(&zk, &path).await?;
        names.sort_unstable();
        let below = names.into_iter().filter_map(move |name| {
            let number = high * 10_u64.pow(shape[0] as u32) + level_number(shape, &name)?;
            Some(match &shape[1..] {
                [] => stream::iter([Ok(LedgerId(number))]).boxed(),
                rest => walk(zk.clone(), format!("{path}/{name}"), rest, number),
            })
        });
        Ok::<_, Error>(stream::iter(below).flatten())
    };
    stream::once(level).try_flatten().boxed()
}
