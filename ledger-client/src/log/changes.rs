//! The changes to a log's list: takeover, rolling, truncation and deletion.
//!
//! Each is a series of atomic steps, and anyone can carry on from the state after any of them.

use std::time::Instant;

use curator_framework::ErrorKind;
use futures::{TryStreamExt, stream};

use super::format::{Head, Mark};
use super::index::Index;
use super::reader::confirmed_end;
use crate::replication::Durability;
use crate::{
    DigestType, Error, LedgerId, LedgerMetadata, LedgerState, LedgerWriter, Quorum, Result,
    WriteHandle,
};

/// How many ledgers are being deleted at a time.
const DELETE_WINDOW: usize = 32;

/// The right to add ledgers to a log, until somebody else claims it.
#[derive(Clone)]
pub(super) struct Claim(String);

/// A closed ledger whose end its writer knows without reading it.
pub(super) type Written = (LedgerId, Mark);

impl Index {
    /// Stops the previous writer from rolling. This must come before its ledger is fenced, or it
    /// would take the fence for a failure and carry on in a new ledger.
    pub(super) async fn claim(&mut self) -> Result<Claim> {
        let token = curator_framework::host::unique_id().replace('-', "");
        while self.head.writer != token {
            self.check_alive()?;
            self.propose(Head { writer: token.clone(), ..self.head.clone() }, None).await?;
        }
        Ok(Claim(token))
    }

    pub(super) fn check(&self, claim: &Claim) -> Result<()> {
        self.check_alive()?;
        if self.head.writer == claim.0 {
            return Ok(());
        }
        Err(Error::LogTakenOver { path: self.log.path().to_string() })
    }

    /// Records the end of the open ledger, and starts the next.
    pub(super) async fn roll(
        &mut self,
        claim: &Claim,
        written: Option<Written>,
        quorum: Quorum,
    ) -> Result<LedgerWriter> {
        self.reload().await?;
        self.check(claim)?;
        let (mut draft, mut open_at) = self.draft(quorum).await?;
        while self.head.open_ledger() != Some(draft.id) {
            if let Some(head) = self.with_end_recorded(written).await? {
                match self.propose(Head { open: Some(draft.id.0), ..head }, Some(&draft)).await {
                    // Somebody chose this id before the generator reached it.
                    Err(Error::LedgerExists { .. }) => {
                        (draft, open_at) = self.draft(quorum).await?
                    }
                    proposed => proposed?,
                }
            }
            self.check(claim)?;
        }
        let cluster = self.log.client.cluster.clone();
        let ledger = cluster.store.load(draft.id).await?;
        if ledger.metadata.state != LedgerState::Open {
            return Err(Error::Fenced { ledger: draft.id });
        }
        tracing::info!(path = %self.log.path(), ledger = %draft.id, "the log has a new ledger");
        Ok(LedgerWriter(WriteHandle::start(cluster, ledger, Durability::Synced, open_at)))
    }

    /// The next ledger, and a time before its creation by which its bookies were connected.
    async fn draft(&self, quorum: Quorum) -> Result<(LedgerMetadata, Instant)> {
        let draft = (self.log.client.create_ledger())
            .quorum(quorum.ensemble_size(), quorum.write_quorum(), quorum.ack_quorum())
            .digest(DigestType::Crc32c)
            .custom_metadata("application", "curator-log")
            .custom_metadata("log", self.log.path().to_string())
            .draft()
            .await?;
        let open_at = self.log.client.cluster.connect_ahead(&draft, Durability::Synced).await;
        Ok((draft, open_at))
    }

    /// Records the end of the open ledger, and starts no other.
    pub(super) async fn finish(&mut self, claim: &Claim, written: Option<Written>) -> Result<()> {
        loop {
            self.check(claim)?;
            if self.head.open.is_none() {
                return Ok(());
            }
            if let Some(head) = self.with_end_recorded(written).await? {
                self.propose(head, None).await?;
            }
        }
    }

