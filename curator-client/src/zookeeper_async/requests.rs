//! Carries out our requests with the methods of `zookeeper-async` ("the crate").

use std::panic::AssertUnwindSafe;

use ::zookeeper_async as raw;
use futures::FutureExt;
use futures::future::{join, join_all};
use tokio::sync::{Mutex, Semaphore, oneshot};

use super::convert::{self, raw_acl, raw_version};
use super::handle::session_timeout;
use crate::link::Link;
use crate::request::{Request, Response};
use crate::{
    Acl, Children, CreateMode, Created, Deadline, Error, ErrorKind, NewNode, Node, Outcome, ReadOp,
    ReadResult, Result, Stat, ZPath,
};

/// How many requests may be inside the crate at once. It deadlocks if its queue of 64 is full when
/// it wants to ping.
const SLOTS: u32 = 32;

type Watcher = Option<oneshot::Sender<raw::WatchedEvent>>;

pub(super) struct Requests<'a> {
    link: &'a Link,
    zk: &'a raw::ZooKeeper,
    slots: Semaphore,
    /// Keeps requests in order while they wait for `slots`. The semaphore alone is not enough: a
    /// new request that finds a free slot could be sent before an earlier one that has been granted
    /// a slot but has not been polled since.
    turn: Mutex<()>,
}

pub(super) fn unsupported(gap: &str) -> Error {
    Error::not_sent(ErrorKind::Unsupported, format!("the zookeeper-async driver cannot {gap}"))
}

pub(super) fn ends_session(error: &Error) -> bool {
    use ErrorKind::{Authentication, ConnectionLoss, SessionLost};
    matches!(error.kind(), ConnectionLoss | SessionLost | Authentication)
}

impl<'a> Requests<'a> {
    pub(super) fn new(link: &'a Link, zk: &'a raw::ZooKeeper) -> Self {
        Self { link, zk, slots: Semaphore::new(SLOTS as usize), turn: Mutex::new(()) }
    }

    /// Probes the server regularly, and returns when it no longer answers. The crate itself would
    /// notice that only after two session timeouts.
    pub(super) async fn keep_alive(&self) {
        loop {
            tokio::time::sleep(session_timeout(self.link) / 6).await;
            if self.exists("/", None).await.as_ref().is_err_and(ends_session) {
                return;
            }
        }
    }

    pub(super) async fn answer(&self, request: &Request, watcher: Watcher) -> Result<Response> {
        let zk = self.zk;
        Ok(match request {
            Request::Create(node) => Response::Created(self.create(node).await?),
            Request::Delete { path, version } => {
                self.send(zk.delete(path, raw_version(*version))).await?;
                Response::Done
            }
            Request::Exists { path, .. } => Response::Exists(self.exists(path, watcher).await?),
            Request::Get { path, .. } => Response::Node(self.get(path, watcher).await?),
            Request::Set { path, data, version } => {
                let set = zk.set_data(path, data.to_vec(), raw_version(*version));
                Response::Stat(self.stat(&self.send(set).await?))
            }
            Request::Children { path, .. } => {
                Response::Children(self.children(path, watcher).await?)
            }
            Request::GetAcl { path } => {
                let (acl, stat) = self.send(zk.get_acl(path)).await?;
                Response::Acl(acl.into_iter().map(convert::acl).collect(), self.stat(&stat))
            }
            Request::SetAcl { path, acl, version } => {
                let set = zk.set_acl(path, raw_acl(acl), raw_version(*version));
                Response::Stat(self.stat(&self.send(set).await?))
            }
            Request::Sync { .. } | Request::Barrier => self.barrier().await?,
            Request::MultiRead(reads) => {
                let results = join_all(reads.iter().map(|read| self.read(read))).await;
                if let Some(error) = results
                    .iter()
                    .filter_map(|result| result.as_ref().err())
                    .find(|error| ends_session(error))
                {
                    return Err(error.clone());
                }
                Response::MultiRead(results)
            }
            Request::AddAuth(auth) => {
                // The server may answer this before earlier requests, and the crate matches replies
                // by their order. So we take all slots, and nothing else is in flight.
                self.send_in(SLOTS, zk.add_auth(auth.scheme(), auth.secret().to_vec())).await?;
                self.link.keep_credentials(auth);
                Response::Done
            }
            Request::Multi(_) => return Err(unsupported("run transactions")),
            Request::AddWatch { .. } => return Err(unsupported("set persistent watches")),
            Request::CheckWatches { .. } | Request::RemoveWatches { .. } => {
                return Err(unsupported("check or remove watches"));
            }
            Request::Ephemerals { .. } => return Err(unsupported("list ephemeral nodes")),
            Request::CountDescendants { .. } => return Err(unsupported("count descendants")),
            Request::Reconfig { .. } => return Err(unsupported("reconfigure the ensemble")),
            Request::WhoAmI => return Err(unsupported("list its identities")),
        })
    }

    async fn send<T>(&self, request: impl Future<Output = raw::ZkResult<T>>) -> Result<T> {
        self.send_in(1, request).await
    }

