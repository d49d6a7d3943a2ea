//! The rules for the counter and the caches.

use std::collections::BTreeMap;

use super::{Findings, Index, Rule};
use crate::trial::history::{Event, Record, Verdict, Work};

pub(super) fn check_counter(index: &Index<'_>, findings: &mut Findings) {
    let counted = index.events().find_map(|event| match event {
        Event::Counted(count) => Some(*count),
        _ => None,
    });
    let Some(count) = counted else {
        if index.operations.values().any(|op| op.work == Work::INCREMENT) {
            findings.add(Rule::COMPLETE, "the counter was not read back".into());
        }
        return;
    };
    let (mut results, mut confirmed, mut unknown) = (BTreeMap::new(), 0, 0);
    for (name, increment) in index.operations.iter().filter(|(_, op)| op.work == Work::INCREMENT) {
        confirmed += u64::from(increment.verdict == Verdict::Confirmed);
        unknown += u64::from(increment.verdict == Verdict::Unknown);
        let Some(result) = increment.position else { continue };
        if let Some(other) = results.insert(result, name) {
            findings.add(Rule::COUNTER, format!("{other} and {name} both made it {result}"));
        }
    }
    if !(confirmed..=confirmed + unknown).contains(&count) {
        let detail = format!("it is {count} after {confirmed} confirmed and {unknown} unknown");
        findings.add(Rule::COUNTER, detail);
    }
}

pub(super) fn check_caches(index: &Index<'_>, findings: &mut Findings) {
    let (mut served, mut caches) = (None, BTreeMap::new());
    for Record { at, by, event } in index.records {
        match event {
            // A node that is missing before and after may have been there in between.
            Event::Compared { path, before: before @ Some(_), cached, after }
                if before == after && cached != before =>
            {
                let detail = format!("at {at} {by} had {cached:?} for {path}, not {before:?}");
                findings.add(Rule::CACHE, detail);
            }
            Event::Served(nodes) => served = Some(nodes),
            Event::Cached { snapshot, replayed } => {
                caches.insert(by.as_str(), [("snapshot", snapshot), ("events", replayed)]);
            }
            _ => {}
        }
    }
    for (client, _) in index.survivors().into_iter().filter(|it| it.1.contains(&Work::CACHE_SYNC)) {
        let Some((served, views)) = served.zip(caches.get(client)) else {
            findings.add(Rule::COMPLETE, format!("the cache of {client} was not compared"));
            continue;
        };
        for (view, nodes) in views.iter().filter(|(_, nodes)| *nodes != served) {
            findings.add(Rule::CACHE, format!("the {view} of {client}: {nodes:?}, not {served:?}"));
        }
    }
}
