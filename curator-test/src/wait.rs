use std::panic::Location;
use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long the waits of this crate last: enough for an overloaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds. `what` names it in the panic after [`PATIENCE`].
///
/// ```no_run
/// # async fn test(proxy: curator_test::Proxy) {
/// curator_test::eventually("the client reconnects", async || proxy.accepted() == 2).await;
/// # }
/// ```
#[track_caller]
pub fn eventually(
    what: &str,
    mut condition: impl AsyncFnMut() -> bool,
) -> impl Future<Output = ()> {
    within(what, async move {
        let mut backoff = Backoff::default();
        while !condition().await {
            backoff.pause().await;
        }
    })
}

/// Waits until `attempt` yields a value. `what` names it in the panic after [`PATIENCE`].
#[track_caller]
pub fn eventually_some<T>(
    what: &str,
    mut attempt: impl AsyncFnMut() -> Option<T>,
) -> impl Future<Output = T> {
    within(what, async move {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Some(value) => return value,
                None => backoff.pause().await,
            }
        }
    })
}

/// Awaits `future`. `what` names it in the panic after [`PATIENCE`].
#[track_caller]
pub fn within<F: IntoFuture>(what: &str, future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    let future = future.into_future();
    async move {
        let outcome = timeout(PATIENCE, future).await;
        outcome.unwrap_or_else(|_| panic!("{caller}: waited {PATIENCE:?} in vain for this: {what}"))
    }
}

/// Pauses between polls, short at first and then long enough to leave the CPU to the servers.
#[derive(Debug, Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub(crate) async fn pause(&mut self) {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(2), Duration::from_millis(100));
        sleep(self.0).await;
    }
}
