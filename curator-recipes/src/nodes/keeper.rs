//! The background job that keeps one node in place, and deletes it in the end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::NodeState;
use crate::outage::outlast;
use crate::{
    Acl, Bytes, CreateMode, Curator, ErrorKind, NewNode, Node, Result, Session, SessionId, Stat,
    ZPath, Zxid, unless,
};

/// The pause after a failure that is no outage. It doubles with each in a row.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Spec {
    /// The path, with any protection, and the mode.
    pub(super) node: NewNode,
    pub(super) parent: ZPath,
    pub(super) acl: Option<Vec<Acl>>,
    pub(super) is_protected: bool,
    pub(super) makes_parents: bool,
}

/// What the handle and the job share.
pub(super) struct Wishes {
    /// The data that the node is made with.
    pub(super) data: Bytes,
    /// Whether the node is left in place in the end.
    pub(super) stays: bool,
}

pub(super) struct Update {
    pub(super) data: Bytes,
    pub(super) done: oneshot::Sender<Result<()>>,
}

/// Its work can be dropped at any await, so all that it knows of its writes is in its fields.
pub(super) struct Keeper {
    zk: Curator,
    spec: Spec,
    wishes: Arc<Mutex<Wishes>>,
    state: watch::Sender<NodeState>,
    /// Where the node belongs. It is `None` until a sequential node has its number.
    path: Option<ZPath>,
    /// The node that we made or took over.
    claim: Option<Stat>,
    /// A create that may have been applied: its session, and a zxid before it.
    doubt: Option<(Session, Zxid)>,
    /// A write of data that has begun.
    update: Option<Update>,
}

impl Keeper {
    pub(super) fn new(
        zk: Curator,
        spec: Spec,
        wishes: Arc<Mutex<Wishes>>,
        state: watch::Sender<NodeState>,
    ) -> Self {
        let path = (!spec.node.mode().is_sequential()).then(|| spec.node.path().clone());
        Self { zk, spec, wishes, state, path, claim: None, doubt: None, update: None }
    }

