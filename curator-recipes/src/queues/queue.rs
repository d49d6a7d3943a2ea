//! The five queues.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::kind::{Delay, Fifo, Id, Priority, Simple};
use super::layout::{Layout, Place, delay_stem, id_stem, priority_stem};
use super::line::Line;
use super::put::Bound;
use super::store::Store;
use super::{Consumer, Put};
use crate::{
    Bytes, CreateMode, Curator, Deadline, Error, ErrorKind, IntoData, Receipts, Result, ZPath,
    unless,
};

/// How many items [`IdQueue::remove`] removes in one transaction.
const REMOVALS_AT_ONCE: usize = 64;

/// First in, first out.
///
/// ```
/// use curator_recipes::queues::FifoQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let queue = FifoQueue::new(&zk, "/queues/mail")?;
/// queue.put("hello").await?;
///
/// let mut consumer = queue.consumer();
/// let item = consumer.take().await?;
/// println!("{:?}", item.data());
/// item.ack().await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// `<path>/queue-<sequence>`, holding an [envelope](super::envelope).
///
/// # Suspension and expiry
/// Waits go on, and held items return to the queue at an expiry: see [`Queue`].
#[doc(alias = "DistributedQueue")]
pub type FifoQueue = Queue<Fifo>;

/// First in, first out, with nodes that hold the bare items.
///
/// ```
/// use curator_recipes::queues::SimpleQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let queue = SimpleQueue::new(&zk, "/queues/tickets")?;
/// queue.put("17").await?;
/// assert_eq!(queue.consumer().pop().await?, "17");
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Java's `SimpleDistributedQueue` ignores claims, and can remove an item while we hold it. Our
/// [`ack`](super::Item::ack) then fails. If you share the queue with Java's consumers, use
/// [`pop`](Consumer::pop). It works like their `take`, and never returns an item that they got.
///
/// # Layout
/// Items are `<path>/qn-<sequence>`. A claim is the ephemeral `<path>-claims/<item's name>`. Both
/// folders are deleted, if they are empty, once the queue and its consumers have been dropped.
///
/// # Suspension and expiry
/// Waits go on, and held items return to the queue at an expiry: see [`Queue`].
#[doc(alias = "SimpleDistributedQueue")]
pub type SimpleQueue = Queue<Simple>;

/// The lowest number first, and first in, first out among equals.
///
/// ```
/// use curator_recipes::queues::PriorityQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let queue = PriorityQueue::new(&zk, "/queues/alerts")?;
/// queue.put("disk is filling", 10).await?;
/// queue.put("disk is full", -1).await?;
/// assert_eq!(queue.consumer().take().await?.priority(), Some(-1));
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// `<path>/queue-<s><hex><sequence>`, holding an [envelope](super::envelope). `<s>` is 0 for a
/// negative priority and else 1; `<hex>` is its 32 bits as 8 upper-case digits.
///
/// # Suspension and expiry
/// Waits go on, and held items return to the queue at an expiry: see [`Queue`].
#[doc(alias = "DistributedPriorityQueue")]
pub type PriorityQueue = Queue<Priority>;

/// Delivers each item once it is due by the consumer's wall clock, the earliest first.
///
/// ```
/// use std::time::Duration;
///
/// use curator_recipes::queues::DelayQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let queue = DelayQueue::new(&zk, "/queues/reminders")?;
/// queue.put_after("ping", Duration::from_millis(200)).await?;
/// queue.consumer().take().await?.ack().await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// `<path>/queue-|<hex>|<sequence>`, holding an [envelope](super::envelope). `<hex>` is the due time
/// in milliseconds since the Unix epoch. An item without a readable time is due.
///
/// # Suspension and expiry
/// Waits go on, and held items return to the queue at an expiry: see [`Queue`].
#[doc(alias = "DistributedDelayQueue")]
pub type DelayQueue = Queue<Delay>;

