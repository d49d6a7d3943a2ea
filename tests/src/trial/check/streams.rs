//! The rules for all that is appended to: journals, the queue, ledgers and the log.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Index, Rule};
use crate::trial::history::{Event, Record, Verdict, Work};
use crate::trial::paths;

pub(super) fn check(index: &Index<'_>, findings: &mut Findings) {
    let queue = paths::journal(Work::PUT);
    let rule =
        |stream: &str| if stream.starts_with(&queue) { Rule::QUEUE } else { Rule::DURABILITY };
    let consumed = index.events().filter_map(|event| match event {
        Event::Consumed(item) => {
            let put_to = index.operations.get(item.as_str()).and_then(|put| put.stream);
            let stream = put_to.filter(|stream| stream.starts_with(&queue)).unwrap_or(&queue);
            Some((stream, item.as_str(), None))
        }
        _ => None,
    });
    let stored = index.stored.iter().flat_map(|(&stream, values)| {
        values.iter().zip(0..).map(move |(value, place)| (stream, value.as_str(), Some(place)))
    });

    // A consumer may get an item more than once. So a value counts as repeated only if it is
    // stored twice in a stream.
    let mut places = BTreeMap::new();
    let mut latest = BTreeMap::new();
    for (stream, value, place) in consumed.chain(stored) {
        let mut report =
            |problem| findings.add(rule(stream), format!("{value} in {stream} {problem}"));
        if places.insert(value, place).flatten().is_some() {
            report("is there twice");
        }
        let Some(write) = index.operations.get(value).filter(|write| write.stream == Some(stream))
        else {
            report("was never written to it");
            continue;
        };
        if write.verdict == Verdict::Failed {
            report("was reported to have had no effect");
        }
        if matches!(write.work, Work::LEDGER_APPEND | Work::LOG_APPEND)
            && latest.insert((stream, write.by), write.order) > Some(write.order)
        {
            report("comes after a later append of its writer");
        }
    }

    let mut unread = BTreeSet::new();
    for (name, write) in &index.operations {
        let Some(stream) = write.stream else { continue };
        if !index.stored.contains_key(stream) {
            unread.insert(stream);
        } else if write.verdict == Verdict::Confirmed {
            let problem = match (places.get(name), write.position) {
                (None, _) => "is lost".into(),
                (Some(&place), Some(told)) if place != Some(told) => format!("is not at {told}"),
                _ => continue,
            };
            findings.add(rule(stream), format!("{name} in {stream} was confirmed, and {problem}"));
        }
    }
    for stream in unread {
        findings.add(Rule::COMPLETE, format!("{stream} was not read back"));
    }
    readers(index, findings);
}

fn readers(index: &Index<'_>, findings: &mut Findings) {
    for Record { at, by, event } in index.records {
        let Event::Read { stream, first, values, is_whole } = event else { continue };
        let Some(stored) = index.stored.get(stream.as_str()) else { continue };
        let rest = stored.get(*first as usize..).unwrap_or_default();
        if !rest.starts_with(values) || (*is_whole && rest.len() != values.len()) {
            let (read, length) = (values.len(), stored.len());
            let seen = format!("at {at} {by} read {read} values from {first} on in {stream}");
            findings
                .add(Rule::READERS, format!("{seen}, unlike the {length} that it ends up with"));
        }
    }
}
