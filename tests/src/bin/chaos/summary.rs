//! The faults and operations of a history, by kind.

use std::collections::BTreeMap;

use crate::check::Index;
use crate::history::{Event, Record};

pub(crate) fn print(history: &[Record]) {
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
}
