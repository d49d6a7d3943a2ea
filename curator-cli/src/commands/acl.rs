//! `acl`, in the notation of ZooKeeper's own shell.

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Subcommand;
use curator_recipes::tree::{self, format_acl, parse_acl};
use curator_recipes::{Acl, Identity, ZPath};
use futures::TryStreamExt;
use serde_json::json;

use super::remove::confirm_large;
use super::write::Condition;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::refusals::Refusals;

#[derive(Subcommand)]
pub(crate) enum AclCommand {
    /// Print a node's ACL entries, one on each line
    Get {
        #[arg(value_parser = crate::parse::path)]
        path: ZPath,
    },
    /// Replace a node's ACL entries
    Set {
        #[arg(value_parser = crate::parse::path)]
        path: ZPath,
        /// SCHEME:ID:PERMISSIONS, such as world:anyone:r, or auth::cdrwa for yourself
        #[arg(required = true, value_name = "ENTRY")]
        entries: Vec<String>,
        /// Also replace the ACL of every node below it
        #[arg(long, short, short_alias = 'R', conflicts_with = "if_version")]
        recursive: bool,
        #[command(flatten)]
        condition: Condition,
    },
}

impl AclCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Get { path } => {
                let (acl, _) = context.zookeeper().await?.get_acl(&path).await?;
                acl.iter().try_for_each(|entry| {
                    let (text, Identity { scheme, id }) = (format_acl(entry), &entry.identity);
                    let letters = text.rsplit(':').next();
                    let json = json!({ "scheme": scheme, "id": id, "permissions": letters });
                    context.out.print(&text, json)
                })
            }
            Self::Set { path, entries, recursive: true, .. } => {
                let (acl, zk) = (parse(&entries)?, context.zookeeper().await?);
                confirm_large(context, &zk, &path, "replace the ACLs of").await?;
                let (mut visits, mut refusals) =
                    (tree::set_acl(&zk, &path, acl), Refusals::default());
                let progress = context.out.progress("ACLs set", None);
                while let Some(visit) = visits.try_next().await? {
                    refusals.note(&context.out, visit.refusal.as_ref());
                    progress.inc(visit.refusal.is_none().into());
                }
                context.out.json_only(json!({ "path": *path, "changed": progress.position() }))?;
                refusals.finish()
            }
            Self::Set { path, entries, condition, .. } => {
                let acl = parse(&entries)?;
                let set = context.zookeeper().await?.set_acl(&path, acl);
                let stat = set.version(condition.version()).once().await?;
                context.out.json_only(json!({ "path": *path, "aversion": stat.aversion }))
            }
        }
    }
}

/// Parses ACL entries. One argument may hold several, separated by commas. Error messages never
/// quote an entry, because the user may have put a password in it by mistake.
pub(super) fn parse(arguments: &[String]) -> Result<Vec<Acl>> {
    let mut acl = Vec::new();
    for argument in arguments {
        let mut rest = argument.as_str();
        loop {
            // An id may hold commas too, as X.509 names do.
            let mut ends = rest.match_indices(',').map(|(at, _)| at).chain([rest.len()]);
            let Some((end, entry)) = ends.find_map(|end| Some((end, parse_acl(&rest[..end])?)))
            else {
                return Err(Failure::usage(format!(
                    "ACL entry {} is not SCHEME:ID:PERMISSIONS with letters out of cdrwa, such as \
                     world:anyone:r",
                    acl.len() + 1
                )));
            };
            if entry.identity.scheme == "digest" && !is_hashed(&entry.identity.id) {
                return Err(Failure::usage(
                    "a digest entry needs the hash of a password, and nobody could match this one; \
                     log in as that user and write auth::PERMISSIONS",
                ));
            }
            acl.push(entry);
            let Some(after_comma) = rest.get(end + 1..) else { break };
            rest = after_comma;
        }
    }
    Ok(acl)
}

/// Whether `id` ends in a hash of the length of SHA-1, SHA-256 or SHA3-256. Servers support only
/// those algorithms.
fn is_hashed(id: &str) -> bool {
    let hash = id.split_once(':').and_then(|(_, hash)| BASE64_STANDARD.decode(hash).ok());
    hash.is_some_and(|hash| matches!(hash.len(), 20 | 32))
}
