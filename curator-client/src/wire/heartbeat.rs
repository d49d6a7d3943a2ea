//! Times the requests that a connection sends by itself, and decides when a silent server is given
//! up.
//!
//! A *ping* keeps the session alive. A *sync* and a *heartbeat* (an empty write) go all the way to
//! the leader, and supply the round trips that prove a lease. [`HeartbeatTimer`] has the details.

use std::time::Duration;

use crate::clock::Moment;
use crate::lease::{Reach, Schedule, Stamp, heartbeat_interval, ping_period};

/// Decides when a connection sends a request of its own, and when it gives up on a silent server.
///
/// It does no I/O. The pipeline tells it what was sent and answered, and asks [`due`](Self::due)
/// what to do next. Safety does not depend on it: a request at the wrong time can make a lease end
/// early, but never late. `T` below is the session timeout.
///
/// # What it sends
///
/// - A *ping* is answered by our own server, and keeps the session alive.
/// - A *sync* goes to the leader and back.
/// - A *heartbeat* is an empty write that the quorum commits. Only a commit extends a lease.
///   Commits cost the servers a disk write, so heartbeats are sent only while a lease is held.
///
/// # Rounds
///
/// The lease's [`Proof`](crate::lease::Proof) shows that the leader has heard of a request. To
/// follow the request one server further up, it needs a wait of one ping period (`T/4`), and then
/// two round trips to the leader, one after the other. A *round* supplies those two trips: a sync,
/// and then a heartbeat if a lease is held or another sync if not. [`Round`] holds its states.
///
/// Rounds go on while no lease is held. The proof then stays up to date, and the first lease after
/// an idle time needs just one commit.
///
/// Two series of rounds are interleaved. Each round starts one ping period after the end of the
/// previous round of its own series, so rounds are about `T/8` apart. The time left on a held lease
/// then stays between `0.4 T` and `0.275 T`, less seven round trips.
#[derive(Debug)]
pub(super) struct HeartbeatTimer {
    timeout: Duration,
    interval: Duration,
    read_only: bool,
    last_sent: Moment,
    pub(super) last_received: Moment,
    round: Round,
    /// The earliest starts of the next two rounds.
    starts: [Moment; 2],
    /// How many of the connection's first rounds are still to come. They start before a ping period
    /// has passed, when syncs cannot advance the proof yet. So each is a single ping or heartbeat.
    early_rounds: u8,
    /// `Some(serial)` while a commit would extend the lease, provided that its request has this
    /// serial number or a later one. Cleared when such a commit is answered.
    wants_commit: Option<u64>,
    heartbeat: Heartbeat,
}

/// The state of the current round. `First` and `Second` wait for the reply to the request with that
/// serial number. In `Between`, the first reply has come and the second request is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Round {
    Resting,
    First(u64),
    Between,
    Second(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heartbeat {
    AllowedFrom(Moment),
    Unanswered(u64),
}

/// A request that the connection sends by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Beat {
    Ping,
    Sync,
    Heartbeat,
}

