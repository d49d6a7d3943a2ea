//! The conductor's own look at the servers, with a client that no fault has touched.

use std::collections::BTreeSet;

use curator_recipes::values::AtomicLong;
use curator_recipes::{Curator, ErrorKind};
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::LedgerClient;

use crate::Result;
use crate::conductor::settle;
use crate::faults::Stage;
use crate::history::{Event, Nodes, Record, Recorder, Remains};
use crate::worker::{paths, value_of};

/// How many nodes or ledgers are read at once.
const AT_ONCE: usize = 16;

pub(crate) struct Auditor<'a> {
    zk: Curator,
    root: &'a str,
    history: &'a Recorder,
}

impl<'a> Auditor<'a> {
    pub(crate) async fn connect(stage: &Stage<'a>) -> Result<Self> {
        let zk = Curator::builder(stage.zk.connect_string()).connect().await?;
        Ok(Self { zk, root: stage.bk.root(), history: stage.history })
    }

    /// Makes the nodes that the clients expect.
    pub(crate) async fn prepare(stage: &Stage<'a>) -> Result<()> {
        let Self { zk, root, .. } = Self::connect(stage).await?;
        let journals = paths::JOURNALED.map(paths::journal);
        let others = [paths::QUEUE, paths::TREE, paths::LATEST_LEDGER];
        for path in journals.iter().map(String::as_str).chain(others) {
            zk.create(path).with_parents().await?;
        }
        LedgerClient::new(&zk, root).await?.log(paths::LOG)?.create().await?;
        zk.close().await;
        Ok(())
    }

    pub(crate) async fn queued(&self) -> Result<Vec<String>> {
        self.children(paths::QUEUE).await
    }

    pub(crate) async fn tree(&self) -> Result<Nodes> {
        let (mut nodes, mut open) = (Nodes::new(), vec![paths::TREE.to_owned()]);
        while let Some(path) = open.pop() {
            open.extend(self.children(&path).await?);
            nodes.extend(self.zk.exists(&path).await?.map(|stat| (path, stat.mzxid.0)));
        }
        Ok(nodes)
    }

    /// The paths of a node's children, in order.
    async fn children(&self, path: &str) -> Result<Vec<String>> {
        self.zk.sync(path).await?;
        let mut names = match self.zk.children(path).await {
            Err(error) if error.kind() == ErrorKind::NoNode => Vec::new(),
            children => children?.names,
        };
        names.sort();
        Ok(names.iter().map(|name| format!("{path}/{name}")).collect())
    }

    /// Records the counter, and the contents of every stream that anybody wrote to or read.
    pub(crate) async fn read_back(&self, history: &[Record]) -> Result<()> {
        self.zk.sync(paths::COUNTER).await?;
        let count = AtomicLong::new(&self.zk, paths::COUNTER)?.get().await?;
        self.history.record(Event::Counted(count.try_into()?));

        let streams = history.iter().filter_map(|record| match &record.event {
            Event::Began { stream, .. } => stream.as_deref(),
            Event::Read { stream, .. } => Some(stream.as_str()),
            _ => None,
        });
        let bk = LedgerClient::new(&self.zk, self.root).await?;
        let read = async |stream: &str| {
            // One more attempt covers a bookie that has only just come back.
            let values = match self.contents(&bk, stream).await {
                Err(_) => self.contents(&bk, stream).await,
                values => values,
            };
            self.history.record(match values {
                Ok(values) => Event::Stored { stream: stream.into(), values },
                Err(error) => Event::Broke(format!("{stream} cannot be read back: {error}")),
            });
        };
        stream::iter(streams.collect::<BTreeSet<_>>()).for_each_concurrent(AT_ONCE, read).await;
        Ok(())
    }

    async fn contents(&self, bk: &LedgerClient, stream: &str) -> Result<Vec<String>> {
        if let Some(id) = stream.strip_prefix(paths::LEDGER) {
            let entries = bk.open_ledger(id.parse::<u64>()?).recover().await?.read(..);
            return Ok(entries.map_ok(|entry| value_of(entry.payload())).try_collect().await?);
        }
        if stream == paths::LOG {
            let log = bk.log(stream)?;
            log.recover().await?;
            return Ok(log
                .read(..)
                .map_ok(|record| value_of(record.payload()))
                .try_collect()
                .await?);
        }
        let nodes = stream::iter(self.children(stream).await?);
        let nodes = nodes.map(|path| self.zk.get(path).into_future()).buffered(AT_ONCE);
        Ok(nodes.map_ok(|node| value_of(&node.data)).try_collect().await?)
    }

    /// Records the nodes and watches that outlive the recipes of `clients`, whose sessions are open.
    pub(crate) async fn find_remains(
        self,
        stage: &Stage<'_>,
        clients: &[String],
        unconsumed: Vec<String>,
    ) -> Result<()> {
        // The servers tell only how many watches on children there are, and not whose.
        stage.bk.bookies().iter().for_each(|bookie| bookie.kill());
        let (mut nodes, mut watches) = (Vec::new(), Vec::new());
        settle(async || {
            nodes.clear();
            let ephemerals = stage.zk.leader().await.ephemerals().await;
            let ours = ephemerals.into_iter().filter(|(_, path)| !path.starts_with(self.root));
            nodes.extend(ours.map(|(session, path)| format!("{path} of {session:#x}")));
            for client in clients {
                for receipt in self.children(&paths::receipts(client)).await? {
                    // One with a later version is a tombstone, which is meant to stay for a day.
                    if self.zk.exists(&receipt).await?.is_some_and(|stat| stat.version == 0) {
                        nodes.push(receipt);
                    }
                }
            }
            Ok(nodes.len())
        })
        .await?;
        self.zk.close().await;
        settle(async || {
            watches.clear();
            stage.zk.ready().await;
            for server in stage.zk.servers() {
                let count = server.metric("zk_watch_count").await;
                if count > 0 {
                    watches.push(format!("{count} on {server:?}: {:x?}", server.watches().await));
                }
            }
            Ok(watches.len())
        })
        .await?;
        self.history.record(Event::Left(Remains::Nodes, [unconsumed, nodes].concat()));
        self.history.record(Event::Left(Remains::Watches, watches));
        Ok(())
    }
}
