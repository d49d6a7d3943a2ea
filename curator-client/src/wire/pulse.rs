//! When a connection pings, sends a heartbeat, or is given up.

use std::time::Duration;

use crate::clock::Moment;
use crate::lease::{Schedule, heartbeat_interval};

/// The timing of one connection. It does no I/O.
#[derive(Debug)]
pub(super) struct Pulse {
    interval: Duration,
    pub(super) last_sent: Moment,
    pub(super) last_received: Moment,
    /// The earliest time for the next heartbeat; `None` while one is unanswered or none can work.
    heartbeat_from: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    Heartbeat,
    Ping,
    /// The server has been silent for too long.
    GiveUp,
    /// Nothing before this moment, unless something is sent or received.
    At(Moment),
}

impl Pulse {
    pub(super) fn new(now: Moment, timeout: Duration, read_only: bool) -> Self {
        let interval = heartbeat_interval(timeout).max(Duration::from_millis(1));
        let heartbeat_from = (!read_only).then_some(now);
        Self { interval, last_sent: now, last_received: now, heartbeat_from }
    }

    pub(super) fn heartbeat_sent(&mut self) {
        self.heartbeat_from = None;
    }

    /// The pause keeps a server that refuses heartbeats from being flooded with them.
    pub(super) fn heartbeat_answered(&mut self, sent: Moment) {
        self.heartbeat_from = Some(sent + self.interval / 4);
    }

    /// What to do now, given when the oldest unanswered request was sent.
    pub(super) fn due(&self, lease: Schedule, oldest_unanswered: Option<Moment>) -> Due {
        // Silence counts only while an answer is owed, so a pause of our own is not held against
        // the server. It gets two intervals, or one if the lease would leave no time to move.
        let give_up = oldest_unanswered.map(|sent| {
            let silent_since = sent.max(self.last_received);
            let spare = lease.held_until.map_or(Duration::MAX, |until| {
                until.since(silent_since).saturating_sub(self.interval)
            });
            silent_since + spare.clamp(self.interval, self.interval * 2)
        });
        // While nobody holds the lease, the connection still looks when a heartbeat would be due.
        let heartbeat = self.heartbeat_from.map(|from| from.max(lease.heartbeat_due));
        let heartbeat = heartbeat.filter(|&at| lease.held_until.is_some() || at > lease.now);
        let ping = self.last_sent + self.interval;
        let timers = [(give_up, Due::GiveUp), (heartbeat, Due::Heartbeat), (Some(ping), Due::Ping)];
        let mut next = ping;
        for (at, due) in timers {
            match at {
                Some(at) if at <= lease.now => return due,
                Some(at) => next = next.min(at),
                None => {}
            }
        }
        Due::At(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Heartbeats and pings are then a second apart.
    const TIMEOUT: Duration = Duration::from_secs(6);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    fn unheld(now: u64) -> Schedule {
        Schedule { now: at(now), heartbeat_due: at(0), held_until: None }
    }

    /// A lease whose last confirmed request was sent at 0.
    fn held(now: u64) -> Schedule {
        Schedule { now: at(now), heartbeat_due: at(1000), held_until: Some(at(3000)) }
    }

    #[test]
    fn an_idle_connection_pings_and_one_with_a_lease_sends_heartbeats() {
        let pulse = Pulse::new(at(0), TIMEOUT, false);
        assert_eq!(pulse.due(unheld(999), None), Due::At(at(1000)));
        assert_eq!(pulse.due(unheld(1000), None), Due::Ping);
        assert_eq!(pulse.due(held(1000), None), Due::Heartbeat);
        assert_eq!(Pulse::new(at(0), TIMEOUT, true).due(held(1000), None), Due::Ping);
    }

    #[test]
    fn reads_put_off_a_ping_but_not_the_look_for_a_holder() {
        let mut pulse = Pulse::new(at(0), TIMEOUT, false);
        pulse.last_sent = at(900);
        assert_eq!(pulse.due(unheld(900), None), Due::At(at(1900)));
        assert_eq!(pulse.due(Schedule { held_until: None, ..held(900) }, None), Due::At(at(1000)));
        assert_eq!(pulse.due(held(1000), None), Due::Heartbeat);
    }

    #[test]
    fn refused_heartbeats_are_paced() {
        let mut pulse = Pulse::new(at(0), TIMEOUT, false);
        pulse.last_sent = at(1000);
        pulse.heartbeat_sent();
        assert_eq!(pulse.due(held(1001), Some(at(1000))), Due::At(at(2000)));
        pulse.heartbeat_answered(at(1000));
        assert_eq!(pulse.due(held(1002), None), Due::At(at(1250)));
    }

    /// When a server that leaves a request of 1000 ms unanswered is given up.
    fn given_up(schedule: fn(u64) -> Schedule) -> Option<u64> {
        let pulse = Pulse::new(at(0), TIMEOUT, false);
        (1000..6000).find(|&now| pulse.due(schedule(now), Some(at(1000))) == Due::GiveUp)
    }

    #[test]
    fn a_silent_server_is_left_while_the_lease_has_time_to_move() {
        assert_eq!(given_up(unheld), Some(3000));
        assert_eq!(given_up(held), Some(2000));
    }

    #[test]
    fn a_pause_of_our_own_is_not_held_against_the_server() {
        let mut pulse = Pulse::new(at(0), TIMEOUT, false);
        assert_eq!(pulse.due(unheld(5000), None), Due::Ping);
        pulse.last_sent = at(5000);
        assert_eq!(pulse.due(unheld(5000), Some(at(5000))), Due::At(at(6000)));
        pulse.last_received = at(5001);
        assert_eq!(pulse.due(unheld(5010), Some(at(1))), Due::At(at(6000)));
    }
}
