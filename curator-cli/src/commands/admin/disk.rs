//! `disk`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use ledger_client::admin::Admin;
use ledger_client::admin::disk::{
    BookieConfig, Check, Content, FileKind, Files, Formatted, LedgerIndex, LogMark, Record,
    Records, Usage,
};
use ledger_client::{BookieId, EntryId, LedgerId};
use serde_json::{Value, json};

use super::{safety, with_bar};
use crate::context::Context;
use crate::failure::Result;
use crate::output::{bytes_json, plain};

#[derive(Subcommand)]
pub(crate) enum Disk {
    /// List the files in a bookie's directories: kind, bytes, path
    Files {
        #[arg(required = true, value_name = "DIR")]
        directories: Vec<PathBuf>,
        /// Only those of this kind
        #[arg(long, ignore_case = true)]
        kind: Option<Kind>,
    },
    /// Show how far each journal is flushed: journal file, offset, the mark's file
    LastMark {
        /// The ledger directories
        #[arg(required = true, value_name = "DIR")]
        directories: Vec<PathBuf>,
    },
    /// Print a journal's records: offset, bytes, ledger, kind, entry, confirmed, digest
    Journal(Scan),
    /// Print an entry log's records, as `journal` does
    Log(Scan),
    /// Show how many bytes each ledger has in an entry log
    LogMetadata { file: PathBuf },
    /// Print where each entry of a ledger is stored: entry, entry log, position
    Index {
        /// An .idx file, or with --ledger an index or ledger directory
        path: PathBuf,
        /// The ledger to look for in the directory
        #[arg(long, value_name = "ID")]
        ledger: Option<LedgerId>,
        /// Show the index's header instead
        #[arg(long)]
        header: bool,
    },
    /// Erase a stopped bookie that no ledger names, and delete its cookie
    Format {
        #[command(flatten)]
        bookie: Local,
        /// Erase it even if ledgers name it, or its directories belong to another bookie. This can
        /// lose data
        #[arg(long)]
        force: bool,
    },
    /// Check that a bookie can start as a new one
    Init(Local),
    /// Rewrite a stopped bookie's cookies for a new id, or for added directories
    UpdateCookie {
        #[command(flatten)]
        bookie: Local,
        /// Change the id even if ledgers name the old one. Then start the bookie and run
        /// `bookie rename` at once
        #[arg(long)]
        force: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    Journal,
    Log,
    Index,
    Mark,
    Cookie,
}

impl Kind {
    pub(super) fn of(kind: FileKind) -> Self {
        match kind {
            FileKind::Journal => Self::Journal,
            FileKind::EntryLog => Self::Log,
            FileKind::Index => Self::Index,
            FileKind::Mark => Self::Mark,
            FileKind::Cookie => Self::Cookie,
        }
    }

    pub(super) fn json(self) -> Value {
        self.to_possible_value().map(|value| value.get_name().to_owned()).into()
    }
}

#[derive(Args)]
pub(crate) struct Scan {
    file: PathBuf,
    /// Only this ledger's records
    #[arg(long, value_name = "ID")]
    ledger: Option<LedgerId>,
    /// Only this entry
    #[arg(long, value_name = "ENTRY", requires = "ledger")]
    entry: Option<EntryId>,
    /// Only the records that include this byte, or come after it
    #[arg(long, value_name = "OFFSET", default_value_t = 0)]
    from: u64,
    /// Stop at the first record that starts after this byte
    #[arg(long, value_name = "OFFSET")]
    to: Option<u64>,
    /// Add each entry's payload
    #[arg(long)]
    data: bool,
}

/// A bookie on this host.
#[derive(Args)]
pub(crate) struct Local {
    /// The bookie's configuration file. If it names a cluster, that is used instead of --ledger-uri
    #[arg(long, value_name = "FILE")]
    conf: PathBuf,
    /// The bookie's id, if the file has neither bookieId nor advertisedAddress
    #[arg(long, value_name = "ID")]
    bookie: Option<BookieId>,
}

impl Disk {
    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Files { directories, kind } => files(context, &directories, kind),
            Self::LastMark { directories } => marks(context, &directories),
            Self::Journal(scan) => scan.print(context, Records::of_journal(&scan.file)?),
            Self::Log(scan) => scan.print(context, Records::of_entry_log(&scan.file)?),
            Self::LogMetadata { file } => usage(context, Usage::of_entry_log(file)?),
            Self::Index { mut path, ledger, header } => {
                if let Some(ledger) = ledger {
                    path = LedgerIndex::path(path, ledger)?;
                }
                index(context, LedgerIndex::open(path)?, header)
            }
            Self::Format { bookie, force } => format(context, bookie, force).await,
            Self::Init(bookie) => {
                let (config, admin) = bookie.connect(context).await?;
                with_bar(admin, context).check_new_bookie(&config).await?;
                context.out.json_only(json!({ "ready": config.bookie().as_str() }))
            }
            Self::UpdateCookie { bookie, force } => update_cookie(context, bookie, force).await,
        }
    }
}

impl Local {
    async fn connect(self, context: &Context) -> Result<(BookieConfig, Admin)> {
        let config = BookieConfig::read(self.conf, self.bookie)?;
        let uri = config.cluster().cloned().map_or_else(|| context.ledger_uri(), Ok)?;
        Ok((config, context.ledgers_at(&uri).await?.admin()))
    }
}

