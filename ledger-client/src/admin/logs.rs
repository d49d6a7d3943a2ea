//! Which log a ledger belongs to, and deleting only the ledgers that belong to none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use curator_framework::{ErrorKind, ZPath};
use futures::TryStreamExt;
use futures::future::join_all;
use parking_lot::Mutex;

use super::{Admin, AdminError, Safety};
use crate::ledger::open;
use crate::log::{Log, Span};
use crate::{Error, LedgerId, LedgerMetadata, Result};

/// How many logs are examined at a time.
pub(super) const LOGS_AT_ONCE: usize = 16;

type Spans = Arc<BTreeMap<LedgerId, Span>>;

/// Finds the log that a ledger belongs to. It caches each log's list, and reads it again only for a
/// ledger that is not in it.
#[derive(Default)]
pub(super) struct Owners(Mutex<BTreeMap<ZPath, Vec<(Log, Spans)>>>);

impl Owners {
    pub(super) async fn of(
        &self,
        admin: &Admin,
        ledger: &LedgerMetadata,
    ) -> Result<Option<(Log, Span)>> {
        let Some(name) = ledger.log_name() else { return Ok(None) };
        let find = |logs: &Vec<(Log, Spans)>| {
            logs.iter().find_map(|(log, spans)| Some((log.clone(), *spans.get(&ledger.id)?)))
        };
        if let Some(found) = self.0.lock().get(&name).and_then(find) {
            return Ok(Some(found));
        }
        let mut logs = Vec::new();
        for log in admin.client().logs_named(&name).await? {
            let spans = Arc::new(log.spans().await?);
            logs.push((log, spans));
        }
        let found = find(&logs);
        self.0.lock().insert(name, logs);
        Ok(found)
    }
}

impl Admin {
    /// Deletes a ledger, unless it is part of a log.
    ///
    /// With [`Safety::Checked`] the ledger must exist, and its writer is fenced first. Otherwise
    /// bookies would go on acknowledging appends to the deleted ledger. With [`Safety::Forced`] no
    /// bookie is contacted.
    ///
    /// # Errors
    ///
    /// [`AdminError::LedgerInLog`], even if forced. Nothing has been fenced then.
    #[doc(alias = "deleteledger")]
    pub async fn delete_ledger(&self, ledger: LedgerId, safety: Safety) -> Result<()> {
        let found = match self.cluster.store.load(ledger).await {
            Err(Error::NoSuchLedger { .. } | Error::BadMetadata { .. })
                if safety == Safety::Forced =>
            {
                return self.cluster.store.delete(ledger).await;
            }
            found => found?,
        };
        if let Some((log, _)) = Owners::default().of(self, &found.metadata).await? {
            return Err(AdminError::LedgerInLog { ledger, path: log.path().to_string() }.into());
        }
        if safety == Safety::Checked
            && !found.metadata.is_closed()
            && let Err(error) = open::recover(&self.cluster, found).await
            && !error.is_lost()
        {
            return Err(error);
        }
        self.cluster.store.delete(ledger).await
    }

    /// The logs that the metadata of any ledger refers to.
    pub(super) async fn named_logs(&self) -> Result<Vec<Log>> {
        let (mut names, mut ledgers) = (BTreeSet::new(), self.scan());
        while let Some((_, record)) = ledgers.try_next().await? {
            names.extend(record.ok().flatten().and_then(|record| record.log_name()));
        }
        self.logs_named(names).await
    }

    /// The logs that these paths from ledger metadata refer to. Logs that this session may not read
    /// are left out.
    pub(super) async fn logs_named(&self, names: BTreeSet<ZPath>) -> Result<Vec<Log>> {
        let (client, mut logs) = (self.client(), Vec::new());
        for names in Vec::from_iter(names).chunks(LOGS_AT_ONCE) {
            for found in join_all(names.iter().map(|name| client.logs_named(name))).await {
                match found {
                    Err(Error::ZooKeeper(error)) if error.kind() == ErrorKind::NoAuth => {}
                    found => logs.extend(found?),
                }
            }
        }
        Ok(logs)
    }
}
