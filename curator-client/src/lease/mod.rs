//! Proof that a session cannot have expired yet.
//!
//! [`proof`] uses the replies on one connection to work out a time before which the session cannot
//! expire. The [`LeaseClock`] keeps that time across connections, and each [`Lease`] reads it.
//! The connection sends the requests that the proof needs by itself. A lease that has run out stays
//! lost, even if the proof resumes.

mod proof;

use std::pin::pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures::task::AtomicWaker;
use parking_lot::Mutex;
pub(crate) use proof::{Proof, Reach, Renewal, Stamp, ping_period};
use tokio::sync::Notify;

use crate::SessionEnd;
use crate::clock::Moment;

/// Proof that a session has not expired, and so that its ephemeral nodes have not expired either.
///
/// # How it works
/// The servers expire a session one timeout after their leader last heard of the client. From the
/// replies that it gets, the client works out a time before which that cannot happen. The lease is
/// valid until then, and each write that the quorum commits can move that time forward.
///
/// While any lease exists, the client sends eight *heartbeats* per session timeout. A heartbeat is
/// a write that changes nothing. On a healthy connection, a lease then always has between a quarter
/// and a half of the timeout left. If the connection breaks and is restored within that time, the
/// lease stays valid.
///
/// # States
/// A lease starts out valid. It is lost when its time runs out or its session ends: see
/// [`LeaseLoss`]. A lost lease never becomes valid again, even if the session turns out to be
/// alive. Ask the session for a new one.
///
/// # Guarantee and limits
/// A lease is lost before the servers can expire its session. So code that stops when its lease is
/// lost has stopped before another process can take over its lock.
///
/// A process can still be paused between checking a lease and acting on it. A lease also cannot
/// foresee that somebody else closes the session or deletes its nodes.
#[derive(Debug)]
#[must_use = "the heartbeats stop when the lease is dropped"]
pub struct Lease {
    clock: Arc<LeaseClock>,
    term: u64,
}

/// Why a [`Lease`] is no longer valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LeaseLoss {
    /// The lease ran out before the quorum confirmed a heartbeat. The session may still be alive.
    #[error("the quorum did not confirm the session in time")]
    Lapsed,
    /// The session has ended.
    #[error(transparent)]
    SessionEnded(SessionEnd),
}

impl Lease {
    /// Whether the session is provably alive now. Each call reads the clock, so the answer is right
    /// even if the process was just paused.
    pub fn is_held(&self) -> bool {
        self.time_left().is_ok()
    }

    /// How long the lease lasts if the quorum confirms no further heartbeat.
    ///
    /// # Errors
    /// The reason, once the lease is lost.
    pub fn time_left(&self) -> Result<Duration, LeaseLoss> {
        let state = self.clock.state.lock();
        // The clock is read under the lock, here and in `renew`. Otherwise one thread could extend
        // a lease that another has already seen run out.
        let now = Moment::now();
        match state.ended {
            _ if state.term != self.term => Err(LeaseLoss::Lapsed),
            Some(end) => Err(LeaseLoss::SessionEnded(end)),
            None if now >= state.until => Err(LeaseLoss::Lapsed),
            None => Ok(state.until.since(now)),
        }
    }

    /// Waits until the lease is lost.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lost(&self) -> LeaseLoss {
        // tokio's timers stop while the machine sleeps, but the lease's clock does not. Short
        // timers let us notice soon after waking that the lease has run out.
        const LONGEST_NAP: Duration = Duration::from_secs(1);
        loop {
            let shortened = pin!(self.clock.shortened.notified());
            match self.time_left() {
                Ok(left) => _ = tokio::time::timeout(left.min(LONGEST_NAP), shortened).await,
                Err(loss) => return loss,
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.clock.state.lock();
        if state.term == self.term {
            state.holders -= 1;
        }
    }
}

/// The time until which one session is provably alive. All leases of the session share it.
///
/// The connection moves that time forward with [`renew`](Self::renew), and [`grant`](Self::grant)
/// hands out leases.
///
/// A *term* is a stretch of time for which the proof has had no gap. Each lease remembers the term
/// in which it was granted, and is valid only in that term.
///
/// # Invariants
/// - A renewal that arrives after `until` has passed starts a new term first. So a lease that has
///   run out stays lost, even if nobody looked at it during the gap.
/// - `until` moves back only when a new connection starts, and `shortened` then wakes whoever waits
///   for a loss.
/// - After the session has ended, nothing is renewed or granted.
#[derive(Debug, Default)]
pub(crate) struct LeaseClock {
    state: Mutex<State>,
    shortened: Notify,
    /// Wakes the connection when the first lease is granted, because a heartbeat may then be due.
    connection: AtomicWaker,
}

#[derive(Debug, Default)]
struct State {
    timeout: Duration,
    until: Moment,
    /// The latest renewal on the current connection.
    renewal: Option<Renewal>,
    /// The number of the current term. It rises whenever the proof has had a gap.
    term: u64,
    /// How many leases of the current term exist.
    holders: usize,
    ended: Option<SessionEnd>,
}

impl State {
    fn note_any_gap(&mut self) -> Moment {
        let now = Moment::now();
        if now >= self.until {
            self.term += 1;
            self.holders = 0;
        }
        now
    }
}

/// What the connection needs to know to time its heartbeats.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub(crate) now: Moment,
    /// When the lease ends, if anybody holds it.
    pub(crate) held_until: Option<Moment>,
}