async fn format(context: &Context, bookie: Local, force: bool) -> Result {
    let (config, admin) = bookie.connect(context).await?;
    let places: Vec<_> = config.directories().map(|path| path.display().to_string()).collect();
    let (bookie, regardless) =
        (config.bookie(), if force { ", even if ledgers still need it" } else { "" });
    context
        .confirm(format_args!("erase the data of {bookie} in {}{regardless}", places.join(", ")))?;
    let formatted = with_bar(admin, context).format_bookie(&config, safety(force)).await?;
    if formatted == Formatted::StillNamed {
        context.out.note(format_args!(
            "ledgers may still name {bookie}, so it will not start before `curatorctl bookie \
             decommission {bookie}` has succeeded"
        ));
    }
    let can_start = formatted == Formatted::New;
    context.out.json_only(json!({ "formatted": bookie.as_str(), "can_start": can_start }))
}

async fn update_cookie(context: &Context, bookie: Local, force: bool) -> Result {
    let (config, admin) = bookie.connect(context).await?;
    let bookie = config.bookie();
    if force {
        context.confirm(format_args!(
            "give the bookie the id {bookie}, even if ledgers name its old id"
        ))?;
    }
    let old = with_bar(admin, context).update_bookie_cookies(&config, safety(force)).await?;
    if let Some(old) = old.as_ref().map(|old| &old.bookie).filter(|old| force && *old != bookie) {
        context.out.note(format_args!(
            "start the bookie and run `curatorctl bookie rename {old} {bookie}` at once, or it \
             will erase its ledgers"
        ));
    }
    context.out.fields([("bookie", bookie.as_str().into()), ("changed", old.is_some().into())])
}

fn files(context: &Context, directories: &[PathBuf], only: Option<Kind>) -> Result {
    for directory in directories {
        for file in Files::of(directory)? {
            let file = file?;
            let (kind, path) = (Kind::of(file.kind), file.path.display().to_string());
            if only.is_none_or(|only| only == kind) {
                let row = json!({ "kind": kind.json(), "size": file.size, "path": path });
                context.out.row(&["kind", "size", "path"], row)?;
            }
        }
    }
    Ok(())
}

pub(super) fn mark_json(mark: LogMark) -> Value {
    json!({ "journal": format!("{:x}.txn", mark.journal), "offset": mark.offset })
}

fn marks(context: &Context, directories: &[PathBuf]) -> Result {
    for directory in directories {
        for (path, mark) in LogMark::all_in(directory)? {
            let mut row = mark_json(mark);
            row["path"] = path.display().to_string().into();
            context.out.row(&["journal", "offset", "path"], row)?;
        }
    }
    Ok(())
}

impl Scan {
    fn print(&self, context: &Context, records: Records) -> Result {
        for record in records {
            let record = record?;
            if self.to.is_some_and(|to| record.offset > to) {
                break;
            }
            let entry =
                if let Content::Entry { id, .. } = record.content { Some(id) } else { None };
            if record.offset + 4 + record.size > self.from
                && self.ledger.is_none_or(|ledger| ledger == record.ledger)
                && (self.entry.is_none() || self.entry == entry)
            {
                self.print_one(context, record)?;
            }
        }
        Ok(())
    }

    fn print_one(&self, context: &Context, record: Record) -> Result {
        const COLUMNS: [&str; 7] =
            ["offset", "size", "ledger", "kind", "entry", "confirmed", "digest"];
        let (kind, entry, confirmed, digest, data) = match record.content {
            Content::Entry { id, confirmed, check, data } => {
                let digest = match check {
                    Check::Passed(digest) => format!("{digest:?}").to_lowercase(),
                    Check::Failed => "mismatch".into(),
                    Check::Unknown => "unknown".into(),
                };
                ("entry", Some(id), confirmed, Some(digest), Some(data))
            }
            Content::Key => ("key", None, None, None, None),
            Content::Fence => ("fence", None, None, None, None),
            Content::Confirmed(confirmed) => ("confirmed", None, confirmed, None, None),
        };
        let mut row = json!({
            "offset": record.offset, "size": record.size, "ledger": record.ledger.0, "kind": kind,
            "entry": entry.map(|id| id.0), "confirmed": confirmed.map(|id| id.0), "digest": digest,
        });
        let Some(data) = data.filter(|_| self.data) else { return context.out.row(&COLUMNS, row) };
        let cells = COLUMNS.map(|name| plain(&row[name]) + "\t").concat();
        context.out.line(&[cells.as_bytes(), &data[..]].concat(), || {
            row["data"] = bytes_json(&data);
            row
        })
    }
}

fn usage(context: &Context, usage: Usage) -> Result {
    for (ledger, size) in usage.ledgers {
        let row = json!({ "ledger": ledger.0, "size": size, "from_map": usage.is_from_map });
        context.out.row(&["ledger", "size"], row)?;
    }
    usage.flaw.map_or(Ok(()), |flaw| Err(flaw.into()))
}

fn index(context: &Context, mut index: LedgerIndex, header: bool) -> Result {
    if header {
        let confirmed = index.confirmed.map(|id| id.0);
        return context
            .out
            .fields([("fenced", index.is_fenced.into()), ("confirmed", confirmed.into())]);
    }
    index.try_for_each(|location| {
        let location = location?;
        let log = format!("{:x}.log", location.log);
        let row = json!({ "entry": location.entry.0, "log": log, "position": location.position });
        context.out.row(&["entry", "log", "position"], row)
    })
}