/// First in, first out, with ids by which items can be removed.
///
/// ```
/// use curator_recipes::queues::IdQueue;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let queue = IdQueue::new(&zk, "/queues/orders")?;
/// queue.put("two pizzas", "order-17").await?;
/// assert_eq!(queue.remove("order-17").await?, 1);
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// `<path>/queue-|<id>|<sequence>`, holding an [envelope](super::envelope).
///
/// # Suspension and expiry
/// Waits go on, and held items return to the queue at an expiry: see [`Queue`].
#[doc(alias = "DistributedIdQueue")]
pub type IdQueue = Queue<Id>;

/// What [`FifoQueue`], [`SimpleQueue`], [`PriorityQueue`], [`DelayQueue`] and [`IdQueue`] share.
///
/// A handle is cheap to clone, and sends nothing until it is used. Missing paths are made as they
/// are needed, also if they are deleted later.
///
/// # Delivery
/// At least once: an [`Item`](super::Item) stays in the queue, claimed, until it is acknowledged.
/// If it is dropped or its consumer dies, it is free again in its old place.
///
/// # Layout
/// Items are persistent sequential children of the path; other children are ignored. A claim is the
/// ephemeral `<item>/claim` and, with a [lock path](Self::lock_path), `<lock path>/<item's name>`.
/// A node with several items, from Java's `putMulti`, is first split into `<item>.00` and so on.
///
/// # Suspension and expiry
/// Takes, and puts that wait for room, keep waiting through both. An item stays held through a
/// short outage. If its holder's session expires, a waiting consumer gets the item without any new
/// put. The holder [is told](super::Item::lost) before that can happen.
pub struct Queue<K> {
    store: Store,
    bound: Option<Bound>,
    kind: PhantomData<K>,
}

impl<K> Queue<K> {
    fn with_layout(zk: &Curator, path: &str, layout: Layout) -> Result<Self> {
        let store = Store::new(zk, ZPath::new(path)?, layout)?;
        Ok(Self { store, bound: None, kind: PhantomData })
    }

    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    /// The queue with the same settings at another path.
    pub(super) fn at(&self, path: &ZPath, line: &Arc<Line>) -> Self {
        let bound = self.bound.as_ref().map(|bound| Bound { line: line.clone(), ..*bound });
        Self { store: self.store.at(path), bound, kind: PhantomData }
    }

    /// Also claims items in `path`, as Java's consumers with a `lockPath` do.
    ///
    /// **Give the lock path that Java's consumers of this queue have, and none if they have none.**
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for the queue's own path.
    pub fn lock_path(mut self, path: impl AsRef<str>) -> Result<Self> {
        let path = ZPath::new(path.as_ref())?;
        if path == self.store.path {
            let detail = "the lock path must differ from the queue's path";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail).with_path(path));
        }
        self.store.lock_path = Some(path);
        Ok(self)
    }

    /// Makes this handle's puts wait while they would bring the path above `most` children, held
    /// items included.
    ///
    /// The bound is a setting of this handle, and is not stored in ZooKeeper. It is exact if all
    /// producers are Rust ones that set it; Java's `maxItems` can overshoot. A bounded put needs
    /// the permission to write the queue's own node.
    #[doc(alias = "maxItems")]
    #[must_use]
    pub fn bounded(self, most: usize) -> Self {
        Self { bound: Some(Bound { most, line: Arc::default() }), ..self }
    }

    /// Keeps the [write slots](crate::values#receipts) of this handle in `folder`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn receipts_in(mut self, folder: impl AsRef<str>) -> Result<Self> {
        self.store.receipts = Receipts::in_folder(folder)?;
        // Puts that share a write also share its slot, so this handle needs a line of its own.
        self.bound = self.bound.map(|bound| Bound { line: Arc::default(), ..bound });
        Ok(self)
    }

    /// A new consumer.
    pub fn consumer(&self) -> Consumer {
        Consumer::new(self.store.clone())
    }

    /// The number of items, including those that are held or not yet due. A Java `putMulti` counts
    /// as one item until a consumer has split it. This lists the whole queue.
    pub async fn len(&self) -> Result<usize> {
        Ok(self.store.list().await?.len())
    }

    /// Whether [`len`](Self::len) is zero.
    pub async fn is_empty(&self) -> Result<bool> {
        Ok(self.len().await? == 0)
    }

    /// The first item that parses, even if it is held or not yet due. This lists the whole queue.
    pub async fn peek(&self) -> Result<Option<Bytes>> {
        let Store { zk, path, layout, .. } = &self.store;
        let mut places = self.store.list().await?;
        places.sort_unstable();
        for place in places {
            let read = zk.get(path.child(&place.name)?).await;
            let items = read.and_then(|node| layout.unpack(node.data));
            let items = unless(ErrorKind::InvalidData, unless(ErrorKind::NoNode, items))?;
            if let Some(first) = items.into_iter().flatten().flatten().next() {
                return Ok(Some(first));
            }
        }
        Ok(None)
    }

    fn add(&self, stem: Result<String>, items: impl IntoIterator<Item: IntoData>) -> Put {
        let items = items.into_iter().map(IntoData::into_data).collect();
        Put { store: self.store.clone(), bound: self.bound.clone(), stem, items, deadline: None }
    }
}

