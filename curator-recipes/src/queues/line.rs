//! The bounded puts of one handle, waiting for their turn.
//!
//! A bounded put counts the queue and then writes, and of several that do so at once only one
//! succeeds. So a handle's puts take turns. The put that has the [`Turn`] takes those that wait behind
//! it along as *riders*, as far as the queue has room. One transaction adds all their items.
//!
//! A put in the line is in one of two states:
//!
//! - *Waiting:* none of its items has been added or is being written.
//! - *Riding:* it is part of a [`Ride`]. If that write is refused, the put waits again in its old
//!   place. Otherwise it leaves the line, and gets the write's result.
//!
//! Invariants:
//!
//! - A ride keeps the turn until its result is known or all its puts have gone. So a put that gets the
//!   turn is not riding, and no put is written twice.
//! - Puts get the turn in their order of arrival, and the riders are the first in the line. So the
//!   items of a handle keep their order.
//! - A ride lasts until the latest deadline of its puts. One that times out before then reports an
//!   unknown outcome. Only puts with similar deadlines share a ride, so that none is sent long after
//!   its own.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, oneshot, watch};
use tokio::task::coop::unconstrained;

use crate::{Bytes, Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// A ride takes no put that would bring it above this many items, or this many bytes of data.
const RIDE_ITEMS: usize = 256;
const RIDE_BYTES: usize = 128 << 10;
/// How far a rider's deadline may be from that of the put that has the turn.
const RIDE_SLACK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Line {
    turn: Arc<tokio::sync::Mutex<()>>,
    puts: Mutex<Puts>,
}

/// By order of arrival. Each has a caller that waits, which bounds their number.
#[derive(Default)]
struct Puts {
    arrivals: u64,
    waiting: BTreeMap<u64, Waiter>,
}

/// What one put adds.
#[derive(Clone)]
pub(super) struct Load {
    /// The start of each item's path. The server appends the sequence number.
    pub(super) stem: ZPath,
    pub(super) nodes: Arc<[Bytes]>,
    pub(super) deadline: Deadline,
}

struct Waiter {
    load: Load,
    /// `Some` while the put is riding.
    seat: Option<Seat>,
    answer: oneshot::Sender<Result<()>>,
}

/// How a put's wait in the line has ended, if it has not failed.
pub(super) enum Waited {
    /// Another put has added its items.
    Added,
    Turn(Turn),
}

/// The right to count the queue and write to it. It ends when all its clones are dropped.
#[derive(Clone)]
pub(super) struct Turn {
    line: Arc<Line>,
    _guard: Arc<OwnedMutexGuard<()>>,
}

/// The puts that travel with the write of the put that has the turn.
pub(super) struct Ride {
    turn: Turn,
    riders: Vec<u64>,
    pub(super) loads: Vec<Load>,
    seats: watch::Sender<()>,
}

/// Each put of a [`Ride`] holds one for as long as it waits for the result.
pub(super) type Seat = watch::Receiver<()>;

/// A put's place in the line, which it leaves when this is dropped.
struct Ticket<'a>(&'a Line, u64);

impl Line {
    /// Waits until the put has the turn, or until another put has written `load`.
    pub(super) async fn wait(self: &Arc<Self>, load: Load) -> Result<Waited> {
        let ((answer, mut answered), deadline) = (oneshot::channel(), load.deadline);
        let ticket = {
            let mut puts = self.puts.lock();
            puts.arrivals += 1;
            let number = puts.arrivals;
            puts.waiting.insert(number, Waiter { load, seat: None, answer });
            Ticket(self, number)
        };
        let added = |answer: Option<Result<()>>| {
            // There is no answer only if a ride was dropped, as when the runtime shuts down.
            let stopped = || Err(Error::new(ErrorKind::Closed, Outcome::Unknown).in_doubt());
            answer.unwrap_or_else(stopped).map(|()| Waited::Added)
        };
        // The put must queue for the turn in the same poll that gave it its number. So tokio must not
        // make a busy task yield here.
        let turn = pin!(deadline.run(self.turn.clone().lock_owned()));
        let guard = match unconstrained(select(&mut answered, turn)).await {
            Either::Left((answer, _)) => return added(answer.ok()),
            Either::Right((guard, _)) => guard,
        };
        match (ticket.leave(), guard) {
            (None, _) => added(answered.try_recv().ok()),
            (Some(Waiter { seat: Some(_), .. }), _) => {
                Err(Error::new(ErrorKind::Timeout, Outcome::Unknown).in_doubt())
            }
            (Some(_), None) => Err(Error::new(ErrorKind::Timeout, Outcome::NotSent)),
            (Some(_), Some(guard)) => {
                Ok(Waited::Turn(Turn { line: self.clone(), _guard: Arc::new(guard) }))
            }
        }
    }
}

