//! A stream's list of segments in ZooKeeper.

use std::collections::{BTreeMap, BTreeSet};

use curator_framework::{ErrorKind, Stat, Watcher, unless};

use super::format::{END_TXID, Segment, Truncation};
use super::{Dlsn, LogStream};
use crate::Result;
use crate::metadata::fresh;

/// A copy of a stream's list of segments. If the stream is deleted and another is created under its
/// name, a reload fails with `NoSuchLog`.
pub(super) struct Segments {
    pub(super) stream: LogStream,
    /// Oldest first, with consecutive numbers.
    pub(super) all: Vec<Segment>,
    /// The stat of the znode `ledgers` when the list was read.
    pub(super) stat: Stat,
}

impl Segments {
    /// Loads the list. It reflects every change that finished before this call.
    pub(super) async fn load(stream: &LogStream) -> Result<Self> {
        loop {
            let (names, stat) = list(stream).await?;
            if let Some(all) = read(stream, names.iter().collect()).await? {
                return Ok(Self { stream: stream.clone(), all: in_order(stream, all)?, stat });
            }
        }
    }

    /// Reads only the znodes that can have changed, so that following a long stream stays cheap.
    ///
    /// A completed segment changes only by a truncation, which keeps its name. Every truncation
    /// changes the oldest segment that is not wholly truncated. So if that segment is unchanged,
    /// the other completed segments need not be read again.
    pub(super) async fn reload(&mut self) -> Result<()> {
        let stream = &self.stream;
        let oldest =
            self.all.iter().find(|it| it.end.is_some() && it.truncation != Truncation::All);
        let settled = self.all.iter().filter(|it| it.end.is_some() && Some(*it) != oldest);
        let mut known: BTreeMap<_, _> = settled.map(|it| (it.name.as_str(), it)).collect();
        let (all, stat) = loop {
            let (names, stat) = list(stream).await?;
            if stat.czxid != self.stat.czxid {
                return Err(stream.missing());
            }
            if stat.cversion == self.stat.cversion {
                self.stat = stat;
                return Ok(());
            }
            let unknown = names.iter().filter(|name| !known.contains_key(name.as_str()));
            let Some(mut all) = read(stream, unknown.collect()).await? else { continue };
            if oldest.is_some_and(|oldest| !all.contains(oldest)) && !known.is_empty() {
                known.clear();
                continue;
            }
            all.extend(names.iter().filter_map(|name| known.get(name.as_str()).copied().cloned()));
            break (all, stat);
        };
        (self.all, self.stat) = (in_order(stream, all)?, stat);
        Ok(())
    }

    /// Yields whenever the list may have changed since this call returned.
    pub(super) async fn watch(&self) -> Result<Watcher> {
        Ok(self.stream.namespace.zk.watcher(self.stream.node("ledgers")).await?)
    }

    /// The segments from this number on.
    pub(super) fn starting_at(&self, number: u64) -> &[Segment] {
        &self.all[self.all.partition_point(|segment| segment.number < number)..]
    }

    pub(super) fn get(&self, number: u64) -> Option<&Segment> {
        self.starting_at(number).first().filter(|segment| segment.number == number)
    }

    /// The number of the oldest segment, or of the next one if there is none.
    pub(super) fn first_number(&self) -> u64 {
        self.all.first().map_or_else(|| self.next_number(), |first| first.number)
    }

    pub(super) fn next_number(&self) -> u64 {
        self.all.last().map_or(self.stream.namespace.first_segment, |last| last.number + 1)
    }

    /// The first position that is not truncated.
    pub(super) fn first(&self) -> Dlsn {
        let oldest = self.all.iter().find(|segment| segment.truncation != Truncation::All);
        oldest.map_or(Dlsn::new(self.next_number(), 0, 0), Segment::mark)
    }

    /// Whether the last segment is completed, and holds the end of the stream.
    pub(super) fn has_ended(&self) -> bool {
        let end = self.all.last().and_then(|last| last.end);
        end.is_some_and(|end| end.txid == END_TXID.cast_signed())
    }
}

async fn list(stream: &LogStream) -> Result<(BTreeSet<String>, Stat)> {
    let (zk, path) = (&stream.namespace.zk, stream.node("ledgers"));
    let list = || async { Ok(unless(ErrorKind::NoNode, zk.children(&path).await)?) };
    let listing = fresh(zk, list).await?.ok_or_else(|| stream.missing())?;
    Ok((listing.names.into_iter().collect(), listing.stat))
}

/// Reads the segments with these names. `None` means that one has been deleted, so the listing is
/// out of date.
async fn read(stream: &LogStream, names: Vec<&String>) -> Result<Option<Vec<Segment>>> {
    let paths: Vec<_> = names.iter().map(|name| stream.segment_node(name)).collect();
    let nodes = stream.namespace.zk.get_many(paths).uncompressed().await?;
    let mut segments = Vec::with_capacity(names.len());
    for (name, node) in names.into_iter().zip(nodes) {
        let Some(node) = unless(ErrorKind::NoNode, node)? else { return Ok(None) };
        segments.push(Segment::decode(name, &node.data).map_err(|why| stream.damaged(name, why))?);
    }
    Ok(Some(segments))
}

fn in_order(stream: &LogStream, mut all: Vec<Segment>) -> Result<Vec<Segment>> {
    all.sort_by_key(|segment| segment.number);
    if let Some([before, after]) = all.array_windows().find(|[a, b]| a.number + 1 != b.number) {
        let reason = format!(
            "it has the number {}, but the one before it, {}, has {}",
            after.number, before.name, before.number
        );
        return Err(stream.damaged(&after.name, reason));
    }
    Ok(all)
}
