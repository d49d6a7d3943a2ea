//! The copies that bookies lack, and the fragment edges that let Java's auditor find them.
//!
//! When the write quorum is larger than the ack quorum, an entry can be acknowledged although one
//! of its bookies has not stored it. A run of such entries is a *gap*. Java's auditor repairs
//! missing copies, but it asks each bookie only for the first and the last entry that the bookie
//! should have of each fragment. It cannot find a gap in the middle of a fragment.
//!
//! So we store *edges*. An edge starts a new fragment with the same bookies as the one before. It
//! moves no entry, so unlike a change of ensemble it holds up no acknowledgement.
//!
//! Where the edges go depends on what we know about each missing copy:
//!
//! - An *unsent* entry was never sent to the bookie, so the bookie certainly lacks it. If a
//!   fragment starts or ends with an unsent entry, the auditor notices and has the whole fragment
//!   copied. One edge is enough, however long the gap is.
//! - An *uncertain* entry was sent, but the bookie has not said that it stored it. The bookie may
//!   have any subset of these, because an overloaded bookie can refuse one entry and take the next.
//!   Unless its fragment ends with an unsent entry, each uncertain entry must itself be the first
//!   or the last of a fragment. That takes one edge for every two entries.
//!
//! The second kind is costly, so a writer puts those edges off until it closes the ledger or starts
//! a fragment for another reason. That is safe if the writer dies meanwhile. A recovery writes back
//! every entry after the last add confirmed that it finds in the ledger's entries, and the writer
//! keeps that value before the gap. The `Replicator` also keeps such gaps short.
//!
//! A writer puts new edges only into the last fragment. An edge in an earlier one could land among
//! entries that the `Mender` is sending, and part them from the unsent entry that ends their
//! fragment.
//!
//! Edges are never removed, and ZooKeeper limits the size of the metadata. So a ledger with
//! thousands of them gets no more, and its later gaps are only filled, not shown to the auditor.

use std::collections::BTreeSet;

use crate::{BookieId, EntryId, Fragment, LedgerMetadata, Quorum};

/// Beyond this many gaps, nearby ones are joined, so that the list stays short.
const MAX_GAPS: usize = 32;
/// Edges between uncertain entries may grow a ledger's metadata to this size, which is half of what
/// a stock ZooKeeper accepts. If more would be needed, the edges are spaced further apart.
const MAX_BYTES_WITH_SPLITS: usize = 512 << 10;
/// No edge grows a ledger's metadata beyond this size. The rest of what ZooKeeper accepts is kept
/// for changes of ensemble and for the close.
pub(super) const MAX_METADATA_BYTES: usize = 768 << 10;

/// A run of acknowledged entries that one bookie should have, and has not said that it stored.
/// It consists of uncertain entries followed by unsent ones. Either part may be empty.
#[derive(Clone)]
pub(super) struct Gap {
    pub(super) bookie: BookieId,
    pub(super) position: usize,
    pub(super) first: i64,
    pub(super) last: i64,
    /// The entries from here on are unsent.
    unsent_from: i64,
}

impl Gap {
    /// Whether `entry` is the last of its fragment that belongs on the gap's bookie.
    pub(super) fn ends_fragment(&self, entry: i64, metadata: &LedgerMetadata) -> bool {
        let end = metadata.fragment_end(EntryId::at(entry)).or(metadata.end());
        end.is_some_and(|end| end < metadata.quorum.first_at(self.position, entry + 1))
    }

    /// Notes that the bookie has been sent the gap's entries up to `entry`.
    pub(super) fn mark_sent(&mut self, entry: i64) {
        self.unsent_from = self.unsent_from.max(entry + 1);
    }

    fn is_all_uncertain(&self) -> bool {
        self.last < self.unsent_from
    }

    /// Whether the auditor can find the gap. Only its last fragment needs a look, because
    /// [`complete`] has dealt with each earlier one when the next fragment was stored.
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

    /// Adds to `starts`, the first entries of all fragments, until each uncertain entry is at one
    /// end of its fragment or in a fragment that ends with an unsent entry.
    fn split(&self, quorum: Quorum, starts: &mut BTreeSet<i64>) {
        let own_from = |entry| quorum.first_at(self.position, entry);
        let after_unsent = own_from(self.unsent_from) + 1..=own_from(self.last + 1);
        let mut entry = own_from(self.first);
        while entry < self.unsent_from {
            let start = starts.range(..=entry).next_back().copied().unwrap_or(0);
            let next_start = starts.range(entry + 1..).next().copied().unwrap_or(i64::MAX);
            if after_unsent.contains(&next_start) {
                return;
            }
            let next = own_from(entry + 1);
            if own_from(start) < entry && next < next_start {
                starts.insert(entry + 1);
            }
            entry = next;
        }
    }
}

/// The first entry of the earliest gap that the auditor cannot find.
pub(super) fn hidden_from<'a>(
    gaps: impl Iterator<Item = &'a Gap>,
    metadata: &LedgerMetadata,
) -> Option<i64> {
    gaps.filter(|gap| !gap.is_visible(metadata)).map(|gap| gap.first).min()
}

/// The edges that make all gaps visible. They are stored with a close or a change of ensemble,
/// which `metadata` must already show.
pub(super) fn edges<'a>(
    gaps: impl Iterator<Item = &'a Gap> + Clone,
    metadata: &LedgerMetadata,
) -> Vec<i64> {
    let hidden = gaps.clone().filter(|gap| gap.needs_edge(metadata, false));
    complete(hidden.map(|gap| gap.last + 1).collect(), gaps, metadata)
}