    /// The head with its open ledger among the closed ones, after recovering that if need be.
    /// `None` means that somebody else was faster, and that the list has been reloaded.
    async fn with_end_recorded(&mut self, written: Option<Written>) -> Result<Option<Head>> {
        let mut head = self.head.clone();
        let Some(ledger) = head.open.take().map(LedgerId) else { return Ok(Some(head)) };
        let end = match written {
            Some((id, end)) if id == ledger => Ok(end),
            _ => match self.log.client.open_ledger(ledger).recover().await {
                Ok(reader) => confirmed_end(&reader, head.end()).await,
                Err(error) => Err(error),
            },
        };
        match end {
            Ok(end) => head.recent.ledgers.push((ledger.0, end)),
            Err(error @ Error::NoSuchLedger { .. }) => {
                return self.reload_or(error).await.map(|()| None);
            }
            Err(error) => return Err(error),
        }
        Ok(Some(head))
    }

    /// Drops the closed ledgers before the first whose end passes `keep`, and deletes them.
    /// With a claim, it drops nothing once that is lost.
    pub(super) async fn trim(
        &mut self,
        claim: Option<&Claim>,
        keep: impl Fn(Mark) -> bool,
    ) -> Result<()> {
        loop {
            let kept = self.find(&keep).await?;
            claim.map_or_else(|| self.check_alive(), |claim| self.check(claim))?;
            let none_kept = (self.head.closed(), self.head.end());
            let (first, start) = kept.map_or(none_kept, |kept| (kept.number, kept.start));
            if first == self.head.first {
                return self.sweep().await;
            }
            self.propose(Head { first, start, ..self.head.clone() }, None).await?;
        }
    }

    /// Deletes the ledgers that have been dropped. Their ids stay on record until they are gone.
    async fn sweep(&mut self) -> Result<()> {
        while self.head.deleted < self.head.first {
            let Some(mut doomed) = self.segments(self.head.deleted).await? else { continue };
            doomed.retain(|segment| segment.number < self.head.first);
            let deleted = self.head.deleted + doomed.len() as u64;
            let client = &self.log.client;
            let ids: Vec<_> = doomed.iter().map(|segment| Ok(segment.ledger)).collect();
            stream::iter(ids)
                .try_for_each_concurrent(DELETE_WINDOW, |id| client.delete_ledger(id))
                .await?;
            while self.head.deleted < deleted {
                self.propose(Head { deleted, ..self.head.clone() }, None).await?;
            }
        }
        Ok(())
    }

    /// Deletes the log, or finishes the deletion that another began.
    pub(super) async fn destroy(mut self) -> Result<()> {
        loop {
            match self.dismantle().await {
                Ok(()) => {}
                Err(Error::NoSuchLog { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        tracing::info!(path = %self.log.path(), "the log is deleted");
        // The log's own znode goes too, unless it also serves something else.
        let (zk, path) = (self.log.zk(), self.log.path());
        let Some(stat) = zk.exists(path).await?.filter(|stat| stat.data_length == 0) else {
            return Ok(());
        };
        match zk.delete(path).version(stat.version).quiet().await {
            Err(error) if matches!(error.kind(), ErrorKind::NotEmpty | ErrorKind::BadVersion) => {
                Ok(())
            }
            deleted => Ok(deleted?),
        }
    }

    /// Takes the next step of a deletion.
    async fn dismantle(&mut self) -> Result<()> {
        let mut head = self.head.clone();
        if !head.deleting {
            head.deleting = true;
        } else if let Some(ledger) = head.open.take() {
            // Deleting a ledger does not stop its writer. Where it ends matters to nobody now.
            match self.log.client.open_ledger(ledger).recover().await {
                Ok(_) | Err(Error::NoSuchLedger { .. }) => {}
                Err(error) => return Err(error),
            }
            head.recent.ledgers.push((ledger, head.end()));
        } else if head.first < head.closed() {
            (head.first, head.start) = (head.closed(), head.end());
        } else {
            self.sweep().await?;
            return self.propose_removal().await;
        }
        self.propose(head, None).await
    }
}
