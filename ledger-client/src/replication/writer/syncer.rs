//! Confirms entries under deferred sync, by having the whole ensemble sync its journals.

use std::collections::HashMap;

use crate::bookie::{Request, Tag};
use crate::replication::World;
use crate::{BookieError, BookieId};

/// An entry and the ledger's length up to it.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub(super) entry: i64,
    pub(super) length: u64,
}

#[derive(Default)]
pub(super) struct Syncer {
    /// What the force that is under way covers, and how many bookies have yet to answer it.
    forcing: Option<(Mark, usize)>,
    /// The connection on which each bookie last answered, and the highest entry that it has.
    bookies: HashMap<BookieId, (u64, i64)>,
}

impl Syncer {
    /// Starts a force, unless one is under way. A force is certain to sync only the entries that
    /// the bookie had acknowledged before the force was sent, so `acked` must cover no others.
    pub(super) fn force(&mut self, acked: Mark, ensemble: &[BookieId], world: &mut dyn World) {
        if self.forcing.is_none() {
            ensemble.iter().for_each(|bookie| world.send(bookie, Request::Force));
            self.forcing = Some((acked, ensemble.len()));
        }
    }

    /// Takes one bookie's answer to the force. After the last answer, returns what is now
    /// confirmed.
    pub(super) fn forced(&mut self) -> Option<Mark> {
        let done = self.forcing.take_if(|(_, unanswered)| {
            *unanswered -= 1;
            *unanswered == 0
        });
        done.map(|(covered, _)| covered)
    }

    /// Fails if the bookie has unsynced entries and answers on a new connection.
    ///
    /// A bookie that restarts may lose entries that it acknowledged without syncing, and would
    /// still answer a force with success. Only an unbroken connection shows that it has not
    /// restarted.
    pub(super) fn check_continuity(
        &mut self,
        bookie: &BookieId,
        tag: Tag,
        connection: u64,
        confirmed: i64,
    ) -> Result<(), BookieError> {
        let (known, highest) = self.bookies.entry(bookie.clone()).or_insert((connection, -1));
        if std::mem::replace(known, connection) != connection && *highest > confirmed {
            let reason = "entries that it had not synced may be lost";
            return Err(BookieError::Disconnected(reason.into()));
        }
        if let Tag::Add(entry) = tag {
            *highest = entry.max(*highest);
        }
        Ok(())
    }
}