impl Beat {
    /// How far the request is known to have travelled once it has succeeded.
    pub(super) fn reach(self) -> Reach {
        match self {
            Self::Ping => Reach::Server,
            Self::Sync => Reach::Leader,
            Self::Heartbeat => Reach::Quorum,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    Send(Beat),
    /// The server has been silent for too long.
    GiveUp,
    /// Nothing is due before this moment. Ask again sooner if something is sent or received, or a
    /// lease is taken.
    At(Moment),
}

impl HeartbeatTimer {
    pub(super) fn new(now: Moment, timeout: Duration, read_only: bool) -> Self {
        let interval = heartbeat_interval(timeout).max(Duration::from_millis(1));
        Self {
            timeout,
            interval,
            read_only,
            last_sent: now,
            last_received: now,
            round: Round::Resting,
            starts: [now + interval, now + interval * 2],
            early_rounds: 2,
            wants_commit: (!read_only).then_some(0),
            heartbeat: Heartbeat::AllowedFrom(now),
        }
    }

    /// Notes a request that renews the session at our server.
    pub(super) fn sent(&mut self, request: Stamp) {
        self.last_sent = request.at;
    }

    /// Notes that `request` was sent because `beat` was due.
    pub(super) fn beat_sent(&mut self, beat: Beat, request: Stamp) {
        if beat == Beat::Heartbeat {
            self.heartbeat = Heartbeat::Unanswered(request.serial);
        }
        let is_starting = self.round == Round::Resting && request.at >= self.starts[0];
        if is_starting {
            self.starts[1] = self.starts[1].max(request.at + self.interval);
        }
        if is_starting && beat == Beat::Sync {
            self.round = Round::First(request.serial);
        } else if self.round == Round::Between || is_starting && self.early_rounds > 0 {
            self.round = Round::Second(request.serial);
            self.wants_commit = (!self.read_only).then_some(request.serial);
        }
    }

    /// Notes the reply to `request`, whether it is a success or a refusal.
    pub(super) fn answered(&mut self, request: Stamp, reach: Reach, now: Moment) {
        if reach == Reach::Quorum {
            self.wants_commit.take_if(|from| request.serial >= *from);
        }
        if self.heartbeat == Heartbeat::Unanswered(request.serial) {
            // The pause keeps a server that refuses heartbeats from being flooded with them.
            let pause = if reach == Reach::Quorum { Duration::ZERO } else { self.interval / 4 };
            self.heartbeat = Heartbeat::AllowedFrom(request.at + pause);
        }
        if self.round == Round::First(request.serial) {
            self.round = Round::Between;
        } else if self.round == Round::Second(request.serial) {
            self.round = Round::Resting;
            self.starts = [self.starts[1], now + ping_period(self.timeout)];
            // A read-only server has no leader, so all its rounds are pings.
            self.early_rounds = self.early_rounds.saturating_sub((!self.read_only).into());
        }
    }

    /// What to do now, given when the oldest unanswered request was sent.
    pub(super) fn due(&self, lease: Schedule, oldest_unanswered: Option<Moment>) -> Due {
        // The server counts as silent only while a request waits for its reply. So if our own
        // process was paused, that time is not blamed on the server. We give up after `T/3` of
        // silence, or sooner if a held lease would otherwise end before we could reach another
        // server.
        let give_up = oldest_unanswered.map(|sent| {
            let silent_since = sent.max(self.last_received);
            let spare = lease.held_until.map_or(Duration::MAX, |until| {
                until.since(silent_since).saturating_sub(self.interval)
            });
            silent_since + spare.min(self.timeout / 3).max(self.interval)
        });
        let heartbeat_from = match self.heartbeat {
            Heartbeat::AllowedFrom(from) if lease.held_until.is_some() && !self.read_only => {
                Some(from)
            }
            _ => None,
        };
        let heartbeat_or = |other| match heartbeat_from {
            Some(from) if from <= lease.now => Beat::Heartbeat,
            _ => other,
        };
        let (round_at, round_beat) = match self.round {
            Round::Resting if self.early_rounds > 0 => {
                (Some(self.starts[0]), heartbeat_or(Beat::Ping))
            }
            Round::Resting => (Some(self.starts[0]), Beat::Sync),
            Round::Between => (Some(lease.now), heartbeat_or(Beat::Sync)),
            Round::First(_) | Round::Second(_) => (None, Beat::Sync),
        };
        // While a round waits for the leader, pings keep the session alive at our own server.
        let ping = self.last_sent + self.timeout.max(self.interval * 6) / 6;
        let timers = [
            (give_up, Due::GiveUp),
            (round_at, Due::Send(round_beat)),
            (self.wants_commit.and(heartbeat_from), Due::Send(Beat::Heartbeat)),
            (Some(ping), Due::Send(Beat::Ping)),
        ];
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

    /// Rounds are then a second apart.
    const TIMEOUT: Duration = Duration::from_secs(8);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    fn unheld(now: u64) -> Schedule {
        Schedule { now: at(now), held_until: None }
    }

    fn held(now: u64) -> Schedule {
        Schedule { now: at(now), held_until: Some(at(3200)) }
    }

    /// What is sent within `millis` if every request is answered at once, as far as `reach` says.
    fn beats(
        read_only: bool,
        schedule: impl Fn(u64) -> Schedule,
        reach: impl Fn(Beat) -> Reach,
        millis: u64,
    ) -> Vec<(u64, Beat)> {
        let (mut heartbeats, mut beats) =
            (HeartbeatTimer::new(at(0), TIMEOUT, read_only), Vec::new());
        for now in 0..=millis {
            while let Due::Send(beat) = heartbeats.due(schedule(now), None) {
                let request = Stamp { at: at(now), serial: beats.len() as u64 };
                heartbeats.sent(request);
                heartbeats.beat_sent(beat, request);
                heartbeats.answered(request, reach(beat), at(now));
                beats.push((now, beat));
            }
        }
        beats
    }

    #[test]
    fn a_round_ends_with_a_heartbeat_only_while_a_lease_is_held() {
        use Beat::{Heartbeat, Ping, Sync};
        let idle = [(1000, Ping), (2000, Ping), (3000, Sync), (3000, Sync)];
        assert_eq!(beats(false, unheld, Beat::reach, 3999), idle);
        let holding =
            [(0, Heartbeat), (1000, Heartbeat), (2000, Heartbeat), (3000, Sync), (3000, Heartbeat)];
        assert_eq!(beats(false, held, Beat::reach, 3999), holding);
        assert_eq!(beats(true, held, Beat::reach, 3999), [1000, 2000, 3000].map(|at| (at, Ping)));
    }

    #[test]
    fn a_first_holder_gets_the_commit_that_the_last_round_left_out() {
        let schedule = |now| if now < 3100 { unheld(now) } else { held(now) };
        assert_eq!(beats(false, schedule, Beat::reach, 3999)[4..], [(3100, Beat::Heartbeat)]);
    }

    #[test]
    fn refused_heartbeats_are_paced() {
        let refused = beats(false, held, |_| Reach::Server, 999);
        assert_eq!(refused, [0, 250, 500, 750].map(|at| (at, Beat::Heartbeat)));
    }

    /// When a server that leaves a request of 1000 ms unanswered is given up.
    fn given_up(schedule: fn(u64) -> Schedule) -> Option<u64> {
        let heartbeats = HeartbeatTimer::new(at(0), TIMEOUT, false);
        (1000..8000).find(|&now| heartbeats.due(schedule(now), Some(at(1000))) == Due::GiveUp)
    }

    #[test]
    fn a_silent_server_is_left_while_the_lease_has_time_to_move() {
        assert_eq!(given_up(unheld), Some(3667));
        assert_eq!(given_up(held), Some(2200));
    }

    #[test]
    fn a_pause_of_our_own_is_not_held_against_the_server() {
        let mut heartbeats = HeartbeatTimer::new(at(0), TIMEOUT, false);
        assert_eq!(heartbeats.due(unheld(7000), None), Due::Send(Beat::Ping));
        assert_ne!(heartbeats.due(unheld(7000), Some(at(7000))), Due::GiveUp);
        heartbeats.last_received = at(7001);
        assert_ne!(heartbeats.due(unheld(7010), Some(at(1))), Due::GiveUp);
    }
}
