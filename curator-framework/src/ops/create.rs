//! Creating a node.

use super::protection::Protection;
use super::set::SetData;
use super::{Parents, make_namespace};
use crate::call::{Call, Options, awaitable};
use crate::lookup::{Lookup, Verdict, Write};
use crate::{
    Acl, Bytes, CreateMode, Created, Curator, Error, ErrorKind, IntoData, NewNode, Node, Op,
    Outcome, Pending, Reply, Result, Session, Stat, Version, unless,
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
            plan: Plan::default(),
        }
    }
}

/// The builder of [`Curator::create`].
///
/// After a lost reply the create is repeated if the parent shows that it was not applied. Otherwise
/// its outcome is unknown, unless it is [`protected`](Self::protected) or
/// [`idempotent`](Self::idempotent). An ephemeral create whose session has ended is repeated in the
/// next one, except on a pinned view.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Create {
    options: Options,
    path: String,
    data: Option<Bytes>,
    acl: Option<Vec<Acl>>,
    compressed: Option<bool>,
    mode: CreateMode,
    plan: Plan,
}

#[derive(Clone, Debug, Default)]
struct Plan {
    parents: Option<CreateMode>,
    parent_acl: Option<Vec<Acl>>,
    protected: bool,
    idempotent: bool,
    or_set: Option<Version>,
}

awaitable!(Create => Created);

impl Create {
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
        self.plan.parents = Some(CreateMode::Persistent);
        self
    }

    /// Makes missing ancestors as containers, which the server deletes after their last child.
    #[doc(alias = "creatingParentContainersIfNeeded")]
    pub fn with_container_parents(mut self) -> Self {
        self.plan.parents = Some(CreateMode::Container);
        self
    }

    /// The ACL of ancestors that this call makes, in place of the provider's.
    pub fn parent_acl(mut self, acl: Vec<Acl>) -> Self {
        self.plan.parent_acl = Some(acl);
        self
    }

    /// Puts `_c_<uuid>-` before the node's name, so that it can be found after a lost reply.
    ///
    /// The call then returns one node or leaves none: if it fails or is dropped, the node is looked
    /// for and deleted in the background. A node that is not found counts as never made, and an
    /// ephemeral one of an earlier session is never adopted (CURATOR-498).
    #[doc(alias = "withProtection")]
    pub fn protected(mut self) -> Self {
        self.plan.protected = true;
        self
    }

    /// Succeeds if the node exists as this call would leave it: with the same data, never set since,
    /// and owned by this session if it is ephemeral. The mode cannot be sequential.
    pub fn idempotent(mut self) -> Self {
        self.plan.idempotent = true;
        self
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
        self
    }

    fn run(self) -> Pending<Created> {
        let Self { options, path, data, acl, compressed, mode, plan } = self;
        let node = NewNode::new(&path, mode);
        let path = node.as_ref().map(|node| node.path().clone()).map_err(Error::clone);
        options.run("create", path, move |call, path| async move {
            let (zk, mut node) = (&call.zk, node?);
            if mode.is_sequential() && (plan.idempotent || plan.or_set.is_some()) {
                let detail = "a sequential create makes a new node each time; use `protected`";
                return Err(Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(path));
            }
            node.data = data.unwrap_or_else(|| zk.default_data().clone());
            node.acl = acl.unwrap_or_else(|| zk.default_acl(&path));
            call.check_create(&node)?;
            node.data = zk.pack(&path, std::mem::take(&mut node.data), compressed)?;
            let protection = plan.protected.then(|| Protection::mark(&mut node)).transpose()?;
            Creation { node, plan, protection }.run(call).await.map_err(|error| {
                let is_marked = error
                    .path()
                    .is_some_and(|shown| super::unprotected_name(shown.name()) != shown.name());
                if is_marked { error.with_path(path) } else { error }
            })
        })
    }
}

struct Creation {
    node: NewNode,
    plan: Plan,
    protection: Option<Protection>,
}

impl Creation {
    async fn run(mut self, mut call: Call) -> Result<Created> {
        let is_ephemeral = self.node.mode().is_ephemeral();
        self.protection.iter_mut().for_each(|protection| protection.arm(&call.zk, is_ephemeral));
        let result = self.attempts(&mut call).await;
        if let Some(protection) = &mut self.protection {
            // `send()` polls once and keeps the result. Should the reply be that quick, the node
            // must still be deleted if nobody comes for it.
            tokio::task::yield_now().await;
            match &result {
                _ if !call.is_in_doubt() => protection.disarm(),
                Ok(created) => protection.spare(created.path.clone()),
                Err(_) => {}
            }
        }
        result
    }

