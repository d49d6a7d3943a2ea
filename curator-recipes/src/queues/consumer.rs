//! Taking items from one queue.
//!
//! For each session the consumer has a [`Backlog`], which knows the items that look free. A take
//! chooses one of them, makes a [`Claim`] on it or picks up the claim that [`Prefetch`] has made,
//! and wraps that in an [`Item`]. If the item turns out to be held or gone, the take chooses again.

use std::fmt;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::Instant;

use super::acks::Acks;
use super::backlog::Backlog;
use super::claim::Claim;
use super::layout::Place;
use super::prefetch::Prefetch;
use super::store::Store;
use super::{Item, envelope};
use crate::outage::until;
use crate::{Bytes, Deadline, Error, ErrorKind, Result, ZPath};

/// Takes items from a [`Queue`](super::Queue), skipping those that others hold.
///
/// From its first call until it is dropped, a consumer watches the queue and keeps the items' names
/// in memory. So keep one consumer, rather than making one for each item. It needs a persistent
/// watch; on a server without those, every call fails with [`ErrorKind::Unsupported`].
///
/// A consumer may hold many items at once. Each has an ephemeral node, and the client limits the
/// total length of such nodes' paths. Past that limit a take fails with [`ErrorKind::TooLarge`].
///
/// # Order
/// A consumer takes the first free item, until it loses a race for one to another consumer. To
/// avoid further races, it then chooses at random among the first few free items. That number grows
/// with each lost race, up to 512, and shrinks with each item that the consumer gets.
///
/// If there are fewer free items than that number, the consumer may leave them to others for up to
/// a second. It never passes over the same first item more than 8 times.
///
/// # Claiming ahead
/// A fast consumer claims the next items while you work on the present one, so that
/// [`take`](Self::take) need not wait for the server. It starts after 8 takes in a row that were each
/// called within four round trips of the previous one. It claims only as many items as it needs to
/// avoid waiting, 32 at most, and none while it is losing races to other consumers.
///
/// To others, an item that is claimed ahead looks held. So if you do not take it within 100 ms, the
/// consumer gives it back, unchanged and in its old place. On a slow link the limit is four round
/// trips, but never over 1 s. Dropping the consumer gives such items back at once.
///
/// Claiming ahead does not change the order: an earlier or more urgent item that becomes free is
/// taken first. [`try_take`](Self::try_take) and [`pop`](Self::pop) claim nothing ahead.
///
/// # Items that cannot be used
/// An item that does not parse stays in the queue, and is passed over until its data changes. It is
/// reported to [`background_errors`](crate::Curator::background_errors) and the log, and listed by
/// [`unusable`](Self::unusable). If an ACL denies us an item, one call fails, and then that item is
/// passed over too.
pub struct Consumer {
    store: Store,
    /// `None` until the first call.
    session: Option<SessionState>,
    /// Locked while a take's claim is being made. That goes on in the background if the take is
    /// dropped, and the next take waits for it.
    turn: Arc<Mutex<()>>,
}

/// The part of a consumer that belongs to one ZooKeeper session, and is replaced with it.
struct SessionState {
    backlog: Backlog,
    prefetch: Prefetch,
    acks: Arc<Acks>,
}

/// Whether the caller will hold the item (`take`), or remove it at once (`pop`).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Hold,
    Pop,
}

/// What a call does if the consumer knows of no free item.
#[derive(Clone, Copy, PartialEq)]
enum WhenEmpty {
    Wait,
    /// Makes sure that our server has every completed put, and then looks once more.
    Sync,
    Return,
}

impl Consumer {
    pub(super) fn new(store: Store) -> Self {
        Self { store, session: None, turn: Arc::default() }
    }

    /// Waits for an item, through outages and expiries, and holds it until it is acknowledged.
    ///
    /// # Errors
    /// [`ErrorKind::QuotaExceeded`] if a hard quota leaves no room for a claim. [`pop`](Self::pop)
    /// works there, and makes room.
    ///
    /// # Cancel safety
    /// Dropping the future gives back the item that it may have claimed. An item that was
    /// [claimed ahead](Self#claiming-ahead) stays ready for the next call, until its time is up.
    pub async fn take(&mut self) -> Result<Item> {
        Ok(self.next(Purpose::Hold, WhenEmpty::Wait).await?.expect("a wait ends with an item"))
    }

