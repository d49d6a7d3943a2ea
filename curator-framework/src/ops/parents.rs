//! Makes missing ancestors.

use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::{
    Acl, CreateMode, Created, Curator, Error, ErrorKind, NewNode, Pending, Result, ZPath, unless,
};

impl Curator {
    /// Makes a node and its ancestors, empty, where they are missing. Those that were made stay if
    /// the call fails.
    #[doc(alias = "mkdirs", alias = "createContainers")]
    pub fn ensure_path(&self, path: impl AsRef<str>) -> EnsurePath {
        let parents = Parents { mode: CreateMode::Persistent, acl: None };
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
    /// Makes containers, which the server deletes some time after their last child.
    pub fn containers(mut self) -> Self {
        self.parents.mode = CreateMode::Container;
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
            call.check(&path, Access::Create(self.parents.mode, &[], &acl))?;
            // Only a node that exists can forbid reading.
            match unless(ErrorKind::NoAuth, call.repeat(|session| session.exists(&path)).await)? {
                Some(None) => self.parents.make(&call, &path).await,
                Some(Some(_)) | None => Ok(()),
            }
        })
    }
}

/// How to make ancestors.
#[derive(Clone, Debug)]
pub(crate) struct Parents {
    pub(crate) mode: CreateMode,
    pub(crate) acl: Option<Vec<Acl>>,
}

impl Parents {
    pub(crate) const CONTAINERS: Self = Self { mode: CreateMode::Container, acl: None };

    /// Makes `missing`, and as many of its ancestors as that takes.
    ///
    /// It climbs only while the server says that the parent is missing, so it never touches an
    /// ancestor that exists and that we may neither read nor create (CURATOR-58).
    pub(crate) async fn make(&self, call: &Call, missing: &ZPath) -> Result<()> {
        let namespace = call.zk.namespace();
        let mut whole = call.fork(call.zk.in_namespace(ZPath::root()));
        let mut to_make = vec![namespace.join(missing)];
        while let Some(path) = to_make.last() {
            let Some(parent) = path.parent() else {
                let chroot = call.zk.client().settings().chroot.clone();
                let error = Error::not_sent(ErrorKind::ChrootMissing, "create it first");
                return Err(call.qualify(error.with_path(chroot)));
            };
            let is_namespace = namespace.is_within(path);
            let how = if is_namespace { &Self::CONTAINERS } else { self };
            let mut made = how.create(&mut whole, path, how.mode).await;
            // Not every driver can make containers. A namespace is no leak if it stays.
            if is_namespace
                && made.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
            {
                made = how.create(&mut whole, path, CreateMode::Persistent).await;
            }
            match unless(ErrorKind::NodeExists, made) {
                Ok(_) => _ = to_make.pop(),
                Err(error) if error.kind() == ErrorKind::NoNode => to_make.push(parent),
                Err(error) => {
                    let shown = path.relative_to(namespace).unwrap_or_else(ZPath::root);
                    return Err(call.qualify(error.with_path(shown)));
                }
            }
        }
        Ok(())
    }

    fn acl_for(&self, zk: &Curator, path: &ZPath) -> Vec<Acl> {
        self.acl.clone().unwrap_or_else(|| zk.default_acl(path))
    }

    async fn create(&self, call: &mut Call, path: &ZPath, mode: CreateMode) -> Result<Created> {
        let mut node = NewNode::new(path, mode)?;
        node.acl = self.acl_for(&call.zk, path);
        call.repeat(|session| session.create(node.clone())).await
    }
}

/// Makes the view's namespace, after `no_node` showed that the view's root is missing. A container
/// can be reaped at any time, so this is never taken as done.
pub(crate) async fn make_namespace(call: &Call, no_node: Error) -> Result<()> {
    if call.zk.namespace().is_root() {
        return Err(no_node);
    }
    Parents::CONTAINERS.make(call, &ZPath::root()).await
}
