//! Opening a log for writing.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::index::Index;
use super::{Log, LogWriter, Retention, task};
use crate::{Error, Quorum, Result};

/// A writer to be opened. Awaiting it makes the log if there is none, fences the previous writer,
/// recovers its ledger, and starts a new one.
///
/// Once that has succeeded, the log holds every record that an earlier writer has acknowledged or
/// ever will, and readers see them all.
///
/// # Errors
///
/// Unusable settings, too few registered bookies and [`Error::NewerLogFormat`] are found before
/// anything is changed. [`Error::LogTakenOver`] means that yet another writer came meanwhile.
/// After a failed recovery nothing is lost, and the open can be tried again.
///
/// # Cancel safety
///
/// An open that is dropped, or fails, may have stopped the previous writer. It leaks no ledger.
#[derive(Clone, Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct OpenLogWriter {
    log: Log,
    quorum: Result<Quorum>,
    settings: Settings,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) roll_bytes: u64,
    pub(super) roll_age: Duration,
    pub(super) retention: Retention,
    pub(super) retry_for: Duration,
    pub(super) max_pending_bytes: usize,
}

impl OpenLogWriter {
    pub(super) fn new(log: Log) -> Self {
        let client = log.client.cluster.settings;
        let settings = Settings {
            roll_bytes: 256 << 20,
            roll_age: Duration::from_secs(2 * 60 * 60),
            retention: Retention::default(),
            retry_for: client.operation_timeout,
            max_pending_bytes: client.max_pending_bytes,
        };
        Self { log, quorum: Ok(Quorum::default()), settings }
    }

    /// The [quorum](crate::CreateLedger::quorum) of this writer's ledgers. The default is 3, 2, 2.
    pub fn quorum(mut self, ensemble: usize, write: usize, ack: usize) -> Self {
        self.quorum = Quorum::new(ensemble, write, ack);
        self
    }

    /// Starts a new ledger once the current one holds this many bytes. The default is 256 MiB.
    pub fn roll_bytes(mut self, bytes: u64) -> Self {
        self.settings.roll_bytes = bytes;
        self
    }

    /// Starts a new ledger this long after the current one got its first record. The default is
    /// two hours.
    pub fn roll_age(mut self, age: Duration) -> Self {
        self.settings.roll_age = age;
        self
    }

    /// Deletes old ledgers in the background for as long as this writer has the log. The default
    /// is to keep everything.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.settings.retention = retention;
        self
    }

    /// How long after a failure the writer keeps trying to get a working ledger while records
    /// wait, before it stops. The default is the client's
    /// [`operation_timeout`](crate::LedgerClientBuilder::operation_timeout).
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.settings.retry_for = time;
        self
    }

    /// How many bytes may be unacknowledged before further appends wait. The default is the
    /// client's [`max_pending_bytes`](crate::LedgerClientBuilder::max_pending_bytes).
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_pending_bytes = bytes;
        self
    }

    async fn open(self) -> Result<LogWriter> {
        let (quorum, settings) = (self.quorum?, self.settings);
        if settings.roll_bytes == 0 || settings.roll_age.is_zero() {
            return Err(Error::InvalidArgument("roll_bytes and roll_age must be above 0".into()));
        }
        if settings.max_pending_bytes == 0 {
            return Err(Error::InvalidArgument("max_pending_bytes must be above 0".into()));
        }
        // A writer that cannot start must not stop one that works.
        self.log.client.cluster.new_ensemble(quorum).await?;
        let mut index = Index::create(&self.log).await?;
        let claim = index.claim().await?;
        match index.roll(&claim, None, quorum).await {
            Ok(ledger) => Ok(task::start(index, claim, ledger, settings)),
            Err(error) => Err(task::explain(&mut index, &claim, error).await),
        }
    }
}

impl IntoFuture for OpenLogWriter {
    type Output = Result<LogWriter>;
    type IntoFuture = BoxFuture<'static, Result<LogWriter>>;

    fn into_future(self) -> Self::IntoFuture {
        self.open().boxed()
    }
}
