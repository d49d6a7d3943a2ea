//! Taking items.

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
/// From its first call until it is dropped, it watches the queue and keeps the items' names in
/// memory, so keep one consumer rather than making one for each item. The watch is a persistent
/// one: on a server that has none, each call fails with [`ErrorKind::Unsupported`].
///
/// It may hold many items at once, until their claims reach the client's limit on the paths of a
/// session's ephemeral nodes. Then a take fails with [`ErrorKind::TooLarge`].
///
/// # Order
/// A consumer takes the first free item, until it loses a race for one. Then it chooses at random
/// among the first few: more with each lost race, up to 512, and fewer with each item that it gets.
/// If there are fewer free items than that, it leaves them to others for a moment, a second at most.
/// It passes over the first item no more than 8 times.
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
/// An item that does not parse stays in the queue. It is reported to
/// [`background_errors`](crate::Curator::background_errors) and the log, listed by
/// [`unusable`](Self::unusable), and passed over until its data changes. An item that an ACL closes
/// to us fails one call and is then passed over too.
pub struct Consumer {
    store: Store,
    /// `None` until the first call.
    session: Option<SessionState>,
    /// Held by the claim that is being made, which outlives a call that is dropped.
    turn: Arc<Mutex<()>>,
}

/// The part of a consumer that belongs to one ZooKeeper session, and is replaced with it.
struct SessionState {
    backlog: Backlog,
    prefetch: Prefetch,
    acks: Arc<Acks>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Hold,
    Pop,
}

#[derive(Clone, Copy, PartialEq)]
enum WhenEmpty {
    Wait,
    /// Looks once more, at all that any client has put.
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

    /// Waits for an item and removes it before returning it: at most once, as Java's simple queue
    /// and its consumers without a lock path do. If this process then dies, the item is lost.
    ///
    /// # Errors
    /// An error whose [outcome](Error::outcome) is unknown means that an item may have been removed:
    /// the removal was on its way when the session was given up, or its reply was lost where the
    /// client could make no [receipt](crate::values#receipts).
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

    /// The items that this consumer has passed over since it last connected, as they do not parse
    /// or are closed to it.
    pub fn unusable(&self) -> Vec<ZPath> {
        let names = self.session.iter().flat_map(|session| session.backlog.unusable());
        names.filter_map(|name| self.store.path.child(name).ok()).collect()
    }

    /// Waits until there is an item to try for, and claims nothing.
    pub(super) async fn wait(&mut self) -> Result<()> {
        let mut outage = self.store.zk.outage();
        while let Err(error) = async { self.session().await?.backlog.wait().await }.await {
            outage.wait(error).await?;
        }
        Ok(())
    }

    /// An item of those that the consumer has heard of.
    pub(super) async fn next_in_sight(&mut self, purpose: Purpose) -> Result<Option<Item>> {
        self.next(purpose, WhenEmpty::Return).await
    }

    async fn next(&mut self, purpose: Purpose, when_empty: WhenEmpty) -> Result<Option<Item>> {
        let mut outage = self.store.zk.outage();
        loop {
            match self.next_in_session(purpose, when_empty).await {
                // A claim in doubt has been given back, and a split changes no item or its place.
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
                    if (purpose, when_empty) == (Purpose::Hold, WhenEmpty::Wait) {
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
                Err(error) if !is_fault_of(&store.path.child(&place.name)?, &error) => {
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
        } else {
            self.prefetch.pace.start_over();
            self.backlog.note_lost(place, round_trip).await?;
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

/// Whether `error` would come again for `item`, and says nothing about the other items.
fn is_fault_of(item: &ZPath, error: &Error) -> bool {
    use ErrorKind::{InvalidData, NoAuth, NoChildrenForEphemerals, TooLarge};
    matches!(error.kind(), InvalidData | NoAuth | NoChildrenForEphemerals | TooLarge { .. })
        && error.path().is_some_and(|path| path.is_within(item))
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.store.path).finish()
    }
}
