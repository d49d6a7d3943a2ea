//! Several locks, taken together.

use std::collections::BTreeMap;

use futures::future::try_join_all;

use super::contend::{Contender, Grant, IfBusy, Miss};
use super::semaphore::{self, Limit};
use super::{FencingToken, Guard, NodeKind, Participant, participants};
use crate::guard::{OwnedNode, Purpose, guard_wrapper};
use crate::{Curator, Deadline, Error, ErrorKind, IntoData, Result, ZPath};

/// Several locks that are held together or not at all.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::MultiLock};
/// # async fn run(zk: Curator) -> Result<()> {
/// let both = MultiLock::new(&zk).mutex("/locks/bob")?.mutex("/locks/alice")?.lock().await?;
/// both.transaction().set("/balance/alice", "40").set("/balance/bob", "60").commit().await?;
/// both.release().await
/// # }
/// # let nodes = [("/balance/alice", ""), ("/balance/bob", "")];
/// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
/// # curator_test::run_example(&nodes, start);
/// ```
///
/// Members are taken in the order of their paths, so multi-locks cannot deadlock each other. Java's
/// takes them as they are listed: give it a sorted list. One deadline covers all members, and the
/// first failure releases those already taken.
///
/// # Layout
/// It has no nodes but those of its members. Free mutexes and read-write locks are all taken in one
/// round trip, however many they are. A second round trip checks that all their nodes are still
/// there. [`try_lock`](Self::try_lock) takes the members one by one.
///
/// # Suspension and expiry
/// The guard is lost as soon as any member is. If that happens while later members are awaited,
/// all are released and the call starts again.
#[doc(alias = "InterProcessMultiLock")]
#[derive(Clone, Debug)]
pub struct MultiLock {
    /// Its path is that of the first member.
    contender: Contender,
    members: BTreeMap<ZPath, NodeKind>,
}

impl MultiLock {
    /// A multi-lock that has no members yet.
    pub fn new(zk: &Curator) -> Self {
        Self { contender: Contender::at_path(zk, ZPath::root()), members: BTreeMap::new() }
    }

    /// Adds the [`Mutex`](super::Mutex) at `path`. Adding a member twice changes nothing.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] if `path` is a member of
    /// another sort already.
    pub fn mutex(self, path: impl AsRef<str>) -> Result<Self> {
        self.with(path.as_ref(), NodeKind::Mutex)
    }

    /// As [`mutex`](Self::mutex), for the read lock of an [`RwLock`](super::RwLock).
    pub fn read(self, path: impl AsRef<str>) -> Result<Self> {
        self.with(path.as_ref(), NodeKind::Read)
    }

    /// As [`mutex`](Self::mutex), for a write lock. It stands in for a read lock on the same path.
    pub fn write(self, path: impl AsRef<str>) -> Result<Self> {
        self.with(path.as_ref(), NodeKind::Write)
    }

    /// As [`mutex`](Self::mutex), for a [`SemaphoreMutex`](super::SemaphoreMutex).
    pub fn semaphore_mutex(self, path: impl AsRef<str>) -> Result<Self> {
        self.with(path.as_ref(), NodeKind::Permit)
    }

    fn with(mut self, path: &str, kind: NodeKind) -> Result<Self> {
        let path = ZPath::new(path)?;
        if self.members.first_key_value().is_none_or(|(first, _)| path < *first) {
            self.contender.path = path.clone();
        }
        let member = self.members.entry(path.clone()).or_insert(kind);
        match (*member, kind) {
            (NodeKind::Read, NodeKind::Write) | (NodeKind::Write, NodeKind::Read) => {
                *member = NodeKind::Write;
            }
            (earlier, _) if earlier == kind => {}
            _ => {
                let detail = "the path is already in the multi-lock, as another sort of lock";
                return Err(Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(path));
            }
        }
        Ok(self)
    }

