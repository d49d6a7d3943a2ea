//! `ls`, `tree`, `stat` and `get`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;
use curator_recipes::tree::{self, Found};
use curator_recipes::{Error, ErrorKind, Outcome, ZPath};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::context::Context;
use crate::failure::Result;
use crate::output::{bytes_json, time_json};
use crate::parse;
use crate::refusals::Refusals;

/// A path argument that may be left out.
#[derive(Args)]
pub(crate) struct OptionalPath {
    /// The node [default: /, or the current path of the shell]
    #[arg(value_parser = parse::path)]
    path: Option<ZPath>,
}

impl OptionalPath {
    pub(super) fn path(&self) -> ZPath {
        self.path.clone().unwrap_or_else(parse::here)
    }
}

#[derive(Args)]
pub(crate) struct Ls {
    #[command(flatten)]
    target: OptionalPath,

    /// Show each child's bytes, children, version, last change and session too
    #[arg(long, short)]
    long: bool,
}

impl Ls {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let (zk, path) = (context.zookeeper().await?, self.target.path());
        if self.long {
            let (mut nodes, mut refusals) = (tree::find(&zk, &path, 1), Refusals::default());
            while let Some(node) = nodes.try_next().await? {
                refusals.note(&context.out, node.refusal.as_ref());
                if node.depth == 1 {
                    print_long(context, &node, "name")?;
                }
            }
            return refusals.finish();
        }
        let mut names = zk.children(&path).await?.names;
        names.sort_unstable();
        names.iter().try_for_each(|name| {
            context.out.print(name, json!({ "name": name, "path": *path.child(name)? }))
        })
    }
}

/// Prints a node's metadata, and then its field `label`, which is its name or its path.
pub(super) fn print_long(context: &Context, node: &Found, label: &str) -> Result {
    let fields = node.stat.iter().flat_map(stat_fields);
    let names = [("name", node.path.name().into()), ("path", node.path.as_str().into())];
    let columns = ["data_length", "num_children", "version", "mtime", "ephemeral_owner", label];
    context.out.row(&columns, fields.chain(names).collect())
}

#[derive(Args)]
pub(crate) struct Tree {
    #[command(flatten)]
    target: OptionalPath,

    /// Go no more than N levels down
    #[arg(long, value_name = "N")]
    depth: Option<usize>,
}

impl Tree {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let walk = context.zookeeper().await?.walk(self.target.path());
        let mut visits = walk.max_depth(self.depth.unwrap_or(usize::MAX)).into_stream();
        let (tally, mut refusals) = (context.out.tally("nodes listed"), Refusals::default());
        while let Some(visit) = visits.try_next().await? {
            context.out.print(&visit.path, json!({ "path": *visit.path, "depth": visit.depth }))?;
            tally.inc(1);
            refusals.note(&context.out, visit.refusal.as_ref());
        }
        refusals.finish()
    }
}

#[derive(Args)]
pub(crate) struct Stat {
    #[arg(value_parser = parse::path)]
    path: ZPath,
}

impl Stat {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let stat = context.zookeeper().await?.exists(&self.path).await?;
        let stat = stat.ok_or_else(|| no_node(&self.path))?;
        context
            .out
            .fields([("path", self.path.as_str().into())].into_iter().chain(stat_fields(&stat)))
    }
}

/// Converts a time from a node's metadata. `None` if it lies before 1970.
pub(super) fn time(millis: i64) -> Option<SystemTime> {
    Some(UNIX_EPOCH + Duration::from_millis(millis.try_into().ok()?))
}

fn stat_fields(stat: &curator_recipes::Stat) -> [(&'static str, Value); 11] {
    let time = |millis| time(millis).map_or(Value::Null, time_json);
    [
        ("data_length", stat.data_length.into()),
        ("num_children", stat.num_children.into()),
        ("version", stat.version.into()),
        ("cversion", stat.cversion.into()),
        ("aversion", stat.aversion.into()),
        ("ctime", time(stat.ctime)),
        ("mtime", time(stat.mtime)),
        ("czxid", stat.czxid.to_string().into()),
        ("mzxid", stat.mzxid.to_string().into()),
        ("pzxid", stat.pzxid.to_string().into()),
        ("ephemeral_owner", stat.ephemeral_owner.map(|owner| owner.to_string()).into()),
    ]
}

fn no_node(path: &ZPath) -> Error {
    Error::new(ErrorKind::NoNode, Outcome::Refused).with_path(path.clone())
}

#[derive(Args)]
pub(crate) struct Get {
    #[arg(value_parser = parse::path)]
    path: ZPath,
}

impl Get {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let node = context.zookeeper().await?.get(&self.path).await?;
        context.out.document(&node.data, || {
            json!({ "path": *self.path, "data": bytes_json(&node.data), "version": node.stat.version })
        })
    }
}
