//! `dlog`.

use std::time::Duration;

use clap::{Args, Subcommand};
use futures::TryStreamExt;
use ledger_client::Error;
use ledger_client::dlog::{Dlsn, LogStream, Namespace, NamespaceUri, Start, StreamWriter};
use parking_lot::Mutex;
use serde_json::{Map, json};

use super::ledger::Replication;
use crate::append::{Appender, append_lines};
use crate::context::Context;
use crate::failure::Result;
use crate::output::bytes_json;
use crate::parse;

#[derive(Subcommand)]
pub(crate) enum DlogCommand {
    /// Create a namespace that stores its ledgers in the cluster of --ledger-uri
    Init(NamespaceArgument),
    /// List the streams of a namespace
    List(NamespaceArgument),
    /// Show where a stream starts and ends, its writer and its subscribers
    Info(Name),
    /// Print the records, one on each line. This does not disturb a writer
    Read(Read),
    /// Wait for the stream's lock, append each line of stdin, and print each record's position
    /// (DLSN) once it is durable
    Append(Append),
}

impl DlogCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Init(namespace) => namespace.init(context).await,
            Self::List(namespace) => {
                let names = namespace.open(context).await?.streams().await?;
                names.iter().try_for_each(|name| context.out.print(name, json!({ "name": name })))
            }
            Self::Info(name) => name.info(context).await,
            Self::Read(command) => command.run(context).await,
            Self::Append(command) => command.run(context).await,
        }
    }
}

#[derive(Args)]
pub(crate) struct NamespaceArgument {
    /// The namespace, as distributedlog://HOST:PORT/PATH
    // This is parsed later, because clap's error would quote the URI and any password in it.
    uri: String,
}

impl NamespaceArgument {
    async fn open(&self, context: &Context) -> Result<Namespace> {
        let session = async |hosts: String| context.connect(&hosts).await;
        Namespace::connect_with(&self.uri.parse()?, context.ledger_builder()?, session).await
    }

    async fn init(&self, context: &Context) -> Result {
        let (uri, cluster) = (self.uri.parse::<NamespaceUri>()?, context.ledger_uri()?);
        let session = async |hosts: String| context.connect(&hosts).await;
        Namespace::create_with(&uri, &cluster, context.ledger_builder()?, session).await?;
        context.out.json_only(json!({ "path": *uri.path }))
    }
}

#[derive(Args)]
pub(crate) struct Name {
    #[command(flatten)]
    namespace: NamespaceArgument,

    /// The stream's name
    name: String,
}

impl Name {
    async fn open(&self, context: &Context) -> Result<LogStream> {
        Ok(self.namespace.open(context).await?.stream(&self.name)?)
    }

    async fn info(&self, context: &Context) -> Result {
        let stream = self.open(context).await?;
        let (info, subscribers) = (stream.info().await?, stream.subscribers().await?);
        let subscribers = subscribers.into_iter().map(|(id, at)| (id, at.to_string().into()));
        context.out.fields([
            ("name", stream.name().into()),
            ("first", info.first.to_string().into()),
            ("end", info.end.to_string().into()),
            ("last_txid", info.last_txid.into()),
            ("records", info.records.into()),
            ("segments", info.segments.into()),
            ("open_segment", info.open_segment.into()),
            ("has_ended", info.has_ended.into()),
            ("writer", info.writer.into()),
            ("subscribers", subscribers.collect::<Map<_, _>>().into()),
        ])
    }
}

#[derive(Args)]
pub(crate) struct Read {
    #[command(flatten)]
    name: Name,

    /// Start here: SEGMENT:ENTRY:SLOT, or Java's Base64 [default: the oldest record]
    #[arg(long, value_name = "DLSN")]
    from: Option<Dlsn>,

    /// Start at the first record with this transaction id or a higher one
    #[arg(long, value_name = "N", conflicts_with = "from")]
    from_txid: Option<u64>,

