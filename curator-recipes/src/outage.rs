//! Waits that outlive outages and expiries.

use crate::{Deadline, Error, ErrorKind, Outcome, Result, ZPath};

/// Ends `wait`, which leaves nothing behind when dropped, at `deadline`.
pub(crate) async fn until<T>(
    deadline: Deadline,
    path: &ZPath,
    wait: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = || Error::new(ErrorKind::Timeout, Outcome::NotSent).with_path(path.clone());
    deadline.run(wait).await.unwrap_or_else(|| Err(timeout()))
}
