//! Which entries of a ledger a bookie should have.

use std::ops::RangeInclusive;

use crate::model::ids::MAX_ENTRY_ID;
use crate::{BookieId, LedgerMetadata, Quorum};

/// One position in the ensemble of one fragment. The bookie at that position should have the
/// place's [entries](Self::entries).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) fragment: usize,
    pub(super) position: usize,
    /// Where the fragment starts.
    pub(super) start: i64,
    /// The fragment's last entry, or `None` while it can still grow. For an empty fragment this is
    /// below `start`.
    pub(super) end: Option<i64>,
    quorum: Quorum,
}

impl Place {
    pub(super) fn holds(self, entry: i64) -> bool {
        self.quorum.replica(entry, self.position).is_some()
    }

    /// The same position, for only some of the fragment.
    pub(super) fn part(self, entries: &RangeInclusive<i64>) -> Self {
        Self { start: *entries.start(), end: Some(*entries.end()), ..self }
    }

    /// The entries that it holds, or would hold if its fragment grew.
    pub(super) fn entries(self) -> impl DoubleEndedIterator<Item = i64> {
        self.entries_up_to(self.end.unwrap_or(MAX_ENTRY_ID))
    }

    pub(super) fn entries_up_to(self, last: i64) -> impl DoubleEndedIterator<Item = i64> {
        (self.start..=last).filter(move |entry| self.holds(*entry))
    }
}

impl LedgerMetadata {
    /// Whether any of `bookies` is in any of the ledger's ensembles.
    pub(super) fn names_any(&self, bookies: &[BookieId]) -> bool {
        !self.places_of(bookies).is_empty()
    }

    pub(super) fn places_of(&self, bookies: &[BookieId]) -> Vec<Place> {
        let mut places = self.places();
        places.retain(|at| bookies.contains(&self.fragments[at.fragment].ensemble[at.position]));
        places
    }

    /// All places, fragment by fragment.
    pub(super) fn places(&self) -> Vec<Place> {
        let mut places = Vec::new();
        for (fragment, run) in self.fragments.iter().enumerate() {
            let (start, quorum) = (run.first_entry.wire(), self.quorum);
            let end = self.fragment_end(run.first_entry).into_iter().chain(self.end()).min();
            let place = |position| Place { fragment, position, start, end, quorum };
            places.extend((0..run.ensemble.len()).map(place));
        }
        places
    }
}