impl Ticket<'_> {
    /// `None` if the put has been answered.
    fn leave(&self) -> Option<Waiter> {
        self.0.puts.lock().waiting.remove(&self.1)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Turn {
    /// A ride for `own` and the first puts in the line, which have at most `room` items in all.
    /// `None` if no other put fits.
    pub(super) fn ride(&self, own: &Load, room: usize) -> Option<Ride> {
        let (mut items, mut bytes) = (own.nodes.len(), own.bytes());
        let (mut riders, mut loads) = (Vec::new(), vec![own.clone()]);
        let seats = watch::Sender::new(());
        for (number, waiter) in &mut self.line.puts.lock().waiting {
            (items, bytes) = (items + waiter.load.nodes.len(), bytes + waiter.load.bytes());
            if items > room.min(RIDE_ITEMS) || bytes > RIDE_BYTES || !own.can_take(&waiter.load) {
                break;
            }
            waiter.seat = Some(seats.subscribe());
            riders.push(*number);
            loads.push(waiter.load.clone());
        }
        (!riders.is_empty()).then(|| Ride { turn: self.clone(), riders, loads, seats })
    }
}

impl Ride {
    pub(super) fn seat(&self) -> Seat {
        self.seats.subscribe()
    }

    /// Waits until every put of the ride has been dropped or has timed out.
    pub(super) async fn abandoned(&self) {
        self.seats.closed().await;
    }

    /// Gives the riders the write's result or, if it was refused, lets them wait again.
    pub(super) fn end(mut self, result: &Result<()>) {
        let is_refused = result.as_ref().is_err_and(|error| !error.may_have_written());
        // Answers are sent under this lock, so a put that is no longer in the line has its answer.
        let mut puts = self.turn.line.puts.lock();
        for number in self.riders.drain(..) {
            if is_refused {
                puts.waiting.entry(number).and_modify(|waiter| waiter.seat = None);
            } else if let Some(waiter) = puts.waiting.remove(&number) {
                _ = waiter.answer.send(result.clone());
            }
        }
    }
}

/// A ride that has not ended may have been written, so its riders must not get the turn.
impl Drop for Ride {
    fn drop(&mut self) {
        let mut puts = self.turn.line.puts.lock();
        self.riders.iter().for_each(|number| drop(puts.waiting.remove(number)));
    }
}

impl Load {
    /// Whether the deadlines allow `rider` to share this put's write.
    fn can_take(&self, rider: &Self) -> bool {
        let is_similar = match (self.deadline, rider.deadline) {
            (Deadline::At(one), Deadline::At(other)) => {
                one.max(other) - one.min(other) <= RIDE_SLACK
            }
            (one, other) => one == other,
        };
        is_similar && !self.deadline.min(rider.deadline).has_passed()
    }

    fn bytes(&self) -> usize {
        self.nodes.iter().map(Bytes::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;
    use futures::{FutureExt, poll};

    use super::*;

    fn load(items: usize, deadline: Deadline) -> Load {
        let stem = ZPath::new("/q/queue-").unwrap();
        Load { stem, nodes: vec![Bytes::new(); items].into(), deadline }
    }

    fn in_a_second() -> Deadline {
        Deadline::after(Duration::from_secs(1))
    }

    /// The turn of a new line, and puts of these sizes that wait behind it for a second.
    async fn line_up<const N: usize>(
        sizes: [usize; N],
    ) -> (Turn, [BoxFuture<'static, Result<Waited>>; N]) {
        let (line, deadline) = (Arc::<Line>::default(), in_a_second());
        let Ok(Waited::Turn(turn)) = line.wait(load(1, deadline)).await else { panic!("no turn") };
        let mut puts = sizes.map(|items| {
            let line = line.clone();
            async move { line.wait(load(items, deadline)).await }.boxed()
        });
        for put in &mut puts {
            assert!(poll!(put).is_pending());
        }
        (turn, puts)
    }

    fn failure(waited: Result<Waited>) -> Option<(ErrorKind, bool)> {
        waited.err().map(|error| (error.kind(), error.may_have_written()))
    }

    #[tokio::test(start_paused = true)]
    async fn a_timeout_is_in_doubt_only_for_a_rider_and_no_put_rides_past_another() {
        let (turn, [rider, large, small]) = line_up([2, 3, 1]).await;
        let ride = turn.ride(&load(1, in_a_second()), 5).unwrap();
        assert_eq!(ride.loads.len(), 2);
        drop(turn);
        assert_eq!(failure(rider.await), Some((ErrorKind::Timeout, true)));
        assert_eq!(failure(large.await), Some((ErrorKind::Timeout, false)));
        assert_eq!(failure(small.await), Some((ErrorKind::Timeout, false)));
        assert!(ride.abandoned().now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_put_does_not_ride_with_a_distant_deadline_or_after_its_own() {
        let (turn, _puts) = line_up([1]).await;
        assert!(turn.ride(&load(1, Deadline::Never), 2).is_none());
        assert!(turn.ride(&load(1, Deadline::after(Duration::from_secs(2))), 2).is_none());
        tokio::time::advance(Duration::from_millis(1001)).await;
        assert!(turn.ride(&load(1, Deadline::after(Duration::from_millis(100))), 2).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_rider_gets_the_turn_only_if_its_write_was_refused() {
        let refused = Error::new(ErrorKind::BadVersion, Outcome::Refused);
        for result in
            [Some(Ok(())), Some(Err(refused.clone().in_doubt())), Some(Err(refused)), None]
        {
            let (turn, [mut rider]) = line_up([1]).await;
            let (ride, line) = (turn.ride(&load(1, in_a_second()), 2).unwrap(), turn.line.clone());
            drop(turn);
            assert!(poll!(&mut rider).is_pending());
            match &result {
                Some(result) => ride.end(result),
                None => drop(ride),
            }
            match (result, rider.await) {
                (Some(Ok(())), waited) => assert!(matches!(waited, Ok(Waited::Added))),
                (Some(Err(error)), waited) if !error.may_have_written() => {
                    assert!(matches!(waited, Ok(Waited::Turn(_))));
                }
                (_, waited) => assert!(matches!(failure(waited), Some((_, true)))),
            }
            assert!(line.puts.lock().waiting.is_empty());
        }
    }
}
