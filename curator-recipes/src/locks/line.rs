//! What one session knows of a queue, so that one listing can serve many turns.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::names::{NodeKind, Place, downgraded};
use crate::{Children, Stat, Zxid};

/// The most nodes that a waiter reads one by one, in place of a listing.
const MOST_READS: usize = 256;

/// A node in a queue. Spots sort in the order of arrival.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Spot {
    sequence: i64,
    /// Empty for the read node that another session's writer may have left under any name.
    pub(super) name: Arc<str>,
    pub(super) kind: NodeKind,
}

impl Ord for Spot {
    fn cmp(&self, other: &Self) -> Ordering {
        // The name settles the kind.
        (self.sequence, &self.name).cmp(&(other.sequence, &other.name))
    }
}

impl PartialOrd for Spot {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<Place<'_>> for Spot {
    fn from(Place { name, kind, sequence }: Place<'_>) -> Self {
        Self { sequence, name: name.into(), kind }
    }
}

impl Spot {
    /// A bound that sorts before every node with this number.
    fn before(sequence: i64) -> Self {
        Self { sequence, name: Arc::default(), kind: NodeKind::Mutex }
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// A listing from this moment on that lacks the node proves that it is gone.
    since: Zxid,
    /// Whether the node may never have existed, or may be no contender.
    is_doubtful: bool,
    ours: Option<Ours>,
}

/// A node of this session.
#[derive(Clone, Copy, Debug)]
struct Ours {
    /// Whether its owner still holds or waits.
    is_wanted: bool,
    has_downgraded: bool,
}

/// The nodes that may be in a queue, as far as one session has seen. It does no I/O.
///
/// A node is entered by a listing, or by the contender of this session that has created it. It is
/// struck off only when the server has shown that it is gone.
///
/// # Invariants
/// - Every contender with a number below `covered` that exists now is entered. This stays true
///   without new listings, because the server numbers nodes in the order of arrival.
/// - The one exception is the read node of a writer that downgrades, which shares the writer's
///   number (CURATOR-621). It is created while the write node exists. So when a write node is struck
///   off, the read node that it may have left is entered.
/// - All entries belong to one life of the path. If the path is made again its numbers start again,
///   and so does the line.
#[derive(Debug, Default)]
pub(super) struct Line {
    /// The `czxid` of the path.
    era: Zxid,
    /// The `pzxid` of the newest listing.
    listed: Zxid,
    covered: i64,
    /// How many children the path had when it was last read.
    children: usize,
    /// Readers are kept apart, so that a reader need not look at other readers.
    readers: BTreeMap<Spot, Entry>,
    others: BTreeMap<Spot, Entry>,
}

impl Line {
    /// Enters a node that this session created at `czxid`, under the path that was read as `folder`.
    pub(super) fn enter(&mut self, own: Spot, czxid: Zxid, folder: Stat) {
        if !self.follow(folder) {
            return;
        }
        if czxid <= self.listed {
            self.covered = self.covered.max(own.sequence + 1);
        }
        let ours = Some(Ours { is_wanted: true, has_downgraded: false });
        self.side(own.kind).insert(own, Entry { since: czxid, is_doubtful: false, ours });
        self.cover_our_run();
    }

    /// Takes in a listing, unless a newer one has been taken in.
    pub(super) fn list(&mut self, Children { names, stat }: &Children) {
        if !self.follow(*stat) || stat.pzxid <= self.listed {
            return;
        }
        self.listed = stat.pzxid;
        let mut earlier = std::mem::take(&mut self.readers);
        earlier.append(&mut self.others);
        // Only the numbers of our own nodes are sure to come from the server's counter.
        let mut ours = earlier.iter().rev().filter(|(_, entry)| entry.ours.is_some());
        if let Some((last, _)) = ours.find(|(_, entry)| entry.since <= stat.pzxid) {
            self.covered = self.covered.max(last.sequence + 1);
        }
        for spot in names.iter().filter_map(|name| Place::parse(name)).map(Spot::from) {
            let is_doubtful = spot.kind == NodeKind::Foreign;
            let new = Entry { since: stat.pzxid, is_doubtful, ours: None };
            let entry = match earlier.remove(&spot) {
                Some(entry) => Entry { is_doubtful: is_doubtful && entry.is_doubtful, ..entry },
                None => new,
            };
            self.side(spot.kind).insert(spot, entry);
        }
        for (spot, entry) in earlier.into_iter().filter(|(_, entry)| entry.since > stat.pzxid) {
            self.side(spot.kind).insert(spot, entry);
        }
        self.cover_our_run();
    }

