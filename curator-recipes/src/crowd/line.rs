//! What one session knows of a queue, so that one listing can serve many turns.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::names::{NodeKind, ParsedName, downgraded};
use crate::{Children, Stat, Zxid};

/// The most nodes that a waiter reads one by one instead of listing the queue.
const MOST_READS: usize = 256;

/// A node in a queue. These sort by sequence number, which is the order of arrival.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueNode {
    sequence: i64,
    /// It is empty for a read node whose name we do not know, which a writer of another session may
    /// have created in a downgrade.
    pub(crate) name: Arc<str>,
    pub(crate) kind: NodeKind,
}

impl Ord for QueueNode {
    fn cmp(&self, other: &Self) -> Ordering {
        // The kind follows from the name, so it need not be compared.
        (self.sequence, &self.name).cmp(&(other.sequence, &other.name))
    }
}

impl PartialOrd for QueueNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<ParsedName<'_>> for QueueNode {
    fn from(ParsedName { name, kind, sequence }: ParsedName<'_>) -> Self {
        Self { sequence, name: name.into(), kind }
    }
}

impl QueueNode {
    /// A bound that sorts before every node with this number.
    fn before(sequence: i64) -> Self {
        Self { sequence, name: Arc::default(), kind: NodeKind::Mutex }
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// When the node was known to exist. A listing that is at least this new and lacks the node
    /// proves that it is gone.
    since: Zxid,
    /// Whether the entry is only a guess: the node may never have existed, or may not be a
    /// contender's.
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
/// # How it works
/// A node is entered by a [listing](Self::list), or by the contender of this session that
/// [created](Self::enter) it. An entry is removed only when the server has shown that the node is
/// gone, by a [read](Self::read) or by a newer listing. So the line may hold nodes that have gone,
/// which costs a read, but it misses none that is ahead of a *covered* node.
///
/// A node is [covered](Self::covers) if its sequence number is below `covered`. That bound rises
/// when a listing shows one of our nodes, and when our own nodes have taken the next numbers in a
/// row. A covered node with no excluding entry ahead of it is [clear](Self::is_clear).
///
/// The contenders of a crowd run in separate tasks, so replies may be taken in late and in any
/// order.
///
/// # Invariants
/// - Every contender's node that exists now and has a number below `covered` is entered. This stays
///   true without new listings, because the server gives later nodes higher numbers.
/// - The exception is a writer's downgrade, which creates a read node with the write node's number
///   (CURATOR-621). That happens while the write node exists. So when a write node is removed from
///   the line, the read node that it may have left is entered as doubtful.
/// - All entries belong to one incarnation of the path. If the path is deleted and made again, its
///   numbers start again, and the line is emptied.
#[derive(Debug, Default)]
pub(crate) struct Line {
    /// The `czxid` of the path, which tells its incarnations apart.
    path_czxid: Zxid,
    /// The `pzxid` of the newest listing.
    listed: Zxid,
    /// Every node with a lower sequence number is entered.
    covered: i64,
    /// How many children the path had when it was last read.
    children: usize,
    /// Readers are kept apart, so that a reader need not look at other readers.
    readers: BTreeMap<QueueNode, Entry>,
    others: BTreeMap<QueueNode, Entry>,
}

impl Line {
    /// Enters a node that this session created at `czxid`. `folder` is the path's stat, read after
    /// the create.
    pub(crate) fn enter(&mut self, own: QueueNode, czxid: Zxid, folder: Stat) {
        if !self.follow(folder) {
            return;
        }
        if czxid <= self.listed {
            self.covered = self.covered.max(own.sequence + 1);
        }
        let ours = Some(Ours { is_wanted: true, has_downgraded: false });
        let may_extend_run = own.sequence <= self.covered;
        self.side(own.kind).insert(own, Entry { since: czxid, is_doubtful: false, ours });
        if may_extend_run {
            self.cover_our_run();
        }
    }

    /// Takes in a listing, unless a newer one has been taken in.
    pub(crate) fn list(&mut self, Children { names, stat }: &Children) {
        if !self.follow(*stat) || stat.pzxid <= self.listed {
            return;
        }
        self.listed = stat.pzxid;
        // The listing of a free lock shows only our own node, so no entry changes.
        if let ([name], Some((only, Entry { ours: Some(_), .. }))) = (&names[..], self.only_entry())
            && *only.name == **name
        {
            self.covered = self.covered.max(only.sequence + 1);
            return;
        }
        let mut earlier = std::mem::take(&mut self.readers);
        earlier.append(&mut self.others);
        // The listing covers the queue up to our last node in it. Other nodes do not count for
        // this, because somebody may have put any number in their names.
        let mut ours = earlier.iter().rev().filter(|(_, entry)| entry.ours.is_some());
        if let Some((last, _)) = ours.find(|(_, entry)| entry.since <= stat.pzxid) {
            self.covered = self.covered.max(last.sequence + 1);
        }
        for node in names.iter().filter_map(|name| ParsedName::parse(name)).map(QueueNode::from) {
            let is_doubtful = node.kind == NodeKind::Foreign;
            let new = Entry { since: stat.pzxid, is_doubtful, ours: None };
            let entry = match earlier.remove(&node) {
                Some(entry) => Entry { is_doubtful: is_doubtful && entry.is_doubtful, ..entry },
                None => new,
            };
            self.side(node.kind).insert(node, entry);
        }
        for (node, entry) in earlier.into_iter().filter(|(_, entry)| entry.since > stat.pzxid) {
            self.side(node.kind).insert(node, entry);
        }
        self.cover_our_run();
    }

    /// Takes in what a read of one node has shown; `None` if the node is gone.
    pub(crate) fn read(&mut self, node: &QueueNode, stat: Option<Stat>) {
        if stat.is_some_and(|stat| node.kind.contends(stat)) {
            self.side(node.kind).entry(node.clone()).and_modify(|entry| entry.is_doubtful = false);
        } else if let Some(Entry { since, ours, .. }) = self.side(node.kind).remove(node)
            && node.kind == NodeKind::Write
            && ours.is_none_or(|ours| ours.has_downgraded)
        {
            let name = ours.map(|_| downgraded(&node.name)).unwrap_or_default();
            let read_node =
                QueueNode { sequence: node.sequence, name: name.into(), kind: NodeKind::Read };
            self.readers.entry(read_node).or_insert(Entry { since, is_doubtful: true, ours: None });
        }
    }

    /// Notes that the owner of `own` no longer holds or waits. The node may still exist.
    pub(crate) fn abandon(&mut self, own: &QueueNode) {
        self.change(own, |ours| ours.is_wanted = false);
    }

    /// Notes that the writer `own` is about to create its read node.
    pub(crate) fn downgrade(&mut self, own: &QueueNode) {
        self.change(own, |ours| ours.has_downgraded = true);
    }

    pub(crate) fn contains(&self, own: &QueueNode) -> bool {
        self.readers.contains_key(own) || self.others.contains_key(own)
    }

    /// Whether every node ahead of `own` is entered.
    pub(crate) fn covers(&self, own: &QueueNode) -> bool {
        own.sequence < self.covered
    }

    /// Whether it is certain that nobody is in the way of `own`.
    pub(crate) fn is_clear(&self, own: &QueueNode) -> bool {
        let is_alone = self.only_entry().is_some_and(|(only, _)| only == own);
        self.covers(own) && (is_alone || self.ahead(own).into_iter().flatten().next().is_none())
    }

    /// The nearest node in the way that belongs to a contender of this session which still holds or
    /// waits. Until that node has gone, there is no need to look at any other.
    pub(crate) fn neighbour(&self, own: &QueueNode) -> Option<QueueNode> {
        self.nearest(own, |entry| entry.ours.is_some_and(|ours| ours.is_wanted))
    }

    /// The nearest node that was in the way when it was last seen. If each waiter watches its
    /// nearest, a release wakes only those that can go on.
    pub(crate) fn obstacle(&self, own: &QueueNode) -> Option<QueueNode> {
        self.nearest(own, |entry| !entry.is_doubtful)
    }

    /// The nodes to read in order to learn whether `own` holds; `None` if that needs a listing, or
    /// if a listing is cheaper.
    pub(crate) fn to_read(&self, own: &QueueNode) -> Option<Vec<QueueNode>> {
        let most = (self.len() / 4).clamp(2, MOST_READS);
        let (mut seen, mut doubtful) = (Vec::new(), Vec::new());
        for (node, entry) in self.ahead(own).into_iter().flatten() {
            if node.name.is_empty() || seen.len() > most {
                return None;
            }
            if entry.is_doubtful { &mut doubtful } else { &mut seen }.push(node);
        }
        let is_enough = self.covers(own) && seen.len() <= most;
        is_enough.then(|| seen.into_iter().chain(doubtful).take(MOST_READS).cloned().collect())
    }

    /// Whether most entries are of nodes that have gone, so that a listing should clear them out.
    /// After saying so it counts that listing as sent, so that only one contender sends it.
    pub(crate) fn take_need_for_listing(&mut self) -> bool {
        let is_due = self.len() > 2 * self.children + 64;
        if is_due {
            self.children = self.len();
        }
        is_due
    }

    pub(crate) fn len(&self) -> usize {
        self.readers.len() + self.others.len()
    }

    /// Empties the line if `folder` shows that the path has been made again. It returns false if
    /// `folder` is from an earlier incarnation of the path, and so is out of date.
    fn follow(&mut self, folder: Stat) -> bool {
        if folder.czxid > self.path_czxid {
            *self = Self { path_czxid: folder.czxid, ..Self::default() };
        }
        self.children = folder.num_children as usize;
        folder.czxid == self.path_czxid
    }

    /// Raises `covered` past the numbers that our own nodes have taken in a row. No other node can
    /// lie between those.
    fn cover_our_run(&mut self) {
        let is_ours = |side: &BTreeMap<QueueNode, Entry>, number| {
            let mut numbered = side.range(QueueNode::before(number)..QueueNode::before(number + 1));
            numbered.any(|(_, entry)| entry.ours.is_some())
        };
        while is_ours(&self.readers, self.covered) || is_ours(&self.others, self.covered) {
            self.covered += 1;
        }
    }

    fn only_entry(&self) -> Option<(&QueueNode, &Entry)> {
        let first = || self.others.first_key_value().or_else(|| self.readers.first_key_value());
        (self.len() == 1).then(first)?
    }

    fn side(&mut self, kind: NodeKind) -> &mut BTreeMap<QueueNode, Entry> {
        if kind == NodeKind::Read { &mut self.readers } else { &mut self.others }
    }

    fn change(&mut self, own: &QueueNode, change: impl FnOnce(&mut Ours)) {
        if let Some(Entry { ours: Some(ours), .. }) = self.side(own.kind).get_mut(own) {
            change(ours);
        }
    }

    /// The entries that must go before `own` holds, from each side, nearest first.
    fn ahead<'a>(
        &'a self,
        own: &'a QueueNode,
    ) -> [impl Iterator<Item = (&'a QueueNode, &'a Entry)>; 2] {
        let end = QueueNode::before(own.sequence + 1);
        [(&self.others, NodeKind::Write), (&self.readers, NodeKind::Read)].map(|(side, kind)| {
            let entries = own.kind.excludes(kind).then(|| side.range(..&end).rev());
            entries.into_iter().flatten().filter(move |(node, _)| *node != own)
        })
    }

    fn nearest(&self, own: &QueueNode, is_meant: impl Fn(&Entry) -> bool) -> Option<QueueNode> {
        let found = self.ahead(own).map(|mut side| side.find(|(_, entry)| is_meant(entry)));
        found.into_iter().flatten().map(|(node, _)| node).max().cloned()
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
        path_czxid: i64,
        counter: i64,
        nodes: Vec<QueueNode>,
        ours: Vec<QueueNode>,
        replies: Vec<Reply>,
        line: Line,
    }

    enum Reply {
        Created(QueueNode, Zxid, Stat),
        Listed(Children),
        Gone(QueueNode),
    }

    impl World {
        fn stat(&self) -> Stat {
            let (czxid, pzxid) = (Zxid(self.path_czxid), Zxid(self.zxid));
            Stat { czxid, pzxid, num_children: self.nodes.len() as u32, ..Stat::default() }
        }

        fn create(&mut self, name: &str) -> QueueNode {
            (self.zxid, self.counter) = (self.zxid + 1, self.counter + 1);
            let node = QueueNode::from(ParsedName::parse(name).unwrap());
            self.nodes.push(node.clone());
            node
        }

        fn step(&mut self, rng: &mut Rng) {
            let node = rng.choice(&self.nodes).cloned();
            match (rng.u8(..32), node) {
                (0..7, _) => {
                    let marker = rng.choice(["__READ__", "__WRIT__", "lock-"]).unwrap();
                    let node = self.create(&format!("{}{marker}{:010}", self.zxid, self.counter));
                    if rng.u8(..4) > 0 {
                        self.replies.push(Reply::Created(node, Zxid(self.zxid), self.stat()));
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
                    (self.zxid, self.path_czxid, self.counter) = (self.zxid + 1, self.zxid + 1, 0);
                }
                _ if self.replies.is_empty() => {}
                _ => match self.replies.remove(rng.usize(..self.replies.len())) {
                    Reply::Created(node, czxid, folder) => {
                        self.line.enter(node.clone(), czxid, folder);
                        self.ours.push(node);
                    }
                    Reply::Listed(listed) => self.line.list(&listed),
                    Reply::Gone(node) => self.line.read(&node, None),
                },
            }
        }

        fn downgrade(&mut self, write: &QueueNode) {
            let is_arriving = |it: &Reply| matches!(it, Reply::Created(node, ..) if node == write);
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
                let holds = |own: &&QueueNode| line.contains(own) && line.is_clear(own);
                for own in nodes.iter().filter(|node| ours.contains(node)).filter(holds) {
                    let blocks =
                        |it: &&QueueNode| it.sequence < own.sequence && it.kind.excludes(own.kind);
                    assert_eq!(nodes.iter().find(blocks), None, "seed {seed}, {own:?}");
                    grants += 1;
                }
            }
        }
        assert!(grants > 5000, "{grants}");
    }
}
