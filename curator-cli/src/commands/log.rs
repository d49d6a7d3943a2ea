//! `log`.

use std::io::{self, IsTerminal, Read as _};
use std::ops::Bound;
use std::time::Duration;

use clap::{Args, Subcommand};
use curator_recipes::ZPath;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use ledger_client::log::{
    Log, LogError, LogWriter, OpenLogWriter, Position, Records, Retention, Salvaged,
};
use ledger_client::{Bytes, Error, LedgerClient};
use serde_json::{Value, json};

use super::ledger::Replication;
use crate::append::{Appender, append_lines};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result, fail_on_closed_pipe};
use crate::output::{bytes_json, time_json};
use crate::parse;

#[derive(Subcommand)]
pub(crate) enum LogCommand {
    /// Become the log's writer, append each line of stdin, and print each position once it is
    /// durable
    Append(Append),
    /// Print the records, one on each line. This does not disturb a writer
    Read(Read),
    /// List this cluster's logs
    List {
        /// Only those at this path or below it
        #[arg(default_value = "/", value_parser = parse::path)]
        path: ZPath,
    },
    /// List a log's ledgers, each with its first position, its end, its bytes and its state
    Ledgers(Name),
    /// Show where the log starts and ends
    Info(Name),
    /// Delete old records, in whole ledgers, and print the log's new first position
    Truncate(Truncate),
    /// Write the log's records, with their positions and times, to stdout as a binary file
    Export(Name),
    /// Create a log from an export on stdin. If the export is incomplete or damaged, no log is
    /// created
    Import(Append),
    /// Fence the log's writer even if it is alive, and print the position after its last record
    Recover {
        #[command(flatten)]
        name: Name,
        /// If the log's last records are permanently lost, give them up so that the log can be
        /// written to again
        #[arg(long)]
        accept_loss: bool,
    },
    /// Fence the log's writer, and delete the log with all its records
    Delete(Name),
}

impl LogCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Append(command) => command.run(context).await,
            Self::Import(command) => command.import(context).await,
            Self::Export(name) => name.export(context).await,
            Self::Read(command) => command.run(context).await,
            Self::Truncate(command) => command.run(context).await,
            Self::List { path } => list(context, &path).await,
            Self::Ledgers(name) => name.ledgers(context).await,
            Self::Info(name) => {
                let info = name.open(context).await?.info().await?;
                context.out.fields([
                    ("path", name.path.as_str().into()),
                    ("first", info.first.0.into()),
                    ("end", info.end.0.into()),
                    ("records", info.records().into()),
                    ("has_unconfirmed", info.has_unconfirmed.into()),
                    ("is_end_lost", info.is_end_lost.into()),
                    ("bytes", info.bytes.into()),
                    ("ledgers", info.ledgers.into()),
                    ("open_ledger", info.open_ledger.map(|ledger| ledger.0).into()),
                    ("last_write", info.last_write.map(time_json).into()),
                ])
            }
            Self::Recover { name, accept_loss } => {
                let log = name.open(context).await?;
                let end = if accept_loss {
                    context.confirm(format_args!(
                        "give up any lost records at the end of {}",
                        name.path
                    ))?;
                    log.recover_accepting_loss().await?
                } else {
                    log.recover().await.map_err(with_recovery_hint)?
                };
                context.out.print(end, json!({ "end": end.0 }))
            }
            Self::Delete(name) => {
                let log = name.open(context).await?;
                // After an interrupted delete the log looks missing, but some ledgers remain. So
                // `delete` runs even for a missing log, and the error is reported afterwards.
                let missing = match log.info().await {
                    Err(error @ Error::NoSuchLog { .. }) => Some(error),
                    Err(Error::Log(LogError::Importing { .. })) => None,
                    Ok(info) if info.is_end_lost => {
                        let act = format_args!("delete {}, whose size is not known", name.path);
                        context.confirm(act).map(|()| None)?
                    }
                    info => name.confirm_loss(context, info?.records()).map(|()| None)?,
                };
                log.delete().await?;
                missing.map_or(Ok(()), Err)?;
                context.out.json_only(json!({ "path": *name.path }))
            }
        }
    }
}

async fn list(context: &Context, path: &ZPath) -> Result {
    let namespace = context.namespace()?;
    let logs = context.ledgers().await?.logs(namespace.join(path));
    let mut paths: Vec<_> = logs.map_ok(|log| log.path().clone()).try_collect().await?;
    paths.sort_unstable();
    let mut paths = paths.iter().filter_map(|path| path.relative_to(&namespace));
    paths.try_for_each(|path| context.out.print(&path, json!({ "path": *path })))
}

/// If the error is about lost records, adds how to make the log writable again.
fn with_recovery_hint(error: Error) -> Failure {
    with_hint(error, "`curatorctl log recover --accept-loss` gives up the lost records")
}

fn with_hint(error: Error, hint: &str) -> Failure {
    match error.is_lost() {
        true => Failure::new(Exit::DataLost, format_args!("{error}; {hint}")),
        false => error.into(),
    }
}

#[derive(Args)]
pub(crate) struct Name {
    /// The log's znode
    #[arg(value_parser = parse::path)]
    path: ZPath,
}

