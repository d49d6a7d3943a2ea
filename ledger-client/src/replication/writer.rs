//! The one writer of a ledger: admits appends, acknowledges them in order, replaces bookies,
//! tells readers how far they may go, and closes.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::publisher::Publisher;
use super::replicator::Replicator;
use super::update::{Intent, Update};
use super::{Event, Machine, Refusals, World, earliest};
use crate::bookie::{AddKind, Reply, Request, Tag};
use crate::metadata::Versioned;
use crate::model::entry::Seal;
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, EntryId, Error, LedgerId, LedgerState, Result};

/// How long a close waits for the copies beyond the ack quorum. The process may exit right
/// after it, and nobody would know that those copies were never made.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

/// What a waiting append costs to hold, beyond its payload.
const WAITING_OVERHEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// A bookie acknowledges an entry once its journal is synced.
    Synced,
    /// A bookie acknowledges at once, and only a force confirms entries.
    Deferred,
}

impl Durability {
    pub(crate) fn add_kind(self) -> AddKind {
        match self {
            Self::Synced => AddKind::Synced,
            Self::Deferred => AddKind::Deferred,
        }
    }
}

/// Callers hand in a ticket `T` with each append and force, and get it back with the result.
pub(crate) struct Writer<T> {
    ledger: Versioned,
    seal: Seal,
    settings: Settings,
    durability: Durability,
    replicator: Replicator,
    /// Appends that have not been sent: by entry id if the caller chose it, else by call order.
    /// The callers' futures bound this, and `max_backlog_bytes` bounds the rest.
    waiting: BTreeMap<i64, Waiting<T>>,
    /// The cost of the waiting appends whose futures were dropped.
    backlog: usize,
    refusals: Refusals,
    /// Why no more appends are taken, though those that were taken are still written.
    stopped: Option<Error>,
    calls: i64,
    /// Since when the first waiting append has lacked its predecessor.
    gap_since: Option<Instant>,
    /// The tickets of the entries that are sent and not acknowledged, in order.
    sent: VecDeque<T>,
    sent_length: u64,
    confirmed: Mark,
    /// Each with the entry that it must cover.
    forces: VecDeque<(i64, T)>,
    forcing: Option<Forcing>,
    /// Under deferred sync: the connection on which each bookie last acknowledged, and the
    /// highest entry that it has.
    unsynced: HashMap<BookieId, (u64, i64)>,
    publisher: Publisher,
    /// While the ensemble changes, or the ledger's state is being read, nothing is acknowledged.
    change: Option<Update>,
    /// A bookie can lose a fence when it restarts: that of a ledger of which it held no entry, that
    /// of a deleted one, or one that it had not synced. So an answer on a connection that is newer
    /// than this counts only once the metadata has shown that no recovery had begun.
    open_at: Instant,
    newest_connection: Option<Instant>,
    failure: Option<Error>,
    phase: Phase,
    completed: VecDeque<(T, Result<i64>)>,
}

struct Waiting<T> {
    id: Option<i64>,
    payload: Bytes,
    ticket: T,
    /// Its part of the backlog, which is 0 until its future is dropped.
    cost: usize,
}

/// An entry and the ledger's length up to it.
#[derive(Clone, Copy)]
struct Mark {
    entry: i64,
    length: u64,
}

struct Forcing {
    covers: Mark,
    unanswered: usize,
}

enum Phase {
    Open,
    /// Closing, once the appends have ended.
    Draining {
        stragglers_until: Option<Instant>,
    },
    Closing(Update),
    Closed(Result<Versioned>),
}

impl<T> Writer<T> {
    /// The ledger was open at some time after `open_at`.
    pub(crate) fn new(
        ledger: Versioned,
        open_at: Instant,
        durability: Durability,
        settings: Settings,
    ) -> Self {
        let seal = ledger.metadata.seal();
        Self {
            replicator: Replicator::new(&ledger.metadata, seal.key, durability.add_kind(), -1),
            publisher: Publisher::new(ledger.metadata.quorum, settings.publish_delay),
            ledger,
            seal,
            settings,
            durability,
            waiting: BTreeMap::new(),
            backlog: 0,
            refusals: Refusals::default(),
            stopped: None,
            calls: 0,
            gap_since: None,
            sent: VecDeque::new(),
            sent_length: 0,
            confirmed: Mark { entry: -1, length: 0 },
            forces: VecDeque::new(),
            forcing: None,
            unsynced: HashMap::new(),
            change: None,
            open_at,
            newest_connection: None,
            failure: None,
            phase: Phase::Open,
            completed: VecDeque::new(),
        }
    }

