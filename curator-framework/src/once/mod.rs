//! Writes that happen exactly once, even if replies are lost.
//!
//! A write is sent again only if the server is sure to refuse all but one copy. Nothing in the tree
//! can show that a lost request is dead: it may wait in a paused observer, or behind a virtual
//! address, and arrive at any time. So each write is tied to a *slot*, a node that this client alone
//! writes to, and whose version it knows.
//!
//! 1. The write is `multi[set(slot, version v), operations…]`, which is one commit.
//! 2. If its reply is lost, we *void* the slot with `multi[set(slot, v), set(slot, v + 1)]`. Once
//!    that succeeds, no copy of the write can apply, and we send the write again.
//! 3. If the void is refused, the slot's version says why: `v + 1` means that the write was
//!    applied, and `v + 2` that an earlier void was.
//! 4. If the slot is gone or says anything else, the outcome is unknown, and nothing is sent again.
//!
//! A slot is never made twice under one name, so deleting it also stops every copy. Clocks decide
//! only when a slot may be swept away, which can make an outcome unknown but never wrong.
//!
//! `slot` has those steps, `pool` keeps the slots between writes, `folders` decides where they live,
//! `acl` who may touch them, `sweep` removes those of dead clients, and `results` rebuilds a reply
//! that was lost.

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
    /// A node of the caller, with its data, that serves as the slot if no folder takes one.
    pub(crate) spare: Option<(ZPath, Bytes)>,
    /// Whether the write fails with `Unsupported` if there is no slot, or is sent as a plain one.
    pub(crate) needs_slot: bool,
}

impl Once {
    /// The slots for a write to `path`, unless the caller has chosen others.
    pub(crate) fn new(chosen: Option<Receipts>, path: &ZPath) -> Self {
        Self {
            receipts: chosen.unwrap_or_else(|| Receipts::above(path)),
            spare: None,
            needs_slot: false,
        }
    }

    /// The node below which the slot of `op` must not go. Peers take every child in a folder of
    /// numbered nodes for one of them.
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
    /// The slot as the write left it. Its `mzxid` and `mtime` are those of the write.
    stamp: Stat,
    /// The server's results; `None` if the reply was lost.
    results: Option<Vec<OpResult>>,
}

impl Call {
    /// Applies `ops` exactly once. `None` means that no slot can be had, and nothing was sent.
    pub(crate) async fn once(&mut self, ops: &[Op], once: &Once) -> Result<Option<Commit>> {
        loop {
            // Whatever became of the requests that make a slot, they were not the caller's write.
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

    /// As [`once`](Self::once), for a builder of one operation. `None` also if `once` is.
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
            // Somebody has swept or changed the slot. Dropping it makes way for another.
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
