//! What the clients note about the log, and the rules that judge it.

use super::LOG;
use crate::trial::history::Time;
use crate::trial::workloads::prelude::*;

/// The log holds a batch whole and in one piece or not at all, and no read ends within one.
const ATOMIC: Rule = Rule("Atomic");
/// A read that ends with no error has given every record that was acknowledged before it began.
const FRESH: Rule = Rule("Fresh");
/// A cursor never loses a commit, never moves further than it was told, and refuses commits from a
/// consumer that has been replaced. Retention never drops records that the cursor has not passed.
const CURSOR: Rule = Rule("Cursor");
/// No call gives an answer that its caller can tell is wrong. If an append's outcome is unknown,
/// the position in its error is right.
const ANSWERS: Rule = Rule("Answers");

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// These operations are about to be appended together.
    Batch(Vec<String>),
    /// If the log holds this operation, then at this position.
    InDoubt(String, u64),
    ReadToEnd {
        began: Time,
        end: u64,
    },
    /// A consumer has opened the cursor.
    Opened {
        began: Time,
        position: u64,
    },
    /// A consumer has read the confirmed records before this position, and is about to commit.
    Committing(u64),
    /// `opened` is when its consumer had opened the cursor.
    Committed {
        opened: Time,
        began: Time,
        position: u64,
    },
    /// Retention has left the log starting here.
    Retained(u64),
    Wrong(String),
}

/// Notes a wrong answer, unless `holds`.
pub(super) fn expect(worker: &Worker, holds: bool, otherwise: impl FnOnce() -> String) {
    if !holds {
        worker.history.note(&Note::Wrong(otherwise()));
    }
}

pub(super) fn check(index: &Index<'_>, findings: &mut Findings) {
    let stored = index.records.iter().rev().find_map(|record| match &record.event {
        Event::Stored { stream, values } if stream == LOG => Some(values),
        _ => None,
    });
    let places: BTreeMap<_, u64> = stored.into_iter().flatten().zip(0..).collect();
    let (mut acknowledged, mut committed, mut opened) =
        <(RunningMax, RunningMax, RunningMax)>::default();
    for record in index.records {
        if let Event::Ended { op, verdict: Verdict::Confirmed, .. } = &record.event {
            places.get(op).inspect(|&place| acknowledged.raise(record.at, place + 1));
        }
    }
    let (mut offered, mut within_batches) = (0, BTreeSet::new());
    for (&Record { at, ref by, .. }, note) in notes(index.records) {
        let mut report =
            |rule, problem: String| findings.add(rule, format!("at {at} {by} {problem}"));
        match note {
            Note::Batch(names) => {
                let found: Vec<_> = names.iter().map(|name| places.get(name).copied()).collect();
                if !found.windows(2).all(|pair| pair[0].map(|place| place + 1) == pair[1]) {
                    report(ATOMIC, format!("appended {names:?}, which are at {found:?}"));
                }
                within_batches.extend(found.into_iter().skip(1).flatten());
            }
            Note::InDoubt(name, told) => {
                if let Some(place) = places.get(&name).filter(|place| **place != told) {
                    report(ANSWERS, format!("was told {told} for {name}, which is at {place}"));
                }
            }
            Note::ReadToEnd { began, end } => {
                if within_batches.contains(&end) {
                    report(ATOMIC, format!("read a batch only up to {end}"));
                }
                if end < acknowledged.before(began) {
                    report(FRESH, format!("read to {end} of {}", acknowledged.before(began)));
                }
            }
            Note::Opened { began, position } => {
                let due = committed.before(began)..=offered;
                if !due.contains(&position) {
                    report(CURSOR, format!("found the cursor at {position}, not in {due:?}"));
                }
                opened.raise(at, began);
            }
            Note::Committing(position) => offered = offered.max(position),
            Note::Committed { opened: own, began, position } => {
                if opened.before(began) > own {
                    report(CURSOR, format!("committed {position} after losing the cursor"));
                }
                committed.raise(at, position);
            }
            Note::Retained(first) if first > offered => {
                report(CURSOR, format!("dropped up to {first}, with the cursor at {offered}"));
            }
            Note::Retained(_) => {}
            Note::Wrong(problem) => report(ANSWERS, problem),
        }
    }
}

/// The highest value so far, for each point in time.
#[derive(Default)]
struct RunningMax(Vec<(Time, u64)>);

impl RunningMax {
    fn raise(&mut self, at: Time, value: u64) {
        self.0.push((at, value.max(self.before(Time::MAX))));
    }

    fn before(&self, time: Time) -> u64 {
        self.0[..self.0.partition_point(|(at, _)| *at < time)].last().map_or(0, |(_, value)| *value)
    }
}

#[test]
fn each_rule_fails_on_its_own_fault() {
    use Note::{Batch, Committed, Committing, InDoubt, Opened, ReadToEnd, Retained, Wrong};
    const SECOND: Time = 1_000_000;
    let batch = |names: &[&str]| Batch(names.iter().map(|&name| name.into()).collect());
    let check = |broken, more: Note| {
        crate::trial::check::tests::check(broken, |history| {
            history.note(4, "a", &batch(&["d0", "d1"]));
            for (second, name) in [(5, "d0"), (5, "d1"), (9, "d2")] {
                history.operation(second, name, super::APPEND, Some(LOG), Verdict::Confirmed, None);
            }
            history.note(10, "a", &Opened { began: 9 * SECOND, position: 0 });
            history.note(11, "a", &Committing(2));
            history.note(
                12,
                "a",
                &Committed { opened: 10 * SECOND, began: 11 * SECOND, position: 2 },
            );
            history.note(14, "b", &Opened { began: 13 * SECOND, position: 2 });
            history.note(20, "a", &more);
            let values = ["d0", "d1", "d2"].map(String::from).into();
            history.add(92, "conductor", Event::Stored { stream: LOG.into(), values });
        });
    };
    check(&[], batch(&["lost", "too"]));
    check(&[ATOMIC], batch(&["d2", "lost"]));
    check(&[ATOMIC], batch(&["d0", "d2"]));
    check(&[ATOMIC], ReadToEnd { began: SECOND, end: 1 });
    check(&[], ReadToEnd { began: 8 * SECOND, end: 2 });
    check(&[FRESH], ReadToEnd { began: 10 * SECOND, end: 2 });
    check(&[], InDoubt("d2".into(), 2));
    check(&[ANSWERS], InDoubt("d2".into(), 3));
    check(&[ANSWERS], Wrong("imported a file that was cut".into()));
    check(&[CURSOR], Opened { began: 19 * SECOND, position: 0 });
    check(&[CURSOR], Opened { began: 19 * SECOND, position: 3 });
    check(&[], Committed { opened: 10 * SECOND, began: 13 * SECOND, position: 2 });
    check(&[CURSOR], Committed { opened: 10 * SECOND, began: 15 * SECOND, position: 2 });
    check(&[], Retained(2));
    check(&[CURSOR], Retained(3));
}