/// The methods of a queue whose items carry nothing but their data.
macro_rules! plain_puts {
    () => {
        /// Adds an item at the back.
        #[doc(alias = "offer")]
        pub fn put(&self, item: impl IntoData) -> Put {
            self.put_all([item])
        }

        /// Adds items at the back, in one request.
        #[doc(alias = "putMulti")]
        pub fn put_all(&self, items: impl IntoIterator<Item: IntoData>) -> Put {
            self.add(Ok(self.store.layout.prefix().into()), items)
        }
    };
}

impl SimpleQueue {
    /// The queue at `path`. Fails only if `path` is not a valid path.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        let path = path.as_ref();
        let mut queue =
            Self::with_layout(zk, path, Layout::Simple)?.lock_path(format!("{path}-claims"))?;
        queue.store.tidy_after_use();
        Ok(queue)
    }

    plain_puts!();
}

impl FifoQueue {
    /// The queue at `path`. Fails only if `path` is not a valid path.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::with_layout(zk, path.as_ref(), Layout::Fifo)
    }

    plain_puts!();
}

impl PriorityQueue {
    /// The queue at `path`. Fails only if `path` is not a valid path.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::with_layout(zk, path.as_ref(), Layout::Priority)
    }

    /// Adds an item behind all whose priority is the same or a lower number.
    pub fn put(&self, item: impl IntoData, priority: i32) -> Put {
        self.put_all([item], priority)
    }

    /// Adds items of one priority, in one request.
    #[doc(alias = "putMulti")]
    pub fn put_all(&self, items: impl IntoIterator<Item: IntoData>, priority: i32) -> Put {
        self.add(Ok(priority_stem(priority)), items)
    }
}

impl DelayQueue {
    /// The queue at `path`. Fails only if `path` is not a valid path.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::with_layout(zk, path.as_ref(), Layout::Delay)
    }

    /// Adds an item that is due at `due`, which may have passed.
    pub fn put(&self, item: impl IntoData, due: SystemTime) -> Put {
        self.put_all([item], due)
    }

    /// Adds an item that is due `delay` from now.
    pub fn put_after(&self, item: impl IntoData, delay: Duration) -> Put {
        let now = curator_framework::host::unix_time();
        self.add(Ok(delay_stem(now.saturating_add(delay))), [item])
    }

    /// Adds items that are all due at `due`, in one request.
    #[doc(alias = "putMulti")]
    pub fn put_all(&self, items: impl IntoIterator<Item: IntoData>, due: SystemTime) -> Put {
        self.add(Ok(delay_stem(due.duration_since(UNIX_EPOCH).unwrap_or_default())), items)
    }
}

