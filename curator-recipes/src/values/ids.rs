//! Unique numbers, reserved in blocks.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::{Atomic, Integer};
use crate::outage::until;
use crate::{Error, ErrorKind, Result};

/// Hands out ids that are unique among all generators on the same counter. It reserves them in
/// blocks, with one write for each block.
///
/// ```
/// use curator_recipes::values::{AtomicLong, IdGenerator};
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let ids = IdGenerator::new(AtomicLong::new(&zk, "/ids/orders")?, 1000)?;
/// println!("order {}", ids.next().await?);
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// The ids of one generator increase, and its clones share its block. There can be gaps: when a
/// generator is dropped, the rest of its block is never used.
///
/// # Layout
/// The node of its [`Atomic`] holds the highest id that has been reserved, as for Java's
/// `CachedAtomicLong` and `CachedAtomicInteger`. The first id of a new counter is 1.
///
/// # Suspension and expiry
/// A reserved block stays valid through both. Handing out its ids needs no connection.
#[doc(alias = "CachedAtomicLong", alias = "CachedAtomicInteger")]
#[derive(Clone)]
pub struct IdGenerator<T = i64> {
    counter: Atomic<T>,
    block_size: u32,
    block: Arc<Mutex<Option<RangeInclusive<i64>>>>,
}

impl<T: Integer> IdGenerator<T> {
    /// A generator that takes `block_size` ids from `counter` at a time. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a size of zero.
    pub fn new(counter: Atomic<T>, block_size: u32) -> Result<Self> {
        if block_size == 0 {
            return Err(Error::not_sent(ErrorKind::InvalidArgument, "a block needs at least 1 id"));
        }
        Ok(Self { counter, block_size, block: Arc::default() })
    }

    /// The next id.
    ///
    /// # Errors
    /// Those of the counter, and [`ErrorKind::InvalidData`] once it has reached the largest `T`.
    /// It never wraps around to ids that may be in use.
    ///
    /// # Cancel safety
    /// A block may be reserved and never used.
    pub async fn next(&self) -> Result<T> {
        let path = &self.counter.updater.node.path;
        let turn = async { Ok(self.block.lock().await) };
        let mut block = until(self.counter.updater.deadline(), path, turn).await?;
        loop {
            if let Some(id) = block.as_mut().and_then(Iterator::next) {
                return Ok(T::wrapping_from(id));
            }
            let reserve = |&last: &T| {
                let end = last.into().saturating_add(self.block_size.into()).min(T::MAX.into());
                (end > last.into()).then(|| T::wrapping_from(end))
            };
            let reserved = self.counter.update_if(reserve, self.counter.updater.deadline());
            let Some(reserved) = reserved.await? else {
                let exhausted = Error::not_sent(ErrorKind::InvalidData, "all ids have been used");
                return Err(exhausted.with_path(path.clone()));
            };
            *block = Some(reserved.before.into() + 1..=reserved.after.into());
        }
    }
}

impl<T> fmt::Debug for IdGenerator<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut generator = f.debug_struct("IdGenerator");
        generator.field("counter", &self.counter).field("block_size", &self.block_size).finish()
    }
}
