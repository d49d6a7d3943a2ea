//! The exactly-once form of a transaction.

use futures::future::try_join_all;

use super::Multi;
use super::receipt::Receipt;
use crate::call::Call;
use crate::lookup::{Lookup, Verdict, Write};
use crate::ops::Parents;
use crate::{CreateMode, ErrorKind, NewNode, Op, OpResult, Reply, Result, Session, ZPath, Zxid};

type Results = Vec<Option<OpResult>>;

/// A transaction whose first operation creates its receipt, so that a second copy must fail.
struct Once {
    multi: Multi,
    receipt: Receipt,
    create_receipt: Op,
}

pub(super) async fn commit(mut call: Call, multi: Multi, folder: ZPath) -> Result<Results> {
    let receipt = Receipt::new(&call.zk, folder)?;
    let mut node = NewNode::new(&receipt.path, CreateMode::Persistent)?;
    node.acl = call.zk.default_acl(&receipt.path);
    let once = Once { multi, receipt, create_receipt: Op::Create(node) };
    let error = loop {
        let error = match once.multi.commit(&mut call, &once).await {
            Ok(results) => return Ok(results),
            Err(error) => error,
        };
        match (error.operation(), error.kind()) {
            (Some(0), ErrorKind::NoNode) => {
                if let Err(error) = Parents::CONTAINERS.make(&call, &once.receipt.folder).await {
                    break error;
                }
            }
            // A copy from a session that we gave up has arrived first. Its details are not known.
            (Some(0), ErrorKind::NodeExists) => return Ok(vec![None; once.callers_ops().len()]),
            _ => break error,
        }
    };
    if !error.may_have_written() {
        once.receipt.keep();
    }
    Err(once.multi.explain(error, 1))
}

impl Once {
    fn callers_ops(&self) -> &[Op] {
        &self.multi.ops[self.multi.guards..]
    }

    /// Works out the results of the transaction at `zxid` from the nodes that it left.
    async fn recover(&self, lookup: &Lookup, zxid: Zxid) -> Result<Results> {
        let ops = self.callers_ops();
        let recover = |(index, op)| async move {
            let op: &Op = op;
            Ok(match op {
                Op::Check(..) => Some(OpResult::Checked),
                Op::Delete(..) => Some(OpResult::Deleted),
                Op::Set(path, ..) => {
                    let is_last = !ops[index + 1..].iter().any(|later| later.path() == path);
                    let stat = lookup.stat(path).await?;
                    stat.filter(|stat| is_last && stat.mzxid == zxid).map(OpResult::Set)
                }
                Op::Create(node) if !node.mode().is_sequential() => {
                    Some(OpResult::Created(node.path().clone()))
                }
                Op::Create(node) => {
                    let is_twin = |op: &&Op| matches!(op, Op::Create(other) if other.mode().is_sequential() && other.path_text() == node.path_text());
                    let rank = ops[..index].iter().filter(is_twin).count();
                    let made = numbered_at(lookup, node, zxid).await?;
                    let is_whole = made.len() == ops.iter().filter(is_twin).count();
                    made.into_iter().nth(rank).filter(|_| is_whole).map(OpResult::Created)
                }
            })
        };
        try_join_all(ops.iter().enumerate().map(recover)).await
    }
}

/// The numbered nodes like `node` that were created at `zxid`, in order. Numbers rise with zxids, so
/// the search goes from the newest down to the first older one.
async fn numbered_at(lookup: &Lookup, node: &NewNode, zxid: Zxid) -> Result<Vec<ZPath>> {
    let Some(parent) = node.parent() else { return Ok(Vec::new()) };
    let number =
        |name: &str| name.strip_prefix(node.name()).filter(|n| n.len() == 10)?.parse::<u32>().ok();
    let mut names = lookup.children(&parent).await?;
    names.retain(|name| number(name).is_some());
    names.sort_unstable();
    let mut made = Vec::new();
    for newest in names.rchunks(64) {
        let paths = newest.iter().map(|name| parent.child(name)).collect::<Result<Vec<_>>>()?;
        let stats = try_join_all(paths.iter().map(|path| lookup.stat(path))).await?;
        let found = paths
            .into_iter()
            .zip(&stats)
            .filter(|(_, stat)| stat.is_some_and(|stat| stat.czxid == zxid));
        made.extend(found.map(|(path, _)| path));
        if stats.iter().flatten().any(|stat| stat.czxid < zxid) {
            break;
        }
    }
    made.sort_unstable();
    Ok(made)
}

impl Write for Once {
    type Reply = Vec<OpResult>;
    type Output = Results;

    fn send(&self, session: &Session) -> Reply<Vec<OpResult>> {
        session.multi([&self.create_receipt].into_iter().chain(&self.multi.ops).cloned().collect())
    }

    fn output(&self, results: Vec<OpResult>) -> Results {
        results.into_iter().skip(1 + self.multi.guards).map(Some).collect()
    }

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Results>> {
        match lookup.stat(&self.receipt.path).await? {
            Some(receipt) => match self.recover(lookup, receipt.czxid).await {
                // It was applied even if we may not look at what it left.
                Err(error) if !error.kind().is_transient() => {
                    Ok(Verdict::Applied(vec![None; self.callers_ops().len()]))
                }
                recovered => recovered.map(Verdict::Applied),
            },
            None if !self.receipt.is_fresh() => Ok(Verdict::Unclear),
            None => {
                if !lookup.is_final {
                    self.receipt.keep();
                }
                Ok(lookup.absent(true))
            }
        }
    }
}
