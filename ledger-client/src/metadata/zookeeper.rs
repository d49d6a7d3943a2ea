//! Ledger metadata in ZooKeeper, where Java clients and bookies expect it.

use std::sync::Arc;

use async_trait::async_trait;
use curator_framework::{Curator, ErrorKind, Stat, unless};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::layout::level_number;
use super::{MetadataStore, Version, Versioned, id_generator};
use crate::{Error, Layout, LedgerId, LedgerMetadata, Result};

/// How often a create is repeated because its reply was lost.
pub(super) const CREATE_ATTEMPTS: usize = 8;

pub(crate) struct ZooKeeperStore {
    zk: Curator,
    root: String,
    layout: Layout,
}

/// The children of a node that need not exist.
pub(crate) async fn children_or_none(zk: &Curator, path: &str) -> Result<Vec<String>> {
    match zk.children(path).await {
        Err(error) if error.kind() == ErrorKind::NoNode => Ok(Vec::new()),
        children => Ok(children?.names),
    }
}

impl ZooKeeperStore {
    pub(crate) async fn open(zk: Curator, root: String) -> Result<Self> {
        let path = format!("{root}/LAYOUT");
        let Some(node) = get_fresh(&zk, &path).await? else {
            return Err(Error::Unformatted { root });
        };
        let layout =
            Layout::decode(&node.data).map_err(|reason| Error::BadMetadata { path, reason })?;
        Ok(Self::new(zk, root, layout))
    }

    pub(crate) fn new(zk: Curator, root: String, layout: Layout) -> Self {
        Self { zk, root, layout }
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    pub(crate) fn path(&self, ledger: LedgerId) -> Result<String> {
        let path = self.layout.path(ledger).ok_or(Error::NoSuchLedger { ledger })?;
        Ok(format!("{}{path}", self.root))
    }
}

fn version(stat: Stat) -> Version {
    Version { incarnation: stat.czxid.0, number: stat.version }
}

/// Reads a node after a sync: the server may lag behind one that another client has used.
pub(crate) async fn get_fresh(zk: &Curator, path: &str) -> Result<Option<curator_framework::Node>> {
    zk.sync(path).await?;
    Ok(unless(ErrorKind::NoNode, zk.get(path).uncompressed().await)?)
}

#[async_trait]
impl MetadataStore for ZooKeeperStore {
    async fn reserve_id(&self) -> Result<LedgerId> {
        id_generator::generate(&self.zk, &self.root, self.layout).await
    }

    async fn create(&self, metadata: LedgerMetadata) -> Result<Versioned> {
        let ledger = metadata.id;
        let path = self.path(ledger).map_err(|_| {
            let layout = self.layout;
            Error::InvalidArgument(format!(
                "the ledger id {ledger} is too large for the layout {layout:?}"
            ))
        })?;
        let (data, metadata) = (bytes::Bytes::from(metadata.encode()), Arc::new(metadata));
        let (mut attempts, mut may_be_ours) = (0, false);
        loop {
            attempts += 1;
            let create = self.zk.create(&path).data(data.clone()).uncompressed().with_parents();
            let error = match create.await {
                Ok(created) => return Ok(Versioned { metadata, version: version(created.stat) }),
                Err(error) => error,
            };
            may_be_ours |= error.may_have_written();
            match error.kind() {
                // The record tells whose it is by its token, or in version 2 by its time and
                // ensemble (BookKeeper #1967).
                ErrorKind::NodeExists => {
                    let found = if may_be_ours { get_fresh(&self.zk, &path).await? } else { None };
                    return match found.filter(|node| node.data == data) {
                        Some(node) => Ok(Versioned { metadata, version: version(node.stat) }),
                        None => Err(Error::LedgerExists { ledger }),
                    };
                }
                kind if attempts < CREATE_ATTEMPTS && may_be_ours && kind.is_transient() => {}
                _ => return Err(error.into()),
            }
        }
    }

    async fn load(&self, ledger: LedgerId) -> Result<Versioned> {
        let path = self.path(ledger)?;
        let node = get_fresh(&self.zk, &path).await?.ok_or(Error::NoSuchLedger { ledger })?;
        let metadata = LedgerMetadata::decode(ledger, &node.data)
            .map_err(|reason| Error::BadMetadata { path, reason })?;
        Ok(Versioned { metadata: Arc::new(metadata), version: version(node.stat) })
    }

    async fn store(&self, metadata: &LedgerMetadata, expected: Version) -> Result<Option<Version>> {
        let ledger = metadata.id;
        let path = self.path(ledger)?;
        // ZooKeeper compares only the number, which starts again at 0 in a new node. A forgotten
        // writer would otherwise close a ledger that has taken over its id.
        if self.zk.exists(&path).await?.is_some_and(|stat| version(stat) != expected) {
            return Ok(None);
        }
        let set = self.zk.set(path, metadata.encode()).uncompressed();
        match set.version(expected.number).idempotent().await {
            Ok(stat) => Ok(Some(version(stat))),
            Err(error) if error.kind() == ErrorKind::BadVersion => Ok(None),
            Err(error) if error.kind() == ErrorKind::NoNode => Err(Error::NoSuchLedger { ledger }),
            Err(error) => Err(error.into()),
        }
    }

    async fn delete(&self, ledger: LedgerId) -> Result<()> {
        let Ok(path) = self.path(ledger) else { return Ok(()) };
        self.zk.delete(&path).quiet().await?;
        let mut rest = path.as_str();
        while let Some((parent, _)) =
            rest.rsplit_once('/').filter(|(parent, _)| *parent != self.root)
        {
            match self.zk.delete(parent).quiet().await {
                Ok(()) => rest = parent,
                Err(error) if error.kind() == ErrorKind::NotEmpty => break,
                Err(error) => {
                    tracing::warn!(path = parent, %error, "cannot prune the parent of a deleted ledger");
                    break;
                }
            }
        }
        Ok(())
    }

    fn list(&self) -> BoxStream<'static, Result<LedgerId>> {
        let (zk, root, shapes) = (self.zk.clone(), self.root.clone(), self.layout.shapes());
        let start = async move {
            zk.sync(&root).await?;
            let trees = shapes.iter().map(move |shape| walk(zk.clone(), root.clone(), shape, 0));
            Ok::<_, Error>(stream::iter(trees).flatten())
        };
        stream::once(start).try_flatten().boxed()
    }

    async fn watch(&self, ledger: LedgerId) -> Result<BoxStream<'static, ()>> {
        let changes = self.zk.watcher(self.path(ledger)?).await?.map(drop);
        // The watcher ends when the client closes. One more load then tells the reader why.
        Ok(changes.chain(stream::iter([()])).boxed())
    }
}

/// The ledgers below `path`, whose levels have the widths in `shape`. `high` is the number that
/// the levels above spell.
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