/// The edges that a writer should store now, while it goes on writing.
///
/// A gap that `is_over` has stopped growing, and gets an edge at its end so that it stays visible
/// while it is filled. The result is empty if only gaps with no unsent entry need an edge.
pub(super) fn due_edges<'a>(
    gaps: impl Iterator<Item = &'a Gap> + Clone,
    metadata: &LedgerMetadata,
    is_over: impl Fn(&Gap) -> bool,
) -> Vec<i64> {
    let needy = gaps.clone().filter(|gap| gap.needs_edge(metadata, is_over(gap)));
    if needy.clone().all(Gap::is_all_uncertain) {
        return Vec::new();
    }
    complete(needy.map(|gap| gap.last + 1).collect(), gaps, metadata)
}

/// Completes `edges`, as far as the metadata has room, and sorts them.
///
/// Each gap that ends before the new last fragment gets an edge at its end, so that it will never
/// need one later. The uncertain entries of all gaps then get the edges that they need.
fn complete<'a>(
    mut edges: Vec<i64>,
    gaps: impl Iterator<Item = &'a Gap> + Clone,
    metadata: &LedgerMetadata,
) -> Vec<i64> {
    if gaps.clone().next().is_none() {
        return edges;
    }
    let last_start =
        edges.iter().copied().fold(metadata.last_fragment().first_entry.wire(), i64::max);
    let passed = gaps.clone().filter(|gap| {
        metadata.quorum.first_at(gap.position, gap.last + 1) < last_start
            && !gap.ends_fragment(gap.last, metadata)
    });
    edges.extend(passed.map(|gap| gap.last + 1));
    edges.sort_unstable();
    edges.dedup();
    edges.truncate(room_for_fragments(metadata, MAX_METADATA_BYTES));

    let stored = metadata.fragments.iter().map(|fragment| fragment.first_entry.wire());
    let end = metadata.end().map(|end| end + 1);
    let given: BTreeSet<_> = stored.chain(end).chain(edges.iter().copied()).collect();
    let (mut starts, mut count) = (given.clone(), 0);
    // An edge for one bookie can part the uncertain entries of another from its unsent ones.
    while count < starts.len() {
        count = starts.len();
        gaps.clone().for_each(|gap| gap.split(metadata.quorum, &mut starts));
    }
    if given.len() < count
        && let room @ 1.. =
            room_for_fragments(metadata, MAX_BYTES_WITH_SPLITS).saturating_sub(edges.len())
    {
        edges.extend(starts.difference(&given).step_by((count - given.len()).div_ceil(room)));
    }
    edges.sort_unstable();
    edges
}

/// Whether the metadata is too large for any further edge.
pub(super) fn is_full(metadata: &LedgerMetadata) -> bool {
    room_for_fragments(metadata, MAX_METADATA_BYTES) == 0
}

/// How many more fragments the metadata can have without growing beyond `max_bytes`.
fn room_for_fragments(metadata: &LedgerMetadata, max_bytes: usize) -> usize {
    let mut larger = metadata.clone();
    insert_edges(&mut larger, &[i64::from(u32::MAX) << 16]);
    let size = metadata.encode().len();
    max_bytes.saturating_sub(size) / (larger.encode().len() - size).max(1)
}

/// The gaps that have been recorded and not yet handed to the mender.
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
            Some((is_adjacent, gap)) if gap.is_all_uncertain() && (is_adjacent || is_crowded) => {
                (gap.last, gap.unsent_from) = (entry, unsent_from);
            }
            _ => {
                let bookie = bookie.clone();
                self.0.push(Gap { bookie, position, first: entry, last: entry, unsent_from });
            }
        }
    }

    /// Takes the gaps that have stopped growing and are safe to fill from the front.
    ///
    /// A gap that ends a fragment stays visible while it is filled. A gap with no unsent entry
    /// needs no edge first, because a recovery would still write its entries again. If the
    /// metadata `is_full`, no edge will come, so no gap waits for one.
    pub(super) fn take_ready(
        &mut self,
        metadata: &LedgerMetadata,
        is_full: bool,
        is_over: impl Fn(&Gap) -> bool,
    ) -> impl Iterator<Item = Gap> {
        self.0.extract_if(.., move |gap| {
            is_over(gap)
                && (is_full || gap.is_all_uncertain() || gap.ends_fragment(gap.last, metadata))
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Gap> + Clone {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LedgerId, LedgerState};

    #[test]
    fn edges_never_outgrow_what_zookeeper_accepts() {
        let bookies = ["a", "b", "c"].map(|name| name.repeat(60).parse().unwrap());
        let quorum = Quorum::new(3, 3, 2).unwrap();
        let mut metadata = LedgerMetadata::new(LedgerId(1), quorum, bookies.to_vec());
        metadata.state = LedgerState::Closed { last_entry: Some(EntryId(19_999)), length: 0 };
        let mut gaps = Gaps::default();
        (0..20_000).for_each(|entry| gaps.record(quorum, (0, &bookies[0]), entry, true));
        let edges = edges(gaps.iter(), &metadata);
        insert_edges(&mut metadata, &edges);
        let size = metadata.encode().len();
        assert!((MAX_BYTES_WITH_SPLITS / 2..=MAX_BYTES_WITH_SPLITS).contains(&size));
    }
}
