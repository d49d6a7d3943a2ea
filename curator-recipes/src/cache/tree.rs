//! The nodes that a cache knows, in a map whose copies share their memory.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use immutable_chunkmap::map::{Map, NodeRef};

use super::Entry;
use crate::{Error, Stat, ZPath};

/// How many slots lie together in the map. A change copies them all if a snapshot shares them.
const CHUNK: usize = 32;

/// About what a node takes in memory beside its path and its data.
pub(super) const NODE_BYTES: usize = 256;

/// What is known of one node.
pub(super) enum Slot<T> {
    Value(Entry<T>),
    /// It has no value for the cache, and is kept as the parent of others.
    Blank(Arc<Stat>),
    Faulty(Arc<Fault<T>>),
}

pub(super) struct Fault<T> {
    pub(super) error: Error,
    /// `None` if the node cannot be read at all.
    pub(super) stat: Option<Stat>,
    pub(super) last_good: Option<Entry<T>>,
}

impl<T> Slot<T> {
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

    fn bytes(&self, path: &str) -> usize {
        NODE_BYTES + path.len() + self.entry().map_or(0, Entry::data_bytes)
    }

    /// Why the node has no value although it could be read.
    pub(super) fn undecodable(&self) -> Option<&Error> {
        self.error().filter(|_| self.stat().is_some() && self.entry().is_none())
    }

    pub(super) fn error(&self) -> Option<&Error> {
        if let Self::Faulty(fault) = self { Some(&fault.error) } else { None }
    }

    /// This slot's error, unless `old` had the same one for the same data.
    pub(super) fn new_error(&self, old: Option<&Self>) -> Option<&Error> {
        let cause = |slot: &Self| Some((slot.error()?.kind(), slot.stat().map(revision)));
        self.error().filter(|_| old.and_then(cause) != cause(self))
    }
}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Value(entry) => Self::Value(entry.clone()),
            Self::Blank(stat) => Self::Blank(stat.clone()),
            Self::Faulty(fault) => Self::Faulty(fault.clone()),
        }
    }
}

/// Equal slots come from the same read, so a diff can pass over them.
impl<T> PartialEq for Slot<T> {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Value(ours), Self::Value(theirs)) => ours.is_same(theirs),
            (Self::Blank(ours), Self::Blank(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Faulty(ours), Self::Faulty(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

/// Tells a node from others that had its path. Version counts start again with each (CURATOR-391),
/// and zxids do after an ensemble is wiped or restored, hence the time.
pub(super) fn identity(stat: &Stat) -> impl PartialEq + use<> {
    (stat.czxid, stat.ctime)
}

/// Tells one write of a path's data from the others.
pub(super) fn revision(stat: &Stat) -> impl PartialEq + use<> {
    (identity(stat), stat.mzxid, stat.mtime, stat.version)
}

/// Slots in the order of their paths' text, which puts a parent before its descendants and those
/// next to each other.
pub(super) struct Tree<T> {
    slots: Map<ZPath, Slot<T>, CHUNK>,
    entries: usize,
    bytes: usize,
}

/// The slots of one path in an older and a newer tree.
pub(super) type Difference<'a, T> = (Option<&'a Slot<T>>, Option<&'a Slot<T>>);

impl<T> Tree<T> {
    pub(super) fn new() -> Self {
        Self { slots: Map::new(), entries: 0, bytes: 0 }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn entry_count(&self) -> usize {
        self.entries
    }

    /// About how much memory the slots take.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether one is an unchanged copy of the other.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let root = |tree: &Self| tree.slots.root().map(|root| root.identity());
        root(self) == root(other)
    }

    pub(super) fn get(&self, path: &str) -> Option<&Slot<T>> {
        self.slots.get(path)
    }

    pub(super) fn slots(&self) -> impl DoubleEndedIterator<Item = &Slot<T>> {
        self.slots.into_iter().map(|(_, slot)| slot)
    }

    pub(super) fn below(
        &self,
        path: &str,
    ) -> impl Iterator<Item = (&ZPath, &Slot<T>)> + use<'_, T> {
        let stem = path.trim_end_matches('/');
        self.between(format!("{stem}/"), stem)
    }

    /// The descendants of `stem` that come after `start`. `0` is the character after the slash.
    fn between(
        &self,
        start: String,
        stem: &str,
    ) -> impl Iterator<Item = (&ZPath, &Slot<T>)> + use<'_, T> {
        self.slots.range(Between(start, format!("{stem}0")))
    }

    /// Jumps over deeper nodes, so it takes no longer for their number.
    pub(super) fn children(&self, path: &str) -> impl Iterator<Item = &Slot<T>> + use<'_, T> {
        let stem = path.trim_end_matches('/').to_owned();
        let mut rest = self.between(format!("{stem}/"), &stem);
        std::iter::from_fn(move || {
            loop {
                let (path, slot) = rest.next()?;
                let Some(slash) = path[stem.len() + 1..].find('/') else { return Some(slot) };
                let child = &path[..stem.len() + 1 + slash];
                rest = self.between(format!("{child}/{}", char::MAX), &stem);
            }
        })
    }

    pub(super) fn insert(&mut self, path: ZPath, slot: Slot<T>) -> Option<Slot<T>> {
        self.entries += usize::from(slot.entry().is_some());
        self.bytes += slot.bytes(&path);
        let old = self.slots.insert_cow(path.clone(), slot);
        self.uncount(&path, old.as_ref());
        old
    }

    /// Removes a node and its descendants, and says whether it was there.
    pub(super) fn remove(&mut self, path: &str) -> bool {
        let Some(old) = self.slots.remove_cow(path) else { return false };
        self.uncount(path, Some(&old));
        self.remove_below(path);
        true
    }

    pub(super) fn remove_below(&mut self, path: &str) {
        let paths: Vec<_> = self.below(path).map(|(path, _)| path.clone()).collect();
        for path in paths {
            let old = self.slots.remove_cow(&path);
            self.uncount(&path, old.as_ref());
        }
    }

    fn uncount(&mut self, path: &str, old: Option<&Slot<T>>) {
        self.bytes -= old.map_or(0, |old| old.bytes(path));
        self.entries -= usize::from(old.and_then(Slot::entry).is_some());
    }

    /// The slots that differ, in order. What both trees share is not visited.
    pub(super) fn diff<'a>(&'a self, newer: &'a Self) -> impl Iterator<Item = Difference<'a, T>> {
        let [mut old, mut new] = [self, newer].map(|tree| Walk::new(tree.slots.root()));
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
                    (Some(Part::Slot(_, a)), Some(Part::Slot(_, b))) if a == b => Ordering::Equal,
                    (Some(Part::Slot(a, _)), Some(Part::Slot(b, _))) => a.cmp(b),
                    (Some(_), None) => Ordering::Less,
                    (None, Some(_)) => Ordering::Greater,
                    (None, None) => return None,
                };
                let (old, new) = (old.slot_if(order.is_le()), new.slot_if(order.is_ge()));
                if old != new {
                    return Some((old, new));
                }
            }
        })
    }
}

