//! The client's handle, its views and its lifecycle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::DropGuard;

use crate::background::Background;
use crate::config::Config;
use crate::once::Pool;
use crate::ops::Strays;
use crate::schema::{Access, SchemaSet};
use crate::temporary::Temporaries;
use crate::{
    Acl, Bytes, Client, ConnectionState, CuratorBuilder, Deadline, Event, Feed, Listener, Node,
    Result, Session, ZPath,
};

/// A started ZooKeeper client, or one view of it. Cloning is cheap, and all views share one session.
///
/// The client closes in the background when its last handle is dropped. Pending calls, watchers and
/// recipes hold handles too. [`close`](Self::close) closes it at once, and waits.
///
/// # How it works
///
/// Methods such as [`get`](Self::get) and [`create`](Self::create) return a builder. Awaiting the
/// builder runs a *call*. A call checks its path, and sends requests through the current
/// [`Session`]. After a broken connection it tries again if that is safe, until its deadline. The
/// [crate's introduction](crate#what-every-call-promises) lists what every call promises.
///
/// A *view* is a handle to the same client that differs in one of two ways:
///
/// - [`with_namespace`](Self::with_namespace) puts every path below a prefix.
/// - [`pinned`](Self::pinned) ties every call to one session. On other views, a call moves on to
///   the next session when one ends.
///
/// One background task per client finishes the clean-up that dropped guards and calls leave behind;
/// see [`in_background`](Self::in_background).
///
/// # States
///
/// The [`Lifecycle`] goes from `Started` to `Stopping` to `Stopped`, and never back. While it is
/// `Stopping`, new calls fail and clean-up goes on. The [`ConnectionState`] is separate: a started
/// client takes calls while it has no connection, and they wait for one.
#[doc(alias = "CuratorFramework")]
#[derive(Clone)]
pub struct Curator(Arc<View>);

#[derive(Clone)]
struct View {
    shared: Arc<CuratorCore>,
    client: Client,
    namespace: ZPath,
    pinned: Option<Session>,
    /// When the last clone of this is dropped, the client starts to close. It is `None` in views
    /// for background work, which must not keep the client open.
    owner: Option<Arc<DropGuard>>,
}

/// What all views of one client share.
pub(crate) struct CuratorCore {
    pub(crate) config: Config,
    pub(crate) background: Background,
    /// Announces each call that ends. The paths in these events include the namespace.
    pub(crate) operations: Feed<Event>,
    pub(crate) read_budget: crate::ops::ReadBudget,
    pub(crate) slots: Pool,
    pub(crate) strays: Strays,
    pub(crate) temporaries: Temporaries,
}

/// Where a client is in its life. Before it starts it is a [`CuratorBuilder`]; it never restarts.
#[doc(alias = "CuratorFrameworkState")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// It takes calls, whether or not it has a connection.
    Started,
    /// It refuses new calls, and is finishing its clean-up.
    Stopping,
    /// It is closed.
    Stopped,
}

impl Curator {
    /// A builder for the servers of a [`ConnectString`](crate::ConnectString).
    pub fn builder(connect_string: impl AsRef<str>) -> CuratorBuilder {
        Client::builder(connect_string).into()
    }

    pub(crate) fn start(client: Client, namespace: ZPath, config: Config) -> Self {
        let (background, worker) = Background::new();
        let owner = Some(Arc::new(background.closing.clone().drop_guard()));
        let operations = Feed::default();
        let shared = Arc::new(CuratorCore {
            config,
            background,
            operations,
            read_budget: Default::default(),
            slots: Pool::default(),
            strays: Strays::default(),
            temporaries: Temporaries::default(),
        });
        let client = client.with_namespace(&namespace);
        let zk = Self(Arc::new(View { shared, client, namespace, pinned: None, owner }));
        tokio::spawn(worker.run(zk.for_background()));
        zk
    }

    fn view(&self, change: impl FnOnce(&mut View)) -> Self {
        let mut view = View::clone(&self.0);
        change(&mut view);
        Self(Arc::new(view))
    }

    /// A view with `namespace` in place of this one's. An empty one means none.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`](crate::ErrorKind::InvalidPath).
    #[doc(alias = "usingNamespace")]
    pub fn with_namespace(&self, namespace: impl AsRef<str>) -> Result<Self> {
        Ok(self.in_namespace(ZPath::from_setting(namespace)?))
    }

    pub(crate) fn in_namespace(&self, namespace: ZPath) -> Self {
        self.view(|view| {
            view.client = view.client.with_namespace(&namespace);
            view.pinned = view.pinned.take().map(|session| session.with_namespace(&namespace));
            view.namespace = namespace;
        })
    }

    /// This view's namespace; `/` if it has none.
    pub fn namespace(&self) -> &ZPath {
        &self.0.namespace
    }

    /// `path` as the servers know it, with the client's chroot and this view's namespace.
    pub(crate) fn server_path(&self, path: impl AsRef<str>) -> Result<ZPath> {
        Ok(self.client().settings().chroot.join(self.namespace()).join(&ZPath::new(path)?))
    }

    /// A view whose calls all run in the session that this view uses now. Once that session has
    /// ended, they fail with [`SessionLost`](crate::ErrorKind::SessionLost).
    ///
    /// Use it for work that relies on an ephemeral node or a watch, since those end with the
    /// session.
    pub fn pinned(&self) -> Self {
        self.view(|view| view.pinned = Some(self.session()))
    }

    pub(crate) fn pinned_to(&self, session: &Session) -> Self {
        self.view(|view| view.pinned = Some(session.with_namespace(&view.namespace)))
    }

    /// A view whose calls run in whichever session is current, as a new client's do.
    pub fn unpinned(&self) -> Self {
        self.view(|view| view.pinned = None)
    }

