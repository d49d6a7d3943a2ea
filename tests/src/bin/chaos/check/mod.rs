//! The checker: a pure function from a history to the rules that it breaks.

mod aftermath;
mod data;
mod holders;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use self::aftermath::{living, stalled};
use crate::history::{Event, Record, Time, Verdict, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rule {
    /// An exclusive holder overlaps with no other.
    Exclusion,
    /// A semaphore's holders have no more permits than there are.
    Permits,
    /// Each exclusive holder has a higher token than the one before.
    Tokens,
    /// No guarded write commits once the next holder has begun.
    StaleWrite,
    /// A holder whose session is closed from outside stops by the end of its lease.
    Eviction,
    /// The counter is the confirmed increments and some of the unknown ones.
    Counter,
    /// Every confirmed put is consumed, and acknowledged at most once.
    Queue,
    /// Caches equal the server.
    Cache,
    /// Journals, ledgers and the log hold what was confirmed, once, in order, and nothing else.
    Durability,
    /// Every reader saw what the stream holds in the end.
    Readers,
    /// There were faults and work, and after healing every client does all its kinds of work.
    Progress,
    /// No node, watch, task or socket is left.
    Remains,
    /// Nothing crashed, and the history has all that the other rules need.
    Complete,
}

#[derive(Debug)]
pub(crate) struct Violation {
    pub(crate) rule: Rule,
    pub(crate) detail: String,
}

#[derive(Default)]
struct Findings(Vec<Violation>);

impl Findings {
    fn add(&mut self, rule: Rule, detail: String) {
        self.0.push(Violation { rule, detail });
    }
}

/// What `history`, which is in the order of time, does wrong, sorted by rule.
pub(crate) fn violations(history: &[Record]) -> Vec<Violation> {
    let (index, mut findings) = (Index::new(history), Findings::default());
    aftermath::check(&index, &mut findings);
    holders::check(&index, &mut findings);
    streams::check(&index, &mut findings);
    data::check_counter(&index, &mut findings);
    data::check_caches(&index, &mut findings);
    findings.0.sort_by_key(|violation| violation.rule);
    findings.0
}

/// An operation's beginning and end together.
#[derive(Debug)]
pub(crate) struct Operation<'a> {
    pub(crate) by: &'a str,
    pub(crate) work: Work,
    pub(crate) verdict: Verdict,
    began: Time,
    /// The place of its beginning in the history, which tells apart what the clock does not.
    order: usize,
    stream: Option<&'a str>,
    token: Option<i64>,
    position: Option<u64>,
}

pub(crate) struct Index<'a> {
    records: &'a [Record],
    pub(crate) operations: BTreeMap<&'a str, Operation<'a>>,
    stored: BTreeMap<&'a str, &'a [String]>,
}

impl<'a> Index<'a> {
    pub(crate) fn new(records: &'a [Record]) -> Self {
        let mut index = Self { records, operations: BTreeMap::new(), stored: BTreeMap::new() };
        for (order, Record { at, by, event }) in records.iter().enumerate() {
            match event {
                Event::Began { op, work, stream, token } => {
                    let operation = Operation {
                        by,
                        work: *work,
                        verdict: Verdict::Unknown,
                        began: *at,
                        order,
                        stream: stream.as_deref(),
                        token: *token,
                        position: None,
                    };
                    index.operations.insert(op, operation);
                }
                Event::Ended { op, verdict, position, .. } => {
                    if let Some(operation) = index.operations.get_mut(op.as_str()) {
                        (operation.verdict, operation.position) = (*verdict, *position);
                    }
                }
                Event::Stored { stream, values } => _ = index.stored.insert(stream, values),
                _ => {}
            }
        }
        index
    }

    fn events(&self) -> impl DoubleEndedIterator<Item = &'a Event> + use<'a> {
        self.records.iter().map(|record| &record.event)
    }

    fn time_of(&self, is_it: impl Fn(&Event) -> bool) -> Option<Time> {
        self.records.iter().find(|record| is_it(&record.event)).map(|record| record.at)
    }

    /// The time of the faults.
    pub(crate) fn storm(&self) -> Option<Range<Time>> {
        let start = self.time_of(|event| matches!(event, Event::Unleashed))?;
        Some(start..self.time_of(|event| matches!(event, Event::Calmed))?)
    }

    /// The clients that were there when all was healed, and their kinds of work.
    fn survivors(&self) -> BTreeMap<&'a str, &'a [Work]> {
        living(self.records, self.healed().unwrap_or_default())
    }

    fn healed(&self) -> Option<Time> {
        self.time_of(|event| matches!(event, Event::Healed))
    }

    /// The survivors that have a cache, which are ours, and report on themselves in the end.
    fn reporters(&self) -> impl Iterator<Item = &'a str> {
        let survivors = self.survivors().into_iter();
        survivors.filter(|(_, works)| works.contains(&Work::CacheSync)).map(|(name, _)| name)
    }
}
