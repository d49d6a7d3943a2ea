//! `set` and `create`.

use std::time::Duration;

use clap::Args;
use curator_recipes::{CreateMode, ErrorKind, Version, ZPath};
use serde_json::json;

use super::acl;
use crate::context::{Context, Origin};
use crate::data::Data;
use crate::failure::{Failure, Result};
use crate::parse;

#[derive(Args)]
pub(crate) struct Condition {
    /// Fail unless this is the current version
    #[arg(long, value_name = "N")]
    if_version: Option<i32>,
}

impl Condition {
    pub(crate) fn version(&self) -> Version {
        self.if_version.map_or(Version::Any, Version::Exactly)
    }
}

#[derive(Args)]
pub(crate) struct Set {
    #[arg(value_parser = parse::path)]
    path: ZPath,
    #[command(flatten)]
    pub(super) data: Data,
    #[command(flatten)]
    condition: Condition,
}

impl Set {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let missing = || Failure::usage("give DATA, - for stdin, or --file FILE");
        let data = self.data.read(context)?.ok_or_else(missing)?;
        let set = context.zookeeper().await?.set(&self.path, data);
        let stat = set.version(self.condition.version()).once().await?;
        context.out.json_only(json!({ "path": *self.path, "version": stat.version }))
    }
}

#[derive(Args)]
pub(crate) struct Create {
    path: String,
    #[command(flatten)]
    pub(super) data: Data,

    /// Create missing ancestors too
    #[arg(long, short)]
    parents: bool,

    /// If the node exists, replace its data
    #[arg(long, conflicts_with = "sequential")]
    or_set: bool,

    /// Append a sequence number to the name. If PATH ends in a slash, the number is the whole name
    #[arg(long, short)]
    sequential: bool,

    /// Delete the node when the shell's session ends
    #[arg(long, conflicts_with_all = ["container", "ttl", "or_set"])]
    ephemeral: bool,

    /// Let the server delete the node after its last child
    #[arg(long, conflicts_with_all = ["sequential", "ttl"])]
    container: bool,

    /// Let the server delete the node once it is childless and unchanged for this long
    #[arg(long, value_name = "D", value_parser = parse::duration)]
    ttl: Option<Duration>,

    /// The node's access control list, as for `acl set` [default: world:anyone:cdrwa]
    #[arg(long, value_name = "ENTRY")]
    acl: Vec<String>,
}

impl Create {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let path = parse::path(&self.path)?;
        let is_nameless = self.sequential && self.path.ends_with('/') && !path.is_root();
        let path = if is_nameless { format!("{path}/") } else { path.to_string() };
        if self.ephemeral && context.origin == Origin::Arguments {
            return Err(Failure::usage(
                "an ephemeral node would end with this command; create it in `curatorctl shell`",
            ));
        }
        let mode = match (self.sequential, self.ttl) {
            (false, _) if self.ephemeral => CreateMode::Ephemeral,
            (true, _) if self.ephemeral => CreateMode::EphemeralSequential,
            _ if self.container => CreateMode::Container,
            (false, None) => CreateMode::Persistent,
            (true, None) => CreateMode::PersistentSequential,
            (false, Some(ttl)) => CreateMode::PersistentWithTtl(ttl),
            (true, Some(ttl)) => CreateMode::PersistentSequentialWithTtl(ttl),
        };
        let (acl, data) = (acl::parse(&self.acl)?, self.data.read(context)?.unwrap_or_default());
        let mut create = context.zookeeper().await?.create(path).data(data).mode(mode).once();
        if !acl.is_empty() {
            create = create.acl(acl);
        }
        if self.parents {
            create = create.with_parents();
        }
        if self.or_set {
            create = create.or_set();
        }
        let created = create.await.map_err(|error| match error.kind() {
            ErrorKind::NoNode if !self.parents => {
                error.with_detail("its parent is missing; --parents makes it")
            }
            _ => error,
        })?;
        let json = json!({ "path": *created.path, "version": created.stat.version });
        context.out.print(&created.path, json)
    }
}
