//! The rules that clients make progress and leave nothing behind. They also fail a run that had no
//! faults or no work, which would pass all other rules.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Index, Rule};
use crate::trial::history::{Event, Record, Remains, Time, Verdict, Work};

/// If the faults go on for this long, every kind of work must succeed at least once during them.
const LONG_STORM: Time = 180_000_000;

pub(super) fn check(index: &Index<'_>, findings: &mut Findings) {
    for Record { by, event, .. } in index.records {
        match event {
            Event::Broke(how) => findings.add(Rule::COMPLETE, format!("{by}: {how}")),
            Event::Left(kind, left) if !left.is_empty() => {
                findings.add(Rule::REMAINS, format!("{by} found {kind:?}: {left:?}"));
            }
            _ => {}
        }
    }
    let ours = index.reporters().flat_map(|by| [(by, Remains::Tasks), (by, Remains::Sockets)]);
    for (by, kind) in ours.chain([("conductor", Remains::Nodes), ("conductor", Remains::Watches)]) {
        let is_it =
            |record: &Record| matches!(record.event, Event::Left(found, _) if found == kind);
        if !index.records.iter().any(|record| is_it(record) && record.by == by) {
            findings.add(Rule::COMPLETE, format!("{by} did not look for {kind:?}"));
        }
    }
    progress(index, findings);
}

fn progress(index: &Index<'_>, findings: &mut Findings) {
    let Some((storm, healed)) = index.storm().zip(index.healed()) else {
        return findings.add(Rule::COMPLETE, "the run did not get as far as healing".into());
    };
    let mut report = |detail| findings.add(Rule::PROGRESS, detail);
    let survivors = index.survivors();
    if !index.events().any(|event| matches!(event, Event::Fault { .. })) {
        report("there was no fault".into());
    }
    let confirmed = index.operations.values().filter(|op| op.verdict == Verdict::Confirmed);
    let done: BTreeSet<_> =
        confirmed.filter(|op| storm.contains(&op.began)).map(|op| op.work).collect();
    let expected: BTreeSet<_> = survivors.values().copied().flatten().copied().collect();
    if done.is_empty() || (storm.end - storm.start >= LONG_STORM && !done.is_superset(&expected)) {
        report(format!("no {:?} succeeded among the faults", &expected - &done));
    }
    for (client, work) in stalled(index.records, &survivors, healed) {
        report(format!("{client} did no {work:?} after healing"));
    }
}

/// The clients that were not killed before `time`, and their kinds of work.
pub fn living(history: &[Record], time: Time) -> BTreeMap<&str, &[Work]> {
    let (mut joined, mut killed) = (BTreeMap::new(), BTreeSet::new());
    for Record { at, by, event } in history {
        match event {
            Event::Joined(works) => _ = joined.insert(by.as_str(), works.as_slice()),
            Event::Killed(client) if *at < time => _ = killed.insert(client.as_str()),
            _ => {}
        }
    }
    joined.retain(|client, _| !killed.contains(client));
    joined
}

/// Each client and kind of work for which no operation both began after `since` and succeeded.
pub fn stalled<'a>(
    history: &'a [Record],
    clients: &BTreeMap<&'a str, &[Work]>,
    since: Time,
) -> BTreeSet<(&'a str, Work)> {
    let mut stalled: BTreeSet<_> =
        clients.iter().flat_map(|(&by, works)| works.iter().map(move |&work| (by, work))).collect();
    let mut begun = BTreeMap::new();
    for Record { by, event, .. } in history.iter().filter(|record| record.at >= since) {
        match event {
            Event::Began { op, work, .. } => _ = begun.insert(op, *work),
            Event::Ended { op, verdict: Verdict::Confirmed, .. } => {
                if let Some(&work) = begun.get(op) {
                    stalled.remove(&(by.as_str(), work));
                }
            }
            _ => {}
        }
    }
    stalled
}