    pub(crate) fn ledger(&self) -> &Versioned {
        &self.ledger
    }

    /// The last add confirmed.
    pub(crate) fn confirmed(&self) -> i64 {
        self.confirmed.entry
    }

    /// The payload bytes up to the last add confirmed.
    pub(crate) fn length(&self) -> u64 {
        self.confirmed.length
    }

    /// Whether an append would be sent at once. An error says why none ever will.
    pub(crate) fn has_room(&self) -> Result<bool> {
        self.refusal().map_or(Ok(self.replicator.has_room(self.settings.max_pending_bytes)), Err)
    }

    /// The next ticket whose call has ended, with the entry that it wrote or confirmed.
    pub(crate) fn poll_completed(&mut self) -> Option<(T, Result<i64>)> {
        self.completed.pop_front()
    }

    /// How the close ended, once it has.
    pub(crate) fn closed(&self) -> Option<&Result<Versioned>> {
        if let Phase::Closed(outcome) = &self.phase { Some(outcome) } else { None }
    }

    /// Appends under the given id or the next. Unless the append is sent at once, a key for
    /// [`Self::abandon`] is returned. A writer gets ids with all of its appends or with none.
    ///
    /// Entries leave in the order of their ids whatever the order of the calls, so the length in
    /// each is exact, and recovery never finds an entry beyond a hole that the caller left.
    pub(crate) fn append(
        &mut self,
        id: Option<i64>,
        payload: Bytes,
        ticket: T,
        world: &mut dyn World,
    ) -> Option<i64> {
        let key = id.unwrap_or(self.calls);
        self.calls += 1;
        if let Err(error) = self.check(id, payload.len()) {
            self.completed.push_back((ticket, Err(error)));
            self.progress(world);
            return Some(key);
        }
        let append = Waiting { id, payload, ticket, cost: 0 };
        if self.waiting.is_empty() && self.can_send(&append) {
            self.send(append, world);
            return None;
        }
        self.waiting.insert(key, append);
        self.progress(world);
        self.waiting.contains_key(&key).then_some(key)
    }

    /// Notes that nobody waits for the append under `key` any more, if `is_it` knows its ticket.
    /// It is written all the same.
    pub(crate) fn abandon(&mut self, key: i64, is_it: impl Fn(&T) -> bool) {
        if let Some(append) = self.waiting.get_mut(&key)
            && append.cost == 0
            && is_it(&append.ticket)
        {
            append.cost = append.payload.len() + WAITING_OVERHEAD;
            self.backlog += append.cost;
        }
    }

    /// Notes that a caller has been given the error of its append.
    pub(crate) fn seen(&mut self, error: &Error) {
        use Error::{DuplicateEntry, EntryTooLarge, MissingEntry};
        if matches!(error, EntryTooLarge { .. } | DuplicateEntry { .. } | MissingEntry { .. }) {
            self.refusals.seen();
        }
    }

    /// Confirms every entry that has been appended, up to the first gap in chosen ids.
    pub(crate) fn force(&mut self, ticket: T, world: &mut dyn World) {
        self.heed_refusals();
        match self.refusal() {
            Some(error) => self.completed.push_back((ticket, Err(error))),
            None => {
                let next = self.replicator.next();
                let run = (next..).zip(self.waiting.values());
                let run = run.take_while(|(entry, append)| append.id.is_none_or(|id| id == *entry));
                self.forces.push_back((next - 1 + run.count() as i64, ticket));
            }
        }
        self.progress(world);
    }

    pub(crate) fn close(&mut self, world: &mut dyn World) {
        if matches!(self.phase, Phase::Open) {
            self.heed_refusals();
            self.phase = Phase::Draining { stragglers_until: None };
            self.progress(world);
        }
    }

    /// Ends everything at once, because no more events will come.
    pub(crate) fn abort(&mut self, error: Error) {
        if self.closed().is_none() {
            self.fail(error.clone());
            self.phase = Phase::Closed(Err(error));
        }
    }

    fn id(&self) -> LedgerId {
        self.ledger.metadata.id
    }

