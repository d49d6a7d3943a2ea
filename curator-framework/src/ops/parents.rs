//! Makes missing ancestors.

use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::temporary::{self, MARKED, is_temporary};
use crate::{
    Acl, Bytes, CreateMode, Curator, Error, ErrorKind, NewNode, Pending, Permissions, Result, Stat,
    ZPath, unless,
};

impl Curator {
    /// Makes a node and its ancestors, empty, where they are missing. Those that were made stay if
    /// the call fails. If the node is a [temporary](EnsurePath::temporary) one, it becomes permanent.
    #[doc(alias = "mkdirs", alias = "createContainers")]
    pub fn ensure_path(&self, path: impl AsRef<str>) -> EnsurePath {
        let parents = Parents { mode: Lifetime::Permanent, acl: None };
        EnsurePath { options: Options::new(self), path: ZPath::new(path.as_ref()), parents }
    }
}

/// The builder of [`Curator::ensure_path`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct EnsurePath {
    options: Options,
    path: Result<ZPath>,
    parents: Parents,
}

awaitable!(EnsurePath => ());

impl EnsurePath {
    /// Makes containers, which the server deletes some time after their last child, with any data.
    pub fn containers(mut self) -> Self {
        self.parents.mode = Lifetime::Container;
        self
    }

    /// Makes [temporary parents](super::Create::with_temporary_parents).
    pub fn temporary(mut self) -> Self {
        self.parents.mode = Lifetime::Temporary;
        self
    }

    /// Gives the new nodes this ACL, in place of the provider's.
    pub fn acl(mut self, acl: Vec<Acl>) -> Self {
        self.parents.acl = Some(acl);
        self
    }

    fn run(self) -> Pending<()> {
        self.options.run("ensure_path", self.path, move |mut call, path| async move {
            let acl = self.parents.acl_for(&call.zk, &path);
            call.check(&path, Access::Create(self.parents.mode.create_mode(), &[], &acl))?;
            loop {
                let read = call.repeat(|session| session.exists(&path)).await;
                // Only a node that exists can forbid reading.
                match unless(ErrorKind::NoAuth, read)? {
                    Some(None) => {
                        // If somebody else created the node first, it may be temporary. The next
                        // round checks that.
                        let is_ours = self.parents.make_or_find(&call, &path).await?;
                        if is_ours || self.parents.mode != Lifetime::Permanent {
                            return Ok(());
                        }
                    }
                    Some(Some(stat)) if self.parents.outlasts(&stat) => {
                        match call.repeat(|session| session.set(&path, Bytes::new(), MARKED)).await
                        {
                            Err(error) if error.kind() == ErrorKind::NoNode => {}
                            // Another version means that somebody else has written to the node,
                            // which has made it permanent too.
                            kept => return unless(ErrorKind::BadVersion, kept).map(drop),
                        }
                    }
                    Some(Some(_)) | None => return Ok(()),
                }
            }
        })
    }
}

/// How long an ancestor lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lifetime {
    Permanent,
    Container,
    Temporary,
}

impl Lifetime {
    fn create_mode(self) -> CreateMode {
        match self {
            Self::Container => CreateMode::Container,
            Self::Permanent | Self::Temporary => CreateMode::Persistent,
        }
    }
}

/// How to make ancestors.
#[derive(Clone, Debug)]
pub(crate) struct Parents {
    pub(crate) mode: Lifetime,
    pub(crate) acl: Option<Vec<Acl>>,
}

impl Parents {
    pub(crate) const TEMPORARY: Self = Self { mode: Lifetime::Temporary, acl: None };

    /// Makes `missing`, and as many of its ancestors as that takes.
    ///
    /// It starts at `missing`, and moves up a level only when the server says that the parent is
    /// missing too. So it never touches an existing ancestor, which an ACL might forbid us to read
    /// or create (CURATOR-58).
    pub(crate) async fn make(&self, call: &Call, missing: &ZPath) -> Result<()> {
        self.make_or_find(call, missing).await.map(drop)
    }

