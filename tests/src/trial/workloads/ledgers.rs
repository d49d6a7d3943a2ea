//! Ledgers and the log: writing, following, and taking them from their writers.

use std::fmt;

use futures::Stream;
use futures::future::{OptionFuture, join, join_all, join3};
use ledger_client::LedgerClient;
use ledger_client::log::{Log, Position};
use tokio::time::{Instant, timeout_at};

use super::prelude::*;
use crate::trial::worker::Failure;

impl Work {
    pub const LEDGER_CREATE: Self = Self("LedgerCreate");
    pub const LEDGER_APPEND: Self = Self("LedgerAppend");
    pub const LEDGER_TAIL: Self = Self("LedgerTail");
    pub const LEDGER_RECOVERY: Self = Self("LedgerRecovery");
    pub const LOG_TAKEOVER: Self = Self("LogTakeover");
    pub const LOG_APPEND: Self = Self("LogAppend");
    pub const LOG_TAIL: Self = Self("LogTail");
    pub const LOG_TRIM: Self = Self("LogTrim");
}

#[derive(Debug)]
pub(super) struct Ledgers;

#[async_trait(?Send)]
impl Workload for Ledgers {
    fn works(&self) -> Vec<Work> {
        vec![Work::LEDGER_CREATE, Work::LEDGER_APPEND, Work::LEDGER_TAIL, Work::LEDGER_RECOVERY]
    }

    fn needs_bookies(&self) -> bool {
        true
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        auditor.make(paths::LATEST_LEDGER).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let work = async {
            let bk = worker.bk().await;
            join(worker.write_ledgers(bk), worker.read_ledgers(bk)).await;
            Ok(())
        };
        worker.until_rest(work).await
    }
}

/// Why an entry is not known to be on disk.
enum Unconfirmed {
    Append(ledger_client::Error),
    /// With deferred sync the append succeeded but the force failed. The bookies have the entry,
    /// and may lose it in a crash.
    Force(ledger_client::Error),
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Append(error) | Self::Force(error)) = self;
        error.fmt(f)
    }
}

impl Failure for Unconfirmed {
    fn had_no_effect(&self) -> bool {
        matches!(self, Self::Append(error) if error.had_no_effect())
    }
}

/// One log that all clients take from each other.
#[derive(Debug, PartialEq)]
pub(super) enum Logs {
    WholeLog,
    TrimmedLog,
}

impl Logs {
    fn path(&self) -> String {
        format!("{}{}", paths::LOG, if *self == Self::TrimmedLog { "-trimmed" } else { "" })
    }
}

#[async_trait(?Send)]
impl Workload for Logs {
    fn works(&self) -> Vec<Work> {
        let mut works = vec![Work::LOG_TAKEOVER, Work::LOG_APPEND, Work::LOG_TAIL];
        works.extend((*self == Self::TrimmedLog).then_some(Work::LOG_TRIM));
        works
    }

    fn needs_bookies(&self) -> bool {
        true
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        Ok(auditor.bk().await?.log(self.path())?.create().await?)
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let work = async {
            let log = worker.bk().await.log(self.path())?;
            let trimming = async {
                if *self == Self::WholeLog {
                    return;
                }
                loop {
                    sleep_about(6000).await;
                    worker.begin(Work::LOG_TRIM).end(worker.trim(&log).await);
                }
            };
            join3(worker.write_log(&log), worker.tail_log(&log), trimming).await;
            Ok(())
        };
        worker.until_rest(work).await
    }
}

impl Worker {
    /// Reads the start of the log, and then lets the log drop what was read.
    async fn trim(&self, log: &Log) -> ledger_client::Result<Position> {
        let info = log.info().await?;
        let end = Position(fastrand::u64(info.first.0..=info.end.0));
        let records = log.read(info.first..end).map_ok(|record| value_of(record.payload()));
        let values: Vec<_> = records.try_collect().await?;
        let (stream, first) = (log.path().to_string(), info.first.0);
        let read = Position(first + values.len() as u64);
        self.history.record(Event::Read { stream, first, values, is_whole: false });
        log.truncate(read).await
    }

