//! The bookies of a cluster, their disks, and the cluster at a glance.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use futures::TryStreamExt;
use futures::future::{join_all, try_join5};

use super::{Admin, AdminError};
use crate::bookie::{DiskSpace, Request};
use crate::{Bookie, BookieError, BookieId, Layout, LedgerId, Result};

/// A bookie that has a cookie or is registered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KnownBookie {
    /// Its name in ledger metadata.
    pub id: BookieId,
    /// Its registration in ZooKeeper, or `None` if it is stopped.
    pub registration: Option<Bookie>,
}

impl KnownBookie {
    /// Whether it is writable, read-only or stopped.
    pub fn state(&self) -> BookieState {
        match &self.registration {
            None => BookieState::Stopped,
            Some(bookie) if bookie.is_read_only => BookieState::ReadOnly,
            Some(_) => BookieState::Writable,
        }
    }
}

/// What ZooKeeper knows of a bookie. One that has died stays registered until its session expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BookieState {
    /// It takes new entries.
    Writable,
    /// It serves reads only.
    ReadOnly,
    /// It is not registered.
    Stopped,
}

impl fmt::Display for BookieState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Writable => "writable",
            Self::ReadOnly => "read-only",
            Self::Stopped => "stopped",
        })
    }
}

/// A cluster at a glance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterInfo {
    /// The id that ties bookies to the cluster.
    pub instance_id: Option<String>,
    /// How it arranges its ledgers' znodes.
    pub layout: Layout,
    /// The bookies that take new entries.
    pub writable: usize,
    /// The bookies that serve reads only.
    pub read_only: usize,
    /// The bookies that have a cookie and are not registered.
    pub stopped: usize,
    /// Whether autorecovery is enabled.
    pub is_autorecovery_enabled: bool,
    /// The elected auditor.
    pub auditor: Option<BookieId>,
    /// Whether any ledger is marked for repair.
    pub is_under_replicated: bool,
}

impl Admin {
    /// All bookies, running or not, in the order of their ids.
    #[doc(alias = "listbookies")]
    pub async fn bookies(&self) -> Result<Vec<KnownBookie>> {
        self.cluster.registry.refresh().await?;
        let view = self.cluster.registry.view();
        let ids: BTreeSet<_> = view.known.iter().chain(view.running.keys()).collect();
        let known = |id: &BookieId| KnownBookie {
            id: id.clone(),
            registration: view.running.get(id).cloned(),
        };
        Ok(ids.into_iter().map(known).collect())
    }

    /// What a running bookie says about itself.
    ///
    /// # Errors
    ///
    /// [`AdminError::NotRunning`].
    #[doc(alias = "endpointinfo")]
    pub async fn bookie(&self, bookie: &BookieId) -> Result<Bookie> {
        let found = self.registration(bookie).await?;
        Ok(found.ok_or_else(|| AdminError::NotRunning { bookie: bookie.clone() })?)
    }

    /// Asks every registered bookie for the size of its disks.
    #[doc(alias = "bookieinfo")]
    pub async fn disks(&self) -> Result<BTreeMap<BookieId, Result<DiskSpace, BookieError>>> {
        let ask = |Bookie { id, .. }| {
            let answer = self.cluster.ask(&id, LedgerId(0), Request::Disks);
            async { (id, answer.await.and_then(|answer| answer.disks.ok_or(BookieError::Corrupt))) }
        };
        let asked = join_all(self.client().bookies().await?.into_iter().map(ask));
        Ok(asked.await.into_iter().collect())
    }

    /// Counts the bookies, and says how autorecovery stands.
    #[doc(alias = "clusterinfo")]
    pub async fn info(&self) -> Result<ClusterInfo> {
        let (root, mut marked) = (self.root(), self.under_replicated());
        let (bookies, instance_id, is_autorecovery_enabled, auditor, first_marked) = try_join5(
            self.bookies(),
            root.instance_id(),
            self.is_autorecovery_enabled(),
            self.auditor(),
            marked.try_next(),
        )
        .await?;
        let count = |state| bookies.iter().filter(|bookie| bookie.state() == state).count();
        Ok(ClusterInfo {
            instance_id,
            layout: self.cluster.layout,
            writable: count(BookieState::Writable),
            read_only: count(BookieState::ReadOnly),
            stopped: count(BookieState::Stopped),
            is_autorecovery_enabled,
            auditor,
            is_under_replicated: first_marked.is_some(),
        })
    }

    async fn registration(&self, bookie: &BookieId) -> Result<Option<Bookie>> {
        self.cluster.registry.refresh().await?;
        Ok(self.cluster.registry.view().running.get(bookie).cloned())
    }

    pub(super) async fn require_stopped(&self, bookie: &BookieId) -> Result<()> {
        match self.registration(bookie).await? {
            None => Ok(()),
            Some(running) => Err(AdminError::BookiesRunning { bookies: vec![running.id] }.into()),
        }
    }

    /// Checks that the cluster knows this bookie. Otherwise a mistyped id would look like a bookie
    /// that holds no ledgers.
    ///
    /// # Errors
    ///
    /// [`AdminError::UnknownBookie`] unless a registration, a cookie or a ledger names it.
    pub async fn require_known(&self, bookie: &BookieId) -> Result<()> {
        let is_known = self.bookies().await?.iter().any(|known| known.id == *bookie)
            || self.first_ledger_on(bookie).await?.is_some();
        if is_known {
            Ok(())
        } else {
            Err(AdminError::UnknownBookie { bookie: bookie.clone() }.into())
        }
    }
}
