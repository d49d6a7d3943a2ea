//! Connects a protocol machine to real bookies, the metadata store and the clock.
//! It moves messages and sets one timer; it decides nothing.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use crate::bookie::{Reply, ReplyTo, Request};
use crate::ledger::cluster::Cluster;
use crate::metadata::Version;
use crate::replication::{Event, Machine, Operation, World};
use crate::{BookieError, BookieId, LedgerId, LedgerMetadata, Quorum, Result, Shortage};

/// Replies that are handled before the driver's owner gets a turn.
const BATCH: usize = 256;

pub(crate) struct Driver<M> {
    pub(crate) machine: M,
    world: RealWorld,
    replies: mpsc::UnboundedReceiver<Reply>,
    batch: Vec<Reply>,
    timer: Pin<Box<Sleep>>,
    /// When the timer fires. The machine's deadline moves with every entry, so the timer is reset
    /// only when the deadline becomes earlier. A tick that comes too early is harmless.
    timer_set_for: Option<std::time::Instant>,
}

/// The [`World`] of real bookies, ZooKeeper and the clock.
struct RealWorld {
    cluster: Arc<Cluster>,
    ledger: LedgerId,
    operation: u64,
    reply_to: ReplyTo,
    now: Instant,
    metadata_request: Option<BoxFuture<'static, Event>>,
    is_request_new: bool,
}

impl<M: Machine> Driver<M> {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        ledger: LedgerId,
        start: impl FnOnce(&mut dyn World) -> M,
    ) -> Self {
        let (reply_to, replies) = mpsc::unbounded_channel();
        let now = Instant::now();
        let timer = Box::pin(tokio::time::sleep_until(now));
        let mut world = RealWorld {
            operation: cluster.pool.new_operation(),
            cluster,
            ledger,
            reply_to,
            now,
            metadata_request: None,
            is_request_new: false,
        };
        let machine = start(&mut world);
        Self { machine, world, replies, batch: Vec::new(), timer, timer_set_for: None }
    }

    /// Calls the machine from outside [`Self::poll_events`].
    pub(crate) fn call<T>(&mut self, call: impl FnOnce(&mut M, &mut dyn World) -> T) -> T {
        self.world.now = Instant::now();
        call(&mut self.machine, &mut self.world)
    }

    /// Whether a call has started a metadata request or needs an earlier timer. Both take effect
    /// only in [`Self::poll_events`].
    pub(crate) fn needs_poll(&self) -> bool {
        self.world.is_request_new || self.earlier_deadline().is_some()
    }

    fn earlier_deadline(&self) -> Option<std::time::Instant> {
        self.machine
            .deadline()
            .filter(|deadline| self.timer_set_for.is_none_or(|set| *deadline < set))
    }

    /// Feeds the machine what has happened. It is ready if there was anything.
    pub(crate) fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.world.now = Instant::now();
        let mut outcome = self.replies.poll_recv_many(cx, &mut self.batch, BATCH).map(drop);
        let has_backlog = self.batch.len() == BATCH;
        for reply in self.batch.drain(..) {
            self.machine.handle(Event::Reply(reply), &mut self.world);
        }
        self.world.is_request_new = false;
        if let Some(request) = &mut self.world.metadata_request
            && let Poll::Ready(event) = request.poll_unpin(cx)
        {
            self.world.metadata_request = None;
            self.machine.handle(event, &mut self.world);
            outcome = Poll::Ready(());
        }
        if let Some(deadline) = self.earlier_deadline() {
            self.timer.as_mut().reset(deadline.into());
            self.timer_set_for = Some(deadline);
        }
        if !has_backlog && self.timer_set_for.is_some() && self.timer.poll_unpin(cx).is_ready() {
            self.timer_set_for = None;
            self.world.now = Instant::now();
            self.machine.handle(Event::Tick, &mut self.world);
            outcome = Poll::Ready(());
        }
        outcome
    }
}

impl<M: Operation> Driver<M> {
    /// Runs the operation on the caller's task. Dropping the future stops it.
    pub(crate) async fn run(mut self) -> Result<M::Output> {
        loop {
            if let Some(outcome) = self.machine.take_outcome() {
                return outcome;
            }
            poll_fn(|cx| self.poll_events(cx)).await;
        }
    }
}

impl RealWorld {
    fn request_metadata(&mut self, request: impl Future<Output = Event> + Send + 'static) {
        self.metadata_request = Some(request.boxed());
        self.is_request_new = true;
    }
}

impl World for RealWorld {
    fn now(&self) -> std::time::Instant {
        self.now.into_std()
    }

    fn send(&mut self, bookie: &BookieId, request: Request) {
        self.cluster.pool.send_for(
            self.operation,
            bookie,
            self.ledger,
            request,
            &self.reply_to,
            self.now,
        );
    }

    fn load(&mut self) {
        let (store, ledger) = (self.cluster.store.clone(), self.ledger);
        self.request_metadata(async move { Event::Loaded(store.load(ledger).await) });
    }

    fn store(&mut self, metadata: Arc<LedgerMetadata>, expected: Version) {
        let store = self.cluster.store.clone();
        self.request_metadata(async move { Event::Stored(store.store(&metadata, expected).await) });
    }

    fn find_spare(
        &mut self,
        quorum: Quorum,
        ensemble: &[BookieId],
        position: usize,
        failed: &[(BookieId, BookieError)],
    ) -> Result<BookieId, Shortage> {
        let mut kept: Vec<_> = ensemble.iter().cloned().map(Some).collect();
        kept[position] = None;
        Ok(self.cluster.fill(quorum, &kept, failed)?.swap_remove(position))
    }

    fn read_rank(&self, bookie: &BookieId) -> u8 {
        self.cluster.read_rank(bookie, self.now)
    }

    fn demote(&mut self, bookie: &BookieId) {
        self.cluster.pool.health(bookie, |health| health.demote(self.now));
    }

    fn read_patience(&self) -> Duration {
        self.cluster.pool.latency.patience()
    }
}
