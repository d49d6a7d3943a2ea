//! The simulation of `cargo xtask sim`, which `docs/reliability.md` describes.
//!
//! Each seed decides a [scenario]: the servers, the timeouts, some of the fault run's workloads,
//! and the faults. The fault run's checker judges the history.

mod scenario;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fmt, io};

use clap::Parser;
use curator_test::sim;
use rustix::time::{ClockId, clock_gettime};
use tests::trial::history::Event;
use tests::trial::workloads::{self, Workload};
use tests::trial::{Result, check, history, summary};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::scenario::Scenario;

/// A long run says how far it has come after each such span of simulated time.
const REPORT_EVERY: Duration = Duration::from_secs(5 * 3600);

/// Runs the clients against simulated servers under seeded faults, and checks the histories.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask sim")]
struct Arguments {
    /// Run this seed; with `--hours`, start from it [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run one seed after another for this many simulated hours [default: 1, without `--seed`]
    #[arg(long, value_name = "H", value_parser = hours)]
    hours: Option<Duration>,
    /// Write the history of the first seed that fails, or else of the last, to this file
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    /// Use the workloads whose names contain one of these, in place of those that the seed draws
    #[arg(long, value_name = "NAME,...", value_parser = workloads_named)]
    workload: Option<Chosen>,
    /// End each seed's faults after this many simulated seconds [default: the seed decides]
    #[arg(long, value_name = "S", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: Option<u64>,
    /// Print the clients' logs from this level up, such as `debug`
    #[arg(long, value_name = "LEVEL")]
    log: Option<LevelFilter>,
}

#[derive(Clone, Debug)]
struct Chosen(String, Vec<&'static dyn Workload>);

fn hours(text: &str) -> std::result::Result<Duration, &'static str> {
    let hours = text.parse().ok().filter(|hours| (0.001..=1e6).contains(hours));
    let hours: f64 = hours.ok_or("give a number of hours from 0.001 to 1000000, such as 2.5")?;
    Ok(Duration::from_secs_f64(hours * 3600.0))
}

fn workloads_named(text: &str) -> std::result::Result<Chosen, String> {
    let mut chosen: Vec<&dyn Workload> = Vec::new();
    let name = |workload: &dyn Workload| format!("{workload:?}").to_lowercase();
    for part in text.to_lowercase().split(',').map(str::trim) {
        // A whole name may be a part of another, as `Barriers` is of `DoubleBarriers`.
        let is_whole = workloads::ALL.iter().any(|&it| name(it) == part);
        let is_meant =
            |&it: &&dyn Workload| if is_whole { name(it) == part } else { name(it).contains(part) };
        let meant: Vec<_> = workloads::ALL.iter().copied().filter(is_meant).collect();
        if meant.is_empty() {
            return Err(format!(
                "nothing is called {part:?}; the workloads are {:?}",
                workloads::ALL
            ));
        }
        chosen.retain(|it| !is_meant(it));
        chosen.extend(meant);
    }
    Ok(Chosen(text.into(), chosen))
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    if let Some(level) = arguments.log {
        let place: fn(&mut Writer<'_>) -> fmt::Result =
            |line| write!(line, "{} {}", history::now(), sim::process_name().unwrap_or_default());
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            .with_timer(place)
            .init();
    }
    // The file is written once now, so that a bad path is reported at once and not after hours.
    arguments.history.iter().try_for_each(|file| history::save(&[], file))?;
    let is_single = arguments.seed.is_some() && arguments.hours.is_none();
    let goal = if is_single {
        Duration::ZERO
    } else {
        arguments.hours.unwrap_or(Duration::from_secs(3600))
    };
    let first = arguments.seed.unwrap_or_else(|| fastrand::u64(..1_000_000_000));
    let workload = arguments.workload.iter().map(|it| format!(" --workload '{}'", it.0));
    let seconds = arguments.seconds.map(|seconds| format!(" --seconds {seconds}"));
    let options: String = workload.chain(seconds).collect();

    let (mut simulated, mut seeds, mut failed) = (Duration::ZERO, 0, Vec::new());
    let (mut faults, mut operations, mut reported) = (0, 0, Duration::ZERO);
    while seeds == 0 || simulated < goal {
        let seed = first.wrapping_add(seeds);
        let workloads = arguments.workload.as_ref().map(|it| it.1.clone());
        let scenario = Scenario::draw(seed, workloads, arguments.seconds.map(Duration::from_secs));
        let history = scenario.run()?;
        let violations = check::violations(&history);
        simulated += Duration::from_micros(history.last().map_or(0, |record| record.at));
        seeds += 1;
        for record in &history {
            faults += u64::from(matches!(record.event, Event::Fault { .. }));
            operations += u64::from(matches!(record.event, Event::Began { .. }));
        }
        if simulated >= reported + REPORT_EVERY && simulated < goal {
            reported = simulated;
            println!("{:.0} hours so far, up to seed {seed}", simulated.as_secs_f64() / 3600.0);
        }
        if is_single || !violations.is_empty() {
            println!("seed {seed}: {scenario}");
        }
        if is_single {
            summary::print(&history);
        }
        if failed.is_empty() && (simulated >= goal || !violations.is_empty()) {
            arguments.history.iter().try_for_each(|file| history::save(&history, file))?;
        }
        if !violations.is_empty() {
            summary::print_violations(&history, &violations);
            let used = cpu_time();
            println!(
                "found after {used:.1?}; replay with `cargo xtask sim --seed {seed}{options}`\n"
            );
            failed.push(seed);
        }
    }
    let (hours, used) = (simulated.as_secs_f64() / 3600.0, cpu_time());
    let speed = simulated.div_duration_f64(used);
    println!(
        "{seeds} seeds from {first}: {hours:.2} hours in {used:.1?} of CPU time, {speed:.0} times real time"
    );
    println!("{faults} faults, {operations} operations, {} failed: {failed:?}", failed.len());
    Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
