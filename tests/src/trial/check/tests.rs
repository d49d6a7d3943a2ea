//! Tests of the checker: a correct history passes, and each way of breaking a rule is noticed.

use super::*;
use crate::trial::history::{HistoryReader, Hold, Nodes, Recorder, Remains};
use crate::trial::paths;

const SECOND: Time = 1_000_000;
const US: &str = "rust-0.1";
const LEDGER: &str = "ledger-4";

pub(in crate::trial) struct History(Vec<Record>);

impl History {
    /// Faults from second 1 to 50, healed at 60, looked at from 90 on. A hold of second `n` has
    /// session `n`.
    fn sound() -> Self {
        let mut history = Self(Vec::new());
        let (writes, queue) = (paths::journal(Work::MUTEX), paths::journal(Work::PUT));
        history.add(0, US, Event::Joined(vec![Work::CACHE_SYNC]));
        history.add(1, "conductor", Event::FaultsBegan);
        history.add(2, "conductor", Event::Fault { kind: "Pause".into(), target: US.into() });
        history.hold(Work::MUTEX, 1, Some(100), 10..12);
        history.hold(Work::MUTEX, 1, Some(200), 20..22);
        history.hold(Work::SEMAPHORE, 2, None, 10..14);
        history.hold(Work::SEMAPHORE, 1, None, 11..14);
        history.hold(Work::RW_LOCK, 1, None, 10..14);
        history.hold(Work::RW_LOCK, 1, None, 11..14);
        history.guarded_write(11, "w1", 100);
        history.guarded_write(21, "w2", 200);
        history.operation(5, "i1", Work::INCREMENT, None, Verdict::Confirmed, Some(1));
        history.operation(6, "i2", Work::INCREMENT, None, Verdict::Unknown, None);
        history.operation(7, "i3", Work::INCREMENT, None, Verdict::Failed, None);
        history.operation(5, "p1", Work::PUT, Some(&queue), Verdict::Confirmed, None);
        history.operation(6, "p2", Work::PUT, Some(&queue), Verdict::Confirmed, None);
        history.add(7, "java-3.1", Event::Consumed("p2".into()));
        history.add(8, "java-3.1", Event::Consumed("p2".into()));
        for (stream, work, [a, b, c, d]) in [
            (LEDGER, Work::LEDGER_APPEND, ["e0", "e1", "e2", "e3"]),
            (paths::LOG, Work::LOG_APPEND, ["r0", "r1", "r2", "r3"]),
        ] {
            history.operation(5, a, work, Some(stream), Verdict::Confirmed, Some(0));
            history.operation(6, b, work, Some(stream), Verdict::Unknown, None);
            history.operation(7, c, work, Some(stream), Verdict::Unknown, None);
            history.operation(8, d, work, Some(stream), Verdict::Failed, None);
            history.read(stream, 1, &[b], false);
            history.store(stream, &[a, b, c]);
        }
        history.read(LEDGER, 0, &["e0", "e1", "e2"], true);
        history.compared(Some(1), Some(1), Some(1));
        history.compared(Some(1), None, Some(2));
        history.add(50, "conductor", Event::FaultsEnded);
        history.add(60, "conductor", Event::Healed);
        history.operation(61, "s1", Work::CACHE_SYNC, None, Verdict::Confirmed, None);
        history.add(90, "conductor", Event::Served(tree(9)));
        history.add(90, US, Event::Cached { snapshot: tree(9), replayed: tree(9) });
        history.add(90, "conductor", Event::Counted(2));
        history.store(&writes, &["w1", "w2"]);
        history.store(&queue, &["p1"]);
        for (by, kind) in LOOKS {
            history.add(95, by, Event::Left(kind, Vec::new()));
        }
        history
    }

    pub(in crate::trial) fn add(&mut self, second: Time, by: &str, event: Event) {
        self.0.push(Record { at: second * SECOND, by: by.into(), event });
    }

    pub(in crate::trial) fn note<T: serde::Serialize>(&mut self, second: Time, by: &str, note: &T) {
        let (mut parts, sender) = HistoryReader::in_memory();
        Recorder::in_memory(&sender, by).note(note);
        self.add(second, by, parts.merge().unwrap().remove(0).event);
    }

    fn remove(&mut self, is_it: impl Fn(&Event) -> bool) {
        self.0.retain(|record| !is_it(&record.event));
    }

    fn hold(&mut self, lock: Work, weight: u32, token: Option<i64>, seconds: Range<Time>) {
        let (op, session) = (format!("{lock:?}{}", seconds.start), Some(seconds.start as i64));
        let (from, until) = (seconds.start * SECOND, seconds.end * SECOND);
        let hold =
            Hold { op, lock, weight, token, session, from, until, promised: Some(until + SECOND) };
        self.add(seconds.end, US, Event::Held(hold));
    }

