//! The checker: a pure function from a history to the rules that it breaks.

mod aftermath;
mod data;
mod holders;
mod streams;
#[cfg(test)]
pub(super) mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

pub use self::aftermath::{living, stalled};
use crate::trial::history::{Event, Record, Time, Verdict, Work};
use crate::trial::{copies, workloads};

/// The name of a guarantee that the checker verifies. A workload may define more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule(pub &'static str);

impl Rule {
    /// An exclusive holder overlaps with no other.
    pub const EXCLUSION: Self = Self("Exclusion");
    /// A semaphore's holders have no more permits than there are.
    pub const PERMITS: Self = Self("Permits");
    /// Each exclusive holder has a higher token than the one before.
    pub const TOKENS: Self = Self("Tokens");
    /// No guarded write commits once the next holder has begun.
    pub const STALE_WRITE: Self = Self("StaleWrite");
    /// A holder whose session is closed from outside stops by the end of its lease.
    pub const EVICTION: Self = Self("Eviction");
    /// The counter is the confirmed increments and some of the unknown ones.
    pub const COUNTER: Self = Self("Counter");
    /// Every confirmed put is consumed, and acknowledged at most once.
    pub const QUEUE: Self = Self("Queue");
    /// Caches equal the server.
    pub const CACHE: Self = Self("Cache");
    /// Journals, ledgers and the log hold what was confirmed, once, in order, and nothing else.
    pub const DURABILITY: Self = Self("Durability");
    /// Every reader saw what the stream holds in the end.
    pub const READERS: Self = Self("Readers");
    /// There were faults and work, and after healing every client does all its kinds of work.
    pub const PROGRESS: Self = Self("Progress");
    /// No node, watch, task or socket is left.
    pub const REMAINS: Self = Self("Remains");
    /// Nothing crashed, and the history has all the records that the other rules need.
    pub const COMPLETE: Self = Self("Complete");
    /// No session can expire while a guard says that it has time left.
    pub const LEASE: Self = Self("Lease");
}

#[derive(Debug)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

#[derive(Debug, Default)]
pub struct Findings(Vec<Violation>);

impl Findings {
    pub fn add(&mut self, rule: Rule, detail: String) {
        self.0.push(Violation { rule, detail });
    }
}

/// The rules that `history` breaks, sorted by rule. The history must be in the order of time.
pub fn violations(history: &[Record]) -> Vec<Violation> {
    let (index, mut findings) = (Index::new(history), Findings::default());
    aftermath::check(&index, &mut findings);
    holders::check(&index, &mut findings);
    streams::check(&index, &mut findings);
    data::check_counter(&index, &mut findings);
    data::check_caches(&index, &mut findings);
    copies::check(&index, &mut findings);
    workloads::ALL.iter().for_each(|workload| workload.check(&index, &mut findings));
    findings.0.sort_by_key(|violation| violation.rule);
    findings.0
}

/// An operation's beginning and end together.
#[derive(Debug)]
pub struct Operation<'a> {
    pub by: &'a str,
    pub work: Work,
    pub verdict: Verdict,
    pub began: Time,
    /// The index of its `Began` record. This orders operations that began in the same microsecond.
    order: usize,
    pub stream: Option<&'a str>,
    token: Option<i64>,
    position: Option<u64>,
}

/// A history, arranged for look-ups.
#[derive(Debug)]
pub struct Index<'a> {
    pub records: &'a [Record],
    pub operations: BTreeMap<&'a str, Operation<'a>>,
    stored: BTreeMap<&'a str, &'a [String]>,
}

impl<'a> Index<'a> {
    pub fn new(records: &'a [Record]) -> Self {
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

    /// From the beginning to the end of the faults.
    pub fn storm(&self) -> Option<Range<Time>> {
        let start = self.time_of(|event| matches!(event, Event::FaultsBegan))?;
        Some(start..self.time_of(|event| matches!(event, Event::FaultsEnded))?)
    }

    /// The clients that were there when all was healed, and their kinds of work.
    pub fn survivors(&self) -> BTreeMap<&'a str, &'a [Work]> {
        living(self.records, self.healed().unwrap_or_default())
    }

    fn healed(&self) -> Option<Time> {
        self.time_of(|event| matches!(event, Event::Healed))
    }

    /// The surviving Rust clients. Unlike Java's, they record their remaining tasks and sockets at
    /// the end.
    fn reporters(&self) -> impl Iterator<Item = &'a str> {
        self.survivors().into_keys().filter(|name| name.starts_with("rust"))
    }
}