    /// Takes in what a read of one node has shown; `None` if the node is gone.
    pub(super) fn read(&mut self, spot: &Spot, stat: Option<Stat>) {
        if stat.is_some_and(|stat| spot.kind.contends(stat)) {
            self.side(spot.kind).entry(spot.clone()).and_modify(|entry| entry.is_doubtful = false);
        } else if let Some(Entry { since, ours, .. }) = self.side(spot.kind).remove(spot)
            && spot.kind == NodeKind::Write
            && ours.is_none_or(|ours| ours.has_downgraded)
        {
            let name = ours.map(|_| downgraded(&spot.name)).unwrap_or_default();
            let heir = Spot { sequence: spot.sequence, name: name.into(), kind: NodeKind::Read };
            self.readers.entry(heir).or_insert(Entry { since, is_doubtful: true, ours: None });
        }
    }

    /// Notes that the owner of `own` no longer holds or waits. The node may still exist.
    pub(super) fn abandon(&mut self, own: &Spot) {
        self.change(own, |ours| ours.is_wanted = false);
    }

    /// Notes that the writer `own` is about to create its read node.
    pub(super) fn downgrade(&mut self, own: &Spot) {
        self.change(own, |ours| ours.has_downgraded = true);
    }

    pub(super) fn contains(&self, own: &Spot) -> bool {
        self.readers.contains_key(own) || self.others.contains_key(own)
    }

    /// Whether every node ahead of `own` is entered.
    pub(super) fn covers(&self, own: &Spot) -> bool {
        own.sequence < self.covered
    }

    /// Whether it is certain that nobody is in the way of `own`.
    pub(super) fn is_clear(&self, own: &Spot) -> bool {
        self.covers(own) && self.ahead(own).into_iter().flatten().next().is_none()
    }

    /// The nearest node in the way whose owner is of this session, and still holds or waits. Until
    /// that has gone, there is no need to look at any other.
    pub(super) fn neighbour(&self, own: &Spot) -> Option<Spot> {
        self.nearest(own, |entry| entry.ours.is_some_and(|ours| ours.is_wanted))
    }

    /// The nearest node that was in the way when it was last seen. Watching the nearest wakes the
    /// fewest waiters in vain.
    pub(super) fn obstacle(&self, own: &Spot) -> Option<Spot> {
        self.nearest(own, |entry| !entry.is_doubtful)
    }

    /// The nodes to read in order to learn whether `own` holds; `None` if that needs a listing, or
    /// if a listing is cheaper.
    pub(super) fn to_read(&self, own: &Spot) -> Option<Vec<Spot>> {
        let most = (self.len() / 4).clamp(2, MOST_READS);
        let (mut seen, mut doubtful) = (Vec::new(), Vec::new());
        for (spot, entry) in self.ahead(own).into_iter().flatten() {
            if spot.name.is_empty() || seen.len() > most {
                return None;
            }
            if entry.is_doubtful { &mut doubtful } else { &mut seen }.push(spot);
        }
        let is_enough = self.covers(own) && seen.len() <= most;
        is_enough.then(|| seen.into_iter().chain(doubtful).take(MOST_READS).cloned().collect())
    }

    /// Whether most entries are of nodes that have gone, so that a listing is due to drop them. It
    /// says so once for each listing that is due.
    pub(super) fn take_need_for_listing(&mut self) -> bool {
        let is_due = self.len() > 2 * self.children + 64;
        if is_due {
            self.children = self.len();
        }
        is_due
    }

    pub(super) fn len(&self) -> usize {
        self.readers.len() + self.others.len()
    }

    /// Starts again if `folder` is of a later life of the path. Returns false if it is of an earlier.
    fn follow(&mut self, folder: Stat) -> bool {
        if folder.czxid > self.era {
            *self = Self { era: folder.czxid, ..Self::default() };
        }
        self.children = folder.num_children as usize;
        folder.czxid == self.era
    }

    /// Where our own nodes have taken the next numbers, no other node can lie between them.
    fn cover_our_run(&mut self) {
        let is_ours = |side: &BTreeMap<Spot, Entry>, number| {
            let mut numbered = side.range(Spot::before(number)..Spot::before(number + 1));
            numbered.any(|(_, entry)| entry.ours.is_some())
        };
        while is_ours(&self.readers, self.covered) || is_ours(&self.others, self.covered) {
            self.covered += 1;
        }
    }

    fn side(&mut self, kind: NodeKind) -> &mut BTreeMap<Spot, Entry> {
        if kind == NodeKind::Read { &mut self.readers } else { &mut self.others }
    }

    fn change(&mut self, own: &Spot, change: impl FnOnce(&mut Ours)) {
        if let Some(Entry { ours: Some(ours), .. }) = self.side(own.kind).get_mut(own) {
            change(ours);
        }
    }

