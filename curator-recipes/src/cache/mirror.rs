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

use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};

use super::builder::Plan;
use super::tree::{Fault, Slot, Tree, identity};
use super::{Entry, Snapshot, Status};
use crate::{
    Curator, Deadline, Error, ErrorKind, EventKind, Node, Notice, Outcome, PersistentWatch, Result,
    Stat, WatchEvent, WatchMode, ZPath,
};

/// How many rounds of reads may try to reach a point in time before readers get what there is.
const ROUNDS: usize = 4;

/// How many nodes are read between looks at the watch: at first, at most, and as bytes of data.
const FIRST_CHUNK: usize = 128;
const LARGEST_CHUNK: usize = 8192;
const CHUNK_BYTES: usize = 8 << 20;

/// A chunk is read in parts, so that the server works on some while another is stored.
const PART: usize = 2048;
const PARTS_IN_FLIGHT: usize = 2;

/// About what a node takes in memory beside its data.
const NODE_BYTES: usize = 256;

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
    chunk: usize,
}

/// The answer to the read of one node.
enum Reading {
    Found(Node),
    Garbled(Stat, Error),
    Unreadable(Error),
    Gone,
}

impl From<Error> for Reading {
    fn from(error: Error) -> Self {
        if error.kind() == ErrorKind::NoNode { Self::Gone } else { Self::Unreadable(error) }
    }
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
        Ok(Self { zk, plan, watch, known, draft, dirty, changed_bytes: 1, chunk: FIRST_CHUNK })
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
        let snapshot = Snapshot { tree: self.draft.clone(), status, point_in_time };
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
        if kind == EventKind::ChildrenChanged || !self.plan.scope.covers(&path) {
            return Ok(());
        }
        if kind == EventKind::Deleted {
            self.remove(&path);
            self.dirty.remove(&path);
        }
        // The parent's stat changes with its children. Its read also follows up a deletion, whose
        // transaction may have more events on their way.
        let mut wants_parent = kind != EventKind::DataChanged;
        let root = &self.plan.scope.root;
        let mut line = Vec::new();
        let mut node = path.clone();
        while node != *root
            && let Some(parent) = node.parent()
        {
            let slot = self.draft.get(&parent);
            if slot.is_some_and(|slot| slot.stat().is_none()) {
                return Ok(());
            }
            // An ancestor is unknown if it was unreadable when it was made: servers from 3.9.2 send
            // no event then.
            if mem::take(&mut wants_parent) || slot.is_none() {
                line.push(parent.clone());
            }
            if slot.is_some() {
                break;
            }
            node = parent;
        }
        self.dirty.extend(line);
        if kind != EventKind::Deleted || path == *root {
            self.dirty.insert(path);
        }
        Ok(())
    }

    /// Reads and stores nodes, parents first. Returns those that are new and have children to load.
    async fn read_nodes(&mut self, mut paths: &[ZPath]) -> Result<Vec<ZPath>> {
        let mut parents = Vec::new();
        while !paths.is_empty() {
            let chunk;
            (chunk, paths) = paths.split_at(self.chunk.min(paths.len()));
            let bytes_before = self.changed_bytes;
            let (zk, compressed) = (self.zk.clone(), self.plan.scope.compressed);
            let mut unsent = chunk.chunks(PART);
            let mut parts = FuturesOrdered::new();
            for part in chunk.chunks(PART) {
                for next in unsent.by_ref().take(PARTS_IN_FLIGHT - parts.len()) {
                    parts.push_back(Self::fetch(&zk, next, compressed));
                }
                let readings = parts.next().await.expect("each part is read")?;
                self.store_all(part, readings, &mut parents);
            }
            // A few small nodes say little about the next ones, so the size grows by steps.
            let average = (self.changed_bytes - bytes_before) / chunk.len() + 1;
            let most = self.chunk.max(chunk.len() * 8).min(LARGEST_CHUNK);
            self.chunk = (CHUNK_BYTES / average).clamp(1, most);
            // No read is open now. One that was could bring back a node whose deletion is noted.
            self.note_waiting()?;
        }
        Ok(parents)
    }

    fn store_all(&mut self, paths: &[ZPath], readings: Vec<Reading>, parents: &mut Vec<ZPath>) {
        let mut readable_parent = None;
        for (path, reading) in paths.iter().zip(readings) {
            if *path != self.plan.scope.root {
                let parent = &path[..(path.len() - path.name().len() - 1).max(1)];
                if readable_parent != Some(parent) && !self.is_readable(parent) {
                    continue;
                }
                readable_parent = Some(parent);
            }
            if self.store(path, reading) && self.plan.scope.descends_from(path) {
                parents.push(path.clone());
            }
        }
    }

    fn is_readable(&self, path: &str) -> bool {
        self.draft.get(path).and_then(Slot::stat).is_some()
    }

    async fn fetch(
        zk: &Curator,
        paths: &[ZPath],
        compressed: Option<bool>,
    ) -> Result<Vec<Reading>> {
        let read = zk.get_many(paths).deadline(Deadline::Never);
        let results = match compressed {
            Some(true) => read.decompressed(),
            Some(false) => read.uncompressed(),
            None => read,
        };
        let results = results.await?;
        // Data that does not decompress comes without the stat, which says whether it has children.
        let is_garbled =
            |error: &Error| !matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth);
        let garbled: Vec<_> = std::iter::zip(paths, &results)
            .filter_map(|(path, result)| result.as_ref().is_err_and(is_garbled).then_some(path))
            .collect();
        let mut stored = Vec::new().into_iter();
        if !garbled.is_empty() {
            let read = zk.get_many(garbled).uncompressed().deadline(Deadline::Never);
            stored = read.await?.into_iter();
        }
        let reading = |result: Result<Node>| match result {
            Ok(node) => Reading::Found(node),
            Err(error) if is_garbled(&error) => match stored.next().expect("it was read again") {
                Ok(node) => Reading::Garbled(node.stat, error),
                Err(error) => error.into(),
            },
            Err(error) => error.into(),
        };
        Ok(results.into_iter().map(reading).collect())
    }

    /// Returns the children of `parents` that have yet to be read.
    async fn list(&mut self, parents: &[ZPath]) -> Result<Vec<ZPath>> {
        let mut children = Vec::new();
        for chunk in parents.chunks(LARGEST_CHUNK) {
            let lists = self.zk.children_many(chunk).deadline(Deadline::Never).await?;
            for (parent, list) in chunk.iter().zip(lists) {
                match list {
                    _ if !self.is_readable(parent) => {}
                    Ok(names) => self.add_children(parent, names, &mut children),
                    Err(error) => _ = self.store(parent, error.into()),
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
    fn store(&mut self, path: &ZPath, reading: Reading) -> bool {
        let known = self.known.get(path);
        let faulty = |stat: Option<Stat>, error: Error| {
            let is_same =
                |old: &&Entry<T>| Some(identity(old.stat())) == stat.as_ref().map(identity);
            let last_good = known.and_then(Slot::entry).filter(is_same).cloned();
            Slot::Faulty(Arc::new(Fault { error: error.with_path(path.clone()), stat, last_good }))
        };
        let slot = match (reading, known) {
            (Reading::Gone, _) => {
                self.remove(path);
                return false;
            }
            (Reading::Unreadable(error), _) => faulty(None, error),
            (Reading::Found(Node { stat, .. }) | Reading::Garbled(stat, _), _)
                if self.plan.scope.hides(path) =>
            {
                Slot::Blank(Arc::new(stat))
            }
            (Reading::Garbled(stat, error), _) => faulty(Some(stat), error),
            (Reading::Found(node), Some(Slot::Value(old))) if *old.stat() == node.stat => {
                Slot::Value(old.clone())
            }
            (Reading::Found(node), _) => {
                let stat = node.stat;
                match (self.plan.decode)(path, node) {
                    Ok(Some(value)) => Slot::Value(Entry::new(path.clone(), stat, value)),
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
        self.changed_bytes += NODE_BYTES + stat.map_or(0, |stat| stat.data_length as usize);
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

    fn remove(&mut self, path: &ZPath) {
        self.changed_bytes += usize::from(self.draft.remove(path)) * NODE_BYTES;
    }
}
