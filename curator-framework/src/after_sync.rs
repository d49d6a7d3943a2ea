//! Reads that show every write that ended before the call.

use futures::FutureExt;
use futures::future::try_join;

use crate::retry::NTimes;
use crate::{Curator, Error};

impl Curator {
    /// Runs `read` after a [`sync`](Self::sync), so that it shows every write that any client had
    /// completed before this call. The sync and the first requests of `read` share one round trip.
    ///
    /// ```
    /// # use curator_framework::{Curator, Result};
    /// # async fn run(zk: Curator) -> Result<()> {
    /// let rate = zk.after_sync(|| zk.get("/rate")).await?;
    /// # Ok(())
    /// # }
    /// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
    /// # curator_test::run_example(&[("/rate", "5")], start);
    /// ```
    ///
    /// If the sync is interrupted by an outage, the first read is discarded and `read` runs again. So
    /// `read` must not write.
    ///
    /// # Errors
    /// Those of `read` and of [`sync`](Self::sync).
    pub async fn after_sync<T, E, F>(&self, read: impl Fn() -> F) -> Result<T, E>
    where
        F: IntoFuture<Output = Result<T, E>>,
        E: From<Error>,
    {
        let deadline = self.default_deadline();
        // A sync that is retried could be overtaken by the read, so this one is sent only once.
        let sync = self.sync("/").retry_policy(NTimes::never()).send();
        let error = match try_join(sync, read().into_future().map(Ok)).await {
            Ok(((), found)) => return found,
            Err(error) => error,
        };
        self.outage().deadline(deadline).wait(error).await?;
        self.sync("/").deadline(deadline).await?;
        read().await
    }
}
