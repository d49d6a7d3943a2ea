//! Keeps a client's idle write slots, and hands one to each exactly-once write.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::join;
use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::Once;
use super::folders::{self, Folders, Place};
use super::slot::{self, Idle, Kind, Slot, time_to_keep, time_to_settle};
use super::turn::Turn;
use crate::call::Call;
use crate::{
    Bytes, ConnectionState, Curator, Deadline, Error, ErrorKind, Op, OpResult, Outcome, Reply,
    Result, Session, Version, ZPath, unless,
};

/// The most idle slots to keep for later writes. Slots in use do not count.
const MAX_IDLE: usize = 1024;

/// The idle slots of one client, and the line of writes that wait for a slot.
///
/// If an idle slot fits and nobody is waiting, [`begin`] sends the write at once. Otherwise the
/// write takes a [`Turn`] at the end of the line. It gets a slot in the background, and is sent
/// when all earlier turns have ended. That keeps exactly-once writes in the order of their calls.
#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    pub(super) folders: Folders,
}

#[derive(Default)]
struct State {
    /// The most recently used slot is last.
    idle: VecDeque<Idle>,
    /// Resolves when the newest [`Turn`] is dropped, which means that the line is empty.
    line: Option<oneshot::Receiver<()>>,
    is_closed: bool,
}

impl Pool {
    pub(super) fn join_line(&self) -> Turn {
        let (end, ended) = oneshot::channel();
        Turn { previous: self.state.lock().line.replace(ended), _end: end }
    }

    /// Keeps `slot` for later. If the pool is full or closed, returns its oldest slot for the
    /// caller to delete.
    pub(super) fn put(&self, slot: Idle) -> Option<Idle> {
        let mut state = self.state.lock();
        state.idle.push_back(slot);
        let is_full = state.is_closed || state.idle.len() > MAX_IDLE;
        state.idle.pop_front_if(|_| is_full)
    }

    fn take(&self, is_wanted: impl FnMut(&Idle) -> bool) -> Option<Idle> {
        let idle = &mut self.state.lock().idle;
        idle.iter().rposition(is_wanted).and_then(|index| idle.remove(index))
    }

    fn is_anyone_waiting(&self) -> bool {
        let line = &mut self.state.lock().line;
        line.take_if(|last| last.try_recv() != Err(TryRecvError::Empty));
        line.is_some()
    }

    /// Deletes the slots as the client closes, and the folders that it made if they are now empty.
    pub(crate) async fn close(&self, zk: &Curator) {
        let idle = {
            let mut state = self.state.lock();
            state.is_closed = true;
            std::mem::take(&mut state.idle)
        };
        // Without a connection the slots are left, so that closing stays quick. Another client
        // sweeps them.
        if zk.connection_state().is_some_and(ConnectionState::is_connected) {
            idle.into_iter().for_each(|idle| slot::delete(zk, idle, None));
            let session = zk.client().session().with_namespace(&ZPath::root());
            let made = self.folders.take_made();
            let deletes = made.iter().map(|folder| session.delete(folder, Version::Exactly(0)));
            Deadline::after(Duration::from_secs(1)).run(futures::future::join_all(deletes)).await;
        }
    }
}

/// A write that has been queued with its slot.
pub(super) type Begun = (Slot, Session, Reply<Vec<OpResult>>);

/// Queues one transaction: a set of a slot, and then `ops`. `None` means that no slot can be had.
pub(super) async fn begin(call: &Call, ops: &[Op], once: &Once) -> Result<Option<Begun>> {
    call.session()?;
    let (zk, pool) = (&call.zk, &call.zk.shared().slots);
    if !pool.is_anyone_waiting() {
        let place = pool.folders.place(zk.namespace(), once);
        let needed = time_to_settle(call);
        let serves = |idle: &Idle| place.serves(zk.namespace(), once, idle);
        if let Some(idle) = pool.take(|idle| serves(idle) && idle.lasts(needed)) {
            return Ok(Some(send(zk, Slot::new(zk, idle, time_to_keep(call)), ops)));
        }
        if matches!(place, Place::Nowhere) && !pool.state.lock().idle.iter().any(serves) {
            return Ok(None);
        }
    }

    // Getting a slot takes a round trip. The rest runs on the client's background task, so that
    // writes are sent in the order of their calls, whichever caller is polled first.
    let mut turn = pool.join_line();
    let (done, begun) = oneshot::channel();
    let (ops, once) = (ops.to_vec(), once.clone());
    drop(zk.in_background(|zk| {
        let call = call.fork(zk);
        async move {
            send_in_turn(call, &ops, &once, &mut turn, done).await;
            turn.wait().await;
            Ok(())
        }
    }));
    begun.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Closed, Outcome::NotSent)))
}

