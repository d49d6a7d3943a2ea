//! What reads the log: consumers of its cursor, plain readers, searches by time, and backups.

use futures::stream;
use ledger_client::log::{Bookmark, Log, LogError, Position};
use ledger_client::{Bytes, Error, Result};

use super::rules::{Note, expect};
use super::{BACKUP, CONSUME, CURSOR, READ, SEEK, record_read};
use crate::trial::workloads::prelude::{TryStreamExt, Worker, about, history, sleep_about};

pub(super) async fn consume(worker: &Worker, log: &Log) {
    loop {
        sleep_about(4000).await;
        let began = history::now();
        let Ok(mut cursor) = log.cursor(CURSOR).await else { continue };
        let opened = history::now();
        worker.history.note(&Note::Opened { began, position: cursor.position().0 });
        for _ in 0..fastrand::u8(1..=5) {
            let operation = worker.begin(CONSUME);
            let step = async {
                let records = log.read_provisional(cursor.position()..);
                let mut records: Vec<_> = records.try_collect().await?;
                let Some(bookmark) = records.last().map(|it| it.bookmark()) else { return Ok(()) };
                records.retain(|record| !record.is_provisional());
                record_read(worker, &records);
                let position = records.last().map_or(cursor.position(), |it| it.position().next());
                let began = history::now();
                worker.history.note(&Note::Committing(position.0));
                cursor.commit(bookmark).await?;
                worker.history.note(&Note::Committed { opened, began, position: position.0 });
                Ok::<_, Error>(())
            };
            if operation.end(step.await).is_none() {
                break;
            }
            sleep_about(1000).await;
        }
    }
}

pub(super) async fn look(worker: &Worker, log: &Log) {
    loop {
        sleep_about(2000).await;
        worker.begin(READ).end(read_to_end(worker, log).await);
        worker.begin(SEEK).end(seek(worker, log).await);
    }
}

async fn read_to_end(worker: &Worker, log: &Log) -> Result<()> {
    let info = log.info().await?;
    let first = info.first.0.max(info.end.0.saturating_sub(fastrand::u64(..10)));
    let began = history::now();
    let records: Vec<_> = log.read(Position(first)..).try_collect().await?;
    record_read(worker, &records);
    worker.history.note(&Note::ReadToEnd { began, end: first + records.len() as u64 });
    Ok(())
}

/// Seeks to a time no later than the last write of some closed ledger, so that a record at or after
/// that time must exist.
async fn seek(worker: &Worker, log: &Log) -> Result<()> {
    let ledgers: Vec<_> = log.ledgers().try_collect().await?;
    let times: Vec<_> =
        ledgers.iter().filter_map(|it| it.last_write.filter(|_| !it.is_open)).collect();
    let Some(time) = fastrand::choice(times).map(|time| time - about(1000)) else { return Ok(()) };
    let found = log.seek(time).await?;
    let around = Position(found.0.saturating_sub(1))..found.next();
    let mut records = log.read(around);
    loop {
        let record = match records.try_next().await {
            Ok(Some(record)) => record,
            Ok(None) | Err(Error::LogTruncated { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
        let (position, written) = (record.position(), record.time());
        expect(worker, (written >= time) == (position == found), || {
            format!("found {time:?} at {found}, but {position} was written at {written:?}")
        });
    }
}

/// Deletes `copy` and imports it from an export of `log`, again and again. Each time it is a new
/// log at the same path.
pub(super) async fn back_up(worker: &Worker, log: &Log, copy: &Log) {
    let mut earlier = None;
    loop {
        sleep_about(8000).await;
        let operation = worker.begin(BACKUP);
        operation.end(restore(worker, log, copy, &mut earlier).await);
    }
}

async fn restore(
    worker: &Worker,
    log: &Log,
    copy: &Log,
    earlier: &mut Option<Bookmark>,
) -> Result<()> {
    let file = export(log).await?;
    copy.delete().await?;
    let is_cut = fastrand::u8(..4) == 0;
    let given = file.slice(..if is_cut { fastrand::usize(..file.len()) } else { file.len() });
    let (ensemble, write, ack) = worker.plan.any_quorum();
    let writer = copy.writer().quorum(ensemble, write, ack).roll_bytes(40_000);
    let imported = writer.import(stream::iter([Ok::<_, Error>(given)])).await;
    expect(worker, !is_cut || imported.is_err(), || "imported a file that was cut".into());

    // Whatever the import has said, the copy is whole or cannot be read.
    match export(copy).await {
        Err(Error::NoSuchLog { .. } | Error::Log(LogError::Importing { .. })) if is_cut => {
            return Ok(());
        }
        again => {
            let is_same = again? == file && !is_cut;
            expect(worker, is_same, || "has a copy that differs from its file".into());
        }
    }
    let records: Vec<_> = copy.read(..).try_collect().await?;
    record_read(worker, &records);
    if let Some(bookmark) = std::mem::replace(earlier, records.first().map(|it| it.bookmark())) {
        let is_refused = copy.read_from(bookmark).try_next().await.is_err();
        expect(worker, is_refused, || "read a new log from the bookmark of an old one".into());
    }
    imported.map(drop)
}

async fn export(log: &Log) -> Result<Bytes> {
    Ok(log.export().try_collect::<Vec<_>>().await?.concat().into())
}
