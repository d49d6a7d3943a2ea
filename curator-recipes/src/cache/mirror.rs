//! Keeps a local tree equal to the server's, for as long as one watch misses no event.
//!
//! A watch event carries no data, so it only marks its node as *dirty*, which means "to be read". A
//! deletion is the exception, and is applied at once. An update reads the dirty nodes into a
//! *draft* tree. If a node is new and has children, it lists and reads those too, level by level.
//! The first update starts with only the root dirty, and so loads everything.
//!
//! Nodes can become dirty while others are read. So an update repeats this, up to [`ROUNDS`] times,
//! and then publishes the draft. If nodes are still dirty, the snapshot says that it does not show
//! one point in time, and the next update follows at once.
//!
//! All of this relies on one guarantee of ZooKeeper: the event for a change arrives before the
//! reply to any read that shows the change. Two things follow:
//!
//! - If nothing is left to read after a reply, and no event is waiting, the draft is exactly what the
//!   server held when it replied.
//! - If a parent is deleted and created again, the deletion arrives before any new child can be
//!   read. So a child of the new parent is never shown below the old one.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};

use super::plan::Plan;
use super::tree::{Fault, NODE_BYTES, Record, Tree, identity};
use super::{Entry, Snapshot, Status};
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, EventKind, Node, Notice, Outcome, PersistentWatch,
    Result, Stat, WatchEvent, WatchMode, ZPath,
};

/// Nodes can change while they are read, and are then read again. After this many rounds the draft
/// is published anyway, so that constant writes cannot keep readers from getting updates.
const ROUNDS: usize = 4;

/// How many nodes are read before the waiting watch events are handled.
const CHUNK: usize = 8192;

/// A chunk is read in parts of this many nodes, so that the server works on one part while we store
/// another. Parts are small, because a part's data is in memory before it counts against the
/// cache's limit.
const PART: usize = 128;
const PARTS_IN_FLIGHT: usize = 2;

/// Inserting in bulk copies a part of the map, which pays only for at least this many nodes.
const MIN_BULK: usize = 8;

/// The client copies data below this size out of the reply's buffer, so we need not copy it again.
const SMALL_DATA: usize = 1 << 10;

pub(super) struct Mirror<'a, T> {
    zk: Curator,
    plan: &'a Plan<T>,
    watch: PersistentWatch,
    /// The last published tree, whose entries are used again where nothing has changed.
    published: Tree<T>,
    /// The tree that will be published next. Every node in it, except the root, has a readable
    /// parent in it.
    draft: Tree<T>,
    /// The nodes to read.
    dirty: BTreeSet<ZPath>,
    /// Roughly how many bytes of the draft have changed since the last update. Zero means no
    /// change.
    changed_bytes: usize,
}

impl<'a, T> Mirror<'a, T> {
    /// Sets the watch. The first update reads everything.
    pub(super) async fn start(
        zk: Curator,
        plan: &'a Plan<T>,
        published: Tree<T>,
        has_quorum: bool,
    ) -> Result<Self> {
        let (session, root) = (zk.session(), &plan.scope.root);
        let mode = if plan.scope.max_depth == 0 { WatchMode::Node } else { WatchMode::Recursive };
        let watch = session.add_watch(root, mode);
        let synced = has_quorum.then(|| session.sync(root));
        let watch = watch.await?;
        if let Some(synced) = synced {
            synced.await?;
        }
        let (draft, dirty) = (Tree::new(), BTreeSet::from([root.clone()]));
        Ok(Self { zk, plan, watch, published, draft, dirty, changed_bytes: 1 })
    }

    /// Makes the next update read everything.
    pub(super) fn start_over(&mut self) {
        self.draft = Tree::new();
        self.dirty = BTreeSet::from([self.plan.scope.root.clone()]);
        self.changed_bytes += 1;
    }

    /// Waits until there is something to read. It is cancel safe.
    pub(super) async fn outdated(&mut self) -> Result<()> {
        while self.dirty.is_empty() {
            let notice = self.watch.next().await;
            self.note(notice)?;
        }
        Ok(())
    }

