//! Proof that a session cannot have expired yet.
//!
//! [`proof`] works out from a connection's replies until when the session is safe. The
//! [`LeaseClock`] keeps that time across connections, and each [`Lease`] reads it.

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

/// While valid, proves that its session, and so the session's ephemeral nodes, have not expired.
///
/// As long as any lease exists, the session has the quorum commit a heartbeat eight times per
/// session timeout. On a sound link a lease has between a quarter and a half of the timeout left.
/// A reconnect within that time costs nothing. Once lost, a lease is never valid again.
///
/// A process can be paused between checking a lease and acting on it. Nor can a lease foresee that
/// somebody closes the session or deletes its nodes.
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
    /// The quorum confirmed nothing in time. The session may or may not be alive.
    #[error("the quorum did not confirm the session in time")]
    Lapsed,
    /// The session has ended.
    #[error(transparent)]
    SessionEnded(SessionEnd),
}

impl Lease {
    /// Whether the session is provably alive now. It reads the clock, so it is right after a pause.
    pub fn is_held(&self) -> bool {
        self.time_left().is_ok()
    }

    /// How long the lease lasts if nothing more is confirmed.
    ///
    /// # Errors
    /// The reason, once the lease is lost.
    pub fn time_left(&self) -> Result<Duration, LeaseLoss> {
        let state = self.clock.state.lock();
        // The clock is read under the lock, here and in `renew`, so that a lease which one thread
        // saw run out cannot be extended by another.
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
        // tokio's timers stand still while the machine sleeps, so none is set for long.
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

/// The time until which one session is provably alive.
#[derive(Debug, Default)]
pub(crate) struct LeaseClock {
    state: Mutex<State>,
    shortened: Notify,
    /// The connection, which may owe a first holder a heartbeat.
    connection: AtomicWaker,
}

#[derive(Debug, Default)]
struct State {
    timeout: Duration,
    until: Moment,
    /// The last one of the current connection.
    renewal: Option<Renewal>,
    /// Rises whenever the proof has had a gap, which makes the loss of older leases final.
    term: u64,
    /// The leases of the current term.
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
    /// A lease, if one with a useful time left can be given without asking the quorum.
    pub(crate) fn grant(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state.lock();
        let now = Moment::now();
        let is_useful = state.until.since(now) > state.timeout / 6
            && state.renewal.is_none_or(|renewal| renewal.can_go_on);
        // Without holders there are no heartbeats, so only a recent commit shows that there still
        // is a quorum to renew the lease.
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

    /// Starts a new connection, whose server may have granted a shorter timeout.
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

/// The time between heartbeats. It is also what a holder keeps in hand to reach another server.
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
