//! The operations of the protocol, each in the caller's paths.

use bytes::Bytes;

use super::call::{Convert, Paths};
use super::{Reply, Session};
use crate::request::{Request, Response};
use crate::{
    Acl, Auth, Children, Created, Identity, NewNode, Node, Op, OpResult, PersistentWatch, ReadOp,
    ReadResult, Reconfig, Result, Stat, Version, Watch, WatchMode, ZPath,
};

/// A [`Convert`] for answers that match a pattern and hold no path.
macro_rules! expecting {
    ($answer:pat => $value:expr) => {
        |answer, _| if let $answer = answer { Some($value) } else { None }
    };
}

const DONE: Convert<()> = expecting!((Response::Done, _) => ());
const STAT: Convert<Stat> = expecting!((Response::Stat(stat), _) => stat);
const NODE: Convert<Node> = expecting!((Response::Node(node), _) => node);

impl Session {
    fn at<T>(
        &self,
        path: &ZPath,
        request: impl FnOnce(ZPath) -> Request,
        convert: Convert<T>,
    ) -> Reply<T> {
        Reply::send(self, request(self.root.join(path)), Paths::One(path.clone()), convert)
    }

    /// Creates a node.
    pub fn create(&self, node: NewNode) -> Reply<Created> {
        let paths = Paths::One(node.path().clone());
        Reply::send(self, Request::Create(node.below(&self.root)), paths, |answer, root| {
            let (Response::Created(Created { path, stat }), _) = answer else { return None };
            Some(Created { path: path.relative_to(root)?, stat })
        })
    }

    /// Deletes a node that has no children.
    pub fn delete(&self, path: &ZPath, version: Version) -> Reply<()> {
        self.at(path, |path| Request::Delete { path, version }, DONE)
    }

    /// Reads a node's metadata, if it exists.
    pub fn exists(&self, path: &ZPath) -> Reply<Option<Stat>> {
        let convert: Convert<_> = expecting!((Response::Exists(stat), _) => stat);
        self.at(path, |path| Request::Exists { path, watch: false }, convert)
    }

    /// As [`exists`](Self::exists), and watches for the node to be created, set or deleted.
    pub fn exists_watched(&self, path: &ZPath) -> Reply<(Option<Stat>, Watch)> {
        let convert: Convert<_> =
            expecting!((Response::Exists(stat), Some(watch)) => (stat, Watch(watch)));
        self.at(path, |path| Request::Exists { path, watch: true }, convert)
    }

    /// Reads a node's data and metadata.
    #[doc(alias = "getData")]
    pub fn get(&self, path: &ZPath) -> Reply<Node> {
        self.at(path, |path| Request::Get { path, watch: false }, NODE)
    }

    /// As [`get`](Self::get), and watches for the node to be set or deleted.
    pub fn get_watched(&self, path: &ZPath) -> Reply<(Node, Watch)> {
        let convert: Convert<_> =
            expecting!((Response::Node(node), Some(watch)) => (node, Watch(watch)));
        self.at(path, |path| Request::Get { path, watch: true }, convert)
    }

    /// Replaces a node's data.
    #[doc(alias = "setData")]
    pub fn set(&self, path: &ZPath, data: impl Into<Bytes>, version: Version) -> Reply<Stat> {
        self.at(path, |path| Request::Set { path, data: data.into(), version }, STAT)
    }

    /// Lists a node's children.
    #[doc(alias = "getChildren")]
    pub fn children(&self, path: &ZPath) -> Reply<Children> {
        let convert: Convert<_> = expecting!((Response::Children(children), _) => children);
        self.at(path, |path| Request::Children { path, watch: false }, convert)
    }

    /// As [`children`](Self::children), and watches for the list to change or the node to go.
    pub fn children_watched(&self, path: &ZPath) -> Reply<(Children, Watch)> {
        let convert: Convert<_> =
            expecting!((Response::Children(children), Some(watch)) => (children, Watch(watch)));
        self.at(path, |path| Request::Children { path, watch: true }, convert)
    }

    /// Reads a node's ACL and metadata.
    pub fn get_acl(&self, path: &ZPath) -> Reply<(Vec<Acl>, Stat)> {
        let convert: Convert<_> = expecting!((Response::Acl(acl, stat), _) => (acl, stat));
        self.at(path, |path| Request::GetAcl { path }, convert)
    }

    /// Replaces a node's ACL. The version is compared with [`Stat::aversion`].
    pub fn set_acl(&self, path: &ZPath, acl: Vec<Acl>, version: Version) -> Reply<Stat> {
        self.at(path, |path| Request::SetAcl { path, acl, version }, STAT)
    }

