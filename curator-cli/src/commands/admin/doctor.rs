//! `doctor`.

use std::path::PathBuf;

use clap::Args;
use ledger_client::BookieId;
use ledger_client::admin::{self, Severity};
use serde_json::json;

use super::bar;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
pub(crate) struct Doctor {
    /// Also check one of a bookie's directories, or a cookie file; may be repeated
    #[arg(long = "cookie", value_name = "PATH")]
    cookies: Vec<PathBuf>,

    /// The bookie that is to start on those directories [default: the one that their cookies name]
    #[arg(long, requires = "cookies")]
    bookie: Option<BookieId>,

    /// Do not check the copies and the ACL of each ledger, which takes long in a large cluster
    #[arg(long)]
    skip_ledgers: bool,

    /// How many writable bookies a ledger needs
    #[arg(long, value_name = "N", default_value_t = 3)]
    ensemble: usize,

    /// Exit with 0 if there are only warnings
    #[arg(long)]
    allow_warnings: bool,
}

impl Doctor {
    pub(crate) async fn run(self, context: &Context) -> Result {
        let options = &context.options;
        let mut doctor = (admin::Doctor::new().ensemble_size(self.ensemble))
            .request_timeout(options.connection_timeout)
            .on_progress(bar(context))
            .client(context.ledger_builder()?);
        doctor = options.connect.iter().fold(doctor, admin::Doctor::connect_string);
        doctor = options.ledger_uri.iter().fold(doctor, admin::Doctor::ledger_uri);
        doctor = self.cookies.into_iter().fold(doctor, admin::Doctor::cookie_file);
        doctor = self.bookie.into_iter().fold(doctor, admin::Doctor::bookie);
        doctor = if self.skip_ledgers { doctor.skip_ledgers() } else { doctor };
        let diagnosis = doctor.run_with(|server| context.zookeeper_builder(server)).await?;
        drop(doctor);

        let print = || {
            for check in &diagnosis.passed {
                context.out.print(
                    format_args!("ok: {check}"),
                    json!({ "severity": "ok", "message": check }),
                )?;
            }
            for finding in &diagnosis.findings {
                let (severity, advice) = (finding.severity().to_string(), finding.advice());
                context.out.print(
                    format_args!("{severity}: {finding}. {advice}"),
                    json!({ "severity": severity, "code": finding.code(), "message": finding.to_string(), "advice": advice }),
                )?;
            }
            Ok(())
        };
        let printed = print();
        match diagnosis.severity() {
            None => printed,
            Some(Severity::Warning) if self.allow_warnings => printed,
            Some(_) => Err(Failure::silent(Exit::Failed)),
        }
    }
}
