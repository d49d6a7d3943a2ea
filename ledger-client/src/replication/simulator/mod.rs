//! Runs the real machines against simulated bookies, metadata and time.
//!
//! A [`Weather`] function decides the fate of every message. `random` draws it from a seed, and
//! `history` scripts the bugs that the Java client has had. `copies` counts the entries on each
//! bookie, and `outages` has what clients must ride out.

mod bookie;
mod checks;
mod copies;
mod history;
mod outages;
mod random;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::bookie::Bookie;
use super::{Durability, Event, Machine, Operation, Reader, Recovery, Until, World, Writer};
use crate::bookie::{Reply, Request};
use crate::metadata::{Version, Versioned};
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, Error, LedgerId, LedgerMetadata, Quorum, Result, Shortage};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const LEDGER: LedgerId = LedgerId(7);
/// Clients are numbered as they start, and the writer is the first.
const WRITER: usize = 0;

/// A message that a client is sending.
struct Message<'a> {
    from: usize,
    /// The bookie and the request, or `None` for the metadata store.
    to: Option<(usize, &'a Request)>,
    at: Duration,
}

#[derive(Clone)]
enum Fate {
    /// It takes so long there and so long back.
    Served(Duration, Duration),
    /// As `Served`, with a bit flipped in the reply's entry of this index, or in its last.
    Corrupted(Duration, Duration, usize),
    /// The client gets the error after `fails`. The request may arrive before or after that.
    Failed { error: BookieError, fails: Duration, arrives: Option<Duration> },
}

impl Fate {
    const PROMPT: Self = Self::Served(MS, MS);
    const REFUSED: Self =
        Self::Failed { error: BookieError::Failed(501), fails: MS, arrives: None };
    const IGNORED: Self =
        Self::Failed { error: BookieError::Timeout, fails: Duration::from_secs(10), arrives: None };
}

