//! A node that is created again whenever it disappears.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, Stream, TryFutureExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::NodeState;
use super::keeper::{DesiredState, Keeper, NodeSpec, Update};
use crate::outage::until;
use crate::{
    Acl, Bytes, CreateMode, Curator, Deadline, Error, ErrorKind, IntoData, NewNode, Outcome,
    Receipts, Result, ZPath,
};

/// A node that is created again whenever it is deleted or its session ends. Dropping the handle, or
/// closing the client, deletes it.
///
/// ```
/// # use curator_recipes::nodes::PersistentNode;
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let node = PersistentNode::builder(&zk, "/workers/w1").data("idle").await?;
/// node.set_data("busy").await?;
/// node.close().await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// One node at the path, under temporary parents. A [protected](PersistentNodeBuilder::protected)
/// node has `_c_<uuid>-` before its name. If the mode is persistent and a persistent node already
/// has the path, this handle takes that node over and overwrites its data. Data that others write
/// to the node later is left alone.
///
/// # Suspension and expiry
/// A reconnect in the same session changes nothing. After an expiry an ephemeral node is created
/// again. If another session has a node at the path, the handle waits for that node to go, and
/// never takes it over. That session may be this process's own from before a restart.
///
/// Do not use it as a lock. During an outage the node can be gone before its owner knows.
#[doc(alias = "PersistentEphemeralNode")]
#[must_use = "dropping it deletes the node"]
pub struct PersistentNode {
    zk: Curator,
    /// The path as it was given.
    path: ZPath,
    pub(super) state: watch::Receiver<NodeState>,
    updates: mpsc::Sender<Update>,
    desired: Arc<Mutex<DesiredState>>,
    stop: DropGuard,
}

/// A [`PersistentNode`] that has not started. Awaiting it starts the node and waits until it is
/// [present](PersistentNode::wait_until_present). If that fails or is dropped, no node is left.
#[derive(Clone)]
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct PersistentNodeBuilder {
    zk: Curator,
    path: String,
    data: Bytes,
    mode: CreateMode,
    acl: Option<Vec<Acl>>,
    protected: Option<bool>,
    makes_parents: bool,
    pub(crate) outlives_handle: bool,
}

impl PersistentNode {
    /// A builder for an empty ephemeral node. Missing parents are created as temporary parents.
    pub fn builder(zk: &Curator, path: impl AsRef<str>) -> PersistentNodeBuilder {
        PersistentNodeBuilder {
            zk: zk.unpinned(),
            path: path.as_ref().to_owned(),
            data: Bytes::new(),
            mode: CreateMode::Ephemeral,
            acl: None,
            protected: None,
            makes_parents: true,
            outlives_handle: false,
        }
    }

    /// The last known state of the node.
    pub fn state(&self) -> NodeState {
        self.state.borrow().clone()
    }

    /// Yields the present state, and then the latest state after each change.
    pub fn states(&self) -> impl Stream<Item = NodeState> + Send + Unpin + use<> {
        let mut states = self.state.clone();
        states.mark_changed();
        Box::pin(futures::stream::unfold(states, |mut states| async move {
            states.changed().await.ok()?;
            let state = states.borrow_and_update().clone();
            Some((state, states))
        }))
    }

    /// The node's full path, including any protection prefix and sequence number. `None` unless the
    /// node is present.
    #[doc(alias = "getActualPath")]
    pub fn path(&self) -> Option<ZPath> {
        if let NodeState::Present(path) = self.state() { Some(path) } else { None }
    }

    /// The data that the node gets when it is created again: that of the last
    /// [`set_data`](Self::set_data), or else the builder's.
    pub fn data(&self) -> Bytes {
        self.desired.lock().data.clone()
    }

    /// Waits until the node is present, and returns its path.
    ///
    /// # Errors
    /// The reason why the node cannot be created, such as [`ErrorKind::NoAuth`], or
    /// [`ErrorKind::Timeout`]. In both cases the attempts continue in the background.
    /// [`ErrorKind::Closed`] if the node is no longer kept.
    #[doc(alias = "waitForInitialCreate")]
    pub async fn wait_until_present(&self, deadline: impl Into<Deadline>) -> Result<ZPath> {
        let outcome = self.wait(deadline.into(), |state| match state {
            NodeState::Present(path) => Some(Ok(path.clone())),
            NodeState::Failed(error) => Some(Err(error.clone())),
            NodeState::Closed(_) => Some(Err(self.closed())),
            NodeState::Absent | NodeState::Blocked(_) => None,
        });
        outcome.await.map_err(|error| match self.state() {
            NodeState::Blocked(Some(owner)) => {
                error.with_detail(format!("session {owner} has a node there"))
            }
            NodeState::Blocked(None) => error.with_detail("a persistent node is there"),
            _ => error,
        })
    }

    /// Waits for the node to be present for the first time. It waits one session timeout longer
    /// than a normal call, so that the node of a process that has just died has time to expire.
    pub(super) async fn first_present(&self) -> Result<()> {
        let session_timeout = self.zk.client().settings().session_timeout;
        let deadline = match self.zk.default_deadline() {
            Deadline::At(at) => {
                at.checked_add(session_timeout).map_or(Deadline::Never, Deadline::At)
            }
            never => never,
        };
        self.wait_until_present(deadline).await.map(drop)
    }

