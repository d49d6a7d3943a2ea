//! `completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use serde_json::json;

use crate::arguments::Arguments;
use crate::context::Context;
use crate::failure::Result;
use crate::output::bytes_json;

#[derive(Args)]
pub(crate) struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, context: &Context) -> Result {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "curatorctl", &mut script);
        context.out.document(&script, || json!({ "script": bytes_json(&script) }))
    }
}
