//! Puts a deadline on a wait that would otherwise continue through any outage.

use crate::{Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// Runs `wait`, and fails with [`ErrorKind::Timeout`] at `deadline`. The error says that nothing
/// was sent, so `wait` must undo its own effects when it is dropped.
pub(crate) async fn until<T>(
    deadline: Deadline,
    path: &ZPath,
    wait: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = || Error::new(ErrorKind::Timeout, Outcome::NotSent).with_path(path.clone());
    deadline.run(wait).await.unwrap_or_else(|| Err(timeout()))
}
