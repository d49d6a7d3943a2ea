//! Taking items.

use std::fmt;

use futures::stream::{self, BoxStream, StreamExt};

use super::Item;
use super::backlog::Backlog;
use super::claim::Claim;
use super::store::Store;
use crate::outage::{outlast, until};
use crate::{Bytes, Deadline, Error, ErrorKind, Result, ZPath, unless};

/// Takes items from a [`Queue`](super::Queue), in order, skipping those that others hold.
///
/// From its first call until it is dropped, it watches the queue and keeps the items' names in
/// memory. It lists the queue once for each connection, so keep one consumer rather than making one
/// for each item. It may hold any number of items at once.
///
/// An item that does not parse stays in the queue. It is reported to
/// [`background_errors`](crate::Curator::background_errors) and the log, listed by
/// [`unusable`](Self::unusable), and passed over until its data changes. An item that an ACL closes
/// to us fails one call and is then passed over too.
pub struct Consumer {
    store: Store,
    backlog: Option<Backlog>,
}

#[derive(Clone, Copy, PartialEq)]
enum WhenEmpty {
    Wait,
    Return,
}

impl Consumer {
    pub(super) fn new(store: Store) -> Self {
        Self { store, backlog: None }
    }

    /// Waits for an item, through outages and expiries, and holds it until it is acknowledged.
    ///
    /// # Cancel safety
    /// Dropping the future gives back the item that it may have claimed.
    pub async fn take(&mut self) -> Result<Item> {
        Ok(self.next(WhenEmpty::Wait).await?.expect("a wait ends with an item"))
    }

    /// As [`take`](Self::take), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn take_until(&mut self, deadline: impl Into<Deadline>) -> Result<Item> {
        until(deadline.into(), &self.store.path.clone(), self.take()).await
    }

    /// As [`take`](Self::take), but `None` if no item is free and due now.
    pub async fn try_take(&mut self) -> Result<Option<Item>> {
        let (deadline, path) = (self.store.zk.default_deadline(), self.store.path.clone());
        until(deadline, &path, self.next(WhenEmpty::Return)).await
    }

    /// Waits for an item and removes it before returning it: at most once, as Java's simple queue
    /// and its consumers without a lock path do. If this process then dies, the item is lost.
    ///
    /// # Errors
    /// An error whose [outcome](Error::outcome) is unknown means that an item may have been removed:
    /// the session was given up while the removal was on its way.
    ///
    /// # Cancel safety
    /// Dropping the future puts the item that it may have removed back in its place.
    pub async fn pop(&mut self) -> Result<Bytes> {
        loop {
            match self.take().await?.pop().await {
                Err(error) if error.kind() == ErrorKind::GuardLost && !error.may_have_written() => {
                }
                result => return result,
            }
        }
    }

    /// As [`pop`](Self::pop), but fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn pop_until(&mut self, deadline: impl Into<Deadline>) -> Result<Bytes> {
        until(deadline.into(), &self.store.path.clone(), self.pop()).await
    }

    /// The result of one [`take`](Self::take) after another, until the client closes.
    pub fn into_stream(self) -> BoxStream<'static, Result<Item>> {
        let items = stream::unfold(self, async |mut consumer| match consumer.take().await {
            Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::SessionLost) => {
                None
            }
            result => Some((result, consumer)),
        });
        items.fuse().boxed()
    }

    /// The items that this consumer has passed over since it last connected, as they do not parse
    /// or are closed to it.
    pub fn unusable(&self) -> Vec<ZPath> {
        let names = self.backlog.iter().flat_map(Backlog::unusable);
        names.filter_map(|name| self.store.path.child(name).ok()).collect()
    }

    async fn next(&mut self, when_empty: WhenEmpty) -> Result<Option<Item>> {
        loop {
            match self.next_in_session(when_empty).await {
                Err(error) => outlast(&self.store.zk, error).await?,
                found => return found,
            }
        }
    }

    async fn next_in_session(&mut self, when_empty: WhenEmpty) -> Result<Option<Item>> {
        self.backlog.take_if(|backlog| backlog.has_ended());
        let backlog = match &mut self.backlog {
            Some(backlog) => backlog,
            none => none.insert(Backlog::new(self.store.on(self.store.zk.pinned())).await?),
        };
        let (store, mut is_synced) = (backlog.store.clone(), false);
        loop {
            let Some(place) = backlog.first().await? else {
                match (when_empty, is_synced) {
                    (WhenEmpty::Wait, _) => backlog.change().await,
                    (WhenEmpty::Return, false) => store.zk.sync(&store.path).await?,
                    (WhenEmpty::Return, true) => return Ok(None),
                }
                is_synced = true;
                continue;
            };
            match open(&store, &place.name).await {
                Ok(item) => {
                    backlog.skip(&place);
                    if item.is_some() {
                        return Ok(item);
                    }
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

/// Claims the node `name`. `None` if it is held or gone, or has just been split.
async fn open(store: &Store, name: &str) -> Result<Option<Item>> {
    let Some((mut claim, data)) = Claim::take(store, name).await? else { return Ok(None) };
    let items = store.layout.unpack(data).map_err(|error| error.with_path(claim.item.clone()))?;
    match &items[..] {
        [item] => Item::new(claim, item.clone()).await.map(Some),
        _ => unless(ErrorKind::GuardLost, claim.split(&items).await).map(|_| None),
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
