//! Creating a node.

use std::future::poll_fn;
use std::pin::pin;

use super::protection::{MARK, Protection};
use super::set::set;
use super::{Lifetime, Parents, make_namespace};
use crate::call::{Call, Fence, Options, awaitable, once_options};
use crate::once::Once;
use crate::temporary::{MARKED, ParentRequests, is_temporary};
use crate::{
    Acl, Bytes, CreateMode, Created, Curator, Error, ErrorKind, IntoData, NewNode, Op, Pending,
    Receipts, Result, Stat, Version, unless,
};

impl Curator {
    /// Creates a node: persistent, with the client's default data and ACL, unless told otherwise.
    pub fn create(&self, path: impl AsRef<str>) -> Create {
        Create {
            options: Options::new(self),
            path: path.as_ref().to_owned(),
            data: None,
            acl: None,
            compressed: None,
            mode: CreateMode::Persistent,
            once: false,
            receipts: None,
            plan: Plan::default(),
        }
    }
}

/// The builder of [`Curator::create`].
///
/// If the reply is lost, the call fails and its outcome is unknown. To avoid that, use
/// [`once`](Self::once), [`protected`](Self::protected), [`idempotent`](Self::idempotent) or
/// [`or_set`](Self::or_set).
///
/// If the session ends before an ephemeral create returns, the node is created again in the next
/// session. On a pinned view the call fails instead.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Create {
    options: Options,
    path: String,
    data: Option<Bytes>,
    acl: Option<Vec<Acl>>,
    compressed: Option<bool>,
    mode: CreateMode,
    once: bool,
    receipts: Option<Receipts>,
    plan: Plan,
}

/// What a create does about missing parents, lost replies and a node that exists already.
#[derive(Clone, Debug, Default)]
struct Plan {
    parents: Option<Lifetime>,
    parent_acl: Option<Vec<Acl>>,
    /// What goes before the UUID in the name of a protected node.
    mark: Option<&'static str>,
    idempotent: bool,
    or_set: Option<Version>,
}

awaitable!(Create => Created);

impl Create {
    once_options!();

    /// The node's data.
    pub fn data(self, data: impl IntoData) -> Self {
        Self { data: Some(data.into_data()), ..self }
    }

    /// How long the node lives, and whether it is numbered.
    #[doc(alias = "withMode", alias = "withTtl")]
    pub fn mode(self, mode: CreateMode) -> Self {
        Self { mode, ..self }
    }

    /// The node's ACL, in place of the provider's.
    pub fn acl(self, acl: Vec<Acl>) -> Self {
        Self { acl: Some(acl), ..self }
    }

    /// Compresses the data.
    pub fn compressed(self) -> Self {
        Self { compressed: Some(true), ..self }
    }

