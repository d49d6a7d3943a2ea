//! The background job that keeps one node in place, and deletes it in the end.

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::{FutureExt, Shared};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::NodeState;
use crate::{
    Acl, Bytes, CreateMode, Created, Curator, Deadline, Error, ErrorKind, NewNode, Pending,
    Receipts, Result, Session, SessionId, Stat, ZPath, unless,
};

/// The settings of the builder, which never change.
pub(super) struct NodeSpec {
    /// The path as it was given, and the mode.
    pub(super) node: NewNode,
    /// Where the write slots go. They stay outside the node's parent, because other programs may
    /// list its children.
    pub(super) receipts: Receipts,
    pub(super) acl: Option<Vec<Acl>>,
    pub(super) is_protected: bool,
    pub(super) makes_parents: bool,
}

/// What the handle wants the node to be. The handle and the keeper share it.
pub(super) struct DesiredState {
    /// The data that the node gets whenever it is created.
    pub(super) data: Bytes,
    /// Whether the node is left in place, instead of deleted, when the keeper stops.
    pub(super) outlives_handle: bool,
}

/// A call to `set_data`, with the channel for its result.
pub(super) struct Update {
    pub(super) data: Bytes,
    pub(super) done: oneshot::Sender<Result<()>>,
}

/// Keeps one node in place.
///
/// # How it works
/// The keeper runs as a background job of the client, in rounds. A round reads the node with a
/// watch, and then takes one step:
///
/// | The read shows | Step | [`NodeState`] |
/// |---|---|---|
/// | no node | Create it | `Absent` |
/// | our node | Write an [`Update`], or wait for one or for the watch | `Present` |
/// | a node of another session, or with the wrong lifetime | Wait for the watch | `Blocked` |
/// | any other node | Take it over by writing our data | unchanged |
///
/// After a failed round the keeper pauses and starts another. When the handle is dropped or the
/// client closes, the present round is dropped, and the keeper deletes the node.
///
/// # Invariants
/// - Every write is applied at most once, even if its reply is lost.
/// - An ephemeral node of another session is never written to or deleted.
/// - Our node is recognised by its `czxid` and `ctime`, because another client can create a node
///   under the same name.
/// - A round can be dropped at any await. So a create that is under way is kept in `creating`,
///   where the final deletion can wait for its result.
pub(super) struct Keeper {
    zk: Curator,
    spec: NodeSpec,
    desired: Arc<Mutex<DesiredState>>,
    state: watch::Sender<NodeState>,
    /// The node's full path. For a sequential or protected node it is `None` until the first create
    /// has given the node its name.
    path: Option<ZPath>,
    /// The metadata of the node that we created or took over.
    claim: Option<Stat>,
    creating: Option<Shared<Pending<Created>>>,
    /// Whether a create ended with an unknown outcome, so that the node at `path` may be ours.
    may_own: bool,
    /// Whether the next round creates the node without reading it first, which saves a round trip.
    /// This is set for the first round of an ephemeral node. A persistent node may have to be taken
    /// over instead, by a client that has no permission to create it.
    expects_no_node: bool,
    /// The update that is being written. It stays here until its write has a result.
    update: Option<Update>,
}

impl Keeper {
    pub(super) fn new(
        zk: Curator,
        spec: NodeSpec,
        desired: Arc<Mutex<DesiredState>>,
        state: watch::Sender<NodeState>,
    ) -> Self {
        let is_named = !spec.node.mode().is_sequential() && !spec.is_protected;
        let path = is_named.then(|| spec.node.path().clone());
        let (claim, creating, update) = (None, None, None);
        let (may_own, expects_no_node) = (false, is_named && spec.node.mode().is_ephemeral());
        Self { zk, spec, desired, state, path, claim, creating, may_own, expects_no_node, update }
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
        let outlives_handle = self.desired.lock().outlives_handle;
        let result = if outlives_handle { Ok(()) } else { self.remove().await };
        self.state.send_replace(NodeState::Closed(result.clone()));
        result
    }

