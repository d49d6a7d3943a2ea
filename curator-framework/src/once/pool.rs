//! A client's slots between writes, and the line in which writes wait for one.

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

/// A client has a slot for each write in flight, and keeps this many for later.
const MAX_IDLE: usize = 1024;

#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    pub(super) folders: Folders,
}

#[derive(Default)]
struct State {
    /// The most recently used slot is last.
    idle: VecDeque<Idle>,
    /// Ends with the last [`Turn`].
    line: Option<oneshot::Receiver<()>>,
    is_closed: bool,
}

impl Pool {
    pub(super) fn join_line(&self) -> Turn {
        let (end, ended) = oneshot::channel();
        Turn { previous: self.state.lock().line.replace(ended), _end: end }
    }

    /// Keeps `slot` for later, and returns a slot that there is no more room for.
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
        // Closing does not wait out an outage for this. The next client sweeps them away.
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

/// Queues `ops` behind a step of a slot. `None` means that no slot can be had.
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

    // Getting a slot takes a round trip. The client's own task then sends the writes in the order
    // of their calls, whichever caller is polled first.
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

/// This keeps the deadline in the caller's place. If the caller gave up by itself, it could report
/// that nothing was sent just as this sends.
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

/// Gets a slot that nobody sweeps away before the call's deadline.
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

/// Voids a slot, which also restarts its time. `None` means that it is no longer as we left it.
async fn renew(call: &mut Call, mut slot: Slot) -> Result<Option<Slot>> {
    match call.repeat(|session| session.multi(slot.void())).await {
        Ok(_) => slot.advance(2),
        Err(error) if error.operation().is_some() => return Ok(None),
        Err(error) => return Err(error),
    }
    Ok(Some(slot))
}

/// Makes a slot of the caller's `node`. An earlier write that names the node may still be on its
/// way, so the node is voided first.
async fn borrow(call: &mut Call, node: ZPath, data: Bytes) -> Result<Option<Slot>> {
    let mut refused = None;
    loop {
        let read = call.repeat(|session| session.get(&node)).await;
        let found = unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, read))?.flatten();
        // If the version has not moved since a refusal, the cause was not a race with another write.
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
