//! `ls`, `tree`, `stat` and `get`.

use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use curator_recipes::{Error, ErrorKind, Outcome, ZPath};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::{bytes_json, time_json};
use crate::parse;

#[derive(Args)]
pub(crate) struct Ls {
    #[arg(value_parser = parse::path, default_value = "/")]
    path: ZPath,
}

impl Ls {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let mut names = context.zookeeper().await?.children(&self.path).await?.names;
        names.sort_unstable();
        names.iter().try_for_each(|name| {
            context.out.print(name, json!({ "name": name, "path": *self.path.child(name)? }))
        })
    }
}

#[derive(Args)]
pub(crate) struct Tree {
    #[arg(value_parser = parse::path, default_value = "/")]
    path: ZPath,

    /// Go no more than N levels down
    #[arg(long, value_name = "N")]
    depth: Option<usize>,
}

impl Tree {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let walk = context.zookeeper().await?.walk(&self.path);
        let mut visits = walk.max_depth(self.depth.unwrap_or(usize::MAX)).into_stream();
        let (tally, mut result) = (context.out.tally("nodes listed"), Ok(()));
        while let Some(visit) = visits.try_next().await? {
            context.out.print(&visit.path, json!({ "path": *visit.path, "depth": visit.depth }))?;
            tally.inc(1);
            if let Some(refusal) = visit.refusal {
                context.out.note(refusal);
                result = Err(Failure::silent(Exit::Denied));
            }
        }
        result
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
        let time = |millis| {
            u64::try_from(millis)
                .map_or(Value::Null, |ms| time_json(UNIX_EPOCH + Duration::from_millis(ms)))
        };
        context.out.fields([
            ("path", self.path.as_str().into()),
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
        ])
    }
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
