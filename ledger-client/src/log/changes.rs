//! The changes to a log's list: takeover, rolling, truncation and deletion.
//!
//! Each change is a series of atomic steps. If a client dies after any step, another client can
//! finish the change.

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

/// How many cursors one transaction deletes, which keeps it far below ZooKeeper's limit of 1 MB.
const CURSORS_PER_DELETE: usize = 50;

/// The right to add ledgers to a log: a random token that is stored in the log's head. It ends when
/// another writer stores its own token.
#[derive(Clone)]
pub(super) struct Claim(pub(super) String);

/// What is already known about the log's open ledger, which saves reading it again.
pub(super) enum Known {
    Nothing,
    /// The ledger's metadata, as read a moment ago.
    Record(Versioned),
    /// This writer has closed the ledger, with this end and these producers.
    Written(LedgerId, Mark, Producers),
}

impl Index {
    /// Takes the log from its previous writer, which can then add no more ledgers. This must happen
    /// before that writer's ledger is fenced. Otherwise it would treat the fence as an ordinary
    /// failure, and continue in a new ledger.
    ///
    /// The steps are: read the head, check `condition`, and replace the head if its version is
    /// unchanged. If the condition stops holding after the check and another writer claims the log,
    /// the version has changed. The loop then checks the condition again, and fails. So that other
    /// writer is never fenced.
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
            // An error can be ignored here: the recovery reads the metadata again, and reports it.
            known = record.and_then(Result::ok).map_or(Known::Nothing, Known::Record);
        }
        Ok((Claim(writer), known))
    }

    /// Fails unless `claim` still owns the log, according to the head that was last read.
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

    /// Returns the head with its open ledger moved to the closed ones. That ledger is recovered
    /// first if necessary. `None` means that another client changed the list first, and that it has
    /// been reloaded.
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

    /// Removes the oldest closed ledgers from the log and deletes them. The first ledger whose end
    /// satisfies `keep` stays, and so do all later ones.
    ///
    /// A ledger that a cursor has not passed also stays, unless the closed ledgers after it hold
    /// `unread_bytes` or more. If `claim` is given, nothing is removed once the claim is lost.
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
                // Creating a cursor changes the head's version. So if a new cursor is missed here,
                // the proposal below fails and the loop runs again.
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

    /// Deletes the ledgers that were removed from the log. The list keeps their ids until they are
    /// deleted, so that an interruption leaks none.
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
            match self.next_deletion_step().await {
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
        // Keep a znode that has its own ACL. Otherwise the next log at this path would be open to
        // users whom that ACL keeps out.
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
    async fn next_deletion_step(&mut self) -> Result<()> {
        let mut head = self.head.clone();
        if !head.deleting {
            head.deleting = true;
        } else if let Some(ledger) = head.open.take() {
            // Deleting a ledger does not stop its writer, so fence it first. Its exact end no
            // longer matters.
            match self.log.client.open_ledger(ledger).recover().await {
                Ok(_) | Err(Error::NoSuchLedger { .. }) => {}
                // The bookies that were needed are gone, so the writer cannot get further appends
                // acknowledged either.
                Err(error) if error.is_lost() => {}
                Err(error) => return Err(error),
            }
            head.recent.ledgers.push((ledger, head.end()));
        } else if head.first < head.closed() {
            (head.first, head.start) = (head.closed(), head.end());
        } else if !head.cursors.is_empty() {
            let names: Vec<_> = head.cursors.into_keys().take(CURSORS_PER_DELETE).collect();
            return self.propose_without_cursors(&names).await;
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
    // The condition only checks, and the log is unchanged. So even without a reply, nothing was
    // written.
    condition.clone().commit_once().await.map(drop).map_err(|error| error.settled().into())
}
