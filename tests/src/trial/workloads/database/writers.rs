//! What changes the log: producers that take it from each other, and retention.

use std::ops::Range;

use futures::future::join_all;
use ledger_client::Error;
use ledger_client::log::{Log, LogError, LogWriter, Position, Retention};
use tokio::time::Instant;

use super::rules::{Note, expect};
use super::{APPEND, LOG, RETAIN, TAKEOVER, TERM, payload, record_read};
use crate::trial::worker::Operation;
use crate::trial::workloads::prelude::*;

/// Records that are appended atomically. A batch with a sequence number is sent again until a
/// writer confirms it.
struct Batch<'a> {
    sequence: Option<u64>,
    records: Vec<Operation<'a>>,
}

struct Producer<'a> {
    worker: &'a Worker,
    next: u64,
    unconfirmed: Vec<Batch<'a>>,
}

pub(super) async fn write(worker: &Worker, log: &Log) {
    let mut producer = Producer { worker, next: 0, unconfirmed: Vec::new() };
    loop {
        sleep_about(5000).await;
        let Ok(term) = worker.zk.set(TERM, "").await else { continue };
        let condition = worker.zk.transaction().check(TERM, term.version);
        // As if the process were paused, so that another may get ahead of it.
        sleep_about(if fastrand::u8(..3) == 0 { 4000 } else { 50 }).await;
        let (ensemble, write, ack) = worker.plan.any_quorum();
        let open = log.writer().quorum(ensemble, write, ack).roll_bytes(20_000);
        let takeover = worker.begin(TAKEOVER);
        let Some(writer) = takeover.end(open.only_if(condition.clone()).await) else { continue };
        match producer.produce(&writer).await {
            Err(error) if matches!(error.reason(), Error::Log(LogError::TakenOver { .. })) => {
                let is_replaced = condition.commit().await.is_err();
                expect(worker, is_replaced, || "lost the log to a writer of an older term".into());
            }
            Ok(()) if fastrand::bool() => _ = writer.close().await,
            _ => {}
        }
    }
}

impl<'a> Producer<'a> {
    /// Appends in pipelined bursts, until the time is up or an append fails.
    async fn produce(&mut self, writer: &LogWriter) -> ledger_client::Result<()> {
        let end = Instant::now() + about(10_000);
        while Instant::now() < end {
            for _ in 0..fastrand::u8(1..=3) {
                self.add_batch();
            }
            let batches = std::mem::take(&mut self.unconfirmed);
            let results = join_all(batches.iter().map(|batch| self.send(writer, batch))).await;
            for (batch, result) in batches.into_iter().zip(&results) {
                self.conclude(batch, result);
            }
            let written = results.into_iter().collect::<ledger_client::Result<Vec<_>>>()?;
            if let Some(positions) = written.into_iter().flatten().last() {
                self.read_back(writer.log(), positions).await;
            }
            sleep_about(700).await;
        }
        Ok(())
    }

    fn add_batch(&mut self) {
        let worker = self.worker;
        let begin = |_| worker.begin_write(APPEND, Some(LOG), None);
        let records: Vec<_> = (0..fastrand::u8(1..=4)).map(begin).collect();
        worker.history.note(&Note::Batch(records.iter().map(|it| it.name.clone()).collect()));
        let sequence = fastrand::bool().then_some(self.next);
        self.next += u64::from(sequence.is_some());
        self.unconfirmed.push(Batch { sequence, records });
    }

    fn send(
        &self,
        writer: &LogWriter,
        batch: &Batch<'_>,
    ) -> impl Future<Output = ledger_client::Result<Option<Range<Position>>>> + use<> {
        let payloads = batch.records.iter().map(|record| payload(&record.name));
        match batch.sequence {
            Some(sequence) => {
                let name = &self.worker.history.name;
                writer.append_batch_once(name, sequence, payloads).left_future()
            }
            None => writer.append_batch(payloads).map_ok(Some).right_future(),
        }
    }

    async fn read_back(&self, log: &Log, positions: Range<Position>) {
        let count = positions.end.0 - positions.start.0;
        match log.read(positions.clone()).try_collect::<Vec<_>>().await {
            Ok(records) => {
                let is_whole = records.len() as u64 == count;
                expect(self.worker, is_whole, || format!("read only a part of {positions:?}"));
                record_read(self.worker, &records);
            }
            Err(error) => {
                let denies = matches!(error, Error::Log(LogError::PastEnd { .. }));
                expect(self.worker, !denies, || format!("wrote {positions:?}, but {error}"));
            }
        }
    }

    fn conclude(
        &mut self,
        batch: Batch<'a>,
        result: &ledger_client::Result<Option<Range<Position>>>,
    ) {
        match (result, batch.sequence) {
            (Err(error), Some(_)) => {
                let forgot = matches!(error.reason(), Error::Log(LogError::OutOfSequence { .. }));
                expect(self.worker, !forgot, || error.to_string());
                return self.unconfirmed.push(batch);
            }
            (Err(Error::InDoubt { position: Some(position), .. }), None) => {
                let first = batch.records[0].name.clone();
                self.worker.history.note(&Note::InDoubt(first, position.0));
            }
            _ => {}
        }
        for (record, offset) in batch.records.iter().zip(0..) {
            record.end_at(result.clone(), |positions| Some(positions.as_ref()?.start.0 + offset));
        }
    }
}

/// Drops all that the cursor allows, and asks for a truncation that must be refused.
pub(super) async fn retain(worker: &Worker, log: &Log) {
    loop {
        sleep_about(6000).await;
        let operation = worker.begin(RETAIN);
        if let Some(first) = operation.end(log.retain(Retention::default().bytes(0)).await) {
            worker.history.note(&Note::Retained(first.0));
        }
        let is_refused = log.truncate(Position(1 << 40)).await.is_err();
        expect(worker, is_refused, || "truncated the log past its end".into());
    }
}