    /// Stores the data as it is, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        Self { compressed: Some(false), ..self }
    }

    /// Makes missing ancestors, empty and persistent. They stay if the call fails.
    #[doc(alias = "creatingParentsIfNeeded")]
    pub fn with_parents(mut self) -> Self {
        self.plan.parents = Some(Lifetime::Permanent);
        self
    }

    /// Makes missing ancestors as containers, which the server deletes after their last child, with
    /// any data that was stored in them.
    #[doc(alias = "creatingParentContainersIfNeeded")]
    pub fn with_container_parents(mut self) -> Self {
        self.plan.parents = Some(Lifetime::Container);
        self
    }

    /// Makes missing ancestors as *temporary parents*, as the recipes do. [`Curator::tidy`] deletes
    /// a temporary parent once it has no children, unless somebody has stored data in it.
    ///
    /// Temporary parents are empty persistent nodes at version 1. If the client does not know that
    /// they exist, it sends their creates ahead of the node's, in the same round trip.
    pub fn with_temporary_parents(mut self) -> Self {
        self.plan.parents = Some(Lifetime::Temporary);
        self
    }

    /// The ACL of ancestors that this call makes, in place of the provider's.
    pub fn parent_acl(mut self, acl: Vec<Acl>) -> Self {
        self.plan.parent_acl = Some(acl);
        self
    }

    /// Puts `_c_<uuid>-` before the node's name, so that it can be found after a lost reply.
    ///
    /// The call then either returns one node or leaves none. If it fails or is dropped, the node is
    /// deleted in the background.
    ///
    /// A persistent node is created [`once`](Self::once). For an ephemeral node, each attempt uses
    /// a new UUID. If an earlier attempt reaches the server late, its node is deleted within
    /// seconds. A node of an earlier session is never taken as the result (CURATOR-498).
    #[doc(alias = "withProtection")]
    pub fn protected(self) -> Self {
        self.protected_with(MARK)
    }

    /// As [`protected`](Self::protected), with `mark` in place of `_c_`, for a layout in which peers
    /// expect every name to start in a certain way.
    pub fn protected_with(mut self, mark: &'static str) -> Self {
        self.plan.mark = Some(mark);
        self
    }

    /// Also succeeds if the node already exists just as this call would make it: it has the same
    /// data, has never been set, and belongs to this session if it is ephemeral. If a
    /// [temporary parent](Self::with_temporary_parents) is at the path, it gets the data and
    /// becomes permanent. The mode cannot be sequential.
    pub fn idempotent(mut self) -> Self {
        self.plan.idempotent = true;
        self.once()
    }

    /// Sets the data if the node exists; its mode and ACL stay. An ephemeral create takes over only
    /// a node of its own session. The mode cannot be sequential.
    #[doc(alias = "orSetData")]
    pub fn or_set(self) -> Self {
        self.or_set_version(Version::Any)
    }

    /// As [`or_set`](Self::or_set), if the existing node has this version.
    pub fn or_set_version(mut self, version: impl Into<Version>) -> Self {
        self.plan.or_set = Some(version.into());
        self.once()
    }

    fn run(self) -> Pending<Created> {
        let Self { options, path, data, acl, compressed, mode, once, receipts, plan } = self;
        let node = NewNode::new(&path, mode);
        let path = node.as_ref().map(|node| node.path().clone()).map_err(Error::clone);
        options.run("create", path, move |call, path| async move {
            let (zk, mut node) = (&call.zk, node?);
            if mode.is_sequential() && (plan.idempotent || plan.or_set.is_some()) {
                let detail = "a sequential create makes a new node each time; use `once`";
                return Err(Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(path));
            }
            node.data = data.unwrap_or_else(|| zk.default_data().clone());
            node.acl = acl.unwrap_or_else(|| zk.default_acl(&path));
            call.check_create(&node)?;
            node.data = zk.pack(&path, std::mem::take(&mut node.data), compressed)?;
            let once = once || plan.mark.is_some() && !mode.is_ephemeral();
            let once = once.then(|| Once::new(receipts, &Once::anchor(&Op::Create(node.clone()))));
            let protection = plan.mark.map(|mark| Protection::new(&node, mark)).transpose()?;
            let mark = plan.mark;
            let mut creation = Creation { node, plan, once, protection, call };
            creation.run().await.map_err(|error| {
                let shown = error.path().zip(mark);
                let is_marked = shown.is_some_and(|(shown, mark)| shown.name().starts_with(mark));
                if is_marked { error.with_path(path) } else { error }
            })
        })
    }
}

/// A create that is running. Dropping it deletes any protected node that it may have made.
struct Creation {
    node: NewNode,
    plan: Plan,
    once: Option<Once>,
    protection: Option<Protection>,
    call: Call,
}

impl Drop for Creation {
    fn drop(&mut self) {
        if let Some(protection) = self.protection.take() {
            protection.clean_up(&self.call);
        }
    }
}

