//! The driver on the `zookeeper-async` crate.

mod convert;
mod handle;
mod requests;

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ::zookeeper_async as raw;
use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use handle::Handle;
use parking_lot::Mutex;
use requests::{Requests, ends_session, unsupported};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::link::{Driver, Link};
use crate::request::Request;
use crate::retry::{ExponentialBackoff, RetryPolicy};
use crate::session::Work;
use crate::state::Established;
use crate::{BoxError, Bytes, Deadline, ErrorKind, Notice, SessionEnd, SessionId};

/// How many calls are handed to the crate at once. The rest stay in the session's queue, where they
/// can still be cancelled.
const MAX_CALLS: usize = 32;

/// A [`Driver`] for programs that already use the `zookeeper-async` crate.
///
/// ```
/// # use curator_client::{Client, driver::ZooKeeperAsyncDriver};
/// # async fn run(servers: &str) -> Result<(), curator_client::BoxError> {
/// let driver = ZooKeeperAsyncDriver::default();
/// let client = Client::builder(servers).driver(driver.clone()).connect().await?;
/// let raw = driver.handle().ok_or("not connected")?;
/// println!("{:?}", raw.get_children("/", false).await?);
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], run);
/// ```
///
/// The crate loses watches and credentials when it reconnects, and may swap the session without
/// saying so. So here **a broken connection ends the session**.
///
/// Leases, transactions, persistent watches, containers, watch removal, reconfiguration and
/// read-only servers are [`Unsupported`](ErrorKind::Unsupported). A session knows its id only once
/// it has created an ephemeral node. It never knows its password or the timeout that was granted,
/// so ask for a timeout that the servers allow.
///
/// # What the driver works around
///
/// | `zookeeper-async` 5.0 | The driver |
/// |---|---|
/// | Never gives up connecting, and spins while it tries | Limits each attempt, pauses between rounds, and resolves names again |
/// | Keeps its session and tasks after the last handle is dropped | Runs each session on its own thread, closes the session and stops the thread |
/// | Notices a silent server only after two session timeouts | Probes six times per timeout, and waits half a timeout for a reply |
/// | Sends a request that was cancelled during an outage | Hands it requests only while it is connected, 32 calls at most |
/// | Matches replies by their order, which a reply to credentials breaks | Sends credentials only when nothing else is in flight |
/// | Panics on text that is not UTF-8 | Ends the session |
/// | Has no `sync` | Has the quorum refuse a create of `/`, which makes the server catch up |
#[derive(Clone)]
pub struct ZooKeeperAsyncDriver {
    current: Arc<Mutex<Option<Arc<raw::ZooKeeper>>>>,
    max_watches: usize,
}

impl Default for ZooKeeperAsyncDriver {
    fn default() -> Self {
        Self { current: Arc::default(), max_watches: 100_000 }
    }
}

impl std::fmt::Debug for ZooKeeperAsyncDriver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ZooKeeperAsyncDriver").finish_non_exhaustive()
    }
}

impl ZooKeeperAsyncDriver {
    /// How many watches that have not fired a session may have; 100,000 by default. The crate
    /// cannot remove a watch, so a dropped watch still counts until its node changes.
    #[must_use]
    pub fn max_watches(self, max_watches: usize) -> Self {
        Self { max_watches, ..self }
    }

    /// The crate's handle to the current session, while there is a connection. Clones of the driver
    /// share it, so each client needs a driver of its own.
    ///
    /// Its paths are the server's, without chroot or namespace. Its calls fail once the session has
    /// ended; ask again then. Add credentials through the session: the crate's `add_auth` mixes up
    /// the replies of requests that are on their way.
    pub fn handle(&self) -> Option<Arc<raw::ZooKeeper>> {
        self.current.lock().clone()
    }

    /// Passes work to the crate until the session must end.
    async fn serve(&self, link: &Link, handle: &Handle) {
        let requests = Requests::new(link, &handle.zk);
        let mut calls = FuturesUnordered::new();
        let mut unfired = FuturesUnordered::new();
        let mut owners = HashMap::new();
        let mut keep_alive = std::pin::pin!(requests.keep_alive());
        loop {
            tokio::select! {
                biased;
                // This is checked first. After a reconnect the crate may be in another session, so
                // its replies must not be delivered.
                () = handle.broken() => break,
                _ = link.ended() => break,
                () = &mut keep_alive => break,
                Some((call, result, fired)) = calls.next() => {
                    let (call, result): (crate::session::Call, crate::Result<_>) = (call, result);
                    if result.as_ref().is_err_and(ends_session) {
                        give_up(link);
                    }
                    let mut id = None;
                    match (result, watched_path(call.request())) {
                        (Ok(response), Some(path)) => {
                            let owner = call.finish_watching(response, path);
                            owners.insert(*id.insert(owner.id()), owner);
                        }
                        (result, _) => call.finish(result),
                    }
                    // The crate keeps the watcher even if the read failed, so it counts towards
                    // `max_watches`.
                    if let Some(fired) = fired {
                        unfired.push(FutureExt::map(fired, move |event| (id, event)));
                    }
                }
                Some((id, event)) = unfired.next() => {
                    let owner = id.and_then(|id| owners.remove(&id));
                    if let Some((owner, event)) = owner.zip(Result::ok(event).and_then(convert::event)) {
                        link.watch_fired(&event);
                        owner.send(Notice::Event(event));
                    }
                }
                Some(work) = poll_fn(|cx| link.poll_work(cx)), if calls.len() < MAX_CALLS => match work {
                    Work::Unwatch(_, id) => _ = owners.remove(&id),
                    Work::Call(call) => {
                        let is_watched = watched_path(call.request()).is_some();
                        if is_watched && unfired.len() >= self.max_watches {
                            let limit = self.max_watches;
                            let gap = format!("remove watches, and {limit} have not fired");
                            call.finish(Err(unsupported(&gap)));
                            continue;
                        }
                        let (watcher, fired) = is_watched.then(oneshot::channel).unzip();
                        let requests = &requests;
                        // `unconstrained` stops tokio from making this call yield before its
                        // request is queued. The next call could otherwise overtake it.
                        calls.push(tokio::task::unconstrained(async move {
                            let result = requests.answer(call.request(), watcher).await;
                            (call, result, fired)
                        }));
                    }
                },
            }
        }
        // End the session before `calls` and `owners` are dropped. That drop wakes the callers, and
        // a caller that retries must find the next session in place.
        self.current.lock().take();
        give_up(link);
    }
}

