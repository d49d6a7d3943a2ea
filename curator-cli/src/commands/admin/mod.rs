//! `bookie`, `cluster`, `disk`, `doctor` and `rest`, and what they share.

mod bookie;
mod cluster;
mod cookie;
mod damage;
mod disk;
mod doctor;
mod rest;

use std::collections::BTreeSet;

use futures::{Stream, StreamExt};
use indicatif::HumanBytes;
use ledger_client::admin::{Admin, AdminError, Progress, Report, Safety, TestReport};
use ledger_client::{Error, LedgerId, LedgerMetadata, LedgerState};
use serde_json::json;

pub(crate) use self::bookie::Bookie;
pub(crate) use self::cluster::Cluster;
pub(crate) use self::disk::Disk;
pub(crate) use self::doctor::Doctor;
pub(crate) use self::rest::Rest;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

/// Returns a callback that shows progress in a bar. The bar is cleared when the callback is
/// dropped.
fn bar(context: &Context) -> impl Fn(Progress) + Send + Sync + use<> {
    let bar = context.out.progress("", Some(0));
    move |progress| {
        if progress.done == 0 && progress.bytes == 0 {
            bar.reset();
        }
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        bar.set_prefix(match progress.bytes {
            0 => progress.stage.into(),
            bytes => format!("{} ({})", progress.stage, HumanBytes(bytes)),
        });
    }
}

fn with_bar(admin: Admin, context: &Context) -> Admin {
    admin.on_progress(bar(context))
}

pub(super) fn safety(force: bool) -> Safety {
    if force { Safety::Forced } else { Safety::Checked }
}

fn print_test(context: &Context, report: TestReport) -> Result {
    context.out.fields([
        ("ledger", report.ledger.0.into()),
        ("entries", report.entries.into()),
        ("write_ms", json!(report.write_time.as_millis())),
        ("read_ms", json!(report.read_time.as_millis())),
    ])
}

/// Prints what was done, even if some ledgers failed.
fn print_report(context: &Context, outcome: Result<Report, Error>) -> Result {
    let report = match outcome {
        Err(Error::Admin(AdminError::Incomplete(report))) => *report,
        outcome => outcome?,
    };
    let describe = |(ledger, error): &(LedgerId, Error)| {
        context.out.note(format_args!("ledger {ledger}: {error}"));
        json!({ "ledger": ledger.0, "error": error.to_string(), "lost": error.is_lost() })
    };
    let failures = ("failures", report.failures.iter().map(describe).collect());
    let counts = [
        ("changed", report.changed.into()),
        ("skipped", report.skipped.into()),
        ("failed", report.failed.into()),
        ("entries", report.entries.into()),
        ("bytes", report.bytes.into()),
    ];
    let printed =
        context.out.fields(counts.into_iter().chain(context.options.json.then_some(failures)));
    match report {
        Report { failed: 0, .. } => printed,
        Report { lost: 0, .. } => Err(Failure::new(
            Exit::Failed,
            "some ledgers failed; remove the cause and run this again",
        )),
        _ => Err(Failure::new(
            Exit::DataLost,
            "some entries are lost; `curatorctl cluster verify` lists them",
        )),
    }
}

/// Prints a line for each ledger. If a ledger's metadata is damaged, the listing continues, and the
/// command fails at the end.
async fn print_ledgers(
    context: &Context,
    mut ledgers: impl Stream<Item = ledger_client::Result<LedgerMetadata>> + Unpin,
) -> Result {
    let mut outcome = Ok(());
    while let Some(ledger) = ledgers.next().await {
        let ledger = match ledger {
            Err(error @ ledger_client::Error::BadMetadata { .. }) => {
                context.out.note(&error);
                context.out.json_only(json!({ "error": error.to_string() }))?;
                outcome = Err(Failure::silent(Exit::Failed));
                continue;
            }
            ledger => ledger?,
        };
        let members = ledger.fragments().iter().flat_map(|fragment| &fragment.ensemble);
        let bookies: BTreeSet<_> = members.map(|id| id.as_str()).collect();
        let (id, quorum, bookies) =
            (ledger.id(), ledger.quorum().to_string(), Vec::from_iter(bookies));
        let state = match ledger.state() {
            LedgerState::Open => "open",
            LedgerState::InRecovery => "in-recovery",
            LedgerState::Closed { .. } => "closed",
        };
        context.out.print(
            format_args!("{id}\t{state}\t{quorum}\t{}", bookies.join(",")),
            json!({ "ledger": id.0, "state": state, "quorum": quorum, "length": ledger.length(), "bookies": bookies }),
        )?;
    }
    outcome
}