    fn guarded_write(&mut self, second: Time, op: &str, token: i64) {
        let (work, stream) = (Work::GUARDED_WRITE, Some(paths::journal(Work::MUTEX)));
        self.add(second, US, Event::Began { op: op.into(), work, stream, token: Some(token) });
    }

    pub(in crate::trial) fn operation(
        &mut self,
        second: Time,
        op: &str,
        work: Work,
        stream: Option<&str>,
        verdict: Verdict,
        position: Option<u64>,
    ) {
        let stream = stream.map(String::from);
        self.add(second, US, Event::Began { op: op.into(), work, stream, token: None });
        self.add(second, US, Event::Ended { op: op.into(), verdict, position, error: None });
    }

    fn read(&mut self, stream: &str, first: u64, values: &[&str], is_whole: bool) {
        let (stream, values) = (stream.into(), values.iter().map(|&value| value.into()).collect());
        self.add(30, US, Event::Read { stream, first, values, is_whole });
    }

    /// Records the final contents of `stream`, replacing any earlier record.
    fn store(&mut self, stream: &str, values: &[&str]) {
        let (stream, values) = (stream.into(), values.iter().map(|&value| value.into()).collect());
        self.add(92, "conductor", Event::Stored { stream, values });
    }

    fn compared(&mut self, before: Option<i64>, cached: Option<i64>, after: Option<i64>) {
        self.add(30, US, Event::Compared { path: "/a".into(), before, cached, after });
    }

    fn evict(&mut self, session: i64, seconds: Range<Time>) {
        self.add(seconds.start, "conductor", Event::Evicting(session));
        self.add(seconds.end, "conductor", Event::Evicted(session));
    }
}

const LOOKS: [(&str, Remains); 4] = [
    ("conductor", Remains::Nodes),
    ("conductor", Remains::Watches),
    (US, Remains::Tasks),
    (US, Remains::Sockets),
];

fn tree(mzxid: i64) -> Nodes {
    [("/a".into(), mzxid)].into()
}

#[track_caller]
pub(in crate::trial) fn check(expected: &[Rule], doctor: impl FnOnce(&mut History)) {
    let mut history = History::sound();
    doctor(&mut history);
    history.0.sort_by_key(|record| record.at);
    let violations = violations(&history.0);
    let mut broken: Vec<_> = violations.iter().map(|violation| violation.rule).collect();
    broken.dedup();
    assert_eq!(broken, expected, "{violations:#?}");
}

#[test]
fn a_sound_history_passes_and_an_empty_one_does_not() {
    check(&[], |_| {});
    check(&[Rule::COMPLETE], |history| history.0.clear());
}

#[test]
fn overlapping_holders_fail() {
    check(&[Rule::EXCLUSION], |history| history.hold(Work::MUTEX, 1, Some(100), 10..21));
    check(&[Rule::EXCLUSION], |history| history.hold(Work::RW_LOCK, 1000, Some(1), 13..15));
    check(&[Rule::PERMITS], |history| history.hold(Work::SEMAPHORE, 1, None, 13..15));
    check(&[], |history| history.hold(Work::SEMAPHORE, 3, None, 14..15));
}

#[test]
fn an_evicted_holder_is_excused_from_then_on_and_for_one_lease() {
    let evicted = |eviction: Range<Time>, until| {
        move |history: &mut History| {
            history.hold(Work::MUTEX, 1, Some(100), 10..until);
            history.evict(10, eviction);
        }
    };
    check(&[], evicted(18..19, 21));
    check(&[Rule::EVICTION], evicted(18..19, 22));
    check(&[Rule::EXCLUSION], evicted(21..22, 22));
}

#[test]
fn a_session_that_could_expire_before_its_guard_said_fails() {
    let expired = |due| Event::Expired { session: 20, due };
    check(&[], |history| history.add(24, "zk-0", expired(23 * SECOND)));
    check(&[Rule::LEASE], |history| history.add(24, "zk-0", expired(23 * SECOND - 1)));
}

#[test]
fn a_token_that_does_not_rise_fails() {
    check(&[Rule::TOKENS], |history| history.hold(Work::MUTEX, 1, Some(200), 30..31));
    check(&[Rule::TOKENS], |history| history.hold(Work::MUTEX, 1, Some(150), 30..31));
}

#[test]
fn a_stale_write_that_commits_fails() {
    let journal = paths::journal(Work::MUTEX);
    check(&[], |history| history.guarded_write(25, "late", 100));
    check(&[Rule::STALE_WRITE], |history| history.store(&journal, &["w2", "w1"]));
    check(&[Rule::STALE_WRITE], |history| {
        history.guarded_write(21, "late", 100);
        history.store(&journal, &["w1", "late", "w2"]);
    });
}