    /// The entries that must go before `own` holds, from each side, nearest first.
    fn ahead<'a>(&'a self, own: &'a Spot) -> [impl Iterator<Item = (&'a Spot, &'a Entry)>; 2] {
        let end = Spot::before(own.sequence + 1);
        [(&self.others, NodeKind::Write), (&self.readers, NodeKind::Read)].map(|(side, kind)| {
            let entries = own.kind.excludes(kind).then(|| side.range(..&end).rev());
            entries.into_iter().flatten().filter(move |(spot, _)| *spot != own)
        })
    }

    fn nearest(&self, own: &Spot, is_meant: impl Fn(&Entry) -> bool) -> Option<Spot> {
        let found = self.ahead(own).map(|mut side| side.find(|(_, entry)| is_meant(entry)));
        found.into_iter().flatten().map(|(spot, _)| spot).max().cloned()
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// A queue as the server has it, and one session's line of it. Replies are taken in late and in
    /// any order, as the tasks of a crowd do.
    #[derive(Default)]
    struct World {
        zxid: i64,
        era: i64,
        counter: i64,
        nodes: Vec<Spot>,
        ours: Vec<Spot>,
        replies: Vec<Reply>,
        line: Line,
    }

    enum Reply {
        Created(Spot, Zxid, Stat),
        Listed(Children),
        Gone(Spot),
    }

    impl World {
        fn stat(&self) -> Stat {
            let (czxid, pzxid) = (Zxid(self.era), Zxid(self.zxid));
            Stat { czxid, pzxid, num_children: self.nodes.len() as u32, ..Stat::default() }
        }

        fn create(&mut self, name: &str) -> Spot {
            (self.zxid, self.counter) = (self.zxid + 1, self.counter + 1);
            let spot = Spot::from(Place::parse(name).unwrap());
            self.nodes.push(spot.clone());
            spot
        }

        fn step(&mut self, rng: &mut Rng) {
            let node = rng.choice(&self.nodes).cloned();
            match (rng.u8(..32), node) {
                (0..7, _) => {
                    let marker = rng.choice(["__READ__", "__WRIT__", "lock-"]).unwrap();
                    let spot = self.create(&format!("{}{marker}{:010}", self.zxid, self.counter));
                    if rng.u8(..4) > 0 {
                        self.replies.push(Reply::Created(spot, Zxid(self.zxid), self.stat()));
                    }
                }
                (7..14, Some(node)) => {
                    let gone = if rng.bool() { node } else { self.nodes[0].clone() };
                    self.nodes.retain(|other| *other != gone);
                    self.zxid += 1;
                    self.replies.push(Reply::Gone(gone));
                }
                (14..17, Some(node)) if node.kind == NodeKind::Write => self.downgrade(&node),
                (17..19, _) => {
                    let names = self.nodes.iter().map(|node| node.name.to_string()).collect();
                    self.replies.push(Reply::Listed(Children { names, stat: self.stat() }));
                }
                (19, _) if rng.u8(..8) == 0 => {
                    self.nodes.clear();
                    (self.zxid, self.era, self.counter) = (self.zxid + 1, self.zxid + 1, 0);
                }
                _ if self.replies.is_empty() => {}
                _ => match self.replies.remove(rng.usize(..self.replies.len())) {
                    Reply::Created(spot, czxid, folder) => {
                        self.line.enter(spot.clone(), czxid, folder);
                        self.ours.push(spot);
                    }
                    Reply::Listed(listed) => self.line.list(&listed),
                    Reply::Gone(spot) => self.line.read(&spot, None),
                },
            }
        }

        fn downgrade(&mut self, write: &Spot) {
            let is_arriving = |it: &Reply| matches!(it, Reply::Created(spot, ..) if spot == write);
            let read = downgraded(&write.name);
            if !self.ours.contains(write) && !self.replies.iter().any(is_arriving) {
                self.create(&format!("java{}-{read}", self.zxid));
            } else if self.ours.contains(write) && self.nodes.iter().all(|it| *it.name != read) {
                self.line.downgrade(write);
                self.create(&read);
            }
        }
    }

    #[test]
    fn a_line_is_clear_only_if_the_queue_is() {
        let mut grants = 0;
        for seed in 0..1000 {
            let (mut world, mut rng) = (World::default(), Rng::with_seed(seed));
            for _ in 0..150 {
                world.step(&mut rng);
                let World { nodes, ours, line, .. } = &world;
                let holds = |own: &&Spot| line.contains(own) && line.is_clear(own);
                for own in nodes.iter().filter(|node| ours.contains(node)).filter(holds) {
                    let blocks =
                        |it: &&Spot| it.sequence < own.sequence && it.kind.excludes(own.kind);
                    assert_eq!(nodes.iter().find(blocks), None, "seed {seed}, {own:?}");
                    grants += 1;
                }
            }
        }
        assert!(grants > 5000, "{grants}");
    }
}
