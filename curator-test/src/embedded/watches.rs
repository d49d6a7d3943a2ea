//! One connection's watches.

use std::collections::HashSet;
use std::iter::successors;

use curator_client::protocol::WatchType;
use curator_client::{EventKind, WatchEvent, WatchMode, ZPath};

const NODE: WatchType = WatchType::Persistent(WatchMode::Node);
const RECURSIVE: WatchType = WatchType::Persistent(WatchMode::Recursive);

/// ZooKeeper keeps one table of watches on data and one of watches on children. A persistent watch
/// that is not recursive is in both.
const ON_DATA: [WatchType; 3] = [WatchType::Data, NODE, RECURSIVE];
const ON_CHILDREN: [WatchType; 2] = [WatchType::Children, NODE];

#[derive(Default)]
pub(crate) struct Watches(HashSet<(ZPath, WatchType)>);

impl Watches {
    pub(super) fn add(&mut self, path: &ZPath, kind: WatchType) {
        self.0.insert((path.clone(), kind));
    }

    pub(super) fn contains(&self, path: &ZPath, kind: WatchType) -> bool {
        meant_by(kind).any(|kind| self.0.contains(&(path.clone(), kind)))
    }

    /// Says whether there was such a watch.
    pub(super) fn remove(&mut self, path: &ZPath, kind: WatchType) -> bool {
        meant_by(kind).filter(|&kind| self.0.remove(&(path.clone(), kind))).count() > 0
    }

    /// Says whether any watch matches `event`, and removes the one-shot watches that do. The
    /// connection gets the event once, however many watches match.
    pub(super) fn trigger(&mut self, WatchEvent { kind, path, .. }: &WatchEvent) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let is_about_node = *kind != EventKind::ChildrenChanged;
        let is_about_list = matches!(kind, EventKind::ChildrenChanged | EventKind::Deleted);
        let on_data = is_about_node && self.remove(path, WatchType::Data);
        let on_list = is_about_list && self.remove(path, WatchType::Children);
        let mut upwards = successors(Some(path.clone()), ZPath::parent);
        on_data
            || on_list
            || self.contains(path, NODE)
            || is_about_node && upwards.any(|above| self.contains(&above, RECURSIVE))
    }

    /// What `wchc` lists.
    pub(super) fn data_paths(&self) -> HashSet<&ZPath> {
        self.paths(&ON_DATA)
    }

    /// What `zk_watch_count` counts.
    pub(crate) fn count(&self) -> usize {
        self.data_paths().len() + self.paths(&ON_CHILDREN).len()
    }

    fn paths(&self, kinds: &[WatchType]) -> HashSet<&ZPath> {
        self.0.iter().filter(|(_, kind)| kinds.contains(kind)).map(|(path, _)| path).collect()
    }
}

fn meant_by(wanted: WatchType) -> impl Iterator<Item = WatchType> {
    let all = [WatchType::Data, WatchType::Children, NODE, RECURSIVE];
    all.into_iter().filter(move |&kind| wanted == kind || wanted == WatchType::Any)
}
