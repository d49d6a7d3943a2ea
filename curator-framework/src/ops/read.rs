//! Reads of one node, with or without a watch.

use super::make_namespace;
use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::{
    Children, Curator, ErrorKind, Node, Pending, Reply, Result, Session, Stat, Watch, ZPath,
};

impl Curator {
    /// Reads a node's metadata, if it exists.
    #[doc(alias = "checkExists")]
    pub fn exists(&self, path: impl AsRef<str>) -> Exists {
        Exists { options: Options::new(self), path: ZPath::new(path) }
    }

    /// Reads a node's data and metadata.
    #[doc(alias = "getData")]
    pub fn get(&self, path: impl AsRef<str>) -> Get {
        Get { options: Options::new(self), path: ZPath::new(path), compressed: None }
    }

    /// Lists a node's children.
    #[doc(alias = "getChildren")]
    pub fn children(&self, path: impl AsRef<str>) -> GetChildren {
        GetChildren { options: Options::new(self), path: ZPath::new(path) }
    }

    /// Makes this client's later reads show every write that any client has completed.
    ///
    /// It costs one empty write that the quorum commits. ZooKeeper's [own `sync`](Session::sync) is
    /// cheaper but weaker: a leader that has been replaced without knowing it still answers a
    /// `sync`.
    pub fn sync(&self, path: impl AsRef<str>) -> SyncPath {
        SyncPath { options: Options::new(self), path: ZPath::new(path) }
    }
}

/// The builder of [`Curator::exists`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Exists {
    options: Options,
    path: Result<ZPath>,
}

/// The builder of [`Curator::get`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Get {
    options: Options,
    path: Result<ZPath>,
    compressed: Option<bool>,
}

/// The builder of [`Curator::children`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct GetChildren {
    options: Options,
    path: Result<ZPath>,
}

/// The builder of [`Curator::sync`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct SyncPath {
    options: Options,
    path: Result<ZPath>,
}

/// A read that also returns a [`Watch`]. A read that fails sets none.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Watched<R> {
    options: Options,
    read: R,
}

awaitable!(Exists => Option<Stat>);
awaitable!(Get => Node);
awaitable!(GetChildren => Children);
awaitable!(SyncPath => ());
awaitable!(Watched<Exists> => (Option<Stat>, Watch));
awaitable!(Watched<Get> => (Node, Watch));
awaitable!(Watched<GetChildren> => (Children, Watch));

impl Exists {
    /// Also watches for the node to be created, set or deleted.
    pub fn watched(self) -> Watched<Self> {
        Watched { options: self.options.clone(), read: self }
    }

    fn run(self) -> Pending<Option<Stat>> {
        let path = self.options.zk.allowed(self.path, Access::Read);
        self.options.read("exists", path, Session::exists)
    }
}

impl Watched<Exists> {
    fn run(self) -> Pending<(Option<Stat>, Watch)> {
        let path = self.options.zk.allowed(self.read.path, Access::Watch);
        self.options.read("exists", path, Session::exists_watched)
    }
}

impl Get {
    /// Decompresses the data.
    pub fn decompressed(self) -> Self {
        Self { compressed: Some(true), ..self }
    }

    /// Returns the data as it is stored, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        Self { compressed: Some(false), ..self }
    }

    /// Also watches for the node to be set or deleted.
    pub fn watched(self) -> Watched<Self> {
        Watched { options: self.options.clone(), read: self }
    }

    fn run(self) -> Pending<Node> {
        self.options.run("get", self.path, move |mut call, path| async move {
            call.check(&path, Access::Read)?;
            let node = call.read(&path, Session::get).await?;
            call.zk.unpack(&path, node, self.compressed)
        })
    }
}

impl Watched<Get> {
    fn run(self) -> Pending<(Node, Watch)> {
        let Get { path, compressed, .. } = self.read;
        self.options.run("get", path, move |mut call, path| async move {
            call.check(&path, Access::Watch)?;
            let (node, watch) = call.read(&path, Session::get_watched).await?;
            Ok((call.zk.unpack(&path, node, compressed)?, watch))
        })
    }
}

impl GetChildren {
    /// Also watches for a child to come or go, or for the node to be deleted.
    pub fn watched(self) -> Watched<Self> {
        Watched { options: self.options.clone(), read: self }
    }

    fn run(self) -> Pending<Children> {
        let path = self.options.zk.allowed(self.path, Access::Read);
        self.options.read("children", path, Session::children)
    }
}

impl Watched<GetChildren> {
    fn run(self) -> Pending<(Children, Watch)> {
        let path = self.options.zk.allowed(self.read.path, Access::Watch);
        self.options.read("children", path, Session::children_watched)
    }
}

impl SyncPath {
    fn run(self) -> Pending<()> {
        self.options.read("sync", self.path, |session, _| session.barrier())
    }
}

type Read<T> = fn(&Session, &ZPath) -> Reply<T>;

impl Options {
    /// Runs a call that consists of the single request `read`.
    pub(super) fn read<T: Send + 'static>(
        self,
        operation: &'static str,
        path: Result<ZPath>,
        read: Read<T>,
    ) -> Pending<T> {
        self.run(operation, path, move |mut call, path| async move { call.read(&path, read).await })
    }
}

impl Call {
    /// Reads a node. To the caller, a view's root always exists. So if a read of `/` finds no node,
    /// this creates the namespace and reads again.
    async fn read<T>(&mut self, path: &ZPath, read: Read<T>) -> Result<T> {
        loop {
            match self.repeat(|session| read(session, path)).await {
                Err(error) if error.kind() == ErrorKind::NoNode && path.is_root() => {
                    Box::pin(make_namespace(self, error)).await?;
                }
                result => return result,
            }
        }
    }
}