    /// Reads every node that the watch has reported so far. Returns the new snapshot, and roughly
    /// how many of its bytes have changed.
    pub(super) async fn update(&mut self, status: Status) -> Result<(Snapshot<T>, usize)> {
        self.note_waiting()?;
        for _ in 0..ROUNDS {
            let mut wave: Vec<_> = mem::take(&mut self.dirty).into_iter().collect();
            while !wave.is_empty() {
                let parents = self.read_nodes(&wave).await?;
                wave = self.list(&parents).await?;
            }
        }
        self.published = self.draft.clone();
        let point_in_time = self.dirty.is_empty();
        let (root, tree) = (self.plan.scope.root.clone(), self.draft.clone());
        let snapshot = Snapshot { root, tree, status, point_in_time, failure: None };
        Ok((snapshot, mem::take(&mut self.changed_bytes)))
    }

    fn note_waiting(&mut self) -> Result<()> {
        while let Some(notice) = self.watch.next().now_or_never() {
            self.note(notice)?;
        }
        Ok(())
    }

    fn note(&mut self, notice: Option<Notice>) -> Result<()> {
        let Some(Notice::Event(WatchEvent { kind, path, .. })) = notice else {
            let gap = Error::new(ErrorKind::ConnectionLoss, Outcome::Refused);
            return Err(gap.with_detail("changes may have been missed"));
        };
        if kind == EventKind::ChildrenChanged || !self.plan.scope.reaches(&path) {
            return Ok(());
        }
        if kind == EventKind::Deleted {
            self.remove(&path);
            self.dirty.remove(&path);
        }
        if path == self.plan.scope.root {
            self.dirty.insert(path);
        } else if self.note_ancestors(&path)? && self.plan.scope.accepts(&path) {
            // The parent is read too, because its stat changes with its children. After a deletion
            // this read has a second purpose. The deletion may be part of a transaction whose other
            // events are still on their way, and they arrive before the reply.
            if kind != EventKind::DataChanged {
                self.dirty.extend(path.parent());
            }
            if kind != EventKind::Deleted {
                self.dirty.insert(path);
            }
        }
        Ok(())
    }

    /// Marks as dirty those ancestors of `path` that are not in the draft. Returns `false` if an
    /// ancestor is unreadable or filtered out, so that `path` does not belong in the cache.
    ///
    /// An ancestor can be missing from the draft because it was unreadable when it was created.
    /// Servers from 3.9.2 send no event in that case.
    fn note_ancestors(&mut self, path: &ZPath) -> Result<bool> {
        let scope = &self.plan.scope;
        let mut unknown = Vec::new();
        let mut node = path.as_str();
        while scope.root != node {
            node = parent_of(node);
            match self.draft.get(node) {
                Some(record) if record.stat().is_none() => return Ok(false),
                None if !self.dirty.contains(node) => unknown.push(node),
                _ => break,
            }
        }
        for node in unknown.into_iter().rev() {
            let node = ZPath::new(node)?;
            if node != scope.root && !scope.accepts(&node) {
                return Ok(false);
            }
            self.dirty.insert(node);
        }
        Ok(true)
    }

    /// Reads and stores nodes, parents first. Returns those that are new and have children to load.
    async fn read_nodes(&mut self, paths: &[ZPath]) -> Result<Vec<ZPath>> {
        let mut parents = Vec::new();
        for chunk in paths.chunks(CHUNK) {
            let zk = self.zk.clone();
            let mut unsent = chunk.chunks(PART);
            let mut parts = FuturesOrdered::new();
            for part in chunk.chunks(PART) {
                for next in unsent.by_ref().take(PARTS_IN_FLIGHT - parts.len()) {
                    parts.push_back(fetch(&zk, next));
                }
                let readings = parts.next().await.expect("each part is read")?;
                self.store_all(part, readings, &mut parents)?;
            }
            // Events are handled only here, while no read is in flight. Otherwise an older reply
            // could put back a node whose deletion has just been applied.
            self.note_waiting()?;
        }
        Ok(parents)
    }

    /// Stores one reading for each of `paths`, and adds to `parents` the nodes to list next.
    fn store_all(
        &mut self,
        paths: &[ZPath],
        readings: Vec<Result<Node>>,
        parents: &mut Vec<ZPath>,
    ) -> Result<()> {
        let (scope, mut readings) = (&self.plan.scope, readings.into_iter());
        let are_siblings = |a: &ZPath, b: &ZPath| *a != scope.root && parent_of(a) == parent_of(b);
        for siblings in paths.chunk_by(are_siblings) {
            let first = &siblings[0];
            let readings = siblings.iter().zip(readings.by_ref());
            if *first != scope.root && !self.is_readable(parent_of(first)) {
                readings.for_each(drop);
            } else if siblings.len() >= MIN_BULK && self.draft.has_gap_for(siblings) {
                self.store_new(readings, parents)?;
            } else {
                for (path, reading) in readings {
                    if self.store(path, reading) && scope.descends_from(path) {
                        parents.push(path.clone());
                    }
                    self.check_size(0)?;
                }
            }
        }
        Ok(())
    }

