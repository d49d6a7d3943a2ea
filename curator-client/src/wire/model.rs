//! Tests the lease's `Proof` and the `HeartbeatTimer` against a model of the servers and the
//! network links between them.
//!
//! Times are seconds since the handshake was sent. Every link keeps its order in each direction,
//! and may stall in either.

use std::collections::VecDeque;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use super::heartbeat::{Beat, Due, HeartbeatTimer};
use crate::clock::Moment;
use crate::lease::{Proof, Reach, Schedule, Stamp};

const T: f64 = 8.0;

/// How long each run lasts.
const END: f64 = 4.0 * T;

fn moment(time: f64) -> Moment {
    Moment::default() + Duration::from_secs_f64(time)
}

fn seconds(moment: Moment) -> f64 {
    moment.since(Moment::default()).as_secs_f64()
}

/// One direction of a link.
#[derive(Clone, Debug)]
struct Way {
    latency: f64,
    /// The times at which nothing gets through, as (start, length).
    stalls: Vec<(f64, f64)>,
}

impl Way {
    /// When a message that is sent at `sent` arrives. After a stall, messages arrive in a burst,
    /// but in order.
    fn arrival(&self, sent: f64) -> f64 {
        let begun = self.stalls.iter().filter(|(start, _)| *start <= sent);
        let releases = begun.map(|(start, length)| start + length + (sent - start) / 1000.0);
        releases.fold(sent + self.latency, f64::max)
    }
}

/// A link between two machines. Its *upper* end is the one nearer to the leader, and pings the
/// lower end at regular times.
#[derive(Clone, Debug)]
struct Link {
    up: Way,
    down: Way,
    ping_period: f64,
    first_ping: f64,
}

impl Link {
    /// When the upper end learns that the client is active, if the lower end heard from the client
    /// at `noted`. The lower end reports that only in its answer to the next ping.
    fn reported(&self, noted: f64) -> f64 {
        let queued = (0..).map(|count| (self.first_ping + f64::from(count)) * self.ping_period);
        let ping = queued.map(|at| self.down.arrival(at)).find(|&arrived| arrived > noted);
        self.up.arrival(ping.expect("pings never end"))
    }
}

/// The path from the client to the leader. `servers` has no link if the client's server is the
/// leader, one if it is a follower, and two if it is an observer behind a follower.
#[derive(Clone, Debug)]
struct Ensemble {
    client: Link,
    servers: Vec<Link>,
}

/// What becomes of a request.
struct Journey {
    /// When it gets to the leader, if it goes there.
    at_leader: f64,
    /// When the leader renews the session because of it.
    renews: f64,
    answered: f64,
}

impl Ensemble {
    fn journey(&self, sent: f64, reach: Reach) -> Journey {
        let noted = self.client.up.arrival(sent);
        let path = if reach == Reach::Server { &[][..] } else { &self.servers };
        let at_leader = path.iter().fold(noted, |at, link| link.up.arrival(at));
        let back = path.iter().rfold(at_leader, |at, link| link.down.arrival(at));
        let renews = self.servers.iter().fold(noted, |at, link| link.reported(at));
        Journey { at_leader, renews, answered: self.client.down.arrival(back) }
    }
}

/// A request of the user, which is sent `pause` after the one before it was sent or answered.
#[derive(Clone, Copy, Debug)]
struct Request {
    pause: f64,
    awaits_reply: bool,
    reach: Reach,
}

#[derive(Default)]
struct Run {
    /// The most by which any lease lasted too long. A lease must end within 0.9 `T` of the sending
    /// of the last request that the leader had heard of.
    overreach: f64,
    /// The time left on the lease just before each commit but the first.
    left_before: Vec<f64>,
    /// The time left on the lease just after each commit; zero if no lease would have been granted.
    left_after: Vec<f64>,
    beats: Vec<Beat>,
}

/// Simulates a connection whose user sends `requests`. With `has_timer`, the connection also sends
/// its own pings, syncs and heartbeats. `held` says whether a lease is held.
fn run(ensemble: &Ensemble, requests: &[Request], has_timer: bool, held: bool) -> Run {
    let timeout = Duration::from_secs_f64(T);
    let handshake = ensemble.journey(0.0, Reach::Leader);
    let (mut now, mut renewals) = (handshake.answered, vec![(0.0, handshake.at_leader)]);
    let mut proof = Proof::new(moment(0.0), timeout);
    let mut heartbeats = HeartbeatTimer::new(moment(now), timeout, false);
    let mut unanswered = VecDeque::<(Stamp, Reach, Journey)>::new();
    let (mut run, mut until) = (Run::default(), None);
    let mut requests = requests.iter().peekable();
    let (mut last_sent, mut last_answered) = (now, now);
    while now < END {
        // A server answers in order, so a read waits for the writes before it.
        if let Some((request, reach, journey)) = unanswered.pop_front_if(|it| it.2.answered <= now)
        {
            heartbeats.answered(request, reach, moment(now));
            if let Some(renewal) = proof.answered(request, reach, moment(now)) {
                // Everything that has not reached the leader before this commit may be lost.
                let arrived = renewals.iter().filter(|(_, renews)| *renews <= journey.at_leader);
                let heard = arrived.map(|(sent, _)| *sent).fold(0.0, f64::max);
                let end = seconds(renewal.until);
                run.overreach = run.overreach.max(end - (heard + 0.9 * T));
                run.left_before.extend(until.replace(end).map(|until| until - now));
                run.left_after.push(if renewal.can_go_on { end - now } else { 0.0 });
            }
            continue;
        }
        let schedule = Schedule { now: moment(now), held_until: held.then_some(moment(END)) };
        let due = if has_timer { heartbeats.due(schedule, None) } else { Due::At(moment(END)) };
        let request_due = requests.peek().map_or(END, |request| {
            request.pause + if request.awaits_reply { last_answered } else { last_sent }
        });
        let (reach, beat) = match (requests.next_if(|_| request_due <= now), due) {
            (Some(request), _) => (request.reach, None),
            (None, Due::Send(beat)) => (beat.reach(), Some(beat)),
            (None, Due::At(next)) => {
                let reply = unanswered.front().map_or(END, |it| it.2.answered);
                now = (seconds(next) + 1e-6).min(reply).min(request_due);
                continue;
            }
            (None, Due::GiveUp) => unreachable!("the timer is told of nothing unanswered"),
        };
        // Sending takes a moment, so that no two events of a link have the same time.
        now += 1e-6;
        let (request, journey) = (proof.stamp(moment(now)), ensemble.journey(now, reach));
        heartbeats.sent(request);
        match beat {
            Some(beat) => heartbeats.beat_sent(beat, request),
            None => (last_sent, last_answered) = (now, journey.answered),
        }
        run.beats.extend(beat);
        renewals.push((now, journey.renews));
        unanswered.push_back((request, reach, journey));
    }
    run
}