    async fn write_ledgers(&self, bk: &LedgerClient) {
        loop {
            sleep_about(500).await;
            let (ensemble, write, ack) = self.plan.any_quorum();
            let creation = self.begin(Work::LEDGER_CREATE);
            let (create, is_deferred) =
                (bk.create_ledger().quorum(ensemble, write, ack), fastrand::u8(..4) == 0);
            let created = if is_deferred { create.deferred_sync().await } else { create.await };
            let Some(writer) = creation.end(created) else { continue };
            // If this write fails, the other clients keep reading an older ledger.
            _ = self.zk.set(paths::LATEST_LEDGER, writer.id().0.to_string()).await;
            let stream = format!("{}{}", paths::LEDGER, writer.id().0);
            let append = |payload| {
                let (entry, force) = (writer.append(payload), is_deferred.then(|| writer.force()));
                async {
                    let id = entry.await.map_err(Unconfirmed::Append)?;
                    OptionFuture::from(force).await.transpose().map_err(Unconfirmed::Force)?;
                    Ok::<_, Unconfirmed>(id.0)
                }
            };
            self.append_for(about(8000), Work::LEDGER_APPEND, &stream, append).await;
            if fastrand::bool() {
                _ = writer.close().await;
            }
        }
    }

    async fn write_log(&self, log: &Log) {
        loop {
            sleep_about(5000).await;
            let (ensemble, write, ack) = self.plan.any_quorum();
            let takeover = self.begin(Work::LOG_TAKEOVER);
            let opened = log.writer().quorum(ensemble, write, ack).roll_bytes(8000).await;
            let Some(writer) = takeover.end(opened) else { continue };
            let append = |payload| {
                let record = writer.append(payload);
                async { record.await.map(|position| position.0) }
            };
            self.append_for(about(10_000), Work::LOG_APPEND, log.path(), append).await;
            if fastrand::bool() {
                _ = writer.close().await;
            }
        }
    }

    /// Appends in pipelined bursts, until the time is up or an append fails.
    async fn append_for<F, E: Failure>(
        &self,
        time: Duration,
        work: Work,
        stream: &str,
        append: impl Fn(String) -> F,
    ) where
        F: Future<Output = std::result::Result<u64, E>>,
    {
        let end = Instant::now() + time;
        while Instant::now() < end {
            let burst = (0..fastrand::u8(1..=6)).map(|_| {
                let operation = self.begin_write(work, Some(stream), None);
                let appended = append(operation.payload());
                async move { operation.end_at(appended.await, |&position| Some(position)) }
            });
            if join_all(burst).await.contains(&None) {
                return;
            }
            sleep_about(350).await;
        }
    }

    /// Follows the newest ledger, whoever writes it, and then takes it from its writer.
    async fn read_ledgers(&self, bk: &LedgerClient) {
        loop {
            sleep_about(3000).await;
            let Ok(latest) = self.zk.get(paths::LATEST_LEDGER).await else { continue };
            let Ok(id) = value_of(&latest.data).parse::<u64>() else { continue };
            let stream = format!("{}{id}", paths::LEDGER);

            let tail = self.begin(Work::LEDGER_TAIL);
            let followed = async {
                let entries = bk.open_ledger(id).await?.tail(0);
                let values = entries.map_ok(|entry| value_of(entry.payload()));
                self.follow_for(about(3000), &stream, 0, values).await
            };
            if let Some(result) = followed.await.transpose() {
                tail.end(result);
            }

            let recovery = self.begin(Work::LEDGER_RECOVERY);
            let recovered = async {
                let entries = bk.open_ledger(id).recover().await?.read(..);
                entries.map_ok(|entry| value_of(entry.payload())).try_collect().await
            };
            if let Some(values) = recovery.end(recovered.await) {
                self.history.record(Event::Read { stream, first: 0, values, is_whole: true });
            }
        }
    }

    async fn tail_log(&self, log: &Log) {
        loop {
            sleep_about(500).await;
            let tail = self.begin(Work::LOG_TAIL);
            let followed = async {
                let first = log.info().await?.end.0.saturating_sub(fastrand::u64(..100));
                let values =
                    log.tail(Position(first)..).map_ok(|record| value_of(record.payload()));
                self.follow_for(about(8000), log.path(), first, values).await
            };
            if let Some(result) = followed.await.transpose() {
                tail.end(result);
            }
        }
    }

    /// Records the values that arrive within `time`, at the positions from `first` on. Returns
    /// `None` if none arrived, which must not count as progress.
    async fn follow_for(
        &self,
        time: Duration,
        stream: &str,
        first: u64,
        mut values: impl Stream<Item = ledger_client::Result<String>> + Unpin,
    ) -> ledger_client::Result<Option<()>> {
        let (end, mut next) = (Instant::now() + time, first);
        while let Some(value) = timeout_at(end, values.try_next()).await.unwrap_or(Ok(None))? {
            let (stream, values) = (stream.into(), vec![value]);
            self.history.record(Event::Read { stream, first: next, values, is_whole: false });
            next += 1;
        }
        Ok((next > first).then_some(()))
    }
}