    /// Runs rounds until the client is closed.
    async fn keep(&mut self, mut updates: mpsc::Receiver<Update>) -> Result<Infallible> {
        let mut outage = self.zk.outage();
        loop {
            let Err(error) = self.round(&mut updates).await else {
                outage.reset();
                continue;
            };
            match error.kind() {
                ErrorKind::Closed => return Err(error),
                ErrorKind::SessionLost if self.spec.node.mode().is_ephemeral() => {
                    self.publish(NodeState::Absent);
                }
                _ => {}
            }
            if !error.kind().is_outage() && self.publish(NodeState::Failed(error.clone())) {
                self.zk.report_background_error(error);
            }
            outage.pause().await?;
        }
    }

    /// Reads the node, and takes the one step that the result calls for.
    async fn round(&mut self, updates: &mut mpsc::Receiver<Update>) -> Result<()> {
        let zk = self.zk.pinned();
        let Some(path) = self.path.clone() else { return self.create(&zk).await };
        if std::mem::take(&mut self.expects_no_node) {
            return self.create(&zk).await;
        }
        let (stat, watch) = zk.exists(&path).watched().await?;
        let is_foreign = |stat: Stat| stat.ephemeral_owner != self.owner(&zk.session());
        match stat {
            Some(stat) if self.is_claimed(stat) && !is_foreign(stat) && self.update.is_none() => {
                self.publish(NodeState::Present(path.clone()));
                // An update that arrived during the read can use the version that was just read.
                self.update = updates.try_recv().ok().filter(|update| !update.done.is_closed());
                if self.update.is_some() {
                    return self.write(&zk, &path, stat).await;
                }
                tokio::select! {
                    biased;
                    event = zk.watch_deadline().run(watch) => return event.transpose().map(drop),
                    Some(update) = updates.recv() => {
                        self.update = Some(update).filter(|update| !update.done.is_closed());
                    }
                }
                Ok(())
            }
            // Once an unprotected sequential node is gone, the server may give its number to
            // another client's node. So our node comes back under a new number.
            _ if self.spec.node.mode().is_sequential()
                && !self.spec.is_protected
                && !stat.is_some_and(|stat| self.is_claimed(stat)) =>
            {
                self.path = None;
                self.publish(NodeState::Absent);
                Ok(())
            }
            // The owner may be an earlier session of this process, which the server has not expired
            // yet (CURATOR-258).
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
        self.desired.lock().data.clone()
    }

    /// The ephemeral owner that our node has in `session`. `None` for a persistent node.
    fn owner(&self, session: &Session) -> Option<SessionId> {
        session.id().filter(|_| self.spec.node.mode().is_ephemeral())
    }

    fn is_claimed(&self, stat: Stat) -> bool {
        self.claim.is_some_and(|claim| (claim.czxid, claim.ctime) == (stat.czxid, stat.ctime))
    }

    /// Sets the state, and returns whether it changed.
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

    /// The deadline of one write, after which the next round reads the node again. The write
    /// occupies a write slot until then.
    fn deadline(&self) -> Deadline {
        Deadline::after(self.zk.client().settings().session_timeout)
    }

    async fn create(&mut self, zk: &Curator) -> Result<()> {
        let NodeSpec { node, receipts, acl, is_protected, makes_parents } = &self.spec;
        let mut create = match &self.path {
            Some(path) => zk.create(path).mode(unnumbered(node.mode())).deadline(self.deadline()),
            None if *is_protected => zk.create(node.path_text()).mode(node.mode()).protected(),
            // Only the write slot can tell which number the node got, so this create is not cut
            // short by [`Self::deadline`].
            None => zk.create(node.path_text()).mode(node.mode()),
        };
        if let Some(acl) = acl {
            create = create.acl(acl.clone());
        }
        if *makes_parents {
            create = create.with_temporary_parents();
        }
        self.creating = Some(create.data(self.data()).receipts(receipts).into_future().shared());
        self.finish_creating().await
    }

    async fn finish_creating(&mut self) -> Result<()> {
        let Some(creating) = &mut self.creating else { return Ok(()) };
        let result = creating.await;
        self.creating = None;
        self.may_own |= result.as_ref().is_err_and(Error::may_have_written);
        // If a known path is taken, the next round finds out by whom. If a new sequential name is
        // taken, trying again at once would fail in the same way, so that is an error.
        let created = match self.path {
            Some(_) => unless(ErrorKind::NodeExists, result)?,
            None => Some(result?),
        };
        if let Some(created) = created {
            (self.path, self.claim, self.may_own) = (Some(created.path), Some(created.stat), false);
        }
        Ok(())
    }

    /// Writes the update, or our data to a node that we take over.
    async fn write(&mut self, zk: &Curator, path: &ZPath, stat: Stat) -> Result<()> {
        let data = self.update.as_ref().map_or_else(|| self.data(), |update| update.data.clone());
        let set = zk.set(path, data.clone()).version(stat.version).receipts(&self.spec.receipts);
        let result = match set.deadline(self.deadline()).await {
            Ok(stat) => {
                (self.claim, self.may_own) = (Some(stat), false);
                self.desired.lock().data = data;
                Ok(())
            }
            Err(error) if error.may_have_written() => Err(error),
            // The node has changed since it was read. The next round writes the update again.
            Err(error) if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) => {
                return Ok(());
            }
            Err(error) if error.kind().is_outage() => return Err(error),
            Err(error) => Err(error),
        };
        match self.update.take() {
            Some(update) => _ = update.done.send(result),
            None => result?,
        }
        Ok(())
    }

