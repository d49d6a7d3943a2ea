//! Works out, from the replies on one connection, when the leader last renewed the session.
//!
//! Only the leader expires a session. It does so no sooner than one timeout `T` after it last
//! *heard of* the client. A write that our server forwards to the leader does not count as hearing.
//! Instead, each server notes which of its clients are active. It sends that *report* when it is
//! pinged by the *server above*, which is the next server on its way to the leader, or the leader
//! itself. The server above queues a ping every half tick, which is at least every `T/4`. But any
//! link between servers may delay a message for `syncLimit` ticks.
//!
//! So the proof makes no assumption about how fast the links are. It relies on two facts. Each link
//! keeps its messages in order. And a sync or a commit is a *round trip*: it goes up to the leader,
//! and its reply comes back down. Take any request R that our server has answered.
//!
//! 1. We send a round trip at least `T/4` after that answer. The server above has queued a ping in
//!    the meantime, and the ping comes down ahead of our reply. So when the reply arrives, our
//!    server has queued its report of R.
//! 2. We send another round trip after that reply. It goes up behind the report. So when its reply
//!    arrives, the server above ours has the report.
//!
//! The server above may be an *observer master*: a follower that serves observers. It only notes
//! the report, and passes it on when the leader pings it in turn. A client cannot tell whether
//! there is such a server, so both steps are always taken twice. The last round trip must be a
//! commit, which shows that the session was still alive when the report reached the leader. The
//! leader has then renewed the session, and no earlier than R was sent.
//!
//! A handshake needs no report, because it goes straight to the leader. The first commit after it
//! shows that the leader renewed the session no earlier than the handshake was sent.
//!
//! A commit also shows that no other leader had taken over when the commit was sent. A leader that
//! takes over later gives every session a full timeout again. Servers close their client
//! connections when the leader changes, so all round trips of one proof go to the same leader.
//!
//! The lease then lasts until `0.9 T` after R was sent, or until `T/2` after the commit was sent if
//! that is sooner. Safety needs only the first limit. The second tells holders early when the
//! quorum is lost.
//!
//! # Assumptions
//! - `T` is at least two ticks, which is the servers' default minimum, and all servers have the
//!   same tick and limits.
//! - A leader or an observer master that handles requests also runs its ping timer.
//! - The client's clock and the leader's run at the same rate, to well within a tenth. A virtual
//!   machine whose clock stops while it is frozen breaks this.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;

/// The longest time between two pings from a leader or an observer master. They ping twice a tick,
/// and by default servers grant no session timeout shorter than two ticks.
pub(crate) fn ping_period(timeout: Duration) -> Duration {
    timeout / 4
}

/// When a request was sent, and its position among the requests of its connection.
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
    /// The server that ours believes to be the leader. A sync travels this far.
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
    /// Whether later renewals can arrive before `until`. They cannot if the client has recently
    /// been silent for long, because the leader then has no newer report on its way.
    pub(crate) can_go_on: bool,
}

/// The proof on one connection, as the [module](self) describes it. It does no I/O.
///
/// The pipeline [stamps](Self::stamp) each request that it sends, and passes on each
/// [answer](Self::answered). An answered request starts a [`Report`], which later round trips move
/// through the four [`Step`]s. A report that has taken the last step moves `heard` forward.
///
/// The proof is sound whatever is sent and when. Sending too little only makes leases lapse.
#[derive(Debug)]
pub(crate) struct Proof {
    timeout: Duration,
    next_serial: u64,
    /// The leader has renewed the session at this moment or later, if a commit follows.
    heard: Moment,
    /// Oldest first. At most 64 are started per timeout, and none is kept for longer than a
    /// timeout.
    reports: VecDeque<Report>,
}

/// An answered request, whose report is on its way to the leader.
#[derive(Debug)]
struct Report {
    sent: Moment,
    next: Step,
    /// Only a round trip that was sent at this time and position, or later, takes the next step.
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
        let is_new = |last: &Report| request.at >= last.sent + timeout / 64;
        let at_once = Stamp { at: Moment::default(), serial: self.next_serial };
        let after_a_ping = Stamp { at: now + ping_period(timeout), ..at_once };
        while self.reports.pop_front_if(|report| now > report.sent + timeout).is_some() {}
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
        if self.reports.back().is_none_or(is_new) {
            let next = Step::LeftOurServer;
            self.reports.push_back(Report { sent: request.at, next, from: after_a_ping });
        }
        (reach == Reach::Quorum).then(|| self.renewal(request.at, now))
    }

    fn renewal(&self, sent: Moment, now: Moment) -> Renewal {
        // A tenth of the timeout is kept back, for clocks that run at different rates and for the
        // holder to stop its work. Safety does not need the further limit of half a timeout. That
        // limit tells holders early when the quorum is lost.
        let until = (self.heard + self.timeout * 9 / 10).min(sent + self.timeout / 2);
        // A report needs `T/2` for its steps, and the one before it proves the session for `0.9 T`.
        // So the lease will lapse if nearly `0.4 T` passed between their requests.
        let longest_silence = self.timeout / 3;
        let mut contacts = self.reports.iter().map(|report| report.sent);
        let latest = contacts.try_fold(self.heard, |previous, contact| {
            (contact < previous + longest_silence).then_some(contact)
        });
        let can_go_on = latest.is_some_and(|latest| now < latest + longest_silence);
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
