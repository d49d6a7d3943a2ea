//! Taking items.

use std::fmt;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::Instant;

use super::backlog::Backlog;
use super::claim::Claim;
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
/// # Items that cannot be used
/// An item that does not parse stays in the queue. It is reported to
/// [`background_errors`](crate::Curator::background_errors) and the log, listed by
/// [`unusable`](Self::unusable), and passed over until its data changes. An item that an ACL closes
/// to us fails one call and is then passed over too.
pub struct Consumer {
    store: Store,
    backlog: Option<Backlog>,
    /// Held by the claim that is being made, which outlives a call that is dropped.
    turn: Arc<Mutex<()>>,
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

/// What came of an attempt at one node of the queue.
enum Opened {
    Item(Box<Item>),
    /// It is held or gone.
    Taken,
    /// It held several items, and has been replaced or changed.
    Split,
}

impl Consumer {
    pub(super) fn new(store: Store) -> Self {
        Self { store, backlog: None, turn: Arc::default() }
    }

    /// Waits for an item, through outages and expiries, and holds it until it is acknowledged.
    ///
    /// # Errors
    /// [`ErrorKind::QuotaExceeded`] if a hard quota leaves no room for a claim. [`pop`](Self::pop)
    /// works there, and makes room.
    ///
    /// # Cancel safety
    /// Dropping the future gives back the item that it may have claimed.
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
        let names = self.backlog.iter().flat_map(Backlog::unusable);
        names.filter_map(|name| self.store.path.child(name).ok()).collect()
    }

    /// Waits until there is an item to try for, and claims nothing.
    pub(super) async fn wait(&mut self) -> Result<()> {
        let mut outage = self.store.zk.outage();
        while let Err(error) = async { self.backlog().await?.wait().await }.await {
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

    /// The backlog of the present session.
    async fn backlog(&mut self) -> Result<&mut Backlog> {
        self.backlog.take_if(|backlog| backlog.has_ended());
        Ok(match &mut self.backlog {
            Some(backlog) => backlog,
            none => none.insert(Backlog::new(self.store.on(self.store.zk.pinned())).await?),
        })
    }

    async fn next_in_session(
        &mut self,
        purpose: Purpose,
        mut when_empty: WhenEmpty,
    ) -> Result<Option<Item>> {
        let turns = self.turn.clone();
        let backlog = self.backlog().await?;
        let store = backlog.store.clone();
        loop {
            let turn = turns.clone().lock_owned().await;
            match when_empty {
                WhenEmpty::Wait => backlog.wait().await?,
                WhenEmpty::Sync | WhenEmpty::Return => backlog.catch_up().await?,
            }
            let Some(place) = backlog.choose() else {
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
            let started = Instant::now();
            match open(&store, &place.name, purpose, turn).await {
                Ok(Opened::Item(item)) => {
                    backlog.note_won(started.elapsed());
                    return Ok(Some(*item));
                }
                Ok(Opened::Taken) => backlog.note_lost(&place, started.elapsed()).await?,
                Ok(Opened::Split) => {}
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
                    backlog.set_aside(place);
                    match error.kind() {
                        ErrorKind::NoAuth => return Err(error),
                        _ => store.zk.report_background_error(error),
                    }
                }
            }
        }
    }
}

/// Claims the node `name`. A `pop` does without the new nodes that a quota refuses.
async fn open(
    store: &Store,
    name: &str,
    purpose: Purpose,
    turn: OwnedMutexGuard<()>,
) -> Result<Opened> {
    let can_do_without =
        |error: &Error| purpose == Purpose::Pop && error.kind() == ErrorKind::QuotaExceeded;
    let taken = match Claim::take(store, name, turn).await {
        Err(error) if can_do_without(&error) => Claim::without_nodes(store, name).await?,
        taken => taken?,
    };
    let Some((mut claim, data)) = taken else { return Ok(Opened::Taken) };
    let items = store.layout.unpack(data).map_err(|error| error.with_path(claim.item.clone()))?;
    if items.len() != 1 {
        match claim.split(&items).await {
            Err(error) if can_do_without(&error) && items.len() > 1 => {
                claim.remainder = Some(envelope::encode(&items[1..])?);
            }
            Err(error) if error.kind() != ErrorKind::GuardLost => return Err(error),
            _ => return Ok(Opened::Split),
        }
    }
    Ok(Opened::Item(Box::new(Item::new(claim, items[0].clone()).await?)))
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