    /// Writes the node's data as soon as the node is present. From then on the node is created with
    /// this data whenever it comes back.
    ///
    /// # Errors
    /// If the write is refused, the node keeps its old data. After [`ErrorKind::Timeout`] it may
    /// have the old or the new data.
    ///
    /// # Cancel safety
    /// If the write has already started, it continues in the background.
    pub async fn set_data(&self, data: impl IntoData) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        let update = Update { data: data.into_data(), done };
        let deadline = self.zk.default_deadline();
        let queued = self.updates.send(update).map_err(|_| self.closed());
        until(deadline, &self.path, queued).await?;
        let answer = until(deadline, &self.path, outcome.map_err(|_| self.closed())).await;
        answer.map_err(Error::in_doubt)?
    }

    /// Stops keeping the node, and deletes it if it is ours.
    ///
    /// # Errors
    /// Why it could not be deleted, or [`ErrorKind::Timeout`] after [5 s](Curator::brief_deadline).
    ///
    /// # Cancel safety
    /// The deletion goes on in the background, as it does after a timeout.
    pub async fn close(self) -> Result<()> {
        self.stop.token().cancel();
        let closed = |state: &NodeState| match state {
            NodeState::Closed(result) => Some(result.clone()),
            _ => None,
        };
        self.wait(self.zk.brief_deadline(), closed).await
    }

    /// Stops keeping the node, and leaves it where it is.
    pub fn detach(self) {
        self.desired.lock().outlives_handle = true;
    }

    async fn wait<T>(
        &self,
        deadline: Deadline,
        outcome: impl Fn(&NodeState) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut states = self.state.clone();
        until(deadline, &self.path, async {
            let state = states.wait_for(|state| outcome(state).is_some()).await;
            state.ok().and_then(|state| outcome(&state)).unwrap_or_else(|| Err(self.closed()))
        })
        .await
    }

    fn closed(&self) -> Error {
        Error::new(ErrorKind::Closed, Outcome::NotSent).with_path(self.path.clone())
    }
}

impl PersistentNodeBuilder {
    /// The node's data.
    pub fn data(self, data: impl IntoData) -> Self {
        Self { data: data.into_data(), ..self }
    }

    /// The node's mode. A sequential node is [protected](Self::protected) unless told otherwise.
    pub fn mode(self, mode: CreateMode) -> Self {
        Self { mode, ..self }
    }

    /// The node's ACL, instead of the one from the client's ACL provider. It must allow this client
    /// to read.
    pub fn acl(self, acl: Vec<Acl>) -> Self {
        Self { acl: Some(acl), ..self }
    }

    /// Puts `_c_<uuid>-` before the name. The node always comes back under its first name, number
    /// included.
    pub fn protected(self) -> Self {
        Self { protected: Some(true), ..self }
    }

    /// Leaves out the protection prefix of a sequential node. The node then comes back under a new
    /// number, because the server may give the old number to another node.
    pub fn unprotected(self) -> Self {
        Self { protected: Some(false), ..self }
    }

    /// Does not create missing parents. While they are missing, the state is [`NodeState::Failed`].
    pub fn without_parents(self) -> Self {
        Self { makes_parents: false, ..self }
    }

    /// Starts keeping the node, without waiting for it.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for a TTL out of range.
    pub fn start(self) -> Result<PersistentNode> {
        let Self { zk, path, data, mode, acl, protected, makes_parents, outlives_handle } = self;
        let node = NewNode::new(&path, mode)?;
        let path = node.path().clone();
        let no_name = || Error::not_sent(ErrorKind::InvalidPath, "the root cannot be kept");
        let receipts = Receipts::near(&node.parent().ok_or_else(no_name)?)?;
        let is_protected = protected.unwrap_or(mode.is_sequential());
        let spec = NodeSpec { node, receipts, acl, is_protected, makes_parents };
        let (publisher, state) = watch::channel(NodeState::Absent);
        let (updates, inbox) = mpsc::channel(1);
        let (stop, desired) = (
            CancellationToken::new(),
            Arc::new(Mutex::new(DesiredState { data, outlives_handle })),
        );
        // The keeper runs as background work, so that closing the client waits for it to delete the
        // node.
        drop(zk.in_background(|zk| {
            Keeper::new(zk, spec, desired.clone(), publisher).run(inbox, stop.clone())
        }));
        Ok(PersistentNode { zk, path, state, updates, desired, stop: stop.drop_guard() })
    }
}

impl IntoFuture for PersistentNodeBuilder {
    type Output = Result<PersistentNode>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let node = self.start()?;
            node.first_present().await.map(|()| node)
        }
        .boxed()
    }
}

impl fmt::Debug for PersistentNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentNode").field(&self.path).field(&self.state()).finish()
    }
}

impl fmt::Debug for PersistentNodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentNodeBuilder").field(&self.path).field(&self.mode).finish()
    }
}