    fn refusal(&self) -> Option<Error> {
        match (self.failure.as_ref().or(self.stopped.as_ref()), &self.phase) {
            (Some(cause), _) => {
                Some(Error::WriterStopped { ledger: self.id(), cause: Box::new(cause.clone()) })
            }
            (None, Phase::Open) => None,
            (None, _) => Some(Error::WriterClosed { ledger: self.id() }),
        }
    }

    /// Stops the writer if its caller goes on without having seen that an append was refused.
    fn heed_refusals(&mut self) {
        if let (Phase::Open, Err(error)) = (&self.phase, self.refusals.check()) {
            self.stopped.get_or_insert(error);
        }
    }

    fn check(&mut self, id: Option<i64>, size: usize) -> Result<()> {
        self.heed_refusals();
        if self.backlog > self.settings.max_backlog_bytes && matches!(self.phase, Phase::Open) {
            self.stopped.get_or_insert(Error::Backlog { limit: self.settings.max_backlog_bytes });
        }
        self.refusal().map_or(Ok(()), Err)?;
        let (ledger, limit) = (self.id(), self.settings.max_entry_size());
        let error = match id {
            _ if size > limit => Error::EntryTooLarge { ledger, size, limit },
            Some(id) if id < self.replicator.next() || self.waiting.contains_key(&id) => {
                Error::DuplicateEntry { ledger, entry: EntryId::at(id) }
            }
            _ => return Ok(()),
        };
        self.refusals.note(&error);
        Err(error)
    }

    fn is_next(&self, append: &Waiting<T>) -> bool {
        append.id.is_none_or(|id| id == self.replicator.next())
    }

    fn can_send(&self, append: &Waiting<T>) -> bool {
        self.is_next(append) && self.replicator.has_room(self.settings.max_pending_bytes)
    }

    fn send(&mut self, append: Waiting<T>, world: &mut dyn World) {
        self.backlog -= append.cost;
        self.sent_length += append.payload.len() as u64;
        let id = self.replicator.next();
        let entry = self.seal.entry(id, self.confirmed.entry, self.sent_length, append.payload);
        self.replicator.push(entry, world);
        self.sent.push_back(append.ticket);
        self.publisher.carried(self.confirmed.entry);
        self.gap_since = None;
    }

    fn handle_reply(&mut self, reply: Reply, world: &mut dyn World) -> Result<()> {
        let Reply { bookie, tag, result } = reply;
        if let (Durability::Deferred, Ok(answer)) = (self.durability, &result) {
            self.check_continuity(&bookie, tag, answer.connection)?;
        }
        match (tag, result) {
            (Tag::Add(entry), result) => {
                let connected_at = result.as_ref().ok().and_then(|answer| answer.connected_at);
                self.newest_connection = self.newest_connection.max(connected_at);
                self.replicator.handle_reply(bookie, entry, result.map(drop), world)?;
            }
            (Tag::Force, Err(source)) => {
                return Err(Error::Bookie { ledger: self.id(), bookie, source });
            }
            (Tag::Force, Ok(_)) => {
                if let Some(forced) = self.forcing.take_if(|forcing| {
                    forcing.unanswered -= 1;
                    forcing.unanswered == 0
                }) {
                    self.confirmed = forced.covers;
                }
            }
            (Tag::WriteLac(entry), result) => {
                self.publisher.handle_reply(entry, result.is_ok(), world.now());
            }
            _ => {}
        }
        Ok(())
    }

    /// A bookie that restarts may lose what it acknowledged without syncing, and would still
    /// confirm a force. Only an unbroken connection shows that it has not restarted.
    fn check_continuity(&mut self, bookie: &BookieId, tag: Tag, connection: u64) -> Result<()> {
        let (known, highest) = self.unsynced.entry(bookie.clone()).or_insert((connection, -1));
        if std::mem::replace(known, connection) != connection && *highest > self.confirmed.entry {
            let source =
                BookieError::Disconnected("entries that it had not synced may be lost".into());
            return Err(Error::Bookie { ledger: self.id(), bookie: bookie.clone(), source });
        }
        if let Tag::Add(entry) = tag {
            *highest = entry.max(*highest);
        }
        Ok(())
    }

