//! `export`, `import`, `cp` and `diff`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use curator_recipes::tree::{self, Action, Contents, Difference, Plan};
use curator_recipes::{Curator, ZPath};
use futures::TryStreamExt;
use ledger_client::admin::LedgerOwner;
use serde_json::json;
use tempfile::NamedTempFile;

use super::remove::describe;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result, fail_on_closed_pipe};
use crate::parse;

#[derive(Args)]
pub(crate) struct Export {
    #[arg(value_parser = parse::path)]
    path: ZPath,

    /// Write to this file instead of stdout. Only its owner can read it. An existing file is
    /// replaced only once the export is complete
    #[arg(long)]
    file: Option<PathBuf>,
}

impl Export {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let mut lines = tree::export(&context.zookeeper().await?, &self.path);
        let Some(file) = self.file.filter(|file| file != Path::new("-")) else {
            let tally = context.out.tally("lines exported");
            while let Some(line) = lines.try_next().await? {
                context.out.verbatim(&line)?;
                tally.inc(1);
            }
            return Ok(());
        };
        let failed = |error: io::Error| Failure::from(error).about(file.display());
        // The export is renamed over the file, which would destroy a device, a pipe or a link.
        if file.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Failure::usage("it is not a regular file; redirect stdout instead")
                .about(file.display()));
        }
        let folder = file.parent().unwrap_or(Path::new("."));
        let mut draft = BufWriter::new(NamedTempFile::new_in(folder).map_err(failed)?);
        let progress = context.out.progress("lines exported", None);
        while let Some(line) = lines.try_next().await? {
            writeln!(draft, "{line}").map_err(failed)?;
            progress.inc(1);
        }
        let draft = draft.into_inner().map_err(|error| failed(error.into_error()))?;
        draft.as_file().sync_all().map_err(failed)?;
        draft.persist(&file).map(drop).map_err(|error| failed(error.error))
    }
}

/// What `import` and `cp` have in common.
#[derive(Args)]
struct WriteOptions {
    /// Print what would be done, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,

    /// Replace the data and ACLs of nodes that differ. An ACL is never made more permissive
    #[arg(long)]
    overwrite: bool,

    /// Copy or overwrite even the nodes of a BookKeeper cluster or a log, which can lose records
    #[arg(long)]
    despite_ledgers: bool,
}

impl WriteOptions {
    async fn import(&self, zk: &Curator, path: &ZPath) -> Result<tree::Import> {
        let import = tree::Import::new(zk, path)?;
        if !self.overwrite {
            return Ok(import);
        }
        self.refuse_if_ledgers_depend(zk, path, "older metadata would hide the newer records of")
            .await?;
        Ok(import.overwrite())
    }

    /// Fails if the tree at `path` holds the metadata of ledgers. `harm` says what would go wrong,
    /// and the message adds the name of the cluster or log after it.
    async fn refuse_if_ledgers_depend(&self, zk: &Curator, path: &ZPath, harm: &str) -> Result {
        if !self.despite_ledgers
            && let Some(owner) = LedgerOwner::touching(zk, path).await?
        {
            let message = format!("nothing was changed, as {harm} {}", describe(&owner).0);
            return Err(Failure::new(Exit::Conflict, message).about(path));
        }
        Ok(())
    }

    async fn finish(&self, context: &Context, path: &ZPath, mut plan: Plan<File>) -> Result {
        let [created, overwritten, kept, conflicts] =
            [Action::Create, Action::Overwrite, Action::Keep, Action::Conflict]
                .map(|action| plan.count(action));
        let checked = plan.check().map_err(|error| match conflicts {
            1.. if !self.overwrite => error.with_detail(format!(
                "--dry-run lists all conflicts ({conflicts}), and --overwrite replaces nodes that differ"
            )),
            _ => error,
        });
        for parent in plan.counters_left_behind() {
            context.out.note(format_args!(
                "{parent}: its children's sequence numbers are too high to catch up with, so new \
                 sequential children will sort before them; empty a queue before you move it"
            ));
        }
        if self.dry_run {
            for step in plan.actions()? {
                let (path, action) = match step? {
                    (_, Action::Keep) => continue,
                    (path, Action::Create) => (path, "create"),
                    (path, Action::Overwrite) => (path, "overwrite"),
                    (path, Action::Skip) => (path, "skip"),
                    (path, Action::Conflict) => (path, "conflict"),
                };
                let json = json!({ "action": action, "path": *path });
                context.out.row(&["action", "path"], json).map_err(fail_on_closed_pipe)?;
            }
            return Ok(checked?);
        }
        checked?;
        let skipped = plan.count(Action::Skip);
        let total = created + overwritten + kept + skipped;
        let progress = context.out.progress("nodes", Some(total as u64));
        plan.apply(|done| progress.set_position(done as u64)).await?;
        context.out.print(
            format_args!("{created} created, {overwritten} overwritten, {kept} unchanged"),
            json!({ "path": **path, "created": created, "overwritten": overwritten, "unchanged": kept }),
        )?;
        if skipped == 0 {
            return Ok(());
        }
        let message = format!(
            "the rest is done, but nodes that may not be read were left as they are ({skipped}); \
             --dry-run lists them"
        );
        Err(Failure::new(Exit::Denied, message))
    }
}

