//! The state that all handles of one client share, and the choice of bookies.

use std::sync::Arc;

use curator_framework::Curator;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::placement;
use crate::bookie::{Pool, Registry, Request};
use crate::metadata::ZooKeeperStore;
use crate::model::settings::Settings;
use crate::replication::Durability;
use crate::{Bookie, BookieError, BookieId, Exclusion, Layout, PlacementPolicy, Quorum};
use crate::{LedgerMetadata, Result, Shortage};

pub(crate) struct Cluster {
    pub(crate) zk: Curator,
    pub(crate) root: String,
    pub(crate) layout: Layout,
    pub(crate) store: Arc<ZooKeeperStore>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) pool: Pool,
    pub(crate) placement: Arc<dyn PlacementPolicy>,
    pub(crate) settings: Settings,
    pub(crate) runtime: Handle,
    pub(crate) acknowledged: super::acknowledged::Acknowledged,
}

impl Cluster {
    /// The registered bookies as last seen, with this client's quarantine applied.
    pub(crate) fn bookies(&self) -> Vec<Bookie> {
        let (view, now) = (self.registry.view(), Instant::now());
        let judge = |bookie: &Bookie| Bookie {
            is_quarantined: view.quarantine_allowed
                && self.pool.health(&bookie.id, |health| health.is_quarantined(now)),
            ..bookie.clone()
        };
        view.running.values().map(judge).collect()
    }

    /// Chooses the ensemble of a new ledger.
    pub(crate) async fn new_ensemble(&self, quorum: Quorum) -> Result<Vec<BookieId>> {
        let place = || {
            // The size is the caller's, so it is checked before anything that large is allocated.
            if quorum.ensemble_size() > self.registry.view().running.len() {
                return Err(self.shortage(quorum, &[], &[]));
            }
            self.fill(quorum, &vec![None; quorum.ensemble_size()], &[])
        };
        if let Ok(ensemble) = place() {
            return Ok(ensemble);
        }
        // A bookie may have started a moment ago.
        self.registry.refresh().await?;
        Ok(place()?)
    }

    /// Connects to the bookies of a ledger that is about to be created, and returns the time.
    ///
    /// A writer must read the metadata before it trusts a connection that is newer than its ledger.
    /// With these older connections, its first appends need no ZooKeeper. A bookie that is slow to
    /// connect, or has failed lately, is not waited for.
    pub(crate) async fn connect_ahead(
        &self,
        ledger: &LedgerMetadata,
        durability: Durability,
    ) -> std::time::Instant {
        let (reply_to, mut replies) = mpsc::unbounded_channel();
        for bookie in &ledger.last_fragment().ensemble {
            if self.pool.health(bookie, |health| health.has_failed(Instant::now())) {
                continue;
            }
            let request = Request::Connect(durability.add_kind());
            self.pool.send(bookie, ledger.id, request, &reply_to, Instant::now());
        }
        drop(reply_to);
        let all_answer = async { while replies.recv().await.is_some() {} };
        _ = tokio::time::timeout(self.settings.request_timeout / 10, all_answer).await;
        Instant::now().into_std()
    }

    /// Fills the empty positions of `ensemble` with writable bookies that are not among the
    /// `failed`.
    pub(crate) fn fill(
        &self,
        quorum: Quorum,
        ensemble: &[Option<BookieId>],
        failed: &[(BookieId, BookieError)],
    ) -> Result<Vec<BookieId>, Shortage> {
        let now = Instant::now();
        let mut tiers: [Vec<Bookie>; 3] = Default::default();
        for bookie in self.bookies() {
            let is_taken = ensemble.iter().flatten().chain(failed.iter().map(|(id, _)| id));
            if bookie.is_read_only || is_taken.into_iter().any(|id| *id == bookie.id) {
                continue;
            }
            let has_failed = self.pool.health(&bookie.id, |health| health.has_failed(now));
            tiers[if bookie.is_quarantined { 2 } else { usize::from(has_failed) }].push(bookie);
        }
        let mut candidates = Vec::new();
        for tier in tiers.into_iter().filter(|tier| !tier.is_empty()) {
            candidates.extend(tier);
            if let Some(chosen) =
                placement::consult(&*self.placement, quorum, ensemble, &candidates)
            {
                return Ok(chosen);
            }
        }
        let gaps = ensemble.iter().filter(|member| member.is_none()).count();
        let declined = if candidates.len() >= gaps { &candidates[..] } else { &[] };
        Err(self.shortage(quorum, failed, declined))
    }

    fn shortage(
        &self,
        quorum: Quorum,
        failed: &[(BookieId, BookieError)],
        declined: &[Bookie],
    ) -> Shortage {
        let view = self.registry.view();
        let (read_only, writable): (Vec<_>, Vec<_>) =
            view.running.values().partition(|bookie| bookie.is_read_only);
        let stopped = view.known.iter().filter(|id| !view.running.contains_key(id));
        let mut left_out: Vec<_> =
            (read_only.iter().map(|bookie| (&bookie.id, Exclusion::ReadOnly)))
                .chain(stopped.map(|id| (id, Exclusion::NotRunning)))
                .chain(failed.iter().map(|(id, error)| (id, Exclusion::Failed(error.clone()))))
                .chain(declined.iter().map(|bookie| (&bookie.id, Exclusion::Policy)))
                .map(|(id, why)| (id.clone(), why))
                .collect();
        left_out.sort_by(|(a, _), (b, _)| a.cmp(b));
        left_out.dedup_by(|(a, _), (b, _)| a == b);
        Shortage { needed: quorum.ensemble_size(), writable: writable.len(), left_out }
    }

    /// Healthy bookies first, then read-only ones, then slow ones, then those that seem down.
    pub(crate) fn read_rank(&self, bookie: &BookieId, now: Instant) -> u8 {
        let (has_failed, is_demoted) =
            self.pool.health(bookie, |health| (health.has_failed(now), health.is_demoted(now)));
        match self.registry.is_read_only(bookie) {
            None => 4,
            Some(_) if has_failed => 3,
            Some(_) if is_demoted => 2,
            Some(is_read_only) => u8::from(is_read_only),
        }
    }
}
