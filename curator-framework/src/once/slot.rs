//! One slot, from when a write takes it until it is given back.

use std::time::Duration;

use tokio::time::Instant;

use super::turn::Turn;
use super::{results, sweep};
use crate::call::Call;
use crate::{
    Bytes, Curator, Deadline, Error, ErrorKind, Op, OpResult, Outcome, Result, Stat, Version,
    ZPath, unless,
};

/// A slot whose version we know, and that no request in flight can change.
#[derive(Clone, Debug)]
pub(super) struct Idle {
    pub(super) namespace: ZPath,
    /// The path within the namespace.
    pub(super) path: ZPath,
    pub(super) version: i32,
    pub(super) kind: Kind,
}

impl Idle {
    /// Whether the slot is protected from other clients' sweeps for at least `time` from now.
    pub(super) fn lasts(&self, time: Duration) -> bool {
        !matches!(self.kind, Kind::Own { safe_until } if safe_until < Instant::now() + time)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A node that we created as a slot. No other client deletes it before `safe_until`.
    Own { safe_until: Instant },
    /// One of the caller's own nodes. Each set of the slot must write this same data back.
    Spare(Bytes),
}

/// A slot that one write is using.
///
/// If the write's outcome is known, the slot is [given back](Self::give_back). If it is dropped
/// instead, as when the call is cancelled, its node is deleted, so that any copy of the write still
/// in flight fails. Later exactly-once writes wait for that delete. Otherwise the old copy could be
/// applied after them, and overwrite them.
pub(super) struct Slot {
    zk: Curator,
    /// `None` once there is nothing to delete.
    state: Option<Idle>,
    /// For how long after its next write the slot must be protected from sweeps.
    keep: Duration,
    /// When the slot was taken into use. We count `keep` from here, which errs on the safe side.
    since: Instant,
}

impl Slot {
    /// Takes `idle` into use, for a call that needs it to be protected for `keep`.
    pub(super) fn new(zk: &Curator, idle: Idle, keep: Duration) -> Self {
        let since = Instant::now();
        // Never shorten the protection. If a call with a short deadline did, the next call with a
        // long deadline would have to renew the slot first.
        let keep = match idle.kind {
            Kind::Own { safe_until } => keep.max(safe_until.saturating_duration_since(since)),
            Kind::Spare(_) => keep,
        };
        Self { zk: zk.clone(), state: Some(idle), keep, since }
    }

    fn state(&self) -> &Idle {
        self.state.as_ref().expect("only the end of a slot takes its state")
    }

    /// The slot's path, unless it is a node of the caller.
    pub(super) fn own_path(&self) -> Option<ZPath> {
        matches!(self.state().kind, Kind::Own { .. }).then(|| self.state().path.clone())
    }

    fn data(&self) -> Bytes {
        match &self.state().kind {
            Kind::Own { .. } => sweep::keep_for(self.keep),
            Kind::Spare(data) => data.clone(),
        }
    }

    /// A set of the slot that requires it to be `steps` versions past the one that we know.
    pub(super) fn step(&self, steps: i32) -> Op {
        let Idle { path, version, .. } = self.state();
        Op::Set(path.clone(), self.data(), Version::Exactly(version.wrapping_add(steps)))
    }

    /// The transaction that raises the version by two. Once it succeeds, no earlier write that uses
    /// the slot can be applied.
    pub(super) fn void(&self) -> Vec<Op> {
        vec![self.step(0), self.step(1)]
    }

    /// Notes that one set of the slot succeeded, and returns the slot's `Stat`. The first set among
    /// `results` must be the slot's.
    pub(super) fn note_written(&mut self, results: &[OpResult]) -> Result<Stat> {
        let stat = results.iter().find_map(|result| match result {
            OpResult::Set(stat) => Some(*stat),
            _ => None,
        });
        self.advance(1);
        stat.ok_or_else(results::misfit)
    }

    pub(super) fn advance(&mut self, steps: i32) {
        let safe_until = self.since + self.keep;
        if let Some(state) = &mut self.state {
            state.version = state.version.wrapping_add(steps);
            if let Kind::Own { .. } = state.kind {
                state.kind = Kind::Own { safe_until };
            }
        }
    }

    /// Finds out what became of a write whose reply was lost. Returns the slot's `Stat` if the
    /// write was applied, and `None` if it was not and never will be. It asks in whichever session
    /// is current, even if the write was made on a pinned view.
    pub(super) async fn settle(&mut self, call: &Call) -> Result<Option<Stat>> {
        let mut call = call.fork(call.zk.unpinned()).through_read_only();
        let voided = call.repeat(|session| session.multi(self.void())).await;
        if unless(ErrorKind::BadVersion, voided)?.is_some() {
            self.advance(2);
            return Ok(None);
        }
        // The quorum commits a refused write in order, like any other. So our server is up to date
        // as of the refusal, and this read is not stale.
        let found = call.repeat(|session| session.get(&self.state().path)).await?;
        let steps = found.stat.version.wrapping_sub(self.state().version);
        if !(1..=2).contains(&steps) || found.data != self.data() {
            let error = Error::new(ErrorKind::BadVersion, Outcome::Refused);
            return Err(error.with_path(self.state().path.clone()));
        }
        self.advance(steps);
        // The void that we see on a spare node may be that of another write, which is about to use
        // the node. If both went on from this version, each could mistake the other's set for its
        // own. So we stop using the node.
        self.state.take_if(|idle| steps == 2 && matches!(idle.kind, Kind::Spare(_)));
        Ok((steps == 1).then_some(found.stat))
    }

    /// Returns the slot to the pool. Call this only when no request in flight can still change the
    /// slot.
    pub(super) fn give_back(mut self) {
        // In a request, version -1 means "any". So a slot is deleted long before its version can
        // wrap around.
        if let Some(idle) = self.state.take_if(|idle| (0..1 << 30).contains(&idle.version))
            && let Some(surplus) = self.zk.shared().slots.put(idle)
        {
            delete(&self.zk, surplus, None);
        }
    }

    /// Ends a slot whose node is known not to exist.
    pub(super) fn forget(mut self) {
        self.state = None;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(state) = self.state.take() {
            delete(&self.zk, state, Some(self.zk.shared().slots.join_line()));
        }
    }
}

/// Deletes a slot in the background, unless it is a node of the caller. `turn` is held until that
/// is done. If an ACL forbids the delete, the slot is left for another client to sweep.
pub(super) fn delete(zk: &Curator, Idle { namespace, path, kind, .. }: Idle, turn: Option<Turn>) {
    drop(zk.unpinned().in_namespace(namespace).in_background(|zk| async move {
        let deleted = match kind {
            Kind::Own { .. } => Call::on(&zk).discard(&path).await,
            Kind::Spare(_) => Ok(()),
        };
        if let Some(mut turn) = turn {
            turn.wait().await;
        }
        unless(ErrorKind::Closed, unless(ErrorKind::NoAuth, deleted))
    }));
}

/// For how long from now `call` may still need its slot to find out about a lost reply.
pub(super) fn time_to_settle(call: &Call) -> Duration {
    let longest = call.zk.config().receipt_lifetime;
    match call.deadline {
        Deadline::At(at) => at.saturating_duration_since(Instant::now()).min(longest),
        Deadline::Never => longest,
    }
}

/// For how long to protect a slot that `call` uses. It is a session timeout longer than this call
/// needs, so that a similar call soon afterwards need not renew the slot.
pub(super) fn time_to_keep(call: &Call) -> Duration {
    time_to_settle(call) + call.zk.client().settings().session_timeout
}