    /// What this contender's nodes say, in place of `<process id>@<host>`.
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self { contender: self.contender.with_data(data), ..self }
    }

    /// Waits for every member, for as long as it takes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if there is none, and those of [the module](super).
    #[doc(alias = "acquire")]
    pub async fn lock(&self) -> Result<MultiGuard> {
        self.lock_until(Deadline::Never).await
    }

    /// As [`lock`](Self::lock), until `deadline`, which may be a `Duration` from now.
    pub async fn lock_until(&self, deadline: impl Into<Deadline>) -> Result<MultiGuard> {
        let attempt = |pinned, if_busy| self.take(pinned, if_busy);
        Ok(self.wrap(self.contender.wait(Purpose::Multi, deadline.into(), attempt).await?))
    }

    /// Takes every member if all are free.
    pub async fn try_lock(&self) -> Result<Option<MultiGuard>> {
        let attempt = |pinned, if_busy| self.take(pinned, if_busy);
        let guard = self.contender.try_once(Purpose::Multi, attempt).await?;
        Ok(guard.map(|guard| self.wrap(guard)))
    }

    /// The holders and the waiters of each member.
    pub async fn participants(&self) -> Result<BTreeMap<ZPath, Vec<Participant>>> {
        let lists = self.members.keys().map(|path| participants(&self.contender.zk, path));
        Ok(self.members.keys().cloned().zip(try_join_all(lists).await?).collect())
    }

    async fn take(&self, pinned: Contender, if_busy: IfBusy) -> Result<Grant, Miss> {
        if self.members.is_empty() {
            return Err(
                Error::not_sent(ErrorKind::InvalidArgument, "a multi-lock needs a member").into()
            );
        }
        let mut nodes = Vec::with_capacity(self.members.len());
        if if_busy == IfBusy::Wait {
            self.take_together(&pinned, &mut nodes).await?;
        }
        for (path, &kind) in self.members.iter().skip(nodes.len()) {
            let member = pinned.at(path.clone());
            let taken = match kind {
                NodeKind::Permit => semaphore::take(member, &Limit::Fixed(1), 1, if_busy).await,
                _ => member.queue(kind, if_busy).await,
            };
            if matches!(taken, Err(Miss::Busy)) {
                try_join_all(nodes.iter().rev().map(OwnedNode::delete)).await?;
            }
            nodes.extend(taken?.nodes);
        }
        // An earlier member's node may have been deleted while we waited for a later member, so all
        // are read again.
        loop {
            let lease = pinned.zk.session().lease().await?;
            let reads = nodes.iter().map(|node| pinned.zk.exists(node.path()).patient().send());
            if try_join_all(reads).await?.contains(&None) {
                return Err(Miss::Displaced);
            }
            if lease.is_held() {
                return Ok(Grant { nodes, lease });
            }
        }
    }

    /// Joins the queues of all members before the first semaphore at once. It takes them in order,
    /// up to and including the first member that is busy.
    ///
    /// Before it waits for that member it leaves the later queues, because holding those out of
    /// order could deadlock. `try_lock` does not use this, because two tries could each make the
    /// other give up.
    async fn take_together(
        &self,
        pinned: &Contender,
        nodes: &mut Vec<OwnedNode>,
    ) -> Result<(), Miss> {
        let queues = self.members.iter().take_while(|(_, kind)| **kind != NodeKind::Permit);
        let joins = queues.map(|(path, &kind)| {
            let member = pinned.at(path.clone());
            async move {
                let mut ticket = member.join(kind).await?;
                Ok::<_, Miss>((ticket.turn(IfBusy::GiveUp).await?.is_some(), ticket))
            }
        });
        let mut tickets = try_join_all(joins).await?.into_iter();
        while let Some((is_free, ticket)) = tickets.next() {
            if !is_free {
                drop(tickets);
                nodes.extend(ticket.into_grant(IfBusy::Wait).await?.nodes);
                break;
            }
            nodes.push(ticket.into_node());
        }
        Ok(())
    }

    fn wrap(&self, guard: Guard) -> MultiGuard {
        let members = self.members.iter().zip(guard.owned_nodes());
        let tokens = members
            .filter(|((_, kind), _)| **kind != NodeKind::Read)
            .map(|((path, _), node)| (path.clone(), FencingToken::of(node)))
            .collect();
        MultiGuard(guard, tokens)
    }
}

/// The [`Guard`] of all members of a [`MultiLock`].
#[derive(Debug)]
#[must_use = "dropping a guard releases it"]
pub struct MultiGuard(Guard, BTreeMap<ZPath, FencingToken>);

guard_wrapper!(MultiGuard);

impl MultiGuard {
    /// The fencing token of the member at `path`; `None` if that is a read lock or no member.
    pub fn fencing_token(&self, path: impl AsRef<str>) -> Option<FencingToken> {
        self.1.get(path.as_ref()).copied()
    }
}
