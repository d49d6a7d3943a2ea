//! The changes to a log's list: takeover, rolling, truncation and deletion.
//!
//! Each is a series of atomic steps, and anyone can carry on from the state after any of them.

use curator_framework::{ErrorKind, Transaction};
use futures::future::{OptionFuture, join};
use futures::{TryStreamExt, stream};

use super::engine::recovered;
use super::format::{Head, Mark, Producers, token};
use super::index::Index;
use super::search::{confirmed_end, producers_after};
use crate::error::log::LogError;
use crate::metadata::{Folder, Versioned};
use crate::{Error, LedgerId, Result};

/// How many ledgers are being deleted at a time.
const DELETE_WINDOW: usize = 32;

/// The right to add ledgers to a log, until somebody else claims it.
#[derive(Clone)]
pub(super) struct Claim(pub(super) String);

/// What is known of the log's open ledger without asking again.
pub(super) enum Known {
    Nothing,
    /// Its record, as read a moment ago.
    Record(Versioned),
    /// This writer has closed it, with this end and these producers.
    Written(LedgerId, Mark, Producers),
}

impl Index {
    /// Stops the previous writer from rolling. This must come before its ledger is fenced, or it
    /// would take the fence for a failure and carry on in a new ledger.
    ///
    /// ZooKeeper confirms `condition` after the head was read and before it is replaced at that
    /// version. So a writer that has claimed the log since the condition failed is never stopped.
    pub(super) async fn claim(
        &mut self,
        condition: Option<&Transaction>,
    ) -> Result<(Claim, Known)> {
        let (writer, store) = (token(), self.log.client.cluster.store.clone());
        let mut known = Known::Nothing;
        while self.head.writer != writer {
            self.check_alive()?;
            confirm(condition).await?;
            let record = self.head.open_ledger().map(|ledger| store.load_to_change(ledger));
            let claimed = self.propose(Head { writer: writer.clone(), ..self.head.clone() });
            let (claimed, record) = join(claimed, OptionFuture::from(record)).await;
            claimed?;
            // A record that could not be read is read again by the recovery, which reports that.
            known = record.and_then(Result::ok).map_or(Known::Nothing, Known::Record);
        }
        Ok((Claim(writer), known))
    }

    pub(super) fn check(&self, claim: &Claim) -> Result<()> {
        if self.head.deleting {
            Err(self.log.missing())
        } else if self.head.writer != claim.0 {
            Err(Error::Log(LogError::TakenOver { path: self.log.path().to_string() }))
        } else {
            Ok(())
        }
    }

    /// Records the end of the open ledger, and starts no other.
    pub(super) async fn finish(&mut self, claim: &Claim, known: &Known) -> Result<()> {
        loop {
            self.check(claim)?;
            if self.head.open.is_none() {
                return Ok(());
            }
            if let Some(head) = self.with_end_recorded(known).await? {
                self.propose(head).await?;
            }
        }
    }

    /// The head with its open ledger among the closed ones, after recovering that if need be.
    /// `None` means that somebody else was faster, and that the list has been reloaded.
    pub(super) async fn with_end_recorded(&mut self, known: &Known) -> Result<Option<Head>> {
        let (mut head, cluster) = (self.head.clone(), &self.log.client.cluster);
        let Some(ledger) = head.open.take().map(LedgerId) else { return Ok(Some(head)) };
        let end = async {
            let record = match known {
                Known::Written(id, end, producers) if *id == ledger => {
                    return Ok((*end, producers.clone()));
                }
                Known::Record(record) if record.metadata.id == ledger => record.clone(),
                _ => cluster.store.load_to_change(ledger).await?,
            };
            let reader = recovered(cluster, record).await?;
            let (end, last) = confirmed_end(&reader, head.end()).await?;
            Ok((end, producers_after(&reader, last, head.producers.clone()).await?))
        };
        let (end, producers) = match end.await {
            Err(error @ Error::NoSuchLedger { .. }) => {
                let error = self.log.unreadable(head.end().position, error);
                return self.reload_or(error).await.map(|()| None);
            }
            end => end.map_err(|error| self.log.unreadable(head.end().position, error))?,
        };
        head.recent.ledgers.push((ledger.0, end));
        Ok(Some(Head { producers, ..head }))
    }

