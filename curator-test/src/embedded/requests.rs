//! What each request does.

use curator_client::driver::{Request, Response};
use curator_client::protocol::{Command, SetWatches, WatchType};
use curator_client::{
    Acl, Children, Created, ErrorKind, EventKind, Op, OpResult, Permissions, ReadOp, ReadResult,
    Result, WatchEvent, WatchMode, ZPath,
};

use super::access::{Caller, refused, without_hashes};
use super::tree::Tree;
use super::watches::Watches;

/// The credentials and watches of one connection. They end when it closes.
pub(crate) struct Peer {
    pub(crate) caller: Caller,
    pub(crate) watches: Watches,
}

impl Peer {
    pub(crate) fn new(caller: Caller) -> Self {
        Self { caller, watches: Watches::default() }
    }

    /// Whether to send `event` on this connection. A one-shot watch is used up even if `acl`
    /// forbids its owner to hear of the node.
    pub(crate) fn hears(&mut self, event: &WatchEvent, acl: &[Acl]) -> bool {
        self.watches.trigger(event) && self.caller.may(Permissions::READ, acl)
    }

    /// Carries out one request. When a reconnecting client restores its watches, `notify` is called
    /// with each event that they have missed.
    pub(crate) fn execute(
        &mut self,
        tree: &mut Tree,
        command: &Command,
        notify: impl FnMut(&WatchEvent),
    ) -> Result<Response> {
        let found = |is_found: bool| is_found.then_some(()).ok_or(refused(ErrorKind::NoWatch));
        match command {
            Command::Request(request) => return self.request(tree, request),
            Command::CheckWatches(path, kind) => found(self.watches.contains(path, *kind))?,
            Command::RemoveWatches(path, kind) => found(self.watches.remove(path, *kind))?,
            Command::SetWatches(watches) => self.restore(tree, watches, notify),
            Command::Ping => {}
            Command::CloseSession => tree.end_session(self.caller.session),
            Command::Unknown(_) => return Err(refused(ErrorKind::Unsupported)),
        }
        Ok(Response::Done)
    }

    fn request(&mut self, tree: &mut Tree, request: &Request) -> Result<Response> {
        let caller = &self.caller;
        let readable = |path| tree.open(caller, path, Permissions::READ);
        let mut watch_if = |wanted: bool, path: &ZPath, kind| {
            if wanted {
                self.watches.add(path, kind);
            }
        };
        Ok(match request {
            write if is_write(write) => tree.write(caller, write)?,
            Request::Exists { path, watch } => {
                let stat = tree.stat(path).map(|_| readable(path)).transpose()?.map(|it| it.stat);
                watch_if(*watch, path, WatchType::Data);
                Response::Exists(stat)
            }
            Request::Get { path, watch } => {
                let node = readable(path)?.node();
                watch_if(*watch, path, WatchType::Data);
                Response::Node(node)
            }
            Request::Children { path, watch } => {
                let stat = readable(path)?.stat;
                watch_if(*watch, path, WatchType::Children);
                Response::Children(Children { names: tree.children(path), stat })
            }
            Request::GetAcl { path } => {
                let node = tree.open(caller, path, Permissions::READ | Permissions::ADMIN)?;
                let is_admin = caller.may(Permissions::ADMIN, &node.acl);
                let acl = if is_admin { node.acl.to_vec() } else { without_hashes(&node.acl) };
                Response::Acl(acl, node.stat)
            }
            Request::MultiRead(reads) => {
                let results = reads.iter().map(|read| {
                    readable(read.path()).map(|node| match read {
                        ReadOp::Get(_) => ReadResult::Node(node.node()),
                        ReadOp::Children(path) => ReadResult::Children(tree.children(path)),
                    })
                });
                Response::MultiRead(results.collect())
            }
            Request::AddWatch { path, mode } => {
                self.watches.add(path, WatchType::Persistent(*mode));
                Response::Done
            }
            Request::Ephemerals { prefix } => {
                // The prefix is text: `/a` also finds `/ab`.
                let paths = tree.ephemerals(caller.session);
                Response::Paths(paths.filter(|it| it.starts_with(&**prefix)).cloned().collect())
            }
            Request::CountDescendants { path } => {
                readable(path)?;
                Response::Count(tree.count_descendants(path))
            }
            Request::AddAuth(auth) => {
                self.caller.prove(auth)?;
                Response::Done
            }
            Request::WhoAmI => Response::Identities(caller.users()),
            Request::Sync { .. } => Response::Done,
            Request::Reconfig { .. } => return Err(refused(ErrorKind::ReconfigDisabled)),
            _ => return Err(refused(ErrorKind::Unsupported)),
        })
    }

    /// Restores the watches of an earlier connection. If a one-shot watch has missed its event, it
    /// is not set again. It fires now instead, provided that its owner may read the node.
    fn restore(
        &mut self,
        tree: &Tree,
        SetWatches { since, paths }: &SetWatches,
        mut notify: impl FnMut(&WatchEvent),
    ) {
        use EventKind::{ChildrenChanged, Created, DataChanged, Deleted};
        let [data, exists, children, persistent, recursive] = paths;
        let mut set = |paths: &[ZPath], kind, missed: &dyn Fn(&ZPath) -> Option<EventKind>| {
            for path in paths {
                match missed(path) {
                    Some(Created | DataChanged | ChildrenChanged)
                        if tree.open(&self.caller, path, Permissions::READ).is_err() => {}
                    Some(kind) => notify(&WatchEvent { kind, path: path.clone(), zxid: None }),
                    None => self.watches.add(path, kind),
                }
            }
        };
        set(data, WatchType::Data, &|path| {
            tree.stat(path).map_or(Some(Deleted), |it| (it.mzxid > *since).then_some(DataChanged))
        });
        set(exists, WatchType::Data, &|path| tree.stat(path).map(|_| Created));
        set(children, WatchType::Children, &|path| {
            let stat = tree.stat(path);
            stat.map_or(Some(Deleted), |it| (it.pzxid > *since).then_some(ChildrenChanged))
        });
        set(persistent, WatchType::Persistent(WatchMode::Node), &|_| None);
        set(recursive, WatchType::Persistent(WatchMode::Recursive), &|_| None);
    }
}

/// Whether the request changes the tree, so that a majority of the servers must commit it.
pub(crate) fn is_write(request: &Request) -> bool {
    use Request::{Create, Delete, Multi, Set, SetAcl};
    matches!(request, Create(_) | Delete { .. } | Set { .. } | Multi(_) | SetAcl { .. })
}

impl Tree {
    /// Carries out a request that [is a write](is_write).
    pub(crate) fn write(&mut self, caller: &Caller, request: &Request) -> Result<Response> {
        // A write on its own is a transaction of one operation.
        let op = match request {
            Request::Create(node) => Op::Create(node.clone()),
            Request::Delete { path, version } => Op::Delete(path.clone(), *version),
            Request::Set { path, data, version } => Op::Set(path.clone(), data.clone(), *version),
            Request::Multi(ops) => return self.commit_as(caller, ops).map(Response::Multi),
            Request::SetAcl { path, acl, version } => {
                return self.set_acl(caller, path, acl, *version).map(Response::Stat);
            }
            _ => unreachable!("the request is a write"),
        };
        Ok(match self.commit_as(caller, &[op])?.remove(0) {
            OpResult::Created(path) => {
                let stat = self.stat(&path).expect("the node was just made");
                Response::Created(Created { path, stat })
            }
            OpResult::Set(stat) => Response::Stat(stat),
            OpResult::Deleted | OpResult::Checked => Response::Done,
        })
    }
}