/// Clusters in which each direction of each link takes up to `latency`, and stalls up to `stalls`
/// times.
fn ensembles(latency: f64, stalls: usize) -> impl Strategy<Value = Ensemble> {
    let stall = (0.0..END, prop_oneof![10 => 0.0..T / 4.0, 1 => 0.0..2.5 * T]);
    let way = (1e-5..latency, vec(stall, 0..=stalls))
        .prop_map(|(latency, stalls)| Way { latency, stalls });
    // The worst case is a timeout of just two ticks.
    let ping_period = prop_oneof![3 => Just(T / 4.0), 1 => T / 40.0..T / 4.0];
    let link = (way.clone(), way, ping_period, 0.0..1.0, any::<bool>()).prop_map(
        |(mut up, down, ping_period, first_ping, takes_turns)| {
            // The worst stall upwards begins just as the pings that were held back arrive.
            if takes_turns {
                up.stalls =
                    down.stalls.iter().map(|(start, length)| (start + length, T / 3.0)).collect();
            }
            Link { up, down, ping_period, first_ping }
        },
    );
    (link.clone(), prop_oneof![vec(link.clone(), 0..=1), vec(link, 2)])
        .prop_map(|(client, servers)| Ensemble { client, servers })
}

/// Up to `most` requests. Most follow the previous one at once or after about one ping period,
/// since those are the timings at which a proof is most likely to be wrong.
fn requests(most: usize) -> impl Strategy<Value = Vec<Request>> {
    let reach = prop::sample::select(&[Reach::Server, Reach::Leader, Reach::Quorum, Reach::Quorum]);
    let pause = prop_oneof![6 => Just(0.0), 3 => 0.2 * T..0.27 * T, 1 => 0.0..T / 2.0];
    let request = (pause, prop::bool::weighted(0.8), reach)
        .prop_map(|(pause, awaits_reply, reach)| Request { pause, awaits_reply, reach });
    vec(request, 0..most)
}

/// The latency of a healthy link. Three links there and back then make a round trip of `T/100`.
const SOUND: f64 = T / 600.0;

proptest! {
    #![proptest_config(curator_test::proptest_config(256))]

    #[test]
    fn a_holders_lease_and_an_idle_sessions_first_lease_stay_long_on_sound_links(
        ensemble in ensembles(SOUND, 0),
        requests in prop_oneof![requests(3), requests(60)],
    ) {
        let holding = run(&ensemble, &requests, true, true);
        prop_assert!(holding.left_before.len() > 24);
        prop_assert!(holding.left_before.iter().all(|&left| left > 0.18 * T));
        let heartbeats = holding.beats.iter().filter(|&&beat| beat == Beat::Heartbeat).count();
        prop_assert!(heartbeats <= 4 * 8 + 1 && holding.beats.len() <= 4 * 16);

        let idle = run(&ensemble, &requests, true, false);
        prop_assert!(idle.left_after.iter().all(|&left| left > T / 6.0));
        prop_assert!(!idle.beats.contains(&Beat::Heartbeat) && idle.beats.len() <= 4 * 16);
    }

    #[test]
    fn a_lease_rides_out_a_stall_of_a_fifth_of_the_timeout(
        mut ensemble in ensembles(SOUND / 10.0, 0),
        stall in (T / 8.0..END, 0.0..T / 5.0),
    ) {
        ensemble.client.down.stalls.push(stall);
        let holding = run(&ensemble, &[], true, true);
        prop_assert!(holding.left_before.iter().all(|&left| left > 0.0));
    }
}

proptest! {
    #![proptest_config(curator_test::proptest_config(3000))]

    #[test]
    fn no_lease_outlasts_the_session_at_the_leader_however_the_links_stall(
        ensemble in prop_oneof![ensembles(T / 1e4, 0), ensembles(T / 1e4, 12), ensembles(T / 100.0, 4)],
        requests in requests(60),
        has_timer in prop::bool::weighted(0.2),
        held in any::<bool>(),
    ) {
        prop_assert!(run(&ensemble, &requests, has_timer, held).overreach < 1e-6);
    }
}
