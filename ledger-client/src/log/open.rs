//! Opening a log for writing.

use std::time::Duration;

use curator_framework::Transaction;
use futures::FutureExt;
use futures::future::{BoxFuture, join3};

use super::catalogue::{LedgerList, template};
use super::changes::{Claim, Known, confirm};
use super::engine::{Catalogue, Limits};
use super::format::{Head, Mark, Page, token};
use super::index::{Found, Index};
use super::{Log, LogWriter, Retention};
use crate::error::log::LogError;
use crate::metadata::Folder;
use crate::{Error, Quorum, Result};

/// A writer to be opened. Awaiting it makes the log if there is none, fences the previous writer,
/// recovers its ledger, and starts a new one.
///
/// Once the open has succeeded, earlier writers can get no further record into the log. Every
/// record that they acknowledge is already in it, and readers see them all.
///
/// # Errors
///
/// Bad settings, too few registered bookies and [`Error::NewerLogFormat`] are reported before
/// anything is changed. [`LogError::TakenOver`] means that another writer was opened during this
/// call. If the recovery of the previous ledger fails, nothing is lost and the open can be
/// repeated.
///
/// # Cancel safety
///
/// An open that is dropped, or fails, may have stopped the previous writer. It leaks no ledger.
#[derive(Clone, Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct OpenLogWriter {
    log: Log,
    quorum: Result<Quorum>,
    limits: Limits,
    retention: Retention,
    condition: Option<Transaction>,
}

/// Which log a writer wants.
#[derive(Clone, Copy)]
pub(super) enum Wanted {
    /// The log at the path, which is created if it is missing.
    Any,
    /// A new log that starts at this position. Nobody else can use it until the import has
    /// finished.
    Import(u64),
}

impl OpenLogWriter {
    pub(super) fn new(log: Log) -> Self {
        let limits = Limits::new(&log.client.cluster.settings);
        let (quorum, retention) = (Ok(Quorum::default()), Retention::default());
        Self { log, quorum, limits, retention, condition: None }
    }

    /// Opens the writer only if ZooKeeper accepts `condition`, a transaction of checks such as a
    /// lock's `guard.transaction()`. Otherwise the open fails with that transaction's error.
    ///
    /// This keeps a process that has lost its lock, and has not noticed, from fencing its
    /// successor. A writer that was opened after the condition stopped holding is never fenced by
    /// this open.
    ///
    /// The transaction may belong to any client and namespace. It can be committed more than once,
    /// so it should contain only checks.
    pub fn only_if(self, condition: Transaction) -> Self {
        Self { condition: Some(condition), ..self }
    }

    /// The [quorum](crate::CreateLedger::quorum) of this writer's ledgers. The default is 3, 2, 2.
    pub fn quorum(mut self, ensemble: usize, write: usize, ack: usize) -> Self {
        self.quorum = Quorum::new(ensemble, write, ack);
        self
    }

    /// Starts a new ledger once the current one holds this many bytes. The default is 256 MiB.
    pub fn roll_bytes(mut self, bytes: u64) -> Self {
        self.limits.roll_bytes = bytes;
        self
    }

    /// Starts a new ledger this long after the current one got its first record. The default is
    /// two hours.
    pub fn roll_age(mut self, age: Duration) -> Self {
        self.limits.roll_age = age;
        self
    }

    /// Deletes old ledgers in the background for as long as this writer owns the log. The default
    /// is to keep everything.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// How long after a failure the writer keeps trying to get a working ledger while records
    /// wait, before it stops. The default is the client's
    /// [`operation_timeout`](crate::LedgerClientBuilder::operation_timeout).
    ///
    /// If a request hangs instead of failing, the writer stops once a caller has waited for
    /// `retry_for` plus `operation_timeout` without any entry being acknowledged.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.limits.retry_for = time;
        self
    }

    /// How many bytes may be unacknowledged before further appends wait. The default is the
    /// client's [`max_pending_bytes`](crate::LedgerClientBuilder::max_pending_bytes).
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.limits.max_pending_bytes = bytes;
        self
    }

    /// Opens the writer. Also returns its claim, and the list of ledgers as it was when the writer
    /// started.
    pub(super) async fn open(self, wanted: Wanted) -> Result<(LogWriter, Index, Claim)> {
        let Self { log, quorum, limits, retention, condition } = self;
        let (quorum, limits, cluster) = (quorum?, limits.checked()?, &log.client.cluster);
        // Check for enough bookies first, so that a writer that cannot start does not fence one
        // that works.
        cluster.new_ensemble(quorum).await?;
        let (list, first) = loop {
            let (found, draft, home) = join3(
                Index::load(&log),
                cluster.store.draft(None),
                Folder::at(log.zk(), log.path()),
            )
            .await;
            let (found, draft) = (found?, draft?);
            match (found, wanted) {
                (Found::Log(index), _) if index.head.deleting => index.destroy().await?,
                (Found::Log(index), Wanted::Import(_)) if index.head.importing => {
                    confirm(condition.as_ref()).await?;
                    index.abandon_import().await?;
                }
                (Found::Log(_), Wanted::Import(_)) => {
                    return Err(Error::Log(LogError::Exists { path: log.path().to_string() }));
                }
                (Found::Log(mut index), Wanted::Any) => {
                    let (claim, known) = index.claim(condition.as_ref()).await?;
                    let mut list = LedgerList::new(index, claim, known, quorum, retention);
                    list.draft = Some(draft);
                    match list.begin(None).await {
                        Ok(first) => break (list, first),
                        Err(error) => return Err(list.explain_failure(error).await),
                    }
                }
                (Found::Nothing(head), _) => {
                    confirm(condition.as_ref()).await?;
                    let claim = Claim(token());
                    let mut head = Head { writer: claim.0.clone(), ..head };
                    if let Wanted::Import(position) = wanted {
                        head.start = Mark { position, ..Mark::default() };
                        head.recent = Page { start: head.start, ledgers: Vec::new() };
                        head.importing = true;
                    }
                    let (template, open_at) = template(&log, quorum).await?;
                    let first = (draft, &template);
                    if let Some((index, ledger)) =
                        Index::create_with_ledger(&log, &home?, head, first).await?
                    {
                        let list = LedgerList::new(index, claim, Known::Nothing, quorum, retention);
                        let first = list.start(ledger, open_at)?;
                        break (list, first);
                    }
                }
            }
        };
        let (index, claim) = (list.index.clone(), list.claim.clone());
        Ok((LogWriter::start(list, first, limits), index, claim))
    }
}

impl IntoFuture for OpenLogWriter {
    type Output = Result<LogWriter>;
    type IntoFuture = BoxFuture<'static, Result<LogWriter>>;

    fn into_future(self) -> Self::IntoFuture {
        self.open(Wanted::Any).map(|opened| Ok(opened?.0)).boxed()
    }
}
