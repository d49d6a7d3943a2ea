//! Asks all bookies of a ledger's last fragment for its last add confirmed.

use std::time::Instant;

use super::{Event, Machine, Operation, World};
use crate::bookie::{Answer, Reply, Request, Tag};
use crate::model::entry::Seal;
use crate::{BookieError, BookieId, Error, LedgerId, LedgerMetadata, Quorum, Result};

/// Collects one answer from each bookie of the last fragment. It is done when the bookies that have
/// not answered are too few to make an ack quorum in any write set.
pub(super) struct Survey {
    ledger: LedgerId,
    quorum: Quorum,
    ensemble: Vec<BookieId>,
    /// By position; `None` while the bookie has not replied.
    replies: Vec<Option<Result<(), BookieError>>>,
    confirmed: i64,
}

impl Survey {
    pub(super) fn start(
        metadata: &LedgerMetadata,
        request: &Request,
        world: &mut dyn World,
    ) -> Self {
        let ensemble = metadata.last_fragment().ensemble.clone();
        ensemble.iter().for_each(|bookie| world.send(bookie, request.clone()));
        Self {
            ledger: metadata.id,
            quorum: metadata.quorum,
            replies: vec![None; ensemble.len()],
            ensemble,
            // The bookies of an empty fragment know no entry, but the metadata proves that all
            // entries before it are confirmed. Starting lower would mean asking the bookies of
            // older fragments, some of which were replaced because they had failed (BookKeeper
            // #2615).
            confirmed: metadata.confirmed(),
        }
    }

    /// Takes the last add confirmed that a bookie knows.
    pub(super) fn record(&mut self, bookie: &BookieId, confirmed: Result<i64, BookieError>) {
        let mut slots = self.ensemble.iter().zip(&mut self.replies);
        let Some((_, slot)) = slots.find(|(member, slot)| *member == bookie && slot.is_none())
        else {
            return;
        };
        *slot = Some(match confirmed {
            Ok(confirmed) => {
                self.confirmed = self.confirmed.max(confirmed);
                Ok(())
            }
            Err(BookieError::Absent) => Ok(()),
            // Nothing is known of a bookie that failed: it may be unfenced and taking adds.
            Err(error) => Err(error),
        });
    }

    /// The last add confirmed once enough bookies have answered, or an error once too many have
    /// failed.
    pub(super) fn outcome(&self) -> Option<Result<i64>> {
        if self.quorum.is_covered(|position| matches!(self.replies[position], Some(Ok(())))) {
            return Some(Ok(self.confirmed));
        }
        if self.quorum.is_covered(|position| !matches!(self.replies[position], Some(Err(_)))) {
            return None;
        }
        let failures: Vec<_> = (self.ensemble.iter().zip(&self.replies))
            .filter_map(|(bookie, reply)| Some((bookie.clone(), reply.clone()?.err()?)))
            .collect();
        Some(Err(match failures.iter().find(|(_, error)| *error == BookieError::Unauthorized) {
            Some((bookie, _)) => {
                Error::Unauthorized { ledger: self.ledger, bookie: bookie.clone() }
            }
            None => Error::TooFewAnswers { ledger: self.ledger, failures },
        }))
    }
}

/// Finds the last add confirmed of an open ledger without disturbing its writer, and the highest
/// entry that the bookies that answered have.
pub(crate) struct LacQuery {
    seal: Seal,
    survey: Survey,
    stored: i64,
}

impl LacQuery {
    pub(crate) fn start(metadata: &LedgerMetadata, seal: Seal, world: &mut dyn World) -> Self {
        Self { seal, survey: Survey::start(metadata, &Request::ReadLac, world), stored: -1 }
    }

    /// The higher of the two values that a reply can hold: the one that the writer published, and
    /// the one in the bookie's last entry. Either may be missing (BookKeeper #1195).
    fn highest(&mut self, answer: Answer) -> Result<i64, BookieError> {
        let mut confirmed = -1;
        if let Some(body) = answer.explicit_lac {
            confirmed = self.seal.verify_explicit_lac(&body)?;
        }
        for stored in answer.entries {
            let last = self.seal.verify_any(stored)?;
            confirmed = confirmed.max(last.confirmed());
            self.stored = self.stored.max(last.number());
        }
        Ok(confirmed)
    }
}

impl Machine for LacQuery {
    fn handle(&mut self, event: Event, world: &mut dyn World) {
        let Event::Reply(Reply { bookie, tag, result }) = event else { return };
        match (tag, result) {
            // A bookie also answers "absent" to this request after an I/O error, and while it is
            // unsure whether it has lost data. A plain read reports those cases as errors.
            (Tag::ReadLac, Err(BookieError::Absent)) => {
                world.send(&bookie, Request::Read { entry: -1 })
            }
            (_, result) => {
                let confirmed = result.and_then(|answer| self.highest(answer));
                self.survey.record(&bookie, confirmed);
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }
}

impl Operation for LacQuery {
    type Output = (i64, i64);

    fn take_outcome(&mut self) -> Option<Result<(i64, i64)>> {
        Some(self.survey.outcome()?.map(|confirmed| (confirmed, self.stored.max(confirmed))))
    }
}