    async fn remove(&mut self) -> Result<()> {
        // A protected create deletes its own node when it is dropped.
        self.creating.take_if(|_| self.path.is_none() && self.spec.is_protected);
        // A failed create leaves a node to delete only if its outcome is unknown, which `may_own`
        // records.
        _ = self.finish_creating().await;
        let mut outage = self.zk.outage();
        while let Err(error) = self.try_remove().await {
            outage.wait(error).await?;
        }
        Ok(())
    }

    async fn try_remove(&mut self) -> Result<()> {
        let zk = self.zk.pinned();
        let owner = self.owner(&zk.session());
        // An ephemeral node of a session that has ended goes by itself.
        let has_claim = self.claim.is_some_and(|claim| claim.ephemeral_owner == owner);
        let Some(path) = self.path.as_ref().filter(|_| has_claim || self.may_own) else {
            return Ok(());
        };
        if self.may_own {
            // The create may have gone to a server that is ahead of the one that we read from now.
            zk.sync(path).await?;
        }
        let found = unless(ErrorKind::NoAuth, zk.exists(path).await)?;
        let is_ours = match found {
            Some(Some(stat)) if self.may_own => stat.ephemeral_owner == self.owner(&zk.session()),
            Some(stat) => stat.is_some_and(|stat| self.is_claimed(stat)),
            None => has_claim,
        };
        if is_ours {
            let delete = zk.delete(path).quiet().receipts(&self.spec.receipts);
            delete.deadline(self.deadline()).await?;
        }
        path.parent().inspect(|parent| drop(zk.tidy(parent)));
        Ok(())
    }
}

/// The mode for creating a sequential node again under the name that it already had.
fn unnumbered(mode: CreateMode) -> CreateMode {
    match mode {
        CreateMode::EphemeralSequential => CreateMode::Ephemeral,
        CreateMode::PersistentSequential => CreateMode::Persistent,
        CreateMode::PersistentSequentialWithTtl(ttl) => CreateMode::PersistentWithTtl(ttl),
        other => other,
    }
}
