//! `find` and `du`.

use std::time::Duration;

use clap::Args;
use curator_recipes::tree::{self, Found};
use curator_recipes::{SessionId, Stat};
use futures::TryStreamExt;
use glob::Pattern;
use serde_json::json;

use super::read::{OptionalPath, print_long, time};
use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::refusals::Refusals;

#[derive(Args)]
pub(crate) struct Find {
    #[command(flatten)]
    target: OptionalPath,

    /// Only names that match, with *, ? and [a-z] as in a shell
    #[arg(long, value_name = "PATTERN")]
    name: Option<Pattern>,

    /// Go no more than N levels down
    #[arg(long, value_name = "N")]
    depth: Option<usize>,

    /// Only ephemeral nodes
    #[arg(long)]
    ephemeral: bool,

    /// Only the ephemeral nodes of this session
    #[arg(long, value_name = "ID", value_parser = parse::hexadecimal)]
    session: Option<i64>,

    /// Only nodes with at least N bytes of data
    #[arg(long, value_name = "N")]
    min_bytes: Option<u32>,

    /// Only nodes with at least N children
    #[arg(long, value_name = "N")]
    min_children: Option<u32>,

    /// Only nodes whose data last changed longer ago than this
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    older: Option<Duration>,

    /// Only nodes whose data has changed within this time
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    newer: Option<Duration>,

    /// Show each node's metadata, as `ls -l` does
    #[arg(long, short)]
    long: bool,
}

impl Find {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let depth = self.depth.unwrap_or(usize::MAX);
        let mut nodes = tree::find(&context.zookeeper().await?, self.target.path(), depth);
        let (tally, mut refusals) = (context.out.tally("nodes searched"), Refusals::default());
        while let Some(node) = nodes.try_next().await? {
            tally.inc(1);
            refusals.note(&context.out, node.refusal.as_ref());
            match self.long {
                _ if !self.matches(&node) => {}
                true => print_long(context, &node, "path")?,
                false => context
                    .out
                    .print(&node.path, json!({ "path": *node.path, "depth": node.depth }))?,
            }
        }
        refusals.finish()
    }

    /// Whether the node meets every condition. If an ACL hides its metadata, it fails all
    /// conditions on metadata.
    fn matches(&self, Found { path, stat, .. }: &Found) -> bool {
        let meets = |condition: &dyn Fn(&Stat) -> bool| stat.as_ref().is_some_and(condition);
        let age =
            |stat: &Stat| time(stat.mtime).and_then(|time| time.elapsed().ok()).unwrap_or_default();
        self.name.as_ref().is_none_or(|pattern| pattern.matches(path.name()))
            && (!self.ephemeral || meets(&|stat| stat.ephemeral_owner.is_some()))
            && self
                .session
                .is_none_or(|id| meets(&|stat| stat.ephemeral_owner == Some(SessionId(id))))
            && self.min_bytes.is_none_or(|least| meets(&|stat| stat.data_length >= least))
            && self.min_children.is_none_or(|least| meets(&|stat| stat.num_children >= least))
            && self.older.is_none_or(|limit| meets(&|stat| age(stat) > limit))
            && self.newer.is_none_or(|limit| meets(&|stat| age(stat) <= limit))
    }
}

#[derive(Args)]
pub(crate) struct Du {
    #[command(flatten)]
    target: OptionalPath,

    /// Print the sums of nodes down to N levels; 0 prints only the total
    #[arg(long, value_name = "N", default_value_t = 1)]
    depth: usize,
}

impl Du {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let mut sums = tree::usage(&context.zookeeper().await?, self.target.path());
        let (progress, mut refusals) =
            (context.out.progress("nodes counted", None), Refusals::default());
        while let Some(sum) = sums.try_next().await? {
            progress.inc(1);
            refusals.note(&context.out, sum.node.refusal.as_ref());
            if sum.node.depth <= self.depth {
                let json =
                    json!({ "nodes": sum.nodes, "bytes": sum.bytes, "path": *sum.node.path });
                context.out.row(&["nodes", "bytes", "path"], json)?;
            }
        }
        refusals.finish()
    }
}