    /// Drops the closed ledgers before the first whose end passes `keep`, and deletes them.
    ///
    /// A ledger that a cursor has not passed is kept too, unless `unread_bytes` of closed ledgers
    /// follow it. With a claim, nothing is dropped once that is lost.
    pub(super) async fn trim(
        &mut self,
        claim: Option<&Claim>,
        unread_bytes: u64,
        keep: impl Fn(Mark) -> bool,
    ) -> Result<()> {
        loop {
            let mut kept = self.find(&keep).await?;
            let drops_any = kept.map_or(self.head.closed(), |kept| kept.number) > self.head.first;
            if drops_any && unread_bytes > 0 && !self.head.cursors.is_empty() {
                // A new cursor changes the head, so one that is missed here stops the proposal.
                let (version, total) = (self.version, self.head.end().bytes);
                let Some(cursors) = self.cursor_positions().await? else { continue };
                let slowest = cursors.into_iter().min().unwrap_or(u64::MAX);
                let is_unread = |end: Mark| {
                    end.position > slowest && total.saturating_sub(end.bytes) < unread_bytes
                };
                kept = self.find(|end| keep(end) || is_unread(end)).await?;
                if self.version != version {
                    continue;
                }
            }
            claim.map_or_else(|| self.check_alive(), |claim| self.check(claim))?;
            let none_kept = (self.head.closed(), self.head.end());
            let (first, start) = kept.map_or(none_kept, |kept| (kept.number, kept.start));
            if first == self.head.first {
                return self.sweep().await;
            }
            self.propose(Head { first, start, ..self.head.clone() }).await?;
        }
    }

    /// Deletes the ledgers that have been dropped. Their ids stay on record until they are gone.
    async fn sweep(&mut self) -> Result<()> {
        while self.head.deleted < self.head.first {
            let Some(mut doomed) = self.closed(self.head.deleted).await? else { continue };
            doomed.retain(|ledger| ledger.number < self.head.first);
            let deleted = self.head.deleted + doomed.len() as u64;
            let client = &self.log.client;
            let ids: Vec<_> = doomed.iter().map(|doomed| Ok(doomed.ledger)).collect();
            stream::iter(ids)
                .try_for_each_concurrent(DELETE_WINDOW, |id| client.delete_ledger(id))
                .await?;
            while self.head.deleted < deleted {
                self.propose(Head { deleted, ..self.head.clone() }).await?;
            }
        }
        Ok(())
    }

    /// Deletes the log, or finishes the deletion that another began.
    pub(super) async fn destroy(mut self) -> Result<()> {
        use ErrorKind::{BadVersion, NoAuth, NotEmpty};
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
        // The next log at this path would be open to whoever that ACL keeps out.
        if Folder::has_own_acl(zk, path).await? {
            return Ok(());
        }
        match zk.delete(path).version(stat.version).quiet().await {
            Err(error) if matches!(error.kind(), NotEmpty | BadVersion | NoAuth) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    /// Deletes a log whose import has not finished. One that finishes meanwhile stays.
    pub(super) async fn abandon_import(mut self) -> Result<()> {
        while self.head.importing && !self.head.deleting {
            match self.propose(Head { deleting: true, ..self.head.clone() }).await {
                Err(Error::NoSuchLog { .. }) => return Ok(()),
                proposed => proposed?,
            }
        }
        if self.head.deleting { self.destroy().await } else { Ok(()) }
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
                // Its writer gets nothing past entries that no bookie is left to acknowledge.
                Err(error) if error.is_lost() => {}
                Err(error) => return Err(error),
            }
            head.recent.ledgers.push((ledger, head.end()));
        } else if head.first < head.closed() {
            (head.first, head.start) = (head.closed(), head.end());
        } else if let Some(name) = head.cursors.keys().next() {
            return self.propose_without_cursor(name).await;
        } else {
            self.sweep().await?;
            return self.propose_removal().await;
        }
        self.propose(head).await
    }
}

/// Has ZooKeeper check a writer's condition.
pub(super) async fn confirm(condition: Option<&Transaction>) -> Result<()> {
    let Some(condition) = condition else { return Ok(()) };
    // Only checks are in doubt, and the log has not been touched.
    condition.clone().commit_once().await.map(drop).map_err(|error| error.settled().into())
}
