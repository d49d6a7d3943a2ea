//! The copies that bookies lack, and the fragment edges that let Java's auditor find them.

use crate::{BookieId, EntryId, Fragment, LedgerMetadata, Quorum};

/// Beyond so many, the gaps of a bookie are joined, so that the metadata stays small.
const MAX_GAPS: usize = 32;

/// A run of acknowledged entries that one bookie should have, and has not said that it stored.
#[derive(Clone)]
pub(super) struct Gap {
    pub(super) bookie: BookieId,
    pub(super) position: usize,
    pub(super) first: i64,
    pub(super) last: i64,
    /// From here on the entries were never sent to the bookie. It may have the earlier ones.
    unsent_from: i64,
}

impl Gap {
    /// Whether `entry` is the last of its fragment that belongs on the gap's bookie.
    pub(super) fn ends_fragment(&self, entry: i64, metadata: &LedgerMetadata) -> bool {
        let end = metadata.fragment_end(EntryId::at(entry)).or(metadata.end());
        end.is_some_and(|end| end < metadata.quorum.first_at(self.position, entry + 1))
    }

    fn is_visible(&self, metadata: &LedgerMetadata) -> bool {
        let starts = metadata.fragments.iter().rev().map(|fragment| fragment.first_entry.wire());
        let start = starts.into_iter().find(|start| *start <= self.last).unwrap_or(0);
        self.ends_fragment(self.last, metadata)
            || self.unsent_from <= metadata.quorum.first_at(self.position, start)
    }
}

/// The gaps that the metadata may not show yet.
///
/// Java's auditor asks each bookie only for the first and the last entry that it should have of
/// each fragment. So a gap is *visible* if every fragment that it touches
///
/// - ends within the gap. A bookie stores what one connection brings in order, so if it lacks any
///   entry of a gap, then it lacks all later ones of that gap too; or
/// - starts with an entry that was never sent to the bookie.
///
/// An *edge* is a new fragment with the ensemble of the one before. An edge right after a gap makes
/// it visible, and it stays so if it grows past the edge while the bookie is sent nothing. An edge
/// moves no entry, so unlike a change of ensemble it holds up no acknowledgement.
#[derive(Default)]
pub(super) struct Gaps(Vec<Gap>);

impl Gaps {
    /// Notes a missing copy. The entries of one position must come in rising order.
    pub(super) fn record(
        &mut self,
        quorum: Quorum,
        (position, bookie): (usize, &BookieId),
        entry: i64,
        was_sent: bool,
    ) {
        let is_crowded = self.0.len() >= MAX_GAPS;
        let latest = self.0.iter_mut().rfind(|gap| gap.position == position);
        let latest = latest.filter(|gap| gap.bookie == *bookie);
        let unsent_from = entry + i64::from(was_sent);
        match latest.map(|gap| (quorum.first_at(position, gap.last + 1) == entry, gap)) {
            Some((true, gap)) if !was_sent => gap.last = entry,
            Some((is_adjacent, gap)) if is_adjacent || is_crowded => {
                (gap.last, gap.unsent_from) = (entry, unsent_from);
            }
            _ => {
                let bookie = bookie.clone();
                self.0.push(Gap { bookie, position, first: entry, last: entry, unsent_from });
            }
        }
    }

    /// The first entry of a gap that the auditor cannot find.
    pub(super) fn hidden_from(&self, metadata: &LedgerMetadata) -> Option<i64> {
        self.0.iter().filter(|gap| !gap.is_visible(metadata)).map(|gap| gap.first).min()
    }

    /// The edges that make all gaps visible, and end a fragment with each that `is_over`.
    pub(super) fn edges(
        &self,
        metadata: &LedgerMetadata,
        is_over: impl Fn(&Gap) -> bool,
    ) -> Vec<i64> {
        let needs_edge = |gap: &&Gap| {
            !gap.ends_fragment(gap.last, metadata) && (is_over(gap) || !gap.is_visible(metadata))
        };
        self.0.iter().filter(needs_edge).map(|gap| gap.last + 1).collect()
    }

    /// Takes the gaps that are over and end a fragment. They stay visible while they are filled
    /// from the front.
    pub(super) fn take_ready(
        &mut self,
        metadata: &LedgerMetadata,
        is_over: impl Fn(&Gap) -> bool,
    ) -> impl Iterator<Item = Gap> {
        self.0.extract_if(.., move |gap| is_over(gap) && gap.ends_fragment(gap.last, metadata))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Gap> {
        self.0.iter()
    }
}

/// Starts a fragment at each of `edges`, unless one starts there already.
pub(super) fn insert_edges(metadata: &mut LedgerMetadata, edges: &[i64]) {
    let fragments = &mut metadata.fragments;
    for first_entry in edges.iter().copied().map(EntryId::at) {
        if let Err(index @ 1..) = fragments.binary_search_by_key(&first_entry, |it| it.first_entry)
        {
            let ensemble = fragments[index - 1].ensemble.clone();
            fragments.insert(index, Fragment { first_entry, ensemble });
        }
    }
}