    pub(super) async fn run(
        mut self,
        updates: mpsc::Receiver<Update>,
        stop: CancellationToken,
    ) -> Result<()> {
        let closing = self.zk.closing();
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = closing => {}
            _ = self.keep(updates) => {}
        }
        self.update = None;
        let stays = self.wishes.lock().stays;
        let result = if stays { Ok(()) } else { self.remove().await };
        self.state.send_replace(NodeState::Closed(result.clone()));
        result
    }

    /// Runs until the client is closed.
    async fn keep(&mut self, mut updates: mpsc::Receiver<Update>) -> Result<Infallible> {
        let mut pause = FIRST_PAUSE;
        loop {
            let Err(error) = self.round(&mut updates).await else {
                pause = FIRST_PAUSE;
                continue;
            };
            match error.kind() {
                ErrorKind::Closed => return Err(error),
                ErrorKind::SessionLost if self.spec.node.mode().is_ephemeral() => {
                    self.publish(NodeState::Absent);
                }
                _ => {}
            }
            if let Err(error) = outlast(&self.zk, error).await {
                if self.publish(NodeState::Failed(error.clone())) {
                    self.zk.report_background_error(error);
                }
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    /// Looks at the node, and then takes one step or waits for a reason to look again.
    async fn round(&mut self, updates: &mut mpsc::Receiver<Update>) -> Result<()> {
        let zk = self.zk.pinned();
        self.settle(&zk).await?;
        let Some(path) = self.path.clone() else { return self.create(&zk).await };
        let (stat, watch) = zk.exists(&path).watched().await?;
        let is_foreign = |stat: Stat| stat.ephemeral_owner != self.owner(&zk.session());
        match stat {
            Some(stat) if self.is_claimed(stat) && !is_foreign(stat) && self.update.is_none() => {
                self.publish(NodeState::Present(path));
                tokio::select! {
                    event = watch => return event.map(drop),
                    Some(update) = updates.recv() => {
                        self.update = Some(update).filter(|update| !update.done.is_closed());
                    }
                }
                Ok(())
            }
            // The number of an unprotected node is anybody's once the node is gone.
            _ if self.spec.node.mode().is_sequential()
                && !self.spec.is_protected
                && !stat.is_some_and(|stat| self.is_claimed(stat)) =>
            {
                self.path = None;
                self.publish(NodeState::Absent);
                Ok(())
            }
            // Its owner may be a session of our own that the server has yet to expire (CURATOR-258).
            Some(stat) if is_foreign(stat) => {
                self.publish(NodeState::Blocked(stat.ephemeral_owner));
                watch.await.map(drop)
            }
            Some(stat) => self.write(&zk, &path, stat).await,
            None => {
                if !matches!(*self.state.borrow(), NodeState::Failed(_)) {
                    self.publish(NodeState::Absent);
                }
                self.create(&zk).await
            }
        }
    }

    fn data(&self) -> Bytes {
        self.wishes.lock().data.clone()
    }

    fn owner(&self, session: &Session) -> Option<SessionId> {
        session.id().filter(|_| self.spec.node.mode().is_ephemeral())
    }

    fn is_claimed(&self, stat: Stat) -> bool {
        self.claim.is_some_and(|claim| (claim.czxid, claim.ctime) == (stat.czxid, stat.ctime))
    }

    /// Sets the state, and says whether that was news.
    fn publish(&self, new: NodeState) -> bool {
        self.state.send_if_modified(|state| {
            let is_same = match (&*state, &new) {
                (NodeState::Absent, NodeState::Absent) => true,
                (NodeState::Present(old), NodeState::Present(new)) => old == new,
                (NodeState::Blocked(old), NodeState::Blocked(new)) => old == new,
                (NodeState::Failed(old), NodeState::Failed(new)) => old.kind() == new.kind(),
                _ => false,
            };
            *state = new;
            !is_same
        })
    }

    async fn create(&mut self, zk: &Curator) -> Result<()> {
        let Spec { node, acl, makes_parents, .. } = &self.spec;
        let mut create = match &self.path {
            Some(path) => zk.create(path).mode(unnumbered(node.mode())),
            None => zk.create(node.path_text()).mode(node.mode()),
        };
        if let Some(acl) = acl {
            create = create.acl(acl.clone());
        }
        if *makes_parents {
            create = create.with_container_parents();
        }
        self.doubt = Some((zk.session(), zk.client().last_zxid()));
        let result = create.data(self.data()).await;
        if !result.as_ref().is_err_and(|error| error.may_have_written()) {
            self.doubt = None;
        }
        // A numbered name can be taken too, and then trying again at once would change nothing.
        let created = match self.path {
            Some(_) => unless(ErrorKind::NodeExists, result)?,
            None => Some(result?),
        };
        if let Some(created) = created {
            (self.path, self.claim) = (Some(created.path), Some(created.stat));
        }
        Ok(())
    }

    /// Finds out what became of a create that got no answer.
    async fn settle(&mut self, zk: &Curator) -> Result<()> {
        let Some((session, after)) = &self.doubt else { return Ok(()) };
        // The create may have gone to a server that is ahead of our present one.
        unless(ErrorKind::Unsupported, zk.session().barrier().await)?;
        let mut paths = Vec::from_iter(self.path.clone());
        if paths.is_empty() {
            let Spec { node, parent, .. } = &self.spec;
            let listed = unless(ErrorKind::NoNode, zk.children(parent).await)?;
            for name in listed.into_iter().flat_map(|listed| listed.names) {
                if name.strip_prefix(node.name()).is_some_and(|rest| rest.parse::<i32>().is_ok()) {
                    paths.push(parent.child(&name)?);
                }
            }
        }
        let is_ours = |Node { data, stat }: &Node| {
            self.spec.is_protected
                || stat.czxid > *after
                    && stat.ephemeral_owner == self.owner(session)
                    && *data == self.data()
        };
        let nodes = zk.get_many(&paths).await?;
        let mut found = paths.into_iter().zip(nodes);
        if let Some((path, Ok(node))) = found.rfind(|(_, node)| node.as_ref().is_ok_and(is_ours)) {
            (self.path, self.claim) = (Some(path), Some(node.stat));
        }
        self.doubt = None;
        Ok(())
    }

    /// Writes the update, or our data to a node that we take over.
    async fn write(&mut self, zk: &Curator, path: &ZPath, stat: Stat) -> Result<()> {
        let data = self.update.as_ref().map_or_else(|| self.data(), |update| update.data.clone());
        match zk.set(path, data.clone()).version(stat.version).idempotent().await {
            Ok(stat) => {
                self.claim = Some(stat);
                self.wishes.lock().data = data;
                _ = self.update.take().map(|update| update.done.send(Ok(())));
            }
            Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {}
            Err(error) if error.kind().is_transient() || self.update.is_none() => {
                return Err(error);
            }
            Err(error) => _ = self.update.take().map(|update| update.done.send(Err(error))),
        }
        Ok(())
    }

    async fn remove(&mut self) -> Result<()> {
        while let Err(error) = self.try_remove().await {
            outlast(&self.zk, error).await?;
        }
        Ok(())
    }

    async fn try_remove(&mut self) -> Result<()> {
        let zk = self.zk.pinned();
        // An ephemeral node of a session that has ended goes by itself.
        let is_ephemeral = self.spec.node.mode().is_ephemeral();
        self.doubt.take_if(|(session, _)| is_ephemeral && session.end_reason().is_some());
        self.settle(&zk).await?;
        let owner = self.owner(&zk.session());
        let claim = self.claim.filter(|claim| claim.ephemeral_owner == owner);
        let (Some(path), Some(_)) = (&self.path, claim) else { return Ok(()) };
        let is_there = match unless(ErrorKind::NoAuth, zk.exists(path).await)? {
            Some(stat) => stat.is_some_and(|stat| self.is_claimed(stat)),
            None => true,
        };
        if is_there {
            zk.delete(path).quiet().await?;
        }
        Ok(())
    }
}

fn unnumbered(mode: CreateMode) -> CreateMode {
    match mode {
        CreateMode::EphemeralSequential => CreateMode::Ephemeral,
        CreateMode::PersistentSequential => CreateMode::Persistent,
        CreateMode::PersistentSequentialWithTtl(ttl) => CreateMode::PersistentWithTtl(ttl),
        other => other,
    }
}