impl IdQueue {
    /// The queue at `path`. Fails only if `path` is not a valid path.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::with_layout(zk, path.as_ref(), Layout::Id)
    }

    /// Adds an item at the back. Several may have the same id.
    ///
    /// An id that is empty or contains `/` or `|` is an [`ErrorKind::InvalidArgument`]. Java stores
    /// those characters as `_`.
    pub fn put(&self, item: impl IntoData, id: impl AsRef<str>) -> Put {
        self.put_all([item], id)
    }

    /// Adds items with one id, in one request.
    #[doc(alias = "putMulti")]
    pub fn put_all(&self, items: impl IntoIterator<Item: IntoData>, id: impl AsRef<str>) -> Put {
        self.add(id_stem(id.as_ref()), items)
    }

    /// Removes the items with `id`, and returns how many it removed. It leaves those that a
    /// consumer holds or has [claimed ahead](Consumer#claiming-ahead). This lists the whole queue.
    ///
    /// # Cancel safety
    /// If the call is dropped or fails, some of the items may have been removed.
    pub async fn remove(&self, id: impl AsRef<str>) -> Result<usize> {
        let (Store { zk, path, layout, lock_path, receipts, .. }, id) = (&self.store, id.as_ref());
        // An id that `put` would refuse is an error here too.
        id_stem(id)?;
        let deadline = zk.default_deadline();
        zk.sync(path).deadline(deadline).await?;
        if let Some(folder) = lock_path {
            self.store.make(folder).await?;
        }
        let mut places = self.store.list().await?;
        places.retain(|place| layout.id(&place.name) == Some(id));
        let (mut removed, mut at_once) = (0, REMOVALS_AT_ONCE);
        while !places.is_empty() {
            let first = places.len().saturating_sub(at_once);
            // For each operation of the transaction, the index of its item.
            let (mut tx, mut items) = (self.store.transaction(deadline), Vec::new());
            for (index, place) in places.iter().enumerate().skip(first) {
                tx = tx.delete(path.child(&place.name)?);
                items.push(index);
                if let Some(lock) = self.store.lock(&place.name)? {
                    tx = tx.create_as(&lock, [], CreateMode::Ephemeral).delete(&lock);
                    items.extend([index; 2]);
                }
            }
            let Err(error) = receipts.commit(tx).await else {
                removed += places.drain(first..).len();
                continue;
            };
            match (error.kind(), error.operation().and_then(|operation| items.get(operation))) {
                _ if error.may_have_written() => return Err(error),
                // That item is held or gone. Others often are too, and one read finds them all.
                (ErrorKind::NoNode | ErrorKind::NotEmpty | ErrorKind::NodeExists, Some(&item)) => {
                    places.remove(item);
                    let batch = places.split_off(first);
                    places.extend(self.unclaimed(batch, deadline).await?);
                }
                (ErrorKind::TooLarge { .. }, _) if at_once > 1 => at_once /= 2,
                _ => return Err(error.with_operation(None)),
            }
        }
        Ok(removed)
    }

    /// Those of `places` that are not known to be gone or to have a claim.
    async fn unclaimed(&self, places: Vec<Place>, deadline: Deadline) -> Result<Vec<Place>> {
        let lists = self.store.children_of(&places)?.deadline(deadline).await?;
        let unclaimed = places.into_iter().zip(lists).filter(|(_, list)| match list {
            Ok(names) => names.is_empty(),
            Err(error) => error.kind() != ErrorKind::NoNode,
        });
        Ok(unclaimed.map(|(place, _)| place).collect())
    }
}

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), bound: self.bound.clone(), kind: PhantomData }
    }
}

impl<K> fmt::Debug for Queue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.store.layout).field(&self.store.path).finish()
    }
}
