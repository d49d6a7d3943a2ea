//! A log as a database uses it: atomic batches of large records from producers that retry, one
//! cursor that all clients take from each other, retention, seeking and backups.
//!
//! Every record is an operation on the log's stream, so the common rules check that it is there once
//! and that readers agree. [`rules`] has the rest.

mod readers;
mod rules;
mod writers;

use futures::future::join5;
use ledger_client::LedgerClient;
use ledger_client::log::Record as LogRecord;

use super::prelude::*;

const TAKEOVER: Work = Work("DatabaseTakeover");
const APPEND: Work = Work("DatabaseAppend");
const CONSUME: Work = Work("DatabaseConsume");
const READ: Work = Work("DatabaseRead");
const SEEK: Work = Work("DatabaseSeek");
const RETAIN: Work = Work("DatabaseRetain");
const BACKUP: Work = Work("DatabaseBackup");

const LOG: &str = "/chaos/log-database";
const CURSOR: &str = "shared";
/// A writer raises this node's version, and opens the log on the condition that nobody has since.
const TERM: &str = "/chaos/database-term";

/// So small that many batches, and some records, are split across entries.
const FRAME_SIZE: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct Database;

#[async_trait(?Send)]
impl Workload for Database {
    fn works(&self) -> Vec<Work> {
        vec![TAKEOVER, APPEND, CONSUME, READ, SEEK, RETAIN, BACKUP]
    }

    fn needs_bookies(&self) -> bool {
        true
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        let log = auditor.bk().await?.log(LOG)?;
        log.create().await?;
        log.cursor(CURSOR).await?;
        auditor.make(TERM).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let work = async {
            let mut builder = LedgerClient::builder().max_frame_size(FRAME_SIZE);
            // Such a writer never announces its last records to readers, as if it had died after
            // each burst.
            if fastrand::u8(..3) == 0 {
                builder = builder.publish_delay(None);
            }
            let bk = worker.connect_bk(builder).await;
            let (log, copy) = (bk.log(LOG)?, bk.log(format!("{LOG}-of-{}", worker.history.name))?);
            join5(
                writers::write(worker, &log),
                readers::consume(worker, &log),
                readers::look(worker, &log),
                writers::retain(worker, &log),
                readers::back_up(worker, &log, &copy),
            )
            .await;
            Ok(())
        };
        worker.until_rest(work).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        rules::check(index, findings);
    }
}

/// The operation's name, followed by spaces and tabs that are computed from the name. A reader can
/// therefore check every byte.
fn payload(name: &str) -> String {
    let seed = name.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
    let mut rng = fastrand::Rng::with_seed(seed);
    let longest = if rng.u8(..6) == 0 { 3 * FRAME_SIZE } else { 300 };
    let blanks = (0..rng.usize(..longest)).map(|_| if rng.bool() { ' ' } else { '\t' });
    name.chars().chain(blanks).collect()
}

/// Records that `records`, which are consecutive, were read from the log or from a copy of it.
fn record_read(worker: &Worker, records: &[LogRecord]) {
    let Some(first) = records.first().map(|record| record.position().0) else { return };
    let value = |record: &LogRecord| match value_of(record.payload()) {
        name if payload(&name).as_bytes() == record.payload() => name,
        name => format!("{name}, with other bytes"),
    };
    let (stream, values) = (LOG.into(), records.iter().map(value).collect());
    worker.history.record(Event::Read { stream, first, values, is_whole: false });
}
