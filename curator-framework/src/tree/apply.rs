//! Carries out the plan of an import.

use futures::future::try_join_all;

use super::BATCH_NODES;
use super::format::Entry;
use super::work::{Action, Step, Work};
use crate::{
    Acl, CreateMode, Curator, ErrorKind, Identity, NewNode, Op, Permissions, Receipts, Result,
    Transaction, Version, ZPath, host,
};

/// The largest transaction of an import. While the server applies a transaction, all other clients
/// wait.
const TRANSACTION_BYTES: usize = 256 << 10;

/// The size of the request that creates `entry`.
pub(super) fn request_bytes(zk: &Curator, entry: &Entry) -> usize {
    let path = zk.client().settings().chroot.len() + zk.namespace().len() + entry.path.len();
    let acl =
        entry.acl.iter().map(|Acl { identity, .. }| 12 + identity.scheme.len() + identity.id.len());
    22 + path + entry.data.len() + acl.sum::<usize>()
}

pub(super) async fn run(
    work: &Work,
    entries: impl Iterator<Item = Result<Entry>>,
    mut progress: impl FnMut(usize),
) -> Result<()> {
    let zk = &work.zk;
    let most_bytes = TRANSACTION_BYTES.min(zk.client().settings().max_request_bytes / 2);
    let written = async {
        let (mut batch, mut final_acls) = (Batch::default(), Vec::new());
        for (done, (entry, step)) in entries.zip(&work.steps).enumerate() {
            let entry = entry.map(|entry| Entry { path: work.top.join(&entry.path), ..entry })?;
            let size = request_bytes(zk, &entry);
            if batch.nodes == BATCH_NODES || batch.bytes + size > most_bytes {
                std::mem::take(&mut batch).write(work).await?;
                progress(done);
            }
            if step.admits_importer {
                let version = step.acl_version.map_or(0, |version| version.wrapping_add(1));
                final_acls.push((entry.path.clone(), entry.acl.clone(), version));
            }
            batch.add(entry, step, size)?;
        }
        batch.write(work).await?;
        for (parent, steps) in &work.counters {
            raise_counter(work, parent, *steps, most_bytes).await?;
        }
        for acls in final_acls.chunks(BATCH_NODES) {
            set_acls(zk, acls).await?;
        }
        progress(work.steps.len());
        Ok(())
    };
    written.await.map_err(|error: crate::Error| {
        error
            .with_operation(None)
            .with_detail("the import is unfinished; repeat it with overwriting on")
    })
}

/// A node, its new ACL, and the version of the old one.
type AclChange = (ZPath, Vec<Acl>, i32);

#[derive(Default)]
struct Batch {
    acls: Vec<AclChange>,
    ops: Vec<Op>,
    nodes: usize,
    bytes: usize,
}

impl Batch {
    fn add(
        &mut self,
        Entry { path, data, mut acl }: Entry,
        step: &Step,
        size: usize,
    ) -> Result<()> {
        self.nodes += 1;
        self.bytes += size;
        if step.admits_importer {
            acl.push(Acl::new(Permissions::ALL, Identity::CREATOR));
        }
        if step.action == Action::Create {
            let mut node = NewNode::new(&path, CreateMode::Persistent)?;
            (node.data, node.acl) = (data, acl);
            self.ops.push(Op::Create(node));
        } else {
            self.acls.extend(step.acl_version.map(|version| (path.clone(), acl, version)));
            self.ops.extend(step.data_version.map(|version| Op::Set(path, data, version.into())));
        }
        Ok(())
    }

    /// Sets the ACLs before the data. A new ACL never allows more than the old one, so the new data
    /// is never readable under a wider ACL than the file gives it.
    async fn write(self, work: &Work) -> Result<()> {
        let zk = &work.zk;
        set_acls(zk, &self.acls).await?;
        match (commit(work, &self.ops).await, &self.ops[..]) {
            // A node can be so near the size limit that it fits in no transaction, so it is sent as
            // a plain write. A second copy would be refused, because the node exists or its version
            // has changed. But a lost reply may leave the outcome unknown.
            (Err(error), [only]) if matches!(error.kind(), ErrorKind::TooLarge { .. }) => {
                match only {
                    Op::Create(node) => {
                        let create = zk.create(node.path()).data(node.data.clone());
                        create.acl(node.acl.clone()).uncompressed().await.map(drop)
                    }
                    Op::Set(path, data, version) => {
                        zk.set(path, data.clone()).version(*version).uncompressed().await.map(drop)
                    }
                    Op::Delete(..) | Op::Check(..) => Err(error),
                }
            }
            (result, _) => result,
        }
    }
}

async fn commit(work: &Work, ops: &[Op]) -> Result<()> {
    if !ops.is_empty() {
        let transaction = ops.iter().cloned().fold(work.zk.transaction(), Transaction::op);
        Receipts::near(&work.top)?.commit(transaction.uncompressed()).await?;
    }
    Ok(())
}

async fn set_acls(zk: &Curator, changes: &[AclChange]) -> Result<()> {
    let set = |(path, acl, version): &AclChange| {
        zk.set_acl(path, acl.clone()).version(*version).once().into_future()
    };
    try_join_all(changes.iter().map(set)).await.map(drop)
}

/// Raises the counter from which `parent` numbers its sequential children by `steps`. Only creating
/// a child does that. Each child is deleted in the same transaction, so no reader sees it.
async fn raise_counter(work: &Work, parent: &ZPath, steps: u32, most_bytes: usize) -> Result<()> {
    let path = parent.child(&host::unique_id()[..8])?;
    let create = Op::Create(NewNode::new(&path, CreateMode::Persistent)?);
    let pair = [create, Op::Delete(path.clone(), Version::Any)];
    let size =
        2 * request_bytes(&work.zk, &Entry { path, data: Default::default(), acl: Acl::open() });
    let mut left = steps as usize;
    while left > 0 {
        let count = left.min(BATCH_NODES).min(most_bytes / size).max(1);
        commit(work, &pair.iter().cycle().take(2 * count).cloned().collect::<Vec<_>>()).await?;
        left -= count;
    }
    Ok(())
}