    /// Whether this view is [`pinned`](Self::pinned) to a session.
    pub fn is_pinned(&self) -> bool {
        self.0.pinned.is_some()
    }

    /// The session that this view's next call runs in, with this view's namespace.
    pub fn session(&self) -> Session {
        self.0.pinned.clone().unwrap_or_else(|| self.0.client.session())
    }

    /// The underlying [`Client`], with this view's namespace.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// The deadline that a call gets if it starts now and sets no deadline of its own.
    pub fn default_deadline(&self) -> Deadline {
        match self.is_background() {
            true => Deadline::Never,
            false => Deadline::after(self.config().operation_timeout),
        }
    }

    /// A deadline for calls that should not wait for an outage to end, such as a close, a release
    /// or a `try_` call. It is 5 s from now, or the operation timeout if that is shorter.
    pub fn brief_deadline(&self) -> Deadline {
        Deadline::after(self.config().operation_timeout.min(Duration::from_secs(5)))
    }

    /// The latest connection state; `None` before the first connection and after closing.
    pub fn connection_state(&self) -> Option<ConnectionState> {
        self.client().connection_state()
    }

    /// The latest connection state, if any, and then every change until the client closes.
    #[doc(alias = "ConnectionStateListener")]
    pub fn connection_states(&self) -> Listener<ConnectionState> {
        self.client().connection_states()
    }

    /// Waits until the client has a connection.
    ///
    /// # Errors
    /// Those of [`Client::wait_until_connected`].
    #[doc(alias = "blockUntilConnected")]
    pub async fn wait_until_connected(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.client().wait_until_connected(deadline).await
    }

    /// Where the client is in its life.
    pub fn lifecycle(&self) -> Lifecycle {
        if self.client().is_closed() {
            Lifecycle::Stopped
        } else if self.shared().background.closing.is_cancelled() {
            Lifecycle::Stopping
        } else {
            Lifecycle::Started
        }
    }

    /// Resolves when the client starts to close. The future does not keep the client open.
    pub fn closing(&self) -> impl Future<Output = ()> + Send + use<> {
        self.shared().background.closing.clone().cancelled_owned()
    }

    /// Closes the client for every view.
    ///
    /// New calls fail at once. Clean-up gets five seconds to finish. Then guards are lost, pending
    /// calls and streams end, and the session is closed, which deletes its ephemeral nodes.
    ///
    /// # Cancel safety
    /// Once polled, the client closes whether or not the future is dropped.
    pub async fn close(&self) {
        let background = &self.shared().background;
        background.closing.cancel();
        background.stopped.cancelled().await;
    }

    pub(crate) fn shared(&self) -> &CuratorCore {
        &self.0.shared
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.shared.config
    }

    /// A view for clean-up. Its calls have no deadline and retry without limit, and it does not
    /// keep the client open.
    pub(crate) fn for_background(&self) -> Self {
        self.view(|view| view.owner = None)
    }

    pub(crate) fn is_background(&self) -> bool {
        self.0.owner.is_none()
    }

    /// The client's schemas.
    pub fn schemas(&self) -> &SchemaSet {
        &self.config().schemas
    }

    /// The data of nodes that are created without any.
    pub fn default_data(&self) -> &Bytes {
        &self.config().default_data
    }

    /// Whether calls compress and decompress unless they opt out.
    pub fn compresses_all(&self) -> bool {
        self.config().compress_all
    }

    /// Compresses `data` for `path` as a call that asks for it would, for use on a [`Session`].
    ///
    /// # Errors
    /// Those of the client's [`Compression`](crate::Compression).
    pub fn compress(&self, path: &ZPath, data: Bytes) -> Result<Bytes> {
        self.pack(path, data, Some(true))
    }

    /// Decompresses a node that was read from `path` as it is stored.
    ///
    /// # Errors
    /// Those of the client's [`Compression`](crate::Compression).
    pub fn decompress(&self, path: &ZPath, node: Node) -> Result<Node> {
        self.unpack(path, node, Some(true))
    }

    /// The ACL of a node that is created at `path` without one.
    pub fn default_acl(&self, path: &ZPath) -> Vec<Acl> {
        self.config().acl.acl_for(&self.namespace().join(path))
    }

    /// `path`, if it is valid and the schemas allow `access` to it.
    pub(crate) fn allowed(&self, path: Result<ZPath>, access: Access<'_>) -> Result<ZPath> {
        path.and_then(|path| self.schemas().check(&path, access).map(|()| path))
    }

    /// The bytes to store for `data`, given the call's choice of compression.
    pub(crate) fn pack(&self, path: &ZPath, data: Bytes, compress: Option<bool>) -> Result<Bytes> {
        let Config { compression, compress_all, .. } = self.config();
        if !compress.unwrap_or(*compress_all) {
            return Ok(data);
        }
        let packed = compression.compress(&self.namespace().join(path), &data);
        packed.map_err(|error| error.with_path(path.clone()))
    }

    /// Undoes [`pack`](Self::pack).
    pub(crate) fn unpack(&self, path: &ZPath, node: Node, compress: Option<bool>) -> Result<Node> {
        let Config { compression, compress_all, .. } = self.config();
        if !compress.unwrap_or(*compress_all) || node.data.is_empty() {
            return Ok(node);
        }
        match compression.decompress(&self.namespace().join(path), &node.data) {
            Ok(data) => Ok(Node { data, ..node }),
            Err(error) => Err(error.with_path(path.clone())),
        }
    }
}

impl fmt::Debug for Curator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Curator")
            .field("namespace", self.namespace())
            .field("session", &self.session().id())
            .field("pinned", &self.is_pinned())
            .field("lifecycle", &self.lifecycle())
            .finish()
    }
}
