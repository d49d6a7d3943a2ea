//! Proof that a session cannot have expired yet.
//!
//! Only the leader expires sessions, at least one timeout `T` after it last *heard of* the client.
//! A new leader starts every session's count afresh. So a lease needs two facts.
//!
//! 1. **Our server was part of a working quorum at some moment `s`.** A request that the quorum
//!    committed shows this for the moment at which we sent it. Pings, reads and `sync` do not: a
//!    server that is cut off goes on answering them for `syncLimit` ticks.
//! 2. **The leader had heard of us by then.** A forwarded write does not renew the session. A
//!    follower reports its active clients only when the leader pings it, every half tick, and
//!    servers grant no timeout under two ticks unless told to. So whatever our server had answered
//!    `T/4` before `s` (we allow 0.3 `T`) had been reported, and renewed the session no earlier
//!    than we sent it. The handshake counts at once, since the leader itself validates it.
//!
//! The lease ends 0.9 `T` after the contact of fact 2; the last tenth is for clock drift and for
//! the holder to stop. It also ends `T/2` after `s`, which is usually the earlier of the two, and
//! leaves room for a leader whose pings are late. The first bound is the one that matters after
//! the process was paused: a write can commit just before the leader expires the session.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::SessionEnd;
use crate::clock::Moment;

/// While valid, proves that its session, and so the session's ephemeral nodes, have not expired.
///
/// As long as any lease exists, the session's heartbeat is a request that the quorum must commit,
/// six times per session timeout. The lease lasts at most half a timeout past the last one. A
/// reconnect within that time costs nothing. Once lost, a lease is never valid again.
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
        // The clock is read under the lock, here and in `confirm`, so that a lease which one thread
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
}

#[derive(Debug, Default)]
struct State {
    timeout: Duration,
    until: Moment,
    /// When the last confirmed request of the current connection was sent.
    confirmed: Option<Moment>,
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

    fn heartbeat_due(&self) -> Moment {
        self.confirmed.map_or(Moment::default(), |sent| sent + heartbeat_interval(self.timeout))
    }
}

/// What the connection needs to know to time its heartbeats.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub(crate) now: Moment,
    pub(crate) heartbeat_due: Moment,
    /// When the lease ends, if anybody holds it.
    pub(crate) held_until: Option<Moment>,
}

impl LeaseClock {
    /// A lease, if one with a useful time left can be given without asking the quorum.
    pub(crate) fn grant(self: &Arc<Self>) -> Option<Lease> {
        let mut state = self.state.lock();
        let now = Moment::now();
        // The connection looks for holders when the next heartbeat falls due. Past that moment it
        // has found none, and a first holder would not be served.
        let is_served = state.holders > 0 || now < state.heartbeat_due();
        let is_useful = state.until.since(now) > state.timeout / 4;
        (is_served && is_useful && state.ended.is_none()).then(|| {
            state.holders += 1;
            Lease { clock: self.clone(), term: state.term }
        })
    }

    /// Starts a new connection, whose server may have granted a shorter timeout.
    pub(crate) fn connected(&self, handshake_sent: Moment, timeout: Duration) {
        let mut state = self.state.lock();
        state.timeout = timeout;
        state.until = state.until.min(handshake_sent + timeout / 2);
        state.confirmed = None;
        self.shortened.notify_waiters();
    }

    /// Extends the lease, as the quorum has committed the request that `claim` was made for.
    pub(crate) fn confirm(&self, claim: Claim) {
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.note_any_gap();
            state.until = state.until.max(claim.until);
            state.confirmed = Some(claim.sent);
        }
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let state = self.state.lock();
        let now = Moment::now();
        let held_until = (state.holders > 0 && now < state.until).then_some(state.until);
        Schedule { now, heartbeat_due: state.heartbeat_due(), held_until }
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

/// The time between heartbeats, and between pings on an idle connection.
///
/// A lease of half a timeout thus has a sixth for the next heartbeat to fall due, a sixth for it
/// to be answered, and a sixth to reach another server if it is not.
pub(crate) fn heartbeat_interval(timeout: Duration) -> Duration {
    timeout / 6
}

/// What a request will prove if the quorum commits it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) sent: Moment,
    until: Moment,
}

