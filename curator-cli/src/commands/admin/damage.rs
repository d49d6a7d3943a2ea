//! `cluster verify` and `cluster repair`.

use std::num::NonZeroU64;

use clap::Args;
use curator_recipes::ZPath;
use ledger_client::admin::{Damage, Harm, Scope, Verification};
use ledger_client::{BookieId, LedgerId};
use serde_json::json;

use super::{print_report, with_bar};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::parse;

#[derive(Args)]
pub(crate) struct Verify {
    /// Only this ledger
    #[arg(long, group = "scope", value_name = "ID")]
    ledger: Option<LedgerId>,
    /// Only the ledgers that name this bookie
    #[arg(long, group = "scope")]
    bookie: Option<BookieId>,
    /// Only the ledgers of this log
    #[arg(long, group = "scope", value_name = "PATH", value_parser = parse::path)]
    log: Option<ZPath>,
}

impl Verify {
    fn scope(&self, context: &Context) -> Result<Scope> {
        Ok(match (self.ledger, &self.bookie, &self.log) {
            (Some(ledger), ..) => Scope::Ledger(ledger),
            (_, Some(bookie), _) => Scope::Bookie(bookie.clone()),
            (.., Some(log)) => Scope::Log(context.namespace()?.join(log).to_string()),
            _ => Scope::All,
        })
    }

    pub(super) async fn run(self, context: &Context) -> Result {
        let admin = with_bar(context.ledgers().await?.admin(), context);
        let verify = admin.verify(self.scope(context)?);
        // A failure to print can be ignored here, because printing the summary then fails too.
        let summary = verify.run(|damage| _ = print_damage(context, &damage)).await?;
        let printed = print_summary(context, &summary);
        match summary {
            Verification { lost: 1.., .. } => Err(Failure::silent(Exit::DataLost)),
            Verification { unavailable: 1.., .. } => Err(Failure::silent(Exit::Unavailable)),
            _ if summary.is_sound() => printed,
            _ => Err(Failure::silent(Exit::Failed)),
        }
    }
}

fn print_damage(context: &Context, damage: &Damage) -> Result {
    let Damage { harm, ledger, entries, count, log, from, to, .. } = damage;
    let bookie = if let Harm::Short { bookie, .. } = harm { Some(bookie.as_str()) } else { None };
    let json = json!({
        "damage": harm.code(),
        "message": damage.to_string(),
        "ledger": ledger.map(|ledger| ledger.0),
        "bookie": bookie,
        "first_entry": entries.as_ref().map(|entries| entries.start().0),
        "last_entry": entries.as_ref().map(|entries| entries.end().0),
        "entries": count,
        "log": log.as_ref().map(ZPath::as_str),
        "first": from.map(|position| position.0),
        "end": to.map(|position| position.0),
    });
    context.out.print(format_args!("{}: {damage}", harm.code()), json)
}

fn print_summary(context: &Context, summary: &Verification) -> Result {
    let Verification { ledgers, entries, short, unavailable, lost, unchecked, .. } = summary;
    context.out.print(
        format_args!(
            "checked {ledgers} ledgers with {entries} entries: {short} short of copies, \
             {unavailable} unavailable, {lost} with losses, {unchecked} unchecked"
        ),
        json!({
            "ledgers": ledgers,
            "entries": entries,
            "short": short,
            "unavailable": unavailable,
            "lost": lost,
            "unchecked": unchecked,
        }),
    )
}

#[derive(Args)]
pub(crate) struct Repair {
    #[command(flatten)]
    verify: Verify,
    /// Copy at most this many bytes a second [default: 32 MiB]
    #[arg(long, value_name = "BYTES")]
    rate: Option<NonZeroU64>,
    /// Replace a bookie that no longer exists, even if it had the only copy of some entries
    #[arg(long)]
    accept_loss: bool,
}

impl Repair {
    pub(super) async fn run(self, context: &Context) -> Result {
        let admin = context.ledgers().await?.admin();
        if self.accept_loss {
            context.confirm("give up the entries that only bookies without a cookie had")?;
        }
        let mut job = with_bar(admin, context).repair(self.verify.scope(context)?);
        job = if self.accept_loss { job.accept_loss() } else { job };
        print_report(context, self.rate.into_iter().fold(job, |job, rate| job.rate(rate)).await)
    }
}