/// Gets a slot, waits for `turn`, and queues the write.
///
/// The deadline is enforced here and not by the caller. If the caller timed out on its own, it
/// could report "not sent" at the very moment when this function sends the write.
async fn send_in_turn(
    mut call: Call,
    ops: &[Op],
    once: &Once,
    turn: &mut Turn,
    mut done: oneshot::Sender<Result<Option<Begun>>>,
) {
    let deadline = call.deadline;
    let ready = join(obtain(&mut call, once), deadline.run(turn.wait()));
    let (slot, turn) = tokio::select! {
        biased;
        () = done.closed() => return,
        ready = ready => ready,
    };
    let slot = slot.and_then(|slot| match turn {
        Some(()) => Ok(slot),
        None => Err(Error::new(ErrorKind::Timeout, Outcome::NotSent)),
    });
    _ = done.send(slot.map(|slot| slot.map(|slot| send(&call.zk, slot, ops))));
}

fn send(zk: &Curator, slot: Slot, ops: &[Op]) -> Begun {
    let session = zk.session();
    let reply = session.multi([slot.step(0)].into_iter().chain(ops.iter().cloned()).collect());
    (slot, session, reply)
}

/// Gets a slot that no other client will delete before the call's deadline.
async fn obtain(call: &mut Call, once: &Once) -> Result<Option<Slot>> {
    let zk = call.zk.clone();
    let pool = &zk.shared().slots;
    loop {
        let place = pool.folders.place(zk.namespace(), once);
        if let Some(idle) = pool.take(|idle| place.serves(zk.namespace(), once, idle)) {
            let is_fit = idle.lasts(time_to_settle(call));
            let slot = Slot::new(&zk, idle, time_to_keep(call));
            match if is_fit { Some(slot) } else { renew(call, slot).await? } {
                Some(slot) => return Ok(Some(slot)),
                None => continue,
            }
        }
        let slot = match place {
            Place::Folder(folder) => folders::make_slot(call, &folder).await?,
            Place::Spare(node, data) => return borrow(call, node, data).await,
            Place::Nowhere => return Ok(None),
        };
        if slot.is_some() {
            return Ok(slot);
        }
    }
}

/// Voids a slot. As that writes to it, the time for which it is protected starts again. `None`
/// means that somebody else has changed or deleted the slot.
async fn renew(call: &mut Call, mut slot: Slot) -> Result<Option<Slot>> {
    match call.repeat(|session| session.multi(slot.void())).await {
        Ok(_) => slot.advance(2),
        Err(error) if error.operation().is_some() => return Ok(None),
        Err(error) => return Err(error),
    }
    Ok(Some(slot))
}

/// Uses the caller's own `node` as a slot. An earlier write that used the node may still be in
/// flight, so the node is voided first.
async fn borrow(call: &mut Call, node: ZPath, data: Bytes) -> Result<Option<Slot>> {
    let mut refused = None;
    loop {
        let read = call.repeat(|session| session.get(&node)).await;
        let found = unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, read))?.flatten();
        // If the void was refused and the version is still the same, we did not lose a race with
        // another write. Trying again would fail in the same way, so we give up.
        let Some(found) = found.filter(|it| it.data == data && Some(it.stat.version) != refused)
        else {
            return Ok(None);
        };
        let (namespace, version) = (call.zk.namespace().clone(), found.stat.version);
        let idle = Idle { namespace, path: node.clone(), version, kind: Kind::Spare(data.clone()) };
        if let Some(slot) = renew(call, Slot::new(&call.zk, idle, Duration::ZERO)).await? {
            return Ok(Some(slot));
        }
        refused = Some(version);
    }
}
