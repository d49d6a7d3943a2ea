//! Decides from a handle's earlier waits whether [looking ahead](super::look_ahead) is worth it.

use std::time::Duration;

use parking_lot::Mutex;

/// A lock counts as busy if a contender had to wait for it, but for less than this.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// If a read can be faster than this, as on loopback, the extra requests of looking ahead take more
/// time than the round trip that they save.
const SLOW_READ: Duration = Duration::from_micros(300);

/// What a lock's handle and its clones have seen while they waited. Safety does not depend on it.
#[derive(Debug, Default)]
pub(super) struct Pace(Mutex<Times>);

#[derive(Debug, Default)]
struct Times {
    last_wait: Option<Duration>,
    /// The fastest read shows the network's delay, without the time that others spent in queues.
    fastest_read: Option<Duration>,
}

impl Pace {
    pub(super) fn note_wait(&self, took: Duration) {
        self.0.lock().last_wait = Some(took);
    }

    pub(super) fn note_read(&self, took: Duration) {
        let fastest = &mut self.0.lock().fastest_read;
        *fastest = Some(fastest.map_or(took, |fastest| fastest.min(took)));
    }

    pub(super) fn favours_looking_ahead(&self) -> bool {
        let times = self.0.lock();
        times.last_wait.is_some_and(|wait| wait < SHORT_WAIT)
            && times.fastest_read.is_some_and(|read| read >= SLOW_READ)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_waits_over_a_slow_link_favour_looking_ahead() {
        let pace = Pace::default();
        pace.note_read(SLOW_READ);
        assert!(!pace.favours_looking_ahead());
        for (wait, expected) in [(SHORT_WAIT, false), (SHORT_WAIT / 2, true)] {
            pace.note_wait(wait);
            assert_eq!(pace.favours_looking_ahead(), expected);
        }
        pace.note_read(SLOW_READ / 2);
        pace.note_read(SLOW_READ * 2);
        assert!(!pace.favours_looking_ahead());
    }
}
