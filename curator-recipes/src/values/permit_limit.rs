//! A shared count as the limit of a semaphore.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;

use super::SharedCount;
use crate::locks::{ChangingLimit, Semaphore};
use crate::{Curator, Result};

impl Semaphore {
    /// The semaphore at `path`, with as many permits as `limit` says at the time.
    ///
    /// Lowering the limit takes nothing from holders. A call for more permits than the limit waits
    /// for it to rise, without holding others up. If the count has no value, because its node was
    /// deleted or holds no number, calls fail with the count's error.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn with_shared_limit(
        zk: &Curator,
        path: impl AsRef<str>,
        limit: SharedCount,
    ) -> Result<Self> {
        Self::with_changing_limit(zk, path.as_ref(), Arc::new(limit))
    }
}

impl ChangingLimit for SharedCount {
    fn permits(&self) -> Result<usize> {
        Ok(self.get()?.value.try_into().unwrap_or(0))
    }

    fn permit_changes(&self) -> BoxStream<'static, ()> {
        self.changes().map(drop).boxed()
    }
}
