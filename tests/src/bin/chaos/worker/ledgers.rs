//! Ledgers and the log: writing, following, and taking them from their writers.

use std::time::Duration;

use futures::future::join_all;
use futures::{Stream, TryStreamExt};
use ledger_client::log::{Log, Position};
use ledger_client::{LedgerClient, Result};
use tokio::time::{Instant, timeout_at};

use super::{Worker, about, paths, rest, value_of};
use crate::history::{Event, Work};

const QUORUMS: [(usize, usize, usize); 4] = [(3, 2, 2), (3, 3, 2), (2, 2, 2), (4, 3, 2)];

impl Worker {
    pub(super) async fn write_ledgers(&self, bk: &LedgerClient) {
        loop {
            rest(500).await;
            let (ensemble, write, ack) = QUORUMS[fastrand::usize(..QUORUMS.len())];
            let creation = self.begin(Work::LedgerCreate);
            let created = bk.create_ledger().quorum(ensemble, write, ack).await;
            let Some(writer) = creation.end(created) else { continue };
            // If this is lost, the others go on with an older ledger.
            drop(self.zk.set(paths::LATEST_LEDGER, writer.id().0.to_string()).send());
            let stream = format!("{}{}", paths::LEDGER, writer.id().0);
            let append = |payload| {
                let entry = writer.append(payload);
                async { entry.await.map(|id| id.0) }
            };
            self.append_for(about(8000), Work::LedgerAppend, &stream, append).await;
            if fastrand::bool() {
                _ = writer.close().await;
            }
        }
    }

    pub(super) async fn write_log(&self, log: &Log) {
        loop {
            rest(5000).await;
            let (ensemble, write, ack) = QUORUMS[fastrand::usize(..QUORUMS.len())];
            let takeover = self.begin(Work::LogTakeover);
            let opened = log.writer().quorum(ensemble, write, ack).roll_bytes(8000).await;
            let Some(writer) = takeover.end(opened) else { continue };
            let append = |payload| {
                let record = writer.append(payload);
                async { record.await.map(|position| position.0) }
            };
            self.append_for(about(10_000), Work::LogAppend, paths::LOG, append).await;
            if fastrand::bool() {
                _ = writer.close().await;
            }
        }
    }

    /// Appends in pipelined bursts, until the time is up or an append fails.
    async fn append_for<F>(
        &self,
        time: Duration,
        work: Work,
        stream: &str,
        append: impl Fn(String) -> F,
    ) where
        F: Future<Output = Result<u64>>,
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
            rest(350).await;
        }
    }

    /// Follows the newest ledger, whoever writes it, and then takes it from its writer.
    pub(super) async fn read_ledgers(&self, bk: &LedgerClient) {
        loop {
            rest(3000).await;
            let Ok(latest) = self.zk.get(paths::LATEST_LEDGER).await else { continue };
            let Ok(id) = value_of(&latest.data).parse::<u64>() else { continue };
            let stream = format!("{}{id}", paths::LEDGER);

            let tail = self.begin(Work::LedgerTail);
            let followed = async {
                let entries = bk.open_ledger(id).await?.tail(0);
                let values = entries.map_ok(|entry| value_of(entry.payload()));
                self.follow_for(about(3000), &stream, 0, values).await
            };
            if let Some(result) = followed.await.transpose() {
                tail.end(result);
            }

            let recovery = self.begin(Work::LedgerRecovery);
            let recovered = async {
                let entries = bk.open_ledger(id).recover().await?.read(..);
                entries.map_ok(|entry| value_of(entry.payload())).try_collect().await
            };
            if let Some(values) = recovery.end(recovered.await) {
                self.history.record(Event::Read { stream, first: 0, values, is_whole: true });
            }
        }
    }

    pub(super) async fn tail_log(&self, log: &Log) {
        loop {
            rest(500).await;
            let tail = self.begin(Work::LogTail);
            let followed = async {
                let first = log.info().await?.end.0.saturating_sub(fastrand::u64(..100));
                let values =
                    log.tail(Position(first)..).map_ok(|record| value_of(record.payload()));
                self.follow_for(about(8000), paths::LOG, first, values).await
            };
            if let Some(result) = followed.await.transpose() {
                tail.end(result);
            }
        }
    }

    /// Records what `values` yields in `time`, at the positions that follow from `first`.
    /// Returns `None` if that was nothing, which is no progress.
    async fn follow_for(
        &self,
        time: Duration,
        stream: &str,
        first: u64,
        mut values: impl Stream<Item = Result<String>> + Unpin,
    ) -> Result<Option<()>> {
        let (end, mut next) = (Instant::now() + time, first);
        while let Some(value) = timeout_at(end, values.try_next()).await.unwrap_or(Ok(None))? {
            let (stream, values) = (stream.into(), vec![value]);
            self.history.record(Event::Read { stream, first: next, values, is_whole: false });
            next += 1;
        }
        Ok((next > first).then_some(()))
    }
}
