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
    /// Whether the bookie was sent every entry. It may then have any of them.
    is_all_sent: bool,
}

impl Gap {
    /// Whether `entry` is the last of its fragment that belongs on the gap's bookie.
    pub(super) fn ends_fragment(&self, entry: i64, metadata: &LedgerMetadata) -> bool {
        let end = metadata.fragment_end(EntryId::at(entry)).or(metadata.end());
        end.is_some_and(|end| end < metadata.quorum.first_at(self.position, entry + 1))
    }

    fn is_visible(&self, metadata: &LedgerMetadata) -> bool {
        self.ends_fragment(self.last, metadata) || {
            let mut starts = metadata.fragments.iter().rev().map(|it| it.first_entry.wire());
            let start = starts.find(|start| *start <= self.last).unwrap_or(0);
            self.unsent_from <= metadata.quorum.first_at(self.position, start)
        }
    }

    fn needs_edge(&self, metadata: &LedgerMetadata, is_over: bool) -> bool {
        !self.ends_fragment(self.last, metadata) && (is_over || !self.is_visible(metadata))
    }
}

/// The first entry of a gap that the auditor cannot find.
pub(super) fn hidden_from<'a>(
    gaps: impl Iterator<Item = &'a Gap>,
    metadata: &LedgerMetadata,
) -> Option<i64> {
    gaps.filter(|gap| !gap.is_visible(metadata)).map(|gap| gap.first).min()
}

/// The edges that make all gaps visible.
pub(super) fn edges<'a>(
    gaps: impl Iterator<Item = &'a Gap>,
    metadata: &LedgerMetadata,
) -> Vec<i64> {
    gaps.filter(|gap| gap.needs_edge(metadata, false)).map(|gap| gap.last + 1).collect()
}

/// The edges that a writer stores as it goes on. They also end a fragment with each gap that
/// `is_over`. There are none while only gaps that were all sent call for them.
pub(super) fn due_edges<'a>(
    gaps: impl Iterator<Item = &'a Gap>,
    metadata: &LedgerMetadata,
    is_over: impl Fn(&Gap) -> bool,
) -> Vec<i64> {
    let needy: Vec<_> = gaps.filter(|gap| gap.needs_edge(metadata, is_over(gap))).collect();
    if needy.iter().all(|gap| gap.is_all_sent) {
        return Vec::new();
    }
    needy.iter().map(|gap| gap.last + 1).collect()
}

/// The gaps that the metadata may not show yet.
///
/// Java's auditor asks each bookie only for the first and the last entry that it should have of
/// each fragment. So a gap is *visible* if every fragment that it touches
///
/// - ends within the gap; or
/// - starts with an entry that was never sent to the bookie.
///
/// An *edge* is a new fragment with the ensemble of the one before. An edge right after a gap makes
/// it visible, and it stays so if it grows past the edge while the bookie is sent nothing. An edge
/// moves no entry, so unlike a change of ensemble it holds up no acknowledgement.
///
/// If the bookie was sent a fragment's last entry, the first rule rests on order: a bookie that
/// lacks one entry lacks the later ones too. Connections keep that order, but a bookie that is
/// overloaded can refuse an entry and take the next. So a gap that was *all sent* gets no edge of
/// its own accord. It stays within the reach of recovery until it is filled, or has grown by an
/// entry that was never sent. Only a close or another new fragment forces its edge.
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
            Some((true, gap)) if !was_sent => (gap.last, gap.is_all_sent) = (entry, false),
            Some((is_adjacent, gap)) if is_adjacent || is_crowded => {
                (gap.last, gap.unsent_from) = (entry, unsent_from);
                gap.is_all_sent &= was_sent;
            }
            _ => self.0.push(Gap {
                bookie: bookie.clone(),
                position,
                first: entry,
                last: entry,
                unsent_from,
                is_all_sent: was_sent,
            }),
        }
    }

    /// Takes the gaps that are over and can be filled from the front. One that ends a fragment
    /// stays visible meanwhile, and one that was all sent stays within the reach of recovery.
    pub(super) fn take_ready(
        &mut self,
        metadata: &LedgerMetadata,
        is_over: impl Fn(&Gap) -> bool,
    ) -> impl Iterator<Item = Gap> {
        self.0.extract_if(.., move |gap| {
            is_over(gap) && (gap.is_all_sent || gap.ends_fragment(gap.last, metadata))
        })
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
