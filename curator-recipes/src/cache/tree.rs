//! The nodes that a cache knows, in a map whose copies share their memory.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use immutable_chunkmap::map::{Map, NodeRef};

use super::Entry;
use crate::{Error, Stat, ZPath};

/// How many records the map stores in one block. Changing a record copies its whole block if a
/// snapshot shares that block.
const CHUNK: usize = 32;

/// Roughly how much memory a node takes, apart from its path and its data.
pub(super) const NODE_BYTES: usize = 256;

/// What is known of one node.
pub(super) enum Record<T> {
    Value(Entry<T>),
    /// The cache shows no value for this node, but keeps it because it may be the parent of others.
    Blank(Arc<Stat>),
    /// The node cannot be read or decoded.
    Faulty(Arc<Fault<T>>),
}

pub(super) struct Fault<T> {
    pub(super) error: Error,
    /// `None` if the node cannot be read at all.
    pub(super) stat: Option<Stat>,
    pub(super) last_good: Option<Entry<T>>,
}

impl<T> Record<T> {
    pub(super) fn entry(&self) -> Option<&Entry<T>> {
        match self {
            Self::Value(entry) => Some(entry),
            Self::Blank(_) => None,
            Self::Faulty(fault) => fault.last_good.as_ref(),
        }
    }

    pub(super) fn stat(&self) -> Option<&Stat> {
        match self {
            Self::Value(entry) => Some(entry.stat()),
            Self::Blank(stat) => Some(stat),
            Self::Faulty(fault) => fault.stat.as_ref(),
        }
    }

    /// About how much memory the record takes under `path`.
    pub(super) fn bytes(&self, path: &str) -> usize {
        NODE_BYTES + path.len() + self.entry().map_or(0, Entry::data_bytes)
    }

    /// Why the node has no value although it could be read.
    pub(super) fn undecodable(&self) -> Option<&Error> {
        self.error().filter(|_| self.stat().is_some() && self.entry().is_none())
    }

    pub(super) fn error(&self) -> Option<&Error> {
        if let Self::Faulty(fault) = self { Some(&fault.error) } else { None }
    }

    /// This record's error, unless `old` had the same one for the same data.
    pub(super) fn new_error(&self, old: Option<&Self>) -> Option<&Error> {
        let cause = |record: &Self| Some((record.error()?.kind(), record.stat().map(revision)));
        self.error().filter(|_| old.and_then(cause) != cause(self))
    }
}

impl<T> Clone for Record<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Value(entry) => Self::Value(entry.clone()),
            Self::Blank(stat) => Self::Blank(stat.clone()),
            Self::Faulty(fault) => Self::Faulty(fault.clone()),
        }
    }
}

