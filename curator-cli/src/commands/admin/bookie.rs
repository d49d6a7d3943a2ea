//! `bookie`.

use std::num::NonZeroU64;
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use futures::TryStreamExt;
use indicatif::HumanBytes;
use ledger_client::admin::{Admin, BookieState};
use ledger_client::{BookieId, Endpoint, LedgerId};
use serde_json::{Value, json};

use super::cookie::Cookie;
use super::{print_ledgers, print_report, print_test, safety, with_bar};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::output::bytes_json;
use crate::parse;

#[derive(Subcommand)]
pub(crate) enum Bookie {
    /// List the bookies, running or not, each with its state
    List {
        /// Only those in this state
        #[arg(long, ignore_case = true)]
        state: Option<State>,
    },
    /// Show what a running bookie says about itself
    Info { bookie: BookieId },
    /// Show the free and the total disk space of each running bookie
    Disks,
    /// List the ledgers that name any of these bookies
    Ledgers {
        #[arg(required = true, value_name = "BOOKIE")]
        bookies: Vec<BookieId>,
    },
    /// Print the entries of a ledger that one bookie has, each after its id
    Read {
        bookie: BookieId,
        ledger: LedgerId,
        /// The first entry
        #[arg(long, value_name = "ENTRY", default_value_t = 0)]
        from: u64,
        /// The last entry
        #[arg(long, value_name = "ENTRY")]
        to: Option<u64>,
    },
    /// Write entries to one bookie, read them back and delete them
    #[command(alias = "sanity")]
    Test {
        bookie: BookieId,
        /// How many entries
        #[arg(long, value_name = "N", default_value = "10")]
        entries: NonZeroU64,
    },
    /// Copy the entries of these bookies to other bookies, and remove these bookies from all
    /// ledgers
    #[command(alias = "rereplicate")]
    Recover {
        #[arg(required = true, value_name = "BOOKIE")]
        bookies: Vec<BookieId>,
        /// Repair this ledger alone
        #[arg(long, value_name = "ID")]
        ledger: Option<LedgerId>,
        /// Do not fence writers. The part of a ledger that is still being written is left
        /// unrepaired
        #[arg(long)]
        skip_open: bool,
        /// Copy at most this many bytes a second
        #[arg(long, value_name = "BYTES")]
        rate: Option<NonZeroU64>,
    },
    /// Recover a stopped bookie, and then delete its cookie
    Decommission {
        bookie: BookieId,
        /// Copy at most this many bytes a second
        #[arg(long, value_name = "BYTES")]
        rate: Option<NonZeroU64>,
        /// Let autorecovery do the copying, and wait at most this long for each ledger
        #[arg(long, value_name = "D", value_parser = parse::duration, conflicts_with = "rate")]
        by_autorecovery: Option<Duration>,
    },
    /// Replace a bookie's old id with its new id in all ledgers. The bookie must have kept its
    /// disks
    Rename {
        from: BookieId,
        to: BookieId,
        /// Do not check that the bookie runs under the new id and has the entries. This can lose
        /// data
        #[arg(long)]
        force: bool,
    },
    /// Read and change cookies, the records that tie a bookie's id to its directories
    #[command(subcommand)]
    Cookie(Cookie),
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum State {
    Writable,
    ReadOnly,
    Stopped,
}

impl Bookie {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let connect = async || Ok::<_, Failure>(context.ledgers().await?.admin());
        match self {
            Self::List { state } => list(context, connect().await?, state).await,
            Self::Info { bookie } => info(context, connect().await?.bookie(&bookie).await?),
            Self::Disks => disks(context, connect().await?).await,
            Self::Ledgers { bookies } => {
                let admin = connect().await?;
                for bookie in &bookies {
                    admin.require_known(bookie).await?;
                }
                print_ledgers(context, with_bar(admin, context).ledgers_on(&bookies)).await
            }
            Self::Read { bookie, ledger, from, to } => {
                let mut entries =
                    connect().await?.read_from(&bookie, ledger, from..=to.unwrap_or(u64::MAX));
                while let Some(entry) = entries.try_next().await? {
                    let line = [format!("{}\t", entry.id()).as_bytes(), entry.payload()].concat();
                    let json =
                        || json!({ "entry": entry.id().0, "data": bytes_json(entry.payload()) });
                    context.out.line(&line, json)?;
                }
                Ok(())
            }
            Self::Test { bookie, entries } => {
                let report =
                    with_bar(connect().await?, context).sanity_test(&bookie, entries.get()).await?;
                print_test(context, report)
            }
            Self::Recover { bookies, ledger, skip_open, rate } => {
                let admin = connect().await?;
                let names: Vec<_> = bookies.iter().map(BookieId::as_str).collect();
                let scope =
                    ledger.map_or("all ledgers".into(), |ledger| format!("ledger {ledger}"));
                let fence = if skip_open { "" } else { FENCING };
                context.confirm(format_args!("replace {} in {scope}{fence}", names.join(", ")))?;
                let mut job = with_bar(admin, context).rereplicate(bookies);
                job = if skip_open { job.skip_open() } else { job };
                job = ledger.into_iter().fold(job, |job, ledger| job.ledger(ledger));
                print_report(context, rate.into_iter().fold(job, |job, rate| job.rate(rate)).await)
            }
            Self::Decommission { bookie, rate, by_autorecovery } => {
                let admin = connect().await?;
                context.confirm(format_args!("remove {bookie} from the cluster{FENCING}"))?;
                let mut job = with_bar(admin, context).decommission(bookie);
                job = by_autorecovery.into_iter().fold(job, |job, wait| job.by_autorecovery(wait));
                print_report(context, rate.into_iter().fold(job, |job, rate| job.rate(rate)).await)
            }
            Self::Rename { from, to, force } => {
                let admin = connect().await?;
                context.confirm(format_args!(
                    "replace {from} with {to} in all ledgers, without moving any data"
                ))?;
                let report =
                    with_bar(admin, context).rename_bookie(&from, &to, safety(force)).await;
                print_report(context, report)
            }
            Self::Cookie(command) => command.run(context).await,
        }
    }
}