#[derive(Args)]
pub(crate) struct Import {
    /// Where the top of the exported tree goes
    #[arg(value_parser = parse::path)]
    path: ZPath,

    /// Read this file in place of stdin
    #[arg(long, default_value = "-", hide_default_value = true)]
    file: PathBuf,

    #[command(flatten)]
    options: WriteOptions,
}

impl Import {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let zk = context.zookeeper().await?;
        let file = private_copy(context, &self.file)?;
        let plan = self.options.import(&zk, &self.path).await?.plan(file).await?;
        self.options.finish(context, &self.path, plan).await
    }
}

/// Copies `file`, or stdin for `-`, to a temporary file. An import reads its input several times,
/// and no other process can change the copy in between.
fn private_copy(context: &Context, file: &Path) -> Result<File> {
    let mut copy = unnamed_file()?;
    let copied = if file != "-" {
        let mut opened =
            File::open(file).map_err(|error| Failure::usage(error).about(file.display()))?;
        io::copy(&mut opened, &mut copy)
    } else if io::stdin().is_terminal() {
        return Err(Failure::usage("give an export on stdin, or --file FILE"));
    } else {
        context.claim_stdin()?;
        io::copy(&mut io::stdin(), &mut copy)
    };
    copied.and_then(|_| copy.rewind()).map_err(|error| {
        Failure::from(error).about("cannot copy the export to a file in TMPDIR")
    })?;
    Ok(copy)
}

/// A temporary file that is deleted when it is closed, even if the process is killed.
fn unnamed_file() -> Result<File> {
    tempfile::tempfile().map_err(|error| Failure::from(error).about("cannot make a file in TMPDIR"))
}

/// The client for the second path of `cp` or `diff`: that of `--to`, or else that of `--connect`.
async fn other_side(context: &Context, hosts: Option<&str>) -> Result<Curator> {
    context.zookeeper_at(hosts.map_or_else(|| context.hosts(), Ok)?).await
}

#[derive(Args)]
pub(crate) struct Cp {
    #[arg(value_parser = parse::path)]
    source: ZPath,

    /// The path of the copy itself, not of its parent
    #[arg(value_parser = parse::path)]
    destination: ZPath,

    /// Copy everything below it too
    #[arg(long, short, short_alias = 'R')]
    recursive: bool,

    /// The ZooKeeper servers of DESTINATION, if they differ from --connect. The same credentials
    /// are used
    #[arg(long, value_name = "HOSTS")]
    to: Option<String>,

    #[command(flatten)]
    options: WriteOptions,
}

impl Cp {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let (from, to) =
            (context.zookeeper().await?, other_side(context, self.to.as_deref()).await?);
        if !self.recursive && !from.children(&self.source).await?.names.is_empty() {
            return Err(Failure::usage("it has children; -r copies them too").about(&self.source));
        }
        let harm = "the copy would share the ledgers of";
        self.options.refuse_if_ledgers_depend(&from, &self.source, harm).await?;
        let import = self.options.import(&to, &self.destination).await?;
        let plan = import.plan_copy(&from, &self.source, unnamed_file()?).await?;
        self.options.finish(context, &self.destination, plan).await
    }
}

#[derive(Args)]
pub(crate) struct Diff {
    #[arg(value_parser = parse::path)]
    first: ZPath,

    /// The second tree [default with --to: the same path as FIRST]
    #[arg(value_parser = parse::path, required_unless_present_any = ["to", "file"])]
    second: Option<ZPath>,

    /// The ZooKeeper servers of SECOND, if they differ from --connect. The same credentials are
    /// used
    #[arg(long, value_name = "HOSTS")]
    to: Option<String>,

    /// Take the second tree from this export, or from stdin if it is -
    #[arg(long, conflicts_with_all = ["second", "to"])]
    file: Option<PathBuf>,
}

impl Diff {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let first = Contents::of(&context.zookeeper().await?, &self.first);
        let second_top = self.second.as_ref().unwrap_or(&self.first);
        let second = match &self.file {
            Some(file) => Contents::of_export(BufReader::new(private_copy(context, file)?)),
            None => Contents::of(&other_side(context, self.to.as_deref()).await?, second_top),
        };
        let (mut differences, mut result) = (tree::diff(first, second), Ok(()));
        while let Some((path, difference)) = differences.try_next().await? {
            let (kind, top) = match difference {
                Difference::OnlyInFirst => ("only-first", &self.first),
                Difference::OnlyInSecond => ("only-second", second_top),
                Difference::Data => ("data", &self.first),
                Difference::Acl => ("acl", &self.first),
                Difference::HiddenAcl => ("acl-hidden", &self.first),
            };
            let json = json!({ "difference": kind, "path": *top.join(&path) });
            // A closed pipe must not give exit code 0, which would say that the trees are equal.
            context.out.row(&["difference", "path"], json).map_err(fail_on_closed_pipe)?;
            result = Err(Failure::silent(Exit::Conflict));
        }
        result
    }
}