    async fn send_in<T>(
        &self,
        slots: u32,
        request: impl Future<Output = raw::ZkResult<T>>,
    ) -> Result<T> {
        let turn = self.turn.lock().await;
        let _slots = self.slots.acquire_many(slots).await;
        // The order is safe from here on: all requests run on one task, and this one is handed to
        // the crate before the task next yields.
        drop(turn);
        let lost =
            |why| Err(Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown).with_detail(why));
        // The crate panics on text that is not UTF-8.
        let reply = AssertUnwindSafe(request).catch_unwind();
        match Deadline::after(session_timeout(self.link) / 2).run(reply).await {
            Some(Ok(result)) => result.map_err(convert::error),
            Some(Err(_)) => lost("the reply is malformed"),
            None => lost("the server is silent"),
        }
    }

    /// Converts `stat`, and notes its zxids as seen. They are the best we have, as the crate hides
    /// the zxid of each reply.
    fn stat(&self, stat: &raw::Stat) -> Stat {
        let stat = convert::stat(stat);
        self.link.set_last_zxid(self.link.last_zxid().max(stat.mzxid).max(stat.pzxid));
        stat
    }

    /// Enforces `max_reply_bytes`. This saves no memory, as the crate has already read the whole
    /// reply.
    fn check_size(&self, size: usize) -> Result<()> {
        let limit = self.link.settings().max_reply_bytes;
        if size > limit {
            let error = Error::new(ErrorKind::TooLarge { size, limit }, Outcome::Unknown);
            return Err(error.with_detail("the reply is larger than `max_reply_bytes`"));
        }
        Ok(())
    }

    /// Makes our server catch up with the quorum by trying to create `/`. That always fails, so it
    /// changes nothing, but the quorum commits the refusal like any write.
    async fn barrier(&self) -> Result<Response> {
        let create =
            self.zk.create("/", Vec::new(), raw_acl(&Acl::open()), raw::CreateMode::Persistent);
        match self.send(create).await {
            Err(error) if !matches!(error.kind(), ErrorKind::NodeExists | ErrorKind::NoAuth) => {
                Err(error)
            }
            Ok(_) | Err(_) => Ok(Response::Done),
        }
    }

    async fn create(&self, node: &NewNode) -> Result<Created> {
        let mode = match node.mode() {
            CreateMode::Persistent => raw::CreateMode::Persistent,
            CreateMode::PersistentSequential => raw::CreateMode::PersistentSequential,
            CreateMode::Ephemeral => raw::CreateMode::Ephemeral,
            CreateMode::EphemeralSequential => raw::CreateMode::EphemeralSequential,
            CreateMode::PersistentWithTtl(_) => raw::CreateMode::PersistentWithTTL,
            CreateMode::PersistentSequentialWithTtl(_) => {
                raw::CreateMode::PersistentSequentialWithTTL
            }
            // The crate sends the wrong opcode, so the server would never delete the node.
            CreateMode::Container => return Err(unsupported("create containers")),
        };
        let (path, data, acl) = (node.path_text(), node.data.to_vec(), raw_acl(&node.acl));
        if path.len() > 1 && path.ends_with('/') {
            return Err(unsupported("create a sequential node without a name"));
        }
        let (path, stat) = match node.mode().ttl() {
            Some(ttl) => self.send(self.zk.create2_ttl(&path, data, acl, mode, ttl)).await?,
            None => self.send(self.zk.create2(&path, data, acl, mode)).await?,
        };
        let stat = self.stat(&stat);
        if let Some(id) = stat.ephemeral_owner.filter(|_| node.mode().is_ephemeral()) {
            self.link.0.core.established.lock().iter_mut().for_each(|session| session.id = id);
        }
        let malformed =
            |cause| Error::new(ErrorKind::InvalidData, Outcome::Unknown).with_source(cause);
        Ok(Created { path: ZPath::new(&path).map_err(malformed)?, stat })
    }

    async fn exists(&self, path: &str, watcher: Watcher) -> Result<Option<Stat>> {
        let stat = match watcher {
            Some(watcher) => {
                self.send(self.zk.exists_w(path, |event| _ = watcher.send(event))).await?
            }
            None => self.send(self.zk.exists(path, false)).await?,
        };
        Ok(stat.map(|stat| self.stat(&stat)))
    }

    async fn get(&self, path: &str, watcher: Watcher) -> Result<Node> {
        let (data, stat) = match watcher {
            Some(watcher) => {
                self.send(self.zk.get_data_w(path, |event| _ = watcher.send(event))).await?
            }
            None => self.send(self.zk.get_data(path, false)).await?,
        };
        self.check_size(data.len())?;
        Ok(Node { data: data.into(), stat: self.stat(&stat) })
    }

    async fn names(&self, path: &str, watcher: Watcher) -> Result<Vec<String>> {
        let names = match watcher {
            Some(watcher) => {
                self.send(self.zk.get_children_w(path, |event| _ = watcher.send(event))).await?
            }
            None => self.send(self.zk.get_children(path, false)).await?,
        };
        self.check_size(names.iter().map(|name| 4 + name.len()).sum())?;
        Ok(names)
    }

    /// The crate returns children without the parent's `Stat`, so we read that separately, just
    /// before the list. The `Stat` may then be older than the list, but never newer. A caller who
    /// compares zxids later may list again needlessly, but misses no change.
    async fn children(&self, path: &str, watcher: Watcher) -> Result<Children> {
        let (stat, names) = join(self.exists(path, None), self.names(path, watcher)).await;
        let names = names?;
        let stat = match stat? {
            Some(stat) => stat,
            // The node was created between the two requests.
            None => {
                let stat = self.get(path, None).await?.stat;
                Stat { pzxid: stat.czxid, cversion: 0, ..stat }
            }
        };
        Ok(Children { names, stat })
    }

    async fn read(&self, read: &ReadOp) -> Result<ReadResult> {
        match read {
            ReadOp::Get(path) => self.get(path, None).await.map(ReadResult::Node),
            ReadOp::Children(path) => self.names(path, None).await.map(ReadResult::Children),
        }
    }
}
