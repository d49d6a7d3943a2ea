//! `ledger`.

use std::future::pending;
use std::io::{self, IsTerminal};

use clap::{Args, Subcommand};
use futures::TryStreamExt;
use ledger_client::{EntryId, Error, LedgerId, LedgerMetadata, LedgerState, LedgerWriter, Quorum};
use serde_json::{Value, json};

use super::admin::safety;
use crate::append::{Appender, append_lines};
use crate::context::Context;
use crate::failure::{Result, fail_on_closed_pipe};
use crate::output::{bytes_json, time_json};
use crate::parse;

#[derive(Subcommand)]
pub(crate) enum LedgerCommand {
    /// Create a ledger, print its id, and append each line of stdin
    Write(Replication),
    /// Print the confirmed entries, one on each line. This does not disturb a writer
    Read {
        id: LedgerId,
        /// Start at this entry
        #[arg(long, value_name = "ENTRY", default_value = "0")]
        from: EntryId,
        /// Wait for more entries until the ledger is closed
        #[arg(long, short)]
        follow: bool,
    },
    /// Print the ids of all ledgers, in rising order
    List,
    /// Show a ledger's state, quorum and bookies
    Metadata { id: LedgerId },
    /// Fence a ledger's writer so that it can add no more, and close the ledger at its last entry
    Recover { id: LedgerId },
    /// Fence a ledger's writer, and delete the ledger, unless it is part of a log
    Delete {
        id: LedgerId,
        /// Delete without fencing, so that no bookie is needed, and succeed if there is no such
        /// ledger
        #[arg(long, short)]
        force: bool,
    },
}

#[derive(Args)]
pub(crate) struct Replication {
    /// Spread entries over E bookies, send each entry to W of them, and wait for A to acknowledge
    /// it
    #[arg(long, env = "CURATOR_QUORUM", value_name = "E,W,A")]
    #[arg(default_value = "3,2,2", value_parser = parse::quorum)]
    quorum: Quorum,
}

impl Replication {
    pub(crate) fn sizes(&self) -> (usize, usize, usize) {
        (self.quorum.ensemble_size(), self.quorum.write_quorum(), self.quorum.ack_quorum())
    }
}

impl LedgerCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let (out, password) = (&context.out, context.options.security.ledger_password()?);
        let bk = context.ledgers().await?;
        let open = |id: LedgerId| bk.open_ledger(id).password(&password);
        match self {
            Self::Write(replication) => {
                let (ensemble, write, ack) = replication.sizes();
                let writer =
                    bk.create_ledger().quorum(ensemble, write, ack).password(&password).await?;
                if let Err(failure) = print_id(context, writer.id()).and_then(|()| out.flush()) {
                    // The id could not be printed, so the user could never delete this ledger.
                    bk.delete_ledger(writer.id()).await?;
                    return Err(fail_on_closed_pipe(failure));
                }
                let progress =
                    (!io::stdin().is_terminal()).then(|| out.progress("entries written", None));
                append_lines(context, &writer, |_| {
                    progress.iter().for_each(|progress| progress.inc(1));
                    Ok(())
                })
                .await
            }
            Self::Read { id, from, follow } => {
                let reader = open(id).await?;
                if !follow && !reader.metadata().is_closed() {
                    out.note(format_args!(
                        "ledger {id} is still open, so it may have more entries"
                    ));
                }
                let mut entries = if follow { reader.tail(from) } else { reader.read(from..) };
                let tally = out.tally("entries read");
                out.until_stdout_closes(async {
                    while let Some(entry) = entries.try_next().await? {
                        let data = entry.payload();
                        out.line(
                            data,
                            || json!({ "entry": entry.id().0, "data": bytes_json(data) }),
                        )?;
                        tally.inc(1);
                    }
                    Ok(())
                })
                .await
            }
            Self::List => {
                let (mut ids, tally) = (bk.list_ledgers(), out.tally("ledgers listed"));
                while let Some(id) = ids.try_next().await? {
                    print_id(context, id)?;
                    tally.inc(1);
                }
                Ok(())
            }
            Self::Metadata { id } => out.fields(describe(&*bk.ledger_metadata(id).await?)),
            Self::Recover { id } => out.fields(describe(&open(id).recover().await?.metadata())),
            Self::Delete { id, force } => {
                bk.admin().delete_ledger(id, safety(force)).await?;
                out.json_only(json!({ "ledger": id.0 }))
            }
        }
    }
}

fn print_id(context: &Context, id: LedgerId) -> Result {
    context.out.print(id, json!({ "ledger": id.0 }))
}

/// The fields to print for a ledger: all its metadata except the password.
fn describe(metadata: &LedgerMetadata) -> [(&'static str, Value); 11] {
    let state = match metadata.state() {
        LedgerState::Open => "open",
        LedgerState::InRecovery => "in_recovery",
        LedgerState::Closed { .. } => "closed",
    };
    let fragments = metadata.fragments().iter().map(|fragment| {
        let bookies: Vec<_> = fragment.ensemble.iter().map(|bookie| bookie.as_str()).collect();
        json!({ "first_entry": fragment.first_entry.0, "bookies": bookies })
    });
    let custom = metadata.custom_metadata().iter().map(|(key, value)| (key, bytes_json(value)));
    let quorum = metadata.quorum();
    [
        ("ledger", metadata.id().0.into()),
        ("state", state.into()),
        ("last_entry", metadata.last_entry().map(|entry| entry.0).into()),
        ("length", metadata.length().into()),
        ("ensemble_size", quorum.ensemble_size().into()),
        ("write_quorum", quorum.write_quorum().into()),
        ("ack_quorum", quorum.ack_quorum().into()),
        ("digest", format!("{:?}", metadata.digest()).to_lowercase().into()),
        ("created", metadata.created().map(time_json).into()),
        ("fragments", fragments.collect()),
        ("custom", custom.collect()),
    ]
}

impl Appender for LedgerWriter {
    type Receipt = EntryId;

    fn max_size(&self) -> usize {
        self.max_entry_size()
    }

    async fn ready(&self) -> Result<(), Error> {
        (**self).ready().await
    }

    fn append(&self, line: Vec<u8>) -> impl Future<Output = Result<EntryId, Error>> {
        LedgerWriter::append(self, line)
    }

    async fn stopped(&self) {
        pending().await
    }

    async fn close(&self) -> Result<(), Error> {
        (**self).close().await.map(drop)
    }
}
