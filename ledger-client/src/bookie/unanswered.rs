//! The requests that one connection has framed, until their replies come.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::Correlation;

pub(super) struct Open<T> {
    /// What its reply will say.
    pub(super) correlation: Correlation,
    /// Where its frame ends in the stream.
    pub(super) end: u64,
    pub(super) request: T,
}

pub(super) struct Unanswered<T> {
    /// Not a map, as a v2 add has no id, and an entry can be sent again.
    table: HashTable<Open<T>>,
    hasher: DefaultHashBuilder,
}

impl<T> Unanswered<T> {
    pub(super) fn new() -> Self {
        Self { table: HashTable::new(), hasher: DefaultHashBuilder::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Open<T>> {
        self.table.iter()
    }

    pub(super) fn insert(&mut self, open: Open<T>) {
        let hash = |open: &Open<T>| self.hasher.hash_one(open.correlation);
        self.table.insert_unique(hash(&open), open, hash);
    }

    /// Takes the oldest request that a reply can belong to.
    pub(super) fn take(&mut self, correlation: Correlation) -> Option<Open<T>> {
        let hash = self.hasher.hash_one(correlation);
        let alike = self.table.iter_hash(hash).filter(|open| open.correlation == correlation);
        let oldest = alike.map(|open| open.end).min()?;
        Some(self.table.find_entry(hash, |open| open.end == oldest).ok()?.remove().0)
    }

    /// Takes the requests that `is_over` picks, in the order in which they were sent.
    pub(super) fn take_all(&mut self, is_over: impl Fn(&Open<T>) -> bool) -> Vec<Open<T>> {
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
        let mut unanswered = Unanswered::new();
        (0..1000)
            .for_each(|end| unanswered.insert(Open { correlation: add(end), end, request: () }));
        assert!(unanswered.take(Correlation::Id(0)).is_none());
        assert!((0..500).all(|end| unanswered.take(add(end)).unwrap().end == end));
        assert!(unanswered.take_all(|_| true).iter().map(|open| open.end).eq(500..1000));
    }
}
