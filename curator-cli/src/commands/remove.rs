//! `rm`, and the checks that it shares with other commands that act on a whole tree.

use clap::Args;
use curator_recipes::{Curator, ErrorKind, ZPath, tree};
use futures::TryStreamExt;
use ledger_client::admin::LedgerOwner;
use serde_json::json;

use super::write::Condition;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::parse;

#[derive(Args)]
pub(crate) struct Rm {
    #[arg(value_parser = parse::path)]
    path: ZPath,

    /// Delete everything below it too
    #[arg(long, short, short_alias = 'R', conflicts_with = "if_version")]
    recursive: bool,

    /// Succeed if there is no such node
    #[arg(long, short)]
    force: bool,

    /// Delete even the nodes of a BookKeeper cluster or a log, which loses or leaks its ledgers
    #[arg(long)]
    despite_ledgers: bool,

    #[command(flatten)]
    condition: Condition,
}

impl Rm {
    pub(crate) async fn run(self, context: &Context) -> Result {
        if self.path.is_root() {
            return Err(Failure::usage("the root cannot be deleted; name the nodes below it"));
        }
        let zk = context.zookeeper().await?;
        self.refuse_if_ledgers_depend(&zk).await?;
        let deleted = if self.recursive {
            confirm_large(context, &zk, &self.path, "delete").await?;
            self.delete_tree(context, &zk).await
        } else {
            zk.delete(&self.path).version(self.condition.version()).once().await.map(|()| 1)
        };
        let deleted = match deleted {
            Err(error) if error.kind() == ErrorKind::NoNode && self.force => 0,
            Err(error) if error.kind() == ErrorKind::NotEmpty => {
                return Err(error.with_detail("-r deletes them too").into());
            }
            deleted => deleted?,
        };
        context.out.json_only(json!({ "path": *self.path, "deleted": deleted }))
    }

    async fn refuse_if_ledgers_depend(&self, zk: &Curator) -> Result {
        let owner = match self.recursive {
            _ if self.despite_ledgers => None,
            true => LedgerOwner::touching(zk, &self.path).await?,
            false => LedgerOwner::around(zk, &self.path).await?,
        };
        let Some((what, advice)) = owner.as_ref().map(describe) else { return Ok(()) };
        let message = format!("nothing was deleted, as that would damage {what}; {advice}");
        Err(Failure::new(Exit::Conflict, message).about(&self.path))
    }

    async fn delete_tree(&self, context: &Context, zk: &Curator) -> curator_recipes::Result<u64> {
        let progress = context.out.progress("nodes deleted", None);
        let mut deleted = tree::delete(zk, &self.path);
        while deleted.try_next().await?.is_some() {
            progress.inc(1);
        }
        Ok(progress.position())
    }
}

/// Asks for confirmation if the tree at `path` is large. `act` says what would be done to it, such
/// as "delete".
pub(super) async fn confirm_large(
    context: &Context,
    zk: &Curator,
    path: &ZPath,
    act: &str,
) -> Result {
    if context.options.yes {
        return Ok(());
    }
    let threshold = context.confirmation_threshold();
    let mut visits = zk.walk(path).into_stream();
    for _ in 0..=threshold {
        match visits.try_next().await {
            Ok(Some(_)) => {}
            Err(error) if error.kind() != ErrorKind::NoNode => return Err(error.into()),
            Ok(None) | Err(_) => return Ok(()),
        }
    }
    context.confirm(format_args!("{act} more than {threshold} nodes at {path}"))
}

/// What `owner` is, and how to remove it without losing or leaking ledgers.
pub(super) fn describe(owner: &LedgerOwner) -> (String, &'static str) {
    match owner {
        LedgerOwner::Cluster(root) => (
            format!("the BookKeeper cluster at {root}"),
            "`curatorctl cluster nuke` removes a cluster, and `curatorctl ledger delete` a ledger",
        ),
        LedgerOwner::Log(path) => (
            format!("the log at {path}"),
            "`curatorctl log delete` removes a log together with its ledgers",
        ),
        LedgerOwner::Stream(path) => (
            format!("the DistributedLog stream at {path}"),
            "DistributedLog's `dlog tool delete` removes a stream together with its ledgers",
        ),
        other => (format!("{other:?}"), "remove it with the program that made it"),
    }
}
