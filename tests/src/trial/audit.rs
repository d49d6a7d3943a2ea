//! Reads what the servers hold, with a new client that has suffered no faults.

use std::collections::{BTreeMap, BTreeSet};

use curator_recipes::{Curator, ErrorKind};
use futures::{StreamExt, TryStreamExt, stream};
use ledger_client::LedgerClient;
use ledger_client::log::Position;

use super::history::{Event, Record, Recorder};
use super::worker::value_of;
use super::{Plan, Result, paths};

/// How many nodes or ledgers are read at once.
const AT_ONCE: usize = 16;

#[derive(Debug)]
pub struct Auditor<'a> {
    pub zk: Curator,
    pub plan: &'a Plan,
    pub history: &'a Recorder,
}

impl<'a> Auditor<'a> {
    pub async fn connect(servers: &str, plan: &'a Plan, history: &'a Recorder) -> Result<Self> {
        Ok(Self { zk: Curator::builder(servers).connect().await?, plan, history })
    }

    pub async fn bk(&self) -> Result<LedgerClient> {
        Ok(LedgerClient::new(&self.zk, &self.plan.ledger_root).await?)
    }

    /// Makes a node that the clients expect. Several workloads may ask for the same.
    pub async fn make(&self, path: &str) -> Result<()> {
        self.zk.create(path).with_parents().or_set().await?;
        Ok(())
    }

    /// The paths of a node's children, in order.
    pub async fn children(&self, path: &str) -> Result<Vec<String>> {
        self.zk.sync(path).await?;
        let mut names = match self.zk.children(path).await {
            Err(error) if error.kind() == ErrorKind::NoNode => Vec::new(),
            children => children?.names,
        };
        names.sort();
        Ok(names.iter().map(|name| format!("{path}/{name}")).collect())
    }

    /// Records the contents of every stream that anybody wrote to or read.
    pub async fn read_back(&self, history: &[Record]) -> Result<()> {
        let streams = history.iter().filter_map(|record| match &record.event {
            Event::Began { stream, .. } => stream.as_deref(),
            Event::Read { stream, .. } => Some(stream.as_str()),
            _ => None,
        });
        let bk = if self.plan.needs_bookies() { Some(self.bk().await?) } else { None };
        let read = async |stream: &str| {
            // One more attempt covers a bookie that has only just come back.
            let values = match self.contents(bk.as_ref(), stream, history).await {
                Err(_) => self.contents(bk.as_ref(), stream, history).await,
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

    async fn contents(
        &self,
        bk: Option<&LedgerClient>,
        stream: &str,
        history: &[Record],
    ) -> Result<Vec<String>> {
        if let Some((bk, id)) = bk.zip(stream.strip_prefix(paths::LEDGER)) {
            let entries = bk.open_ledger(id.parse::<u64>()?).recover().await?.read(..);
            return Ok(entries.map_ok(|entry| value_of(entry.payload())).try_collect().await?);
        }
        if let Some(bk) = bk.filter(|_| stream.starts_with(paths::LOG)) {
            let log = bk.log(stream)?;
            log.recover().await?;
            let first = log.info().await?.first;
            let rest = log.read(first..).map_ok(|record| value_of(record.payload()));
            return Ok([trimmed(history, stream, first)?, rest.try_collect().await?].concat());
        }
        let nodes = stream::iter(self.children(stream).await?);
        let nodes = nodes.map(|path| self.zk.get(path).into_future()).buffered(AT_ONCE);
        Ok(nodes.map_ok(|node| value_of(&node.data)).try_collect().await?)
    }
}

/// The records of `log` before `start`, taken from the reads in the history. Clients read every
/// record before they truncate it. So this fails for a record that nobody has read, as the log must
/// have lost it.
fn trimmed(history: &[Record], log: &str, start: Position) -> Result<Vec<String>> {
    let mut seen = BTreeMap::new();
    for record in history {
        if let Event::Read { stream, first, values, .. } = &record.event
            && stream == log
        {
            seen.extend((*first..).zip(values));
        }
    }
    let value =
        |at| seen.get(&at).map(|&it| it.clone()).ok_or(format!("nobody truncated record {at}"));
    Ok((0..start.0).map(value).collect::<std::result::Result<_, _>>()?)
}
