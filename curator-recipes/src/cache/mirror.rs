//! Keeps a tree like the server's, for as long as one watch misses nothing.
//!
//! It rests on one promise of the watch: a change is in its stream before the reply to any read that
//! shows it. Events only say what to read, except that deletions are applied as they come. Hence:
//!
//! - If no event is waiting after a reply, the tree is what the server held when it replied.
//! - A child of a re-created parent is never shown below the old one, whose deletion came first.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};

use super::builder::Plan;
use super::tree::{Fault, NODE_BYTES, Slot, Tree, identity};
use super::{Entry, Snapshot, Status};
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, EventKind, Node, Notice, Outcome, PersistentWatch,
    Result, Stat, WatchEvent, WatchMode, ZPath,
};

/// How many rounds of reads may try to reach a point in time before readers get what there is.
const ROUNDS: usize = 4;

/// How many nodes are read between looks at the watch.
const CHUNK: usize = 8192;

/// A chunk is read in parts, so that the server works on some while another is stored. The parts
/// are small because their data is in memory before it counts against the cache's limit.
const PART: usize = 128;
const PARTS_IN_FLIGHT: usize = 2;

/// The client has already copied data of less than this size out of its reply.
const SMALL_DATA: usize = 1 << 10;

pub(super) struct Mirror<'a, T> {
    zk: Curator,
    plan: &'a Plan<T>,
    watch: PersistentWatch,
    /// The last published tree, whose entries are used again where nothing has changed.
    known: Tree<T>,
    /// The next one. Each of its nodes but the root has a readable parent in it.
    draft: Tree<T>,
    /// The nodes to read.
    dirty: BTreeSet<ZPath>,
    /// About how much of the draft is new.
    changed_bytes: usize,
}

impl<'a, T> Mirror<'a, T> {
    /// Sets the watch. The first update reads everything.
    pub(super) async fn start(
        zk: Curator,
        plan: &'a Plan<T>,
        known: Tree<T>,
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
        Ok(Self { zk, plan, watch, known, draft, dirty, changed_bytes: 1 })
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

    /// Reads every change that has been heard of. Returns the result, and about how many of its
    /// bytes are new.
    pub(super) async fn update(&mut self, status: Status) -> Result<(Snapshot<T>, usize)> {
        self.note_waiting()?;
        for _ in 0..ROUNDS {
            let mut wave: Vec<_> = mem::take(&mut self.dirty).into_iter().collect();
            while !wave.is_empty() {
                let parents = self.read_nodes(&wave).await?;
                wave = self.list(&parents).await?;
            }
        }
        self.known = self.draft.clone();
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
            // The parent's stat changes with its children. Its read also follows up a deletion,
            // whose transaction may have more events on their way.
            if kind != EventKind::DataChanged {
                self.dirty.extend(path.parent());
            }
            if kind != EventKind::Deleted {
                self.dirty.insert(path);
            }
        }
        Ok(())
    }