/// The recent exchanges of one connection, from which follows when the leader heard of us.
#[derive(Debug)]
pub(crate) struct Contacts {
    timeout: Duration,
    /// When we sent the newest request that has had time to be reported.
    reported: Moment,
    /// Requests as (sent, answered), thinned to 64 per timeout.
    unreported: VecDeque<(Moment, Moment)>,
}

impl Contacts {
    pub(crate) fn new(handshake_sent: Moment, timeout: Duration) -> Self {
        Self { timeout, reported: handshake_sent, unreported: VecDeque::new() }
    }

    pub(crate) fn answered(&mut self, sent: Moment, now: Moment) {
        if self.unreported.back().is_none_or(|&(_, last)| now.since(last) >= self.timeout / 64) {
            self.unreported.push_back((sent, now));
        }
    }

    /// The claim of a request that is sent `now` or later.
    pub(crate) fn claim(&mut self, now: Moment) -> Claim {
        while let Some(&(sent, answered)) = self.unreported.front()
            && now.since(answered) >= self.timeout * 3 / 10
        {
            self.reported = self.reported.max(sent);
            self.unreported.pop_front();
        }
        let until = (now + self.timeout / 2).min(self.reported + self.timeout * 9 / 10);
        Claim { sent: now, until }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const T: u64 = 6000;
    const TIMEOUT: Duration = Duration::from_millis(T);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    #[test]
    fn steady_heartbeats_each_claim_half_a_timeout() {
        let mut contacts = Contacts::new(at(0), TIMEOUT);
        for sent in (0..10 * T).step_by(1000) {
            assert_eq!(contacts.claim(at(sent)).until, at(sent + T / 2));
            contacts.answered(at(sent), at(sent + 20));
        }
    }

    #[test]
    fn a_write_after_a_pause_proves_little_until_the_leader_has_heard_of_us() {
        let mut contacts = Contacts::new(at(0), TIMEOUT);
        assert_eq!(contacts.claim(at(5900)).until, at(5400));
        contacts.answered(at(5900), at(5910));
        assert_eq!(contacts.claim(at(7709)).until, at(5400));
        assert_eq!(contacts.claim(at(7710)).until, at(7710 + T / 2));
    }

    #[test]
    fn a_busy_connection_keeps_few_contacts() {
        let mut contacts = Contacts::new(at(0), TIMEOUT);
        for now in 0..3 * T {
            contacts.claim(at(now));
            contacts.answered(at(now), at(now));
            assert!(contacts.unreported.len() <= 20);
        }
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(512))]

        /// The follower is cut off right after it has forwarded the request. Until then it reports
        /// its clients at each ping of the leader.
        #[test]
        fn no_claim_outlasts_the_session_at_the_leader(
            ping_period in 1..=T / 4,
            exchanges in prop::collection::vec((prop_oneof![0..T / 4, 0..T], 0..300u64, 0..900u64), 1..30),
        ) {
            let (mut contacts, mut now) = (Contacts::new(at(0), TIMEOUT), 0);
            let mut reports = vec![0];
            for (idle, way_there, way_back) in exchanges {
                let sent = now + idle;
                let heard = reports.iter().rfind(|&&report| report <= sent).unwrap();
                prop_assert!(contacts.claim(at(sent)).until <= at(heard + T * 9 / 10));
                reports.push((sent + way_there + 1).next_multiple_of(ping_period));
                now = sent + way_there + way_back;
                contacts.answered(at(sent), at(now));
            }
        }
    }

    const HOUR: Duration = Duration::from_secs(3600);

    fn confirm(clock: &LeaseClock) {
        let sent = Moment::now();
        clock.confirm(Claim { sent, until: sent + HOUR / 2 });
    }

    fn confirmed_clock() -> Arc<LeaseClock> {
        let clock = Arc::<LeaseClock>::default();
        clock.connected(Moment::now(), HOUR);
        assert!(clock.grant().is_none(), "a handshake alone proves nothing");
        confirm(&clock);
        clock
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
