//! `cluster`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use futures::TryStreamExt;
use ledger_client::admin::{Admin, AuditCheck, OpenNode, Root};
use ledger_client::{BookieId, LedgerId, Quorum};
use serde_json::json;

use super::damage::{Repair, Verify};
use super::{bar, print_ledgers, print_test, safety, with_bar};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::time_json;
use crate::parse;

/// No znode is larger under ZooKeeper's default settings.
const MAX_RECORD_BYTES: u64 = 1 << 20;

#[derive(Subcommand)]
pub(crate) enum Cluster {
    /// Create a cluster, with the ledger layout that the URI's scheme names, and print its instance
    /// id
    Init,
    /// Delete all ledgers and cookies, and print the new instance id
    Format(InstanceCheck),
    /// Remove the cluster and its root
    Nuke(InstanceCheck),
    /// Print the instance id
    #[command(alias = "instance-id")]
    Id,
    /// Count the bookies, and show the state of autorecovery
    Info,
    /// Write a ledger, read it back and delete it
    Test {
        /// How many bookies the entries are spread over
        #[arg(long, value_name = "N", default_value_t = 3)]
        ensemble: usize,
        /// How many copies of each entry are written [default: 2, or the ensemble if that is
        /// smaller]
        #[arg(long, value_name = "N")]
        write_quorum: Option<usize>,
        /// How many copies an append waits for [default: the write quorum]
        #[arg(long, value_name = "N")]
        ack_quorum: Option<usize>,
        /// How many entries
        #[arg(long, value_name = "N", default_value = "1000")]
        entries: NonZeroU64,
    },
    /// List all ledgers, each with its state, quorum and bookies
    Ledgers,
    /// Report the entries and log positions that have too few copies or are lost. This changes
    /// nothing
    Verify(Verify),
    /// Copy the entries that are missing from a bookie, from the bookies that have them
    Repair(Repair),
    /// List the nodes of the cluster and its logs whose ACL allows more than that of the node above
    /// them
    OpenNodes,
    /// Restrict the nodes that `open-nodes` lists: remove their permissions for anyone, and give
    /// them the ACL of the node above
    CloseNodes,
    /// Save a ledger's metadata, password included, to a new file
    ExportLedger { ledger: LedgerId, file: PathBuf },
    /// Restore a ledger's metadata from a file that `export-ledger` saved
    RestoreLedger {
        ledger: LedgerId,
        file: PathBuf,
        /// Overwrite the ledger's present metadata. This can lose data
        #[arg(long)]
        force: bool,
    },
    /// List the ledgers that the auditor has marked for repair, with their missing bookies and the
    /// worker that is repairing them
    UnderReplicated {
        /// Only those that miss this bookie
        #[arg(long, value_name = "BOOKIE")]
        missing: Option<BookieId>,
        /// Only those that a worker is repairing now
        #[arg(long)]
        in_repair: bool,
    },
    /// Print the elected auditor
    Auditor,
    /// Have the auditor look for lost bookies now
    Audit,
    /// Have the next auditor that starts run these periodic checks at once
    ForceChecks {
        #[arg(required = true, ignore_case = true, value_name = "CHECK")]
        checks: Vec<Check>,
    },
    /// Show whether autorecovery is enabled, or switch it
    Autorecovery {
        #[arg(ignore_case = true, default_value = "status")]
        action: Switch,
    },
    /// Show how long the auditor waits for a lost bookie, or set it
    RecoveryDelay {
        #[arg(value_name = "D", value_parser = parse::duration)]
        delay: Option<Duration>,
    },
}

