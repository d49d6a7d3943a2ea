//! The results of a write that is known to have been applied, rebuilt if its reply was lost.

use std::collections::BTreeMap;

use futures::future::try_join_all;

use super::Commit;
use crate::call::Call;
use crate::{
    Created, Error, ErrorKind, NewNode, Op, OpResult, Outcome, Result, Stat, Version, ZPath, Zxid,
    unless,
};

impl Commit {
    /// One result for each of `ops`. It is `None` if the reply was lost, and the operation's node
    /// has changed again since or cannot be read.
    pub(crate) async fn results(&mut self, call: &Call, ops: &[Op]) -> Vec<Option<OpResult>> {
        if let Some(results) = self.results.take() {
            return results.into_iter().map(Some).collect();
        }
        let zxid = self.stamp.mzxid;
        let last_use: BTreeMap<_, _> = ops.iter().map(Op::path).zip(0..).collect();
        let look_up = |(index, op): (usize, &Op)| {
            let (op, is_last) = (op.clone(), last_use[op.path()] == index);
            async move {
                match op {
                    Op::Check(..) => Some(OpResult::Checked),
                    Op::Delete(..) => Some(OpResult::Deleted),
                    Op::Set(path, ..) => {
                        let stat = stat(call, &path).await.ok()??;
                        (is_last && stat.mzxid == zxid).then_some(OpResult::Set(stat))
                    }
                    Op::Create(node) if node.mode().is_sequential() => None,
                    Op::Create(node) => Some(OpResult::Created(node.path().clone())),
                }
            }
        };
        let look_ups: Vec<_> = ops.iter().enumerate().map(look_up).collect();
        let mut results = futures::future::join_all(look_ups).await;

        let mut series = BTreeMap::new();
        for (index, op) in ops.iter().enumerate() {
            if let Op::Create(node) = op
                && node.mode().is_sequential()
            {
                series.entry(node.path_text()).or_insert((node, Vec::new())).1.push(index);
            }
        }
        for (node, indexes) in series.into_values() {
            let made = numbered_at(call, node, zxid).await.unwrap_or_default();
            // If one of the nodes has been deleted, we cannot tell which operation created which of
            // the rest.
            if made.len() == indexes.len() {
                for (index, path) in indexes.into_iter().zip(made) {
                    results[index] = Some(OpResult::Created(path));
                }
            }
        }
        results
    }

    /// As [`results`](Self::results), for callers that need every one.
    ///
    /// If the reply was lost and a set's node has changed again, its `Stat` is made up from what we
    /// know. The zxid and the time are those of the write. The version is exact if the set named
    /// one. Otherwise it is lower than the node's current version, so that a conditional write with
    /// it cannot overwrite a change that the caller has not seen.
    pub(crate) async fn all_results(&mut self, call: &Call, ops: &[Op]) -> Result<Vec<OpResult>> {
        let mut all = Vec::with_capacity(ops.len());
        for (op, result) in ops.iter().zip(self.results(call, ops).await) {
            all.push(match (result, op) {
                (Some(result), _) => result,
                (None, Op::Set(path, data, version)) => {
                    let now = stat(call, path).await.ok().flatten().unwrap_or_default();
                    let version = match version {
                        Version::Exactly(old) => old.wrapping_add(1),
                        Version::Any => now.version.wrapping_sub(1),
                    };
                    let Stat { mzxid, mtime, .. } = self.stamp;
                    let data_length = length(data);
                    OpResult::Set(Stat { mzxid, mtime, version, data_length, ..now })
                }
                (None, _) => {
                    let error = Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown).in_doubt();
                    return Err(error.with_path(op.path().clone()).with_detail(
                        "the write was applied once, but the number of its node cannot be found",
                    ));
                }
            });
        }
        Ok(all)
    }

    /// The result of a write that created `node` and did nothing else.
    pub(crate) async fn created(mut self, call: &Call, node: &NewNode) -> Result<Created> {
        let ops = [Op::Create(node.clone())];
        let Some(OpResult::Created(path)) = self.all_results(call, &ops).await?.pop() else {
            return Err(misfit());
        };
        // A create within a transaction returns no `Stat`. But a new node's `Stat` follows from the
        // zxid and the time of the write, which the slot shows.
        let Stat { mzxid, mtime, .. } = self.stamp;
        let stat = Stat {
            czxid: mzxid,
            mzxid,
            pzxid: mzxid,
            ctime: mtime,
            mtime,
            ephemeral_owner: self.session.id().filter(|_| node.mode().is_ephemeral()),
            data_length: length(&node.data),
            ..Stat::default()
        };
        Ok(Created { path, stat })
    }

    /// The result of a write that consisted of `set`.
    pub(crate) async fn stat(mut self, call: &Call, set: Op) -> Result<Stat> {
        match self.all_results(call, &[set]).await?.pop() {
            Some(OpResult::Set(stat)) => Ok(stat),
            _ => Err(misfit()),
        }
    }
}

/// The error for a reply whose results are not of the kinds that the operations should give.
pub(super) fn misfit() -> Error {
    Error::not_sent(ErrorKind::InvalidData, "the reply does not fit the request").in_doubt()
}

fn length(data: &[u8]) -> u32 {
    u32::try_from(data.len()).unwrap_or(u32::MAX)
}

async fn stat(call: &Call, path: &ZPath) -> Result<Option<Stat>> {
    call.fork(call.zk.unpinned()).repeat(|session| session.exists(path)).await
}

/// The sequential nodes with `node`'s parent and prefix that were created at `zxid`, in order.
/// Later nodes have higher numbers, so the search starts at the highest number and stops at the
/// first node that is older than `zxid`.
async fn numbered_at(call: &Call, node: &NewNode, zxid: Zxid) -> Result<Vec<ZPath>> {
    let Some(parent) = node.parent() else { return Ok(Vec::new()) };
    let number =
        |name: &str| name.strip_prefix(node.name()).filter(|n| n.len() == 10)?.parse::<u32>().ok();
    let listed = call.fork(call.zk.unpinned()).repeat(|session| session.children(&parent)).await;
    let mut names = unless(ErrorKind::NoNode, listed)?.map(|it| it.names).unwrap_or_default();
    names.retain(|name| number(name).is_some());
    names.sort_unstable();
    let mut made = Vec::new();
    for newest in names.rchunks(64) {
        let paths = newest.iter().map(|name| parent.child(name)).collect::<Result<Vec<_>>>()?;
        let stats = try_join_all(paths.iter().map(|path| stat(call, path))).await?;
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
