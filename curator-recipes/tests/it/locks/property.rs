//! Random contenders, cancellations and faults on one path.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use curator_recipes::guard::{FencingToken, Guard};
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{Mutex, RwLock, Semaphore, SemaphoreMutex};
use curator_recipes::{Result, SessionId, ZPath};
use futures::future::join_all;
use proptest::prelude::*;

use super::*;

const CLIENTS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// A contender comes. `choice` picks what it asks for.
    Start {
        client: usize,
        choice: usize,
    },
    /// A contender leaves, whether it holds or waits.
    Leave(usize),
    ReleaseFirst,
    Cut(usize),
    LoseReply {
        client: usize,
        skip: usize,
    },
    Expire(usize),
    DeleteNode(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..CLIENTS, 0..30_usize).prop_map(|(client, choice)| Step::Start { client, choice }),
        2 => (0..8_usize).prop_map(Step::Leave),
        4 => Just(Step::ReleaseFirst),
        1 => (0..CLIENTS).prop_map(Step::Cut),
        2 => (0..CLIENTS, 0..4_usize).prop_map(|(client, skip)| Step::LoseReply { client, skip }),
        1 => (0..CLIENTS).prop_map(Step::Expire),
        1 => (0..8_usize).prop_map(Step::DeleteNode),
    ]
}

/// How much a queue has room for. A reader takes one of it, and everyone else all.
const QUEUE_ROOM: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Want {
    Mutex,
    Latch,
    Read,
    Write,
    Downgrade,
    SemaphoreMutex,
    Permits(usize),
}

impl Want {
    /// `room` is that of a queue or a semaphore's limit.
    fn choose(room: usize, choice: usize) -> Self {
        let in_queue =
            [Self::Mutex, Self::Latch, Self::Read, Self::Read, Self::Write, Self::Downgrade];
        match room {
            QUEUE_ROOM => in_queue[choice % in_queue.len()],
            1 => Self::SemaphoreMutex,
            _ => Self::Permits(1 + choice % room),
        }
    }

    /// The room that it takes once it holds.
    fn size(self, room: usize) -> usize {
        match self {
            Self::Read | Self::Downgrade => 1,
            Self::Permits(count) => count,
            _ => room,
        }
    }

    async fn take(
        self,
        zk: &Curator,
        id: String,
        room: usize,
    ) -> Result<(Guard, Option<FencingToken>)> {
        macro_rules! with_token {
            ($taken:expr) => {
                $taken
                    .await
                    .map(|guard| (guard.fencing_token(), guard))
                    .map(|(token, guard)| (guard.into(), Some(token)))
            };
        }
        let rw = RwLock::new(zk, PATH)?.data(&id);
        match self {
            Self::Mutex => with_token!(Mutex::new(zk, PATH)?.data(id).lock()),
            Self::Latch => with_token!(LeaderLatch::new(zk, PATH)?.id(id).lead()),
            Self::SemaphoreMutex => with_token!(SemaphoreMutex::new(zk, PATH)?.data(id).lock()),
            Self::Write => with_token!(rw.write()),
            Self::Read => Ok((rw.read().await?, None)),
            Self::Downgrade => loop {
                // It fails if a fault has taken the write lock.
                if let Ok(guard) = rw.write().await?.downgrade().await {
                    break Ok((guard, None));
                }
            },
            Self::Permits(count) => {
                Ok((Semaphore::new(zk, PATH, room)?.data(id).acquire(count).await?, None))
            }
        }
    }
}

struct Entry {
    client: usize,
    size: usize,
    /// Whether a fault may have sent it to the back of the queue.
    is_displaced: bool,
    holding: Option<(Guard, Option<SessionId>)>,
    task: JoinHandle<()>,
}

/// What the test knows. Contenders are numbered in the order in which they queued.
#[derive(Default)]
struct Model {
    entries: BTreeMap<usize, Entry>,
    /// What was taken from outside. Its holder is told only afterwards, so it no longer counts.
    expired: HashSet<Option<SessionId>>,
    deleted: HashSet<ZPath>,
    last_token: Option<FencingToken>,
    violations: Vec<String>,
}

impl Model {
    fn counts(&self, (guard, session): &(Guard, Option<SessionId>)) -> bool {
        !self.expired.contains(session) && guard.nodes().all(|node| !self.deleted.contains(node))
    }

