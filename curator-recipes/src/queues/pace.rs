//! Decides how many items a consumer claims ahead, from how fast it really takes them.
//!
//! A take is *quick* if it is called within four round trips of the previous take's return. A slower
//! consumer gains little from claiming ahead, and would keep items from idle consumers.
//!
//! The depth starts at zero. After eight quick takes in a row, it doubles whenever the consumer had
//! to wait for a claim although the depth was fully used. So it stops growing as soon as the claims
//! arrive in time. A slow take halves it. A claim that was made ahead in vain sets it back to zero.
//!
//! A sharded consumer has a pace for each shard. It takes from its `n` shards in turn, so each shard
//! gets an `n`th of the greatest depth, and counts `n` round trips as one in its time limits.

use std::time::Duration;

use tokio::time::Instant;

const MAX_DEPTH: usize = 32;
const QUICK_TAKES_BEFORE_PREFETCH: u32 = 8;

/// The longest pause between two takes that still counts as quick, given the time of a claim.
fn quick_limit(round_trip: Duration) -> Duration {
    // The lower bound is the resolution of timers. The upper one is for a claim that met an outage.
    4 * round_trip.clamp(Duration::from_millis(1), Duration::from_millis(250))
}

/// How long a claim that took `round_trip` may stay unused: between 100 ms and 1 s.
pub(super) fn hold_limit(round_trip: Duration) -> Duration {
    quick_limit(round_trip).max(Duration::from_millis(100))
}

#[derive(Default)]
pub(super) struct Pace {
    depth: usize,
    /// How many other shards the caller takes from.
    other_shards: u32,
    /// How many takes in a row were quick.
    quick_takes: u32,
    /// Whether `depth` items were claimed ahead when the last take returned.
    was_full: bool,
    /// How long the last claim took.
    round_trip: Duration,
    /// When the last take returned; `None` once the next one has been called.
    returned: Option<Instant>,
}

impl Pace {
    /// How many items may be claimed ahead.
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// How many shards the caller takes from in turn. It is 1 for a queue without shards.
    pub(super) fn shards(&self) -> u32 {
        self.other_shards + 1
    }

    pub(super) fn set_shards(&mut self, shards: usize) {
        self.other_shards = (shards.clamp(1, MAX_DEPTH + 1) - 1) as u32;
        self.depth = self.depth.min(self.max_depth());
    }

    fn max_depth(&self) -> usize {
        MAX_DEPTH / self.shards() as usize
    }

    /// Notes that the consumer asks for an item.
    pub(super) fn note_call(&mut self, now: Instant) {
        let Some(returned) = self.returned.take() else { return };
        if now - returned <= quick_limit(self.round_trip * self.shards()) {
            self.quick_takes = self.quick_takes.saturating_add(1);
        } else {
            (self.depth, self.quick_takes) = (self.depth / 2, 0);
        }
    }

    /// Notes a claim that has succeeded, and whether the consumer had to wait for it.
    pub(super) fn note_claim(&mut self, round_trip: Duration, had_to_wait: bool) {
        self.round_trip = round_trip;
        if had_to_wait && self.was_full && self.quick_takes >= QUICK_TAKES_BEFORE_PREFETCH {
            self.depth = (2 * self.depth).max(1).min(self.max_depth());
        }
    }

    /// Notes how many items are claimed ahead as a take returns.
    pub(super) fn note_filled(&mut self, claimed_ahead: usize) {
        self.was_full = claimed_ahead >= self.depth;
    }

    /// Notes that a take returns an item.
    pub(super) fn note_return(&mut self, now: Instant) {
        self.returned = Some(now);
    }

    /// Stops claiming ahead, until the consumer has again made enough quick takes.
    pub(super) fn start_over(&mut self) {
        (self.depth, self.quick_takes) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: Duration = Duration::from_millis(2);

    /// The depth after each of `count` takes, which come `work` apart. The queue has `free` items.
    fn depths(pace: &mut Pace, count: usize, work: Duration, free: usize) -> Vec<usize> {
        let now = Instant::now();
        let take = |_| {
            pace.note_return(now);
            pace.note_call(now + work);
            pace.note_claim(ROUND_TRIP, work * (pace.depth() as u32) < ROUND_TRIP);
            pace.note_filled(pace.depth().min(free));
            pace.depth()
        };
        (0..count).map(take).collect()
    }

    #[test]
    fn the_depth_is_what_hides_a_round_trip_and_no_more() {
        let settled = |work, free| depths(&mut Pace::default(), 100, work, free)[99];
        assert_eq!(settled(Duration::ZERO, 1000), MAX_DEPTH);
        assert_eq!(settled(ROUND_TRIP / 4, 1000), 4);
        assert_eq!(settled(ROUND_TRIP, 1000), 1);
        assert_eq!(settled(ROUND_TRIP * 5, 1000), 0);
        // An empty queue shows nothing about the depth that the consumer needs.
        assert_eq!(settled(Duration::ZERO, 0), 1);
    }

    #[test]
    fn the_depth_is_earned_by_quick_takes_and_lost_by_slow_ones() {
        let mut pace = Pace::default();
        assert_eq!(depths(&mut pace, 10, Duration::ZERO, 99), [0, 0, 0, 0, 0, 0, 0, 1, 2, 4]);
        assert_eq!(depths(&mut pace, 4, ROUND_TRIP * 5, 99), [2, 1, 0, 0]);
        assert_eq!(depths(&mut pace, 20, Duration::ZERO, 99)[19], MAX_DEPTH);
        pace.start_over();
        assert_eq!(depths(&mut pace, 7, Duration::ZERO, 99), [0; 7]);
    }

    #[test]
    fn shards_share_the_greatest_depth() {
        let mut pace = Pace::default();
        for (shards, most) in [(1, 32), (10, 3), (32, 1), (33, 0), (5000, 0), (2, 16)] {
            pace.set_shards(shards);
            assert!(pace.depth() <= most);
            assert_eq!(depths(&mut pace, 20, Duration::ZERO, 99)[19], most);
        }
    }

    #[test]
    fn an_unused_claim_is_held_for_between_100_ms_and_a_second() {
        let limit = |millis| hold_limit(Duration::from_millis(millis)).as_millis();
        assert_eq!([limit(0), limit(50), limit(60_000)], [100, 200, 1000]);
    }
}
