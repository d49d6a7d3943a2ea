//! Values that are changed by compare-and-swap.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::cell::Cell;
use super::sums::{self, Line};
use super::{Integer, Value};
use crate::locks::Mutex;
use crate::outage::until;
use crate::{
    Bytes, Curator, Deadline, ErrorKind, Node, Receipts, Result, Stat, pause_after_conflict, unless,
};

/// How many races an update loses before it takes the promotion lock.
const OPTIMISTIC_TRIES: u32 = 3;

/// Atomic bytes.
#[doc(alias = "DistributedAtomicValue")]
pub type AtomicValue = Atomic<Bytes>;

/// An atomic 32-bit number.
#[doc(alias = "DistributedAtomicInteger")]
pub type AtomicInteger = Atomic<i32>;

/// An atomic 64-bit number.
#[doc(alias = "DistributedAtomicLong")]
pub type AtomicLong = Atomic<i64>;

/// A value in one node that any number of processes update, each update exactly once.
///
/// ```
/// use curator_recipes::values::AtomicLong;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let visits = AtomicLong::new(&zk, "/counters/visits")?;
/// println!("visitor {}", visits.increment().await?.after);
/// visits.update(|&visits| visits.min(1000)).await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// An update reads the node and writes it if its version is unchanged. If another writer was quicker
/// it tries again, until its [timeout](Self::operation_timeout). Updates through clones of one handle take
/// turns instead of racing, and their additions are written together, as one sum.
///
/// # Layout
/// A persistent node under temporary parents, with numbers in big-endian binary, as in Java. A node
/// that is missing or empty holds `T::default()`.
///
/// Writes fail with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the node is empty, was
/// never set and has had children, since it may be a container.
///
/// # Suspension and expiry
/// Nothing belongs to a session, so calls go on through both by the client's retry policy. After a
/// lost reply the update's [receipt](super#receipts) tells whether it was applied. If no server can
/// be asked in time, the error's [outcome](crate::Error::outcome) is unknown.
///
/// # Cancel safety
/// A write that is dropped may still be applied, once. It leaves no lock.
#[derive(Clone)]
pub struct Atomic<T> {
    cell: Cell,
    promotion: Option<Mutex>,
    timeout: Option<Duration>,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Shared only among handles with the same settings.
    pub(super) line: Arc<Line<T>>,
}

/// What an update found and left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<T> {
    /// The value that was replaced.
    #[doc(alias = "preValue")]
    pub before: T,
    /// The value that was written.
    #[doc(alias = "postValue")]
    pub after: T,
}