    /// As [`make`](Self::make), and says whether it was this call that made `missing`.
    async fn make_or_find(&self, call: &Call, missing: &ZPath) -> Result<bool> {
        let namespace = call.zk.namespace();
        let mut whole = call.fork(call.zk.in_namespace(ZPath::root()));
        let mut to_make = vec![namespace.join(missing)];
        let (mut top, mut is_ours) = (None, false);
        while let Some(path) = to_make.last() {
            let Some(parent) = path.parent() else {
                let chroot = call.zk.client().settings().chroot.clone();
                let error = Error::not_sent(ErrorKind::ChrootMissing, "create it first");
                return Err(call.qualify(error.with_path(chroot)));
            };
            let made = match (namespace.is_within(path), self.mode) {
                // The namespace is never made as a container, because the server would delete it
                // with any data that is stored at the view's root.
                (true, Lifetime::Container) => create(&mut whole, path, Lifetime::Permanent, None),
                (true, mode) => create(&mut whole, path, mode, None),
                (false, mode) => create(&mut whole, path, mode, self.acl.clone()),
            };
            match unless(ErrorKind::NodeExists, made.await) {
                Ok(made) => {
                    is_ours = made.is_some();
                    top = top.or(to_make.pop().filter(|_| is_ours));
                }
                Err(error) if error.kind() == ErrorKind::NoNode => to_make.push(parent),
                Err(error) => {
                    let shown = path.relative_to(namespace).unwrap_or_else(ZPath::root);
                    return Err(call.qualify(error.with_path(shown)));
                }
            }
        }
        if let (Some(top), Lifetime::Temporary) = (top, self.mode) {
            temporary::sweep_beside(&call.zk, &top);
        }
        Ok(is_ours)
    }

    /// Whether the caller wants a permanent node, and the node that was found is temporary.
    fn outlasts(&self, found: &Stat) -> bool {
        self.mode == Lifetime::Permanent && is_temporary(found)
    }

    fn acl_for(&self, zk: &Curator, path: &ZPath) -> Vec<Acl> {
        self.acl.clone().unwrap_or_else(|| zk.default_acl(path))
    }
}

/// Creates one empty node. The request is safe to repeat: a second copy is refused, or makes the
/// same empty node.
async fn create(
    call: &mut Call,
    path: &ZPath,
    lifetime: Lifetime,
    acl: Option<Vec<Acl>>,
) -> Result<()> {
    let acl = acl.unwrap_or_else(|| call.zk.default_acl(path));
    let mut mode = lifetime.create_mode();
    if lifetime == Lifetime::Temporary {
        let ops = temporary::make_ops(path, acl.clone())?;
        match call.repeat(|session| session.multi(ops.clone())).await {
            // The node's ACL forbids the write that marks it as temporary. If the ACL lets nobody
            // write, the node can never hold data, so a container is just as safe.
            Err(error) if (error.kind(), error.operation()) == (ErrorKind::NoAuth, Some(1)) => {
                if !acl.iter().any(|entry| entry.permissions.contains(Permissions::WRITE)) {
                    mode = CreateMode::Container;
                }
            }
            // The driver has no transactions.
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            made => return made.map(drop).map_err(|error| error.with_operation(None)),
        }
    }
    let mut node = NewNode::new(path, mode)?;
    node.acl = acl;
    call.repeat(|session| session.create(node.clone())).await.map(drop)
}

/// Makes the view's namespace, after the error `no_node` showed that it is missing. This can happen
/// at any time, because a recipe may have made the namespace as a temporary parent.
pub(crate) async fn make_namespace(call: &Call, no_node: Error) -> Result<()> {
    if call.zk.namespace().is_root() {
        return Err(no_node);
    }
    Parents { mode: Lifetime::Permanent, acl: None }.make(call, &ZPath::root()).await
}
