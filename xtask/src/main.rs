//! The repository's chores, the same on a laptop and in CI: `cargo xtask --help`.

mod cargo;
mod cluster;
mod lint;
mod no_java;
mod package;
mod setup;
mod test;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

use crate::cluster::Cluster;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The repository's chores.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure our clients beside Java's
    #[command(disable_help_flag = true)]
    Bench {
        /// `[--json FILE] [WORKLOAD]...`; see `--help`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Keep a local cluster up, or run a command against one
    Cluster(Cluster),
    /// Show a lock and a ledger surviving a cut link; it needs only Rust
    Demo {
        /// Use Apache's servers, which need Java and Maven, instead of the embedded ones
        #[arg(long)]
        real: bool,
    },
    /// Run all unit, doc, property and real-server tests, then most again on embedded servers
    Test {
        /// Run only the unit tests and a selection on the embedded servers; it needs only Rust
        #[arg(long)]
        quick: bool,
        /// Passed on to `cargo test`; with `--quick`, parts of the names of the tests to run
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Work a real cluster under seeded faults, and check the recorded history
    #[command(disable_help_flag = true)]
    Chaos {
        /// `[--seed N] [--minutes M]`; see `--help`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run the clients against simulated servers under seeded faults, and check the histories
    #[command(disable_help_flag = true)]
    Sim {
        /// `[--seed N] [--hours H] [--history FILE]`; see `--help`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Check formatting, clippy, every feature and the documentation; warnings are errors
    Lint,
    /// Package the public crates, and use each from a project outside the checkout
    Package,
    /// Install Java, Maven and what Kerberos needs if they are missing, and fetch the servers
    Setup,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Bench { arguments } => bench(arguments).await,
        Task::Cluster(cluster) => cluster.run().await,
        Task::Demo { real } => demo(real).await,
        // The raw arguments are used, because clap drops a leading `--` that `cargo test` needs.
        Task::Test { .. } => test::run(env::args_os().skip(2).collect()).await,
        Task::Chaos { arguments } => chaos(arguments).await,
        Task::Sim { arguments } => sim(arguments),
        Task::Lint => setup::all_features().and_then(|()| lint::run()),
        Task::Package => package::run().await,
        Task::Setup => setup::everything().await.map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn bench(arguments: Vec<OsString>) -> Result<ExitCode> {
    setup::servers().await?;
    let mut bench = cargo::command("run");
    bench.args(["--release", "--package", "tests", "--features", "bench", "--bin", "bench", "--"]);
    // The arguments may name files.
    bench.args(arguments).current_dir(env::current_dir()?);
    Ok(cluster::exit_code(bench.status()?))
}

async fn demo(real: bool) -> Result<ExitCode> {
    const EXAMPLE: [&str; 4] = ["--package", "tests", "--example", "demo"];
    if !cargo::command("build").args(EXAMPLE).status()?.success() {
        return Err("the demo does not build".into());
    }
    let mut demo = cargo::command("run");
    demo.arg("--quiet").args(EXAMPLE);
    if !real {
        return Ok(cluster::exit_code(demo.status()?));
    }
    demo.args(["--", "--real"]);
    cluster::serve(1, 3, Some(demo)).await
}

async fn chaos(arguments: Vec<OsString>) -> Result<ExitCode> {
    setup::servers().await?;
    let mut chaos = cargo::command("run");
    chaos.args(["--package", "tests", "--bin", "chaos", "--"]).args(arguments);
    Ok(cluster::exit_code(chaos.status()?))
}

fn sim(arguments: Vec<OsString>) -> Result<ExitCode> {
    let mut sim = cargo::command("run");
    sim.args(["--profile", "sim", "--package", "tests", "--bin", "sim", "--"]).args(arguments);
    Ok(cluster::exit_code(sim.status()?))
}
