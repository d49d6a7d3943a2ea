//! `cargo xtask bench`: our clients beside Java's and two other crates, on the same servers.
//!
//! This program is the harness. It starts the servers (`stage`), starts each client of a workload
//! as a process of its own, and lets the clients take turns (`measure`). Separate processes keep
//! the clients' CPU time and memory apart. A Rust client is this program again, with `--serve`
//! (`clients`); the Java clients are `tests/java/**/Bench*.java`.

mod chart;
mod clients;
mod figures;
mod histogram;
mod link;
mod measure;
mod partitions;
mod report;
mod stage;
mod workload;

use std::env;
use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use clap::builder::PossibleValuesParser;
use futures::FutureExt;

use self::figures::Figures;
use self::link::LinkSpeed;
use self::measure::Pace;
use self::stage::Stage;
use self::workload::{Storage, WORKLOADS};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Measures our clients beside Java's. A full run takes about 20 minutes.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The workloads to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|w| w.name)))]
    workloads: Vec<String>,
    /// Run only these clients [default: all]
    #[arg(long, value_delimiter = ',', value_parser = workload::CLIENTS)]
    clients: Vec<String>,
    /// Measured rounds of each client; some workloads stop at 3 or 5
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of a round, for workloads of no fixed size
    #[arg(long, value_name = "MS", default_value_t = 1000)]
    round_ms: u32,
    /// How long a JVM works before it is measured
    #[arg(long, value_name = "MS", default_value_t = 6000)]
    warm_up_ms: u32,
    /// Give a workload up if a round overruns its length by this much
    #[arg(long, value_name = "MS", default_value_t = 90_000)]
    patience_ms: u32,
    /// Write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the chart in this file [default: bench.svg beside this program]
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// A folder in memory for the servers' data
    #[arg(long, value_name = "DIR", default_value = "/dev/shm")]
    tmpfs: PathBuf,
    /// A folder on disk for the servers' data [default: that of this program]
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// Measure a partitioner with 100 workers instead
    #[arg(long)]
    partitions: bool,
    /// Be a client: its name, the workload's, and the servers' address
    #[arg(long, hide = true, num_args = 3)]
    serve: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.serve[..] {
        [client, workload, address] => clients::serve(client, workload, address).await,
        _ if options.partitions => partitions::run(&options.tmpfs).await,
        _ => run(options).await,
    };
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn run(options: Options) -> Result {
    let start = Instant::now();
    let here = env::current_exe()?.with_file_name("");
    let chart = options.chart.unwrap_or_else(|| here.join("bench.svg"));
    let disk = options.disk.unwrap_or(here);
    let pace = Pace {
        rounds: options.rounds,
        round: Duration::from_millis(options.round_ms.into()),
        warm_up: Duration::from_millis(options.warm_up_ms.into()),
        patience: Duration::from_millis(options.patience_ms.into()),
    };
    let is_chosen =
        |chosen: &[String], name: &str| chosen.is_empty() || chosen.iter().any(|one| one == name);

    let save = |results: &[Figures]| -> Result {
        let json = options.json.iter().map(|path| (path, report::json(results)));
        for (path, text) in json.chain([(&chart, chart::draw(results))]) {
            let failed = |error| format!("cannot write {}: {error}", path.display());
            fs::write(path, text).map_err(failed)?;
        }
        Ok(())
    };
    let (mut results, mut failed) = (Vec::new(), Vec::new());
    // Saving now finds a mistyped path before any time is spent.
    save(&results)?;
    println!("{}", report::DETAILS_HEADER);
    for (storage, folder) in [(Storage::Tmpfs, &options.tmpfs), (Storage::Disk, &disk)] {
        let mut idle_stage = None;
        for workload in WORKLOADS.iter().filter(|workload| workload.storage == storage) {
            let mut clients = workload.clients.to_vec();
            clients.retain(|client| is_chosen(&options.clients, client));
            if clients.is_empty() || !is_chosen(&options.workloads, workload.name) {
                continue;
            }
            let workload_start = Instant::now();
            // A failure drops the stage, so the next workload gets new servers in a known state.
            let attempt = async {
                let mut stage = match idle_stage.take() {
                    Some(stage) => stage,
                    None => Stage::start(storage, folder).await?,
                };
                let figures = measure::workload(&mut stage, workload, &clients, pace).await?;
                idle_stage = Some(stage);
                Result::Ok(figures)
            };
            // `JavaPeer` and the test kit report a failure by panicking.
            let outcome = AssertUnwindSafe(attempt).catch_unwind().await;
            match outcome.unwrap_or_else(|_| Err("see the panic above".into())) {
                Ok(figures) => {
                    print!("{}", report::details(&figures, workload_start.elapsed()));
                    results.push(figures);
                    save(&results)?;
                }
                Err(error) => {
                    eprintln!("{} failed: {error}", workload.name);
                    failed.push(workload.name);
                }
            }
        }
    }
    println!("{}", report::summary(&results));
    if results.iter().any(|figures| figures.workload.is_remote) {
        println!("{}", LinkSpeed::measure()?);
    }
    println!("The run took {} s. The chart is {}.", start.elapsed().as_secs(), chart.display());
    if failed.is_empty() {
        return Ok(());
    }
    Err(format!("these workloads failed: {}", failed.join(", ")).into())
}

/// Fails unless a client or a server gave the right result.
fn expect_eq<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Result {
    if found == expected {
        return Ok(());
    }
    Err(format!("{what}: found {found:?}, expected {expected:?}").into())
}
