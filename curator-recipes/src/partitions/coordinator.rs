//! The coordinator: a task that runs in one elected worker and keeps the plan balanced.
//!
//! # How it works
//! The coordinator caches the `group` node and its children. Whenever they change, it computes a
//! new plan from the stored one, and writes the shares that differ.
//!
//! A worker with a restart grace has a persistent `kept-` node as well as its ephemeral `live-`
//! node. While only the `kept-` node exists, the worker keeps its share. When the grace has passed,
//! the coordinator deletes that node, and the share goes to the other workers. The grace is timed
//! from when this coordinator first saw the worker missing.
//!
//! # Invariants
//! - The plan is only advice, because locks decide who owns a partition. So the plan may be written
//!   in several transactions, and a coordinator that is replaced halfway does no harm.
//! - Every write is guarded by the coordinator's leadership, so none can be applied after its
//!   successor has read the plan.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::Instant;

use super::Partitioner;
use super::balance::{Plan, balance};
use super::layout::{self, KEPT, LIVE, Member, PartitionSet, Share};
use crate::cache::{Cache, Snapshot, Status};
use crate::leader::{LeaderLatch, Leadership};
use crate::locks::escape_key;
use crate::{Deadline, ErrorKind, Result, Zxid, unless};

/// How many bytes of the plan one transaction writes, unless a single share is larger.
const BATCH_BYTES: usize = 128 << 10;

/// Runs for election, and coordinates whenever elected, until the client closes.
pub(super) async fn stand_for_election(partitioner: &Partitioner) -> Result<Infallible> {
    let Partitioner { zk, layout } = partitioner;
    let (latch, mut outage) =
        (LeaderLatch::new(zk, layout.root.child("coordinator")?)?, zk.outage());
    let mut reported = None;
    loop {
        let term = async {
            let term = latch.lead().await?;
            term.run_fallible(Coordinator::run(partitioner, &term)).await
        };
        let Err(error) = term.await;
        let kind = error.kind();
        let is_routine =
            kind.is_outage() || matches!(kind, ErrorKind::GuardLost | ErrorKind::Closed);
        if !is_routine && reported.replace(kind) != Some(kind) {
            zk.report_background_error(error);
        }
        outage.pause().await?;
    }
}

struct Coordinator<'a> {
    partitioner: &'a Partitioner,
    term: &'a Leadership,
    /// The plan as it is stored.
    plan: Plan,
    /// When we stop waiting for each worker that may be restarting.
    awaited: BTreeMap<String, Instant>,
}

impl<'a> Coordinator<'a> {
    async fn run(partitioner: &'a Partitioner, term: &'a Leadership) -> Result<Infallible> {
        let group = Cache::tree(&partitioner.zk, &partitioner.layout.group).max_depth(1).await?;
        let mut this = Self { partitioner, term, plan: Plan::new(), awaited: BTreeMap::new() };
        this.load_plan().await?;
        let mut seen = group.snapshot();
        loop {
            if this.forget_expired(&seen).await? {
                seen = group.catch_up().await?;
            }
            this.adjust(&seen).await?;
            let next_expiry = this.awaited.values().min().map_or(Deadline::Never, |&at| at.into());
            let old = versions(&seen);
            let is_new = |now: &Snapshot| now.status() == Status::InSync && versions(now) != old;
            let changed = group.wait_until(next_expiry, is_new).await;
            seen = unless(ErrorKind::Timeout, changed)?.unwrap_or_else(|| group.snapshot());
        }
    }

    async fn load_plan(&mut self) -> Result<()> {
        let Partitioner { zk, layout } = self.partitioner;
        let listed = unless(ErrorKind::NoNode, zk.children(&layout.plan).await)?;
        let workers = listed.map(|listed| listed.names).unwrap_or_default();
        let paths = workers.iter().map(|it| layout.plan.child(it)).collect::<Result<Vec<_>>>()?;
        for (worker, node) in workers.into_iter().zip(zk.get_many(paths).await?) {
            self.plan.insert(worker, layout::read_share(&node?.data));
        }
        Ok(())
    }