#[derive(Args)]
pub(crate) struct InstanceCheck {
    /// Refuse unless the cluster has this instance id
    #[arg(long, value_name = "ID")]
    instance_id: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Check {
    Ledgers,
    Placement,
    Replicas,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Switch {
    Status,
    Enable,
    Disable,
}

impl Cluster {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let connect = async || context.ledgers().await.map(|ledgers| ledgers.admin());
        let print_id = |id: String| context.out.print(&id, json!({ "instance_id": id }));
        match self {
            Self::Init => {
                let layout = context.ledger_uri()?.layout.unwrap_or_default();
                print_id(root(context).await?.init(layout).await?)
            }
            Self::Format(check) => {
                let (root, id) =
                    check.confirm(context, "delete every ledger and cookie of").await?;
                let id = root.format(id.as_deref(), context.ledger_uri()?.layout).await?;
                print_id(id)
            }
            Self::Nuke(check) => {
                let (root, id) = check.confirm(context, "remove, with every ledger,").await?;
                root.nuke(id.as_deref()).await?;
                context.out.json_only(json!({ "removed": root.path() }))
            }
            Self::Id => {
                let id = root(context).await?.instance_id().await?;
                print_id(id.ok_or(Failure::new(Exit::NotFound, "the cluster has no instance id"))?)
            }
            Self::Info => info(context, connect().await?).await,
            Self::Test { ensemble, write_quorum, ack_quorum, entries } => {
                let write = write_quorum.unwrap_or(ensemble.min(2));
                let quorum = Quorum::new(ensemble, write, ack_quorum.unwrap_or(write))?;
                let report =
                    with_bar(connect().await?, context).simple_test(quorum, entries.get()).await?;
                print_test(context, report)
            }
            Self::Ledgers => {
                print_ledgers(context, with_bar(connect().await?, context).ledgers()).await
            }
            Self::Verify(command) => command.run(context).await,
            Self::Repair(command) => command.run(context).await,
            Self::OpenNodes => open_nodes(context, connect().await?).await,
            Self::CloseNodes => {
                let admin = connect().await?;
                context.confirm(
                    "restrict each open node to the users who may use the node above it",
                )?;
                let closed = with_bar(admin, context).close_nodes().await?;
                context.out.fields([("closed", closed.into())])
            }
            Self::ExportLedger { ledger, file } => {
                let record = connect().await?.export_metadata(ledger).await?;
                let created = File::options().write(true).create_new(true).mode(0o600).open(&file);
                let saved =
                    created.and_then(|mut file| file.write_all(&record).and(file.sync_all()));
                saved.map_err(|error| Failure::from(error).about(file.display()))?;
                context.out.json_only(json!({ "exported": ledger.0 }))
            }
            Self::RestoreLedger { ledger, file, force } => {
                let record = read_record(&file)
                    .map_err(|error| Failure::usage(error).about(file.display()))?;
                let admin = connect().await?;
                if force {
                    context.confirm(format_args!("overwrite the metadata of ledger {ledger}"))?;
                }
                admin.restore_metadata(ledger, &record, safety(force)).await?;
                context.out.json_only(json!({ "restored": ledger.0 }))
            }
            Self::UnderReplicated { missing, in_repair } => {
                under_replicated(context, connect().await?, missing, in_repair).await
            }
            Self::Auditor => {
                let auditor = connect().await?.auditor().await?;
                let auditor =
                    auditor.ok_or(Failure::new(Exit::NotFound, "no auditor is elected"))?;
                context.out.print(&auditor, json!({ "auditor": auditor.as_str() }))
            }
            Self::Audit => {
                connect().await?.trigger_audit().await?;
                context.out.json_only(json!({ "triggered": true }))
            }
            Self::ForceChecks { checks } => {
                let admin = connect().await?;
                for check in &checks {
                    admin.force_audit_check(check.into()).await?;
                }
                context.out.json_only(json!({ "forced": checks.len() }))
            }
            Self::Autorecovery { action } => {
                let admin = connect().await?;
                match action {
                    Switch::Status => {}
                    Switch::Enable => admin.enable_autorecovery().await?,
                    Switch::Disable => admin.disable_autorecovery().await?,
                }
                let enabled = admin.is_autorecovery_enabled().await?;
                context.out.print(
                    if enabled { "enabled" } else { "disabled" },
                    json!({ "enabled": enabled }),
                )
            }
            Self::RecoveryDelay { delay } => {
                let admin = connect().await?;
                if let Some(delay) = delay {
                    admin.set_lost_bookie_delay(delay).await?;
                }
                let seconds = admin.lost_bookie_delay().await?.map(|delay| delay.as_secs());
                let text = seconds.map_or("not set".into(), |seconds| format!("{seconds}s"));
                context.out.print(text, json!({ "seconds": seconds }))
            }
        }
    }
}

impl InstanceCheck {
    /// Asks the user to confirm `act`. Returns the cluster's root, set up to show progress, and the
    /// instance id that the user has agreed to.
    async fn confirm(self, context: &Context, act: &str) -> Result<(Root, Option<String>)> {
        let root = root(context).await?;
        let present = root.instance_id().await?;
        let (id, uri) = (self.instance_id.or(present), context.ledger_uri()?);
        let name = id.as_deref().unwrap_or("with no instance id");
        context.confirm(format_args!("{act} the cluster {name} at {}{}", uri.hosts, uri.root))?;
        Ok((root.on_progress(bar(context)), id))
    }
}

impl From<&Check> for AuditCheck {
    fn from(check: &Check) -> Self {
        match check {
            Check::Ledgers => Self::AllLedgers,
            Check::Placement => Self::Placement,
            Check::Replicas => Self::Replicas,
        }
    }
}

async fn root(context: &Context) -> Result<Root> {
    let uri = context.ledger_uri()?;
    Ok(Root::new(&context.connect(&uri.hosts).await?, &uri.root)?)
}

fn read_record(file: &Path) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    if File::open(file)?.take(MAX_RECORD_BYTES + 1).read_to_end(&mut record)? as u64
        > MAX_RECORD_BYTES
    {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(record)
}

async fn info(context: &Context, admin: Admin) -> Result {
    let info = admin.info().await?;
    context.out.fields([
        ("instance_id", info.instance_id.into()),
        ("layout", format!("{:?}", info.layout).to_lowercase().into()),
        ("writable_bookies", info.writable.into()),
        ("read_only_bookies", info.read_only.into()),
        ("stopped_bookies", info.stopped.into()),
        ("autorecovery_enabled", info.is_autorecovery_enabled.into()),
        ("auditor", info.auditor.as_ref().map(BookieId::as_str).into()),
        ("under_replicated", info.is_under_replicated.into()),
    ])
}

async fn open_nodes(context: &Context, admin: Admin) -> Result {
    let mut nodes = admin.open_nodes();
    while let Some(OpenNode { path, above, can_be_closed, .. }) = nodes.try_next().await? {
        context.out.print(
            format_args!("{path}\t{above}\t{}", if can_be_closed { "closable" } else { "review" }),
            json!({ "path": *path, "above": *above, "can_be_closed": can_be_closed }),
        )?;
    }
    Ok(())
}

async fn under_replicated(
    context: &Context,
    admin: Admin,
    only: Option<BookieId>,
    in_repair: bool,
) -> Result {
    let mut marks = admin.under_replicated();
    while let Some(mark) = marks.try_next().await? {
        if only.as_ref().is_some_and(|bookie| !mark.missing.contains(bookie))
            || in_repair && mark.worker.is_none()
        {
            continue;
        }
        let missing: Vec<_> = mark.missing.iter().map(BookieId::as_str).collect();
        context.out.print(
            format_args!(
                "{}\t{}\t{}",
                mark.ledger,
                missing.join(","),
                mark.worker.as_deref().unwrap_or("-")
            ),
            json!({
                "ledger": mark.ledger.0,
                "missing": missing,
                "since": mark.since.map(time_json),
                "worker": mark.worker,
            }),
        )?;
    }
    Ok(())
}