#[test]
fn a_counter_that_is_off_fails() {
    for (count, expected) in [(0, &[Rule::COUNTER][..]), (1, &[]), (3, &[Rule::COUNTER])] {
        check(expected, |history| {
            history.remove(|event| matches!(event, Event::Counted(_)));
            history.add(90, "conductor", Event::Counted(count));
        });
    }
    check(&[Rule::COUNTER], |history| {
        history.operation(9, "i4", Work::INCREMENT, None, Verdict::Confirmed, Some(1));
    });
}

#[test]
fn a_lost_doubled_or_invented_item_fails() {
    let queue = paths::journal(Work::PUT);
    check(&[Rule::QUEUE], |history| history.store(&queue, &[]));
    check(&[Rule::QUEUE], |history| history.store(&queue, &["p1", "p1"]));
    check(&[Rule::QUEUE], |history| history.remove(|event| matches!(event, Event::Consumed(_))));
    check(&[Rule::QUEUE], |history| history.add(9, "java-3.1", Event::Consumed("p9".into())));
    check(&[], |history| history.store(&queue, &["p2", "p1"]));
}

#[test]
fn a_cache_that_differs_fails() {
    let cached = |snapshot, replayed| Event::Cached { snapshot, replayed };
    check(&[Rule::CACHE], |history| history.add(91, US, cached(tree(8), tree(9))));
    check(&[Rule::CACHE], |history| history.add(91, US, cached(tree(9), Nodes::new())));
    check(&[Rule::CACHE], |history| history.compared(Some(2), Some(1), Some(2)));
    check(&[Rule::CACHE], |history| history.compared(Some(2), None, Some(2)));
}

#[test]
fn an_entry_or_record_that_is_lost_moved_doubled_or_out_of_order_fails() {
    for (stream, [a, b, c, d]) in
        [(LEDGER, ["e0", "e1", "e2", "e3"]), (paths::LOG, ["r0", "r1", "r2", "r3"])]
    {
        let lost: &[&str] = &[];
        for values in [lost, &[b, a], &[a, b, b], &[a, c, b], &[a, b, c, d], &[a, "other"]] {
            check(&[Rule::DURABILITY], |history| {
                history.remove(|event| matches!(event, Event::Read { .. }));
                history.store(stream, values);
            });
        }
    }
    check(&[Rule::DURABILITY], |history| {
        history.operation(7, "e2", Work::LEDGER_APPEND, Some(LEDGER), Verdict::Confirmed, Some(5));
    });
}

#[test]
fn a_reader_that_saw_something_else_fails() {
    check(&[Rule::READERS], |history| history.read(paths::LOG, 1, &["r2"], false));
    check(&[Rule::READERS], |history| history.read(paths::LOG, 3, &["r3"], false));
    check(&[Rule::READERS], |history| history.read(LEDGER, 0, &["e0", "e1"], true));
}

#[test]
fn no_progress_fails() {
    let joined = || Event::Joined(vec![Work::MUTEX]);
    check(&[Rule::PROGRESS], |history| history.add(3, "java-3.1", joined()));
    check(&[], |history| {
        history.add(3, "java-3.1", joined());
        history.add(4, "conductor", Event::Killed("java-3.1".into()));
    });
    check(&[Rule::PROGRESS], |history| {
        history.remove(|event| matches!(event, Event::Ended { op, .. } if op == "s1"));
        history.operation(40, "s0", Work::CACHE_SYNC, None, Verdict::Confirmed, None);
    });
    check(&[Rule::PROGRESS], |history| {
        history.remove(|event| matches!(event, Event::Fault { .. }))
    });
    check(&[Rule::PROGRESS], |history| history.add(2, "conductor", Event::FaultsEnded));
    // The same faults for ten times as long, with no `CacheSync` among them.
    check(&[Rule::PROGRESS], |history| {
        let calm = history.0.iter_mut().filter(|record| record.at >= 50 * SECOND);
        calm.for_each(|record| record.at *= 10);
    });
}

#[test]
fn anything_left_or_not_looked_for_fails() {
    for (by, kind) in LOOKS {
        check(&[Rule::REMAINS], |history| history.add(96, by, Event::Left(kind, vec!["1".into()])));
        check(&[Rule::COMPLETE], |history| {
            history.remove(|event| matches!(event, Event::Left(found, _) if *found == kind));
        });
    }
}

#[test]
fn a_crash_or_a_missing_result_fails() {
    check(&[Rule::COMPLETE], |history| history.add(9, US, Event::Broke("a panic".into())));
    let results: [fn(&Event) -> bool; 5] = [
        |event| matches!(event, Event::Stored { stream, .. } if stream == LEDGER),
        |event| matches!(event, Event::Counted(_)),
        |event| matches!(event, Event::Served(_)),
        |event| matches!(event, Event::Cached { .. }),
        |event| matches!(event, Event::Healed),
    ];
    for is_it in results {
        check(&[Rule::COMPLETE], |history| history.remove(is_it));
    }
}
