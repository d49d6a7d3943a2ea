//! Works out, from the replies on one connection, when the leader last renewed the session.
//!
//! Only the leader expires a session, at least one timeout `T` after it last *heard of* the client.
//! A forwarded write does not count as hearing. A server notes which of its clients are active, and
//! sends that report upwards only in answer to a ping from above. Pings are queued every half tick,
//! so at least every `T/4`, but any link may then hold them back for `syncLimit` ticks.
//!
//! So the proof does not time the links. It uses their order, and *round trips*: syncs and commits,
//! which go up to the leader and come back down. Take any request R that our server has answered.
//!
//! 1. A round trip is sent `T/4` after that answer. A ping was queued in between, and comes down
//!    ahead of the reply. With the reply we know that our server has queued its report of R.
//! 2. Another round trip is sent after that reply. It goes up behind the report. With its reply we
//!    know that the server above ours has the report.
//!
//! The server above may be an observer master, which only notes the report and waits for a ping
//! itself. A client cannot tell, so both steps are always taken twice. The last round trip must be
//! a commit. That shows that the session was still alive when the report arrived, so the leader
//! renewed it no earlier than R was sent.
//!
//! A handshake goes to the leader at once, so the first commit after it proves it in the same way.
//!
//! A commit also shows that no other leader had taken over when it was sent. A later one starts
//! every session's count afresh. Servers close their connections when the leader changes, so all
//! round trips of one proof go to the same leader.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;

/// The longest time between two pings of a leader or an observer master. They ping twice a tick,
/// and grant no timeout under two ticks unless told to.
pub(crate) fn ping_period(timeout: Duration) -> Duration {
    timeout / 4
}

/// When a request was sent, and its place in the order of the connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub(crate) at: Moment,
    pub(crate) serial: u64,
}

/// How far a request has certainly travelled, given its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Our own server.
    Server,
    /// The server that ours takes for the leader, as a sync does.
    Leader,
    /// A quorum has committed it in a live session.
    Quorum,
}

/// What a commit has proven.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Renewal {
    /// When the commit was sent.
    pub(crate) sent: Moment,
    /// The session cannot expire before this.
    pub(crate) until: Moment,
    /// Whether the next renewals can come in time. After a long silence they cannot.
    pub(crate) can_go_on: bool,
}

/// The proof of one connection. It does no I/O, and is sound whatever is sent and when.
#[derive(Debug)]
pub(crate) struct Proof {
    timeout: Duration,
    next_serial: u64,
    /// The leader has renewed the session at this moment or later, if a commit follows.
    heard: Moment,
    /// Oldest first. There are 64 for each timeout at most, and none is older than one timeout.
    reports: VecDeque<Report>,
}

/// An answered request, whose report is on its way to the leader.
#[derive(Debug)]
struct Report {
    sent: Moment,
    next: Step,
    /// A round trip takes the next step only if it was sent at this time and place, or later.
    from: Stamp,
}

/// What the next round trip will show about a [`Report`].
#[derive(Clone, Copy, Debug)]
enum Step {
    LeftOurServer,
    ReachedMaster,
    LeftMaster,
    ReachedLeader,
}

impl Proof {
    pub(crate) fn new(handshake_sent: Moment, timeout: Duration) -> Self {
        Self { timeout, next_serial: 0, heard: handshake_sent, reports: VecDeque::new() }
    }

    /// Stamps a request that is sent `now` or later.
    pub(crate) fn stamp(&mut self, now: Moment) -> Stamp {
        self.next_serial += 1;
        Stamp { at: now, serial: self.next_serial - 1 }
    }

    /// Notes a reply that had arrived by `now`. Each commit gives a renewal.
    pub(crate) fn answered(
        &mut self,
        request: Stamp,
        reach: Reach,
        now: Moment,
    ) -> Option<Renewal> {
        let timeout = self.timeout;
        let at_once = Stamp { at: Moment::default(), serial: self.next_serial };
        let after_a_ping = Stamp { at: now + ping_period(timeout), ..at_once };
        while self.reports.pop_front_if(|report| now.since(report.sent) > timeout).is_some() {}
        if reach != Reach::Server {
            self.reports.retain_mut(|report| {
                if request.serial < report.from.serial || request.at < report.from.at {
                    return true;
                }
                (report.next, report.from) = match report.next {
                    Step::LeftOurServer => (Step::ReachedMaster, at_once),
                    Step::ReachedMaster => (Step::LeftMaster, after_a_ping),
                    Step::LeftMaster => (Step::ReachedLeader, at_once),
                    Step::ReachedLeader if reach == Reach::Quorum => {
                        self.heard = self.heard.max(report.sent);
                        return false;
                    }
                    Step::ReachedLeader => return true,
                };
                true
            });
        }
        if self.reports.back().is_none_or(|last| request.at.since(last.sent) >= timeout / 64) {
            let next = Step::LeftOurServer;
            self.reports.push_back(Report { sent: request.at, next, from: after_a_ping });
        }
        (reach == Reach::Quorum).then(|| self.renewal(request.at, now))
    }

    fn renewal(&self, sent: Moment, now: Moment) -> Renewal {
        // The last tenth is for clocks that differ in rate, and for the holder to stop. The limit
        // of half a timeout is not needed for safety; it tells holders early of a lost quorum.
        let until = (self.heard + self.timeout * 9 / 10).min(sent + self.timeout / 2);
        // A proof takes `T/2` and lasts `0.9 T`, so it cannot bridge a silence that is near `0.4 T`.
        let contacts = || self.reports.iter().map(|report| report.sent);
        let mut silences = [self.heard].into_iter().chain(contacts()).zip(contacts().chain([now]));
        let can_go_on = silences.all(|(from, to)| to.since(from) < self.timeout / 3);
        Renewal { sent, until, can_go_on }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(8);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    fn exchange(proof: &mut Proof, reach: Reach, millis: u64) -> Option<Renewal> {
        let request = proof.stamp(at(millis));
        proof.answered(request, reach, at(millis))
    }

    #[test]
    fn a_request_counts_after_two_waits_and_four_round_trips() {
        let mut proof = Proof::new(at(0), TIMEOUT);
        exchange(&mut proof, Reach::Server, 1000);
        let untils = [2999, 3000, 3000, 4999, 5000, 5000]
            .map(|millis| exchange(&mut proof, Reach::Quorum, millis).unwrap().until);
        assert_eq!(untils, [6999, 7000, 7000, 7200, 7200, 8200].map(at));
    }

    #[test]
    fn requests_that_were_sent_together_take_one_step() {
        let mut proof = Proof::new(at(0), TIMEOUT);
        exchange(&mut proof, Reach::Server, 1000);
        for millis in [3000, 5000] {
            for request in [(); 4].map(|()| proof.stamp(at(millis))) {
                assert!(
                    proof.answered(request, Reach::Quorum, at(millis)).unwrap().until <= at(7200)
                );
            }
        }
    }

    #[test]
    fn a_write_after_a_pause_proves_little_and_cannot_be_built_on() {
        let mut proof = Proof::new(at(0), TIMEOUT);
        let Renewal { until, can_go_on, .. } = exchange(&mut proof, Reach::Quorum, 4000).unwrap();
        assert_eq!((until, can_go_on), (at(7200), false));
    }

    #[test]
    fn a_busy_connection_keeps_few_reports() {
        let mut proof = Proof::new(at(0), TIMEOUT);
        for now in 0..24_000 {
            exchange(&mut proof, Reach::Server, now);
            assert!(proof.reports.len() <= 65);
        }
    }
}
