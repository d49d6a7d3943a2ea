//! Our BookKeeper client, with default settings.

use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use ledger_client::log::Position;
use ledger_client::{DigestType, EntryId, LedgerClient, LedgerId, LedgerWriter};
use tokio::sync::mpsc;

use super::{Harness, Meter};
use crate::workload::{
    APPENDS_IN_FLIGHT, ENTRY_DATA, Job, LOG_RECORDS, NODE_DATA, RECORDS_IN_FLIGHT,
};
use crate::{Result, expect_eq};

/// The log that this client writes once, and reads in each round of [`Job::LogRead`].
const WRITTEN_LOG: &str = "/written-log";

pub(super) async fn serve(mut harness: Harness, job: Job, uri: &str) -> Result {
    let bk = LedgerClient::connect(uri).await?;
    if let Job::LogRead = job {
        write_log(&bk).await?;
    }
    loop {
        let subject = harness.subject().await?;
        let harness = &mut harness;
        match job {
            Job::Append { ledgers } => append(harness, &bk, ledgers).await?,
            Job::CatchUp { .. } => catch_up(harness, &bk, LedgerId(subject.parse()?)).await?,
            Job::Recover => recover(harness, &bk, LedgerId(subject.parse()?)).await?,
            Job::LedgerCycle => cycle(harness, &bk).await?,
            Job::LogRead => read_log(harness, &bk).await?,
            Job::LogAppend => append_to_log(harness, &bk, &subject).await?,
            Job::Tail { pause_ms } => {
                let other = LedgerClient::connect(uri).await?;
                tail(harness, &bk, &other, Duration::from_millis(pause_ms)).await?;
            }
            _ => unreachable!("{job:?} needs no bookies"),
        }
    }
}

async fn create(bk: &LedgerClient) -> Result<LedgerWriter> {
    Ok(bk.create_ledger().quorum(3, 2, 2).digest(DigestType::Crc32c).await?)
}

async fn append(harness: &mut Harness, bk: &LedgerClient, ledgers: usize) -> Result {
    let writers = try_join_all((0..ledgers).map(|_| create(bk))).await?;
    let mut sent = 0;
    let append = || {
        let (writer, due) = (&writers[sent % ledgers], EntryId((sent / ledgers) as u64));
        sent += 1;
        let id = writer.append(ENTRY_DATA);
        async move { expect_eq("entry", id.await?, due) }
    };
    harness.run(async |meter| meter.pipeline_in_order(APPENDS_IN_FLIGHT, append).await).await?;
    try_join_all(writers.iter().map(|writer| writer.close())).await?;
    Ok(())
}

async fn catch_up(harness: &mut Harness, bk: &LedgerClient, ledger: LedgerId) -> Result {
    let read = async |_: &Meter| {
        let (mut entries, mut count) = (bk.open_ledger(ledger).await?.read(..), 0);
        while let Some(entry) = entries.try_next().await? {
            let found = (entry.id(), entry.payload().len());
            expect_eq("entry and length", found, (EntryId(count), ENTRY_DATA.len()))?;
            count += 1;
        }
        Ok(count)
    };
    harness.run_once(read, |&count| count).await.map(drop)
}

async fn recover(harness: &mut Harness, bk: &LedgerClient, ledger: LedgerId) -> Result {
    let recover =
        async |_: &Meter| Ok(bk.open_ledger(ledger).recover().await?.last_add_confirmed());
    harness.run_once(recover, |last| last.map_or(0, |EntryId(last)| last + 1)).await.map(drop)
}

async fn cycle(harness: &mut Harness, bk: &LedgerClient) -> Result {
    let turn = async |_: &mut ()| {
        let writer = create(bk).await?;
        writer.append(ENTRY_DATA).await?;
        writer.close().await?;
        let entries: Vec<_> = bk.open_ledger(writer.id()).await?.read(..).try_collect().await?;
        let payloads: Vec<_> = entries.iter().map(|entry| entry.payload()).collect();
        expect_eq("the entry is read back", payloads == [ENTRY_DATA], true)?;
        Ok(bk.delete_ledger(writer.id()).await?)
    };
    harness.run(async |meter| meter.contend([()], turn).await).await
}

async fn write_log(bk: &LedgerClient) -> Result {
    let writer = bk.log(WRITTEN_LOG)?.writer().await?;
    let appends = stream::iter(0..LOG_RECORDS).map(|_| writer.append(NODE_DATA));
    appends.buffered(RECORDS_IN_FLIGHT).try_for_each(async |_| Ok(())).await?;
    Ok(writer.close().await?)
}

async fn read_log(harness: &mut Harness, bk: &LedgerClient) -> Result {
    let read = async |_: &Meter| {
        let (mut records, mut count) = (bk.log(WRITTEN_LOG)?.read(..), 0);
        while let Some(record) = records.try_next().await? {
            let found = (record.position(), record.payload() == NODE_DATA);
            expect_eq("position and soundness", found, (Position(count), true))?;
            count += 1;
        }
        Ok(count)
    };
    harness.run_once(read, |&count| count).await.map(drop)
}

async fn append_to_log(harness: &mut Harness, bk: &LedgerClient, path: &str) -> Result {
    let writer = bk.log(path)?.writer().await?;
    let mut positions = (0..).map(Position);
    let append = || {
        let (position, due) = (writer.append(NODE_DATA), positions.next());
        async move { expect_eq("position", Some(position.await?), due) }
    };
    harness.run(async |meter| meter.pipeline_in_order(RECORDS_IN_FLIGHT, append).await).await?;
    Ok(writer.close().await?)
}

async fn tail(
    harness: &mut Harness,
    bk: &LedgerClient,
    other: &LedgerClient,
    pause: Duration,
) -> Result {
    let writer = create(bk).await?;
    let mut entries = other.open_ledger(writer.id()).await?.tail(0);
    // The channel holds at most the start times of one round.
    let (sent, mut starts) = mpsc::unbounded_channel();
    let both = async |meter: &Meter| {
        let write = async {
            let sent = sent;
            for start in meter.starts() {
                sent.send(start)?;
                writer.append(ENTRY_DATA).await?;
                tokio::time::sleep(pause).await;
            }
            Result::Ok(())
        };
        let read = async {
            while let Some(start) = starts.recv().await {
                let entry = entries.try_next().await?.ok_or("the tail has ended")?;
                meter.record(start);
                expect_eq("payload", entry.payload(), ENTRY_DATA)?;
            }
            Ok(())
        };
        futures::future::try_join(write, read).map_ok(drop).await
    };
    harness.run(both).await?;
    Ok(writer.close().await.map(drop)?)
}