    /// As [`take`](Self::take), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn take_until(&mut self, deadline: impl Into<Deadline>) -> Result<Item> {
        until(deadline.into(), &self.store.path.clone(), self.take()).await
    }

    /// As [`take`](Self::take), but `None` if no item is free and due now. In an outage it fails
    /// with [`ErrorKind::Timeout`] at the client's [brief deadline](crate::Curator::brief_deadline).
    pub async fn try_take(&mut self) -> Result<Option<Item>> {
        let (deadline, path) = (self.store.zk.brief_deadline(), self.store.path.clone());
        until(deadline, &path, self.next(Purpose::Hold, WhenEmpty::Sync)).await
    }

    /// Waits for an item, and removes it from the queue before returning it. Delivery is at most
    /// once: if this process then dies, the item is lost. Java's simple queue, and Java's consumers
    /// without a lock path, work the same way.
    ///
    /// # Errors
    /// If the error's [outcome](Error::outcome) is unknown, an item may have been removed and lost.
    /// That happens if the session was given up while the removal was on its way. It also happens
    /// if the reply was lost and the client could make no [write slot](crate::values#receipts).
    ///
    /// # Cancel safety
    /// Dropping the future puts the item that it may have removed back in its place.
    pub async fn pop(&mut self) -> Result<Bytes> {
        loop {
            let item = self.next(Purpose::Pop, WhenEmpty::Wait).await?;
            if let Some(data) = item.expect("a wait ends with an item").pop().await? {
                return Ok(data);
            }
        }
    }

    /// As [`pop`](Self::pop), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn pop_until(&mut self, deadline: impl Into<Deadline>) -> Result<Bytes> {
        until(deadline.into(), &self.store.path.clone(), self.pop()).await
    }

    /// The result of one [`take`](Self::take) after another, with a pause after each error. It ends
    /// when the client closes, and after an [`ErrorKind::Unsupported`].
    pub fn into_stream(self) -> BoxStream<'static, Result<Item>> {
        let start = (self.store.zk.outage(), self, None);
        let items = stream::unfold(start, async |(mut outage, mut consumer, last_error)| {
            match last_error {
                Some(ErrorKind::Unsupported) => return None,
                Some(_) => outage.pause().await.ok()?,
                None => outage.reset(),
            }
            let result = consumer.take().await;
            match result.as_ref().err().map(Error::kind) {
                Some(ErrorKind::Closed | ErrorKind::SessionLost) => None,
                error => Some((result, (outage, consumer, error))),
            }
        });
        items.fuse().boxed()
    }

    /// The items that this consumer has passed over since it last connected, because they do not
    /// parse or an ACL denies them to us.
    pub fn unusable(&self) -> Vec<ZPath> {
        let names = self.session.iter().flat_map(|session| session.backlog.unusable());
        names.filter_map(|name| self.store.path.child(name).ok()).collect()
    }

    /// Waits until there is an item to try for, and claims nothing.
    pub(super) async fn wait(&mut self) -> Result<()> {
        let mut outage = self.store.zk.outage();
        while let Err(error) = async { self.session().await?.wait().await }.await {
            outage.wait(error).await?;
        }
        Ok(())
    }

    /// Takes one of the items that the consumer already knows of; `None` if there is none. The caller
    /// takes from `shards` queues in turn.
    pub(super) async fn next_known(
        &mut self,
        purpose: Purpose,
        shards: usize,
    ) -> Result<Option<Item>> {
        // A new session claims nothing ahead at its first take, so it can learn this at the next.
        if let Some(session) = &mut self.session {
            session.prefetch.pace.set_shards(shards);
        }
        self.next(purpose, WhenEmpty::Return).await
    }

    async fn next(&mut self, purpose: Purpose, when_empty: WhenEmpty) -> Result<Option<Item>> {
        let mut outage = self.store.zk.outage();
        loop {
            match self.next_in_session(purpose, when_empty).await {
                // No write is in doubt for the caller. A claim with an unknown outcome has been
                // given back, and splitting a node changes neither its items nor their order.
                Err(error) => outage.wait(error.settled()).await?,
                found => return found,
            }
        }
    }

    /// The state for the present session.
    async fn session(&mut self) -> Result<&mut SessionState> {
        self.session.take_if(|session| session.backlog.has_ended());
        Ok(match &mut self.session {
            Some(session) => session,
            none => none.insert(SessionState {
                backlog: Backlog::new(self.store.on(self.store.zk.pinned())).await?,
                prefetch: Prefetch::default(),
                acks: Arc::default(),
            }),
        })
    }

    async fn next_in_session(
        &mut self,
        purpose: Purpose,
        mut when_empty: WhenEmpty,
    ) -> Result<Option<Item>> {
        let turns = self.turn.clone();
        let claims_ahead = purpose == Purpose::Hold && when_empty != WhenEmpty::Sync;
        let session = self.session().await?;
        let store = session.backlog.store.clone();
        session.prefetch.pace.note_call(Instant::now());
        loop {
            let turn = turns.clone().lock_owned().await;
            let Some(place) = session.choose(when_empty).await? else {
                match when_empty {
                    WhenEmpty::Wait => {}
                    WhenEmpty::Sync => {
                        store.zk.sync(&store.path).await?;
                        when_empty = WhenEmpty::Return;
                    }
                    WhenEmpty::Return => return Ok(None),
                }
                continue;
            };
            match session.open(&place, purpose, turn).await {
                Ok(None) => {}
                Ok(Some(item)) => {
                    if claims_ahead {
                        session.prefetch.fill(&store, session.backlog.prefetchable(&place));
                        session.prefetch.pace.note_return(Instant::now());
                    }
                    return Ok(Some(item));
                }
                Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                    let advice = "taking an item needs room for its claim; make room with `pop`, \
                                  which needs none, or raise the quota, and keep the queue below \
                                  it with `bounded`";
                    return Err(error.with_operation(None).with_detail(advice));
                }
                Err(error) if !concerns_only(&store.path.child(&place.name)?, &error) => {
                    return Err(error);
                }
                Err(error) => {
                    session.backlog.set_aside(place);
                    match error.kind() {
                        ErrorKind::NoAuth => return Err(error),
                        _ => store.zk.report_background_error(error),
                    }
                }
            }
        }
    }
}

