//! `bookie cookie`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use ledger_client::{BookieId, admin};
use serde_json::json;

use super::{safety, with_bar};
use crate::context::Context;
use crate::failure::Result;

#[derive(Subcommand)]
pub(crate) enum Cookie {
    /// Print a bookie's cookie in ZooKeeper
    Get { bookie: BookieId },
    /// Print the cookie in a file or in a bookie's directory; needs no server
    Show { path: PathBuf },
    /// Print a new cookie
    Generate {
        bookie: BookieId,
        /// The bookie's journalDirectories
        #[arg(long, required = true, value_delimiter = ',', value_name = "DIRS")]
        journal_dirs: Vec<String>,
        /// The bookie's ledgerDirectories
        #[arg(long, required = true, value_delimiter = ',', value_name = "DIRS")]
        ledger_dirs: Vec<String>,
        /// The bookie's indexDirectories
        #[arg(long, value_delimiter = ',', value_name = "DIRS")]
        index_dirs: Vec<String>,
        /// The instance id to put in the cookie [default: the cluster's]
        #[arg(long, value_name = "ID")]
        instance_id: Option<String>,
    },
    /// Store the cookie of a bookie that has none in ZooKeeper
    Create(Source),
    /// Replace the cookie of a stopped bookie in ZooKeeper
    Update(Source),
    /// Delete the cookie of a stopped bookie that no ledger names
    Delete {
        bookie: BookieId,
        /// Delete it without those checks. This can lose data
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub(crate) struct Source {
    /// A cookie file, or a bookie's directory
    path: PathBuf,
    /// Store it even if its instance id is not the cluster's, or the bookie runs
    #[arg(long)]
    force: bool,
}

impl Cookie {
    pub(super) async fn run(self, context: &Context) -> Result {
        let connect = async || context.ledgers().await.map(|ledgers| ledgers.admin());
        match self {
            Self::Get { bookie } => print(context, connect().await?.cookie(&bookie).await?),
            Self::Show { path } => print(context, admin::Cookie::read(path)?),
            Self::Generate { bookie, journal_dirs, ledger_dirs, index_dirs, mut instance_id } => {
                if instance_id.is_none() {
                    instance_id = connect().await?.root().instance_id().await?;
                }
                // BookKeeper's configuration ignores the spaces around each name too.
                let [journal_dirs, ledger_dirs, index_dirs] =
                    [journal_dirs, ledger_dirs, index_dirs]
                        .map(|dirs| dirs.iter().map(|dir| dir.trim().into()).collect());
                print(
                    context,
                    admin::Cookie { bookie, journal_dirs, ledger_dirs, index_dirs, instance_id },
                )
            }
            Self::Create(Source { path, force }) => {
                let cookie = admin::Cookie::read(path)?;
                connect().await?.create_cookie(&cookie, safety(force)).await?;
                context.out.json_only(json!({ "created": cookie.bookie.as_str() }))
            }
            Self::Update(Source { path, force }) => {
                let cookie = admin::Cookie::read(path)?;
                connect().await?.update_cookie(&cookie, safety(force)).await?;
                context.out.json_only(json!({ "updated": cookie.bookie.as_str() }))
            }
            Self::Delete { bookie, force } => {
                let admin = connect().await?;
                if force {
                    context.confirm(format_args!(
                        "let {bookie} start again with no data, even if ledgers still name it"
                    ))?;
                }
                with_bar(admin, context).delete_cookie(&bookie, safety(force)).await?;
                context.out.json_only(json!({ "deleted": bookie.as_str() }))
            }
        }
    }
}

fn print(context: &Context, cookie: admin::Cookie) -> Result {
    context.out.document(cookie.encode()?.as_bytes(), || {
        json!({
            "bookie": cookie.bookie.as_str(),
            "journal_dirs": cookie.journal_dirs,
            "ledger_dirs": cookie.ledger_dirs,
            "index_dirs": cookie.index_dirs,
            "instance_id": cookie.instance_id,
        })
    })
}