    async fn adjust(&mut self, group: &Snapshot) -> Result<()> {
        let weights = self.weights(group);
        let stored = group.get(&self.partitioner.layout.group);
        let set = PartitionSet::read(stored.map_or(&[][..], |it| it.value()))?;
        let partitions: Share = set.into_names().iter().map(escape_key).collect();
        let plan = balance(&partitions, &weights, &self.plan);
        self.store(plan).await
    }

    /// The weight of each worker that should have a share: the live workers, and those that are
    /// still within their restart grace. It also brings `awaited` up to date.
    fn weights(&mut self, group: &Snapshot) -> BTreeMap<String, u32> {
        const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
        let members = |kind| {
            group.iter().filter_map(move |node| {
                let member: Member = serde_json::from_slice(node.value()).ok()?;
                Some((node.path().name().strip_prefix(kind)?.to_owned(), member))
            })
        };
        let mut weights: BTreeMap<_, _> =
            members(LIVE).map(|(name, it)| (name, it.weight)).collect();
        let known = std::mem::take(&mut self.awaited);
        for (name, member) in members(KEPT) {
            weights.entry(name).or_insert_with_key(|name| {
                let from_now = || Instant::now() + Duration::from_millis(member.grace).min(LONGEST);
                let until = known.get(name).copied().unwrap_or_else(from_now);
                self.awaited.insert(name.clone(), until);
                member.weight
            });
        }
        weights
    }

    /// Deletes the `kept-` nodes of the workers whose restart grace has passed. Returns whether
    /// there were any such workers.
    async fn forget_expired(&mut self, group: &Snapshot) -> Result<bool> {
        let (layout, now) = (&self.partitioner.layout, Instant::now());
        let expired: Vec<_> = self.awaited.extract_if(.., |_, until| *until <= now).collect();
        for (name, _) in &expired {
            let is_back = group.get(layout.member(LIVE, name)?).is_some();
            if let Some(kept) = group.get(layout.member(KEPT, name)?).filter(|_| !is_back) {
                // A worker that comes back writes to its node. The version check then makes this
                // deletion fail.
                let forget = self.term.transaction().delete_if(kept.path(), kept.stat().version);
                unless(ErrorKind::BadVersion, unless(ErrorKind::NoNode, forget.commit().await))?;
            }
        }
        Ok(!expired.is_empty())
    }

    /// Writes the shares that differ from the stored ones.
    async fn store(&mut self, plan: Plan) -> Result<()> {
        let folder = &self.partitioner.layout.plan;
        let gone = self.plan.keys().filter(|it| !plan.contains_key(*it)).map(|it| (it, None));
        let changed = plan.iter().filter(|&(worker, share)| self.plan.get(worker) != Some(share));
        let changes: Vec<_> = gone.chain(changed.map(|(it, share)| (it, Some(share)))).collect();
        let (mut batch, mut bytes) = (self.term.transaction(), 0);
        for (worker, share) in changes {
            let (path, data) = (folder.child(worker)?, share.map(layout::write_share));
            let size = path.len() + data.as_ref().map_or(0, |data| data.len()) + 256;
            if bytes > 0 && bytes + size > BATCH_BYTES {
                batch.commit().await?;
                (batch, bytes) = (self.term.transaction(), 0);
            }
            bytes += size;
            batch = match data {
                Some(data) => batch.create_or_set(path, data),
                None => batch.delete(path),
            };
        }
        if bytes > 0 {
            batch.commit().await?;
        }
        self.plan = plan;
        Ok(())
    }
}

/// The zxid of each node's last write. The result changes whenever a node is created, deleted or
/// written to.
fn versions(group: &Snapshot) -> Vec<Zxid> {
    group.iter().map(|node| node.stat().mzxid).collect()
}