impl SessionState {
    /// Waits until there is an item to [`choose`](Self::choose).
    async fn wait(&mut self) -> Result<()> {
        // To the backlog, an item that is claimed ahead looks held.
        match self.prefetch.first() {
            Some(_) => Ok(()),
            None => self.backlog.wait().await,
        }
    }

    /// The item to try next, if there is any.
    async fn choose(&mut self, when_empty: WhenEmpty) -> Result<Option<Place>> {
        // This comes first, so that the backlog has heard of every release that is forgotten here.
        self.prefetch.forget_ended();
        let Some(prefetched) = self.prefetch.first() else {
            match when_empty {
                WhenEmpty::Wait => self.backlog.wait().await?,
                WhenEmpty::Sync | WhenEmpty::Return => self.backlog.catch_up().await?,
            }
            return Ok(self.backlog.choose());
        };
        self.backlog.catch_up().await?;
        Ok(Some(self.backlog.first_before(prefetched).unwrap_or_else(|| prefetched.clone())))
    }

    /// Claims the node at `place` and unpacks its item. `None` means that the consumer must choose
    /// again: the node is held or gone, or it had several items and has been split.
    async fn open(
        &mut self,
        place: &Place,
        purpose: Purpose,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Option<Item>> {
        let Some((mut claim, data)) = self.claim(place, purpose, turn).await? else {
            return Ok(None);
        };
        let items = claim.store.layout.unpack(data);
        let items = items.map_err(|error| error.with_path(claim.item.clone()))?;
        if items.len() != 1 {
            match claim.split(&items).await {
                Err(error) if purpose.can_work_around(&error) && items.len() > 1 => {
                    claim.remainder = Some(envelope::encode(&items[1..])?);
                }
                Err(error) if error.kind() != ErrorKind::GuardLost => return Err(error),
                _ => return Ok(None),
            }
        }
        Item::new(claim, items[0].clone(), self.acks.clone()).await.map(Some)
    }

    /// A claim on the node at `place`, and the node's data. `None` if the node is held or gone.
    async fn claim(
        &mut self,
        place: &Place,
        purpose: Purpose,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Option<(Claim, Bytes)>> {
        let store = &self.backlog.store;
        if self.prefetch.first() == Some(place) {
            let Some((mut claim, data, round_trip)) = self.prefetch.take_first().await else {
                return Ok(None);
            };
            // The background job's view of the client has no deadlines, and the caller's calls need them.
            claim.store = store.clone();
            self.backlog.note_won(round_trip);
            return Ok(Some((claim, data)));
        }
        let started = Instant::now();
        let claimed = match Claim::take(store, &place.name, turn).await {
            Err(error) if purpose.can_work_around(&error) => {
                Claim::without_nodes(store, &place.name).await?
            }
            claimed => claimed?,
        };
        let round_trip = started.elapsed();
        if claimed.is_some() {
            self.backlog.note_won(round_trip);
            self.prefetch.pace.note_claim(round_trip, true);
        } else if self.backlog.note_lost(place, round_trip).await? {
            self.prefetch.pace.start_over();
        }
        Ok(claimed)
    }
}

impl Purpose {
    /// Whether `error` is a full quota and the call is a `pop`, which can do without new nodes.
    fn can_work_around(self, error: &Error) -> bool {
        self == Self::Pop && error.kind() == ErrorKind::QuotaExceeded
    }
}

/// Whether `error` is a lasting problem with `item` alone, so that other items can still be taken.
fn concerns_only(item: &ZPath, error: &Error) -> bool {
    use ErrorKind::{InvalidData, NoAuth, NoChildrenForEphemerals, TooLarge};
    matches!(error.kind(), InvalidData | NoAuth | NoChildrenForEphemerals | TooLarge { .. })
        && error.path().is_some_and(|path| path.is_within(item))
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.store.path).finish()
    }
}