impl LeaseClock {
    /// A lease, if the present proof lasts long enough for heartbeats to take over. Otherwise the
    /// caller must have the quorum commit a request first.
    pub(crate) fn grant(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state.lock();
        let now = Moment::now();
        let is_useful = state.until.since(now) > state.timeout / 6
            && state.renewal.is_none_or(|renewal| renewal.can_go_on);
        // While nobody holds a lease, no heartbeats are sent, and the quorum could have been lost
        // unnoticed. So the first holder also needs a recent commit.
        let is_recent = |renewal: Renewal| now.since(renewal.sent) < state.timeout / 6;
        let is_first = state.holders == 0;
        if !is_useful || state.ended.is_some() || is_first && !state.renewal.is_some_and(is_recent)
        {
            return None;
        }
        state.holders += 1;
        let lease = Lease { clock: self.clone(), term: state.term };
        drop(state);
        if is_first {
            self.connection.wake();
        }
        Some(lease)
    }

    /// Has `waker` woken when the lease gets its first holder.
    pub(crate) fn wake_when_held(&self, waker: &Waker) {
        self.connection.register(waker);
    }

    /// Notes a new connection. Its server may have granted a shorter timeout, which shortens the
    /// lease.
    pub(crate) fn connected(&self, handshake_sent: Moment, timeout: Duration) {
        let mut state = self.state.lock();
        state.timeout = timeout;
        state.until = state.until.min(handshake_sent + timeout / 2);
        state.renewal = None;
        self.shortened.notify_waiters();
    }

    pub(crate) fn renew(&self, renewal: Renewal) {
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.note_any_gap();
            state.until = state.until.max(renewal.until);
            state.renewal = Some(renewal);
        }
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let state = self.state.lock();
        let now = Moment::now();
        let held_until = (state.holders > 0 && now < state.until).then_some(state.until);
        Schedule { now, held_until }
    }

    pub(crate) fn end(&self, end: SessionEnd) {
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.note_any_gap();
            state.ended = Some(end);
        }
        self.shortened.notify_waiters();
    }
}

/// The time between heartbeats. A holder also leaves a silent server when this much of its lease
/// remains, so that it has time to reach another.
pub(crate) fn heartbeat_interval(timeout: Duration) -> Duration {
    ping_period(timeout) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn confirm(clock: &LeaseClock) {
        let sent = Moment::now();
        clock.renew(Renewal { sent, until: sent + HOUR / 2, can_go_on: true });
    }

    fn confirmed_clock() -> Arc<LeaseClock> {
        let clock = Arc::<LeaseClock>::default();
        clock.connected(Moment::now(), HOUR);
        assert!(clock.grant().is_none(), "a handshake alone proves nothing");
        confirm(&clock);
        clock
    }

    #[test]
    fn no_lease_is_granted_that_is_bound_to_lapse() {
        let (clock, sent) = (confirmed_clock(), Moment::now());
        clock.renew(Renewal { sent, until: sent + HOUR / 2, can_go_on: false });
        assert!(clock.grant().is_none());
    }

    #[test]
    fn a_lapse_is_final_even_if_nobody_saw_it() {
        let clock = confirmed_clock();
        let old = clock.grant().unwrap();
        clock.state.lock().until = Moment::now();
        confirm(&clock);
        assert_eq!(old.time_left(), Err(LeaseLoss::Lapsed));
        assert_eq!(clock.schedule().held_until, None);

        let new = clock.grant().unwrap();
        drop(old);
        assert!(new.is_held() && clock.schedule().held_until.is_some());
        drop(new);
        assert_eq!(clock.schedule().held_until, None);
    }

    #[test]
    fn a_shorter_timeout_shortens_the_lease_and_the_end_of_the_session_ends_it() {
        let clock = confirmed_clock();
        let lease = clock.grant().unwrap();
        clock.connected(Moment::now(), HOUR / 2);
        assert!(lease.time_left().unwrap() <= HOUR / 4);
        clock.end(SessionEnd::Expired);
        confirm(&clock);
        assert_eq!(lease.time_left(), Err(LeaseLoss::SessionEnded(SessionEnd::Expired)));
        assert!(clock.grant().is_none());
    }
}
