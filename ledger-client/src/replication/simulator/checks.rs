//! What must hold in every run, whatever the weather.

use super::{Fate, LEDGER, Role, SECOND, Sim, WRITER, bookie_index};
use crate::bookie::{AddKind, Request};
use crate::replication::Until;
use crate::{EntryId, LedgerMetadata, LedgerState};

impl Sim {
    /// Recovery touches entries only in the last fragment, and only behind a complete fence.
    pub(super) fn check_request(&self, client: usize, request: &Request) {
        let entry = match request {
            Request::FencingRead { entry: entry @ 0.., .. } => *entry,
            Request::Add { entry, kind: AddKind::Recovery, .. } => entry.number(),
            _ => return,
        };
        let metadata = &self.store.metadata;
        // Another recoverer may have closed the ledger with other fragments meanwhile.
        if metadata.is_closed() {
            return;
        }
        assert_eq!(
            metadata.state,
            LedgerState::InRecovery,
            "client {client} fences an open ledger"
        );
        let last = metadata.last_fragment();
        assert!(
            entry >= last.first_entry.wire(),
            "recovery touches entry {entry} of an old fragment"
        );
        let quorum = metadata.quorum;
        for start in 0..quorum.ensemble_size() {
            let window = last.ensemble.iter().cycle().skip(start).take(quorum.write_quorum());
            let unfenced = window.filter(|id| !self.bookies[bookie_index(id)].is_fenced).count();
            assert!(
                unfenced < quorum.ack_quorum(),
                "recovery reads while an ack quorum is unfenced"
            );
        }
    }

    pub(super) fn check_change(&self, next: &LedgerMetadata) {
        assert!(!self.store.metadata.is_closed(), "a closed ledger was changed");
        assert_eq!(LedgerMetadata::decode(LEDGER, &next.encode()).as_ref(), Ok(next));
        let known = &self.store.metadata.fragments;
        for fragment in next.fragments.iter().filter(|it| !known.contains(it)) {
            let is_late = fragment.first_entry < self.store.metadata.last_fragment().first_entry;
            assert!(!is_late, "{fragment:?} starts before the last of {known:?}");
            let members = &fragment.ensemble;
            assert!((1..members.len()).all(|at| !members[..at].contains(&members[at])), "{next:?}");
        }
    }

    /// Lets the weather clear, recovers the ledger, and checks all that anyone was told against
    /// what it then holds. Returns its last entry.
    pub(super) fn settle(&mut self) -> i64 {
        self.weather = Box::new(|_| Fate::PROMPT);
        let recoverer = self.recover();
        self.run_for(SECOND);
        self.close();
        self.run_for(120 * SECOND);
        let reader = self.read(Until::Closed);
        self.run_for(SECOND);

        for client in [recoverer, reader] {
            let outcome = &self.clients[client].outcome;
            assert!(matches!(outcome, Some(Ok(_))), "in fair weather: {outcome:?}");
        }
        let metadata = self.store.metadata.clone();
        let end = metadata.end().expect("recovery closes the ledger");
        assert!(
            self.confirmed <= end,
            "acknowledged entry {} is lost: {metadata:?}",
            self.confirmed
        );
        assert!(self.acknowledged.iter().copied().eq(0..self.acknowledged.len() as i64));
        let kept = &self.payloads[..(end + 1) as usize];
        assert_eq!(metadata.length(), Some(kept.iter().map(|payload| payload.len() as u64).sum()));
        for entry in 0..=end {
            let bookies = metadata.bookies_of(EntryId::at(entry));
            let copies =
                bookies.filter(|id| self.bookies[bookie_index(id)].has_synced(entry)).count();
            assert!(copies >= metadata.quorum.ack_quorum(), "entry {entry} has {copies} copies");
        }

        let expected: Vec<_> = (0..).zip(kept.iter().cloned()).collect();
        assert_eq!(self.clients[reader].read, expected);
        for (number, client) in self.clients.iter().enumerate() {
            let has_ended = client.outcome.is_some() || matches!(client.role, Role::Gone);
            assert!(has_ended, "client {number} never ends");
            assert!(expected.starts_with(&client.read), "client {number} read {:?}", client.read);
            if let Some(Ok(seen)) = &client.outcome {
                assert_eq!(seen.metadata.state, metadata.state, "client {number} saw another end");
                assert!(client.read.is_empty() || client.read == expected);
            }
        }
        if !matches!(self.clients[WRITER].role, Role::Gone) {
            assert!(self.calls.iter().all(Option::is_some), "an append or a force never ends");
        }
        assert!(self.agenda.is_empty(), "a timer outlives its operation");
        end
    }
}
