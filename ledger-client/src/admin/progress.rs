//! The progress of long calls, and their final reports.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{AdminError, Report};
use crate::{Error, LedgerId, Result};

/// How far one stage of a long call has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is counted, in a few words such as `deleting ledgers`.
    pub stage: &'static str,
    /// How many are done.
    pub done: u64,
    /// How many there are. It grows if ledgers are created meanwhile.
    pub total: u64,
    /// The payload bytes that this stage has moved.
    pub bytes: u64,
}

impl Report {
    pub(super) fn fail(&mut self, ledger: LedgerId, error: Error) {
        tracing::warn!(%ledger, %error, "the ledger could not be changed");
        self.failed += 1;
        self.lost += u64::from(error.is_lost());
        if self.failures.len() < 100 {
            self.failures.push((ledger, error));
        }
    }

    pub(super) fn into_result(self) -> Result<Self> {
        if self.failed == 0 { Ok(self) } else { Err(AdminError::Incomplete(Box::new(self)).into()) }
    }
}

#[derive(Clone, Default)]
pub(super) struct Observer(Option<Arc<dyn Fn(Progress) + Send + Sync>>);

impl Observer {
    pub(super) fn new(observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(observe)))
    }

    pub(super) fn is_present(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn begin(&self, stage: &'static str, total: u64) -> Meter {
        let progress = Mutex::new(Progress { stage, done: 0, total, bytes: 0 });
        let meter = Meter { observer: self.clone(), progress };
        meter.advance(0, 0);
        meter
    }
}

/// Counts one stage.
pub(super) struct Meter {
    observer: Observer,
    progress: Mutex<Progress>,
}

impl Meter {
    pub(super) fn advance(&self, done: u64, bytes: u64) {
        let Some(observe) = &self.observer.0 else { return };
        let mut progress = self.progress.lock();
        progress.done += done;
        progress.total = progress.total.max(progress.done);
        progress.bytes += bytes;
        observe(*progress);
    }
}
