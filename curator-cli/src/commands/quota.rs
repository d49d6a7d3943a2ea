//! `quota`.

use clap::{Args, Subcommand};
use curator_recipes::ZPath;
use curator_recipes::servers::{self, Limits, Quota};
use serde_json::{Value, json};

use super::read::OptionalPath;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::parse;

#[derive(Subcommand)]
pub(crate) enum QuotaCommand {
    /// Show the quota that covers a node, and how much of it is used
    Get {
        #[arg(value_parser = parse::path)]
        path: ZPath,
    },
    /// List the quotas in a tree
    List(Listing),
    /// Set the given limits of a tree, and keep its other limits. The servers need
    /// enforceQuota=true
    Set {
        #[arg(value_parser = parse::path)]
        path: ZPath,
        #[command(flatten)]
        limits: NewLimits,
    },
    /// Remove all limits of a tree
    Rm {
        #[arg(value_parser = parse::path)]
        path: ZPath,
    },
}

#[derive(Args)]
pub(crate) struct Listing {
    #[command(flatten)]
    target: OptionalPath,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub(crate) struct NewLimits {
    /// Have the servers log a warning above N nodes
    #[arg(long, value_name = "N")]
    soft_nodes: Option<u64>,
    /// Have the servers log a warning above N bytes of data
    #[arg(long, value_name = "N")]
    soft_bytes: Option<u64>,
    /// Have the servers refuse writes above N nodes
    #[arg(long, value_name = "N")]
    hard_nodes: Option<u64>,
    /// Have the servers refuse writes above N bytes of data
    #[arg(long, value_name = "N")]
    hard_bytes: Option<u64>,
}

impl QuotaCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let zk = context.zookeeper().await?;
        let none = |path, why| Failure::new(Exit::NotFound, why).about(path);
        match self {
            Self::Get { path } => {
                let quota = servers::quota_of(&zk, &path).await?;
                context.out.fields(fields(quota.ok_or_else(|| none(path, "no quota covers it"))?))
            }
            Self::List(Listing { target }) => {
                servers::quotas(&zk, target.path()).await?.into_iter().try_for_each(|quota| {
                    let fields = fields(quota);
                    let columns = fields.each_ref().map(|(name, _)| *name);
                    context.out.row(&columns, fields.into_iter().collect())
                })
            }
            Self::Set {
                path,
                limits: NewLimits { soft_nodes, soft_bytes, hard_nodes, hard_bytes },
            } => {
                let limits =
                    Limits { nodes: soft_nodes, bytes: soft_bytes, hard_nodes, hard_bytes };
                servers::set_quota(&zk, &path, limits).await?;
                context.out.json_only(json!({ "path": *path }))
            }
            Self::Rm { path } => match servers::remove_quota(&zk, &path).await? {
                true => context.out.json_only(json!({ "path": *path })),
                false => Err(none(path, "it has no quota of its own")),
            },
        }
    }
}

fn fields(Quota { path, limits, nodes, bytes, .. }: Quota) -> [(&'static str, Value); 7] {
    [
        ("path", path.as_str().into()),
        ("nodes", nodes.into()),
        ("soft_nodes", limits.nodes.into()),
        ("hard_nodes", limits.hard_nodes.into()),
        ("bytes", bytes.into()),
        ("soft_bytes", limits.bytes.into()),
        ("hard_bytes", limits.hard_bytes.into()),
    ]
}
