//! A writer's work in ZooKeeper: adding ledgers to the list, watching for a takeover, and applying
//! the retention.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use futures::future::join;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::changes::{Claim, Known};
use super::engine::Catalogue;
use super::format::{Encoder, Mark, Pending, Reached};
use super::index::Index;
use super::{Log, Retention};
use crate::error::log::LogError;
use crate::metadata::{Draft, Versioned};
use crate::replication::Durability;
use crate::{
    DigestType, Error, LedgerMetadata, LedgerState, LedgerWriter, Quorum, Result, WriteHandle,
};

/// The list of a log, as its writer changes it.
pub(super) struct LedgerList {
    pub(super) index: Index,
    pub(super) claim: Claim,
    /// The id of the next ledger, if it has been reserved in advance.
    pub(super) draft: Option<Draft>,
    known: Known,
    quorum: Quorum,
    retention: Retention,
    /// Wakes the retention after a ledger may have been closed.
    rolled: Arc<Notify>,
}

/// Chooses bookies for the log's next ledger and connects to them. Returns the ledger's metadata,
/// which has no id yet, and a time by which the connections were open.
pub(super) async fn template(log: &Log, quorum: Quorum) -> Result<(LedgerMetadata, Instant)> {
    let template = (log.client.create_ledger())
        .quorum(quorum.ensemble_size(), quorum.write_quorum(), quorum.ack_quorum())
        .digest(DigestType::Crc32c)
        .custom_metadata("application", "curator-log")
        .custom_metadata("log", log.path().to_string())
        .template()
        .await?;
    let open_at = log.client.cluster.connect_ahead(&template, Durability::Synced).await;
    Ok((template, open_at))
}

impl LedgerList {
    pub(super) fn new(
        index: Index,
        claim: Claim,
        known: Known,
        quorum: Quorum,
        retention: Retention,
    ) -> Self {
        Self { index, claim, draft: None, known, quorum, retention, rolled: Arc::default() }
    }

    /// Starts to write the ledger that has just become the log's open one.
    pub(super) fn start(
        &self,
        ledger: Versioned,
        open_at: Instant,
    ) -> Result<(LedgerWriter, Encoder)> {
        let Index { log, head, .. } = &self.index;
        let (cluster, id) = (log.client.cluster.clone(), ledger.metadata.id);
        if ledger.metadata.state != LedgerState::Open {
            return Err(Error::Fenced { ledger: id });
        }
        tracing::info!(path = %log.path(), ledger = %id, "the log has a new ledger");
        let (Mark { position, time, .. }, max_entry) =
            (head.end(), cluster.settings.max_entry_size());
        let encoder = Encoder::new(
            Reached { position, time },
            head.producers.clone(),
            head.extended,
            max_entry,
        );
        Ok((
            LedgerWriter(WriteHandle::start(cluster, ledger, Durability::Synced, open_at)),
            encoder,
        ))
    }

    /// Watches for the loss of the log, and returns the reason. Without this, an idle writer would
    /// not notice a takeover. Meanwhile it applies the retention.
    pub(super) fn until_ownership_lost(&self) -> impl Future<Output = Error> + Send + use<> {
        let (watched, trimmed, claim) =
            (self.index.clone(), self.index.clone(), self.claim.clone());
        let (retention, rolled) = (self.retention, self.rolled.clone());
        async move {
            tokio::select! {
                biased;
                cause = listen(watched, &claim) => cause,
                never = run_retention(trimmed, &claim, retention, &rolled) => match never {},
            }
        }
    }

    async fn add_ledger(&mut self, needs_version_2: bool) -> Result<(LedgerWriter, Encoder)> {
        let log = self.index.log.clone();
        loop {
            self.index.check(&self.claim)?;
            let Some(mut head) = self.index.with_end_recorded(&self.known).await? else { continue };
            head.extended |= needs_version_2;
            let (template, open_at) = template(&log, self.quorum).await?;
            let draft = match self.draft.take() {
                Some(draft) => draft,
                None => log.client.cluster.store.draft(None).await?,
            };
            if let Some(ledger) = self.index.propose_ledger(head, (draft, &template)).await? {
                return self.start(ledger, open_at);
            }
        }
    }
}

impl Catalogue for LedgerList {
    type Segment = Encoder;

