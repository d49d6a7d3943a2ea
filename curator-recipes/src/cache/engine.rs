//! A cache's task, which starts a new [`Mirror`] on each connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Status;
use super::builder::Plan;
use super::hub::{Hub, Published};
use super::mirror::Mirror;
use crate::{ConnectionState, Curator, Deadline, Error, ErrorKind, Result};

/// The pauses before starting over, after an error that passes by itself and after any other.
const SHORT_PAUSE: Duration = Duration::from_millis(100);
const LONG_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Engine<T> {
    zk: Curator,
    plan: Plan<T>,
    hub: Arc<Hub<T>>,
    failure: Option<Error>,
}

impl<T> Engine<T> {
    pub(super) fn new(zk: Curator, plan: Plan<T>, hub: Arc<Hub<T>>) -> Self {
        Self { zk, plan, hub, failure: None }
    }

    /// Runs until `stop`, until the client closes, or until it is clear that no cache can work.
    pub(super) async fn run(mut self, stop: CancellationToken) {
        self.failure = tokio::select! {
            biased;
            () = stop.cancelled() => None,
            () = self.zk.closing() => None,
            failure = self.follow_connections() => failure,
        };
    }

    async fn follow_connections(&self) -> Option<Error> {
        let mut states = self.zk.connection_states();
        let mut state = ConnectionState::Suspended;
        loop {
            let failure = tokio::select! {
                biased;
                // A refused watch also breaks the connection, which must not hide the refusal.
                Err(error) = self.follow(state), if state.is_connected() => Some(error),
                next = states.next() => {
                    state = next?.unwrap_or(ConnectionState::Suspended);
                    None
                }
            };
            if self.hub.published.borrow().snapshot.status == Status::InSync {
                tracing::info!(path = %self.plan.scope.root, "the cache is stale");
                self.hub.change_status(Status::Stale, None);
            }
            let Some(error) = failure else { continue };
            match error.kind() {
                ErrorKind::Closed => return None,
                kind if kind.is_transient() => sleep(SHORT_PAUSE).await,
                kind => {
                    self.zk.report_background_error(error.clone());
                    if kind == ErrorKind::Unsupported {
                        return Some(error);
                    }
                    sleep(LONG_PAUSE).await;
                }
            }
        }
    }

    /// Loads everything and follows its changes, for as long as none can have been missed.
    async fn follow(&self, state: ConnectionState) -> Result<Infallible> {
        let has_quorum = state != ConnectionState::ReadOnly;
        // A read-only server may be behind what the cache has shown, and has no changes to follow.
        if !has_quorum && self.hub.snapshot().status != Status::Loading {
            return std::future::pending().await;
        }
        let status = if has_quorum { Status::InSync } else { Status::Stale };
        let mut requests = self.hub.requests.subscribe();
        let mut refreshes = requests.borrow().refreshes;
        let known = self.hub.snapshot().tree;
        let mut mirror = Mirror::start(self.zk.pinned(), &self.plan, known, has_quorum).await?;
        let mut next_refresh = None;
        loop {
            let served = *requests.borrow_and_update();
            if served.refreshes > refreshes || next_refresh.is_some_and(Deadline::has_passed) {
                (refreshes, next_refresh) = (served.refreshes, None);
                mirror.start_over();
            }
            let (snapshot, bytes) = mirror.update(status).await?;
            let pause = self.plan.scope.refresh_interval(snapshot.tree.slot_count());
            let refresh = *next_refresh.get_or_insert_with(|| Deadline::after(pause));
            self.hub.publish(Published { snapshot, served, failure: None }, bytes);
            tokio::select! {
                outdated = refresh.run(mirror.outdated()) => outdated.unwrap_or(Ok(()))?,
                _ = requests.changed() => {}
            }
        }
    }
}

/// Also covers a panic in a filter or a decoder, and the end of the runtime.
impl<T> Drop for Engine<T> {
    fn drop(&mut self) {
        self.hub.change_status(Status::Closed, self.failure.take());
    }
}