    /// Has the unknown ancestors of `path` read, and says whether they let it into the cache.
    ///
    /// One stays unknown if it was unreadable when it was made: servers from 3.9.2 send no event then.
    fn note_ancestors(&mut self, path: &ZPath) -> Result<bool> {
        let scope = &self.plan.scope;
        let mut unknown = Vec::new();
        let mut node = path.as_str();
        while scope.root != node {
            node = parent_of(node);
            match self.draft.get(node) {
                Some(slot) if slot.stat().is_none() => return Ok(false),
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
            // No read is open now. One that was could bring back a node whose deletion is noted.
            self.note_waiting()?;
        }
        Ok(parents)
    }

    fn store_all(
        &mut self,
        paths: &[ZPath],
        readings: Vec<Result<Node>>,
        parents: &mut Vec<ZPath>,
    ) -> Result<()> {
        let mut readable_parent = None;
        for (path, reading) in paths.iter().zip(readings) {
            if *path != self.plan.scope.root {
                let parent = parent_of(path);
                if readable_parent != Some(parent) && !self.is_readable(parent) {
                    continue;
                }
                readable_parent = Some(parent);
            }
            if self.store(path, reading) && self.plan.scope.descends_from(path) {
                parents.push(path.clone());
            }
            self.check_size()?;
        }
        Ok(())
    }

    fn check_size(&self) -> Result<()> {
        let limit = self.plan.scope.max_bytes;
        if self.draft.bytes() <= limit {
            return Ok(());
        }
        let detail = "the cache cannot hold all its nodes; narrow it, or raise its `max_bytes`";
        let error =
            Error::not_sent(ErrorKind::TooLarge { size: self.draft.bytes(), limit }, detail);
        Err(error.with_path(self.plan.scope.root.clone()))
    }

    fn is_readable(&self, path: &str) -> bool {
        self.draft.get(path).and_then(Slot::stat).is_some()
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

    fn add_children(&self, parent: &ZPath, mut names: Vec<String>, to: &mut Vec<ZPath>) {
        let has_some = self.draft.below(parent).next().is_some();
        names.sort_unstable();
        to.reserve(names.len());
        for name in names {
            match parent.child(&name) {
                Ok(path) if has_some && self.draft.get(&path).is_some() => {}
                Ok(path) => to.extend(self.plan.scope.accepts(&path).then_some(path)),
                Err(error) => self.zk.report_background_error(error.with_path(parent.clone())),
            }
        }
    }

    /// Puts a reading into the draft, and says whether the node is new there and has children.
    fn store(&mut self, path: &ZPath, reading: Result<Node>) -> bool {
        let mut data_bytes = reading.as_ref().map_or(0, |node| node.data.len());
        let known = self.known.get(path);
        let faulty = |stat: Option<Stat>, error: Error| {
            let is_same =
                |old: &&Entry<T>| Some(identity(old.stat())) == stat.as_ref().map(identity);
            let last_good = known.and_then(Slot::entry).filter(is_same).cloned();
            Slot::Faulty(Arc::new(Fault { error: error.with_path(path.clone()), stat, last_good }))
        };
        let slot = match (reading, known) {
            (Err(error), _) if error.kind() == ErrorKind::NoNode => {
                self.remove(path);
                return false;
            }
            (Err(error), _) => faulty(None, error),
            (Ok(node), _) if self.plan.scope.hides(path) => Slot::Blank(Arc::new(node.stat)),
            (Ok(node), Some(Slot::Value(old))) if *old.stat() == node.stat => {
                Slot::Value(old.clone())
            }
            (Ok(node), _) => {
                let stat = node.stat;
                let decode = |node: Node| {
                    data_bytes = data_bytes.max(node.data.len());
                    (self.plan.decode)(path, node)
                };
                match self.unpack(path, node).and_then(decode) {
                    Ok(Some(value)) => {
                        Slot::Value(Entry::new(path.clone(), stat, value, data_bytes))
                    }
                    Ok(None) => Slot::Blank(Arc::new(stat)),
                    Err(error) => faulty(Some(stat), error),
                }
            }
        };
        if let Some(error) = slot.new_error(known)
            && slot.new_error(self.draft.get(path)).is_some()
        {
            self.zk.report_background_error(error.clone());
        }
        let stat = slot.stat().copied();
        self.changed_bytes += NODE_BYTES + data_bytes;
        // An entry that is used again shares its path with the map.
        let key = slot.entry().map_or(path, Entry::path).clone();
        if let Some(old) = self.draft.insert(key, slot) {
            if old.stat().map(identity) == stat.as_ref().map(identity) {
                return false;
            }
            self.draft.remove_below(path);
        }
        stat.is_some_and(|stat| stat.num_children > 0)
    }

    fn unpack(&self, path: &ZPath, node: Node) -> Result<Node> {
        if self.plan.scope.compressed.unwrap_or_else(|| self.zk.compresses_all()) {
            return self.zk.decompress(path, node);
        }
        if node.data.len() < SMALL_DATA {
            return Ok(node);
        }
        // Data that is a slice of a reply, even its only one, would keep all of that reply in memory.
        Ok(Node { data: Bytes::copy_from_slice(&node.data), ..node })
    }

    fn remove(&mut self, path: &ZPath) {
        self.changed_bytes += usize::from(self.draft.remove(path)) * NODE_BYTES;
    }
}

/// The parent of any path but `/`.
fn parent_of(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or(0).max(1)]
}

/// Reads nodes as they are stored.
async fn fetch(zk: &Curator, paths: &[ZPath]) -> Result<Vec<Result<Node>>> {
    // One path that the client's schemas forbid fails a whole call, before anything is sent.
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