impl<T: Value + Default> Atomic<T> {
    /// The value at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        let (cell, turn) = (Cell::new(zk, path.as_ref())?, Arc::default());
        Ok(Self { cell, promotion: None, timeout: None, turn, line: Arc::default() })
    }

    /// Makes an update that has lost three races go on under the [`Mutex`] at `path`, so that busy
    /// writers queue. The version still decides, so writers without the lock do no harm.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    #[doc(alias = "PromotedToLock")]
    pub fn promoted_to_lock(self, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self { promotion: Some(Mutex::new(&self.cell.zk, path)?), line: Arc::default(), ..self })
    }

    /// Ends each call after `timeout`, in place of the client's operation timeout.
    #[must_use]
    pub fn operation_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), line: Arc::default(), ..self }
    }

    /// Keeps this handle's [receipts](super#receipts) in `folder`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn receipts_in(mut self, folder: impl AsRef<str>) -> Result<Self> {
        self.cell.receipts = Receipts::in_folder(folder)?;
        Ok(Self { line: Arc::default(), ..self })
    }

    /// The value, not older than any update that had ended when this was called.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if the node holds no `T`, as for every call that reads it.
    pub async fn get(&self) -> Result<T> {
        let (Cell { zk, path, .. }, deadline) = (&self.cell, self.deadline());
        let (barrier, read) = (zk.session().barrier(), zk.get(path).deadline(deadline).send());
        if barrier.until(deadline).await.is_ok() {
            return Ok(self.decode(read.await)?.0);
        }
        // A barrier that is sent again would come after that read.
        drop(read);
        zk.sync(path).deadline(deadline).await?;
        Ok(self.read(deadline).await?.0)
    }

    /// Replaces the value without reading it.
    #[doc(alias = "forceSet", alias = "trySet")]
    pub async fn set(&self, value: T) -> Result<()> {
        self.cell.overwrite(value.encode(), self.deadline()).await
    }

    /// Creates the node with `value` if it is missing, and says whether it was.
    pub async fn initialize(&self, value: T) -> Result<bool> {
        self.cell.swap(None, value.encode(), self.deadline()).await
    }

    /// Replaces the value by what `change` makes of it. `change` is called once for each attempt.
    pub async fn update(&self, mut change: impl FnMut(&T) -> T) -> Result<Change<T>> {
        let changed = self.modify(|value| Some(change(value)), self.deadline()).await?;
        Ok(changed.expect("the change never declines"))
    }

    /// As [`update`](Self::update), but writes nothing and returns `None` if `change` does.
    pub async fn try_update(
        &self,
        change: impl FnMut(&T) -> Option<T>,
    ) -> Result<Option<Change<T>>> {
        let deadline = self.deadline();
        // A write finds out if its read was stale. A refusal to write would not.
        self.cell.zk.sync(&self.cell.path).deadline(deadline).await?;
        self.modify(change, deadline).await
    }

    /// Writes `new` if the value is `expected`, and says whether it was. Unlike Java's, it fails for
    /// no other reason, such as a missing node when 0 is expected.
    pub async fn compare_and_set(&self, expected: T, new: T) -> Result<bool>
    where
        T: PartialEq,
    {
        Ok(self.try_update(|value| (*value == expected).then(|| new.clone())).await?.is_some())
    }

    pub(super) fn cell(&self) -> &Cell {
        &self.cell
    }

    pub(super) fn deadline(&self) -> Deadline {
        self.timeout.map_or_else(|| self.cell.zk.default_deadline(), Deadline::after)
    }

    pub(super) async fn modify(
        &self,
        mut change: impl FnMut(&T) -> Option<T>,
        deadline: Deadline,
    ) -> Result<Option<Change<T>>> {
        let _turn = until(deadline, &self.cell.path, async { Ok(self.turn.lock().await) }).await?;
        let (mut conflicts, mut lock) = (0, None);
        loop {
            let (before, stat) = self.read(deadline).await?;
            let Some(after) = change(&before) else { return Ok(None) };
            if self.cell.swap(stat, after.encode(), deadline).await? {
                return Ok(Some(Change { before, after }));
            }
            conflicts += 1;
            match &self.promotion {
                Some(mutex) if conflicts >= OPTIMISTIC_TRIES && lock.is_none() => {
                    lock = Some(mutex.lock_until(deadline).await?);
                }
                // Whoever holds the lock is next, and keeps the others waiting.
                _ if lock.is_some() => {}
                _ => _ = deadline.run(pause_after_conflict(conflicts)).await,
            }
        }
    }

    /// The value and its node's stat, if there is a node.
    async fn read(&self, deadline: Deadline) -> Result<(T, Option<Stat>)> {
        self.decode(self.cell.zk.get(&self.cell.path).deadline(deadline).await)
    }

    fn decode(&self, read: Result<Node>) -> Result<(T, Option<Stat>)> {
        let node = unless(ErrorKind::NoNode, read)?;
        let stat = node.as_ref().map(|node| node.stat);
        match node.filter(|node| !node.data.is_empty()) {
            Some(node) => Ok((self.cell.decode(node.data)?, stat)),
            None => Ok((T::default(), stat)),
        }
    }
}

/// Arithmetic wraps around, as in Java and in `std::sync::atomic`.
impl<T: Integer> Atomic<T> {
    /// Adds `amount`.
    ///
    /// Additions that clones of this handle make at the same time go into one write. Each gets its
    /// own [`Change`], as if they had been made one after another.
    pub async fn add(&self, amount: T) -> Result<Change<T>> {
        sums::add(self, amount).await
    }

    /// Subtracts `amount`.
    pub async fn subtract(&self, amount: T) -> Result<Change<T>> {
        self.add(T::wrapping_from(amount.into().wrapping_neg())).await
    }

    /// Adds one.
    pub async fn increment(&self) -> Result<Change<T>> {
        self.add(T::wrapping_from(1)).await
    }

    /// Subtracts one.
    pub async fn decrement(&self) -> Result<Change<T>> {
        self.add(T::wrapping_from(-1)).await
    }
}

impl<T> fmt::Debug for Atomic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Atomic").field(&self.cell.path).finish()
    }
}
