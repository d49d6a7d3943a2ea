//! Waits that outlive outages and expiries.

use std::time::Duration;

use crate::{Curator, Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// The pause between rounds. Requests wait for a connection by themselves, so it only keeps a
/// server that refuses at once from being asked in a tight loop.
const PAUSE: Duration = Duration::from_millis(100);

/// The pause after a failed request. The next one then waits for a connection by itself.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Makes a call last for as long as its session. A waiter answers to its own deadline, not to the
/// limits that suit a single operation.
macro_rules! patiently {
    ($call:expr) => {
        $call
            .deadline($crate::Deadline::Never)
            .retry_policy($crate::retry::Forever { pause: $crate::outage::RETRY_PAUSE })
    };
}

pub(crate) use patiently;

/// Pauses before another round on `zk` if `error` comes from an outage, and otherwise returns it.
pub(crate) async fn outlast(zk: &Curator, error: Error) -> Result<()> {
    if !error.kind().is_outage() || (error.kind() == ErrorKind::SessionLost && zk.is_pinned()) {
        return Err(error);
    }
    tracing::debug!(%error, "waiting out an outage");
    // The first poll of clean-up may come from a `Drop` outside any runtime, which has no timer.
    tokio::task::yield_now().await;
    tokio::time::sleep(PAUSE).await;
    Ok(())
}

/// Deletes a node whose name nobody uses twice.
pub(crate) async fn delete_unique(zk: &Curator, node: &ZPath) -> Result<()> {
    zk.delete(node).unique().await
}

/// Ends `wait`, which leaves nothing behind when dropped, at `deadline`.
pub(crate) async fn until<T>(
    deadline: Deadline,
    path: &ZPath,
    wait: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = || Error::new(ErrorKind::Timeout, Outcome::NotSent).with_path(path.clone());
    deadline.run(wait).await.unwrap_or_else(|| Err(timeout()))
}
