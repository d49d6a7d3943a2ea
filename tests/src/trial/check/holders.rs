//! The rules for locks, permits and leadership.

use std::collections::BTreeMap;

use super::{Findings, Index, Rule};
use crate::trial::history::{Event, Hold, SESSION_TIMEOUT, Time, Work};
use crate::trial::paths;

pub(super) fn check(index: &Index<'_>, findings: &mut Findings) {
    broken_promises(index, findings);
    for (lock, holds) in holds(index, findings) {
        overlaps(lock, &holds, findings);
        let exclusive: Vec<_> = holds.iter().filter(|hold| hold.token.is_some()).collect();
        for pair in exclusive.windows(2).filter(|pair| pair[0].token >= pair[1].token) {
            findings.add(Rule::TOKENS, format!("{:?} is followed by {:?}", pair[0], pair[1]));
        }
        stale_writes(index, lock, &exclusive, findings);
    }
}

/// Checks that no session could expire before the end of a lease. This finds a lease that is too
/// long even if no rival was waiting to take the lock.
fn broken_promises(index: &Index<'_>, findings: &mut Findings) {
    let mut longest_promise = BTreeMap::<_, &Hold>::new();
    for event in index.events() {
        if let Event::Held(hold @ Hold { session: Some(session), .. }) = event
            && longest_promise.get(session).is_none_or(|other| other.promised < hold.promised)
        {
            longest_promise.insert(session, hold);
        }
    }
    for event in index.events() {
        if let Event::Expired { session, due } = event
            && let Some(hold) =
                longest_promise.get(session).filter(|hold| hold.promised > Some(*due))
        {
            findings.add(Rule::LEASE, format!("at {due} the session could expire under {hold:?}"));
        }
    }
}

/// Each lock's holds, in the order of their starts.
///
/// A client gets no warning when its session is closed from outside, so an overlap is then not its
/// fault. Its hold counts only up to the moment at which the eviction began. But it must notice the
/// loss within one lease.
fn holds(index: &Index<'_>, findings: &mut Findings) -> BTreeMap<Work, Vec<Hold>> {
    let (mut longest, mut evicting, mut evicted) =
        (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for record in index.records {
        match &record.event {
            Event::Held(hold) => _ = longest.insert((&hold.op, hold.lock), hold),
            Event::Evicting(session) => _ = evicting.entry(Some(*session)).or_insert(record.at),
            Event::Evicted(session) => _ = evicted.entry(Some(*session)).or_insert(record.at),
            _ => {}
        }
    }
    let timeout = index.events().find_map(|event| match event {
        Event::Planned { session_timeout, .. } => Some(*session_timeout),
        _ => None,
    });
    // A guard lasts at most half a session timeout after its session's last successful request. We
    // add 5% for a slow clock.
    let lease = timeout.unwrap_or(SESSION_TIMEOUT).as_micros() as Time * 21 / 40;
    let mut locks = BTreeMap::<_, Vec<Hold>>::new();
    for hold in longest.into_values() {
        if let Some(closed) = evicted.get(&hold.session).filter(|&&at| hold.until > at + lease) {
            findings.add(Rule::EVICTION, format!("{hold:?} had lost its session by {closed}"));
        }
        let until = evicting.get(&hold.session).map_or(hold.until, |&at| hold.until.min(at));
        if hold.from <= until {
            locks.entry(hold.lock).or_default().push(Hold { until, ..hold.clone() });
        }
    }
    locks.values_mut().for_each(|holds| holds.sort_by_key(|hold| hold.from));
    locks
}

fn overlaps(lock: Work, holds: &[Hold], findings: &mut Findings) {
    let rule = if lock == Work::SEMAPHORE { Rule::PERMITS } else { Rule::EXCLUSION };
    let mut present: Vec<&Hold> = Vec::new();
    for hold in holds {
        present.retain(|earlier| earlier.until > hold.from);
        present.push(hold);
        if present.iter().map(|hold| hold.weight).sum::<u32>() > lock.capacity() {
            findings.add(rule, format!("at {} all these hold: {present:?}", hold.from));
        }
    }
}

/// Checks that no guarded write commits after a later holder has begun. The server itself checks
/// the guard of these writes, so this must hold even after a pause or an eviction.
fn stale_writes(index: &Index<'_>, lock: Work, exclusive: &[&Hold], findings: &mut Findings) {
    let Some(journal) = index.stored.get(paths::journal(lock).as_str()) else { return };
    let mut highest = None;
    for name in *journal {
        let Some(write) = index.operations.get(name.as_str()) else { continue };
        let started = exclusive.partition_point(|hold| hold.from < write.began);
        let holder = exclusive[..started].last().and_then(|hold| hold.token);
        highest = highest.max(write.token);
        if write.token < highest.max(holder) {
            let (stale, newer) = (write.token, highest.max(holder));
            findings
                .add(Rule::STALE_WRITE, format!("{name} committed with {stale:?} after {newer:?}"));
        }
    }
}
