//! The appends that a writer has taken and not sent yet.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

/// What a waiting append costs to hold, beyond its payload.
const OVERHEAD: usize = 256;

pub(super) struct Waiting<T> {
    /// The entry id, if the caller chose it.
    pub(super) id: Option<i64>,
    pub(super) payload: Bytes,
    pub(super) ticket: T,
    pub(super) called_at: Instant,
}

impl<T> Waiting<T> {
    pub(super) fn may_be(&self, entry: i64) -> bool {
        self.id.is_none_or(|id| id == entry)
    }
}

/// Waiting appends, by entry id if the caller chose it and else by the order of the calls.
///
/// Only appends whose futures were dropped count against the limit. A caller that keeps the futures
/// can see how many are waiting, and limits them itself.
pub(super) struct Backlog<T> {
    /// Each append, with the bytes that it adds to `abandoned`. That is 0 while its future is
    /// alive.
    appends: BTreeMap<i64, (Waiting<T>, usize)>,
    abandoned: usize,
}

impl<T> Backlog<T> {
    pub(super) fn new() -> Self {
        Self { appends: BTreeMap::new(), abandoned: 0 }
    }

    pub(super) fn insert(&mut self, key: i64, append: Waiting<T>) {
        self.appends.insert(key, (append, 0));
    }

    pub(super) fn len(&self) -> usize {
        self.appends.len()
    }

    pub(super) fn contains(&self, key: i64) -> bool {
        self.appends.contains_key(&key)
    }

    pub(super) fn first(&self) -> Option<&Waiting<T>> {
        self.appends.first_key_value().map(|(_, (append, _))| append)
    }

    pub(super) fn pop(&mut self) -> Option<Waiting<T>> {
        let (_, (append, cost)) = self.appends.pop_first()?;
        self.abandoned -= cost;
        Some(append)
    }

    /// The last id in the unbroken run of waiting appends that starts with the id `next`.
    pub(super) fn run_end(&self, next: i64) -> i64 {
        let run = (next..).zip(self.appends.values());
        next - 1 + run.take_while(|(entry, (append, _))| append.may_be(*entry)).count() as i64
    }

    /// Counts the append under `key` as abandoned, if `is_it` recognises its ticket.
    pub(super) fn abandon(&mut self, key: i64, is_it: impl Fn(&T) -> bool) {
        if let Some((append, cost @ 0)) = self.appends.get_mut(&key)
            && is_it(&append.ticket)
        {
            *cost = append.payload.len() + OVERHEAD;
            self.abandoned += *cost;
        }
    }

    pub(super) fn abandoned_bytes(&self) -> usize {
        self.abandoned
    }
}
