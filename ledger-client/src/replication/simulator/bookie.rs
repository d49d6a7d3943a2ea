//! Puts the simulator's requests to the model of a bookie that `curator-test`'s embedded one uses.

use std::time::Instant;

use curator_test::{AddMode, BookieStore, Loss, Refusal};

use super::LEDGER;
use crate::BookieError;
use crate::bookie::{AddKind, Answer, Request};

#[derive(Default)]
pub(super) struct Bookie {
    store: BookieStore,
    restarts: u64,
    restarted_at: Option<Instant>,
    /// Whether it has ever been fenced.
    pub(super) is_fenced: bool,
}

impl Bookie {
    pub(super) fn has_synced(&self, entry: i64) -> bool {
        self.store.has_synced(LEDGER.wire(), entry)
    }

    /// A real bookie loses that much in some restarts, and this one in all.
    pub(super) fn restart(&mut self, now: Instant) {
        self.store.restart(Loss { unsynced: true, fences: true });
        self.restarted_at = Some(now);
        self.restarts += 1;
    }

    /// The highest last add confirmed in any entry or explicit record.
    pub(super) fn confirmed(&self) -> i64 {
        self.store.confirmed(LEDGER.wire()).unwrap_or(-1)
    }

    pub(super) fn serve(&mut self, request: Request) -> Result<Answer, BookieError> {
        let answer = Answer {
            connection: self.restarts,
            connected_at: self.restarted_at,
            ..Answer::default()
        };
        self.fill(answer, request).map_err(|refusal| match refusal {
            Refusal::NoLedger | Refusal::NoEntry => BookieError::Absent,
            Refusal::Fenced => BookieError::Fenced,
            Refusal::Unauthorized => BookieError::Unauthorized,
            _ => BookieError::Unsupported,
        })
    }

    fn fill(&mut self, mut answer: Answer, request: Request) -> Result<Answer, Refusal> {
        let (store, ledger) = (&mut self.store, LEDGER.wire());
        match request {
            Request::Add { key, entry, kind } => {
                let mode = match kind {
                    AddKind::Synced => AddMode::Synced,
                    AddKind::Deferred => AddMode::Deferred,
                    AddKind::Recovery | AddKind::Repair => AddMode::Recovery,
                };
                store.add(&key.0, [entry.head(), &entry.payload].concat().into(), mode)?;
            }
            Request::Read { entry } => answer.entries.push(store.read(ledger, entry)?),
            Request::FencingRead { key, entry } => {
                store.fence(ledger, &key.0)?;
                self.is_fenced = true;
                answer.entries.push(store.read(ledger, entry)?);
            }
            Request::BatchRead { first, count, max_bytes } => {
                answer.entries = store.read_batch(ledger, first, count, max_bytes)?;
            }
            Request::Poll { previous, .. } => {
                let (confirmed, next) = store.poll(ledger, previous)?;
                answer.confirmed = Some(confirmed);
                answer.entries.extend(next);
            }
            Request::ReadLac => {
                answer.explicit_lac = store.explicit_lac(ledger);
                answer.entries.extend(store.read(ledger, -1).ok());
            }
            Request::WriteLac { key, body, .. } => store.confirm(&key.0, body)?,
            Request::Force => store.force(ledger),
            Request::Disks | Request::Connect(_) => {
                return Err(Refusal::BadRequest);
            }
        }
        Ok(answer)
    }
}
