//! A blocking cache.

use std::ops::Deref;

use futures::StreamExt;

use super::Curator;
use crate::cache::{self, CacheBuilder, CacheEvent, Snapshot};
use crate::{Bytes, Deadline, Error, ErrorKind, Outcome, Result};

/// A [`Cache`](cache::Cache) whose waits block. It derefs to the async cache for what does not wait:
/// `get`, `snapshot` and `status`.
#[derive(Clone, Debug)]
pub struct Cache<T = Bytes>(cache::Cache<T>, Curator);

impl Cache {
    /// Loads a cache of one node.
    pub fn node(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::load(zk, cache::Cache::node(zk.as_async(), path))
    }

    /// Loads a cache of a node's children, without the node itself.
    pub fn children(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::load(zk, cache::Cache::children(zk.as_async(), path))
    }

    /// Loads a cache of a node and everything below it.
    pub fn tree(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Self::load(zk, cache::Cache::tree(zk.as_async(), path))
    }
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// Loads a cache with filters or typed values. `builder` must have been made from
    /// `zk.as_async()`.
    pub fn load(zk: &Curator, builder: CacheBuilder<T>) -> Result<Self> {
        Ok(Self(zk.wait(builder)?, zk.clone()))
    }

    /// See [`Cache::catch_up`](cache::Cache::catch_up).
    pub fn catch_up(&self) -> Result<Snapshot<T>> {
        self.1.wait(self.0.catch_up())
    }

    /// See [`Cache::sync`](cache::Cache::sync).
    pub fn sync(&self) -> Result<Snapshot<T>> {
        self.1.wait(self.0.sync())
    }

    /// See [`Cache::wait_until`](cache::Cache::wait_until).
    pub fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        condition: impl FnMut(&Snapshot<T>) -> bool,
    ) -> Result<Snapshot<T>> {
        self.1.wait(self.0.wait_until(deadline, condition))
    }

    /// The present contents and status as events, and then every change.
    pub fn subscribe(&self) -> CacheEvents<T> {
        CacheEvents(self.0.subscribe(), self.1.clone())
    }
}

impl<T> Deref for Cache<T> {
    type Target = cache::Cache<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// An iterator that blocks until a cache's next event. It ends when the client is closed.
#[derive(Debug)]
pub struct CacheEvents<T = Bytes>(cache::CacheEvents<T>, Curator);

impl<T> CacheEvents<T> {
    /// Like `next`, but waits only until `deadline`, which may be an `Instant` or a `Duration` from
    /// now.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`] at the deadline. No event is lost: the next call goes on from the
    /// same place.
    pub fn next_until(&mut self, deadline: impl Into<Deadline>) -> Result<Option<CacheEvent<T>>> {
        let event = self.1.wait(deadline.into().run(self.0.next()));
        event.ok_or_else(|| Error::new(ErrorKind::Timeout, Outcome::NotSent))
    }
}

impl<T> Iterator for CacheEvents<T> {
    type Item = CacheEvent<T>;

    fn next(&mut self) -> Option<CacheEvent<T>> {
        self.1.wait(self.0.next())
    }
}