    /// Does what [`store`](Self::store) does, but in bulk, for siblings that are not in the draft.
    fn store_new<'p>(
        &mut self,
        readings: impl Iterator<Item = (&'p ZPath, Result<Node>)>,
        parents: &mut Vec<ZPath>,
    ) -> Result<()> {
        let (mut records, mut bytes) = (Vec::with_capacity(PART), 0);
        for (path, reading) in readings {
            let Some((key, record)) = self.make_record(path, reading) else { continue };
            if record.stat().is_some_and(|stat| stat.num_children > 0)
                && self.plan.scope.descends_from(path)
            {
                parents.push(path.clone());
            }
            bytes += record.bytes(path);
            self.check_size(bytes)?;
            records.push((key, record));
        }
        self.draft.fill_gap(records);
        Ok(())
    }

    /// Fails if the draft, with `more` bytes that are about to be added, is past the cache's limit.
    fn check_size(&self, more: usize) -> Result<()> {
        let (size, limit) = (self.draft.bytes() + more, self.plan.scope.max_bytes);
        if size <= limit {
            return Ok(());
        }
        let detail = "the cache cannot hold all its nodes; narrow it, or raise its `max_bytes`";
        let error = Error::not_sent(ErrorKind::TooLarge { size, limit }, detail);
        Err(error.with_path(self.plan.scope.root.clone()))
    }

    fn is_readable(&self, path: &str) -> bool {
        self.draft.get(path).and_then(Record::stat).is_some()
    }

    /// Returns the children of `parents` that have yet to be read.
    async fn list(&mut self, parents: &[ZPath]) -> Result<Vec<ZPath>> {
        let mut children = Vec::new();
        for chunk in parents.chunks(CHUNK) {
            let lists = self.zk.children_many(chunk).deadline(Deadline::Never).await?;
            for (parent, list) in chunk.iter().zip(lists) {
                match list {
                    _ if !self.is_readable(parent) => {}
                    Ok(names) => self.add_children(parent, names, &mut children),
                    Err(error) => _ = self.store(parent, Err(error)),
                }
            }
            self.note_waiting()?;
        }
        Ok(children)
    }

    /// Adds to `to` the children that the filters accept and the draft lacks, in order.
    fn add_children(&self, parent: &ZPath, names: Vec<String>, to: &mut Vec<ZPath>) {
        let has_some = self.draft.below(parent).next().is_some();
        to.reserve(names.len());
        for name in sorted(names) {
            match parent.child(&name) {
                Ok(path) if has_some && self.draft.get(&path).is_some() => {}
                Ok(path) => to.extend(self.plan.scope.accepts(&path).then_some(path)),
                Err(error) => self.zk.report_background_error(error.with_path(parent.clone())),
            }
        }
    }

    /// Puts a reading into the draft. Returns `true` if the node is new there and has children,
    /// which must then be listed.
    fn store(&mut self, path: &ZPath, reading: Result<Node>) -> bool {
        let Some((key, record)) = self.make_record(path, reading) else {
            self.remove(path);
            return false;
        };
        let stat = record.stat().copied();
        if let Some(old) = self.draft.insert(key, record) {
            if old.stat().map(identity) == stat.as_ref().map(identity) {
                return false;
            }
            // Another node has taken the path, or the node has become readable or unreadable.
            self.draft.remove_below(path);
        }
        stat.is_some_and(|stat| stat.num_children > 0)
    }