    /// Lets this session's server catch up with the server that it takes for the leader.
    pub fn sync(&self, path: &ZPath) -> Reply<()> {
        self.at(path, |path| Request::Sync { path }, DONE)
    }

    /// Has the quorum commit a request that changes nothing, so that later reads show every
    /// earlier write. Unlike [`sync`](Self::sync), a leader that is cut off cannot answer it.
    pub fn barrier(&self) -> Reply<()> {
        Reply::send(self, Request::Barrier, Paths::None, DONE)
    }

    /// Applies all operations or none. An error names the one that failed.
    pub fn multi(&self, ops: Vec<Op>) -> Reply<Vec<OpResult>> {
        let paths = Paths::Each(ops.iter().map(|op| op.path().clone()).collect());
        let ops = ops.into_iter().map(|op| op.below(&self.root)).collect();
        Reply::send(self, Request::Multi(ops), paths, |answer, root| {
            let (Response::Multi(results), _) = answer else { return None };
            let relative = |result| match result {
                OpResult::Created(path) => path.relative_to(root).map(OpResult::Created),
                other => Some(other),
            };
            results.into_iter().map(relative).collect()
        })
    }

    /// Does several reads in one request. Each succeeds or fails by itself.
    pub fn multi_read(&self, reads: &[ReadOp]) -> Reply<Vec<Result<ReadResult>>> {
        let paths = Paths::Each(reads.iter().map(|read| read.path().clone()).collect());
        let reads = reads.iter().map(|read| read.below(&self.root)).collect();
        let convert: Convert<_> = expecting!((Response::MultiRead(results), _) => results);
        Reply::send(self, Request::MultiRead(reads), paths, convert)
    }

    /// Watches a node, which need not exist, for the rest of the session.
    pub fn add_watch(&self, path: &ZPath, mode: WatchMode) -> Reply<PersistentWatch> {
        let convert: Convert<_> =
            expecting!((Response::Done, Some(watch)) => PersistentWatch(watch));
        self.at(path, |path| Request::AddWatch { path, mode }, convert)
    }

    /// Fails with [`NoWatch`](crate::ErrorKind::NoWatch) unless the server has a watch of this
    /// session on `path`. A server of 3.8 counts the watches of all sessions.
    pub fn check_watches(&self, path: &ZPath) -> Reply<()> {
        self.at(path, |path| Request::CheckWatches { path }, DONE)
    }

    /// Ends every watch of this session on `path`, whoever holds it. To remove one, drop it.
    #[doc(alias = "removeAllWatches")]
    pub fn remove_watches(&self, path: &ZPath) -> Reply<()> {
        self.at(path, |path| Request::RemoveWatches { path }, DONE)
    }

    /// Lists this session's ephemeral nodes whose paths start with the text of `prefix`.
    pub fn ephemerals(&self, prefix: &ZPath) -> Reply<Vec<ZPath>> {
        self.at(
            prefix,
            |prefix| Request::Ephemerals { prefix },
            |answer, root| {
                let (Response::Paths(paths), _) = answer else { return None };
                Some(paths.iter().filter_map(|path| path.relative_to(root)).collect())
            },
        )
    }

    /// Counts the nodes below `path`, at any depth.
    #[doc(alias = "getAllChildrenNumber")]
    pub fn count_descendants(&self, path: &ZPath) -> Reply<u32> {
        let convert: Convert<_> = expecting!((Response::Count(count), _) => count);
        self.at(path, |path| Request::CountDescendants { path }, convert)
    }

    /// Changes the ensemble's membership, if its configuration has the version `from` or that is
    /// `None`. The answer is the new content of `/zookeeper/config`.
    pub fn reconfig(&self, change: Reconfig, from: Option<i64>) -> Reply<Node> {
        Reply::send(self, Request::Reconfig { change, from }, Paths::None, NODE)
    }

    /// Presents more credentials. Once accepted, they are presented on every later connection of
    /// the client, in new sessions too.
    pub fn add_auth(&self, auth: Auth) -> Reply<()> {
        let mut offered = self.shared.offered_auth.lock();
        if !offered.contains(&auth) {
            offered.push(auth.clone());
        }
        drop(offered);
        Reply::send(self, Request::AddAuth(auth), Paths::None, DONE)
    }

    /// Whether the client offers the servers any proof of who it is: `auth`, a SASL login, or a
    /// certificate.
    pub fn has_credentials(&self) -> bool {
        super::record::identity_bytes(&self.shared) > 0
    }

    /// Lists the identities that the server knows this connection by. It needs ZooKeeper 3.7.
    pub fn who_am_i(&self) -> Reply<Vec<Identity>> {
        let convert: Convert<_> = expecting!((Response::Identities(identities), _) => identities);
        Reply::send(self, Request::WhoAmI, Paths::None, convert)
    }
}