impl Name {
    async fn open(&self, context: &Context) -> Result<Log> {
        Ok(self.open_with_client(context).await?.0)
    }

    async fn open_with_client(&self, context: &Context) -> Result<(Log, LedgerClient)> {
        let path = context.namespace()?.join(&self.path);
        let client = context.ledgers().await?;
        Ok((client.log(path)?, client))
    }

    async fn ledgers(&self, context: &Context) -> Result {
        let mut ledgers = self.open(context).await?.ledgers();
        while let Some(ledger) = ledgers.try_next().await? {
            let (id, first, end) = (ledger.id.0, ledger.positions.start.0, ledger.positions.end.0);
            let state = match (ledger.is_end_lost, ledger.is_open) {
                (true, _) => "end-lost",
                (false, true) => "open",
                (false, false) => "closed",
            };
            context.out.print(
                format_args!("{id}\t{first}\t{end}\t{}\t{state}", ledger.bytes),
                json!({
                    "ledger": id,
                    "first": first,
                    "end": end,
                    "bytes": ledger.bytes,
                    "state": state,
                    "last_write": ledger.last_write.map(time_json),
                }),
            )?;
        }
        Ok(())
    }

    async fn export(&self, context: &Context) -> Result {
        if !context.out.is_exact() {
            return Err(Failure::usage(
                "an export is binary: redirect stdout to a file or a pipe, and leave out --json",
            ));
        }
        let (mut file, tally) =
            (self.open(context).await?.export(), context.out.tally("bytes written"));
        while let Some(piece) = file.try_next().await? {
            context.out.document(&piece, || Value::Null).map_err(fail_on_closed_pipe)?;
            tally.inc(piece.len() as u64);
        }
        context.out.flush().map_err(fail_on_closed_pipe)
    }

    fn confirm_loss(&self, context: &Context, records: u64) -> Result {
        if records <= context.confirmation_threshold() as u64 {
            return Ok(());
        }
        context.confirm(format_args!("delete up to {records} records of {}", self.path))
    }
}

#[derive(Args)]
pub(crate) struct Append {
    #[command(flatten)]
    name: Name,
    #[command(flatten)]
    replication: Replication,

    /// Start a new ledger once one holds this many bytes [default: 256 MiB]
    #[arg(long, value_name = "N")]
    roll_bytes: Option<u64>,

    /// Start a new ledger once one is this old [default: 2h]
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    roll_age: Option<Duration>,
}

impl Append {
    async fn writer(&self, context: &Context) -> Result<OpenLogWriter> {
        let (ensemble, write, ack) = self.replication.sizes();
        let mut open = self.name.open(context).await?.writer().quorum(ensemble, write, ack);
        if let Some(bytes) = self.roll_bytes {
            open = open.roll_bytes(bytes);
        }
        if let Some(age) = self.roll_age {
            open = open.roll_age(age);
        }
        Ok(open)
    }

    async fn import(self, context: &Context) -> Result {
        if io::stdin().is_terminal() {
            return Err(Failure::usage("an import reads what `log export` wrote: redirect stdin"));
        }
        let (open, progress) =
            (self.writer(context).await?, context.out.progress("bytes read", None));
        // A signal ends the input early. The import then fails as for a truncated file, and removes
        // what it has written.
        let (interrupted, mut signal) = (context.signals.claim_next()?, None);
        let file = stdin().take_until(async { signal = interrupted.await.ok() });
        let imported = open.import(file.inspect_ok(|piece| progress.inc(piece.len() as u64))).await;
        if let (Err(_), Some(signal)) = (&imported, signal) {
            return Err(Failure::signalled(signal));
        }
        let positions = imported?;
        let (first, end) = (positions.start.0, positions.end.0);
        context.out.json_only(json!({ "path": *self.name.path, "first": first, "end": end }))
    }

    async fn run(self, context: &Context) -> Result {
        let (writer, tally) = (
            self.writer(context).await?.await.map_err(with_recovery_hint)?,
            context.out.tally("records written"),
        );
        append_lines(context, &writer, |position| {
            tally.inc(1);
            context.out.print(position, json!({ "position": position.0 }))
        })
        .await
    }
}

fn stdin() -> impl Stream<Item = io::Result<Bytes>> {
    let read = || {
        let mut piece = Vec::new();
        io::stdin().take(64 << 10).read_to_end(&mut piece)?;
        Ok((!piece.is_empty()).then(|| (piece.into(), ())))
    };
    stream::try_unfold((), move |()| async move { tokio::task::spawn_blocking(read).await? })
}

#[derive(Args)]
pub(crate) struct Read {
    #[command(flatten)]
    name: Name,

    /// Start at this position [default: the oldest record]
    #[arg(long, value_name = "POS")]
    from: Option<Position>,

    /// Stop after this position [default: the end of the log]
    #[arg(long, value_name = "POS")]
    to: Option<Position>,

    /// Skip records that are permanently lost, and report their positions
    #[arg(long, conflicts_with_all = ["follow", "provisional"])]
    skip_lost: bool,