type Weather = Box<dyn FnMut(&Message<'_>) -> Fate>;

enum Role {
    Writer(Box<Writer<usize>>),
    Recoverer(Box<Recovery>),
    Reader(Box<Reader>),
    /// It has ended or crashed.
    Gone,
}

struct Client {
    role: Role,
    /// Counts its metadata requests. Only the result of the latest reaches it.
    metadata_request: u64,
    tick_at: Option<Instant>,
    /// How its close, recovery or read ended.
    outcome: Option<Result<Versioned>>,
    read: Vec<(i64, Bytes)>,
}

type Happening = Box<dyn FnOnce(&mut Sim)>;

struct Sim {
    start: Instant,
    elapsed: Duration,
    agenda: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    settings: Settings,
    weather: Weather,
    store: Versioned,
    bookies: Vec<Bookie>,
    clients: Vec<Client>,
    /// By ticket: how each append or force has ended.
    calls: Vec<Option<Result<i64>>>,
    /// By entry id.
    payloads: Vec<Bytes>,
    /// Every end of an append, in the order in which they came.
    acknowledged: Vec<i64>,
    forces: Vec<usize>,
    /// The highest last add confirmed that the writer has had.
    confirmed: i64,
}

fn bookie_id(index: usize) -> BookieId {
    format!("b{index}").parse().unwrap()
}

fn bookie_index(id: &BookieId) -> usize {
    id.as_str()[1..].parse().unwrap()
}

impl Sim {
    /// A new ledger on the first bookies, with its writer.
    fn new(quorum: Quorum, spares: usize, durability: Durability, settings: Settings) -> Self {
        let ensemble = (0..quorum.ensemble_size()).map(bookie_id).collect();
        let metadata = Arc::new(LedgerMetadata::new(LEDGER, quorum, ensemble));
        let store = Versioned { metadata, version: Version { incarnation: 0, number: 0 } };
        let start = Instant::now();
        let writer = Writer::new(store.clone(), start, durability, settings, start);
        // The jitter of pauses comes from this thread's generator.
        fastrand::seed(0);
        let mut sim = Self {
            start,
            elapsed: Duration::ZERO,
            agenda: BTreeMap::new(),
            scheduled: 0,
            settings,
            weather: Box::new(|_| Fate::PROMPT),
            store,
            bookies: (0..quorum.ensemble_size() + spares).map(|_| Bookie::default()).collect(),
            clients: Vec::new(),
            calls: Vec::new(),
            payloads: Vec::new(),
            acknowledged: Vec::new(),
            forces: Vec::new(),
            confirmed: -1,
        };
        sim.join(|_| Role::Writer(Box::new(writer)));
        sim
    }

    fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.agenda.insert((self.elapsed + delay, self.scheduled), Box::new(happening));
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.elapsed + duration;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), happening) = next.remove_entry();
            self.elapsed = at;
            happening(self);
            assert!(self.scheduled < 1_000_000, "the machines spin");
        }
        self.elapsed = end;
    }

    /// Appends the next payload, or with ids the payload of that entry.
    fn append(&mut self, id: Option<usize>, size: usize) {
        let entry = id.unwrap_or(self.payloads.len());
        self.payloads.resize(self.payloads.len().max(entry + 1), Bytes::new());
        let payload = Bytes::from(vec![entry as u8; size]);
        self.payloads[entry] = payload.clone();
        self.call_writer(|writer, ticket, world| {
            writer.append(id.map(|id| id as i64), payload, ticket, world);
        });
    }

    fn force(&mut self) {
        self.forces.push(self.calls.len());
        self.call_writer(Writer::force);
    }

    fn call_writer(&mut self, call: impl FnOnce(&mut Writer<usize>, usize, &mut dyn World)) {
        let ticket = self.calls.len();
        self.calls.push(None);
        self.with_writer(|writer, world| call(writer, ticket, world));
    }

    fn with_writer(&mut self, call: impl FnOnce(&mut Writer<usize>, &mut dyn World)) {
        self.with_client(WRITER, |role, world| {
            if let Role::Writer(writer) = role {
                call(writer, world);
            }
        });
    }

    fn close(&mut self) {
        self.with_writer(Writer::close);
    }

    /// Starts a recoverer, and returns its number.
    fn recover(&mut self) -> usize {
        let (ledger, settings) = (self.store.clone(), self.settings);
        let seal = ledger.metadata.seal();
        self.join(|world| Role::Recoverer(Box::new(Recovery::start(ledger, seal, settings, world))))
    }

    /// Starts a reader from entry 0, and returns its number.
    fn read(&mut self, until: Until) -> usize {
        let (ledger, settings) = (self.store.clone(), self.settings);
        let seal = ledger.metadata.seal();
        self.join(|world| {
            Role::Reader(Box::new(Reader::start(ledger, seal, -1, (0, until), &settings, world)))
        })
    }

    fn restart(&mut self, bookie: usize) {
        let now = self.start + self.elapsed;
        self.bookies.get_mut(bookie).into_iter().for_each(|bookie| bookie.restart(now));
    }

    /// What it has sent is still on its way.
    fn crash(&mut self, client: usize) {
        self.clients[client].role = Role::Gone;
    }

    fn join(&mut self, start: impl FnOnce(&mut dyn World) -> Role) -> usize {
        let (role, read) = (Role::Gone, Vec::new());
        self.clients.push(Client { role, metadata_request: 0, tick_at: None, outcome: None, read });
        let client = self.clients.len() - 1;
        self.with_client(client, |role, world| *role = start(world));
        client
    }

    fn tell(&mut self, client: usize, event: Event) {
        self.with_client(client, |role, world| match role {
            Role::Writer(writer) => writer.handle(event, world),
            Role::Recoverer(recovery) => recovery.handle(event, world),
            Role::Reader(reader) => reader.handle(event, world),
            Role::Gone => {}
        });
    }

    /// Lets a client act, collects its results and sets its timer.
    fn with_client(&mut self, client: usize, act: impl FnOnce(&mut Role, &mut dyn World)) {
        let mut role = std::mem::replace(&mut self.clients[client].role, Role::Gone);
        act(&mut role, &mut Outlet { sim: self, client });
        let (outcome, deadline) = match &mut role {
            Role::Writer(writer) => {
                while let Some((ticket, result)) = writer.poll_completed() {
                    let is_append = !self.forces.contains(&ticket);
                    self.acknowledged.extend(result.as_ref().ok().filter(|_| is_append));
                    assert!(self.calls[ticket].replace(result).is_none(), "a call ended twice");
                }
                self.confirmed = writer.confirmed();
                (writer.closed().cloned(), writer.deadline())
            }
            Role::Recoverer(recovery) => (recovery.take_outcome(), recovery.deadline()),
            Role::Reader(reader) => (self.drain(client, reader), reader.deadline()),
            Role::Gone => return,
        };
        if outcome.is_some() {
            self.clients[client].outcome = outcome;
            if client != WRITER {
                return;
            }
        }
        let state = &mut self.clients[client];
        state.role = role;
        if let Some(deadline) = deadline.filter(|at| state.tick_at.is_none_or(|set| *at < set)) {
            state.tick_at = Some(deadline);
            self.after(deadline - (self.start + self.elapsed), move |sim| {
                if sim.clients[client].tick_at.take_if(|set| *set == deadline).is_some() {
                    sim.tell(client, Event::Tick);
                }
            });
        }
    }

    fn drain(&mut self, client: usize, reader: &mut Reader) -> Option<Result<Versioned>> {
        loop {
            match reader.poll_entry(&mut Outlet { sim: self, client }) {
                Poll::Pending => return None,
                Poll::Ready(None) => return Some(Ok(reader.ledger().clone())),
                Poll::Ready(Some(Err(error))) => return Some(Err(error)),
                Poll::Ready(Some(Ok(entry))) => {
                    self.clients[client].read.push((entry.number(), entry.into_payload()));
                }
            }
        }
    }

    fn send(&mut self, client: usize, to: BookieId, request: Request) {
        let (index, tag) = (bookie_index(&to), request.tag());
        self.check_request(client, &request);
        let message = Message { from: client, to: Some((index, &request)), at: self.elapsed };
        let reply = move |sim: &mut Self, result| {
            sim.tell(client, Event::Reply(Reply { bookie: to, tag, result }));
        };
        let (there, back, corrupt) = match (self.weather)(&message) {
            Fate::Served(there, back) => (there, back, None),
            Fate::Corrupted(there, back, index) => (there, back, Some(index)),
            Fate::Failed { error, fails, arrives } => {
                self.after(fails, move |sim| reply(sim, Err(error)));
                if let Some(delay) = arrives {
                    self.after(delay, move |sim| drop(sim.bookies[index].serve(request)));
                }
                return;
            }
        };
        self.after(there, move |sim| {
            let mut result = sim.bookies[index].serve(request);
            if let (Ok(answer), Some(index)) = (&mut result, corrupt)
                && let Some(stored) = answer.entries.iter_mut().take(index + 1).last()
            {
                let mut damaged = stored.to_vec();
                *damaged.last_mut().unwrap() ^= 1;
                *stored = damaged.into();
            }
            sim.after(back, move |sim| reply(sim, result));
        });
    }

    /// Sends a request to the metadata store. `failed` wraps an error as its result.
    fn ask_store(
        &mut self,
        client: usize,
        serve: impl FnOnce(&mut Self) -> Event + 'static,
        failed: fn(Error) -> Event,
    ) {
        self.clients[client].metadata_request += 1;
        let request = self.clients[client].metadata_request;
        let reply = move |sim: &mut Self, event| {
            if sim.clients[client].metadata_request == request {
                sim.tell(client, event);
            }
        };
        match (self.weather)(&Message { from: client, to: None, at: self.elapsed }) {
            Fate::Served(there, back) | Fate::Corrupted(there, back, _) => {
                self.after(there, move |sim| {
                    let event = serve(sim);
                    sim.after(back, move |sim| reply(sim, event));
                });
            }
            Fate::Failed { fails, arrives, .. } => {
                let error =
                    Error::Timeout { ledger: LEDGER, waiting_for: "the store", after: fails };
                self.after(fails, move |sim| reply(sim, failed(error)));
                if let Some(delay) = arrives {
                    self.after(delay, move |sim| drop(serve(sim)));
                }
            }
        }
    }

    fn compare_and_set(
        &mut self,
        metadata: Arc<LedgerMetadata>,
        expected: Version,
    ) -> Option<Version> {
        if self.store.version != expected {
            return None;
        }
        self.check_change(&metadata);
        self.store =
            Versioned { metadata, version: Version { number: expected.number + 1, ..expected } };
        for client in 0..self.clients.len() {
            self.after(MS, move |sim| {
                sim.with_client(client, |role, world| {
                    if let Role::Reader(reader) = role {
                        reader.refresh(world);
                    }
                });
            });
        }
        Some(self.store.version)
    }
}