/// Records are equal only if they come from the same read. That is quick to check, and lets a diff
/// skip them without comparing values.
impl<T> PartialEq for Record<T> {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Value(ours), Self::Value(theirs)) => ours.is_same(theirs),
            (Self::Blank(ours), Self::Blank(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Faulty(ours), Self::Faulty(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

/// Distinguishes a node from earlier nodes at the same path. The version cannot, because it starts
/// at zero for each new node (CURATOR-391). The creation time is included because zxids start again
/// after a ZooKeeper cluster is wiped or restored.
pub(super) fn identity(stat: &Stat) -> impl PartialEq + use<> {
    (stat.czxid, stat.ctime)
}

/// Distinguishes one write of a path's data from all others.
pub(super) fn revision(stat: &Stat) -> impl PartialEq + use<> {
    (identity(stat), stat.mzxid, stat.mtime, stat.version)
}

/// The records of a cache, sorted by path. So a parent comes before its descendants, and the
/// descendants of one node are next to each other. Cloning copies no record.
pub(super) struct Tree<T> {
    records: Map<ZPath, Record<T>, CHUNK>,
    entries: usize,
    bytes: usize,
}

/// The records of one path in an older and a newer tree.
pub(super) type Difference<'a, T> = (Option<&'a Record<T>>, Option<&'a Record<T>>);

impl<T> Tree<T> {
    pub(super) fn new() -> Self {
        Self { records: Map::new(), entries: 0, bytes: 0 }
    }

    pub(super) fn record_count(&self) -> usize {
        self.records.len()
    }

    pub(super) fn entry_count(&self) -> usize {
        self.entries
    }

    /// About how much memory the records take.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether one is an unchanged copy of the other.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let root = |tree: &Self| tree.records.root().map(|root| root.identity());
        root(self) == root(other)
    }

    pub(super) fn get(&self, path: &str) -> Option<&Record<T>> {
        self.records.get(path)
    }

    pub(super) fn records(&self) -> impl DoubleEndedIterator<Item = &Record<T>> {
        self.records.into_iter().map(|(_, record)| record)
    }

    pub(super) fn below(
        &self,
        path: &str,
    ) -> impl Iterator<Item = (&ZPath, &Record<T>)> + use<'_, T> {
        let stem = path.trim_end_matches('/');
        self.between(format!("{stem}/"), stem)
    }

    /// The descendants of `stem` that sort after `start`. They all sort before `<stem>0`, because
    /// `0` is the character that follows `/`.
    fn between(
        &self,
        start: String,
        stem: &str,
    ) -> impl Iterator<Item = (&ZPath, &Record<T>)> + use<'_, T> {
        self.records.range(Between(start, format!("{stem}0")))
    }

    /// The direct children of `path`. It jumps over their descendants, so those add no time.
    pub(super) fn children(&self, path: &str) -> impl Iterator<Item = &Record<T>> + use<'_, T> {
        let stem = path.trim_end_matches('/').to_owned();
        let mut rest = self.between(format!("{stem}/"), &stem);
        std::iter::from_fn(move || {
            loop {
                let (path, record) = rest.next()?;
                let Some(slash) = path[stem.len() + 1..].find('/') else { return Some(record) };
                let child = &path[..stem.len() + 1 + slash];
                rest = self.between(format!("{child}/{}", char::MAX), &stem);
            }
        })
    }

    pub(super) fn insert(&mut self, path: ZPath, record: Record<T>) -> Option<Record<T>> {
        self.entries += usize::from(record.entry().is_some());
        self.bytes += record.bytes(&path);
        let old = self.records.insert_cow(path.clone(), record);
        self.uncount(&path, old.as_ref());
        old
    }

    /// Whether `paths` are in rising order, and the tree has nothing from the first to the last.
    pub(super) fn has_gap_for(&self, paths: &[ZPath]) -> bool {
        let (Some(first), Some(last)) = (paths.first(), paths.last()) else { return true };
        paths.is_sorted_by(|a, b| a < b)
            && self.records.range::<ZPath, _>(first..=last).next().is_none()
    }

    /// Inserts records for paths that the tree [has a gap for](Self::has_gap_for). It searches the
    /// map once for each [`CHUNK`] of them, which is much quicker than inserting them one by one.
    pub(super) fn fill_gap(&mut self, records: Vec<(ZPath, Record<T>)>) {
        for (path, record) in &records {
            self.entries += usize::from(record.entry().is_some());
            self.bytes += record.bytes(path);
        }
        self.records = self.records.insert_many(records);
    }

    /// Removes a node and its descendants, and says whether it was there.
    pub(super) fn remove(&mut self, path: &str) -> bool {
        let Some(old) = self.records.remove_cow(path) else { return false };
        self.uncount(path, Some(&old));
        self.remove_below(path);
        true
    }

    pub(super) fn remove_below(&mut self, path: &str) {
        let paths: Vec<_> = self.below(path).map(|(path, _)| path.clone()).collect();
        for path in paths {
            let old = self.records.remove_cow(&path);
            self.uncount(&path, old.as_ref());
        }
    }

    fn uncount(&mut self, path: &str, old: Option<&Record<T>>) {
        self.bytes -= old.map_or(0, |old| old.bytes(path));
        self.entries -= usize::from(old.and_then(Record::entry).is_some());
    }

    /// The records that differ between the two trees, in order. Subtrees that both share in memory
    /// are skipped without being visited.
    pub(super) fn diff<'a>(&'a self, newer: &'a Self) -> impl Iterator<Item = Difference<'a, T>> {
        let [mut old, mut new] = [self, newer].map(|tree| Walk::new(tree.records.root()));
        std::iter::from_fn(move || {
            loop {
                let order = match (old.0.last(), new.0.last()) {
                    (Some(Part::Subtree(a)), Some(Part::Subtree(b))) => {
                        let step =
                            if a.identity() == b.identity() { Walk::skip } else { Walk::open };
                        step(&mut old);
                        step(&mut new);
                        continue;
                    }
                    (Some(Part::Subtree(_)), _) => {
                        old.open();
                        continue;
                    }
                    (_, Some(Part::Subtree(_))) => {
                        new.open();
                        continue;
                    }
                    (Some(Part::Record(_, a)), Some(Part::Record(_, b))) if a == b => {
                        Ordering::Equal
                    }
                    (Some(Part::Record(a, _)), Some(Part::Record(b, _))) => a.cmp(b),
                    (Some(_), None) => Ordering::Less,
                    (None, Some(_)) => Ordering::Greater,
                    (None, None) => return None,
                };
                let (old, new) = (old.record_if(order.is_le()), new.record_if(order.is_ge()));
                if old != new {
                    return Some((old, new));
                }
            }
        })
    }
}

/// The paths that sort strictly between two strings.
struct Between(String, String);