    /// Keep waiting for new records, even when the writer changes. If the log does not exist, wait
    /// for it
    #[arg(long, short)]
    follow: bool,

    /// Also print the records that the writer has not confirmed, which recovery may drop
    #[arg(long, conflicts_with = "follow")]
    provisional: bool,
}

impl Read {
    async fn run(self, context: &Context) -> Result {
        if self.from.zip(self.to).is_some_and(|(from, to)| to < from) {
            return Err(Failure::usage("--to lies before --from"));
        }
        let ((log, client), out) = (self.name.open_with_client(context).await?, &context.out);
        let bound = |position: Option<Position>| position.map_or(Bound::Unbounded, Bound::Included);
        let range = (bound(self.from), bound(self.to));
        out.until_stdout_closes(async {
            let is_missing = async || matches!(log.info().await, Err(Error::NoSuchLog { .. }));
            if self.follow && is_missing().await {
                out.note(format_args!("there is no log at {}; waiting for it", self.name.path));
                let mut changes = client.zookeeper().watcher(log.path()).await?;
                while is_missing().await && changes.next().await.is_some() {}
            }
            let whole = |records: Records| records.map_ok(Salvaged::Record).boxed();
            let mut records = match self {
                Self { skip_lost: true, .. } => log.salvage(range).boxed(),
                Self { follow: true, .. } => whole(log.tail(range)),
                Self { provisional: true, .. } => whole(log.read_provisional(range)),
                _ => whole(log.read(range)),
            };
            let tally = out.tally("records read");
            while let Some(next) = records.next().await {
                let record = match next.map_err(|error| self.failure(context, error))? {
                    Salvaged::Record(record) => record,
                    Salvaged::Gap(gap) => {
                        let (first, end) = (gap.start.0, gap.end.0);
                        out.note(format_args!("the positions {first} to {} are lost", end - 1));
                        out.json_only(json!({ "gap": { "first": first, "end": end } }))?;
                        continue;
                    }
                };
                out.line(record.payload(), || {
                    let mut json = json!({
                        "position": record.position().0,
                        "time": time_json(record.time()),
                        "data": bytes_json(record.payload()),
                    });
                    if self.provisional {
                        json["provisional"] = record.is_provisional().into();
                    }
                    json
                })?;
                tally.inc(1);
                if record.is_provisional() && record.bookmark().position() == record.position() {
                    out.note(format_args!(
                        "the records from {} on are provisional",
                        record.position()
                    ));
                }
            }
            Ok(())
        })
        .await
    }

    /// With `--json`, also prints where the read has stopped.
    fn failure(&self, context: &Context, error: Error) -> Failure {
        if let Error::Log(LogError::Unreadable { path, position, .. }) = &error {
            let (message, lost) = (error.to_string(), error.is_lost());
            let json =
                json!({ "error": message, "log": path, "position": position.0, "lost": lost });
            // If this cannot be printed, the read's error is still the one to report.
            _ = context.out.json_only(json);
        }
        if self.skip_lost {
            with_recovery_hint(error)
        } else {
            with_hint(error, "--skip-lost reads what is left")
        }
    }
}

#[derive(Args)]
pub(crate) struct Truncate {
    #[command(flatten)]
    name: Name,

    /// Keep the records from this position on
    #[arg(value_name = "POS", required_unless_present = "keep", conflicts_with = "keep")]
    position: Option<Position>,

    /// Keep the records that are younger than this
    #[arg(long, group = "keep", value_name = "D", value_parser = parse::duration)]
    keep_age: Option<Duration>,

    /// Keep at least this many bytes
    #[arg(long, group = "keep", value_name = "N")]
    keep_bytes: Option<u64>,
}

impl Truncate {
    async fn run(self, context: &Context) -> Result {
        let log = self.name.open(context).await?;
        let info = log.info().await?;
        let end = self.position.unwrap_or(info.end);
        // The library would refuse this position, so fail before asking the user to confirm.
        if end > info.end && !info.has_unconfirmed {
            let path = log.path().to_string();
            return Err(Error::from(LogError::PastEnd { path, end: info.end, wanted: end }).into());
        }
        self.name.confirm_loss(context, end.min(info.end).0.saturating_sub(info.first.0))?;
        let first = if self.position.is_some() {
            log.truncate(end).await?
        } else {
            let retention = self.keep_age.into_iter().fold(Retention::default(), Retention::age);
            log.retain(self.keep_bytes.into_iter().fold(retention, Retention::bytes)).await?
        };
        context.out.print(first, json!({ "first": first.0 }))
    }
}

impl Appender for LogWriter {
    type Receipt = Position;

    fn max_size(&self) -> usize {
        self.max_record_size()
    }

    async fn ready(&self) -> Result<(), Error> {
        LogWriter::ready(self).await
    }

    fn append(&self, line: Vec<u8>) -> impl Future<Output = Result<Position, Error>> {
        LogWriter::append(self, line)
    }

    async fn stopped(&self) {
        // Closing reports the reason.
        _ = self.closed().await;
    }

    async fn close(&self) -> Result<(), Error> {
        LogWriter::close(self).await
    }
}
