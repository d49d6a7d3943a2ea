//! The session's operations. Each translates the caller's paths to the server's, and back.

use std::sync::Arc;

use bytes::Bytes;

use super::exchange::{Exchange, Progress};
use super::reply::Convert;
use super::{Call, Reply, Session, record};
use crate::protocol::encode::request_size;
use crate::request::{Request, Response};
use crate::{
    Acl, Auth, Children, Created, Error, ErrorKind, Identity, NewNode, Node, Op, OpResult,
    PersistentWatch, ReadOp, ReadResult, Reconfig, Result, Stat, Version, Watch, WatchMode, ZPath,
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
    fn send<T>(&self, request: Request, convert: Convert<T>) -> Reply<T> {
        Reply::new(self.submit(request), convert)
    }

    /// Queues `request`, or fails it at once if it must not reach the server.
    fn submit(&self, request: Request) -> Arc<Exchange> {
        let size = request_size(&request);
        let checked = self.check(&request, size);
        let exchange = Arc::new(Exchange::new(self.clone(), request, size, Progress::Queued));
        let call = Call::new(exchange.clone());
        match checked {
            Ok(()) => self.core.outbox.submit(call),
            Err(error) => call.finish(Err(error)),
        }
        exchange
    }

    /// Refuses a request of `size` bytes that would harm the server, or that it would misread.
    fn check(&self, request: &Request, size: usize) -> Result<()> {
        let limit = self.shared.settings.max_request_bytes;
        if size > limit {
            // The server would answer by closing the connection.
            let detail =
                "raise `max_request_bytes` only together with the servers' `jute.maxbuffer`";
            return Err(Error::not_sent(ErrorKind::TooLarge { size, limit }, detail));
        }
        record::check(request, size, &self.shared)?;
        if request.has_ambiguous_version() {
            let detail = "version -1 cannot be checked, as the server reads it as \"any version\"";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        Ok(())
    }

    /// Sends the request that `request` makes of the server's path for `path`.
    fn at<T>(
        &self,
        path: &ZPath,
        request: impl FnOnce(ZPath) -> Request,
        convert: Convert<T>,
    ) -> Reply<T> {
        self.send(request(self.root.join(path)), convert)
    }

    /// Creates a node.
    pub fn create(&self, node: NewNode) -> Reply<Created> {
        self.send(Request::Create(node.below(&self.root)), |answer, root| {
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
            expecting!((Response::Exists(stat), Some(watch)) => (stat, Watch(*watch)));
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
            expecting!((Response::Node(node), Some(watch)) => (node, Watch(*watch)));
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
            expecting!((Response::Children(children), Some(watch)) => (children, Watch(*watch)));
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

    /// Lets this session's server catch up with the server that it believes to be the leader.
    pub fn sync(&self, path: &ZPath) -> Reply<()> {
        self.at(path, |path| Request::Sync { path }, DONE)
    }

    /// A *quorum sync*: the quorum commits an empty write, so that later reads show every earlier
    /// write. This is stronger than [`sync`](Self::sync), which a leader that has been cut off and
    /// replaced can still answer.
    pub fn barrier(&self) -> Reply<()> {
        self.send(Request::Barrier, DONE)
    }

    /// Applies all operations or none. An error names the one that failed.
    pub fn multi(&self, ops: Vec<Op>) -> Reply<Vec<OpResult>> {
        let ops = ops.into_iter().map(|op| op.below(&self.root)).collect();
        self.send(Request::Multi(ops), |answer, root| {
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
        let reads = reads.iter().map(|read| read.below(&self.root)).collect();
        let convert: Convert<_> = expecting!((Response::MultiRead(results), _) => results);
        self.send(Request::MultiRead(reads), convert)
    }

    /// Watches a node, which need not exist, for the rest of the session.
    pub fn add_watch(&self, path: &ZPath, mode: WatchMode) -> Reply<PersistentWatch> {
        let convert: Convert<_> =
            expecting!((Response::Done, Some(watch)) => PersistentWatch(*watch));
        self.at(path, |path| Request::AddWatch { path, mode }, convert)
    }

    /// Fails with [`NoWatch`](crate::ErrorKind::NoWatch) unless the server has a watch of this
    /// session on `path`. ZooKeeper 3.8 also counts the watches of other sessions.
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

    /// Changes the ensemble's membership. If `from` is given, the configuration must have that
    /// version. The answer is the new content of `/zookeeper/config`.
    pub fn reconfig(&self, change: Reconfig, from: Option<i64>) -> Reply<Node> {
        self.send(Request::Reconfig { change, from }, NODE)
    }

    /// Presents more credentials. Once accepted, they are presented on every later connection of
    /// the client, in new sessions too.
    pub fn add_auth(&self, auth: Auth) -> Reply<()> {
        let mut offered = self.shared.offered_auth.lock();
        if !offered.contains(&auth) {
            offered.push(auth.clone());
        }
        drop(offered);
        self.send(Request::AddAuth(auth), DONE)
    }

    /// Whether the client offers the servers any proof of who it is: `auth`, a SASL login, or a
    /// certificate.
    pub fn has_credentials(&self) -> bool {
        record::identity_bytes(&self.shared) > 0
    }

    /// Lists the identities that the server knows this connection by. It needs ZooKeeper 3.7.
    pub fn who_am_i(&self) -> Reply<Vec<Identity>> {
        let convert: Convert<_> = expecting!((Response::Identities(identities), _) => identities);
        self.send(Request::WhoAmI, convert)
    }
}
