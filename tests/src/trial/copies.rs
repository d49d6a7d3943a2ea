//! Counts the copies of every entry on the bookies themselves.
//!
//! Each entry of a closed ledger must be on all the bookies that the metadata names for it. A
//! missing copy is tolerated only if Java's auditor would notice it and have it repaired. That
//! auditor asks each bookie for just two entries of a fragment: the first and the last that it
//! should have.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use ledger_client::{EntryId, LedgerId};
use serde::{Deserialize, Serialize};

use super::audit::Auditor;
use super::check::{Findings, Index, Rule};
use super::history::{self, Record};
use super::{Deployment, Result};

const COPIES: Rule = Rule("Copies");

/// What one bookie lacks of one fragment.
#[derive(Debug, Serialize, Deserialize)]
struct Gap {
    ledger: u64,
    bookie: String,
    /// The first and the last entry that it should have.
    edges: [u64; 2],
    missing: Vec<u64>,
}

/// How many copies the closed ledgers should have, and how many of these the bookies lack.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) due: usize,
    pub(super) missing: usize,
}

pub(super) async fn count(deployment: &impl Deployment, auditor: &Auditor<'_>) -> Result<()> {
    let (bk, mut tally) = (auditor.bk().await?, Tally::default());
    for id @ LedgerId(ledger) in bk.list_ledgers().try_collect::<Vec<_>>().await? {
        let metadata = bk.ledger_metadata(id).await?;
        let Some(EntryId(last)) = metadata.last_entry() else { continue };
        let starts = metadata.fragments().iter().map(|fragment| fragment.first_entry.0);
        let ends = starts.skip(1).chain([last + 1]);
        for (fragment, end) in metadata.fragments().iter().zip(ends) {
            for bookie in &fragment.ensemble {
                let is_due = |&it: &u64| metadata.bookies_of(EntryId(it)).any(|it| it == bookie);
                let entries = fragment.first_entry.0..end.min(last + 1);
                let mut missing: Vec<_> = entries.filter(is_due).collect();
                let Some((&first, &last)) = missing.first().zip(missing.last()) else { continue };
                let bookie = bookie.to_string();
                let held: BTreeSet<_> =
                    deployment.entries(&bookie, ledger).await?.into_iter().collect();
                tally.due += missing.len();
                missing.retain(|entry| !held.contains(entry));
                tally.missing += missing.len();
                if !missing.is_empty() {
                    auditor.history.note(&Gap { ledger, bookie, edges: [first, last], missing });
                }
            }
        }
    }
    auditor.history.note(&tally);
    Ok(())
}

pub(super) fn check(index: &Index<'_>, findings: &mut Findings) {
    for (_, Gap { ledger, bookie, edges, missing }) in history::notes(index.records) {
        // Java's writer confirms entries even though a copy is missing. Our recovery cannot know of
        // those gaps, so they do not count.
        let is_javas = appends(index.records, ledger).any(|record| record.by.starts_with("java"));
        if !is_javas && !edges.iter().any(|edge| missing.contains(edge)) {
            let (count, first) = (missing.len(), missing[0]);
            let append = appends(index.records, ledger).nth(first as usize);
            let at = append.map(|record| format!("at {} ", record.at));
            let gap =
                format!("{bookie} missed {count} entries of ledger {ledger}, from {first} on");
            let detail = format!("{}{gap}, and has both of {edges:?}", at.unwrap_or_default());
            findings.add(COPIES, detail);
        }
    }
}

/// The `Began` records of a ledger's appends.
fn appends(history: &[Record], ledger: u64) -> impl Iterator<Item = &Record> {
    let name = format!("{}{ledger}", super::paths::LEDGER);
    history.iter().filter(move |record| {
        matches!(&record.event, history::Event::Began { stream: Some(it), .. } if *it == name)
    })
}

#[test]
fn only_a_gap_that_the_auditor_cannot_see_fails() {
    for (missing, broken) in [(vec![4, 5], &[COPIES][..]), (vec![0, 5], &[]), (vec![8, 9], &[])] {
        let gap = Gap { ledger: 4, bookie: "b".into(), edges: [0, 9], missing };
        super::check::tests::check(broken, |history| history.note(93, "conductor", &gap));
    }
}
