//! The connections of one client, shared by all of its ledgers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::connection::{Link, Outgoing};
use super::dial::{Dialer, Security};
use super::health::{Health, Latency};
use super::{Quarantine, Registry, Reply, Request};
use crate::model::settings::Settings;
use crate::{BookieError, BookieId, LedgerId};

/// Where a request's reply goes. Neither this queue nor that of a connection needs a bound of its
/// own: each operation limits the requests that it has open.
pub(crate) type ReplyTo = mpsc::UnboundedSender<Reply>;

/// Connections are made on first use. Their tasks end when the pool is dropped.
pub(crate) struct Pool {
    dialer: Arc<Dialer>,
    settings: Settings,
    quarantine: Option<Quarantine>,
    runtime: Handle,
    peers: RwLock<BTreeMap<BookieId, Peer>>,
    pub(crate) latency: Arc<Latency>,
    operations: AtomicU64,
}

struct Peer {
    health: Arc<Health>,
    lanes: [OnceLock<mpsc::UnboundedSender<Outgoing>>; 3],
}

impl Pool {
    pub(crate) fn new(
        registry: Arc<Registry>,
        settings: Settings,
        quarantine: Option<Quarantine>,
        security: Security,
    ) -> Self {
        let dialer = Arc::new(Dialer { registry, security });
        let (peers, latency, operations) = Default::default();
        Self {
            dialer,
            settings,
            quarantine,
            runtime: Handle::current(),
            peers,
            latency,
            operations,
        }
    }

    /// A new number for a writer, reader or recovery. Operations take turns in each bookie's
    /// budget.
    pub(crate) fn new_operation(&self) -> u64 {
        self.operations.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Like [`Self::send_for`], for single requests. All such requests together count as one
    /// operation.
    pub(crate) fn send(
        &self,
        bookie: &BookieId,
        ledger: LedgerId,
        request: Request,
        reply_to: &ReplyTo,
        at: Instant,
    ) {
        self.send_for(0, bookie, ledger, request, reply_to, at);
    }

    /// Queues a request that was asked for at `at`. Exactly one reply follows.
    ///
    /// The request waits for the bookie's budget. If the bookie says "too many requests", it is
    /// sent again until the request timeout has passed.
    pub(crate) fn send_for(
        &self,
        operation: u64,
        bookie: &BookieId,
        ledger: LedgerId,
        request: Request,
        reply_to: &ReplyTo,
        at: Instant,
    ) {
        let (lane, tag) = (request.lane(), request.tag());
        let is_queued = self.with_peer(bookie, |peer| {
            let queue = peer.lanes[lane as usize].get_or_init(|| {
                let link = Link {
                    bookie: bookie.clone(),
                    lane,
                    dialer: self.dialer.clone(),
                    settings: self.settings,
                    health: peer.health.clone(),
                    latency: self.latency.clone(),
                };
                let (queue, requests) = mpsc::unbounded_channel();
                self.runtime.spawn(link.run(requests));
                queue
            });
            queue
                .send(Outgoing { operation, ledger, request, reply_to: reply_to.clone(), at })
                .is_ok()
        });
        if !is_queued {
            let result = Err(BookieError::Unreachable("the runtime has shut down".into()));
            let _ = reply_to.send(Reply { bookie: bookie.clone(), tag, result });
        }
    }

    pub(crate) fn health<T>(&self, bookie: &BookieId, look: impl FnOnce(&Health) -> T) -> T {
        self.with_peer(bookie, |peer| look(&peer.health))
    }

    fn with_peer<T>(&self, bookie: &BookieId, act: impl FnOnce(&Peer) -> T) -> T {
        if let Some(peer) = self.peers.read().get(bookie) {
            return act(peer);
        }
        act(self.peers.write().entry(bookie.clone()).or_insert_with(|| Peer {
            health: Arc::new(Health::new(bookie.clone(), self.quarantine)),
            lanes: Default::default(),
        }))
    }
}