    fn grant(
        &mut self,
        id: usize,
        holding: (Guard, Option<SessionId>),
        token: Option<FencingToken>,
        room: usize,
    ) {
        let (counts, size) = (self.counts(&holding), self.entries[&id].size);
        self.entries.get_mut(&id).unwrap().holding = Some(holding);
        if !counts {
            return;
        }
        let holders = self
            .entries
            .values()
            .filter(|entry| entry.holding.as_ref().is_some_and(|holding| self.counts(holding)));
        let taken: usize = holders.map(|entry| entry.size).sum();
        if taken > room {
            self.violations.push(format!("with {id}, {taken} of {room} are taken"));
        }
        for (earlier, entry) in self.entries.range(..id) {
            let may_pass = room == QUEUE_ROOM && entry.size + size <= room;
            if entry.holding.is_none() && !entry.is_displaced && !may_pass {
                self.violations.push(format!("{id} overtook {earlier}"));
            }
        }
        if token.is_some() && std::mem::replace(&mut self.last_token, token) >= token {
            self.violations.push(format!("the token of {id} did not rise"));
        }
    }

    fn leave(&mut self, id: Option<usize>) {
        if let Some(entry) = id.and_then(|id| self.entries.remove(&id)) {
            entry.task.abort();
        }
    }

    fn first_holder(&self) -> Option<usize> {
        self.entries.iter().find(|(_, entry)| entry.holding.is_some()).map(|(&id, _)| id)
    }
}

async fn check(room: usize, steps: Vec<Step>) {
    let site = Site::new().await;
    let operator = site.client().await;
    let clients = join_all([(); CLIENTS].map(|()| site.proxied_client())).await;
    let model = Arc::new(parking_lot::Mutex::new(Model::default()));
    let mut rules = Vec::new();
    for (id, step) in steps.into_iter().enumerate() {
        match step {
            Step::Start { client, choice } => {
                let (zk, shared, want) =
                    (clients[client].0.clone(), model.clone(), Want::choose(room, choice));
                let task = tokio::spawn(async move {
                    let (guard, token) = want.take(&zk, id.to_string(), room).await.unwrap();
                    shared.lock().grant(id, (guard, zk.session().id()), token, room);
                });
                let entry = Entry {
                    client,
                    size: want.size(room),
                    is_displaced: false,
                    holding: None,
                    task,
                };
                model.lock().entries.insert(id, entry);
                eventually("the contender queues", async || {
                    participants(&operator, PATH)
                        .await
                        .unwrap()
                        .iter()
                        .any(|one| one.id() == id.to_string())
                })
                .await;
            }
            Step::Leave(index) => {
                let mut model = model.lock();
                let id = model.entries.keys().cycle().nth(index).copied();
                model.leave(id);
            }
            Step::ReleaseFirst => {
                let mut model = model.lock();
                let id = model.first_holder();
                model.leave(id);
            }
            Step::Cut(client) => clients[client].1.cut(),
            Step::LoseReply { client, skip } => {
                rules.push(
                    clients[client].1.on(Match::replies().path_contains(PATH)).skip(skip).cut(),
                );
            }
            Step::Expire(client) => {
                let zk = &clients[client].0;
                zk.sync("/").await.unwrap();
                let session = zk.session();
                {
                    let mut model = model.lock();
                    model.expired.insert(session.id());
                    model
                        .entries
                        .values_mut()
                        .for_each(|entry| entry.is_displaced |= entry.client == client);
                }
                site.expire(zk).await;
                within("the client hears", session.ended()).await;
            }
            Step::DeleteNode(index) => {
                let all = participants(&operator, PATH).await.unwrap();
                let Some(victim) = all.iter().cycle().nth(index) else { continue };
                model.lock().deleted.insert(victim.node.clone());
                if let Some(entry) = model.lock().entries.get_mut(&victim.id().parse().unwrap()) {
                    entry.is_displaced = true;
                }
                operator.delete(&victim.node).quiet().await.unwrap();
            }
        }
    }
    eventually("every contender has had its turn", async || {
        let mut model = model.lock();
        let id = model.first_holder();
        model.leave(id);
        model.entries.is_empty()
    })
    .await;
    assert_eq!(model.lock().violations, [""; 0]);
    assert_clean(&site).await;
    // The server does not list watches on children, but each one that is left would fire now.
    drop(rules);
    for (zk, _) in &clients {
        zk.sync("/").await.unwrap();
    }
    let before = join_all(clients.iter().map(events)).await;
    operator.create("/lock/leases/probe").with_parents().await.unwrap();
    assert_eq!(join_all(clients.iter().map(events)).await, before);
}

proptest! {
    #![proptest_config(curator_test::proptest_config(24))]

    #[test]
    fn holders_fit_and_keep_their_order_and_leave_nothing(
        room in prop_oneof![2 => Just(QUEUE_ROOM), 1 => Just(1), 1 => Just(3)],
        steps in prop::collection::vec(step(), 10..30),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(check(room, steps));
    }
}
