//! What can be known about a write whose reply was lost.
//!
//! The write's zxid, if it has one, is above every zxid that the client had seen when it sent the
//! write. So a node whose relevant zxid is not above that was not touched by it.

use crate::{Deadline, ErrorKind, Node, Op, Reply, Result, Session, Stat, ZPath, Zxid, unless};

/// A write that knows how to find its own traces.
pub(crate) trait Write: Sync {
    type Reply: Send;
    type Output: Send;

    fn send(&self, session: &Session) -> Reply<Self::Reply>;

    fn output(&self, reply: Self::Reply) -> Self::Output;

    fn settle(&self, lookup: &Lookup)
    -> impl Future<Output = Result<Verdict<Self::Output>>> + Send;

    /// Whether all that the write does is undone when its session ends.
    fn ends_with_session(&self) -> bool {
        false
    }
}

pub(crate) enum Verdict<T> {
    Applied(T),
    /// It was not applied and never will be.
    NotApplied,
    /// It cannot be known, but a repeat does no harm.
    Harmless,
    Unclear,
}

/// One attempt to find out what became of a write.
pub(crate) struct Lookup {
    pub(crate) session: Session,
    pub(crate) deadline: Deadline,
    /// The newest zxid that was known when the write left.
    pub(crate) after: Zxid,
    /// Whether the write can no longer arrive. That holds in the session that sent it: the leader
    /// refuses requests from a server that the session has left, and the driver returns to none that
    /// may still hold a write.
    ///
    /// It holds in no later session. One that we gave up may still have a request on the way, and
    /// so may one that "expired": with `localSessionsEnabled` every other server says that of a
    /// session whose own server still forwards its writes.
    pub(crate) is_final: bool,
}

impl Lookup {
    pub(crate) async fn settle<W: Write>(&self, write: &W) -> Result<Verdict<W::Output>> {
        // Our new server may lag. A `sync` would do, were it not answered by a deposed leader too.
        self.session.barrier().until(self.deadline).await?;
        write.settle(self).await
    }

    /// Whether the change at `zxid` came before the write was sent.
    pub(crate) fn is_older(&self, zxid: Zxid) -> bool {
        zxid <= self.after
    }

    pub(crate) async fn stat(&self, path: &ZPath) -> Result<Option<Stat>> {
        self.session.exists(path).until(self.deadline).await
    }

    pub(crate) async fn node(&self, path: &ZPath) -> Result<Option<Node>> {
        unless(ErrorKind::NoNode, self.session.get(path).until(self.deadline).await)
    }

    pub(crate) async fn children(&self, path: &ZPath) -> Result<Vec<String>> {
        let listed = self.session.children(path).until(self.deadline).await;
        Ok(unless(ErrorKind::NoNode, listed)?.map(|children| children.names).unwrap_or_default())
    }

    /// Whether the tree shows that `op` has not been applied so far.
    pub(crate) async fn shows_no_trace(&self, op: &Op) -> Result<bool> {
        let zxid: fn(Stat) -> Zxid = match op {
            Op::Check(..) => return Ok(false),
            Op::Create(node) if node.mode().is_sequential() => {
                return self.has_same_children(node.parent()).await;
            }
            Op::Create(_) | Op::Delete(..) => |stat| stat.czxid,
            Op::Set(..) => |stat| stat.mzxid,
        };
        match self.stat(op.path()).await? {
            Some(stat) => Ok(self.is_older(zxid(stat))),
            None => self.has_same_children(op.path().parent()).await,
        }
    }

    /// Whether no child of `parent` has come or gone since the write left. If `parent` is missing,
    /// it has been so for as long as that is true of its nearest ancestor.
    pub(crate) async fn has_same_children(&self, mut parent: Option<ZPath>) -> Result<bool> {
        while let Some(path) = parent {
            match self.stat(&path).await? {
                Some(stat) => return Ok(self.is_older(stat.pzxid)),
                None => parent = path.parent(),
            }
        }
        Ok(false)
    }

    /// The verdict on a write that has not been applied so far.
    pub(crate) fn absent<T>(&self, is_harmless_twice: bool) -> Verdict<T> {
        if self.is_final { Verdict::NotApplied } else { Self::unknown(is_harmless_twice) }
    }

    /// The verdict on a write about which the tree says nothing.
    pub(crate) fn unknown<T>(is_harmless_twice: bool) -> Verdict<T> {
        if is_harmless_twice { Verdict::Harmless } else { Verdict::Unclear }
    }
}
