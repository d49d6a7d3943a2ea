//! Striping and the quorum arithmetic that safety rests on.

use std::fmt;

use crate::{Error, Result};

/// How a ledger is spread: over how many bookies, with how many copies of each entry, and how
/// many of those must be durable before an append succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quorum {
    ensemble: usize,
    write: usize,
    ack: usize,
}

impl Quorum {
    /// The replicas of an entry are tracked as the bits of a `u64`.
    const MAX_WRITE_QUORUM: usize = 64;

    /// Checks that `ensemble >= write >= ack >= 1`.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidQuorum`] if that does not hold, or if `write` is above 64.
    pub fn new(ensemble: usize, write: usize, ack: usize) -> Result<Self> {
        if ensemble >= write && write >= ack && ack >= 1 && write <= Self::MAX_WRITE_QUORUM {
            Ok(Self { ensemble, write, ack })
        } else {
            Err(Error::InvalidQuorum { ensemble, write, ack })
        }
    }

    /// The number of bookies that the entries are striped over.
    pub fn ensemble_size(self) -> usize {
        self.ensemble
    }

    /// The number of bookies that each entry is sent to.
    pub fn write_quorum(self) -> usize {
        self.write
    }

    /// The number of bookies that must have an entry before it is acknowledged.
    pub fn ack_quorum(self) -> usize {
        self.ack
    }

    /// The positions in the ensemble that hold `entry`, in the order of its replicas.
    pub(crate) fn write_set(self, entry: i64) -> impl Iterator<Item = usize> + Clone {
        let start = self.start(entry);
        (0..self.write).map(move |replica| (start + replica) % self.ensemble)
    }

    /// Which replica of `entry` lies at `position`, if any does.
    pub(crate) fn replica(self, entry: i64, position: usize) -> Option<usize> {
        let replica = (position + self.ensemble - self.start(entry)) % self.ensemble;
        (replica < self.write).then_some(replica)
    }

    /// The first entry from `entry` on that has a replica at `position`.
    pub(crate) fn first_at(self, position: usize, entry: i64) -> i64 {
        let ahead = (position + self.ensemble - self.start(entry)) % self.ensemble;
        entry + (ahead + 1).saturating_sub(self.write) as i64
    }

    fn start(self, entry: i64) -> usize {
        entry.rem_euclid(self.ensemble as i64) as usize
    }

    /// How many consecutive entries a bookie holds, counting from one of which it is `replica`.
    pub(crate) fn run(self, replica: usize) -> usize {
        if self.ensemble == self.write { usize::MAX } else { replica + 1 }
    }

    /// Whether an entry can be acknowledged while one of its bookies lacks it.
    pub(crate) fn allows_gaps(self) -> bool {
        self.write > self.ack
    }

    /// The number of bookies in a write set that can block an entry: without them, the others are
    /// too few to make an ack quorum.
    pub(crate) fn veto(self) -> usize {
        self.write - self.ack + 1
    }

    /// Whether every write set has a veto among the positions for which `answered` holds.
    ///
    /// The test is per write set, not a count over the ensemble: one set with an ack quorum of
    /// unheard bookies could still acknowledge entries.
    pub(crate) fn is_covered(self, answered: impl Fn(usize) -> bool) -> bool {
        (0..self.ensemble as i64).all(|entry| {
            self.write_set(entry).filter(|&position| answered(position)).count() >= self.veto()
        })
    }
}

impl Default for Quorum {
    /// Ensemble 3, write quorum 2, ack quorum 2.
    fn default() -> Self {
        Self { ensemble: 3, write: 2, ack: 2 }
    }
}

impl fmt::Display for Quorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.ensemble, self.write, self.ack)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_shapes_are_refused() {
        for (ensemble, write, ack) in [(2, 3, 2), (3, 2, 3), (3, 2, 0), (0, 0, 0), (70, 65, 2)] {
            assert!(matches!(Quorum::new(ensemble, write, ack), Err(Error::InvalidQuorum { .. })));
        }
    }

    #[test]
    fn striping_stays_right_past_32_bits() {
        let set: Vec<_> = Quorum::default().write_set((1 << 32) + 1).collect();
        assert_eq!(set, [2, 0]);
        assert_eq!(Quorum::default().replica((1 << 32) + 1, 0), Some(1));
        assert_eq!(Quorum::default().replica((1 << 32) + 1, 1), None);
    }

    #[test]
    fn coverage_depends_on_which_bookies_answered() {
        let quorum = Quorum::new(4, 2, 2).unwrap();
        assert!(quorum.is_covered(|position| [0, 2].contains(&position)));
        assert!(!quorum.is_covered(|position| [0, 1].contains(&position)));
        assert!(!Quorum::new(4, 2, 1).unwrap().is_covered(|position| position != 3));
    }
}
