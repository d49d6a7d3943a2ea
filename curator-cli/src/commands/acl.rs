//! `acl`, in the notation of ZooKeeper's own shell.

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Subcommand;
use curator_recipes::{Acl, Identity, Permissions, ZPath};
use serde_json::json;

use super::write::Condition;
use crate::context::Context;
use crate::failure::{Failure, Result};

const LETTERS: [(char, Permissions); 5] = [
    ('c', Permissions::CREATE),
    ('d', Permissions::DELETE),
    ('r', Permissions::READ),
    ('w', Permissions::WRITE),
    ('a', Permissions::ADMIN),
];

#[derive(Subcommand)]
pub(crate) enum AclCommand {
    /// Print the entries, one a line
    Get {
        #[arg(value_parser = crate::parse::path)]
        path: ZPath,
    },
    /// Replace the entries
    Set {
        #[arg(value_parser = crate::parse::path)]
        path: ZPath,
        /// SCHEME:ID:PERMISSIONS, such as world:anyone:r, or auth::cdrwa for yourself
        #[arg(required = true, value_name = "ENTRY")]
        entries: Vec<String>,
        #[command(flatten)]
        condition: Condition,
    },
}

impl AclCommand {
    pub(crate) async fn run(self, context: &Context) -> Result {
        match self {
            Self::Get { path } => {
                let (acl, _) = context.zookeeper().await?.get_acl(&path).await?;
                acl.iter().try_for_each(|Acl { permissions, identity: Identity { scheme, id } }| {
                    let granted = LETTERS.iter().filter(|(_, flag)| permissions.contains(*flag));
                    let letters: String = granted.map(|(letter, _)| letter).collect();
                    let json = json!({ "scheme": scheme, "id": id, "permissions": letters });
                    context.out.print(format_args!("{scheme}:{id}:{letters}"), json)
                })
            }
            Self::Set { path, entries, condition } => {
                let acl = parse(&entries)?;
                let set = context.zookeeper().await?.set_acl(&path, acl);
                let stat = set.version(condition.version()).await?;
                context.out.json_only(json!({ "path": *path, "aversion": stat.aversion }))
            }
        }
    }
}

/// Reads entries, of which each argument may hold several with commas between. No message quotes
/// one, as it may hold a password by mistake.
pub(super) fn parse(arguments: &[String]) -> Result<Vec<Acl>> {
    let mut acl = Vec::new();
    for argument in arguments {
        let mut rest = argument.as_str();
        loop {
            // An id may hold commas too, as X.509 names do.
            let mut ends = rest.match_indices(',').map(|(at, _)| at).chain([rest.len()]);
            let Some((end, entry)) = ends.find_map(|end| Some((end, entry(&rest[..end])?))) else {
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

fn entry(text: &str) -> Option<Acl> {
    let (scheme, rest) = text.trim().split_once(':')?;
    let (id, letters) = rest.rsplit_once(':')?;
    let flag = |letter: char| LETTERS.iter().find(|(known, _)| letter.eq_ignore_ascii_case(known));
    let permissions = letters.chars().map(|letter| Some(flag(letter)?.1)).collect::<Option<_>>()?;
    Some(Acl::new(permissions, Identity::new(scheme, id)))
}

/// Whether `id` ends in a digest of SHA-1, SHA-256 or SHA3-256, which are what servers can use.
fn is_hashed(id: &str) -> bool {
    let hash = id.split_once(':').and_then(|(_, hash)| BASE64_STANDARD.decode(hash).ok());
    hash.is_some_and(|hash| matches!(hash.len(), 20 | 32))
}
