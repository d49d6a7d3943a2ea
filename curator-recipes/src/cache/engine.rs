//! The task that keeps one cache up to date.
//!
//! # How it works
//!
//! On each connection the task starts a new [`Mirror`], which sets a persistent watch and reads
//! every node. The task then repeats three steps: the mirror reads the nodes that the watch has
//! named, the [`Publisher`] hands the resulting [`Snapshot`] to the readers, and the task waits for
//! more work. Work is a watch event, the timer of the periodic refresh, or a request. A handle makes
//! a request when its caller wants an up-to-date snapshot, as with `sync` or `refresh`.
//!
//! ZooKeeper does not replay the events that a persistent watch misses during an outage. So when
//! the connection changes, the task drops its mirror, and the next one reads everything again.
//! Subscribers need no special case for this: their events are the differences between snapshots.
//!
//! # States
//!
//! | [`Status`] | Entered | Readers see |
//! |---|---|---|
//! | `Loading` | At the start | An empty cache |
//! | `InSync` | When a mirror has read everything on a connection with a quorum | The latest snapshot |
//! | `Stale` | On a lost connection, on a failure, or after a first load from a read-only server | The last snapshot |
//! | `Closed` | When the task ends, for any reason. It is final | The last snapshot |
//!
//! After a failure the task pauses and starts a new mirror. A cache that fails during its first
//! load stays `Loading`. `Unsupported` ends the task, and after `TooLarge` the pause lasts until
//! a refresh is due or asked for.
//!
//! # Invariants
//!
//! - Only this task publishes, so snapshots appear in the order in which they were read.
//! - A load is published whole or not at all. While it runs, readers keep the previous snapshot.
//! - A read-only server may be behind what the cache has shown, so it is used only for a first
//!   load.
//! - A snapshot that answers a request includes every event that had arrived before the request.
//!   For this the handles count their [`Requests`]. The task copies the counts before it reads, and
//!   publishes that copy with the snapshot, so a handle can tell whether its request is answered.

use std::convert::Infallible;
use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::mirror::Mirror;
use super::plan::Plan;
use super::publisher::{Published, Publisher, Requests};
use super::{Snapshot, Status};
use crate::{ConnectionState, Curator, Deadline, Error, ErrorKind, Result};

pub(super) struct Engine<T> {
    zk: Curator,
    plan: Plan<T>,
    publisher: Arc<Publisher<T>>,
    requests: watch::Sender<Requests>,
    /// Why the task has ended, if it was not stopped or closed.
    failure: Option<Error>,
}

impl<T> Engine<T> {
    pub(super) fn new(
        zk: Curator,
        plan: Plan<T>,
        publisher: Arc<Publisher<T>>,
        requests: watch::Sender<Requests>,
    ) -> Self {
        Self { zk, plan, publisher, requests, failure: None }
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
                // The server also closes the connection when it refuses a watch. This branch comes
                // first, so that the refusal is reported and is not taken for an outage.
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
        if self.publisher.snapshot().status == Status::InSync {
            tracing::info!(path = %self.plan.scope.root, "the cache is stale");
            self.publisher.change_status(Status::Stale, None);
        }
    }

    /// Publishes `error` as the answer to the requests in `served`. It is reported as a background
    /// error only if the last snapshot had no failure.
    fn mark_failed(&self, error: Error, served: Requests) {
        let last = self.publisher.snapshot();
        if last.failure.is_none() {
            self.zk.report_background_error(error.clone());
        }
        let status = if last.status == Status::Loading { Status::Loading } else { Status::Stale };
        let snapshot = Snapshot { status, failure: Some(error), ..last };
        self.publisher.publish(Published { snapshot, served }, 0);
    }

    /// Waits until a refresh is due or asked for. A load that reaches the cache's limit is
    /// expensive for the server, so it is not retried sooner.
    async fn refresh_after(&self, served: Requests) {
        let pause = self.plan.scope.refresh_interval(self.publisher.snapshot().tree.record_count());
        let mut requests = self.requests.subscribe();
        Deadline::after(pause).run(requests.wait_for(|now| now.refreshes > served.refreshes)).await;
    }

    /// Loads everything, and then follows the changes until an event may have been missed or a read
    /// fails. It keeps `served` at the requests that it is working on, so that a failure can answer
    /// them.
    async fn follow(&self, state: ConnectionState, served: &mut Requests) -> Result<Infallible> {
        let has_quorum = state != ConnectionState::ReadOnly;
        // A read-only server may be behind what the cache has shown, and has no changes to follow.
        if !has_quorum && self.publisher.snapshot().status != Status::Loading {
            return std::future::pending().await;
        }
        let status = if has_quorum { Status::InSync } else { Status::Stale };
        let mut requests = self.requests.subscribe();
        *served = *requests.borrow();
        let mut refreshes = served.refreshes;
        let published = self.publisher.snapshot().tree;
        let mut mirror = Mirror::start(self.zk.pinned(), &self.plan, published, has_quorum).await?;
        let mut next_refresh = None;
        loop {
            *served = *requests.borrow_and_update();
            if served.refreshes > refreshes || next_refresh.is_some_and(Deadline::has_passed) {
                (refreshes, next_refresh) = (served.refreshes, None);
                mirror.start_over();
            }
            let (snapshot, bytes) = mirror.update(status).await?;
            let pause = self.plan.scope.refresh_interval(snapshot.tree.record_count());
            let refresh = *next_refresh.get_or_insert_with(|| Deadline::after(pause));
            self.publisher.publish(Published { snapshot, served: *served }, bytes);
            tokio::select! {
                biased;
                _ = requests.changed() => {}
                outdated = refresh.run(mirror.outdated()) => outdated.unwrap_or(Ok(()))?,
            }
        }
    }
}

/// Marks the cache as closed. Doing so here also covers a panic in a filter or a decoder, and the
/// shutdown of the runtime.
impl<T> Drop for Engine<T> {
    fn drop(&mut self) {
        self.publisher.change_status(Status::Closed, self.failure.take());
    }
}