    const BEGINS_AHEAD: bool = true;

    async fn prepare(&mut self) {
        // Errors can be ignored here: `begin` repeats the requests, and reports them.
        let store = self.index.log.client.cluster.store.clone();
        self.draft = join(store.draft(None), self.index.reload()).await.0.ok();
    }

    fn ended(&mut self, encoder: Encoder, ledger: &LedgerMetadata) {
        let (Reached { position, time }, length) = (encoder.reached, ledger.length().unwrap_or(0));
        // If another writer has already stored this ledger's end, this sum is wrong. It is never
        // used then, because the ledger is no longer the open one.
        let end = self.index.head.end().advanced(position, length, time);
        self.known = Known::Written(ledger.id, end, encoder.producers);
    }

    async fn begin(&mut self, next: Option<&Pending>) -> Result<(LedgerWriter, Encoder)> {
        let max_entry = self.index.log.client.cluster.settings.max_entry_size();
        let has_ended = matches!(self.known, Known::Written(..));
        let begun = self.add_ledger(next.is_some_and(|batch| !batch.is_plain(max_entry))).await;
        // Wake the retention even after an error, because the old ledger's end may have been
        // stored.
        if has_ended {
            self.rolled.notify_one();
        }
        begun
    }

    async fn complete(&mut self) -> Result<()> {
        self.index.finish(&self.claim, &self.known).await
    }

    async fn close(&mut self) {
        let deadline = self.index.log.zk().brief_deadline();
        deadline
            .run(apply_retention(&mut self.index, List::Complete, &self.claim, self.retention))
            .await;
    }

    async fn explain_failure(&mut self, error: Error) -> Error {
        if !matches!(error.reason(), Error::NoSuchLedger { .. } | Error::Fenced { .. }) {
            return error;
        }
        let reloaded = self.index.log.zk().brief_deadline().run(self.index.reload()).await;
        match reloaded.map(|reloaded| reloaded.and_then(|()| self.index.check(&self.claim))) {
            Some(Err(
                cause @ (Error::Log(LogError::TakenOver { .. }) | Error::NoSuchLog { .. }),
            )) => cause,
            _ => error,
        }
    }
}

async fn listen(mut index: Index, claim: &Claim) -> Error {
    let mut outage = index.log.zk().outage();
    loop {
        match watch_claim(&mut index, claim).await {
            Err(error) if !error.is_transient() => return error,
            _ => {}
        }
        if let Err(closed) = outage.pause().await {
            return closed.into();
        }
    }
}

async fn watch_claim(index: &mut Index, claim: &Claim) -> Result<()> {
    let mut changes = index.watch().await?;
    loop {
        index.reload().await?;
        index.check(claim)?;
        if changes.next().await.is_none() {
            return Ok(());
        }
    }
}

/// Whether an index lists every ledger that the writer has closed. It need not show other clients'
/// truncations, because a change that is based on an old list fails and reloads the list.
#[derive(Clone, Copy)]
enum List {
    Complete,
    Outdated,
}

async fn run_retention(
    mut index: Index,
    claim: &Claim,
    retention: Retention,
    rolled: &Notify,
) -> Infallible {
    let (mut list, mut outage) = (List::Complete, index.log.zk().outage());
    loop {
        list = if apply_retention(&mut index, list, claim, retention).await {
            let has_rolled = timeout(retention.period(), rolled.notified()).await.is_ok();
            if has_rolled { List::Outdated } else { List::Complete }
        } else if outage.pause().await.is_ok() {
            List::Outdated
        } else {
            // The client is closed, which `listen` reports.
            std::future::pending().await
        };
    }
}

/// Applies the retention, and deletes the ledgers that an interrupted truncation has left. Returns
/// false if it failed and should be retried.
async fn apply_retention(
    index: &mut Index,
    list: List,
    claim: &Claim,
    retention: Retention,
) -> bool {
    let apply = async {
        if let List::Outdated = list {
            index.reload().await?;
        }
        retention.apply(index, Some(claim)).await
    };
    match apply.await {
        Ok(()) | Err(Error::Log(LogError::TakenOver { .. }) | Error::NoSuchLog { .. }) => true,
        Err(error) => {
            tracing::warn!(path = %index.log.path(), %error, "cannot delete the log's old ledgers");
            false
        }
    }
}
