//! Writes that happen exactly once, even if replies are lost.
//!
//! After a lost reply, we may send a write again only if the server is sure to refuse all copies
//! but one. Reading the tree cannot show that the first copy is gone: it may be waiting in a paused
//! observer or a load balancer, and arrive at any time. So each write is tied to a *write slot*.
//! That is a node which only this client writes to, so the client knows its version `v`.
//!
//! 1. The write is sent as `multi[set(slot, version v), operations…]`. That is still one commit.
//! 2. If the reply is lost, we *void* the slot with `multi[set(slot, v), set(slot, v + 1)]`. If
//!    that succeeds, the write was not applied, and no copy of it can be any more, since they all
//!    name `v`. We then send the write again with the new version.
//! 3. If the void is refused, we read the slot's version. `v + 1` means that the write was applied.
//!    `v + 2` means that an earlier void, whose reply was lost too, was applied.
//! 4. If the slot is gone or has any other version, the outcome is unknown, and nothing is sent
//!    again.
//!
//! # Invariants
//!
//! - A slot serves one write at a time. It is used again only when no request in flight can change
//!   it.
//! - A slot's name is never used twice. So deleting a slot also stops every copy of its write.
//! - Clocks decide only when another client may delete an old slot. A wrong clock can make an
//!   outcome unknown, but never wrong.
//!
//! # Files
//!
//! `slot` has the steps above, and `pool` keeps slots between writes. `turn` keeps waiting writes
//! in order. `receipts` and `folders` decide where slots live, and `acl` who may change them.
//! `sweep` deletes the slots of dead clients. `results` rebuilds the results of a reply that was
//! lost.

mod acl;
mod folders;
mod pool;
mod receipts;
mod results;
mod slot;
mod sweep;
mod turn;

pub(crate) use pool::Pool;
pub use receipts::Receipts;
use slot::Slot;

use crate::call::Call;
use crate::{Bytes, ErrorKind, Op, OpResult, Result, Session, Stat, ZPath};

/// Where one write may get its slot.
#[derive(Clone, Debug)]
pub(crate) struct Once {
    pub(crate) receipts: Receipts,
    /// A fallback: one of the caller's own nodes, with its data. It serves as the slot if no slot
    /// can be created in any folder.
    pub(crate) spare: Option<(ZPath, Bytes)>,
    /// What happens if there is no slot: `true` fails with `Unsupported`, and `false` sends a plain
    /// write.
    pub(crate) needs_slot: bool,
}

impl Once {
    /// Uses the `chosen` place for slots or, if there is none, the default for a write to `path`.
    pub(crate) fn new(chosen: Option<Receipts>, path: &ZPath) -> Self {
        Self {
            receipts: chosen.unwrap_or_else(|| Receipts::above(path)),
            spare: None,
            needs_slot: false,
        }
    }

    /// The node below which the slot of `op` must not be kept. For a sequential create this is the
    /// parent, since other clients take every child there for a queue item or a lock's contender.
    pub(crate) fn anchor(op: &Op) -> ZPath {
        match op {
            Op::Create(node) if node.mode().is_sequential() => node.parent(),
            _ => None,
        }
        .unwrap_or_else(|| op.path().clone())
    }
}

/// A write that was applied exactly once.
pub(crate) struct Commit {
    /// The session that the applied copy was sent in.
    pub(crate) session: Session,
    /// The slot's `Stat` after the write. Its `mzxid` and `mtime` are those of the write.
    stamp: Stat,
    /// The server's results; `None` if the reply was lost.
    results: Option<Vec<OpResult>>,
}

impl Call {
    /// Applies `ops` exactly once. `None` means that no slot can be had, and nothing was sent.
    pub(crate) async fn once(&mut self, ops: &[Op], once: &Once) -> Result<Option<Commit>> {
        loop {
            // A request that creates a slot may fail with an unknown outcome. The caller's write
            // was not sent then, so `settled` removes that doubt from the error.
            let begun = pool::begin(self, ops, once).await;
            let Some((slot, session, reply)) = begun.map_err(|it| self.qualify(it.settled()))?
            else {
                return Ok(None);
            };
            self.open_slot = slot.own_path();
            let reply = reply.until(self.deadline).await;
            let outcome = self.conclude(slot, reply).await?;
            self.open_slot = None;
            match outcome {
                Attempt::Applied { stamp, results } => {
                    return Ok(Some(Commit { session, stamp, results }));
                }
                Attempt::NotApplied(error) => self.pause(&session, error).await?,
                Attempt::SlotRefused => {}
            }
        }
    }

    /// As [`once`](Self::once), for a single operation. Also returns `None` if `once` is `None`.
    pub(crate) async fn once_if(&mut self, op: &Op, once: Option<&Once>) -> Result<Option<Commit>> {
        let Some(once) = once else { return Ok(None) };
        let commit = self.once(std::slice::from_ref(op), once).await;
        commit.map_err(|error| match error.path() {
            Some(_) => error.with_operation(None),
            None => error.with_path(op.path().clone()),
        })
    }

    /// Works out what one attempt did. An error means that this cannot be known.
    async fn conclude(&self, mut slot: Slot, reply: Result<Vec<OpResult>>) -> Result<Attempt> {
        let attempt = match reply {
            Ok(mut results) => {
                let stamp = slot.note_written(&results)?;
                Attempt::Applied { stamp, results: Some(results.split_off(1)) }
            }
            Err(error) if error.may_have_written() => match slot.settle(self).await {
                Ok(Some(stamp)) => Attempt::Applied { stamp, results: None },
                Ok(None) => Attempt::NotApplied(error.settled()),
                Err(cause) if matches!(cause.kind(), ErrorKind::Timeout | ErrorKind::Closed) => {
                    return Err(error.recast(cause.kind()));
                }
                Err(cause) => return Err(error.with_source(cause)),
            },
            // Operation 0 is the slot's, so somebody has deleted or changed the slot. Drop it, and
            // try again with another.
            Err(error) if error.operation() == Some(0) && !error.kind().is_outage() => {
                return Ok(Attempt::SlotRefused);
            }
            Err(error) => {
                let index = error.operation().and_then(|index| index.checked_sub(1));
                Attempt::NotApplied(error.with_operation(index))
            }
        };
        slot.give_back();
        Ok(attempt)
    }
}

enum Attempt {
    Applied {
        stamp: Stat,
        results: Option<Vec<OpResult>>,
    },
    /// It was not applied, and never will be.
    NotApplied(crate::Error),
    SlotRefused,
}