/// The paths between two texts, without those.
struct Between(String, String);

impl RangeBounds<str> for Between {
    fn start_bound(&self) -> Bound<&str> {
        Bound::Excluded(&self.0)
    }

    fn end_bound(&self) -> Bound<&str> {
        Bound::Excluded(&self.1)
    }
}

type Subtree<'a, T> = NodeRef<'a, ZPath, Slot<T>, CHUNK>;

/// What is left of a walk through the map, with the next part last.
struct Walk<'a, T>(Vec<Part<'a, T>>);

enum Part<'a, T> {
    Subtree(Subtree<'a, T>),
    Slot(&'a ZPath, &'a Slot<T>),
}

impl<'a, T> Walk<'a, T> {
    fn new(root: Option<Subtree<'a, T>>) -> Self {
        Self(root.into_iter().map(Part::Subtree).collect())
    }

    fn skip(&mut self) {
        self.0.pop();
    }

    /// Replaces the next part, which is a subtree, with what it is made of.
    fn open(&mut self) {
        let Some(Part::Subtree(subtree)) = self.0.pop() else { unreachable!("a subtree is next") };
        let start = self.0.len();
        self.0.extend(subtree.left().map(Part::Subtree));
        self.0.extend(subtree.pairs().map(|(path, slot)| Part::Slot(path, slot)));
        self.0.extend(subtree.right().map(Part::Subtree));
        self.0[start..].reverse();
    }

    fn slot_if(&mut self, is_due: bool) -> Option<&'a Slot<T>> {
        match self.0.pop_if(|_| is_due)? {
            Part::Slot(_, slot) => Some(slot),
            Part::Subtree(_) => unreachable!("a slot is next"),
        }
    }
}

impl<T> Clone for Tree<T> {
    fn clone(&self) -> Self {
        Self { slots: self.slots.clone(), ..*self }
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
            tree.insert(zpath.clone(), Slot::Value(Entry::new(zpath, Stat::default(), n, n)));
            model.insert(path.to_owned(), n);
        } else if tree.remove(path) {
            model.retain(|other, _| !ZPath::new(other).unwrap().is_within(&zpath));
        }
    }

    fn path_of(slot: &Slot<usize>) -> String {
        slot.entry().unwrap().path().to_string()
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(64))]

        #[test]
        fn a_tree_and_its_diffs_match_a_plain_map(
            first in vec(path(), 0..600),
            then in vec(path(), 0..40),
            parent in path(),
        ) {
            let (mut tree, mut model) = (Tree::new(), BTreeMap::new());
            first.iter().zip(0..).for_each(|(path, n)| apply(&mut tree, &mut model, path, n));
            let (old_tree, old_model) = (tree.clone(), model.clone());
            then.iter().zip(1000..).for_each(|(path, n)| apply(&mut tree, &mut model, path, n));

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