/// The world as one client sees it.
struct Outlet<'a> {
    sim: &'a mut Sim,
    client: usize,
}

impl World for Outlet<'_> {
    fn now(&self) -> Instant {
        self.sim.start + self.sim.elapsed
    }

    fn send(&mut self, bookie: &BookieId, request: Request) {
        self.sim.send(self.client, bookie.clone(), request);
    }

    fn load(&mut self) {
        let serve = |sim: &mut Sim| Event::Loaded(Ok(sim.store.clone()));
        self.sim.ask_store(self.client, serve, |error| Event::Loaded(Err(error)));
    }

    fn store(&mut self, metadata: Arc<LedgerMetadata>, expected: Version) {
        let serve = move |sim: &mut Sim| Event::Stored(Ok(sim.compare_and_set(metadata, expected)));
        self.sim.ask_store(self.client, serve, |error| Event::Stored(Err(error.in_doubt())));
    }

    fn find_spare(
        &mut self,
        quorum: Quorum,
        ensemble: &[BookieId],
        _: usize,
        failed: &[(BookieId, BookieError)],
    ) -> Result<BookieId, Shortage> {
        let writable = self.sim.bookies.len();
        // From the far end, so that bookies that were never used come first.
        let mut all = (0..writable).rev().map(bookie_id);
        all.find(|id| !ensemble.contains(id) && failed.iter().all(|(failed, _)| failed != id))
            .ok_or(Shortage { needed: quorum.ensemble_size(), writable, left_out: Vec::new() })
    }

    fn read_rank(&self, _: &BookieId) -> u8 {
        0
    }

    fn demote(&mut self, _: &BookieId) {}

    fn read_patience(&self) -> Duration {
        20 * MS
    }
}