fn give_up(link: &Link) {
    link.suspended();
    link.end(SessionEnd::Abandoned);
}

#[async_trait]
impl Driver for ZooKeeperAsyncDriver {
    async fn run(&self, link: &Link) {
        if link.settings().allow_read_only {
            link.rejected(unsupported("use a read-only server"));
            link.ended().await;
            return;
        }
        let handle = tokio::select! {
            biased;
            handle = connect(link) => handle,
            _ = link.ended() => return,
        };
        *self.current.lock() = Some(handle.zk.clone());
        link.connected(Established {
            id: SessionId(0),
            password: Bytes::new(),
            timeout: Duration::ZERO,
            read_only: false,
            history_went_backwards: false,
        });
        self.serve(link, &handle).await;
        // The next session starts only after this returns, so the two never send requests at the
        // same time.
        handle.close().await;
    }
}

fn watched_path(request: &Request) -> Option<crate::ZPath> {
    match request {
        Request::Exists { path, watch: true }
        | Request::Get { path, watch: true }
        | Request::Children { path, watch: true } => Some(path.clone()),
        _ => None,
    }
}

/// Tries the servers, round after round, until one gives a session.
async fn connect(link: &Link) -> Handle {
    let backoff = ExponentialBackoff {
        cap: Duration::from_secs(1),
        max_retries: u32::MAX,
        ..Default::default()
    };
    let timeout = link.settings().connection_timeout;
    let mut rounds = 0;
    loop {
        let mut addresses = Deadline::after(timeout).run(resolve(link)).await.unwrap_or_default();
        fastrand::shuffle(&mut addresses);
        let share = timeout / u32::try_from(addresses.len().max(1)).unwrap_or(u32::MAX);
        for _ in 0..addresses.len() {
            let server = addresses[0].to_string();
            link.attempt_started(&server);
            match Deadline::after(share).run(attempt(link, &addresses)).await {
                Some(Ok(handle)) => return handle,
                Some(Err(failure)) => link.attempt_failed(server, failure),
                None => link.attempt_failed(server, "no answer"),
            }
            addresses.rotate_left(1);
        }
        tokio::time::sleep(backoff.delay(rounds, Duration::ZERO).unwrap_or(backoff.cap)).await;
        rounds = rounds.saturating_add(1);
    }
}

/// Resolves the servers' names. Left to itself, the crate would resolve them only once, block its
/// thread meanwhile, and fail if any one name is unknown.
async fn resolve(link: &Link) -> Vec<SocketAddr> {
    let ensemble = &link.settings().ensemble;
    let servers = ensemble.servers().await.unwrap_or_else(|failure| {
        link.attempt_failed("the ensemble provider", failure);
        Vec::new()
    });
    let mut addresses = Vec::new();
    for server in servers {
        match ensemble.resolve(&server).await {
            Ok(resolved) => addresses.extend(resolved),
            Err(failure) => link.attempt_failed(server, failure),
        }
    }
    addresses
}

/// Opens a session on the first address. The crate gets the other addresses too, so that it can
/// still close the session if the first server dies.
async fn attempt(link: &Link, addresses: &[SocketAddr]) -> Result<Handle, BoxError> {
    // The crate does not say why it cannot connect, so we try the address ourselves first.
    TcpStream::connect(addresses[0]).await?;
    let handle = Handle::open(link, addresses).await?;
    let requests = Requests::new(link, &handle.zk);
    // The crate accepts a server that is behind what we have seen. `Request::Barrier` makes the
    // server catch up before any read.
    for request in link.credentials().into_iter().map(Request::AddAuth).chain([Request::Barrier]) {
        if let Err(error) = requests.answer(&request, None).await {
            if error.kind() == ErrorKind::Authentication {
                link.rejected(error.clone());
            }
            return Err(error.into());
        }
    }
    Ok(handle)
}
