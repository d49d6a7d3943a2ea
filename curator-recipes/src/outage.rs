//! Waits that outlive outages and expiries.

use std::time::Duration;

use crate::{Curator, Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// The pause between rounds. Requests wait for a connection by themselves, so it only keeps a
/// server that refuses at once from being asked in a tight loop.
const PAUSE: Duration = Duration::from_millis(100);

/// Pauses before another round on `zk` if `error` comes from an outage, and otherwise returns it.
pub(crate) async fn outlast(zk: &Curator, error: Error) -> Result<()> {
    let is_outage = match error.kind() {
        ErrorKind::SessionLost => !zk.is_pinned(),
        ErrorKind::Timeout | ErrorKind::ReadOnly => true,
        other => other.is_transient(),
    };
    if !is_outage {
        return Err(error);
    }
    tracing::debug!(%error, "waiting out an outage");
    // The first poll of clean-up may come from a `Drop` outside any runtime, which has no timer.
    tokio::task::yield_now().await;
    tokio::time::sleep(PAUSE).await;
    Ok(())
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

/// Turns one kind of error into `None`.
pub(crate) fn unless<T>(kind: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        other => other.map(Some),
    }
}