const FENCING: &str = ", and fence the writers that still use it";

async fn list(context: &Context, admin: Admin, only: Option<State>) -> Result {
    let only = only.map(|state| match state {
        State::Writable => BookieState::Writable,
        State::ReadOnly => BookieState::ReadOnly,
        State::Stopped => BookieState::Stopped,
    });
    for known in admin.bookies().await? {
        let (id, state) = (&known.id, known.state());
        if only.is_none_or(|only| only == state) {
            let address = known.registration.and_then(|bookie| Some(bookie.address?.to_string()));
            let json =
                json!({ "bookie": id.as_str(), "state": state.to_string(), "address": address });
            context.out.print(format_args!("{id}\t{state}"), json)?;
        }
    }
    Ok(())
}

fn info(context: &Context, bookie: ledger_client::Bookie) -> Result {
    let endpoint = |Endpoint { id, protocol, address, auth, extensions, .. }| {
        let address = address.map(|address| address.to_string());
        json!({ "id": id, "protocol": protocol, "address": address, "auth": auth, "extensions": extensions })
    };
    context.out.fields([
        ("bookie", bookie.id.as_str().into()),
        ("address", bookie.address.map(|address| address.to_string()).into()),
        ("read_only", bookie.is_read_only.into()),
        ("rack", bookie.rack.into()),
        ("endpoints", bookie.endpoints.into_iter().map(endpoint).collect()),
        ("properties", Value::from_iter(bookie.properties)),
    ])
}

async fn disks(context: &Context, admin: Admin) -> Result {
    let mut outcome = Ok(());
    for (bookie, space) in admin.disks().await? {
        match space {
            Ok(space) => context.out.print(
                format_args!(
                    "{bookie}\t{} free of {}",
                    HumanBytes(space.free),
                    HumanBytes(space.total)
                ),
                json!({ "bookie": bookie.as_str(), "free": space.free, "total": space.total }),
            )?,
            Err(error) => {
                context.out.note(format_args!("bookie {bookie}: {error}"));
                outcome = Err(Failure::silent(Exit::Unavailable));
                _ = context
                    .out
                    .json_only(json!({ "bookie": bookie.as_str(), "error": error.to_string() }));
            }
        }
    }
    outcome
}
