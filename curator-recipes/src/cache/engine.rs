//! A cache's task, which starts a new [`Mirror`] on each connection.

use std::convert::Infallible;
use std::sync::Arc;

use futures::StreamExt;
use tokio_util::sync::CancellationToken;

use super::builder::Plan;
use super::hub::{Hub, Published, Requests};
use super::mirror::Mirror;
use super::{Snapshot, Status};
use crate::{ConnectionState, Curator, Deadline, Error, ErrorKind, Result};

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
        let (mut states, mut outage) = (self.zk.connection_states(), self.zk.outage());
        let (mut state, mut served) = (ConnectionState::Suspended, Requests::default());
        loop {
            let failure = tokio::select! {
                biased;
                // A refused watch also breaks the connection, which must not hide the refusal.
                Err(error) = self.follow(state, &mut served), if state.is_connected() => Some(error),
                next = states.next() => {
                    state = next?.unwrap_or(ConnectionState::Suspended);
                    None
                }
            };
            match failure {
                None => self.mark_stale(),
                Some(error) if error.kind() == ErrorKind::Closed => return None,
                Some(error) if error.kind() == ErrorKind::Unsupported => {
                    self.zk.report_background_error(error.clone());
                    return Some(error);
                }
                Some(error) if error.kind().is_outage() => {
                    self.mark_stale();
                    outage.pause().await.ok()?;
                }
                Some(error) => {
                    let is_too_large = matches!(error.kind(), ErrorKind::TooLarge { .. });
                    self.mark_failed(error, served);
                    match is_too_large {
                        true => self.refresh_after(served).await,
                        false => outage.pause().await.ok()?,
                    }
                }
            }
        }
    }

    fn mark_stale(&self) {
        if self.hub.snapshot().status == Status::InSync {
            tracing::info!(path = %self.plan.scope.root, "the cache is stale");
            self.hub.change_status(Status::Stale, None);
        }
    }

    /// Answers the requests in `served` with `error`, which is reported once while it lasts.
    fn mark_failed(&self, error: Error, served: Requests) {
        let last = self.hub.snapshot();
        if last.failure.is_none() {
            self.zk.report_background_error(error.clone());
        }
        let status = if last.status == Status::Loading { Status::Loading } else { Status::Stale };
        let snapshot = Snapshot { status, failure: Some(error), ..last };
        self.hub.publish(Published { snapshot, served }, 0);
    }

    /// Waits until a refresh is due or asked for. A load that reaches the limit costs the server
    /// much, so it is not tried sooner.
    async fn refresh_after(&self, served: Requests) {
        let pause = self.plan.scope.refresh_interval(self.hub.snapshot().tree.slot_count());
        let mut requests = self.hub.requests.subscribe();
        Deadline::after(pause).run(requests.wait_for(|now| now.refreshes > served.refreshes)).await;
    }

    /// Loads everything and follows its changes, for as long as none can have been missed. It keeps
    /// in `served` the requests that it is working on.
    async fn follow(&self, state: ConnectionState, served: &mut Requests) -> Result<Infallible> {
        let has_quorum = state != ConnectionState::ReadOnly;
        // A read-only server may be behind what the cache has shown, and has no changes to follow.
        if !has_quorum && self.hub.snapshot().status != Status::Loading {
            return std::future::pending().await;
        }
        let status = if has_quorum { Status::InSync } else { Status::Stale };
        let mut requests = self.hub.requests.subscribe();
        *served = *requests.borrow();
        let mut refreshes = served.refreshes;
        let known = self.hub.snapshot().tree;
        let mut mirror = Mirror::start(self.zk.pinned(), &self.plan, known, has_quorum).await?;
        let mut next_refresh = None;
        loop {
            *served = *requests.borrow_and_update();
            if served.refreshes > refreshes || next_refresh.is_some_and(Deadline::has_passed) {
                (refreshes, next_refresh) = (served.refreshes, None);
                mirror.start_over();
            }
            let (snapshot, bytes) = mirror.update(status).await?;
            let pause = self.plan.scope.refresh_interval(snapshot.tree.slot_count());
            let refresh = *next_refresh.get_or_insert_with(|| Deadline::after(pause));
            self.hub.publish(Published { snapshot, served: *served }, bytes);
            tokio::select! {
                biased;
                _ = requests.changed() => {}
                outdated = refresh.run(mirror.outdated()) => outdated.unwrap_or(Ok(()))?,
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
