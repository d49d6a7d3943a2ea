use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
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
    what: impl AsRef<str>,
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
    what: impl AsRef<str>,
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
pub fn within<F: IntoFuture>(what: impl AsRef<str>, future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    let future = future.into_future();
    async move {
        let what = what.as_ref();
        let outcome = timeout(PATIENCE, future).await;
        outcome.unwrap_or_else(|_| {
            panic!("{caller}: gave up after waiting {PATIENCE:?} for this: {what}")
        })
    }
}

/// Checks that `future` is still waiting after `event` has happened, and returns what `event` gives.
///
/// Use this instead of "nothing happens within 150 ms". On a busy machine nothing happens in that
/// time anyway, so such a check passes whatever the code does. Choose an `event` that proves that
/// `future` has had its chance to finish: its watch has reached the server, say, or a later request
/// of the same session has been answered. Both are polled together, and `future` once more at the
/// end. Pass `&mut future` to go on with it afterwards.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> curator_test::Result<()> {
/// use curator_test::{Match, Op, Probe, ZooKeeper, pending_until};
///
/// let zk = ZooKeeper::embedded();
/// let proxy = zk.proxy();
/// let mut client = Probe::connect(proxy.address()).await?;
/// let held = proxy.on(Match::reply(Op::Create)).hold();
/// let mut create = Box::pin(client.create("/a", b""));
/// pending_until("the reply is held back", &mut create, held.fired()).await;
/// held.release();
/// create.await
/// # }
/// ```
///
/// # Panics
///
/// If `future` finishes, or `event` does not within [`PATIENCE`]. `what` names the event.
#[track_caller]
pub fn pending_until<E: IntoFuture>(
    what: impl AsRef<str>,
    future: impl IntoFuture,
    event: E,
) -> impl Future<Output = E::Output> {
    let caller = Location::caller();
    let what = what.as_ref().to_owned();
    let (future, event) = (future.into_future(), within(what.clone(), event));
    async move {
        let mut future = pin!(future);
        let mut event = pin!(event);
        poll_fn(|task| {
            let happened = event.as_mut().poll(task);
            let is_pending = future.as_mut().poll(task).is_pending();
            assert!(is_pending, "{caller}: the future should have waited until after this: {what}");
            happened
        })
        .await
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
