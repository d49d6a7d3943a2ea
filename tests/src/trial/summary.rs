//! What is printed about a history.

use std::collections::{BTreeMap, BTreeSet};

use crate::trial::check::{Index, Violation};
use crate::trial::copies::Tally;
use crate::trial::history::{Event, Record, Time, notes};

/// How many violations of one rule are printed.
const SHOWN: usize = 5;

/// How many faults are printed with a violation, and how long before it they may have begun.
const CAUSES: (usize, Time) = (12, 20_000_000);

/// Prints the faults and operations, by kind.
pub fn print(history: &[Record]) {
    let index = Index::new(history);
    let mut faults = BTreeMap::<_, usize>::new();
    for record in history {
        if let Event::Fault { kind, .. } = &record.event {
            *faults.entry(kind).or_default() += 1;
        }
    }
    println!("\n{:<32}{:>10}", "fault", "times");
    faults.iter().for_each(|(kind, times)| println!("{kind:<32}{times:>10}"));

    let mut operations = BTreeMap::<_, [usize; 3]>::new();
    for operation in index.operations.values() {
        let language = operation.by.split('-').next().unwrap_or_default();
        operations.entry((operation.work, language)).or_default()[operation.verdict as usize] += 1;
    }
    println!("\n{:<32}{:>10}{:>10}{:>10}", "operation", "confirmed", "failed", "unknown");
    for ((work, language), [confirmed, failed, unknown]) in operations {
        println!("{:<32}{confirmed:>10}{failed:>10}{unknown:>10}", format!("{work:?}, {language}"));
    }
    let minutes = index.storm().map_or(0.0, |storm| (storm.end - storm.start) as f64 / 60e6);
    let (faults, operations) = (faults.values().sum::<usize>(), index.operations.len());
    println!("\n{minutes:.1} minutes, {faults} faults, {operations} operations");
    for (_, Tally { due, missing }) in notes(history) {
        println!("{due} copies of entries counted on the bookies, {missing} missing");
    }
}

/// Prints the first violations of each rule, and the events that led to the very first.
pub fn print_violations(history: &[Record], violations: &[Violation]) {
    for same in violations.chunk_by(|one, other| one.rule == other.rule) {
        println!("VIOLATED: {} ({})", same[0].rule.0, same.len());
        same.iter().take(SHOWN).for_each(|violation| println!("  {}", violation.detail));
        for Record { at, by, event } in lead_up(history, &same[0]) {
            println!("    {:>10.3} s  {by:<12} {event:?}", *at as f64 / 1e6);
        }
    }
}

/// The records of the operations that `violation` names, and the last faults before those
/// operations ended.
fn lead_up<'a>(history: &'a [Record], violation: &Violation) -> Vec<&'a Record> {
    let words: BTreeSet<_> = violation.detail.split([' ', '"', ',', ':']).collect();
    let is_named = |record: &&Record| match &record.event {
        Event::Began { op, .. } | Event::Ended { op, .. } => words.contains(op.as_str()),
        _ => false,
    };
    let mut shown: Vec<_> = history.iter().filter(is_named).collect();
    let stated = violation.detail.strip_prefix("at ").and_then(|rest| rest.split(' ').next());
    let stated = stated.and_then(|time| time.parse::<Time>().ok());
    let Some(end) = stated.or(shown.last().map(|record| record.at)) else { return shown };
    let is_cause = |record: &&Record| {
        use Event::{Evicted, Expired, Fault, Remarked};
        (end.saturating_sub(CAUSES.1)..=end).contains(&record.at)
            && matches!(record.event, Fault { .. } | Remarked(_) | Expired { .. } | Evicted(_))
    };
    shown.extend(history.iter().rev().filter(is_cause).take(CAUSES.0));
    shown.sort_by_key(|record| record.at);
    shown
}