    /// Decodes a reading, and reports its error if that is new. Returns the record with its key for
    /// the draft, or `None` if the node does not exist.
    fn make_record(&mut self, path: &ZPath, reading: Result<Node>) -> Option<(ZPath, Record<T>)> {
        let mut data_bytes = reading.as_ref().map_or(0, |node| node.data.len());
        let published = self.published.get(path);
        let faulty = |stat: Option<Stat>, error: Error| {
            let is_same =
                |old: &&Entry<T>| Some(identity(old.stat())) == stat.as_ref().map(identity);
            let last_good = published.and_then(Record::entry).filter(is_same).cloned();
            Record::Faulty(Arc::new(Fault {
                error: error.with_path(path.clone()),
                stat,
                last_good,
            }))
        };
        let record = match (reading, published) {
            (Err(error), _) if error.kind() == ErrorKind::NoNode => return None,
            (Err(error), _) => faulty(None, error),
            (Ok(node), _) if self.plan.scope.hides(path) => Record::Blank(Arc::new(node.stat)),
            (Ok(node), Some(Record::Value(old))) if *old.stat() == node.stat => {
                Record::Value(old.clone())
            }
            (Ok(node), _) => {
                let stat = node.stat;
                let decode = |node: Node| {
                    data_bytes = data_bytes.max(node.data.len());
                    (self.plan.decode)(path, node)
                };
                match self.unpack(path, node).and_then(decode) {
                    Ok(Some(value)) => {
                        Record::Value(Entry::new(path.clone(), stat, value, data_bytes))
                    }
                    Ok(None) => Record::Blank(Arc::new(stat)),
                    Err(error) => faulty(Some(stat), error),
                }
            }
        };
        if let Some(error) = record.new_error(published)
            && record.new_error(self.draft.get(path)).is_some()
        {
            self.zk.report_background_error(error.clone());
        }
        self.changed_bytes += NODE_BYTES + data_bytes;
        // If an old entry is reused, its path serves as the key, so that the text is stored once.
        Some((record.entry().map_or(path, Entry::path).clone(), record))
    }

    /// Prepares a node's data for the decoder: decompresses it, or copies it out of its reply.
    fn unpack(&self, path: &ZPath, node: Node) -> Result<Node> {
        if self.plan.scope.compressed.unwrap_or_else(|| self.zk.compresses_all()) {
            return self.zk.decompress(path, node);
        }
        if node.data.len() < SMALL_DATA {
            return Ok(node);
        }
        // Large data is a slice of the reply's buffer. Keeping the slice would keep the whole
        // buffer in memory, even if the reply had only this node.
        Ok(Node { data: Bytes::copy_from_slice(&node.data), ..node })
    }

    fn remove(&mut self, path: &ZPath) {
        self.changed_bytes += usize::from(self.draft.remove(path)) * NODE_BYTES;
    }
}

/// `names` in the order of their text.
///
/// The server is idle while a long list is sorted, so this avoids most comparisons of strings. It
/// compares a number first, made of the 8 bytes that follow the prefix which all names share.
fn sorted(names: Vec<String>) -> impl Iterator<Item = String> {
    let first = names.first().map_or(&[][..], String::as_bytes);
    let shared =
        |name: &String| first.iter().zip(name.bytes()).take_while(|(a, b)| *a == b).count();
    let prefix = names.iter().map(shared).min().unwrap_or(0);
    let mut keyed = Vec::from_iter(names.into_iter().map(|name| {
        let mut key = [0; 8];
        key.iter_mut().zip(&name.as_bytes()[prefix..]).for_each(|(to, from)| *to = *from);
        (u64::from_be_bytes(key), name)
    }));
    keyed.sort_unstable();
    keyed.into_iter().map(|(_, name)| name)
}

/// The parent of any path but `/`.
fn parent_of(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or(0).max(1)]
}

/// Reads nodes without decompressing them, with one result for each path.
async fn fetch(zk: &Curator, paths: &[ZPath]) -> Result<Vec<Result<Node>>> {
    // If the client's schemas forbid one path, the whole call fails before anything is sent. Each
    // path is then read alone, so that only the forbidden ones fail.
    let is_forbidden = |error: &Error| error.kind() == ErrorKind::SchemaViolation;
    let read = |paths| zk.get_many(paths).uncompressed().deadline(Deadline::Never);
    match read(paths).await {
        Err(error) if is_forbidden(&error) => {}
        readings => return readings,
    }
    let read_alone = |path| async move {
        match read(path).await {
            Err(error) if is_forbidden(&error) => Ok(Err(error)),
            readings => Ok(readings?.pop().expect("each path has a result")),
        }
    };
    try_join_all(Vec::from_iter(paths.chunks(1).map(read_alone))).await
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(curator_test::proptest_config(256))]

        #[test]
        fn names_are_sorted_as_text(prefix in "[aé]{0,10}", tails in vec("[aéè]{0,12}", 0..30)) {
            let mut names = Vec::from_iter(tails.iter().map(|tail| format!("{prefix}{tail}")));
            let found = Vec::from_iter(super::sorted(names.clone()));
            names.sort();
            prop_assert_eq!(found, names);
        }
    }
}
