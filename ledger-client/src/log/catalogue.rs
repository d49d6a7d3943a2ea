//! A writer's hold on its log: adding ledgers to the list, hearing of a successor, and retention.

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
    /// The next ledger's id, if that has been drawn ahead.
    pub(super) draft: Option<Draft>,
    known: Known,
    quorum: Quorum,
    retention: Retention,
    /// Tells the retention that a ledger may have been closed.
    rolled: Arc<Notify>,
}

/// The record of a log's next ledger but for its id, and a time by which its bookies were connected.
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

    /// Applies the retention until the writer no longer has the log, and says why that is. An idle
    /// writer would not notice otherwise.
    pub(super) fn until_deposed(&self) -> impl Future<Output = Error> + Send + use<> {
        let (watched, trimmed, claim) =
            (self.index.clone(), self.index.clone(), self.claim.clone());
        let (retention, rolled) = (self.retention, self.rolled.clone());
        async move {
            tokio::select! {
                biased;
                cause = listen(watched, &claim) => cause,
                never = keep_tidy(trimmed, &claim, retention, &rolled) => match never {},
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
        // What fails here is tried again by `begin`, which reports it.
        let store = self.index.log.client.cluster.store.clone();
        self.draft = join(store.draft(None), self.index.reload()).await.0.ok();
    }

    fn ended(&mut self, encoder: Encoder, ledger: &LedgerMetadata) {
        let (Reached { position, time }, length) = (encoder.reached, ledger.length().unwrap_or(0));
        // If a successor has recorded this ledger, the mark is wrong, and is never used.
        let end = self.index.head.end().advanced(position, length, time);
        self.known = Known::Written(ledger.id, end, encoder.producers);
    }

    async fn begin(&mut self, next: Option<&Pending>) -> Result<(LedgerWriter, Encoder)> {
        let max_entry = self.index.log.client.cluster.settings.max_entry_size();
        let has_ended = matches!(self.known, Known::Written(..));
        let begun = self.add_ledger(next.is_some_and(|batch| !batch.is_plain(max_entry))).await;
        // Even after an error, the old ledger may be among the closed ones.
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
        deadline.run(tidy(&mut self.index, List::Complete, &self.claim, self.retention)).await;
    }

    async fn explain(&mut self, error: Error) -> Error {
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

/// Whether an index has every ledger that the writer has closed. It may lack others' truncations: a
/// change to an older list fails and reloads it.
#[derive(Clone, Copy)]
enum List {
    Complete,
    Outdated,
}

async fn keep_tidy(
    mut index: Index,
    claim: &Claim,
    retention: Retention,
    rolled: &Notify,
) -> Infallible {
    let (mut list, mut outage) = (List::Complete, index.log.zk().outage());
    loop {
        list = if tidy(&mut index, list, claim, retention).await {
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

/// Applies the retention, and deletes what an interrupted truncation has left. Returns whether
/// there is nothing more to do.
async fn tidy(index: &mut Index, list: List, claim: &Claim, retention: Retention) -> bool {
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
