//! Deleting a node or a tree.

use futures::future::join_all;

use super::batch::{batch_len, read_many};
use crate::call::{Call, Fence, Options, awaitable, once_options};
use crate::once::Once;
use crate::schema::Access;
use crate::{
    Curator, Error, ErrorKind, Op, Outcome, Pending, ReadOp, ReadResult, Receipts, Result, Version,
    ZPath, unless,
};

impl Curator {
    /// Deletes a node.
    pub fn delete(&self, path: impl AsRef<str>) -> Delete {
        Delete {
            options: Options::new(self),
            path: ZPath::new(path.as_ref()),
            version: Version::Any,
            recursive: false,
            guaranteed: false,
            quiet: false,
            unique: false,
            once: false,
            receipts: None,
        }
    }
}

/// The builder of [`Curator::delete`].
///
/// If the reply is lost, the call fails and its outcome is unknown. To avoid that, use
/// [`once`](Self::once), [`quiet`](Self::quiet), [`guaranteed`](Self::guaranteed) or
/// [`recursive`](Self::recursive). A repeated delete never removes a node that somebody created at
/// the same path after the first attempt was applied (CURATOR-42).
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Delete {
    options: Options,
    path: Result<ZPath>,
    version: Version,
    recursive: bool,
    guaranteed: bool,
    quiet: bool,
    unique: bool,
    once: bool,
    receipts: Option<Receipts>,
}

awaitable!(Delete => ());

impl Delete {
    once_options!();

    /// Deletes the node, and its descendants, only if it has this version.
    pub fn version(self, version: impl Into<Version>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// Deletes the node's descendants first, in batches. That is not atomic: a call that fails may
    /// have deleted some of them, because its outcome describes only the node itself. If the node
    /// disappears after the call has started on its descendants, the call succeeds.
    #[doc(alias = "deletingChildrenIfNeeded")]
    pub fn recursive(self) -> Self {
        Self { recursive: true, once: true, ..self }
    }

    /// Goes on [in the background](Curator::in_background) once it has started, even if the call is
    /// dropped or times out, until the server has answered. `delete(..).guaranteed().send()` is safe
    /// to call from `Drop`.
    pub fn guaranteed(self) -> Self {
        Self { guaranteed: true, once: true, ..self }
    }

    /// Succeeds if the node does not exist.
    #[doc(alias = "quietly", alias = "idempotent")]
    pub fn quiet(self) -> Self {
        Self { quiet: true, once: true, ..self }
    }

    /// Promises that no node will ever be created under this name again, as is true of a
    /// [protected](super::Create::protected) node. A second copy of the delete can then do no harm,
    /// so it is simply sent again after a lost reply. It succeeds if the node does not exist.
    pub fn unique(self) -> Self {
        Self { unique: true, quiet: true, ..self }
    }

    fn run(self) -> Pending<()> {
        let Self { options, path, version, recursive, guaranteed, quiet, unique, once, receipts } =
            self;
        options.run("delete", path, move |call, path| async move {
            call.check(&path, Access::Delete)?;
            // The slot of an exactly-once write must lie outside the tree. A slot inside would be
            // deleted with the tree, and creating the next slot would fill the tree again.
            let once = once.then(|| Once::new(receipts, &path));
            let once = once.filter(|once| !once.receipts.may_be_within(&path));
            let deletion = Deletion { path, version, recursive, quiet, unique, once };
            match guaranteed {
                true => Box::pin(deletion.run_in_background(call)).await,
                false => deletion.run(call).await,
            }
        })
    }
}

struct Deletion {
    path: ZPath,
    version: Version,
    recursive: bool,
    quiet: bool,
    unique: bool,
    once: Option<Once>,
}

impl Deletion {
    /// Hands the deletion to the client's own task, and waits for it until the call's deadline.
    async fn run_in_background(self, call: Call) -> Result<()> {
        let path = self.path.clone();
        let done = call.zk.in_background(|zk| self.run(Call::on(&zk)));
        // The first poll may come from a `Drop` outside any runtime, where no timer can be set.
        tokio::task::yield_now().await;
        call.deadline.run(done).await.unwrap_or_else(|| {
            let error = Error::new(ErrorKind::Timeout, Outcome::Unknown).with_path(path);
            Err(error.with_detail("the delete goes on in the background").in_doubt())
        })
    }

