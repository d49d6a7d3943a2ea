//! The fault run of `cargo xtask chaos`, which `docs/reliability.md` describes.
//!
//! The [conductor] starts servers and clients and follows a [schedule] of faults. The Rust clients
//! are this same program, as a [worker]. All write to a [history], which [check] then judges.

mod client;
mod conductor;
mod faults;
mod holder_faults;
mod load;
mod schedule;
mod worker;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::time::Duration;

use clap::Parser;
use tests::trial::history::{self, Record};
use tests::trial::{Result, check, summary};

/// Works a real cluster under seeded faults, and checks the recorded history.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask chaos", args_conflicts_with_subcommands = true)]
struct Arguments {
    /// Decides the faults [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How long faults are injected, up to a day; fractions are allowed
    #[arg(long, value_name = "M", default_value = "5", value_parser = minutes)]
    minutes: Duration,
    /// Where the run makes a folder for its history and logs
    #[arg(long, default_value = "target/chaos")]
    folder: PathBuf,
    /// Only check the history of an earlier run
    #[arg(long, value_name = "HISTORY", conflicts_with_all = ["seed", "minutes", "folder"])]
    check: Option<PathBuf>,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Debug, clap::Subcommand)]
enum Role {
    #[command(hide = true)]
    Worker(worker::Settings),
}

fn minutes(text: &str) -> std::result::Result<Duration, &'static str> {
    let minutes = text.parse().ok().filter(|minutes| (0.1..=1440.0).contains(minutes));
    let minutes: f64 = minutes.ok_or("give a number of minutes from 0.1 to 1440, such as 2.5")?;
    Ok(Duration::from_secs_f64(minutes * 60.0))
}

#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    run(Arguments::parse()).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}

async fn run(arguments: Arguments) -> Result<ExitCode> {
    if let Some(Role::Worker(settings)) = arguments.role {
        return worker::run(settings).await.map(|()| ExitCode::SUCCESS);
    }
    if let Some(file) = arguments.check {
        return Ok(judge(&history::load(&file)?, &file));
    }
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let folder = arguments.folder.join(format!("seed-{seed}-{}", process::id()));
    let made = fs::create_dir_all(&folder).and_then(|()| folder.canonicalize());
    let folder = made.map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
    println!("seed {seed}: {:.0?} of faults, recorded in {}", arguments.minutes, folder.display());

    let parts = conductor::run(seed, arguments.minutes, &folder).await?;
    let file = folder.join("history.jsonl");
    Ok(judge(&parts.merge_into(&file)?, &file))
}

fn judge(history: &[Record], file: &Path) -> ExitCode {
    summary::print(history);
    let violations = check::violations(history);
    summary::print_violations(history, &violations);
    let seed = history::seed(history).map_or("unknown".into(), |seed| seed.to_string());
    println!("{} violations, seed {seed}, history {}", violations.len(), file.display());
    if violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
