//! The exactly-once form of a transaction.

use std::collections::HashMap;

use futures::future::try_join_all;

use super::Multi;
use super::receipt::Receipt;
use crate::call::Call;
use crate::lookup::{Lookup, Verdict, Write};
use crate::ops::Parents;
use crate::{Error, ErrorKind, NewNode, Op, OpResult, Reply, Result, Session, ZPath, Zxid};

type Results = Vec<Option<OpResult>>;

/// A transaction whose first operation creates its receipt, so that a second copy must fail.
struct Once {
    multi: Multi,
    receipt: Receipt,
}

pub(super) async fn commit(mut call: Call, multi: Multi, folder: ZPath) -> Result<Results> {
    let mut once = Once { multi, receipt: Receipt::new(&call.zk, folder) };
    let error = loop {
        match once.multi.commit(&mut call, &once).await {
            Ok(results) => return Ok(results),
            Err(error) if (error.operation(), error.kind()) == (Some(0), ErrorKind::NoNode) => {
                if let Err(error) = Parents::CONTAINERS.make(&call, &once.receipt.folder).await {
                    // Whatever became of the folder, the transaction was not applied.
                    break error.settled();
                }
            }
            Err(error) => break error,
        }
    };
    once.receipt.may_exist = error.may_have_written();
    Err(once.multi.explain(error, 1))
}

impl Once {
    fn callers_ops(&self) -> &[Op] {
        &self.multi.ops[self.multi.guards..]
    }

    /// Works out the results of the transaction at `zxid` from the nodes that it left.
    async fn recover(&self, lookup: &Lookup, zxid: Zxid) -> Result<Results> {
        let ops = self.callers_ops();
        let last_use: HashMap<_, _> = ops.iter().map(Op::path).zip(0..).collect();
        let recover = |index: usize| {
            let is_last = last_use[ops[index].path()] == index;
            async move {
                Ok::<_, Error>(match &ops[index] {
                    Op::Check(..) => Some(OpResult::Checked),
                    Op::Delete(..) => Some(OpResult::Deleted),
                    Op::Set(path, ..) => {
                        let stat = lookup.stat(path).await?;
                        stat.filter(|stat| is_last && stat.mzxid == zxid).map(OpResult::Set)
                    }
                    Op::Create(node) if node.mode().is_sequential() => None,
                    Op::Create(node) => Some(OpResult::Created(node.path().clone())),
                })
            }
        };
        let mut results = try_join_all((0..ops.len()).map(recover)).await?;

        let mut series = HashMap::new();
        for (index, op) in ops.iter().enumerate() {
            if let Op::Create(node) = op
                && node.mode().is_sequential()
            {
                series.entry(node.path_text()).or_insert((node, Vec::new())).1.push(index);
            }
        }
        for (node, indexes) in series.into_values() {
            let made = numbered_at(lookup, node, zxid).await?;
            // With one of them gone, nothing says which operation made which of the others.
            if made.len() == indexes.len() {
                for (index, path) in indexes.into_iter().zip(made) {
                    results[index] = Some(OpResult::Created(path));
                }
            }
        }
        Ok(results)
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
        session.multi(
            [self.receipt.create()].into_iter().chain(self.multi.ops.iter().cloned()).collect(),
        )
    }

    fn output(&self, results: Vec<OpResult>) -> Results {
        results.into_iter().skip(1 + self.multi.guards).map(Some).collect()
    }

    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Results>> {
        let path = self.receipt.path();
        let mut found = lookup.stat(&path).await?;
        // Even a final look-up fails if a virtual address hides a move. A tombstone does not.
        if found.is_none() {
            self.receipt.fence(lookup.deadline).await?;
            found = lookup.stat(&path).await?;
        }
        match found {
            Some(receipt) if receipt.version == 0 => {
                match self.recover(lookup, receipt.czxid).await {
                    // It was applied even if we may not look at what it left.
                    Err(error) if !error.kind().is_transient() => {
                        Ok(Verdict::Applied(vec![None; self.callers_ops().len()]))
                    }
                    recovered => recovered.map(Verdict::Applied),
                }
            }
            _ if !self.receipt.is_fresh() => Ok(Verdict::Unclear),
            Some(_tombstone) => {
                self.receipt.renew();
                Ok(Verdict::NotApplied)
            }
            None => Ok(Verdict::Unclear),
        }
    }
}
