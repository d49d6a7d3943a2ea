//! The nodes and the rules for changing them. Checks come in ZooKeeper's order, because that
//! decides which error a request with several flaws gets.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::mem;
use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use curator_client::{
    Acl, CreateMode, ErrorKind, EventKind, Identity, NewNode, Node, Op, OpResult, Permissions,
    Result, SessionId, Stat, Version, WatchEvent, ZPath, Zxid,
};

use super::access::{Caller, refused};

/// The nodes that a server starts with, and that nobody can delete.
const BUILT_IN: [&str; 4] = ["/", "/zookeeper", "/zookeeper/quota", CONFIG];
const CONFIG: &str = "/zookeeper/config";

/// The embedded server's nodes, without the server: a model of ZooKeeper for property tests.
///
/// ```
/// use curator_client::{CreateMode, NewNode, Op, SessionId};
///
/// let (mut tree, session) = (curator_test::Tree::default(), SessionId(1));
/// tree.commit(session, &[Op::Create(NewNode::new("/owner", CreateMode::Ephemeral)?)])?;
/// assert!(tree.nodes().any(|(path, _)| *path == "/owner"));
/// tree.end_session(session);
/// assert!(tree.nodes().all(|(path, _)| *path != "/owner"));
/// # curator_client::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Tree {
    nodes: BTreeMap<ZPath, Znode>,
    /// Unsorted like ZooKeeper's, so that code which forgets to sort fails here too.
    children: HashMap<ZPath, HashSet<String, BuildHasherDefault<DefaultHasher>>>,
    ephemerals: BTreeSet<(SessionId, ZPath)>,
    /// Containers and TTL nodes.
    reapable: BTreeSet<ZPath>,
    zxid: Zxid,
    time: i64,
    /// The zxid and the time of the next transaction, if a leader has chosen them.
    stamp: Option<(Zxid, i64)>,
    /// The nodes as they were before the current transaction changed them, oldest first, for a
    /// rollback.
    undo: Vec<(ZPath, Option<Znode>)>,
    /// Events that are not yet delivered to watches. Each has its node's ACL, which says who may
    /// get it.
    events: Vec<(WatchEvent, Arc<[Acl]>)>,
}

#[derive(Clone, Debug)]
pub(super) struct Znode {
    data: Bytes,
    mode: CreateMode,
    /// How many children it has ever had, which is the next sequence number.
    children_created: i32,
    pub(super) acl: Arc<[Acl]>,
    pub(super) stat: Stat,
}

impl Znode {
    pub(super) fn node(&self) -> Node {
        Node { data: self.data.clone(), stat: self.stat }
    }

    fn set_data(&mut self, data: &Bytes) {
        self.data = data.clone();
        self.stat.data_length = data.len().try_into().unwrap_or(u32::MAX);
    }

    fn count_children(&mut self, count: u32) {
        self.stat.num_children = count;
        self.stat.cversion = self.children_created.wrapping_mul(2).wrapping_sub_unsigned(count);
    }

    fn is_removable(&self, now: i64) -> bool {
        let age = u128::try_from(now - self.stat.mtime).unwrap_or(0);
        self.stat.num_children == 0
            && self.mode.ttl().map_or(self.children_created > 0, |ttl| age > ttl.as_millis())
    }
}

impl Default for Tree {
    fn default() -> Self {
        let mut tree = Self {
            nodes: BTreeMap::new(),
            children: HashMap::new(),
            ephemerals: BTreeSet::new(),
            reapable: BTreeSet::new(),
            zxid: Zxid(0),
            time: 0,
            stamp: None,
            undo: Vec::new(),
            events: Vec::new(),
        };
        for (path, children) in BUILT_IN.into_iter().zip([1, 2, 0, 0]) {
            let mut node = tree.blank(CreateMode::Persistent, Acl::open().into());
            node.count_children(children);
            if path == CONFIG {
                node.acl = [Acl::new(Permissions::READ, Identity::ANYONE)].into();
                node.stat.aversion = -1;
            }
            tree.replace(&ZPath::new(path).expect("the path is valid"), Some(node));
        }
        tree
    }
}

impl Tree {
    /// Applies all of `ops` or none, for a session on this machine that has no credentials.
    ///
    /// # Errors
    ///
    /// What ZooKeeper would answer, with the number of the operation that fails.
    pub fn commit(&mut self, session: SessionId, ops: &[Op]) -> Result<Vec<OpResult>> {
        let results = self.commit_as(&Caller::new(session, Ipv4Addr::LOCALHOST.into()), ops);
        self.events.clear();
        results
    }

    /// Removes a session's ephemeral nodes.
    pub fn end_session(&mut self, session: SessionId) {
        self.begin();
        let paths: Vec<_> = self.ephemerals(session).cloned().collect();
        paths.iter().for_each(|path| self.remove(path));
    }