    /// Each further round means that somebody else deleted the parent or the node in between, so the
    /// deadline is the only bound.
    async fn attempts(&self, call: &mut Call) -> Result<Created> {
        loop {
            let error = match call.write(self).await {
                Ok(created) => return Ok(created),
                Err(error) => error,
            };
            match (error.kind(), self.node.parent(), self.plan.parents) {
                (ErrorKind::NoNode, Some(parent), Some(mode)) => {
                    Parents { mode, acl: self.plan.parent_acl.clone() }.make(call, &parent).await?;
                }
                (ErrorKind::NoNode, Some(parent), None) if parent.is_root() => {
                    make_namespace(call, error).await?;
                }
                (ErrorKind::NodeExists, ..) => {
                    if let Some(stat) =
                        unless(ErrorKind::NoNode, self.take_over(call, error).await)?
                    {
                        return Ok(Created { path: self.node.path().clone(), stat });
                    }
                }
                _ => return Err(error),
            }
        }
    }

    /// Makes do with the node that is there, if the caller allows that. `NoNode` means that the
    /// path is free again.
    async fn take_over(&self, call: &mut Call, exists: Error) -> Result<Stat> {
        let path = self.node.path();
        if self.plan.protected && !self.node.mode().is_sequential() {
            // Only an earlier attempt of this call can have made a node of that name.
            let found = call.repeat(|session| session.get(path)).await?;
            if self.has_our_owner(found.stat, &call.zk.session()) {
                return Ok(found.stat);
            }
            call.discard(path).await?;
            return Err(Error::new(ErrorKind::NoNode, Outcome::Refused));
        }
        let Some(version) = self.plan.or_set else {
            if self.plan.idempotent {
                let found = call.repeat(|session| session.get(path)).await?;
                if self.looks_ours(&found, &call.zk.session()) {
                    return Ok(found.stat);
                }
            }
            return Err(exists);
        };
        if self.node.mode().is_ephemeral() {
            let found = call.repeat(|session| session.get(path)).await?;
            if !self.has_our_owner(found.stat, &call.zk.session()) {
                return Err(exists.with_detail("it does not belong to this session"));
            }
        }
        let data = self.node.data.clone();
        call.write(&SetData { path: path.clone(), data, version, idempotent: true }).await
    }

    fn has_our_owner(&self, stat: Stat, session: &Session) -> bool {
        match stat.ephemeral_owner {
            Some(owner) => self.node.mode().is_ephemeral() && session.id() == Some(owner),
            None => !self.node.mode().is_ephemeral(),
        }
    }

    fn is_idempotent(&self) -> bool {
        self.plan.idempotent || self.plan.or_set.is_some()
    }

    fn looks_ours(&self, found: &Node, session: &Session) -> bool {
        found.stat.version == 0
            && found.data == self.node.data
            && self.has_our_owner(found.stat, session)
    }
}

impl Write for Creation {
    type Reply = Created;
    type Output = Created;

    fn send(&self, session: &Session) -> Reply<Created> {
        session.create(self.node.clone())
    }

    fn output(&self, created: Created) -> Created {
        created
    }

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Created>> {
        if let Some(Protection { parent, prefix, .. }) = &self.protection {
            for name in
                lookup.children(parent).await?.iter().filter(|name| name.starts_with(prefix))
            {
                let path = parent.child(name)?;
                if let Some(stat) = lookup.stat(&path).await?
                    && self.has_our_owner(stat, &lookup.session)
                {
                    return Ok(Verdict::Applied(Created { path, stat }));
                }
            }
            let mode = self.node.mode();
            return Ok(lookup.absent(mode.is_ephemeral() || !mode.is_sequential()));
        }
        let path = self.node.path();
        if self.is_idempotent()
            && let Some(found) = lookup.node(path).await?
            && !lookup.is_older(found.stat.czxid)
            && self.looks_ours(&found, &lookup.session)
        {
            return Ok(Verdict::Applied(Created { path: path.clone(), stat: found.stat }));
        }
        Ok(match lookup.shows_no_trace(&Op::Create(self.node.clone())).await? {
            true => lookup.absent(self.is_idempotent()),
            false => Lookup::unknown(self.is_idempotent()),
        })
    }

    fn ends_with_session(&self) -> bool {
        self.node.mode().is_ephemeral()
    }
}