impl RangeBounds<str> for Between {
    fn start_bound(&self) -> Bound<&str> {
        Bound::Excluded(&self.0)
    }

    fn end_bound(&self) -> Bound<&str> {
        Bound::Excluded(&self.1)
    }
}

type Subtree<'a, T> = NodeRef<'a, ZPath, Record<T>, CHUNK>;

/// The parts of the map that an in-order walk has yet to visit, as a stack.
struct Walk<'a, T>(Vec<Part<'a, T>>);

enum Part<'a, T> {
    Subtree(Subtree<'a, T>),
    Record(&'a ZPath, &'a Record<T>),
}

impl<'a, T> Walk<'a, T> {
    fn new(root: Option<Subtree<'a, T>>) -> Self {
        Self(root.into_iter().map(Part::Subtree).collect())
    }

    fn skip(&mut self) {
        self.0.pop();
    }

    /// Replaces the subtree on top of the stack with its left side, its own records and its right
    /// side.
    fn open(&mut self) {
        let Some(Part::Subtree(subtree)) = self.0.pop() else { unreachable!("a subtree is next") };
        let start = self.0.len();
        self.0.extend(subtree.left().map(Part::Subtree));
        self.0.extend(subtree.pairs().map(|(path, record)| Part::Record(path, record)));
        self.0.extend(subtree.right().map(Part::Subtree));
        self.0[start..].reverse();
    }

    fn record_if(&mut self, is_due: bool) -> Option<&'a Record<T>> {
        match self.0.pop_if(|_| is_due)? {
            Part::Record(_, record) => Some(record),
            Part::Subtree(_) => unreachable!("a record is next"),
        }
    }
}

impl<T> Clone for Tree<T> {
    fn clone(&self) -> Self {
        Self { records: self.records.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Names that sort on both sides of the slash.
    fn path() -> impl Strategy<Value = String> {
        vec(prop::sample::select(&["a", "a-", "a.b", "a0", "b", "c", "é"][..]), 1..4)
            .prop_map(|names| format!("/{}", names.join("/")))
    }

    fn apply(tree: &mut Tree<usize>, model: &mut BTreeMap<String, usize>, path: &str, n: usize) {
        let zpath = ZPath::new(path).unwrap();
        if !n.is_multiple_of(5) {
            tree.insert(zpath.clone(), Record::Value(Entry::new(zpath, Stat::default(), n, n)));
            model.insert(path.to_owned(), n);
        } else if tree.remove(path) {
            model.retain(|other, _| !ZPath::new(other).unwrap().is_within(&zpath));
        }
    }

    fn path_of(record: &Record<usize>) -> String {
        record.entry().unwrap().path().to_string()
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(64))]

        #[test]
        fn a_tree_and_its_diffs_match_a_plain_map(
            first in vec(path(), 0..600),
            then in vec(path(), 0..40),
            parent in path(),
            in_bulk in 0..200_usize,
        ) {
            let (mut tree, mut model) = (Tree::new(), BTreeMap::new());
            first.iter().zip(0..).for_each(|(path, n)| apply(&mut tree, &mut model, path, n));
            let (old_tree, old_model) = (tree.clone(), model.clone());
            then.iter().zip(1000..).for_each(|(path, n)| apply(&mut tree, &mut model, path, n));
            let run = Vec::from_iter((0..in_bulk).map(|n| ZPath::new(&format!("/b/x{n:03}")[..]).unwrap()));
            prop_assert!(tree.has_gap_for(&run));
            let record = |path: &ZPath| Record::Value(Entry::new(path.clone(), Stat::default(), 1, 1));
            tree.fill_gap(run.iter().map(|path| (path.clone(), record(path))).collect());
            model.extend(run.iter().map(|path| (path.to_string(), 1)));
            prop_assert_eq!(tree.has_gap_for(&run), run.is_empty());

            prop_assert_eq!(tree.entry_count(), model.len());
            let bytes = model.iter().map(|(path, n)| NODE_BYTES + path.len() + n).sum::<usize>();
            prop_assert_eq!(tree.bytes(), bytes);
            let paths = old_model.keys().chain(model.keys()).cloned();
            let changed: BTreeSet<_> = paths.filter(|p| old_model.get(p) != model.get(p)).collect();
            let diff = old_tree.diff(&tree).map(|(old, new)| path_of(old.or(new).unwrap()));
            prop_assert_eq!(Vec::from_iter(diff), Vec::from_iter(changed));

            for parent in ["/", "/a", &parent] {
                let is_child = |p: &&String| ZPath::new(p).unwrap().parent().unwrap() == parent;
                let expected: Vec<_> = model.keys().filter(is_child).cloned().collect();
                prop_assert_eq!(Vec::from_iter(tree.children(parent).map(path_of)), expected);
            }
        }
    }
}