    /// Wait for more records until the stream is ended, and for the stream if there is none yet
    #[arg(long, short)]
    follow: bool,
}

impl Read {
    async fn run(self, context: &Context) -> Result {
        let (stream, out) = (self.name.open(context).await?, &context.out);
        let start = self.from.map(Start::At).or(self.from_txid.map(Start::Txid));
        let start = start.unwrap_or(Start::Oldest);
        out.until_stdout_closes(async {
            if self.follow && !stream.exists().await? {
                out.note(format_args!("there is no stream {}; waiting for it", stream.name()));
                stream.created().await?;
            }
            let mut records = if self.follow { stream.tail(start) } else { stream.read(start) };
            let tally = out.tally("records read");
            while let Some(record) = records.try_next().await? {
                out.line(record.payload(), || {
                    let (dlsn, data) = (record.dlsn().to_string(), bytes_json(record.payload()));
                    json!({ "dlsn": dlsn, "txid": record.txid(), "data": data })
                })?;
                tally.inc(1);
            }
            Ok(())
        })
        .await
    }
}

#[derive(Args)]
pub(crate) struct Append {
    #[command(flatten)]
    name: Name,
    #[command(flatten)]
    replication: Replication,

    /// The first line's transaction id; later ones count up [default: the stream's last, plus 1]
    #[arg(long, value_name = "N")]
    txid: Option<u64>,

    /// Give up if another writer still has the lock after this long [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    timeout: Option<Duration>,

    /// Start a new segment once one holds this many bytes [default: 256 MiB]
    #[arg(long, value_name = "N")]
    roll_bytes: Option<u64>,

    /// Start a new segment once one is this old [default: 2h]
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    roll_age: Option<Duration>,
}

impl Append {
    async fn run(self, context: &Context) -> Result {
        let (stream, (ensemble, write, ack)) =
            (self.name.open(context).await?, self.replication.sizes());
        let password = context.options.security.ledger_password()?;
        let mut open = stream.writer().quorum(ensemble, write, ack).password(password);
        if let Some(time) = self.timeout {
            open = open.deadline(time);
        }
        if let Some(bytes) = self.roll_bytes {
            open = open.roll_bytes(bytes);
        }
        if let Some(age) = self.roll_age {
            open = open.roll_age(age);
        }
        if let Some(holder) = stream.lock_holder().await? {
            context.out.note(format_args!("waiting for the lock, which {holder} holds"));
        }
        let writer = open.await?;
        // The first id is checked here. Lines are sent without waiting for replies, so if only the
        // first line were refused, the later lines would still be written.
        if let Some(Err(refusal)) = self.txid.map(|txid| writer.check_txid(txid)) {
            writer.close().await?;
            return Err(refusal.into());
        }
        let lines = Lines { writer, first_txid: Mutex::new(self.txid) };
        let tally = context.out.tally("records written");
        append_lines(context, &lines, |(dlsn, txid)| {
            tally.inc(1);
            context.out.print(dlsn, json!({ "dlsn": dlsn.to_string(), "txid": txid }))
        })
        .await
    }
}

struct Lines {
    writer: StreamWriter,
    first_txid: Mutex<Option<u64>>,
}

impl Appender for Lines {
    type Receipt = (Dlsn, u64);

    fn max_size(&self) -> usize {
        self.writer.max_record_size()
    }

    async fn ready(&self) -> Result<(), Error> {
        self.writer.ready().await
    }

    fn append(&self, line: Vec<u8>) -> impl Future<Output = Result<(Dlsn, u64), Error>> {
        let append = match self.first_txid.lock().take() {
            Some(txid) => self.writer.append_as(txid, line),
            None => self.writer.append(line),
        };
        let txid = append.txid();
        async move { Ok((append.await?, txid)) }
    }

    async fn stopped(&self) {
        // Closing reports the reason.
        _ = self.writer.closed().await;
    }

    async fn close(&self) -> Result<(), Error> {
        self.writer.close().await
    }
}