    /// Does all that the state and the time allow.
    fn progress(&mut self, world: &mut dyn World) {
        let is_writing = matches!(self.phase, Phase::Open | Phase::Draining { .. });
        if is_writing
            && self.failure.is_none()
            && let Err(error) = self.replicate(world)
        {
            self.fail(error);
        }
        self.progress_close(world);
    }

    fn replicate(&mut self, world: &mut dyn World) -> Result<()> {
        loop {
            if let Some(change) = &self.change {
                let Some(outcome) = change.outcome() else { break };
                let is_new_ensemble = !change.is_confirmation();
                self.change = None;
                self.ledger = outcome?;
                if is_new_ensemble {
                    self.replicator.adopt(&self.ledger.metadata.last_fragment().ensemble, world);
                    metrics::counter!("ledger_ensemble_changes_total").increment(1);
                }
            }
            if self.newest_connection >= Some(self.open_at) && !self.sent.is_empty() {
                self.open_at = world.now();
                self.change =
                    Some(Update::start(Intent::ConfirmOpen, self.ledger.clone(), None, world));
                break;
            }
            self.acknowledge();
            let Some(replacement) = self.replicator.plan_replacement(world) else { break };
            // No timeout: an attempt whose reply was lost may still take effect, so the old
            // ensemble can never be used again. Appends have their own deadline.
            let intent = Intent::ChangeEnsemble(replacement);
            self.change = Some(Update::start(intent, self.ledger.clone(), None, world));
        }
        // Forgiving during a change would let dead spares take turns, with no pause in between.
        if self.change.is_none()
            && let Some(shortage) = self.replicator.obstacle()
        {
            // Credentials that have never worked are wrong. Those that have may be in renewal.
            if self.replicator.acked() < 0 && shortage.is_due_to_handshakes() {
                return Err(shortage.clone().into());
            }
            self.replicator.forgive();
        }
        self.admit(world);
        self.progress_forces(world);
        self.publisher.progress(
            self.confirmed.entry,
            &self.seal,
            self.replicator.ensemble(),
            world,
        );
        match self.append_deadline() {
            Some(deadline) if deadline <= world.now() => Err(self.overdue()),
            _ => Ok(()),
        }
    }

    fn overdue(&self) -> Error {
        let waiting_for = match (&self.change, self.replicator.obstacle()) {
            (Some(check), _) if check.is_confirmation() => {
                "its metadata, after a new connection to a bookie"
            }
            (Some(_), _) => "storing a new ensemble in its metadata",
            (None, Some(shortage)) => return shortage.clone().into(),
            (None, None) => "an ack quorum",
        };
        Error::Timeout { ledger: self.id(), waiting_for, after: self.settings.operation_timeout }
    }

    fn acknowledge(&mut self) {
        let first = self.replicator.acked() + 1;
        self.replicator.advance();
        for entry in first..=self.replicator.acked() {
            let ticket = self.sent.pop_front().expect("every sent entry has a ticket");
            self.completed.push_back((ticket, Ok(entry)));
        }
        if self.durability == Durability::Synced {
            self.confirmed = self.acked();
        }
    }

    fn acked(&self) -> Mark {
        Mark { entry: self.replicator.acked(), length: self.replicator.acked_length() }
    }

    fn admit(&mut self, world: &mut dyn World) {
        while self.waiting.first_key_value().is_some_and(|(_, append)| self.can_send(append))
            && let Some((_, append)) = self.waiting.pop_first()
        {
            self.send(append, world);
        }
        if self.waiting.first_key_value().is_none_or(|(_, append)| self.is_next(append)) {
            self.gap_since = None;
            return;
        }
        let since = *self.gap_since.get_or_insert(world.now());
        let can_be_filled = self.refusal().is_none();
        if !can_be_filled || since + self.settings.operation_timeout <= world.now() {
            let entry = EntryId::at(self.replicator.next());
            let error = Error::MissingEntry { ledger: self.id(), entry };
            (0..self.waiting.len()).for_each(|_| self.refusals.note(&error));
            self.refuse_waiting(&error);
            if !can_be_filled {
                self.stopped.get_or_insert(error);
            }
        }
    }

    fn refuse_waiting(&mut self, error: &Error) {
        (self.gap_since, self.backlog) = (None, 0);
        let refused = std::mem::take(&mut self.waiting).into_values();
        self.completed.extend(refused.map(|append| (append.ticket, Err(error.clone()))));
    }

