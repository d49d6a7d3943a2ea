//! Turns a transaction into the `multi` request that is sent, and maps the results and errors back.
//!
//! The two differ in two ways. Each guard adds a check at the front. And an *upsert*
//! (`create_or_set`) is first sent as a set; if its node turns out to be missing, it is replaced by
//! creates of the node and its missing parents.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;

use crate::call::{Call, Fence};
use crate::once::{Commit, Once};
use crate::ops::make_namespace;
use crate::{CreateMode, Error, ErrorKind, NewNode, Op, OpResult, Result, Version, ZPath, unless};

pub(super) struct Multi {
    /// The guards' checks, and then the caller's operations. Empty if there are no upserts, as
    /// `ops` then never changes.
    asked: Vec<Op>,
    guards: usize,
    /// The positions in `asked` of the sets that create their node if it is missing.
    upserts: Vec<usize>,
    /// What is sent: `asked`, with creates in the place of the sets whose nodes are missing.
    pub(super) ops: Vec<Op>,
    /// For each of `ops`, its position in `asked`.
    origins: Vec<usize>,
}

/// How a transaction was applied.
pub(super) enum Sent {
    Plain(Vec<OpResult>),
    Once(Commit),
}

impl Multi {
    pub(super) fn new(
        guards: impl ExactSizeIterator<Item = ZPath>,
        ops: Vec<Op>,
        mut upserts: Vec<usize>,
    ) -> Self {
        let count = guards.len();
        upserts.iter_mut().for_each(|index| *index += count);
        let ops: Vec<_> = guards.map(|node| Op::Check(node, Version::Any)).chain(ops).collect();
        let asked = if upserts.is_empty() { Vec::new() } else { ops.clone() };
        Self { asked, guards: count, upserts, origins: (0..ops.len()).collect(), ops }
    }

    /// Applies the transaction. If an upsert's node was missing, or has appeared, it adjusts `ops`
    /// and sends again. Further repeats mean that another client changed those nodes, so only the
    /// deadline limits them.
    pub(super) async fn commit(&mut self, call: &mut Call, once: Option<&Once>) -> Result<Sent> {
        let mut has_made_namespace = false;
        loop {
            let error = match self.send(call, once).await {
                Err(error) if !error.may_have_written() => error,
                result => return result,
            };
            let is_upsert = self.origin(&error).is_some_and(|it| self.upserts.contains(&it));
            if (is_upsert || !has_made_namespace) && self.may_lack_namespace(&error) {
                make_namespace(call, error).await?;
                has_made_namespace = true;
            } else if is_upsert && matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NodeExists)
            {
                self.plan(call).await?;
            } else {
                return Err(error);
            }
        }
    }

    async fn send(&self, call: &mut Call, once: Option<&Once>) -> Result<Sent> {
        if let Some(once) = once
            && let Some(commit) = call.once(&self.ops, once).await?
        {
            return Ok(Sent::Once(commit));
        }
        if once.is_some_and(|once| once.needs_slot) {
            return Err(Error::not_sent(ErrorKind::Unsupported, "the client can make no slot"));
        }
        call.write(Fence::None, |session| session.multi(self.ops.clone())).await.map(Sent::Plain)
    }

    fn may_lack_namespace(&self, error: &Error) -> bool {
        let is_culprit = |op: &Op| match op {
            Op::Create(node) => node.parent().is_some_and(|parent| parent.is_root()),
            other => other.path().is_root(),
        };
        error.kind() == ErrorKind::NoNode
            && error.operation().and_then(|index| self.ops.get(index)).is_some_and(is_culprit)
    }

    /// Reads which nodes of the upserts exist, and makes `ops` fit that.
    async fn plan(&mut self, call: &Call) -> Result<()> {
        let lineage = |path: &ZPath| -> Vec<_> {
            std::iter::successors(Some(path.clone()), ZPath::parent).collect()
        };
        let paths: BTreeSet<_> =
            self.upserts.iter().flat_map(|&index| lineage(self.asked[index].path())).collect();
        let read = |path: ZPath| async move {
            // Treat the root as present. A missing namespace is created separately, since it may
            // need ancestors that paths within the namespace cannot name.
            if path.is_root() {
                return Ok((path, true));
            }
            let found = call.fork(call.zk.clone()).repeat(|session| session.exists(&path)).await;
            // `NoAuth` comes from the node's own ACL, so it shows that the node exists.
            Ok::<_, Error>((path, unless(ErrorKind::NoAuth, found)? != Some(None)))
        };
        let mut exists: BTreeMap<_, _> =
            try_join_all(paths.into_iter().map(read)).await?.into_iter().collect();

        (self.ops, self.origins) = Default::default();
        for (index, op) in self.asked.iter().enumerate() {
            let mut steps = vec![op.clone()];
            if let (Op::Set(path, data, _), true) = (op, self.upserts.contains(&index))
                && !exists[path]
            {
                let missing = lineage(path).into_iter().take_while(|it| !exists[it]);
                let create = |at: ZPath| {
                    let mut node = NewNode::new(&at, CreateMode::Persistent)?;
                    node.acl = call.zk.default_acl(&at);
                    if at == *path {
                        node.data = data.clone();
                    }
                    Ok(Op::Create(node))
                };
                steps = missing.map(create).collect::<Result<_>>()?;
            }
            for step in steps.into_iter().rev() {
                match &step {
                    Op::Create(node) if node.mode().is_sequential() => {}
                    Op::Create(_) => _ = exists.insert(step.path().clone(), true),
                    Op::Delete(..) => _ = exists.insert(step.path().clone(), false),
                    Op::Set(..) | Op::Check(..) => {}
                }
                self.ops.push(step);
                self.origins.push(index);
            }
        }
        Ok(())
    }

    fn origin(&self, error: &Error) -> Option<usize> {
        self.origins.get(error.operation()?).copied()
    }

    /// Leaves out the results of guards, and of the parents that upserts have made.
    pub(super) fn for_caller<T>(&self, results: Vec<T>) -> Vec<T> {
        let is_own = |index: usize| self.origins.get(index + 1) != self.origins.get(index);
        let own = results.into_iter().enumerate().filter(|&(index, _)| is_own(index));
        own.skip(self.guards).map(|(_, result)| result).collect()
    }

    /// Gives `error` the position that its operation had for the caller. A guard's failed check
    /// becomes `GuardLost`.
    pub(super) fn explain(&self, error: Error) -> Error {
        let index = self.origin(&error);
        let lost_guard = match error.kind() {
            ErrorKind::NoNode => index.filter(|&index| index < self.guards),
            ErrorKind::SessionLost => (self.guards > 0).then_some(0),
            _ => None,
        };
        let error = error.with_operation(index.and_then(|index| index.checked_sub(self.guards)));
        match lost_guard {
            Some(guard) => {
                error.recast(ErrorKind::GuardLost).with_path(self.ops[guard].path().clone())
            }
            None => error,
        }
    }
}
