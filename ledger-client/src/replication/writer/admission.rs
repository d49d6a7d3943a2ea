//! Which appends a writer takes, and when it sends them.

use bytes::Bytes;

use super::Writer;
use super::backlog::Waiting;
use super::closing::Phase;
use crate::replication::World;
use crate::{EntryId, Error, Result};

impl<T> Writer<T> {
    /// Whether an append would be sent at once. An error means that the writer takes no more
    /// appends.
    pub(crate) fn has_room(&self) -> Result<bool> {
        self.check_open().map(|()| self.is_sending())
    }

    /// Appends an entry with the given id, or else with the next one. A writer's appends either all
    /// have ids or have none. Returns a key for [`Self::abandon`], unless the entry was sent at
    /// once.
    ///
    /// Entries are sent in the order of their ids, whatever the order of the calls. So each entry
    /// holds the exact length of the ledger, and recovery never finds an entry beyond an id that
    /// the caller left out.
    pub(crate) fn append(
        &mut self,
        id: Option<i64>,
        payload: Bytes,
        ticket: T,
        world: &mut dyn World,
    ) -> Option<i64> {
        let key = id.unwrap_or(self.calls);
        self.calls += 1;
        match self.check(id, payload.len()) {
            Err(error) => self.completed.push_back((ticket, Err(error))),
            Ok(()) => {
                let append = Waiting { id, payload, ticket, called_at: world.now() };
                if self.backlog.first().is_none() && self.can_send(&append) {
                    self.send(append, world);
                    // The queue may be full of entries that it keeps for a bookie that is out.
                    // Release those.
                    if !self.replicator.has_room() {
                        self.progress(world);
                    }
                    return None;
                }
                self.backlog.insert(key, append);
            }
        }
        self.progress(world);
        Some(key)
    }

    /// Notes that the future of the append under `key` was dropped. The entry is still written.
    /// `is_it` must recognise the append's ticket, since a refused duplicate has the same key as
    /// the original.
    pub(crate) fn abandon(&mut self, key: i64, is_it: impl Fn(&T) -> bool) {
        self.backlog.abandon(key, is_it);
    }

    /// Notes that a caller has been given the error of its append.
    pub(crate) fn seen(&mut self, error: &Error) {
        use Error::{DuplicateEntry, EntryTooLarge, MissingEntry};
        if matches!(error, EntryTooLarge { .. } | DuplicateEntry { .. } | MissingEntry { .. }) {
            self.refusals.seen();
        }
    }

    /// Makes every appended entry durable. If the caller chooses the ids, it stops before the first
    /// missing id.
    pub(crate) fn force(&mut self, ticket: T, world: &mut dyn World) {
        self.stop_after_unseen_refusal();
        match self.check_open() {
            Err(error) => self.completed.push_back((ticket, Err(error))),
            Ok(()) => {
                let last = self.backlog.run_end(self.replicator.next());
                self.forces.push_back((last, world.now(), ticket));
            }
        }
        self.progress(world);
    }

    fn check_open(&self) -> Result<()> {
        match (self.failure.as_ref().or(self.stopped.as_ref()), &self.phase) {
            (Some(cause), _) => {
                Err(Error::WriterStopped { ledger: self.id(), cause: Box::new(cause.clone()) })
            }
            (None, Phase::Open) => Ok(()),
            (None, _) => Err(Error::WriterClosed { ledger: self.id() }),
        }
    }

    /// Stops the writer if its caller goes on without having seen that an append was refused.
    pub(super) fn stop_after_unseen_refusal(&mut self) {
        if let (Phase::Open, Err(error)) = (&self.phase, self.refusals.check()) {
            self.stopped.get_or_insert(error);
        }
    }

    fn check(&mut self, id: Option<i64>, size: usize) -> Result<()> {
        self.stop_after_unseen_refusal();
        let limit = self.settings.max_backlog_bytes;
        if self.backlog.abandoned_bytes() > limit && matches!(self.phase, Phase::Open) {
            self.stopped.get_or_insert(Error::Backlog { limit });
        }
        self.check_open()?;
        let (ledger, limit) = (self.id(), self.settings.max_entry_size());
        let error = match id {
            _ if size > limit => Error::EntryTooLarge { ledger, size, limit },
            Some(id) if id < self.replicator.next() || self.backlog.contains(id) => {
                Error::DuplicateEntry { ledger, entry: EntryId::at(id) }
            }
            _ => return Ok(()),
        };
        self.refusals.note(&error);
        Err(error)
    }

    fn can_send(&self, append: &Waiting<T>) -> bool {
        append.may_be(self.replicator.next()) && self.is_sending()
    }

    fn is_sending(&self) -> bool {
        self.replicator.has_room() && self.settling_until.is_none()
    }

    /// Sends the waiting appends that there is room for, and refuses those that wait in vain for
    /// an earlier id.
    pub(super) fn admit(&mut self, world: &mut dyn World) {
        while self.backlog.first().is_some_and(|append| self.can_send(append))
            && let Some(append) = self.backlog.pop()
        {
            self.send(append, world);
            self.replicator.release(world.now());
        }
        if self.backlog.first().is_none_or(|append| append.may_be(self.replicator.next())) {
            self.stranded_since = None;
            return;
        }
        let since = *self.stranded_since.get_or_insert(world.now());
        let can_be_filled = self.check_open().is_ok();
        if !can_be_filled || since + self.settings.operation_timeout <= world.now() {
            let entry = EntryId::at(self.replicator.next());
            let error = Error::MissingEntry { ledger: self.id(), entry };
            (0..self.refuse_waiting(&error)).for_each(|_| self.refusals.note(&error));
            if !can_be_filled {
                self.stopped.get_or_insert(error);
            }
        }
    }

    /// Ends all waiting appends, and says how many there were.
    pub(super) fn refuse_waiting(&mut self, error: &Error) -> usize {
        self.stranded_since = None;
        let before = self.completed.len();
        let refused = std::iter::from_fn(|| self.backlog.pop());
        self.completed.extend(refused.map(|append| (append.ticket, Err(error.clone()))));
        self.completed.len() - before
    }
}
