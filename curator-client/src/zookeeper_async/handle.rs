//! One client of `zookeeper-async` ("the crate"), on a tokio runtime of its own.
//!
//! The crate spawns tasks that reconnect for ever and that nothing can abort. Shutting down their
//! runtime is the only way to end them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ::zookeeper_async::{ZkState, ZooKeeper};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use super::convert;
use crate::link::Link;
use crate::{BoxError, Deadline};

/// How long closing a session may take.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Without a pause the crate spins while no server listens.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// The crate rounds the timeout down to seconds, and would reconnect without end at zero.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Handle {
    pub(super) zk: Arc<ZooKeeper>,
    phase: watch::Receiver<Phase>,
    _runtime: OwnRuntime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Opening,
    Open,
    Reconnecting,
    Reconnected,
    /// The session has expired, or was closed.
    Over,
}

impl Phase {
    fn after(self, state: ZkState) -> Self {
        match (self, state) {
            (Self::Opening, ZkState::Connected) => Self::Open,
            (Self::Reconnecting, ZkState::Connected) => Self::Reconnected,
            (Self::Open | Self::Reconnected, ZkState::Connecting) => Self::Reconnecting,
            _ => Self::Over,
        }
    }
}

struct OwnRuntime(Option<Runtime>);

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub(super) fn session_timeout(link: &Link) -> Duration {
    link.settings().session_timeout.clamp(MIN_TIMEOUT, Duration::from_millis(i32::MAX as u64))
}

impl Handle {
    /// Waits for a session, for as long as that takes.
    pub(super) async fn open(link: &Link, addresses: &[SocketAddr]) -> Result<Self, BoxError> {
        let servers: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
        let (timeout, events) = (session_timeout(link), Link(link.0.clone()));
        let (changes, mut phase) = watch::channel(Phase::Opening);
        let connect = async move {
            // This gets the events of watches that were set on the raw handle without a watcher.
            let watcher = move |event| {
                convert::event(event).iter().for_each(|event| events.watch_fired(event))
            };
            let servers = servers.join(",");
            let zk =
                ZooKeeper::connect_with_retry_time(&servers, timeout, watcher, RECONNECT_PAUSE)
                    .await?;
            // The listener cannot miss a state: the runtime has one thread, so the crate's tasks
            // have not run yet.
            zk.add_listener(move |state| changes.send_modify(|phase| *phase = phase.after(state)));
            Ok::<_, BoxError>(Arc::new(zk))
        };
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("zookeeper-async")
            .enable_all()
            .build()?;
        let connecting = runtime.spawn(connect);
        let _runtime = OwnRuntime(Some(runtime));
        let zk = connecting.await??;
        if *phase.wait_for(|&phase| phase != Phase::Opening).await? != Phase::Open {
            return Err("the connection broke".into());
        }
        Ok(Self { zk, phase, _runtime })
    }

    /// Waits until the first connection is gone.
    pub(super) async fn broken(&self) {
        _ = self.phase.clone().wait_for(|&phase| phase != Phase::Open).await;
    }

    /// Closes the session if a server can be reached in time. Otherwise it is left to expire.
    pub(super) async fn close(mut self) {
        let close = async {
            let phase = self
                .phase
                .wait_for(|&phase| phase != Phase::Reconnecting)
                .await
                .map(|phase| *phase);
            phase.is_ok_and(|phase| phase == Phase::Over) || self.zk.close().await.is_ok()
        };
        if Deadline::after(CLOSE_TIMEOUT).run(close).await != Some(true) {
            tracing::warn!("could not close the session; it will expire");
        }
    }
}
