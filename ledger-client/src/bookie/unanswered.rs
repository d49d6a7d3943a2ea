//! The requests that one connection has framed, until their replies come.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use tokio::time::Instant;

use super::{Correlation, ReplyTo, Tag};

pub(super) struct Open {
    /// What its reply will say.
    pub(super) correlation: Correlation,
    pub(super) reply_to: ReplyTo,
    pub(super) tag: Tag,
    pub(super) at: Instant,
    pub(super) deadline: Instant,
    /// Where its frame ends in the stream.
    pub(super) end: u64,
}

#[derive(Default)]
pub(super) struct Unanswered {
    /// Not a map, as a v2 add has no id, and an entry can be sent again.
    table: HashTable<Open>,
    hasher: DefaultHashBuilder,
}

impl Unanswered {
    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Open> {
        self.table.iter()
    }

    pub(super) fn insert(&mut self, open: Open) {
        let hash = |open: &Open| self.hasher.hash_one(open.correlation);
        self.table.insert_unique(hash(&open), open, hash);
    }

    /// Takes the oldest request that a reply can belong to.
    pub(super) fn take(&mut self, correlation: Correlation) -> Option<Open> {
        let hash = self.hasher.hash_one(correlation);
        let alike = self.table.iter_hash(hash).filter(|open| open.correlation == correlation);
        let oldest = alike.map(|open| open.end).min()?;
        Some(self.table.find_entry(hash, |open| open.end == oldest).ok()?.remove().0)
    }

    /// Takes the requests that `is_over` picks, in the order in which they were sent.
    pub(super) fn take_all(&mut self, is_over: impl Fn(&Open) -> bool) -> Vec<Open> {
        let mut over: Vec<_> = self.table.extract_if(|open| is_over(open)).collect();
        over.sort_unstable_by_key(|open| open.end);
        over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds_of_one_entry_are_answered_in_order() {
        let add = |end: u64| Correlation::Add { ledger: 7, entry: end.cast_signed() % 50 };
        let (mut unanswered, at) = (Unanswered::default(), Instant::now());
        for end in 0..1000 {
            let (reply_to, tag) = (tokio::sync::mpsc::unbounded_channel().0, Tag::Add(0));
            unanswered.insert(Open { correlation: add(end), reply_to, tag, at, deadline: at, end });
        }
        assert!(unanswered.take(Correlation::Id(0)).is_none());
        assert!((0..500).all(|end| unanswered.take(add(end)).unwrap().end == end));
        assert!(unanswered.take_all(|_| true).iter().map(|open| open.end).eq(500..1000));
    }
}
