//! Values that are changed by compare-and-swap.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::node::ValueNode;
use super::sums::Line;
use super::updater::Updater;
use super::{Change, Integer, Value};
use crate::locks::Mutex;
use crate::outage::until;
use crate::{Bytes, Curator, Deadline, ErrorKind, Receipts, Result};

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
/// An update reads the node, and writes it if its version has not changed. If another writer was
/// quicker, the update tries again, until its [timeout](Self::operation_timeout). Clones of one
/// handle take turns instead of racing each other, and their additions are combined into one write.
///
/// # Layout
/// A persistent node under temporary parents, with numbers in big-endian binary, as in Java. A node
/// that is missing or empty holds `T::default()`.
///
/// Writes fail with [`InvalidArgument`](ErrorKind::InvalidArgument) if the node is empty,
/// was never set and has had children. Such a node may be a container, which the server would
/// delete together with the value.
///
/// # Suspension and expiry
/// The value does not depend on a session, so calls are retried through both, by the client's retry
/// policy. After a lost reply, the update's [write slot](super#receipts) shows whether it was
/// applied. If no server can be asked in time, the error's [outcome](crate::Error::outcome) is
/// unknown.
///
/// # Cancel safety
/// A write that is dropped may still be applied, once. It leaves no lock.
#[derive(Clone)]
pub struct Atomic<T> {
    pub(super) updater: Updater,
    /// The additions that wait to be written. Changing a setting gives the handle a new line,
    /// because one write serves the whole line.
    line: Arc<Line<T>>,
}

impl<T: Value + Default> Atomic<T> {
    /// The value at `path`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self::with(Updater::new(ValueNode::new(zk, path.as_ref())?)))
    }

    /// A handle whose additions are combined with those of no other handle so far.
    fn with(updater: Updater) -> Self {
        Self { updater, line: Arc::default() }
    }

    /// After an update has lost three races, it takes the [`Mutex`] at `path` before it tries
    /// again. So busy writers queue up instead of racing. The write still checks the version, so
    /// writers that do not use the lock are safe too.
    ///
    /// # Errors
    /// [`InvalidPath`](ErrorKind::InvalidPath).
    #[doc(alias = "PromotedToLock")]
    pub fn promoted_to_lock(mut self, path: impl AsRef<str>) -> Result<Self> {
        self.updater.promotion = Some(Mutex::new(&self.updater.node.zk, path)?);
        Ok(Self::with(self.updater))
    }

    /// Ends each call after `timeout`, in place of the client's operation timeout.
    #[must_use]
    pub fn operation_timeout(mut self, timeout: Duration) -> Self {
        self.updater.timeout = Some(timeout);
        Self::with(self.updater)
    }

    /// Keeps this handle's [write slots](super#receipts) in `folder`.
    ///
    /// # Errors
    /// [`InvalidPath`](ErrorKind::InvalidPath).
    pub fn receipts_in(mut self, folder: impl AsRef<str>) -> Result<Self> {
        self.updater.node.receipts = Receipts::in_folder(folder)?;
        Ok(Self::with(self.updater))
    }

    /// The value. It includes every update, by any client, that had finished before this call.
    ///
    /// # Errors
    /// [`InvalidData`](ErrorKind::InvalidData) if the node holds no `T`, as for every call
    /// that reads it.
    pub async fn get(&self) -> Result<T> {
        let (ValueNode { zk, path, .. }, deadline) = (&self.updater.node, self.updater.deadline());
        loop {
            match until(deadline, path, zk.after_sync(|| self.updater.read(deadline))).await {
                // The sync has the client's operation timeout, and this handle's may be longer.
                Err(error) if error.kind() == ErrorKind::Timeout && !deadline.has_passed() => {}
                read => return Ok(read?.0),
            }
        }
    }

    /// Replaces the value without reading it.
    #[doc(alias = "forceSet", alias = "trySet")]
    pub async fn set(&self, value: T) -> Result<()> {
        self.updater.node.overwrite(value.encode(), self.updater.deadline()).await
    }

    /// Creates the node with `value` if it is missing, and says whether it was.
    pub async fn initialize(&self, value: T) -> Result<bool> {
        self.updater.node.swap(None, value.encode(), self.updater.deadline()).await
    }

    /// Replaces the value by what `change` makes of it. `change` is called once for each attempt.
    pub async fn update(&self, mut change: impl FnMut(&T) -> T) -> Result<Change<T>> {
        let changed =
            self.updater.modify(|value| Some(change(value)), self.updater.deadline()).await?;
        Ok(changed.expect("the change never declines"))
    }

    /// As [`update`](Self::update), but if `change` returns `None`, this writes nothing and returns
    /// `None`.
    ///
    /// Like every `try_` call, it gives up after [five seconds](Curator::brief_deadline), unless
    /// the handle has its own [timeout](Self::operation_timeout).
    pub async fn try_update(
        &self,
        change: impl FnMut(&T) -> Option<T>,
    ) -> Result<Option<Change<T>>> {
        let brief = || self.updater.node.zk.brief_deadline();
        self.update_if(change, self.updater.timeout.map_or_else(brief, Deadline::after)).await
    }

    /// As [`try_update`](Self::try_update), until `deadline`.
    pub(super) async fn update_if(
        &self,
        change: impl FnMut(&T) -> Option<T>,
        deadline: Deadline,
    ) -> Result<Option<Change<T>>> {
        // A stale read is normally caught by the write's version check. If `change` declines there
        // is no write, so the read must be up to date from the start.
        self.updater.node.zk.sync(&self.updater.node.path).deadline(deadline).await?;
        self.updater.modify(change, deadline).await
    }

    /// Writes `new` if the value is `expected`, and says whether it was. A missing node counts as
    /// the default value. Java's version returns `false` for a missing node, even when 0 is
    /// expected.
    pub async fn compare_and_set(&self, expected: T, new: T) -> Result<bool>
    where
        T: PartialEq,
    {
        let change = |value: &T| (*value == expected).then(|| new.clone());
        Ok(self.update_if(change, self.updater.deadline()).await?.is_some())
    }
}

/// Arithmetic wraps around, as in Java and in `std::sync::atomic`.
impl<T: Integer> Atomic<T> {
    /// Adds `amount`.
    ///
    /// Additions that clones of this handle make at the same time go into one write. Each gets its
    /// own [`Change`], as if they had been made one after another.
    pub async fn add(&self, amount: T) -> Result<Change<T>> {
        self.line.add(&self.updater, amount).await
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
        f.debug_tuple("Atomic").field(&self.updater.node.path).finish()
    }
}