    fn progress_forces(&mut self, world: &mut dyn World) {
        let confirmed = self.confirmed.entry;
        while let Some((_, ticket)) = self.forces.pop_front_if(|(entry, _)| *entry <= confirmed) {
            self.completed.push_back((ticket, Ok(confirmed)));
        }
        // A close forces too: it would otherwise cut off entries whose appends have succeeded.
        let wanted = match (self.forces.front(), &self.phase) {
            (Some((entry, _)), _) => *entry,
            (None, Phase::Draining { .. }) => self.replicator.next() - 1,
            (None, _) => return,
        };
        // Only what bookies acknowledged before the force left is certain to be synced by it.
        let covers = self.acked();
        if self.forcing.is_none() && confirmed < wanted && wanted <= covers.entry {
            let ensemble = self.replicator.ensemble();
            ensemble.iter().for_each(|bookie| world.send(bookie, Request::Force));
            self.forcing = Some(Forcing { covers, unanswered: ensemble.len() });
        }
    }

    fn progress_close(&mut self, world: &mut dyn World) {
        if let Phase::Draining { stragglers_until } = &mut self.phase {
            if self.failure.is_none() {
                if !self.waiting.is_empty() || self.confirmed.entry + 1 < self.replicator.next() {
                    return;
                }
                let until = *stragglers_until.get_or_insert(world.now() + STRAGGLER_GRACE);
                if !self.replicator.is_idle() && world.now() < until {
                    return;
                }
            }
            // A change that is under way holds no entry, so it does not matter whether it lands.
            self.change = None;
            let last_entry = EntryId::from_wire(self.confirmed.entry);
            let end = LedgerState::Closed { last_entry, length: self.confirmed.length };
            let timeout = Some(self.settings.operation_timeout);
            self.phase = Phase::Closing(Update::start(
                Intent::Close(end),
                self.ledger.clone(),
                timeout,
                world,
            ));
        }
        if let Phase::Closing(update) = &self.phase
            && let Some(outcome) = update.outcome()
        {
            if let Ok(closed) = &outcome {
                tracing::info!(ledger = %self.id(), last_entry = self.confirmed.entry, "closed");
                self.ledger = closed.clone();
            }
            self.replicator.abandon();
            self.phase =
                Phase::Closed(self.failure.clone().or(self.stopped.clone()).map_or(outcome, Err));
        }
    }

    fn fail(&mut self, error: Error) {
        tracing::warn!(ledger = %self.id(), %error, "the writer has stopped");
        let unknown = self.sent.drain(..).chain(self.forces.drain(..).map(|(_, ticket)| ticket));
        self.completed.extend(unknown.map(|ticket| (ticket, Err(error.clone().in_doubt()))));
        let cause = Box::new(error.clone());
        self.refuse_waiting(&Error::WriterStopped { ledger: self.id(), cause });
        self.replicator.abandon();
        self.change = None;
        self.failure = Some(error);
    }

    fn append_deadline(&self) -> Option<Instant> {
        Some(self.replicator.waiting_since()? + self.settings.operation_timeout)
    }
}

impl<T> Machine for Writer<T> {
    fn handle(&mut self, event: Event, world: &mut dyn World) {
        match (event, &mut self.phase) {
            (_, Phase::Closed(_)) => return,
            (event, Phase::Closing(update)) => update.handle(event, world),
            _ if self.failure.is_some() => {}
            (Event::Reply(reply), _) => {
                if let Err(error) = self.handle_reply(reply, world) {
                    self.fail(error);
                }
            }
            (event, _) => {
                if let Some(change) = &mut self.change {
                    change.handle(event, world);
                }
            }
        }
        self.progress(world);
    }

    fn deadline(&self) -> Option<Instant> {
        let stragglers_until = match &self.phase {
            Phase::Closing(update) => return update.deadline(),
            Phase::Closed(_) => return None,
            _ if self.failure.is_some() => return None,
            Phase::Open => None,
            Phase::Draining { stragglers_until } => *stragglers_until,
        };
        earliest([
            self.change.as_ref().map_or_else(|| self.replicator.deadline(), Update::deadline),
            self.append_deadline(),
            self.gap_since.map(|since| since + self.settings.operation_timeout),
            self.publisher.deadline(),
            stragglers_until,
        ])
    }
}