    /// The node itself is tried first, so that a wrong version costs none of its descendants.
    async fn run(mut self, mut call: Call) -> Result<()> {
        loop {
            match self.delete_node(&mut call).await {
                Err(error) if error.kind() == ErrorKind::NoNode && self.quiet => return Ok(()),
                Err(error) if error.kind() == ErrorKind::NotEmpty && self.recursive => {
                    Box::pin(delete_descendants(&mut call, &self.path, self.once.as_ref())).await?;
                    // If the node is a container, the server may delete it as soon as it is empty.
                    self.quiet = true;
                }
                result => return result,
            }
        }
    }

    async fn delete_node(&self, call: &mut Call) -> Result<()> {
        let (path, version) = (&self.path, self.version);
        if self.unique {
            return call.repeat(|session| session.delete(path, version)).await;
        }
        if let Some(once) = &self.once
            && Box::pin(call.once_if(&Op::Delete(path.clone(), version), Some(once)))
                .await?
                .is_some()
        {
            return Ok(());
        }
        call.write(Fence::None, |session| session.delete(path, version)).await
    }
}

/// Lists the tree level by level and deletes it from the leaves up. Nodes that appear meanwhile are
/// left for the caller's next round.
async fn delete_descendants(call: &mut Call, root: &ZPath, once: Option<&Once>) -> Result<()> {
    let mut tree = vec![root.clone()];
    let (mut listed, mut unlisted) = (0, Vec::new());
    while listed < tree.len() {
        let level: Vec<_> = tree[listed..].iter().cloned().map(ReadOp::Children).collect();
        listed = tree.len();
        for (read, result) in level.iter().zip(read_many(call, &level).await?) {
            match result {
                Ok(ReadResult::Children(names)) => {
                    for name in names {
                        let child = read.path().child(&name)?;
                        call.check(&child, Access::Delete)?;
                        tree.push(child);
                    }
                }
                Ok(ReadResult::Node(_)) => {}
                Err(error) if error.kind() == ErrorKind::NoNode => {}
                // A node that cannot be listed can still be deleted, if it is a leaf.
                Err(error) if error.kind() == ErrorKind::NoAuth => {
                    let leaf = std::slice::from_ref(read.path());
                    if delete_batch(call, leaf, once).await? == Batch::Blocked {
                        return Err(error);
                    }
                    unlisted.push(read.path().clone());
                }
                Err(error) => return Err(error),
            }
        }
    }
    tree.retain(|path| !unlisted.contains(path) || path == root);
    tree.reverse();
    let mut rest = &tree[..tree.len() - 1];
    while !rest.is_empty() {
        let batch = rest.split_off(..batch_len(&call.zk, rest.iter(), 1000)).expect("a batch fits");
        if delete_batch(call, batch, once).await? == Batch::Stale {
            break;
        }
    }
    Ok(())
}

#[derive(PartialEq)]
enum Batch {
    Deleted,
    /// Some nodes have stayed, because they have children.
    Blocked,
    /// Somebody else is deleting these nodes too, so the listing is out of date.
    Stale,
}

async fn delete_batch(call: &mut Call, batch: &[ZPath], once: Option<&Once>) -> Result<Batch> {
    let mut ops: Vec<_> = batch.iter().map(|path| Op::Delete(path.clone(), Version::Any)).collect();
    let mut outcome = Batch::Deleted;
    while !ops.is_empty() {
        let deleted = match once {
            Some(once) => call.once(&ops, once).await.transpose().map(|result| result.map(drop)),
            None => None,
        };
        let deleted = match deleted {
            Some(result) => result,
            None => call.write(Fence::None, |session| session.multi(ops.clone())).await.map(drop),
        };
        let Err(error) = deleted else { break };
        match (error.kind(), error.operation().filter(|&index| index < ops.len())) {
            (ErrorKind::NoNode, Some(_)) => return Ok(Batch::Stale),
            (ErrorKind::NotEmpty, Some(index)) => {
                let busy = ops[index].path().clone();
                ops.retain(|op| !busy.is_within(op.path()));
                outcome = Batch::Blocked;
            }
            (ErrorKind::Unsupported, _) => return delete_singly(call, batch).await,
            _ => return Err(error.with_operation(None)),
        }
    }
    Ok(outcome)
}

/// Deletes the nodes one by one, for a driver that has no transactions.
async fn delete_singly(call: &Call, batch: &[ZPath]) -> Result<Batch> {
    let delete = |path| {
        let mut call = call.fork(call.zk.clone());
        async move { call.write(Fence::None, |session| session.delete(path, Version::Any)).await }
    };
    let mut outcome = Batch::Deleted;
    for result in join_all(batch.iter().map(delete)).await {
        if unless(ErrorKind::NotEmpty, unless(ErrorKind::NoNode, result))?.is_none() {
            outcome = Batch::Blocked;
        }
    }
    Ok(outcome)
}