    /// Every node, sorted by path.
    pub fn nodes(&self) -> impl Iterator<Item = (&ZPath, Node)> {
        self.nodes.iter().map(|(path, node)| (path, node.node()))
    }

    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn zxid(&self) -> Zxid {
        self.zxid
    }

    pub(super) fn stat(&self, path: &ZPath) -> Option<Stat> {
        self.nodes.get(path).map(|node| node.stat)
    }

    /// The node, if `caller` has any of `permissions` on it.
    pub(super) fn open(
        &self,
        caller: &Caller,
        path: &ZPath,
        permissions: Permissions,
    ) -> Result<&Znode> {
        let node = self.nodes.get(path).ok_or_else(|| refused(ErrorKind::NoNode))?;
        require(caller.may(permissions, &node.acl), ErrorKind::NoAuth).map(|()| node)
    }

    pub(super) fn children(&self, path: &ZPath) -> Vec<String> {
        self.children.get(path).into_iter().flatten().cloned().collect()
    }

    pub(super) fn count_descendants(&self, path: &ZPath) -> u32 {
        let candidates = self.nodes.range(path.clone()..).skip(1).map(|(other, _)| other);
        let candidates = candidates.take_while(|other| other.starts_with(path.as_str()));
        candidates.filter(|other| other.is_within(path)).count().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn ephemerals(&self, session: SessionId) -> impl Iterator<Item = &ZPath> {
        let from = self.ephemerals.range((session, ZPath::root())..);
        from.take_while(move |(owner, _)| *owner == session).map(|(_, path)| path)
    }

    pub(crate) fn take_events(&mut self) -> Vec<(WatchEvent, Arc<[Acl]>)> {
        mem::take(&mut self.events)
    }

    #[cfg(feature = "sim")]
    pub(crate) fn stamp(&mut self, zxid: Zxid, time: i64) {
        self.stamp = Some((zxid, time));
    }

    /// Starts a transaction. One that fails uses up a zxid too, as does the start of a session.
    pub(crate) fn begin(&mut self) {
        (self.zxid, self.time) =
            self.stamp.take().unwrap_or_else(|| (Zxid(self.zxid.0 + 1), now()));
        self.undo.clear();
    }

    pub(super) fn commit_as(&mut self, caller: &Caller, ops: &[Op]) -> Result<Vec<OpResult>> {
        self.begin();
        let earlier_events = self.events.len();
        let apply = |(index, op)| self.apply(caller, op).map_err(|e| e.with_operation(Some(index)));
        let results: Result<_> = ops.iter().enumerate().map(apply).collect();
        if results.is_err() {
            self.events.truncate(earlier_events);
            while let Some((path, node)) = self.undo.pop() {
                self.replace(&path, node);
            }
        }
        results
    }

    pub(super) fn set_acl(
        &mut self,
        caller: &Caller,
        path: &ZPath,
        acl: &[Acl],
        version: Version,
    ) -> Result<Stat> {
        self.begin();
        let acl = caller.resolve(acl)?;
        let mut node = Znode { acl, ..self.open(caller, path, Permissions::ADMIN)?.clone() };
        node.stat.aversion = next_version(node.stat.aversion, version)?;
        let stat = node.stat;
        self.replace(path, Some(node));
        Ok(stat)
    }

    /// Removes the nodes that are [`removable`](Self::removable), each in a transaction of its own.
    pub(super) fn reap(&mut self) {
        self.removable(now()).iter().for_each(|path| self.reap_if_empty(path));
    }

    /// The childless nodes that the server removes by itself: containers that have had a child, and
    /// TTL nodes that have expired.
    pub(crate) fn removable(&self, now: i64) -> Vec<ZPath> {
        self.reapable.iter().filter(|&path| self.nodes[path].is_removable(now)).cloned().collect()
    }

    /// Removes a container or TTL node unless it has children. With several servers, a child may
    /// have been created since the node was chosen for removal.
    pub(crate) fn reap_if_empty(&mut self, path: &ZPath) {
        self.begin();
        if self.reapable.contains(path) && self.nodes[path].stat.num_children == 0 {
            self.remove(path);
        }
    }

    fn apply(&mut self, caller: &Caller, op: &Op) -> Result<OpResult> {
        match op {
            Op::Create(node) => self.create(caller, node).map(OpResult::Created),
            Op::Set(path, data, version) => {
                let mut node = self.open(caller, path, Permissions::WRITE)?.clone();
                node.stat.version = next_version(node.stat.version, *version)?;
                (node.stat.mzxid, node.stat.mtime) = (self.zxid, self.time);
                node.set_data(data);
                let stat = node.stat;
                self.change(EventKind::DataChanged, path, node);
                Ok(OpResult::Set(stat))
            }
            Op::Delete(path, version) => {
                require(!BUILT_IN.contains(&path.as_str()), ErrorKind::InvalidArgument)?;
                self.open(caller, &parent_of(path), Permissions::DELETE)?;
                let stat = self.stat(path).ok_or_else(|| refused(ErrorKind::NoNode))?;
                next_version(stat.version, *version)?;
                require(stat.num_children == 0, ErrorKind::NotEmpty)?;
                self.remove(path);
                Ok(OpResult::Deleted)
            }
            Op::Check(path, version) => {
                let node = self.open(caller, path, Permissions::READ)?;
                next_version(node.stat.version, *version).map(|_| OpResult::Checked)
            }
        }
    }

    fn create(&mut self, caller: &Caller, new: &NewNode) -> Result<ZPath> {
        let acl = caller.resolve(&new.acl)?;
        let above = new.parent().unwrap_or_else(ZPath::root);
        let mut parent = self.open(caller, &above, Permissions::CREATE)?.clone();
        let path = match new.mode().is_sequential() {
            true => above.child(format!("{}{:010}", new.name(), parent.children_created))?,
            false => new.path().clone(),
        };
        require(!self.nodes.contains_key(&path), ErrorKind::NodeExists)?;
        require(!parent.mode.is_ephemeral(), ErrorKind::NoChildrenForEphemerals)?;

        let mut node = self.blank(new.mode(), acl);
        node.set_data(&new.data);
        node.stat.ephemeral_owner = new.mode().is_ephemeral().then_some(caller.session);
        self.change(EventKind::Created, &path, node);
        parent.children_created = parent.children_created.wrapping_add(1);
        parent.count_children(parent.stat.num_children + 1);
        self.change(EventKind::ChildrenChanged, &above, parent);
        Ok(path)
    }

    fn blank(&self, mode: CreateMode, acl: Arc<[Acl]>) -> Znode {
        let (zxid, time) = (self.zxid, self.time);
        let stat = Stat { czxid: zxid, mzxid: zxid, pzxid: zxid, ..Stat::default() };
        let stat = Stat { ctime: time, mtime: time, ..stat };
        Znode { data: Bytes::new(), mode, children_created: 0, acl, stat }
    }

    fn remove(&mut self, path: &ZPath) {
        self.change(EventKind::Deleted, path, self.nodes[path].clone());
        let above = parent_of(path);
        let mut parent = self.nodes[&above].clone();
        parent.count_children(parent.stat.num_children - 1);
        self.change(EventKind::ChildrenChanged, &above, parent);
    }

    /// Makes one change of a transaction, queues its watch event, and records how to undo it.
    fn change(&mut self, kind: EventKind, path: &ZPath, mut node: Znode) {
        if kind == EventKind::ChildrenChanged {
            node.stat.pzxid = self.zxid;
        }
        let event = WatchEvent { kind, path: path.clone(), zxid: Some(self.zxid) };
        self.events.push((event, Arc::clone(&node.acl)));
        let old = self.replace(path, (kind != EventKind::Deleted).then_some(node));
        self.undo.push((path.clone(), old));
    }

    /// Puts a node in or takes it out, and keeps the indexes in step.
    fn replace(&mut self, path: &ZPath, node: Option<Znode>) -> Option<Znode> {
        let Some(node) = node else {
            let old = self.nodes.remove(path)?;
            self.children.remove(path);
            self.children.get_mut(&parent_of(path)).map(|names| names.remove(path.name()));
            old.stat.ephemeral_owner.map(|owner| self.ephemerals.remove(&(owner, path.clone())));
            self.reapable.remove(path);
            return Some(old);
        };
        if let Some(parent) = path.parent() {
            self.children.entry(parent).or_default().insert(path.name().into());
        }
        self.ephemerals.extend(node.stat.ephemeral_owner.map(|owner| (owner, path.clone())));
        if node.mode == CreateMode::Container || node.mode.ttl().is_some() {
            self.reapable.insert(path.clone());
        }
        self.nodes.insert(path.clone(), node)
    }
}

fn require(condition: bool, otherwise: ErrorKind) -> Result<()> {
    if condition { Ok(()) } else { Err(refused(otherwise)) }
}

/// Checks the expected version and returns the next one. When the number wraps round it skips -1,
/// which means "any version" in a request.
fn next_version(current: i32, expected: Version) -> Result<i32> {
    require([Version::Any, current.into()].contains(&expected), ErrorKind::BadVersion)?;
    Ok(if current == -2 { 0 } else { current.wrapping_add(1) })
}

fn parent_of(path: &ZPath) -> ZPath {
    path.parent().expect("the root is never removed")
}

fn now() -> i64 {
    curator_client::host::unix_time().as_millis().try_into().unwrap_or(i64::MAX)
}
