//! Deleting a node or a tree.

use futures::future::join_all;

use super::batch::{batch_len, read_many};
use crate::call::{Call, Options, awaitable};
use crate::lookup::{Lookup, Verdict, Write};
use crate::schema::Access;
use crate::{
    Curator, Error, ErrorKind, Op, Outcome, Pending, ReadOp, ReadResult, Reply, Result, Session,
    Version, ZPath, unless,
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
        }
    }
}

/// The builder of [`Curator::delete`].
///
/// After a lost reply the delete is repeated only if the same node is still there, so a later node
/// at that path survives (CURATOR-42). If it is gone the outcome is unknown, since somebody else may
/// have deleted it, unless the delete is [`quiet`](Self::quiet) or [`guaranteed`](Self::guaranteed).
/// A node whose create was still unanswered when the delete left counts as a later one.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Delete {
    options: Options,
    path: Result<ZPath>,
    version: Version,
    recursive: bool,
    guaranteed: bool,
    quiet: bool,
}

awaitable!(Delete => ());

impl Delete {
    /// Deletes the node, and its descendants, only if it has this version.
    pub fn version(self, version: impl Into<Version>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// Deletes the node's descendants first, in batches. That is not atomic: a call that fails may
    /// have deleted some, whatever its outcome says of the node itself. Once it has deleted
    /// descendants, a node that is gone counts as deleted.
    #[doc(alias = "deletingChildrenIfNeeded")]
    pub fn recursive(self) -> Self {
        Self { recursive: true, ..self }
    }

    /// Goes on [in the background](Curator::in_background) once it has started, even if the call is
    /// dropped or times out, until the server has answered. `delete(..).guaranteed().send()` is safe
    /// to call from `Drop`.
    pub fn guaranteed(self) -> Self {
        Self { guaranteed: true, ..self }
    }

    /// Succeeds if the node does not exist.
    #[doc(alias = "quietly", alias = "idempotent")]
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    fn run(self) -> Pending<()> {
        let Self { options, path, version, recursive, guaranteed, quiet } = self;
        options.run("delete", path, move |call, path| async move {
            call.check(&path, Access::Delete)?;
            let deletion = Deletion { path: path.clone(), version, recursive, quiet, guaranteed };
            if !guaranteed {
                return deletion.run(call).await;
            }
            let done = call.zk.in_background(|zk| deletion.run(Call::new(Options::new(&zk))));
            // The first poll may come from a `Drop` outside any runtime, where no timer can be set.
            let mut done = std::pin::pin!(done);
            tokio::task::yield_now().await;
            call.deadline.run(&mut done).await.unwrap_or_else(|| {
                let error = Error::new(ErrorKind::Timeout, Outcome::Unknown).with_path(path);
                Err(error.with_detail("the delete goes on in the background").in_doubt())
            })
        })
    }
}

struct Deletion {
    path: ZPath,
    version: Version,
    recursive: bool,
    quiet: bool,
    guaranteed: bool,
}

impl Deletion {
    /// The node itself is tried first, so that a wrong version costs none of its descendants.
    async fn run(mut self, mut call: Call) -> Result<()> {
        loop {
            match call.write(&self).await {
                Err(error)
                    if error.kind() == ErrorKind::NoNode
                        && (self.quiet || self.guaranteed && call.is_in_doubt()) =>
                {
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::NotEmpty && self.recursive => {
                    delete_descendants(&mut call, &self.path).await?;
                    // The server may be quicker to delete a container that we have emptied.
                    self.quiet = true;
                }
                result => return result,
            }
        }
    }
}

impl Write for Deletion {
    type Reply = ();
    type Output = ();

    fn send(&self, session: &Session) -> Reply<()> {
        session.delete(&self.path, self.version)
    }

    fn output(&self, (): ()) {}

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<()>> {
        let wants_it_gone = self.quiet || self.guaranteed;
        Ok(match lookup.stat(&self.path).await? {
            Some(stat) if lookup.is_older(stat.czxid) => lookup.absent(wants_it_gone),
            None if wants_it_gone => Verdict::Applied(()),
            None if lookup.has_same_children(self.path.parent()).await? => lookup.absent(false),
            Some(_) | None => Verdict::Unclear,
        })
    }
}

/// Lists the tree level by level and deletes it from the leaves up. Nodes that appear meanwhile are
/// left for the caller's next round.
async fn delete_descendants(call: &mut Call, root: &ZPath) -> Result<()> {
    let mut tree = vec![root.clone()];
    let mut listed = 0;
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
                    unless(ErrorKind::NotEmpty, call.discard(read.path()).await)?.ok_or(error)?;
                }
                Err(error) => return Err(error),
            }
        }
    }
    tree.reverse();
    let mut rest = &tree[..tree.len() - 1];
    while !rest.is_empty() {
        let batch = rest.split_off(..batch_len(&call.zk, rest.iter(), 1000)).expect("a batch fits");
        delete_batch(call, batch).await?;
    }
    Ok(())
}

async fn delete_batch(call: &mut Call, batch: &[ZPath]) -> Result<()> {
    let ops: Vec<_> = batch.iter().map(|path| Op::Delete(path.clone(), Version::Any)).collect();
    match call.repeat(|session| session.multi(ops.clone())).await {
        Err(error) if error.operation().is_some() || error.kind() == ErrorKind::Unsupported => {}
        result => return result.map(drop),
    }
    // One node has spoiled the batch, so each goes by itself.
    let singly = batch.iter().map(|path| {
        let mut call = call.fork(call.zk.clone());
        async move { call.discard(path).await }
    });
    for result in join_all(singly).await {
        unless(ErrorKind::NotEmpty, result)?;
    }
    Ok(())
}
