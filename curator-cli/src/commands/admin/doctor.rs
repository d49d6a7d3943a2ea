//! `doctor`.

use std::path::PathBuf;

use clap::Args;
use ledger_client::admin::{self, Severity};
use serde_json::json;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
pub(crate) struct Doctor {
    /// Also check a bookie's current/VERSION file, or the one in this directory; may be repeated
    #[arg(long = "cookie", value_name = "PATH")]
    cookies: Vec<PathBuf>,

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
            .timeout(options.connection_timeout)
            .client(context.ledger_builder()?);
        doctor = options.connect.iter().fold(doctor, admin::Doctor::connect_string);
        doctor = options.ledger_uri.iter().fold(doctor, admin::Doctor::ledger_uri);
        doctor = self.cookies.into_iter().fold(doctor, admin::Doctor::cookie_file);
        let diagnosis = doctor.run_with(|server| context.zookeeper_builder(server)).await?;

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
