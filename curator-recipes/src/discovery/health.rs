//! Which instances have been failing.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::ZPath;

/// Says when an instance is *down*: while it has had `errors` errors within the last `window`. A
/// provider does not choose an instance that is down.
#[doc(alias = "DownInstancePolicy")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DownPolicy {
    /// Two by default. Zero counts as one.
    pub errors: usize,
    /// 30 s by default.
    pub window: Duration,
}

impl Default for DownPolicy {
    fn default() -> Self {
        Self { errors: 2, window: Duration::from_secs(30) }
    }
}

/// An instance's path and registration time. An instance that restarts gets a new key, and so
/// starts with no errors.
pub(super) type InstanceKey = (ZPath, i64);

#[derive(Debug)]
pub(super) struct Health {
    policy: DownPolicy,
    /// The times of each instance's latest errors, oldest first.
    errors: HashMap<InstanceKey, VecDeque<Instant>>,
}

impl Health {
    pub(super) fn new(policy: DownPolicy) -> Self {
        Self {
            policy: DownPolicy { errors: policy.errors.max(1), ..policy },
            errors: HashMap::new(),
        }
    }

    /// Records an error, and returns whether the instance has gone down because of it.
    pub(super) fn note_error(&mut self, key: InstanceKey, now: Instant) -> bool {
        let was_down = self.down_for(&key, now).is_some();
        let DownPolicy { errors, window } = self.policy;
        // Old entries are removed only when the map would have to grow, which keeps the average
        // cost constant.
        if self.errors.len() == self.errors.capacity() {
            self.errors.retain(|_, times| times.back().is_some_and(|&last| now - last < window));
        }
        let times = self.errors.entry(key.clone()).or_default();
        times.push_back(now);
        if times.len() > errors {
            times.pop_front();
        }
        !was_down && self.down_for(&key, now).is_some()
    }

    /// How much longer the instance is down if it has no more errors; `None` if it is up.
    pub(super) fn down_for(&self, key: &InstanceKey, now: Instant) -> Option<Duration> {
        let DownPolicy { errors, window } = self.policy;
        let times = self.errors.get(key).filter(|times| times.len() == errors)?;
        window.checked_sub(now - times[0]).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_is_down_while_the_window_holds_enough_errors() {
        let (mut health, key, start) =
            (Health::new(DownPolicy::default()), (ZPath::root(), 0), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!health.note_error(key.clone(), at(0)));
        assert!(!health.note_error(key.clone(), at(31)));
        assert!(health.note_error(key.clone(), at(40)));
        assert_eq!(health.down_for(&key, at(60)), Some(Duration::from_secs(1)));
        assert_eq!(health.down_for(&(ZPath::root(), 1), at(60)), None);
        assert_eq!(health.down_for(&key, at(61)), None);

        for n in 1..1000 {
            health.note_error((ZPath::root(), n), at(60 * n.unsigned_abs()));
        }
        assert!(health.errors.len() < 10);
    }
}
