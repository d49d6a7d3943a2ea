//! Running a cluster: the network commands of `bookkeeper shell`, and a diagnosis.
//!
//! [`Root`] creates and removes a cluster, [`Admin`] looks after an existing one, and [`Doctor`]
//! says what is wrong even when no server can be reached.
//!
//! ```no_run
//! # async fn example(bk: ledger_client::LedgerClient) -> ledger_client::Result<()> {
//! let admin = bk.admin().on_progress(|progress| eprintln!("{progress:?}"));
//! let report = admin.decommission("bookie-3:3181".parse()?).await?;
//! println!("{} entries copied", report.entries);
//! # Ok(()) }
//! ```

mod autorecovery;
mod bookies;
mod census;
mod cookie;
mod cookie_store;
mod copier;
mod decommission;
pub mod disk;
mod doctor;
mod inspect;
mod ledgers;
mod logs;
mod metadata_backup;
mod open_nodes;
mod owner;
mod place;
mod progress;
mod rename;
mod repair;
mod replication_lock;
mod rereplicate;
#[cfg(feature = "rest")]
pub mod rest;
mod root;
mod scope;
mod selftest;
mod startup;
mod under_replication;
mod verify;

use std::fmt;
use std::sync::Arc;

use curator_framework::ops::Create;
use curator_framework::{Bytes, Curator};

pub use self::autorecovery::AuditCheck;
pub use self::bookies::{BookieState, ClusterInfo, KnownBookie};
pub use self::cookie::Cookie;
pub use self::decommission::Decommission;
pub use self::doctor::{Diagnosis, Doctor, Finding, Severity};
pub use self::open_nodes::OpenNode;
pub use self::owner::LedgerOwner;
use self::progress::Observer;
pub use self::progress::Progress;
pub use self::repair::Repair;
pub use self::rereplicate::Rereplicate;
pub use self::root::Root;
pub use self::scope::Scope;
pub use self::selftest::TestReport;
pub use self::startup::{CookieField, CookieSource};
use self::startup::{Directory, Refusal};
pub use self::under_replication::UnderReplicated;
pub use self::verify::{Damage, Harm, Verification, Verify};
pub use crate::bookie::DiskSpace;
pub use crate::error::admin::{AdminError, Report};
use crate::ledger::cluster::Cluster;
use crate::metadata::{Folder, ZooKeeperStore};
use crate::{LedgerClient, LedgerId, Result};

/// Looks after a formatted cluster. Cloning is cheap.
#[derive(Clone)]
#[doc(alias = "BookKeeperAdmin")]
pub struct Admin {
    cluster: Arc<Cluster>,
    observer: Observer,
}

/// Whether a call first checks that it cannot lose data. Each call's documentation says what it
/// checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Safety {
    /// The call fails unless its checks pass.
    #[default]
    Checked,
    /// The call skips its checks, and can lose data.
    Forced,
}

impl LedgerClient {
    /// The administrative calls, over this client's connections and with its settings.
    pub fn admin(&self) -> Admin {
        Admin { cluster: self.cluster.clone(), observer: Observer::default() }
    }
}

impl Admin {
    /// Has long calls report to `observe`, which must not block.
    #[must_use]
    pub fn on_progress(self, observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Observer::new(observe), ..self }
    }

    /// The cluster's root, which has its instance id.
    pub fn root(&self) -> Root {
        let (zk, path) = (self.cluster.zk.clone(), self.cluster.root.clone());
        Root { zk, path, observer: self.observer.clone() }
    }

    fn client(&self) -> LedgerClient {
        LedgerClient { cluster: self.cluster.clone(), owns_session: false }
    }

    fn path(&self, below: impl fmt::Display) -> String {
        format!("{}/{below}", self.cluster.root)
    }

    /// Creates the missing parents of `path`, and returns the request that creates `path` itself
    /// with the ACL of its parent. `zk` is the client's session, possibly pinned.
    async fn create_on(&self, zk: &Curator, path: &str, data: impl Into<Bytes>) -> Result<Create> {
        let folder = Folder::above(zk, &self.cluster.root, path).await?;
        folder.make().await?;
        folder.create(path, data)
    }

    /// The store of ledger metadata, using `zk` instead of the client's own handle. With a pinned
    /// `zk`, its writes fail once that session has ended.
    fn store_on(&self, zk: Curator) -> ZooKeeperStore {
        ZooKeeperStore::new(zk, self.cluster.root.clone(), self.cluster.layout)
    }

    fn ledger_path(&self, ledger: LedgerId) -> Result<String> {
        self.store_on(self.cluster.zk.clone()).path(ledger)
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("root", &self.cluster.root).finish_non_exhaustive()
    }
}