impl Creation {
    async fn run(&mut self) -> Result<Created> {
        let folder = self.node.parent().filter(|_| self.plan.parents == Some(Lifetime::Temporary));
        let start =
            |folder| ParentRequests::start(&self.call.zk, folder, self.plan.parent_acl.as_ref());
        let parent_requests = folder.map(start).transpose()?;
        let mut polls = 0u32;
        let created = {
            let mut attempts = pin!(self.attempts());
            poll_fn(|cx| {
                polls = polls.saturating_add(1);
                attempts.as_mut().poll(cx)
            })
            .await?
        };
        if let Some(protection) = self.protection.as_mut().filter(|_| polls == 1) {
            // `send()` polls the call once, and stores the result if it is ready. Nothing would
            // delete the node if that stored result were dropped. Yielding keeps the protection in
            // place until the caller polls again.
            protection.made(created.path.clone());
            tokio::task::yield_now().await;
        }
        self.protection = None;
        parent_requests.into_iter().for_each(ParentRequests::keep);
        Ok(created)
    }

    /// Creates the node, and makes parents or takes over an existing node where the plan says so.
    /// The loop repeats only if somebody else deletes the parent or the node in between, so it
    /// needs no limit but the deadline.
    async fn attempts(&mut self) -> Result<Created> {
        loop {
            let error = match self.create().await {
                Ok(created) => return Ok(created),
                Err(error) => error,
            };
            match (error.kind(), self.node.parent(), self.plan.parents) {
                (ErrorKind::NoNode, Some(parent), Some(mode)) => {
                    let parents = Parents { mode, acl: self.plan.parent_acl.clone() };
                    Box::pin(parents.make(&self.call, &parent)).await?;
                }
                (ErrorKind::NoNode, Some(parent), None) if parent.is_root() => {
                    Box::pin(make_namespace(&self.call, error)).await?;
                }
                (ErrorKind::NodeExists, ..) if self.protection.is_none() => {
                    let taken = Box::pin(self.take_over(error)).await;
                    if let Some(stat) = unless(ErrorKind::NoNode, taken)? {
                        return Ok(Created { path: self.node.path().clone(), stat });
                    }
                }
                _ => return Err(error),
            }
        }
    }

    async fn create(&mut self) -> Result<Created> {
        let Self { node, once, protection, call, .. } = self;
        let is_ephemeral = node.mode().is_ephemeral();
        let marked;
        let node = match protection {
            Some(protection) if is_ephemeral => {
                return protection.create_ephemeral(call, node).await;
            }
            Some(protection) => {
                marked = protection.arm(node)?;
                &marked
            }
            None => &*node,
        };
        while once.is_some()
            && let Some(commit) =
                Box::pin(call.once_if(&Op::Create(node.clone()), once.as_ref())).await?
        {
            if !is_ephemeral || commit.session.end_reason().is_none() {
                return Box::pin(commit.created(call, node)).await;
            }
        }
        let fence = if is_ephemeral { Fence::Session } else { Fence::None };
        call.write(fence, |session| session.create(node.clone())).await
    }

    /// Accepts or updates the node that exists already, if the plan allows that. `NoNode` means
    /// that the node has been deleted meanwhile.
    async fn take_over(&mut self, exists: Error) -> Result<Stat> {
        let Self { node, plan, once, call, .. } = self;
        let (path, is_ephemeral) = (node.path(), node.mode().is_ephemeral());
        if plan.or_set.is_none() && !plan.idempotent {
            return Err(exists);
        }
        if is_ephemeral || plan.or_set.is_none() {
            let found = call.repeat(|session| session.get(path)).await?;
            let owner = call.zk.session().id().filter(|_| is_ephemeral);
            if found.stat.ephemeral_owner != owner || is_ephemeral && owner.is_none() {
                return Err(match is_ephemeral {
                    true => exists.with_detail("it does not belong to this session"),
                    false => exists,
                });
            }
            if plan.or_set.is_none() && is_temporary(&found.stat) {
                // A temporary parent would be deleted once it is unused. Setting its data makes it
                // permanent.
                let taken = set(call, path, &node.data, MARKED, once.as_ref()).await;
                return unless(ErrorKind::BadVersion, taken)?.ok_or(exists);
            }
            if plan.or_set.is_none() {
                let is_as_asked = found.stat.version == 0 && found.data == node.data;
                return if is_as_asked { Ok(found.stat) } else { Err(exists) };
            }
        }
        set(call, path, &node.data, plan.or_set.unwrap_or(Version::Any), once.as_ref()).await
    }
}
