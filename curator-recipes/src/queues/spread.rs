//! Keeps the consumers of one queue from all claiming the same item.
//!
//! Consumers do not know about each other. Each estimates how many rivals it has from the races
//! that it loses, and keeps that estimate as its *width*. For each claim it draws a random *ticket*
//! below the width, which picks one of the first free items.
//!
//! There may be fewer free items than the width. A high ticket then also makes the consumer wait
//! for some round trips. During that wait it usually hears that another consumer has claimed the
//! item, and so saves a failed claim.
//!
//! A lost race multiplies the width, and a successful claim shrinks it. With any number of
//! consumers, the width settles where about one claim in five is lost. A consumer that loses no
//! races has a width of one, and takes the first item at once.

use std::time::Duration;

use tokio::time::Instant;

const NARROWEST: f32 = 0.5;
const WIDEST: f32 = 512.0;
const AFTER_A_LOSS: f32 = 4.0;
const AFTER_A_WIN: f32 = 0.7;

/// How often in a row a consumer passes over the same first item before it claims that one.
const MOST_PASSES: u32 = 8;

/// The longest that a consumer leaves a free item to others.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Spread {
    width: f32,
    /// How long the last claim took.
    round_trip: Duration,
    /// The ticket for the next claim, and when it was drawn.
    ticket: Option<(usize, Instant)>,
    /// The item that was first at the last claim, and how often it has been passed over.
    passed: (String, u32),
}

impl Spread {
    pub(super) fn new() -> Self {
        Self {
            width: NARROWEST,
            round_trip: Duration::ZERO,
            ticket: None,
            passed: Default::default(),
        }
    }

    /// Among how many of the first free items the consumer chooses.
    pub(super) fn width(&self) -> usize {
        (self.width as usize).max(1)
    }

    /// When to claim one of `choices` items; `None` if there are none.
    pub(super) fn start(&mut self, choices: usize) -> Option<Instant> {
        if choices == 0 {
            self.ticket = None;
            return None;
        }
        let (ticket, drawn) = self.ticket();
        Some(drawn + (self.round_trip * (ticket / choices) as u32).min(LONGEST_WAIT))
    }

    /// Which of `choices` items to claim now, given the name of the first.
    pub(super) fn choose(&mut self, choices: usize, first: &str) -> usize {
        let index = self.ticket().0 % choices;
        self.ticket = None;
        if self.passed.0 != first {
            self.passed = (first.into(), 0);
        }
        self.passed.1 += 1;
        if self.passed.1 > MOST_PASSES { 0 } else { index }
    }

    fn ticket(&mut self) -> (usize, Instant) {
        let width = self.width();
        *self.ticket.get_or_insert_with(|| (fastrand::usize(..width), Instant::now()))
    }

    /// Notes a claim that has succeeded or has lost a race, and how long it took.
    pub(super) fn note_claim(&mut self, has_won: bool, round_trip: Duration) {
        let factor = if has_won { AFTER_A_WIN } else { AFTER_A_LOSS };
        self.width = (self.width * factor).clamp(NARROWEST, WIDEST);
        // Timers count whole milliseconds.
        self.round_trip = round_trip.max(Duration::from_millis(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn straying_is_bounded_and_ends_when_the_races_do() {
        let mut spread = Spread::new();
        (0..100).for_each(|_| spread.note_claim(false, Duration::from_secs(60)));
        assert_eq!(spread.width(), 512);
        assert!(spread.start(1).unwrap() <= Instant::now() + LONGEST_WAIT);
        let chosen = Vec::from_iter((0..=MOST_PASSES).map(|_| spread.choose(512, "first")));
        assert!(chosen.iter().any(|&index| index > 0) && chosen.last() == Some(&0), "{chosen:?}");

        (0..16).for_each(|_| spread.note_claim(true, Duration::from_secs(60)));
        assert_eq!(spread.width(), 1);
        assert!(spread.start(1).unwrap() <= Instant::now());
    }
}
