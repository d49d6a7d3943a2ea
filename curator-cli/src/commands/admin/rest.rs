//! `rest`.

use clap::{Args, Subcommand, ValueEnum};
use ledger_client::admin::rest::{Compaction, RestClient};
use serde_json::json;

use super::disk::{Kind, mark_json};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
pub(crate) struct Rest {
    /// A running bookie's id, or its HTTP server as http://HOST:PORT
    bookie: String,
    #[command(subcommand)]
    call: Call,
}

#[derive(Subcommand)]
enum Call {
    /// Show whether the bookie is running, read-only or stopping
    State,
    /// Exit with 0 if the bookie has started and is not stopping
    Ready,
    /// Make the bookie refuse new entries
    ReadOnly,
    /// Make the bookie accept new entries again
    Writable,
    /// Start the bookie's garbage collection and compaction now, without waiting for them to end
    Gc {
        /// Run only this compaction, even if it is suspended
        #[arg(long, ignore_case = true, value_name = "KIND")]
        compact: Option<CompactionKind>,
    },
    /// Show what each of the bookie's garbage collectors is doing
    GcStatus,
    /// Suspend a kind of compaction
    Suspend { kind: CompactionKind },
    /// Let a kind of compaction run again
    Resume { kind: CompactionKind },
    /// Print the settings that the bookie was given
    Config,
    /// Change a setting until the bookie restarts. This has no effect on most settings, which are
    /// read only at startup
    SetConfig {
        key: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Print the bookie's metrics in Prometheus's text format
    Metrics,
    /// List the bookie's journals, entry logs and index files
    Files,
    /// Show how far each journal is flushed: journal file, offset
    LastMark,
}

#[derive(Clone, Copy, ValueEnum)]
enum CompactionKind {
    Minor,
    Major,
}

impl From<CompactionKind> for Compaction {
    fn from(kind: CompactionKind) -> Self {
        match kind {
            CompactionKind::Minor => Self::Minor,
            CompactionKind::Major => Self::Major,
        }
    }
}

impl Rest {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let bookie: RestClient = if self.bookie.contains("://") {
            self.bookie.parse()?
        } else {
            let id = self.bookie.parse()?;
            context.ledgers().await?.admin().rest(&id).await?
        };
        let out = &context.out;
        match self.call {
            Call::State => return state(context, &bookie).await,
            Call::GcStatus => return gc_status(context, &bookie).await,
            Call::Ready if bookie.is_ready().await? => {}
            Call::Ready => {
                return Err(Failure::new(Exit::Unavailable, "the bookie is starting or stopping"));
            }
            Call::ReadOnly => bookie.set_read_only(true).await?,
            Call::Writable => bookie.set_read_only(false).await?,
            Call::Gc { compact } => bookie.collect_garbage(compact.map(Into::into)).await?,
            Call::Suspend { kind } => bookie.suspend(kind.into()).await?,
            Call::Resume { kind } => bookie.resume(kind.into()).await?,
            Call::SetConfig { key, value } => bookie.set_config(&key, &value).await?,
            Call::Config => {
                for (key, value) in bookie.config().await? {
                    out.row(&["key", "value"], json!({ "key": key, "value": value }))?;
                }
            }
            Call::Metrics => {
                let metrics = bookie.metrics().await?;
                out.document(metrics.as_bytes(), || json!({ "metrics": metrics }))?;
            }
            Call::Files => {
                for (kind, name) in bookie.files().await? {
                    out.row(
                        &["kind", "name"],
                        json!({ "kind": Kind::of(kind).json(), "name": name }),
                    )?;
                }
            }
            Call::LastMark => {
                for mark in bookie.last_marks().await? {
                    out.row(&["journal", "offset"], mark_json(mark))?;
                }
            }
        }
        Ok(())
    }
}

async fn state(context: &Context, bookie: &RestClient) -> Result {
    let state = bookie.state().await?;
    context.out.fields([
        ("running", state.is_running.into()),
        ("read_only", state.is_read_only.into()),
        ("shutting_down", state.is_shutting_down.into()),
        ("priority_writes", state.takes_priority_writes.into()),
    ])
}

async fn gc_status(context: &Context, bookie: &RestClient) -> Result {
    let major = bookie.is_suspended(Compaction::Major).await?;
    let minor = bookie.is_suspended(Compaction::Minor).await?;
    let word = |is_running, is_suspended| match (is_running, is_suspended) {
        (true, _) => "running",
        (false, true) => "suspended",
        (false, false) => "idle",
    };
    for (number, collector) in bookie.collectors().await?.into_iter().enumerate() {
        context.out.fields([
            ("collector", number.into()),
            ("forced", collector.is_forced.into()),
            ("major", word(collector.is_in_major, major).into()),
            ("minor", word(collector.is_in_minor, minor).into()),
            ("major_compactions", collector.major_compactions.into()),
            ("minor_compactions", collector.minor_compactions.into()),
        ])?;
    }
    Ok(())
}
