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
