//! `set`, `create` and `rm`.

use std::time::Duration;

use clap::Args;
use curator_recipes::{CreateMode, Curator, ErrorKind, Version, ZPath};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::acl;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::input::Data;
use crate::parse;

const DELETES_AT_ONCE: usize = 256;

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
    data: Data,
    #[command(flatten)]
    condition: Condition,
}

impl Set {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let missing = || Failure::usage("give DATA, - for stdin, or --file FILE");
        let data = self.data.read()?.ok_or_else(missing)?;
        let set = context.zookeeper().await?.set(&self.path, data);
        let stat = set.version(self.condition.version()).await?;
        context.out.json_only(json!({ "path": *self.path, "version": stat.version }))
    }
}

#[derive(Args)]
pub(crate) struct Create {
    path: String,
    #[command(flatten)]
    data: Data,

    /// Create missing ancestors too
    #[arg(long, short)]
    parents: bool,

    /// If the node exists, replace its data
    #[arg(long, conflicts_with = "sequential")]
    or_set: bool,

    /// Append a rising number to the name. After a trailing slash it is the whole name
    #[arg(long, short)]
    sequential: bool,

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
        let mode = match (self.sequential, self.ttl) {
            _ if self.container => CreateMode::Container,
            (false, None) => CreateMode::Persistent,
            (true, None) => CreateMode::PersistentSequential,
            (false, Some(ttl)) => CreateMode::PersistentWithTtl(ttl),
            (true, Some(ttl)) => CreateMode::PersistentSequentialWithTtl(ttl),
        };
        let (acl, data) = (acl::parse(&self.acl)?, self.data.read()?.unwrap_or_default());
        let mut create = context.zookeeper().await?.create(path).data(data).mode(mode);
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

    #[command(flatten)]
    condition: Condition,
}

impl Rm {
    pub(crate) async fn run(self, context: &Context) -> Result {
        if self.path.is_root() {
            return Err(Failure::usage("the root cannot be deleted; name the nodes below it"));
        }
        let zk = context.zookeeper().await?;
        let deleted = if self.recursive {
            self.confirm(context, &zk).await?;
            self.delete_tree(context, &zk).await
        } else {
            zk.delete(&self.path).version(self.condition.version()).await.map(|()| 1)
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

    async fn confirm(&self, context: &Context, zk: &Curator) -> Result {
        if context.options.yes {
            return Ok(());
        }
        let few = context.few();
        let mut visits = zk.walk(&self.path).into_stream();
        for _ in 0..=few {
            match visits.try_next().await {
                Ok(Some(_)) => {}
                Err(error) if error.kind() != ErrorKind::NoNode => return Err(error.into()),
                Ok(None) | Err(_) => return Ok(()),
            }
        }
        context.confirm(format_args!("delete more than {few} nodes at {}", self.path))
    }

    /// Deletes start in order, so children go first. `recursive` takes nodes that the walk missed.
    async fn delete_tree(&self, context: &Context, zk: &Curator) -> curator_recipes::Result<u64> {
        let progress = context.out.progress("nodes deleted", None);
        let visits = zk.walk(&self.path).children_first().into_stream();
        let deletes = visits.map_ok(|visit| zk.delete(&visit.path).recursive().quiet().send());
        let mut deleted = deletes.try_buffered(DELETES_AT_ONCE);
        while let Some(result) = deleted.next().await {
            result?;
            progress.inc(1);
        }
        Ok(progress.position())
    }
}
