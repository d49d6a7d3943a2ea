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

/// What the pool remembers of a slot that no request is about to change.
#[derive(Clone, Debug)]
pub(super) struct Idle {
    pub(super) namespace: ZPath,
    /// The path within the namespace.
    pub(super) path: ZPath,
    pub(super) version: i32,
    pub(super) kind: Kind,
}

impl Idle {
    /// Whether no other client sweeps the slot away within `time`.
    pub(super) fn lasts(&self, time: Duration) -> bool {
        !matches!(self.kind, Kind::Own { safe_until } if safe_until < Instant::now() + time)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A node of our own making, which no other client sweeps away before this moment.
    Own { safe_until: Instant },
    /// A node of the caller, which must keep this data.
    Spare(Bytes),
}

/// A slot in use. Unless it is [given back](Self::give_back), dropping it deletes the node, which
/// stops any request that names it and is still on its way. Later writes wait for that, or such a
/// request could land on top of them.
pub(super) struct Slot {
    zk: Curator,
    /// `None` once there is nothing to delete.
    state: Option<Idle>,
    /// How long after its next write the slot must stay.
    keep: Duration,
    /// A moment before that write.
    since: Instant,
}

impl Slot {
    /// Takes `idle` into use, for a call that needs it to stay for `keep`.
    pub(super) fn new(zk: &Curator, idle: Idle, keep: Duration) -> Self {
        let since = Instant::now();
        // Calls with long and short deadlines can take turns at a slot only if its time never shrinks.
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

    /// The operation that moves the slot on from `steps` past its present version.
    pub(super) fn step(&self, steps: i32) -> Op {
        let Idle { path, version, .. } = self.state();
        Op::Set(path.clone(), self.data(), Version::Exactly(version.wrapping_add(steps)))
    }

    /// The request after which no earlier write that names the slot can apply.
    pub(super) fn void(&self) -> Vec<Op> {
        vec![self.step(0), self.step(1)]
    }

    /// Notes the slot's new version, given results that start with those of its own operations.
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

    /// Finds out what became of a write whose reply was lost: the slot's stat if the write was
    /// applied, and `None` if it never will be. Any session can ask, even for a pinned view.
    pub(super) async fn settle(&mut self, call: &Call) -> Result<Option<Stat>> {
        let mut call = call.fork(call.zk.unpinned()).through_read_only();
        let voided = call.repeat(|session| session.multi(self.void())).await;
        if unless(ErrorKind::BadVersion, voided)?.is_some() {
            self.advance(2);
            return Ok(None);
        }
        // The quorum commits a refusal in its turn like any write, so this read is not stale.
        let found = call.repeat(|session| session.get(&self.state().path)).await?;
        let steps = found.stat.version.wrapping_sub(self.state().version);
        if !(1..=2).contains(&steps) || found.data != self.data() {
            let error = Error::new(ErrorKind::BadVersion, Outcome::Refused);
            return Err(error.with_path(self.state().path.clone()));
        }
        self.advance(steps);
        // Another write may have voided a spare node to use it. Were both to go on from this version,
        // each could take the other's step for its own.
        self.state.take_if(|idle| steps == 2 && matches!(idle.kind, Kind::Spare(_)));
        Ok((steps == 1).then_some(found.stat))
    }

    /// Lets another write use the slot. No request that could still change it may be on its way.
    pub(super) fn give_back(mut self) {
        // Version -1 means "any" on the wire, so a slot retires long before its version wraps.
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

/// Deletes a slot of our own in the background. One that we may not delete is left to a sweep.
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

/// For how long from now `call` may ask about its slot.
pub(super) fn time_to_settle(call: &Call) -> Duration {
    let longest = call.zk.config().receipt_lifetime;
    match call.deadline {
        Deadline::At(at) => at.saturating_duration_since(Instant::now()).min(longest),
        Deadline::Never => longest,
    }
}

/// A slot is kept for a session timeout more than one call needs, so that the next can use it as it is.
pub(super) fn time_to_keep(call: &Call) -> Duration {
    time_to_settle(call) + call.zk.client().settings().session_timeout
}
